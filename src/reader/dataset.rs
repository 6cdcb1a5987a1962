//! [`Dataset`] is the handle of a group, and [`Node`] is either that or an array.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex},
};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    Array, agreement,
    close_flag::CloseFlag,
    engine::Engine,
    hierarchy::{NODES_AT_ONCE, StoredNode, is_path},
    join::array_metadata,
    ome,
    surroundings::optional_child,
};
use crate::{
    Dim, ErrorKind,
    error::{Result, bail, error},
    fetch::Provenance,
    io::location::NAMES_SHOWN,
    limits,
    runtime::{PerProcess, lock},
    zarr::{
        document,
        metadata::{self, ArrayMetadata},
    },
};

/// The array or the group at the root of a store, or at a path within it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Node {
    /// An array.
    Array(Array),
    /// A group.
    Dataset(Dataset),
}

/// A Zarr group, or the same group of several stores joined along a dimension.
///
/// An array that lacks that dimension can be read if it is the same in all the stores that have it. Clones are the same
/// handle.
#[derive(Clone)]
pub struct Dataset {
    pub(crate) engine: Arc<Engine>,
    /// The group in each store.
    pub(super) groups: Arc<[StoredNode]>,
    pub(crate) dim: Option<Dim>,
    pub(super) close_flag: Arc<CloseFlag>,
    /// The nodes found so far, so that an array keeps its counters and cached tables.
    found: Arc<PerProcess<Mutex<HashMap<String, Node>>>>,
}

impl Node {
    /// Makes the handle for a node that is `stored` in each of the stores to join.
    pub(super) fn new(
        engine: Arc<Engine>,
        stored: Vec<StoredNode>,
        dim: Option<Dim>,
        close_flag: Arc<CloseFlag>,
    ) -> Result<Self> {
        if stored[0].array().is_some() {
            return Array::new(engine, stored, None, dim.as_ref(), close_flag).map(Self::Array);
        }
        if let Some(array) = stored.iter().find(|other| other.array().is_some()) {
            return Err(array
                .location
                .with_location(error!(Metadata, "it is an array, but in the first store it is a group")));
        }
        Ok(Self::Dataset(Dataset { engine, groups: stored.into(), dim, close_flag, found: Arc::default() }))
    }

    /// Returns the path or URL of this node in each of its stores.
    pub(crate) fn locations(&self) -> Vec<String> {
        let stored = match self {
            Self::Array(array) => &array.copies.stored[..],
            Self::Dataset(group) => &group.groups[..],
        };
        stored.iter().map(|node| node.location.to_string()).collect()
    }

    /// Returns the array, or an error that lists the members if this is a group.
    pub fn into_array(self) -> Result<Array> {
        match self {
            Self::Array(array) => Ok(array),
            Self::Dataset(group) => Err(group.with_location(error!(
                InvalidArgument,
                "it is a group, not an array; choose one of {}",
                group.listing("")
            ))),
        }
    }

    /// Returns the group, or an error if this is an array.
    pub fn into_dataset(self) -> Result<Dataset> {
        match self {
            Self::Dataset(group) => Ok(group),
            Self::Array(array) => Err(array.with_location(error!(InvalidArgument, "it is an array, not a group"))),
        }
    }
}

impl Dataset {
    /// Returns the names of the arrays and groups directly in this group, in natural order.
    pub fn keys(&self) -> Result<Vec<String>> {
        Ok(self.children()?.into_iter().map(|(name, _)| name).collect())
    }

    /// Returns the array or group at a `/`-separated path below this group.
    pub fn get(&self, path: &str) -> Result<Node> {
        self.check_open()?;
        let path = path.trim_matches('/');
        let close_flag = self.close_flag.child();
        let known = lock(self.found.get()).get(path).cloned();
        let node = match known {
            Some(node) => node,
            None => {
                let node = self.open_node(path, close_flag.clone())?;
                lock(self.found.get()).entry(path.to_owned()).or_insert(node).clone()
            }
        };
        Ok(match node {
            Node::Array(array) => Node::Array(Array { close_flag, ..array }),
            Node::Dataset(group) => Node::Dataset(Self { close_flag, ..group }),
        })
    }

    /// Returns whether the first store has an array or a group at a `/`-separated path, even one that cannot be read.
    pub fn contains(&self, path: &str) -> Result<bool> {
        self.check_open()?;
        let path = path.trim_matches('/');
        match is_path(path).then(|| self.in_stores(path, 0..1)) {
            Some(Err(error)) if error.kind() == ErrorKind::Unsupported => Ok(true),
            Some(found) => Ok(found?[0].is_some()),
            None => Ok(false),
        }
    }

    /// Opens the array at `path` in the first store by metadata that another library has read: a `zarr.json`, or a
    /// `.zarray` and its `attributes`. Reads check the metadata against the store. Later calls for the path give the
    /// same array.
    #[doc(hidden)]
    pub fn described_array(&self, path: &str, zarr_format: u8, document: &[u8], attributes: &[u8]) -> Result<Array> {
        if !is_path(path) {
            bail!(UnknownName, "{path:?} is not the name of an array");
        }
        if !lock(self.found.get()).contains_key(path) {
            let location = self.groups[0].location.child(path);
            let node = document::parse(document).and_then(|document| match zarr_format {
                2 => metadata::Node::from_v2_array(document, document::parse(attributes)?),
                _ => metadata::Node::from_v3(document),
            });
            let node = node.map_err(|error| location.with_location(error))?;
            let stored = vec![StoredNode::new(location, node, Provenance::Copy)];
            let node = Node::new(self.engine.clone(), stored, None, self.close_flag.child())?;
            lock(self.found.get()).entry(path.to_owned()).or_insert(node);
        }
        self.array(path)
    }

    /// Returns the array at a `/`-separated path below this group.
    pub fn array(&self, path: &str) -> Result<Array> {
        self.get(path)?.into_array()
    }

    /// Returns the attributes, of the first store if there are several. A NaN or an infinity is a string.
    pub fn attrs(&self) -> serde_json::Map<String, serde_json::Value> {
        document::standard_object(self.attributes())
    }

    /// Closes the group, so that later reads fail. That includes reads of the arrays that were taken from it.
    pub fn close(&self) {
        self.close_flag.close(&self.engine);
    }

    /// Returns the metadata of the array at `path` in the first store, whether or not it can be read.
    pub(crate) fn array_metadata(&self, path: &str) -> Result<ArrayMetadata> {
        array_metadata(&self.find_first(path.trim_matches('/'))?).cloned()
    }

    /// Checks that the joined dimension exists, and that the stores agree on the coordinates directly in this group.
    pub(super) fn check_join(&self, dim: &Dim) -> Result<()> {
        let children = match self.children() {
            Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(()),
            children => children?,
        };
        let arrays = children.iter().filter_map(|(name, child)| Some((name.as_str(), child.as_ref().ok()?.array()?)));
        let arrays: Vec<_> = arrays.collect();
        // A group within may have the dimension, where no array here does.
        if arrays.len() == children.len() && arrays.iter().all(|(_, array)| dim.find(&array.dimensions).is_none()) {
            let mut names: Vec<_> = arrays.iter().flat_map(|(_, array)| array.dimensions.clone()).collect();
            names.sort();
            names.dedup();
            return Err(self.with_location(dim.unknown(&names)));
        }
        agreement::check_groups(&self.engine, &self.groups, &arrays, dim)
    }

    pub(crate) fn attributes(&self) -> &document::Object {
        self.groups[0].attributes()
    }

    pub(crate) fn with_location(&self, error: crate::Error) -> crate::Error {
        self.groups[0].location.with_location(error)
    }

    pub(super) fn check_open(&self) -> Result<()> {
        self.close_flag.check().map_err(|error| self.with_location(error))
    }

    /// Reads the metadata of the nodes directly in the first store's group.
    fn children(&self) -> Result<Vec<(String, Result<StoredNode>)>> {
        self.check_open()?;
        let group = self.groups[0].clone();
        self.engine.wait(async move { group.children().await })
    }

    /// Opens every array below this group, and returns each path with its handle or its error. A path that OME-Zarr
    /// metadata lists but the store lacks is among the errors.
    pub(crate) fn arrays(&self) -> Result<Vec<(String, Result<Array>)>> {
        let mut arrays = Vec::new();
        let mut groups = vec![(String::new(), self.clone())];
        while let Some((prefix, group)) = groups.pop() {
            if prefix.matches('/').count() > limits::GROUP_DEPTH {
                return Err(group.with_location(error!(
                    Limit,
                    "groups are nested past the limit of {} levels",
                    limits::GROUP_DEPTH
                )));
            }
            for path in ome::listed_paths(group.attributes()) {
                if matches!(group.contains(path), Ok(false)) {
                    let lost = error!(NotFound, "the OME-Zarr metadata of its group lists it, but it has no metadata");
                    arrays.push((
                        format!("{prefix}{path}"),
                        Err(group.groups[0].location.child(path).with_location(lost)),
                    ));
                }
            }
            for name in group.keys()? {
                match group.get(&name) {
                    Ok(Node::Dataset(inner)) => groups.push((format!("{prefix}{name}/"), inner)),
                    node => arrays.push((format!("{prefix}{name}"), node.and_then(Node::into_array))),
                }
            }
        }
        arrays.sort_by(|a, b| crate::io::location::natural_order(a.0.as_bytes(), b.0.as_bytes()));
        Ok(arrays)
    }

    /// Returns whether this group is an OME-Zarr plate.
    pub(crate) fn is_plate(&self) -> bool {
        self.groups.len() == 1 && ome::is_plate(self.attributes())
    }

    /// Opens the images of an OME-Zarr plate, well after well as its metadata lists them.
    pub(crate) fn images(&self) -> Result<Vec<Node>> {
        self.check_open()?;
        let listed_below = |groups: Vec<StoredNode>| {
            let paths = |group: &StoredNode| -> Vec<_> {
                ome::listed_paths(group.attributes()).map(|path| (group.clone(), path.to_owned())).collect()
            };
            let find = |(group, path): (StoredNode, String)| async move {
                let lost = || error!(NotFound, "its OME-Zarr metadata lists {path:?}, but there is no such group");
                optional_child(&group, &path).await?.ok_or_else(|| group.location.with_location(lost()))
            };
            let paths: Vec<_> = groups.iter().flat_map(paths).collect();
            stream::iter(paths).map(find).buffered(NODES_AT_ONCE).try_collect::<Vec<_>>()
        };
        let wells = self.engine.wait(listed_below(self.groups.to_vec()))?;
        let images = self.engine.wait(listed_below(wells))?;
        if images.is_empty() {
            return Err(self.with_location(error!(Metadata, "it is an OME-Zarr plate that lists no image")));
        }
        images
            .into_iter()
            .map(|image| Node::new(self.engine.clone(), vec![image], None, self.close_flag.child()))
            .collect()
    }

    /// Finds the node at `path` in each store, and makes its handle.
    fn open_node(&self, path: &str, close_flag: Arc<CloseFlag>) -> Result<Node> {
        let mut stored = vec![self.find_first(path)?];
        let mut lacking = None;
        if self.groups.len() > 1 {
            for (found, group) in self.in_stores(path, 1..self.groups.len())?.into_iter().zip(&self.groups[1..]) {
                match found {
                    Some(found) => stored.push(found),
                    None => lacking = lacking.or_else(|| Some(group.location.clone())),
                }
            }
        }
        let lacks_dim =
            |array: &ArrayMetadata| self.dim.as_ref().is_none_or(|dim| dim.find(&array.dimensions).is_none());
        match lacking {
            None => Node::new(self.engine.clone(), stored, self.dim.clone(), close_flag),
            Some(_) if stored[0].array().is_some_and(lacks_dim) => {
                Array::new(self.engine.clone(), stored, lacking, None, close_flag).map(Node::Array)
            }
            Some(store) => Err(store.with_location(error!(Metadata, "it lacks {path:?}, which the first store has"))),
        }
    }

    /// Finds the node at `path` in the first store.
    fn find_first(&self, path: &str) -> Result<StoredNode> {
        if !is_path(path) {
            bail!(UnknownName, "{path:?} is not the name of an array or a group");
        }
        // The misspelling may be anywhere along the path.
        let unknown = || match path.rsplit_once('/').map(|(parent, name)| (self.get(parent), name)) {
            Some((Err(error), _)) => error,
            Some((Ok(Node::Dataset(parent)), name)) => parent.unknown(name),
            _ => self.unknown(path),
        };
        self.in_stores(path, 0..1)?.swap_remove(0).ok_or_else(unknown)
    }

    /// Looks for the node at `path` in each of these stores.
    fn in_stores(&self, path: &str, stores: std::ops::Range<usize>) -> Result<Vec<Option<StoredNode>>> {
        let groups = self.groups.clone();
        let path = path.to_owned();
        self.engine.wait(async move {
            stream::iter(stores).map(|store| groups[store].child(&path)).buffered(NODES_AT_ONCE).try_collect().await
        })
    }

    fn unknown(&self, name: &str) -> crate::Error {
        self.with_location(error!(UnknownName, "there is no array or group {name:?}; there are {}", self.listing(name)))
    }

    /// Lists the names in this group but for `absent`, as text for an error. It reads no member's metadata.
    fn listing(&self, absent: &str) -> String {
        let group = self.groups[0].clone();
        let is_shown = |name: &String| name != absent && !name.starts_with('.');
        let names = self.engine.wait(async move { group.names().await });
        match names.map(|names| names.into_iter().filter(is_shown).collect::<Vec<_>>()) {
            Ok(names) if names.len() > NAMES_SHOWN => {
                format!("{:?} and {} more", &names[..NAMES_SHOWN], names.len() - NAMES_SHOWN)
            }
            Ok(names) => format!("{names:?}"),
            Err(_) => "names that cannot be listed".into(),
        }
    }
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Dataset({:?}", self.groups[0].location.to_string())?;
        if self.groups.len() > 1 {
            write!(f, " and {} more", self.groups.len() - 1)?;
        }
        f.write_str(")")
    }
}
