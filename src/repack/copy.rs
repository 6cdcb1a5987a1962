//! Copies an array of numbers, shard by shard.
//!
//! A worker reads a shard's values from the source, writes the shard, reads it back through the reader, compares the
//! checksums and records the shard in the journal. A few workers run at once, so that one waits for storage while
//! another encodes.

use std::{
    collections::HashMap,
    fs,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use rayon::ThreadPool;
use serde_json::Value;

use super::{
    documents,
    encode::{ChunkCompressor, ShardEncoder},
    grid::{Bounds, elements, lengths, selection},
    journal::{Entry, Journal, ShardRecord},
    options::{Compression, RepackOptions},
    plan::NumberCopy,
    progress::Progress,
    shapes::Sharding,
    target::{INTERMEDIATE, Target, cannot_resume},
    versions::read_versions,
};
use crate::{
    Array, ErrorKind,
    error::{Result, error},
    io::location::Location,
    memory::Buffer,
    reader::engine::Engine,
    runtime::{interrupted, interruptible, lock},
    zarr::{blosc::Shuffle, codec::crc32c},
};

/// The most shards that are under way at once.
const WORKERS: u64 = 4;

/// How often the calling thread looks for an interrupt while the workers run.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// What the copies of all arrays share.
pub struct Copier<'a> {
    pub options: &'a RepackOptions,
    pub target: &'a Target,
    /// The work folder as a store, and the engine that reads it.
    pub work: Location,
    pub engine: Arc<Engine>,
    pub journal: Journal,
    pub progress: Progress,
    pub encoding_threads: ThreadPool,
    pub stores_empty_chunks: bool,
}

/// The outcome of one array's copy.
pub struct Copied {
    pub stored_bytes: u64,
    /// The decoded bytes of the shards that an earlier run had finished.
    pub resumed_bytes: u64,
}

/// An array that is being written in the work folder: the result, or an intermediate one.
struct Destination<'a> {
    folder: String,
    /// The array, for reading it back.
    array: Array,
    encoder: ShardEncoder<'a>,
    /// The shards that are known to be whole.
    finished: Mutex<HashMap<u64, ShardRecord>>,
}

impl Destination<'_> {
    fn bounds(&self, shard: u64) -> Bounds {
        self.encoder.sharding.shards.bounds(shard)
    }

    fn decoded_bytes(&self, shard: u64) -> u64 {
        elements(&lengths(&self.bounds(shard))) * self.array.dtype().size() as u64
    }

    fn unfinished(&self) -> Vec<u64> {
        let finished = lock(&self.finished);
        (0..self.encoder.sharding.shards.count()).filter(|shard| !finished.contains_key(shard)).collect()
    }
}

impl Copier<'_> {
    /// Writes whatever is still missing of an array, in `folder` of the work folder.
    pub fn copy(&self, plan: &NumberCopy, folder: &str) -> Result<Copied> {
        let result = self.destination(plan, &plan.sharding, folder.into(), plan.compressor.clone())?;
        let fastest = || documents::compressor(Compression::Lz4, Shuffle::Byte, plan.source.dtype().size());
        let intermediate = plan.intermediate.as_ref();
        let intermediate = intermediate
            .map(|sharding| self.destination(plan, sharding, format!("{INTERMEDIATE}/{folder}"), fastest()))
            .transpose()?;
        let versions = read_versions(&plan.source)?;
        self.check_source_unchanged(&plan.source, versions, folder, intermediate.as_ref().unwrap_or(&result))?;
        let resumed_bytes = self.check_earlier_shards(&result)?;
        match &intermediate {
            None => self.write(&plan.source, &result)?,
            Some(_) if result.unfinished().is_empty() => self.progress.advance(resumed_bytes),
            Some(intermediate) => {
                self.check_earlier_shards(intermediate)?;
                self.write(&plan.source, intermediate)?;
                self.write(&intermediate.array, &result)?;
            }
        }
        if versions.is_some() && read_versions(&plan.source)? != versions {
            return Err(plan.source.with_location(error!(Io, "it changed while it was being copied")));
        }
        intermediate.map_or(Ok(()), |intermediate| self.target.remove(&intermediate.folder))?;
        let stored_bytes = lock(&result.finished).values().map(|record| record.stored_bytes).sum();
        Ok(Copied { stored_bytes, resumed_bytes })
    }

    /// Creates the folder of an array, and opens the array by its planned metadata.
    fn destination<'a>(
        &'a self,
        plan: &NumberCopy,
        sharding: &'a Sharding,
        folder: String,
        compressor: Option<Value>,
    ) -> Result<Destination<'a>> {
        fs::create_dir_all(self.target.work_folder.join(&folder))
            .map_err(|cause| self.target.with_location(cause.into(), &folder))?;
        let size = plan.source.dtype().size();
        let document = plan.contents.sharded_document(sharding, compressor.clone());
        let array = Array::described(self.engine.clone(), self.work.child(&folder), document)?;
        let encoder = ShardEncoder {
            sharding,
            compressor: ChunkCompressor::new(compressor.as_ref())?,
            fill: array.layout().element.fill[..size].to_vec(),
            stores_empty_chunks: self.stores_empty_chunks,
            threads: &self.encoding_threads,
        };
        Ok(Destination { folder, array, encoder, finished: Mutex::default() })
    }

    /// Refuses to go on if the values that an earlier run copied to `first` are no longer the source's.
    ///
    /// The versions of the source's objects usually settle that. If they differ, as after the source was moved, or if
    /// its storage has none, those values are read again.
    fn check_source_unchanged(
        &self,
        source: &Array,
        versions: Option<u64>,
        folder: &str,
        first: &Destination,
    ) -> Result<()> {
        if versions.is_none() || versions != self.journal.earlier_versions(folder) {
            self.for_each_earlier_shard(first, |shard, record, buffer| {
                if read_checksum(source, &first.bounds(shard), buffer)? == record.crc32c {
                    return Ok(());
                }
                let changed = source.with_location(error!(InvalidArgument, "its values have changed since then"));
                Err(self.target.with_location(cannot_resume(format_args!("an earlier run read {changed}")), ""))
            })?;
        }
        self.record(&Entry::Source { array: folder.into(), versions })
    }

    /// Reads back the shards that earlier runs recorded, keeps those that are whole, and returns their decoded bytes.
    fn check_earlier_shards(&self, to: &Destination) -> Result<u64> {
        self.for_each_earlier_shard(to, |shard, record, buffer| {
            match read_checksum(&to.array, &to.bounds(shard), buffer) {
                Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::Timeout) => return Err(error),
                Ok(checksum) if checksum == record.crc32c => {
                    lock(&to.finished).insert(shard, record);
                    self.progress.advance(to.decoded_bytes(shard));
                }
                _ => {}
            }
            Ok(())
        })?;
        Ok(lock(&to.finished).keys().map(|&shard| to.decoded_bytes(shard)).sum())
    }

    /// Copies, checks and records each shard that is not finished.
    fn write(&self, from: &Array, to: &Destination) -> Result<()> {
        self.for_each_shard(to, &to.unfinished(), |shard, buffer| {
            let bounds = to.bounds(shard);
            let key = format!("{}/{}", to.folder, to.encoder.sharding.shards.key(shard));
            let in_work_folder = |error| self.target.with_location(error, &key);
            let crc32c = read_checksum(from, &bounds, buffer)?;
            let path = self.target.work_folder.join(&key);
            let stored_bytes = to.encoder.write(&path, buffer, &lengths(&bounds)).map_err(in_work_folder)?;
            if read_checksum(&to.array, &bounds, buffer)? != crc32c {
                return Err(in_work_folder(error!(Corrupt, "it reads back as other values than were written")));
            }
            let record = ShardRecord { crc32c, stored_bytes };
            self.record(&Entry::Shard { folder: to.folder.clone(), number: shard, record })?;
            lock(&to.finished).insert(shard, record);
            self.progress.advance(to.decoded_bytes(shard));
            Ok(())
        })
    }

    fn record(&self, entry: &Entry) -> Result<()> {
        self.journal.record(entry).map_err(|error| self.target.with_location(error, ""))
    }

    fn for_each_earlier_shard(
        &self,
        to: &Destination,
        work: impl Fn(u64, ShardRecord, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let earlier = self.journal.earlier_shards(&to.folder);
        let shards: Vec<u64> = to.unfinished().into_iter().filter(|shard| earlier.contains_key(shard)).collect();
        self.for_each_shard(to, &shards, |shard, buffer| work(shard, earlier[&shard], buffer))
    }

    /// Runs `work` on worker threads for each shard, with a buffer of the shard's decoded size. The first error, or an
    /// interrupt of the calling thread, stops them all.
    fn for_each_shard(
        &self,
        to: &Destination,
        shards: &[u64],
        work: impl Fn(u64, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        if shards.is_empty() {
            return Ok(());
        }
        let largest = to.decoded_bytes(0);
        let workers = (2 * self.options.shard_bytes() / largest).clamp(1, WORKERS).min(shards.len() as u64);
        let next = AtomicUsize::new(0);
        let work_through_shards = || -> Result<()> {
            let mut buffer = Buffer::new(largest as usize)?;
            while let Some(&shard) = shards.get(next.fetch_add(1, Relaxed)) {
                interrupted()?;
                work(shard, &mut buffer[..to.decoded_bytes(shard) as usize])?;
            }
            Ok(())
        };
        let stop = Arc::new(AtomicBool::new(false));
        let (sender, outcomes) = mpsc::channel();
        thread::scope(|scope| {
            for sender in std::iter::repeat_n(sender, workers as usize) {
                let stop = stop.clone();
                scope.spawn(move || sender.send(interruptible(move || stop.load(Relaxed), work_through_shards)));
            }
            let wait = || -> Result<()> {
                loop {
                    match outcomes.recv_timeout(POLL_INTERVAL) {
                        Ok(outcome) => outcome?,
                        Err(RecvTimeoutError::Timeout) => interrupted()?,
                        Err(RecvTimeoutError::Disconnected) => return Ok(()),
                    }
                }
            };
            wait().inspect_err(|_| stop.store(true, Relaxed))
        })
    }
}

/// Reads a box of an array into `buffer`, and returns the checksum of its values.
fn read_checksum(array: &Array, bounds: &Bounds, buffer: &mut [u8]) -> Result<u32> {
    array.select(selection(bounds)).read_into(buffer)?;
    Ok(crc32c(buffer))
}
