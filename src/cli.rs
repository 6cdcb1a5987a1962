//! The `zarrdirect` command, which the crate and the Python package both install.

mod bench;
mod doctor;
mod info;
mod npy;
mod output;
mod read;
mod report;
mod store;
mod verify;

use std::{
    ffi::OsString,
    io::Write,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use clap::{Parser, Subcommand};

use self::output::Output;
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
    /// Measure the bandwidth from storage to a device, stage by stage, and name the bottleneck
    Bench(bench::Arguments),
    /// Show what this machine offers and why each missing part is missing, and run the GPU self-check
    Doctor(doctor::Arguments),
}

/// Runs the command, and gives its exit status: 0, 1 for a failure, 2 for wrong usage, or 130 after Ctrl-C.
pub fn run(arguments: Vec<OsString>) -> u8 {
    let Arguments { command, json, trace } = match Arguments::try_parse_from(arguments) {
        Ok(arguments) => arguments,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    catch_stop_signals();
    let status = interruptible(|| STOP.load(Relaxed), || execute(command, json, trace));
    for warning in take_warnings() {
        let _ = writeln!(std::io::stderr(), "zarrdirect: warning: {warning}");
    }
    status.unwrap_or_else(|error| {
        let _ = writeln!(std::io::stderr(), "zarrdirect: {error}");
        if error.kind() == ErrorKind::Interrupted { INTERRUPTED } else { 1 }
    })
}

fn execute(command: Command, json: bool, trace: Option<PathBuf>) -> Result<u8> {
    let input = if let Command::Bench(arguments) = &command { arguments.path.as_deref() } else { None };
    let trace =
        trace.map(|path| Output::new(&path, "json", input).and_then(|file| Ok((file, Trace::start()?)))).transpose()?;
    let status = match command {
        Command::Info(arguments) => report::print(&info::run(&arguments)?, json),
        Command::Read(arguments) => report::print(&read::run(&arguments)?, json),
        Command::Doctor(arguments) => report::print(&doctor::run(&arguments)?, json),
        Command::Verify(arguments) => report::print(&verify::run(&arguments)?, json),
        Command::Bench(arguments) => bench::run(arguments, json),
    }?;
    trace.map_or(Ok(status), |(output, trace)| output.write(|file| trace.finish(file)).map(|()| status))
}

/// The first Ctrl-C stops the work in good order, so that temporary files are removed. A second ends the process.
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
