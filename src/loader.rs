//! Feeds a trainer with batches.
//!
//! What never changes is worked out when a loader is built: [`schema`] says what a sample holds, [`samples`] which
//! there are, [`order`] when each comes, and [`strategy`] how each array is read. Then [`schedule`] starts a job for
//! each batch, through the shuffle [`buffer`] where samples share chunks, and [`prefetch`] hands them over in turn.

mod batch;
mod batches;
mod buffer;
mod column;
mod depth;
mod field;
mod options;
mod order;
mod prefetch;
mod progress;
pub(crate) mod random;
mod ranges;
mod ranks;
mod samples;
mod schedule;
mod schema;
mod sources;
mod state;
mod stats;
mod strategy;
mod view;

use std::{
    fmt,
    path::PathBuf,
    sync::{Arc, Mutex},
};

pub use batch::{Batch, Positions};
pub use batches::Batches;
pub use field::{Field, Statistic};
pub use options::{LoaderBuilder, LoaderSource, Shuffle, ranges};
use order::{Cursor, Ranks};
use prefetch::Prefetch;
use samples::Samples;
use schema::Schema;
pub use state::LoaderState;
pub use stats::LoaderStats;
use stats::Meter;
use strategy::{Strategy, Wishes};

use crate::{
    Device,
    error::{Result, bail, error},
    fetch::Request,
    limits,
    runtime::{ForkProof, PerProcess, launcher, machine, warn},
};

/// Gives batches of samples, which it reads and decodes in the background.
///
/// ```no_run
/// use zarrdirect::{Field, Loader, Shuffle};
///
/// let loader = Loader::builder("era5/*.zarr")
///     .field("x", Field::stack(["t", "u", "z"]).offsets([-1, 0]))
///     .field("y", Field::new("t").offsets([1]))
///     .dim("time")
///     .batch_size(8)
///     .shuffle(Shuffle::Auto)
///     .build()?;
/// for batch in &loader {
///     println!("{:?}", batch?["x"]);
/// }
/// # Ok::<(), zarrdirect::Error>(())
/// ```
///
/// Its work stops when it and its iterators are dropped.
pub struct Loader(Arc<Core>);

/// What a loader shares with its iterators.
struct Core {
    schema: Arc<Schema>,
    wishes: Wishes,
    devices: Vec<Option<Device>>,
    progress: bool,
    /// It is never held during a wait.
    control: ForkProof<Control>,
    /// It is held while a batch is waited for.
    prefetch: PerProcess<Mutex<Option<Prefetch>>>,
}

struct Control {
    strategy: Arc<Strategy>,
    cursor: Cursor,
    /// Whether the next iterator goes on from the cursor, instead of beginning the next epoch.
    resumes: bool,
    /// Which iterator moves the cursor. Earlier ones go on, but no longer count.
    ticket: u64,
    meter: Meter,
    /// The CUDA streams that use every batch.
    streams: Vec<usize>,
    is_closed: bool,
}

impl Control {
    fn move_to(&mut self, cursor: Cursor) {
        self.ticket += u64::from(cursor != self.cursor);
        (self.cursor, self.resumes) = (cursor, true);
    }
}

impl Loader {
    /// Begins the options of a loader over a path, a URL, a glob, a list of them or an open handle.
    pub fn builder(source: impl Into<LoaderSource>) -> LoaderBuilder {
        LoaderBuilder::new(source.into())
    }

    fn new(options: LoaderBuilder) -> Result<Self> {
        let LoaderBuilder { shuffle, shuffle_buffer: buffer, seed, batching, progress, .. } = options;
        let devices =
            options.devices.as_ref().map_or(vec![None], |devices| devices.iter().copied().map(Some).collect());
        if !(1..=limits::BATCH_SIZE).contains(&batching.size) {
            bail!(InvalidArgument, "batch_size must be from 1 to {}, not {}", limits::BATCH_SIZE, batching.size);
        }
        if devices.is_empty() || !batching.size.is_multiple_of(devices.len() as u64) {
            bail!(
                InvalidArgument,
                "a batch of {} cannot be split evenly among {} devices",
                batching.size,
                devices.len()
            );
        }
        let ranks = Ranks::find(options.rank, options.world_size)?;
        let schema = Arc::new(Schema::new(&options)?);
        let samples = Samples::new(
            schema.length,
            &schema.offsets,
            &options.choice,
            schema.crop.clone(),
            shuffle != Shuffle::Off,
        )?;
        if samples.len() == 0 {
            warn(format!(
                "the loader has no samples: of {} positions, the offsets, indices and exclusions leave none",
                schema.length
            ));
        }
        let wishes = Wishes { shuffle, buffer, seed, batching };
        let control = ForkProof::new(Control {
            strategy: Arc::new(Strategy::new(schema.clone(), Arc::new(samples), wishes, None)),
            cursor: Cursor::start(0, ranks),
            resumes: true,
            ticket: 0,
            meter: Meter::new(&schema),
            streams: Vec::new(),
            is_closed: false,
        });
        let core = Core { schema, wishes, devices, progress, control, prefetch: PerProcess::new() };
        core.devices()?;
        Ok(Self(Arc::new(core)))
    }

    /// How many batches this rank has in a whole epoch.
    pub fn len(&self) -> u64 {
        let control = self.0.control.lock();
        control.strategy.order.batches(control.cursor.ranks)
    }

    /// Whether an epoch has no batch.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Begins the next epoch; or goes on with this one, after [`Self::load_state_dict`] or [`Self::set_epoch`].
    pub fn iter(&self) -> Batches {
        Batches::new(self.0.clone())
    }

    /// The epoch under way, or the next one once an iterator has ended.
    pub fn epoch(&self) -> u64 {
        self.0.control.lock().cursor.epoch
    }

    /// Chooses the epoch of the next iterator. If it is the one under way, that iterator keeps the position.
    pub fn set_epoch(&self, epoch: u64) {
        let mut control = self.0.control.lock();
        let cursor = &control.cursor;
        let cursor = if epoch == cursor.epoch { cursor.clone() } else { Cursor::start(epoch, cursor.ranks) };
        control.move_to(cursor);
    }

    /// The position after the batches that have been given. Any rank's serves all that have had as many.
    pub fn state_dict(&self) -> LoaderState {
        let control = self.0.control.lock();
        LoaderState::new(&control.strategy.order, &control.cursor)
    }

    /// Makes the next iterator go on from a saved position.
    ///
    /// With the same number of ranks and batch size, the batches are those that would have come. With others, each
    /// sample that was not yet seen still comes once. The state of a loader with other samples or another seed is
    /// refused.
    pub fn load_state_dict(&self, state: &LoaderState) -> Result<()> {
        let mut control = self.0.control.lock();
        let order = control.strategy.order.clone();
        let (scheme, cursor) = state.resume(&order, control.cursor.ranks)?;
        if *scheme != order.scheme {
            control.strategy =
                Arc::new(Strategy::new(self.0.schema.clone(), order.samples.clone(), self.0.wishes, Some(scheme)));
            control.ticket += 1;
        }
        control.move_to(cursor);
        Ok(())
    }

    /// The work done so far, by stage.
    pub fn stats(&self) -> LoaderStats {
        let control = self.0.control.lock();
        control.meter.stats(&control.strategy)
    }

    /// Does [`Tensor::record_stream`](crate::Tensor::record_stream) for each tensor of every later batch.
    ///
    /// # Safety
    ///
    /// The stream must outlive those tensors and their exports.
    pub unsafe fn record_stream(&self, stream: usize) {
        let streams = &mut self.0.control.lock().streams;
        streams.extend((!streams.contains(&stream)).then_some(stream));
    }

    /// Stops the work in the background, frees the shuffle buffer, and makes later batches fail. A handle that was
    /// given as the source stays open.
    pub fn close(&self) {
        self.0.control.lock().is_closed = true;
        // Whoever is waiting for a batch does this afterwards.
        if let Ok(mut prefetch) = self.0.prefetch.get().try_lock() {
            *prefetch = None;
        }
    }

    /// The names of the fields.
    #[doc(hidden)]
    pub fn names(&self) -> &[String] {
        &self.0.schema.names
    }

    /// The absolute paths or URLs of the stores, unless the source was handles.
    #[doc(hidden)]
    pub fn paths(&self) -> &[PathBuf] {
        &self.0.schema.paths
    }

    /// Whether the source is an array, and not a group.
    #[doc(hidden)]
    pub fn reads_an_array(&self) -> bool {
        self.0.schema.variables[0].name.is_empty()
    }

    /// How many distinct samples there are.
    #[doc(hidden)]
    pub fn samples(&self) -> u64 {
        self.0.control.lock().strategy.order.samples.len()
    }

    /// Takes another place among the ranks, for a framework that makes its processes after the loader.
    #[doc(hidden)]
    pub fn set_ranks(&self, rank: u64, world_size: u64) -> Result<()> {
        let (ranks, engine) = (Ranks::new(rank, world_size)?, &self.0.schema.engine);
        if engine.settings.threads.is_none() {
            engine.context().lane.narrow(machine::core_share_among(launcher::local_ranks(Some(world_size))));
        }
        let mut control = self.0.control.lock();
        control.ticket += u64::from(ranks != control.cursor.ranks);
        control.cursor.hand_to(ranks);
        Ok(())
    }

    /// Reads the samples of these numbers now, for a caller that has its own sampler.
    #[doc(hidden)]
    pub fn read(&self, numbers: &[i64]) -> Result<Batch> {
        let (order, epoch) = {
            let control = self.0.control.lock();
            (control.strategy.order.clone(), control.cursor.epoch)
        };
        let (schema, count) = (&self.0.schema, order.samples.len());
        let samples = numbers.iter().map(|&given| {
            let number = if given < 0 { count.checked_add_signed(given) } else { Some(given as u64) };
            let number = number.filter(|&number| number < count);
            number
                .map(|number| order.sample(epoch, number))
                .ok_or_else(|| error!(Selection, "index {given} is out of bounds for {count} samples"))
        });
        let samples = samples.collect::<Result<Vec<_>>>()?;
        let mut request =
            Request { outputs: schema.allocate(self.0.devices()?[0], samples.len(), 0)?, ..Request::default() };
        (0..schema.variables.len()).try_for_each(|variable| schema.read_directly(&mut request, variable, &samples))?;
        let tensors = schema.engine.start(request, true).wait()?;
        Ok(Batch::new(schema.names.clone(), samples.len(), [&tensors[..]].into_iter(), schema.positions(&samples)?))
    }
}

impl Core {
    /// The devices of this process, which in a forked child may not be its parent's.
    fn devices(&self) -> Result<Arc<[Device]>> {
        self.devices.iter().map(|&device| self.schema.engine.device(device)).collect()
    }
}

impl IntoIterator for &Loader {
    type Item = Result<Batch>;
    type IntoIter = Batches;

    fn into_iter(self) -> Batches {
        self.iter()
    }
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let schema = &self.0.schema;
        write!(f, "Loader({} batches of {}", self.len(), self.0.wishes.batching.size)?;
        for (name, output) in schema.names.iter().zip(&schema.outputs) {
            write!(f, ", {name:?}: {} {:?}", output.dtype, output.shape)?;
        }
        f.write_str(")")
    }
}
