//! One read or write of a local file, in the form that an io_uring back end takes.

#[cfg(target_os = "linux")]
use std::{fs::File, io, sync::Arc};

#[cfg(target_os = "linux")]
use tokio::sync::oneshot;

#[cfg(target_os = "linux")]
use crate::memory::Region;

/// Which way bytes go between a file and memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// Bytes go from the file to memory.
    Read,
    /// Bytes go from memory to the file.
    Write,
}

/// A request owns the file and the memory that the kernel uses, until the kernel is done with them.
#[cfg(target_os = "linux")]
pub struct RingRequest {
    pub direction: Direction,
    pub file: Arc<File>,
    pub offset: u64,
    pub memory: Region,
    pub done: oneshot::Sender<io::Result<usize>>,
}

#[cfg(target_os = "linux")]
impl RingRequest {
    /// Hands one read or write to a ring by calling `submit`, and waits for its count, which may be short.
    pub async fn run(
        direction: Direction,
        file: Arc<File>,
        offset: u64,
        memory: Region,
        submit: impl FnOnce(Self) -> io::Result<()>,
    ) -> io::Result<usize> {
        let (done, result) = oneshot::channel();
        submit(Self { direction, file, offset, memory, done })?;
        result.await.map_err(io::Error::other)?
    }
}
