//! The blocks of device and pinned memory that no buffer holds, and when each may be given out again.
//!
//! A block that a consumer has seen may still be read by the consumer's queued work. It waits in one of three places:
//!
//! - `idle`, behind events that follow that work;
//! - `unmarked`, if the work may be on any stream, until a later hand-over records an event behind all of the device's work;
//! - `fenced`, until the consumer says that its work is done. See [`pass_fence`].
//!
//! An event behind all work breaks a graph capture on any thread, and synchronising or freeing can deadlock against a
//! collective that the caller has yet to finish queueing. So only a caller's own thread does any of the three.

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    sync::{Arc, Mutex, OnceLock},
    thread,
    time::{Duration, Instant},
};

use smallvec::SmallVec;

use crate::{
    cuda::{Context, DeviceMemory, Event, PinnedMemory, Registration},
    error::Result,
    runtime::{PerProcess, interrupted, is_background, lock},
};

/// A threshold that is reached by either a count of blocks or their bytes.
#[derive(Clone, Copy)]
struct Amount {
    blocks: usize,
    bytes: usize,
}

/// How many unmarked blocks share one event.
const MARK_EVERY: Amount = Amount { blocks: 8, bytes: 16 << 20 };

/// How many unmarked blocks share one synchronisation instead, on a driver that cannot record such an event.
const SYNCHRONIZE_EVERY: Amount = Amount { blocks: 64, bytes: 256 << 20 };

/// How much may be dropped but still read by queued work before a hand-over waits for that work.
const MOST_PENDING: Amount = Amount { blocks: 64, bytes: 256 << 20 };
/// So many blocks are allowed whatever their size, so that the device has further steps queued meanwhile.
const LEAST_PENDING_BLOCKS: usize = 4;

/// The longest that a hand-over waits, since the queued work may itself wait for something that the caller does next.
const PENDING_TIMEOUT: Duration = Duration::from_secs(2);
const PENDING_TICK: Duration = Duration::from_micros(500);

/// The idle bytes that a pool keeps when it must allocate anyway. Blocks that were used this recently stay too, since
/// freeing waits for the device, and the next read's waves would only allocate them again.
const IDLE_BYTES: usize = 1 << 30;
const RECENT: Duration = Duration::from_secs(10);

/// Where a buffer is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Side {
    Device,
    Pinned,
}

static POOLS: PerProcess<Mutex<BTreeMap<(u32, Side), Pool>>> = PerProcess::new();

/// One allocation of the driver's.
pub(super) enum Block {
    /// The registration comes first, so that it ends before the memory does.
    Device(OnceLock<Option<Registration>>, Arc<DeviceMemory>),
    Pinned(PinnedMemory),
}

impl Block {
    pub fn new(context: &'static Context, side: Side, capacity: usize) -> Result<Self> {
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

/// Events that follow all the queued work on a block.
pub(super) type Events = SmallVec<[Arc<Event>; 1]>;

/// What a block must wait for before it is reused.
pub(super) enum Reuse {
    After(Events),
    AfterEveryStream,
    AfterFence,
}

struct Idle {
    block: Block,
    after: Events,
    since: Instant,
}

impl Idle {
    fn is_free(&self) -> bool {
        self.after.iter().all(|event| event.is_done().unwrap_or(false))
    }

    /// Returns whether queued work still reads the block. Events that are done are dropped, so that they are not asked
    /// again.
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
pub(super) struct Pool {
    /// The idle blocks by capacity, oldest first.
    idle: BTreeMap<usize, VecDeque<Idle>>,
    unmarked: Vec<Block>,
    /// The blocks that wait for a consumer's fence, oldest first.
    fenced: VecDeque<Block>,
    /// How many blocks have ever left `fenced`.
    fenced_released: u64,
    /// Whether a wait for readers timed out, and no block with readers has come since.
    gave_up: bool,
    /// Whether any buffer has been handed to another library.
    pub has_consumer: bool,
}

impl Pool {
    pub fn with<T>(context: &Context, side: Side, action: impl FnOnce(&mut Self) -> T) -> T {
        action(lock(POOLS.get()).entry((context.ordinal(), side)).or_default())
    }

    /// Takes the smallest block of `least..=most` bytes whose readers are done.
    pub fn take(&mut self, least: usize, most: usize) -> Option<Block> {
        self.idle
            .range_mut(least..=most)
            .find_map(|(_, blocks)| blocks.remove(blocks.iter().position(Idle::is_free)?).map(|idle| idle.block))
    }

    pub fn put(&mut self, block: Block, reuse: Reuse) {
        match reuse {
            Reuse::After(after) => {
                self.gave_up &= after.is_empty();
                self.idle.entry(block.capacity()).or_default().push_back(Idle { block, after, since: Instant::now() });
            }
            Reuse::AfterEveryStream => self.unmarked.push(block),
            Reuse::AfterFence => self.fenced.push_back(block),
        }
    }

    /// Stops waiting for the consumer's fence. The fenced blocks now count as used on any stream.
    fn abandon_fences(&mut self) {
        self.fenced_released += self.fenced.len() as u64;
        self.unmarked.extend(self.fenced.drain(..));
    }

    /// Removes the blocks that have been idle longest, until `keep` bytes or only those of the last `recent` are left.
    fn evict(&mut self, keep: usize, recent: Duration) -> Vec<Idle> {
        let mut bytes: usize = self.idle.iter().map(|(capacity, blocks)| capacity * blocks.len()).sum();
        let mut evicted = Vec::new();
        while bytes > keep
            && let Some(blocks) =
                self.idle.values_mut().filter(|blocks| !blocks.is_empty()).min_by_key(|blocks| blocks[0].since)
            && blocks[0].since.elapsed() >= recent
        {
            bytes -= blocks[0].block.capacity();
            evicted.extend(blocks.pop_front());
        }
        evicted
    }

    /// Returns whether too much is still being read by queued work.
    fn is_backed_up(&mut self) -> bool {
        let pending =
            self.idle.values_mut().flatten().filter_map(|idle| idle.is_pending().then(|| idle.block.capacity()));
        let (count, bytes) = pending.fold((0, 0), |(count, bytes), capacity| (count + 1, bytes + capacity));
        count > MOST_PENDING.blocks || (count > LEAST_PENDING_BLOCKS && bytes > MOST_PENDING.bytes)
    }

    /// Takes the unmarked blocks, if they reach the threshold `least`.
    fn take_unmarked(&mut self, least: Amount) -> Vec<Block> {
        let bytes: usize = self.unmarked.iter().map(Block::capacity).sum();
        let is_due = self.unmarked.len() >= least.blocks || bytes >= least.bytes;
        if is_due { mem::take(&mut self.unmarked) } else { Vec::new() }
    }
}

/// Returns the contexts whose work may use a block. Any device in use may be copying from pinned memory.
fn readers_of(context: &'static Context, side: Side) -> Result<Vec<&'static Context>> {
    match side {
        Side::Device => Ok(vec![context]),
        Side::Pinned => context.driver().active_contexts(),
    }
}

/// Records events behind all the work that those contexts have queued. With an old driver it waits for the work
/// instead.
fn mark_all_work(context: &'static Context, side: Side) -> Result<Events> {
    let mut events = Events::new();
    for reader in readers_of(context, side)? {
        events.extend(Event::after_all_work(reader)?.map(Arc::new));
    }
    Ok(events)
}

/// Returns whether this thread may make a call that concerns the whole device.
fn may_disturb(context: &Context) -> bool {
    !is_background() && context.check_usable().is_ok()
}

/// On a caller's thread, makes the unmarked blocks idle behind all queued work, if there are enough of them.
pub(super) fn mark_if_due(context: &'static Context, side: Side) {
    mark(context, side, if context.driver().can_mark_all_work() { MARK_EVERY } else { SYNCHRONIZE_EVERY });
}

fn mark(context: &'static Context, side: Side, least: Amount) {
    if !may_disturb(context) {
        return;
    }
    let unmarked = Pool::with(context, side, |pool| pool.take_unmarked(least));
    if unmarked.is_empty() {
        return;
    }
    let events = mark_all_work(context, side).ok();
    let reuse = || events.clone().map_or(Reuse::AfterEveryStream, Reuse::After);
    Pool::with(context, side, |pool| unmarked.into_iter().for_each(|block| pool.put(block, reuse())));
}

/// On a caller's thread, frees every block but the fenced ones, and returns the number of bytes.
fn free_all(context: &'static Context, side: Side) -> usize {
    mark(context, side, Amount { blocks: 1, bytes: 1 });
    free(context, side, 0, Duration::ZERO)
}

/// On a caller's thread, frees every block, since an allocation has failed.
pub(super) fn make_room(context: &'static Context, side: Side) {
    if may_disturb(context) {
        Pool::with(context, side, Pool::abandon_fences);
        free_all(context, side);
    }
}

/// On a caller's thread, frees what has long been idle beyond the limit. Waves allocate their staging in the background,
/// so this looks at both sides.
pub(super) fn trim(context: &'static Context) {
    [Side::Device, Side::Pinned].into_iter().for_each(|side| _ = free(context, side, IDLE_BYTES, RECENT));
}

/// On a caller's thread, frees the blocks that [`Pool::evict`] gives, and gives their bytes.
fn free(context: &'static Context, side: Side, keep: usize, recent: Duration) -> usize {
    if !may_disturb(context) {
        return 0;
    }
    let evicted = Pool::with(context, side, |pool| pool.evict(keep, recent));
    // Freeing waits for its own device in every driver so far, but does not promise to.
    if evicted.iter().any(|idle| !idle.is_free()) {
        readers_of(context, side).into_iter().flatten().for_each(|reader| _ = reader.synchronize());
    }
    evicted.into_iter().map(|idle| idle.block.capacity()).sum()
}

/// On a caller's thread, waits a while for the device to catch up. A caller who queues steps faster than they run
/// would otherwise get a new allocation for each.
pub(super) fn wait_for_readers(context: &Context, side: Side) {
    let began = Instant::now();
    while !is_background() && Pool::with(context, side, |pool| !pool.gave_up && pool.is_backed_up()) {
        if began.elapsed() >= PENDING_TIMEOUT || interrupted().is_err() {
            return Pool::with(context, side, |pool| pool.gave_up = true);
        }
        thread::sleep(PENDING_TICK);
    }
}

/// Serves a consumer that runs its work in order, on a stream that it does not name, as JAX does.
///
/// It gives the number of such buffers of the device that have ever been dropped. The consumer then queues a fence:
/// some work of its own. Once that has run, it passes the number back as `passed`, and those buffers are reused.
pub fn pass_fence(context: &Context, passed: u64) -> u64 {
    Pool::with(context, Side::Device, |pool| {
        while pool.fenced_released < passed
            && let Some(block) = pool.fenced.pop_front()
        {
            pool.fenced_released += 1;
            pool.put(block, Reuse::After(Events::new()));
        }
        pool.fenced_released + pool.fenced.len() as u64
    })
}

/// Returns whether another library has taken a buffer on this device, and so is likely to compute there.
pub fn has_consumer(context: &Context) -> bool {
    Pool::with(context, Side::Device, |pool| pool.has_consumer)
}

/// Gives all idle device and pinned memory back to the driver, if this is a caller's thread. It does not start CUDA.
pub fn release_idle() {
    release(|_| true);
}

/// Does what [`release_idle`] does for pinned memory alone, and returns the number of bytes.
pub fn release_idle_pinned() -> usize {
    release(|side| side == Side::Pinned)
}

fn release(sides: impl Fn(Side) -> bool) -> usize {
    let used: Vec<(u32, Side)> = lock(POOLS.get()).keys().copied().filter(|&(_, side)| sides(side)).collect();
    used.into_iter().filter_map(|(ordinal, side)| Some(free_all(Context::get(ordinal).ok()?, side))).sum()
}
