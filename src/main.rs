//! The `zarrdirect` command.

fn main() -> std::process::ExitCode {
    zarrdirect::internal::run_command(std::env::args_os().collect()).into()
}
