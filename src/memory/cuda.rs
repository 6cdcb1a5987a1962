//! Device and pinned buffers, reused from one read to the next.
//!
//! A buffer may be dropped on any thread, while a consumer's kernels that read it are still queued. It is reused
//! after an event on each stream that it was handed to; or, where a stream is unknown, after the whole device has
//! been synchronised.
//!
//! Synchronising and freeing both wait for every stream of the device, which on a background thread can deadlock
//! against a collective. So only a caller's own thread does either: when the pool has no buffer to give, or at a
//! hand-over. That is also where a caller who runs far ahead of the device waits for it.

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    sync::{Arc, Mutex, OnceLock},
    thread,
    time::{Duration, Instant},
};

use smallvec::SmallVec;

use crate::{
    ErrorKind,
    cuda::{Context, CuFile, DeviceMemory, Event, ForeignStream, PinnedMemory, Registration},
    error::Result,
    runtime::{PerProcess, interrupted, is_background, lock},
};

/// The idle bytes that a pool keeps when it must allocate anyway: a handle's waves, and a few batches.
const IDLE_BYTES: usize = 1 << 30;

/// How much is held back for unknown streams before one synchronisation releases it all.
const HELD_BYTES: usize = 256 << 20;
const HELD_BUFFERS: usize = 64;

/// How much may be dropped but still read by queued work before a hand-over waits for that work.
const PENDING_BYTES: usize = 256 << 20;
const PENDING_BUFFERS: usize = 64;
/// So many are allowed whatever their size, so that the device has further steps queued meanwhile.
const LEAST_PENDING_BUFFERS: usize = 4;

/// The longest that a hand-over waits, since the queued work may itself wait for something that the caller does next.
const PENDING_PATIENCE: Duration = Duration::from_secs(2);
const PENDING_TICK: Duration = Duration::from_micros(500);

/// Where a buffer is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Side {
    Device,
    Pinned,
}

static POOLS: PerProcess<Mutex<BTreeMap<(u32, Side), Pool>>> = PerProcess::new();

enum Block {
    /// The registration comes first, so that it ends before the memory does.
    Device(OnceLock<Option<Registration>>, Arc<DeviceMemory>),
    Pinned(PinnedMemory),
}

impl Block {
    fn new(context: &'static Context, side: Side, capacity: usize) -> Result<Self> {
        Ok(match side {
            Side::Device => Self::Device(OnceLock::new(), Arc::new(DeviceMemory::new(context, capacity)?)),
            Side::Pinned => Self::Pinned(PinnedMemory::new(context, capacity)?),
        })
    }

    fn capacity(&self) -> usize {
        match self {
            Self::Device(_, memory) => memory.len(),
            Self::Pinned(memory) => memory.len(),
        }
    }
}

struct Idle {
    block: Block,
    /// Its last readers.
    after: SmallVec<[Event; 1]>,
    since: Instant,
}

impl Idle {
    fn is_free(&self) -> bool {
        self.after.iter().all(|event| event.is_done().unwrap_or(false))
    }

    /// Whether a reader is still at work. It forgets those that are done, so that they are not asked again.
    fn is_pending(&mut self) -> bool {
        while let Some(event) = self.after.last() {
            match event.is_done() {
                Ok(true) => drop(self.after.pop()),
                Ok(false) => return true,
                // No wait helps a device that has failed.
                Err(_) => break,
            }
        }
        false
    }
}

#[derive(Default)]
struct Pool {
    /// By capacity, oldest first.
    idle: BTreeMap<usize, VecDeque<Idle>>,
    /// Those that an unknown stream may still use.
    held: Vec<Block>,
    /// Whether a wait for readers was given up, and no block with readers has come since.
    gave_up: bool,
}

impl Pool {
    fn with<T>(context: &Context, side: Side, action: impl FnOnce(&mut Self) -> T) -> T {
        action(lock(POOLS.get()).entry((context.ordinal(), side)).or_default())
    }

    /// The smallest block of `least..=most` bytes whose readers are done.
    fn take(&mut self, least: usize, most: usize) -> Option<Block> {
        self.idle
            .range_mut(least..=most)
            .find_map(|(_, blocks)| blocks.remove(blocks.iter().position(Idle::is_free)?).map(|idle| idle.block))
    }

    fn put(&mut self, block: Block, after: SmallVec<[Event; 1]>) {
        self.gave_up &= after.is_empty();
        self.idle.entry(block.capacity()).or_default().push_back(Idle { block, after, since: Instant::now() });
    }

    /// Removes the blocks that have been idle longest, until `keep` bytes are left.
    fn evict(&mut self, keep: usize) -> Vec<Idle> {
        let mut bytes: usize = self.idle.iter().map(|(capacity, blocks)| capacity * blocks.len()).sum();
        let mut evicted = Vec::new();
        while bytes > keep
            && let Some(blocks) =
                self.idle.values_mut().filter(|blocks| !blocks.is_empty()).min_by_key(|blocks| blocks[0].since)
        {
            bytes -= blocks[0].block.capacity();
            evicted.extend(blocks.pop_front());
        }
        evicted
    }

    /// Whether too much is still being read by queued work.
    fn is_backed_up(&mut self) -> bool {
        let pending =
            self.idle.values_mut().flatten().filter_map(|idle| idle.is_pending().then(|| idle.block.capacity()));
        let (count, bytes) = pending.fold((0, 0), |(count, bytes), capacity| (count + 1, bytes + capacity));
        count > PENDING_BUFFERS || (count > LEAST_PENDING_BUFFERS && bytes > PENDING_BYTES)
    }

    /// The held blocks, if there are enough of them or `all` is set.
    fn take_held(&mut self, all: bool) -> Vec<Block> {
        let due = all
            || self.held.len() >= HELD_BUFFERS
            || self.held.iter().map(Block::capacity).sum::<usize>() >= HELD_BYTES;
        if due { mem::take(&mut self.held) } else { Vec::new() }
    }
}

/// On a caller's thread, makes held blocks idle if that is due, and frees idle ones beyond `keep` bytes. It gives
/// the number of bytes freed.
fn tidy(context: &Context, side: Side, keep: usize) -> usize {
    if is_background() || context.check_usable().is_err() {
        return 0;
    }
    let held = Pool::with(context, side, |pool| pool.take_held(keep == 0));
    // Any device may be copying from pinned memory.
    let synchronize = || match side {
        Side::Device => context.synchronize(),
        Side::Pinned => context.driver().contexts().try_for_each(Context::synchronize),
    };
    let safe = held.is_empty() || synchronize().is_ok();
    let evicted = Pool::with(context, side, |pool| {
        if safe {
            held.into_iter().for_each(|block| pool.put(block, SmallVec::new()));
        } else {
            pool.held.extend(held);
        }
        pool.evict(keep)
    });
    // Freeing waits for the device in every driver so far, but does not promise to.
    if evicted.iter().any(|idle| !idle.is_free()) {
        let _ = synchronize();
    }
    evicted.into_iter().map(|idle| idle.block.capacity()).sum()
}

/// On a caller's thread, waits a while for the device to catch up. A caller who queues steps faster than they run
/// would otherwise get a new allocation for each.
fn wait_for_readers(context: &Context, side: Side) {
    let began = Instant::now();
    while !is_background() && Pool::with(context, side, |pool| !pool.gave_up && pool.is_backed_up()) {
        if began.elapsed() >= PENDING_PATIENCE || interrupted().is_err() {
            return Pool::with(context, side, |pool| pool.gave_up = true);
        }
        thread::sleep(PENDING_TICK);
    }
}

/// Gives all idle device and pinned memory back to the driver, if this is a caller's thread. It does not start CUDA.
pub fn release_idle() {
    release(|_| true);
}

/// As [`release_idle`], for pinned memory alone. It gives the number of bytes.
pub fn release_idle_pinned() -> usize {
    release(|side| side == Side::Pinned)
}

fn release(sides: impl Fn(Side) -> bool) -> usize {
    let used: Vec<(u32, Side)> = lock(POOLS.get()).keys().copied().filter(|&(_, side)| sides(side)).collect();
    used.into_iter().filter_map(|(ordinal, side)| Some(tidy(Context::get(ordinal).ok()?, side, 0))).sum()
}

/// Who may still be using a buffer when it is dropped.
#[derive(Default)]
struct Readers {
    streams: SmallVec<[ForeignStream; 2]>,
    unknown: bool,
}

/// Uninitialised bytes of device or pinned memory, aligned to 256. Our own work on them must be done before they are
/// dropped, which a [`Queue`](crate::cuda::Queue) sees to.
pub struct CudaBuffer {
    context: &'static Context,
    side: Side,
    block: Option<Block>,
    len: usize,
    readers: Mutex<Readers>,
}

impl CudaBuffer {
    /// It may block in the driver for as long as an allocation takes, or on a caller's thread for the device.
    pub fn new(context: &'static Context, side: Side, len: usize) -> Result<Self> {
        context.check_usable()?;
        // One of eight steps to each doubling, so that buffers of similar sizes are shared.
        let step = (len.checked_next_power_of_two().unwrap_or(len) / 16).clamp(512, 2 << 20);
        let capacity = len.max(1).checked_next_multiple_of(step).unwrap_or(len);
        let idle = |most: usize| Pool::with(context, side, |pool| pool.take(capacity, most));
        let near = || idle(capacity.saturating_add(capacity / 4));
        let tidied = || {
            tidy(context, side, IDLE_BYTES);
            near()
        };
        let block = match near().or_else(tidied).map_or_else(|| Block::new(context, side, capacity), Ok) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                tidy(context, side, 0);
                idle(usize::MAX).map_or_else(|| Block::new(context, side, capacity), Ok)?
            }
            block => block?,
        };
        Ok(Self { context, side, block: Some(block), len, readers: Mutex::default() })
    }

    /// An idle buffer that is at most a quarter too large, which is had without blocking.
    pub fn reuse(context: &'static Context, side: Side, len: usize) -> Option<Self> {
        let block = Pool::with(context, side, |pool| pool.take(len, len.saturating_add(len / 4)))?;
        Some(Self { context, side, block: Some(block), len, readers: Mutex::default() })
    }

    fn block(&self) -> &Block {
        self.block.as_ref().expect("only `drop` takes the block")
    }

    pub fn context(&self) -> &'static Context {
        self.context
    }

    pub fn side(&self) -> Side {
        self.side
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The first byte. The host can follow the pointer only for pinned memory.
    pub fn start(&self) -> *mut u8 {
        match self.block() {
            Block::Device(_, memory) => memory.address() as *mut u8,
            Block::Pinned(memory) => memory.as_ptr(),
        }
    }

    pub fn address(&self) -> u64 {
        self.start() as u64
    }

    /// Registers device memory with cuFile for as long as the pool keeps it. It blocks. If that fails, as when the
    /// GPU's window is full, cuFile still works, through buffers of its own.
    pub fn register(&self, cufile: &'static CuFile) {
        if let Block::Device(registration, memory) = self.block() {
            registration.get_or_init(|| cufile.register_memory(memory.clone()).ok());
        }
    }

    /// Keeps the buffer from being reused until the work that `stream` holds when it is dropped is done. `None` is a
    /// stream that is not known. On a caller's thread it may wait for the device.
    pub fn used_on(&self, stream: Option<ForeignStream>) {
        if self.context.check_usable().is_err() {
            return;
        }
        // The buffer may be dropped on another thread, where "this thread's stream" is another stream.
        match stream.filter(|&stream| stream != ForeignStream::PER_THREAD) {
            Some(stream) => {
                let streams = &mut lock(&self.readers).streams;
                streams.extend((!streams.contains(&stream)).then_some(stream));
            }
            None => lock(&self.readers).unknown = true,
        }
        // A loader allocates in the background, so this may be the only time that a caller's thread comes by.
        tidy(self.context, self.side, usize::MAX);
        wait_for_readers(self.context, self.side);
    }
}

impl Drop for CudaBuffer {
    fn drop(&mut self) {
        let Some(block) = self.block.take() else { return };
        if self.context.check_usable().is_err() {
            return mem::forget(block);
        }
        let Readers { streams, unknown } = mem::take(&mut *lock(&self.readers));
        let mark =
            |stream| Event::new(self.context).and_then(|event| event.record_foreign(stream).map(|()| event)).ok();
        let after = if unknown { None } else { streams.into_iter().map(mark).collect() };
        Pool::with(self.context, self.side, |pool| match after {
            Some(after) => pool.put(block, after),
            None => pool.held.push(block),
        });
    }
}
