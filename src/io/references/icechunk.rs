//! [Icechunk](https://icechunk.io/en/stable/reference/spec/) repositories, of format versions 1 and 2.
//!
//! A branch or a tag names a snapshot, which holds the metadata of every node and lists each array's manifests. A
//! manifest maps chunks to inline bytes, to the repository's own chunk files, or to ranges of any URL. The
//! `icechunk-format` crate parses these files, and our own stores fetch them.

mod files;

mod snapshot;
mod versions;

mod session;

use std::sync::Arc;

pub use session::{Session, SessionNode, describe_session};
use snapshot::SnapshotIndex;

use super::{access::Access, scope::Scope, store::ReferenceStore};
use crate::{
    error::Result,
    io::{Store, location::Location},
};

/// Opens the repository at `location`, whose URL or path is `source`, and gives it with the id of its snapshot.
/// `version` is a branch, a tag or such an id. Gives `None` if there is no repository.
pub async fn open(
    location: &Location,
    source: &str,
    version: &str,
    access: &Arc<Access>,
) -> Result<Option<(Arc<dyn Store>, String)>> {
    let Some(found) = versions::find(location, version).await? else { return Ok(None) };
    let index = SnapshotIndex::read(location, &found.snapshot, found.containers).await?;
    let scope = Scope::of_stored(access, source, "")?.with_encoded_urls();
    let store = ReferenceStore::shared(location.to_string(), Arc::new(index), scope, Some(location.store.clone()));
    Ok(Some((store, found.snapshot.to_string())))
}
