//! Memory that a caller lends to a read.

use std::sync::{Arc, atomic::AtomicBool};

use super::Tensor;
use crate::{
    DataType, Device,
    cuda::Event,
    error::{Result, bail},
    memory::Region,
};

/// A caller's memory, to be read into.
pub struct Borrowed {
    pub(crate) region: Region,
    pub(crate) device: Device,
    /// `None` for plain bytes, which serve any shape and type of their size.
    pub(crate) typed: Option<(Vec<u64>, DataType)>,
    pub(super) turns: Turns,
}

/// How reads on a GPU take turns with the owner of lent memory.
#[derive(Default)]
pub(super) struct Turns {
    /// The end of the work that the owner had queued on it.
    pub free_after: Option<Event>,
    /// Whether the owner has it back.
    pub returned: AtomicBool,
    /// It is shared by each wave that has queued writes to it.
    pub writers: Arc<()>,
}

impl Borrowed {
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
        Self { region: unsafe { Region::new(start, len, owner) }, device, typed, turns: Default::default() }
    }

    /// What must be done before the memory may be used.
    pub(crate) fn free_after(&self) -> Option<&Event> {
        self.turns.free_after.as_ref()
    }

    /// How many bytes it has.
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

/// Refuses `strides` that are not those of C order, where neighbours are `dense` apart. None at all are.
pub(super) fn check_contiguous(shape: &[u64], strides: &[i64], mut dense: i64) -> Result<()> {
    for (&length, &stride) in shape.iter().zip(strides).rev() {
        if length > 1 && stride != dense && !shape.contains(&0) {
            bail!(InvalidArgument, "the buffer is not C-contiguous");
        }
        dense = dense.saturating_mul(length as i64);
    }
    Ok(())
}
