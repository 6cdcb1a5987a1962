//! Storage to host: reads files block by block at a fixed queue depth, as fio does.

use std::{
    fs::File,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use futures_util::{TryStreamExt, stream::FuturesUnordered};

use super::{
    Options,
    files::{Files, at_path},
    measure::{Pass, Trial, Work, or_reason},
    random::Random,
    report::{Cache, Counted, Pattern, Stage},
};
use crate::{
    Io,
    error::{Result, bail},
    io::{backend::Backend, sys},
    memory::{Buffer, Region},
    reader::engine::Engine,
    runtime::{Pending, machine, watch},
};

/// What the offset and the length of a direct read must be multiples of.
pub const ALIGNMENT: u64 = 4096;

/// The most files that are read. They stay open, for each of the stage's methods.
const FILES: usize = 256;

/// The most blocks of one pass, whose order is held in memory.
const BLOCKS: u64 = 1 << 20;

/// The blocks of some open files, in the order that they are read in.
pub struct Blocks<F> {
    /// Each with its name and the length that is read.
    files: Vec<(F, String, u64)>,
    /// Which file, and at what offset.
    order: Vec<(usize, u64)>,
    next: AtomicUsize,
}

impl<F> Blocks<F> {
    /// The blocks of the first of `files`, up to the size of a pass, each opened as an `F` by `adapt`.
    pub fn open(
        engine: &Engine,
        files: &Files,
        direct: bool,
        options: &Options,
        mut adapt: impl FnMut(File) -> Result<F>,
    ) -> Result<Self> {
        let size = options.block_size;
        if let Some(reason) = files.absence() {
            bail!(Unsupported, "{reason}");
        }
        if direct && !size.is_multiple_of(ALIGNMENT) {
            bail!(InvalidArgument, "a direct read needs a block size that is a multiple of {ALIGNMENT}");
        }
        let (mut opened, mut order, mut left) = (Vec::new(), Vec::new(), options.size.min(BLOCKS * size));
        for extent in files.extents.iter().take(FILES.min(machine::descriptor_limit() / 16).max(1)) {
            let (file, len) = (at_path(engine, &extent.path, |path| File::open(path))?, extent.len.min(left));
            if direct && !sys::set_direct(&file, true) {
                bail!(Unsupported, "the file system refuses O_DIRECT");
            }
            if options.pattern != Pattern::Sequential {
                sys::advise_random(&file);
            }
            order.extend((0..len).step_by(size as usize).map(|offset| (opened.len(), offset)));
            opened.push((adapt(file)?, extent.path.display().to_string(), len));
            left -= len;
            if left == 0 {
                break;
            }
        }
        if options.pattern != Pattern::Sequential {
            let places = Random(options.seed).distinct(order.len() as u64, u64::MAX);
            order = places.into_iter().map(|place| order[place as usize]).collect();
        }
        Ok(Self { files: opened, order, next: AtomicUsize::new(0) })
    }

    /// Starts a pass with `lanes`, each of which has one read under way at a time, and gives the bytes read.
    ///
    /// `read` is given a lane, a file, an offset and the length of the file that is read.
    pub async fn pass<L, R>(&self, lanes: &[L], deadline: Instant, read: impl Fn(&L, &F, u64, u64) -> R) -> Result<u64>
    where
        R: Future<Output = Result<usize>>,
    {
        self.next.store(0, Relaxed);
        let (bytes, read) = (&AtomicU64::new(0), &read);
        let mut running = FuturesUnordered::new();
        for lane in lanes {
            running.push(async move {
                while let Some(&(file, offset)) = self.order.get(self.next.fetch_add(1, Relaxed)) {
                    let (file, name, len) = &self.files[file];
                    let count = watch(name, "", "a read", read(lane, file, offset, *len)).await;
                    bytes.fetch_add(count.map_err(|error| error.at(name, ""))? as u64, Relaxed);
                    if Instant::now() >= deadline {
                        break;
                    }
                }
                Ok::<(), crate::Error>(())
            });
        }
        while running.try_next().await?.is_some() {}
        Ok(bytes.load(Relaxed))
    }
}

/// A trial for each back end, or for the one that is asked for. A cold run also tries each around the page cache.
pub fn trials<'a>(engine: &'a Engine, files: &Files, cache: Cache, options: &Options) -> Result<Vec<Trial<'a>>> {
    let backends = [(Io::Uring, "io_uring"), (Io::Pread, "pread")];
    let backends = backends.into_iter().chain(cfg!(feature = "tokio-uring").then_some((Io::TokioUring, "tokio-uring")));
    let is_asked = |io| engine.settings.io == io || matches!(engine.settings.io, Io::Auto | Io::CuFile);
    let mut trials = Vec::new();
    for (io, name) in backends.filter(|(io, _)| is_asked(*io)) {
        for direct in [true, false].into_iter().filter(|direct| !direct || cache == Cache::Cold) {
            let work = or_reason(work(engine, io, files, direct, options))?;
            let method = format!("{name}, {}", if direct { "direct" } else { "buffered" });
            trials.push(Trial {
                stage: Stage::StorageToHost,
                method,
                counts: Counted::Stored,
                cache: Some(cache),
                work,
            });
        }
    }
    Ok(trials)
}

fn work<'a>(engine: &'a Engine, io: Io, files: &Files, direct: bool, options: &Options) -> Result<Work<'a>> {
    let backend = Backend::choose(io)?;
    let blocks = Arc::new(Blocks::open(engine, files, direct, options, |file| Ok(Arc::new(file)))?);
    let buffer = |_| {
        let buffer = Arc::new(Buffer::new(options.block_size as usize)?);
        // SAFETY: only the lane's one read uses the buffer.
        Ok(unsafe { Region::new(buffer.start(), buffer.size(), buffer) })
    };
    let lanes = (0..options.queue_depth).map(buffer).collect::<Result<Arc<[_]>>>()?;
    Ok(Box::new(move |deadline| {
        let (blocks, lanes) = (blocks.clone(), lanes.clone());
        let read = move |into: &Region, file: &Arc<File>, offset: u64, end: u64| {
            let len = into.len().min((end - offset).next_multiple_of(ALIGNMENT) as usize);
            let (into, file) = (into.slice(0..len), file.clone());
            async move { backend.read(&file, offset, end, into).await }
        };
        let pass = async move { blocks.pass(&lanes, deadline, read).await };
        Pending::start(&engine.context().lane, engine.settings.timeout, pass).wait().map(Pass::of)
    }))
}
