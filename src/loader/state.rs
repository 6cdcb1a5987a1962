//! What a loader saves, so that a job can go on where it stopped.

use serde::{Deserialize, Serialize};

use super::order::{Cursor, Grouping, Order, Ranks, RunRule, Scheme, Stage};
use crate::{
    error::{Result, bail, error},
    limits,
};

const VERSION: u64 = 1;

/// Where a [`Loader`](super::Loader) is. It is small, is the same on every rank, and serialises with `serde`.
///
/// Later releases resume it on the same order.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoaderState {
    version: u64,
    seed: u64,
    samples: u64,
    /// As text, which survives a store that holds numbers as floats.
    fingerprint: String,
    /// Kept, so that the rules that chose it are free to change.
    order: Scheme,
    epoch: u64,
    /// The last is under way.
    stages: Vec<Stage>,
}

impl LoaderState {
    pub(super) fn new(order: &Order, cursor: &Cursor) -> Self {
        let present = Stage { world_size: cursor.ranks.world_size, taken: cursor.taken };
        Self {
            version: VERSION,
            seed: order.seed,
            samples: order.samples.per_epoch(),
            fingerprint: format!("{:016x}", order.samples.fingerprint),
            order: order.scheme.clone(),
            epoch: cursor.epoch,
            stages: cursor.earlier.iter().copied().chain([present]).collect(),
        }
    }

    /// Parses a state, and names a version that it does not know before anything that may have changed with it.
    pub(crate) fn from_json(text: &str) -> Result<Self> {
        let malformed = |cause| error!(InvalidArgument, "this is not a loader's state: {cause}");
        let value: serde_json::Value = serde_json::from_str(text).map_err(malformed)?;
        value["version"].as_u64().map_or(Ok(()), check_version)?;
        serde_json::from_value(value).map_err(malformed)
    }

    /// The order that the state was saved in, and where `ranks` go on in it. `order` is the loader's own.
    pub(super) fn resume(&self, order: &Order, ranks: Ranks) -> Result<(&Scheme, Cursor)> {
        check_version(self.version)?;
        let own = Self::new(order, &Cursor::start(0, ranks));
        let another = "the state is of another loader";
        if self.seed != own.seed {
            bail!(InvalidArgument, "{another}: its seed is {}, and this one's is {}", self.seed, own.seed);
        }
        if self.samples != own.samples {
            bail!(InvalidArgument, "{another}: it has {} samples, and this one has {}", self.samples, own.samples);
        }
        if (self.order == Scheme::Sequential) != (own.order == Scheme::Sequential) {
            bail!(InvalidArgument, "{another}: only one of the two has `shuffle` on");
        }
        if self.fingerprint != own.fingerprint {
            bail!(InvalidArgument, "{another}: their indices, exclusions, offsets or crops differ");
        }
        let order_is_sound = match &self.order {
            Scheme::Chunks(Grouping { window: 0, .. } | Grouping { runs: RunRule::Samples(0), .. }) => false,
            Scheme::Chunks(Grouping { runs: RunRule::Cells(cuts), .. }) => cuts.is_valid(),
            _ => true,
        };
        let is_sound = |stage: &Stage| (1..=limits::WORLD_SIZE).contains(&stage.world_size);
        match self.stages.split_last() {
            Some((last, earlier)) if order_is_sound && self.stages.iter().all(is_sound) => {
                let saved = Ranks { rank: 0, world_size: last.world_size };
                let mut cursor =
                    Cursor { epoch: self.epoch, earlier: earlier.to_vec(), ranks: saved, taken: last.taken };
                cursor.hand_to(ranks);
                Ok((&self.order, cursor))
            }
            _ => bail!(InvalidArgument, "the state is damaged: no loader saves such an order or such stages"),
        }
    }
}

fn check_version(version: u64) -> Result<()> {
    if version != VERSION {
        bail!(InvalidArgument, "the state has version {version}, and this release reads version {VERSION}");
    }
    Ok(())
}
