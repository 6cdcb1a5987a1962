//! `zarrdirect repack` rewrites a source in the layout that suits its samples.

use std::{fmt, path::PathBuf};

use indicatif::DecimalBytes;

use super::{
    report::{Report, shape},
    store::{StoreOptions, parse_dim},
};
use crate::{
    Compression, Dim, RepackOptions, RepackReport, RepackedArray,
    error::{Printable, Result, error},
};

#[derive(clap::Args)]
#[command(mut_arg("memory", |memory| memory.help("The most working memory [default: 2GiB]")))]
pub struct Arguments {
    /// A path, a URL or a quoted glob. Several stores are joined along --dim
    #[arg(required = true, value_name = "SOURCE")]
    pub sources: Vec<PathBuf>,
    /// The new store, which must not exist
    target: PathBuf,
    /// The lengths of one sample, such as time=1,y=256,x=256. It spans the whole of any other dimension
    #[arg(long, required = true, value_delimiter = ',', value_name = "DIM=LENGTH", value_parser = sample_length)]
    sample: Vec<(Dim, u64)>,
    /// How chunks are compressed: lz4, zstd or none
    #[arg(long, default_value_t)]
    compression: Compression,
    /// An array or a group to leave out; may be repeated
    #[arg(long, value_name = "PATH")]
    exclude: Vec<String>,
    #[command(flatten, next_help_heading = "Opening the source")]
    store: StoreOptions,
}

fn sample_length(text: &str) -> Result<(Dim, u64)> {
    let parsed =
        text.rsplit_once('=').and_then(|(dim, length)| Some((parse_dim(dim.trim()), length.trim().parse().ok()?)));
    parsed.ok_or_else(|| error!(InvalidArgument, "write a dimension's name or number and a length, such as time=1"))
}

pub fn run(arguments: Arguments) -> Result<RepackReport> {
    let open = arguments.store.options()?;
    let source = arguments.store.within(open.open(arguments.sources)?)?;
    RepackOptions::new(arguments.sample)
        .memory(open.settings.memory.unwrap_or(RepackOptions::DEFAULT_MEMORY))
        .compression(arguments.compression)
        .exclude(arguments.exclude)
        .progress(true)
        .repack(&source, arguments.target)
}

impl Report for RepackReport {}

impl fmt::Display for RepackReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for RepackedArray { path, shape: lengths, chunks, shards } in &self.arrays {
            let shards = shards.as_ref().map(|shards| format!(", shards {}", shape(shards))).unwrap_or_default();
            writeln!(f, "/{}  {}: chunks {}{shards}", Printable(path), shape(lengths), shape(chunks))?;
        }
        let target = self.target.to_string_lossy();
        let [bytes, stored, resumed] = [self.bytes, self.stored_bytes, self.resumed_bytes].map(DecimalBytes);
        write!(f, "Wrote and checked {}: {bytes} of values, stored in {stored}.", Printable(&target))?;
        if self.resumed_bytes > 0 {
            write!(f, " An earlier run had written {resumed} of them.")?;
        }
        Ok(())
    }
}
