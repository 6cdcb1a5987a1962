//! Sets a request up on its device, and runs it there.

use std::{
    iter::Peekable,
    mem,
    sync::{Arc, Mutex},
    time::Duration,
};

use super::{
    assemble::Destination,
    choose::choose,
    decoder::Decoder,
    device::Gpu,
    direct::Direct,
    health::Feature,
    options::Options,
    pack::GpuExecutor,
    schedule::Waves,
    shared::Shared,
    sizes::slab_bytes,
    way::{self, DecodeRoute},
};
use crate::{
    Tensor,
    error::{Error, Result, error},
    fetch::{Context, Request, Target},
    memory::CudaBuffer,
    plan::{Plan, Planner},
    runtime::{blocking, named_wait},
};

/// A request with its first plan made, and with the way of each source chosen by that plan.
pub struct Prepared {
    gpu: &'static Gpu,
    context: Arc<Context>,
    /// Its reads have gone to the planner.
    request: Request,
    options: Options,
    first_plan: Option<Plan>,
    later_plans: Peekable<Planner>,
    ways: Vec<DecodeRoute>,
}

impl Prepared {
    /// The ways count on every feature that is not known to fail, checked or not.
    pub fn new(gpu: &'static Gpu, context: Arc<Context>, mut request: Request, options: Options) -> Result<Self> {
        let layouts = request.sources.iter().map(|source| source.layout.clone()).collect();
        let mut later_plans = Planner::new(layouts, mem::take(&mut request.reads)).peekable();
        let first_plan = later_plans.next();
        let ways = choose(gpu, &context, &request.sources, first_plan.as_ref(), options.decode)?;
        Ok(Self { gpu, context, request, options, first_plan, later_plans, ways })
    }

    /// A feature that the ways use, and that has not been checked yet.
    pub fn unchecked_feature(&self) -> Option<Feature> {
        let mut used = self.ways.iter().zip(&self.request.sources).flat_map(|(way, source)| {
            let chosen = way.on_gpu.then_some(way.decoder);
            chosen.into_iter().chain(way.contender.map(Some)).flat_map(|decoder| way::features(&source.layout, decoder))
        });
        used.find(|&feature| self.gpu.health.outcome(feature).is_none())
    }

    /// Chooses the ways again, once a feature has turned out not to work.
    pub fn choose_again(&mut self) -> Result<()> {
        let Self { gpu, context, request, first_plan, options, .. } = self;
        self.ways = choose(gpu, context, &request.sources, first_plan.as_ref(), options.decode)?;
        Ok(())
    }

    /// Gives the work to the GPU, and any streams to `decoder`, whatever is known of it. This is for the self-check.
    pub fn force(&mut self, decoder: Option<Decoder>) {
        for way in &mut self.ways {
            way.on_gpu = true;
            way.decoder = decoder;
        }
    }

    /// Starts cuFile if it is needed, uploads normalisation tables, and waits for memory. It gives the executor, and the
    /// plans whose objects that is to be given.
    ///
    /// # Safety
    ///
    /// The request must be [exclusive](Request#exclusive-writes), and the executor may be given only its gathers and
    /// the objects of these plans, each once.
    pub async unsafe fn into_executor(self) -> Result<(GpuExecutor, impl Iterator<Item = Plan> + Send)> {
        let Self { gpu, context, request, options, first_plan, mut later_plans, ways } = self;
        let Request { sources, outputs, targets, gathers, .. } = request;
        let name = sources
            .first()
            .map_or_else(|| format!("cuda:{}", gpu.context.ordinal()), |source| source.location.store.name().into());
        let with_location = |error: Error| error.at(&name, "");
        let is_one_plan = later_plans.peek().is_none();
        let slab_bytes = slab_bytes(&context, &sources, &ways, first_plan.as_ref(), &gathers, is_one_plan);
        let direct =
            named_wait(&name, "", "cuFile to start", Direct::choose(gpu.context, options.io, gpu.likely_direct))
                .await
                .map_err(with_location)?;
        let (destinations, _normalisations) =
            named_wait(&name, "", "the GPU", destinations(gpu, &outputs, targets, options.timeout))
                .await
                .map_err(with_location)?;

        // With one slab of its own a request can always go on, so it never waits for one while it holds descriptors.
        let leases = Mutex::new(vec![context.budget.reserve(slab_bytes as u64).await]);
        let shared = Shared {
            gpu,
            context,
            name,
            outputs,
            destinations,
            gathers,
            ways: sources.iter().map(|source| source.id).zip(ways).collect(),
            sources,
            _normalisations,
            leases,
        };
        Ok((GpuExecutor::new(Waves::new(shared, slab_bytes), direct), first_plan.into_iter().chain(later_plans)))
    }
}

async fn destinations(
    gpu: &'static Gpu,
    outputs: &[Tensor],
    targets: Vec<Target>,
    timeout: Duration,
) -> Result<(Vec<Destination>, Vec<Arc<CudaBuffer>>)> {
    let mut destinations = Vec::with_capacity(targets.len());
    let mut tables = Vec::new();
    for Target { output, conversion } in targets {
        let address = outputs[output].as_ptr() as u64;
        let dtype = conversion.normalised_in();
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
