//! The last stage of planning, which cuts chunks into pieces that decode alone, and coalesces their reads.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Placement, Plan};
use crate::{
    error::Result,
    zarr::blosc::{self, Frame, Header},
};

/// Uncompressed chunks are cut at multiples of this. A piece then fits a core's cache, and a crop can skip what lies
/// between its rows.
const RAW_WINDOW: usize = 256 << 10;

/// A part of a chunk that can be decoded without the rest.
#[derive(Debug, Clone, PartialEq)]
pub struct Piece {
    /// The index of its chunk in the plan.
    pub chunk: u32,
    pub kind: PieceKind,
    /// The bytes of the stored object that hold the piece.
    pub stored: Range<u64>,
    /// The range of the decoded chunk from the first byte that is needed from this piece to the last.
    pub needed: Range<usize>,
    /// The indices of the plan's placements that take elements from `needed`.
    pub placements: SmallVec<[u32; 4]>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum PieceKind {
    /// The piece is a whole chunk, which passes through the whole codec chain.
    Chunk,
    /// The piece is one block of a Blosc frame. No element lies across its borders.
    Block { header: Header, index: u32 },
    /// The piece is not encoded, so its stored bytes are the `needed` ones.
    Raw,
}

/// One read of a stored object, and the pieces in it.
#[derive(Debug, Clone, PartialEq)]
pub struct CoalescedRead {
    pub stored: Range<u64>,
    /// The indices of its pieces in the list that was coalesced.
    pub pieces: Range<usize>,
}

/// The limits within which two nearby reads become one.
#[derive(Debug, Clone, Copy)]
pub struct CoalesceLimits {
    /// The most unwanted bytes that may lie between two ranges of one read.
    pub gap: u64,
    /// The length in bytes beyond which a read takes in no further range.
    pub longest: u64,
}

impl Piece {
    /// The bytes of the chunk that all of the piece decodes to.
    pub fn decoded_range(&self, plan: &Plan) -> Range<usize> {
        match self.kind {
            PieceKind::Chunk => 0..plan.chunks[self.chunk as usize].bytes,
            PieceKind::Block { header, index } => header.block(index as usize).decoded,
            PieceKind::Raw => self.needed.clone(),
        }
    }

    /// The number of bytes that all of the piece decodes to.
    pub fn decoded_bytes(&self, plan: &Plan) -> usize {
        self.decoded_range(plan).len()
    }

    /// The bytes that each compressed stream of a Blosc block decodes to.
    pub fn blosc_stream_bytes(&self) -> Option<usize> {
        let PieceKind::Block { header, index } = self.kind else { return None };
        let block = header.block(index as usize);
        Some(block.decoded.len() / block.streams)
    }
}

/// Cuts one chunk of a plan into pieces. The chunk's elements have `size` bytes.
#[derive(Clone, Copy)]
pub struct Cutter<'a> {
    pub plan: &'a Plan,
    pub chunk: usize,
    pub size: usize,
}

impl Cutter<'_> {
    fn placements(&self) -> impl Iterator<Item = (u32, &Placement)> {
        self.plan.chunks[self.chunk].placements.clone().map(|number| (number as u32, &self.plan.placements[number]))
    }

    /// The one piece for the whole chunk, which is stored at `stored`.
    pub fn whole(&self, stored: Range<u64>) -> Piece {
        let hulls = self.placements().map(|(_, placement)| placement.hull());
        let hull = hulls.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default();
        let placements = self.placements().map(|(number, _)| number).collect();
        let needed = hull.start * self.size..hull.end * self.size;
        Piece { chunk: self.chunk as u32, kind: PieceKind::Chunk, stored, needed, placements }
    }

    /// Adds the needed parts of an uncompressed chunk that is stored from byte `start` on.
    pub fn raw(&self, start: u64, pieces: &mut Vec<Piece>) {
        for (number, placement) in self.placements() {
            self.windows(placement, RAW_WINDOW, |_, needed| {
                let stored = start + needed.start as u64..start + needed.end as u64;
                let placements = SmallVec::from_slice(&[number]);
                pieces.push(Piece { chunk: self.chunk as u32, kind: PieceKind::Raw, stored, needed, placements });
            });
        }
    }

    /// Adds the needed blocks of a Blosc frame that is stored from byte `start` on. It adds the whole chunk instead if
    /// an element lies across two blocks.
    pub fn blosc(&self, frame: &Frame, start: u64, pieces: &mut Vec<Piece>) {
        let header = frame.header;
        if header.is_memcpy() {
            return self.raw(start + blosc::HEADER_BYTES as u64, pieces);
        }
        if header.blocks() > 1 && !header.block_bytes().is_multiple_of(self.size) {
            return pieces.push(self.whole(start..start + header.stored() as u64));
        }
        let mut uses: SmallVec<[(usize, u32, Range<usize>); 16]> = SmallVec::new();
        for (number, placement) in self.placements() {
            self.windows(placement, header.block_bytes().min(header.decoded()), |block, needed| {
                uses.push((block, number, needed))
            });
        }
        uses.sort_unstable_by_key(|(block, number, _)| (*block, *number));
        for uses in uses.chunk_by(|a, b| a.0 == b.0) {
            let index = uses[0].0 as u32;
            let extent = frame.extent(uses[0].0);
            pieces.push(Piece {
                chunk: self.chunk as u32,
                kind: PieceKind::Block { header, index },
                stored: start + extent.start as u64..start + extent.end as u64,
                needed: uses.iter().fold(uses[0].2.clone(), |a, (_, _, b)| a.start.min(b.start)..a.end.max(b.end)),
                placements: uses.iter().map(|(_, number, _)| *number).collect(),
            });
        }
    }

    /// The needed blocks of a chunk whose whole Blosc `frame` has been read, with their offsets counted from `start`.
    /// It gives `None` if an element lies across two blocks, so that the frame must be decoded whole.
    pub fn split_frame(&self, frame: &[u8], start: u64) -> Result<Option<Vec<Piece>>> {
        let header = Header::of_chunk(frame, frame.len() as u64, self.plan.chunks[self.chunk].bytes)?;
        let mut blocks = Vec::new();
        self.blosc(&Frame::parse(header, frame)?, start, &mut blocks);
        Ok(Some(blocks).filter(|blocks| blocks.iter().all(|block| block.kind != PieceKind::Chunk)))
    }

    /// Divides the chunk into windows of `window` bytes, and visits each one that the placement takes from. `visit`
    /// gets the window's index and the bytes that the placement spans there.
    #[inline]
    fn windows(&self, placement: &Placement, window: usize, mut visit: impl FnMut(usize, Range<usize>)) {
        let hull = placement.hull();
        let mut start = hull.start * self.size;
        let end = hull.end * self.size;
        while start < end {
            let index = start / window;
            let edge = (start / window + 1) * window;
            if end <= edge {
                return visit(index, start..end);
            }
            let next = placement.within(&(0..edge / self.size)).end;
            visit(index, start..(placement.element(next - 1).source as usize + 1) * self.size);
            start = placement.element(next).source as usize * self.size;
        }
    }
}

/// Sorts pieces by where they are stored, and gives the reads that fetch them. Pieces that lie close share a read.
pub fn coalesce(pieces: &mut [Piece], limits: CoalesceLimits) -> Vec<CoalescedRead> {
    if !pieces.is_sorted_by_key(|piece| piece.stored.start) {
        pieces.sort_unstable_by_key(|piece| piece.stored.start);
    }
    coalesce_ranges(pieces.iter().map(|piece| &piece.stored), limits)
}

/// The reads that fetch `ranges`, which are sorted by their starts.
pub fn coalesce_ranges<'a>(
    ranges: impl ExactSizeIterator<Item = &'a Range<u64>>,
    limits: CoalesceLimits,
) -> Vec<CoalescedRead> {
    let mut reads: Vec<CoalescedRead> = Vec::with_capacity(ranges.len());
    for (number, stored) in ranges.enumerate() {
        match reads.last_mut() {
            Some(read)
                if stored.start.saturating_sub(read.stored.end) <= limits.gap
                    && (stored.end <= read.stored.end || stored.end - read.stored.start <= limits.longest) =>
            {
                read.stored.end = read.stored.end.max(stored.end);
                read.pieces.end = number + 1;
            }
            _ => reads.push(CoalescedRead { stored: stored.clone(), pieces: number..number + 1 }),
        }
    }
    reads
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn coalesced_reads_hold_every_piece_and_keep_their_limits(
            ranges in prop::collection::vec((0..500u64, 0..60u64), 0..30), gap in 0..40u64, longest in 0..200u64,
        ) {
            let piece = |(start, len)| Piece {
                chunk: 0, kind: PieceKind::Raw, stored: start..start + len, needed: 0..0, placements: SmallVec::new(),
            };
            let mut pieces: Vec<Piece> = ranges.into_iter().map(piece).collect();
            let reads = coalesce(&mut pieces, CoalesceLimits { gap, longest });
            prop_assert!(reads.iter().flat_map(|read| read.pieces.clone()).eq(0..pieces.len()));
            for read in reads {
                let members = &pieces[read.pieces];
                let mut end = members[0].stored.end;
                prop_assert!(read.stored.end <= end.max(read.stored.start + longest));
                for piece in members {
                    prop_assert!(read.stored.start <= piece.stored.start && piece.stored.start <= end + gap);
                    end = end.max(piece.stored.end);
                }
                prop_assert_eq!(read.stored.end, end);
            }
        }
    }
}
