//! The interface between a format of references and the store that serves it.

use std::{collections::BTreeMap, ops::Range, sync::Arc, time::SystemTime};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use smallvec::SmallVec;

use crate::error::Result;

/// Maps the keys of a Zarr store to where their bytes are.
pub trait Index: Send + Sync {
    /// The reference under `key`, or `None` if the key is absent. This may read a part of the index from storage.
    fn find<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<Option<Reference>>>;

    /// The names of the folders directly under `prefix`, which is empty or ends in `/`. Those that hold only
    /// chunks may be left out.
    fn folders(&self, prefix: &str) -> Vec<String>;
}

/// Where the bytes of one key are.
#[derive(Debug, Clone, PartialEq)]
pub enum Reference {
    /// The index holds the bytes itself.
    Inline(Bytes),
    /// The bytes are a range of an object that the index's own store has under `key`, and that never changes.
    Native { key: String, range: Range<u64> },
    /// The bytes are a range of the object at `url`, or all of it.
    Virtual { url: Arc<str>, range: Option<Range<u64>>, precondition: Option<Precondition> },
}

/// What must hold of an object for a reference into it to be valid.
#[derive(Debug, Clone, PartialEq)]
pub enum Precondition {
    /// The object has this ETag.
    ETag(String),
    /// The object was last written no later than this.
    UnmodifiedSince(SystemTime),
}

/// A chunk's position in the grid of its array.
pub type ChunkPosition = SmallVec<[u32; 6]>;

/// Finds the array that a key is a chunk of, among `nodes`, which are keyed by their prefix. Gives the array and the
/// chunk's position, which is spelled in either of Zarr's key encodings.
pub fn find_chunk<'a, T>(nodes: &'a BTreeMap<String, T>, key: &str) -> Option<(&'a T, ChunkPosition)> {
    let mut name_starts = key.rmatch_indices('/').map(|(slash, _)| slash + 1).chain([0]);
    let (node, name) = name_starts.find_map(|start| Some((nodes.get(&key[..start])?, &key[start..])))?;
    let numbers = name.split(['/', '.']).skip(usize::from(name.starts_with('c')));
    Some((node, numbers.map(|number| number.parse().ok()).collect::<Option<_>>()?))
}

/// The names of the folders directly under `prefix` that hold any of the keys of `map`.
pub fn folders_of<T>(map: &BTreeMap<String, T>, prefix: &str) -> Vec<String> {
    let below = map.range(prefix.to_owned()..).map_while(|(key, _)| key.strip_prefix(prefix));
    let mut folders: Vec<&str> = below.filter_map(|rest| Some(rest.split_once('/')?.0)).collect();
    folders.dedup();
    folders.into_iter().map(str::to_owned).collect()
}
