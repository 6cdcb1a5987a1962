//! Reads files block by block with many reads under way, as fio does.

use std::{
    fs::File,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;

use super::{
    Options,
    files::{Files, at_path},
    histogram::Recorder,
    measure::{PassResult, PassRunner},
    report::Pattern,
};
use crate::{
    error::{Error, Result, bail},
    io::sys,
    loader::random::{Key, Permutation},
    reader::engine::Engine,
    runtime::{BLOCKING_THREADS, JobHandle, blocking, machine, named_wait},
};

/// The offset and the length of a direct read must be multiples of this.
const ALIGNMENT: u64 = 4096;

/// The most files that are read. Each of a stage's methods keeps all of them open.
const FILES: usize = 256;

/// The most blocks of one pass, whose order is held in memory.
const BLOCKS: u64 = 1 << 20;

/// A worker reads for this long, and then reports progress and checks whether it has been cancelled.
const BURST: Duration = Duration::from_millis(250);

/// Open files, and the order in which their blocks are read.
pub struct Blocks<F> {
    /// The open files, each with its name.
    files: Vec<(F, String)>,
    /// The file, the offset and the length of each block.
    order: Vec<(usize, u64, usize)>,
    next: AtomicUsize,
    latencies: Recorder,
}

/// One read, which may reach past the end of its file.
pub struct BlockRead<'a, F> {
    pub file: &'a F,
    pub offset: u64,
    pub len: usize,
    name: &'a str,
    taken_at: Instant,
    latencies: &'a Recorder,
}

impl<F> BlockRead<'_, F> {
    /// Records how long the read took, and returns its count of bytes or its error with the file's name.
    pub fn finish(self, read: Result<usize, impl Into<Error>>) -> Result<u64> {
        self.latencies.record(self.taken_at.elapsed());
        read.map(|count| count as u64).map_err(|error| error.into().at(self.name, ""))
    }
}

impl<F: Send + Sync + 'static> Blocks<F> {
    /// Opens the first of `files`, up to the size of a pass, and lists their blocks of `size` bytes. `adapt` turns each
    /// open file into an `F`. Holes are left out.
    pub fn open(
        engine: &Engine,
        files: &Files,
        direct: bool,
        size: u64,
        options: &Options,
        mut adapt: impl FnMut(File) -> Result<F>,
    ) -> Result<Self> {
        if let Some(reason) = files.absence() {
            bail!(Unsupported, "{reason}");
        }
        if direct && !size.is_multiple_of(ALIGNMENT) {
            bail!(InvalidArgument, "a direct read needs a block size that is a multiple of {ALIGNMENT}");
        }
        let mut opened = Vec::new();
        let mut order = Vec::new();
        let mut left = options.size.min(BLOCKS * size);
        let stored = files.list.iter().filter(|extent| !extent.data.is_empty());
        for extent in stored.take(FILES.min(machine::descriptor_limit() / 16).max(1)) {
            let file = at_path(engine, &extent.path, |path| File::open(path))?;
            if direct && !sys::set_direct(&file, true) {
                bail!(Unsupported, "the file system refuses O_DIRECT");
            }
            if options.pattern != Pattern::Sequential {
                sys::advise_random(&file);
            }
            for data in &extent.data {
                let start = data.start.next_multiple_of(ALIGNMENT);
                let len = data.end.saturating_sub(start).min(left);
                let block_len = |done: u64| size.min((len - done).next_multiple_of(ALIGNMENT)) as usize;
                order.extend((0..len).step_by(size as usize).map(|done| (opened.len(), start + done, block_len(done))));
                left -= len;
            }
            opened.push((adapt(file)?, extent.path.display().to_string()));
            if left == 0 {
                break;
            }
        }
        if order.is_empty() {
            bail!(Unsupported, "the files are all holes, which no storage is read for");
        }
        if options.pattern != Pattern::Sequential {
            let places = Permutation::new(Key::new(options.seed), order.len() as u64);
            order = (0..order.len() as u64).map(|place| order[places.at(place) as usize]).collect();
        }
        Ok(Self { files: opened, order, next: AtomicUsize::new(0), latencies: Recorder::new() })
    }

    /// Yields blocks that no other worker has taken: at least `least` of them, and then more until the time `end`.
    pub fn take(&self, least: usize, end: Instant) -> impl Iterator<Item = BlockRead<'_, F>> + Send {
        (0..).take_while(move |&taken| taken < least || Instant::now() < end).map_while(|_| {
            let &(file, offset, len) = self.order.get(self.next.fetch_add(1, Relaxed))?;
            let (file, name) = &self.files[file];
            Some(BlockRead { file, offset, len, name, taken_at: Instant::now(), latencies: &self.latencies })
        })
    }

    /// Returns a runner whose passes have all `workers` read at once. `burst` makes one worker read until a given time,
    /// and returns its count of bytes.
    pub fn into_runner<'a, L, R>(
        self,
        engine: &'a Engine,
        workers: Vec<L>,
        burst: fn(Arc<Self>, L, Instant) -> R,
    ) -> PassRunner<'a>
    where
        L: Clone + Send + Sync + 'static,
        R: Future<Output = Result<u64>> + Send + 'static,
    {
        let blocks = Arc::new(self);
        Box::new(move |deadline: Instant| {
            let run = |worker: &L| {
                let blocks = blocks.clone();
                let worker = worker.clone();
                async move {
                    let mut bytes = 0;
                    let name = if let [(_, name)] = &blocks.files[..] { name } else { "storage" };
                    loop {
                        let end = deadline.min(Instant::now() + BURST);
                        bytes += named_wait(name, "", "a read", burst(blocks.clone(), worker.clone(), end)).await?;
                        if Instant::now() >= deadline || blocks.next.load(Relaxed) >= blocks.order.len() {
                            return Ok(bytes);
                        }
                    }
                }
            };
            blocks.next.store(0, Relaxed);
            let pass = try_join_all(workers.iter().map(run));
            let counts = JobHandle::start(&engine.context().quota, engine.settings.timeout, pass).wait()?;
            Ok(PassResult { read_latencies: blocks.latencies.take(), ..PassResult::of(counts.into_iter().sum()) })
        })
    }

    /// Runs a burst on a blocking thread, which makes one `read` after another.
    pub async fn on_thread(
        self: Arc<Self>,
        end: Instant,
        read: impl Fn(&BlockRead<F>) -> Result<usize> + Send + 'static,
    ) -> Result<u64> {
        let read = move |block: BlockRead<F>| {
            let count = read(&block);
            block.finish(count)
        };
        blocking(move || self.take(1, end).map(read).sum()).await?
    }
}

/// Returns how many of the `wanted` workers can each have a thread, and a note for the method's name if that is fewer.
pub fn threads(wanted: usize) -> (usize, String) {
    let note = if wanted > BLOCKING_THREADS { format!(", {BLOCKING_THREADS} threads") } else { String::new() };
    (wanted.min(BLOCKING_THREADS), note)
}
