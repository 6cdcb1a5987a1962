//! Finds the root node of each store that a caller's sources stand for, whatever kind of store it is.
//!
//! A file is a kerchunk set in JSON or a zip archive. A folder is Zarr if it has Zarr's metadata, and otherwise may be a
//! kerchunk set in Parquet or an Icechunk repository.

use std::{path::PathBuf, sync::Arc};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    hierarchy::{NODES_AT_ONCE, StoredNode},
    sources::{GivenStore, SourceItem},
};
use crate::{
    ErrorKind,
    error::{Error, Result, bail, error},
    io::{
        Store,
        location::{self, Candidate, Location, StoredFile},
        references::{Access, Endpoint, icechunk, kerchunk},
        remote,
    },
};

/// In a resolved source, this comes between an Icechunk repository and the id of its snapshot.
const SNAPSHOT_MARK: &str = "#snapshot=";

/// The folders that an error lists.
const FOLDERS_SHOWN: usize = 8;

/// The root of one store.
pub struct Root {
    /// The source that opens the same store again, from any working directory and on the same snapshot. It is empty
    /// for a store that was given as an object.
    pub source: PathBuf,
    pub node: StoredNode,
}

/// One store, before its metadata is read.
enum Unopened {
    /// A path or URL, with the Icechunk version to open.
    Named(Candidate, Option<String>),
    Given(GivenStore, String),
}

/// Reads the root of each store that `items` stand for. `version` is that of the Icechunk repositories among them.
pub async fn open(items: Vec<SourceItem>, version: Option<String>, access: Arc<Access>) -> Result<Vec<Root>> {
    let expanded = stream::iter(items).map(|item| expand(item, version.clone(), &access));
    let stores: Vec<_> = expanded.buffered(NODES_AT_ONCE).try_concat().await?;
    stream::iter(stores).map(|store| open_one(store, &access)).buffered(NODES_AT_ONCE).try_collect().await
}

async fn expand(item: SourceItem, version: Option<String>, access: &Access) -> Result<Vec<Unopened>> {
    match item {
        SourceItem::Within(..) if version.is_some() => {
            bail!(InvalidArgument, "version goes with the path of an Icechunk repository; a session has its own")
        }
        SourceItem::Within(store, path) => Ok(vec![Unopened::Given(store, path)]),
        SourceItem::Path(source) => {
            let (source, version) = match source.to_str().and_then(|text| text.rsplit_once(SNAPSHOT_MARK)) {
                Some((repository, snapshot)) => (repository.into(), Some(snapshot.to_owned())),
                None => (source, version),
            };
            let remote = access.remote_for_source(&source.to_string_lossy());
            let candidates = location::expand(source, access.io, remote).await?;
            Ok(candidates.into_iter().map(|candidate| Unopened::Named(candidate, version.clone())).collect())
        }
    }
}

async fn open_one(store: Unopened, access: &Arc<Access>) -> Result<Root> {
    match store {
        Unopened::Named(candidate, None) => open_named(candidate, access).await,
        Unopened::Named(candidate, Some(version)) => {
            let cause = error!(InvalidArgument, "version is given, but it is no Icechunk repository");
            let root = match &candidate.folder {
                Some(location) => open_icechunk(location, &candidate, &version, access).await?,
                None => None,
            };
            root.ok_or_else(|| cause.at(&remote::shown(&candidate.source.to_string_lossy()), ""))
        }
        Unopened::Given(store, path) => {
            let location = match store {
                GivenStore::Ready(store) => Location::root(store),
                GivenStore::Endpoint(endpoint) => locate_endpoint(&endpoint, access).await?,
                GivenStore::Manifests(manifests) => Location::root(manifests.open(access)?),
                GivenStore::Session(session) => {
                    let repository = locate_endpoint(&session.repository, access).await?;
                    Location::root(session.open(&repository, access).await?)
                }
            };
            Ok(Root { source: PathBuf::new(), node: node_within(location, &path).await? })
        }
    }
}

async fn locate_endpoint(endpoint: &Endpoint, access: &Access) -> Result<Location> {
    let found =
        location::resolve(endpoint.url.clone().into(), access.io, &access.remote_for_endpoint(endpoint)).await?;
    let [(_, location)] = found.try_into().map_err(|_| error!(InvalidArgument, "the store's path names several"))?;
    Ok(location)
}

/// Opens whatever is at a path or URL.
async fn open_named(candidate: Candidate, access: &Arc<Access>) -> Result<Root> {
    let source = candidate.source.clone();
    let url = source.to_string_lossy().into_owned();
    let of_set = async |set: Arc<dyn Store>, path: &str| {
        Ok(Root { source: source.clone(), node: node_within(Location::root(set), path).await? })
    };
    if let Some(file) = candidate.file.as_ref().filter(|file| !file.is_named_like_an_archive())
        && let Some(set) = kerchunk::open_json(file, &url, access).await?
    {
        return of_set(set, &file.inside).await;
    }
    let location = candidate.location().await?;
    let failure = match StoredNode::from_store(location.clone(), None).await {
        Ok(Some(node)) => return Ok(Root { node: node.named_by(source.clone()), source }),
        Ok(None) => None,
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            return of_set(kerchunk::open_parquet(&location, &url, access).await?.ok_or(error)?, "").await;
        }
        // A bucket that may be read but not listed refuses the keys that it lacks.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Some(error),
        Err(error) => return Err(error),
    };
    if let Some(root) = open_icechunk(&location, &candidate, "main", access).await? {
        return Ok(root);
    }
    // A URL does not show whether it is a file. One that fails as a set is more likely a folder, so that error is kept.
    if candidate.file.is_none() && remote::is_url(&url) {
        let Location { store, prefix } = location.clone();
        let file = StoredFile { store, key: prefix, name: location.to_string(), inside: String::new() };
        if let Ok(Some(set)) = kerchunk::open_json(&file, &url, access).await {
            return of_set(set, "").await;
        }
    }
    match failure {
        Some(failure) => Err(failure),
        None => Err(no_node(&location).await),
    }
}

/// Opens the repository at `location`, if there is one.
async fn open_icechunk(
    location: &Location,
    candidate: &Candidate,
    version: &str,
    access: &Arc<Access>,
) -> Result<Option<Root>> {
    let (store, snapshot) = match icechunk::open(location, &candidate.source.to_string_lossy(), version, access).await {
        Ok(Some(opened)) => opened,
        Ok(None) => return Ok(None),
        // Any folder may hold something else that is called `repo`.
        Err(error) if !matches!(error.kind(), ErrorKind::Io | ErrorKind::Corrupt) => return Err(error),
        Err(error) => {
            let folders = location.folders().await.ok().flatten();
            return if folders.is_some_and(|it| !it.iter().any(|name| name == "snapshots")) {
                Ok(None)
            } else {
                Err(error)
            };
        }
    };
    let mut source = candidate.source.clone().into_os_string();
    source.push(format!("{SNAPSHOT_MARK}{snapshot}"));
    Ok(Some(Root { source: source.into(), node: node_within(Location::root(store), "").await? }))
}

/// The node at `path` below `root`, with the groups above it that can be read.
async fn node_within(root: Location, path: &str) -> Result<StoredNode> {
    let path = path.trim_matches('/');
    let location = if path.is_empty() { root.clone() } else { root.child(path) };
    let own = StoredNode::from_store(location.clone(), None).await?;
    let top = if path.is_empty() { None } else { StoredNode::from_store(root, None).await.ok().flatten() };
    let found = match (own, top.filter(|top| top.array().is_none())) {
        (own, None) => own,
        (None, Some(top)) => top.child(path).await?,
        (Some(own), Some(top)) => Some(match path.rsplit_once('/') {
            Some((above, name)) if let Ok(Some(group)) = top.child(above).await => own.within(&group, name),
            _ => own.within(&top, path),
        }),
    };
    match found {
        Some(node) => Ok(node),
        None => Err(no_node(&location).await),
    }
}

/// The error for a place without metadata, which shows what it holds instead.
async fn no_node(location: &Location) -> Error {
    let folders = location.folders().await.ok().flatten().unwrap_or_default();
    let hint = match folders.len() {
        0 => String::new(),
        count => format!("; it holds the folders {:?}", &folders[..count.min(FOLDERS_SHOWN)]),
    };
    location.with_location(error!(NotFound, "it is not a Zarr store: it has no zarr.json, .zarray or .zgroup{hint}"))
}
