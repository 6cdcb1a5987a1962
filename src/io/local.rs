//! A store that is a folder.
//!
//! A file is opened for each read that needs it. That costs about as much as checking that a kept descriptor is still
//! current, so none is kept, and a replaced file is never read stale.

use std::{
    collections::BTreeMap,
    fs::{self, File, Metadata},
    io,
    os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

use super::{
    CachedRead, Caching, Intent, Object, Profile, Store, Version,
    backend::Backend,
    sys::{self, Medium},
};
use crate::{
    Io,
    error::{Result, bail},
    memory::Region,
    runtime::{PerProcess, blocking, drop_blocking, lock, machine},
};

/// The most files of one file system that are open at once, unless that is more than a quarter of what the process may
/// have. All file systems together get half as many again, so that one dead mount leaves some for the others.
const OPEN_FILES: usize = 256;

/// A smaller file gains nothing from O_DIRECT.
const DIRECT_BYTES: u64 = 256 << 10;

/// File times move in ticks of the kernel's clock, so a file this young could be rewritten without a trace.
const CLOCK_TICK: Duration = Duration::from_millis(20);

/// The coarser tick of file systems that keep whole seconds, such as Lustre, or even seconds, such as FAT.
const COARSE_TICK: Duration = Duration::from_secs(2);

static DESCRIPTORS: PerProcess<Semaphore> = PerProcess::new();

/// The share of each file system, by its device.
static SHARES: PerProcess<Mutex<BTreeMap<u64, Arc<Semaphore>>>> = PerProcess::new();

pub struct Folder {
    /// Without symbolic links.
    path: PathBuf,
    medium: Medium,
    device: u64,
}

pub struct LocalStore {
    folder: Folder,
    name: String,
    io: Io,
    share: PerProcess<Arc<Semaphore>>,
}

/// An open file, with its place in its file system's share. A read that was given up keeps both until it really ends,
/// so that trying a dead mount again and again cannot use up the process's descriptors or memory.
struct Descriptor {
    held: Option<(Arc<File>, OwnedSemaphorePermit)>,
    medium: Medium,
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // Closing may wait for a server too.
        if self.medium.has_server() {
            drop_blocking(self.held.take());
        }
    }
}

struct LocalFile {
    file: Arc<File>,
    /// After `file`, so that it is the one to close it.
    descriptor: Arc<Descriptor>,
    status: Metadata,
    version: Option<Version>,
    io: Io,
    medium: Medium,
    direct: bool,
    /// Set by the first read that must wait. The others then go straight to the back end.
    cold: AtomicBool,
    _turn: SemaphorePermit<'static>,
}

impl Folder {
    /// Looks at the folder at this absolute path, which may block. A fault is left for the first read to report.
    pub fn probe(path: &Path) -> Self {
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let opened = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(&path);
        let described = opened.and_then(|folder| Ok((sys::medium(&folder), folder.metadata()?.dev())));
        let (medium, device) = described.unwrap_or((Medium::Other, 0));
        Self { path, medium, device }
    }
}

impl LocalStore {
    /// The store in `folder`, which messages call `name`.
    pub fn new(folder: Folder, name: String, io: Io) -> Self {
        Self { folder, name, io, share: PerProcess::new() }
    }

    async fn open_file(&self, key: &str, intent: Intent) -> Result<Option<LocalFile>> {
        let (Folder { path: root, medium, device }, most) =
            (&self.folder, || (machine::descriptor_limit() / 4).clamp(1, OPEN_FILES));
        let share = || lock(SHARES.get()).entry(*device).or_insert_with(|| Semaphore::new(most()).into()).clone();
        let place = self.share.get_or(share).clone().acquire_owned().await.expect("the semaphore is never closed");
        let turn = DESCRIPTORS.get_or(|| Semaphore::new(most() * 3 / 2)).acquire().await.expect("nor is this one");
        let (file, status, descriptor) = match if medium.has_server() { None } else { sys::open_cached(root, key) } {
            Some(None) => return Ok(None),
            Some(Some(file)) => {
                let status = file.metadata()?;
                let file = Arc::new(file);
                (file.clone(), status, Descriptor { held: Some((file, place)), medium: *medium })
            }
            None => {
                let (root, path, usual, device) = (root.clone(), root.join(key), *medium, *device);
                let described = move |file: File| -> Result<_> {
                    let (status, file) = (file.metadata()?, Arc::new(file));
                    // Asking costs a request to the server.
                    let medium = if status.dev() == device { usual } else { sys::medium(&file) };
                    Ok((file.clone(), status, Descriptor { held: Some((file, place)), medium }))
                };
                let opened = blocking(move || open_or_absent(&root, &path)?.map(described).transpose()).await??;
                let Some(opened) = opened else { return Ok(None) };
                opened
            }
        };
        let (medium, descriptor) = (descriptor.medium, Arc::new(descriptor));
        check_regular(&status)?;
        let is_uncached = || match intent.caching {
            Caching::Always => false,
            // Asking brings that one page into the cache, where it tells the next reader that it is not the first.
            Caching::WhenReused => sys::would_wait(&file, status.len() / 2),
            Caching::Never => sys::is_cached(&file, status.len() / 2) != Some(true),
        };
        let direct =
            medium != Medium::Memory && status.len() >= DIRECT_BYTES && is_uncached() && sys::set_direct(&file, true);
        let (cold, version) = (AtomicBool::new(direct), version(&status));
        Ok(Some(LocalFile {
            file,
            descriptor,
            status,
            version,
            io: medium.safe(self.io),
            medium,
            direct,
            cold,
            _turn: turn,
        }))
    }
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
        Profile::LOCAL
    }

    fn open<'a>(&'a self, key: &'a str, intent: Intent) -> BoxFuture<'a, Result<Option<Box<dyn Object>>>> {
        async move { Ok(self.open_file(key, intent).await?.map(|file| Box::new(file) as Box<dyn Object>)) }.boxed()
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
    /// Whether a compute thread looks in the page cache itself, before it asks the back end.
    fn tries_cache(&self) -> bool {
        matches!(self.io, Io::Auto | Io::CuFile) && !self.cold.load(Relaxed)
    }

    async fn read(&self, offset: u64, into: Region) -> Result<usize> {
        let (backend, into) = (Backend::choose(self.io)?, into.keeping(self.descriptor.clone()));
        if !self.direct && !self.cold.swap(true, Relaxed) {
            // This also clears O_NONBLOCK, under which io_uring would refuse to wait.
            sys::set_direct(&self.file, false);
            sys::advise_random(&self.file);
        }
        match backend.read(&self.file, offset, self.len(), into.clone()).await {
            Err(error) if self.direct && sys::refuses_direct(&error) && sys::set_direct(&self.file, false) => {
                backend.read(&self.file, offset, self.len(), into).await
            }
            result => result,
        }
    }
}

impl Object for LocalFile {
    fn len(&self) -> u64 {
        self.status.len()
    }

    fn version(&self) -> Option<Version> {
        self.version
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

    fn file(&self) -> Option<&Arc<File>> {
        Some(&self.file)
    }

    fn alignment(&self) -> usize {
        if self.direct { sys::DIRECT_ALIGNMENT } else { 1 }
    }

    fn read_into(&self, offset: u64, into: Region) -> BoxFuture<'_, Result<usize>> {
        self.read(offset, into).boxed()
    }

    fn has_changed(&self) -> BoxFuture<'_, Result<bool>> {
        async {
            let (file, descriptor) = (self.file.clone(), self.descriptor.clone());
            let now = if !self.medium.has_server() {
                file.metadata()?
            } else {
                blocking(move || (file.metadata(), descriptor).0).await??
            };
            Ok(now.len() != self.status.len() || now.modified().ok() != self.status.modified().ok())
        }
        .boxed()
    }
}
