//! Definitions that are shared by the protocols for exchanging memory with other libraries.

use std::{ffi::CStr, sync::Arc};

use pyo3::prelude::*;
use zarrdirect::internal;

use crate::calls::{invalid, is_detached};

/// The names of a DLPack capsule that no consumer has taken yet.
pub const LEGACY: &CStr = c"dltensor";
pub const VERSIONED: &CStr = c"dltensor_versioned";

pub const NOT_CONTIGUOUS: &str = "the buffer must be contiguous";
pub const NOT_C_CONTIGUOUS: &str = "the buffer is not C-contiguous";

/// What memory is borrowed for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// The memory is filled as a tensor of its own shape and type.
    Tensor,
    /// The memory is filled as plain bytes. It may have any type, and C or Fortran order.
    FillBytes,
    /// The memory is filled with byte ranges that the caller sees as rows, so it must be in C order.
    FillRows,
    /// The memory is only read, as plain bytes. It may have any type, and C or Fortran order.
    TakeBytes,
}

/// Keeps a Python object alive during a read, whose threads may drop the last reference to it.
pub struct KeptObject(Option<Py<PyAny>>);

impl KeptObject {
    pub fn new(object: &Bound<'_, PyAny>) -> Arc<Self> {
        Arc::new(Self(Some(object.clone().unbind())))
    }
}

impl Drop for KeptObject {
    fn drop(&mut self) {
        // Without the GIL, PyO3 queues the object under a global lock, which a forked child must not inherit locked.
        if internal::is_background() || is_detached() {
            internal::without_fork(|| self.0 = None);
        }
    }
}

/// Returns the size in bytes of an array whose elements have `item` bytes, and refuses one with gaps. Its `strides`
/// count in units of `unit` bytes, or are empty for C order.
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
