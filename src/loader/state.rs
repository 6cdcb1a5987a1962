//! What a loader saves, so that a job can go on where it stopped.
//!
//! A version 2 state always has the same keys, because `torch.distributed.checkpoint` loads only the keys that a new
//! loader's state has. They are those of a version 1 state with one stage and no chunks, so that such a checkpoint
//! opens too. Whatever varies in form is therefore kept as text.

use serde::{Deserialize, Serialize};

use super::{
    Edges,
    fingerprint::{self, Fingerprint},
    order::{Cursor, Grouping, Order, Ranks, RunRule, Scheme, Stage},
    random::Key,
    samples::{SampleRules, Samples},
};
use crate::{
    error::{Error, Result, bail, error},
    limits,
};

const VERSION: u64 = 2;

/// The position of a [`Loader`](super::Loader) in its epochs. It is small, is the same on every rank, and serialises with `serde`.
///
/// Later releases resume a state with the same order of samples.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoaderState {
    version: u64,
    seed: u64,
    samples: u64,
    /// A [`Fingerprint`], or in version 1 a hash. Text survives a store that holds numbers as floats.
    fingerprint: String,
    /// The order is kept, so that the rules that chose it are free to change.
    order: SavedOrder,
    epoch: u64,
    /// The last of these stages is under way. Version 2 lists only that one, and keeps the earlier ones in `order`.
    stages: Vec<Stage>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
enum SavedOrder {
    Version1(Scheme),
    /// An [`EpochOrder`] as JSON.
    Text(String),
}

/// What decides the order of the rest of an epoch, besides the loader's arguments and the present stage.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct EpochOrder {
    scheme: Scheme,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    earlier: Vec<Stage>,
    /// Whether the epoch was begun by a release that saved version 1, and keeps that release's samples.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    version_1: bool,
    /// The hash of the epoch's table of boxes, if a function gives the tables and has been asked for this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    boxes: Option<String>,
}

/// What a loader takes from a state that it resumes.
pub struct Resumption {
    pub scheme: Scheme,
    pub cursor: Cursor,
    /// The samples of the cursor's epoch, if it was begun by a release that saved version 1.
    pub version_1_samples: Option<Samples>,
    /// The hash that the epoch's table of boxes must have, if a function gives the tables.
    pub boxes: Option<String>,
}

/// The loader that a state is saved by or checked against.
pub struct Identity<'a> {
    /// The order that the loader has without any state.
    pub order: &'a Order,
    pub fingerprint: &'a Fingerprint,
    /// The rules that its samples had in the releases that saved version 1.
    pub version_1_rules: &'a SampleRules,
}

impl SampleRules {
    /// The rules of the releases that saved version 1. An empty list of strides made no grid there.
    pub fn into_version_1(mut self, names_a_stride: bool) -> Self {
        self.crop.edges = Edges::Drop;
        self.crop.strides = self.crop.strides.filter(|_| names_a_stride);
        self.windows.breaks.clear();
        self.windows.missing.clear();
        self.windows.durations = None;
        Self { weighs_each_box: true, ..self }
    }
}

impl LoaderState {
    /// The state at `cursor`, whose epoch follows `order`, and may have the samples of `version_1`.
    pub(super) fn new(loader: &Identity, order: &Order, cursor: &Cursor, version_1: bool) -> Self {
        let boxes = (order.samples.only_epoch == Some(cursor.epoch)).then(|| fingerprint::of_table(&order.samples));
        let samples = if version_1 { loader.order } else { order }.samples.per_epoch();
        let order = EpochOrder { scheme: order.scheme.clone(), earlier: cursor.earlier.clone(), version_1, boxes };
        Self {
            version: VERSION,
            seed: loader.order.seed,
            samples,
            fingerprint: loader.fingerprint.to_string(),
            order: SavedOrder::Text(serde_json::to_string(&order).expect("an order is plain data")),
            epoch: cursor.epoch,
            stages: vec![Stage { world_size: cursor.ranks.world_size, taken: cursor.taken }],
        }
    }

    /// Parses a state. An unknown version is reported first, since it explains any other fault.
    pub(crate) fn from_json(text: &str) -> Result<Self> {
        let malformed = |cause| error!(InvalidArgument, "this is not a loader's state: {cause}");
        let value: serde_json::Value = serde_json::from_str(text).map_err(malformed)?;
        value["version"].as_u64().map_or(Ok(()), check_version)?;
        serde_json::from_value(value).map_err(malformed)
    }

    /// Checks that the state belongs to this loader, and returns the position of the ranks that saved it.
    pub(super) fn resume(&self, loader: &Identity) -> Result<Resumption> {
        check_version(self.version)?;
        let (order, present) = self.unpacked().ok_or_else(damaged)?;
        let version_1_samples = order.version_1.then(|| Samples::new(loader.version_1_rules)).transpose()?;
        let (samples, mut differences) = match &version_1_samples {
            Some(samples) if self.version == 1 => {
                let differs = self.fingerprint != version_1_fingerprint(samples);
                let mut differences = loader.fingerprint.beyond_version_1();
                differences.extend(differs.then(|| "their indices, exclusions, offsets or crops differ".into()));
                (samples, differences)
            }
            _ => (&*loader.order.samples, loader.fingerprint.differences(&self.fingerprint)),
        };
        if samples.only_epoch.is_none() && self.samples != samples.per_epoch() {
            differences.insert(0, format!("it has {} samples, and this one has {}", self.samples, samples.per_epoch()));
        }
        if (order.scheme == Scheme::Sequential) != (loader.order.scheme == Scheme::Sequential) {
            differences.insert(0, "only one of the two has `shuffle` on".into());
        }
        if self.seed != loader.order.seed {
            differences.insert(0, format!("its seed is {}, and this one's is {}", self.seed, loader.order.seed));
        }
        if !differences.is_empty() {
            bail!(InvalidArgument, "the state is of another loader: {}", differences.join("; "));
        }
        let ranks = Ranks { rank: 0, world_size: present.world_size };
        let cursor = Cursor { epoch: self.epoch, earlier: order.earlier, ranks, taken: present.taken };
        Ok(Resumption { scheme: order.scheme, cursor, version_1_samples, boxes: order.boxes })
    }

    /// The epoch's order and the present stage, if a loader could have saved them.
    fn unpacked(&self) -> Option<(EpochOrder, Stage)> {
        let (present, earlier) = self.stages.split_last()?;
        let order = match (self.version, &self.order) {
            (1, SavedOrder::Version1(scheme)) => {
                EpochOrder { scheme: scheme.clone(), earlier: earlier.to_vec(), version_1: true, boxes: None }
            }
            (2, SavedOrder::Text(text)) if earlier.is_empty() => serde_json::from_str(text).ok()?,
            _ => return None,
        };
        let scheme_is_sound = match &order.scheme {
            Scheme::Chunks(Grouping { window: 0, .. } | Grouping { runs: RunRule::Samples(0), .. }) => false,
            Scheme::Chunks(Grouping { runs: RunRule::Cells(cuts), .. }) => cuts.is_valid(),
            _ => true,
        };
        let is_sound = |stage: &Stage| (1..=limits::WORLD_SIZE).contains(&stage.world_size);
        (scheme_is_sound && order.earlier.iter().chain([present]).all(is_sound)).then_some((order, *present))
    }
}

/// The hash by which a version 1 state knows its samples.
fn version_1_fingerprint(samples: &Samples) -> String {
    let crop = samples.crop.sizes.iter().chain(samples.crop.strides.iter().flatten()).copied();
    let ends = samples.positions.ranges().flat_map(|range| [range.start, range.end]);
    format!("{:016x}", ends.chain(crop).fold(Key::new(samples.len()).with(samples.draws.unwrap_or(0)), Key::with).0)
}

fn damaged() -> Error {
    error!(InvalidArgument, "the state is damaged: no loader saves such an order or such stages")
}

fn check_version(version: u64) -> Result<()> {
    if !(1..=VERSION).contains(&version) {
        bail!(InvalidArgument, "the state has version {version}, and this release reads versions 1 and {VERSION}");
    }
    Ok(())
}
