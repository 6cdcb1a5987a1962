//! The `zarrdirect` command, which the crate and the Python package both install.

mod doctor;
mod info;
mod npy;
mod read;
mod report;
mod store;
mod verify;

use std::{
    ffi::OsString,
    io::Write,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use clap::{Parser, Subcommand};

use crate::{
    ErrorKind,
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
}

#[derive(Subcommand)]
enum Command {
    /// Show each array's layout, how it would be decoded, and what in it will be slow
    Info(info::Arguments),
    /// Read an array to a device, and print the rate and a checksum
    Read(read::Arguments),
    /// Decode every chunk, and list the damaged ones
    Verify(verify::Arguments),
    /// Show what this machine offers and why each missing part is missing, and run the GPU self-check
    Doctor(doctor::Arguments),
}

/// Runs the command, and gives its exit status: 0, 1 for a failure, 2 for wrong usage, or 130 after Ctrl-C.
pub fn run(arguments: Vec<OsString>) -> u8 {
    let Arguments { command, json } = match Arguments::try_parse_from(arguments) {
        Ok(arguments) => arguments,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    catch_stop_signals();
    let status = interruptible(
        || STOP.load(Relaxed),
        || match command {
            Command::Info(arguments) => report::print(&info::run(&arguments)?, json),
            Command::Read(arguments) => report::print(&read::run(&arguments)?, json),
            Command::Doctor(arguments) => report::print(&doctor::run(&arguments)?, json),
            Command::Verify(arguments) => report::print(&verify::run(&arguments)?, json),
        },
    );
    for warning in take_warnings() {
        let _ = writeln!(std::io::stderr(), "zarrdirect: warning: {warning}");
    }
    status.unwrap_or_else(|error| {
        let _ = writeln!(std::io::stderr(), "zarrdirect: {error}");
        if error.kind() == ErrorKind::Interrupted { INTERRUPTED } else { 1 }
    })
}

/// The first Ctrl-C stops the work in good order, so that temporary files are removed. A second ends the process.
fn catch_stop_signals() {
    extern "C" fn stop(signal: libc::c_int) {
        STOP.store(true, Relaxed);
        // SAFETY: `signal` may be called from a handler.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: the handler does only what a handler may.
        unsafe { libc::signal(signal, stop as extern "C" fn(libc::c_int) as libc::sighandler_t) };
    }
}
