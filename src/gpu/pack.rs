//! Gives each piece its room in a wave, and starts its read.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    sync::Arc,
};

use tokio::sync::Mutex;

use super::{
    assemble::table_bytes,
    contents::{Holds, Item, Part},
    direct::{self, Direct},
    fill::{Fill, finish_with},
    schedule::{Waves, decoder_bytes, whole_table_bytes},
    slab::PAGE,
    tables::SCRATCH_ALIGNMENT,
    wave::Need,
    ways::Way,
};
use crate::{
    cuda::CuFileHandle,
    error::Result,
    fetch::{Executor, Gather, Located},
    io::Profile,
    plan::pieces::{self, Fusing, Piece, PieceKind},
    zarr::codec::Compressor,
};

/// No core's cache has to hold what the GPU decodes, so its reads are fused up to this size.
const SPAN_BYTES: u64 = 2 << 20;

/// Pieces are decoded to multiples of this, which the kernels' vector loads need.
const PIECE_ALIGNMENT: usize = 32;

pub struct Packer {
    /// By the source's id.
    ways: HashMap<u64, Way>,
    direct: Option<Direct>,
    waves: Mutex<Waves>,
}

impl Executor for Packer {
    fn whole_frames(&self, profile: &Profile) -> u64 {
        // The host must know where the blocks are, and never sees what cuFile reads.
        if self.direct.is_some_and(|direct| direct.required) && !profile.remote { 0 } else { profile.whole_frames }
    }

    async fn execute(self: Arc<Self>, mut located: Located) -> Result<()> {
        let (mut pieces, closed, way) =
            (std::mem::take(&mut located.pieces), Arc::new(located.closed()), &self.ways[&located.source.id]);
        for &chunk in &located.absent {
            let tables = located.plan.placements[located.plan.chunks[chunk].placements.clone()]
                .iter()
                .map(whole_table_bytes)
                .sum::<usize>()
                + 64;
            self.add(Item::Absent { object: closed.clone(), chunk }, tables).await?;
        }
        if pieces.is_empty() {
            return Ok(());
        }
        let direct = self.open_direct(&located, &pieces, way).await?;
        located.source.counters.set_gpu_route(format!(
            "{}; read {}",
            way.describe(),
            if direct.is_some() { "by cuFile" } else { "into pinned memory" }
        ));
        let fusing = match located.source.location.store.profile().fusing {
            _ if direct.is_some() => direct::FUSING,
            fusing if way.on_gpu => Fusing { longest: fusing.longest.max(SPAN_BYTES), ..fusing },
            fusing => fusing,
        };
        let spans = pieces::fuse(&mut pieces, fusing);
        let reader = Reader { object: Arc::new(located), closed, way, direct };
        let mut counted = HashSet::new();
        for span in spans {
            let mut rest = &pieces[span.pieces];
            while !rest.is_empty() {
                let taken = reader.start(&mut *self.waves.lock().await, rest, |chunk| counted.insert(chunk)).await?;
                rest = &rest[taken..];
            }
        }
        finish_with(reader.object).await
    }
}

impl Packer {
    /// `ways` has one for each of the request's sources.
    pub fn new(waves: Waves, ways: Vec<Way>, direct: Option<Direct>) -> Self {
        let ways = waves.shared.sources.iter().map(|source| source.id).zip(ways).collect();
        Self { ways, direct, waves: Mutex::new(waves) }
    }

    /// Runs the last wave, and waits for them all.
    pub async fn finish(&self) -> Result<()> {
        self.waves.lock().await.drain_to(0).await
    }

    /// Adds something that takes only tables.
    async fn add(&self, item: Item, tables: usize) -> Result<()> {
        let mut waves = self.waves.lock().await;
        let wave = waves.with_room(tables, 1).await?;
        wave.reserve(Need { tables, ..Need::default() }, 1);
        wave.add(item);
        Ok(())
    }

    pub async fn add_gathers(&self) -> Result<()> {
        let shared = self.waves.lock().await.shared.clone();
        for (gather, Gather { placements, .. }) in shared.gathers.iter().enumerate() {
            for (placement, tables) in placements.iter().map(whole_table_bytes).enumerate() {
                self.add(Item::Gather { gather, placement }, tables + 64).await?;
            }
        }
        Ok(())
    }

    async fn open_direct(
        &self,
        located: &Located,
        pieces: &[Piece],
        way: &Way,
    ) -> Result<Option<(Direct, Arc<CuFileHandle>)>> {
        let is_blosc =
            located.source.layout.codec.fast().is_some_and(|chain| chain.compressor == Some(Compressor::Blosc));
        let needs_host = !way.on_gpu || (is_blosc && pieces.iter().any(|piece| piece.kind == PieceKind::Chunk));
        let Some(direct) = self.direct.filter(|_| !needs_host) else { return Ok(None) };
        let mut sorted = pieces.to_vec();
        let reads = pieces::fuse(&mut sorted, direct::FUSING).len() as u64;
        let bytes: u64 = pieces.iter().map(|piece| piece.stored.end - piece.stored.start).sum();
        Ok(direct.open(located.stored(), bytes / reads).await?.map(|handle| (direct, handle)))
    }
}

/// Starts the reads of one object.
struct Reader<'a> {
    object: Arc<Located>,
    closed: Arc<Located>,
    way: &'a Way,
    direct: Option<(Direct, Arc<CuFileHandle>)>,
}

impl Reader<'_> {
    fn aligned(&self, wanted: &Range<u64>) -> Range<u64> {
        let own = self.object.stored().aligned(wanted);
        let page = if self.direct.is_some() { PAGE as u64 } else { 1 };
        own.start - own.start % page..own.end.next_multiple_of(page)
    }

    /// The room for a piece's decoded bytes. An uncompressed piece is its own.
    fn decoded_bytes(&self, piece: &Piece) -> usize {
        if piece.kind == PieceKind::Raw {
            0
        } else {
            piece.decoded_bytes(&self.object.plan).next_multiple_of(PIECE_ALIGNMENT)
        }
    }

    /// What a read that wants `wanted` and needs `need` does once it takes `piece` too.
    fn with(&self, (wanted, need): (Range<u64>, Need), piece: &Piece) -> (Range<u64>, Need) {
        let (plan, size) = (&self.object.plan, self.object.source.layout.element.dtype.size());
        let wanted = wanted.start..wanted.end.max(piece.stored.end);
        let (aligned, decoded) = (self.aligned(&wanted), self.decoded_bytes(piece));
        let placements = piece.placements.iter().map(|&number| &plan.placements[number as usize]);
        let placing: usize =
            placements.map(|placement| table_bytes(placement, placement.len().min(piece.needed.len() / size))).sum();
        let decoding = decoder_bytes(self.way, (piece.stored.end - piece.stored.start) as usize, decoded);
        (
            wanted,
            Need {
                stored: (aligned.end - aligned.start) as usize,
                decoded: need.decoded + decoded,
                tables: need.tables + placing + decoding,
            },
        )
    }

    /// Starts one read of as many of `pieces` as a wave has room for, and says how many that is. `is_first` is asked
    /// about each piece's chunk.
    async fn start(&self, waves: &mut Waves, pieces: &[Piece], mut is_first: impl FnMut(u32) -> bool) -> Result<usize> {
        let alignment = if self.aligned(&(1..1)).is_empty() { SCRATCH_ALIGNMENT } else { PAGE };
        let mut read = self.with((pieces[0].stored.clone(), Need::default()), &pieces[0]);
        let wave = waves.with_room(read.1.total(), alignment).await?;
        let mut taken = 1;
        while let Some(longer) = pieces.get(taken).map(|piece| self.with(read.clone(), piece))
            && longer.1.total() <= wave.room(alignment)
        {
            (read, taken) = (longer, taken + 1);
        }
        let (wanted, need) = read;
        let (aligned, [stored, decoded]) = (self.aligned(&wanted), wave.reserve(need, alignment));
        let mut next = decoded.start;
        let part = |piece: &Piece| {
            let offset = |position: u64| stored.start + (position - aligned.start) as usize;
            let (object, stored, decoded) =
                (self.closed.clone(), offset(piece.stored.start)..offset(piece.stored.end), next);
            next += self.decoded_bytes(piece);
            Part {
                object,
                piece: piece.clone(),
                stored,
                decoded,
                holds: Holds::Stored,
                by_gpu: self.way.on_gpu,
                counts: is_first(piece.chunk),
            }
        };
        let parts = pieces[..taken].iter().map(part).collect();
        let (queue, object, direct) = (wave.queue().clone(), self.object.clone(), self.direct.clone());
        wave.start(Fill { queue, object, direct, wanted, aligned, stored, decoded, parts }.run());
        Ok(taken)
    }
}
