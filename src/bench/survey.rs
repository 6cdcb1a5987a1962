//! Makes the reads that a workload needs, without decoding them. It does so once to learn what they are, and then as
//! the stage of the store's reads.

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
    files::{MeasuredFile, at_path},
    measure::{PassResult, PassRunner, Trial, or_reason},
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

/// A task that reads from the page cache yields to other tasks after this many bytes.
const YIELD_BYTES: u64 = 2 << 20;

/// The reads and files that the first batches of a workload need.
pub struct Survey {
    pub workload: Arc<Workload>,
    /// The number of batches that were surveyed.
    pub batches: usize,
    pub totals: ReadTotals,
    pub files: Vec<MeasuredFile>,
    pub is_remote: bool,
    pub replay: Arc<Replay>,
}

#[derive(Default)]
pub struct ReadTotals {
    /// The bytes read, including the gaps between pieces.
    read: u64,
    /// The stored bytes of the pieces.
    pub stored: u64,
    pub decoded: u64,
    pub has_blosc_blocks: bool,
}

/// The findings of a survey while it runs.
#[derive(Default)]
struct Findings {
    totals: ReadTotals,
    /// The store's name, the key and the length of each object, in the order of first use.
    objects: Vec<(String, String, u64)>,
    seen: HashSet<(u64, u64)>,
    held: Vec<HeldRead>,
    held_bytes: u64,
}

impl Survey {
    pub fn new(workload: &Arc<Workload>) -> Result<Self> {
        let engine = &workload.array.engine;
        let findings = Arc::new(Mutex::new(Findings::default()));
        let start = Instant::now();
        let mut replay = Replay::new(engine.context().clone());
        let mut batches = 0;
        while batches == 0 || (batches < workload.batches.len() && start.elapsed() < SURVEY_TIME) {
            interrupted()?;
            let (mut request, shape) = workload.request(batches)?;
            start_reads(workload, &mut request, Some(findings.clone())).wait()?;
            let held = std::mem::take(&mut lock(&findings).held);
            if !held.is_empty() && batches as u64 * workload.batch_bytes() < HELD_BYTES {
                request.outputs.push(engine.allocate(Device::Cpu, shape, workload.dtype)?);
                // SAFETY: the reads are dense, and only the replay has the new output.
                unsafe { replay.add(&request, held) }?;
            }
            batches += 1;
        }
        let Findings { totals, objects, .. } = std::mem::take(&mut *lock(&findings));
        let is_remote = workload.array.joined.parts.iter().any(|part| part.source.location.store.profile().remote);
        let files = if is_remote { Vec::new() } else { at_path(engine, Path::new("."), |_| Ok(local_files(objects)))? };
        Ok(Self { workload: workload.clone(), batches, totals, files, is_remote, replay: Arc::new(replay) })
    }

    /// Returns how many bytes are delivered for each byte of this kind.
    pub fn delivered_per(&self, counted: Counted) -> f64 {
        let delivered = self.batches as f64 * self.workload.batch_bytes() as f64;
        match counted {
            Counted::Stored | Counted::Uploaded => ratio(delivered, self.totals.read as f64),
            Counted::Decoded => ratio(delivered, self.totals.decoded as f64),
            Counted::Delivered => 1.0,
        }
    }

    /// Returns the share of a pass's reads that exceeds the size of its files, and so must repeat earlier reads.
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

/// Returns the survey for a stage that cannot run without a store, or the reason why there is none.
pub fn required(survey: Option<&Survey>) -> Result<&Survey> {
    survey.ok_or_else(|| error!(Unsupported, "a plain file has no chunks"))
}

/// Lists the files that hold these objects. A store that is one file, such as a zip archive, holds all of its objects.
fn local_files(objects: Vec<(String, String, u64)>) -> Vec<MeasuredFile> {
    let mut files = Vec::new();
    for objects in objects.chunk_by(|a, b| a.0 == b.0) {
        let root = PathBuf::from(&objects[0].0);
        match root.metadata() {
            Ok(status) if status.is_file() => files.push(MeasuredFile::new(root, status.len())),
            Ok(_) => files.extend(objects.iter().map(|(_, key, len)| MeasuredFile::new(root.join(key), *len))),
            Err(_) => {}
        }
    }
    let mut seen = HashSet::new();
    files.retain(|extent| seen.insert(extent.path.clone()));
    files
}

/// Prepares the stage of the store's own reads.
pub fn trial(survey: Option<&Survey>, cache: Cache) -> Result<Trial<'_>> {
    let work = required(survey).and_then(|survey| {
        let workload = &survey.workload;
        let array = &survey.workload.array;
        let work: PassRunner = Box::new(move |deadline| {
            if cache == Cache::Cold {
                array.engine.context().clear();
            }
            let before = array.stats().bytes_read;
            let start = |batch| Ok(start_reads(workload, &mut workload.request(batch)?.0, None));
            survey.each_batch(IN_FLIGHT, deadline, start, JobHandle::wait)?;
            Ok(PassResult::of(array.stats().bytes_read - before))
        });
        (survey.totals.read > 0).then_some(work).ok_or_else(|| error!(Unsupported, "none of the chunks is stored"))
    });
    let stage = Stage::StoreReads;
    let method = "as planned".into();
    Ok(Trial { stage, method, counts: Counted::Stored, cache: Some(cache), work: or_reason(work)? })
}

/// Starts the reads of a request, which are taken out of it.
fn start_reads(workload: &Workload, request: &mut Request, findings: Option<Arc<Mutex<Findings>>>) -> JobHandle<()> {
    let engine = &workload.array.engine;
    let reads = std::mem::take(&mut request.reads);
    let context = engine.context().clone();
    let sources = request.sources.clone();
    let reader = Arc::new(ReadOnlyExecutor { context: context.clone(), findings });
    let plans = pipeline::plans(&sources, reads);
    JobHandle::start(&engine.context().quota, engine.settings.timeout, pipeline::drive(context, sources, plans, reader))
}

/// An executor that only reads.
struct ReadOnlyExecutor {
    context: Arc<ReadContext>,
    findings: Option<Arc<Mutex<Findings>>>,
}

impl Executor for ReadOnlyExecutor {
    async fn execute(self: Arc<Self>, mut object_pieces: ObjectPieces) -> Result<()> {
        let reads =
            pieces::coalesce(&mut object_pieces.pieces, object_pieces.source.location.store.profile().coalescing);
        if reads.is_empty() {
            return Ok(());
        }
        self.findings.iter().for_each(|findings| lock(findings).add(&object_pieces, &reads));
        let runners = reads.len().div_ceil(8).min(self.context.quota.threads());
        let closed = Arc::new(object_pieces.closed());
        let object = Arc::new(ObjectReads { reader: self, object_pieces, closed, reads, next: AtomicUsize::new(0) });
        let mut tasks = Tasks::new();
        (1..runners).for_each(|_| tasks.spawn(object.clone().run()));
        object.run().await?;
        tasks.join().await
    }
}

impl Findings {
    fn add(&mut self, object_pieces: &ObjectPieces, reads: &[CoalescedRead]) {
        let totals = &mut self.totals;
        totals.read += reads.iter().map(|read| read.stored.end - read.stored.start).sum::<u64>();
        for piece in &object_pieces.pieces {
            totals.stored += piece.stored.end - piece.stored.start;
            totals.decoded += piece.decoded_bytes(&object_pieces.plan) as u64;
            totals.has_blosc_blocks |= matches!(piece.kind, PieceKind::Block { .. });
        }
        if self.seen.insert((object_pieces.source.id, object_pieces.object().object)) {
            let store = &object_pieces.source.location.store;
            let object = object_pieces.stored();
            self.objects.push((store.name().to_owned(), object.key().to_owned(), object.len()));
        }
    }
}

struct ObjectReads {
    reader: Arc<ReadOnlyExecutor>,
    object_pieces: ObjectPieces,
    /// The object without its descriptor, for the reads that are held.
    closed: Arc<ObjectPieces>,
    reads: Vec<CoalescedRead>,
    next: AtomicUsize,
}

impl ObjectReads {
    /// Reads at once what the page cache holds, and starts the other reads in the background, as the CPU executor does.
    async fn run(self: Arc<Self>) -> Result<()> {
        let ReadOnlyExecutor { context, findings } = &*self.reader;
        let profile = self.object_pieces.source.location.store.profile();
        let mut tasks = Tasks::new();
        let mut stats = LocalStats::default();
        let mut buffer = Buffer::default();
        let mut yielded_at = 0;
        while let Some(read) = self.reads.get(self.next.fetch_add(1, Relaxed)) {
            let len = read.stored.end - read.stored.start;
            let start = Instant::now();
            if findings.is_none()
                && len <= YIELD_BYTES
                && self.object_pieces.stored().read_cached(read.stored.start, buffer.first(len as usize)?)
            {
                stats.count_cached_reads(1, len as usize, start);
                if stats.bytes_read - yielded_at >= YIELD_BYTES {
                    yielded_at = stats.bytes_read;
                    yield_now().await;
                }
                continue;
            }
            let ahead = context.read_ahead(len, &profile).await;
            let object = self.clone();
            let read = read.clone();
            tasks.spawn(async move {
                let _ahead = ahead;
                object.read(read).await
            });
        }
        self.object_pieces.source.counters.add(stats);
        tasks.join().await
    }

    async fn read(&self, read: CoalescedRead) -> Result<()> {
        let bytes = self.object_pieces.read(read.stored.clone()).await?;
        if let Some(mut findings) =
            self.reader.findings.as_deref().map(lock).filter(|findings| findings.held_bytes < HELD_BYTES)
        {
            findings.held_bytes += bytes.len() as u64;
            let pieces = self.object_pieces.pieces[read.pieces].to_vec();
            findings.held.push(HeldRead { object: self.closed.clone(), start: read.stored.start, bytes, pieces });
        }
        Ok(())
    }
}
