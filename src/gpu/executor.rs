//! Gives a request to the kernels of its device, or to the last resort where they do not work.

use std::sync::Arc;

use super::{
    device::Gpu,
    health::{Feature, Outcome},
    options::Options,
    setup, staged,
};
use crate::{
    error::Result,
    fetch::{Context, Request},
    runtime::{blocking, watch},
};

/// Runs a request whose outputs are on the GPU of this ordinal. It must be awaited within a job.
pub async fn execute(ordinal: u32, context: Arc<Context>, request: Request, options: Options) -> Result<()> {
    let gpu = match Gpu::started(ordinal) {
        Some(gpu) => gpu,
        None => {
            watch(&format!("cuda:{ordinal}"), "", "it to start", blocking(move || Gpu::start(ordinal, options.timeout)))
                .await??
        }
    };
    match gpu.health().outcome(Feature::Assembly) {
        Outcome::Passed => setup::run(gpu, context, request, options, None).await,
        Outcome::Missing(cause) | Outcome::Failed(cause) => {
            staged::execute(gpu, context, request, options, cause).await
        }
    }
}
