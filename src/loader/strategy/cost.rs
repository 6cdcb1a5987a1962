//! Counts the tiles that samples need, each alone and in runs. The strategy weighs orders by these counts.

use std::ops::Range;

use super::NO_WASTE;
use crate::loader::{
    column::Column,
    geometry::gcd,
    order::{Grouping, RunRule},
    progressions::{Progression, Progressions},
    ranges::{AxisTiling, union},
    samples::Samples,
    schema::Schema,
    view::{Role, SourceRule, stores_holding},
};

/// For a progression of more positions than this, the cells that it reads are estimated instead of counted one by one.
const COUNTED_POSITIONS: u64 = 1 << 16;

/// How many tiles of one column the samples need. Where the column's sources differ, the first stands for all.
pub struct Cost<'a> {
    schema: &'a Schema,
    pub column: &'a Column,
    pub tile_bytes: u64,
    /// How many tiles all the samples need together.
    pub tiles: u64,
    /// One entry for each cropped dimension, in the order of the crop.
    crops: Vec<CropCost>,
    /// How many samples one position has.
    pub boxes: u64,
    /// Whether the boxes are those of a grid.
    is_grid: bool,
    /// The mean number of positions in a store, where each store has its own copy of an array that lacks them.
    pub store_length: Option<u64>,
}

/// The boxes and the tiles along one cropped dimension, in the column's own pixels.
struct CropCost {
    size: u64,
    /// The stride of a grid, and below its number of boxes. A random crop has a stride of 1 and one box.
    stride: u64,
    boxes: u64,
    /// The length of a tile and their number, if the column has this axis.
    cells: Option<(u64, u64)>,
}

impl<'a> Cost<'a> {
    pub fn new(schema: &'a Schema, samples: &Samples, column: &'a Column) -> Self {
        let variable = column.variable(schema);
        let crop_axis = |dimension| variable.views[0].axes.iter().position(|axis| axis.role == Role::Crop(dimension));
        let cells = |source_index: usize, dimension| {
            let axis = crop_axis(dimension)?;
            let tiling = column.tilings[source_index][axis].as_ref()?;
            let length = variable.views[source_index].axes[axis].indices.len();
            Some((tiling.longest(), tiling.count(std::iter::once(0..length)).max(1)))
        };
        let crop = &samples.crop;
        let grid = samples.crop.grid(0);
        let crops = crop.sizes.iter().enumerate().map(|(dimension, &size)| {
            let scale = crop_axis(dimension).map_or(1, |axis| variable.views[0].axes[axis].framing.scale);
            CropCost {
                size: size / scale,
                stride: crop.strides.as_ref().map_or(1, |strides| strides[dimension].div_ceil(scale)),
                boxes: grid.get(dimension).copied().unwrap_or(1),
                cells: cells(0, dimension),
            }
        });
        let across = |source_index| {
            (0..crop.sizes.len())
                .filter_map(|dimension| cells(source_index, dimension))
                .fold(1u64, |all, (_, count)| all.saturating_mul(count))
        };
        let copies = column.tilings.len() as u64;
        let sample_tiling = variable.views[0].sample_axis().and_then(|axis| column.tilings[0][axis].as_ref());
        let tiles = match (sample_tiling, &variable.source_rule) {
            (Some(tiling), _) => cells_read(&samples.positions, &column.offsets, tiling).saturating_mul(across(0)),
            (None, SourceRule::BySample) => union(samples.positions.ranges())
                .into_iter()
                .flatten()
                .map(|source_index| across(source_index as usize))
                .fold(0, u64::saturating_add),
            (None, SourceRule::ByStore(starts)) => {
                across(0).saturating_mul(stores_holding(starts, schema.reach(samples.positions.hull())).len() as u64)
            }
            (None, SourceRule::Single) => across(0),
        };
        Self {
            schema,
            column,
            tile_bytes: column.tile_bytes(),
            tiles,
            crops: crops.collect(),
            boxes: samples.usual_boxes(),
            is_grid: crop.strides.is_some(),
            store_length: (copies > 1 && !schema.each_source).then(|| schema.length.div_ceil(copies).max(1)),
        }
    }

    pub fn total_bytes(&self) -> u64 {
        self.tiles.saturating_mul(self.tile_bytes)
    }

    /// How many positions a sample reads, and how many tiles those lie in on average.
    pub fn rows_alone(&self) -> (f64, f64) {
        let Some(rows) = self.column.rows else { return (1.0, 1.0) };
        let offsets = &self.column.offsets;
        let read: i64 = offsets.iter().map(|span| span.end - span.start).sum();
        let gaps: u64 = offsets.windows(2).map(|pair| rows.min((pair[1].start - pair[0].end) as u64 + 1) - 1).sum();
        (read as f64, 1.0 + ((read - 1) as f64 + gaps as f64) / rows as f64)
    }

    /// How many positions must be decoded for each sample, if the samples of a run of `run_length` share what they
    /// read.
    pub fn rows_in_runs(&self, samples: &Samples, run_length: u64) -> f64 {
        let read = self.rows_alone().0;
        let Some(rows) = self.column.rows.filter(|_| read > 1.0) else { return read };
        let distinct = cells_read(&samples.positions, &self.column.offsets, &AxisTiling::new([(0, 1)])) as f64;
        let in_a_run = self.along(run_length, true) as f64 * rows as f64 / run_length as f64;
        // The random boxes of neighbouring samples lie apart, so together they may need all the tiles of a position.
        let spread = if self.is_grid { 1.0 } else { self.across(u64::MAX, false) as f64 / self.across_alone() };
        ((distinct / samples.positions.len() as f64).max(in_a_run) * spread).clamp(1.0, read)
    }

    /// How many tiles of one position a box lies in on average.
    pub fn across_alone(&self) -> f64 {
        let along = |crop: &CropCost| {
            crop.cells.map_or(1.0, |(length, count)| {
                (1.0 + (crop.size - 1) as f64 / length as f64 - (gcd(crop.stride, length) - 1) as f64 / length as f64)
                    .clamp(1.0, count as f64)
            })
        };
        self.crops.iter().map(along).product()
    }

    /// Whether tiles would be decoded again and again if each sample were read on its own, or, in a sequential order,
    /// each batch of the size that `sequential` gives.
    pub fn is_shared(&self, samples: &Samples, sequential: Option<u64>) -> bool {
        if let (Some(batch), Some(rows)) = (sequential, self.column.rows) {
            let offsets = &self.column.offsets;
            let reach = (offsets[offsets.len() - 1].end - 1 - offsets[0].start) as u64;
            if (reach + rows - 1 + u64::from(self.boxes > 1)) as f64 <= (NO_WASTE - 1.0) * (batch / self.boxes) as f64 {
                return false;
            }
        }
        // A mix goes through each source in runs, however short its epochs are.
        let taken = if samples.mix.is_some() { samples.len().max(samples.per_epoch()) } else { samples.per_epoch() };
        self.column.value_bytes() > 0
            && taken as f64 * self.rows_alone().1 * self.across_alone() > NO_WASTE * self.tiles as f64
    }

    /// The most tiles along the sample axis that a run of so many `positions` needs. A run is `aligned` if it begins at
    /// a multiple of its own length.
    pub fn along(&self, positions: u64, aligned: bool) -> u64 {
        let Some(rows) = self.column.rows.or(self.store_length) else {
            return if self.schema.each_source { positions } else { 1 };
        };
        // An aligned run keeps to one store.
        let positions = if aligned { self.store_length.unwrap_or(positions) } else { positions };
        let step = if aligned { gcd(positions, rows) } else { 1 };
        let offsets = &self.column.offsets;
        let tiles = |first: i64, last: i64| {
            let start = rows - step + first.rem_euclid(step as i64) as u64;
            start.saturating_add(positions - 1).saturating_add((last - first) as u64) / rows + 1
        };
        let apart = offsets.iter().map(|span| tiles(span.start, span.end - 1)).fold(0, u64::saturating_add);
        apart.min(tiles(offsets[0].start, offsets[offsets.len() - 1].end - 1))
    }

    /// The most tiles of one position that this many consecutive samples need.
    pub fn across(&self, samples: u64, is_grid: bool) -> u64 {
        let mut left = if is_grid { samples } else { 1 };
        let mut tiles = 1u64;
        let mut all = 1u64;
        for crop in self.crops.iter().rev() {
            if let Some((length, count)) = crop.cells {
                let extent = (left.min(crop.boxes) - 1) * crop.stride + crop.size;
                tiles = tiles.saturating_mul(count.min((extent + length - gcd(crop.stride, length)).div_ceil(length)));
                all = all.saturating_mul(count);
            }
            left = (left - 1).div_ceil(crop.boxes) + 1;
        }
        all.min(if is_grid { tiles } else { tiles.saturating_mul(samples) })
    }

    /// The most tiles that a run of this many samples needs.
    pub fn of_run(&self, samples: u64, aligned: bool) -> u64 {
        let is_grid = self.is_grid;
        let positions = samples.div_ceil(self.boxes);
        let sharing = if self.boxes > 1 || is_grid || !self.schema.each_source { samples } else { 1 };
        let one_by_one = self.along(1, false).saturating_mul(self.across(1, is_grid)).saturating_mul(samples);
        self.along(positions, aligned).saturating_mul(self.across(sharing, is_grid)).min(one_by_one)
    }

    /// How many slots hold two windows, or as many windows as two batches touch.
    pub fn window_slots(&self, grouping: &Grouping, is_sequential: bool, batch: u64, mixed_sources: u64) -> u64 {
        let (run, aligned) = match &grouping.runs {
            RunRule::Cells(cuts) => (cuts.longest().saturating_mul(self.boxes), true),
            RunRule::Samples(samples) => (*samples, false),
        };
        let window = run.saturating_mul(grouping.window);
        let windows = 2 + batch.saturating_mul(2) / window.saturating_add(1);
        let of_windows = match is_sequential {
            true => self.of_run(window.saturating_mul(windows), false),
            false => self.of_run(run, aligned).saturating_mul(grouping.window).saturating_mul(windows),
        };
        of_windows.saturating_add(self.of_run(run, false).saturating_mul(2 * mixed_sources))
    }
}

/// How many of the cells of `cuts` are read from these positions, at these offsets.
fn cells_read(positions: &Progressions, offsets: &[Range<i64>], cuts: &AxisTiling) -> u64 {
    let read = |range: Range<u64>| {
        offsets.iter().map(move |span| {
            range.start.saturating_add_signed(span.start)..range.end.saturating_add_signed(span.end - 1)
        })
    };
    let parts = positions.parts().map(Progression::rising);
    let (long, short): (Vec<_>, Vec<_>) = parts.partition(|part| part.step > 1 && part.len > COUNTED_POSITIONS);
    let estimate = |part: Progression| {
        let first = part.first as u64;
        let by_first = cuts.count(union(read(first..first + 1)));
        cuts.count(union(read(first..part.last() as u64 + 1))).min(by_first.saturating_mul(part.len))
    };
    let counted = cuts.count(union(union(short.into_iter().flat_map(Progression::ranges)).into_iter().flat_map(read)));
    long.into_iter().map(estimate).fold(counted, u64::saturating_add)
}
