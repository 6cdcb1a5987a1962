//! The blocks of some files, and passes over them with many reads under way, as fio makes.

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
    measure::{Pass, Work},
    report::Pattern,
};
use crate::{
    error::{Error, Result, bail},
    io::sys,
    loader::random::{Key, Permutation},
    reader::engine::Engine,
    runtime::{BLOCKING_THREADS, JobHandle, blocking, machine, named_wait},
};

/// What the offset and the length of a direct read must be multiples of.
const ALIGNMENT: u64 = 4096;

/// The most files that are read. They stay open, for each of the stage's methods.
const FILES: usize = 256;

/// The most blocks of one pass, whose order is held in memory.
const BLOCKS: u64 = 1 << 20;

/// How long a lane reads before it shows that it makes progress, and learns whether it has been cancelled.
const TURN: Duration = Duration::from_millis(250);

/// Open files, and the order in which their blocks are read.
pub struct Blocks<F> {
    /// Each with its name.
    files: Vec<(F, String)>,
    /// The file, the offset and the length of each block.
    order: Vec<(usize, u64, usize)>,
    next: AtomicUsize,
    latencies: Recorder,
}

/// One read, which may reach past the end of its file.
pub struct Block<'a, F> {
    pub file: &'a F,
    pub offset: u64,
    pub len: usize,
    name: &'a str,
    taken_at: Instant,
    latencies: &'a Recorder,
}

impl<F> Block<'_, F> {
    /// Records how long the read took, and returns its count of bytes or its error with the file's name.
    pub fn finish(self, read: Result<usize, impl Into<Error>>) -> Result<u64> {
        self.latencies.record(self.taken_at.elapsed());
        read.map(|count| count as u64).map_err(|error| error.into().at(self.name, ""))
    }
}

impl<F: Send + Sync + 'static> Blocks<F> {
    /// The blocks of the first of `files`, up to the size of a pass, each opened as an `F` by `adapt`. None lies
    /// in a hole.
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
        let stored = files.extents.iter().filter(|extent| !extent.data.is_empty());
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

    /// Blocks that no other lane has taken: `least` of them, and more until it is `end`.
    pub fn take(&self, least: usize, end: Instant) -> impl Iterator<Item = Block<'_, F>> + Send {
        (0..).take_while(move |&taken| taken < least || Instant::now() < end).map_while(|_| {
            let &(file, offset, len) = self.order.get(self.next.fetch_add(1, Relaxed))?;
            let (file, name) = &self.files[file];
            Some(Block { file, offset, len, name, taken_at: Instant::now(), latencies: &self.latencies })
        })
    }

    /// Passes in which all `lanes` read at once. In its `turn`, a lane reads until a time, and counts the bytes.
    pub fn work<'a, L, R>(self, engine: &'a Engine, lanes: Vec<L>, turn: fn(Arc<Self>, L, Instant) -> R) -> Work<'a>
    where
        L: Clone + Send + Sync + 'static,
        R: Future<Output = Result<u64>> + Send + 'static,
    {
        let blocks = Arc::new(self);
        Box::new(move |deadline: Instant| {
            let run = |quota: &L| {
                let blocks = blocks.clone();
                let quota = quota.clone();
                async move {
                    let mut bytes = 0;
                    let name = if let [(_, name)] = &blocks.files[..] { name } else { "storage" };
                    loop {
                        let end = deadline.min(Instant::now() + TURN);
                        bytes += named_wait(name, "", "a read", turn(blocks.clone(), quota.clone(), end)).await?;
                        if Instant::now() >= deadline || blocks.next.load(Relaxed) >= blocks.order.len() {
                            return Ok(bytes);
                        }
                    }
                }
            };
            blocks.next.store(0, Relaxed);
            let pass = try_join_all(lanes.iter().map(run));
            let counts = JobHandle::start(&engine.context().quota, engine.settings.timeout, pass).wait()?;
            Ok(Pass { read_latencies: blocks.latencies.take(), ..Pass::of(counts.into_iter().sum()) })
        })
    }

    /// A turn on a thread of its own, which makes one blocking `read` after another.
    pub async fn on_thread(
        self: Arc<Self>,
        end: Instant,
        read: impl Fn(&Block<F>) -> Result<usize> + Send + 'static,
    ) -> Result<u64> {
        let read = move |block: Block<F>| {
            let count = read(&block);
            block.finish(count)
        };
        blocking(move || self.take(1, end).map(read).sum()).await?
    }
}

/// How many of `wanted` lanes can each have a thread, and what to add to the method's name if that is fewer.
pub fn threads(wanted: usize) -> (usize, String) {
    let note = if wanted > BLOCKING_THREADS { format!(", {BLOCKING_THREADS} threads") } else { String::new() };
    (wanted.min(BLOCKING_THREADS), note)
}
