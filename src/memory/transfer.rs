//! Blocking copies between ordinary host memory and a device, through a pinned buffer.
//!
//! The driver could copy from ordinary memory itself, but would then block without a deadline.

use std::time::Duration;

use super::{CudaBuffer, Side};
use crate::{
    cuda::{Context, Event, GuardedStream},
    error::Result,
};

/// The most bytes that one copy moves.
const STEP: usize = 16 << 20;

struct Used<T> {
    pinned: CudaBuffer,
    _owner: T,
}

fn queue<T: Send>(context: &'static Context, len: usize, owner: T) -> Result<GuardedStream<Used<T>>> {
    GuardedStream::new(
        context,
        Used { pinned: CudaBuffer::new(context, Side::Pinned, len.min(STEP).next_power_of_two())?, _owner: owner },
    )
}

/// Copies `bytes` to the address `to`, once `after` is done.
///
/// # Safety
///
/// `owner` must keep that range allocated, and nothing else may use it.
pub unsafe fn upload(
    context: &'static Context,
    to: u64,
    bytes: &[u8],
    owner: impl Send + 'static,
    after: Option<&Event>,
    timeout: Duration,
) -> Result<()> {
    let queue = queue(context, bytes.len(), owner)?;
    after.into_iter().try_for_each(|event| queue.stream().wait_for(event))?;
    for (part, to) in bytes.chunks(STEP).zip((to..).step_by(STEP)) {
        // SAFETY: the pinned buffer is idle and large enough, and the queue keeps it and `owner`.
        unsafe {
            queue.pinned.start().copy_from_nonoverlapping(part.as_ptr(), part.len());
            queue.stream().upload(to, queue.pinned.start(), part.len())?;
        }
        queue.wait(timeout)?;
    }
    Ok(())
}

/// Fills `bytes` from the address `from`.
///
/// # Safety
///
/// `owner` must keep that range allocated, and nothing may write to it.
pub unsafe fn download(
    context: &'static Context,
    bytes: &mut [u8],
    from: u64,
    owner: impl Send + 'static,
    timeout: Duration,
) -> Result<()> {
    let queue = queue(context, bytes.len(), owner)?;
    for (part, from) in bytes.chunks_mut(STEP).zip((from..).step_by(STEP)) {
        // SAFETY: the pinned buffer is idle and large enough, and the queue keeps it and `owner`.
        unsafe { queue.stream().download(queue.pinned.start(), from, part.len()) }?;
        queue.wait(timeout)?;
        // SAFETY: the copy into the pinned buffer is done.
        unsafe { part.as_mut_ptr().copy_from_nonoverlapping(queue.pinned.start(), part.len()) };
    }
    Ok(())
}
