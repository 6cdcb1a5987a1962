//! Queues work on another library's stream: copies, and host functions that run in the stream's order.

use std::{
    ffi::c_void,
    panic::{AssertUnwindSafe, catch_unwind},
};

use cudarc::driver::sys::CUstream;

use super::{Context, Event, ForeignStream, driver::call};
use crate::{error::Result, runtime::drop_blocking};

/// A user's stream, borrowed for one call on the user's thread. No method waits for the stream.
pub struct CallerStream {
    context: &'static Context,
    stream: ForeignStream,
}

impl CallerStream {
    /// Wraps `stream`. It fails if the stream belongs to another device, or is capturing a graph, which would replay
    /// our work.
    pub fn new(context: &'static Context, stream: ForeignStream) -> Result<Self> {
        let checked = Self { context, stream };
        checked.mark().map(|_| checked)
    }

    fn handle(&self) -> CUstream {
        self.stream.handle() as CUstream
    }

    /// Records an event that completes once all the work queued so far has.
    pub fn mark(&self) -> Result<Event> {
        let event = Event::new(self.context)?;
        event.record_foreign(self.stream).map(|()| event)
    }

    /// Makes all later work on this stream wait for what `event` last recorded.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the event is alive, and whoever named the stream vouches for it.
        unsafe { call!(self.context.driver, cuStreamWaitEvent(self.handle(), event.handle, 0)) }
    }

    /// Queues a copy to the device.
    ///
    /// # Safety
    ///
    /// Both ranges stay allocated until the copy is done, and are used only in the stream's order.
    pub unsafe fn upload(&self, to: u64, from: *const u8, len: usize) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the caller vouches for the ranges.
        unsafe { call!(self.context.driver, cuMemcpyHtoDAsync_v2(to, from.cast(), len, self.handle())) }
    }

    /// Queues a copy to the host.
    ///
    /// # Safety
    ///
    /// As for [`Self::upload`].
    pub unsafe fn download(&self, to: *mut u8, from: u64, len: usize) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the caller vouches for the ranges.
        unsafe { call!(self.context.driver, cuMemcpyDtoHAsync_v2(to.cast(), from, len, self.handle())) }
    }

    /// Queues `function`, which a thread of the driver calls once the stream's earlier work is done. Later work waits
    /// for it.
    ///
    /// The function must not make a CUDA call, or wait for one or for another host function. It is dropped on another
    /// thread, so it may own memory that takes a CUDA call to free. If the context fails first, the function is leaked.
    pub fn launch_on_host<F: Fn() + Send + 'static>(&self, function: F) -> Result<()> {
        unsafe extern "C" fn enter<F: Fn() + Send + 'static>(data: *mut c_void) {
            // SAFETY: `data` is the box that was queued with this function, which the driver calls once.
            let function = unsafe { Box::from_raw(data.cast::<F>()) };
            let _ = catch_unwind(AssertUnwindSafe(&*function));
            drop_blocking(function);
        }
        let _entered = self.context.enter()?;
        let data = Box::into_raw(Box::new(function));
        // SAFETY: `enter` takes the box that it is given.
        let queued =
            unsafe { call!(self.context.driver, cuLaunchHostFunc(self.handle(), Some(enter::<F>), data.cast())) };
        // SAFETY: after a failure nothing is queued, so the box is still ours.
        queued.inspect_err(|_| drop(unsafe { Box::from_raw(data) }))
    }
}
