//! Rows of a sparse matrix in CSR form: checking them, selecting their columns, converting and expanding them.

use std::ops::Range;

use super::{
    Isa,
    convert::{Converter, STRIP, StatsEntries, Strip},
};
use crate::{
    DataType, Tensor,
    error::{Result, bail},
    memory::Buffer,
    plan::Conversion,
};

/// Some rows in canonical form: the columns of each row rise, and are less than the width. Only [`Self::new`] makes
/// one, so code that scatters by these columns stays in bounds.
pub struct SparseRows {
    /// Row `i` has the entries from `starts[i]` to `starts[i + 1]`.
    starts: Vec<usize>,
    columns: Tensor,
    values: Tensor,
}

/// Where each stored column of a matrix goes in the output. A column may go nowhere, or to several places.
pub struct ColumnMap {
    /// Stored column `i` goes to the `targets` from `starts[i]` to `starts[i + 1]`.
    starts: Vec<u32>,
    targets: Vec<u32>,
}

impl ColumnMap {
    /// Returns the map that gives these `selected` columns of `width`, or `None` if that is all of them in their order.
    pub fn new(selected: &[u64], width: u64) -> Option<Self> {
        if selected.iter().copied().eq(0..width) {
            return None;
        }
        let mut targets: Vec<u32> = (0..selected.len() as u32).collect();
        targets.sort_by_key(|&target| selected[target as usize]);
        let start = |column| targets.partition_point(|&target| selected[target as usize] < column) as u32;
        Some(Self { starts: (0..=width).map(start).collect(), targets })
    }

    #[inline]
    fn targets(&self, column: u32) -> &[u32] {
        &self.targets[self.starts[column as usize] as usize..self.starts[column as usize + 1] as usize]
    }
}

impl SparseRows {
    /// Checks stored rows, and takes the columns that `map` selects. As in SciPy, a row's `columns` may be in any
    /// order, and the values of a repeated column are added. The columns are `UInt32` or `UInt64`.
    pub fn new(
        starts: Vec<usize>,
        columns: Tensor,
        values: Tensor,
        width: u32,
        map: Option<&ColumnMap>,
    ) -> Result<Self> {
        let columns = if columns.dtype() == DataType::UInt64 { narrowed(&columns)? } else { columns };
        let stored = columns.as_slice::<u32>()?;
        let rows = || starts.windows(2).map(|pair| pair[0]..pair[1]);
        let (greatest, all_rise) = Isa::best().vectorise(
            #[inline(always)]
            || {
                let rises = |row: &[u32]| row.iter().zip(row.iter().skip(1)).fold(true, |all, (a, b)| all & (a < b));
                (stored.iter().copied().fold(0, u32::max), rows().all(|row| rises(&stored[row])))
            },
        );
        if greatest >= width && !stored.is_empty() {
            bail!(Corrupt, "it holds a column index that is not among the matrix's {width} columns");
        }
        if all_rise && map.is_none() {
            return Ok(Self { starts, columns, values });
        }
        let mut new_starts = vec![0];
        let mut new_columns = Vec::new();
        let mut new_values = Vec::new();
        let mut entries: Vec<(u32, usize)> = Vec::new();
        let size = values.dtype().size();
        let bytes = values.as_bytes()?;
        for row in rows() {
            entries.clear();
            match map {
                Some(map) => row.for_each(|at| entries.extend(map.targets(stored[at]).iter().map(|&to| (to, at)))),
                None => entries.extend(row.map(|at| (stored[at], at))),
            }
            entries.sort_unstable();
            for repeats in entries.chunk_by(|a, b| a.0 == b.0) {
                let value = |&(_, at): &(u32, usize)| &bytes[at * size..][..size];
                let end = new_values.len();
                new_columns.push(repeats[0].0);
                new_values.extend_from_slice(value(&repeats[0]));
                repeats[1..].iter().for_each(|repeat| add(values.dtype(), &mut new_values[end..], value(repeat)));
            }
            new_starts.push(new_columns.len());
        }
        let shape = vec![new_columns.len() as u64];
        Ok(Self {
            starts: new_starts,
            columns: Tensor::from_bytes(bytemuck::cast_slice(&new_columns), shape.clone(), DataType::UInt32)?,
            values: Tensor::from_bytes(&new_values, shape, values.dtype())?,
        })
    }

    /// Returns one row of `width` columns that has a zero in each.
    pub fn zeros(width: u32, dtype: DataType) -> Result<Self> {
        let shape = vec![u64::from(width)];
        let columns: Vec<u32> = (0..width).collect();
        Ok(Self {
            starts: vec![0, width as usize],
            columns: Tensor::from_bytes(bytemuck::cast_slice(&columns), shape.clone(), DataType::UInt32)?,
            values: Tensor::from_bytes(&vec![0; width as usize * dtype.size()], shape, dtype)?,
        })
    }

    /// Converts the values. Column `i` uses the entry `first_entry + i * entry_step` of the normalisation table.
    pub fn converted(self, conversion: &Conversion, first_entry: usize, entry_step: usize) -> Result<Self> {
        let converter = Converter::new(Isa::best(), conversion);
        if converter.is_identity() && conversion.from == conversion.to {
            return Ok(self);
        }
        let columns = self.columns.as_slice::<u32>()?;
        let mut converted = Buffer::new(columns.len() * conversion.to.size())?;
        let mut spare = [Strip::boxed(), Strip::boxed()];
        let mut entries = Vec::new();
        let inputs = self.values.as_bytes()?.chunks(STRIP * conversion.from.size());
        let outputs = converted.chunks_mut(STRIP * conversion.to.size());
        for ((input, output), columns) in inputs.zip(outputs).zip(columns.chunks(STRIP)) {
            let entries = if entry_step == 0 {
                StatsEntries::Same(first_entry)
            } else {
                entries.clear();
                entries.extend(columns.iter().map(|&column| first_entry + column as usize * entry_step));
                StatsEntries::Each(&entries)
            };
            converter.run(columns.len(), input, output, entries, &mut spare)?;
        }
        Ok(Self { values: Tensor::within(converted, self.values.shape().to_vec(), conversion.to)?, ..self })
    }

    /// Returns the columns of a row, and the bytes of its values.
    #[inline]
    pub fn row(&self, number: usize) -> (&[u32], &[u8]) {
        let Range { start, end } = self.starts[number]..self.starts[number + 1];
        let size = self.values.dtype().size();
        let columns = self.columns.as_slice().expect("the columns are 32-bit integers in host memory");
        (
            &columns[start..end],
            &self.values.as_bytes().expect("the values are in host memory")[start * size..end * size],
        )
    }

    /// Writes a row into `dense`. Its other elements are those of `background`, or else zeros. This is the scalar twin
    /// of `kernels/sparse.cu`.
    pub fn expand(&self, number: usize, background: Option<&[u8]>, dense: &mut [u8]) {
        fn scatter<const SIZE: usize>(columns: &[u32], values: &[u8], dense: &mut [u8]) {
            let dense = dense.as_chunks_mut::<SIZE>().0;
            columns.iter().zip(values.as_chunks().0).for_each(|(&column, value)| dense[column as usize] = *value);
        }
        match background {
            Some(background) => dense.copy_from_slice(background),
            None => dense.fill(0),
        }
        let (columns, values) = self.row(number);
        match self.values.dtype().size() {
            1 => scatter::<1>(columns, values, dense),
            2 => scatter::<2>(columns, values, dense),
            4 => scatter::<4>(columns, values, dense),
            8 => scatter::<8>(columns, values, dense),
            _ => scatter::<16>(columns, values, dense),
        }
    }
}

/// Returns wide column indices in 32 bits. One that does not fit becomes the greatest, which is no column of any
/// matrix.
fn narrowed(columns: &Tensor) -> Result<Tensor> {
    let wide = columns.as_slice::<u64>()?;
    let mut narrow = Buffer::new(4 * wide.len())?;
    for (narrow, &wide) in narrow.as_chunks_mut().0.iter_mut().zip(wide) {
        *narrow = u32::try_from(wide).unwrap_or(u32::MAX).to_ne_bytes();
    }
    Tensor::within(narrow, columns.shape().to_vec(), DataType::UInt32)
}

/// Adds an element to another in their own type, as NumPy does.
fn add(dtype: DataType, sum: &mut [u8], term: &[u8]) {
    fn with<T: bytemuck::Pod>(sum: &mut [u8], term: &[u8], add: impl Fn(T, T) -> T) {
        for (sum, term) in sum.chunks_mut(size_of::<T>()).zip(term.chunks(size_of::<T>())) {
            let total = add(bytemuck::pod_read_unaligned(sum), bytemuck::pod_read_unaligned(term));
            sum.copy_from_slice(bytemuck::bytes_of(&total));
        }
    }
    match (dtype, dtype.component()) {
        (DataType::Bool, _) => with(sum, term, u8::max),
        (_, DataType::Float16) => with(sum, term, |a: half::f16, b| a + b),
        (_, DataType::BFloat16) => with(sum, term, |a: half::bf16, b| a + b),
        (_, DataType::Float32) => with(sum, term, |a: f32, b| a + b),
        (_, DataType::Float64) => with(sum, term, |a: f64, b| a + b),
        _ => match dtype.size() {
            1 => with(sum, term, u8::wrapping_add),
            2 => with(sum, term, u16::wrapping_add),
            4 => with(sum, term, u32::wrapping_add),
            _ => with(sum, term, u64::wrapping_add),
        },
    }
}
