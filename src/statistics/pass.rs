//! The pass over the data: it reads blocks on the thread pool, and summarises each where it was decoded.

use std::{collections::VecDeque, ops::Range};

use super::blocks::{Block, Taken, blocks};
use crate::{
    Array, DataType, Device,
    cpu::{Isa, Moments},
    error::Result,
    fetch::Request,
    plan::{Conversion, Unit, granularity, merged},
    runtime::JobHandle,
};

/// A chunk of more elements is read in parts. Each part of a chunk that decodes only as a whole decodes it again, so
/// such a chunk may be larger.
const MOST_ELEMENTS: u64 = 1 << 21;
const MOST_ELEMENTS_OF_WHOLE_CHUNK: u64 = 1 << 26;

/// So many blocks are under way for each thread, where storage is near and where it is slow to answer.
const BLOCKS_PER_THREAD: usize = 3;
const BLOCKS_PER_THREAD_FROM_AFAR: usize = 64;

/// Tables of results, and the blocks that are on their way into them.
#[derive(Default)]
pub struct Pass {
    tables: Vec<Vec<Moments>>,
    /// Blocks are merged in the order in which they began, so that the rounding does not depend on the threads.
    under_way: VecDeque<Started>,
    bytes_under_way: u64,
}

struct Started {
    job: JobHandle<Vec<Moments>>,
    table: usize,
    places: Vec<u64>,
    bytes: u64,
}

impl Pass {
    /// Adds a table of so many results, and gives its number.
    pub fn add_table(&mut self, results: usize) -> usize {
        self.tables.push(vec![Moments::EMPTY; results]);
        self.tables.len() - 1
    }

    /// Starts the reads of what is `taken` of an array, and waits for earlier ones as far as memory requires.
    pub fn read(&mut self, array: &Array, taken: &[Taken], table: usize) -> Result<()> {
        let context = array.engine.context();
        let is_far = array.joined.parts.iter().any(|part| part.source.location.store.profile().high_latency);
        let most_blocks =
            context.quota.threads() * if is_far { BLOCKS_PER_THREAD_FROM_AFAR } else { BLOCKS_PER_THREAD };
        let most_bytes = context.budget.bytes() / 2;
        let is_narrow = array.dtype() == DataType::Float32 || array.dtype().size() <= 2;
        let dtype = if is_narrow { DataType::Float32 } else { DataType::Float64 };
        for (store, part) in array.joined.parts.iter().enumerate() {
            let layout = &part.source.layout;
            let extent = |(axis, &length): (usize, &u64)| match axis == array.joined.axis {
                true => part.start..part.start + layout.shape[axis],
                false => 0..length,
            };
            let extents: Vec<Range<u64>> = array.shape().iter().enumerate().map(extent).collect();
            let (chunks, most_elements) = match granularity(&layout.codec).read {
                _ if array.is_sparse() => (vec![layout.chunk_shape()[0], array.shape()[1]], u64::MAX),
                Unit::Chunk => (layout.chunk_shape(), MOST_ELEMENTS_OF_WHOLE_CHUNK),
                Unit::Bytes | Unit::BloscBlock => (layout.chunk_shape(), MOST_ELEMENTS),
            };
            for block in blocks(taken, &extents, &chunks, most_elements) {
                let stored = array.sparse_parts().get(store).map_or(u64::MAX, |matrix| matrix.entries());
                let bytes =
                    block.elements().min(stored) * dtype.size() as u64 + block.results() * size_of::<Moments>() as u64;
                while self.under_way.len() >= most_blocks || self.bytes_under_way + bytes > most_bytes.max(bytes) {
                    self.merge_oldest()?;
                }
                let job = if array.is_sparse() {
                    start_sparse(array, store, &block, taken)?
                } else {
                    start(array, &block, dtype)?
                };
                self.under_way.push_back(Started { job, table, places: block.places(), bytes });
                self.bytes_under_way += bytes;
            }
        }
        Ok(())
    }

    /// Waits for all blocks, and gives the tables.
    pub fn finish(mut self) -> Result<Vec<Vec<Moments>>> {
        while !self.under_way.is_empty() {
            self.merge_oldest()?;
        }
        Ok(self.tables)
    }

    fn merge_oldest(&mut self) -> Result<()> {
        let Started { job, table, places, bytes } = self.under_way.pop_front().expect("a block is under way");
        let table = &mut self.tables[table];
        places.into_iter().zip(job.wait()?).for_each(|(place, moments)| table[place as usize].merge(&moments));
        self.bytes_under_way -= bytes;
        Ok(())
    }
}

/// Starts a job that reads a block and summarises it.
fn start(array: &Array, block: &Block, dtype: DataType) -> Result<JobHandle<Vec<Moments>>> {
    let engine = &array.engine;
    let mut request = Request::default();
    array.bind(0, dtype, None)?.add(&mut request, block.read())?;
    let values = engine.allocate(Device::Cpu, vec![block.elements()], dtype)?;
    request.outputs.push(values.clone());
    // SAFETY: the output is new, the one read writes each of its elements once, and it is looked at only afterwards.
    let reading = unsafe { engine.execute(request) };
    let is_by_rows = block.is_by_rows();
    let width = if is_by_rows { block.elements() / block.results() } else { block.results() } as usize;
    let work = async move {
        reading.await?;
        Ok(match (dtype, is_by_rows) {
            (DataType::Float32, true) => Moments::of_rows(Isa::best(), values.as_slice::<f32>()?, width),
            (DataType::Float32, false) => Moments::of_columns(Isa::best(), values.as_slice::<f32>()?, width),
            (_, true) => Moments::of_rows(Isa::best(), values.as_slice::<f64>()?, width),
            (_, false) => Moments::of_columns(Isa::best(), values.as_slice::<f64>()?, width),
        })
    };
    Ok(JobHandle::start_among_peers(&engine.context().quota, engine.settings.timeout, work))
}

/// Starts a job that reads a block of one store's sparse matrix, and summarises its stored values and its zeros.
fn start_sparse(array: &Array, store: usize, block: &Block, taken: &[Taken]) -> Result<JobHandle<Vec<Moments>>> {
    array.check_open()?;
    let first_row = array.joined.parts[store].start;
    let rows: Vec<u64> = block.positions(0).into_iter().map(|row| row - first_row).collect();
    let columns = block.positions(1);
    let map = array.sparse_columns(store, &columns)?;
    let column_stride = usize::from(taken[1].stride.is_some());
    let row_stride = taken[0].stride.map_or(0, |_| columns.len().pow(column_stride as u32));
    let each = block.elements() / block.results();
    let mut results = vec![Moments::EMPTY; block.results() as usize];
    let engine = &array.engine;
    let array = array.clone();
    let work = async move {
        let ranges = merged(rows.iter().map(|&row| row..row + 1), 0);
        let stored = array.sparse_parts()[store].read(&array.engine, &ranges, map.as_ref(), array.dtype()).await?;
        let stored = stored.converted(&Conversion::cast(array.dtype(), DataType::Float64), 0, 0)?;
        let mut left_out = vec![each; results.len()];
        // A row that is selected twice was read once.
        let numbers =
            rows.chunk_by(u64::eq).enumerate().flat_map(|(number, repeats)| repeats.iter().map(move |_| number));
        for (place, (columns, values)) in numbers.map(|number| stored.row(number)).enumerate() {
            for (&column, &value) in columns.iter().zip(values.as_chunks().0) {
                let result = place * row_stride + column as usize * column_stride;
                results[result].merge(&Moments::repeated(f64::from_ne_bytes(value), 1));
                left_out[result] -= 1;
            }
        }
        results.iter_mut().zip(left_out).for_each(|(result, zeros)| result.merge(&Moments::repeated(0.0, zeros)));
        Ok(results)
    };
    Ok(JobHandle::start_among_peers(&engine.context().quota, engine.settings.timeout, work))
}
