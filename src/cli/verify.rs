//! `zarrdirect verify`: decodes every chunk, and lists the damaged ones.

use std::fmt;

use serde::Serialize;

use super::{
    report::{self, Report},
    store::Store,
};
use crate::{
    Array, ErrorKind,
    error::{Error, Result},
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    store: Store,
}

#[derive(Serialize, Default)]
pub struct Verdict {
    arrays: usize,
    /// Chunks that were read and decoded, damaged or not.
    chunks: u64,
    absent: u64,
    damaged: Vec<Finding>,
    /// Arrays that no tensor can hold, such as those of strings.
    skipped: Vec<Finding>,
}

#[derive(Serialize)]
struct Finding {
    array: String,
    key: Option<String>,
    error: String,
}

impl Finding {
    fn new(array: &str, error: &Error) -> Self {
        Self { array: array.to_owned(), key: error.key().map(str::to_owned), error: error.to_string() }
    }
}

pub fn run(arguments: &Arguments) -> Result<Verdict> {
    let (arrays, mut verdict) = (arguments.store.arrays()?, Verdict::default());
    let readable = arrays.iter().filter_map(|(_, array)| array.as_ref().ok());
    let bar = report::progress(readable.map(Array::bytes).fold(0, u64::saturating_add));
    for (path, array) in &arrays {
        match array {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error.clone()),
            Err(error) if error.kind() == ErrorKind::Unsupported => verdict.skipped.push(Finding::new(path, error)),
            Err(error) => verdict.damaged.push(Finding::new(path, error)),
            Ok(array) => {
                array.verify(|bytes, faults| {
                    verdict.damaged.extend(faults.iter().map(|fault| Finding::new(path, fault)));
                    bar.inc(bytes);
                })?;
                verdict.arrays += 1;
                verdict.chunks += array.stats().chunks_cpu;
                verdict.absent += array.stats().chunks_absent;
            }
        }
    }
    Ok(verdict)
}

impl Report for Verdict {
    fn succeeded(&self) -> bool {
        self.damaged.is_empty()
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.skipped.iter().try_for_each(|finding| writeln!(f, "skipped  {}", finding.error))?;
        self.damaged.iter().try_for_each(|finding| writeln!(f, "damaged  {}", finding.error))?;
        let Self { arrays, chunks, absent, damaged, .. } = self;
        write!(f, "arrays: {arrays}, chunks decoded: {chunks}, absent: {absent}, damaged: {}", damaged.len())
    }
}
