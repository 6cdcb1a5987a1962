//! Measures the stage from storage to host, by each way of reading.
//!
//! The thread that waits for a read starts the next, so only the system is measured. The cost of the reader's own
//! scheduling shows in the stage of the store's reads.

use std::{fs::File, os::unix::fs::FileExt, sync::Arc, time::Instant};

use super::{
    Options,
    blocks::{self, Blocks},
    files::Files,
    measure::{PassRunner, Trial, or_reason},
    report::{BlockSetting, Cache, Counted, Stage},
};
use crate::{
    Io,
    error::Result,
    io::backend::Backend,
    memory::{Buffer, Region, staging},
    reader::engine::Engine,
};

/// How a read reaches memory.
#[derive(Clone, Copy, PartialEq)]
enum ReadMode {
    /// The read bypasses the page cache and goes into ordinary pages, as fio's direct reads do by default.
    Direct,
    /// The read bypasses the page cache and goes into huge pages, as the reader's direct reads do.
    DirectToHugePages,
    Buffered,
}

/// One way to read blocks.
#[derive(Clone, Copy)]
pub struct Method {
    io: Io,
    mode: ReadMode,
}

/// Lists each back end, or the one that is asked for, in each mode. Only a cold run tries direct reads.
fn methods(engine: &Engine, cache: Cache) -> Vec<Method> {
    let backends = match engine.settings.io {
        Io::Auto | Io::CuFile => {
            [Io::Uring, Io::Pread].into_iter().chain(cfg!(feature = "tokio-uring").then_some(Io::TokioUring)).collect()
        }
        asked => vec![asked],
    };
    let modes = [ReadMode::Direct, ReadMode::DirectToHugePages, ReadMode::Buffered];
    let all = backends.into_iter().flat_map(|io| modes.map(|mode| Method { io, mode }));
    all.filter(|method| method.mode == ReadMode::Buffered || cache == Cache::Cold).collect()
}

/// Lists the methods that the reader uses, direct ones first. Only a direct read's latency is all storage's, because
/// the kernel reads ahead of buffered ones.
pub fn preferred_methods(engine: &Engine, cache: Cache) -> Vec<Method> {
    let mut methods = methods(engine, cache);
    methods.retain(|method| method.mode != ReadMode::Direct);
    methods.sort_by_key(|method| method.mode == ReadMode::Buffered);
    methods
}

/// Prepares a trial for each method.
pub fn trials<'a>(
    engine: &'a Engine,
    files: &Files,
    cache: Cache,
    setting: BlockSetting,
    options: &Options,
) -> Result<Vec<Trial<'a>>> {
    methods(engine, cache).into_iter().map(|method| trial(engine, files, cache, method, setting, options)).collect()
}

/// Opens the files and allocates the buffers for one method.
pub fn trial<'a>(
    engine: &'a Engine,
    files: &Files,
    cache: Cache,
    method: Method,
    setting: BlockSetting,
    options: &Options,
) -> Result<Trial<'a>> {
    let Method { io, mode } = method;
    let (queue_depth, note) =
        if io == Io::Pread { blocks::threads(setting.queue_depth) } else { (setting.queue_depth, String::new()) };
    let name = if io == Io::Uring { "io_uring".into() } else { io.to_string() };
    let mode = match mode {
        ReadMode::Direct => "direct",
        ReadMode::DirectToHugePages => "direct, huge pages",
        ReadMode::Buffered => "buffered",
    };
    Ok(Trial {
        stage: Stage::StorageToHost,
        method: format!("{name}, {mode}{note}"),
        counts: Counted::Stored,
        cache: Some(cache),
        work: or_reason(work(engine, files, method, BlockSetting { queue_depth, ..setting }, options))?,
    })
}

fn work<'a>(
    engine: &'a Engine,
    files: &Files,
    method: Method,
    setting: BlockSetting,
    options: &Options,
) -> Result<PassRunner<'a>> {
    let Method { io, mode } = method;
    let backend = Backend::choose(io)?;
    let is_direct = mode != ReadMode::Buffered;
    let blocks = Blocks::open(engine, files, is_direct, setting.block_size, options, |file| Ok(Arc::new(file)))?;
    let len = setting.block_size as usize;
    let buffer =
        |_| if mode == ReadMode::DirectToHugePages { staging(len) } else { Buffer::new(len).map(Buffer::into_region) };
    let buffers = (0..setting.queue_depth).map(buffer).collect::<Result<Vec<_>>>()?;
    Ok(match io {
        #[cfg(target_os = "linux")]
        Io::Uring => blocks.into_runner(engine, vec![Arc::from(buffers)], ring::burst),
        Io::Pread => blocks.into_runner(engine, buffers, |blocks, into, end| {
            blocks.on_thread(end, move |block| {
                // SAFETY: the buffer is this worker's, and no block is larger.
                Ok(block.file.read_at(unsafe { into.part(0, block.len) }, block.offset)?)
            })
        }),
        _ => blocks.into_runner(engine, buffers.into_iter().map(|into| (backend, into)).collect(), through_backend),
    })
}

/// Runs a burst through a back end that has threads of its own.
async fn through_backend(
    blocks: Arc<Blocks<Arc<File>>>,
    (backend, into): (Backend, Region),
    end: Instant,
) -> Result<u64> {
    let mut bytes = 0;
    for block in blocks.take(1, end) {
        // With the end just past the start, a short read of a file's last block is not followed by an unaligned one.
        // SAFETY: the buffer is used by one read at a time.
        let read = unsafe { backend.read(block.file, block.offset, block.offset + 1, into.slice(0..block.len)) };
        let count = read.await;
        bytes += block.finish(count)?;
    }
    Ok(bytes)
}

#[cfg(target_os = "linux")]
mod ring {
    use std::{io, os::fd::AsRawFd};

    use io_uring::{IoUring, opcode, types::Fd};

    use super::*;
    use crate::runtime::blocking;

    /// Runs a burst on one thread and one ring, with a read under way in each of `buffers`.
    pub async fn burst(blocks: Arc<Blocks<Arc<File>>>, buffers: Arc<[Region]>, end: Instant) -> Result<u64> {
        blocking(move || drive(&blocks, &buffers, end)).await?
    }

    fn drive(blocks: &Blocks<Arc<File>>, buffers: &Arc<[Region]>, end: Instant) -> Result<u64> {
        let mut ring = IoUring::new(buffers.len() as u32)?;
        let mut todo = blocks.take(buffers.len(), end).fuse();
        let mut free = Vec::from_iter(0..buffers.len());
        let mut reading = Vec::from_iter(buffers.iter().map(|_| None));
        let mut result = Ok(0);
        loop {
            // Each read is submitted alone, as in fio. The drive would idle while a whole queue of them is prepared.
            let next = free.last().filter(|_| result.is_ok()).and_then(|&slot| Some((slot, todo.next()?)));
            let wanted = usize::from(next.is_none() || free.len() == 1);
            if let Some((slot, block)) = next {
                let read = opcode::Read::new(Fd(block.file.as_raw_fd()), buffers[slot].as_ptr(), block.len as u32);
                // SAFETY: the buffer is free, and this returns only once every read is done, or else leaks the buffers.
                unsafe { ring.submission().push(&read.offset(block.offset).build().user_data(slot as u64)) }
                    .expect("the queue has a place for each buffer");
                reading[slot] = Some(block);
                free.pop();
            }
            if free.len() == buffers.len() {
                return result;
            }
            if let Err(error) = ring.submit_and_wait(wanted)
                && error.kind() != io::ErrorKind::Interrupted
            {
                std::mem::forget(buffers.clone());
                return Err(error.into());
            }
            for done in ring.completion() {
                let slot = done.user_data() as usize;
                let block = reading[slot].take().expect("a read completes once");
                let read = usize::try_from(done.result()).map_err(|_| io::Error::from_raw_os_error(-done.result()));
                let count = block.finish(read);
                result = result.and_then(|bytes| Ok(bytes + count?));
                free.push(slot);
            }
        }
    }
}
