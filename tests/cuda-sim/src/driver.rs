//! The driver's state: contexts, streams, events and modules, under one lock.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock};
use std::time::Instant;

use crate::memory::{Kind, Memory};
use crate::order::Clock;
use crate::panel::Panel;
use crate::ptx::Kernel;
use crate::queue::{Machine, Operation, Queue, Work};

/// The result of a call. An error is a `CUresult`, or the equivalent code of another library.
pub type Outcome<T = ()> = Result<T, i32>;

pub const INVALID_VALUE: i32 = 1;
pub const OUT_OF_MEMORY: i32 = 2;
pub const NOT_INITIALIZED: i32 = 3;
pub const INVALID_CONTEXT: i32 = 201;
pub const NOT_FOUND: i32 = 500;
pub const NOT_READY: i32 = 600;

const LEGACY_STREAM: usize = 1;
const PER_THREAD_STREAM: usize = 2;
const FIRST_CONTEXT: usize = 0xc0_0000;
const FIRST_HANDLE: usize = 0x100_0000;
const HANDLE_SPACING: usize = 16;

thread_local! {
    /// The stack of current contexts, as device numbers. It has no destructor, since other destructors call the driver.
    pub static CONTEXTS: RefCell<std::mem::ManuallyDrop<Vec<usize>>> = const { RefCell::new(std::mem::ManuallyDrop::new(Vec::new())) };
    /// A `CUstreamCaptureMode`, where 0 is global.
    pub static CAPTURE_MODE: Cell<i32> = const { Cell::new(0) };
    pub static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// The process that called `cuInit`, or zero. A child reads it without the lock, which a lost thread may hold.
pub static OWNER: AtomicU32 = AtomicU32::new(0);

pub fn is_forked() -> bool {
    ![0, std::process::id()].contains(&OWNER.load(Ordering::Relaxed))
}

pub fn context_handle(device: usize) -> usize {
    FIRST_CONTEXT + HANDLE_SPACING * device
}

pub struct Stream {
    pub device: usize,
    /// Whether the stream is ordered with the legacy default stream.
    pub blocking: bool,
    pub end: Clock,
    pub polls: i64,
}

pub struct Event {
    pub device: usize,
    pub timed: bool,
    pub end: Clock,
    pub polls: i64,
    /// This is absent until the event is recorded, and empty until the recording has run.
    pub time: Option<Arc<OnceLock<Instant>>>,
}

pub struct Function {
    pub device: usize,
    pub module: usize,
    pub kernel: Arc<Kernel>,
    pub dynamic_shared_limit: u64,
}

pub struct Module {
    pub device: usize,
    pub variables: Vec<u64>,
}

pub struct Driver {
    pub machine: Machine,
    pub queue: Queue,
    /// The name of the call in progress.
    pub call: &'static str,
    /// How often each device's primary context is retained.
    pub retained: Vec<u32>,
    pub streams: HashMap<usize, Stream>,
    pub events: HashMap<usize, Event>,
    pub modules: HashMap<usize, Module>,
    pub functions: HashMap<usize, Function>,
    /// The default streams are keyed by device, and a per-thread stream also by its thread.
    default_streams: HashMap<(usize, i32), usize>,
    next_handle: usize,
}

/// Takes the lock on behalf of a call.
pub fn lock(call: &'static str) -> MutexGuard<'static, Driver> {
    static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(|| {
        std::panic::set_hook(Box::new(|panic| violation!("the simulator itself failed: {panic}")));
        Mutex::new(Driver {
            machine: Machine { memory: Memory::default(), panel: Panel::from_environment(), sticky: HashMap::new() },
            queue: Queue::default(),
            call: "",
            retained: Vec::new(),
            streams: HashMap::new(),
            events: HashMap::new(),
            modules: HashMap::new(),
            functions: HashMap::new(),
            default_streams: HashMap::new(),
            next_handle: FIRST_HANDLE,
        })
    });
    require!(!is_forked(), "{call} is used after fork, in a child of a process that had started CUDA");
    require!(!IN_CALLBACK.get(), "{call} is called from a host function");
    let mut driver = DRIVER.lock().expect("panics abort");
    driver.call = call;
    driver
}

impl Driver {
    pub fn count(&mut self, counter: &str, amount: i64) {
        self.machine.panel.add(counter, amount);
    }

    pub fn setting(&self, name: &str) -> i64 {
        self.machine.panel.setting(name)
    }

    /// Returns a new handle. No handle is given out twice.
    pub fn new_handle(&mut self) -> usize {
        self.next_handle += HANDLE_SPACING;
        self.next_handle
    }

    /// The device of a live context.
    pub fn context(&self, handle: usize) -> usize {
        let found =
            (0..self.retained.len()).find(|&device| context_handle(device) == handle && self.retained[device] > 0);
        found.unwrap_or_else(|| violation!("{}: {handle:#x} is not a live context", self.call))
    }

    /// The device of this thread's context, even if a sticky error has poisoned that context.
    pub fn current_device(&self) -> usize {
        let device = CONTEXTS.with_borrow(|stack| stack.last().copied());
        self.context(context_handle(device.unwrap_or_else(|| violation!("{}: no context is current", self.call))))
    }

    /// The device of this thread's context, or its sticky error.
    pub fn current(&self) -> Outcome<usize> {
        let device = self.current_device();
        self.health(device).map(|()| device)
    }

    pub fn health(&self, device: usize) -> Outcome {
        self.machine.sticky.get(&device).map_or(Ok(()), |&code| Err(code))
    }

    pub fn new_stream(&mut self, device: usize, blocking: bool) -> usize {
        let handle = self.new_handle();
        self.streams.insert(handle, Stream { device, blocking, end: Clock::default(), polls: 0 });
        handle
    }

    /// The key in `streams`, and the device, of a `CUstream`, which may name a default stream.
    pub fn stream(&mut self, handle: usize) -> (usize, usize) {
        if handle > PER_THREAD_STREAM {
            let stream = self.streams.get(&handle);
            return (
                handle,
                stream.unwrap_or_else(|| violation!("{}: {handle:#x} is not a live stream", self.call)).device,
            );
        }
        let device = self.current_device();
        // SAFETY: it has no preconditions.
        let thread = if handle <= LEGACY_STREAM { 0 } else { unsafe { libc::gettid() } };
        if !self.default_streams.contains_key(&(device, thread)) {
            let stream = self.new_stream(device, true);
            self.default_streams.insert((device, thread), stream);
        }
        (self.default_streams[&(device, thread)], device)
    }

    pub fn stream_mut(&mut self, key: usize) -> &mut Stream {
        self.streams.get_mut(&key).expect("the key comes from `stream`")
    }

    /// Looks up a stream, which must belong to the current context.
    pub fn own_stream(&mut self, handle: usize) -> Outcome<usize> {
        let (key, device) = self.stream(handle);
        let current = self.current()?;
        require!(
            device == current,
            "{}: the stream is of device {device}, the current context of {current}",
            self.call
        );
        Ok(key)
    }

    pub fn event(&mut self, handle: usize) -> &mut Event {
        self.events.get_mut(&handle).unwrap_or_else(|| violation!("{}: {handle:#x} is not a live event", self.call))
    }

    /// Returns the work that new work on a stream must follow. The legacy stream and the blocking streams wait for each
    /// other.
    pub fn end_of_stream(&self, key: usize) -> Clock {
        let stream = &self.streams[&key];
        let mut end = stream.end.clone();
        match self.default_streams.get(&(stream.device, 0)) {
            Some(&legacy) if legacy == key => {
                let others = self.streams.values().filter(|other| other.blocking && other.device == stream.device);
                others.for_each(|other| end.join(&other.end));
            }
            Some(legacy) if stream.blocking => end.join(&self.streams[legacy].end),
            _ => {}
        }
        end
    }

    /// Queues work that uses the `pinned` memory, or a stall if there is no work. It returns the operation's number.
    pub fn enqueue(&mut self, key: usize, name: &str, pinned: Vec<Range<u64>>, work: Option<Work>) -> u64 {
        let device = self.streams[&key].device;
        let after = self.end_of_stream(key);
        let operation = Operation { name: name.to_owned(), stream: key, device, after, work, pinned };
        let (number, end) = self.queue.push(&self.machine.memory, operation);
        self.stream_mut(key).end = end;
        number
    }

    /// Reports a violation if the call would break a graph capture in another thread.
    pub fn forbid_during_capture(&self) {
        require!(
            !self.machine.panel.is_on("capture") || CAPTURE_MODE.get() != 0,
            "{} breaks another thread's graph capture: this thread is not in relaxed mode",
            self.call
        );
    }

    fn finish(&mut self, end: &Clock) {
        require!(
            !self.queue.is_stalled(&self.machine.panel, end),
            "{} waits for ever, on work that never ends",
            self.call
        );
        self.queue.run_until(&mut self.machine, end);
    }

    /// Blocks the host until `end`.
    pub fn wait(&mut self, device: usize, end: &Clock) -> Outcome {
        self.forbid_during_capture();
        self.count("host_synchronizations", 1);
        self.finish(end);
        self.health(device)
    }

    /// Answers a query that has been made `polls` times before.
    pub fn poll(&mut self, device: usize, end: &Clock, polls: i64) -> Outcome {
        self.forbid_during_capture();
        self.health(device)?;
        if !self.queue.is_done(end)
            && (polls < self.setting("polls") || self.queue.is_stalled(&self.machine.panel, end))
        {
            return Err(NOT_READY);
        }
        self.finish(end);
        self.health(device)
    }

    /// Models a call that may wait for the whole context, but does not promise to.
    pub fn may_synchronize(&mut self, device: usize) {
        self.forbid_during_capture();
        self.count("context_synchronizations", 1);
        let panel = &self.machine.panel;
        require!(
            !panel.is_on("foreign_stream") && !self.queue.is_stalled(panel, &self.queue.end_of_device(device)),
            "{} synchronises the context, and waits for ever on a stream that never ends",
            self.call
        );
    }

    pub fn synchronize(&mut self, device: usize) -> Outcome {
        self.may_synchronize(device);
        self.finish(&self.queue.end_of_device(device));
        self.health(device)
    }

    /// Destroys all that a context owns, as releasing it for the last time does.
    pub fn destroy_context(&mut self, device: usize) {
        let _ = self.synchronize(device);
        self.machine.sticky.remove(&device);
        let defaults = self.default_streams.extract_if(|key, _| key.0 == device).count();
        let streams = self.streams.extract_if(|_, stream| stream.device == device).count() - defaults;
        let events = self.events.extract_if(|_, event| event.device == device).count();
        let modules = self.modules.extract_if(|_, module| module.device == device).count();
        self.functions.retain(|_, function| function.device != device);
        for (counter, count) in [("live_streams", streams), ("live_events", events), ("live_modules", modules)] {
            self.count(counter, -(count as i64));
        }
        let owned = self.machine.memory.all().filter(|allocation| allocation.device == device);
        for start in owned.map(|allocation| allocation.range.start).collect::<Vec<_>>() {
            free(&mut self.machine, start);
        }
    }
}

pub fn free(machine: &mut Machine, start: u64) {
    let allocation = machine.memory.remove(start).unwrap_or_else(|| violation!("{start:#x} is freed twice"));
    if allocation.kind != Kind::Variable {
        machine.panel.count_memory(if allocation.is_host() { "pinned" } else { "device" }, -(allocation.size() as i64));
    }
}
