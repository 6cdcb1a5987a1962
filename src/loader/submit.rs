//! Carries out batch plans: allocates their tensors, turns them into requests, and starts the jobs that run those.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::{try_join, try_join_all};

use super::{
    Batch,
    buffer::{LoadJob, ShuffleBuffer},
    order::Cursor,
    planner::{DirectRead, ShardPlan, TileGather},
    sample::Sample,
    sampler::BatchSpec,
    schema::Schema,
    sparse::{SparsePlan, SparseShard},
};
use crate::{
    Device, Tensor,
    error::Result,
    fetch::{Gather, Request, Target},
    plan::{Conversion, Placement},
    runtime::JobHandle,
};

/// A bundle of up to this size is made by one thread, since sharing it would cost the threads more than the caller gains.
const SMALL_BUNDLE_BYTES: u64 = 2 << 20;

/// A device that batches go to.
pub struct BatchDevice {
    pub device: Device,
    /// For each field that can be padded, a tensor on the device whose one element is the field's `outside` value.
    outside: Vec<Option<Tensor>>,
}

impl BatchDevice {
    /// Copies the fields' `outside` values to the device, and waits for that.
    pub fn upload(schema: &Schema, device: Device) -> Result<Self> {
        let tensors = schema.outputs.iter().map(|output| {
            let Some(value) = &output.outside else { return Ok(None) };
            let bytes = &value[..output.dtype.size()];
            let Device::Cuda(_) = device else { return Tensor::from_bytes(bytes, vec![1], output.dtype).map(Some) };
            let tensor = schema.engine.allocate(device, vec![1], output.dtype)?;
            tensor.upload(bytes, schema.engine.settings.timeout).map(|()| Some(tensor))
        });
        Ok(Self { device, outside: tensors.collect::<Result<_>>()? })
    }

    /// The request that carries out a shard's plan, with new tensors as its outputs. On the CPU, they have the memory
    /// of at least `room` samples. A plan with gathers needs the `buffer`.
    fn request(
        &self,
        schema: &Schema,
        plan: ShardPlan,
        buffer: Option<&ShuffleBuffer>,
        room: usize,
    ) -> Result<Request> {
        let mut request = Request { outputs: schema.allocate(self.device, plan.samples, room)?, ..Request::default() };
        let gather =
            |input: &Tensor, placements| Gather { input: input.clone(), placements, counters: schema.gathered.clone() };

        // The gathers' targets come first, since the plan has numbered them from 0.
        for TileGather { cache, variable, format, placements } in plan.gathers {
            let (format, arena) = buffer.expect("only a planner with a buffer plans gathers").arena(cache, format);
            let output = schema.variables[variable].output;
            let conversion = if format.is_final {
                Conversion::cast(format.dtype, format.dtype)
            } else {
                schema.outputs[output].conversion(format.dtype)
            };
            request.targets.push(Target { output, conversion });
            request.gathers.push(gather(arena, placements));
        }
        for (output, value) in self.outside.iter().enumerate().filter(|_| !plan.fills.is_empty()) {
            let Some(value) = value else { continue };
            let target = request.targets.len() as u32;
            let fills = plan.fills.iter().filter(|fill| fill.target as usize == output);
            request.targets.push(Target { output, conversion: Conversion::cast(value.dtype(), value.dtype()) });
            request.gathers.push(gather(value, fills.map(|fill| Placement { target, ..fill.clone() }).collect()));
        }
        request.reads.reserve(plan.reads.len());
        let mut reads = plan.reads.into_iter().peekable();
        while let Some(&DirectRead { variable, source_index, .. }) = reads.peek() {
            let output = schema.variables[variable].output;
            let mut binding = schema.outputs[output].bind(&schema.arrays[variable][source_index], output)?;
            while let Some(next) = reads.next_if(|next| (next.variable, next.source_index) == (variable, source_index))
            {
                binding.add(&mut request, next.read)?;
            }
        }
        Ok(request)
    }

    /// Reads these samples straight from storage, and waits for them.
    pub fn read(&self, schema: &Arc<Schema>, samples: &[Sample]) -> Result<Batch> {
        let request = self.request(schema, ShardPlan::direct(&schema.variables, samples), None, 0)?;
        // SAFETY: a plan writes each element of the new outputs once, and nothing writes to the `outside` values.
        let tensors = unsafe { schema.engine.start(request, true) }.wait()?;
        let batch = Batch::new(schema.names.clone(), samples.len(), vec![tensors.clone()], schema.positions(samples)?);
        if schema.sparse.is_empty() {
            return Ok(batch);
        }
        let sparse = SparseShard { plans: SparsePlan::direct(schema, samples), outputs: tensors, device: self.device };
        let shared = schema.clone();
        // SAFETY: the outputs are new, and are handed out only once the job has ended.
        let work = async move { unsafe { sparse.fill(&shared) }.await };
        let job = JobHandle::start(&schema.engine.context().quota, schema.engine.settings.timeout, work);
        Ok(batch.with_matrices([job.wait()?]))
    }
}

/// Consecutive batches that are to be filled by one request for each device.
#[derive(Default)]
pub struct Bundle {
    /// Each batch, with its tensors on each device.
    batches: Vec<(BatchSpec, Vec<Vec<Tensor>>)>,
    /// For each device, a request for each batch.
    requests: Vec<Vec<Request>>,
    /// For each batch and then each device, the sparse variables. The list is empty if there are none.
    sparse: Vec<SparseShard>,
    pub loads: Vec<AwaitedLoad>,
}

/// A load that a bundle gathers from.
pub struct AwaitedLoad {
    pub load: Arc<LoadJob>,
    /// Whether the bundle needs every tile of the load, so that an error of the load is the bundle's own.
    pub is_wholly_needed: bool,
}

/// A bundle that is under way.
pub struct RunningBundle {
    pub batches: usize,
    /// The job waits for these loads, and never ends if one of them fails.
    pub loads: Vec<AwaitedLoad>,
    pub job: JobHandle<FinishedBundle>,
}

/// What a bundle's job gives.
pub struct FinishedBundle {
    /// Each batch, with the cursor after it.
    pub batches: Vec<(Batch, Cursor)>,
    /// The time from the job's start to its end.
    pub took: Duration,
}

impl Bundle {
    /// How many batches the bundle has.
    pub fn len(&self) -> usize {
        self.batches.len()
    }

    /// Allocates a batch's tensors, and adds its requests. On the CPU, each shard has the memory of `room` samples.
    pub fn add(
        &mut self,
        schema: &Schema,
        batch: BatchSpec,
        shards: Vec<(ShardPlan, Vec<SparsePlan>)>,
        destinations: &[BatchDevice],
        buffer: &ShuffleBuffer,
        room: usize,
    ) -> Result<()> {
        let mut tensors = Vec::with_capacity(shards.len());
        self.requests.resize_with(shards.len(), Vec::new);
        for (((plan, sparse), destination), requests) in shards.into_iter().zip(destinations).zip(&mut self.requests) {
            let request = destination.request(schema, plan, Some(buffer), room)?;
            tensors.push(request.outputs.clone());
            if !sparse.is_empty() {
                self.sparse.push(SparseShard {
                    plans: sparse,
                    outputs: request.outputs.clone(),
                    device: destination.device,
                });
            }
            requests.push(request);
        }
        self.batches.push((batch, tensors));
        Ok(())
    }

    /// Starts the job that runs the requests once the loads have succeeded.
    ///
    /// # Safety
    ///
    /// The bundle's loads must be all that still write to the slots that it gathers from. No other load of those slots
    /// may start before the job has ended or been dropped.
    pub unsafe fn start(self, schema: &Arc<Schema>) -> Result<RunningBundle> {
        let Self { batches, requests, sparse, loads } = self;
        let engine = &schema.engine;
        let started = Instant::now();
        let count = batches.len();
        let samples: usize = batches.iter().map(|(batch, _)| batch.samples.len()).sum();
        let bytes = schema.sample_bytes().saturating_mul(samples as u64);
        // SAFETY: a plan writes each element of its new outputs once. The gathers run after the loads of their slots,
        // and the caller starts no other.
        let execute = |requests| unsafe { engine.execute(Request::merged(requests)) };
        let executions: Vec<_> = requests.into_iter().map(execute).collect();
        let filled: Vec<_> = loads.iter().map(|awaited| awaited.load.filled()).collect();
        let schema = schema.clone();
        let work = async move {
            let dense = async {
                // The youngest load tends to end last, so starting there suspends about once.
                for filled in filled.into_iter().rev() {
                    filled.await;
                }
                try_join_all(executions).await
            };
            // SAFETY: the outputs are new, and no request writes the rows of a sparse variable.
            let sparse = try_join_all(sparse.into_iter().map(|shard| unsafe { shard.fill(&schema) }));
            let mut matrices = try_join(dense, sparse).await?.1.into_iter();
            let batches = batches.into_iter().map(|(BatchSpec { samples, cursor, .. }, tensors)| {
                let matrices = matrices.by_ref().take(tensors.len());
                let batch = Batch::new(schema.names.clone(), samples.len(), tensors, schema.positions(&samples)?);
                Ok((batch.with_matrices(matrices), cursor))
            });
            Ok(FinishedBundle { batches: batches.collect::<Result<_>>()?, took: started.elapsed() })
        };
        let quota = &engine.context().quota;
        let timeout = engine.settings.timeout;
        let job = match bytes {
            ..=SMALL_BUNDLE_BYTES => JobHandle::start_among_peers(quota, timeout, work),
            _ => JobHandle::start(quota, timeout, work),
        };
        // Dropping a borrowing job waits for its running gathers, after which a restarted loader may reuse their slots.
        Ok(RunningBundle { batches: count, loads, job: job.borrowing(true) })
    }
}
