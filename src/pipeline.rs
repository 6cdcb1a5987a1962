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

use std::{sync::Arc, time::Instant};

pub use drive::{Executor, drive, plans};
use futures_util::FutureExt;
pub use startup::{long_check, start_gpu, start_gpu_with};

use crate::{
    error::Result,
    fetch::{Guards, ReadContext, Request},
    gpu::{CheckOutcome, Feature, GpuOptions, PreparedRequest},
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
    let gpu = match startup::started_gpu(ordinal) {
        Some(gpu) => gpu,
        None => named_wait(&name, "", "it to start", blocking(move || start_gpu(ordinal, options.timeout))).await??,
    };
    if let Some(CheckOutcome::Missing(cause) | CheckOutcome::Failed(cause)) = gpu.health.outcome(Feature::Assembly) {
        // SAFETY: the caller promises that the request is exclusive.
        return unsafe { fallback::run(&name, context, request, options, cause) }.await;
    }
    let _counted = gpu.count_request();
    let mut prepared = PreparedRequest::new(gpu, context, request, options)?;
    while let Some(feature) = prepared.unchecked_feature() {
        let check = async {
            let _turn = gpu.checking.lock().await;
            blocking(move || startup::check_once(gpu, feature, options.timeout)).await
        };
        if !matches!(named_wait(&name, "", "its self-check", check).await??, CheckOutcome::Passed) {
            prepared.choose_again()?;
        }
    }
    // SAFETY: the caller promises that the request is exclusive.
    unsafe { drive::run_on_gpu(prepared) }.await
}
