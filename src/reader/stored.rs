//! Gives a program that copies a hierarchy what the handles hide: each store's own nodes, and other settings.

use std::{path::Path, sync::Arc};

use super::{
    Array, Dataset, Node, agreement,
    engine::{Engine, Settings},
    hierarchy::{StoredNode, is_path},
    surroundings::{in_each, with_parents},
};
use crate::{
    Dim,
    error::{Result, bail, error},
    fetch::Provenance,
    io::location::{self, Location},
    zarr::{document::Object, metadata},
};

impl Node {
    /// Returns the node as each store has it.
    pub(crate) fn stored(&self) -> &[StoredNode] {
        match self {
            Self::Array(array) => &array.copies.stored,
            Self::Dataset(group) => &group.groups,
        }
    }

    /// Returns the settings that the node is read under.
    pub(crate) fn settings(&self) -> &Settings {
        match self {
            Self::Array(Array { engine, .. }) | Self::Dataset(Dataset { engine, .. }) => &engine.settings,
        }
    }

    /// Makes a new handle of the same node that is read under other settings. It may read metadata.
    pub(crate) fn with_settings(&self, settings: Settings) -> Result<Self> {
        let dim = match self {
            Self::Array(array) => {
                array.close_flag.check().map_err(|error| array.with_location(error))?;
                (array.joined.parts.len() > 1).then_some(Dim::Axis(array.joined.axis as i64))
            }
            Self::Dataset(group) => group.check_open().map(|()| group.dim.clone())?,
        };
        Self::new(Engine::new(settings)?, self.stored().to_vec(), dim, Arc::default())
    }
}

impl Dataset {
    /// Lists the members of the first store's group, and then those that only later stores have.
    pub(crate) fn keys_of_all_stores(&self) -> Result<Vec<String>> {
        let mut keys = self.keys()?;
        let later = in_each(&self.engine, &self.groups[1..], |group| async move { group.children().await })?;
        for (name, _) in later.into_iter().flatten() {
            if !keys.contains(&name) {
                keys.push(name);
            }
        }
        Ok(keys)
    }

    /// Reads the metadata of a member, of any type, in each store that has it. The first store must have it, and all
    /// must if it has the joined dimension.
    pub(crate) fn stored_member(&self, name: &str) -> Result<Vec<StoredNode>> {
        if !is_path(name) {
            bail!(Metadata, "{name:?} is not the name of an array or a group");
        }
        let own_name = name.to_owned();
        let found = in_each(&self.engine, &self.groups, move |group| {
            let name = own_name.clone();
            async move { group.child(&name).await }
        })?;
        let is_joined = |node: &StoredNode| {
            self.dim.as_ref().zip(node.array()).is_some_and(|(dim, array)| dim.find(&array.dimensions).is_some())
        };
        match found.iter().position(Option::is_none) {
            Some(store) if found[0].as_ref().is_none_or(is_joined) => Err(self.groups[store]
                .location
                .with_location(error!(Metadata, "it lacks {name:?}, which another store has"))),
            _ => Ok(found.into_iter().flatten().collect()),
        }
    }

    /// Refuses the copies of a member unless their other axes have the same labels in the same order, so that they can
    /// be joined along `axis` by position. This reads their coordinates.
    pub(crate) fn check_joinable(&self, stored: &[StoredNode], axis: usize) -> Result<()> {
        let alignments = agreement::check_joined(&self.engine, &with_parents(&self.engine, stored.to_vec())?, axis)?;
        alignments.into_iter().next().map_or(Ok(()), |alignment| Err(alignment.refusal))
    }
}

impl Array {
    /// Opens the chunks at `location` as the array that a `zarr.json` describes, which need not be stored there.
    pub(crate) fn described(engine: Arc<Engine>, location: Location, document: Object) -> Result<Self> {
        let node = metadata::Node::from_v3(document)?;
        Node::new(engine, vec![StoredNode::new(location, node, Provenance::Copy)], None, Arc::default())?.into_array()
    }
}

impl Engine {
    /// Opens an existing local folder as a store, whether or not it has metadata.
    pub(crate) fn locate_folder(&self, folder: &Path) -> Result<Location> {
        let folder = folder.to_owned();
        let io = self.settings.io;
        let remote = self.remote().clone();
        let places = self.wait(async move { location::resolve(folder, io, &remote).await })?;
        places.into_iter().next().map(|(_, location)| location).ok_or_else(|| error!(NotFound, "the folder is gone"))
    }
}
