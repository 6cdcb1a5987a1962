//! An open local file, and how one span of it is moved to or from host memory.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsRawFd, IntoRawFd, RawFd},
        unix::fs::{FileTypeExt, OpenOptionsExt},
    },
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use super::{Route, Span, call};
use crate::{
    Io,
    cuda::CuFileHandle,
    error::{Result, bail},
    io::{
        Direction,
        backend::Backend,
        sys::{self, DIRECT_ALIGNMENT, FOLIO, Medium},
    },
    memory::{Region, staging},
    runtime::{PerProcess, blocking, watch, yield_now},
};

/// From this size on, a request through the page cache is mostly copying. Plain calls spread that over the cores,
/// where the ring's one thread would do it all.
const COPY_BOUND_BYTES: usize = 128 << 10;

/// The permissions of a new file.
const MODE: u32 = 0o644;

/// A file or a device that is open for transfers.
pub struct RawFile {
    pub(super) name: String,
    pub(super) file: Arc<File>,
    pub(super) io: Io,
    pub(super) route: Route,
    pub(super) cufile: PerProcess<OnceLock<Result<Arc<CuFileHandle>>>>,
    /// The same file with `O_DIRECT`, opened when it is first needed.
    direct: PerProcess<OnceLock<Option<Arc<File>>>>,
    flags: i32,
    medium: Medium,
}

impl RawFile {
    /// Opens `path` with the `flags` of `open(2)`. For device memory, `io` is [`Io::CuFile`] to insist on cuFile,
    /// [`Io::Auto`] to use it where it is proven direct, and anything else to do without.
    pub fn open(path: PathBuf, flags: i32, io: Io, route: Route, timeout: Duration) -> Result<Self> {
        let name = path.display().to_string();
        let (medium, file) = call(&name, "it to open", timeout, move || {
            let file = sys::open_without_waiting(&mut options(flags), flags, &path)?;
            let kind = file.metadata()?.file_type();
            if kind.is_dir() {
                return Err(io::Error::from_raw_os_error(libc::EISDIR).into());
            } else if kind.is_fifo() {
                bail!(Io, "it is a FIFO, not a file");
            }
            // This clears O_NONBLOCK, which cuFile refuses and under which io_uring would not wait.
            sys::set_direct(&file, false);
            Ok((sys::medium(&file), Arc::new(file)))
        })?;
        Ok(Self { name, file, io, route, cufile: PerProcess::new(), direct: PerProcess::new(), flags, medium })
    }

    /// How host memory is read and written.
    fn host_io(&self) -> Io {
        self.medium.safe(Io::Auto)
    }

    /// The descriptor, which has no `O_DIRECT`.
    pub fn descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    /// How many bytes the file has now.
    pub fn size(&self, timeout: Duration) -> Result<u64> {
        let file = self.file.clone();
        call(&self.name, "its size", timeout, move || Ok(file.metadata()?.len()))
    }

    /// Whether the file system lets this file bypass the page cache.
    pub fn supports_direct(self: &Arc<Self>, timeout: Duration) -> Result<bool> {
        let this = self.clone();
        call(&self.name, "it to open", timeout, move || Ok(this.open_direct().is_some()))
    }

    /// Reports what closing the file would: a network file system may learn only then that its disk is full.
    pub fn flush(&self, timeout: Duration) -> Result<()> {
        let file = self.file.clone();
        call(&self.name, "it to close", timeout, move || {
            // SAFETY: the copy of the descriptor is owned by nothing else.
            match unsafe { libc::close(file.try_clone()?.into_raw_fd()) } {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error().into()),
            }
        })
    }

    /// A descriptor of its own for the same file, with `O_DIRECT` if the file system agrees, and whether it did. It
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

    /// The file with `O_DIRECT`, if it can be had.
    pub(super) async fn direct(self: &Arc<Self>) -> Result<Option<Arc<File>>> {
        if let Some(known) = self.direct.get().get() {
            return Ok(known.clone());
        }
        let this = self.clone();
        watch(&self.name, "", "it to open", blocking(move || this.open_direct())).await
    }

    /// Fills `into` from `offset`, by `direct` if there is one.
    pub(super) async fn read(&self, direct: Option<&Arc<File>>, offset: u64, into: Region) -> Result<()> {
        if let Some(direct) = direct
            && is_taken(read_direct(self.host_io(), direct, offset, &into).await)?
        {
            return Ok(());
        }
        let (file, len) = (self.file.clone(), into.len());
        if len >= 2 * FOLIO
            && self.medium == Medium::LocalDisk
            && sys::is_cached(&file, offset + len as u64 - 1) == Some(false)
        {
            blocking(move || sys::fetch_in_large_units(&file, offset, len)).await?;
        }
        buffered(self.host_io(), Direction::Read, &self.file, offset, into).await
    }

    /// Writes all of `from` at `offset`: what suits it by `direct` if there is one, and the rest through the cache.
    /// Only whole units of that cache suit it: one that is written both ways at once can be flushed over the direct write.
    pub(super) async fn write(&self, direct: Option<&Arc<File>>, offset: u64, from: Region) -> Result<()> {
        let start = ((offset.next_multiple_of(FOLIO as u64) - offset) as usize).min(from.len());
        let end = from.len() - (from.len() - start) % FOLIO;
        let cached = |start, end| {
            buffered(self.host_io(), Direction::Write, &self.file, offset + start as u64, from.slice(start..end))
        };
        match direct.filter(|_| end > start) {
            Some(direct)
                if is_taken(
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

/// The access that `flags` ask for.
fn options(flags: i32) -> std::fs::OpenOptions {
    let (access, mut options) = (flags & libc::O_ACCMODE, File::options());
    options.read(access != libc::O_WRONLY).write(access != libc::O_RDONLY).mode(MODE);
    options
}

/// Whether a direct request was carried out.
fn is_taken(result: Result<()>) -> Result<bool> {
    match result {
        Err(error) if sys::refuses_direct(&error) => Ok(false),
        result => result.map(|()| true),
    }
}

/// Fails unless a request for `span` that moved bytes up to `reached` moved them all.
pub(super) fn check_complete(direction: Direction, span: Span, reached: u64) -> Result<()> {
    match direction {
        _ if reached >= span.end() => Ok(()),
        Direction::Read => bail!(Io, "the read passes the end of the file (EOF): there is no byte {reached}"),
        Direction::Write => bail!(Io, "the file takes no more bytes after {reached}"),
    }
}

async fn buffered(io: Io, direction: Direction, file: &Arc<File>, offset: u64, memory: Region) -> Result<()> {
    let span = Span { offset, len: memory.len() };
    // SAFETY: the region is this read's alone.
    let copy_cached = || sys::read_cached(file, offset, unsafe { memory.part(0, span.len) });
    // A try that fails has still started the read, which is most of its cost, on this core and not on the ring's.
    if direction == Direction::Read && copy_cached() {
        if span.len >= COPY_BOUND_BYTES {
            yield_now().await;
        }
        return Ok(());
    }
    let backend = Backend::choose(if span.len >= COPY_BOUND_BYTES { Io::Pread } else { io })?;
    let count = backend.transfer(direction, file, offset, span.end(), memory).await?;
    check_complete(direction, span, offset + count as u64)
}

fn is_aligned(memory: &Region) -> bool {
    [memory.as_ptr().addr(), memory.len()].iter().all(|number| number.is_multiple_of(DIRECT_ALIGNMENT))
}

async fn read_direct(io: Io, file: &Arc<File>, offset: u64, into: &Region) -> Result<()> {
    let (span, head) = (Span { offset, len: into.len() }, (offset % DIRECT_ALIGNMENT as u64) as usize);
    let (start, fits) = (offset - head as u64, head == 0 && is_aligned(into));
    let target = if fits { into.clone() } else { staging((head + span.len).next_multiple_of(DIRECT_ALIGNMENT))? };
    let count = Backend::choose(io)?.read(file, start, span.end(), target.clone()).await?;
    check_complete(Direction::Read, span, offset.max(start + count as u64))?;
    if !fits {
        // SAFETY: the read is over, and both regions are this call's alone.
        unsafe { into.part(0, span.len).copy_from_slice(&target.bytes()[head..][..span.len]) };
    }
    Ok(())
}

async fn write_direct(io: Io, file: &Arc<File>, offset: u64, mut from: Region) -> Result<()> {
    let span = Span { offset, len: from.len() };
    if !is_aligned(&from) {
        let bounce = staging(span.len)?;
        // SAFETY: the bounce buffer is this call's alone, and nothing changes what is being written.
        unsafe { bounce.part(0, span.len).copy_from_slice(from.bytes()) };
        from = bounce;
    }
    let count = Backend::choose(io)?.transfer(Direction::Write, file, offset, span.end(), from).await?;
    check_complete(Direction::Write, span, offset + count as u64)
}
