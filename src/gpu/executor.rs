//! Gives a request to the kernels of its device, or to the last resort where they do not work.

use std::sync::Arc;

use super::{
    device::Gpu,
    health::{Feature, Outcome},
    options::Options,
    setup::Prepared,
    staged,
};
use crate::{
    error::Result,
    fetch::{Context, Request},
    runtime::{blocking, named_wait},
};

/// Runs a request whose outputs are on the GPU of this ordinal. It must be awaited within a job.
///
/// # Safety
///
/// The request must be [exclusive](Request#exclusive-writes).
pub async unsafe fn execute(ordinal: u32, context: Arc<Context>, request: Request, options: Options) -> Result<()> {
    let gpu = match Gpu::started(ordinal) {
        Some(gpu) => gpu,
        None => {
            named_wait(
                &format!("cuda:{ordinal}"),
                "",
                "it to start",
                blocking(move || Gpu::start(ordinal, options.timeout)),
            )
            .await??
        }
    };
    if let Some(Outcome::Missing(cause) | Outcome::Failed(cause)) = gpu.health.outcome(Feature::Assembly) {
        // SAFETY: the caller promises that the request is exclusive.
        return unsafe { staged::execute(gpu, context, request, options, cause) }.await;
    }
    let _counted = gpu.count_request();
    let mut prepared = Prepared::new(gpu, context, request, options)?;
    while let Some(feature) = prepared.unchecked_feature() {
        let check = async {
            let _turn = gpu.checking.lock().await;
            blocking(move || gpu.check_once(feature, options.timeout)).await
        };
        if !matches!(named_wait(&format!("cuda:{ordinal}"), "", "its self-check", check).await??, Outcome::Passed) {
            prepared.choose_again()?;
        }
    }
    prepared.run().await
}
