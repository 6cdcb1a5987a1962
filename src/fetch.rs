//! Carries a request as far as both executors go together: opens each object, reads its shard indexes and Blosc
//! tables, and hands over its pieces.

mod context;
mod locate;
mod request;
mod stats;

use std::sync::Arc;

pub use context::{Context, Place};
pub use locate::Located;
pub use request::{Gather, Request, Source, Target};
pub use stats::{Counters, Stats, Tally};

use crate::{
    error::Result,
    io::Profile,
    plan::{Plan, Planner, Read},
    runtime::Tasks,
};

/// Objects under way at once: enough to fill the deepest queue, and few enough to take little memory.
const OBJECTS: usize = 512;

/// Reads, decodes and assembles the pieces of a request.
pub trait Executor: Send + Sync + 'static {
    /// The size up to which a Blosc frame is wanted as one piece, and not block by block.
    fn whole_frames(&self, profile: &Profile) -> u64;

    /// Does all that one object contributes to the outputs.
    fn execute(self: Arc<Self>, located: Located) -> impl Future<Output = Result<()>> + Send;
}

/// Plans `reads`, and gives each object that they touch to `executor`.
pub async fn run<E: Executor>(
    context: Arc<Context>,
    sources: Vec<Arc<Source>>,
    reads: Vec<Read>,
    executor: Arc<E>,
) -> Result<()> {
    let plans = Planner::new(sources.iter().map(|source| source.layout.clone()).collect(), reads);
    run_plans(context, sources, plans, executor).await
}

/// As [`run`], for an executor that has looked at the plans first.
pub async fn run_plans<E: Executor>(
    context: Arc<Context>,
    sources: Vec<Arc<Source>>,
    plans: impl Iterator<Item = Plan>,
    executor: Arc<E>,
) -> Result<()> {
    let mut tasks = Tasks::new();
    for plan in plans {
        let plan = Arc::new(plan);
        for (number, object) in plan.objects.iter().enumerate() {
            let (context, plan, executor) = (context.clone(), plan.clone(), executor.clone());
            let source = sources[object.source as usize].clone();
            tasks.spawn(async move {
                let whole_frames = executor.whole_frames(&source.location.store.profile());
                executor.execute(Located::new(&context, source, plan, number, whole_frames).await?).await
            });
            if tasks.len() >= OBJECTS {
                tasks.drain_to(OBJECTS * 3 / 4).await?;
            }
        }
        // An object keeps its whole plan alive, so those of earlier plans end before another is made.
        tasks.drain_to(plan.objects.len()).await?;
    }
    tasks.join().await
}
