//! Runs a request under the guards of its arrays, and decides when those look at the metadata.
//!
//! A local array is looked at once for each request. A remote one is looked at only for a request that meets an absent
//! chunk or one written since the last look, and beside its first request if its metadata is a copy.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, future::join, stream};
use smallvec::SmallVec;

use super::{Source, guard::MetadataGuard};
use crate::error::Result;

/// Arrays whose documents are opened at once.
const LOOKS_AT_ONCE: usize = 32;

/// The guarded arrays of one request.
pub struct Guards(SmallVec<[Guarded; 2]>);

struct Guarded {
    source: Arc<Source>,
    /// The array's count of absent objects before the request.
    absent_before: u64,
}

impl Guards {
    /// The guards for a request of these sources that has not begun.
    pub fn of(sources: &[Arc<Source>]) -> Self {
        let guarded = |source: &Arc<Source>| {
            Some(Guarded { absent_before: source.guard.as_ref()?.absent_objects(), source: source.clone() })
        };
        Self(sources.iter().filter_map(guarded).collect())
    }

    /// Awaits the request's `execution`, and fails it if one of its arrays has vanished or was rewritten.
    pub async fn run(self, execution: impl Future<Output = Result<()>>) -> Result<()> {
        let (outcome, confirmed) = join(execution, self.confirm_copies()).await;
        confirmed.and(outcome)?;
        match &self.0[..] {
            [] => Ok(()),
            [only] => only.look().await,
            arrays => Box::pin(all(arrays.iter().map(Guarded::look).collect())).await,
        }
    }

    async fn confirm_copies(&self) -> Result<()> {
        let is_due = |array: &&Guarded| array.is_remote() && array.guard().is_unconfirmed();
        let looks: Vec<_> =
            self.0.iter().filter(is_due).map(|array| array.guard().confirm(&array.source.location)).collect();
        if looks.is_empty() { Ok(()) } else { Box::pin(all(looks)).await }
    }
}

impl Guarded {
    fn guard(&self) -> &MetadataGuard {
        self.source.guard.as_ref().expect("only guarded sources are listed")
    }

    fn is_remote(&self) -> bool {
        self.source.location.store.profile().remote
    }

    async fn look(&self) -> Result<()> {
        let met_absence = self.guard().absent_objects() != self.absent_before;
        if met_absence || !self.is_remote() || self.guard().has_newer_object() {
            self.guard().look(&self.source.location, met_absence).await?;
        }
        Ok(())
    }
}

async fn all(looks: Vec<impl Future<Output = Result<()>>>) -> Result<()> {
    stream::iter(looks).buffer_unordered(LOOKS_AT_ONCE).try_collect().await
}
