//! One read or write of a local file, as a back end is given it.

#[cfg(target_os = "linux")]
use std::{fs::File, io, sync::Arc};

#[cfg(target_os = "linux")]
use tokio::sync::oneshot;

#[cfg(target_os = "linux")]
use crate::memory::Region;

/// Which way bytes go between a file and memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// From the file to memory.
    Read,
    /// From memory to the file.
    Write,
}

/// Owns all that the kernel uses, until the kernel is done with it.
#[cfg(target_os = "linux")]
pub struct Request {
    pub direction: Direction,
    pub file: Arc<File>,
    pub offset: u64,
    pub memory: Region,
    pub done: oneshot::Sender<io::Result<usize>>,
}

#[cfg(target_os = "linux")]
impl Request {
    /// One read or write, which may be short, by the ring that `submit` gives it to.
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
