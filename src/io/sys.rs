//! The system calls that let a compute thread use a file without ever waiting for storage. Only Linux has them; other
//! systems decline each, and the work goes to a blocking thread.

use std::{
    fs::{File, OpenOptions},
    io,
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

pub use os::*;

use crate::Error;

/// What O_DIRECT needs on any common device.
pub const DIRECT_ALIGNMENT: usize = 4096;

/// The largest unit of the page cache.
pub const FOLIO: usize = 2 << 20;

/// Opens a file with more `flags`, and a FIFO without waiting for its other end. It may leave O_NONBLOCK set.
pub fn open_without_waiting(options: &mut OpenOptions, flags: i32, path: &Path) -> io::Result<File> {
    match options.custom_flags(flags | libc::O_NONBLOCK | libc::O_NOCTTY).open(path) {
        // A server has leased the file, and must be waited for.
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => options.custom_flags(flags).open(path),
        opened => opened,
    }
}

/// Whether a direct request may work through the page cache. Some file systems take O_DIRECT and then refuse each
/// request, and some drivers' pinned memory cannot take one.
pub fn refuses_direct(error: &Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EFAULT))
}

pub fn page_size() -> u64 {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

/// Whether reading the byte at `offset` would wait for storage, which is then asked for it in the background.
pub fn would_wait(file: &File, offset: u64) -> bool {
    try_byte(file, offset) == Some(false)
}

/// How the kernel may follow a path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Walk {
    /// Through its caches alone, failing where they do not know.
    Cached,
    Blocking,
}

/// What a file system keeps its files on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub enum Medium {
    /// No read waits, though the file system will not promise so.
    Memory,
    /// Opening a cached path and asking a file's status involve no server.
    LocalDisk,
    /// A file system in user space.
    Fuse,
    Other,
}

impl Medium {
    /// Whether any call on a file may wait for a server.
    pub fn has_server(self) -> bool {
        matches!(self, Self::Fuse | Self::Other)
    }

    /// The choice of back end that is safe here. When FUSE gives a short read, io_uring can report a full one with
    /// wrong bytes. It would gain nothing there anyway, as it gives each request a thread.
    pub fn safe(self, io: crate::Io) -> crate::Io {
        if self == Self::Fuse { crate::Io::Pread } else { io }
    }
}

#[cfg(target_os = "linux")]
mod os {
    use std::{
        ffi::CString,
        fs::File,
        io,
        os::{
            fd::{AsRawFd, FromRawFd},
            unix::ffi::OsStringExt,
        },
        path::{Path, PathBuf},
        ptr,
    };

    use super::{FOLIO, Medium, Walk, page_size};

    /// tmpfs and ramfs.
    const IN_MEMORY: [u32; 2] = [0x0102_1994, 0x8584_58f6];

    /// ext4, XFS, Btrfs, overlayfs, F2FS and ZFS.
    const LOCAL_DISKS: [u32; 6] = [0xef53, 0x5846_5342, 0x9123_683e, OVERLAY, 0xf2f5_2010, 0x2fc1_2fc1];

    const OVERLAY: u32 = 0x794c_7630;
    const FUSE: u32 = 0x6573_5546;

    const SYS_CACHESTAT: libc::c_long = 451;

    /// Opens `path` from the folder `start`, or else from the root, either `to_read` or as a mere place. It is EXDEV if
    /// the path leads to another mount.
    pub fn open_within_mount(start: Option<&File>, path: PathBuf, walk: Walk, to_read: bool) -> io::Result<File> {
        let flags = if to_read { libc::O_RDONLY | libc::O_NONBLOCK | libc::O_NOCTTY } else { libc::O_PATH };
        openat2(start, path, flags, walk, libc::RESOLVE_NO_XDEV)
    }

    /// Opens a folder as a mere place, and gives its device. No server is asked, whatever is mounted there.
    pub fn open_mount_point(path: &Path, walk: Walk) -> io::Result<(File, u64)> {
        let folder = openat2(None, path.into(), libc::O_PATH, walk, 0)?;
        let flags = libc::AT_EMPTY_PATH | libc::AT_STATX_DONT_SYNC;
        // SAFETY: zeros are a valid `statx`, which is all that the call writes.
        unsafe {
            let mut status: libc::statx = std::mem::zeroed();
            match libc::syscall(libc::SYS_statx, folder.as_raw_fd(), c"".as_ptr(), flags, 0, &mut status) {
                0 => Ok((folder, libc::makedev(status.stx_dev_major, status.stx_dev_minor))),
                _ => Err(io::Error::last_os_error()),
            }
        }
    }

    /// It is ELOOP if the path has a symbolic link, which could dangle or lead to another file system.
    fn openat2(start: Option<&File>, path: PathBuf, flags: libc::c_int, walk: Walk, resolve: u64) -> io::Result<File> {
        let path = CString::new(path.into_os_string().into_vec())?;
        let start = start.map_or(libc::AT_FDCWD, File::as_raw_fd);
        let cached = if walk == Walk::Cached { libc::RESOLVE_CACHED } else { 0 };
        let how = [(flags | libc::O_CLOEXEC) as u64, 0, resolve | cached | libc::RESOLVE_NO_SYMLINKS];
        // SAFETY: `how` has the layout of `open_how`, and a descriptor that the call returns is owned by nothing else.
        unsafe {
            match libc::syscall(libc::SYS_openat2, start, path.as_ptr(), how.as_ptr(), size_of_val(&how)) {
                -1 => Err(io::Error::last_os_error()),
                descriptor => Ok(File::from_raw_fd(descriptor as i32)),
            }
        }
    }

    /// Fills `into` if the page cache holds all of it.
    #[inline]
    pub fn read_cached(file: &File, offset: u64, into: &mut [u8]) -> bool {
        let vector = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
        // SAFETY: the one vector describes `into`.
        let count =
            unsafe { libc::syscall(libc::SYS_preadv2, file.as_raw_fd(), &vector, 1, offset, 0u64, libc::RWF_NOWAIT) };
        count == into.len() as libc::c_long
    }

    /// Whether the byte at `offset` can be read without waiting, where the file system will say. If it cannot, storage
    /// is asked for it in the background.
    pub fn try_byte(file: &File, offset: u64) -> Option<bool> {
        let is_read = read_cached(file, offset, &mut [0]);
        (is_read || io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock).then_some(is_read)
    }

    /// Whether `cachestat` finds the byte at `offset`, where it can see. [`crate::io::page_cache`] has other ways.
    pub fn is_cached(file: &File, offset: u64) -> Option<bool> {
        let range = [offset, 1];
        let mut counts = [0u64; 5];
        // SAFETY: the arrays have the layouts of `cachestat_range` and `cachestat`.
        let status = unsafe { libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), range.as_ptr(), counts.as_mut_ptr(), 0) };
        // The pages of a file on overlayfs belong to the file beneath it.
        (status == 0 && (counts[0] > 0 || file_system(file) != OVERLAY)).then_some(counts[0] > 0)
    }

    /// Whether the page at `offset` can be mapped without a major fault. If it cannot, this waits for it.
    pub fn faults_without_reading(file: &File, offset: u64) -> Option<bool> {
        let start = offset - offset % page_size();
        // SAFETY: zeros are a valid `rusage`. The mapping is new and is never accessed, so it raises no signal.
        unsafe {
            let major_faults = || {
                let mut usage: libc::rusage = std::mem::zeroed();
                libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
                usage.ru_majflt
            };
            let mapped =
                libc::mmap(ptr::null_mut(), 1, libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd(), start as _);
            if mapped == libc::MAP_FAILED {
                return None;
            }
            libc::madvise(mapped, 1, libc::MADV_RANDOM);
            let before = major_faults();
            let was_cached =
                (libc::madvise(mapped, 1, libc::MADV_POPULATE_READ) == 0).then(|| major_faults() == before);
            libc::munmap(mapped, 1);
            was_cached
        }
    }

    fn file_system(file: &File) -> u32 {
        // SAFETY: zeros are a valid `statfs`, which is all that the call writes.
        unsafe {
            let mut status: libc::statfs = std::mem::zeroed();
            libc::fstatfs(file.as_raw_fd(), &mut status);
            status.f_type as u32
        }
    }

    pub fn medium(file: &File) -> Medium {
        let kind = file_system(file);
        match kind {
            _ if IN_MEMORY.contains(&kind) => Medium::Memory,
            _ if LOCAL_DISKS.contains(&kind) => Medium::LocalDisk,
            FUSE => Medium::Fuse,
            _ => Medium::Other,
        }
    }

    /// Makes reads bypass the page cache, and says whether the file system agreed.
    pub fn set_direct(file: &File, direct: bool) -> bool {
        // SAFETY: only the flags of this open file change.
        unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFL, if direct { libc::O_DIRECT } else { 0 }) == 0 }
    }

    /// Turns off the kernel's read-ahead. The plan asks for all that it needs, and at once.
    pub fn advise_random(file: &File) {
        // SAFETY: advice changes no data.
        unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_RANDOM) };
    }

    /// Brings a range into the page cache in units of 2 MiB, and waits for it. The kernel's read-ahead uses such units
    /// only for one reader that goes through the file in order, and small ones cost more than a fast drive takes.
    /// A failure is left for the read to report.
    pub fn fetch_in_large_units(file: &File, offset: u64, len: usize) {
        let start = offset - offset % FOLIO as u64;
        let len = len + (offset - start) as usize;
        // SAFETY: the mapping is new, and nothing reads or writes it, so a file that shrinks raises no signal.
        unsafe {
            let mapped =
                libc::mmap(ptr::null_mut(), len, libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd(), start as _);
            if mapped != libc::MAP_FAILED {
                let advice = [libc::MADV_HUGEPAGE, libc::MADV_RANDOM, libc::MADV_POPULATE_READ];
                let _ = advice.into_iter().all(|advice| libc::madvise(mapped, len, advice) == 0);
                libc::munmap(mapped, len);
            }
        }
    }

    /// Drops the clean pages within `len` bytes at `offset` from the page cache. 0 bytes mean the rest of the file.
    pub fn evict(file: &File, offset: i64, len: i64) -> std::io::Result<()> {
        // SAFETY: advice changes no data.
        match unsafe { libc::posix_fadvise(file.as_raw_fd(), offset, len, libc::POSIX_FADV_DONTNEED) } {
            0 => Ok(()),
            code => Err(std::io::Error::from_raw_os_error(code)),
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod os {
    use std::{
        fs::File,
        io,
        path::{Path, PathBuf},
    };

    use super::{Medium, Walk};

    pub fn open_within_mount(_: Option<&File>, _: PathBuf, _: Walk, _: bool) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn open_mount_point(_: &Path, _: Walk) -> io::Result<(File, u64)> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn read_cached(_: &File, _: u64, _: &mut [u8]) -> bool {
        false
    }

    pub fn try_byte(_: &File, _: u64) -> Option<bool> {
        None
    }

    pub fn faults_without_reading(_: &File, _: u64) -> Option<bool> {
        None
    }

    pub fn is_cached(_: &File, _: u64) -> Option<bool> {
        None
    }

    pub fn medium(_: &File) -> Medium {
        Medium::Other
    }

    pub fn set_direct(_: &File, _: bool) -> bool {
        false
    }

    pub fn advise_random(_: &File) {}

    pub fn fetch_in_large_units(_: &File, _: u64, _: usize) {}

    pub fn evict(_: &File, _: i64, _: i64) -> std::io::Result<()> {
        Err(std::io::ErrorKind::Unsupported.into())
    }
}
