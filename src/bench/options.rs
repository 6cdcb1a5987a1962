//! The options of a run.

use std::{path::PathBuf, time::Duration};

use super::report::{BlockSetting, Cache, Pattern};
use crate::{
    DataType, OpenOptions,
    error::{Result, bail},
};

/// The most bytes that the buffers of a storage stage may take, which is its block size times its queue depth.
const QUEUE_BYTES: u64 = 2 << 30;

/// What to measure, and how. `zarrdirect bench --help` explains each option.
pub struct Options {
    pub path: Option<PathBuf>,
    pub open: OpenOptions,
    pub array: Option<String>,
    pub dtype: Option<DataType>,
    pub pattern: Pattern,
    pub batch_size: Option<u64>,
    pub crop: Option<Vec<u64>>,
    /// The pairs to sweep, of which there is at least one. The stages run at the fastest.
    pub block_settings: Vec<BlockSetting>,
    /// The bytes a second that storage must reach.
    pub expected_rate: Option<f64>,
    /// The GPUs to feed at once. An empty list means all of them, and without a list `open` names the one device.
    pub devices: Option<Vec<u32>>,
    /// The state of the page cache. By default a run is cold where that is possible.
    pub cache: Option<Cache>,
    pub size: u64,
    pub repeats: usize,
    /// How long each repeat of each stage lasts.
    pub duration: Duration,
    pub seed: u64,
}

impl Options {
    pub(super) fn check(&self) -> Result<()> {
        let queue_bytes = |setting: &BlockSetting| setting.block_size.saturating_mul(setting.queue_depth as u64);
        if self.block_settings.iter().any(|setting| queue_bytes(setting) > QUEUE_BYTES) {
            bail!(
                InvalidArgument,
                "the block size times the queue depth passes the limit of {} GiB",
                QUEUE_BYTES >> 30
            );
        }
        Ok(())
    }
}
