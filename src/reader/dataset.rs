//! The handle of a group.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex},
};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    Array,
    engine::Engine,
    hierarchy::{NODES_AT_ONCE, Stored},
    join::Joined,
    latch::Latch,
};
use crate::{
    Dim,
    error::{Result, bail, error},
    io::location::NAMES_SHOWN,
    limits,
    runtime::{PerProcess, lock},
    zarr::{document, metadata},
};

/// What a store, or a path within one, holds.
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
/// An array that lacks that dimension is taken from the first store. Clones are the same handle.
#[derive(Clone)]
pub struct Dataset {
    pub(crate) engine: Arc<Engine>,
    /// The group in each store.
    pub(super) groups: Arc<[Stored]>,
    pub(crate) dim: Option<Dim>,
    latch: Arc<Latch>,
    /// The nodes found so far, so that an array keeps its counters and cached tables.
    found: Arc<PerProcess<Mutex<HashMap<String, Node>>>>,
}

impl Node {
    /// The node that these are, in each of the stores to join.
    pub(super) fn new(engine: Arc<Engine>, stored: Vec<Stored>, dim: Option<Dim>, latch: Arc<Latch>) -> Result<Self> {
        if let metadata::Node::Array(_) = *stored[0].node {
            return Ok(Self::Array(Array {
                joined: Arc::new(Joined::new(&engine, &stored, dim.as_ref())?),
                engine,
                latch,
            }));
        }
        if let Some(array) = stored.iter().find(|other| matches!(*other.node, metadata::Node::Array(_))) {
            return Err(array.location.blame(error!(Metadata, "it is an array, but in the first store it is a group")));
        }
        Ok(Self::Dataset(Dataset { engine, groups: stored.into(), dim, latch, found: Arc::default() }))
    }

    /// The array that this must be.
    pub fn into_array(self) -> Result<Array> {
        match self {
            Self::Array(array) => Ok(array),
            Self::Dataset(group) => Err(group.blame(error!(
                InvalidArgument,
                "it is a group, not an array; choose one of {}",
                group.listing()
            ))),
        }
    }

    /// The group that this must be.
    pub fn into_dataset(self) -> Result<Dataset> {
        match self {
            Self::Dataset(group) => Ok(group),
            Self::Array(array) => Err(array.blame(error!(InvalidArgument, "it is an array, not a group"))),
        }
    }
}

impl Dataset {
    /// The names of the arrays and groups directly in this group, in natural order.
    pub fn keys(&self) -> Result<Vec<String>> {
        Ok(self.children()?.into_iter().map(|(name, _)| name).collect())
    }

    /// The array or group at a `/`-separated path below this group.
    pub fn get(&self, path: &str) -> Result<Node> {
        self.check_open()?;
        let (path, latch) = (path.trim_matches('/'), self.latch.child());
        let known = lock(self.found.get()).get(path).cloned();
        let node = match known {
            Some(node) => node,
            None => {
                let node = Node::new(self.engine.clone(), self.find(path)?, self.dim.clone(), latch.clone())?;
                lock(self.found.get()).entry(path.to_owned()).or_insert(node).clone()
            }
        };
        Ok(match node {
            Node::Array(array) => Node::Array(Array { latch, ..array }),
            Node::Dataset(group) => Node::Dataset(Self { latch, ..group }),
        })
    }

    /// The array at a `/`-separated path below this group.
    pub fn array(&self, path: &str) -> Result<Array> {
        self.get(path)?.into_array()
    }

    /// The attributes, of the first store if there are several. A NaN or an infinity is a string.
    pub fn attrs(&self) -> serde_json::Map<String, serde_json::Value> {
        document::standard_object(self.attributes())
    }

    /// Makes later reads fail, those of the arrays taken from this group too.
    pub fn close(&self) {
        self.latch.close(&self.engine);
    }

    /// The array at `path` as `decode_cf` gives it on the CPU, whatever this handle's own options are.
    pub(crate) fn decoded_array(&self, path: &str) -> Result<Array> {
        let engine = Engine::new(self.engine.settings.for_coordinates())?;
        Node::new(engine, self.find(path)?, self.dim.clone(), Arc::default())?.into_array()
    }

    pub(crate) fn attributes(&self) -> &document::Object {
        match &*self.groups[0].node {
            metadata::Node::Group { attributes }
            | metadata::Node::Array(metadata::ArrayMetadata { attributes, .. }) => attributes,
        }
    }

    pub(crate) fn blame(&self, error: crate::Error) -> crate::Error {
        self.groups[0].location.blame(error)
    }

    pub(super) fn check_open(&self) -> Result<()> {
        self.latch.check().map_err(|error| self.blame(error))
    }

    /// The nodes directly in the first store's group.
    pub(super) fn children(&self) -> Result<Vec<(String, Result<Stored>)>> {
        self.check_open()?;
        let group = self.groups[0].clone();
        self.engine.wait(async move { group.children().await })
    }

    /// Every array below this group by path, or why it cannot be read.
    pub(crate) fn arrays(&self) -> Result<Vec<(String, Result<Array>)>> {
        let (mut arrays, mut groups) = (Vec::new(), vec![(String::new(), self.clone())]);
        while let Some((prefix, group)) = groups.pop() {
            if prefix.matches('/').count() > limits::GROUP_DEPTH {
                return Err(group.blame(error!(
                    Limit,
                    "groups are nested past the limit of {} levels",
                    limits::GROUP_DEPTH
                )));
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

    /// The node at `path` in each store that it is taken from.
    fn find(&self, path: &str) -> Result<Vec<Stored>> {
        if path.contains('\0') || path.split('/').any(|name| matches!(name, "" | "." | "..")) {
            bail!(UnknownName, "{path:?} is not the name of an array or a group");
        }
        let Some(first) = self.in_stores(path, 0..1)?.pop().flatten() else {
            // The misspelling may be anywhere along the path.
            return Err(match path.rsplit_once('/').map(|(parent, name)| (self.get(parent), name)) {
                Some((Err(error), _)) => error,
                Some((Ok(Node::Dataset(parent)), name)) => parent.unknown(name),
                _ => self.unknown(path),
            });
        };
        let joins = |dim: &Dim| match &*first.node {
            metadata::Node::Array(array) => dim.find(&array.dimensions).is_some(),
            metadata::Node::Group { .. } => true,
        };
        let others =
            if self.dim.as_ref().is_some_and(joins) { self.in_stores(path, 1..self.groups.len())? } else { Vec::new() };
        let lacking =
            |group: &Stored| group.location.blame(error!(Metadata, "it lacks {path:?}, which the first store has"));
        let others =
            others.into_iter().zip(&self.groups[1..]).map(|(other, group)| other.ok_or_else(|| lacking(group)));
        [Ok(first)].into_iter().chain(others).collect()
    }

    /// The node at `path` in each of these stores, where it has one.
    pub(super) fn in_stores(&self, path: &str, stores: std::ops::Range<usize>) -> Result<Vec<Option<Stored>>> {
        let (groups, path) = (self.groups.clone(), path.to_owned());
        self.engine.wait(async move {
            stream::iter(stores).map(|store| groups[store].child(&path)).buffered(NODES_AT_ONCE).try_collect().await
        })
    }

    fn unknown(&self, name: &str) -> crate::Error {
        self.blame(error!(UnknownName, "there is no array or group {name:?}; there are {}", self.listing()))
    }

    fn listing(&self) -> String {
        match self.keys() {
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
