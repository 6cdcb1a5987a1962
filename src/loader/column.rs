//! An array as the shuffle buffer holds it: in *tiles* that follow its chunks, each with its samples outermost.
//!
//! The variables that read one array are one *column*, so that a chunk is decoded once for all of them. A column keeps
//! each tile in one *form* for each selection and type that its variables need.

use std::ops::Range;

use smallvec::SmallVec;

use super::{
    ranges::{AxisTiling, merged},
    schema::Schema,
    view::{Bounds, Role, View},
};
use crate::{
    DataType,
    plan::Indices,
    zarr::{
        Layout,
        codec::{Compressor, FastChain},
    },
};

/// Uncompressed samples of this size are read alone as cheaply as together.
const PAGE_BYTES: u64 = 4096;

/// Each form of a tile begins at a multiple of this, as a tensor does.
const ALIGNMENT: u64 = 256;

/// Bytes that it takes to keep track of a tile.
const BOOKKEEPING: u64 = 512;

pub struct Column {
    /// The variables, each with its form.
    pub readers: Vec<(usize, usize)>,
    pub forms: Vec<Form>,
    /// The array's axes, in the order that a tile has them.
    pub axes: Vec<usize>,
    /// For each member, how each axis is cut. One that samples take whole is not.
    pub cuts: Vec<Vec<Option<AxisTiling>>>,
    /// Every offset that a variable reads at, in rising order.
    pub offsets: Vec<Range<i64>>,
    /// The most positions of a tile along the sample axis, if the array has one.
    pub rows: Option<u64>,
}

pub struct Form {
    /// A variable that has its selection.
    pub variable: usize,
    pub dtype: DataType,
    /// Whether it holds that variable's final values. It does where they are the narrower; otherwise they are made
    /// on the way to the batch, and variables share the form.
    pub is_final: bool,
    /// Elements from one tile to the next.
    pub stride: u64,
}

impl Column {
    /// The columns of a schema, with tiles as long as their chunks.
    pub fn all(schema: &Schema) -> Vec<Self> {
        let mut groups: Vec<Vec<usize>> = Vec::new();
        let roles = |variable: usize| schema.views[variable][0].axes.iter().map(|axis| axis.role);
        for (number, variable) in schema.variables.iter().enumerate() {
            let is_same =
                |other: usize| schema.variables[other].name == variable.name && roles(other).eq(roles(number));
            match groups.iter_mut().find(|group| is_same(group[0])) {
                Some(group) => group.push(number),
                None => groups.push(vec![number]),
            }
        }
        groups.iter().map(|variables| Self::new(schema, variables)).collect()
    }

    fn new(schema: &Schema, variables: &[usize]) -> Self {
        let view = &schema.views[variables[0]][0];
        let stored = view.array.dtype();
        let is_uniform = schema.views[variables[0]].iter().all(|view| view.array.dtype() == stored);
        let mut forms = Vec::<Form>::new();
        let mut readers = Vec::new();
        for &number in variables {
            let variable = &schema.variables[number];
            let output = &schema.outputs[variable.output];
            let is_final = !is_uniform || (output.dtype.size() < stored.size() && !variable.normalised_by_offset);
            let dtype = if is_final { output.dtype } else { stored };
            let is_plain =
                |variable: usize| !is_final || schema.outputs[schema.variables[variable].output].normalise.is_none();
            let serves = |form: &Form| {
                (form.dtype, form.is_final) == (dtype, is_final)
                    && schema.variables[form.variable].select == variable.select
                    && is_plain(form.variable)
                    && is_plain(number)
            };
            let form = forms.iter().position(serves).unwrap_or_else(|| {
                forms.push(Form { variable: number, dtype, is_final, stride: 0 });
                forms.len() - 1
            });
            readers.push((number, form));
        }
        let mut axes: Vec<usize> = (0..view.axes.len()).collect();
        axes.sort_by_key(|&axis| view.axes[axis].role != Role::Sample);
        let offsets = merged(
            variables.iter().flat_map(|&number| &schema.variables[number].spans).map(|span| span.offsets.clone()),
        );
        let mut column = Self { readers, forms, axes, cuts: Vec::new(), offsets, rows: None };
        column.cut(
            schema,
            view.sample_axis().map_or(1, |axis| piece_lengths(view, axis).map(|(_, length)| length).max().unwrap_or(1)),
        );
        column
    }

    /// Cuts the column into tiles of at most this many positions along the sample axis.
    pub fn cut(&mut self, schema: &Schema, rows: u64) {
        let cuts_of = |view: &View| {
            let cuts = view.axes.iter().enumerate().map(|(axis, along)| match (along.role, &along.indices) {
                (Role::Whole, _) => None,
                (Role::Sample, _) => Some(cuts_along(view, axis, rows)),
                (Role::Crop(_), indices) => {
                    let length = view.array.layout().grid[axis].longest();
                    let skipped = if let Indices::Range { start, step: 1, direction: 1, .. } = indices {
                        start % length
                    } else {
                        0
                    };
                    Some(AxisTiling::new([(0, length), ((length - skipped) % length, length)]))
                }
            });
            cuts.collect()
        };
        self.cuts = schema.views[self.forms[0].variable].iter().map(cuts_of).collect();
        self.rows = self.view(schema, 0).sample_axis().map(|_| rows);
        for form in &mut self.forms {
            let elements = schema.views[form.variable].iter().zip(&self.cuts).map(|(view, cuts)| {
                let along = view.axes.iter().zip(cuts);
                let lengths = along
                    .map(|(axis, cuts)| axis.indices.len().min(cuts.as_ref().map_or(u64::MAX, AxisTiling::longest)));
                lengths.fold(1, u64::saturating_mul)
            });
            let elements = elements.max().unwrap_or(0).min(u64::MAX >> 8);
            form.stride = elements.next_multiple_of(ALIGNMENT / form.dtype.size() as u64);
        }
    }

    pub fn view<'a>(&self, schema: &'a Schema, member: usize) -> &'a View {
        &schema.views[self.forms[0].variable][member]
    }

    /// How many tiles each need a whole chunk decoded, where chunks were cut along the sample axis to fit the buffer.
    pub fn tiles_per_chunk(&self, schema: &Schema) -> u64 {
        let view = self.view(schema, 0);
        let Some((axis, rows)) = view.sample_axis().zip(self.rows) else { return 1 };
        let decodes_in_part = |layout: &Layout| {
            let by_blocks = |chain: FastChain| {
                chain.shuffle.is_none() && matches!(chain.compressor, None | Some(Compressor::Blosc))
            };
            layout.codec.order[0] == axis && layout.codec.fast().is_some_and(by_blocks)
        };
        let layouts = view.array.joined.parts_along(axis).map(|part| &*part.source.layout);
        layouts
            .filter(|layout| !decodes_in_part(layout))
            .map(|layout| piece_length(layout, axis).div_ceil(rows))
            .max()
            .unwrap_or(1)
    }

    /// The memory that a tile takes in the buffer.
    pub fn tile_bytes(&self) -> u64 {
        self.forms.iter().map(|form| form.stride * form.dtype.size() as u64).fold(BOOKKEEPING, u64::saturating_add)
    }

    /// The bytes of a tile's values, without what keeping them adds.
    pub fn value_bytes(&self) -> u64 {
        self.tile_bytes() - BOOKKEEPING
    }

    /// Visits each tile that holds a part of `bounds`, with its own bounds in this view.
    #[inline]
    pub fn tiles<E>(
        &self,
        member: usize,
        view: &View,
        bounds: &Bounds,
        mut visit: impl FnMut(&Bounds) -> Result<(), E>,
    ) -> Result<(), E> {
        let cell = |axis: usize, index| {
            let length = view.axes[axis].indices.len();
            self.cuts[member][axis]
                .as_ref()
                .map(|cuts| cuts.cell(index))
                .map_or(0..length, |cell| cell.start..cell.end.min(length))
        };
        if bounds.iter().any(Range::is_empty) {
            return Ok(());
        }
        let mut tile: Bounds = bounds.iter().enumerate().map(|(axis, range)| cell(axis, range.start)).collect();
        loop {
            visit(&tile)?;
            let Some(axis) = (0..tile.len()).rfind(|&axis| tile[axis].end < bounds[axis].end) else { return Ok(()) };
            tile[axis] = cell(axis, tile[axis].end);
            (axis + 1..tile.len()).for_each(|faster| tile[faster] = cell(faster, bounds[faster].start));
        }
    }

    /// The cuts of the sample axis, if no other is cut. A tile's key is then its first position, and 0.
    pub fn whole_rows(&self, schema: &Schema) -> Option<&AxisTiling> {
        let cuts = &self.cuts[0];
        cuts[self.view(schema, 0).sample_axis()?].as_ref().filter(|_| cuts.iter().flatten().count() == 1)
    }

    /// What tells a tile from the column's others.
    #[inline]
    pub fn key(&self, member: usize, tile: &Bounds) -> TileKey {
        let starts =
            tile.iter().zip(&self.cuts[member]).filter(|(_, cuts)| cuts.is_some()).map(|(range, _)| range.start);
        starts.chain([member as u64]).collect()
    }

    /// Elements between neighbours along each axis of the array, within a tile of these bounds.
    #[inline]
    pub fn strides(&self, tile: &Bounds) -> SmallVec<[i64; 6]> {
        let mut strides = SmallVec::from_elem(0, tile.len());
        let mut stride = 1;
        for &axis in self.axes.iter().rev() {
            strides[axis] = stride;
            stride *= (tile[axis].end - tile[axis].start) as i64;
        }
        strides
    }
}

pub type TileKey = SmallVec<[u64; 4]>;

/// Cells of at most `most` positions along an axis, which keep to each store's chunks where those are short enough.
pub fn cuts_along(view: &View, axis: usize, most: u64) -> AxisTiling {
    AxisTiling::new(
        piece_lengths(view, axis)
            .map(|(start, length)| (start, if length <= most { most / length * length } else { most })),
    )
}

/// Where each store begins along an axis, and how many positions it decodes together.
fn piece_lengths(view: &View, axis: usize) -> impl Iterator<Item = (u64, u64)> {
    view.array.joined.parts_along(axis).map(move |part| (part.start, piece_length(&part.source.layout, axis)))
}

fn piece_length(layout: &Layout, axis: usize) -> u64 {
    let length = layout.grid[axis].longest();
    let is_raw = matches!(layout.codec.fast(), Some(FastChain { shuffle: None, compressor: None, crc32c: false }));
    let reads_alone = is_raw && layout.codec.order[0] == axis && layout.chunk_bytes as u64 / length >= PAGE_BYTES;
    if reads_alone { 1 } else { length.min(layout.shape[axis]).max(1) }
}
