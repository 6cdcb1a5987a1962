//! A store that is a folder.
//!
//! A file is opened for each read that needs it. That costs about as much as checking that a kept descriptor is still
//! current, so none is kept, and a replaced file is never read stale.

use std::{
    fs::{self, File, Metadata},
    io,
    os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{
    Caching, Intent, Object, Profile, Store, Version,
    backend::Backend,
    sys::{self, Medium},
};
use crate::{
    Io,
    error::{Result, bail},
    memory::Region,
    runtime::{PerProcess, blocking, machine},
};

/// The most files open at once, unless that is more than a quarter of what the process may have.
const OPEN_FILES: usize = 256;

/// A smaller file gains nothing from O_DIRECT.
const DIRECT_BYTES: u64 = 256 << 10;

/// File times move in ticks of the kernel's clock, so a file this young could be rewritten without a trace.
const CLOCK_TICK: Duration = Duration::from_millis(20);

static DESCRIPTORS: PerProcess<Semaphore> = PerProcess::new();

pub struct Folder {
    /// Without symbolic links.
    path: PathBuf,
    medium: Medium,
}

pub struct LocalStore {
    folder: Folder,
    name: String,
    io: Io,
}

struct LocalFile {
    file: Arc<File>,
    status: Metadata,
    version: Option<Version>,
    io: Io,
    medium: Medium,
    direct: bool,
    /// Set by the first read that must wait. The others then go straight to the back end.
    cold: AtomicBool,
    _descriptor: SemaphorePermit<'static>,
}

impl Folder {
    /// Looks at the folder at this absolute path, which may block. A fault is left for the first read to report.
    pub fn probe(path: &Path) -> Self {
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let opened = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(&path);
        Self { medium: opened.map_or(Medium::Other, |folder| sys::medium(&folder)), path }
    }
}

impl LocalStore {
    /// The store in `folder`, which messages call `name`.
    pub fn new(folder: Folder, name: String, io: Io) -> Self {
        Self { folder, name, io }
    }

    async fn open_file(&self, key: &str, intent: Intent) -> Result<Option<LocalFile>> {
        let descriptors = DESCRIPTORS.get_or(|| Semaphore::new((machine::descriptor_limit() / 4).clamp(1, OPEN_FILES)));
        let descriptor = descriptors.acquire().await.expect("the semaphore is never closed");
        let Folder { path: root, medium } = &self.folder;
        let (file, status, medium) = match if *medium == Medium::Other { None } else { sys::open_cached(root, key) } {
            Some(None) => return Ok(None),
            Some(Some(file)) => {
                let status = file.metadata()?;
                (file, status, *medium)
            }
            None => {
                let (root, path) = (root.clone(), root.join(key));
                let described = |file: File| -> Result<_> { Ok((file.metadata()?, sys::medium(&file), file)) };
                let opened = blocking(move || open_or_absent(&root, &path)?.map(described).transpose()).await??;
                let Some((status, medium, file)) = opened else { return Ok(None) };
                (file, status, medium)
            }
        };
        check_regular(&status)?;
        let is_uncached = || match intent.caching {
            Caching::Always => false,
            // Asking brings that one page into the cache, where it tells the next reader that it is not the first.
            Caching::WhenReused => sys::would_wait(&file, status.len() / 2),
            Caching::Never => sys::is_cached(&file, status.len() / 2) != Some(true),
        };
        let direct =
            medium != Medium::Memory && status.len() >= DIRECT_BYTES && is_uncached() && sys::set_direct(&file, true);
        let (file, cold, version) = (Arc::new(file), AtomicBool::new(direct), version(&status));
        Ok(Some(LocalFile { file, status, version, io: self.io, medium, direct, cold, _descriptor: descriptor }))
    }
}

fn version(status: &Metadata) -> Option<Version> {
    let modified = status.modified().ok()?;
    let young = modified.elapsed().is_ok_and(|age| age < CLOCK_TICK);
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
    async fn read(&self, offset: u64, into: Region) -> Result<usize> {
        let backend = Backend::choose(self.io)?;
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
        if !matches!(self.io, Io::Auto | Io::CuFile) || self.cold.load(Relaxed) {
            return false;
        }
        match self.medium {
            Medium::Memory => self.file.read_exact_at(into, offset).is_ok(),
            _ => sys::read_cached(&self.file, offset, into),
        }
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
            let file = self.file.clone();
            let now = if self.medium != Medium::Other {
                file.metadata()?
            } else {
                blocking(move || file.metadata()).await??
            };
            Ok(now.len() != self.status.len() || now.modified().ok() != self.status.modified().ok())
        }
        .boxed()
    }
}
