//! Prepares a request for a GPU: it chooses the decode routes, sizes the slabs, and makes the executor.

use std::{
    iter::Peekable,
    mem,
    sync::{Arc, Mutex},
    time::Duration,
};

use super::{
    assemble::Destination,
    choose::choose,
    cufile::CuFileTransport,
    decoder::GpuDecoder,
    device::Gpu,
    executor::GpuExecutor,
    health::Feature,
    options::GpuOptions,
    request_state::RequestState,
    route::{self, DecodeRoute},
    schedule::Waves,
    sizes::slab_bytes,
};
use crate::{
    Tensor,
    error::{Error, Result, error},
    fetch::{ReadContext, Request, Target},
    memory::CudaBuffer,
    plan::{Plan, Planner},
    runtime::{blocking, named_wait},
};

/// A request whose first plan has been made, and has been used to choose the route of each source.
pub struct PreparedRequest {
    gpu: &'static Gpu,
    context: Arc<ReadContext>,
    /// The request without its reads, which the planner has taken.
    request: Request,
    options: GpuOptions,
    first_plan: Option<Plan>,
    later_plans: Peekable<Planner>,
    routes: Vec<DecodeRoute>,
}

impl PreparedRequest {
    /// Makes the first plan and chooses the routes. They may rely on features that have not been checked yet.
    pub fn new(
        gpu: &'static Gpu,
        context: Arc<ReadContext>,
        mut request: Request,
        options: GpuOptions,
    ) -> Result<Self> {
        let layouts = request.sources.iter().map(|source| source.layout.clone()).collect();
        let mut later_plans = Planner::new(layouts, mem::take(&mut request.reads)).peekable();
        let first_plan = later_plans.next();
        let routes = choose(gpu, &context, &request.sources, first_plan.as_ref(), options.decode)?;
        Ok(Self { gpu, context, request, options, first_plan, later_plans, routes })
    }

    /// A feature that the routes use and that has not been checked yet, if there is one.
    pub fn unchecked_feature(&self) -> Option<Feature> {
        let mut used = self.routes.iter().zip(&self.request.sources).flat_map(|(route, source)| {
            let chosen = route.on_gpu.then_some(route.decoder);
            chosen
                .into_iter()
                .chain(route.trial_decoder.map(Some))
                .flat_map(|decoder| route::features(&source.layout, decoder))
        });
        used.find(|&feature| self.gpu.health.outcome(feature).is_none())
    }

    /// Chooses the routes again, after a feature has turned out not to work.
    pub fn choose_again(&mut self) -> Result<()> {
        let Self { gpu, context, request, first_plan, options, .. } = self;
        self.routes = choose(gpu, context, &request.sources, first_plan.as_ref(), options.decode)?;
        Ok(())
    }

    /// Sends all the work to the GPU and all streams to `decoder`, even if that is unchecked. The self-check uses this.
    pub fn force(&mut self, decoder: Option<GpuDecoder>) {
        for route in &mut self.routes {
            route.on_gpu = true;
            route.decoder = decoder;
        }
    }

    /// Starts cuFile if it is needed, uploads the normalisation tables, and waits for memory. It returns the executor
    /// and the request's plans.
    ///
    /// # Safety
    ///
    /// The request must be [exclusive](Request#exclusive-writes), and the executor may be given only its gathers and
    /// the objects of these plans, each once.
    pub async unsafe fn into_executor(self) -> Result<(GpuExecutor, impl Iterator<Item = Plan> + Send)> {
        let Self { gpu, context, request, options, first_plan, mut later_plans, routes } = self;
        let Request { sources, outputs, targets, gathers, .. } = request;
        let name = sources
            .first()
            .map_or_else(|| format!("cuda:{}", gpu.context.ordinal()), |source| source.location.store.name().into());
        let with_location = |error: Error| error.at(&name, "");
        let is_one_plan = later_plans.peek().is_none();
        let slab_bytes = slab_bytes(&context, &sources, &routes, first_plan.as_ref(), &gathers, is_one_plan);
        let direct = named_wait(
            &name,
            "",
            "cuFile to start",
            CuFileTransport::choose(gpu.context, options.io, gpu.likely_direct),
        )
        .await
        .map_err(with_location)?;
        let (destinations, _normalisations) =
            named_wait(&name, "", "the GPU", destinations(gpu, &outputs, targets, options.timeout))
                .await
                .map_err(with_location)?;

        // A request that owns one slab can always make progress, so it never waits for memory while it holds
        // descriptors.
        let leases = Mutex::new(vec![context.budget.reserve(slab_bytes as u64).await]);
        let state = RequestState {
            gpu,
            context,
            name,
            outputs,
            destinations,
            gathers,
            routes: sources.iter().map(|source| source.id).zip(routes).collect(),
            sources,
            _normalisations,
            leases,
        };
        Ok((
            GpuExecutor::new(Waves::new(state, slab_bytes, options.timeout), direct),
            first_plan.into_iter().chain(later_plans),
        ))
    }
}

/// The destination of each target, and the normalisation tables that they point into. New tables are uploaded.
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
