//! Memory that several parties write to, each to its own part.

use std::{ops::Range, sync::Arc};

/// Bytes of host memory, with whatever keeps them alive. Work that outlasts its caller holds one of these.
#[derive(Clone)]
pub struct Region {
    start: *mut u8,
    len: usize,
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: the bytes are reached only through `unsafe` methods and raw pointers, whose users keep their parts apart.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// # Safety
    ///
    /// The `len` bytes at `start` must stay valid for reads and writes while `owner` lives, and nothing else may use
    /// a part of them while the region's holder writes to that part.
    pub unsafe fn new(start: *mut u8, len: usize, owner: Arc<dyn Send + Sync>) -> Self {
        Self { start, len, _owner: owner }
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The same bytes, which also keep `more` alive.
    pub fn keeping(self, more: impl Send + Sync + 'static) -> Self {
        Self { _owner: Arc::new((self._owner, more)), ..self }
    }

    pub fn slice(&self, part: Range<usize>) -> Self {
        assert!(part.start <= part.end && part.end <= self.len);
        Self { start: self.start.wrapping_add(part.start), len: part.len(), _owner: self._owner.clone() }
    }

    /// # Safety
    ///
    /// Nothing may write to the region while the slice lives.
    pub unsafe fn bytes(&self) -> &[u8] {
        // SAFETY: the bytes are valid, and the caller keeps writers away.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// # Safety
    ///
    /// Nothing may write to these bytes while the slice lives.
    #[inline]
    pub unsafe fn read(&self, start: usize, len: usize) -> &[u8] {
        assert!(start <= self.len && len <= self.len - start, "a read outside its buffer");
        // SAFETY: the part is in bounds, and the caller keeps writers away.
        unsafe { std::slice::from_raw_parts(self.start.add(start), len) }
    }

    /// # Safety
    ///
    /// Nothing else may use these bytes while the slice lives.
    #[inline]
    #[allow(clippy::mut_from_ref, reason = "the caller keeps the parts apart")]
    pub unsafe fn part(&self, start: usize, len: usize) -> &mut [u8] {
        assert!(start <= self.len && len <= self.len - start, "a write outside its buffer");
        // SAFETY: the part is in bounds, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}
