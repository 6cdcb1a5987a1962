//! The record of finished work, from which an interrupted run goes on.
//!
//! A journal is lines of JSON: a [`Header`], and then an [`Entry`] for each step. It only says what to check. A run
//! that resumes reads each recorded shard back, so a line or a shard that a crash damaged costs only that shard.

use std::{
    collections::HashMap,
    fs::{File, TryLockError},
    io::{Read, Write},
    path::Path,
    sync::Mutex,
};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    error::{Result, bail},
    runtime::lock,
};

const VERSION: u64 = 1;

/// The first line of a journal, which identifies the work.
#[derive(Serialize)]
pub struct Header {
    version: u64,
    /// The options of the run, for the message if they differ.
    options: String,
    /// A digest of the result's metadata and of the shapes of any intermediate arrays.
    plan: u64,
}

impl Header {
    pub fn new(options: String, plan: u64) -> Self {
        Self { version: VERSION, options, plan }
    }

    /// Refuses a journal whose first line, `found`, belongs to other work.
    fn check(&self, found: &[u8]) -> Result<()> {
        let found: Value = serde_json::from_slice(found).unwrap_or_default();
        let options = found["options"].as_str().unwrap_or_default();
        if found["version"] != VERSION {
            bail!(InvalidArgument, "its journal has version {}, and this release reads {VERSION}", found["version"]);
        } else if found["plan"] == self.plan {
            Ok(())
        } else if options == self.options {
            bail!(InvalidArgument, "the source has changed since the run that left it")
        } else {
            bail!(InvalidArgument, "the run that left it had {options}, and this one has {}", self.options)
        }
    }
}

/// A shard that has been written and checked.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ShardRecord {
    /// The checksum of the shard's values, as they were read from the source.
    pub crc32c: u32,
    pub stored_bytes: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// The copy of an array has begun. `versions` is a digest of the versions of its objects, if they all have one.
    Source { array: String, versions: Option<u64> },
    /// The shard with this number in C order is finished, in this folder of the work folder.
    Shard { folder: String, number: u64, record: ShardRecord },
}

/// An open journal. It is locked against other runs until it is dropped or its process ends.
pub struct Journal {
    file: Mutex<File>,
    versions: HashMap<String, Option<u64>>,
    shards: HashMap<String, HashMap<u64, ShardRecord>>,
}

impl Journal {
    /// Opens or creates the journal at `path`, and reads what earlier runs recorded.
    pub fn open(path: &Path, header: &Header) -> Result<Self> {
        let mut file = File::options().read(true).append(true).create(true).open(path)?;
        // Some parallel file systems are mounted without locks, which is no reason to refuse them.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            bail!(Io, "another run is writing it");
        }
        let mut text = Vec::new();
        file.read_to_end(&mut text)?;
        // A kill or a full disk may have cut the last line.
        text.truncate(text.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1));
        let mut lines = text.split_inclusive(|&byte| byte == b'\n');
        lines.next().map_or(Ok(()), |found| header.check(found))?;
        file.set_len(text.len() as u64)?;
        if text.is_empty() {
            append(&mut file, header)?;
            file.sync_data()?;
        }
        let mut journal = Self { file: file.into(), versions: HashMap::new(), shards: HashMap::new() };
        for entry in lines.filter_map(|line| serde_json::from_slice(line).ok()) {
            match entry {
                Entry::Source { array, versions } => _ = journal.versions.insert(array, versions),
                Entry::Shard { folder, number, record } => {
                    journal.shards.entry(folder).or_default().insert(number, record);
                }
            }
        }
        Ok(journal)
    }

    /// Returns the digest of an array's object versions that the last run recorded.
    pub fn earlier_versions(&self, array: &str) -> Option<u64> {
        *self.versions.get(array)?
    }

    /// Returns the shards in a folder that earlier runs finished, by their numbers.
    pub fn earlier_shards(&self, folder: &str) -> HashMap<u64, ShardRecord> {
        self.shards.get(folder).cloned().unwrap_or_default()
    }

    pub fn record(&self, entry: &Entry) -> Result<()> {
        append(&mut lock(&self.file), entry)
    }
}

fn append(file: &mut File, line: &impl Serialize) -> Result<()> {
    Ok(file.write_all(format!("{}\n", serde_json::json!(line)).as_bytes())?)
}
