//! A cache that forgets what was used least recently, to stay within a size.

use std::{hash::Hash, sync::Mutex};

use lru::LruCache;

use crate::runtime::lock;

/// What an entry costs besides its value's own bytes.
const OVERHEAD: u64 = 192;

/// The entries map each key to its value and that value's cost in bytes.
type Entries<K, V> = LruCache<K, (V, u64)>;

pub struct Cache<K, V> {
    limit: u64,
    /// The entries, and the sum of their costs.
    state: Mutex<(Entries<K, V>, u64)>,
}

impl<K: Hash + Eq, V: Clone> Cache<K, V> {
    pub fn new(limit: u64) -> Self {
        Self { limit, state: Mutex::new((LruCache::unbounded(), 0)) }
    }

    /// Returns whether a value of this size would be kept.
    pub fn admits(&self, bytes: usize) -> bool {
        bytes as u64 + OVERHEAD <= self.limit
    }

    pub fn get(&self, key: &K) -> Option<V> {
        lock(&self.state).0.get(key).map(|(value, _)| value.clone())
    }

    pub fn insert(&self, key: K, value: V, bytes: usize) {
        if !self.admits(bytes) {
            return;
        }
        let cost = bytes as u64 + OVERHEAD;
        let (entries, total) = &mut *lock(&self.state);
        *total += cost;
        *total -= entries.put(key, (value, cost)).map_or(0, |(_, replaced)| replaced);
        while *total > self.limit
            && let Some((_, (_, evicted))) = entries.pop_lru()
        {
            *total -= evicted;
        }
    }

    pub fn remove(&self, key: &K) {
        let (entries, total) = &mut *lock(&self.state);
        *total -= entries.pop(key).map_or(0, |(_, cost)| cost);
    }

    pub fn clear(&self) {
        *lock(&self.state) = (LruCache::unbounded(), 0);
    }
}
