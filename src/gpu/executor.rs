//! Packs the pieces of a request into waves, within its share of the memory budget.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_task::Task;

use super::{
    assemble::{Destination, table_bytes},
    check::{Feature, Outcome},
    decode::Load,
    device::Gpu,
    direct::{self, Direct},
    fill::{Fill, finish_with},
    route::Decoder,
    slab::{PAGE, Slab},
    staged,
    tables::SCRATCH_ALIGNMENT,
    wave::{Holds, Item, Need, Part, Wave},
    ways::{self, Way},
};
use crate::{
    Decode, ErrorKind, Io, Tensor,
    cuda::CuFileHandle,
    error::{Error, Result, error},
    fetch::{self, Context, Executor, Gather, Located, Request, Source, Tally, Target},
    io::Profile,
    memory::{CudaBuffer, Lease},
    plan::{
        Placement, Plan, Planner,
        pieces::{self, Fusing, Piece, PieceKind},
    },
    runtime::{blocking, lock, spawn, watch},
    zarr::codec::Compressor,
};

/// Waves of one request at once: one being read, one uploaded and one decoded.
const WAVES: usize = 3;

/// The size of a slab, unless the budget is smaller or a piece is larger. It holds a thousand Blosc streams, and two
/// or three such waves fill a large GPU.
const SLAB_BYTES: usize = 256 << 20;
const LEAST_SLAB_BYTES: usize = 1 << 20;

/// No core's cache has to hold what the GPU decodes, so its reads are fused up to this size.
const SPAN_BYTES: u64 = 2 << 20;

/// Pieces are decoded to multiples of this, which the kernels' vector loads need.
const PIECE_ALIGNMENT: usize = 32;

/// The options of a handle that steer its reads to a GPU.
#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub decode: Decode,
    pub io: Io,
    pub timeout: Duration,
}

/// What the waves of one request share. It outlives their queued work.
pub struct Shared {
    pub gpu: &'static Gpu,
    pub context: Arc<Context>,
    /// The store that errors of the device name.
    pub name: String,
    pub outputs: Vec<Tensor>,
    pub destinations: Vec<Destination>,
    pub gathers: Vec<Gather>,
    sources: Vec<Arc<Source>>,
    /// The LZ4 decoder that the self-check is testing.
    lz4: Option<Decoder>,
    _normalisations: Vec<Arc<CudaBuffer>>,
    /// One for each wave that may exist at once.
    leases: Mutex<Vec<Lease>>,
}

impl Shared {
    pub fn may_use(&self, decoder: Decoder) -> bool {
        matches!(self.gpu.health().outcome(Feature::Decoder(decoder)), Outcome::Passed)
    }

    /// The decoder for a wave's streams of the format of `decoder`.
    pub fn choose(&self, decoder: Decoder, load: Load) -> Decoder {
        match (decoder, self.lz4) {
            (Decoder::Lz4, Some(tested)) => tested,
            (Decoder::Lz4, None) if self.may_use(Decoder::NvcompLz4) => self.gpu.rates.faster_lz4(load),
            _ => decoder,
        }
    }

    /// Counts what belongs to no one array.
    pub fn count(&self, tally: Tally) {
        if let Some(source) = self.sources.first() {
            source.counters.add(tally);
        }
    }

    pub fn blame(&self, error: Error) -> Error {
        error.at(&self.name, "")
    }
}

/// Runs a request whose outputs are on the GPU of this ordinal. It must be awaited within a job.
pub async fn execute(ordinal: u32, context: Arc<Context>, request: Request, options: Options) -> Result<()> {
    let gpu = match Gpu::started(ordinal) {
        Some(gpu) => gpu,
        None => {
            watch(&format!("cuda:{ordinal}"), "", "it to start", blocking(move || Gpu::start(ordinal, options.timeout)))
                .await??
        }
    };
    match gpu.health().outcome(Feature::Assembly) {
        Outcome::Passed => run(gpu, context, request, options, None).await,
        Outcome::Missing(cause) | Outcome::Failed(cause) => {
            staged::execute(gpu, context, request, options, cause).await
        }
    }
}

/// As [`execute`], on a device that need not have been checked, and with `lz4` as the LZ4 decoder.
pub(super) async fn run(
    gpu: &'static Gpu,
    context: Arc<Context>,
    request: Request,
    options: Options,
    lz4: Option<Decoder>,
) -> Result<()> {
    let Request { sources, outputs, targets, reads, gathers } = request;
    let name = sources
        .first()
        .map_or_else(|| format!("cuda:{}", gpu.context.ordinal()), |source| source.location.store.name().into());
    let blame = |error: Error| error.at(&name, "");
    let mut plans = Planner::new(sources.iter().map(|source| source.layout.clone()).collect(), reads).peekable();
    let first = plans.next();
    let ways = ways::choose(gpu, &context, &sources, first.as_ref(), options.decode)?;
    let slab_bytes = slab_bytes(&context, &sources, &ways, first.as_ref(), &gathers, plans.peek().is_none());
    let direct = watch(&name, "", "cuFile to start", Direct::choose(gpu.context, options.io, gpu.likely_direct))
        .await
        .map_err(blame)?;
    let (destinations, _normalisations) =
        watch(&name, "", "the GPU", destinations(gpu, &outputs, targets, options.timeout)).await.map_err(blame)?;

    // With one lease of its own a request can always go on, so it never waits for memory while it holds descriptors.
    let leases = Mutex::new(vec![context.waves.lease(slab_bytes as u64).await]);
    let shared = Shared {
        gpu,
        context: context.clone(),
        name,
        outputs,
        destinations,
        gathers,
        sources: sources.clone(),
        lz4,
        _normalisations,
        leases,
    };
    let waves = tokio::sync::Mutex::new(Waves {
        shared: Arc::new(shared),
        slab_bytes,
        open: None,
        running: VecDeque::new(),
        alone: false,
    });
    let packer = Arc::new(Packer { ways: sources.iter().map(|source| source.id).zip(ways).collect(), direct, waves });
    packer.add_gathers().await?;
    fetch::run_plans(context, sources, first.into_iter().chain(plans), packer.clone()).await?;
    packer.waves.lock().await.drain_to(0).await
}

async fn destinations(
    gpu: &'static Gpu,
    outputs: &[Tensor],
    targets: Vec<Target>,
    timeout: Duration,
) -> Result<(Vec<Destination>, Vec<Arc<CudaBuffer>>)> {
    let (mut destinations, mut tables) = (Vec::with_capacity(targets.len()), Vec::new());
    for Target { output, conversion } in targets {
        let (address, dtype) = (outputs[output].as_ptr() as u64, conversion.normalised_in());
        if !address.is_multiple_of(conversion.to.component().size() as u64) {
            return Err(error!(InvalidArgument, "`out` is not aligned for {}, as a GPU needs", conversion.to));
        }
        let mut normalisation = 0;
        if let Some(table) = conversion.normalise.clone() {
            let table = match gpu.normalisations.get(&table, dtype) {
                Some(known) => known,
                None => blocking(move || gpu.normalisations.upload(gpu.context, &table, dtype, timeout)).await??,
            };
            normalisation = table.address();
            tables.push(table);
        }
        destinations.push(Destination { address, conversion, normalisation });
    }
    Ok((destinations, tables))
}

/// The size of this request's slabs: its share of the budget, or less where `first` is all of it and needs less, or
/// more where one chunk may.
fn slab_bytes(
    context: &Context,
    sources: &[Arc<Source>],
    ways: &[Way],
    first: Option<&Plan>,
    gathers: &[Gather],
    is_all: bool,
) -> usize {
    let budget = context.waves.bytes() as usize;
    let mut total: usize = gathers.iter().flat_map(|gather| &gather.placements).map(whole_table_bytes).sum();
    let mut largest = 0;
    for (plan, object) in first.iter().flat_map(|plan| plan.objects.iter().map(move |object| (plan, object))) {
        let (way, chain) = (&ways[object.source as usize], sources[object.source as usize].layout.codec.fast());
        let is_cut = chain.is_some_and(|chain| {
            !chain.crc32c && chain.shuffle.is_none() && matches!(chain.compressor, None | Some(Compressor::Blosc))
        });
        for chunk in &plan.chunks[object.chunks.clone()] {
            let placements: usize = plan.placements[chunk.placements.clone()].iter().map(whole_table_bytes).sum();
            let need =
                2 * (chunk.bytes + SCRATCH_ALIGNMENT) + placements + decoder_bytes(way, chunk.bytes, chunk.bytes);
            total += need;
            largest = largest.max(if is_cut { 0 } else { need });
        }
    }
    let size = |bytes: usize| Slab::size_for(bytes + Wave::FIXED_TABLES + 2 * PAGE);
    // A power of two, or three quarters of one, is a size that the pool does not round up.
    let whole = |bytes: usize| {
        [3, 2]
            .map(|parts| (1 << bytes.max(4).ilog2()) / 2 * parts)
            .into_iter()
            .find(|&size| size <= bytes)
            .unwrap_or(bytes)
    };
    let share = whole(budget / WAVES).clamp(LEAST_SLAB_BYTES.min(whole(budget)).max(size(0)), SLAB_BYTES);
    let wanted = if is_all { size(total).next_power_of_two().max(LEAST_SLAB_BYTES).min(share) } else { share };
    wanted.max(size(largest).min(whole(budget)))
}

fn whole_table_bytes(placement: &Placement) -> usize {
    table_bytes(placement, placement.len())
}

/// About how many bytes of tables and scratch the decoding of one piece takes.
fn decoder_bytes(way: &Way, stored: usize, decoded: usize) -> usize {
    way.decoder.filter(|_| way.on_gpu).map_or(64, |decoder| decoder.scratch_bytes(stored, decoded))
}

/// The waves of one request.
struct Waves {
    shared: Arc<Shared>,
    slab_bytes: usize,
    open: Option<Wave>,
    /// Oldest first.
    running: VecDeque<Task<Result<()>>>,
    /// Whether the youngest is larger than its lease.
    alone: bool,
}

impl Waves {
    /// Closes the open wave, and waits until at most `most` are running.
    async fn drain_to(&mut self, most: usize) -> Result<()> {
        self.running.extend(self.open.take().map(|wave| spawn(wave.run())));
        while self.running.len() > most {
            self.running.pop_front().expect("there are more than `most`").await?;
        }
        Ok(())
    }

    /// A wave with room for `need` bytes, of which the stored ones start at a multiple of `alignment`.
    async fn with_room(&mut self, need: usize, alignment: usize) -> Result<&mut Wave> {
        if self.open.as_ref().is_none_or(|wave| wave.room(alignment) < need) {
            let least = Slab::size_for(need + Wave::FIXED_TABLES + 2 * SCRATCH_ALIGNMENT);
            let slab = self.next_slab(least).await.map_err(|error| self.shared.blame(error))?;
            self.open = Some(Wave::new(self.shared.clone(), slab).map_err(|error| self.shared.blame(error))?);
        }
        Ok(self.open.as_mut().expect("a wave has just been opened"))
    }

    async fn next_slab(&mut self, least: usize) -> Result<Slab> {
        self.drain_to(usize::MAX).await?;
        let leases = {
            let mut leases = lock(&self.shared.leases);
            let wanted = leases.len() <= self.running.len() && leases.len() < WAVES;
            leases.extend(wanted.then(|| self.shared.context.waves.try_lease(self.slab_bytes as u64)).flatten());
            leases.len()
        };
        let was_alone = std::mem::replace(&mut self.alone, least > self.slab_bytes);
        self.drain_to(if was_alone || self.alone { 0 } else { leases - 1 }).await?;
        loop {
            let size = self.slab_bytes.max(least);
            match watch(&self.shared.name, "", "GPU memory", Slab::new(self.shared.gpu.context, size)).await {
                // The model needs the memory more. Fewer waves, and then smaller ones, are only slower.
                Err(error) if error.kind() == ErrorKind::OutOfMemory && !self.running.is_empty() => {
                    self.drain_to(self.running.len() - 1).await?
                }
                Err(error) if error.kind() == ErrorKind::OutOfMemory && size > least => {
                    self.slab_bytes = (size / 2).next_multiple_of(PAGE).min(size - PAGE)
                }
                slab => return slab,
            }
        }
    }
}

struct Packer {
    /// By the source's id.
    ways: std::collections::HashMap<u64, Way>,
    direct: Option<Direct>,
    waves: tokio::sync::Mutex<Waves>,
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
        let mut counted = std::collections::HashSet::new();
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
    /// Adds something that takes only tables.
    async fn add(&self, item: Item, tables: usize) -> Result<()> {
        let mut waves = self.waves.lock().await;
        let wave = waves.with_room(tables, 1).await?;
        wave.reserve(Need { tables, ..Need::default() }, 1);
        wave.add(item);
        Ok(())
    }

    async fn add_gathers(&self) -> Result<()> {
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
