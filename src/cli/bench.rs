//! `zarrdirect bench` measures the bandwidth from storage to a device, stage by stage.

use std::{io::Write, path::PathBuf, time::Duration};

use clap::{builder::RangedU64ValueParser, value_parser};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{
    output::Output,
    report::{self, Printer},
    store::StoreOptions,
};
use crate::{
    DataType,
    bench::{self, BlockSetting, Cache, Options, Pattern, Report},
    error::{Result, bail, error},
    options::parse_size,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// A store, a plain file, or a folder to write a sample store in [default: a temporary folder]
    pub path: Option<PathBuf>,
    /// The order of samples, along --dim or the first dimension, and of blocks [default: sequential]
    #[arg(long, value_enum)]
    pattern: Option<Pattern>,
    /// The lengths of a random crop along the last dimensions, such as 64,64 [default: a chunk, cut to 128,128]
    #[arg(long, value_delimiter = ',', value_name = "LENGTHS", value_parser = value_parser!(u64).range(1..))]
    crop: Option<Vec<u64>>,
    /// Samples in a batch [default: about 32 MiB of them, and at most 256]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    batch_size: Option<u64>,
    /// Cast to this type
    #[arg(long)]
    dtype: Option<DataType>,
    /// The size of each read where files are read block by block, or a list of sizes to try, such as 4KiB,1MiB
    #[arg(long, default_value = "1MiB", value_delimiter = ',', value_name = "SIZES", value_parser = positive_size)]
    block_size: Vec<u64>,
    /// How many of those reads are under way at once, or a list of depths to try with each size, such as 1,32
    #[arg(long, default_value = "32", value_delimiter = ',', value_name = "DEPTHS", value_parser = RangedU64ValueParser::<usize>::new().range(1..=4096))]
    queue_depth: Vec<usize>,
    /// Exit with 1 unless storage reaches this rate to the host at the best size and depth, such as 5GB/s
    #[arg(long, value_name = "RATE", value_parser = bytes_per_second)]
    expect: Option<f64>,
    /// Feed several GPUs at once: "all", or ordinals such as 0,1
    #[arg(long, value_name = "LIST", value_parser = ordinals, conflicts_with = "device")]
    devices: Option<Ordinals>,
    /// Evict the data from the page cache before each pass, and fail if it stays [default, where it can be evicted]
    #[arg(long, conflicts_with = "warm")]
    cold: bool,
    /// Read the data into the page cache first
    #[arg(long)]
    warm: bool,
    /// The most that one pass reads, and the size of a sample store's values
    #[arg(long, default_value = "1GiB", value_parser = positive_size)]
    size: u64,
    /// How many times each stage is measured
    #[arg(long, default_value_t = 5, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=1000))]
    repeats: usize,
    /// How long each of those measurements lasts
    #[arg(long, default_value = "0.4", value_parser = duration)]
    seconds: Duration,
    /// The seed of the order, the crops and the sample
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Also write the report as one self-contained page with charts
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Opening the store")]
    store: StoreOptions,
}

/// The ordinals of GPUs. An empty list means all of them.
#[derive(Clone)]
struct Ordinals(Vec<u32>);

fn ordinals(text: &str) -> Result<Ordinals> {
    let mut ordinals = Vec::new();
    for part in text.split(',').filter(|_| text != "all") {
        match part.trim().trim_start_matches("cuda:").parse() {
            Ok(ordinal) if !ordinals.contains(&ordinal) => ordinals.push(ordinal),
            _ => bail!(InvalidArgument, "write \"all\", or different ordinals such as 0,1"),
        }
    }
    Ok(Ordinals(ordinals))
}

fn positive_size(text: &str) -> Result<u64> {
    Some(parse_size(text)?).filter(|&size| size > 0).ok_or_else(|| error!(InvalidArgument, "it must be more than 0"))
}

fn bytes_per_second(text: &str) -> Result<f64> {
    let size = text.trim().trim_end_matches("/s");
    // Networks are rated in bits, and taking 100Gb/s for bytes would be wrong eightfold.
    if size.ends_with("bit") || size.ends_with("bps") || (size.ends_with('b') && size.contains(char::is_uppercase)) {
        bail!(InvalidArgument, "give the rate in bytes and not in bits, such as 5GB/s");
    }
    Ok(positive_size(size)? as f64)
}

fn duration(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| error!(InvalidArgument, "it must be from 0.001 to 3600"))
}

/// Measures, prints the report, and gives the exit status.
pub fn run(arguments: Arguments, printer: Printer, page: Option<&Output>) -> Result<u8> {
    let pattern = match (arguments.pattern, &arguments.crop) {
        (None | Some(Pattern::Crops), Some(_)) => Pattern::Crops,
        (Some(_), Some(_)) => bail!(InvalidArgument, "--crop needs --pattern crops"),
        (pattern, None) => pattern.unwrap_or(Pattern::Sequential),
    };
    let mut block_settings = Vec::new();
    for &block_size in &arguments.block_size {
        for setting in arguments.queue_depth.iter().map(|&queue_depth| BlockSetting { block_size, queue_depth }) {
            if !block_settings.contains(&setting) {
                block_settings.push(setting);
            }
        }
    }
    let options = Options {
        path: arguments.path,
        open: arguments.store.options()?,
        array: arguments.store.array,
        dtype: arguments.dtype,
        pattern,
        batch_size: arguments.batch_size,
        crop: arguments.crop,
        block_settings,
        expected_rate: arguments.expect,
        devices: arguments.devices.map(|ordinals| ordinals.0),
        cache: arguments.cold.then_some(Cache::Cold).or(arguments.warm.then_some(Cache::Warm)),
        size: arguments.size,
        repeats: arguments.repeats,
        duration: arguments.seconds,
        seed: arguments.seed,
    };
    let measured = {
        let style = ProgressStyle::with_template("{bar:30} {wide_msg}").expect("the template is valid");
        let bar = ProgressBar::new(100).with_style(style).with_finish(ProgressFinish::AndClear);
        bench::run(&options, &|doing, done| {
            bar.set_position((100.0 * done) as u64);
            bar.set_message(doing.to_owned());
        })?
    };
    // The figures are printed first, so that a page that cannot be written does not lose them.
    let status = printer.print(&measured)?;
    page.iter().try_for_each(|page| page.write(|file| Ok(file.write_all(measured.html().as_bytes())?)))?;
    Ok(status)
}

impl report::Report for Report {
    fn succeeded(&self) -> bool {
        self.expectation.as_ref().is_none_or(|expectation| expectation.met)
    }
}
