//! The job that moves ranges of a file to or from a caller's memory.

use std::{
    fs::File,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;

use super::{
    FileRange, Storage, TransferRoute, Tuning,
    device::DeviceEnd,
    file::MemoryOwner,
    order::{Access, Runner, Turn},
    portions::{Portion, Portions},
    quota,
    totals::CountedTransfer,
};
use crate::{
    Device,
    error::{Result, bail},
    io::{Direction, Opened, sys},
    memory::{Budget, Lease, Region},
    runtime::{JobHandle, PerProcess, Tasks, lock, named_wait, yield_now},
    tensor::Borrowed,
};

/// The fewest and the most portions in flight in one transfer. The fewest are enough to keep a drive busy.
const TASKS: (usize, usize) = (8, 256);

/// The most bytes of bounce buffers and pinned buffers that all transfers together may hold.
const STAGING_BYTES: u64 = 256 << 20;

/// How long a transfer that failed waits for the requests that it still has in flight.
const SETTLE_TIME: Duration = Duration::from_millis(250);

/// A transfer that has been started.
pub trait StartedTransfer: Send + Sync {
    /// Returns whether [`Self::result`] would return at once.
    fn is_done(&self) -> bool;

    /// Waits until every byte is moved, and gives their count. An interrupt leaves the transfer running.
    fn result(&self) -> Result<usize>;

    /// Stops the transfer, unless it is done. The bytes that it has moved stay where they are.
    fn cancel(&self);
}

/// The caller's memory and the transfer's turn. Each request that uses the memory keeps both alive.
type MemoryAndTurn = (Region, Arc<Turn>);

/// A transfer that runs as a job. Dropping it cancels it.
pub struct Transfer {
    job: JobHandle<usize>,
    operation: Arc<CountedTransfer>,
    /// This can be upgraded for as long as any request refers to the caller's memory.
    memory: Weak<MemoryAndTurn>,
}

impl Transfer {
    /// Starts to move `ranges` of `storage`, which lie end to end in `memory` from its byte `start` on. A caller that is
    /// `waiting` for the result lends its thread.
    pub fn start(
        storage: Storage,
        direction: Direction,
        ranges: Vec<FileRange>,
        (memory, start): (Borrowed, usize),
        tuning: Tuning,
        waiting: bool,
    ) -> Result<Self> {
        let len = check_bounds(&ranges, start, memory.region.len()).map_err(|error| error.at(storage.name(), ""))?;
        let route = if let Storage::Local(file) = &storage { file.route } else { TransferRoute::Http };
        let operation = Arc::new(CountedTransfer::begin(direction, route, len));
        let on_host = !matches!(memory.device, Device::Cuda(_));
        let address = memory.region.as_ptr().wrapping_add(start);
        let in_memory = Access::of_memory(address, len, direction);
        let in_file = match &storage {
            Storage::Local(file) => file.access(direction, &ranges),
            Storage::Remote(_) => Access { bytes: 0..0, ..in_memory },
        };
        let turn = Turn::take([in_file, in_memory], Runner::Job);
        let whole = Arc::new((memory.region.clone(), turn.clone()));
        let tracked = Arc::downgrade(&whole);
        // SAFETY: these are bytes of the region that their owner holds.
        let region = unsafe { Region::new(address, len, whole) };

        let portion_bytes = tuning.portion_bytes(&storage, on_host);
        let counted = operation.clone();
        let mut unfinished = AbandonOnDrop(Some(turn.clone()));
        let work = async move {
            if let Storage::Local(file) = &storage {
                file.check_allowed(direction, len)?;
            }
            turn.wait(storage.name()).await;
            let device = DeviceEnd::prepare(&storage, direction, memory, &ranges, &tuning).await?;
            let direct = match &storage {
                Storage::Local(file) if tuning.is_direct(direction, len) => file.direct().await?,
                _ => None,
            };
            let recording = match &storage {
                Storage::Remote(object) if len > 0 => object.open_recording().await?,
                _ => None,
            };
            let portions = Mutex::new(Portions::new(ranges, portion_bytes));
            let cold = AtomicBool::new(direct.is_some());
            let operation = counted.clone();
            let work = TransferTasks {
                storage,
                direction,
                region,
                portions,
                direct,
                recording,
                device,
                cold,
                operation,
                turn,
            };
            Arc::new(work).run(tuning.tasks.max(quota().threads()).clamp(TASKS.0, TASKS.1)).await?;
            unfinished.disarm();
            counted.end(true);
            Ok(len)
        };
        let start = if waiting && on_host { JobHandle::start_here } else { JobHandle::start };
        Ok(Self { job: start(quota(), tuning.timeout, work).borrowing(true), operation, memory: tracked })
    }

    /// Waits as [`StartedTransfer::result`] does, except that an interrupt cancels the transfer.
    pub fn wait(self) -> Result<usize> {
        self.job.wait().inspect_err(|_| settle(&self.operation, &self.memory))
    }
}

impl StartedTransfer for Transfer {
    fn is_done(&self) -> bool {
        self.job.is_done()
    }

    fn result(&self) -> Result<usize> {
        self.job.wait_for(Duration::MAX)?;
        self.job.result().inspect_err(|_| settle(&self.operation, &self.memory))
    }

    fn cancel(&self) {
        // A transfer from before a fork counts as done.
        if !self.is_done() {
            self.job.cancel();
        }
    }
}

/// Abandons the turn of a job that ends before its work does.
struct AbandonOnDrop(Option<Arc<Turn>>);

impl AbandonOnDrop {
    fn disarm(&mut self) {
        self.0 = None;
    }
}

impl Drop for AbandonOnDrop {
    fn drop(&mut self) {
        self.0.iter().for_each(|turn| turn.abandon());
    }
}

/// Waits briefly for the requests of a failed transfer, so that none writes to memory that the caller goes on to use. A
/// request that storage never answers keeps the memory alive instead.
fn settle(operation: &CountedTransfer, memory: &Weak<MemoryAndTurn>) {
    operation.end(false);
    let began = Instant::now();
    while memory.strong_count() > 0 && began.elapsed() < SETTLE_TIME {
        thread::sleep(Duration::from_micros(200));
    }
}

/// Checks that a file can have these ranges and that they fit into a buffer of `room` bytes after its first `start`,
/// and returns their total size.
pub(super) fn check_bounds(ranges: &[FileRange], start: usize, room: usize) -> Result<usize> {
    let len: u128 = ranges.iter().map(|range| range.len as u128).sum();
    if start as u128 + len > room as u128 {
        let place = if start > 0 { format!(" from its byte {start} on") } else { String::new() };
        bail!(
            InvalidArgument,
            "the size of {len} bytes is greater than the size of the buffer{place}, which has {room}"
        );
    }
    // To io_uring, the offset -1 would mean the file's own position.
    if let Some(range) = ranges.iter().find(|range| range.offset.saturating_add(range.len as u64) > i64::MAX as u64) {
        bail!(InvalidArgument, "no file has {} bytes at offset {}", range.len, range.offset);
    }
    Ok(len as usize)
}

/// The state that the tasks of one transfer share.
struct TransferTasks {
    storage: Storage,
    direction: Direction,
    region: Region,
    portions: Mutex<Portions>,
    direct: Option<Arc<File>>,
    /// See [`super::RemoteFile::open_recording`].
    recording: Option<Opened>,
    device: Option<DeviceEnd>,
    /// This is set by the first read that the page cache cannot serve. Later reads go straight to a back end.
    cold: AtomicBool,
    operation: Arc<CountedTransfer>,
    turn: Arc<Turn>,
}

/// Waits for room for `bytes` of bounce and pinned buffers.
async fn lease_staging(bytes: usize) -> Lease {
    static STAGING: PerProcess<Budget> = PerProcess::new();
    STAGING.get_or(|| Budget::new(STAGING_BYTES)).lease(bytes as u64).await
}

impl TransferTasks {
    async fn run(self: Arc<Self>, most_tasks: usize) -> Result<()> {
        let Some(first) = self.take() else { return Ok(()) };
        let mut tasks = Tasks::new();
        while tasks.len() + 1 < most_tasks
            && let Some(portion) = self.take()
        {
            tasks.spawn(self.clone().task(portion));
        }
        self.clone().task(first).await?;
        tasks.join().await?;
        match &self.recording {
            Some(recording) => recording.check_unchanged().await,
            None => Ok(()),
        }
    }

    fn take(&self) -> Option<Portion> {
        lock(&self.portions).next()
    }

    async fn task(self: Arc<Self>, mut portion: Portion) -> Result<()> {
        loop {
            self.move_portion(&portion).await.map_err(|error| error.at(self.storage.name(), ""))?;
            if lock(&self.portions).is_empty() {
                return Ok(());
            }
            yield_now().await;
            let Some(next) = self.take() else { return Ok(()) };
            portion = next;
        }
    }

    async fn move_portion(&self, portion: &Portion) -> Result<()> {
        let part = self.region.slice(portion.memory.clone());
        let name = self.storage.name();
        if let Some(device) = &self.device
            && device.move_by_cufile(name, self.direction, portion, &part).await?
        {
            self.operation.used_cufile();
            return Ok(());
        }
        let copies = usize::from(self.device.is_some()) + usize::from(self.direct.is_some());
        if copies == 0 {
            return self.move_on_host(portion, &part).await;
        }
        let _lease = lease_staging(copies * part.len()).await;
        let Some(device) = &self.device else { return self.move_on_host(portion, &part).await };
        let pinned = device.pinned(name, part.len()).await?;
        match self.direction {
            Direction::Read => {
                self.move_on_host(portion, &pinned).await?;
                device.copy(name, Direction::Read, pinned, part).await
            }
            Direction::Write => {
                device.copy(name, Direction::Write, pinned.clone(), part).await?;
                self.move_on_host(portion, &pinned.keeping(self.turn.clone())).await
            }
        }
    }

    async fn move_on_host(&self, portion: &Portion, memory: &Region) -> Result<()> {
        let waiting = portion.places().filter(|(range, place)| {
            // SAFETY: each range has a place of its own.
            self.direction == Direction::Write
                || !self.read_cached(range.offset, unsafe { memory.part(place.start, range.len) })
        });
        let requests: Vec<_> = waiting.map(|(range, place)| self.request(range, memory.slice(place))).collect();
        // A read that must wait for a file may take a buffer of its own. Any other transfer holds its lease already.
        let may_copy = self.direction == Direction::Read && matches!(self.storage, Storage::Local(_));
        let is_leased = self.device.is_some() || self.direct.is_some();
        let _lease = match may_copy && !is_leased && !requests.is_empty() {
            true => Some(lease_staging(memory.len()).await),
            false => None,
        };
        let what = if self.direction == Direction::Read { "a read" } else { "a write" };
        named_wait(self.storage.name(), "", what, try_join_all(requests)).await.map(drop)
    }

    fn read_cached(&self, offset: u64, into: &mut [u8]) -> bool {
        let Storage::Local(local) = &self.storage else { return false };
        let done = !self.cold.load(Relaxed) && sys::read_cached(&local.file, offset, into);
        if !done {
            self.cold.store(true, Relaxed);
        }
        done
    }

    async fn request(&self, range: FileRange, memory: Region) -> Result<()> {
        match (&self.storage, self.direction) {
            (Storage::Local(file), Direction::Read) => {
                let owner = if self.device.is_some() { MemoryOwner::Ours } else { MemoryOwner::Callers };
                file.read(self.direct.as_ref(), range.offset, memory, owner).await
            }
            (Storage::Local(file), Direction::Write) => file.write(self.direct.as_ref(), range.offset, memory).await,
            (Storage::Remote(object), Direction::Read) => object.read(self.recording.as_ref(), range, memory).await,
            (Storage::Remote(_), Direction::Write) => bail!(Unsupported, "a remote file cannot be written to"),
        }
    }
}
