//! Reads rows of a CSR matrix, which AnnData stores as the three arrays `indptr`, `indices` and `data`.

use std::{ops::Range, sync::Arc};

use super::{Binding, engine::Engine, hierarchy::StoredNode, join::Joined};
use crate::{
    DataType, Device, Tensor,
    cpu::{ColumnMap, SparseRows},
    error::{Result, bail, error},
    fetch::{Counters, Request},
    plan::{AxisSelection, Indices, Read},
};

/// The CSR matrix of one store.
pub struct CsrMatrix {
    /// The whole of `indptr` as `Int64`. It rises from 0, and stays within the other two arrays.
    starts: Tensor,
    indices: Joined,
    data: Joined,
    pub width: u32,
}

impl CsrMatrix {
    /// Reads and checks the `indptr` of a matrix of this shape. The work of all its reads adds to `counters`.
    pub fn open(
        engine: &Engine,
        [indptr, indices, data]: &[StoredNode; 3],
        [rows, width]: [u64; 2],
        counters: &Arc<Counters>,
    ) -> Result<Self> {
        let open = |node: &StoredNode, holds_positions: bool| {
            let array = Joined::alone(engine, node, counters.clone())?;
            if array.metadata.shape.len() != 1
                || array.dtype.is_time()
                || (holds_positions && !array.dtype.is_integer())
            {
                let cause = error!(
                    Metadata,
                    "a CSR matrix cannot have {} of shape {:?} here", array.dtype, array.metadata.shape
                );
                return Err(node.location.with_location(cause));
            }
            Ok(array)
        };
        let row_starts = open(indptr, true)?;
        let indices = open(indices, true)?;
        let data = open(data, false)?;
        let entries = indices.metadata.shape[0].min(data.metadata.shape[0]);
        let starts =
            read_starts(engine, &row_starts, rows, entries).map_err(|error| indptr.location.with_location(error))?;
        Ok(Self { starts, indices, data, width: width as u32 })
    }

    fn start(&self, row: u64) -> u64 {
        self.starts.as_slice::<i64>().expect("the starts were read as such")[row as usize] as u64
    }

    /// Returns how many values the matrix stores.
    pub fn entries(&self) -> u64 {
        self.start(self.starts.shape()[0] - 1)
    }

    /// Reads these ranges of rows in one request, so that a chunk is decoded once for all of them, and takes the
    /// columns that `map` selects, with values of `dtype`. It must be awaited within a job.
    pub async fn read(
        &self,
        engine: &Engine,
        rows: &[Range<u64>],
        map: Option<&ColumnMap>,
        dtype: DataType,
    ) -> Result<SparseRows> {
        let mut starts = vec![0];
        for row in rows.iter().cloned().flatten() {
            starts.push(starts[starts.len() - 1] + (self.start(row + 1) - self.start(row)) as usize);
        }
        let entries: Vec<_> = rows.iter().map(|rows| self.start(rows.start)..self.start(rows.end)).collect();
        // A negative index becomes a huge one, and is refused with those.
        let index_type = if self.indices.dtype.size() <= 4 { DataType::UInt32 } else { DataType::UInt64 };
        let mut request = Request::default();
        let columns = add_output(engine, &mut request, &self.indices, &entries, index_type)?;
        let values = add_output(engine, &mut request, &self.data, &entries, dtype)?;
        // SAFETY: the outputs are new, each element is written once, and they are looked at only afterwards.
        unsafe { engine.execute(request) }.await?;
        let rows = SparseRows::new(starts, columns, values, self.width, map);
        rows.map_err(|error| self.indices.parts[0].source.location.with_location(error))
    }
}

/// Reads the `indptr` of a matrix of so many rows, whose other arrays have so many entries.
fn read_starts(engine: &Engine, indptr: &Joined, rows: u64, entries: u64) -> Result<Tensor> {
    if indptr.metadata.shape != [rows + 1] {
        bail!(Metadata, "it has {} values, but the matrix has {rows} rows", indptr.metadata.shape[0]);
    }
    let mut request = Request::default();
    let tensor = add_output(engine, &mut request, indptr, std::slice::from_ref(&(0..rows + 1)), DataType::Int64)?;
    // SAFETY: the output is new, each element is written once, and it is looked at only afterwards.
    unsafe { engine.start(request, true) }.wait()?;
    let starts = tensor.as_slice::<i64>()?;
    if let Some(row) = starts.windows(2).position(|pair| pair[1] < pair[0]) {
        bail!(Corrupt, "it must rise, but falls from {} to {} at row {row}", starts[row], starts[row + 1]);
    }
    let last = starts[rows as usize];
    if starts[0] != 0 || last as u64 > entries {
        bail!(Corrupt, "it runs from {} to {last}, but the matrix's entries run from 0 to {entries}", starts[0]);
    }
    Ok(tensor)
}

/// Adds a new output to a request, into which these ranges of a one-dimensional array are read one after another.
fn add_output(
    engine: &Engine,
    request: &mut Request,
    array: &Joined,
    ranges: &[Range<u64>],
    dtype: DataType,
) -> Result<Tensor> {
    let mut binding = Binding::new(array, request.outputs.len(), dtype, None);
    let mut len = 0;
    for range in ranges.iter().filter(|range| !range.is_empty()) {
        let selection = AxisSelection::new(Indices::range(range.start, range.end - range.start, 1));
        binding.add(request, Read::dense([selection].into_iter().collect(), len as i64))?;
        len += range.end - range.start;
    }
    let output = engine.allocate(Device::Cpu, vec![len], dtype)?;
    request.outputs.push(output.clone());
    Ok(output)
}
