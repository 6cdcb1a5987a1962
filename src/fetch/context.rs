//! The limits and caches that the reads of one handle share.

use std::sync::Arc;

use crate::{
    io::{Profile, Version},
    memory::{Budget, Buffer, Cache, Lease},
    runtime::ThreadQuota,
    zarr::{blosc::Frame, shard::ShardIndex},
};

/// The most bytes of shard indexes, and of Blosc tables, that a handle keeps. Neither takes more than an eighth of
/// its memory.
const TABLE_BYTES: u64 = 128 << 20;

/// Bytes that are being read or waiting to be decoded. More would only push them out of the caches.
const AHEAD_BYTES: u64 = 32 << 20;

/// Reads in flight at once, however small: of a local store, and of a remote one.
const AHEAD_READS: (u64, u64) = (256, 1024);

/// Something at a byte offset of one version of a stored object.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RangeKey {
    pub source: u64,
    pub object: u64,
    pub version: Version,
    pub start: u64,
    pub end: u64,
}

pub struct ReadContext {
    pub quota: Arc<ThreadQuota>,
    /// Working memory on the host. A wave's pinned memory is part of it, and has as much beside it on the device.
    pub budget: Budget,
    ahead: Budget,
    pub(super) indexes: Cache<RangeKey, Arc<ShardIndex>>,
    pub(super) frames: Cache<RangeKey, Arc<Frame>>,
    /// Decoded pieces, if the caller asked to keep any.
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

    /// Waits for a place among the reads in flight. However large they are, two fit for each thread; and a remote
    /// store, whose latency only many requests can hide, is bound by their number and by the budget alone.
    pub async fn read_ahead(&self, bytes: u64, profile: &Profile) -> Lease {
        let least = AHEAD_BYTES / AHEAD_READS.0;
        let most = AHEAD_BYTES / (2 * self.quota.threads() as u64);
        self.ahead
            .lease(if profile.high_latency { AHEAD_BYTES / AHEAD_READS.1 } else { bytes.max(least).min(most) })
            .await
    }

    /// Forgets all that is cached.
    pub fn clear(&self) {
        self.indexes.clear();
        self.frames.clear();
        self.decoded.iter().for_each(Cache::clear);
    }
}
