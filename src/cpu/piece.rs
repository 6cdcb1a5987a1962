//! Decodes and assembles pieces whose stored bytes have been read.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    assemble::{AssemblyScratch, Writer},
    blosc, chunk, compress,
    scratch::Decoder,
    view::View,
};
use crate::{
    error::Result,
    fetch::{LocalStats, ObjectPieces, ReadContext},
    memory::Buffer,
    plan::{
        Unit, granularity,
        pieces::{Piece, PieceKind},
    },
    runtime::trace::{self, Track},
    zarr::codec::{Compressor, FastChain},
};

/// Decodes all of a Blosc block or a chunk into `output`, which has its size. An error names the chunk.
pub fn decode_piece(object: &ObjectPieces, piece: &Piece, stored: &[u8], output: &mut [u8]) -> Result<()> {
    let decoded = super::scratch::with(|scratch| decode_into(&mut scratch.decoder, object, piece, stored, output));
    decoded.map_err(|error| object.with_location(piece.chunk as usize, error))
}

fn decode_into(
    decoder: &mut Decoder,
    object: &ObjectPieces,
    piece: &Piece,
    stored: &[u8],
    output: &mut [u8],
) -> Result<()> {
    match piece.kind {
        PieceKind::Block { header, index } => blosc::block(decoder, &header.block(index as usize), stored, output),
        _ => chunk::decode(decoder, &object.source.layout, object.object_number(piece.chunk as usize), stored, output),
    }
}

/// Calls `run` with each piece and its stored bytes. `bytes` begin at the offset `start` of the object. Two
/// neighbouring Blosc blocks that decompress faster together are decompressed first, and passed on as if they were
/// stored uncompressed.
fn in_pairs(
    pieces: &[Piece],
    (start, bytes): (u64, &[u8]),
    decoder: &mut Decoder,
    stats: &mut LocalStats,
    mut run: impl FnMut(&Piece, &[u8], &mut Decoder, &mut LocalStats) -> Result<()>,
) -> Result<()> {
    let stored = |piece: &Piece| &bytes[(piece.stored.start - start) as usize..(piece.stored.end - start) as usize];
    let frame = |piece: &Piece| {
        let PieceKind::Block { header, index } = piece.kind else { return None };
        let block = header.block(index as usize);
        Some((blosc::pairable(&block, stored(piece))?, block.decoded.len()))
    };
    for two in pieces.chunks(2) {
        if let [first, second] = two
            && let Some(((a, a_size), (b, b_size))) = frame(first).zip(frame(second))
        {
            let mut room = std::mem::take(&mut decoder.pair);
            let began = Instant::now();
            let expanded = blosc::expand_pair(&mut decoder.state, [a, b], [a_size, b_size], &mut room);
            stats.time_decode(0, began);
            for (piece, stored) in two.iter().zip(expanded.unwrap_or([stored(first), stored(second)])) {
                run(piece, stored, decoder, stats)?;
            }
            decoder.pair = room;
        } else {
            two.iter().try_for_each(|piece| run(piece, stored(piece), decoder, stats))?;
        }
    }
    Ok(())
}

/// Decodes and assembles the pieces of one object.
#[derive(Clone, Copy)]
pub struct PieceRunner<'a> {
    pub context: &'a ReadContext,
    pub object: &'a ObjectPieces,
    /// One writer for each of the request's targets.
    pub writers: &'a [Writer],
}

impl<'a> PieceRunner<'a> {
    fn size(&self) -> usize {
        self.object.source.layout.element.dtype.size()
    }

    /// The bytes of the chunk that all of the piece decodes to.
    fn decoded(&self, piece: &Piece) -> Range<usize> {
        piece.decoded_range(&self.object.plan)
    }

    /// The writer and the bytes of its output, if all of the piece goes there unchanged and nowhere else.
    #[inline]
    fn direct_range(&self, piece: &Piece) -> Option<(&'a Writer, Range<usize>)> {
        let [number] = piece.placements[..] else { return None };
        let placement = &self.object.plan.placements[number as usize];
        let writer = &self.writers[placement.target as usize];
        Some((writer, writer.direct_range(placement, &self.decoded(piece))?))
    }

    /// Whether the piece can be read or decoded straight into its output.
    #[inline]
    pub fn fits_in_place(&self, piece: &Piece) -> bool {
        self.direct_range(piece).is_some()
    }

    /// Borrows the piece's part of its output, if it [fits in place](Self::fits_in_place).
    ///
    /// # Safety
    ///
    /// Nothing else may borrow or write this piece's output while the slice lives.
    #[inline]
    pub unsafe fn in_place(&self, piece: &Piece) -> Option<&'a mut [u8]> {
        // SAFETY: no other piece has these bytes, as the writer was promised, and the caller has this piece alone.
        self.direct_range(piece).map(|(writer, range)| unsafe { writer.direct_output(range) })
    }

    /// Decodes pieces and writes them to their places. `bytes` begin at the offset `start` of the object.
    pub fn run_each(
        &self,
        pieces: &[Piece],
        (start, bytes): (u64, &[u8]),
        decoder: &mut Decoder,
        assembly: &mut AssemblyScratch,
        stats: &mut LocalStats,
    ) -> Result<()> {
        in_pairs(pieces, (start, bytes), decoder, stats, |piece, stored, decoder, stats| {
            self.run(piece, stored, decoder, assembly, stats)
        })
    }

    fn run(
        &self,
        piece: &Piece,
        stored: &[u8],
        decoder: &mut Decoder,
        assembly: &mut AssemblyScratch,
        stats: &mut LocalStats,
    ) -> Result<()> {
        let keyed = |cache| Some((cache, self.object.cache_key(piece)?));
        let result = match self.context.decoded.as_ref().and_then(keyed) {
            Some((cache, key)) if piece.kind != PieceKind::Raw && cache.admits(self.decoded(piece).len()) => {
                self.decode_all(piece, stored, decoder, stats).and_then(|decoded| {
                    cache.insert(key, decoded.clone(), decoded.size());
                    self.assemble_all(piece, &decoded, assembly, stats)
                })
            }
            _ => self.decode_needed(piece, stored, decoder, assembly, stats),
        };
        result.map_err(|error| self.object.with_location(piece.chunk as usize, error))
    }

    /// Decodes a chunk that is one Zstd frame straight from the page cache to its place, and says whether it did.
    /// Its stored bytes then pass through the core's cache a block at a time, and never through memory.
    pub fn run_from_page_cache(&self, piece: &Piece, decoder: &mut Decoder, stats: &mut LocalStats) -> bool {
        const ZSTD: FastChain = FastChain { compressor: Some(Compressor::Zstd), ..FastChain::RAW };
        let suits = self.object.source.layout.codec.fast() == Some(ZSTD) && self.context.decoded.is_none();
        // The page cache fills from the front, so a partly cached chunk is detected before decoding begins.
        let has_end = || self.object.stored().read_cached(piece.stored.end - 1, &mut [0]);
        // SAFETY: one task works on a piece, and the slice ends with this call.
        let Some(output) = suits.then(|| unsafe { self.in_place(piece) }).flatten().filter(|_| has_end()) else {
            return false;
        };
        let len = piece.stored.end - piece.stored.start;
        let start = Instant::now();
        let mut reading = Duration::ZERO;
        let read = &mut |at: usize, into: &mut [u8]| {
            let start = Instant::now();
            let done = self.object.stored().read_cached(piece.stored.start + at as u64, into);
            reading += trace::record("read", Track::Thread, start, into.len() as u64);
            done
        };
        let done = decoder.state.own_zstd_from(len as usize, read, output) == Some(output.len());
        if done {
            stats.time_decode(output.len(), start);
            (stats.decode, stats.read) = (stats.decode.saturating_sub(reading), stats.read + reading);
            (stats.reads, stats.bytes_read) = (stats.reads + 1, stats.bytes_read + len);
            stats.bytes_decoded += output.len() as u64;
            stats.bytes_delivered += output.len() as u64;
        }
        done
    }

    /// The piece's decoded bytes, if the handle has a cache that holds them.
    pub fn cached(&self, piece: &Piece) -> Option<Arc<Buffer>> {
        self.context.decoded.as_ref()?.get(&self.object.cache_key(piece)?).filter(|_| piece.kind != PieceKind::Raw)
    }

    /// Assembles a piece, given all of its decoded bytes.
    pub fn assemble_all(
        &self,
        piece: &Piece,
        decoded: &[u8],
        assembly: &mut AssemblyScratch,
        stats: &mut LocalStats,
    ) -> Result<()> {
        self.assemble(
            piece,
            &View::plain(decoded, self.size(), self.decoded(piece).start / self.size()),
            assembly,
            stats,
        )
    }

    /// Splits a piece that is a whole Blosc frame into its needed blocks, after verifying any checksum. Their ranges
    /// are counted from the start of `stored`. It returns `None` for a piece that cannot be split.
    pub fn blocks(&self, piece: &Piece, stored: &[u8]) -> Result<Option<Vec<Piece>>> {
        let codec = &self.object.source.layout.codec;
        match codec.fast() {
            Some(fast) if piece.kind == PieceKind::Chunk && granularity(codec).decode == Unit::BloscBlock => {
                self.object.cutter(piece.chunk as usize).split_frame(chunk::verified(fast, stored)?, 0)
            }
            _ => Ok(None),
        }
    }

    /// Decodes as little of a piece as its codec allows, and assembles it. This does not use the cache.
    fn decode_needed(
        &self,
        piece: &Piece,
        stored: &[u8],
        decoder: &mut Decoder,
        assembly: &mut AssemblyScratch,
        stats: &mut LocalStats,
    ) -> Result<()> {
        if let Some(blocks) = self.blocks(piece, stored)? {
            return in_pairs(&blocks, (0, stored), decoder, stats, |block, stored, decoder, stats| {
                self.decode_needed(block, stored, decoder, assembly, stats)
            });
        }
        let layout = &self.object.source.layout;
        let size = self.size();
        let len = self.decoded(piece).len();
        let start = Instant::now();
        stats.bytes_decoded += len as u64;
        let object_number = self.object.object_number(piece.chunk as usize);
        let mut whole = Buffer::default();
        let view = match (piece.kind, layout.codec.fast()) {
            (PieceKind::Raw, _) => return self.assemble_all(piece, stored, assembly, stats),
            (PieceKind::Block { header, index }, _) => {
                blosc::view(decoder, &header.block(index as usize), stored, size, &piece.needed)?
            }
            (PieceKind::Chunk, Some(fast @ FastChain { shuffle: None, compressor: None, .. })) => {
                let stored = chunk::verified(fast, stored)?;
                compress::expect_size(stored.len(), len)?;
                View::plain(stored, size, 0)
            }
            (PieceKind::Chunk, Some(fast)) if fast.shuffle == Some(size) && fast.inner_checksum_bytes() == 0 => {
                whole = std::mem::take(&mut decoder.chunk);
                chunk::expand(decoder, fast, stored, whole.first(len)?)?;
                View::shuffled(&whole[..len], size, 0)
            }
            // SAFETY: one task works on a piece, and the slice ends with this arm.
            (PieceKind::Chunk, _) if let Some(output) = unsafe { self.in_place(piece) } => {
                chunk::decode(decoder, layout, object_number, stored, output)?;
                stats.time_decode(len, start);
                stats.bytes_delivered += len as u64;
                return Ok(());
            }
            (PieceKind::Chunk, _) => {
                whole = std::mem::take(&mut decoder.chunk);
                chunk::decode(decoder, layout, object_number, stored, whole.first(len)?)?;
                View::plain(&whole[..len], size, 0)
            }
        };
        stats.time_decode(len, start);
        self.assemble(piece, &view, assembly, stats)?;
        if whole.size() > 0 {
            decoder.chunk = whole;
        }
        Ok(())
    }

    fn decode_all(
        &self,
        piece: &Piece,
        stored: &[u8],
        decoder: &mut Decoder,
        stats: &mut LocalStats,
    ) -> Result<Arc<Buffer>> {
        let mut decoded = Buffer::new(self.decoded(piece).len())?;
        let start = Instant::now();
        decode_into(decoder, self.object, piece, stored, &mut decoded)?;
        stats.time_decode(decoded.size(), start);
        stats.bytes_decoded += decoded.size() as u64;
        Ok(Arc::new(decoded))
    }

    fn assemble(
        &self,
        piece: &Piece,
        view: &View,
        assembly: &mut AssemblyScratch,
        stats: &mut LocalStats,
    ) -> Result<()> {
        let start = Instant::now();
        let needed = piece.needed.start / view.size()..piece.needed.end / view.size();
        for &number in &piece.placements {
            let placement = &self.object.plan.placements[number as usize];
            let writer = &self.writers[placement.target as usize];
            let numbers = placement.within(&needed);
            stats.bytes_delivered += (numbers.len() * writer.size()) as u64;
            writer.write(view, placement, numbers, assembly)?;
        }
        stats.time_assembly(start);
        Ok(())
    }

    /// Writes the fill value to the places of an absent chunk.
    pub fn fill(&self, chunk: usize, assembly: &mut AssemblyScratch, stats: &mut LocalStats) -> Result<()> {
        let layout = &self.object.source.layout;
        let mut value = layout.element.fill;
        // The writers expect the chunk's byte order.
        if layout.codec.swap {
            value.chunks_mut(layout.element.dtype.component().size()).for_each(<[u8]>::reverse);
        }
        let piece = self.object.cutter(chunk).whole(0..0);
        let view = View::constant(value, self.size());
        self.assemble(&piece, &view, assembly, stats).map_err(|error| self.object.with_location(chunk, error))
    }
}
