//! The system calls that let a compute thread use a file without ever waiting for storage. Only Linux has them; other
//! systems decline each, and the work goes to a blocking thread.

pub use os::*;

#[cfg(target_os = "linux")]
mod os {
    use std::{
        ffi::CString,
        fs::File,
        os::{
            fd::{AsRawFd, FromRawFd},
            unix::ffi::OsStringExt,
        },
        path::PathBuf,
    };

    /// File systems on which opening a cached path and asking a file's status involve no server: ext4, XFS, Btrfs,
    /// tmpfs, overlayfs, F2FS and ZFS.
    const LOCAL_FILE_SYSTEMS: [u32; 7] =
        [0xef53, 0x5846_5342, 0x9123_683e, 0x0102_1994, 0x794c_7630, 0xf2f5_2010, 0x2fc1_2fc1];

    const SYS_CACHESTAT: libc::c_long = 451;

    /// Opens a file if the kernel's caches know its whole path.
    pub fn open_cached(path: PathBuf) -> Option<File> {
        let path = CString::new(path.into_os_string().into_vec()).ok()?;
        let flags = libc::O_RDONLY | libc::O_CLOEXEC | libc::O_NONBLOCK | libc::O_NOCTTY;
        // A symbolic link could lead to another file system.
        let how = [flags as u64, 0, libc::RESOLVE_CACHED | libc::RESOLVE_NO_SYMLINKS];
        // SAFETY: `how` has the layout of `open_how`, and a descriptor that the call returns is owned by nothing else.
        unsafe {
            let descriptor =
                libc::syscall(libc::SYS_openat2, libc::AT_FDCWD, path.as_ptr(), how.as_ptr(), size_of_val(&how));
            (descriptor >= 0).then(|| File::from_raw_fd(descriptor as i32))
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

    /// Whether the page cache holds the byte at `offset`, where the kernel will say so without reading it.
    pub fn is_cached(file: &File, offset: u64) -> Option<bool> {
        let (range, mut counts) = ([offset, 1], [0u64; 5]);
        // SAFETY: the arrays have the layouts of `cachestat_range` and `cachestat`.
        let status = unsafe { libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), range.as_ptr(), counts.as_mut_ptr(), 0) };
        (status == 0).then_some(counts[0] > 0)
    }

    pub fn is_on_local_disk(file: &File) -> bool {
        file_system(file).is_some_and(|kind| LOCAL_FILE_SYSTEMS.contains(&kind))
    }

    /// Whether the file is on tmpfs or ramfs, where the page cache is all the storage that it has.
    pub fn is_in_memory(file: &File) -> bool {
        matches!(file_system(file), Some(0x0102_1994 | 0x8584_58f6))
    }

    fn file_system(file: &File) -> Option<u32> {
        // SAFETY: zeros are a valid `statfs`, which is all that the call writes.
        unsafe {
            let mut status: libc::statfs = std::mem::zeroed();
            (libc::fstatfs(file.as_raw_fd(), &mut status) == 0).then_some(status.f_type as u32)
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
    use std::{fs::File, path::PathBuf};

    pub fn open_cached(_: PathBuf) -> Option<File> {
        None
    }

    pub fn read_cached(_: &File, _: u64, _: &mut [u8]) -> bool {
        false
    }

    pub fn is_cached(_: &File, _: u64) -> Option<bool> {
        None
    }

    pub fn is_in_memory(_: &File) -> bool {
        false
    }

    pub fn is_on_local_disk(_: &File) -> bool {
        false
    }

    pub fn set_direct(_: &File, _: bool) -> bool {
        false
    }

    pub fn advise_random(_: &File) {}

    pub fn evict(_: &File, _: i64, _: i64) -> std::io::Result<()> {
        Err(std::io::ErrorKind::Unsupported.into())
    }
}
