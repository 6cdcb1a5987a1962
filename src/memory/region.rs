//! Views of host memory that keep it alive, for reads and writes that may outlast their caller.
//!
//! A [`Region`] is shared, so all access to its bytes is `unsafe`. A [`RegionMut`] is unique, and is used like a slice.

use std::{
    ops::{Deref, DerefMut, Range},
    sync::Arc,
};

/// A range of host memory, together with the owner that keeps it valid. Clones refer to the same bytes.
#[derive(Clone)]
pub struct Region {
    start: *mut u8,
    len: usize,
    owner: Arc<dyn Send + Sync>,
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
        Self { start, len, owner }
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns a region of the same bytes that also keeps `more` alive.
    pub fn keeping(self, more: impl Send + Sync + 'static) -> Self {
        Self { owner: Arc::new((self.owner, more)), ..self }
    }

    pub fn slice(&self, part: Range<usize>) -> Self {
        assert!(part.start <= part.end && part.end <= self.len);
        Self { start: self.start.wrapping_add(part.start), len: part.len(), owner: self.owner.clone() }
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

/// The destination of a read: host memory that only its holder can use. It dereferences to `[u8]`.
///
/// Unlike `&mut [u8]`, it owns a share of its allocation. So it can be sent to a thread that goes on writing after the
/// read was cancelled.
pub struct RegionMut(Region);

impl RegionMut {
    /// # Safety
    ///
    /// Nothing else may use the bytes of `region` while the result, or a part that was split from it, lives.
    pub(crate) unsafe fn new(region: Region) -> Self {
        Self(region)
    }

    /// Splits the memory into the first `middle` bytes and the rest, which can then be filled at the same time.
    ///
    /// # Panics
    ///
    /// Panics if `middle` is past the end.
    pub fn split_at(self, middle: usize) -> (Self, Self) {
        (Self(self.0.slice(0..middle)), Self(self.0.slice(middle..self.0.len)))
    }

    /// Joins two parts that [`Self::split_at`] made.
    ///
    /// # Panics
    ///
    /// Panics unless `next` begins where this part ends, in the same allocation.
    pub fn unsplit(mut self, next: Self) -> Self {
        let is_adjacent = self.0.start.wrapping_add(self.0.len) == next.0.start;
        assert!(is_adjacent && Arc::ptr_eq(&self.0.owner, &next.0.owner), "the parts are not neighbours");
        self.0.len += next.0.len;
        self
    }

    /// Keeps at most the first `len` bytes.
    pub fn truncated(mut self, len: usize) -> Self {
        self.0.len = self.0.len.min(len);
        self
    }

    /// Returns a shared view of the same bytes, for the kernel to write to while this value is left unused.
    pub(crate) fn alias(&mut self) -> Region {
        self.0.clone()
    }

    /// Gives up the exclusive access.
    pub(crate) fn into_shared(self) -> Region {
        self.0
    }
}

impl Deref for RegionMut {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: nothing else uses the bytes.
        unsafe { self.0.bytes() }
    }
}

impl DerefMut for RegionMut {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: nothing else uses the bytes, and this value is borrowed mutably.
        unsafe { self.0.part(0, self.0.len) }
    }
}

#[cfg(test)]
mod tests {
    use crate::memory::Buffer;

    #[test]
    fn parts_are_written_apart_and_joined_again() {
        let (mut front, mut back) = Buffer::new(5).unwrap().into_region_mut().split_at(2);
        front.fill(1);
        back.fill(2);
        assert_eq!(*front.unsplit(back).truncated(4), [1, 1, 2, 2]);
    }

    #[test]
    #[should_panic(expected = "not neighbours")]
    fn parts_with_a_gap_between_them_cannot_be_joined() {
        let (front, back) = Buffer::new(5).unwrap().into_region_mut().split_at(2);
        front.truncated(1).unsplit(back);
    }
}
