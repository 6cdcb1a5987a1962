//! The limits and caches that the reads of one handle share.

use std::sync::Arc;

use crate::{
    io::{Profile, Version},
    memory::{Budget, Buffer, Cache, Lease},
    runtime::ThreadQuota,
    zarr::{blosc::Frame, shard::ShardIndex},
};

/// The most bytes of shard indexes that a handle caches, and also of Blosc tables. Neither takes more than an eighth of
/// its memory.
const TABLE_BYTES: u64 = 128 << 20;

/// The most bytes that are being read or waiting to be decoded. More would only push each other out of the CPU's
/// caches.
const AHEAD_BYTES: u64 = 32 << 20;

/// The most reads in flight, however small they are: for a fast store, and for one with high latency.
const AHEAD_READS: (u64, u64) = (256, 1024);

/// The cache key of a range of one version of a stored object.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RangeKey {
    pub source: u64,
    pub object: u64,
    pub version: Version,
    pub start: u64,
    pub end: u64,
}

/// The thread quota, the memory budget and the caches that all reads of one handle share.
pub struct ReadContext {
    pub quota: Arc<ThreadQuota>,
    /// The budget for working memory on the host. It includes a wave's pinned memory, and the wave takes as much again
    /// on its device.
    pub budget: Budget,
    /// The budget for reads in flight.
    ahead: Budget,
    pub(super) indexes: Cache<RangeKey, Arc<ShardIndex>>,
    pub(super) frames: Cache<RangeKey, Arc<Frame>>,
    /// The cache of decoded pieces, if the caller asked for one.
    pub decoded: Option<Cache<RangeKey, Arc<Buffer>>>,
}

impl ReadContext {
    pub fn new(threads: Option<usize>, memory: u64, cache: u64) -> Self {
        let tables = TABLE_BYTES.min(memory / 8);
        Self {
            quota: ThreadQuota::new(threads),
            budget: Budget::new(memory),
            ahead: Budget::new(AHEAD_BYTES),
            indexes: Cache::new(tables),
            frames: Cache::new(tables),
            decoded: (cache > 0).then(|| Cache::new(cache)),
        }
    }

    /// Waits until another read may be in flight. Two reads fit for each thread, however large they are. Only many
    /// requests can hide high latency, so for such a store only their number and the memory budget count.
    pub async fn read_ahead(&self, bytes: u64, profile: &Profile) -> Lease {
        let least = AHEAD_BYTES / AHEAD_READS.0;
        let most = AHEAD_BYTES / (2 * self.quota.threads() as u64);
        self.ahead
            .lease(if profile.high_latency { AHEAD_BYTES / AHEAD_READS.1 } else { bytes.max(least).min(most) })
            .await
    }

    /// Empties the caches.
    pub fn clear(&self) {
        self.indexes.clear();
        self.frames.clear();
        self.decoded.iter().for_each(Cache::clear);
    }
}
