//! Builds the tables of the assemble kernel, one launch of which writes all of a wave's placements.
//!
//! The `repr(C)` structs mirror those of `kernels/assemble.cu` and `kernels/unshuffle.cuh`, where their fields are
//! explained.

use std::{collections::HashMap, ops::Range};

use bytemuck::{Pod, Zeroable};
use smallvec::SmallVec;

use super::{convert, tables::Tables};
use crate::{
    error::{Result, bail},
    limits,
    plan::{Axis, Conversion, Offsets, Placement},
    zarr::blosc::Shuffle,
};

const LANES: u32 = 32;

/// A lane takes a *group* of this many elements at once.
const GROUP: usize = 4;

/// A warp takes this many groups, which is enough to hide its reading of the tables, and few enough to keep every warp
/// busy.
const TILE_GROUPS: usize = 1024;

/// Only rows of at least this many elements get aligned stores. Shorter ones lose more to a group that is split in two.
const LEAST_ALIGNED_ROW: usize = 8;

const _: () = assert!(limits::GPU_ELEMENTS + 2 * TILE_GROUPS <= u32::MAX as usize);

#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct AxisEntry {
    step: [i64; 3],
    list: u64,
    length: u32,
    unused: [u32; 3],
}

/// How a lane loads its group.
#[derive(Clone, Copy, PartialEq)]
enum GroupLoad {
    OneByOne = 0,
    Consecutive = 1,
    Planes = 2,
    Fill = 3,
}

/// The part of one placement that lies in one piece.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PlacementTask {
    address: u64,
    shuffle: u32,
    typesize: u32,
    items: u32,
    status: u32,
    base: [i64; 3],
    source_start: i64,
    source_end: i64,
    output: u64,
    axes: u64,
    conversion: u64,
    rank: u32,
    groups_per_row: u32,
    load: u32,
    aligned_groups: u32,
    groups_at_once: u32,
    unused: u32,
}

/// The groups of one task that one warp writes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct WarpTile {
    task: u64,
    first_group: u32,
    end_group: u32,
}

const _: () = assert!(size_of::<AxisEntry>() == 48 && size_of::<PlacementTask>() == 112);

/// An output on the device, and the conversion on the way there.
pub struct Destination {
    pub address: u64,
    pub conversion: Conversion,
    /// The address of the table of pairs of a mean and a deviation, or zero if there is none.
    pub normalisation: u64,
}

/// Some decoded bytes of a chunk, on the device.
pub struct Decoded {
    pub address: u64,
    /// The range of the chunk that begins at `address`.
    pub bytes: Range<usize>,
    /// The part of that range that placements may take elements from.
    pub needed: Range<usize>,
    pub shuffle: Shuffle,
    pub typesize: usize,
    /// The index of the piece's status. The kernel writes nothing if that shows a fault.
    pub status: u32,
}

/// Collects the tasks and tiles of one launch.
pub struct Assembly<'a> {
    destinations: &'a [Destination],
    tiles: Vec<WarpTile>,
    /// The address of each conversion's tables, by its target and by whether the source is a fill value.
    conversions: HashMap<(u32, bool), u64>,
    /// The address of each listed axis on the device, by the address of the host's list.
    lists: HashMap<usize, u64>,
    /// The last placement's axes and their address, since neighbouring placements mostly have the same shape.
    last_axes: (SmallVec<[AxisEntry; 4]>, u64),
}

fn triple(offsets: Offsets) -> [i64; 3] {
    [offsets.source, offsets.output, offsets.stats]
}

/// About how many bytes of tables it takes to place `elements` of `placement`.
pub fn table_bytes(placement: &Placement, elements: usize) -> usize {
    let list = |axis: &Axis| if let Axis::Listed(list) = axis { size_of_val(&list[..]) } else { 0 };
    let axes: usize = placement.axes.iter().map(|axis| size_of::<AxisEntry>() + list(axis)).sum();
    size_of::<PlacementTask>() + axes + size_of::<WarpTile>() * (1 + 2 * elements / (GROUP * TILE_GROUPS))
}

impl<'a> Assembly<'a> {
    pub fn new(destinations: &'a [Destination]) -> Self {
        Self {
            destinations,
            tiles: Vec::new(),
            conversions: HashMap::new(),
            lists: HashMap::new(),
            last_axes: Default::default(),
        }
    }

    /// Adds the task that writes what `placement` takes from `from`, and gives how many bytes of output that is.
    pub fn place(&mut self, tables: &mut Tables, from: &Decoded, placement: &Placement) -> Result<usize> {
        self.add(tables, from, placement, false)
    }

    /// Adds the task that repeats the element at `address` all over `placement`, and gives how many bytes of output
    /// that is.
    pub fn fill(&mut self, tables: &mut Tables, address: u64, status: u32, placement: &Placement) -> Result<usize> {
        let bytes = 0..placement.hull().end * self.destinations[placement.target as usize].conversion.from.size();
        let from = Decoded { address, needed: bytes.clone(), bytes, shuffle: Shuffle::None, typesize: 1, status };
        self.add(tables, &from, placement, true)
    }

    fn add(&mut self, tables: &mut Tables, from: &Decoded, placement: &Placement, fill: bool) -> Result<usize> {
        let destination = &self.destinations[placement.target as usize];
        let source = destination.conversion.from;
        let output = destination.conversion.to;
        let needed = from.needed.start / source.size()..from.needed.end / source.size();
        let elements = placement.within(&needed);
        if elements.is_empty() {
            return Ok(0);
        }
        if placement.len() > limits::GPU_ELEMENTS {
            bail!(
                Limit,
                "a GPU read takes at most {} elements from one chunk, not {}",
                limits::GPU_ELEMENTS,
                placement.len()
            );
        }
        let (row, step) = match placement.axes.last() {
            Some(&Axis::Strided { len, step }) => (len, step),
            Some(listed) => (listed.len(), Offsets::default()),
            None => (1, Offsets::default()),
        };
        let items = from.bytes.len() / from.typesize;
        let load = match from.shuffle {
            _ if fill => GroupLoad::Fill,
            _ if step.source != 1 || source.is_complex() => GroupLoad::OneByOne,
            Shuffle::None => GroupLoad::Consecutive,
            _ if from.typesize == source.size() && (from.address | items as u64).is_multiple_of(4) => GroupLoad::Planes,
            _ => GroupLoad::OneByOne,
        };
        let aligned_groups = step.output == 1 && row >= LEAST_ALIGNED_ROW && !output.is_complex();
        // To be aligned, a row's first group may start up to three elements early.
        let lead = if aligned_groups { GROUP - 1 } else { 0 };
        let groups_per_row = (row + lead).div_ceil(GROUP);
        let first = (from.bytes.start / source.size()) as i64;
        // A group is skewed if the offset of its first element in the piece is no multiple of four.
        let is_skewed = |at: Offsets| (at.source - if aligned_groups { at.output } else { 0 }) % GROUP as i64 != 0;
        let output_start = (destination.address / output.size() as u64) as i64;
        let start = placement.base + Offsets { source: -first, output: output_start, stats: 0 };
        let mut outer = placement.axes.iter().rev().skip(1);
        let may_straddle =
            is_skewed(start) || outer.any(|axis| matches!(axis, Axis::Listed(_)) || is_skewed(axis.at(1)));

        let conversion = self.conversions.entry((placement.target, fill));
        let task = PlacementTask {
            address: from.address,
            shuffle: [Shuffle::None, Shuffle::Byte, Shuffle::Bit]
                .iter()
                .take_while(|&&kind| kind != from.shuffle)
                .count() as u32,
            typesize: from.typesize as u32,
            items: items as u32,
            status: from.status,
            base: triple(Offsets { source: placement.base.source - first, ..placement.base }),
            source_start: needed.start as i64 - first,
            source_end: needed.end as i64 - first,
            output: destination.address,
            conversion: *conversion
                .or_insert_with(|| convert::lay_out(tables, &destination.conversion, destination.normalisation, fill)),
            axes: self.axes(tables, placement),
            rank: placement.axes.len() as u32,
            groups_per_row: groups_per_row as u32,
            load: load as u32,
            aligned_groups: aligned_groups.into(),
            groups_at_once: if load == GroupLoad::Planes && may_straddle { LANES - 1 } else { LANES },
            unused: 0,
        };
        let task = tables.push(&[task]);
        let group = |element: usize, lead: usize| element / row * groups_per_row + (element % row + lead) / GROUP;
        let end = group(elements.end - 1, lead) + 1;
        let tile =
            |first: usize| WarpTile { task, first_group: first as u32, end_group: end.min(first + TILE_GROUPS) as u32 };
        self.tiles.extend((group(elements.start, 0)..end).step_by(TILE_GROUPS).map(tile));
        Ok(elements.len() * output.size())
    }

    fn axes(&mut self, tables: &mut Tables, placement: &Placement) -> u64 {
        let entry = |axis: &Axis| {
            let blank = AxisEntry { length: axis.len() as u32, ..AxisEntry::zeroed() };
            match axis {
                Axis::Strided { step, .. } => AxisEntry { step: triple(*step), ..blank },
                Axis::Listed(list) => {
                    let push = || tables.push(&list.iter().copied().map(triple).collect::<Vec<_>>());
                    AxisEntry { list: *self.lists.entry(list.as_ptr().addr()).or_insert_with(push), ..blank }
                }
            }
        };
        let mut axes: SmallVec<[AxisEntry; 4]> = placement.axes.iter().rev().map(entry).collect();
        if axes.is_empty() {
            axes.push(AxisEntry { length: 1, ..AxisEntry::zeroed() });
        }
        if axes != self.last_axes.0 {
            let address = tables.push(&axes);
            self.last_axes = (axes, address);
        }
        self.last_axes.1
    }

    /// Adds the tiles to the tables, and gives their address and their number, which are the kernel's first arguments.
    pub fn lay_out(self, tables: &mut Tables) -> (u64, u32) {
        (tables.push(&self.tiles), self.tiles.len() as u32)
    }
}
