//! Warnings for the user, from any thread. They are logged, and kept for the Python package to raise.

use std::sync::Mutex;

use super::{PerProcess, lock};
use crate::error::Printable;

/// The most warnings that are kept if nobody takes them.
const KEPT: usize = 32;

static WARNINGS: PerProcess<Mutex<Vec<String>>> = PerProcess::new();

/// Logs a warning, and keeps it for [`take_warnings`].
pub fn warn(text: String) {
    let text = Printable(&text).to_string();
    tracing::warn!("{text}");
    let mut warnings = lock(WARNINGS.get());
    if warnings.len() < KEPT {
        warnings.push(text);
    }
}

/// Takes the warnings that have been given since the last call.
pub fn take_warnings() -> Vec<String> {
    std::mem::take(&mut lock(WARNINGS.get()))
}
