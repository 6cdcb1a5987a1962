//! The working memory of one wave.

use std::{ops::Range, sync::Arc};

use super::tables::SCRATCH_ALIGNMENT;
use crate::{
    cuda::{Context, Stream},
    error::Result,
    memory::{CudaBuffer, Region, Side},
    runtime::blocking,
};

/// What O_DIRECT and GPUDirect Storage need of addresses, offsets and lengths.
pub const PAGE: usize = 4096;

/// Pinned memory, and as much device memory: what is at an offset of one is copied to the same offset of the other.
pub struct Slab {
    pinned: CudaBuffer,
    device: CudaBuffer,
    /// The bytes of `pinned` before its first page.
    skew: usize,
}

impl Slab {
    /// A slab that takes `size` bytes on each side, of which a page is lost to alignment. It may block.
    pub fn allocate(context: &'static Context, size: usize) -> Result<Self> {
        let device = CudaBuffer::new(context, Side::Device, size)?;
        Ok(Self::from_parts(CudaBuffer::new(context, Side::Pinned, size)?, device))
    }

    /// As [`Self::allocate`], for a task.
    pub async fn new(context: &'static Context, size: usize) -> Result<Self> {
        match [Side::Pinned, Side::Device].map(|side| CudaBuffer::reuse(context, side, size)) {
            [Some(pinned), Some(device)] => return Ok(Self::from_parts(pinned, device)),
            partial => drop(partial),
        }
        blocking(move || Self::allocate(context, size)).await?
    }

    fn from_parts(pinned: CudaBuffer, device: CudaBuffer) -> Self {
        Self { skew: pinned.start().align_offset(PAGE), pinned, device }
    }

    /// The least size whose slab has `len` bytes to use.
    pub fn size_for(len: usize) -> usize {
        len.next_multiple_of(PAGE) + PAGE
    }

    /// The bytes that can be used.
    pub fn len(&self) -> usize {
        (self.device.len() - PAGE) / SCRATCH_ALIGNMENT * SCRATCH_ALIGNMENT
    }

    pub fn device(&self) -> &CudaBuffer {
        &self.device
    }

    pub fn address(&self, offset: usize) -> u64 {
        self.device.address() + offset as u64
    }

    /// Part of the pinned side.
    ///
    /// # Safety
    ///
    /// Nothing else, a queued copy included, writes these bytes while they are used, or reads them while they are
    /// written.
    pub unsafe fn region(self: &Arc<Self>, part: Range<usize>) -> Region {
        // SAFETY: the slab keeps its memory valid, and the caller keeps the users apart.
        unsafe { Region::new(self.pinned.start().add(self.skew), self.len(), self.clone()) }.slice(part)
    }

    /// Queues a copy of `part` to the device.
    ///
    /// # Safety
    ///
    /// The slab outlives the copy, and nothing else uses the device's part or writes the host's meanwhile.
    pub unsafe fn upload(&self, part: Range<usize>, stream: &Stream) -> Result<()> {
        assert!(part.end <= self.len());
        // SAFETY: the part is in bounds, and the caller promises the rest.
        unsafe { stream.upload(self.address(part.start), self.pinned.start().add(self.skew + part.start), part.len()) }
    }

    /// Queues a copy of `part` of the device side, to the offset `to` of the pinned side.
    ///
    /// # Safety
    ///
    /// The slab outlives the copy, and nothing else uses the host's part meanwhile.
    pub unsafe fn download(&self, part: Range<usize>, to: usize, stream: &Stream) -> Result<()> {
        assert!(part.end <= self.len() && to + part.len() <= self.len());
        // SAFETY: both parts are in bounds, and the caller promises the rest.
        unsafe { stream.download(self.pinned.start().add(self.skew + to), self.address(part.start), part.len()) }
    }
}
