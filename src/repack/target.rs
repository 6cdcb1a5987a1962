//! The target's path, and the work folder beside it in which the result is built.
//!
//! The work folder `TARGET.partial` holds the journal, the result under `store`, and any intermediate array under
//! `intermediate`. The result gets its metadata last and is then renamed, so nothing opens as a store before that.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Component, Path, PathBuf},
};

use super::{
    encode::{create_file, ignore_absence},
    journal::{Header, Journal},
};
use crate::{
    Error, ErrorKind,
    error::{Result, bail, error},
    io::remote,
    reader::{StoredNode, enclosing_store},
    zarr::document::{self, Object},
};

const JOURNAL: &str = "journal.jsonl";

/// The folder of the result within the work folder.
pub const RESULT: &str = "store";

/// The folder of the intermediate arrays within the work folder.
pub const INTERMEDIATE: &str = "intermediate";

/// A path at which a new store may be made.
pub struct Target {
    /// The absolute path, with links followed.
    pub path: PathBuf,
    pub work_folder: PathBuf,
}

impl Target {
    /// Refuses a path that is a URL, that exists, or that lies within one of the `sources` or any other store.
    pub fn new(path: &Path, sources: &[StoredNode]) -> Result<Self> {
        let name = path.to_string_lossy();
        Self::check(path, sources).map_err(|error| error.at(&remote::shown(&name), ""))
    }

    fn check(given: &Path, sources: &[StoredNode]) -> Result<Self> {
        if given.to_string_lossy().contains("://") {
            bail!(Unsupported, "the target must be a local path; repack to a folder, and upload that");
        }
        let absolute: PathBuf = std::path::absolute(given)?.components().collect();
        let existing = absolute.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(&absolute);
        let rest = absolute.strip_prefix(existing).unwrap_or(&absolute);
        if existing == absolute {
            bail!(InvalidArgument, "the target exists, and repack replaces nothing");
        }
        if rest.components().any(|part| part == Component::ParentDir) {
            bail!(InvalidArgument, "the target's path goes up from a folder that does not exist");
        }
        let path = existing.canonicalize()?.join(rest);
        let roots =
            sources.iter().flat_map(|node| node.source.clone().into_iter().chain([node.location.store.name().into()]));
        let mut roots = roots.filter(|root| root.is_absolute()).filter_map(|root| root.canonicalize().ok());
        if let Some(source) = roots.find(|root| path.starts_with(root)) {
            bail!(InvalidArgument, "the target lies inside the source {}", source.display());
        }
        if let Some(store) = enclosing_store(existing) {
            bail!(InvalidArgument, "the target lies inside the store {}", store.display());
        }
        Ok(Self { work_folder: path.with_added_extension("partial"), path })
    }

    /// Creates the work folder, or takes over the one that an interrupted run of the same work left.
    pub fn begin(&self, header: &Header) -> Result<Journal> {
        let journal = self.work_folder.join(JOURNAL);
        let open = || {
            fs::create_dir_all(&self.work_folder)?;
            if !journal.exists() && fs::read_dir(&self.work_folder)?.next().is_some() {
                bail!(InvalidArgument, "repack needs this folder for its work, but it holds other files");
            }
            Journal::open(&journal, header).map_err(|error| match error.kind() {
                ErrorKind::InvalidArgument => cannot_resume(error),
                _ => error,
            })
        };
        open().map_err(|error| self.with_location(error, ""))
    }

    /// Removes the documents of the nodes at these paths, which a run that failed in [`Self::publish`] may have left.
    pub fn remove_documents<'a>(&self, mut paths: impl Iterator<Item = &'a str>) -> Result<()> {
        let remove = |path| ignore_absence(fs::remove_file(self.document_path(path)));
        paths.try_for_each(remove).map_err(|cause| self.with_location(cause.into(), ""))
    }

    /// Writes each node's document in the given order, gives the result its name, and removes the work folder.
    pub fn publish<'a>(&self, documents: impl Iterator<Item = (&'a str, &'a Object)>) -> Result<()> {
        let publish = || {
            for (path, document) in documents {
                write_file(&self.document_path(path), document::python_text(document).as_bytes())?;
            }
            // If the target has appeared meanwhile, this fails unless it is an empty folder.
            fs::rename(self.work_folder.join(RESULT), &self.path)?;
            // Not every file system can flush a folder.
            let _ = self.path.parent().map(|parent| File::open(parent)?.sync_all());
            Ok::<_, io::Error>(())
        };
        publish().map_err(|cause| self.with_location(cause.into(), ""))
    }

    /// Removes a folder within the work folder, or with an empty name the work folder itself.
    pub fn remove(&self, folder: &str) -> Result<()> {
        ignore_absence(fs::remove_dir_all(self.work_folder.join(folder)))
            .map_err(|cause| self.with_location(cause.into(), folder))
    }

    /// Names a file of the work folder in an error.
    pub fn with_location(&self, error: Error, key: &str) -> Error {
        error.at(&self.work_folder.display().to_string(), key)
    }

    fn document_path(&self, node: &str) -> PathBuf {
        self.work_folder.join(RESULT).join(node).join("zarr.json")
    }
}

/// Explains that the work folder is of no use to this run, and what to do about it.
pub fn cannot_resume(cause: impl std::fmt::Display) -> Error {
    error!(InvalidArgument, "repack cannot go on from this folder: {cause}; delete the folder to start again")
}

/// Writes a small file and flushes it to storage.
pub fn write_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = create_file(path)?;
    file.write_all(bytes)?;
    file.sync_data()
}
