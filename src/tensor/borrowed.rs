//! Memory that a caller lends to a read.

use std::sync::{Arc, atomic::AtomicBool};

use super::Tensor;
use crate::{
    DataType, Device,
    cuda::Event,
    error::{Result, bail},
    memory::Region,
};

/// Memory that a caller lends to a read as its output.
pub struct Borrowed {
    pub(crate) region: Region,
    pub(crate) device: Device,
    /// The memory's shape and type, or `None` for plain bytes, which fit any shape and type of their size.
    pub(crate) typed: Option<(Vec<u64>, DataType)>,
    pub(super) loan: Loan,
}

/// Orders the writes of a GPU read against the owner's own use of the lent memory.
#[derive(Default)]
pub(super) struct Loan {
    /// An event after the work that the owner had queued on the memory when it was lent.
    pub free_after: Option<Event>,
    /// Whether the memory has been returned to its owner, after which no more writes may be queued.
    pub returned: AtomicBool,
    /// Each wave holds a clone of this while it has writes queued, so the reference count tells when all have ended.
    pub writers: Arc<()>,
}

impl Borrowed {
    /// Wraps the `len` bytes at `start`. `typed` is their shape and type, if they have one.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `start` on `device` must stay valid for writes while `owner` lives, and the caller must
    /// not use them while a read into them is under way.
    pub unsafe fn new(
        start: *mut u8,
        len: usize,
        device: Device,
        typed: Option<(Vec<u64>, DataType)>,
        owner: Arc<dyn Send + Sync>,
    ) -> Self {
        // SAFETY: the caller promises what a region needs.
        Self { region: unsafe { Region::new(start, len, owner) }, device, typed, loan: Default::default() }
    }

    /// The event that must complete before a read may write to the memory.
    pub(crate) fn free_after(&self) -> Option<&Event> {
        self.loan.free_after.as_ref()
    }

    /// The size of the memory, in bytes.
    pub fn nbytes(&self) -> usize {
        self.region.len()
    }

    /// Refuses memory that is not a tensor of this shape and type.
    pub(super) fn check(&self, shape: &[u64], dtype: DataType) -> Result<()> {
        let len = Tensor::bytes_of(shape, dtype)?;
        match &self.typed {
            Some((own, _)) if own != shape => {
                bail!(InvalidArgument, "`out` has the shape {own:?}, but the selection has {shape:?}")
            }
            Some((_, own)) if *own != dtype && !(dtype.is_time() && *own == DataType::Int64) => {
                bail!(InvalidArgument, "`out` holds {own}, but the read gives {dtype}; pass dtype=\"{own}\" to cast")
            }
            _ if self.region.len() != len => {
                bail!(
                    InvalidArgument,
                    "`out` has {} bytes, but {dtype} of shape {shape:?} takes {len}",
                    self.region.len()
                )
            }
            _ => Ok(()),
        }
    }
}

/// Refuses `strides` that are not those of C order, in which the last axis has the stride `dense`. Empty `strides` mean
/// C order.
pub(super) fn check_contiguous(shape: &[u64], strides: &[i64], mut dense: i64) -> Result<()> {
    for (&length, &stride) in shape.iter().zip(strides).rev() {
        if length > 1 && stride != dense && !shape.contains(&0) {
            bail!(InvalidArgument, "the buffer is not C-contiguous");
        }
        dense = dense.saturating_mul(length as i64);
    }
    Ok(())
}
