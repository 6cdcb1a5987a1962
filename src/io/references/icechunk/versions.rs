//! Finds the snapshot that a branch, a tag or an id names.
//!
//! Format version 2 keeps branches, tags and the configuration in the file `repo`. Version 1 has a file for each branch
//! and tag under `refs`, and `config.yaml`.

use std::collections::BTreeMap;

use bytes::Bytes;
use icechunk_format::{
    CONFIG_FILE_PATH, IcechunkResult, REPO_INFO_FILE_PATH, SnapshotId, V1_REFS_FILE_PATH,
    format_constants::FileTypeBin, repo_info::RepoInfo,
};
use serde::Deserialize;

use super::{super::store::read_index_file, files};
use crate::{
    ErrorKind,
    error::{Result, bail, error},
    io::location::{Location, NAMES_SHOWN},
    limits,
};

/// The snapshot to read, and what else of its repository is needed to read it.
pub struct FoundVersion {
    pub snapshot: SnapshotId,
    /// The URL prefix of each named virtual chunk container.
    pub containers: BTreeMap<String, String>,
}

/// The snapshots of a repository's branches and tags, or of those among them that were looked for.
struct VersionNames {
    branches: BTreeMap<String, SnapshotId>,
    tags: BTreeMap<String, SnapshotId>,
    containers: BTreeMap<String, String>,
}

/// Finds `version` in the repository at `location`, or gives `None` if there is no repository.
pub async fn find(location: &Location, version: &str) -> Result<Option<FoundVersion>> {
    let listed = files::read(location, REPO_INFO_FILE_PATH, FileTypeBin::RepoInfo, |_, buffer| names_of_v2(buffer));
    let names = match unless_refused(listed.await)? {
        Some(names) => names,
        None if read_ref(location, "branch", "main").await?.is_none() => return Ok(None),
        None => names_of_v1(location, version).await?,
    };
    // An id comes first, so that no name can take the place of the snapshot that a pickled handle is on.
    let id = SnapshotId::try_from(version).ok().filter(|id| id.to_string() == version);
    let snapshot = match (id, names.branches.get(version), names.tags.get(version)) {
        (Some(id), ..) => id,
        (_, Some(branch), Some(tag)) if branch != tag => {
            bail!(
                InvalidArgument,
                "{version:?} is both a branch, at {branch}, and a tag, at {tag}; give one of those ids"
            )
        }
        (_, Some(id), _) | (.., Some(id)) => id.clone(),
        _ => {
            let [branches, tags] =
                [&names.branches, &names.tags].map(|it| it.keys().take(NAMES_SHOWN).collect::<Vec<_>>());
            bail!(
                NotFound,
                "it has no branch, tag or snapshot {version:?}; its branches are {branches:?}, and its tags {tags:?}"
            )
        }
    };
    Ok(Some(FoundVersion { snapshot, containers: names.containers }))
}

/// Takes a refusal for absence, since a bucket that may be read but not listed refuses the keys that it lacks.
fn unless_refused<T>(found: Result<Option<T>>) -> Result<Option<T>> {
    found.or_else(|error| if error.kind() == ErrorKind::PermissionDenied { Ok(None) } else { Err(error) })
}

fn names_of_v2(buffer: Vec<u8>) -> IcechunkResult<VersionNames> {
    #[derive(Deserialize)]
    struct Config {
        virtual_chunk_containers: Option<BTreeMap<String, Container>>,
    }
    // A container's endpoint is left out on purpose: the repository must not choose where our credentials go.
    #[derive(Deserialize)]
    struct Container {
        name: Option<String>,
        url_prefix: String,
    }
    let info = RepoInfo::from_buffer(buffer)?;
    let containers = info.config::<Config>()?.and_then(|config| config.virtual_chunk_containers).unwrap_or_default();
    Ok(VersionNames {
        branches: info.branches()?.map(|(name, id)| (name.to_owned(), id)).collect(),
        tags: info.tags()?.map(|(name, id)| (name.to_owned(), id)).collect(),
        containers: containers.into_values().filter_map(|it| Some((it.name?, it.url_prefix))).collect(),
    })
}

/// The branch and the tag called `version`. If there is neither, others take their place for the error to show.
async fn names_of_v1(location: &Location, version: &str) -> Result<VersionNames> {
    let config = read_small(location, CONFIG_FILE_PATH).await?.unwrap_or_default();
    let containers = containers_of_v1(&String::from_utf8_lossy(&config));
    let mut names = VersionNames { branches: BTreeMap::new(), tags: BTreeMap::new(), containers };
    if SnapshotId::try_from(version).is_ok_and(|id| id.to_string() == version) {
        return Ok(names);
    }
    add_refs(location, version, &mut names).await?;
    if names.branches.is_empty() && names.tags.is_empty() {
        let folders = location.child(V1_REFS_FILE_PATH).folders().await.ok().flatten().unwrap_or_default();
        for (_, name) in folders.iter().filter_map(|folder| folder.split_once('.')).take(NAMES_SHOWN) {
            add_refs(location, name, &mut names).await?;
        }
    }
    Ok(names)
}

async fn add_refs(location: &Location, name: &str, names: &mut VersionNames) -> Result<()> {
    if name.contains('/') {
        return Ok(());
    }
    names.branches.extend(read_ref(location, "branch", name).await?.map(|id| (name.to_owned(), id)));
    if let Some(id) = read_ref(location, "tag", name).await?
        && read_small(location, &format!("{V1_REFS_FILE_PATH}/tag.{name}/ref.json.deleted")).await?.is_none()
    {
        names.tags.insert(name.to_owned(), id);
    }
    Ok(())
}

/// The snapshot of a version 1 branch or tag, if there is one of this name.
async fn read_ref(location: &Location, kind: &str, name: &str) -> Result<Option<SnapshotId>> {
    let key = format!("{V1_REFS_FILE_PATH}/{kind}.{name}/ref.json");
    let Some(file) = read_small(location, &key).await? else { return Ok(None) };
    let content = serde_json::from_slice::<serde_json::Value>(&file).ok();
    let id = content.and_then(|content| SnapshotId::try_from(content.get("snapshot")?.as_str()?).ok());
    id.map(Some).ok_or_else(|| error!(Corrupt, "it names no snapshot").at(&location.to_string(), &key))
}

async fn read_small(location: &Location, name: &str) -> Result<Option<Bytes>> {
    unless_refused(read_index_file(&location.store, &location.key(name), limits::METADATA_BYTES).await)
}

/// The named containers in a `config.yaml`, where Icechunk writes each one's `url_prefix` right after its `name`.
fn containers_of_v1(config: &str) -> BTreeMap<String, String> {
    let field = |line: &str, name| Some(line.trim().strip_prefix(name)?.trim().trim_matches(['"', '\'']).to_owned());
    let pairs = config.lines().zip(config.lines().skip(1));
    pairs.filter_map(|(first, second)| field(first, "name:").zip(field(second, "url_prefix:"))).collect()
}
