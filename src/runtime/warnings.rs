//! Warnings for the user, from any thread. They are logged, and kept for the Python package to raise.

use std::sync::Mutex;

use super::{PerProcess, lock};
use crate::error::Printable;

/// The most that are kept where no one takes them.
const KEPT: usize = 32;

static WARNINGS: PerProcess<Mutex<Vec<String>>> = PerProcess::new();

pub fn warn(text: String) {
    let text = Printable(&text).to_string();
    tracing::warn!("{text}");
    let mut warnings = lock(WARNINGS.get());
    if warnings.len() < KEPT {
        warnings.push(text);
    }
}

/// The warnings since the last call.
pub fn take_warnings() -> Vec<String> {
    std::mem::take(&mut lock(WARNINGS.get()))
}
