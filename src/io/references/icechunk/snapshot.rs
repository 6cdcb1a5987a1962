//! The index of one snapshot, whose manifests are read as their chunks are wanted.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, UNIX_EPOCH},
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use icechunk_format::{
    CHUNKS_FILE_PATH, ChunkIndices, IcechunkFormatErrorKind, MANIFESTS_FILE_PATH, ManifestId, NodeId,
    SNAPSHOTS_FILE_PATH, SnapshotId,
    format_constants::FileTypeBin,
    manifest::{Checksum, ChunkPayload, Manifest, ManifestRef, VirtualChunkRef},
    snapshot::{NodeData, NodeSnapshot, Snapshot},
};

use super::{
    super::{
        index::{Index, Precondition, Reference, find_chunk, folders_of},
        lazy::LazyParts,
        table::checked_range,
    },
    files,
};
use crate::{
    error::{Result, bail, error},
    io::location::Location,
};

/// The chunks that a session has written, or deleted if they are `None`, by their array and their position.
pub type ChunkChanges = HashMap<NodeId, HashMap<ChunkIndices, Option<ChunkPayload>>>;

/// A group or an array of a snapshot.
pub struct SnapshotNode {
    pub id: NodeId,
    /// Its `zarr.json`.
    pub document: Bytes,
    pub manifests: Vec<ManifestRef>,
}

pub struct SnapshotIndex {
    repository: Location,
    /// The nodes by their prefix, which is empty or ends in `/`.
    pub nodes: BTreeMap<String, SnapshotNode>,
    /// The uncommitted chunks, which take precedence over the manifests.
    pub changes: ChunkChanges,
    /// The URL prefix that each name in a `vcc://` URL stands for.
    containers: BTreeMap<String, String>,
    manifests: LazyParts<ManifestId, Manifest>,
}

/// The prefix of the keys of the node at an absolute path.
pub fn prefix_of(path: &str) -> String {
    format!("{}/", path.trim_matches('/')).trim_start_matches('/').to_owned()
}

impl SnapshotIndex {
    /// Reads the snapshot `id` of a repository.
    pub async fn read(repository: &Location, id: &SnapshotId, containers: BTreeMap<String, String>) -> Result<Self> {
        let node = |NodeSnapshot { id, path, user_data, node_data }| {
            let manifests = match node_data {
                NodeData::Array { manifests, .. } => manifests,
                NodeData::Group => Vec::new(),
            };
            (prefix_of(&path.to_string()), SnapshotNode { id, document: user_data, manifests })
        };
        let parse =
            move |version, buffer| Snapshot::from_buffer(version, buffer)?.iter().map(|it| it.map(node)).collect();
        let nodes =
            files::read(repository, &format!("{SNAPSHOTS_FILE_PATH}/{id}"), FileTypeBin::Snapshot, parse).await?;
        let nodes = nodes.ok_or_else(|| repository.with_location(error!(NotFound, "it has no snapshot {id}")))?;
        Ok(Self {
            repository: repository.clone(),
            nodes,
            changes: HashMap::new(),
            containers,
            manifests: LazyParts::new(),
        })
    }

    async fn read_manifest(&self, id: &ManifestId) -> Result<(Manifest, usize)> {
        let name = format!("{MANIFESTS_FILE_PATH}/{id}");
        let parse = |_, buffer| Manifest::from_buffer(buffer);
        let manifest = files::read(&self.repository, &name, FileTypeBin::Manifest, parse).await?;
        let manifest =
            manifest.ok_or_else(|| error!(NotFound, "its manifest {id} is gone, as after garbage collection"))?;
        let bytes = manifest.bytes().len();
        Ok((manifest, bytes))
    }

    async fn find_payload(&self, node: &SnapshotNode, position: ChunkIndices) -> Result<Option<ChunkPayload>> {
        if let Some(changed) = self.changes.get(&node.id).and_then(|chunks| chunks.get(&position)) {
            return Ok(changed.clone());
        }
        for ManifestRef { object_id, .. } in node.manifests.iter().filter(|it| it.extents.contains(&position.0)) {
            let manifest = self.manifests.get_or_load(object_id.clone(), || self.read_manifest(object_id)).await?;
            match manifest.get_chunk_payload(&node.id, &position) {
                Err(cause) if matches!(cause.kind, IcechunkFormatErrorKind::ChunkCoordinatesNotFound { .. }) => {}
                payload => return payload.map(Some).map_err(files::malformed),
            }
        }
        Ok(None)
    }

    fn reference(&self, payload: ChunkPayload) -> Result<Reference> {
        Ok(match payload {
            ChunkPayload::Inline(bytes) => Reference::Inline(bytes),
            ChunkPayload::Ref(chunk) => Reference::Native {
                key: self.repository.key(&format!("{CHUNKS_FILE_PATH}/{}", chunk.id)),
                range: checked_range(chunk.offset, chunk.length)?,
            },
            ChunkPayload::Virtual(VirtualChunkRef { location, offset, length, checksum }) => Reference::Virtual {
                url: match location.parse_vcc() {
                    None => location.url().into(),
                    Some((name, path)) => match self.containers.get(name) {
                        Some(prefix) => format!("{}/{path}", prefix.strip_suffix('/').unwrap_or(prefix)).into(),
                        None => bail!(
                            Metadata,
                            "it refers to the virtual chunk container {name:?}, which is not configured"
                        ),
                    },
                },
                range: Some(checked_range(offset, length)?),
                precondition: checksum.map(|checksum| match checksum {
                    Checksum::ETag(tag) => Precondition::ETag(tag.0),
                    Checksum::LastModified(seconds) => {
                        Precondition::UnmodifiedSince(UNIX_EPOCH + Duration::from_secs(seconds.0.into()))
                    }
                }),
            },
            _ => bail!(Unsupported, "its chunk reference is of an unknown kind"),
        })
    }
}

impl Index for SnapshotIndex {
    fn find<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<Option<Reference>>> {
        async move {
            if let Some(prefix) = key.strip_suffix("zarr.json") {
                return Ok(self.nodes.get(prefix).map(|node| Reference::Inline(node.document.clone())));
            }
            let Some((node, position)) = find_chunk(&self.nodes, key) else { return Ok(None) };
            let payload = self.find_payload(node, ChunkIndices(position.into_vec())).await?;
            payload.map(|payload| self.reference(payload)).transpose()
        }
        .boxed()
    }

    fn folders(&self, prefix: &str) -> Vec<String> {
        folders_of(&self.nodes, prefix)
    }
}
