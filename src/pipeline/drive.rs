//! The loop that takes each object of a request's plans through `fetch` and then through an executor.

use std::sync::Arc;

use smallvec::SmallVec;

use super::underway::{TaskWindow, most_placements};
use crate::{
    cpu::CpuExecutor,
    error::Result,
    fetch::{self, ObjectPieces, Opening, ReadContext, Request, Source},
    gpu::{GpuExecutor, PreparedRequest},
    io::Profile,
    plan::{Plan, Planner, Read},
    runtime::Tasks,
};

/// The placements of one plan. A plan is kept until its last object is done, so small plans save memory.
const PLAN_PLACEMENTS: usize = 512;

/// Small objects share a task until they decode to this many bytes, since opening one costs less than a task does.
const TASK_BYTES: usize = 128 << 10;

/// Opening an object costs about as much as decoding this many bytes.
const OPENING_BYTES: usize = 8 << 10;

/// The last stage of a request, which reads, decodes and assembles the pieces that `fetch` has found.
pub trait Executor: Send + Sync + 'static {
    /// The size up to which a Blosc frame should be one piece, and not a piece for each block.
    fn whole_frames(&self, profile: &Profile) -> u64 {
        profile.whole_frames
    }

    /// Whether reads may be waiting for storage at present, so that more objects should be under way.
    fn reads_wait(&self, _context: &ReadContext) -> bool {
        true
    }

    /// Does all that one object contributes to the outputs.
    fn execute(self: Arc<Self>, object: ObjectPieces) -> impl Future<Output = Result<()>> + Send;
}

impl Executor for CpuExecutor {
    fn reads_wait(&self, context: &ReadContext) -> bool {
        context.quota.is_cold()
    }

    fn execute(self: Arc<Self>, object: ObjectPieces) -> impl Future<Output = Result<()>> + Send {
        self.run_object(object)
    }
}

impl Executor for GpuExecutor {
    fn whole_frames(&self, profile: &Profile) -> u64 {
        // The host must know where a frame's blocks are, and it never sees what cuFile reads.
        if self.requires_cufile() && !profile.remote { 0 } else { profile.whole_frames }
    }

    async fn execute(self: Arc<Self>, object: ObjectPieces) -> Result<()> {
        self.start_object(object).await
    }
}

/// Runs a request whose outputs are in host memory.
///
/// # Safety
///
/// The request must be [exclusive](Request#exclusive-writes).
pub async unsafe fn run_on_cpu(context: Arc<ReadContext>, request: Request) -> Result<()> {
    let Request { sources, outputs, targets, reads, gathers } = request;
    // SAFETY: the caller promises that the request is exclusive, and the executor gets only its reads and gathers.
    let executor = Arc::new(unsafe { CpuExecutor::new(context.clone(), &outputs, &targets) });
    let gathering = executor.start_gathers(gathers)?;
    let plans = plans(&sources, reads);
    drive(context, sources, plans, executor).await?;
    gathering.join().await
}

/// Runs a request whose outputs are on a GPU.
///
/// # Safety
///
/// The request must be [exclusive](Request#exclusive-writes).
pub async unsafe fn run_on_gpu(prepared: PreparedRequest) -> Result<()> {
    // SAFETY: the caller promises that the request is exclusive, and the executor gets only its plans.
    let (executor, plans) = unsafe { prepared.into_executor() }.await?;
    let executor = Arc::new(executor);
    executor.add_gathers().await?;
    drive(executor.context().clone(), executor.sources().to_vec(), plans, executor.clone()).await?;
    executor.finish().await
}

/// The plans for `reads`, which are made one at a time as [`drive`] asks for them.
pub fn plans(sources: &[Arc<Source>], reads: Vec<Read>) -> Planner {
    Planner::new(sources.iter().map(|source| source.layout.clone()).collect(), reads).in_plans_of(PLAN_PLACEMENTS)
}

/// Opens each object of the plans and gives its pieces to `executor`. The future must be awaited within a job.
///
/// One task both opens and executes an object, so its index and its descriptor stay on one thread.
pub async fn drive<E: Executor>(
    context: Arc<ReadContext>,
    sources: Vec<Arc<Source>>,
    plans: impl Iterator<Item = Plan>,
    executor: Arc<E>,
) -> Result<()> {
    let is_slow = sources.iter().any(|source| source.location.store.profile().high_latency);
    let stages = Arc::new(Stages { context, sources, executor });
    let Stages { context, sources, executor } = &*stages;
    let mut tasks = Tasks::new();
    let mut underway = TaskWindow::default();
    for plan in plans {
        let plan = Arc::new(plan);
        let mut openings = fetch::openings(sources, &plan).await?.into_iter().peekable();
        while let Some(first) = openings.next() {
            let cost = |opening: &Opening| opening.decoded_bytes(&plan) + OPENING_BYTES;
            let mut bytes = cost(&first);
            let mut group: SmallVec<[Opening; 1]> = SmallVec::from_buf([first]);
            while let Some(opening) = openings.next_if(|opening| bytes + cost(opening) <= TASK_BYTES) {
                bytes += cost(&opening);
                group.push(opening);
            }
            let placements = group.iter().map(|opening| opening.placements(&plan)).sum();
            let limit = most_placements(context.quota.threads(), is_slow || executor.reads_wait(context));
            let may_remain = underway.add(group.len(), placements, limit);
            tasks.spawn(stages.clone().run_group(plan.clone(), group));
            tasks.drain_to(may_remain).await?;
        }
    }
    tasks.join().await
}

/// What all the tasks of one request share.
struct Stages<E> {
    context: Arc<ReadContext>,
    sources: Vec<Arc<Source>>,
    executor: Arc<E>,
}

impl<E: Executor> Stages<E> {
    /// Runs objects one after another. One that must wait becomes a task of its own, and the next begins.
    async fn run_group(self: Arc<Self>, plan: Arc<Plan>, mut group: SmallVec<[Opening; 1]>) -> Result<()> {
        let last = group.pop().expect("no group is empty");
        let mut waiting = Tasks::new();
        for opening in group {
            waiting.begin(self.clone().run_object(plan.clone(), opening)).await?;
        }
        self.run_object(plan, last).await?;
        waiting.join().await
    }

    async fn run_object(self: Arc<Self>, plan: Arc<Plan>, opening: Opening) -> Result<()> {
        let source = &self.sources[opening.source(&plan)];
        let whole_frames = self.executor.whole_frames(&source.location.store.profile());
        let work = async {
            let object = ObjectPieces::open(&self.context, source.clone(), plan, opening, whole_frames).await?;
            self.executor.clone().execute(object).await
        };
        match (work.await, &source.guard) {
            (Err(error), Some(guard)) => Err(Box::pin(guard.explain(&source.location, error)).await),
            (outcome, _) => outcome,
        }
    }
}
