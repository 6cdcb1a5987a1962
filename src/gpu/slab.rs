//! The working memory of one wave: a slab on the device, and pinned staging for the parts of it that the host touches.

use std::{ops::Range, sync::Arc};

use crate::{
    cuda::{Context, Stream},
    error::{Result, bail},
    memory::{CudaBuffer, Region, Side},
    plan::merged,
    runtime::blocking,
};

/// The alignment that O_DIRECT and GPUDirect Storage need of addresses, offsets and lengths.
pub const PAGE: usize = 4096;

/// Waves leave one part in this many of a device's memory free for batches and for the model, up to this many bytes.
const HEADROOM_SHARE: usize = 32;
const MOST_HEADROOM: usize = 1 << 30;

/// Device memory for stored bytes, decoded bytes, tables and scratch.
pub struct Slab(CudaBuffer);

impl Slab {
    /// Reuses an idle slab, or allocates one. Allocating fails if it would take the device's headroom, unless it
    /// `is_last_resort`. `size` must come from [`Self::size_for`].
    pub async fn new(context: &'static Context, size: usize, is_last_resort: bool) -> Result<Self> {
        if let Some(idle) = CudaBuffer::reuse(context, Side::Device, size) {
            return Ok(Self(idle));
        }
        let allocate = move || {
            let (free, total) = context.free_and_total_memory()?;
            if !is_last_resort && free < size + (total / HEADROOM_SHARE).min(MOST_HEADROOM) {
                bail!(OutOfMemory, "cuda:{} has only {free} bytes free", context.ordinal());
            }
            Self::allocate(context, size)
        };
        blocking(allocate).await?
    }

    /// Allocates a slab whatever the headroom is. This blocks.
    pub fn allocate(context: &'static Context, size: usize) -> Result<Self> {
        CudaBuffer::new(context, Side::Device, size).map(Self)
    }

    /// The size of the smallest slab that holds `len` bytes.
    pub fn size_for(len: usize) -> usize {
        len.next_multiple_of(PAGE)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn device(&self) -> &CudaBuffer {
        &self.0
    }

    pub fn address(&self, offset: usize) -> u64 {
        self.0.address() + offset as u64
    }
}

/// Pinned memory that mirrors a range of a slab. Its methods take offsets in the slab, and an offset that is
/// page-aligned there is page-aligned on the host too.
pub struct Staging {
    slab: Arc<Slab>,
    pinned: CudaBuffer,
    covers: Range<usize>,
    /// The offset in `pinned` of the first byte that is covered.
    skew: usize,
}

impl Staging {
    /// Reuses or allocates staging that covers `part`, in a buffer of at least `least` bytes.
    pub async fn new(slab: &Arc<Slab>, part: Range<usize>, least: usize) -> Result<Arc<Self>> {
        let context = slab.0.context();
        let size = Self::size_for(part.len()).max(least);
        let pinned = match CudaBuffer::reuse(context, Side::Pinned, size) {
            Some(idle) => idle,
            None => blocking(move || CudaBuffer::new(context, Side::Pinned, size)).await??,
        };
        Ok(Self::from_buffer(slab, pinned, part.start))
    }

    /// Allocates staging that covers `part`. This blocks.
    pub fn allocate(slab: &Arc<Slab>, part: Range<usize>) -> Result<Arc<Self>> {
        let pinned = CudaBuffer::new(slab.0.context(), Side::Pinned, Self::size_for(part.len()).next_power_of_two())?;
        Ok(Self::from_buffer(slab, pinned, part.start))
    }

    /// The size of a buffer that can cover `len` bytes at any offset.
    pub fn size_for(len: usize) -> usize {
        len + PAGE
    }

    fn from_buffer(slab: &Arc<Slab>, pinned: CudaBuffer, start: usize) -> Arc<Self> {
        let skew = start.wrapping_sub(pinned.start().addr()) % PAGE;
        let covers = start..slab.len().min(start + pinned.len() - PAGE);
        Arc::new(Self { slab: slab.clone(), pinned, covers, skew })
    }

    /// The range of the slab that this mirrors.
    pub fn covers(&self) -> &Range<usize> {
        &self.covers
    }

    /// The host's address of `part`.
    fn host(&self, part: &Range<usize>) -> *mut u8 {
        assert!(self.covers.start <= part.start && part.start <= part.end && part.end <= self.covers.end);
        self.pinned.start().wrapping_add(self.skew + part.start - self.covers.start)
    }

    /// # Safety
    ///
    /// Nothing else may write these bytes while they are used, or read them while they are written. That includes
    /// queued copies.
    pub unsafe fn region(self: &Arc<Self>, part: Range<usize>) -> Region {
        // SAFETY: the clone keeps the memory valid, and the caller keeps the users apart.
        unsafe { Region::new(self.host(&part), part.len(), self.clone()) }
    }

    /// Queues a copy of `part` to the device.
    ///
    /// # Safety
    ///
    /// The staging must outlive the copy. Until then, nothing else may use the device's part or write the host's.
    pub unsafe fn upload(&self, part: Range<usize>, stream: &Stream) -> Result<()> {
        // SAFETY: the part is in bounds on both sides, and the caller promises the rest.
        unsafe { stream.upload(self.slab.address(part.start), self.host(&part), part.len()) }
    }

    /// Queues a copy of `part` of the device to the host's bytes at the offset `to`.
    ///
    /// # Safety
    ///
    /// The staging must outlive the copy. Until then, nothing else may use the host's part.
    pub unsafe fn download(&self, part: Range<usize>, to: usize, stream: &Stream) -> Result<()> {
        assert!(part.end <= self.slab.len());
        // SAFETY: both parts are in bounds, and the caller promises the rest.
        unsafe { stream.download(self.host(&(to..to + part.len())), self.slab.address(part.start), part.len()) }
    }
}

/// A part of a slab whose bytes are ready in their staging.
#[derive(Clone)]
pub struct Upload {
    pub staging: Arc<Staging>,
    pub part: Range<usize>,
}

impl Upload {
    /// Sorts uploads, and joins those of one staging that are at most `gap` apart.
    pub fn joined(mut uploads: Vec<Self>, gap: usize) -> Vec<Self> {
        uploads.sort_unstable_by_key(|upload| upload.part.start);
        let join = |same: &[Self]| {
            let staging = same[0].staging.clone();
            let parts = merged(same.iter().map(|upload| upload.part.clone()), gap);
            parts.into_iter().map(move |part| Self { staging: staging.clone(), part })
        };
        uploads.chunk_by(|a, b| Arc::ptr_eq(&a.staging, &b.staging)).flat_map(join).collect()
    }

    /// # Safety
    ///
    /// The conditions of [`Staging::upload`] apply.
    pub unsafe fn queue(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller vouches for it.
        unsafe { self.staging.upload(self.part.clone(), stream) }
    }
}
