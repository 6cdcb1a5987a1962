//! A group's objects as they are stored, for another library that reads the format and borrows the storage.

use super::{Dataset, hierarchy::folders};
use crate::{
    error::{Result, bail},
    io::{FirstRead, Intent, Opened},
};

/// Bytes `start..end` of the object under `key` in the group's first store, or `None` if it is absent. As in a Python
/// slice, a negative start counts from the end, and the range is cut to the object.
pub fn read_object(dataset: &Dataset, key: &str, start: i64, end: Option<u64>) -> Result<Option<Vec<u8>>> {
    dataset.check_open()?;
    check(key)?;
    let location = &dataset.groups[0].location;
    let (store, key) = (location.store.clone(), location.key(key));
    let first = match (start, end) {
        (0, None) => FirstRead::Whole,
        (0, Some(end)) => FirstRead::Prefix(end),
        (..0, _) => FirstRead::Suffix(start.unsigned_abs()),
        _ => FirstRead::Unknown,
    };
    dataset.engine.wait(async move {
        let Some(opened) = Opened::new(&store, key, Intent { first, ..Intent::default() }).await? else {
            return Ok(None);
        };
        let end = end.unwrap_or(u64::MAX).min(opened.len());
        let start = u64::try_from(start).unwrap_or_else(|_| opened.len().saturating_add_signed(start));
        let bytes = opened.read(start.min(end)..end).await?.to_vec();
        opened.check_unchanged().await.map(|()| Some(bytes))
    })
}

/// The folders directly in the one at `path` below the group, which is empty for the group itself.
pub fn list_folders(dataset: &Dataset, path: &str) -> Result<Vec<String>> {
    dataset.check_open()?;
    let mut location = dataset.groups[0].location.clone();
    if !path.is_empty() {
        check(path)?;
        location = location.child(path);
    }
    dataset.engine.wait(async move {
        match folders(&location).await? {
            Some(names) => Ok(names),
            None => bail!(Unsupported, "{location} cannot be listed, and no consolidated metadata is in use"),
        }
    })
}

fn check(key: &str) -> Result<()> {
    if key.split('/').any(|name| matches!(name, "" | "." | "..")) {
        bail!(InvalidArgument, "{key:?} is not a key within the store");
    }
    Ok(())
}
