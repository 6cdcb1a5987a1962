//! `zarrdirect.Future`, and the socket through which its end wakes an asyncio event loop.

use std::{
    io::{Read, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    task::Wake,
};

use pyo3::prelude::*;
use zarrdirect::{Error, ErrorKind, PendingRead, internal};

use crate::{arguments, calls::detached, tensor::Tensor};

/// A read that runs in the background. Call `result()`, or `await` it. Dropping it cancels the read.
#[pyclass(frozen, module = "zarrdirect")]
pub struct Future(pub PendingRead);

#[pymethods]
impl Future {
    /// Whether `result()` would return at once.
    fn done(&self) -> bool {
        self.0.is_done()
    }

    /// Waits for the tensor. If `timeout` seconds pass first, this raises `TimeoutError` and the read goes on.
    #[pyo3(signature = (timeout=None))]
    fn result(&self, py: Python<'_>, timeout: Option<&Bound<'_, PyAny>>) -> PyResult<Tensor> {
        let timeout = timeout.map(arguments::seconds).transpose()?;
        detached(py, || match timeout {
            Some(timeout) if !self.0.wait_for(timeout)? => {
                Err(Error::new(ErrorKind::Timeout, format!("the read is still under way after {timeout:?}")))
            }
            _ => self.0.result().map(Tensor),
        })
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("zarrdirect._await")?.call_method1("result", (this,))?.call_method0("__await__")
    }
}

/// Tells an event loop which reads have ended. The threads that end them never need the GIL.
#[pyclass(frozen, module = "zarrdirect._native")]
pub struct Wakeups(Arc<Channel>);

struct Channel {
    /// The tokens of the reads that have ended. The socket holds one byte while there are any.
    ended: Mutex<Vec<u64>>,
    sender: UnixStream,
    receiver: UnixStream,
}

impl Channel {
    fn ended(&self) -> MutexGuard<'_, Vec<u64>> {
        self.ended.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The waker of one `await`. It does not keep the socket open once nobody is waiting.
struct Wakeup {
    channel: Weak<Channel>,
    token: u64,
}

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        let Some(channel) = self.channel.upgrade() else { return };
        let mut ended = channel.ended();
        ended.push(self.token);
        if ended.len() == 1 {
            // The socket is empty and its other end is open, so this neither fails nor blocks.
            let _ = (&channel.sender).write(&[0]);
        }
    }
}

#[pymethods]
impl Wakeups {
    #[new]
    fn new() -> PyResult<Self> {
        let (sender, receiver) = UnixStream::pair()?;
        Ok(Self(Arc::new(Channel { ended: Mutex::default(), sender, receiver })))
    }

    /// The descriptor that is readable while `take` has tokens to give.
    fn fileno(&self) -> i32 {
        self.0.receiver.as_raw_fd()
    }

    /// Has `take` give `token` once the read has ended.
    fn watch(&self, read: &Future, token: u64) {
        internal::wake_when_done(&read.0, Arc::new(Wakeup { channel: Arc::downgrade(&self.0), token }).into());
    }

    /// Gives the tokens of the reads that have ended since the last call.
    fn take(&self) -> PyResult<Vec<u64>> {
        let mut ended = self.0.ended();
        if !ended.is_empty() {
            (&self.0.receiver).read_exact(&mut [0])?;
        }
        Ok(std::mem::take(&mut ended))
    }
}
