//! The local files that a run reads, and their state in the page cache.

use std::{
    cell::Cell,
    fs::{self, File},
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    holes,
    report::{Cache, ratio},
};
use crate::{
    ErrorKind,
    error::{Error, Result, bail},
    io::{page_cache, sys},
    reader::engine::Engine,
    runtime::{blocking, named_wait},
};

/// A pass counts as cold if the page cache holds at most this share of the files when it begins.
const COLD_SHARE: f64 = 0.01;

/// A file whose first `len` bytes are read.
#[derive(Debug, Clone)]
pub struct MeasuredFile {
    pub path: PathBuf,
    pub len: u64,
    /// The parts of those bytes that are not holes. [`Files::find_data`] fills this in.
    pub data: Vec<Range<u64>>,
}

impl MeasuredFile {
    pub fn new(path: PathBuf, len: u64) -> Self {
        Self { path, len, data: Vec::new() }
    }
}

pub struct Files {
    engine: Arc<Engine>,
    pub list: Vec<MeasuredFile>,
    is_remote: bool,
    is_plain: bool,
    is_on_server: bool,
    evictions: Cell<u64>,
    most_resident: Cell<f64>,
}

/// Makes a call on a file system that may never answer. The wait ends at the timeout or on Ctrl-C.
pub fn at_path<T: Send + 'static>(
    engine: &Engine,
    path: &Path,
    call: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let path = path.to_owned();
    engine.wait(on_path(path, call))
}

async fn on_path<T: Send + 'static>(
    path: PathBuf,
    call: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let name = path.display().to_string();
    let result = named_wait(&name, "", "the file system", blocking(move || call(&path))).await?;
    result.map_err(|cause| Error::from(cause).at(&name, ""))
}

impl Files {
    pub fn new(engine: &Arc<Engine>, list: Vec<MeasuredFile>, is_remote: bool) -> Self {
        Self {
            engine: engine.clone(),
            list,
            is_remote,
            is_plain: false,
            is_on_server: false,
            evictions: Cell::new(0),
            most_resident: Cell::new(0.0),
        }
    }

    /// Describes a single file that is not a store.
    pub fn plain(engine: &Arc<Engine>, path: &Path) -> Result<Self> {
        let len = at_path(engine, path, |path| File::open(path).and_then(|_| fs::metadata(path)))?.len();
        if len == 0 {
            bail!(InvalidArgument, "{}: the file is empty, so there is nothing to measure", path.display());
        }
        Ok(Self { is_plain: true, ..Self::new(engine, vec![MeasuredFile::new(path.to_owned(), len)], false) })
    }

    /// Finds the parts of the files that storage holds, and cuts a plain file after `most` bytes of those.
    ///
    /// This must be called after [`Self::choose_cache_state`], because space that is allocated but unwritten counts as
    /// a hole only while it is not cached.
    pub fn find_data(&mut self, most: u64) -> Result<()> {
        let most = if self.is_plain { most } else { u64::MAX };
        for entry in &mut self.list {
            let len = entry.len;
            let (data, medium) = at_path(&self.engine, &entry.path, move |path| {
                File::open(path).map(|file| (holes::data_ranges(&file, len, most), sys::medium(&file)))
            })?;
            if self.is_plain {
                let Some(last) = data.last() else {
                    let path = entry.path.display();
                    bail!(
                        InvalidArgument,
                        "{path}: the file is all holes, which no storage is read for; fill it first"
                    );
                };
                entry.len = last.end;
            }
            entry.data = data;
            self.is_on_server |= medium.has_server();
        }
        Ok(())
    }

    /// Returns the share of the files' bytes that lie in holes.
    pub fn hole_share(&self) -> f64 {
        let all: u64 = self.list.iter().map(|entry| entry.len).sum();
        let data: u64 = self.list.iter().flat_map(|entry| &entry.data).map(|range| range.end - range.start).sum();
        ratio((all - data) as f64, all as f64)
    }

    pub fn is_on_server(&self) -> bool {
        self.is_on_server
    }

    /// Returns the reason why there are no files, if there are none.
    pub fn absence(&self) -> Option<&'static str> {
        let reason = if self.is_remote { "the store is not in local files" } else { "none of the chunks is stored" };
        self.list.is_empty().then_some(reason)
    }

    /// Decides whether the run is cold or warm, by trying to evict the files. If it must be warm, this also returns the
    /// reason.
    pub fn choose_cache_state(&self, wanted: Option<Cache>) -> Result<(Cache, Option<String>)> {
        let evicted = match (wanted, self.absence()) {
            (Some(Cache::Warm), _) => return Ok((Cache::Warm, None)),
            (_, Some(reason)) => {
                Err(Error::new(ErrorKind::Unsupported, format!("{reason}, so nothing can be evicted")))
            }
            _ => self.evict(),
        };
        match evicted {
            Ok(()) => Ok((Cache::Cold, None)),
            Err(error) if error.kind() == ErrorKind::Interrupted => Err(error),
            Err(error) if wanted.is_some() => Err(error.within("a cold run is not possible")),
            Err(error) => Ok((Cache::Warm, Some(error.to_string()))),
        }
    }

    /// Evicts the files from the page cache, and checks that they are gone.
    pub fn evict(&self) -> Result<()> {
        self.evictions.set(self.evictions.get() + 1);
        let list: Vec<_> = self.list.iter().map(|entry| (entry.path.clone(), entry.len)).collect();
        let total = list.iter().map(|(_, len)| *len as f64).sum();
        let resident = self.engine.wait(async {
            let mut resident = 0.0;
            for (path, len) in list {
                resident += len as f64 * on_path(path, move |path| evict(&File::open(path)?, len)).await?;
            }
            Ok(resident)
        })?;
        let share = ratio(resident, total);
        if share > COLD_SHARE {
            bail!(
                Unsupported,
                "the page cache still holds {:.0}% of the data after evicting it, as it does on a file system in memory or \
                 while another process reads the same files",
                100.0 * share
            );
        }
        self.most_resident.set(self.most_resident.get().max(share));
        Ok(())
    }

    pub fn evictions(&self) -> u64 {
        self.evictions.get()
    }

    /// Returns the largest share of the files that any eviction has left in the page cache.
    pub fn most_resident(&self) -> f64 {
        self.most_resident.get()
    }
}

/// Evicts a file, and gives the share of its first `len` bytes that is still cached.
fn evict(file: &File, len: u64) -> io::Result<f64> {
    if is_on_zfs(file) {
        return Err(io::Error::other("ZFS keeps the data in a cache of its own, which cannot be checked from here"));
    }
    page_cache::evict(file, len)
}

fn is_on_zfs(file: &File) -> bool {
    const ZFS: u32 = 0x2fc1_2fc1;
    rustix::fs::fstatfs(file).is_ok_and(|status| status.f_type as u32 == ZFS)
}
