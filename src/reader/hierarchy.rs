//! Reads the metadata of one store.
//!
//! A local node's own documents come first, since consolidated metadata can be stale. On a remote store the
//! consolidated copy does, since each request is slow.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};

use crate::{
    error::{Error, Result, bail, error},
    io::{
        Intent, Opened,
        location::{Location, natural_order},
    },
    limits,
    runtime::watch,
    zarr::{
        document::{self, Object},
        metadata::{self, Consolidated, Node},
    },
};

/// Nodes whose documents are read at once.
pub const NODES_AT_ONCE: usize = 16;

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
        match Self::from_store(location.clone(), self.consolidated.clone()).await? {
            None => self.child_from_consolidated(location),
            found => Ok(found),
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
        let attributes = async || Ok::<_, Error>(read(&location, ".zattrs").await?.unwrap_or_default());
        let (node, own) = if let Some(mut document) = read(&location, "zarr.json").await? {
            let own = metadata::take_consolidated_v3(&mut document);
            (Node::from_v3(document).map_err(blame("zarr.json"))?, own)
        } else if let Some(document) = read(&location, ".zarray").await? {
            (Node::from_v2_array(document, attributes().await?).map_err(blame(".zarray"))?, None)
        } else {
            let own = read(&location, ".zmetadata").await?.map(metadata::consolidated_v2);
            let attributes = match (read(&location, ".zgroup").await?, &own) {
                (Some(_), _) => attributes().await?,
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

async fn folders(location: &Location) -> Result<Option<Vec<String>>> {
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
    document::parse(&opened.read(0..opened.len()).await?).map(Some).map_err(|error| opened.blame(error))
}
