//! An array as the shuffle buffer holds it: in *tiles* that follow its chunks, each with its samples outermost.
//!
//! The variables that read one array are one *column*, so that a chunk is decoded once for all of them. A column keeps
//! each tile in one *format* for each selection and type that its variables need.
//!
//! The sizes of tiles choose the order of the samples, so saved states depend on the constants here.

use std::ops::Range;

use smallvec::SmallVec;

use super::{
    geometry::StoredBox,
    ranges::{AxisTiling, union},
    sample::Sample,
    schema::Schema,
    view::{Bounds, Distance, FieldView, Role, Variable},
};
use crate::{
    Array, DataType,
    plan::{Axis, Indices, Offsets, Placement, Read},
    zarr::{
        Layout,
        codec::{Compressor, FastChain},
    },
};

/// Uncompressed samples of this size are read alone as cheaply as together.
const PAGE_BYTES: u64 = 4096;

/// Each format of a tile begins at a multiple of this many bytes, as a tensor does.
const ALIGNMENT: u64 = 256;

/// It takes about this many bytes to keep track of a tile.
const BOOKKEEPING: u64 = 512;

/// The variables that read one array, and the tiles that they share.
pub struct Column {
    /// The number of each variable, with the number of its format.
    pub readers: Vec<(usize, usize)>,
    pub formats: Vec<TileFormat>,
    /// The array's axes, in the order that a tile has them.
    pub axes: Vec<usize>,
    /// For each source, how each axis is cut into tiles. An axis that samples take whole is not cut.
    pub tilings: Vec<Vec<Option<AxisTiling>>>,
    /// Every offset that some variable reads at, in rising order.
    pub offsets: Vec<Range<i64>>,
    /// The most positions that a tile has along the sample axis, if the array has that axis.
    pub rows: Option<u64>,
    /// How many tiles the shuffle buffer holds. The strategy decides that.
    pub slots: usize,
}

/// The selection and the type in which a tile is kept.
pub struct TileFormat {
    /// The number of a variable that has this format's selection.
    pub variable: usize,
    pub dtype: DataType,
    /// Whether the tile holds that variable's final values, which it does where they are narrower than the stored
    /// ones. Otherwise the values are converted on their way to the batch, and more variables can share the format.
    pub is_final: bool,
    /// The number of elements from one slot to the next.
    pub stride: u64,
}

/// What tells a tile from the others of its column: its start along each axis that is cut, and then its source.
pub type TileKey = SmallVec<[u64; 4]>;

/// The tiling of the sample axis for a variable whose samples are each one row, at `offset` from their position.
#[derive(Clone, Copy)]
pub struct RowTiling<'a> {
    tiling: &'a AxisTiling,
    offset: i64,
}

impl RowTiling<'_> {
    /// The key of a sample's tile, as [`Column::key`] would give it, and the number of the sample's row in that tile.
    #[inline]
    pub fn locate(&self, sample: &Sample) -> ([u64; 2], u64) {
        let row = sample.position_at(self.offset);
        let first_row = self.tiling.cell(row).start;
        ([first_row, 0], row - first_row)
    }
}

impl Column {
    /// The columns of a schema, with tiles as long as their chunks.
    pub fn all(schema: &Schema) -> Vec<Self> {
        let mut groups: Vec<Vec<usize>> = Vec::new();
        for variable in 0..schema.variables.len() {
            match groups.iter_mut().find(|group| can_share_tiles(schema, group[0], variable)) {
                Some(group) => group.push(variable),
                None => groups.push(vec![variable]),
            }
        }
        groups.iter().map(|variables| Self::new(schema, variables)).collect()
    }

    fn new(schema: &Schema, variables: &[usize]) -> Self {
        let view = &schema.variables[variables[0]].views[0];
        let arrays = &schema.arrays[variables[0]];
        let stored = arrays[0].dtype();
        let has_one_type = arrays.iter().all(|array| array.dtype() == stored);
        let mut formats = Vec::<TileFormat>::new();
        let mut readers = Vec::new();
        for &number in variables {
            let variable = &schema.variables[number];
            let output = &schema.outputs[variable.output];
            let is_final = !has_one_type || (output.dtype.size() < stored.size() && !variable.normalised_by_offset);
            let dtype = if is_final { output.dtype } else { stored };
            let is_only_cast = |variable: &Variable| !is_final || schema.outputs[variable.output].is_only_cast();
            let serves = |format: &TileFormat| {
                let other = &schema.variables[format.variable];
                (format.dtype, format.is_final) == (dtype, is_final)
                    && other.views.iter().zip(&variable.views).all(|(theirs, ours)| theirs.select == ours.select)
                    && is_only_cast(other)
                    && is_only_cast(variable)
            };
            let format = formats.iter().position(serves).unwrap_or_else(|| {
                formats.push(TileFormat { variable: number, dtype, is_final, stride: 0 });
                formats.len() - 1
            });
            readers.push((number, format));
        }
        let mut axes: Vec<usize> = (0..view.axes.len()).collect();
        axes.sort_by_key(|&axis| view.axes[axis].role != Role::Sample);
        let runs = variables.iter().flat_map(|&number| &schema.variables[number].runs);
        let offsets = union(runs.map(|run| run.offsets.clone()));
        let rows = view.sample_axis().and_then(|axis| piece_lengths(&arrays[0], axis).map(|(_, length)| length).max());
        let mut column = Self { readers, formats, axes, tilings: Vec::new(), offsets, rows: None, slots: 0 };
        column.cut(schema, rows.unwrap_or(1));
        column
    }

    /// Cuts the column into tiles of at most this many positions along the sample axis.
    pub fn cut(&mut self, schema: &Schema, rows: u64) {
        let tilings_of = |(view, array): (&FieldView, &Array)| {
            let tilings = view.axes.iter().enumerate().map(|(axis, along)| match (along.role, &along.indices) {
                (Role::Whole, _) => None,
                (Role::Sample, _) => Some(tiling_along(array, axis, rows)),
                (Role::Crop(_), indices) => {
                    let length = array.layout().grid[axis].longest();
                    let skipped = match indices {
                        Indices::Range { start, step: 1, direction: 1, .. } => start % length,
                        _ => 0,
                    };
                    Some(AxisTiling::new([(0, length), ((length - skipped) % length, length)]))
                }
            });
            tilings.collect()
        };
        let first = self.variable(schema);
        self.tilings = first.views.iter().zip(&schema.arrays[self.formats[0].variable]).map(tilings_of).collect();
        self.rows = first.views[0].sample_axis().map(|_| rows);
        for format in &mut self.formats {
            let elements = schema.variables[format.variable].views.iter().zip(&self.tilings).map(|(view, tilings)| {
                let longest = tilings.iter().map(|tiling| tiling.as_ref().map_or(u64::MAX, AxisTiling::longest));
                let lengths = view.axes.iter().zip(longest).map(|(axis, longest)| axis.indices.len().min(longest));
                lengths.fold(1, u64::saturating_mul)
            });
            let elements = elements.max().unwrap_or(0).min(u64::MAX >> 8);
            // A tile of sparse rows takes only as much room as so many dense elements would.
            let sparse = schema.sparse.iter().find(|source| source.variable == format.variable);
            let elements = sparse.map_or(elements, |source| rows * source.row_bytes() / format.dtype.size() as u64);
            format.stride = elements.next_multiple_of(ALIGNMENT / format.dtype.size() as u64);
        }
    }

    /// The numbers of the column's variables.
    pub fn variables(&self) -> impl Iterator<Item = usize> {
        self.readers.iter().map(|&(variable, _)| variable)
    }

    /// The column's first variable, whose axes have the same roles as those of the others.
    pub fn variable<'a>(&self, schema: &'a Schema) -> &'a Variable {
        &schema.variables[self.formats[0].variable]
    }

    /// The column's array in its first source.
    pub fn array<'a>(&self, schema: &'a Schema) -> &'a Array {
        &schema.arrays[self.formats[0].variable][0]
    }

    /// How many tiles each need the same whole chunk decoded, where chunks were cut to fit the buffer.
    pub fn tiles_per_chunk(&self, schema: &Schema) -> u64 {
        let Some((axis, rows)) = self.variable(schema).views[0].sample_axis().zip(self.rows) else { return 1 };
        let decodes_in_part = |layout: &Layout| {
            let by_blocks = |chain: FastChain| {
                chain.shuffle.is_none()
                    && chain.fletcher32.is_none()
                    && matches!(chain.compressor, None | Some(Compressor::Blosc))
            };
            layout.codec.order[0] == axis && layout.codec.fast().is_some_and(by_blocks)
        };
        let layouts = self.array(schema).joined.parts_along(axis).map(|part| &*part.source.layout);
        layouts
            .filter(|layout| !decodes_in_part(layout))
            .map(|layout| piece_length(layout, axis).div_ceil(rows))
            .max()
            .unwrap_or(1)
    }

    /// The memory that a tile takes in the buffer.
    pub fn tile_bytes(&self) -> u64 {
        let bytes = self.formats.iter().map(|format| format.stride * format.dtype.size() as u64);
        bytes.fold(BOOKKEEPING, u64::saturating_add)
    }

    /// The bytes of a tile's values, without its bookkeeping.
    pub fn value_bytes(&self) -> u64 {
        self.tile_bytes() - BOOKKEEPING
    }

    /// Visits the bounds of each tile that holds a part of `bounds`, which are not empty.
    #[inline]
    pub fn visit_tiles(&self, source_index: usize, view: &FieldView, bounds: &Bounds, mut visit: impl FnMut(&Bounds)) {
        let cell = |axis: usize, index| {
            let length = view.axes[axis].indices.len();
            let cell = self.tilings[source_index][axis].as_ref().map(|tiling| tiling.cell(index));
            cell.map_or(0..length, |cell| cell.start..cell.end.min(length))
        };
        let mut tile: Bounds = bounds.iter().enumerate().map(|(axis, range)| cell(axis, range.start)).collect();
        loop {
            visit(&tile);
            let Some(axis) = (0..tile.len()).rfind(|&axis| tile[axis].end < bounds[axis].end) else { return };
            tile[axis] = cell(axis, tile[axis].end);
            (axis + 1..tile.len()).for_each(|faster| tile[faster] = cell(faster, bounds[faster].start));
        }
    }

    /// The way to a sample's tile, if every sample of a variable is one whole row of a tile, and all are placed alike.
    pub fn row_tiling(&self, variable: &Variable) -> Option<RowTiling<'_>> {
        let view = &variable.views[0];
        let [run] = &variable.runs[..] else { return None };
        let is_whole = self.tilings[0].iter().flatten().count() == 1;
        let tiling = self.tilings[0][view.sample_axis()?].as_ref()?;
        (run.len() == 1 && is_whole && !view.can_be_reoriented())
            .then_some(RowTiling { tiling, offset: run.offsets.start })
    }

    #[inline]
    pub fn key(&self, source_index: usize, tile: &Bounds) -> TileKey {
        let cut_axes = tile.iter().zip(&self.tilings[source_index]).filter(|(_, tiling)| tiling.is_some());
        cut_axes.map(|(range, _)| range.start).chain([source_index as u64]).collect()
    }

    /// The distance in elements between neighbours along each axis of the array, within a tile of these bounds.
    #[inline]
    fn strides(&self, tile: &Bounds) -> SmallVec<[i64; 6]> {
        let mut strides = SmallVec::from_elem(0, tile.len());
        let mut stride = 1;
        for &axis in self.axes.iter().rev() {
            strides[axis] = stride;
            stride *= (tile[axis].end - tile[axis].start) as i64;
        }
        strides
    }

    /// The read that brings a tile from storage to the start of a slot, in the format whose `variable` this is.
    pub fn tile_read(&self, variable: &Variable, source_index: usize, tile: &Bounds) -> Read {
        let view = &variable.views[source_index];
        let along = view.axes.iter().zip(tile);
        // The tile's bounds are those of the variable that missed it, which may select otherwise along the whole axes.
        let bounds =
            along.map(|(axis, range)| if axis.role == Role::Whole { 0..axis.indices.len() } else { range.clone() });
        let start = Distance { output: 0, ..variable.runs[0].start };
        let mut stored = StoredBox { bounds: bounds.collect(), start, steps: SmallVec::new() };
        for ((axis, range), output) in view.axes.iter().zip(&stored.bounds).zip(self.strides(&stored.bounds)) {
            let stats = if axis.role == Role::Sample { 0 } else { axis.step.stats };
            stored.start.stats += stats * range.start as i64;
            stored.steps.push(Distance { output, stats });
        }
        stored.read(view)
    }

    /// The placement that copies the part of `stored` that lies in `tile` from its slot to the batch.
    #[inline]
    pub fn placement(&self, format: usize, slot: usize, tile: &Bounds, stored: &StoredBox, target: usize) -> Placement {
        let format = &self.formats[format];
        let strides = self.strides(tile);
        let uses_stats = i64::from(!format.is_final);
        let source = slot as i64 * format.stride as i64;
        let base = Offsets { source, output: stored.start.output, stats: stored.start.stats * uses_stats };
        let mut placement = Placement { target: target as u32, base, ..Placement::default() };
        for &axis in &self.axes {
            let Distance { output, stats } = stored.steps[axis];
            let step = Offsets { source: strides[axis], output, stats: stats * uses_stats };
            let wanted = &stored.bounds[axis];
            let first = wanted.start.max(tile[axis].start);
            placement.base = placement.base + Offsets { source: 0, ..step } * (first - wanted.start) as usize;
            placement.base.source += step.source * (first - tile[axis].start) as i64;
            placement.push(Axis::Strided { len: (wanted.end.min(tile[axis].end) - first) as usize, step });
        }
        placement
    }
}

/// Whether two variables read the same array of the same source, and cut it into the same tiles.
fn can_share_tiles(schema: &Schema, first: usize, second: usize) -> bool {
    let location = |variable: usize| schema.arrays[variable][0].joined.parts[0].source.location.to_string();
    let axes = |variable: usize| {
        let axes = schema.variables[variable].views.iter().flat_map(|view| &view.axes);
        axes.map(|axis| (axis.role, (axis.role != Role::Whole).then(|| axis.indices.len())))
    };
    schema.variables[first].name == schema.variables[second].name
        && !schema.variables[first].is_sparse
        && location(first) == location(second)
        && axes(first).eq(axes(second))
}

/// Cells of at most `most` positions along an axis, which keep to each store's chunks where those are short enough.
pub fn tiling_along(array: &Array, axis: usize, most: u64) -> AxisTiling {
    let cell_length = |length: u64| if length <= most { most / length * length } else { most };
    AxisTiling::new(piece_lengths(array, axis).map(|(start, length)| (start, cell_length(length))))
}

/// Where each store begins along an axis, and how many positions it decodes together.
fn piece_lengths(array: &Array, axis: usize) -> impl Iterator<Item = (u64, u64)> {
    array.joined.parts_along(axis).map(move |part| (part.start, piece_length(&part.source.layout, axis)))
}

fn piece_length(layout: &Layout, axis: usize) -> u64 {
    let length = layout.grid[axis].longest();
    let is_raw = layout.codec.fast() == Some(FastChain::RAW);
    let reads_alone = is_raw && layout.codec.order[0] == axis && layout.chunk_bytes as u64 / length >= PAGE_BYTES;
    if reads_alone { 1 } else { length.min(layout.shape[axis]).max(1) }
}
