//! Tells whether a local path lies within a store, so that nothing is written there by mistake.

use std::path::{Path, PathBuf};

use crate::zarr::metadata::DOCUMENTS;

/// Returns whether a folder is an array or a group of a store.
pub fn is_node(folder: &Path) -> bool {
    DOCUMENTS.iter().any(|name| folder.join(name).symlink_metadata().is_ok())
}

/// Returns whether a path has the name of a store's metadata.
pub fn is_metadata(path: &Path) -> bool {
    DOCUMENTS.iter().any(|name| path.ends_with(name))
}

/// Returns the nearest folder at or above `path` that is part of a store.
///
/// The path is tried with its links followed and also as it is written, since a store's folder of chunks may be a link
/// to another disk.
pub fn enclosing_store(path: &Path) -> Option<PathBuf> {
    let nearest = |path: PathBuf| {
        let mut folders = path.ancestors().take_while(|folder| !folder.ends_with(".."));
        folders.find(|folder| is_node(folder)).map(Path::to_owned)
    };
    path.canonicalize().ok().and_then(nearest).or_else(|| std::path::absolute(path).ok().and_then(nearest))
}
