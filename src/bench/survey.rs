//! Makes the reads that a workload needs, and decodes nothing: once to learn what they are, and then as a stage.

use std::{
    collections::{HashSet, VecDeque},
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use super::{
    files::{Extent, at_path},
    measure::{Pass, Trial, Work, or_reason},
    report::{Cache, Counted, Stage, ratio},
    workload::{IN_FLIGHT, Workload},
};
use crate::{
    Device,
    cpu::{HeldRead, Replay},
    error::{Result, error},
    fetch::{LocalStats, ObjectPieces, ReadContext, Request},
    memory::Buffer,
    pipeline::{self, Executor},
    plan::pieces::{self, CoalescedRead, PieceKind},
    runtime::{JobHandle, Tasks, interrupted, lock, yield_now},
};

/// A workload is cut to the batches that are read in this time, so that a run on slow storage ends soon too.
const SURVEY_TIME: Duration = Duration::from_secs(3);

/// The stored bytes, and the delivered ones, that are held for the decode and assembly stages: far more than a
/// processor's caches hold.
const HELD_BYTES: u64 = 256 << 20;

/// Bytes after which a task that reads from the page cache lets others have their turn.
const TURN_BYTES: u64 = 2 << 20;

/// What the first batches of a workload need.
pub struct Survey {
    pub workload: Arc<Workload>,
    /// How many batches that is.
    pub batches: usize,
    pub totals: Totals,
    pub files: Vec<Extent>,
    pub is_remote: bool,
    pub replay: Arc<Replay>,
}

#[derive(Default)]
pub struct Totals {
    /// Bytes read, with the gaps between pieces.
    read: u64,
    /// Bytes of the pieces.
    pub stored: u64,
    pub decoded: u64,
    pub has_blosc_blocks: bool,
}

/// What a survey gathers.
#[derive(Default)]
struct Notes {
    totals: Totals,
    /// The store's name, the key and the length of each object, in the order of first use.
    objects: Vec<(String, String, u64)>,
    seen: HashSet<(u64, u64)>,
    held: Vec<HeldRead>,
    held_bytes: u64,
}

impl Survey {
    pub fn new(workload: &Arc<Workload>) -> Result<Self> {
        let engine = &workload.array.engine;
        let notes = Arc::new(Mutex::new(Notes::default()));
        let start = Instant::now();
        let mut replay = Replay::new(engine.context().clone());
        let mut batches = 0;
        while batches == 0 || (batches < workload.batches.len() && start.elapsed() < SURVEY_TIME) {
            interrupted()?;
            let (mut request, shape) = workload.request(batches)?;
            start_reads(workload, &mut request, Some(notes.clone())).wait()?;
            let held = std::mem::take(&mut lock(&notes).held);
            if !held.is_empty() && batches as u64 * workload.batch_bytes() < HELD_BYTES {
                request.outputs.push(engine.allocate(Device::Cpu, shape, workload.dtype)?);
                // SAFETY: the reads are dense, and only the replay has the new output.
                unsafe { replay.add(&request, held) }?;
            }
            batches += 1;
        }
        let Notes { totals, objects, .. } = std::mem::take(&mut *lock(&notes));
        let is_remote = workload.array.joined.parts.iter().any(|part| part.source.location.store.profile().remote);
        let files = if is_remote { Vec::new() } else { at_path(engine, Path::new("."), |_| Ok(local_files(objects)))? };
        Ok(Self { workload: workload.clone(), batches, totals, files, is_remote, replay: Arc::new(replay) })
    }

    /// Bytes that are delivered for each byte of this kind.
    pub fn delivered_per(&self, counted: Counted) -> f64 {
        let delivered = self.batches as f64 * self.workload.batch_bytes() as f64;
        match counted {
            Counted::Stored | Counted::Uploaded => ratio(delivered, self.totals.read as f64),
            Counted::Decoded => ratio(delivered, self.totals.decoded as f64),
            Counted::Delivered => 1.0,
        }
    }

    /// The share of a pass's reads that exceeds the size of its files, and so must repeat earlier ones.
    pub fn reread_share(&self) -> f64 {
        let held: u64 = self.files.iter().map(|extent| extent.len).sum();
        if held == 0 { 0.0 } else { ratio(self.totals.read.saturating_sub(held) as f64, self.totals.read as f64) }
    }

    /// Starts each batch by `start`, with `in_flight` under way at once, and gives what `finish` makes of each.
    pub fn each_batch<P, T>(
        &self,
        in_flight: usize,
        deadline: Instant,
        mut start: impl FnMut(usize) -> Result<P>,
        mut finish: impl FnMut(P) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut under_way = VecDeque::new();
        let mut results = Vec::new();
        for batch in 0..self.batches {
            if under_way.len() == in_flight {
                results.push(finish(under_way.pop_front().expect("some are under way"))?);
                interrupted()?;
                if Instant::now() >= deadline {
                    break;
                }
            }
            under_way.push_back(start(batch)?);
        }
        for started in under_way {
            results.push(finish(started)?);
        }
        Ok(results)
    }
}

/// The survey, for a stage that cannot run without a store.
pub fn needed(survey: Option<&Survey>) -> Result<&Survey> {
    survey.ok_or_else(|| error!(Unsupported, "a plain file has no chunks"))
}

/// The files that hold these objects. A store that is a file, as a zip archive is, stands for all of its own.
fn local_files(objects: Vec<(String, String, u64)>) -> Vec<Extent> {
    let mut files = Vec::new();
    for objects in objects.chunk_by(|a, b| a.0 == b.0) {
        let root = PathBuf::from(&objects[0].0);
        match root.metadata() {
            Ok(status) if status.is_file() => files.push(Extent::new(root, status.len())),
            Ok(_) => files.extend(objects.iter().map(|(_, key, len)| Extent::new(root.join(key), *len))),
            Err(_) => {}
        }
    }
    let mut seen = HashSet::new();
    files.retain(|extent| seen.insert(extent.path.clone()));
    files
}

/// The stage of the store's own reads.
pub fn trial(survey: Option<&Survey>, cache: Cache) -> Result<Trial<'_>> {
    let work = needed(survey).and_then(|survey| {
        let workload = &survey.workload;
        let array = &survey.workload.array;
        let work: Work = Box::new(move |deadline| {
            if cache == Cache::Cold {
                array.engine.context().clear();
            }
            let before = array.stats().bytes_read;
            let start = |batch| Ok(start_reads(workload, &mut workload.request(batch)?.0, None));
            survey.each_batch(IN_FLIGHT, deadline, start, JobHandle::wait)?;
            Ok(Pass::of(array.stats().bytes_read - before))
        });
        (survey.totals.read > 0).then_some(work).ok_or_else(|| error!(Unsupported, "none of the chunks is stored"))
    });
    let stage = Stage::StoreReads;
    let method = "as planned".into();
    Ok(Trial { stage, method, counts: Counted::Stored, cache: Some(cache), work: or_reason(work)? })
}

/// Starts the reads of a request, which are taken out of it.
fn start_reads(workload: &Workload, request: &mut Request, notes: Option<Arc<Mutex<Notes>>>) -> JobHandle<()> {
    let engine = &workload.array.engine;
    let reads = std::mem::take(&mut request.reads);
    let context = engine.context().clone();
    let sources = request.sources.clone();
    let reader = Arc::new(Reader { context: context.clone(), notes });
    let plans = pipeline::plans(&sources, reads);
    JobHandle::start(&engine.context().quota, engine.settings.timeout, pipeline::drive(context, sources, plans, reader))
}

/// An executor that only reads.
struct Reader {
    context: Arc<ReadContext>,
    notes: Option<Arc<Mutex<Notes>>>,
}

impl Executor for Reader {
    async fn execute(self: Arc<Self>, mut located: ObjectPieces) -> Result<()> {
        let spans = pieces::coalesce(&mut located.pieces, located.source.location.store.profile().coalescing);
        if spans.is_empty() {
            return Ok(());
        }
        self.notes.iter().for_each(|notes| lock(notes).add(&located, &spans));
        let runners = spans.len().div_ceil(8).min(self.context.quota.threads());
        let closed = Arc::new(located.closed());
        let object = Arc::new(ObjectReads { reader: self, located, closed, spans, next: AtomicUsize::new(0) });
        let mut tasks = Tasks::new();
        (1..runners).for_each(|_| tasks.spawn(object.clone().run()));
        object.run().await?;
        tasks.join().await
    }
}

impl Notes {
    fn add(&mut self, located: &ObjectPieces, spans: &[CoalescedRead]) {
        let totals = &mut self.totals;
        totals.read += spans.iter().map(|span| span.stored.end - span.stored.start).sum::<u64>();
        for piece in &located.pieces {
            totals.stored += piece.stored.end - piece.stored.start;
            totals.decoded += piece.decoded_bytes(&located.plan) as u64;
            totals.has_blosc_blocks |= matches!(piece.kind, PieceKind::Block { .. });
        }
        if self.seen.insert((located.source.id, located.object().object)) {
            let store = &located.source.location.store;
            let object = located.stored();
            self.objects.push((store.name().to_owned(), object.key().to_owned(), object.len()));
        }
    }
}

struct ObjectReads {
    reader: Arc<Reader>,
    located: ObjectPieces,
    /// The object without its descriptor, for the spans that are held.
    closed: Arc<ObjectPieces>,
    spans: Vec<CoalescedRead>,
    next: AtomicUsize,
}

impl ObjectReads {
    /// Reads what the page cache holds here and now, and has the rest under way, as the CPU executor does.
    async fn run(self: Arc<Self>) -> Result<()> {
        let Reader { context, notes } = &*self.reader;
        let profile = self.located.source.location.store.profile();
        let mut tasks = Tasks::new();
        let mut tally = LocalStats::default();
        let mut buffer = Buffer::default();
        let mut yielded_at = 0;
        while let Some(span) = self.spans.get(self.next.fetch_add(1, Relaxed)) {
            let len = span.stored.end - span.stored.start;
            let start = Instant::now();
            if notes.is_none()
                && len <= TURN_BYTES
                && self.located.stored().read_cached(span.stored.start, buffer.first(len as usize)?)
            {
                tally.count_cached_reads(1, len as usize, start);
                if tally.bytes_read - yielded_at >= TURN_BYTES {
                    yielded_at = tally.bytes_read;
                    yield_now().await;
                }
                continue;
            }
            let ahead = context.read_ahead(len, &profile).await;
            let object = self.clone();
            let span = span.clone();
            tasks.spawn(async move {
                let _ahead = ahead;
                object.read(span).await
            });
        }
        self.located.source.counters.add(tally);
        tasks.join().await
    }

    async fn read(&self, span: CoalescedRead) -> Result<()> {
        let bytes = self.located.read(span.stored.clone()).await?;
        if let Some(mut notes) = self.reader.notes.as_deref().map(lock).filter(|notes| notes.held_bytes < HELD_BYTES) {
            notes.held_bytes += bytes.len() as u64;
            let pieces = self.located.pieces[span.pieces].to_vec();
            notes.held.push(HeldRead { object: self.closed.clone(), start: span.stored.start, bytes, pieces });
        }
        Ok(())
    }
}
