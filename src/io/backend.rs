//! The back ends: ways to read and write a local file without blocking a compute thread.

use std::{fs::File, io, os::unix::fs::FileExt, sync::Arc};

use super::request::Direction;
#[cfg(target_os = "linux")]
use super::request::RingRequest;
use crate::{
    Io,
    error::{Result, error},
    memory::Region,
    runtime::Blocker,
};

/// A long transfer is made in requests of this size, so that slow storage still shows progress.
const STEP: usize = 16 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Backend {
    #[cfg(target_os = "linux")]
    Uring,
    #[cfg(all(target_os = "linux", feature = "tokio-uring"))]
    TokioUring,
    Pread,
    /// As `Pread`, on the wider pool of threads for network mounts.
    PreadFromServer,
}

impl Backend {
    /// Returns the back end that `io` stands for. It is an error if one that was asked for by name cannot run.
    pub fn choose(io: Io) -> Result<Self> {
        match io {
            Io::Pread => Ok(Self::Pread),
            Io::Uring => Self::uring()
                .map_err(|cause| error!(Unsupported, "io_uring is not available: {cause}; use io=\"auto\"")),
            Io::TokioUring => Self::tokio_uring()
                .map_err(|cause| error!(Unsupported, "tokio-uring is not available: {cause}; use io=\"auto\"")),
            Io::Auto | Io::CuFile => Ok(Self::uring().unwrap_or(Self::Pread)),
        }
    }

    /// Returns the io_uring back end, or the reason why it is not available.
    pub fn uring() -> Result<Self, String> {
        #[cfg(target_os = "linux")]
        return super::uring::Ring::get().map(|_| Self::Uring);
        #[cfg(not(target_os = "linux"))]
        Err("only Linux has it".into())
    }

    fn tokio_uring() -> Result<Self, String> {
        #[cfg(all(target_os = "linux", feature = "tokio-uring"))]
        return super::tokio_uring::TokioDriver::get().map(|_| Self::TokioUring);
        #[cfg(not(all(target_os = "linux", feature = "tokio-uring")))]
        Err("it needs Linux, and a build with the cargo feature of that name".into())
    }

    /// Reads from `offset` until `into` is full or `end` is reached, and returns the count.
    ///
    /// # Safety
    ///
    /// As for [`Self::transfer`].
    pub async unsafe fn read(self, file: &Arc<File>, offset: u64, end: u64, into: Region) -> Result<usize> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.transfer(Direction::Read, file, offset, end, into) }.await
    }

    /// Moves bytes from `offset` on until `memory` is used up, `end` is reached or the file moves none, and returns the
    /// count.
    ///
    /// # Safety
    ///
    /// Nothing else may use the memory of a read, or change that of a write, until the future completes. If the future
    /// is dropped before that, this holds until the back end has dropped its clones of `memory`.
    pub async unsafe fn transfer(
        self,
        direction: Direction,
        file: &Arc<File>,
        offset: u64,
        end: u64,
        memory: Region,
    ) -> Result<usize> {
        let mut done = 0;
        while done < memory.len() && offset + (done as u64) < end {
            let part = memory.slice(done..memory.len().min(done + STEP));
            match self.once(direction, file.clone(), offset + done as u64, part).await? {
                Ok(0) => break,
                Ok(count) => done += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(done)
    }

    async fn once(self, direction: Direction, file: Arc<File>, offset: u64, part: Region) -> Result<io::Result<usize>> {
        let by_ring: Option<io::Result<usize>> = match self {
            #[cfg(target_os = "linux")]
            Self::Uring if let Ok(ring) = super::uring::Ring::get() => Some(
                RingRequest::run(direction, file.clone(), offset, part.clone(), |request| ring.submit(request)).await,
            ),
            #[cfg(all(target_os = "linux", feature = "tokio-uring"))]
            Self::TokioUring if let Ok(driver) = super::tokio_uring::TokioDriver::get() => Some(
                RingRequest::run(direction, file.clone(), offset, part.clone(), |request| driver.submit(request)).await,
            ),
            _ => None,
        };
        match by_ring {
            // The ring lacked memory or a kernel thread just now. A plain system call needs neither.
            Some(Err(error)) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::ECANCELED | libc::ENOMEM)) => {
            }
            Some(result) => return Ok(result),
            None => {}
        }
        let blocker = if self == Self::PreadFromServer { Blocker::Server } else { Blocker::Local };
        blocker
            .run(move || match direction {
                // SAFETY: the caller of `transfer` leaves the region to this read.
                Direction::Read => file.read_at(unsafe { part.part(0, part.len()) }, offset),
                // SAFETY: the caller of `transfer` does not change the region during the write.
                Direction::Write => file.write_at(unsafe { part.bytes() }, offset),
            })
            .await
    }
}
