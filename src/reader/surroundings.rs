//! Finds the nodes that give an array its meaning: the groups above it, and the arrays beside it.

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    engine::Engine,
    hierarchy::{NODES_AT_ONCE, StoredNode, is_path},
};
use crate::{
    ErrorKind, Io,
    error::Result,
    io::{location, remote::Remote},
    zarr::{cf, metadata::ArrayMetadata},
};

/// Reads the group above each array that a source named directly, and returns the nodes with those parents.
pub fn with_parents(engine: &Engine, nodes: Vec<StoredNode>) -> Result<Vec<StoredNode>> {
    if nodes.iter().all(|node| node.source.is_none() || node.array().is_none()) {
        return Ok(nodes);
    }
    let io = engine.settings.io;
    let remote = engine.remote().clone();
    engine.wait(async move {
        let mut nodes = nodes;
        let parents: Vec<_> = nodes.iter_mut().map(|node| location::split_source(&node.source.take()?)).collect();
        let mut sources: Vec<PathBuf> = parents.iter().flatten().map(|(source, _)| source.clone()).collect();
        sources.sort();
        sources.dedup();
        let groups = stream::iter(sources.clone()).map(|source| open_group(source, io, &remote));
        let groups: Vec<_> = groups.buffered(NODES_AT_ONCE).try_collect().await?;
        let groups: HashMap<_, _> = sources.into_iter().zip(groups).collect();
        let adopt = |(node, parent): (StoredNode, Option<(PathBuf, String)>)| match parent {
            Some((source, name)) if let Some(group) = &groups[&source] => node.within(group, &name),
            _ => node,
        };
        Ok(nodes.into_iter().zip(parents).map(adopt).collect())
    })
}

/// Opens the group at `source`, if there is one that may be read. The user did not ask for it, so it need not exist.
async fn open_group(source: PathBuf, io: Io, remote: &Remote) -> Result<Option<StoredNode>> {
    let opened = async {
        let Ok([(_, location)]) = <[_; 1]>::try_from(location::resolve(source.clone(), io, remote).await?) else {
            return Ok(None);
        };
        StoredNode::from_store(location, None).await
    };
    let group = match opened.await {
        Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::Timeout | ErrorKind::Io) => {
            return Err(error);
        }
        opened => opened.ok().flatten().filter(|node| node.array().is_none()),
    };
    // The genes of an AnnData layer are beside the group of layers.
    let Some((above, name)) = location::split_source(&source).filter(|(_, name)| name == "layers") else {
        return Ok(group);
    };
    Ok(match (group, Box::pin(open_group(above, io, remote)).await?) {
        (Some(group), Some(above)) => Some(group.within(&above, &name)),
        (group, _) => group,
    })
}

/// Finds the array `name` in a node's group, or in the nearest group above that has one. A group counts as its own
/// group.
pub async fn array_beside(node: &StoredNode, name: &str) -> Result<Option<StoredNode>> {
    let own = node.array().is_none().then_some(node);
    let groups: Vec<_> = own.into_iter().chain(node.ancestors().map(|(group, _)| group)).collect();
    for group in groups {
        if let Some(found) = optional_child(group, name).await?.filter(|found| found.array().is_some()) {
            return Ok(Some(found));
        }
    }
    Ok(None)
}

/// Finds the [`array_beside`] each of the nodes.
pub fn beside_each(engine: &Engine, nodes: &[StoredNode], name: &str) -> Result<Vec<Option<StoredNode>>> {
    let name = name.to_owned();
    in_each(engine, nodes, move |node| {
        let name = name.clone();
        async move { array_beside(&node, &name).await }
    })
}

/// Runs `find` for each node, several at a time, and waits for the results.
pub fn in_each<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
    engine: &Engine,
    nodes: &[StoredNode],
    find: impl FnMut(StoredNode) -> F + Send + 'static,
) -> Result<Vec<T>> {
    engine.wait(stream::iter(nodes.to_vec()).map(find).buffered(NODES_AT_ONCE).try_collect())
}

/// Finds the node at a `path` that came from metadata, and so may be invalid. A bucket's refusal counts as absence,
/// since some buckets refuse any key that they lack.
pub async fn optional_child(group: &StoredNode, path: &str) -> Result<Option<StoredNode>> {
    if !is_path(path) {
        return Ok(None);
    }
    match group.child(path).await {
        Err(error) if error.kind() == ErrorKind::PermissionDenied && group.location.store.profile().remote => Ok(None),
        found => found,
    }
}

/// Returns whether an array may be the bounds of a time coordinate. That takes named dimensions, as all CF variables
/// have.
fn may_be_time_bounds(array: &ArrayMetadata) -> bool {
    cf::may_be_time_bounds(array) && array.dimensions.iter().all(Option::is_some)
}

/// Gives each array of time bounds among the nodes the units and the calendar of its coordinate.
pub fn with_time_units(engine: &Engine, nodes: Vec<StoredNode>) -> Result<Vec<StoredNode>> {
    if !nodes.iter().filter_map(StoredNode::array).any(may_be_time_bounds) {
        return Ok(nodes);
    }
    in_each(engine, &with_parents(engine, nodes)?, |node| async move {
        Ok(match as_time_bounds(&node).await? {
            Some(array) => node.described_as(array),
            None => node,
        })
    })
}

async fn as_time_bounds(node: &StoredNode) -> Result<Option<ArrayMetadata>> {
    let array = node.array().filter(|array| may_be_time_bounds(array));
    let parent = node.ancestors().next();
    let Some((array, (group, name))) = array.zip(parent) else { return Ok(None) };
    // Bounds are usually named after their coordinate, or share its dimension.
    let stem = name.rsplit_once('_').map(|(stem, _)| stem);
    let dimensions = array.dimensions.iter().rev().skip(1).flatten().map(String::as_str);
    let likely: Vec<&str> = stem.into_iter().chain(dimensions).collect();
    for coordinate in likely {
        let coordinate = optional_child(group, coordinate).await?;
        if let Some(bounds) = cf::as_time_bounds(&name, array, coordinate.as_ref().and_then(StoredNode::array)) {
            return Ok(Some(bounds));
        }
    }
    Ok(cf::as_time_bounds(&name, array, bounded_arrays(group).await?.iter()))
}

/// Lists the arrays of a group that name their bounds, once for each group. A group that cannot be listed has none.
async fn bounded_arrays(group: &StoredNode) -> Result<Arc<[ArrayMetadata]>> {
    if let Some(known) = group.bounded_arrays.get() {
        return Ok(known.clone());
    }
    let children = match group.children().await {
        Err(error) if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::PermissionDenied) => Vec::new(),
        children => children?,
    };
    let has_bounds =
        |array: &&ArrayMetadata| ["bounds", "climatology"].iter().any(|key| array.attributes.contains_key(*key));
    let arrays = children.iter().filter_map(|(_, child)| child.as_ref().ok()?.array()).filter(has_bounds);
    Ok(group.bounded_arrays.get_or_init(|| arrays.cloned().collect()).clone())
}
