//! Opening files without leaving the mount of their store.
//!
//! Any call on a file of another mount, such as one inside the store, may wait for a server that is dead. The kernel
//! refuses to cross into another mount only for a path that starts on the store's own. So each path starts at the mount
//! point, which stays open only as long as the job that opened it: an idle handle must not keep a drive from being
//! unmounted.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
};

use super::sys::{self, Walk};
use crate::runtime::{PerProcess, keep_until_job_ends, lock};

/// A mount is identified by its mount point and its device number.
type MountKey = (PathBuf, u64);

/// The mounts that stores are on. All stores on one mount share one descriptor of its mount point.
static MOUNTS: PerProcess<Mutex<BTreeMap<MountKey, Arc<Mount>>>> = PerProcess::new();

struct Mount {
    point: PathBuf,
    device: u64,
    opened: PerProcess<Mutex<Weak<File>>>,
}

/// A folder on a mount whose calls wait for no server.
pub struct MountedFolder {
    /// The folder's mount, or `None` for the mount at `/`, where an absolute path starts anyway.
    mount: Option<Arc<Mount>>,
    /// The folder's path relative to the mount point.
    path: PathBuf,
}

/// The open mount point of a [`MountedFolder`], if it needs one.
pub struct Anchor(Option<Arc<File>>);

/// What a lookup within one mount found.
pub enum Lookup {
    Found(File),
    Absent,
    /// The path leads through another mount, or through a symbolic link that might.
    Elsewhere,
    /// The kernel's caches do not know, or there is an error for an ordinary opening to report.
    Unknown,
}

impl MountedFolder {
    /// Finds the mount of an absolute path without symbolic links, which may block. The result is `None` where the
    /// system lacks `openat2`.
    pub fn find(folder: &Path) -> Option<Self> {
        if sys::open_within_mount(None, folder.into(), Walk::Blocking, false).is_ok() {
            return Some(Self { mount: None, path: folder.into() });
        }
        let highest_on_the_mount = folder.ancestors().map_while(|point| {
            let (opened, device) = sys::open_mount_point(point, Walk::Blocking).ok()?;
            let path = Path::new(".").join(folder.strip_prefix(point).ok()?);
            sys::open_within_mount(Some(&opened), path.clone(), Walk::Blocking, false).ok()?;
            Some((point.to_owned(), device, path))
        });
        let (point, device, path) = highest_on_the_mount.last()?;
        let new = || Arc::new(Mount { point: point.clone(), device, opened: PerProcess::new() });
        let mount = lock(MOUNTS.get()).entry((point.clone(), device)).or_insert_with(new).clone();
        Some(Self { mount: Some(mount), path })
    }

    /// Opens the mount point for lookups to start at, or returns `None` if the mount has gone from there. This never
    /// blocks.
    pub fn anchor(&self) -> Option<Anchor> {
        let Some(mount) = &self.mount else { return Some(Anchor(None)) };
        let mut shared = lock(mount.opened.get());
        if let Some(opened) = shared.upgrade() {
            return Some(Anchor(Some(opened)));
        }
        let (opened, device) = sys::open_mount_point(&mount.point, Walk::Cached).ok()?;
        let opened = (device == mount.device).then(|| Arc::new(opened))?;
        *shared = Arc::downgrade(&opened);
        keep_until_job_ends(opened.clone());
        Some(Anchor(Some(opened)))
    }

    /// Opens the file under `key` for reading.
    pub fn open(&self, anchor: &Anchor, key: &str, walk: Walk) -> Lookup {
        let open = |path, to_read| sys::open_within_mount(anchor.0.as_deref(), path, walk, to_read);
        match open(self.path.join(key), true) {
            Ok(file) => Lookup::Found(file),
            Err(error) if error.kind() == io::ErrorKind::NotFound && open(self.path.clone(), false).is_ok() => {
                Lookup::Absent
            }
            Err(error) if matches!(error.raw_os_error(), Some(libc::EXDEV | libc::ELOOP)) => Lookup::Elsewhere,
            Err(_) => Lookup::Unknown,
        }
    }
}
