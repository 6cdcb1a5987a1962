//! Reads a live session of Icechunk's Python package from the state that it pickles.
//!
//! That state is MessagePack, and is the only place that has the repository's location, the credentials, and the
//! checksums of uncommitted virtual chunks. Its layout is not specified, so whatever differs from the known one is
//! declined, and the Python package then reads the session through its own store.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use bytes::Bytes;
use icechunk_format::{NodeId, SnapshotId};
use serde::{Deserialize, de::IgnoredAny as Unused};
use serde_json::{Value, json};

use super::{
    super::{
        access::{Access, Endpoint},
        scope::Scope,
        store::ReferenceStore,
    },
    snapshot::{ChunkChanges, SnapshotIndex, SnapshotNode, prefix_of},
};
use crate::{
    error::{Result, error},
    io::{Store, location::Location},
};

/// A session's state: its storage, its virtual chunk resolver, its snapshot and its changes, among other fields.
#[derive(Deserialize)]
struct SessionState(Unused, Unused, Value, Unused, Value, Unused, Unused, SnapshotId, ChangeSet, Unused);

#[derive(Deserialize)]
enum ChangeSet {
    Edit(Edits),
    /// A session that moves nodes changes no chunk.
    Rearrange(Unused),
}

#[derive(Deserialize)]
struct Edits(Unused, Unused, Unused, Unused, ChunkChanges, Unused, Unused, Unused, Unused, Unused);

impl SessionState {
    fn parse(bytes: &[u8]) -> Option<Self> {
        rmp_serde::from_slice(bytes).ok()
    }

    fn into_changes(self) -> ChunkChanges {
        match self.8 {
            ChangeSet::Edit(edits) => edits.4,
            ChangeSet::Rearrange(_) => ChunkChanges::new(),
        }
    }
}

/// Describes a session's state as JSON, if its layout is the known one: its `storage`, its `resolver`, and the id of
/// its `snapshot` and the count of its `changed_chunks`, by which the caller checks that it was understood.
pub fn describe_session(state: &[u8]) -> Option<String> {
    let state = SessionState::parse(state)?;
    let mut description = json!({ "storage": state.2, "resolver": state.4, "snapshot": state.7.to_string() });
    description["changed_chunks"] = state.into_changes().values().map(HashMap::len).sum::<usize>().into();
    Some(description.to_string())
}

/// A node as a session with uncommitted changes has it.
#[derive(Clone)]
pub struct SessionNode {
    /// Its absolute path.
    pub path: String,
    /// The id that it keeps when it is moved or updated.
    pub id: String,
    /// Its `zarr.json`.
    pub document: Vec<u8>,
}

/// An Icechunk session as it was at one moment.
#[derive(Clone)]
pub struct Session {
    /// The state that the session pickles.
    pub state: Vec<u8>,
    /// Where the repository is.
    pub repository: Endpoint,
    /// The virtual chunk containers that the session is authorised for.
    pub authorised: Vec<Endpoint>,
    /// The URL prefix of each named container.
    pub containers: BTreeMap<String, String>,
    /// All nodes, if they may differ from those of the snapshot.
    pub nodes: Option<Vec<SessionNode>>,
}

impl Session {
    /// Opens the session, whose repository is at `location`.
    pub(crate) async fn open(self, location: &Location, access: &Arc<Access>) -> Result<Arc<dyn Store>> {
        let unknown = || error!(InvalidArgument, "the state of the Icechunk session has an unknown layout");
        let state = SessionState::parse(&self.state).ok_or_else(unknown)?;
        let mut index = SnapshotIndex::read(location, &state.7, self.containers).await?;
        index.changes = state.into_changes();
        if let Some(nodes) = self.nodes {
            let committed = std::mem::take(&mut index.nodes).into_values();
            let mut manifests: HashMap<_, _> = committed.map(|node| (node.id, node.manifests)).collect();
            for SessionNode { path, id, document } in nodes {
                let id = NodeId::try_from(id.as_str()).map_err(|_| unknown())?;
                let manifests = manifests.remove(&id).unwrap_or_default();
                index.nodes.insert(prefix_of(&path), SnapshotNode { id, document: Bytes::from(document), manifests });
            }
        }
        let scope = Scope::of_endpoints(access, &self.authorised, true)?.with_encoded_urls();
        Ok(ReferenceStore::shared(location.to_string(), Arc::new(index), scope, Some(location.store.clone())))
    }
}
