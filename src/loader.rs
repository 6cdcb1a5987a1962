//! Feeds a trainer with batches.
//!
//! What never changes is worked out when a loader is built. [`inputs`] opens the sources, [`schema`] says what a sample
//! holds, and [`rules`] gathers what the options and the coordinates say about samples. From those rules alone,
//! [`samples`] says which samples there are, and [`order`] when each comes. [`strategy`] says how each array is read.
//!
//! A batch then goes through three stages. The [`sampler`] says which samples it holds. The [`planner`] says what must be
//! read for them, by each field's [`geometry`], and through the shuffle [`buffer`] where samples share chunks. Neither
//! does any I/O. [`prefetch`] has each plan carried out by [`submit`], and hands the batches over in turn.

mod batch;
mod batches;
mod boxes;
mod buffer;
mod column;
mod control;
mod crop;
mod depth;
mod episodes;
mod field;
mod fingerprint;
mod fork_safe;
mod geometry;
mod inputs;
mod offset;
mod options;
mod order;
mod planner;
mod positions;
mod prefetch;
mod progress;
mod progressions;
pub(crate) mod random;
mod ranges;
mod ranks;
mod rules;
mod sample;
mod sampler;
mod samples;
mod schema;
mod sources;
mod sparse;
mod sparse_source;
mod state;
mod stats;
mod strategy;
mod submit;
mod time;
mod variables;
mod view;

use std::{
    fmt,
    ops::Range,
    path::PathBuf,
    sync::{Arc, atomic::Ordering},
};

pub use batch::{Batch, Csr};
pub use batches::Batches;
pub use boxes::Boxes;
use boxes::BoxesByEpoch;
use control::{Control, Core};
pub use crop::Edges;
pub use field::{Field, Statistic};
use fingerprint::Fingerprint;
use fork_safe::ForkSafe;
use inputs::Inputs;
pub use offset::Offset;
pub use options::{EpisodeEnds, Gaps, LoaderBuilder, LoaderSource, Shuffle};
use order::{Cursor, Ranks, Scheme};
use positions::PositionRules;
pub use positions::Positions;
use samples::{Choice, SampleRules, Samples};
use schema::Schema;
use sources::StoreList;
pub use state::LoaderState;
use state::{Identity, Resumption};
pub use stats::LoaderStats;
use stats::Meter;
use strategy::{SamplingOptions, Strategy};
use submit::BatchDevice;
pub(crate) use variables::open_variables;

use crate::{
    Label,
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
    sampling: SamplingOptions,
    /// The strategy that the loader has without any state.
    fresh: Arc<Strategy>,
    fingerprint: Fingerprint,
    version_1_rules: SampleRules,
    /// The function that gives each epoch's boxes, and the rules that its tables join.
    by_epoch: Option<(BoxesByEpoch, SampleRules)>,
    stores: Vec<StoreList>,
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
        rules::check_options(&options)?;
        let inputs = Inputs::open(&options)?;
        let mut schema = Schema::new(&options, &inputs)?;
        let (rules, start_times) = rules::gather(&options, &inputs, &schema)?;
        schema.position_rules = options.positions.then(|| PositionRules {
            windows: rules.windows.clone(),
            field_offsets: inputs.fields.iter().map(|(_, field)| field.offsets.clone()).collect(),
        });
        let schema = Arc::new(schema);
        let by_epoch = options.boxes_by_epoch.clone().map(|tables| (tables, rules.clone()));
        let (samples, fingerprint) = match &by_epoch {
            Some(by_epoch) => {
                // The fingerprint holds for every epoch, so it knows only the positions that a table may name.
                let choice = Choice { weights: None, ..rules.choice.clone() };
                let allowed = Samples::new(&SampleRules { choice, ..rules.clone() })?;
                (samples_of_epoch(by_epoch, 0)?, Fingerprint::new(&options, &schema, &allowed, &start_times))
            }
            None => {
                let samples = Samples::new(&rules)?;
                let fingerprint = Fingerprint::new(&options, &schema, &samples, &start_times);
                (samples, fingerprint)
            }
        };
        if samples.len() == 0 {
            warn(format!(
                "the loader has no samples: of {} positions, its offsets, selections, episodes and gaps leave none",
                schema.length
            ));
        }
        let version_1_rules = rules.into_version_1(options.stride.is_some_and(|strides| !strides.is_empty()));
        let sampling = SamplingOptions { shuffle, buffer, seed, batching };
        let fresh = Arc::new(Strategy::new(schema.clone(), Arc::new(samples), sampling, None));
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
        Ok(Self {
            core: Arc::new(core),
            sampling,
            fresh,
            fingerprint,
            version_1_rules,
            by_epoch,
            stores: inputs.stores,
        })
    }

    /// How many batches this rank has in a whole epoch.
    pub fn len(&self) -> u64 {
        // If getting the table of boxes fails here, it fails again when the epoch begins, and is reported there.
        drop(self.prepare(false));
        self.known_len()
    }

    /// As [`Self::len`], by the table of boxes that was asked for last.
    fn known_len(&self) -> u64 {
        self.core.control.read(|control| control.strategy().order.batches(control.cursor.ranks))
    }

    /// Whether an epoch has no batch.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Begins the next epoch; or goes on with this one, after [`Self::load_state_dict`] or [`Self::set_epoch`].
    pub fn iter(&self) -> Batches {
        match self.prepare(true) {
            Ok(()) => Batches::new(self.core.clone()),
            Err(error) => Batches::failed(self.core.clone(), error),
        }
    }

    /// The path or URL of each source: of each sample's if the sources are the samples, by its `index`, and otherwise
    /// of each joined store. The sources of an OME-Zarr plate are its images. For sources side by side, these are the
    /// first one's.
    pub fn sources(&self) -> &[String] {
        &self.stores[0].locations
    }

    /// The positions of each episode along the sample dimension, by its number. Without episodes the list is empty.
    pub fn episodes(&self) -> &[Range<u64>] {
        self.fresh.order.samples.windows.episodes.as_deref().unwrap_or_default()
    }

    /// Asks for the table of boxes of the present epoch, or of the one that an iterator `begins`, if a function gives
    /// the tables and that one is not yet known.
    #[doc(hidden)]
    pub fn prepare(&self, begins: bool) -> Result<()> {
        let Some(by_epoch) = &self.by_epoch else { return Ok(()) };
        let (epoch, usual) = self.core.control.read(|control| {
            (control.cursor.epoch.wrapping_add(u64::from(begins && !control.resumes)), control.usual.clone())
        });
        if usual.order.samples.only_epoch != Some(epoch) {
            let strategy = self.strategy(Arc::new(samples_of_epoch(by_epoch, epoch)?), &usual.order.scheme);
            self.core.control.update(|control| control.usual = strategy);
        }
        Ok(())
    }

    fn strategy(&self, samples: Arc<Samples>, scheme: &Scheme) -> Arc<Strategy> {
        Arc::new(Strategy::new(self.core.schema.clone(), samples, self.sampling, Some(scheme)))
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
            LoaderState::new(&self.identity(), &control.strategy().order, &control.cursor, control.version_1.is_some())
        })
    }

    /// Makes the next iterator go on from a saved position.
    ///
    /// With the same number of ranks and batch size, the batches are those that would have come. With others, each
    /// sample that was not yet seen still comes once. The state of a loader with other samples or another seed is
    /// refused. A state of version 1 finishes its epoch on the samples that it was saved for.
    pub fn load_state_dict(&self, state: &LoaderState) -> Result<()> {
        let Resumption { scheme, mut cursor, version_1_samples, boxes } = state.resume(&self.identity())?;
        let strategy = |samples| self.strategy(samples, &scheme);
        let known = [self.core.control.read(|control| control.usual.clone()), self.fresh.clone()];
        let version_1 = version_1_samples.map(|samples| strategy(Arc::new(samples)));
        let usual = match known.into_iter().find(|known| known.order.scheme == scheme) {
            _ if version_1.is_some() => self.fresh.clone(),
            _ if let Some((by_epoch, saved)) = self.by_epoch.as_ref().zip(boxes) => {
                let samples = samples_of_epoch(by_epoch, cursor.epoch)?;
                if fingerprint::of_table(&samples) != saved {
                    bail!(
                        InvalidArgument,
                        "the state is of another loader: they differ in the `boxes` of epoch {}",
                        cursor.epoch
                    );
                }
                strategy(Arc::new(samples))
            }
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

    /// What the codes of a field stand for, if it is a categorical of AnnData. A code means the same in every store, and
    /// -1 is a missing value.
    pub fn categories(&self, field: &str) -> Result<Option<Vec<Label>>> {
        let schema = &self.core.schema;
        let of_field = schema.variables.iter().zip(&schema.arrays).filter(|(it, _)| schema.names[it.output] == field);
        let mut lists = of_field.map(|(_, arrays)| arrays[0].categories()).collect::<Result<Vec<_>>>()?;
        // Stacked categoricals have one list only if they agree.
        lists.dedup();
        Ok(lists.pop().flatten().filter(|_| lists.is_empty()))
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

    /// For each source side by side, or for the only one: its name, the absolute paths or URLs that open its stores
    /// again unless it was handles, and what [`Self::sources`] gives for it.
    #[doc(hidden)]
    pub fn sides(&self) -> impl Iterator<Item = (Option<&str>, &[PathBuf], &[String])> {
        self.stores.iter().map(|list| (list.side.as_deref(), &list.paths[..], &list.locations[..]))
    }

    /// Whether the positions of a batch have episodes, and whether they have the masks `inside`.
    #[doc(hidden)]
    pub fn has_episode_positions(&self) -> (bool, bool) {
        let windows = &self.fresh.order.samples.windows;
        (windows.episodes.is_some(), windows.episode_padding.is_some())
    }

    /// Whether the source is an array, and not a group.
    #[doc(hidden)]
    pub fn reads_an_array(&self) -> bool {
        self.core.schema.variables[0].name.is_empty()
    }

    /// How many distinct samples there are.
    #[doc(hidden)]
    pub fn samples(&self) -> u64 {
        self.core.control.read(|control| control.usual.order.samples.len())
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

    /// Reads the samples of these numbers now, for a caller that has its own sampler. Their random boxes, flips and
    /// turns are those of the epoch `draw`, or else of the present one.
    #[doc(hidden)]
    pub fn read(&self, numbers: &[i64], draw: Option<u64>) -> Result<Batch> {
        self.prepare(false)?;
        let order = self.core.control.read(|control| control.usual.order.clone());
        let epoch = draw.unwrap_or_else(|| self.epoch());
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
        BatchDevice::upload(schema, self.core.devices()?[0])?.read(schema, &samples)
    }
}

/// Calls the caller's function for the table of an epoch, and returns that epoch's samples.
fn samples_of_epoch((tables, rules): &(BoxesByEpoch, SampleRules), epoch: u64) -> Result<Samples> {
    let samples = tables.0(epoch).and_then(|table| {
        Samples::new(&SampleRules { choice: Choice { boxes: Some(table), ..rules.choice.clone() }, ..rules.clone() })
    });
    let mut samples = samples.map_err(|error| error.within(format_args!("epoch {epoch}")))?;
    samples.only_epoch = Some(epoch);
    Ok(samples)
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
        write!(f, "Loader({} batches of {}", self.known_len(), self.sampling.batching.size)?;
        for (name, output) in schema.names.iter().zip(&schema.outputs) {
            write!(f, ", {name:?}: {} {:?}", output.dtype, output.shape)?;
        }
        f.write_str(")")
    }
}
