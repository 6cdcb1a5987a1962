//! Feeds a trainer with batches.
//!
//! What never changes is worked out when a loader is built: [`schema`] says what a sample holds, [`samples`] which
//! there are, given the gaps that [`time`] finds, [`order`] when each comes, and [`strategy`] how each array is read.
//!
//! A batch then goes through three stages. The [`sampler`] says which samples it holds. The [`planner`] says what must be
//! read for them, by each field's [`geometry`], and through the shuffle [`buffer`] where samples share chunks. Neither
//! does any I/O. [`prefetch`] has each plan carried out by [`submit`], and hands the batches over in turn.

mod batch;
mod batches;
mod buffer;
mod column;
mod control;
mod crop;
mod depth;
mod field;
mod fingerprint;
mod fork_safe;
mod geometry;
mod options;
mod order;
mod planner;
mod prefetch;
mod progress;
mod progressions;
pub(crate) mod random;
mod ranges;
mod ranks;
mod sample;
mod sampler;
mod samples;
mod schema;
mod sources;
mod state;
mod stats;
mod strategy;
mod submit;
mod time;
mod variables;
mod view;

use std::{
    fmt,
    path::PathBuf,
    sync::{Arc, atomic::Ordering},
};

pub use batch::{Batch, Positions};
pub use batches::Batches;
use control::{Control, Core};
pub use crop::Edges;
pub use field::{Field, Statistic};
use fingerprint::Fingerprint;
use fork_safe::ForkSafe;
pub use options::{Gaps, LoaderBuilder, LoaderSource, Shuffle};
use order::{Cursor, Ranks};
use samples::{SampleRules, Samples};
use schema::Schema;
pub use state::LoaderState;
use state::{Identity, Resumption};
pub use stats::LoaderStats;
use stats::Meter;
use strategy::{SamplingOptions, Strategy};
use submit::Destination;
use time::TimeFacts;
pub(crate) use variables::open_variables;

use crate::{
    error::{Result, bail, error},
    limits,
    runtime::{PerProcess, launcher, machine, warn},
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
pub struct Loader {
    core: Arc<Core>,
    wishes: SamplingOptions,
    /// The strategy that the loader has without any state.
    fresh: Arc<Strategy>,
    fingerprint: Fingerprint,
    version_1_rules: SampleRules,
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
        let time = TimeFacts::read(&schema, options.choice.given(schema.length)?.hull(), options.gaps)?;
        let rules = SampleRules {
            length: schema.length,
            offsets: schema.offsets.clone(),
            breaks: time.breaks,
            choice: options.choice,
            crop: schema.crop.clone(),
            is_shuffled: shuffle != Shuffle::Off,
            weighs_each_box: false,
        };
        let samples = Samples::new(&rules)?;
        if samples.len() == 0 {
            warn(format!(
                "the loader has no samples: of {} positions, the offsets, indices, exclusions and gaps leave none",
                schema.length
            ));
        }
        let fingerprint = Fingerprint::new(&schema, &rules, &samples, &time.start_times);
        let version_1_rules = rules.into_version_1(options.stride.is_some_and(|strides| !strides.is_empty()));
        let wishes = SamplingOptions { shuffle, buffer, seed, batching };
        let fresh = Arc::new(Strategy::new(schema.clone(), Arc::new(samples), wishes, None));
        fresh.warning.iter().cloned().for_each(warn);
        let control = ForkSafe::new(Control {
            usual: fresh.clone(),
            version_1: None,
            cursor: Cursor::start(0, ranks),
            resumes: true,
            ticket: 0,
            meter: Meter::new(&schema),
            streams: Vec::new(),
        });
        let core = Core { schema, devices, progress, control, queues: PerProcess::new(), closed: false.into() };
        core.devices()?;
        Ok(Self { core: Arc::new(core), wishes, fresh, fingerprint, version_1_rules })
    }

    /// How many batches this rank has in a whole epoch.
    pub fn len(&self) -> u64 {
        self.core.control.read(|control| control.strategy().order.batches(control.cursor.ranks))
    }

    /// Whether an epoch has no batch.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Begins the next epoch; or goes on with this one, after [`Self::load_state_dict`] or [`Self::set_epoch`].
    pub fn iter(&self) -> Batches {
        Batches::new(self.core.clone())
    }

    /// The epoch under way, or the next one once an iterator has ended.
    pub fn epoch(&self) -> u64 {
        self.core.control.read(|control| control.cursor.epoch)
    }

    /// Chooses the epoch of the next iterator. If it is the one under way, that iterator keeps the position.
    pub fn set_epoch(&self, epoch: u64) {
        self.core.control.update(|control| {
            let cursor = &control.cursor;
            control.move_to(if epoch == cursor.epoch { cursor.clone() } else { Cursor::start(epoch, cursor.ranks) });
        });
    }

    /// The position after the batches that have been given. A state saved by one rank can resume any rank that has had
    /// the same number of batches.
    pub fn state_dict(&self) -> LoaderState {
        self.core.control.read(|control| {
            let scheme = &control.strategy().order.scheme;
            LoaderState::new(&self.identity(), scheme, &control.cursor, control.version_1.is_some())
        })
    }

    /// Makes the next iterator go on from a saved position.
    ///
    /// With the same number of ranks and batch size, the batches are those that would have come. With others, each
    /// sample that was not yet seen still comes once. The state of a loader with other samples or another seed is
    /// refused. A state of version 1 finishes its epoch on the samples that it was saved for.
    pub fn load_state_dict(&self, state: &LoaderState) -> Result<()> {
        let Resumption { scheme, mut cursor, version_1_samples } = state.resume(&self.identity())?;
        let strategy = |samples| Arc::new(Strategy::new(self.core.schema.clone(), samples, self.wishes, Some(&scheme)));
        let known = [self.core.control.read(|control| control.usual.clone()), self.fresh.clone()];
        let version_1 = version_1_samples.map(|samples| strategy(Arc::new(samples)));
        let usual = match known.into_iter().find(|known| known.order.scheme == scheme) {
            _ if version_1.is_some() => self.fresh.clone(),
            Some(known) => known,
            None => strategy(self.fresh.order.samples.clone()),
        };
        self.core.control.update(|control| {
            let before = control.strategy().clone();
            control.usual = usual;
            cursor.hand_to(control.cursor.ranks);
            control.move_to(cursor);
            control.version_1 = version_1;
            control.ticket += u64::from(!Arc::ptr_eq(&before, control.strategy()));
        });
        Ok(())
    }

    fn identity(&self) -> Identity<'_> {
        Identity { order: &self.fresh.order, fingerprint: &self.fingerprint, version_1_rules: &self.version_1_rules }
    }

    /// The work done so far, by stage.
    pub fn stats(&self) -> LoaderStats {
        let control = self.core.control.read(Control::clone);
        control.meter.stats(control.strategy())
    }

    /// Does [`Tensor::record_stream`](crate::Tensor::record_stream) for each tensor of every later batch.
    ///
    /// # Safety
    ///
    /// The stream must outlive those tensors and their exports.
    pub unsafe fn record_stream(&self, stream: usize) {
        self.core
            .control
            .update(|Control { streams, .. }| streams.extend((!streams.contains(&stream)).then_some(stream)));
    }

    /// Stops the work in the background, frees the shuffle buffer, and makes later batches fail. A handle that was
    /// given as the source stays open.
    pub fn close(&self) {
        self.core.closed.store(true, Ordering::SeqCst);
        // Whoever is waiting for a batch does this afterwards.
        if let Ok(mut queues) = self.core.queues.get().try_lock() {
            queues.clear();
        }
    }

    /// The names of the fields.
    #[doc(hidden)]
    pub fn names(&self) -> &[String] {
        &self.core.schema.names
    }

    /// The absolute paths or URLs of the stores, unless the source was handles.
    #[doc(hidden)]
    pub fn paths(&self) -> &[PathBuf] {
        &self.core.schema.paths
    }

    /// Whether the source is an array, and not a group.
    #[doc(hidden)]
    pub fn reads_an_array(&self) -> bool {
        self.core.schema.variables[0].name.is_empty()
    }

    /// How many distinct samples there are.
    #[doc(hidden)]
    pub fn samples(&self) -> u64 {
        self.fresh.order.samples.len()
    }

    /// The rank and the world size that are in use.
    #[doc(hidden)]
    pub fn ranks(&self) -> (u64, u64) {
        self.core.control.read(|control| (control.cursor.ranks.rank, control.cursor.ranks.world_size))
    }

    /// Takes another place among the ranks, for a framework that makes its processes after the loader.
    #[doc(hidden)]
    pub fn set_ranks(&self, rank: u64, world_size: u64) -> Result<()> {
        let ranks = Ranks::new(rank, world_size)?;
        let engine = &self.core.schema.engine;
        if engine.settings.threads.is_none() {
            engine.context().quota.narrow(machine::core_share_among(launcher::local_ranks(Some(world_size))));
        }
        self.core.control.update(|control| {
            control.ticket += u64::from(ranks != control.cursor.ranks);
            control.cursor.hand_to(ranks);
        });
        Ok(())
    }

    /// Reads the samples of these numbers now, for a caller that has its own sampler.
    #[doc(hidden)]
    pub fn read(&self, numbers: &[i64]) -> Result<Batch> {
        let order = &self.fresh.order;
        let epoch = self.epoch();
        let schema = &self.core.schema;
        let count = order.samples.len();
        let samples = numbers.iter().map(|&given| {
            let number = if given < 0 { count.checked_add_signed(given) } else { Some(given as u64) };
            let number = number.filter(|&number| number < count);
            number
                .map(|number| order.sample(epoch, number))
                .ok_or_else(|| error!(Selection, "index {given} is out of bounds for {count} samples"))
        });
        let samples = samples.collect::<Result<Vec<_>>>()?;
        Destination::upload(schema, self.core.devices()?[0])?.read(schema, &samples)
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
        let schema = &self.core.schema;
        write!(f, "Loader({} batches of {}", self.len(), self.wishes.batching.size)?;
        for (name, output) in schema.names.iter().zip(&schema.outputs) {
            write!(f, ", {name:?}: {} {:?}", output.dtype, output.shape)?;
        }
        f.write_str(")")
    }
}
