//! What the ways of exchanging memory with other libraries share.

use std::{ffi::CStr, sync::Arc};

use pyo3::prelude::*;
use zarrdirect::internal;

use crate::calls::{invalid, is_detached};

/// The names of a capsule that no consumer has taken yet.
pub const LEGACY: &CStr = c"dltensor";
pub const VERSIONED: &CStr = c"dltensor_versioned";

pub const NOT_CONTIGUOUS: &str = "the buffer must be contiguous";
pub const NOT_C_CONTIGUOUS: &str = "the buffer is not C-contiguous";

/// What memory is borrowed for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// To be filled as a tensor of its own shape and type.
    Tensor,
    /// To be filled as plain bytes. It may have any type, and C or Fortran order.
    FillBytes,
    /// As [`Self::FillBytes`], in C order only: the bytes are ranges that the caller sees as rows.
    FillRows,
    /// As [`Self::FillBytes`], but only to be looked at.
    TakeBytes,
}

/// Keeps an object alive for a read, whose threads may be the last to let go of it.
pub struct Held(Option<Py<PyAny>>);

impl Held {
    pub fn new(object: &Bound<'_, PyAny>) -> Arc<Self> {
        Arc::new(Self(Some(object.clone().unbind())))
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // Without the GIL, PyO3 queues the object under a global lock.
        if internal::is_background() || is_detached() {
            internal::without_fork(|| self.0 = None);
        }
    }
}

/// The bytes of an array that has no gaps, in C or Fortran order. Its `strides` count in `unit` bytes, or are empty.
pub fn dense_bytes(shape: &[u64], strides: &[i64], unit: u64, item: u64, purpose: Purpose) -> PyResult<u64> {
    let mut axes: Vec<(u64, i64)> = shape.iter().copied().zip(strides.iter().copied()).collect();
    let mut is_dense = || {
        axes.reverse();
        let step = |dense: u64, &(length, stride): &(u64, i64)| {
            (length == 1 || u64::try_from(stride).ok()?.checked_mul(unit)? == dense)
                .then(|| dense.saturating_mul(length))
        };
        axes.iter().try_fold(item, step).is_some()
    };
    match shape.iter().fold(item, |bytes, &length| bytes.saturating_mul(length)) {
        bytes if bytes == 0 || is_dense() => Ok(bytes),
        _ if purpose == Purpose::FillRows => Err(invalid(NOT_C_CONTIGUOUS)),
        bytes if is_dense() => Ok(bytes),
        _ => Err(invalid(NOT_CONTIGUOUS)),
    }
}
