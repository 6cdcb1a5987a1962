//! Sets a request up on its device, and runs it there.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use super::{
    assemble::Destination,
    decoder::Decoder,
    device::Gpu,
    direct::Direct,
    options::Options,
    pack::Packer,
    schedule::{Waves, slab_bytes},
    shared::Shared,
    ways,
};
use crate::{
    Tensor,
    error::{Error, Result, error},
    fetch::{self, Context, Request, Target},
    memory::CudaBuffer,
    plan::Planner,
    runtime::{blocking, watch},
};

/// Runs a request on a device that need not have been checked, with `lz4` as the LZ4 decoder.
pub(super) async fn run(
    gpu: &'static Gpu,
    context: Arc<Context>,
    request: Request,
    options: Options,
    lz4: Option<Decoder>,
) -> Result<()> {
    let Request { sources, outputs, targets, reads, gathers } = request;
    let name = sources
        .first()
        .map_or_else(|| format!("cuda:{}", gpu.context.ordinal()), |source| source.location.store.name().into());
    let blame = |error: Error| error.at(&name, "");
    let mut plans = Planner::new(sources.iter().map(|source| source.layout.clone()).collect(), reads).peekable();
    let first = plans.next();
    let ways = ways::choose(gpu, &context, &sources, first.as_ref(), options.decode)?;
    let slab_bytes = slab_bytes(&context, &sources, &ways, first.as_ref(), &gathers, plans.peek().is_none());
    let direct = watch(&name, "", "cuFile to start", Direct::choose(gpu.context, options.io, gpu.likely_direct))
        .await
        .map_err(blame)?;
    let (destinations, _normalisations) =
        watch(&name, "", "the GPU", destinations(gpu, &outputs, targets, options.timeout)).await.map_err(blame)?;

    // With one lease of its own a request can always go on, so it never waits for memory while it holds descriptors.
    let leases = Mutex::new(vec![context.waves.lease(slab_bytes as u64).await]);
    let shared = Shared {
        gpu,
        context: context.clone(),
        name,
        outputs,
        destinations,
        gathers,
        sources: sources.clone(),
        lz4,
        _normalisations,
        leases,
    };
    let packer = Arc::new(Packer::new(Waves::new(shared, slab_bytes), ways, direct));
    packer.add_gathers().await?;
    fetch::run_plans(context, sources, first.into_iter().chain(plans), packer.clone()).await?;
    packer.finish().await
}

async fn destinations(
    gpu: &'static Gpu,
    outputs: &[Tensor],
    targets: Vec<Target>,
    timeout: Duration,
) -> Result<(Vec<Destination>, Vec<Arc<CudaBuffer>>)> {
    let (mut destinations, mut tables) = (Vec::with_capacity(targets.len()), Vec::new());
    for Target { output, conversion } in targets {
        let (address, dtype) = (outputs[output].as_ptr() as u64, conversion.normalised_in());
        if !address.is_multiple_of(conversion.to.component().size() as u64) {
            return Err(error!(InvalidArgument, "`out` is not aligned for {}, as a GPU needs", conversion.to));
        }
        let mut normalisation = 0;
        if let Some(table) = conversion.normalise.clone() {
            let table = match gpu.normalisations.get(&table, dtype) {
                Some(known) => known,
                None => blocking(move || gpu.normalisations.upload(gpu.context, &table, dtype, timeout)).await??,
            };
            normalisation = table.address();
            tables.push(table);
        }
        destinations.push(Destination { address, conversion, normalisation });
    }
    Ok((destinations, tables))
}
