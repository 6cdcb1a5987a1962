//! The findings of a run, as plain data. Users store its JSON form, so within a version no field is renamed or given a
//! new meaning.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Report {
    /// The version of the program.
    pub zarrdirect: String,
    pub machine: Machine,
    pub subject: SubjectInfo,
    pub settings: Settings,
    #[serde(default)]
    pub conditions: Conditions,
    /// The rate from storage to host at each pair of a block size and a queue depth.
    #[serde(default)]
    pub sweep: Vec<SweepPoint>,
    pub stages: Vec<Figure>,
    pub skipped: Vec<Skipped>,
    pub pipeline: Option<Pipeline>,
    pub verdict: Verdict,
    #[serde(default)]
    pub expectation: Option<Expectation>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Machine {
    pub processor: Option<String>,
    pub cores: usize,
    pub memory_bytes: u64,
    /// The names of the GPUs that were fed.
    pub gpus: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SubjectInfo {
    pub kind: Kind,
    pub path: String,
    pub array: Option<ArrayLayout>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Store,
    File,
    Sample,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ArrayLayout {
    /// The array's path within the store.
    pub name: String,
    pub shape: Vec<u64>,
    pub dtype: String,
    pub chunks: Vec<u64>,
    pub shards: Option<Vec<u64>>,
    pub codecs: String,
    /// Whether the codecs have a fast path.
    pub fast_codecs: bool,
    pub transposed: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Settings {
    pub pattern: Pattern,
    pub sample_shape: Option<Vec<u64>>,
    pub batch_size: Option<u64>,
    pub block_size: u64,
    pub queue_depth: usize,
    pub threads: usize,
    pub devices: Vec<String>,
    pub cache: Cache,
    /// The most that the page cache held of the files when a cold pass began.
    pub resident_share: Option<f64>,
    /// The reason why the run is warm, if that was not asked for.
    pub cache_note: Option<String>,
    pub repeats: usize,
    pub seconds: f64,
}

/// The conditions, other than the machine and its storage, that affected the figures.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Conditions {
    /// How many of the cores that the run may use were taken by other processes, on average.
    pub busy_cores: f64,
    /// The share of the files' bytes that lie in holes, which read as zeros without any storage.
    pub hole_share: f64,
    /// The least share of a pass's bytes that it has read before, and so finds in the page cache.
    pub reread_share: f64,
    /// Whether the files are on a network or FUSE mount, whose server has a cache that cannot be emptied from here.
    pub on_file_server: bool,
}

/// The order in which samples and blocks are read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Pattern {
    /// One sample after another
    Sequential,
    /// Samples in a random order
    Shuffled,
    /// Boxes at random places
    Crops,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cache {
    Cold,
    Warm,
}

/// The stages, in the order in which bytes pass through them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// Reading blocks of the files by one back end, which shows what the machine can deliver.
    StorageToHost,
    /// Reading the byte ranges that the batches need, which shows what this store gets.
    StoreReads,
    StorageToDevice,
    HostToDevice,
    CpuDecode,
    GpuDecode,
    CpuAssembly,
    GpuAssembly,
    Pipeline,
    /// The pipeline of a cold run, once the page cache holds the data.
    WarmPipeline,
}

/// Which bytes a rate counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Counted {
    Stored,
    /// Stored bytes where the GPU decodes, and decoded ones where the CPU does.
    Uploaded,
    Decoded,
    Delivered,
}

/// The speed of one stage with one method.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Figure {
    pub stage: Stage,
    pub method: String,
    pub counts: Counted,
    /// The median of `repeats`.
    pub bytes_per_second: f64,
    pub repeats: Vec<f64>,
    /// The range of `repeats`, divided by their median.
    pub spread: f64,
    /// The delivered bytes a second that this stage would allow if the others took no time.
    pub ceiling: f64,
    pub cores: f64,
}

/// The size of the blocks in which files are read, and how many of those reads are under way at once.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct BlockSetting {
    pub block_size: u64,
    pub queue_depth: usize,
}

/// What reading the files gave at one block size and queue depth.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SweepPoint {
    #[serde(flatten)]
    pub setting: BlockSetting,
    pub method: String,
    /// This is false if the page cache served the reads.
    pub from_storage: bool,
    pub bytes_per_second: f64,
    pub spread: f64,
    pub iops: f64,
    pub latency: ReadLatency,
}

/// Percentiles of the time from starting a read of a block to seeing it done, to within 2%.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct ReadLatency {
    pub median_seconds: f64,
    pub p90_seconds: f64,
    pub p99_seconds: f64,
    pub p999_seconds: f64,
    pub max_seconds: f64,
}

/// Whether storage reached the rate that the operator expects.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Expectation {
    pub expected_bytes_per_second: f64,
    /// The best rate from storage to host. There is none if no read came from storage.
    pub measured_bytes_per_second: Option<f64>,
    pub met: bool,
    pub sentence: String,
}

/// Returns the point of a sweep that has the highest rate.
pub fn fastest(sweep: &[SweepPoint]) -> Option<&SweepPoint> {
    sweep.iter().max_by(|a, b| a.bytes_per_second.total_cmp(&b.bytes_per_second))
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Skipped {
    pub stage: Stage,
    pub method: String,
    pub reason: String,
}

/// The whole pipeline, over all repeats.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Pipeline {
    pub seconds: f64,
    pub batches: usize,
    pub stored_bytes: u64,
    pub decoded_bytes: u64,
    pub delivered_bytes: u64,
    /// Bytes that went to a GPU from pinned memory, and by cuFile.
    pub uploaded_bytes: u64,
    pub cufile_bytes: u64,
    pub reads: u64,
    /// The decoded bytes of the pieces that were needed, divided by their stored bytes.
    pub compression_ratio: f64,
    /// The bytes read, divided by what the delivered values take in the store.
    pub read_amplification: f64,
    /// The bytes decoded, divided by what the delivered values take before any cast.
    pub decode_amplification: f64,
    /// Whether chunks were decoded Blosc block by Blosc block.
    pub by_blosc_blocks: bool,
    /// The share of the chunks that a GPU decoded.
    pub gpu_share: f64,
    /// The share of the chunks that were absent.
    pub absent_share: f64,
    pub cores: f64,
    pub latency: Latency,
}

/// The time from asking for a batch to having it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Latency {
    pub median_seconds: f64,
    pub p99_seconds: f64,
    pub max_seconds: f64,
    /// How many batches fall in each of these equal parts of the time from 0 to `max_seconds`.
    pub histogram: Vec<u64>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Verdict {
    pub limiting_stage: Option<Stage>,
    pub remedy: String,
    /// The stage and the remedy together.
    pub sentence: String,
}

impl Report {
    /// Returns the figure of the fastest method of a stage.
    pub fn best(&self, stage: Stage) -> Option<&Figure> {
        self.stages.iter().filter(|figure| figure.stage == stage).max_by(|a, b| a.ceiling.total_cmp(&b.ceiling))
    }
}

impl Stage {
    pub fn label(self) -> &'static str {
        match self {
            Self::StorageToHost => "storage to host",
            Self::StoreReads => "the store's reads",
            Self::StorageToDevice => "storage to device",
            Self::HostToDevice => "host to device",
            Self::CpuDecode | Self::GpuDecode => "decode",
            Self::CpuAssembly | Self::GpuAssembly => "assembly",
            Self::Pipeline | Self::WarmPipeline => "whole pipeline",
        }
    }
}

impl Counted {
    pub fn label(self) -> &'static str {
        match self {
            Self::Stored => "stored",
            Self::Uploaded => "uploaded",
            Self::Decoded => "decoded",
            Self::Delivered => "delivered",
        }
    }
}

impl Latency {
    const BINS: usize = 40;

    /// Summarises the latencies, of which there must be at least one.
    pub fn of(mut seconds: Vec<f64>) -> Self {
        let median_seconds = median(&mut seconds);
        let max_seconds = seconds[seconds.len() - 1];
        let mut histogram = vec![0; Self::BINS];
        for time in &seconds {
            histogram[((ratio(*time, max_seconds) * Self::BINS as f64) as usize).min(Self::BINS - 1)] += 1;
        }
        Self { median_seconds, p99_seconds: seconds[(seconds.len() * 99).div_ceil(100) - 1], max_seconds, histogram }
    }
}

/// Sorts at least one value, and gives the median.
pub fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// Divides, but returns 0 where there is nothing to divide by, since JSON has no NaN.
pub fn ratio(above: f64, below: f64) -> f64 {
    if below > 0.0 { above / below } else { 0.0 }
}

#[cfg(test)]
pub(super) mod tests {
    use serde_json::Value;

    use super::*;

    const VERSION_1: &str = include_str!("../../tests/data/bench-v1.json");

    pub fn example() -> Report {
        serde_json::from_str(VERSION_1).unwrap()
    }

    #[test]
    fn a_stored_report_of_version_1_keeps_every_field() {
        let mut stored: Value = serde_json::from_str(VERSION_1).unwrap();
        assert_eq!(stored.as_object_mut().unwrap().remove("version"), Some(1.into()));
        let today = serde_json::to_value(example()).unwrap();
        stored.as_object().unwrap().iter().for_each(|(name, value)| assert_eq!(&today[name], value));
    }

    #[test]
    fn latencies_are_ranked_whatever_their_order() {
        let latency = Latency::of((1..=200).rev().map(f64::from).collect());
        assert_eq!((latency.median_seconds, latency.p99_seconds, latency.max_seconds), (100.5, 198.0, 200.0));
        assert_eq!(latency.histogram.iter().sum::<u64>(), 200);
        assert_eq!(Latency::of(vec![3.0]).p99_seconds, 3.0);
    }
}
