//! A compressed stream as the kernels are told of it, and what they find wrong with its piece.
//!
//! The structs are those of `kernels/stream.cuh`.

use bytemuck::{Pod, Zeroable};

/// What lies around a stream.
#[derive(Clone, Copy)]
pub enum Container {
    Bare = 0,
    Sized = 1,
    BloscBlock = 2,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct StreamDescriptor {
    pub source: u64,
    pub target: u64,
    pub source_size: u32,
    pub target_size: u32,
    pub piece: u32,
    pub container: u32,
    pub position: u32,
    pub unused: u32,
}

const _: () = assert!(size_of::<StreamDescriptor>() == 40);

/// The reason for each bit of [`PieceStatus::refused`], from the lowest. The last is the host's own.
const REFUSALS: [&str; 6] = [
    "it is damaged, or of a rare form such as several gzip members",
    "its output does not match its checksum",
    "it needs a Zstd dictionary",
    "it has a Zstd checksum, which the GPU verifies only for a lone frame of up to 1 MiB",
    "it has more blocks or sequences than the GPU has scratch for",
    "its codec or its sizes are not those that the metadata states",
];

/// What the kernels find wrong with a piece.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct PieceStatus {
    checksum: u32,
    refused: u32,
    out_of_range: u32,
}

impl PieceStatus {
    /// The host's own, of a piece that no kernel can take.
    pub const REFUSED: Self = Self { checksum: 0, refused: 1 << (REFUSALS.len() - 1), out_of_range: 0 };

    /// Why the piece was not placed, if it was not.
    pub fn refusal(self) -> Option<&'static str> {
        if self.checksum != 0 {
            return Some("it does not match its CRC32C");
        }
        REFUSALS.get(self.refused.trailing_zeros() as usize).copied()
    }

    pub fn has_time_out_of_range(self) -> bool {
        self.out_of_range != 0
    }
}
