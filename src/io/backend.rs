//! The ways to read a local file without blocking a compute thread.

use std::{fs::File, io, os::unix::fs::FileExt, sync::Arc};

use crate::{
    Io,
    error::{Result, error},
    memory::Region,
    runtime::blocking,
};

/// The most bytes of one request, so that a long read from slow storage shows progress.
const STEP: usize = 16 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Backend {
    #[cfg(target_os = "linux")]
    Uring,
    Pread,
}

impl Backend {
    /// The back end for host memory under this choice. One that is asked for by name and cannot run is an error.
    pub fn choose(io: Io) -> Result<Self> {
        match io {
            Io::Pread => Ok(Self::Pread),
            Io::Uring => Self::uring()
                .map_err(|cause| error!(Unsupported, "io_uring is not available: {cause}; use io=\"auto\"")),
            Io::Auto | Io::CuFile => Ok(Self::uring().unwrap_or(Self::Pread)),
        }
    }

    /// The io_uring back end, or why there is none.
    pub fn uring() -> Result<Self, String> {
        #[cfg(target_os = "linux")]
        return super::uring::Ring::get().map(|_| Self::Uring);
        #[cfg(not(target_os = "linux"))]
        Err("only Linux has it".into())
    }

    /// Reads from `offset` until `into` is full or `end` is reached, and gives the count.
    pub async fn read(self, file: &Arc<File>, offset: u64, end: u64, into: Region) -> Result<usize> {
        let mut done = 0;
        while done < into.len() && offset + (done as u64) < end {
            let part = into.slice(done..into.len().min(done + STEP));
            match self.read_once(file.clone(), offset + done as u64, part).await? {
                Ok(0) => break,
                Ok(count) => done += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(done)
    }

    async fn read_once(self, file: Arc<File>, offset: u64, into: Region) -> Result<io::Result<usize>> {
        #[cfg(target_os = "linux")]
        if self == Self::Uring
            && let Ok(ring) = super::uring::Ring::get()
        {
            match ring.read(file.clone(), offset, into.clone()).await {
                // The ring could not have memory or a kernel thread just now. A plain read needs neither.
                Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::ECANCELED | libc::ENOMEM)) => {}
                result => return Ok(result),
            }
        }
        // SAFETY: the region is this read's alone.
        blocking(move || file.read_at(unsafe { into.part(0, into.len()) }, offset)).await
    }
}
