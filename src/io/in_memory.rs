//! An object whose bytes are in memory.

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};

use super::Object;
use crate::{error::Result, memory::RegionMut};

/// An [`Object`] whose bytes are in memory, such as an inline chunk or one that a store has downloaded whole.
#[derive(Debug, Clone)]
pub struct MemoryObject(Bytes);

impl MemoryObject {
    /// Makes an object of `bytes`, such as a `Vec<u8>`, without copying them.
    pub fn new(bytes: impl Into<Bytes>) -> Self {
        Self(bytes.into())
    }

    fn bytes_from(&self, offset: u64) -> &[u8] {
        &self.0[offset.min(self.len()) as usize..]
    }
}

impl Object for MemoryObject {
    fn len(&self) -> u64 {
        self.0.len() as u64
    }

    fn read_cached(&self, offset: u64, into: &mut [u8]) -> bool {
        self.bytes_from(offset).get(..into.len()).map(|bytes| into.copy_from_slice(bytes)).is_some()
    }

    fn read_into(&self, offset: u64, into: RegionMut) -> BoxFuture<'_, Result<RegionMut>> {
        let mut into = into.truncated(self.bytes_from(offset).len());
        self.read_cached(offset, &mut into);
        std::future::ready(Ok(into)).boxed()
    }
}
