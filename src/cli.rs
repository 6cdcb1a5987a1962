//! The `zarrdirect` command, which the crate and the Python package both install.

mod bench;
mod doctor;
mod info;
mod npy;
mod output;
mod read;
mod repack;
mod report;
mod secrets;
mod store;
mod verify;

use std::{
    ffi::OsString,
    io::Write,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use clap::{CommandFactory, Parser, Subcommand};

pub use self::output::{Content, Output};
use self::{report::Printer, secrets::Secrets};
use crate::{
    ErrorKind, Trace,
    error::Result,
    runtime::{interruptible, take_warnings},
};

/// The status of a process that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

static STOP: AtomicBool = AtomicBool::new(false);

/// Reads Zarr chunks from storage into tensors, on the GPU or the CPU.
#[derive(Parser)]
#[command(name = "zarrdirect", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    /// Write a trace of the run's stages, which Perfetto opens
    #[arg(long, global = true, value_name = "FILE")]
    trace: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Show each array's layout, how it would be decoded, and what in it will be slow
    Info(info::Arguments),
    /// Read an array to a device, and print the rate and a checksum
    Read(read::Arguments),
    /// Decode every chunk, and list the damaged ones
    Verify(verify::Arguments),
    /// Rewrite a source as sharded Zarr v3, laid out for the samples that will be read from it
    Repack(repack::Arguments),
    /// Measure the bandwidth from storage to a device, stage by stage, and name the bottleneck
    Bench(bench::Arguments),
    /// Show what this machine offers and why each missing part is missing, and run the GPU self-check
    Doctor(doctor::Arguments),
}

impl Command {
    /// Returns the path that the command reads, so that no output replaces it.
    fn input(&self) -> Option<&Path> {
        match self {
            Self::Info(info::Arguments { store })
            | Self::Read(read::Arguments { store, .. })
            | Self::Verify(verify::Arguments { store }) => Some(store.source()),
            Self::Bench(arguments) => arguments.path.as_deref(),
            Self::Repack(arguments) => arguments.sources.first().map(PathBuf::as_path),
            Self::Doctor(_) => None,
        }
    }

    /// Returns the file that the command writes, other than a trace.
    fn output(&self) -> Option<(&Path, Content)> {
        match self {
            Self::Read(arguments) => Some((arguments.output.as_deref()?, Content::Values)),
            Self::Bench(arguments) => Some((arguments.html.as_deref()?, Content::Page)),
            _ => None,
        }
    }
}

/// Runs the command, and gives its exit status: 0, 1 for a failure, 2 for wrong usage, or 130 after Ctrl-C.
///
/// Every error and warning is printed here, where the command line's secrets are taken out of it.
pub fn run(command_line: Vec<OsString>) -> u8 {
    let secrets = Secrets::find(&command_line);
    let arguments = match Arguments::try_parse_from(command_line) {
        Ok(arguments) => arguments,
        Err(usage) => {
            let usage = secrets.hide_in_usage(usage, &Arguments::command());
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    let complain = |message: String| _ = writeln!(std::io::stderr(), "zarrdirect: {}", secrets.hide(&message));
    catch_stop_signals();
    let status = interruptible(|| STOP.load(Relaxed), || execute(arguments));
    take_warnings().iter().for_each(|warning| complain(format!("warning: {warning}")));
    status.unwrap_or_else(|error| {
        complain(error.to_string());
        if error.kind() == ErrorKind::Interrupted { INTERRUPTED } else { 1 }
    })
}

fn execute(Arguments { command, json, trace }: Arguments) -> Result<u8> {
    let output = command.output().map(|(path, content)| Output::new(path, content)).transpose()?;
    let trace_output = trace.as_ref().map(|path| Output::new(path, Content::Trace)).transpose()?;
    let outputs = || output.iter().chain(&trace_output);
    if let Some(input) = command.input() {
        outputs().try_for_each(|output| output.check_apart(input, "the file that is being read"))?;
    }
    if let Some((output, trace)) = output.as_ref().zip(trace) {
        output.check_apart(&trace, "also the file of --trace")?;
    }
    let printer = Printer { json, to_standard_error: outputs().any(Output::is_standard_output) };

    let trace = trace_output.as_ref().map(|_| Trace::start()).transpose()?;
    let status = match command {
        Command::Info(arguments) => printer.print(&info::run(&arguments)?),
        Command::Read(arguments) => printer.print(&read::run(&arguments, output.as_ref())?),
        Command::Doctor(arguments) => printer.print(&doctor::run(&arguments)?),
        Command::Verify(arguments) => printer.print(&verify::run(&arguments)?),
        Command::Repack(arguments) => printer.print(&repack::run(arguments)?),
        Command::Bench(arguments) => bench::run(arguments, printer, output.as_ref()),
    }?;
    if let Some((output, trace)) = trace_output.zip(trace) {
        output.write(|file| trace.finish(file))?;
    }
    Ok(status)
}

/// Installs the signal handlers. The first Ctrl-C stops the work cleanly, so that temporary files are removed. A second
/// ends the process.
fn catch_stop_signals() {
    extern "C" fn stop(signal: libc::c_int) {
        STOP.store(true, Relaxed);
        // SAFETY: `signal` may be called from a handler.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: the handler does only what a handler may.
        let before = unsafe { libc::signal(signal, stop as extern "C" fn(libc::c_int) as libc::sighandler_t) };
        if signal == libc::SIGHUP && before == libc::SIG_IGN {
            // SAFETY: this puts back what `nohup` chose.
            unsafe { libc::signal(signal, libc::SIG_IGN) };
        }
    }
}
