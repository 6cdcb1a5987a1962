//! An open local file, and how one range of it is moved to or from host memory.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsRawFd, IntoRawFd, RawFd},
        unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt},
    },
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use super::{
    FileRange, TransferRoute, call_blocking, mapping,
    order::{self, Access, Space},
    quota,
};
use crate::{
    Device, Io,
    cuda::CuFileHandle,
    error::{Error, Result, bail},
    io::{
        Direction,
        backend::Backend,
        page_cache,
        remote::shown,
        sys::{self, DIRECT_ALIGNMENT, FOLIO, Medium},
    },
    memory::{Buffer, Region, staging},
    runtime::{JobHandle, PerProcess, blocking, named_wait, yield_now},
    tensor::Borrowed,
};

/// From this size on, a request through the page cache is mostly copying. `pread` spreads that over the cores, whereas
/// io_uring's one thread would do it all.
const COPY_BOUND_BYTES: usize = 128 << 10;

/// The permissions of a new file.
const MODE: u32 = 0o644;

/// Says whose memory a read fills.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum MemoryOwner {
    /// Memory that nothing else uses until the read has really ended.
    Ours,
    /// Memory that its owner may use again after a timeout, when storage can still answer.
    Callers,
}

/// A file or a device that is open for transfers.
pub struct RawFile {
    pub(super) name: String,
    pub(super) file: Arc<File>,
    pub(super) io: Io,
    pub(super) route: TransferRoute,
    pub(super) cufile: PerProcess<OnceLock<Result<Arc<CuFileHandle>>>>,
    /// The same file with `O_DIRECT`, opened when it is first needed.
    direct: PerProcess<OnceLock<Option<Arc<File>>>>,
    flags: i32,
    medium: Medium,
    device: u64,
    inode: u64,
    /// The file's size just after it was opened.
    len_at_opening: u64,
}

impl RawFile {
    /// Opens `path` with the `flags` of `open(2)`.
    ///
    /// `io` concerns device memory. [`Io::CuFile`] requires cuFile, [`Io::Auto`] uses it where it is proven direct, and
    /// any other value does without it.
    pub fn open(path: PathBuf, flags: i32, io: Io, route: TransferRoute, timeout: Duration) -> Result<Self> {
        // A caller may give a URL by mistake, and its credentials must stay out of the error.
        let name = shown(&path.to_string_lossy());
        let (medium, status, file) = call_blocking(&name, "it to open", timeout, move || {
            let open = || {
                // The file is emptied below, once the earlier transfers through other handles have ended.
                let file = sys::open_without_waiting(&mut options(flags), flags & !libc::O_TRUNC, &path)?;
                let status = file.metadata()?;
                if status.is_dir() {
                    return Err(io::Error::from_raw_os_error(libc::EISDIR).into());
                } else if status.file_type().is_fifo() {
                    bail!(Io, "it is a FIFO, not a file");
                }
                // This clears O_NONBLOCK, which cuFile refuses and under which io_uring would not wait.
                sys::set_direct(&file, false);
                Ok((sys::medium(&file), status, Arc::new(file)))
            };
            // kvikIO's callers tell this failure from others by these words.
            open().map_err(|error: Error| error.within("Unable to open file"))
        })?;
        let truncates = flags & libc::O_TRUNC != 0;
        let opened = Self {
            name,
            file,
            io,
            route,
            cufile: PerProcess::new(),
            direct: PerProcess::new(),
            flags,
            medium,
            device: status.dev(),
            inode: status.ino(),
            len_at_opening: if truncates { 0 } else { status.len() },
        };
        if truncates {
            opened.truncate(0, timeout)?;
        }
        Ok(opened)
    }

    /// Empties a regular file after the transfers under way. If there is no room for the `planned` bytes that are to
    /// take their place, it fails and the file keeps its own.
    pub fn truncate(&self, planned: u64, timeout: Duration) -> Result<()> {
        self.after_transfers(Direction::Write, "it to be emptied", timeout, move |file| {
            let status = file.metadata()?;
            if !status.is_file() || status.len() == 0 {
                return Ok(());
            }
            if let Some(refusal) = lack_of_room(file, status.len()..planned) {
                file.set_len(status.len())?;
                return Err(refusal);
            }
            file.set_len(0)
        })
    }

    /// Makes a blocking `call` on the file, as if it were a transfer of the whole file in this `direction`.
    fn after_transfers<T: Send + 'static>(
        &self,
        direction: Direction,
        what: &'static str,
        timeout: Duration,
        call: impl FnOnce(&File) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let access = Access { space: self.space(), bytes: 0..u64::MAX, is_write: direction == Direction::Write };
        let name = self.name.clone();
        let file = self.file.clone();
        let work = async move {
            order::wait_for_all(&name, access).await;
            let result = named_wait(&name, "", what, blocking(move || call(&file))).await?;
            result.map_err(|cause| Error::from(cause).at(&name, ""))
        };
        JobHandle::start_here(quota(), timeout, work).wait()
    }

    fn space(&self) -> Space {
        Space::File { device: self.device, inode: self.inode }
    }

    /// Returns the bytes of the file that a transfer of `ranges` depends on.
    pub(super) fn access(&self, direction: Direction, ranges: &[FileRange]) -> Access {
        let used = || ranges.iter().filter(|range| range.len > 0);
        let start = used().map(|range| range.offset).min().unwrap_or(0);
        let end = used().map(FileRange::end).max().unwrap_or(0);
        // A read that would pass the end of the file also needs any write further on, which moves that end.
        let end = if direction == Direction::Read && end > self.len_at_opening { u64::MAX } else { end };
        Access { space: self.space(), bytes: start..end, is_write: direction == Direction::Write }
    }

    /// Refuses a transfer that the file was not opened for, with kvikIO's error.
    pub(super) fn check_allowed(&self, direction: Direction, len: usize) -> Result<()> {
        let purpose = match (direction, self.flags & libc::O_ACCMODE) {
            (Direction::Read, libc::O_WRONLY) if len > 0 => "reading",
            (Direction::Write, libc::O_RDONLY) if len > 0 => "writing",
            _ => return Ok(()),
        };
        let refusal = Error::from(io::Error::from_raw_os_error(libc::EPERM));
        Err(refusal.within(format_args!("it is not open for {purpose}")).at(&self.name, ""))
    }

    /// Returns `memory`, or a copy of it if it maps this file. Writing the file would change such a mapping during the
    /// write.
    pub fn unshared(&self, memory: Borrowed, timeout: Duration) -> Result<Borrowed> {
        if matches!(memory.device, Device::Cuda(_)) {
            return Ok(memory);
        }
        let inode = self.inode;
        let start = memory.region.as_ptr().addr();
        let addresses = start..start + memory.nbytes();
        let is_mapped = move |file: &File| Ok(file.metadata()?.len() > 0 && mapping::may_map(addresses, inode));
        if !self.after_transfers(Direction::Read, "its size", timeout, is_mapped)? {
            return Ok(memory);
        }
        // SAFETY: nothing changes the memory of a write.
        let copy = Buffer::from_slice(unsafe { memory.region.bytes() })?.into_region();
        // SAFETY: the region is the only way to the copy.
        Ok(unsafe { Borrowed::new(copy.as_ptr(), copy.len(), Device::Cpu, None, Arc::new(copy)) })
    }

    /// Returns the back end that reads and writes host memory.
    fn host_io(&self) -> Io {
        self.medium.safe(Io::Auto)
    }

    /// Returns the descriptor, which does not have `O_DIRECT`.
    pub fn descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    /// Waits for the writes that are under way, and returns the file's size.
    pub fn size(&self, timeout: Duration) -> Result<u64> {
        self.after_transfers(Direction::Read, "its size", timeout, |file| Ok(file.metadata()?.len()))
    }

    /// Returns whether the file system lets this file bypass the page cache.
    pub fn supports_direct(self: &Arc<Self>, timeout: Duration) -> Result<bool> {
        let this = self.clone();
        call_blocking(&self.name, "it to open", timeout, move || Ok(this.open_direct().is_some()))
    }

    /// Reports what closing the file would: a network file system may learn only then that its disk is full.
    pub fn flush(&self, timeout: Duration) -> Result<()> {
        let file = self.file.clone();
        call_blocking(&self.name, "it to close", timeout, move || {
            // SAFETY: the copy of the descriptor is owned by nothing else.
            match unsafe { libc::close(file.try_clone()?.into_raw_fd()) } {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error().into()),
            }
        })
    }

    /// Opens the same file again, with `O_DIRECT` if the file system allows it, and returns whether it does. This
    /// blocks.
    pub(super) fn reopen(&self) -> io::Result<(File, bool)> {
        let file = options(self.flags).open(format!("/proc/self/fd/{}", self.descriptor()))?;
        let direct = sys::set_direct(&file, true);
        Ok((file, direct))
    }

    fn open_direct(&self) -> Option<Arc<File>> {
        let open = || self.reopen().ok().and_then(|(file, direct)| direct.then(|| Arc::new(file)));
        self.direct.get().get_or_init(open).clone()
    }

    /// Returns the file with `O_DIRECT`, if the file system allows it. The first call opens it.
    pub(super) async fn direct(self: &Arc<Self>) -> Result<Option<Arc<File>>> {
        if let Some(known) = self.direct.get().get() {
            return Ok(known.clone());
        }
        let this = self.clone();
        named_wait(&self.name, "", "it to open", blocking(move || this.open_direct())).await
    }

    /// Fills `into` from `offset`, through the `direct` descriptor if there is one.
    pub(super) async fn read(
        &self,
        direct: Option<&Arc<File>>,
        offset: u64,
        into: Region,
        owner: MemoryOwner,
    ) -> Result<()> {
        if let Some(direct) = direct
            && was_accepted(read_direct(self.host_io(), direct, offset, &into).await)?
        {
            return Ok(());
        }
        let file = self.file.clone();
        let len = into.len();
        if len >= 2 * FOLIO
            && self.medium == Medium::LocalDisk
            && page_cache::is_cached(&file, offset + len as u64 / 2..offset + len as u64) == Some(false)
        {
            blocking(move || sys::fetch_in_large_units(&file, offset, len)).await?;
        }
        // Even a try that fails starts the read. That is most of its cost, which so falls on this core and not on
        // io_uring's thread.
        // SAFETY: the region is this read's alone.
        if sys::read_cached(&self.file, offset, unsafe { into.part(0, len) }) {
            if len >= COPY_BOUND_BYTES {
                yield_now().await;
            }
            return Ok(());
        }
        if owner == MemoryOwner::Ours || self.is_in_memory(offset, len) {
            return buffered(self.host_io(), Direction::Read, &self.file, offset, into).await;
        }
        // A request cannot be taken back, so one that may stall gets a buffer of its own.
        let own = Buffer::new(len)?.into_region();
        buffered(self.host_io(), Direction::Read, &self.file, offset, own.clone()).await?;
        // SAFETY: the request is over, and both regions are this read's alone.
        unsafe { into.part(0, len).copy_from_slice(own.bytes()) };
        Ok(())
    }

    /// Returns whether a read needs no storage. This serves overlayfs and tmpfs, which refuse reads that must not wait.
    fn is_in_memory(&self, offset: u64, len: usize) -> bool {
        let counts = || page_cache::resident_pages(&self.file, offset..offset + len as u64);
        match self.medium {
            Medium::Memory => true,
            // A small read is copied faster than its pages are counted.
            Medium::LocalDisk => len >= COPY_BOUND_BYTES && counts().is_ok_and(|(cached, all)| cached == all),
            Medium::Fuse | Medium::Other => false,
        }
    }

    /// Writes all of `from` at `offset`. Whole units of the page cache go through `direct`, if there is one, and the
    /// rest through the cache. If one unit were written both ways at once, the cache could be flushed over the direct
    /// write.
    pub(super) async fn write(&self, direct: Option<&Arc<File>>, offset: u64, from: Region) -> Result<()> {
        let start = ((offset.next_multiple_of(FOLIO as u64) - offset) as usize).min(from.len());
        let end = from.len() - (from.len() - start) % FOLIO;
        let cached = |start, end| {
            buffered(self.host_io(), Direction::Write, &self.file, offset + start as u64, from.slice(start..end))
        };
        match direct.filter(|_| end > start) {
            Some(direct)
                if was_accepted(
                    write_direct(self.host_io(), direct, offset + start as u64, from.slice(start..end)).await,
                )? =>
            {
                cached(0, start).await?;
                cached(end, from.len()).await
            }
            _ => cached(0, from.len()).await,
        }
    }
}

/// Converts `flags` to the options for opening a file.
fn options(flags: i32) -> std::fs::OpenOptions {
    let access = flags & libc::O_ACCMODE;
    let mut options = File::options();
    options.read(access != libc::O_WRONLY).write(access != libc::O_RDONLY).mode(MODE);
    options
}

/// Returns the reason why the file cannot grow by these bytes, if the file system gives one. This may allocate them.
#[cfg(target_os = "linux")]
fn lack_of_room(file: &File, bytes: std::ops::Range<u64>) -> Option<io::Error> {
    let len = bytes.end.checked_sub(bytes.start).filter(|&len| len > 0)?;
    let allocated = rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), bytes.start, len);
    let failure = allocated.err().map(io::Error::from);
    failure.filter(|cause| matches!(cause.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT | libc::EFBIG)))
}

#[cfg(not(target_os = "linux"))]
fn lack_of_room(_: &File, _: std::ops::Range<u64>) -> Option<io::Error> {
    None
}

/// Returns whether a direct request was carried out, or was refused and must go through the page cache.
fn was_accepted(result: Result<()>) -> Result<bool> {
    match result {
        Err(error) if sys::refuses_direct(&error) => Ok(false),
        result => result.map(|()| true),
    }
}

/// Fails unless a request for `range`, which moved the bytes up to `reached`, moved all of them.
pub(super) fn check_complete(direction: Direction, range: FileRange, reached: u64) -> Result<()> {
    match direction {
        _ if reached >= range.end() => Ok(()),
        Direction::Read => bail!(Io, "the read passes the end of the file (EOF): there is no byte {reached}"),
        Direction::Write => bail!(Io, "the file takes no more bytes after {reached}"),
    }
}

async fn buffered(io: Io, direction: Direction, file: &Arc<File>, offset: u64, memory: Region) -> Result<()> {
    let range = FileRange { offset, len: memory.len() };
    let backend = Backend::choose(if range.len >= COPY_BOUND_BYTES { Io::Pread } else { io })?;
    // SAFETY: each range of a transfer has a place of its own.
    let count = unsafe { backend.transfer(direction, file, offset, range.end(), memory) }.await?;
    check_complete(direction, range, offset + count as u64)
}

fn is_aligned(memory: &Region) -> bool {
    [memory.as_ptr().addr(), memory.len()].iter().all(|number| number.is_multiple_of(DIRECT_ALIGNMENT))
}

async fn read_direct(io: Io, file: &Arc<File>, offset: u64, into: &Region) -> Result<()> {
    let range = FileRange { offset, len: into.len() };
    let head = (offset % DIRECT_ALIGNMENT as u64) as usize;
    let start = offset - head as u64;
    let fits = head == 0 && is_aligned(into);
    let target = if fits { into.clone() } else { staging((head + range.len).next_multiple_of(DIRECT_ALIGNMENT))? };
    // SAFETY: the target is this read's alone.
    let count = unsafe { Backend::choose(io)?.read(file, start, range.end(), target.clone()) }.await?;
    check_complete(Direction::Read, range, offset.max(start + count as u64))?;
    if !fits {
        // SAFETY: the read is over, and both regions are this call's alone.
        unsafe { into.part(0, range.len).copy_from_slice(&target.bytes()[head..][..range.len]) };
    }
    Ok(())
}

async fn write_direct(io: Io, file: &Arc<File>, offset: u64, mut from: Region) -> Result<()> {
    let range = FileRange { offset, len: from.len() };
    if !is_aligned(&from) {
        let bounce = staging(range.len)?;
        // SAFETY: the bounce buffer is this call's alone, and nothing changes what is being written.
        unsafe { bounce.part(0, range.len).copy_from_slice(from.bytes()) };
        // The original region holds the transfer's turn, so it must outlive the write.
        from = bounce.keeping(from);
    }
    // SAFETY: nothing changes what is being written.
    let count = unsafe { Backend::choose(io)?.transfer(Direction::Write, file, offset, range.end(), from) }.await?;
    check_complete(Direction::Write, range, offset + count as u64)
}
