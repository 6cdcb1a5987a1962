//! `zarrdirect verify`: decodes every chunk, and lists the damaged ones.

mod lost;

use std::fmt;

use serde::Serialize;

use super::{
    report::{self, Report},
    store::{Store, arrays},
};
use crate::{
    Array, ErrorKind,
    error::{Error, Result},
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    pub store: Store,
}

#[derive(Serialize, Default)]
pub struct Verdict {
    /// Arrays that were read. One that several stores have counts once for each.
    arrays: usize,
    /// Chunks that were read and decoded, damaged or not.
    chunks: u64,
    absent: u64,
    damaged: Vec<Finding>,
    /// Arrays that no tensor can hold, such as those of strings.
    skipped: Vec<Finding>,
    /// Why the stores cannot be joined along `--dim`. That is no damage to any of them.
    mismatched: Vec<Finding>,
}

#[derive(Serialize)]
struct Finding {
    store: Option<String>,
    array: String,
    key: Option<String>,
    error: String,
}

impl Finding {
    /// An interrupt is no finding, and stays an error.
    fn new(array: &str, error: &Error) -> Result<Self> {
        if error.kind() == ErrorKind::Interrupted {
            return Err(error.clone());
        }
        Ok(Self {
            store: error.store().map(str::to_owned),
            array: array.to_owned(),
            key: error.key().map(str::to_owned),
            error: error.to_string(),
        })
    }
}

/// Verifies each store on its own, so that none needs to agree with another, and all arrays of each are read.
pub fn run(arguments: &Arguments) -> Result<Verdict> {
    let mut verdict = Verdict::default();
    let mut all = Vec::new();
    let stores = arguments.store.open_each()?;
    for store in &stores {
        let mut found = arrays(store)?;
        lost::add(store, &mut found)?;
        all.extend(found);
    }
    let readable = all.iter().filter_map(|(_, array)| array.as_ref().ok());
    let bar = report::progress(readable.map(Array::bytes).fold(0, u64::saturating_add));
    for (path, array) in &all {
        match array {
            Err(error) if error.kind() == ErrorKind::Unsupported => verdict.skipped.push(Finding::new(path, error)?),
            Err(error) => verdict.damaged.push(Finding::new(path, error)?),
            Ok(array) => {
                array.verify(|bytes, faults| {
                    verdict.damaged.extend(faults.iter().flat_map(|fault| Finding::new(path, fault)));
                    bar.inc(bytes);
                })?;
                verdict.arrays += 1;
                verdict.chunks += array.stats().chunks_cpu;
                verdict.absent += array.stats().chunks_absent;
            }
        }
    }
    if arguments.store.has_dim() {
        let joined = arguments.store.open().and_then(|node| arrays(&node));
        for (path, array) in joined.unwrap_or_else(|error| vec![(String::new(), Err(error))]) {
            let is_listed = || all.iter().any(|(other, array)| *other == path && array.is_err());
            if let Some(error) = array.err().filter(|_| !is_listed()) {
                verdict.mismatched.push(Finding::new(&path, &error)?);
            }
        }
    }
    Ok(verdict)
}

impl Report for Verdict {
    fn succeeded(&self) -> bool {
        self.damaged.is_empty() && self.mismatched.is_empty()
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.skipped.iter().try_for_each(|finding| writeln!(f, "skipped  {}", finding.error))?;
        self.damaged.iter().try_for_each(|finding| writeln!(f, "damaged  {}", finding.error))?;
        self.mismatched.iter().try_for_each(|finding| writeln!(f, "cannot be joined  {}", finding.error))?;
        let Self { arrays, chunks, absent, damaged, .. } = self;
        write!(f, "arrays: {arrays}, chunks decoded: {chunks}, absent: {absent}, damaged: {}", damaged.len())
    }
}
