//! Reads the metadata of one store.
//!
//! A local node's own documents come first, since consolidated metadata can be stale. On a remote store the
//! consolidated copy does, since each request is slow.

use std::sync::Arc;

use futures_util::{
    FutureExt, StreamExt, TryStreamExt,
    stream::{self, FuturesOrdered},
};

use crate::{
    error::{Error, ErrorKind, Result, bail, error},
    io::{
        Intent, Opened,
        location::{Location, natural_order},
    },
    limits,
    runtime::{blocking, watch},
    zarr::{
        document::{self, Object},
        metadata::{self, Consolidated, Node},
    },
};

/// Nodes whose documents are read at once.
pub const NODES_AT_ONCE: usize = 16;

/// A larger document is parsed on a thread of its own, so that a caller who lends its thread can still be interrupted.
const QUICK_DOCUMENT_BYTES: usize = 1 << 20;

/// A node of one store.
#[derive(Clone)]
pub struct Stored {
    pub location: Location,
    pub node: Arc<Node>,
    /// The consolidated metadata of the nearest group that has any, and the length of that group's prefix.
    consolidated: Option<(Arc<Consolidated>, usize)>,
}

impl Stored {
    /// The node that a source names.
    pub async fn root(location: Location) -> Result<Self> {
        if let Some(root) = Self::from_store(location.clone(), None).await? {
            return Ok(root);
        }
        let folders = folders(&location).await.ok().flatten().unwrap_or_default();
        let hint = if folders.is_empty() {
            String::new()
        } else {
            format!("; it holds the folders {:?}", &folders[..folders.len().min(8)])
        };
        Err(location.blame(error!(NotFound, "it is not a Zarr store: it has no zarr.json, .zarray or .zgroup{hint}")))
    }

    /// The node at `path` below this one, if there is one.
    pub async fn child(&self, path: &str) -> Result<Option<Self>> {
        let location = self.location.child(path);
        if self.consolidated.is_some() && location.store.profile().remote {
            return self.child_from_consolidated(location);
        }
        match Self::from_store(location.clone(), self.consolidated.clone()).await {
            Ok(None) => self.child_from_consolidated(location),
            // The path leads through a stray file, or is one that no folder can have.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOTDIR | libc::ENAMETOOLONG)) => Ok(None),
            found => found,
        }
    }

    /// The nodes directly below this one, in natural order. One whose metadata is unreadable comes as its error.
    pub async fn children(&self) -> Result<Vec<(String, Result<Self>)>> {
        let mut names = Vec::new();
        if let Some((documents, root)) = &self.consolidated {
            let prefix = &self.location.prefix[*root..];
            let below = documents.range(prefix.to_owned()..).map_while(|(key, _)| key.strip_prefix(prefix));
            names.extend(below.filter_map(|key| Some(key.split_once('/')?.0.to_owned())));
        }
        if self.consolidated.is_none() || !self.location.store.profile().remote {
            match folders(&self.location).await? {
                Some(folders) => names.extend(folders),
                None if self.consolidated.is_some() => {}
                None => bail!(
                    Unsupported,
                    "{} cannot be listed and has no consolidated metadata; ask for an array by name",
                    self.location
                ),
            }
        }
        names.sort_by(|a, b| natural_order(a.as_bytes(), b.as_bytes()));
        names.dedup();
        let load = |name: String| async move { Ok(self.child(&name).await.transpose().map(|child| (name, child))) };
        let children: Result<Vec<_>> = stream::iter(names).map(load).buffered(NODES_AT_ONCE).try_collect().await;
        Ok(children?.into_iter().flatten().collect())
    }

    async fn from_store(location: Location, inherited: Option<(Arc<Consolidated>, usize)>) -> Result<Option<Self>> {
        let blame = |name| {
            let location = &location;
            move |error: Error| error.at(location.store.name(), &location.key(name))
        };
        let mut documents = Documents::new(&location).await;
        let (node, own) = if let Some(mut document) = documents.take("zarr.json").await? {
            let own = metadata::take_consolidated_v3(&mut document);
            (Node::from_v3(document).map_err(blame("zarr.json"))?, own)
        } else if let Some(document) = documents.take(".zarray").await? {
            let attributes = documents.take(".zattrs").await?.unwrap_or_default();
            (Node::from_v2_array(document, attributes).map_err(blame(".zarray"))?, None)
        } else {
            let own = documents.take(".zmetadata").await?.map(metadata::consolidated_v2);
            let attributes = match (documents.take(".zgroup").await?, &own) {
                (Some(_), _) => documents.take(".zattrs").await?.unwrap_or_default(),
                (None, Some(own)) => own.get(".zattrs").cloned().unwrap_or_default(),
                (None, None) => return Ok(None),
            };
            (Node::Group { attributes }, own)
        };
        let consolidated =
            own.filter(|own| !own.is_empty()).map(|own| (Arc::new(own), location.prefix.len())).or(inherited);
        Ok(Some(Self { location, node: Arc::new(node), consolidated }))
    }

    fn child_from_consolidated(&self, location: Location) -> Result<Option<Self>> {
        let Some((documents, root)) = &self.consolidated else { return Ok(None) };
        let document = |name| documents.get(&location.key(name)[*root..]).cloned();
        let attributes = || document(".zattrs").unwrap_or_default();
        let node = match (document("zarr.json"), document(".zarray"), document(".zgroup")) {
            (Some(document), ..) => Node::from_v3(document),
            (_, Some(document), _) => Node::from_v2_array(document, attributes()),
            (.., Some(_)) => Ok(Node::Group { attributes: attributes() }),
            _ => return Ok(None),
        };
        let node = Arc::new(node.map_err(|error| location.blame(error.within("its consolidated metadata")))?);
        Ok(Some(Self { location, node, consolidated: self.consolidated.clone() }))
    }
}

/// The documents that a node may have.
struct Documents<'a> {
    location: &'a Location,
    /// Those that have been asked for already.
    fetched: Vec<(&'static str, Result<Option<Object>>)>,
}

impl<'a> Documents<'a> {
    /// A remote store is asked for all at once, and only `zarr.json` is waited for if it is there.
    async fn new(location: &'a Location) -> Self {
        let mut fetched = Vec::new();
        if location.store.profile().remote {
            let names = ["zarr.json", ".zarray", ".zattrs", ".zmetadata", ".zgroup"];
            let mut answers =
                FuturesOrdered::from_iter(names.map(|name| read(location, name).map(move |it| (name, it))));
            fetched.extend(answers.next().await);
            if !matches!(fetched[0].1, Ok(Some(_))) {
                fetched.extend(answers.collect::<Vec<_>>().await);
            }
        }
        // A bucket that may be read but not listed refuses a key that it lacks, and calls none absent.
        let any = |present| fetched.iter().any(|(_, it)| it.as_ref().is_ok_and(|it| it.is_some() == present));
        if any(true) && !any(false) {
            for (_, document) in &mut fetched {
                if document.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
                    *document = Ok(None);
                }
            }
        }
        Self { location, fetched }
    }

    async fn take(&mut self, name: &str) -> Result<Option<Object>> {
        match self.fetched.iter().position(|(fetched, _)| *fetched == name) {
            Some(position) => self.fetched.swap_remove(position).1,
            None => read(self.location, name).await,
        }
    }
}

pub async fn folders(location: &Location) -> Result<Option<Vec<String>>> {
    let Location { store, prefix } = location;
    watch(store.name(), prefix, "a listing", store.folders(prefix)).await.map_err(|error| location.blame(error))
}

async fn read(location: &Location, name: &str) -> Result<Option<Object>> {
    let Some(opened) = Opened::new(&location.store, location.key(name), Intent::default()).await? else {
        return Ok(None);
    };
    if opened.len() > limits::METADATA_BYTES {
        let limit = limits::METADATA_BYTES >> 20;
        return Err(opened.blame(error!(
            Limit,
            "it has {} bytes, past the limit of {limit} MiB for metadata",
            opened.len()
        )));
    }
    let bytes = opened.read(0..opened.len()).await?;
    let parsed = match bytes.len() {
        ..=QUICK_DOCUMENT_BYTES => document::parse(&bytes),
        _ => opened.watch("it to be parsed", blocking(move || document::parse(&bytes))).await.flatten(),
    };
    parsed.map(Some).map_err(|error| opened.blame(error))
}
