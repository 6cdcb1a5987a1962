//! The shuffle buffer of one device: tiles that are decoded once, and then gathered into batches.
//!
//! Time is counted in samples. Each tile has the time until which it is wanted, and its slot is given to another only
//! once the caller has had every sample before that time. So no slot is written while a batch reads it.

use std::{cmp::Reverse, collections::BinaryHeap, sync::Arc};

use foldhash::HashMap;
use tokio::sync::Semaphore;

use super::{
    column::{Column, Form, TileKey},
    samples::Sample,
    schema::Schema,
    strategy::Strategy,
    view::{Bounds, Role, Step, View},
};
use crate::{
    Device, Error, Tensor,
    error::Result,
    fetch::{Gather, Request, Target},
    plan::{Axis, Conversion, Offsets, Placement},
    runtime::JobHandle,
    tensor::Borrowed,
};

/// The job that fills one slot.
pub struct Load {
    pub job: JobHandle<()>,
    /// It has no permits, and is closed once the tile is there.
    filled: Arc<Semaphore>,
}

impl Load {
    pub fn is_filled(&self) -> bool {
        self.filled.is_closed()
    }

    /// Ends once the tile is there, and never if the load fails: the caller learns of that from [`Self::job`].
    pub fn filled(&self) -> impl Future<Output = ()> + Send + use<> {
        let filled = self.filled.clone();
        async move { drop(filled.acquire().await) }
    }
}

/// Why a batch cannot be planned.
pub enum Hindrance {
    /// Every slot is wanted, until the caller takes more batches.
    Full,
    Failed(Error),
}

impl From<Error> for Hindrance {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// The present, for one batch.
#[derive(Clone, Copy)]
pub struct Clock {
    /// The samples that the caller has had.
    pub delivered: u64,
    /// Whether the batch is the next that the caller takes. No slot comes free before then, so what finds none is
    /// read straight from storage.
    pub is_next: bool,
}

pub struct Buffer {
    pub device: Device,
    /// One for each held column.
    shelves: Vec<Shelf>,
}

/// The slots of one column.
struct Shelf {
    /// For each form, one tensor of all its slots, so that a batch is one gather.
    arenas: Vec<Tensor>,
    capacity: usize,
    slots: Vec<Slot>,
    by_key: HashMap<TileKey, usize>,
    /// Each slot, by a time that is at most its `wanted_until`.
    by_time: BinaryHeap<Reverse<(u64, usize)>>,
}

struct Slot {
    key: TileKey,
    wanted_until: u64,
    load: Arc<Load>,
    /// Whether the load has been seen to be done, which saves asking it again.
    is_filled: bool,
}

/// One column in one member.
#[derive(Clone, Copy)]
struct Origin<'a> {
    schema: &'a Schema,
    column: &'a Column,
    member: usize,
}

impl Buffer {
    /// The buffer for batches on `device`.
    pub fn new(strategy: &Strategy, device: Device) -> Result<Self> {
        // Only the batch is copied to a GPU, so only the batch needs to be pinned.
        let home = if device == Device::Pinned { Device::Cpu } else { device };
        let shelves = strategy.held.iter().map(|(column, capacity)| {
            let arena =
                |form: &Form| strategy.schema.engine.allocate(home, vec![*capacity as u64, form.stride], form.dtype);
            let arenas = column.forms.iter().map(arena).collect::<Result<_>>();
            let arenas = arenas.map_err(|error| error.within("the shuffle buffer, which `shuffle_buffer` bounds"))?;
            Ok(Shelf {
                arenas,
                capacity: *capacity,
                slots: Vec::new(),
                by_key: HashMap::default(),
                by_time: BinaryHeap::new(),
            })
        });
        Ok(Self { device, shelves: shelves.collect::<Result<_>>()? })
    }

    /// Starts time again from 0. The tiles stay, but none is wanted.
    pub fn rewind(&mut self) {
        for shelf in &mut self.shelves {
            shelf.slots.iter_mut().for_each(|slot| slot.wanted_until = 0);
            shelf.by_time = (0..shelf.slots.len()).map(|slot| Reverse((0, slot))).collect();
        }
    }

    /// Starts to load the tiles of a sample that is wanted `until` then.
    pub fn prepare(
        &mut self,
        strategy: &Strategy,
        sample: &Sample,
        until: u64,
        delivered: u64,
    ) -> Result<(), Hindrance> {
        let schema = &*strategy.schema;
        for (shelf, (column, _)) in self.shelves.iter_mut().zip(&strategy.held) {
            for &(variable, _) in &column.readers {
                for span in &schema.variables[variable].spans {
                    let member = schema.member(variable, sample, span);
                    let view = &schema.views[variable][member];
                    let origin = Origin { schema, column, member };
                    let (bounds, _) = view.locate(sample, span, &schema.crop.sizes, 0);
                    column.tiles(member, view, &bounds, |tile| shelf.slot(origin, tile, until, delivered).map(drop))?;
                }
            }
        }
        Ok(())
    }

    /// Adds the gathers that bring the held variables of these samples to their batch, and to `loads` what those
    /// must wait for. Each sample's tiles are wanted until its entry of `until`.
    pub fn gather(
        &mut self,
        strategy: &Strategy,
        (samples, until): (&[Sample], &[u64]),
        clock: Clock,
        request: &mut Request,
        loads: &mut Vec<Arc<Load>>,
    ) -> Result<(), Hindrance> {
        let schema = &*strategy.schema;
        for (shelf, (column, _)) in self.shelves.iter_mut().zip(&strategy.held) {
            for &(number, form_number) in &column.readers {
                let variable = &schema.variables[number];
                let form = &column.forms[form_number];
                let output = &schema.outputs[variable.output];
                let target = request.targets.len() as u32;
                let normalise = output.normalise.clone().filter(|_| !form.is_final);
                let conversion = Conversion { normalise, ..Conversion::cast(form.dtype, output.dtype) };
                request.targets.push(Target { output: variable.output, conversion });
                let mut placements: Vec<Placement> = Vec::with_capacity(samples.len() * variable.spans.len());
                let rows = column.whole_rows(schema);
                for (place, (sample, &until)) in samples.iter().zip(until).enumerate() {
                    for span in &variable.spans {
                        let first = place as i64 * output.elements;
                        // Most small samples are one whole row of a tile that is there, and are placed as the last was.
                        if let (Some(cuts), Some(last), [_]) = (rows, placements.last(), &variable.spans[..])
                            && span.offsets.end - span.offsets.start == 1
                            && let row = sample.position.wrapping_add_signed(span.offsets.start)
                            && let start = cuts.cell(row).start
                            && let Some(slot) = shelf.find(&[start, 0], until)
                        {
                            shelf.wait_for(slot, loads);
                            let source = (slot as u64 * form.stride + (row - start) * last.len() as u64) as i64;
                            let base = Offsets { source, output: first + span.start.output, ..last.base };
                            placements.push(Placement { base, ..last.clone() });
                            continue;
                        }
                        let member = schema.member(number, sample, span);
                        let view = &schema.views[number][member];
                        let origin = Origin { schema, column, member };
                        let (bounds, start) = view.locate(sample, span, &schema.crop.sizes, first);
                        column.tiles(member, view, &bounds, |tile| {
                            let (part, start) = overlap(view, &bounds, tile, start);
                            match shelf.slot(origin, tile, until, clock.delivered) {
                                Ok(slot) => {
                                    shelf.wait_for(slot, loads);
                                    placements.push(Placement {
                                        target,
                                        ..placement(column, form, view, slot, tile, &part, start)
                                    });
                                }
                                Err(Hindrance::Full) if clock.is_next => {
                                    let mut binding =
                                        view.array.bind(variable.output, output.dtype, output.normalise.clone())?;
                                    binding.add(request, view.read(&part, start))?;
                                }
                                Err(hindrance) => return Err(hindrance),
                            }
                            Ok(())
                        })?;
                    }
                }
                request.gathers.push(Gather {
                    input: shelf.arenas[form_number].clone(),
                    placements,
                    counters: schema.gathered.clone(),
                });
            }
        }
        Ok(())
    }
}

impl Shelf {
    /// The slot of a tile that is there or on its way, which is now wanted `until` then.
    #[inline]
    fn find(&mut self, key: &[u64], until: u64) -> Option<usize> {
        let number = *self.by_key.get(key)?;
        let slot = &mut self.slots[number];
        slot.wanted_until = slot.wanted_until.max(until);
        Some(number)
    }

    /// Adds a slot's load to those of a batch, unless it is done.
    #[inline]
    fn wait_for(&mut self, slot: usize, loads: &mut Vec<Arc<Load>>) {
        let Slot { load, is_filled, .. } = &mut self.slots[slot];
        *is_filled = *is_filled || load.is_filled();
        if !*is_filled && !loads.last().is_some_and(|last| Arc::ptr_eq(last, load)) {
            loads.push(load.clone());
        }
    }

    /// The slot of a tile, which begins to load if it is not there.
    #[inline]
    fn slot(&mut self, origin: Origin, tile: &Bounds, until: u64, delivered: u64) -> Result<usize, Hindrance> {
        let key = origin.column.key(origin.member, tile);
        if let Some(number) = self.find(&key, until) {
            return Ok(number);
        }
        let number = if self.slots.len() < self.capacity {
            self.slots.len()
        } else {
            self.unwanted(delivered).ok_or(Hindrance::Full)?
        };
        let slot = Slot {
            key: key.clone(),
            wanted_until: until,
            load: Arc::new(self.load(origin, tile, number)?),
            is_filled: false,
        };
        match self.slots.get_mut(number) {
            Some(old) => drop(self.by_key.remove(&std::mem::replace(old, slot).key)),
            None => {
                self.slots.push(slot);
                self.by_time.push(Reverse((until, number)));
            }
        }
        self.by_key.insert(key, number);
        Ok(number)
    }

    /// The slot that has been unwanted longest.
    fn unwanted(&mut self, delivered: u64) -> Option<usize> {
        loop {
            let mut first = self.by_time.peek_mut().filter(|first| first.0.0 <= delivered)?;
            let Reverse((time, number)) = &mut *first;
            let slot = &self.slots[*number];
            // A load that has not succeeded may still write.
            *time = match slot.load.is_filled() {
                true if slot.wanted_until <= *time => return Some(*number),
                true => slot.wanted_until,
                false => slot.wanted_until.max(delivered + 1),
            };
        }
    }

    /// Starts to decode a tile into every form of a slot.
    fn load(&self, Origin { schema, column, member }: Origin, tile: &Bounds, slot: usize) -> Result<Load> {
        let mut request = Request::default();
        for (number, (form, arena)) in column.forms.iter().zip(&self.arenas).enumerate() {
            let variable = &schema.variables[form.variable];
            let view = &schema.views[form.variable][member];
            let own = view
                .axes
                .iter()
                .zip(tile)
                .map(|(axis, range)| if axis.role == Role::Whole { 0..axis.indices.len() } else { range.clone() });
            let (bounds, mut start): (Bounds, _) = (own.collect(), Step { output: 0, ..variable.spans[0].start });
            let cropped = view.axes.iter().zip(&bounds).filter(|(axis, _)| axis.role != Role::Sample);
            start.stats += cropped.map(|(axis, range)| axis.step.stats * range.start as i64).sum::<i64>();
            let mut read = view.read(&bounds, start);
            for ((pick, stride), axis) in read.picks.iter_mut().zip(column.strides(&bounds)).zip(&view.axes) {
                pick.output_step = stride;
                pick.stats_step *= i64::from(axis.role != Role::Sample);
            }
            let normalise = schema.outputs[variable.output].normalise.clone().filter(|_| form.is_final);
            view.array.bind(number, form.dtype, normalise)?.add(&mut request, read)?;

            let bytes = form.stride as usize * form.dtype.size();
            let address = arena.as_ptr().cast_mut().wrapping_add(slot * bytes);
            // SAFETY: the slot lies within the arena, which the clone keeps. No batch reads it before the load has
            // succeeded, and those that read its last tile have been delivered or cancelled.
            let memory = unsafe { Borrowed::new(address, bytes, arena.device(), None, Arc::new(arena.clone())) };
            request.outputs.push(Tensor::borrow(memory, vec![form.stride], form.dtype)?);
        }
        let engine = &schema.engine;
        let filled = Arc::new(Semaphore::new(0));
        // SAFETY: each output takes one dense read, and the slot is this load's alone.
        let execution = unsafe { engine.execute(request) };
        let signal = filled.clone();
        let work = async move { execution.await.map(|()| signal.close()) };
        Ok(Load { job: JobHandle::start_among_peers(&engine.context().quota, engine.settings.timeout, work), filled })
    }
}

/// The part of `bounds` that lies in a tile, and where that begins if `bounds` begins at `start`.
#[inline]
fn overlap(view: &View, bounds: &Bounds, tile: &Bounds, mut start: Step) -> (Bounds, Step) {
    let part = view.axes.iter().zip(bounds).zip(tile).map(|((axis, wanted), held)| {
        let first = wanted.start.max(held.start);
        start = start.plus(axis.step, first - wanted.start);
        first..wanted.end.min(held.end)
    });
    (part.collect(), start)
}

/// Where a `part` of the tile in `slot` is in its arena, and where it goes.
#[inline]
fn placement(
    column: &Column,
    form: &Form,
    view: &View,
    slot: usize,
    tile: &Bounds,
    part: &Bounds,
    start: Step,
) -> Placement {
    let strides = column.strides(tile);
    let is_late = i64::from(!form.is_final);
    let base = Offsets { source: slot as i64 * form.stride as i64, output: start.output, stats: start.stats * is_late };
    let mut placement = Placement { base, ..Placement::default() };
    for &axis in &column.axes {
        let Step { output, stats } = view.axes[axis].step;
        let source = strides[axis];
        placement.base.source += (part[axis].start - tile[axis].start) as i64 * source;
        let step = Offsets { source, output, stats: stats * is_late };
        placement.push(Axis::Strided { len: (part[axis].end - part[axis].start) as usize, step });
    }
    placement
}
