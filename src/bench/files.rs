//! The local files that a run reads, and their state in the page cache.

use std::{
    cell::Cell,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::report::{Cache, ratio};
use crate::{
    ErrorKind,
    error::{Error, Result, bail},
    io::page_cache,
    reader::engine::Engine,
    runtime::{blocking, watch},
};

/// The most of the files that the page cache may hold when a pass that is called cold begins.
const COLD_SHARE: f64 = 0.01;

/// The first `len` bytes of a file.
#[derive(Debug, Clone)]
pub struct Extent {
    pub path: PathBuf,
    pub len: u64,
}

pub struct Files {
    engine: Arc<Engine>,
    pub extents: Vec<Extent>,
    is_remote: bool,
    evictions: Cell<u64>,
    most_resident: Cell<f64>,
}

/// Makes a call on a file system that may never answer, within the timeout and open to Ctrl-C.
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
    let result = watch(&name, "", "the file system", blocking(move || call(&path))).await?;
    result.map_err(|cause| Error::from(cause).at(&name, ""))
}

impl Files {
    pub fn new(engine: &Arc<Engine>, extents: Vec<Extent>, is_remote: bool) -> Self {
        Self { engine: engine.clone(), extents, is_remote, evictions: Cell::new(0), most_resident: Cell::new(0.0) }
    }

    /// Up to `most` bytes of one file.
    pub fn plain(engine: &Arc<Engine>, path: &Path, most: u64) -> Result<Self> {
        let len = at_path(engine, path, |path| File::open(path).and_then(|_| fs::metadata(path)))?.len().min(most);
        if len == 0 {
            bail!(InvalidArgument, "{}: the file is empty, so there is nothing to measure", path.display());
        }
        Ok(Self::new(engine, vec![Extent { path: path.to_owned(), len }], false))
    }

    /// Why there are no files, if there are none.
    pub fn absence(&self) -> Option<&'static str> {
        let reason = if self.is_remote { "the store is not in local files" } else { "none of the chunks is stored" };
        self.extents.is_empty().then_some(reason)
    }

    /// The state that the run has, and why if it is not the usual one.
    pub fn settle(&self, wanted: Option<Cache>) -> Result<(Cache, Option<String>)> {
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
        let (extents, total) = (self.extents.clone(), self.extents.iter().map(|extent| extent.len as f64).sum());
        let resident = self.engine.wait(async {
            let mut resident = 0.0;
            for Extent { path, len } in extents {
                resident += len as f64 * on_path(path, move |path| page_cache::evict(&File::open(path)?, len)).await?;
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

    /// The largest share that an eviction has left in the page cache.
    pub fn most_resident(&self) -> f64 {
        self.most_resident.get()
    }
}
