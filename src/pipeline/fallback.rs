//! The fallback for a device on which the kernels do not run. The CPU does all the work, and the result is uploaded.

use std::sync::Arc;

use super::drive::run_on_cpu;
use crate::{
    Decode, Tensor,
    error::{Error, Result, bail},
    fetch::{ReadContext, Request},
    gpu::GpuOptions,
    runtime::{blocking, named_wait},
};

/// Runs a request on a device whose assemble kernel is unusable for `cause`.
///
/// # Safety
///
/// The request must be [exclusive](Request#exclusive-writes).
pub async unsafe fn run(
    name: &str,
    context: Arc<ReadContext>,
    mut request: Request,
    options: GpuOptions,
    cause: &Error,
) -> Result<()> {
    let written: u64 =
        request.reads.iter().map(|read| read.axes.iter().map(|axis| axis.indices.len()).product::<u64>()).sum();
    let is_whole = written == request.outputs.iter().map(|output| output.shape().iter().product::<u64>()).sum::<u64>();
    if options.decode == Decode::Gpu || !is_whole {
        bail!(Device, "this read needs the kernels, which do not work on {name}: {cause}; see `zarrdirect doctor`");
    }
    for source in &request.sources {
        source.counters.set_gpu_route(format!("CPU: the kernels do not work on {name}: {cause}"));
    }
    let on_host = |output: &Tensor| Tensor::on_host(output.shape().to_vec(), output.dtype());
    let staging = request.outputs.iter().map(on_host).collect::<Result<Vec<_>>>()?;
    let outputs = std::mem::replace(&mut request.outputs, staging.clone());
    // SAFETY: the caller promises that the request is exclusive, and the staging is new.
    unsafe { run_on_cpu(context, request) }.await?;
    let upload = move || {
        outputs.iter().zip(staging).try_for_each(|(output, host)| output.upload(host.as_bytes()?, options.timeout))
    };
    named_wait(name, "", "an upload", blocking(upload)).await?
}
