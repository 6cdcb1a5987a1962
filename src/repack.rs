//! Rewrites any source as sharded Zarr v3 whose layout suits the samples that will be read from it.
//!
//! [`plan`] walks the source, and takes each array's chunks and shards from [`shapes`], its shuffle from [`shuffle`]
//! and its metadata from [`documents`]. Then [`copy`] and [`text`] write the arrays into a work folder, and note their
//! progress in a [`journal`]. Last, [`target`] adds the metadata and renames the result into place.

mod command;
mod copy;
mod documents;
mod encode;
mod grid;
mod journal;
mod options;
mod plan;
mod progress;
mod shapes;
mod shuffle;
mod target;
mod text;
mod versions;

use std::path::{Path, PathBuf};

pub use command::command;
pub use options::{Compression, RepackOptions};
use serde::Serialize;

use self::{
    copy::Copier,
    journal::Header,
    plan::{PlannedNode, Work},
    progress::Progress,
    target::{RESULT, Target},
};
use crate::{
    Dim, Missing, Node, Sources,
    error::{Result, error},
    reader::engine::{Engine, Settings},
};

/// Rewrites a source as sharded Zarr v3 for samples of the given lengths, with the default [`RepackOptions`].
///
/// ```no_run
/// let report = zarrdirect::repack("era5.zarr", "crops.zarr", [("time", 1), ("y", 256), ("x", 256)])?;
/// println!("{} bytes are now {}", report.bytes, report.stored_bytes);
/// # Ok::<(), zarrdirect::Error>(())
/// ```
pub fn repack(
    source: impl Into<Sources>,
    target: impl AsRef<Path>,
    sample: impl IntoIterator<Item = (impl Into<Dim>, u64)>,
) -> Result<RepackReport> {
    RepackOptions::new(sample).repack(&crate::open(source)?, target)
}

/// What a run of [`repack`] wrote.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct RepackReport {
    /// The absolute path of the new store.
    #[serde(serialize_with = "serialize_lossy")]
    pub target: PathBuf,
    /// The decoded bytes of all arrays of numbers.
    pub bytes: u64,
    /// The bytes of all chunks and shards in the new store.
    pub stored_bytes: u64,
    /// The part of `bytes` that an interrupted run had already written.
    pub resumed_bytes: u64,
    /// The layout of each array.
    pub arrays: Vec<RepackedArray>,
}

/// The layout that [`repack`] gave one array.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct RepackedArray {
    /// The array's path within the store, which is empty if the store is the array.
    pub path: String,
    /// The length of each dimension.
    pub shape: Vec<u64>,
    /// The shape of a chunk.
    pub chunks: Vec<u64>,
    /// The shape of a shard. Scalars and arrays of text have none.
    pub shards: Option<Vec<u64>>,
}

fn serialize_lossy<S: serde::Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&path.to_string_lossy())
}

impl RepackOptions {
    /// Writes `source` to a new store at `target`, and reads every value back to check it.
    ///
    /// The target must not exist, and must not lie inside a store. The work is done in `TARGET.partial`, so after any
    /// failure there is no target, and the same call goes on where this one stopped. It refuses to go on if the source
    /// has changed meanwhile, or if other options would give another layout.
    ///
    /// The handle's options decide the values: one that was opened with `decode_cf` is written decoded.
    pub fn repack(&self, source: &Node, target: impl AsRef<Path>) -> Result<RepackReport> {
        self.check()?;
        let target = Target::new(target.as_ref(), source.stored())?;
        let own = source.settings();
        let plain = Settings { decode_cf: false, memory: Some(self.reader_bytes()), cache: 0, ..own.for_coordinates() };
        let nodes =
            plan::plan(source, &Settings { decode_cf: own.decode_cf, missing: own.missing, ..plain.clone() }, self)?;
        // Whoever takes an absent chunk for an error must find none in the result.
        let stores_empty_chunks = own.missing == Missing::Error;

        let journal = target.begin(&Header::new(self.to_string(), plan::digest(&nodes, stores_empty_chunks)))?;
        target.remove_documents(nodes.iter().map(|node| node.path.as_str()))?;
        let engine = Engine::new(Settings { missing: own.missing, disk_cache: None, disk_cache_size: None, ..plain })?;
        let threads = rayon::ThreadPoolBuilder::new().num_threads(engine.context().quota.threads());
        let copier = Copier {
            options: self,
            target: &target,
            work: engine.locate_folder(&target.work_folder)?,
            engine,
            journal,
            progress: Progress::new(nodes.iter().map(bytes_to_write).fold(0, u64::saturating_add), self.progress),
            encoding_threads: threads.build().map_err(|cause| error!(Io, "cannot start threads: {cause}"))?,
            stores_empty_chunks,
        };
        let mut report = RepackReport { target: target.path.clone(), ..RepackReport::default() };
        nodes.iter().try_for_each(|node| write_node(&copier, node, &mut report))?;
        target.publish(nodes.iter().rev().map(|node| (node.path.as_str(), &node.document)))?;
        // NFS cannot remove a folder while a file in it is open.
        drop(copier);
        target.remove("").map(|()| report)
    }
}

/// Returns the decoded bytes that are written for a node, those of an intermediate array included.
fn bytes_to_write(node: &PlannedNode) -> u64 {
    let Work::Numbers(plan) = &node.work else { return 0 };
    plan.bytes().saturating_mul(if plan.intermediate.is_some() { 2 } else { 1 })
}

/// Writes the chunks of a node, and adds it to the report.
fn write_node(copier: &Copier, node: &PlannedNode, report: &mut RepackReport) -> Result<()> {
    let folder = format!("{RESULT}/{}", node.path);
    let folder = folder.trim_end_matches('/');
    let (shape, chunks, shards) = match &node.work {
        Work::Group => return Ok(()),
        Work::Numbers(plan) => {
            let copied = copier.copy(plan, folder)?;
            report.bytes += plan.bytes();
            report.stored_bytes += copied.stored_bytes;
            report.resumed_bytes += copied.resumed_bytes;
            let shards = &plan.sharding.shards;
            (&shards.shape, &plan.sharding.chunk, Some(shards.cell.clone()).filter(|cell| !cell.is_empty()))
        }
        Work::Texts(plan) => {
            report.stored_bytes += plan.write(&copier.engine, copier.target, &copier.work, folder)?;
            (&plan.grid.shape, &plan.grid.cell, None)
        }
    };
    report.arrays.push(RepackedArray { path: node.path.clone(), shape: shape.clone(), chunks: chunks.clone(), shards });
    Ok(())
}
