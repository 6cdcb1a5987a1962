//! The tables that tell kernels what to do, laid out for one upload.

use std::ops::Range;

use bytemuck::Pod;

/// Kernels load tables as vectors of this size.
const TABLE_ALIGNMENT: usize = 16;

/// The alignment of scratch, which is more than nvCOMP ever asks for.
pub const SCRATCH_ALIGNMENT: usize = 256;

/// A builder for a range of device memory. Tables that the host writes fill the range from its start, and scratch fills
/// it from its end.
pub struct Tables {
    room: Range<u64>,
    bytes: Vec<u8>,
    scratch: usize,
}

impl Tables {
    /// Starts with no tables. Both ends of `room` must be multiples of [`SCRATCH_ALIGNMENT`].
    pub fn new(room: Range<u64>) -> Self {
        Self { room, bytes: Vec::new(), scratch: 0 }
    }

    /// Adds a table, and gives the address that it will have.
    pub fn push<T: Pod>(&mut self, entries: &[T]) -> u64 {
        let address = self.room.start + self.bytes.len() as u64;
        self.bytes.extend_from_slice(bytemuck::cast_slice(entries));
        self.bytes.resize(self.bytes.len().next_multiple_of(TABLE_ALIGNMENT), 0);
        address
    }

    /// Reserves `len` bytes that only the device uses, and gives their address.
    pub fn scratch(&mut self, len: usize, alignment: usize) -> u64 {
        self.scratch = (self.scratch + len).next_multiple_of(alignment);
        self.room.end.wrapping_sub(self.scratch as u64)
    }

    /// The bytes to upload to the start of the room.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The bytes that the tables and the scratch take. If that exceeds the room, the addresses are invalid.
    pub fn size(&self) -> usize {
        (self.bytes.len() + self.scratch).next_multiple_of(SCRATCH_ALIGNMENT)
    }
}
