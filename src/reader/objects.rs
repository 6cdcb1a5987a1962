//! Reads a group's objects as they are stored, so that zarr-python and `verify` can use this crate's storage.

use super::{Dataset, hierarchy::is_path};
use crate::{
    error::{Result, bail, error},
    fetch::documents,
    io::{FirstRead, OpenHint, Opened},
    limits,
    zarr::metadata::DOCUMENTS,
};

/// Reads bytes `start..end` of the object under `key` in the group's first store, or gives `None` if it is absent. As in
/// a Python slice, a negative start counts from the end, and the range is cut to the object.
pub fn read_object(dataset: &Dataset, key: &str, start: i64, end: Option<u64>) -> Result<Option<Vec<u8>>> {
    dataset.check_open()?;
    check_key(key)?;
    let is_document = key.rsplit('/').next().is_some_and(|name| DOCUMENTS.contains(&name));
    let location = &dataset.groups[0].location;
    let store = location.store.clone();
    let key = location.key(key);
    let first = match (start, end) {
        (0, None) => FirstRead::Whole,
        (0, Some(end)) => FirstRead::Prefix(end),
        (..0, _) => FirstRead::Suffix(start.unsigned_abs()),
        (start, Some(end)) if start.unsigned_abs() < end => FirstRead::Range(start.unsigned_abs(), end),
        _ => FirstRead::Unknown,
    };
    dataset.engine.wait(async move {
        let hint = OpenHint { first, most_bytes: is_document.then_some(limits::METADATA_BYTES), ..OpenHint::default() };
        let Some(opened) = Opened::new(&store, key, hint).await? else {
            return Ok(None);
        };
        let end = end.unwrap_or(u64::MAX).min(opened.len());
        let start = u64::try_from(start).unwrap_or_else(|_| opened.len().saturating_add_signed(start));
        if is_document {
            documents::check_size(&opened)?;
            // Parsing enforces the limit on a document's values, which only a document of this size can exceed.
            if opened.len() > limits::METADATA_VALUES as u64 {
                documents::read_opened(&opened).await?;
            }
        } else if end.saturating_sub(start) > limits::CHUNK_BYTES {
            return Err(opened.with_location(error!(
                Limit,
                "it is past the limit of {} GiB for a chunk",
                limits::CHUNK_BYTES >> 30
            )));
        }
        let bytes = opened.read(start.min(end)..end).await?.to_vec();
        opened.check_unchanged().await.map(|()| Some(bytes))
    })
}

/// Lists the folders directly in the folder at `path` below the group. The empty path is the group itself.
pub fn list_folders(dataset: &Dataset, path: &str) -> Result<Vec<String>> {
    dataset.check_open()?;
    let mut location = dataset.groups[0].location.clone();
    if !path.is_empty() {
        check_key(path)?;
        location = location.child(path);
    }
    dataset.engine.wait(async move {
        match location.folders().await? {
            Some(names) => Ok(names),
            None => bail!(Unsupported, "{location} cannot be listed, and no consolidated metadata is in use"),
        }
    })
}

fn check_key(key: &str) -> Result<()> {
    if !is_path(key) {
        bail!(InvalidArgument, "{key:?} is not a key within the store");
    }
    Ok(())
}

/// Returns whether the group's first store is made of references, whose metadata is all in memory.
pub fn has_references(dataset: &Dataset) -> bool {
    dataset.groups[0].location.store.extents().is_some()
}
