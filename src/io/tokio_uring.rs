//! The back end that reaches io_uring through the `tokio-uring` crate, whose runtime has a thread of its own.

use std::{
    collections::HashMap,
    fs::File,
    io,
    os::fd::{AsRawFd, RawFd},
    rc::{Rc, Weak},
    sync::{Arc, OnceLock},
    thread,
};

use tokio::sync::{Semaphore, mpsc};
use tokio_uring::buf::{IoBuf, IoBufMut};

use super::{
    request::{Direction, RingRequest},
    uring::Ring,
};
use crate::{memory::Region, runtime::PerProcess};

/// The limit on requests in flight. The crate does not look for completions that overflow its queue, which holds twice
/// as many.
const ENTRIES: u32 = 256;

static DRIVER: PerProcess<OnceLock<Result<TokioDriver, String>>> = PerProcess::new();

pub struct TokioDriver(mpsc::UnboundedSender<RingRequest>);

impl TokioDriver {
    /// Returns this process's runtime, which the first call starts, or the reason why there can be none.
    pub fn get() -> Result<&'static Self, String> {
        // The crate panics where a sandbox lets a ring be made and not entered, which our own ring tests for.
        let start = || Ring::get().and_then(|_| Self::start().map_err(|cause| cause.to_string()));
        DRIVER.get().get_or_init(start).as_ref().map_err(Clone::clone)
    }

    fn start() -> io::Result<Self> {
        let (requests, inbox) = mpsc::unbounded_channel();
        let (report, started) = std::sync::mpsc::channel();
        thread::Builder::new().name("zarrdirect-tokio-uring".into()).spawn(move || {
            let mut builder = tokio_uring::builder();
            builder.entries(ENTRIES).uring_builder(tokio_uring::uring_builder().dontfork());
            match tokio_uring::Runtime::new(&builder) {
                Ok(runtime) => {
                    let _ = report.send(Ok(()));
                    runtime.block_on(serve(inbox));
                }
                Err(cause) => drop(report.send(Err(cause))),
            }
        })?;
        started.recv().map_err(io::Error::other)?.map(|()| Self(requests))
    }

    pub fn submit(&self, request: RingRequest) -> io::Result<()> {
        // If the runtime has ended, the request is dropped here, and that is what the wait reports.
        let _ = self.0.send(request);
        Ok(())
    }
}

/// The crate's files own their descriptors, so the requests in flight for one file share a duplicate of it.
struct Duplicate {
    file: tokio_uring::fs::File,
    /// Holding the original keeps its descriptor number from passing to another file.
    _original: Arc<File>,
}

#[derive(Default)]
struct Duplicates(HashMap<RawFd, Weak<Duplicate>>);

impl Duplicates {
    fn of(&mut self, original: Arc<File>) -> io::Result<Rc<Duplicate>> {
        let slot = self.0.entry(original.as_raw_fd()).or_default();
        if let Some(duplicate) = slot.upgrade() {
            return Ok(duplicate);
        }
        let file = tokio_uring::fs::File::from_std(original.try_clone()?);
        let duplicate = Rc::new(Duplicate { file, _original: original });
        *slot = Rc::downgrade(&duplicate);
        Ok(duplicate)
    }
}

async fn serve(mut inbox: mpsc::UnboundedReceiver<RingRequest>) {
    let mut duplicates = Duplicates::default();
    let places = Arc::new(Semaphore::new(ENTRIES as usize));
    while let Some(RingRequest { direction, file, offset, memory, done }) = inbox.recv().await {
        let place = places.clone().acquire_owned().await;
        if done.is_closed() {
            continue;
        }
        let duplicate = duplicates.of(file);
        tokio_uring::spawn(async move {
            let transfer = async move {
                let duplicate = duplicate?;
                match direction {
                    Direction::Read => duplicate.file.read_at(Lent(memory), offset).await.0,
                    Direction::Write => duplicate.file.write_at(Lent(memory), offset).submit().await.0,
                }
            };
            let _ = done.send(transfer.await);
            drop(place);
        });
    }
}

/// Memory that an operation owns until the kernel is done with it.
struct Lent(Region);

// SAFETY: a region's bytes are initialised, and stay where they are for as long as it lives.
unsafe impl IoBuf for Lent {
    fn stable_ptr(&self) -> *const u8 {
        self.0.as_ptr()
    }

    fn bytes_init(&self) -> usize {
        self.0.len()
    }

    fn bytes_total(&self) -> usize {
        self.0.len()
    }
}

// SAFETY: as above, and a region that is read into is that read's alone.
unsafe impl IoBufMut for Lent {
    fn stable_mut_ptr(&mut self) -> *mut u8 {
        self.0.as_ptr()
    }

    unsafe fn set_init(&mut self, _count: usize) {}
}
