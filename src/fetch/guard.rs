//! Notices an array that vanished, or was rewritten, since its metadata was read.
//!
//! Its chunks would otherwise read as fill values, or be decoded with the wrong layout. The guard checks the array's
//! metadata document after a request has opened its chunks. If the document is unchanged then, those chunks belong to
//! the expected array.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use futures_util::future::{OptionFuture, join};
use tokio::sync::OnceCell;

use super::documents;
use crate::{
    error::{Error, ErrorKind, Result, error},
    io::{Opened, Version, location::Location},
    runtime::{PerProcess, blocking, lock},
    zarr::{
        Layout,
        document::{self, Object},
        grid::Cells,
        metadata::{ArrayMetadata, Format, Node},
    },
};

/// A document that cannot be parsed may be halfway through an update in place. It is read again after these pauses.
const REREAD_PAUSES: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(100)];

/// Attributes that change what every stored number means when they are changed, added or removed.
const PACKING: [&str; 3] = ["scale_factor", "add_offset", "_Unsigned"];

/// Attributes that change what the numbers mean only when they are changed. Adding one only describes the numbers
/// better.
const DESCRIPTIONS: [&str; 4] = ["units", "calendar", "_FillValue", "missing_value"];

/// Where an array's metadata was taken from.
#[derive(Debug, Clone, Copy)]
pub enum Provenance {
    /// It came from the array's own document, which had this version.
    Own(Option<Version>),
    /// It came from a copy that may be stale, such as consolidated metadata.
    Copy,
}

/// The metadata that an array is read by, and what is known of its document in the store.
pub struct MetadataGuard {
    expected: Arc<Node>,
    provenance: Provenance,
    /// The version of the document that last agreed with `expected`.
    agreed: PerProcess<Mutex<Option<Version>>>,
    /// Whether the array has been seen to have a document of its own.
    has_document: AtomicBool,
    /// This is set once a copy has been compared with the document, so that concurrent requests share that check.
    confirmed: PerProcess<OnceCell<()>>,
    absent_objects: AtomicU64,
    /// The latest modification time among the remote objects that were opened, in seconds since 1970.
    newest_object: AtomicU64,
    /// The time up to which the document is known to have agreed, in seconds since 1970.
    agreed_until: AtomicU64,
}

impl MetadataGuard {
    /// The guard of an array that is read as `expected` describes it.
    pub fn new(expected: Arc<Node>, provenance: Provenance) -> Self {
        Self {
            expected,
            provenance,
            agreed: PerProcess::new(),
            has_document: matches!(provenance, Provenance::Own(_)).into(),
            confirmed: PerProcess::new(),
            absent_objects: AtomicU64::new(0),
            newest_object: AtomicU64::new(0),
            agreed_until: seconds(SystemTime::now()).into(),
        }
    }

    /// Records that a chunk or a shard was opened, or with `None` that the store lacks it.
    pub fn note_object(&self, opened: Option<&Opened>) {
        match opened.map(Opened::modified) {
            None => _ = self.absent_objects.fetch_add(1, Relaxed),
            Some(Some(modified)) => _ = self.newest_object.fetch_max(seconds(modified), Relaxed),
            Some(None) => {}
        }
    }

    /// Whether an object was written after the last check, and so may belong to a rewritten array.
    pub fn has_newer_object(&self) -> bool {
        self.newest_object.load(Relaxed) > self.agreed_until.load(Relaxed)
    }

    /// The count of absent objects, which rises during a request that meets one.
    pub fn absent_objects(&self) -> u64 {
        self.absent_objects.load(Relaxed)
    }

    /// Whether the metadata is a copy that has not yet been compared with the array's own document.
    pub fn is_unconfirmed(&self) -> bool {
        matches!(self.provenance, Provenance::Copy) && !self.confirmed.get().initialized()
    }

    /// Compares a copy with the array's own document, unless that has been done.
    pub async fn confirm(&self, location: &Location) -> Result<()> {
        self.confirmed.get().get_or_try_init(|| self.check(location, false)).await.copied()
    }

    /// Reads the array's metadata again if need be, and fails if the array has changed. `met_absence` says that a
    /// request used the fill value for an absent object.
    pub async fn check(&self, location: &Location, met_absence: bool) -> Result<()> {
        // A server's clock may be ahead of this one.
        let now = seconds(SystemTime::now()).max(self.newest_object.load(Relaxed));
        if let Some(change) = self.find_change(location, met_absence).await? {
            return Err(change);
        }
        self.agreed_until.fetch_max(now, Relaxed);
        Ok(())
    }

    /// Replaces the error of an absent or undecodable chunk with the change of the array that caused it, if there was
    /// one.
    pub async fn explain(&self, location: &Location, error: Error) -> Error {
        if !matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::NotFound) {
            return error;
        }
        self.find_change(location, false).await.ok().flatten().unwrap_or(error)
    }

    /// Opens the array's document, and reads it only if its version is not the one that last agreed.
    async fn find_change(&self, location: &Location, met_absence: bool) -> Result<Option<Error>> {
        let Node::Array(expected) = &*self.expected else { return Ok(None) };
        let name = if expected.format == Format::V2 { ".zarray" } else { "zarr.json" };
        // The first check of a copy needs the attributes, so a server is asked for them at once to save a round trip.
        let needs_attributes =
            expected.format == Format::V2 && location.store.profile().remote && self.is_unconfirmed();
        let attributes = OptionFuture::from(needs_attributes.then(|| Box::pin(read_attributes(location, expected))));
        let (opened, attributes) = join(documents::open(location, name), attributes).await;
        let opened = match opened {
            // Some buckets refuse a key that they lack.
            Err(error) if error.kind() == ErrorKind::PermissionDenied && !self.has_document.load(Relaxed) => None,
            opened => opened?,
        };
        let Some(opened) = opened else { return Box::pin(self.judge_absence(location, name, met_absence)).await };
        let version = opened.version();
        if version.is_none() || version != *lock(self.agreed()) {
            if let Some(change) = Box::pin(self.compare(location, name, opened, attributes, expected)).await? {
                return Ok(Some(change));
            }
            self.has_document.store(true, Relaxed);
            // Attributes that were read beside the document may be older than this version of it.
            *lock(self.agreed()) = version.filter(|_| !needs_attributes);
        }
        Ok(None)
    }

    /// Whether a remote document without a version is old enough to be the one that last agreed.
    fn predates_last_check(&self, document: &Opened) -> bool {
        let is_old = document.modified().is_some_and(|time| seconds(time) <= self.agreed_until.load(Relaxed));
        document.is_remote()
            && is_old
            && document.version().is_none()
            && !self.is_unconfirmed()
            && !self.has_newer_object()
    }

    fn agreed(&self) -> &Mutex<Option<Version>> {
        self.agreed.get_or(|| Mutex::new(if let Provenance::Own(version) = self.provenance { version } else { None }))
    }

    /// Decides whether a missing document means that the array has vanished. An array that only consolidated metadata
    /// describes is taken to exist as long as its folder or its chunks do.
    async fn judge_absence(&self, location: &Location, name: &str, met_absence: bool) -> Result<Option<Error>> {
        let cause = if self.has_document.load(Relaxed) {
            error!(NotFound, "the array has vanished since it was opened: its {name} is gone")
        } else if met_absence && !location.is_listed().await? {
            error!(NotFound, "the array seems to have vanished: it has no {name}, and its chunks are absent")
        } else {
            return Ok(None);
        };
        Ok(Some(location.with_location(cause)))
    }

    /// Reads the opened document, and returns an error that describes how it differs from `expected`, if it does.
    /// `attributes` are those of a v2 array, if they have been read already.
    async fn compare(
        &self,
        location: &Location,
        name: &str,
        opened: Opened,
        attributes: Option<Result<Object>>,
        expected: &ArrayMetadata,
    ) -> Result<Option<Error>> {
        let keeps_attributes = self.predates_last_check(&opened);
        let content = documents::read_opened(&opened).await;
        drop(opened);
        let mut current = match content {
            // A v2 array's attributes would take a second request.
            Ok(content) if keeps_attributes && expected.format == Format::V2 && content == expected.document => {
                return Ok(None);
            }
            content => current_node(location, content, attributes, expected).await,
        };
        for pause in REREAD_PAUSES {
            if !current.as_ref().is_err_and(|error| matches!(error.kind(), ErrorKind::Metadata | ErrorKind::Corrupt)) {
                break;
            }
            blocking(move || std::thread::sleep(pause)).await?;
            if let Some(document) = documents::read(location, name).await.transpose() {
                current = current_node(location, document.map(|document| document.content), None, expected).await;
            }
        }
        let change = match current.map_err(|error| location.with_location(error))? {
            Node::Array(current) => change(expected, &current),
            Node::Group { .. } => Some("it is now a group".into()),
        };
        let Some(change) = change else { return Ok(None) };
        let cause = match self.provenance {
            Provenance::Own(_) => {
                error!(Metadata, "the array was rewritten since it was opened: {change}; open it again")
            }
            Provenance::Copy => error!(
                Metadata,
                "the array was rewritten since it was opened, or since its group's metadata was consolidated: \
                 {change}; open it again, after zarr.consolidate_metadata if that is stale"
            ),
        };
        Ok(Some(location.with_location(cause)))
    }
}

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

/// The node that the `content` of an array's document now describes. A v2 array's `attributes` are read if they are not
/// given.
async fn current_node(
    location: &Location,
    content: Result<Object>,
    attributes: Option<Result<Object>>,
    expected: &ArrayMetadata,
) -> Result<Node> {
    match (expected.format, attributes) {
        (Format::V3, _) => Node::from_v3(content?),
        (Format::V2, Some(attributes)) => Node::from_v2_array(content?, attributes?),
        (Format::V2, None) => Node::from_v2_array(content?, read_attributes(location, expected).await?),
    }
}

/// Reads the attributes of a v2 array. If the store refuses them, they are taken to be as expected.
async fn read_attributes(location: &Location, expected: &ArrayMetadata) -> Result<Object> {
    match documents::read(location, ".zattrs").await {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(expected.attributes.clone()),
        attributes => Ok(attributes?.map(|document| document.content).unwrap_or_default()),
    }
}

/// Describes the change, if any, that keeps the chunks of `new` from being read as `old` describes them. Growth is no
/// such change.
fn change(old: &ArrayMetadata, new: &ArrayMetadata) -> Option<String> {
    if old.shape.len() != new.shape.len() || old.shape.iter().zip(&new.shape).any(|(old, new)| new < old) {
        return Some(format!("its shape was {:?}, and is now {:?}", old.shape, new.shape));
    }
    let mut names = old.dimensions.iter().zip(&new.dimensions);
    if let Some((Some(old), Some(new))) = names.find(|(old, new)| old.is_some() && new.is_some() && old != new) {
        return Some(format!("its dimension {old:?} is now {new:?}"));
    }
    let changed = |name: &&str| match (old.attributes.get(*name), new.attributes.get(*name)) {
        (Some(old), Some(new)) => {
            document::standard(old) != document::standard(new) && old.as_f64().is_none_or(|old| new != old)
        }
        (None, None) => false,
        _ => PACKING.contains(name),
    };
    if let Some(name) = PACKING.into_iter().chain(DESCRIPTIONS).find(changed) {
        let shown = |array: &ArrayMetadata| array.attributes.get(name).map_or("absent".into(), document::excerpt);
        return Some(format!("its {name} was {}, and is now {}", shown(old), shown(new)));
    }
    if old.document == new.document || old.shape.contains(&0) {
        return None;
    }
    // A writer that only updates attributes may spell the rest anew, so the parsed layouts are compared.
    match (Layout::new(old), Layout::new(new)) {
        (Ok(old), Ok(new)) => layout_change(&old, &new),
        (Err(error), _) | (_, Err(error)) => Some(error.to_string()),
    }
}

fn layout_change(old: &Layout, new: &Layout) -> Option<String> {
    let keeps_cells = |(old, new): (&Cells, &Cells)| match (old, new) {
        (Cells::Edges(old), Cells::Edges(new)) => new.starts_with(old),
        _ => old == new,
    };
    // zarrs' codecs cannot be compared, but they print their settings.
    let codecs = |layout: &Layout| format!("{:?}", (&layout.shards, &layout.codec, layout.element.narrow));
    if old.element.dtype != new.element.dtype {
        Some(format!("its data type was {}, and is now {}", old.element.dtype, new.element.dtype))
    } else if !old.grid.iter().zip(&new.grid).all(keeps_cells) {
        Some(format!("its chunks were {:?}, and are now {:?}", old.chunk_shape(), new.chunk_shape()))
    } else if old.element.fill != new.element.fill {
        Some("it has another fill value".into())
    } else if codecs(old) != codecs(new) {
        Some("it has other codecs or shards".into())
    } else if old.key(0) != new.key(0) && old.second_key(0) != Some(new.key(0)) {
        Some(format!("its first chunk's key was {:?}, and is now {:?}", old.key(0), new.key(0)))
    } else {
        None
    }
}
