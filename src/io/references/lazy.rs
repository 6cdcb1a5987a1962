//! A cache for the parts of an index that are read on first use.

use std::{
    hash::Hash,
    sync::{Arc, Mutex},
};

use tokio::sync::OnceCell;

use crate::{
    error::Result,
    memory::Cache,
    runtime::{PerProcess, lock},
};

/// The bytes of the parts that one index keeps, which is enough for twenty million references or more.
const KEPT_BYTES: usize = 2 << 30;

/// Loads each part once, however many reads want it at the same time, and forgets those used least recently.
pub struct LazyParts<K, V>(PerProcess<Mutex<Cache<K, Slot<V>>>>);

type Slot<V> = Arc<OnceCell<Arc<V>>>;

impl<K: Hash + Eq + Clone + Send, V: Send + Sync> LazyParts<K, V> {
    pub fn new() -> Self {
        Self(PerProcess::new())
    }

    /// The part under `key`. If it is not in memory, `load` gives it with its size in bytes.
    pub async fn get_or_load<F>(&self, key: K, load: impl FnOnce() -> F) -> Result<Arc<V>>
    where
        F: Future<Output = Result<(V, usize)>>,
    {
        let parts = self.0.get_or(|| Mutex::new(Cache::new(KEPT_BYTES as u64)));
        let slot = {
            let parts = lock(parts);
            parts.get(&key).unwrap_or_else(|| {
                let slot = Slot::default();
                parts.insert(key.clone(), slot.clone(), 0);
                slot
            })
        };
        let load_and_weigh = async || {
            let (part, bytes) = Box::pin(load()).await?;
            // A part that the cache refused would be read again for every chunk.
            lock(parts).insert(key, slot.clone(), bytes.min(KEPT_BYTES / 2));
            Ok(Arc::new(part))
        };
        slot.get_or_try_init(load_and_weigh).await.cloned()
    }
}
