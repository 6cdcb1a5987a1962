//! A store that is a folder of the local file system or of a network mount.
//!
//! A file is opened for each request that needs it. Checking that a kept descriptor is still current would cost about
//! as much, so none is kept, and a replaced file is never read stale.

use std::{
    collections::BTreeMap,
    fs::{self, File, Metadata},
    io,
    ops::Range,
    os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant, SystemTime},
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

use super::{
    CachedRead, Caching, Object, OpenHint, Profile, Store, Version,
    backend::Backend,
    mount::{Lookup, MountedFolder},
    page_cache,
    sys::{self, Medium, Walk},
};
use crate::{
    Io,
    error::{Result, bail},
    memory::RegionMut,
    runtime::{Blocker, PerProcess, blocking, lock, machine},
};

/// At most this many files of one file system are open at once, and at most a quarter of the process's descriptors. All
/// file systems together get half as many again, so that one dead mount leaves some for the others.
const OPEN_FILES: usize = 256;

/// A smaller file gains nothing from O_DIRECT.
const DIRECT_BYTES: u64 = 256 << 10;

/// File times move in ticks of the kernel's clock, so a file this young could be rewritten without a trace.
const CLOCK_TICK: Duration = Duration::from_millis(20);

/// File systems that keep whole seconds, such as Lustre, or even seconds, such as FAT, have this coarser tick.
const COARSE_TICK: Duration = Duration::from_secs(2);

/// A read of a batch that takes longer than this, plus a nanosecond for each byte, did not come from the page cache.
const CACHED_READ_TIME: Duration = Duration::from_micros(40);

static DESCRIPTORS: PerProcess<Semaphore> = PerProcess::new();

/// Each file system's limits on open files, by its device number.
static FILE_LIMITS: PerProcess<Mutex<BTreeMap<u64, Arc<FileLimits>>>> = PerProcess::new();

/// The limits on the open files of the stores on one file system.
struct FileLimits {
    own: Arc<Semaphore>,
    /// The limit for files behind a mount or a link within a store. If those never close, the store's own still open.
    elsewhere: Arc<Semaphore>,
}

pub struct Folder {
    /// The absolute path, without symbolic links.
    path: PathBuf,
    medium: Medium,
    device: u64,
    /// The folder's mount, or `None` if every opening may wait for a server.
    mounted: Option<MountedFolder>,
}

pub struct LocalStore {
    folder: Arc<Folder>,
    name: String,
    io: Io,
    limits: PerProcess<Arc<FileLimits>>,
    /// Whether the store's file system can read from the page cache without ever waiting. Its first file tells.
    can_read_cached: PerProcess<OnceLock<bool>>,
}

/// An open file, with its permit from its file system's limit. A read that was given up keeps both until it really
/// ends, so that trying a dead mount again and again cannot use up the process's descriptors or memory.
struct Descriptor {
    held: Option<(Arc<File>, OwnedSemaphorePermit)>,
    medium: Medium,
}

/// A file that was just opened, and its status.
type FileWithStatus = (Descriptor, Metadata);

impl Descriptor {
    fn file(&self) -> &Arc<File> {
        &self.held.as_ref().expect("only dropping takes the file").0
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // Closing may wait for a server too.
        if self.medium.has_server() {
            self.medium.blocker().drop_value(self.held.take());
        }
    }
}

struct LocalFile {
    file: Arc<File>,
    /// This field follows `file`, so that it is dropped later and closes the file.
    descriptor: Arc<Descriptor>,
    status: Metadata,
    version: Option<Version>,
    etag: OnceLock<String>,
    io: Io,
    medium: Medium,
    direct: bool,
    /// Whether a compute thread looks in the page cache itself, before it asks the back end.
    may_read_cached: bool,
    /// The first read that must wait sets this. Later reads then go straight to the back end.
    cold: AtomicBool,
    _process_permit: SemaphorePermit<'static>,
}

impl Folder {
    /// Finds out what the folder at this absolute path is on, which may block. A fault is left for the first read to
    /// report.
    pub fn probe(path: &Path) -> Self {
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let opened = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(&path);
        let described = opened.and_then(|folder| Ok((sys::medium(&folder), folder.metadata()?.dev())));
        let (medium, device) = described.unwrap_or((Medium::Other, 0));
        let mounted = if medium.has_server() { None } else { MountedFolder::find(&path) };
        Self { path, medium, device, mounted }
    }

    /// Gets the status and the medium of a file that may be on any file system, which may block.
    fn describe(&self, file: File, permit: OwnedSemaphorePermit) -> Result<FileWithStatus> {
        let status = file.metadata()?;
        // Asking for the medium may cost a request to a server.
        let medium = if status.dev() == self.device { self.medium } else { sys::medium(&file) };
        Ok((Descriptor { held: Some((Arc::new(file), permit)), medium }, status))
    }

    /// Opens the file under `key` wherever its path leads, which may block.
    fn open_anywhere(&self, key: &str, permit: OwnedSemaphorePermit) -> Result<Option<FileWithStatus>> {
        open_or_absent(&self.path, &self.path.join(key))?.map(|file| self.describe(file, permit)).transpose()
    }
}

fn most_open_files() -> usize {
    (machine::descriptor_limit() / 4).clamp(1, OPEN_FILES)
}

/// Waits for a permit to open a file: first from its file system's `limit`, and then from that of the process.
async fn acquire_permits(limit: &Arc<Semaphore>) -> (OwnedSemaphorePermit, SemaphorePermit<'static>) {
    let permit = limit.clone().acquire_owned().await.expect("the semaphore is never closed");
    let process_permit = DESCRIPTORS.get_or(|| Semaphore::new(most_open_files() * 3 / 2)).acquire().await;
    (permit, process_permit.expect("the semaphore is never closed"))
}

impl LocalStore {
    /// Makes the store in `folder`, which messages call `name`.
    pub fn new(folder: Folder, name: String, io: Io) -> Self {
        Self { folder: Arc::new(folder), name, io, limits: PerProcess::new(), can_read_cached: PerProcess::new() }
    }

    fn limits(&self) -> &FileLimits {
        let limit = || Arc::new(Semaphore::new(most_open_files()));
        let new = || Arc::new(FileLimits { own: limit(), elsewhere: limit() });
        self.limits.get_or(|| lock(FILE_LIMITS.get()).entry(self.folder.device).or_insert_with(new).clone())
    }

    /// Opens the file under `key`. The outer `None` means that it may be on another mount than the store, and the inner
    /// one that it is absent.
    async fn open_on_mount(&self, key: &str, permit: OwnedSemaphorePermit) -> Result<Option<Option<FileWithStatus>>> {
        let Some(mounted) = &self.folder.mounted else { return Ok(None) };
        let Some(anchor) = mounted.anchor() else { return Ok(None) };
        match mounted.open(&anchor, key, Walk::Cached) {
            Lookup::Found(file) => {
                let status = file.metadata()?;
                let descriptor = Descriptor { held: Some((Arc::new(file), permit)), medium: self.folder.medium };
                return Ok(Some(Some((descriptor, status))));
            }
            Lookup::Absent => return Ok(Some(None)),
            Lookup::Elsewhere => return Ok(None),
            Lookup::Unknown => {}
        }
        let folder = self.folder.clone();
        let key = key.to_owned();
        blocking(move || match folder.mounted.as_ref().map(|mounted| mounted.open(&anchor, &key, Walk::Blocking)) {
            Some(Lookup::Found(file)) => Ok(Some(Some(folder.describe(file, permit)?))),
            Some(Lookup::Absent) => Ok(Some(None)),
            Some(Lookup::Unknown) => folder.open_anywhere(&key, permit).map(Some),
            Some(Lookup::Elsewhere) | None => Ok(None),
        })
        .await?
    }

    async fn open_described(&self, key: &str) -> Result<(Option<FileWithStatus>, SemaphorePermit<'static>)> {
        let mut limit = &self.limits().own;
        if self.folder.mounted.is_some() {
            let (permit, process_permit) = acquire_permits(limit).await;
            if let Some(opened) = self.open_on_mount(key, permit).await? {
                return Ok((opened, process_permit));
            }
            limit = &self.limits().elsewhere;
        }
        let (permit, process_permit) = acquire_permits(limit).await;
        let folder = self.folder.clone();
        let key = key.to_owned();
        Ok((self.folder.medium.blocker().run(move || folder.open_anywhere(&key, permit)).await??, process_permit))
    }

    async fn open_file(&self, key: &str, hint: OpenHint) -> Result<Option<LocalFile>> {
        let (Some((descriptor, status)), process_permit) = self.open_described(key).await? else { return Ok(None) };
        check_regular(&status)?;
        let medium = descriptor.medium;
        let descriptor = Arc::new(descriptor);
        let direct = medium != Medium::Memory
            && status.len() >= DIRECT_BYTES
            && bypasses_cache(&descriptor, status.len(), hint.caching).await?
            && sys::set_direct(descriptor.file(), true);
        let io = medium.safe(self.io);
        let may_read_cached = matches!(io, Io::Auto | Io::CuFile)
            && (medium != Medium::LocalDisk
                || *self.can_read_cached.get().get_or_init(|| sys::can_read_cached(descriptor.file())));
        Ok(Some(LocalFile {
            may_read_cached,
            file: descriptor.file().clone(),
            descriptor,
            version: version(&status),
            etag: OnceLock::new(),
            status,
            io,
            medium,
            direct,
            cold: AtomicBool::new(direct),
            _process_permit: process_permit,
        }))
    }
}

/// Decides whether a file of `len` bytes is read with O_DIRECT. A file that may be in the page cache never is.
async fn bypasses_cache(descriptor: &Arc<Descriptor>, len: u64, caching: Caching) -> Result<bool> {
    let file = descriptor.file();
    Ok(match caching {
        Caching::Always => false,
        // Testing the page loads it. The next reader finds it there, and so knows that the file is being reused.
        Caching::WhenReused => sys::would_wait(file, len / 2),
        Caching::Never
            if !descriptor.medium.has_server()
                && let Some(is_cached) = page_cache::is_cached(file, 0..len) =>
        {
            !is_cached
        }
        Caching::Never => {
            let descriptor = descriptor.clone();
            descriptor.medium.blocker().run(move || page_cache::is_cached_blocking(descriptor.file(), 0..len)).await?
                == Some(false)
        }
    })
}

fn version(status: &Metadata) -> Option<Version> {
    let modified = status.modified().ok()?;
    let tick = if status.ctime_nsec() == 0 { COARSE_TICK } else { CLOCK_TICK };
    let young = modified.elapsed().is_ok_and(|age| age < tick);
    (!young)
        .then(|| Version::of((status.dev(), status.ino(), status.len(), modified, status.ctime(), status.ctime_nsec())))
}

/// Opens a file, or makes sure that it is absent and not merely out of reach.
fn open_or_absent(root: &Path, path: &Path) -> Result<Option<File>> {
    match sys::open_without_waiting(File::options().read(true), 0, path) {
        Ok(file) => return Ok(Some(file)),
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
        Err(_) => {}
    }
    for ancestor in path.ancestors().take_while(|ancestor| ancestor.starts_with(root)) {
        match fs::symlink_metadata(ancestor) {
            Ok(status) if status.is_symlink() && !ancestor.try_exists()? => {
                bail!(NotFound, "{} is a symbolic link to something that does not exist", ancestor.display())
            }
            Ok(_) => return Ok(None),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
            Err(_) => {}
        }
    }
    bail!(NotFound, "the folder {} does not exist", root.display())
}

fn check_regular(status: &Metadata) -> Result<()> {
    match status.file_type() {
        kind if kind.is_file() => Ok(()),
        kind if kind.is_dir() => bail!(Io, "it is a folder, not a file"),
        kind if kind.is_fifo() => bail!(Io, "it is a FIFO, not a file"),
        _ => bail!(Io, "it is a device or a socket, not a file"),
    }
}

impl Store for LocalStore {
    fn name(&self) -> &str {
        &self.name
    }

    fn profile(&self) -> Profile {
        Profile { high_latency: self.folder.medium.blocker() == Blocker::Server, ..Profile::LOCAL }
    }

    fn open<'a>(&'a self, key: &'a str, hint: OpenHint) -> BoxFuture<'a, Result<Option<Box<dyn Object>>>> {
        async move { Ok(self.open_file(key, hint).await?.map(|file| Box::new(file) as Box<dyn Object>)) }.boxed()
    }

    fn folders<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Option<Vec<String>>>> {
        let folder = self.folder.path.join(prefix);
        let list = move || -> Result<_> {
            let entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
            let folders = entries.into_iter().filter(|entry| entry.path().is_dir());
            Ok(Some(folders.filter_map(|entry| entry.file_name().into_string().ok()).collect()))
        };
        async { blocking(list).await? }.boxed()
    }
}

impl LocalFile {
    fn tries_cache(&self) -> bool {
        self.may_read_cached && !self.cold.load(Relaxed)
    }

    /// Prepares the file, once, for reads that wait for storage.
    fn turn_cold(&self) {
        if !self.cold.swap(true, Relaxed) {
            // This also clears O_NONBLOCK, under which io_uring would refuse to wait.
            sys::set_direct(&self.file, false);
            sys::advise_random(&self.file);
        }
    }

    async fn read(&self, offset: u64, mut into: RegionMut) -> Result<RegionMut> {
        let backend = match (Backend::choose(self.io)?, self.medium.blocker()) {
            (Backend::Pread, Blocker::Server) => Backend::PreadFromServer,
            (backend, _) => backend,
        };
        let alias = into.alias().keeping(self.descriptor.clone());
        // SAFETY: `into` is not used until the read has completed, and is dropped unused if the read is.
        let read = || unsafe { backend.read(&self.file, offset, self.len(), alias.clone()) };
        self.turn_cold();
        let count = match read().await {
            Err(error) if self.direct && sys::refuses_direct(&error) && sys::set_direct(&self.file, false) => {
                read().await
            }
            result => result,
        };
        Ok(into.truncated(count?))
    }
}

/// Reads `ranges` into consecutive parts of `into` until one fails or two have been slow, since one may only have lost
/// its core. Returns how many it read, and whether the file seems to be cold.
fn read_while_quick(file: &File, ranges: &[Range<u64>], mut into: &mut [u8]) -> (usize, bool) {
    let mut slow_reads = 0;
    let mut start = Instant::now();
    let is_read = |range: &&Range<u64>| {
        let len = range.end - range.start;
        let part = into.split_off_mut(..len as usize).filter(|_| slow_reads < 2);
        let is_read = part.is_some_and(|part| file.read_exact_at(part, range.start).is_ok());
        let previous = std::mem::replace(&mut start, Instant::now());
        slow_reads += usize::from(start - previous > CACHED_READ_TIME + Duration::from_nanos(len));
        is_read
    };
    let count = ranges.iter().take_while(is_read).count();
    (count, slow_reads >= ranges.len().min(2))
}

impl Object for LocalFile {
    fn len(&self) -> u64 {
        self.status.len()
    }

    fn version(&self) -> Option<Version> {
        self.version
    }

    fn validator(&self) -> Option<String> {
        // The device's number is left out, since it changes when a file system is mounted again.
        let status = &self.status;
        let times = [status.mtime(), status.mtime_nsec(), status.ctime(), status.ctime_nsec()];
        self.version.map(|_| format!("{} {times:?}", status.ino()))
    }

    /// A file has the tag that `object_store` makes up for it, which Icechunk records as a virtual chunk's checksum.
    fn etag(&self) -> Option<&str> {
        let status = &self.status;
        let microseconds = i128::from(status.mtime()) * 1_000_000 + i128::from(status.mtime_nsec()) / 1000;
        Some(self.etag.get_or_init(|| format!("\"{:x}-{microseconds:x}-{:x}\"", status.ino(), status.len())))
    }

    fn modified(&self) -> Option<SystemTime> {
        self.status.modified().ok()
    }

    fn read_cached(&self, offset: u64, into: &mut [u8]) -> bool {
        match self.medium {
            _ if !self.tries_cache() => false,
            Medium::Memory => self.file.read_exact_at(into, offset).is_ok(),
            _ => sys::read_cached(&self.file, offset, into),
        }
    }

    fn read_each_cached(&self, reads: &mut [CachedRead]) {
        #[cfg(target_os = "linux")]
        if self.medium == Medium::LocalDisk && self.tries_cache() && super::scatter::read_cached(&self.file, reads) {
            return;
        }
        reads.iter_mut().for_each(|read| read.is_done = self.read_cached(read.offset, read.into));
    }

    fn prefers_batches(&self) -> bool {
        // A back end that was asked for by name makes every read.
        let may_use_pread = matches!(self.io, Io::Auto | Io::Pread);
        may_use_pread && !self.may_read_cached && self.medium.blocker() == Blocker::Local && !self.cold.load(Relaxed)
    }

    fn read_batch(&self, ranges: Vec<Range<u64>>, mut into: RegionMut) -> BoxFuture<'_, Result<(usize, RegionMut)>> {
        let descriptor = self.descriptor.clone();
        async move {
            let ((count, is_slow), into) =
                blocking(move || (read_while_quick(descriptor.file(), &ranges, &mut into), into)).await?;
            if is_slow {
                self.turn_cold();
            }
            Ok((count, into))
        }
        .boxed()
    }

    fn file(&self) -> Option<&Arc<File>> {
        Some(&self.file)
    }

    fn alignment(&self) -> usize {
        if self.direct { sys::DIRECT_ALIGNMENT } else { 1 }
    }

    fn read_into(&self, offset: u64, into: RegionMut) -> BoxFuture<'_, Result<RegionMut>> {
        self.read(offset, into).boxed()
    }

    fn has_changed(&self) -> BoxFuture<'_, Result<bool>> {
        async {
            let file = self.file.clone();
            let descriptor = self.descriptor.clone();
            let now = if !self.medium.has_server() {
                file.metadata()?
            } else {
                self.medium.blocker().run(move || (file.metadata(), descriptor).0).await??
            };
            Ok(now.len() != self.status.len() || now.modified().ok() != self.status.modified().ok())
        }
        .boxed()
    }
}
