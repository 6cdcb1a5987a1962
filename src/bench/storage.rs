//! Storage to host: what the machine delivers by each way of reading.
//!
//! The thread that waits for a read starts the next, so nothing but the system is measured. What the reader's own
//! scheduling costs shows in the stage of the store's reads.

use std::{fs::File, os::unix::fs::FileExt, sync::Arc, time::Instant};

use super::{
    Options,
    blocks::{self, Blocks},
    files::Files,
    measure::{Trial, Work, or_reason},
    report::{Cache, Counted, Stage},
};
use crate::{
    Io,
    error::Result,
    io::backend::Backend,
    memory::{Buffer, Region, staging},
    reader::engine::Engine,
};

#[derive(Clone, Copy, PartialEq)]
enum Way {
    /// Into ordinary pages, as fio reads unless it is told otherwise.
    Direct,
    /// As the reader does.
    DirectToHugePages,
    Buffered,
}

impl Way {
    fn label(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::DirectToHugePages => "direct, huge pages",
            Self::Buffered => "buffered",
        }
    }
}

/// A trial for each back end, or for the one that is asked for. A cold run also tries each around the page cache.
pub fn trials<'a>(engine: &'a Engine, files: &Files, cache: Cache, options: &Options) -> Result<Vec<Trial<'a>>> {
    let backends = match engine.settings.io {
        Io::Auto | Io::CuFile => {
            [Io::Uring, Io::Pread].into_iter().chain(cfg!(feature = "tokio-uring").then_some(Io::TokioUring)).collect()
        }
        asked => vec![asked],
    };
    let mut trials = Vec::new();
    for io in backends {
        let (depth, note) =
            if io == Io::Pread { blocks::threads(options.queue_depth) } else { (options.queue_depth, String::new()) };
        let name = if io == Io::Uring { "io_uring".into() } else { io.to_string() };
        for way in [Way::Direct, Way::DirectToHugePages, Way::Buffered] {
            if way == Way::Buffered || cache == Cache::Cold {
                trials.push(Trial {
                    stage: Stage::StorageToHost,
                    method: format!("{name}, {}{note}", way.label()),
                    counts: Counted::Stored,
                    cache: Some(cache),
                    work: or_reason(work(engine, io, files, way, depth, options))?,
                });
            }
        }
    }
    Ok(trials)
}

fn work<'a>(engine: &'a Engine, io: Io, files: &Files, way: Way, depth: usize, options: &Options) -> Result<Work<'a>> {
    let backend = Backend::choose(io)?;
    let blocks = Blocks::open(engine, files, way != Way::Buffered, options, |file| Ok(Arc::new(file)))?;
    let len = options.block_size as usize;
    let buffer =
        |_| if way == Way::DirectToHugePages { staging(len) } else { Buffer::new(len).map(Buffer::into_region) };
    let buffers = (0..depth).map(buffer).collect::<Result<Vec<_>>>()?;
    Ok(match io {
        #[cfg(target_os = "linux")]
        Io::Uring => blocks.work(engine, vec![Arc::from(buffers)], ring::turn),
        Io::Pread => blocks.work(engine, buffers, |blocks, into, end| {
            blocks.on_thread(end, move |block| {
                // SAFETY: the buffer is this lane's, and no block is larger.
                Ok(block.file.read_at(unsafe { into.part(0, block.len) }, block.offset)?)
            })
        }),
        _ => blocks.work(engine, buffers.into_iter().map(|into| (backend, into)).collect(), through_backend),
    })
}

/// A turn by a back end that has threads of its own.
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
        bytes += read.await.map_err(|error| block.with_location(error))? as u64;
    }
    Ok(bytes)
}

#[cfg(target_os = "linux")]
mod ring {
    use std::{io, os::fd::AsRawFd};

    use io_uring::{IoUring, opcode, types::Fd};

    use super::*;
    use crate::runtime::blocking;

    /// A turn on one thread and one ring, with a read under way in each of `buffers`.
    pub async fn turn(blocks: Arc<Blocks<Arc<File>>>, buffers: Arc<[Region]>, end: Instant) -> Result<u64> {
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
                let count = u64::try_from(done.result())
                    .map_err(|_| block.with_location(io::Error::from_raw_os_error(-done.result())));
                result = result.and_then(|bytes| Ok(bytes + count?));
                free.push(slot);
            }
        }
    }
}
