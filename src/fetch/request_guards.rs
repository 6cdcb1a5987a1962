//! Runs a request under the [`MetadataGuard`]s of its arrays, and decides when those check the metadata.
//!
//! A local array is checked once for each request. A remote one is checked only after a request that meets an absent
//! chunk, or a chunk that was written since the last check. If its metadata came from a copy, it is also checked
//! alongside its first request.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, future::join, stream};
use smallvec::SmallVec;

use super::{Source, guard::MetadataGuard};
use crate::error::Result;

/// The most arrays whose documents are opened at once.
const CHECKS_AT_ONCE: usize = 32;

/// The guarded arrays of one request.
pub struct Guards(SmallVec<[GuardedSource; 2]>);

struct GuardedSource {
    source: Arc<Source>,
    /// The array's count of absent objects before the request.
    absent_before: u64,
}

impl Guards {
    /// The guards for a request that reads these sources. The request must not have begun.
    pub fn of(sources: &[Arc<Source>]) -> Self {
        let guarded = |source: &Arc<Source>| {
            Some(GuardedSource { absent_before: source.guard.as_ref()?.absent_objects(), source: source.clone() })
        };
        Self(sources.iter().filter_map(guarded).collect())
    }

    /// Awaits the request's `execution`, and fails it if one of its arrays has vanished or was rewritten.
    pub async fn run(self, execution: impl Future<Output = Result<()>>) -> Result<()> {
        let (outcome, confirmed) = join(execution, self.confirm_copies()).await;
        confirmed.and(outcome)?;
        match &self.0[..] {
            [] => Ok(()),
            [only] => only.check().await,
            arrays => Box::pin(run_all(arrays.iter().map(GuardedSource::check).collect())).await,
        }
    }

    /// Compares the remote arrays whose metadata came from a copy with their own documents.
    async fn confirm_copies(&self) -> Result<()> {
        let is_due = |array: &&GuardedSource| array.is_remote() && array.guard().is_unconfirmed();
        let checks: Vec<_> =
            self.0.iter().filter(is_due).map(|array| array.guard().confirm(&array.source.location)).collect();
        if checks.is_empty() { Ok(()) } else { Box::pin(run_all(checks)).await }
    }
}

impl GuardedSource {
    fn guard(&self) -> &MetadataGuard {
        self.source.guard.as_ref().expect("only guarded sources are listed")
    }

    fn is_remote(&self) -> bool {
        self.source.location.store.profile().remote
    }

    async fn check(&self) -> Result<()> {
        let met_absence = self.guard().absent_objects() != self.absent_before;
        if met_absence || !self.is_remote() || self.guard().has_newer_object() {
            self.guard().check(&self.source.location, met_absence).await?;
        }
        Ok(())
    }
}

async fn run_all(checks: Vec<impl Future<Output = Result<()>>>) -> Result<()> {
    stream::iter(checks).buffer_unordered(CHECKS_AT_ONCE).try_collect().await
}
