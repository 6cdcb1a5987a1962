//! Runs a request from start to end.
//!
//! A request moves one way, and only this module calls each stage: [`crate::plan`] cuts it into chunks, [`crate::fetch`]
//! opens their objects and finds their pieces, and an executor, [`crate::cpu`] or [`crate::gpu`], reads, decodes and
//! assembles those. [`drive`] is that loop. The GPU's [`self_check`] and its [`fallback`] run whole requests through
//! the loop, so they live here too.

mod drive;
mod fallback;
mod self_check;
mod startup;
#[cfg(test)]
mod tests;
mod underway;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub use drive::{Executor, drive, plans};
use futures_util::FutureExt;
pub use startup::{long_check, start_gpu};

use crate::{
    error::{Result, bail},
    fetch::{Guards, ReadContext, Request},
    gpu::{CheckOutcome, Feature, Gpu, GpuOptions, PreparedRequest},
    runtime::{
        blocking, named_wait,
        trace::{self, Track},
    },
};

/// Runs a request on the executor for its outputs' device, and fails it if one of its arrays has changed meanwhile.
/// The future must be awaited within a job.
///
/// # Safety
///
/// The request must be [exclusive](Request#exclusive-writes).
pub unsafe fn run(
    context: Arc<ReadContext>,
    request: Request,
    options: GpuOptions,
) -> impl Future<Output = Result<()>> + Send {
    let start = Instant::now();
    let bytes = request.outputs.iter().map(|output| output.nbytes() as u64).sum();
    let guards = Guards::of(&request.sources);
    // SAFETY: the caller promises that the request is exclusive.
    let execution = unsafe {
        match request.gpu() {
            Some(ordinal) => check_and_run_on_gpu(ordinal, context, request, options).boxed().left_future(),
            None => drive::run_on_cpu(context, request).right_future(),
        }
    };
    guards.run(execution).inspect(move |_| _ = trace::record("request", Track::Overlapping, start, bytes))
}

/// Starts the GPU and checks the features that the request needs, unless that has been done, and runs the request.
///
/// # Safety
///
/// The request must be [exclusive](Request#exclusive-writes).
async unsafe fn check_and_run_on_gpu(
    ordinal: u32,
    context: Arc<ReadContext>,
    request: Request,
    options: GpuOptions,
) -> Result<()> {
    let name = format!("cuda:{ordinal}");
    let gpu = ensure_started(ordinal, options.timeout).await?;
    if let Some(CheckOutcome::Missing(cause) | CheckOutcome::Failed(cause)) = gpu.health.outcome(Feature::Assembly) {
        // SAFETY: the caller promises that the request is exclusive.
        return unsafe { fallback::run(&name, context, request, options, cause) }.await;
    }
    let _counted = gpu.count_request();
    let mut prepared = PreparedRequest::new(gpu, context, request, options)?;
    while let Some(feature) = prepared.unchecked_feature() {
        if !matches!(ensure_checked(gpu, feature, options.timeout).await?, CheckOutcome::Passed) {
            prepared.choose_again()?;
        }
    }
    // SAFETY: the caller promises that the request is exclusive.
    unsafe { drive::run_on_gpu(prepared) }.await
}

/// Starts a GPU for work that only this feature can do, and fails unless the feature passes its self-check.
pub async fn start_gpu_with(feature: Feature, ordinal: u32, timeout: Duration) -> Result<&'static Gpu> {
    let gpu = ensure_started(ordinal, timeout).await?;
    if let CheckOutcome::Missing(cause) | CheckOutcome::Failed(cause) = ensure_checked(gpu, feature, timeout).await? {
        bail!(Device, "{feature} does not work on cuda:{ordinal}: {cause}; see `zarrdirect doctor`");
    }
    Ok(gpu)
}

/// Starts a GPU on a blocking thread, unless it has been started.
async fn ensure_started(ordinal: u32, timeout: Duration) -> Result<&'static Gpu> {
    if let Some(gpu) = startup::started_gpu(ordinal) {
        return Ok(gpu);
    }
    named_wait(&format!("cuda:{ordinal}"), "", "it to start", blocking(move || start_gpu(ordinal, timeout))).await?
}

/// Checks a feature, unless it has been checked. Tasks wait their turn here, and not on the blocking threads, which the
/// check itself needs.
async fn ensure_checked(gpu: &'static Gpu, feature: Feature, timeout: Duration) -> Result<&'static CheckOutcome> {
    if let Some(outcome) = gpu.health.outcome(feature) {
        return Ok(outcome);
    }
    let check = async {
        let _turn = gpu.checking.lock().await;
        blocking(move || startup::check_once(gpu, feature, timeout)).await
    };
    named_wait(&format!("cuda:{}", gpu.context.ordinal()), "", "its self-check", check).await?
}
