//! Carries out sparse plans: loads their tiles, and copies or expands their rows into a batch.

use std::{ops::Range, sync::Arc};

use super::buffer::SparsePlan;
use crate::{
    DataType, Device, Tensor,
    cpu::SparseRows,
    error::{Result, bail},
    fetch::LocalStats,
    gpu::{self, Feature, PackedRows},
    loader::{batch::Csr, schema::Schema},
    pipeline::start_gpu_with,
    runtime::{Tasks, blocking},
};

/// One task writes about this many bytes of a batch.
const TASK_BYTES: usize = 2 << 20;

/// So many tiles of one plan are loaded at once for each thread, where storage is near and where it is remote.
const LOADS_PER_THREAD: usize = 2;
const REMOTE_LOADS_PER_THREAD: usize = 16;

/// The sparse variables of one device's part of a batch.
pub struct SparseShard {
    pub plans: Vec<SparsePlan>,
    /// The tensor of each field.
    pub outputs: Vec<Tensor>,
    pub device: Device,
}

impl SparseShard {
    /// Reads the rows. Dense ones go into their field's tensor, and each field that stays sparse is returned with the
    /// number of that tensor. It must be awaited within a job.
    ///
    /// # Safety
    ///
    /// Nothing else may use the planned rows of the outputs until this has ended.
    pub async unsafe fn fill(self, schema: &Schema) -> Result<Vec<(usize, Csr)>> {
        let Self { plans, outputs, device } = self;
        let mut matrices = Vec::new();
        for plan in plans.into_iter().map(Arc::new) {
            load_tiles(schema, &plan).await?;
            let output = &outputs[plan.output];
            let mut stats = LocalStats {
                bytes_delivered: dense_row_bytes(&plan) as u64 * plan.rows.len() as u64,
                ..LocalStats::default()
            };
            match (schema.outputs[plan.output].stays_sparse, device) {
                (true, _) => {
                    let mut packed = Vec::from(pack(schema, &plan, device).await?);
                    stats.bytes_delivered = bytes_of(&packed);
                    if let Device::Cuda(ordinal) = device {
                        stats.bytes_uploaded = stats.bytes_delivered;
                        packed = gpu::upload_pinned(ordinal, packed).await?;
                    }
                    let [indptr, indices, data] = packed.try_into().expect("three tensors were uploaded");
                    let shape = [plan.rows.len() as u64, plan.source.width.into()];
                    matrices.push((plan.output, Csr { data, indices, indptr, shape }));
                }
                (false, Device::Cuda(ordinal)) => {
                    let csr = pack(schema, &plan, device).await?;
                    let places: Vec<u64> = plan.rows.iter().map(|row| row.place).collect();
                    let places = pinned(schema, bytemuck::cast_slice(&places), DataType::UInt64).await?;
                    let background = match &plan.source.background {
                        Some(row) => Some(pinned(schema, row, output.dtype()).await?),
                        None => None,
                    };
                    stats.bytes_uploaded = bytes_of(csr.iter().chain([&places]).chain(&background));
                    let rows = PackedRows { places, csr, background, width: plan.source.width };
                    let timeout = schema.engine.settings.timeout;
                    let gpu = start_gpu_with(Feature::SparseRows, ordinal, timeout).await?;
                    // SAFETY: `SparseRows` keeps each row's columns distinct and within the width. A plan's rows lie
                    // apart within the output, and the caller promises that nothing else uses them.
                    unsafe { gpu::expand_rows(gpu, rows, output.clone()) }.await?;
                }
                // SAFETY: the caller promises that nothing else uses the rows.
                (false, _) => unsafe { expand_on_host(&plan, output) }.await?,
            }
            schema.gathered.add(stats);
        }
        Ok(matrices)
    }
}

fn bytes_of<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> u64 {
    tensors.into_iter().map(|tensor| tensor.nbytes() as u64).sum()
}

fn dense_row_bytes(plan: &SparsePlan) -> usize {
    plan.source.width as usize * plan.source.conversion.to.size()
}

async fn load_tiles(schema: &Schema, plan: &SparsePlan) -> Result<()> {
    let per_thread = if schema.has_high_latency { REMOTE_LOADS_PER_THREAD } else { LOADS_PER_THREAD };
    let most = per_thread * schema.engine.context().quota.threads();
    let mut tasks = Tasks::new();
    for tile in plan.tiles.iter().filter(|tile| tile.rows().is_none()) {
        tasks.drain_to(most).await?;
        let tile = tile.clone();
        tasks.spawn(async move { tile.load().await });
    }
    tasks.join().await
}

/// Returns the loaded tile of a plan's row, and the number of the row within it.
fn stored_row(plan: &SparsePlan, number: usize) -> (&SparseRows, usize) {
    let row = plan.rows[number];
    (plan.tiles[row.tile].rows().expect("the plan's tiles are loaded"), row.row)
}

/// Cuts a plan's rows, which have so many bytes in all, into a range for each task.
fn task_ranges(plan: &SparsePlan, bytes: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let count = plan.rows.len();
    let per_task = count.div_ceil(bytes.div_ceil(TASK_BYTES).max(1)).max(1);
    (0..count).step_by(per_task).map(move |start| start..count.min(start + per_task))
}

/// Writes a plan's rows into a dense tensor in host memory.
///
/// # Safety
///
/// Nothing else may use those rows meanwhile.
async unsafe fn expand_on_host(plan: &Arc<SparsePlan>, output: &Tensor) -> Result<()> {
    let row_bytes = dense_row_bytes(plan);
    let size = output.dtype().size();
    let mut tasks = Tasks::new();
    for numbers in task_ranges(plan, row_bytes * plan.rows.len()) {
        let plan = plan.clone();
        // SAFETY: nothing reads the rows while they are written.
        let region = unsafe { output.region() };
        tasks.compute(move || {
            for number in numbers {
                let (tile, row) = stored_row(&plan, number);
                // SAFETY: a plan's rows lie apart, and each belongs to one task.
                let dense = unsafe { region.part(plan.rows[number].place as usize * size, row_bytes) };
                tile.expand(row, plan.source.background.as_deref(), dense);
            }
            Ok(())
        });
    }
    tasks.join().await
}

/// Copies a plan's rows into the `indptr`, `indices` and `data` of one matrix, in host memory that suits the device.
async fn pack(schema: &Schema, plan: &Arc<SparsePlan>, device: Device) -> Result<[Tensor; 3]> {
    let mut starts = vec![0i32];
    for number in 0..plan.rows.len() {
        let (tile, row) = stored_row(plan, number);
        let Some(end) = starts[number].checked_add(tile.row(row).0.len() as i32) else {
            bail!(Limit, "a batch holds more than {} sparse values; give a smaller batch_size", i32::MAX);
        };
        starts.push(end);
    }
    let entries = starts[plan.rows.len()] as usize;
    let dtype = plan.source.conversion.to;
    let indptr = allocate(schema, device, starts.len(), DataType::Int32).await?;
    let indices = allocate(schema, device, entries, DataType::Int32).await?;
    let data = allocate(schema, device, entries, dtype).await?;
    // SAFETY: the tensor is new.
    unsafe { indptr.region().part(0, indptr.nbytes()).copy_from_slice(bytemuck::cast_slice(&starts)) };
    let mut tasks = Tasks::new();
    for numbers in task_ranges(plan, indices.nbytes() + data.nbytes()) {
        let plan = plan.clone();
        let mut start = starts[numbers.start] as usize;
        // SAFETY: the tensors are new, and are read only after the tasks have ended.
        let [indices, data] = [&indices, &data].map(|tensor| unsafe { tensor.region() });
        tasks.compute(move || {
            for (tile, row) in numbers.map(|number| stored_row(&plan, number)) {
                let (columns, values) = tile.row(row);
                // SAFETY: each row has entries of its own, and belongs to one task.
                unsafe {
                    indices.part(4 * start, 4 * columns.len()).copy_from_slice(bytemuck::cast_slice(columns));
                    data.part(dtype.size() * start, values.len()).copy_from_slice(values);
                }
                start += columns.len();
            }
            Ok(())
        });
    }
    tasks.join().await.map(|()| [indptr, indices, data])
}

/// Allocates a vector in host memory, which is pinned unless the batch is for the CPU.
async fn allocate(schema: &Schema, device: Device, len: usize, dtype: DataType) -> Result<Tensor> {
    let shape = vec![len as u64];
    if device == Device::Cpu {
        return Tensor::on_host(shape, dtype);
    }
    let engine = schema.engine.clone();
    blocking(move || engine.allocate(Device::Pinned, shape, dtype)).await?
}

/// Returns a copy of some bytes in pinned memory.
async fn pinned(schema: &Schema, bytes: &[u8], dtype: DataType) -> Result<Tensor> {
    let tensor = allocate(schema, Device::Pinned, bytes.len() / dtype.size(), dtype).await?;
    // SAFETY: the tensor is new.
    unsafe { tensor.region().part(0, bytes.len()).copy_from_slice(bytes) };
    Ok(tensor)
}
