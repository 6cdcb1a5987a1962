//! Writes the tables that describe a wave's items, and queues its kernels.

use std::{ops::Range, sync::Arc};

use super::{
    assemble::{Assembly, Decoded},
    contents::{SlabContent, StagedPiece, WaveItem, WaveResources},
    decode::{DecodeLaunches, DecodeList, Timing},
    decoder::{Codec, STREAM_BYTES},
    kernels,
    slab::{Slab, Staging, Upload},
    stream::{Container, PieceStatus, StreamDescriptor},
    tables::Tables,
};
use crate::{
    cuda::GuardedStream,
    error::Result,
    fetch::LocalStats,
    memory::Region,
    plan::pieces::{Piece, PieceKind},
    runtime::lock,
    zarr::{
        blosc::Shuffle,
        codec::{Compressor, Covers},
    },
};

/// The results of a launch, which can be read once its queued work is done.
pub struct Launched {
    statuses: Region,
    /// What each item adds to its array's statistics, unless the GPU refuses it.
    pub item_stats: Vec<LocalStats>,
    pub timings: Vec<Timing>,
}

impl Launched {
    /// # Safety
    ///
    /// The queued work must be done.
    pub unsafe fn status(&self, item: usize) -> PieceStatus {
        // SAFETY: the download has ended.
        bytemuck::pod_read_unaligned(unsafe {
            self.statuses.part(item * size_of::<PieceStatus>(), size_of::<PieceStatus>())
        })
    }
}

/// The tables of a wave, and the addresses in them that the kernels are given.
struct WaveTables {
    tables: Tables,
    decodes: DecodeLaunches,
    /// The address and the length of the assemble kernel's list of tiles.
    tiles: (u64, u32),
    statuses: u64,
    item_stats: Vec<LocalStats>,
}

/// Queues the `uploads`, and then the decoding and the assembly of `items`. Tables and scratch go into the slab's
/// `free` part. This may block.
pub fn launch(
    queue: &GuardedStream<WaveResources>,
    items: &[WaveItem],
    uploads: &[Upload],
    free: Range<usize>,
) -> Result<Launched> {
    let state = &queue.state;
    let stream = queue.stream();
    // SAFETY: the wave's reads and decodes on the host have ended, and the queue keeps their staging.
    uploads.iter().try_for_each(|upload| unsafe { upload.queue(stream) })?;

    let mut slab = queue.slab.clone();
    let mut free = free;
    let mut laid_out = lay_out(queue, items, slab.address(free.start)..slab.address(free.end))?;
    // The room for tables was an estimate, which tiny Blosc blocks or a frame of an unexpected codec can exceed.
    while laid_out.tables.size() > free.len() {
        slab = Arc::new(Slab::allocate(state.gpu.context, Slab::size_for(laid_out.tables.size()).next_power_of_two())?);
        free = 0..slab.len();
        laid_out = lay_out(queue, items, slab.address(0)..slab.address(free.end))?;
    }
    let WaveTables { tables, decodes, tiles: (tiles, count), statuses, item_stats } = laid_out;
    let written = free.start..free.start + tables.bytes().len();
    let staging = queue.keep(Staging::allocate(&slab, written.clone())?);
    // The statuses come back to where they were uploaded from.
    let first_status = (statuses - slab.address(0)) as usize;
    let returned = first_status..first_status + items.len() * size_of::<PieceStatus>();

    let kernels = state.gpu.kernels()?;
    for output in &state.outputs {
        lock(&queue.writes).extend(output.begin_writes()?);
    }
    // SAFETY: nothing else uses the free part. The queue keeps every slab and tensor that the tables name, and no two
    // placements of a request write one element.
    unsafe {
        staging.region(written.clone()).part(0, written.len()).copy_from_slice(tables.bytes());
        staging.upload(written, stream)?;
        let timings = decodes.launch(kernels, statuses, stream)?;
        // Assembly must wait for work that the caller queued on its own buffer, but decoding need not.
        state.outputs.iter().filter_map(|output| output.free_after()).try_for_each(|event| stream.wait_for(event))?;
        kernels::launch(stream, &kernels.assemble, count, &[&tiles, &count, &statuses])?;
        staging.download(returned.clone(), returned.start, stream)?;
        Ok(Launched { statuses: staging.region(returned), item_stats, timings })
    }
}

/// Builds the tables for `items`, as they will lie at the device addresses `room`.
fn lay_out(queue: &GuardedStream<WaveResources>, items: &[WaveItem], room: Range<u64>) -> Result<WaveTables> {
    let state = &queue.state;
    let assembly = Assembly::new(&state.destinations);
    let mut builder = WaveTablesBuilder {
        wave: queue,
        tables: Tables::new(room),
        decoding: DecodeList::default(),
        assembly,
        stats: LocalStats::default(),
    };
    let mut statuses = Vec::with_capacity(items.len());
    let mut item_stats = Vec::with_capacity(items.len());
    for (number, item) in (0..).zip(items) {
        statuses.push(if builder.add(item, number)? { PieceStatus::default() } else { PieceStatus::REFUSED });
        item_stats.push(std::mem::take(&mut builder.stats));
    }
    let WaveTablesBuilder { mut tables, decoding, assembly, .. } = builder;
    let decodes = decoding.lay_out(&mut tables, state.gpu.kernels()?, queue.stream())?;
    let tiles = assembly.lay_out(&mut tables);
    let statuses = tables.push(&statuses);
    Ok(WaveTables { tables, decodes, tiles, statuses, item_stats })
}

/// Collects the table entries of a wave, item by item.
struct WaveTablesBuilder<'a> {
    wave: &'a WaveResources,
    tables: Tables,
    decoding: DecodeList,
    assembly: Assembly<'a>,
    /// The statistics of the item that is being added.
    stats: LocalStats,
}

/// A piece in the slab, with the index of its status.
#[derive(Clone, Copy)]
struct PieceInSlab<'a> {
    staged: &'a StagedPiece,
    status: u32,
}

impl WaveTablesBuilder<'_> {
    /// Adds the entries for an item, and returns false if no kernel can take it. So do the other `add` methods.
    fn add(&mut self, item: &WaveItem, status: u32) -> Result<bool> {
        match *item {
            WaveItem::Piece(ref staged) => return self.add_piece(PieceInSlab { staged, status }),
            WaveItem::Absent { ref object, chunk } => {
                let fill = self.tables.push(&object.source.layout.element.fill);
                for placement in &object.plan.placements[object.plan.chunks[chunk].placements.clone()] {
                    self.stats.bytes_delivered += self.assembly.fill(&mut self.tables, fill, status, placement)? as u64;
                }
            }
            WaveItem::Gather { gather, placement } => {
                let gather = &self.wave.state.gathers[gather];
                let address = gather.input.as_ptr() as u64;
                let bytes = 0..gather.input.nbytes();
                let from =
                    Decoded { address, needed: bytes.clone(), bytes, shuffle: Shuffle::None, typesize: 1, status };
                self.assembly.place(&mut self.tables, &from, &gather.placements[placement])?;
            }
        }
        Ok(true)
    }

    fn add_piece(&mut self, at: PieceInSlab) -> Result<bool> {
        let StagedPiece { piece, decoded, content, .. } = at.staged;
        match (content, piece.kind) {
            (SlabContent::Decoded, _) => self.place(at, piece, *decoded, (Shuffle::None, 1)).map(|()| true),
            (SlabContent::Stored(stored, staging), PieceKind::Chunk) => {
                self.add_chunk(at, stored.clone(), staging.as_ref())
            }
            (SlabContent::Stored(stored, _), _) => self.add_block(at, piece, stored.clone(), *decoded),
        }
    }

    fn add_chunk(&mut self, at: PieceInSlab, mut stored: Range<usize>, staging: Option<&Arc<Staging>>) -> Result<bool> {
        let StagedPiece { object, piece, decoded, .. } = at.staged;
        let Some(chain) = object.source.layout.codec.fast() else { return Ok(false) };
        let bytes = piece.decoded_bytes(&object.plan);
        if chain.crc32c {
            if stored.len() <= 4 {
                return Ok(false);
            }
            self.decoding.check_crc32c(at.status, self.wave.slab.address(stored.start), stored.len());
            stored.end -= 4;
        }
        if chain.fletcher32 == Some(Covers::Stored) {
            if !(5..STREAM_BYTES).contains(&stored.len()) {
                return Ok(false);
            }
            self.decoding.fletcher32.add(at.status, self.wave.slab.address(stored.start), stored.len(), 1);
            stored.end -= 4;
        }
        let expanded = bytes + chain.inner_checksum_bytes();
        let shuffle = match chain.shuffle {
            Some(size) if !bytes.is_multiple_of(size) => return Ok(false),
            Some(size) => (Shuffle::Byte, size),
            None => (Shuffle::None, 1),
        };
        let (codec, container) = match chain.compressor {
            None if stored.len() != expanded => return Ok(false),
            None => {
                self.stats.bytes_decoded += bytes as u64;
                return self.place_chunk(at, stored, shuffle).map(|()| true);
            }
            Some(Compressor::Blosc) => return staging.map_or(Ok(false), |staging| self.add_frame(at, stored, staging)),
            Some(Compressor::Lz4) => (Codec::Lz4, Container::Sized),
            Some(Compressor::Zstd) => (Codec::Zstd, Container::Bare),
            Some(Compressor::Zlib) => (Codec::Zlib, Container::Bare),
            Some(Compressor::Gzip) => (Codec::Gzip, Container::Bare),
        };
        let fit = self.add_streams(at, codec, container, stored, *decoded..decoded + expanded, 1);
        Ok(fit && self.place_chunk(at, *decoded..decoded + expanded, shuffle).map(|()| true)?)
    }

    /// Places a whole chunk from these bytes of the slab. Any bytes beyond the chunk's size are its Fletcher-32.
    fn place_chunk(
        &mut self,
        at: PieceInSlab,
        expanded: Range<usize>,
        (shuffle, typesize): (Shuffle, usize),
    ) -> Result<()> {
        let StagedPiece { object, piece, .. } = at.staged;
        let address = self.wave.slab.address(expanded.start);
        if expanded.len() > piece.decoded_bytes(&object.plan) {
            self.decoding.fletcher32.add(at.status, address, expanded.len(), typesize);
        }
        let needed = piece.needed.clone();
        let from = Decoded { address, bytes: 0..expanded.len(), needed, shuffle, typesize, status: at.status };
        self.assemble(at, piece, &from)
    }

    /// Adds the needed blocks of a whole Blosc frame. They are found from the host's copy of its table.
    fn add_frame(&mut self, at: PieceInSlab, stored: Range<usize>, staging: &Arc<Staging>) -> Result<bool> {
        let StagedPiece { object, piece, decoded, .. } = at.staged;
        // SAFETY: the read has ended, and an upload only reads these bytes.
        let region = unsafe { staging.region(stored.clone()) };
        // SAFETY: as above.
        let bytes = unsafe { std::slice::from_raw_parts(region.as_ptr(), region.len()) };
        let Ok(Some(blocks)) = object.cutter(piece.chunk as usize).split_frame(bytes, stored.start as u64) else {
            return Ok(false);
        };
        if let Some(largest) = blocks.iter().filter_map(Piece::blosc_stream_bytes).max() {
            self.wave.state.route(&object.source).rates.add_stream_size(largest);
        }
        for block in &blocks {
            let stored = block.stored.start as usize..block.stored.end as usize;
            if !self.add_block(at, block, stored, decoded + block.decoded_range(&object.plan).start)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Adds a Blosc block, or a range of uncompressed bytes.
    fn add_block(&mut self, at: PieceInSlab, piece: &Piece, stored: Range<usize>, decoded: usize) -> Result<bool> {
        let block = match piece.kind {
            PieceKind::Block { header, index } => header.block(index as usize),
            PieceKind::Chunk => return Ok(false),
            PieceKind::Raw => {
                self.stats.bytes_decoded += stored.len() as u64;
                return self.place(at, piece, stored.start, (Shuffle::None, 1)).map(|()| true);
            }
        };
        let Some(codec) = Codec::of_blosc(block.codec) else { return Ok(false) };
        let target = decoded..decoded + block.decoded.len();
        let fit = self.add_streams(at, codec, Container::BloscBlock, stored, target, block.streams);
        Ok(fit && self.place(at, piece, decoded, (block.shuffle, block.typesize)).map(|()| true)?)
    }

    /// Adds `count` streams that decode to equal parts of `target`, if a decoder can take them.
    fn add_streams(
        &mut self,
        at: PieceInSlab,
        codec: Codec,
        container: Container,
        stored: Range<usize>,
        target: Range<usize>,
        count: usize,
    ) -> bool {
        let sizes_fit =
            stored.len().max(target.len()) < STREAM_BYTES && !target.is_empty() && target.len().is_multiple_of(count);
        let Some(decoder) = self.wave.state.decoder(&at.staged.object.source, codec).filter(|_| sizes_fit) else {
            return false;
        };
        let each = target.len() / count;
        for position in 0..count {
            let stream = StreamDescriptor {
                source: self.wave.slab.address(stored.start),
                target: self.wave.slab.address(target.start + position * each),
                source_size: stored.len() as u32,
                target_size: each as u32,
                piece: at.status,
                container: container as u32,
                position: position as u32,
                unused: 0,
            };
            self.decoding.add(decoder, stream);
        }
        self.stats.bytes_decoded += target.len() as u64;
        true
    }

    /// Adds the placements of a piece whose decoded bytes start at the offset `decoded` of the slab.
    fn place(
        &mut self,
        at: PieceInSlab,
        piece: &Piece,
        decoded: usize,
        (shuffle, typesize): (Shuffle, usize),
    ) -> Result<()> {
        let address = self.wave.slab.address(decoded);
        let bytes = piece.decoded_range(&at.staged.object.plan);
        let needed = piece.needed.clone();
        self.assemble(at, piece, &Decoded { address, bytes, needed, shuffle, typesize, status: at.status })
    }

    /// Adds each placement of a piece to the assembly.
    fn assemble(&mut self, at: PieceInSlab, piece: &Piece, from: &Decoded) -> Result<()> {
        let plan = &at.staged.object.plan;
        for &placement in &piece.placements {
            self.stats.bytes_delivered +=
                self.assembly.place(&mut self.tables, from, &plan.placements[placement as usize])? as u64;
        }
        Ok(())
    }
}
