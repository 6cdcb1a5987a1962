//! How one variable reads its CSR matrices: which columns it takes of each, and what becomes of their values.

use std::{ops::Range, sync::Arc};

use crate::{
    Array, Index,
    cpu::{ColumnMap, SparseRows},
    error::{Result, bail},
    loader::{
        Field,
        field::Names,
        view::{Role, Variable},
    },
    plan::Conversion,
    reader::CsrMatrix,
};

/// The matrices of one variable, and what is made of their entries.
pub struct SparseSource {
    /// The number of the variable.
    pub variable: usize,
    pub array: Array,
    /// For each joined store, its columns that the field takes, unless it takes them as they are.
    maps: Vec<Option<ColumnMap>>,
    /// The number of columns that the field takes.
    pub width: u32,
    pub conversion: Conversion,
    /// The entry of the normalisation table for the first column, and the distance to that of the next.
    table_entries: (usize, usize),
    /// The dense row that a row without entries becomes, unless that is all zeros.
    pub background: Option<Arc<[u8]>>,
}

impl SparseSource {
    /// Prepares the variable of this number, if its `array` is sparse. It refuses what a sparse matrix cannot give.
    pub fn new(
        number: usize,
        variable: &Variable,
        array: &Array,
        field: &Field,
        conversion: Conversion,
    ) -> Result<Option<Self>> {
        let view = &variable.views[0];
        if !array.is_sparse() {
            if field.sparse {
                bail!(InvalidArgument, "sparse=True is given, but it is no CSR matrix of AnnData");
            }
            return Ok(None);
        }
        if [view.axes[0].role, view.axes[1].role] != [Role::Sample, Role::Whole] || view.can_be_reoriented() {
            bail!(
                InvalidArgument,
                "a sparse matrix is sampled by its rows, with dim=0, and cannot be cropped or flipped"
            );
        }
        if variable.normalised_by_offset {
            bail!(InvalidArgument, "the mean and std of a sparse matrix cannot depend on the offset");
        }
        let is_one_matrix = !matches!(field.names, Names::List(_)) && field.offsets.is_none();
        if field.sparse
            && (!is_one_matrix || conversion.normalise.is_some() || matches!(view.select[1], Some(Index::At(_))))
        {
            bail!(
                InvalidArgument,
                "sparse=True cannot go with a list of names, offsets, mean, std or the selection of a single column, \
                 since the result would be no sparse matrix"
            );
        }
        let columns = &variable.views[0].axes[1];
        if columns.indices.len() > 1 && columns.step.output != 1 {
            bail!(InvalidArgument, "a sparse matrix can be joined to other arrays only along its columns");
        }
        let selected = columns.indices.in_order();
        let map = |store| array.sparse_columns(store, &selected);
        let width = selected.len() as u32;
        let table_entries = (variable.runs[0].start.stats as usize, columns.step.stats as usize);
        let zeros =
            SparseRows::zeros(width, conversion.from)?.converted(&conversion, table_entries.0, table_entries.1)?;
        let background = Some(zeros.row(0).1).filter(|row| row.iter().any(|&byte| byte != 0)).map(Arc::from);
        let maps = (0..array.sparse_parts().len()).map(map).collect::<Result<_>>()?;
        Ok(Some(Self { variable: number, array: array.clone(), maps, width, conversion, table_entries, background }))
    }

    /// Returns the bytes that a row takes while it is sparse, on average and at most as many as its selected columns
    /// do.
    pub fn row_bytes(&self) -> u64 {
        let entries: u64 = self.array.sparse_parts().iter().map(CsrMatrix::entries).sum();
        let per_row = entries.div_ceil(self.array.shape()[0].max(1)).min(self.width.into());
        size_of::<usize>() as u64 + per_row * (size_of::<u32>() + self.conversion.to.size()) as u64
    }

    /// Returns the joined store that holds a row, and the rows that it holds.
    pub fn store_of(&self, row: u64) -> (usize, Range<u64>) {
        let parts = &self.array.joined.parts;
        let store = parts.partition_point(|part| part.start <= row) - 1;
        (store, parts[store].start..parts[store].start + parts[store].source.layout.shape[0])
    }

    /// Reads these ranges of a store's own rows, with the field's columns and values. It must be awaited within a job.
    pub async fn read(&self, store: usize, rows: &[Range<u64>]) -> Result<SparseRows> {
        self.array.check_open()?;
        let stored = self.array.sparse_parts()[store]
            .read(&self.array.engine, rows, self.maps[store].as_ref(), self.array.dtype())
            .await?;
        stored.converted(&self.conversion, self.table_entries.0, self.table_entries.1)
    }
}
