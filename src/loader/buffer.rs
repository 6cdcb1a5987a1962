//! The memory of the shuffle buffer, and the jobs that decode tiles into it.
//!
//! The planner decides which tile each slot holds. This module only carries out its loads.

use std::sync::Arc;

use foldhash::HashMap;
use tokio::sync::SetOnce;

use super::{
    column::{Column, TileFormat},
    planner::{CacheId, SlotId, TileLoad},
    schema::Schema,
};
use crate::{Device, Tensor, error::Result, fetch::Request, runtime::JobHandle, tensor::Borrowed};

/// In host memory, a tile of at least this size gets a request of its own, so that each thread takes a tile. Threads that
/// decode the chunks of one tile together pass its cache lines back and forth.
const LARGE_HOST_TILE_BYTES: u64 = 128 << 10;

/// A job that fills some slots with one request.
pub struct LoadJob {
    pub job: JobHandle<()>,
    pub slots: Vec<SlotId>,
    /// This is set once every slot is filled.
    filled: Arc<SetOnce<()>>,
}

impl LoadJob {
    pub fn is_filled(&self) -> bool {
        self.filled.initialized()
    }

    /// Waits until the tiles are there. If the load fails it never ends, and the caller learns why from [`Self::job`].
    pub fn filled(&self) -> impl Future<Output = ()> + Send + use<> {
        let filled = self.filled.clone();
        async move { *filled.wait().await }
    }
}

/// The slots of every buffered column, on each device of a loader. Dropping it cancels its loads.
pub struct ShuffleBuffer {
    schema: Arc<Schema>,
    columns: Arc<[Column]>,
    /// For each format of a column, one tensor holds all of its slots, so that a batch takes one gather.
    arenas: HashMap<CacheId, Vec<Tensor>>,
    /// The loads that have not been seen to succeed.
    running: Vec<Arc<LoadJob>>,
    /// The same loads, by each of their slots.
    by_slot: HashMap<SlotId, Arc<LoadJob>>,
}

impl ShuffleBuffer {
    /// A buffer that has no memory until [`Self::allocate`] is called.
    pub fn new(schema: Arc<Schema>, columns: Arc<[Column]>) -> Self {
        Self { schema, columns, arenas: HashMap::default(), running: Vec::new(), by_slot: HashMap::default() }
    }

    /// Allocates the slots for batches that are split among these devices, unless that has been done.
    pub fn allocate(&mut self, devices: &[Device]) -> Result<()> {
        if !self.arenas.is_empty() {
            return Ok(());
        }
        let mut arenas = HashMap::default();
        for (shard, &device) in devices.iter().enumerate().filter(|(shard, device)| !devices[..*shard].contains(device))
        {
            // Only the batch is copied to a GPU, so only the batch needs to be pinned.
            let device = if device == Device::Pinned { Device::Cpu } else { device };
            for (column, Column { formats, slots, .. }) in self.columns.iter().enumerate() {
                let arena = |format: &TileFormat| {
                    let arena = self.schema.engine.allocate(device, vec![*slots as u64, format.stride], format.dtype);
                    arena.map_err(|error| error.within("the shuffle buffer, which `shuffle_buffer` bounds"))
                };
                arenas.insert(CacheId { shard, column }, formats.iter().map(arena).collect::<Result<_>>()?);
            }
        }
        self.arenas = arenas;
        Ok(())
    }

    /// One format of a column, and the tensor that holds its slots.
    pub fn arena(&self, cache: CacheId, format: usize) -> (&TileFormat, &Tensor) {
        (&self.columns[cache.column].formats[format], &self.arenas[&cache][format])
    }

    /// Starts to load these tiles: with one request for each device, or with one for each tile if `one_by_one`.
    /// A large tile in host memory always has its own.
    ///
    /// # Safety
    ///
    /// No other load may write to the slots, and no gather may read them, until this load has succeeded.
    pub unsafe fn start_loads(&mut self, mut tiles: Vec<TileLoad>, one_by_one: bool) -> Vec<Arc<LoadJob>> {
        let goes_alone = |TileLoad { slot: SlotId { cache, .. }, .. }: &TileLoad| {
            let is_large = self.columns[cache.column].value_bytes() >= LARGE_HOST_TILE_BYTES;
            one_by_one || (is_large && self.arenas[cache][0].device() == Device::Cpu)
        };
        tiles.sort_by_key(|tile| (tile.slot.cache.shard, goes_alone(tile)));
        let engine = &self.schema.engine;
        let mut started = Vec::new();
        for tiles in tiles.chunk_by(|a, b| !goes_alone(b) && a.slot.cache.shard == b.slot.cache.shard && !goes_alone(a))
        {
            // SAFETY: the caller promises that the slots are this load's alone.
            let requests = tiles.iter().map(|tile| unsafe { self.request(tile) }).collect::<Result<Vec<_>>>();
            // SAFETY: each output is a slot of its own, and takes one dense read.
            let execution = requests.map(|requests| unsafe { engine.execute(Request::merged(requests)) });
            let filled = Arc::new(SetOnce::new());
            let signal = filled.clone();
            // The slots are claimed, so even a request that cannot be made needs a job, which reports the error.
            let work = async move { execution?.await.map(|()| _ = signal.set(())) };
            let job = JobHandle::start_among_peers(&engine.context().quota, engine.settings.timeout, work);
            let load = Arc::new(LoadJob { job, slots: tiles.iter().map(|tile| tile.slot).collect(), filled });
            self.by_slot.extend(load.slots.iter().map(|&slot| (slot, load.clone())));
            started.push(load);
        }
        self.running.extend(started.iter().cloned());
        started
    }

    /// The request that decodes a tile into every format of its slot.
    ///
    /// # Safety
    ///
    /// As for [`Self::start_loads`].
    unsafe fn request(&self, TileLoad { slot, source_index, tile }: &TileLoad) -> Result<Request> {
        let column = &self.columns[slot.cache.column];
        let mut request = Request::default();
        for (number, (format, arena)) in column.formats.iter().zip(&self.arenas[&slot.cache]).enumerate() {
            let variable = &self.schema.variables[format.variable];
            let array = &self.schema.arrays[format.variable][*source_index];
            let mut binding = if format.is_final {
                self.schema.outputs[variable.output].bind(array, number)?
            } else {
                array.bind(number, format.dtype, None)?
            };
            binding.add(&mut request, column.tile_read(variable, *source_index, tile))?;

            let bytes = format.stride as usize * format.dtype.size();
            let address = arena.as_ptr().cast_mut().wrapping_add(slot.number * bytes);
            // SAFETY: the slot lies within the arena, which the clone keeps alive, and the caller has the slot alone.
            let memory = unsafe { Borrowed::new(address, bytes, arena.device(), None, Arc::new(arena.clone())) };
            request.outputs.push(Tensor::borrow(memory, vec![format.stride], format.dtype)?);
        }
        Ok(request)
    }

    /// The loads of these slots, each once. No slot may have been reported by [`Self::collect_loaded`].
    pub fn loads_of(&self, slots: &[SlotId]) -> Vec<Arc<LoadJob>> {
        let mut seen = foldhash::HashSet::default();
        slots.iter().map(|slot| &self.by_slot[slot]).filter(|load| seen.insert(Arc::as_ptr(load))).cloned().collect()
    }

    /// Reports each slot whose load has succeeded since the last call.
    pub fn collect_loaded(&mut self, mut report: impl FnMut(SlotId)) {
        for load in self.running.extract_if(.., |load| load.is_filled()) {
            for slot in &load.slots {
                self.by_slot.remove(slot);
                report(*slot);
            }
        }
    }
}
