//! The store that answers each key with the bytes that its reference names.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};

use super::{
    index::{Index, Precondition, Reference},
    scope::{Container, Scope},
};
use crate::{
    ErrorKind,
    error::{Result, bail, error},
    io::{Caching, Extent, Extents, FirstRead, MemoryObject, Object, OpenHint, Opened, Profile, Store, Version},
    memory::RegionMut,
    runtime::named_wait,
};

/// A store whose keys an [`Index`] maps to bytes in memory or in other objects.
pub struct ReferenceStore {
    name: String,
    index: Arc<dyn Index>,
    scope: Scope,
    /// The store that the set itself is in, which has the objects of its native references.
    home: Option<Arc<dyn Store>>,
}

impl ReferenceStore {
    /// The store of `index`, which messages call `name`.
    pub fn shared(name: String, index: Arc<dyn Index>, scope: Scope, home: Option<Arc<dyn Store>>) -> Arc<dyn Store> {
        Arc::new(Self { name, index, scope, home })
    }

    /// Opens the bytes of a reference, or else the `wider` range of the same container.
    async fn open_reference(
        &self,
        reference: Reference,
        wider: Option<Range<u64>>,
        hint: OpenHint,
    ) -> Result<Box<dyn Object>> {
        match reference {
            Reference::Inline(bytes) => Ok(Box::new(Inline(MemoryObject::new(bytes)))),
            Reference::Native { key, range } => {
                let store = self.home.clone().expect("only a stored set has native references");
                let is_remote = store.profile().remote;
                let container = Container { store, key };
                let range = wider.unwrap_or(range);
                if is_remote && hint.first != FirstRead::Whole {
                    return Ok(Box::new(Immutable { container, range }));
                }
                Ok(Box::new(Part::open(&container, Some(range), hint).await?))
            }
            Reference::Virtual { url, range, precondition } => {
                let container = self.scope.container(&url).await?;
                let part = Part::open(&container, wider.or(range), hint).await?;
                if precondition.is_some_and(|precondition| !holds(&precondition, &part.container)) {
                    bail!(Io, "it refers to {}, which has changed since it was referenced", shown(&container));
                }
                Ok(Box::new(part))
            }
        }
    }
}

impl Store for ReferenceStore {
    fn name(&self) -> &str {
        &self.name
    }

    fn profile(&self) -> Profile {
        let home = self.home.as_ref().map_or(Profile::LOCAL, |home| home.profile());
        let of_containers = if !home.remote && self.scope.reaches_a_server() { Profile::REMOTE } else { home };
        // Each node's own documents are in memory.
        Profile { prefers_consolidated: false, ..of_containers }
    }

    fn open<'a>(&'a self, key: &'a str, hint: OpenHint) -> BoxFuture<'a, Result<Option<Box<dyn Object>>>> {
        async move {
            let Some(reference) = self.index.find(key).await? else { return Ok(None) };
            self.open_reference(reference, None, hint).await.map(Some)
        }
        .boxed()
    }

    fn folders<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Option<Vec<String>>>> {
        std::future::ready(Ok(Some(self.index.folders(prefix)))).boxed()
    }

    fn extents(&self) -> Option<&dyn Extents> {
        Some(self)
    }
}

impl Extents for ReferenceStore {
    fn extent<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<Option<Extent>>> {
        async move {
            Ok(match named_wait(&self.name, key, "its reference", self.index.find(key)).await? {
                Some(Reference::Virtual { url, range: Some(range), precondition }) => {
                    let container = precondition.map_or(url.clone(), |it| format!("{url}\0{it:?}").into());
                    Some(Extent { container, range })
                }
                _ => None,
            })
        }
        .boxed()
    }

    fn open_extent<'a>(
        &'a self,
        key: &'a str,
        range: Range<u64>,
        hint: OpenHint,
    ) -> BoxFuture<'a, Result<Box<dyn Object>>> {
        async move {
            let reference = self.index.find(key).await?.ok_or_else(|| error!(Io, "its reference has vanished"))?;
            self.open_reference(reference, Some(range), hint).await
        }
        .boxed()
    }
}

/// Whether an object meets a precondition. As with a conditional request, one whose server says nothing does.
fn holds(precondition: &Precondition, object: &Opened) -> bool {
    fn bare(tag: &str) -> &str {
        tag.trim_start_matches("W/").trim_matches('"')
    }
    match precondition {
        Precondition::ETag(expected) => object.etag().is_none_or(|tag| bare(tag) == bare(expected)),
        Precondition::UnmodifiedSince(time) => object.modified().is_none_or(|modified| modified <= *time),
    }
}

/// The path or URL of a container, without credentials.
fn shown(container: &Container) -> String {
    format!("{}/{}", container.store.name(), container.key).trim_end_matches('/').to_owned()
}

/// Reads all of a file of a set's index, unless it is absent. A file of more than `limit` bytes is refused.
pub async fn read_index_file(store: &Arc<dyn Store>, key: &str, limit: u64) -> Result<Option<Bytes>> {
    let hint = OpenHint { most_bytes: Some(limit), ..OpenHint::default() };
    let Some(file) = Opened::new(store, key.to_owned(), hint).await? else { return Ok(None) };
    if file.len() > limit {
        let cause = error!(Limit, "it has {} bytes, past the limit of {} MiB", file.len(), limit >> 20);
        return Err(file.with_location(cause));
    }
    let bytes = Bytes::copy_from_slice(&file.read(0..file.len()).await?);
    file.check_unchanged().await.map(|()| Some(bytes))
}

/// Bytes of the index, which never change while it is open.
struct Inline(MemoryObject);

impl Object for Inline {
    fn len(&self) -> u64 {
        self.0.len()
    }

    fn version(&self) -> Option<Version> {
        Some(Version::of(()))
    }

    fn validator(&self) -> Option<String> {
        let mut bytes = vec![0; self.0.len() as usize];
        self.0.read_cached(0, &mut bytes).then(|| xxhash_rust::xxh64::xxh64(&bytes, 0).to_string())
    }

    fn read_cached(&self, offset: u64, into: &mut [u8]) -> bool {
        self.0.read_cached(offset, into)
    }

    fn read_into(&self, offset: u64, into: RegionMut) -> BoxFuture<'_, Result<RegionMut>> {
        self.0.read_into(offset, into)
    }
}

/// A range of an open container.
struct Part {
    container: Opened,
    range: Range<u64>,
}

impl Part {
    /// Opens `range` of a container, or all of it. An absent container is an error, and never an absent chunk.
    async fn open(container: &Container, range: Option<Range<u64>>, hint: OpenHint) -> Result<Self> {
        // A range may begin anywhere, so it cannot meet the alignment of a read past the page cache.
        let mut hint = OpenHint { caching: Caching::Always, ..hint };
        if let Some(range) = &range {
            hint = OpenHint { first: first_read_of_container(hint.first, range), most_bytes: None, ..hint };
        }
        let opened = match Opened::new(&container.store, container.key.clone(), hint).await {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            opened => opened?,
        };
        let opened =
            opened.ok_or_else(|| error!(NotFound, "it refers to {}, which does not exist", shown(container)))?;
        let len = opened.len();
        let range = range.unwrap_or(0..len);
        if range.end > len {
            bail!(Corrupt, "it refers to bytes {range:?} of {}, which has only {len}", shown(container));
        }
        Ok(Self { container: opened, range })
    }
}

/// The read of a container that the `first` read of its `range` amounts to.
fn first_read_of_container(first: FirstRead, range: &Range<u64>) -> FirstRead {
    let len = range.end - range.start;
    let (start, end) = match first {
        FirstRead::Whole | FirstRead::PrefixThenRest(0) => (0, len),
        FirstRead::Prefix(count) | FirstRead::PrefixThenRest(count) => (0, count.min(len)),
        FirstRead::Suffix(count) => (len.saturating_sub(count), len),
        FirstRead::Range(start, end) => (start, end.min(len)),
        _ => (0, 0),
    };
    if start < end { FirstRead::Range(range.start + start, range.start + end) } else { FirstRead::Unknown }
}

/// The range of a container that a read of `count` bytes from `offset` within `range` covers.
fn clipped(range: &Range<u64>, offset: u64, count: usize) -> Range<u64> {
    let start = range.start.saturating_add(offset).min(range.end);
    start..range.end.min(start + count as u64)
}

impl Object for Part {
    fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    fn version(&self) -> Option<Version> {
        self.container.version()
    }

    fn validator(&self) -> Option<String> {
        Some(format!("{:?} {}", self.range, self.container.validator()?))
    }

    fn take_surplus(&self) -> u64 {
        self.container.take_surplus()
    }

    fn read_cached(&self, offset: u64, into: &mut [u8]) -> bool {
        offset + into.len() as u64 <= self.len() && self.container.read_cached(self.range.start + offset, into)
    }

    fn read_into(&self, offset: u64, into: RegionMut) -> BoxFuture<'_, Result<RegionMut>> {
        let range = clipped(&self.range, offset, into.len());
        async move { self.container.read_into(&range, into.truncated((range.end - range.start) as usize)).await }
            .boxed()
    }

    fn has_changed(&self) -> BoxFuture<'_, Result<bool>> {
        async { self.container.check_unchanged().await.map(|()| false) }.boxed()
    }
}

/// A range of a remote container that never changes. Opening it takes no request, so a cached shard index costs none.
struct Immutable {
    container: Container,
    range: Range<u64>,
}

impl Object for Immutable {
    fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    fn version(&self) -> Option<Version> {
        Some(Version::of(&self.container.key))
    }

    fn validator(&self) -> Option<String> {
        Some(format!("{:?} {}", self.range, shown(&self.container)))
    }

    fn read_into(&self, offset: u64, into: RegionMut) -> BoxFuture<'_, Result<RegionMut>> {
        let range = clipped(&self.range, offset, into.len());
        async move { Part::open(&self.container, Some(range), OpenHint::default()).await?.read_into(0, into).await }
            .boxed()
    }
}
