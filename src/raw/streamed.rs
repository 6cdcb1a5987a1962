//! Runs transfers in the order of a caller's CUDA stream.
//!
//! All the work is queued on that stream before the call returns. For each part of the transfer, a host function moves
//! it between the file and pinned memory, and a copy before or after that moves it between there and the device. A last
//! host function publishes the outcome.
//!
//! Nothing here can deadlock the stream. It never waits for work that is queued later, and a host function waits only
//! for storage, within the timeout: not for the compute threads, for a budget or for another transfer, any of which may
//! be waiting for the GPU.

use std::{
    collections::HashMap,
    fs::File,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Condvar, Mutex, OnceLock, PoisonError, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::{self, ThreadId},
    time::Duration,
};

use futures_util::future::join_all;

use super::{
    FileRange, RawFile, Storage, Transfer, Tuning,
    block_on::{TICK, block_on},
    device::{default_context, pinned},
    file::MemoryOwner,
    order::{Access, Runner, Turn},
    portions::Portions,
    quota,
    totals::CountedTransfer,
    transfer::{StartedTransfer, check_bounds},
};
use crate::{
    Device,
    cuda::{CallerStream, Context, Driver, Event, ForeignStream},
    error::{Error, Result, bail, error},
    io::Direction,
    memory::Region,
    runtime::{JobHandle, PerProcess, bug, generation, interrupted, is_exiting, lock},
    tensor::Borrowed,
};

/// How long a cancelled transfer idle waits for the requests that it has in flight.
const SETTLE_TIME: Duration = Duration::from_millis(250);

/// Queues the transfer of `range` on `stream`, to or from `memory` from its byte `start` on. It waits only if an earlier
/// transfer that is on no stream uses the same bytes. Host memory in a process without CUDA is moved in the background.
///
/// # Safety
///
/// `stream` is 0, 1, 2 or a live `CUstream`.
pub unsafe fn start_on_stream(
    file: Arc<RawFile>,
    direction: Direction,
    range: FileRange,
    (memory, start): (Borrowed, usize),
    tuning: Tuning,
    stream: usize,
) -> Result<Box<dyn StartedTransfer>> {
    // SAFETY: the caller vouches for the stream.
    let stream = unsafe { ForeignStream::new(stream) };
    let Some(context) = context_of(&memory, stream)? else {
        return Ok(Box::new(Transfer::start(
            Storage::Local(file),
            direction,
            vec![range],
            (memory, start),
            tuning,
            false,
        )?));
    };
    let name = file.name.clone();
    let queue = || {
        let len = check_bounds(&[range], start, memory.region.len())?;
        file.check_allowed(direction, len)?;
        let on_device = matches!(memory.device, Device::Cuda(_));
        let region = memory.region.slice(start..start + len);
        let request = StreamRequest { file, direction, range, region, on_device, tuning };
        StreamTransfer::queue(request, context, stream)
    };
    Ok(Box::new(queue().map_err(|error| error.at(&name, ""))?))
}

/// Finds the context that `stream` belongs to, or returns `None` if there is no CUDA work that it could hold.
fn context_of(memory: &Borrowed, stream: ForeignStream) -> Result<Option<&'static Context>> {
    if let Device::Cuda(ordinal) = memory.device {
        return Context::get(ordinal).map(Some);
    }
    let Ok(driver) = Driver::get() else { return Ok(None) };
    let is_default = stream.handle() <= ForeignStream::PER_THREAD.handle();
    match driver.devices() {
        0 => Ok(None),
        _ if let Some(ordinal) = driver.current_device()? => driver.context(ordinal).map(Some),
        _ if is_default => Ok(None),
        _ => default_context().map(Some),
    }
}

/// The arguments of one transfer on a stream.
struct StreamRequest {
    file: Arc<RawFile>,
    direction: Direction,
    range: FileRange,
    region: Region,
    on_device: bool,
    tuning: Tuning,
}

/// Pinned memory that the transfers of one stream use in turn, so that a long queue pins no more than a short one.
struct StreamStaging {
    region: Region,
    /// This is set if a request that storage has not answered may still write to the memory. No transfer may use it
    /// after that.
    is_lost: AtomicBool,
}

/// The state that the transfers of one stream share.
#[derive(Default)]
struct StreamState {
    /// This count rises while any of the stream's host functions runs.
    heartbeat: AtomicU64,
    /// The staging, and the end of the last transfer that uses it. The lock is held while a transfer is queued.
    last: Mutex<Option<(Arc<StreamStaging>, Arc<Event>)>>,
}

impl StreamState {
    fn of(context: &Context, stream: ForeignStream) -> Arc<Self> {
        type Key = (u32, usize, Option<ThreadId>);
        static STATES: PerProcess<Mutex<HashMap<Key, Weak<StreamState>>>> = PerProcess::new();
        let thread = (stream == ForeignStream::PER_THREAD).then(|| thread::current().id());
        let mut states = lock(STATES.get());
        states.retain(|_, state| state.strong_count() > 0);
        let slot = states.entry((context.ordinal(), stream.handle(), thread)).or_default();
        let state = slot.upgrade().unwrap_or_default();
        *slot = Arc::downgrade(&state);
        state
    }
}

/// The state that a transfer's host functions share with its caller. It keeps alive all memory that the queued work
/// uses.
struct QueuedTransfer {
    request: StreamRequest,
    direct: Option<Arc<File>>,
    staging: Option<Arc<StreamStaging>>,
    stream: Arc<StreamState>,
    turn: Mutex<Option<Arc<Turn>>>,
    operation: CountedTransfer,
    /// The first error. The parts after it are skipped.
    failure: OnceLock<Error>,
    outcome: Mutex<Option<Result<usize>>>,
    on_outcome: Condvar,
}

/// A transfer that is queued on a stream. It goes on if this is dropped.
struct StreamTransfer {
    shared: Arc<QueuedTransfer>,
    end: Arc<Event>,
    generation: u64,
}

impl StreamTransfer {
    fn queue(request: StreamRequest, context: &'static Context, stream: ForeignStream) -> Result<Self> {
        let StreamRequest { ref file, direction, range, ref region, on_device, tuning } = request;
        let queue = CallerStream::new(context, stream)?;
        let operation = CountedTransfer::begin(direction, file.route, range.len);
        let accesses = [file.access(direction, &[range]), Access::of_memory(region.as_ptr(), range.len, direction)];
        let turn = Turn::take(accesses, Runner::Stream);
        let prepare = {
            let file = file.clone();
            let turn = turn.clone();
            async move {
                turn.wait(&file.name).await;
                if tuning.is_direct(direction, range.len) { file.direct().await } else { Ok(None) }
            }
        };
        let direct = JobHandle::start_here(quota(), tuning.timeout, prepare).wait()?;

        let state = StreamState::of(context, stream);
        let mut last = lock(&state.last);
        let room = range.len.min(tuning.part_bytes());
        let is_usable = |staging: &StreamStaging| staging.region.len() >= room && !staging.is_lost.load(Relaxed);
        let staging = match last.take_if(|_| on_device).filter(|(staging, _)| is_usable(staging)) {
            // The wait matters only if a new stream has got the handle of one that was destroyed with work to do.
            Some((staging, used_until)) => queue.wait_for(&used_until).map(|()| Some(staging))?,
            None if on_device => {
                let name = file.name.clone();
                let allocate = async move { pinned(context, &name, room.next_power_of_two()).await };
                let region = JobHandle::start(quota(), tuning.timeout, allocate).wait()?;
                Some(Arc::new(StreamStaging { region, is_lost: AtomicBool::new(false) }))
            }
            None => None,
        };
        let shared = Arc::new(QueuedTransfer {
            request,
            direct,
            staging: staging.clone(),
            stream: state.clone(),
            turn: Mutex::new(Some(turn)),
            operation,
            failure: OnceLock::new(),
            outcome: Mutex::new(None),
            on_outcome: Condvar::new(),
        });
        let end = Arc::new(shared.queue_all(&queue).inspect_err(|error| shared.give_up(error.clone()))?);
        if let Some(staging) = staging {
            *last = Some((staging, end.clone()));
        }
        Ok(Self { shared, end, generation: generation() })
    }
}

impl StartedTransfer for StreamTransfer {
    fn is_done(&self) -> bool {
        self.generation != generation() || lock(&self.shared.outcome).is_some()
    }

    fn result(&self) -> Result<usize> {
        if self.generation != generation() {
            bail!(Interrupted, "this transfer was started before the process forked");
        }
        let shared = &self.shared;
        let timeout = shared.request.tuning.timeout;
        let mut heartbeat = shared.stream.heartbeat.load(Relaxed);
        let mut idle = Duration::ZERO;
        loop {
            let waited = shared.on_outcome.wait_timeout_while(lock(&shared.outcome), TICK, |outcome| outcome.is_none());
            if let Some(outcome) = waited.unwrap_or_else(PoisonError::into_inner).0.clone() {
                return outcome;
            }
            interrupted()?;
            // The driver calls no host function of a context that has failed.
            if let Err(error) = self.end.is_done() {
                shared.give_up(error);
            }
            let before = std::mem::replace(&mut heartbeat, shared.stream.heartbeat.load(Relaxed));
            idle = if before == heartbeat { idle + TICK } else { Duration::ZERO };
            if idle >= timeout.max(2 * TICK) {
                shared.give_up(timed_out(timeout, "the earlier work of its stream"));
            }
        }
    }

    fn cancel(&self) {
        if !self.is_done() {
            self.shared.give_up(error!(Interrupted, "the transfer was cancelled"));
        }
    }
}

impl QueuedTransfer {
    /// Queues every part and the end, and gives an event that follows them.
    fn queue_all(self: &Arc<Self>, queue: &CallerStream) -> Result<Event> {
        let StreamRequest { range, tuning, .. } = self.request;
        let mut parts = Portions::new(vec![range], tuning.part_bytes());
        let queued = parts.try_for_each(|part| self.queue_part(queue, part.ranges[0], part.memory));
        let queued = queued.inspect_err(|error| self.fail(error.clone()));
        let shared = self.clone();
        if let Err(error) = queue.launch_on_host(move || shared.finish()) {
            // Nothing will tell when the copies that are queued have ended, so their memory is never freed.
            std::mem::forget(self.clone());
            lock(&self.turn).take();
            return Err(error);
        }
        queued.and_then(|()| queue.mark())
    }

    fn queue_part(self: &Arc<Self>, queue: &CallerStream, range: FileRange, place: Range<usize>) -> Result<()> {
        let memory = self.request.region.slice(place);
        let launch = |host: Region| {
            let shared = self.clone();
            queue.launch_on_host(move || shared.run_part(range, &host))
        };
        let Some(staging) = &self.staging else { return launch(memory) };
        let host = staging.region.slice(0..range.len);
        match self.request.direction {
            Direction::Read => {
                launch(host.clone())?;
                // SAFETY: the transfer's last host function keeps both regions, which only this stream uses meanwhile.
                unsafe { queue.upload(memory.as_ptr() as u64, host.as_ptr(), range.len) }
            }
            Direction::Write => {
                // SAFETY: as above.
                unsafe { queue.download(host.as_ptr(), memory.as_ptr() as u64, range.len) }?;
                launch(host)
            }
        }
    }

    /// Moves one part between the file and host memory. The stream calls this as a host function.
    fn run_part(&self, range: FileRange, host: &Region) {
        let is_lost = || self.staging.as_ref().is_some_and(|staging| staging.is_lost.load(Relaxed));
        if is_lost() {
            self.fail(error!(Timeout, "storage has not answered an earlier transfer on the same stream"));
        }
        if self.failure.get().is_none() {
            let moved = catch_unwind(AssertUnwindSafe(|| self.move_part(range, host)));
            moved.unwrap_or_else(|panic| Err(bug(&*panic))).unwrap_or_else(|error| self.fail(error));
        }
        let will_be_uploaded = self.staging.is_some() && self.request.direction == Direction::Read;
        if will_be_uploaded && self.failure.get().is_some() && !is_lost() {
            // The copy that follows cannot be withdrawn, and must not deliver the bytes of an earlier part.
            // SAFETY: the staging is this function's while it runs, and no request is in flight.
            unsafe { host.part(0, host.len()) }.fill(0);
        }
    }

    fn move_part(&self, range: FileRange, host: &Region) -> Result<()> {
        let StreamRequest { ref file, direction, tuning, on_device, .. } = self.request;
        let turn = lock(&self.turn).clone().ok_or_else(|| error!(Interrupted, "the transfer was cancelled"))?;
        let request = async |range: FileRange, memory: Region| match direction {
            Direction::Read if on_device => {
                file.read(self.direct.as_ref(), range.offset, memory, MemoryOwner::Ours).await
            }
            Direction::Read => {
                file.read(self.direct.as_ref(), range.offset, memory.keeping(turn.clone()), MemoryOwner::Callers).await
            }
            Direction::Write => file.write(self.direct.as_ref(), range.offset, memory.keeping(turn.clone())).await,
        };
        let portions = Portions::new(vec![range], tuning.portion_bytes(&Storage::Local(file.clone()), true));
        // All requests are awaited even if one fails, so that none uses the staging after its turn.
        let requests = join_all(portions.map(|portion| request(portion.ranges[0], host.slice(portion.memory))));
        let answers = block_on(requests, |idle| {
            self.stream.heartbeat.fetch_add(1, Relaxed);
            turn.show_progress();
            idle < if self.failure.get().is_some() || is_exiting() { SETTLE_TIME } else { tuning.timeout }
        });
        let Some(answers) = answers else {
            self.staging.iter().for_each(|staging| staging.is_lost.store(true, Relaxed));
            turn.abandon();
            return Err(timed_out(tuning.timeout, if direction == Direction::Read { "a read" } else { "a write" }));
        };
        answers.into_iter().collect()
    }

    /// Ends the transfer. The stream calls this as its last host function.
    fn finish(&self) {
        lock(&self.turn).take();
        self.publish();
    }

    fn fail(&self, error: Error) {
        let _ = self.failure.set(error.at(&self.request.file.name, ""));
    }

    /// Fails the transfer at once for those who wait for it. The queued host functions still run, but skip the file.
    fn give_up(&self, error: Error) {
        self.fail(error);
        self.publish();
    }

    fn publish(&self) {
        let outcome = self.failure.get().cloned().map_or(Ok(self.request.range.len), Err);
        self.operation.end(outcome.is_ok());
        lock(&self.outcome).get_or_insert(outcome);
        self.on_outcome.notify_all();
    }
}

fn timed_out(timeout: Duration, what: &str) -> Error {
    error!(Timeout, "timed out after {} s without progress, waiting for {what}", timeout.as_secs_f64())
}
