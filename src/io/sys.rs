//! The system calls that let a compute thread use a file without ever waiting for storage. Only Linux has them. On
//! other systems each function declines, and the work goes to a blocking thread.

use std::{
    fs::{File, OpenOptions},
    io,
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

pub use os::*;

use crate::{Error, runtime::Blocker};

/// The alignment that O_DIRECT needs on any common device.
pub const DIRECT_ALIGNMENT: usize = 4096;

/// The largest unit of the page cache.
pub const FOLIO: usize = 2 << 20;

/// Opens a file with additional `flags`. A FIFO is opened without waiting for its other end. O_NONBLOCK may stay set.
pub fn open_without_waiting(options: &mut OpenOptions, flags: i32, path: &Path) -> io::Result<File> {
    match options.custom_flags(flags | libc::O_NONBLOCK | libc::O_NOCTTY).open(path) {
        // A server has leased the file, and must be waited for.
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => options.custom_flags(flags).open(path),
        opened => opened,
    }
}

/// Returns whether a request that failed with O_DIRECT may work without it. Some file systems accept the flag and then
/// refuse each request, and some drivers' pinned memory cannot take a direct request.
pub fn refuses_direct(error: &Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EFAULT))
}

pub fn page_size() -> u64 {
    rustix::param::page_size() as u64
}

/// Returns whether reading the byte at `offset` would wait for storage. If so, the kernel starts to read it.
pub fn would_wait(file: &File, offset: u64) -> bool {
    try_byte(file, offset) == Some(false)
}

/// How the kernel may follow a path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Walk {
    /// The kernel uses its caches alone, and fails where they do not know.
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

    /// Returns what a blocking call on a file may wait for. Only Linux tells a network mount from a disk.
    pub fn blocker(self) -> Blocker {
        if cfg!(target_os = "linux") && self.has_server() { Blocker::Server } else { Blocker::Local }
    }

    /// Returns a back end that is safe on this medium. When FUSE gives a short read, io_uring can report a full one
    /// with wrong bytes. It would gain nothing there anyway, as it gives each request a thread.
    pub fn safe(self, io: crate::Io) -> crate::Io {
        if self == Self::Fuse { crate::Io::Pread } else { io }
    }
}

#[cfg(target_os = "linux")]
mod os {
    use std::{
        fs::File,
        io::{self, IoSliceMut},
        num::NonZero,
        os::fd::{AsFd, AsRawFd},
        path::{Path, PathBuf},
        ptr,
    };

    use rustix::{
        fs::{self, AtFlags, Mode, OFlags, ResolveFlags, StatxFlags},
        io::{Errno, ReadWriteFlags},
        mm::{self, Advice, MapFlags, ProtFlags},
    };

    use super::{FOLIO, Medium, Walk, page_size};

    /// The magic numbers of tmpfs and ramfs.
    const IN_MEMORY: [u32; 2] = [0x0102_1994, 0x8584_58f6];

    /// The magic numbers of ext4, XFS, Btrfs, overlayfs, F2FS and ZFS.
    const LOCAL_DISKS: [u32; 6] = [0xef53, 0x5846_5342, 0x9123_683e, OVERLAY, 0xf2f5_2010, 0x2fc1_2fc1];

    const OVERLAY: u32 = 0x794c_7630;
    const FUSE: u32 = 0x6573_5546;

    const SYS_CACHESTAT: libc::c_long = 451;

    /// Opens `path` from the folder `start`, or else from the root. Unless it is `to_read`, the result only marks the
    /// place, as `O_PATH` does. The error is EXDEV if the path leads to another mount.
    pub fn open_within_mount(start: Option<&File>, path: PathBuf, walk: Walk, to_read: bool) -> io::Result<File> {
        let flags = if to_read { OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY } else { OFlags::PATH };
        openat2(start, &path, flags, walk, ResolveFlags::NO_XDEV)
    }

    /// Opens a folder with `O_PATH`, and returns it with its device. No server is asked, whatever is mounted there.
    pub fn open_mount_point(path: &Path, walk: Walk) -> io::Result<(File, u64)> {
        let folder = openat2(None, path, OFlags::PATH, walk, ResolveFlags::empty())?;
        let status = fs::statx(&folder, c"", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
        Ok((folder, fs::makedev(status.stx_dev_major, status.stx_dev_minor)))
    }

    /// Opens a path that has no symbolic link, since one could dangle or lead to another file system. The error for
    /// a link is ELOOP.
    fn openat2(
        start: Option<&File>,
        path: &Path,
        flags: OFlags,
        walk: Walk,
        mut resolve: ResolveFlags,
    ) -> io::Result<File> {
        resolve.set(ResolveFlags::CACHED, walk == Walk::Cached);
        let start = start.map_or(fs::CWD, File::as_fd);
        Ok(fs::openat2(start, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve | ResolveFlags::NO_SYMLINKS)?
            .into())
    }

    /// Fills `into` from `offset` if the page cache holds all of it, and returns whether it did.
    #[inline]
    pub fn read_cached(file: &File, offset: u64, into: &mut [u8]) -> bool {
        read_without_waiting(file, offset, into) == Ok(into.len())
    }

    #[inline]
    fn read_without_waiting(file: &File, offset: u64, into: &mut [u8]) -> Result<usize, Errno> {
        rustix::io::preadv2(file, &mut [IoSliceMut::new(into)], offset, ReadWriteFlags::NOWAIT)
    }

    /// Returns whether [`read_cached`] can ever succeed on this file's file system. On overlayfs it cannot.
    pub fn can_read_cached(file: &File) -> bool {
        // No file reaches this offset, so nothing is read.
        read_without_waiting(file, 1 << 62, &mut [0]) != Err(Errno::OPNOTSUPP)
    }

    /// Returns whether the byte at `offset` can be read without waiting, or `None` if the file system will not say. If
    /// it cannot, the kernel starts to read it in the background.
    pub fn try_byte(file: &File, offset: u64) -> Option<bool> {
        match read_without_waiting(file, offset, &mut [0]) {
            Ok(1) => Some(true),
            Err(Errno::AGAIN) => Some(false),
            _ => None,
        }
    }

    /// Returns whether `cachestat` finds the byte at `offset`, or `None` where it cannot see. [`crate::io::page_cache`]
    /// has other ways to find out.
    pub fn is_cached(file: &File, offset: u64) -> Option<bool> {
        let range = [offset, 1];
        let mut counts = [0u64; 5];
        // SAFETY: the arrays have the layouts of `cachestat_range` and `cachestat`.
        let status = unsafe { libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), range.as_ptr(), counts.as_mut_ptr(), 0) };
        // The pages of a file on overlayfs belong to the file beneath it.
        (status == 0 && (counts[0] > 0 || file_system(file) != OVERLAY)).then_some(counts[0] > 0)
    }

    /// Returns whether the page at `offset` can be mapped without a major fault. If it cannot, this waits for the page.
    pub fn faults_without_reading(file: &File, offset: u64) -> Option<bool> {
        // SAFETY: zeros are a valid `rusage`, which is all that the call writes.
        let major_faults = || unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
            usage.ru_majflt
        };
        let before = major_faults();
        advise_mapping(file, offset - offset % page_size(), 1, &[Advice::Random, Advice::LinuxPopulateRead]).ok()?;
        Some(major_faults() == before)
    }

    /// Maps `len` bytes at `start`, gives the kernel each piece of `advice` about them, and unmaps them.
    fn advise_mapping(file: &File, start: u64, len: usize, advice: &[Advice]) -> Result<(), Errno> {
        // SAFETY: the mapping is new, and nothing reads or writes it, so a file that shrinks raises no signal.
        unsafe {
            let mapped = mm::mmap(ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, file, start)?;
            let outcome = advice.iter().try_for_each(|&advice| mm::madvise(mapped, len, advice));
            mm::munmap(mapped, len).and(outcome)
        }
    }

    fn file_system(file: &File) -> u32 {
        fs::fstatfs(file).map_or(0, |status| status.f_type as u32)
    }

    /// Finds out what `file` is kept on, which may ask a server.
    pub fn medium(file: &File) -> Medium {
        let kind = file_system(file);
        match kind {
            _ if IN_MEMORY.contains(&kind) => Medium::Memory,
            _ if LOCAL_DISKS.contains(&kind) => Medium::LocalDisk,
            FUSE => Medium::Fuse,
            _ => Medium::Other,
        }
    }

    /// Sets whether reads bypass the page cache, and returns whether the file system agreed. It also clears O_NONBLOCK.
    pub fn set_direct(file: &File, direct: bool) -> bool {
        fs::fcntl_setfl(file, if direct { OFlags::DIRECT } else { OFlags::empty() }).is_ok()
    }

    /// Turns off the kernel's read-ahead, since a plan asks at once for all that it needs.
    pub fn advise_random(file: &File) {
        let _ = fs::fadvise(file, 0, None, fs::Advice::Random);
    }

    /// Reads a range into the page cache in units of 2 MiB, and waits for it. The kernel's read-ahead uses such units
    /// only for one reader that goes through the file in order, and small units cost more than a fast drive takes.
    /// A failure is left for the read that follows to report.
    pub fn fetch_in_large_units(file: &File, offset: u64, len: usize) {
        let start = offset - offset % FOLIO as u64;
        let advice = [Advice::LinuxHugepage, Advice::Random, Advice::LinuxPopulateRead];
        let _ = advise_mapping(file, start, len + (offset - start) as usize, &advice);
    }

    /// Drops the clean pages within `len` bytes at `offset` from the page cache. A length of 0 means the rest of the file.
    pub fn evict(file: &File, offset: i64, len: i64) -> io::Result<()> {
        Ok(fs::fadvise(file, offset as u64, NonZero::new(len as u64), fs::Advice::DontNeed)?)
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

    pub fn can_read_cached(_: &File) -> bool {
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
