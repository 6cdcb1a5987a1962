//! `zarrdirect verify` decodes every chunk, and lists the damaged ones.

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
pub struct VerifyReport {
    /// The number of arrays that were read. An array counts once for each store that has it.
    arrays: usize,
    /// The number of chunks that were read and decoded, whether damaged or not.
    chunks: u64,
    absent: u64,
    damaged: Vec<Finding>,
    /// Arrays that no tensor can hold, such as those of strings.
    skipped: Vec<Finding>,
    /// The reasons why the stores cannot be joined along `--dim`. These do not mean that any store is damaged.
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
    /// Records an error as a finding. An interrupt is returned as an error instead.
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

/// Verifies each store separately, so that the stores need not agree and every array of each is read.
pub fn run(arguments: &Arguments) -> Result<VerifyReport> {
    let mut verified = VerifyReport::default();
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
            Err(error) if error.kind() == ErrorKind::Unsupported => verified.skipped.push(Finding::new(path, error)?),
            Err(error) => verified.damaged.push(Finding::new(path, error)?),
            Ok(array) => {
                array.verify(|bytes, faults| {
                    verified.damaged.extend(faults.iter().flat_map(|fault| Finding::new(path, fault)));
                    bar.inc(bytes);
                })?;
                verified.arrays += 1;
                verified.chunks += array.stats().chunks_cpu;
                verified.absent += array.stats().chunks_absent;
            }
        }
    }
    if arguments.store.has_dim() {
        let joined = arguments.store.open().and_then(|node| arrays(&node));
        for (path, array) in joined.unwrap_or_else(|error| vec![(String::new(), Err(error))]) {
            let is_listed = || all.iter().any(|(other, array)| *other == path && array.is_err());
            if let Some(error) = array.err().filter(|_| !is_listed()) {
                verified.mismatched.push(Finding::new(&path, &error)?);
            }
        }
    }
    Ok(verified)
}

impl Report for VerifyReport {
    fn succeeded(&self) -> bool {
        self.damaged.is_empty() && self.mismatched.is_empty()
    }
}

impl fmt::Display for VerifyReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.skipped.iter().try_for_each(|finding| writeln!(f, "skipped  {}", finding.error))?;
        self.damaged.iter().try_for_each(|finding| writeln!(f, "damaged  {}", finding.error))?;
        self.mismatched.iter().try_for_each(|finding| writeln!(f, "cannot be joined  {}", finding.error))?;
        let Self { arrays, chunks, absent, damaged, .. } = self;
        write!(f, "arrays: {arrays}, chunks decoded: {chunks}, absent: {absent}, damaged: {}", damaged.len())
    }
}
