//! A strict simulated CUDA driver, nvCOMP and cuFile. `README.md` says what it checks, and how to use it.
//!
//! `run` builds this crate as a shared library and links the stand-ins to it. Tests link it for [`control`] alone.
//!
//! The layers, each importing only from those before it: `panel` (settings, faults, counters), `order`, `memory`,
//! `ptx` (the interpreter), `queue`, `driver`, and `api` (the exported functions).

#![cfg(target_os = "linux")]

/// Reports something that CUDA forbids or leaves undefined, and aborts.
macro_rules! violation {
    ($($message:tt)*) => { $crate::abort_with(format_args!($($message)*)) };
}

/// Reports a violation unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            violation!($($message)*)
        }
    };
}

mod api;
pub mod control;
mod driver;
mod memory;
mod order;
mod panel;
mod ptx;
mod queue;

#[cold]
fn abort_with(message: std::fmt::Arguments) -> ! {
    use std::io::Write;

    let line = format!("cuda-sim: violation: {message}\n");
    let _ = std::io::stderr().write_all(line.as_bytes());
    // `run` reads this file, since a test runner may swallow both the message and the abort.
    if let Some(log) = std::env::var_os("CUDA_SIM_LOG") {
        let _ = std::fs::File::options().append(true).open(log).and_then(|mut log| log.write_all(line.as_bytes()));
    }
    std::process::abort()
}
