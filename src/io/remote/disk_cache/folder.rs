//! The folder of a disk cache: where its files are, who may read them, and how their total size is bounded.
//!
//! The file `usage` holds the sum of the entries' sizes. An entry changes its length only under that file's lock, so the
//! bound holds at every moment, across processes. A sum that is too high or damaged is counted again. Everything here
//! may block.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use super::lock::RangeLock;
use crate::{
    error::{Error, Result, bail},
    io::{
        remote::{address::is_url, options::expand_home},
        sys::{self, Medium},
    },
    runtime::{PerProcess, lock, warn},
};

/// The version of the folder's layout and of its entries. It is part of the folder's name.
const FORMAT: u32 = 1;

/// Entries are spread over this many subfolders, since ext4 holds only some ten million names in one.
const SUBFOLDERS: u128 = 16;

/// An entry counts as a whole number of these, as it does on the disk.
const ALLOCATION_UNIT: u64 = 4096;

/// An eviction frees this fraction of the limit, so that the folder is seldom listed.
const EVICTED_FRACTION: u64 = 8;

/// A write is skipped if the lock of `usage` stays taken for this long, and so are all writes during the pause.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_secs(10);

/// A disk cache's folder and size limit. Making one touches nothing.
pub struct DiskCache {
    /// The folder that the caller named, and this user's own folder within it.
    given: PathBuf,
    root: PathBuf,
    /// The most bytes, or `None` for half of the room that the file system has for the cache.
    limit: Option<u64>,
    /// What the folder is on, once it has been made and checked.
    medium: PerProcess<OnceLock<Medium>>,
    paused_until: PerProcess<Mutex<Option<Instant>>>,
    has_warned: AtomicBool,
}

/// The locked file `usage`.
struct UsageFile {
    file: Arc<File>,
    _lock: RangeLock,
}

impl DiskCache {
    /// Checks a caller's options, and returns the folder as an absolute path. No file is touched.
    pub fn checked_folder(folder: Option<PathBuf>, limit: Option<u64>) -> Result<Option<PathBuf>> {
        let folder = match (folder, limit) {
            (None, None) => return Ok(None),
            (None, Some(_)) => {
                bail!(InvalidArgument, "disk_cache_size needs disk_cache, the folder to keep the data in")
            }
            (_, Some(0)) => bail!(InvalidArgument, "disk_cache_size must be more than 0"),
            (Some(folder), _) => folder.to_str().map_or_else(|| folder.clone(), |text| expand_home(text).into()),
        };
        if folder.as_os_str().is_empty() || is_url(&folder.to_string_lossy()) {
            bail!(InvalidArgument, "disk_cache must be the path of a local folder");
        }
        Ok(Some(std::path::absolute(folder)?))
    }

    /// Describes the cache in the folder at the absolute path `given`.
    pub fn new(given: PathBuf, limit: Option<u64>) -> Self {
        let root = given.join(format!("zarrdirect-v{FORMAT}-{}", user()));
        Self {
            given,
            root,
            limit,
            medium: PerProcess::new(),
            paused_until: PerProcess::new(),
            has_warned: AtomicBool::new(false),
        }
    }

    /// Opens the entry with this name, which is made empty if it is new. A folder that cannot be used is an error.
    /// Any other failure, such as a full disk, gives a warning and `None`.
    pub(super) fn open_entry(&self, name: u128) -> Result<Option<(File, Medium)>> {
        let path = entry_path(&self.root, name);
        let known = self.medium.get().get().map(|&medium| Ok::<_, io::Error>((open_private(&path)?, medium)));
        if let Some(Ok(opened)) = known {
            return Ok(Some(opened));
        }
        let medium = match self.prepare() {
            Err(error) if known.is_none() && !is_full(&error) => {
                return Err(Error::from(error).within(format_args!("cannot use disk_cache={:?}", self.given)));
            }
            medium => medium,
        };
        let opened = medium.and_then(|medium| {
            make_folders(path.parent().expect("an entry is in a subfolder"))?;
            Ok((open_private(&path)?, medium))
        });
        Ok(opened.inspect_err(|error| self.warn_once(error)).ok())
    }

    /// Makes this user's folder if it is absent, and sees that no one else can enter it.
    fn prepare(&self) -> io::Result<Medium> {
        make_folders(&self.root)?;
        let folder = File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(&self.root)?;
        check_owner(&folder)?;
        folder.set_permissions(Permissions::from_mode(0o700))?;
        Ok(*self.medium.get().get_or_init(|| sys::medium(&folder)))
    }

    /// Deletes the entry with this name.
    pub(super) fn remove_entry(&self, name: u128) {
        // The usage may now be too high, which the next eviction mends.
        let _ = fs::remove_file(entry_path(&self.root, name));
    }

    /// Makes room for `entry` to grow, and calls `resize` while no other entry can change its length. `new_len` is given
    /// the present length. The result is `None` if the entry has been evicted, can never fit, or must not wait.
    pub(super) fn grow<T>(
        &self,
        entry: &File,
        new_len: impl Fn(u64) -> u64,
        resize: impl FnOnce(u64) -> io::Result<T>,
    ) -> io::Result<Option<T>> {
        let deadline = Instant::now() + LOCK_TIMEOUT;
        loop {
            let Some(usage) = self.lock_usage(deadline)? else { return Ok(None) };
            let status = entry.metadata()?;
            let used = usage.read();
            let limit = self.limit(entry, used.unwrap_or(0))?;
            let size = allocated(new_len(status.len()));
            if status.nlink() == 0 || size > limit {
                return Ok(None);
            }
            let growth = size.saturating_sub(allocated(status.len()));
            if let Some(used) = used.filter(|used| used.saturating_add(growth) <= limit) {
                // The usage rises first, so that it is never too low if the process is killed.
                usage.write(used + growth)?;
                let outcome = resize(status.len());
                usage.write((used + allocated(entry.metadata()?.len())).saturating_sub(allocated(status.len())))?;
                return outcome.map(Some);
            }
            // Listing millions of entries takes longer than a read should wait, so this thread only waits for the lock.
            let root = self.root.clone();
            let evict = move || evict(&root, limit, growth).and_then(|used| usage.write(used));
            thread::Builder::new().name("zarrdirect-evict".into()).spawn(evict)?;
        }
    }

    fn limit(&self, entry: &File, used: u64) -> io::Result<u64> {
        match self.limit {
            // The file `usage` counts too.
            Some(limit) => Ok(limit.saturating_sub(ALLOCATION_UNIT)),
            None => Ok(rustix::fs::fstatvfs(entry).map(|disk| (disk.f_bavail * disk.f_frsize + used) / 2)?),
        }
    }

    fn lock_usage(&self, deadline: Instant) -> io::Result<Option<UsageFile>> {
        if lock(self.paused_until.get()).is_some_and(|end| Instant::now() < end) {
            return Ok(None);
        }
        let file = Arc::new(open_private(&self.root.join("usage"))?);
        let mut pause = Duration::from_micros(50);
        while Instant::now() < deadline {
            if let Some(_lock) = RangeLock::try_new(&file, 0..1)? {
                // A usage that is new gets its block now, since an eviction could not report a full disk.
                if file.metadata()?.len() == 0 {
                    file.write_all_at(&[0; 16], 0)?;
                }
                return Ok(Some(UsageFile { file, _lock }));
            }
            thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(5));
        }
        *lock(self.paused_until.get()) = Some(Instant::now() + PAUSE);
        Ok(None)
    }

    /// Tells the user, the first time, that something could not be kept.
    pub(super) fn warn_once(&self, error: &io::Error) {
        if !self.has_warned.swap(true, Relaxed) {
            warn(format!("the disk cache in {:?} cannot keep all that is read: {error}", self.given));
        }
    }
}

impl UsageFile {
    /// Returns the sum, or `None` if it is new or damaged. It is stored beside its complement.
    fn read(&self) -> Option<u64> {
        let mut words = [0u64; 2];
        self.file.read_exact_at(bytemuck::bytes_of_mut(&mut words), 0).ok()?;
        (words[0] == !words[1]).then_some(words[0])
    }

    fn write(&self, used: u64) -> io::Result<()> {
        self.file.write_all_at(bytemuck::bytes_of(&[used, !used]), 0)
    }
}

/// Counts the entries, deletes those that were used longest ago unless `growth` fits, and returns the bytes that remain.
fn evict(root: &Path, limit: u64, growth: u64) -> io::Result<u64> {
    let mut entries = Vec::new();
    for subfolder in 0..SUBFOLDERS {
        for file in fs::read_dir(root.join(format!("{subfolder:x}"))).into_iter().flatten() {
            let file = file?;
            let name = file.file_name().to_str().and_then(|name| u128::from_str_radix(name, 16).ok());
            if let (Some(name), Ok(status)) = (name, file.metadata()) {
                entries.push((status.modified()?, name, allocated(status.len())));
            }
        }
    }
    let mut used: u64 = entries.iter().map(|(.., size)| size).sum();
    if used + growth > limit {
        let target = limit.saturating_sub(growth.max(limit / EVICTED_FRACTION));
        entries.sort_unstable();
        // An empty entry is about to be filled, unless its process has died.
        let is_new = |modified: std::time::SystemTime| modified.elapsed().is_ok_and(|age| age < 60 * PAUSE);
        for (_, name, size) in entries.into_iter().filter(|&(modified, _, size)| size > 0 || !is_new(modified)) {
            if used <= target {
                break;
            }
            if fs::remove_file(entry_path(root, name)).is_ok() {
                used -= size;
            }
        }
    }
    Ok(used)
}

fn entry_path(root: &Path, name: u128) -> PathBuf {
    root.join(format!("{:x}/{name:032x}", name % SUBFOLDERS))
}

fn allocated(len: u64) -> u64 {
    len.next_multiple_of(ALLOCATION_UNIT)
}

fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

fn make_folders(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Opens or creates a file that only this user can read.
fn open_private(path: &Path) -> io::Result<File> {
    let file =
        File::options().read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW).open(path)?;
    check_owner(&file).map(|()| file)
}

fn check_owner(file: &File) -> io::Result<()> {
    match file.metadata()?.uid() == user() {
        true => Ok(()),
        false => Err(io::Error::new(io::ErrorKind::PermissionDenied, "what is in it belongs to another user")),
    }
}
