//! Carries a request as far as both executors go together: opens each object, reads its shard indexes and Blosc
//! tables, and hands over its pieces.

mod context;
pub mod documents;
mod guard;
mod guarded;
mod locate;
mod request;
mod stats;
mod underway;

use std::{ops::Range, sync::Arc};

pub use context::{Context, RangeKey};
pub use guard::{MetadataGuard, Provenance};
pub use guarded::Guards;
pub use locate::ObjectPieces;
pub use request::{Gather, Request, Source, Target};
pub use stats::{Counters, LocalStats, Stats};
use underway::{Underway, most_placements};

use crate::{
    error::Result,
    io::Profile,
    plan::{Plan, Planner, Read},
    runtime::Tasks,
};

/// A plan stays until its last object is over, so small ones hold little that is done or not yet begun.
const PLAN_PLACEMENTS: usize = 512;

/// The decoded bytes of a task's objects, where it has several. Opening one counts as so many.
const GROUP_BYTES: usize = 128 << 10;
const OBJECT_BYTES: usize = 8 << 10;

/// Reads, decodes and assembles the pieces of a request.
pub trait Executor: Send + Sync + 'static {
    /// The size up to which a Blosc frame is wanted as one piece, and not block by block.
    fn whole_frames(&self, profile: &Profile) -> u64;

    /// Whether reads may be waiting for storage at present, so that more should be under way.
    fn reads_wait(&self) -> bool {
        true
    }

    /// Does all that one object contributes to the outputs.
    fn execute(self: Arc<Self>, located: ObjectPieces) -> impl Future<Output = Result<()>> + Send;
}

/// Plans `reads`, and gives each object that they touch to `executor`.
pub async fn run<E: Executor>(
    context: Arc<Context>,
    sources: Vec<Arc<Source>>,
    reads: Vec<Read>,
    executor: Arc<E>,
) -> Result<()> {
    let planner = Planner::new(sources.iter().map(|source| source.layout.clone()).collect(), reads);
    run_plans(context, sources, planner.in_plans_of(PLAN_PLACEMENTS), executor).await
}

/// As [`run`], for an executor that has looked at the plans first.
pub async fn run_plans<E: Executor>(
    context: Arc<Context>,
    sources: Vec<Arc<Source>>,
    plans: impl Iterator<Item = Plan>,
    executor: Arc<E>,
) -> Result<()> {
    let is_remote = sources.iter().any(|source| source.location.store.profile().remote);
    let mut tasks = Tasks::new();
    let shared = Arc::new((context, sources, executor));
    let mut underway = Underway::default();
    for plan in plans {
        let plan = Arc::new(plan);
        for group in groups(&plan) {
            let (context, _, executor) = &*shared;
            let most = most_placements(context.quota.threads(), is_remote || executor.reads_wait());
            let left = underway.add(group.len(), plan.placements_of(&group), most);
            let shared = shared.clone();
            let plan = plan.clone();
            tasks.spawn(async move {
                let mut waiting = Tasks::new();
                for number in group.clone() {
                    let shared = shared.clone();
                    let plan = plan.clone();
                    let object = async move {
                        let (context, sources, executor) = &*shared;
                        let source = &sources[plan.objects[number].source as usize];
                        let whole_frames = executor.whole_frames(&source.location.store.profile());
                        let work = async {
                            let located =
                                ObjectPieces::new(context, source.clone(), plan, number, whole_frames).await?;
                            executor.clone().execute(located).await
                        };
                        match (work.await, &source.guard) {
                            (Err(error), Some(guard)) => Err(Box::pin(guard.explain(&source.location, error)).await),
                            (outcome, _) => outcome,
                        }
                    };
                    if number + 1 < group.end { waiting.begin(object).await? } else { object.await? }
                }
                waiting.join().await
            });
            tasks.drain_to(left).await?;
        }
    }
    tasks.join().await
}

/// The objects of each task. Opening a small one costs less than a task does, so those go together.
fn groups(plan: &Plan) -> impl Iterator<Item = Range<usize>> + Send {
    let mut next = 0;
    std::iter::from_fn(move || {
        let first = next;
        let mut bytes = 0;
        while let Some(object) = plan.objects.get(next) {
            bytes += plan.chunks[object.chunks.clone()].iter().map(|chunk| chunk.bytes).sum::<usize>() + OBJECT_BYTES;
            if bytes > GROUP_BYTES && next > first {
                break;
            }
            next += 1;
        }
        (next > first).then_some(first..next)
    })
}
