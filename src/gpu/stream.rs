//! The description of a compressed stream that the kernels are given, and the status that they report for its piece.
//!
//! The structs mirror those of `kernels/stream.cuh`.

use bytemuck::{Pod, Zeroable};

/// The framing around a compressed stream.
#[derive(Clone, Copy)]
pub enum Container {
    Bare = 0,
    /// The decoded size comes first, in four bytes, as numcodecs writes LZ4.
    Sized = 1,
    BloscBlock = 2,
}

/// One stream to decode: where it is, where its output goes, and which piece's status takes its faults.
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

/// The reason for each bit of [`PieceStatus::refused`], from the lowest. Only the host sets the last.
const REFUSALS: [&str; 6] = [
    "it is damaged, or of a rare form such as several gzip members",
    "it does not match its checksum",
    "it needs a Zstd dictionary",
    "it has a Zstd checksum, which the GPU verifies only for a lone frame of up to 1 MiB",
    "it has more blocks or sequences than the GPU has scratch for",
    "its codec or its sizes are not those that the metadata states",
];

/// The faults that the kernels have found in a piece. All zeros means none.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct PieceStatus {
    checksum: u32,
    refused: u32,
    out_of_range: u32,
}

impl PieceStatus {
    /// The status that the host gives to a piece that no kernel can take.
    pub const REFUSED: Self = Self { checksum: 0, refused: 1 << (REFUSALS.len() - 1), out_of_range: 0 };

    /// The reason why the GPU did not assemble the piece, if it did not.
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
