//! CUDA streams and events. The host waits for them by polling and never blocks in the driver, so every wait can time
//! out.

use std::{ffi::c_int, ptr, time::Duration};

use cudarc::driver::sys::{CUevent, CUevent_flags, CUstream, CUstream_flags, CUstreamCaptureStatus};

use super::{
    Context,
    driver::{NOT_READY, call},
};
use crate::error::{Result, bail};

/// Turns the code of a stream or event query into whether the work is done.
fn is_complete(context: &Context, code: c_int) -> Result<bool> {
    if code == NOT_READY { Ok(false) } else { context.driver.check("work on the GPU", code).map(|()| true) }
}

/// A stream that this library owns. It does not synchronise with the legacy default stream.
pub struct Stream {
    pub(super) context: &'static Context,
    pub(super) handle: CUstream,
}

// SAFETY: the driver's calls on a stream are thread-safe.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

/// Another library's stream, by its handle. 1 is the legacy default stream, and 2 the calling thread's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ForeignStream(usize);

impl ForeignStream {
    pub const PER_THREAD: Self = Self(2);

    /// # Safety
    ///
    /// `handle` is 0, 1, 2 or a `CUstream` that lives as long as the result is used.
    pub unsafe fn new(handle: usize) -> Self {
        Self(handle.max(1))
    }

    /// The handle, as DLPack and the CUDA array interface give it.
    pub fn handle(self) -> usize {
        self.0
    }
}

impl Stream {
    /// Creates a stream of the highest priority, so that a model's long kernels do not delay the decoding of its next
    /// batch.
    pub fn new(context: &'static Context) -> Result<Self> {
        let _entered = context.enter()?;
        let mut handle = ptr::null_mut();
        let mut least = 0;
        let mut greatest = 0;
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the context is current, and the calls fill their results.
        unsafe {
            call!(context.driver, cuCtxGetStreamPriorityRange(&mut least, &mut greatest))?;
            call!(context.driver, cuStreamCreateWithPriority(&mut handle, flags, greatest))?;
        }
        Ok(Self { context, handle })
    }

    pub fn context(&self) -> &'static Context {
        self.context
    }

    /// The handle, as DLPack and the CUDA array interface give it.
    pub fn handle(&self) -> usize {
        self.handle as usize
    }

    /// Queues a copy to the device.
    ///
    /// # Safety
    ///
    /// Both ranges stay allocated, and nothing else changes either, until the copy is done.
    pub unsafe fn upload(&self, to: u64, from: *const u8, len: usize) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the caller vouches for the ranges.
        unsafe { call!(self.context.driver, cuMemcpyHtoDAsync_v2(to, from.cast(), len, self.handle)) }
    }

    /// Queues a copy to the host.
    ///
    /// # Safety
    ///
    /// Both ranges stay allocated, and nothing else uses `to`, until the copy is done.
    pub unsafe fn download(&self, to: *mut u8, from: u64, len: usize) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the caller vouches for the ranges.
        unsafe { call!(self.context.driver, cuMemcpyDtoHAsync_v2(to.cast(), from, len, self.handle)) }
    }

    /// Queues a copy within the device.
    ///
    /// # Safety
    ///
    /// Both ranges stay allocated, and nothing else uses `to`, until the copy is done.
    pub unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the caller vouches for the ranges.
        unsafe { call!(self.context.driver, cuMemcpyDtoDAsync_v2(to, from, len, self.handle)) }
    }

    /// Makes all later work on this stream wait for what `event` last recorded.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: both handles are alive.
        unsafe { call!(self.context.driver, cuStreamWaitEvent(self.handle, event.handle, 0)) }
    }

    /// Returns whether all queued work is done. An error may come from any earlier work in the context.
    pub fn is_idle(&self) -> Result<bool> {
        let _entered = self.context.enter()?;
        // SAFETY: the handle is alive.
        is_complete(self.context, unsafe { (self.context.driver.functions.cuStreamQuery)(self.handle) })
    }

    /// Records an event that completes once all the work queued so far has.
    pub fn mark(&self) -> Result<Event> {
        let event = Event::new(self.context)?;
        event.record(self)?;
        Ok(event)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: the handle is ours. The driver lets queued work finish.
            unsafe { (self.context.driver.functions.cuStreamDestroy_v2)(self.handle) };
        }
    }
}

/// A CUDA event, which marks a point in a stream.
pub struct Event {
    context: &'static Context,
    pub(super) handle: CUevent,
}

// SAFETY: the driver's calls on an event are thread-safe.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    pub fn new(context: &'static Context) -> Result<Self> {
        Self::create(context, CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// An event that [`Self::since`] can measure.
    pub fn timed(context: &'static Context) -> Result<Self> {
        Self::create(context, CUevent_flags::CU_EVENT_DEFAULT)
    }

    /// Records an event after the work that all streams of the context hold now, including those of other libraries. A
    /// driver older than CUDA 12.5 cannot do that, so this waits for the work instead and returns `None`. Both ways
    /// break a graph that any thread is capturing. Like [`Context::synchronize`], call it only on the user's own
    /// thread.
    pub fn after_all_work(context: &'static Context) -> Result<Option<Self>> {
        let Some(record) = context.driver.functions.cuCtxRecordEvent else {
            return context.synchronize().map(|()| None);
        };
        let event = Self::new(context)?;
        let _entered = context.enter()?;
        // SAFETY: both handles are alive, and the event is of this context.
        context.driver.check("cuCtxRecordEvent", unsafe { record(context.handle, event.handle) })?;
        Ok(Some(event))
    }

    fn create(context: &'static Context, flags: CUevent_flags) -> Result<Self> {
        let _entered = context.enter()?;
        let mut handle = ptr::null_mut();
        // SAFETY: the context is current, and the call fills a handle.
        unsafe { call!(context.driver, cuEventCreate(&mut handle, flags as u32)) }?;
        Ok(Self { context, handle })
    }

    pub fn record(&self, stream: &Stream) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: both handles are alive.
        unsafe { call!(self.context.driver, cuEventRecord(self.handle, stream.handle)) }
    }

    /// Records the event on another library's stream. It fails if the stream belongs to another device, or is capturing
    /// a graph, of which the event would become a part.
    pub fn record_foreign(&self, stream: ForeignStream) -> Result<()> {
        let _entered = self.context.enter()?;
        let stream = stream.handle() as CUstream;
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: whoever made `stream` vouches for it.
        unsafe { call!(self.context.driver, cuStreamIsCapturing(stream, &mut status)) }?;
        if status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            bail!(Device, "the stream is capturing a CUDA graph, and a read cannot be part of one");
        }
        // SAFETY: as above.
        unsafe { call!(self.context.driver, cuEventRecord(self.handle, stream)) }
    }

    /// Returns whether the recorded work is done. An error may come from any earlier work in the context.
    pub fn is_done(&self) -> Result<bool> {
        let _entered = self.context.enter()?;
        // SAFETY: the handle is alive.
        is_complete(self.context, unsafe { (self.context.driver.functions.cuEventQuery)(self.handle) })
    }

    /// Returns the time on the device from `earlier` to this event. Both must be timed events that have completed.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        let _entered = self.context.enter()?;
        let mut milliseconds = 0.0;
        // SAFETY: both handles are alive, and the call fills a number.
        unsafe { call!(self.context.driver, cuEventElapsedTime(&mut milliseconds, earlier.handle, self.handle)) }?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1000.0).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: the handle is ours. The driver keeps it for as long as queued work needs it.
            unsafe { (self.context.driver.functions.cuEventDestroy_v2)(self.handle) };
        }
    }
}
