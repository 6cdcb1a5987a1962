//! Reads the metadata of one store, and walks its hierarchy of groups and arrays.
//!
//! In a local store a node is read from its own documents, since consolidated metadata can be stale. In a remote store
//! the consolidated copy is preferred, since each request is slow.

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use futures_util::{
    FutureExt, StreamExt, TryStreamExt,
    stream::{self, FuturesOrdered},
};

use super::ome;
use crate::{
    error::{Error, ErrorKind, Result, bail, error},
    fetch::{
        MetadataGuard, Provenance,
        documents::{self, Document},
    },
    io::location::{Location, natural_order},
    zarr::{
        document::Object,
        metadata::{self, ArrayMetadata, Consolidated, Node},
    },
};

/// The most nodes whose documents are read at the same time.
pub const NODES_AT_ONCE: usize = 16;

/// The consolidated metadata of a group, and the length of that group's prefix.
type InheritedMetadata = Option<(Arc<Consolidated>, usize)>;

/// An array or a group, with its location in one store.
#[derive(Clone)]
pub struct StoredNode {
    pub location: Location,
    /// The node's metadata, completed with what it inherits from the groups above it.
    pub node: Arc<Node>,
    /// The node's metadata exactly as its own documents give it.
    written: Arc<Node>,
    provenance: Provenance,
    /// The nearest group above, if that is known, and this node's path below it.
    parent: Option<Arc<(StoredNode, String)>>,
    /// The path or URL that named this node. It is taken when the group above the node is looked for.
    pub source: Option<PathBuf>,
    /// For a group, this caches its arrays that have a CF `bounds` attribute.
    pub bounded_arrays: Arc<OnceLock<Arc<[ArrayMetadata]>>>,
    /// The consolidated metadata of the nearest group, from this node upwards, that has any.
    consolidated: InheritedMetadata,
}

/// Returns whether `path` can name a node below a group. It may have no empty name, `.` or `..` in it.
pub fn is_path(path: &str) -> bool {
    !path.contains('\0') && !path.split('/').any(|name| matches!(name, "" | "." | ".."))
}

impl StoredNode {
    pub fn new(location: Location, node: Node, provenance: Provenance) -> Self {
        let node = Arc::new(node);
        Self {
            location,
            written: node.clone(),
            node,
            provenance,
            parent: None,
            source: None,
            bounded_arrays: Arc::default(),
            consolidated: None,
        }
    }

    /// Records the path or URL that named this node, from which the group above it can be found.
    pub fn named_by(self, source: PathBuf) -> Self {
        Self { source: Some(source), ..self }
    }

    /// Returns the array's metadata, or `None` for a group.
    pub fn array(&self) -> Option<&ArrayMetadata> {
        if let Node::Array(array) = &*self.node { Some(array) } else { None }
    }

    pub fn attributes(&self) -> &Object {
        match &*self.node {
            Node::Group { attributes } | Node::Array(ArrayMetadata { attributes, .. }) => attributes,
        }
    }

    /// Makes the guard that notices when this array vanishes or is rewritten.
    pub fn guard(&self) -> MetadataGuard {
        MetadataGuard::new(self.written.clone(), self.provenance)
    }

    /// Returns the known groups above this node, nearest first, each with this node's path below it.
    pub fn ancestors(&self) -> impl Iterator<Item = (&Self, String)> {
        let nearest = self.parent.as_deref().map(|(group, path)| (group, path.clone()));
        std::iter::successors(nearest, |(below, rest)| {
            below.parent.as_deref().map(|(group, path)| (group, format!("{path}/{rest}")))
        })
    }

    /// Records that this node is at `path` in `group`. A level of an OME-Zarr image then takes the names of its
    /// dimensions from the image's attributes.
    pub fn within(self, group: &Self, path: &str) -> Self {
        let node = Self { parent: Some(Arc::new((group.clone(), path.to_owned()))), ..self };
        let Some(array) = node.array().filter(|array| array.dimensions.iter().all(Option::is_none)) else {
            return node;
        };
        let axes = node.ancestors().find_map(|(group, path)| ome::axes(group.attributes(), &path));
        match axes.filter(|axes| axes.len() == array.shape.len()) {
            Some(dimensions) => {
                let array = ArrayMetadata { dimensions, ..array.clone() };
                node.described_as(array)
            }
            None => node,
        }
    }

    /// Replaces this array's metadata by a version that was completed from the nodes around it.
    pub fn described_as(self, array: ArrayMetadata) -> Self {
        Self { node: Arc::new(Node::Array(array)), ..self }
    }

    /// Reads the node at `path` below this one, if there is one, and the groups along that path.
    pub async fn child(&self, path: &str) -> Result<Option<Self>> {
        let mut nearest = None;
        let mut start = 0;
        for end in 0..path.len() {
            if path.as_bytes()[end] != b'/' {
                continue;
            }
            match nearest.as_ref().unwrap_or(self).member(&path[start..end]).await {
                Ok(Some(group)) if group.array().is_none() => {
                    nearest = Some(group);
                    start = end + 1;
                }
                // A folder on the way need not have metadata, and some buckets refuse a key that they lack.
                Err(error) if error.kind() != ErrorKind::PermissionDenied => return Err(error),
                _ => {}
            }
        }
        nearest.as_ref().unwrap_or(self).member(&path[start..]).await
    }

    /// Reads the node at `path` as a direct member of this group, without looking for groups in between.
    async fn member(&self, path: &str) -> Result<Option<Self>> {
        let location = self.location.child(path);
        let found = if self.consolidated.is_some() && location.store.profile().prefers_consolidated {
            self.child_from_consolidated(location)?
        } else {
            match Self::from_store(location.clone(), self.consolidated.clone()).await {
                Ok(None) => self.child_from_consolidated(location)?,
                // The path leads through a stray file, or is one that no folder can have.
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOTDIR | libc::ENAMETOOLONG)) => None,
                found => found?,
            }
        };
        Ok(found.map(|node| node.within(self, path)))
    }

    /// Lists the names that this group's members may have, in natural order. No document is read, so a name may turn
    /// out to be no node.
    pub async fn names(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        if let Some((documents, root)) = &self.consolidated {
            let prefix = &self.location.prefix[*root..];
            let below = documents.range(prefix.to_owned()..).map_while(|(key, _)| key.strip_prefix(prefix));
            names.extend(below.filter_map(|key| Some(key.split_once('/')?.0.to_owned())));
        }
        if self.consolidated.is_none() || !self.location.store.profile().prefers_consolidated {
            match self.location.folders().await? {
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
        Ok(names)
    }

    /// Reads this group's members, in natural order. A member whose metadata is unreadable is given as its error.
    pub async fn children(&self) -> Result<Vec<(String, Result<Self>)>> {
        let names = self.names().await?;
        let load = |name: String| async move { Ok(self.member(&name).await.transpose().map(|child| (name, child))) };
        let children: Result<Vec<_>> = stream::iter(names).map(load).buffered(NODES_AT_ONCE).try_collect().await;
        Ok(children?.into_iter().flatten().collect())
    }

    /// Reads the node whose documents are at `location`, or gives `None` if there are none.
    pub async fn from_store(location: Location, inherited: InheritedMetadata) -> Result<Option<Self>> {
        let with_location = |name| {
            let location = &location;
            move |error: Error| error.at(location.store.name(), &location.key(name))
        };
        let mut documents = DocumentReader::new(&location).await;
        let (node, version, own) = if let Some(Document { mut content, version }) = documents.take("zarr.json").await? {
            let own = metadata::take_consolidated_v3(&mut content);
            (Node::from_v3(content).map_err(with_location("zarr.json"))?, version, own)
        } else if let Some(Document { content, version }) = documents.take(".zarray").await? {
            (
                Node::from_v2_array(content, documents.attributes().await?).map_err(with_location(".zarray"))?,
                version,
                None,
            )
        } else {
            let own = documents.take(".zmetadata").await?.map(|document| document.content);
            // Read as Zarr, a Parquet reference set would seem to have no chunks at all.
            if own.as_ref().is_some_and(|own| own.contains_key("record_size")) {
                return Err(location.with_location(error!(
                    Unsupported,
                    "it is a kerchunk reference set in Parquet; open it by its own path"
                )));
            }
            let own = own.map(metadata::consolidated_v2);
            let attributes = match (documents.take(".zgroup").await?, &own) {
                (Some(_), _) => documents.attributes().await?,
                (None, Some(own)) => own.get(".zattrs").cloned().unwrap_or_default(),
                (None, None) => return Ok(None),
            };
            (Node::Group { attributes }, None, own)
        };
        let consolidated =
            own.filter(|own| !own.is_empty()).map(|own| (Arc::new(own), location.prefix.len())).or(inherited);
        Ok(Some(Self { consolidated, ..Self::new(location, node, Provenance::Own(version)) }))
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
        let node = node.map_err(|error| location.with_location(error.within("its consolidated metadata")))?;
        Ok(Some(Self { consolidated: self.consolidated.clone(), ..Self::new(location, node, Provenance::Copy) }))
    }
}

/// Reads the metadata documents of one node, each at most once.
struct DocumentReader<'a> {
    location: &'a Location,
    /// The documents that were requested ahead of their use, by name.
    fetched: Vec<(&'static str, Result<Option<Document>>)>,
}

impl<'a> DocumentReader<'a> {
    /// Requests all documents at once if the store is slow. If `zarr.json` exists, the others are not waited for.
    async fn new(location: &'a Location) -> Self {
        let mut fetched = Vec::new();
        if location.store.profile().prefers_consolidated {
            let ask = |name| documents::read(location, name).map(move |it| (name, it));
            let mut answers = FuturesOrdered::from_iter(metadata::DOCUMENTS.map(ask));
            fetched.extend(answers.next().await);
            if !matches!(fetched[0].1, Ok(Some(_))) {
                fetched.extend(answers.collect::<Vec<_>>().await);
            }
        }
        // A bucket that may be read but not listed answers 403 for a key that it lacks. So a refusal means absence if
        // another document was served and none was called absent.
        let any_with_presence =
            |present| fetched.iter().any(|(_, it)| it.as_ref().is_ok_and(|it| it.is_some() == present));
        if any_with_presence(true) && !any_with_presence(false) {
            for (_, document) in &mut fetched {
                if document.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
                    *document = Ok(None);
                }
            }
        }
        Self { location, fetched }
    }

    async fn take(&mut self, name: &str) -> Result<Option<Document>> {
        match self.fetched.iter().position(|(fetched, _)| *fetched == name) {
            Some(position) => self.fetched.swap_remove(position).1,
            None => documents::read(self.location, name).await,
        }
    }

    /// Reads the attributes of a v2 node.
    async fn attributes(&mut self) -> Result<Object> {
        Ok(self.take(".zattrs").await?.map(|document| document.content).unwrap_or_default())
    }
}
