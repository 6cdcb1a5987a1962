//! Device and pinned buffers, reused from one read to the next.
//!
//! A buffer may be dropped on any thread, while a consumer's kernels that read it are still queued. It notes who has
//! seen it, so that the [`pool`] reuses its block only after their work.

mod pool;

use std::{
    mem,
    sync::{Arc, Mutex},
};

use pool::{Block, Pool, Reuse};
pub use pool::{Side, has_consumer, pass_fence, release_idle, release_idle_pinned};
use smallvec::SmallVec;

use crate::{
    ErrorKind,
    cuda::{Context, CuFile, Event, ForeignStream},
    error::Result,
    runtime::lock,
};

/// Another library's work that uses a buffer, and may still be queued when the buffer is dropped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Usage {
    /// The work is on this stream.
    Stream(ForeignStream),
    /// The work may be on any stream of the buffer's device, or for pinned memory of any device.
    AnyStream,
    /// Work of a consumer that calls [`pass_fence`]. It must keep pinned memory until it has copied from it.
    Fenced,
}

/// Uninitialised bytes of device or pinned memory, aligned to 256. Our own work on them must be done before they are
/// dropped, which a [`GuardedStream`](crate::cuda::GuardedStream) ensures.
pub struct CudaBuffer {
    context: &'static Context,
    side: Side,
    block: Option<Block>,
    len: usize,
    usages: Mutex<SmallVec<[Usage; 2]>>,
}

impl CudaBuffer {
    /// Takes a buffer from the pool, or allocates one. It may block in the driver for as long as an allocation takes,
    /// and on a caller's thread it may wait for the device.
    pub fn new(context: &'static Context, side: Side, len: usize) -> Result<Self> {
        context.check_usable()?;
        // There are eight capacities to each doubling, so that similar sizes share buffers.
        let step = (len.checked_next_power_of_two().unwrap_or(len) / 16).clamp(512, 2 << 20);
        let capacity = len.max(1).checked_next_multiple_of(step).unwrap_or(len);
        let idle = |most: usize| Pool::with(context, side, |pool| pool.take(capacity, most));
        let allocate = || {
            pool::trim(context);
            Block::new(context, side, capacity)
        };
        let block = match idle(capacity.saturating_add(capacity / 4)).map_or_else(allocate, Ok) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                pool::make_room(context, side);
                idle(usize::MAX).map_or_else(|| Block::new(context, side, capacity), Ok)?
            }
            block => block?,
        };
        Ok(Self { context, side, block: Some(block), len, usages: Mutex::default() })
    }

    /// Takes an idle buffer that is at most a quarter too large, if there is one. This never blocks.
    pub fn reuse(context: &'static Context, side: Side, len: usize) -> Option<Self> {
        let block = Pool::with(context, side, |pool| pool.take(len, len.saturating_add(len / 4)))?;
        Some(Self { context, side, block: Some(block), len, usages: Mutex::default() })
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

    /// Returns the address of the first byte. The host can follow the pointer only for pinned memory.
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

    /// Keeps the buffer from being reused until this work, as far as it is queued when the buffer is dropped, is done.
    /// On a caller's thread it may wait for the device.
    pub fn used_by(&self, usage: Usage) {
        if self.context.check_usable().is_err() {
            return;
        }
        // The buffer may be dropped on another thread, where "this thread's stream" is another stream.
        let usage = if usage == Usage::Stream(ForeignStream::PER_THREAD) { Usage::AnyStream } else { usage };
        let mut usages = lock(&self.usages);
        if !usages.contains(&usage) {
            usages.push(usage);
        }
        drop(usages);
        Pool::with(self.context, self.side, |pool| pool.has_consumer = true);
        // A fenced consumer may be capturing a graph on another thread, which marking would break.
        if usage != Usage::Fenced {
            pool::mark_if_due(self.context, self.side);
            pool::wait_for_readers(self.context, self.side);
        }
    }

    /// Returns whether [`Self::used_by`] has been called.
    pub fn has_usage(&self) -> bool {
        self.context.check_usable().is_ok() && !lock(&self.usages).is_empty()
    }

    /// Records an event on each stream that is known to use the buffer, and returns what its block must wait for.
    fn record_usages(&self) -> Reuse {
        let usages = mem::take(&mut *lock(&self.usages));
        if usages[..] == [Usage::Fenced] {
            return if self.side == Side::Device { Reuse::AfterFence } else { Reuse::After(SmallVec::new()) };
        }
        let record = |usage: &Usage| {
            let &Usage::Stream(stream) = usage else { return None };
            let event = Event::new(self.context).ok()?;
            event.record_foreign(stream).ok().map(|()| Arc::new(event))
        };
        // An event behind all work covers the named streams too, so these need not even exist any more.
        let only_named = usages.iter().all(|usage| matches!(usage, Usage::Stream(_)));
        let events = if only_named { usages.iter().map(record).collect() } else { None };
        events.map_or(Reuse::AfterEveryStream, Reuse::After)
    }
}

impl Drop for CudaBuffer {
    fn drop(&mut self) {
        let Some(block) = self.block.take() else { return };
        if self.context.check_usable().is_err() {
            return mem::forget(block);
        }
        let reuse = self.record_usages();
        Pool::with(self.context, self.side, |pool| pool.put(block, reuse));
    }
}
