//! References that another library holds in memory, such as the manifests of VirtualiZarr.

use std::{collections::HashMap, fmt::Write, sync::Arc, time::SystemTime};

use futures_util::{FutureExt, future::BoxFuture};

use super::{
    access::{Access, Endpoint},
    index::{Index, Precondition, Reference},
    scope::Scope,
    store::ReferenceStore,
    table::{Entry, Table, TableBuilder},
};
use crate::{
    error::{Result, bail},
    io::Store,
};

/// Collects the documents and the chunks of a hierarchy.
#[derive(Default)]
pub struct ManifestsBuilder {
    table: TableBuilder,
    unmodified_since: HashMap<String, SystemTime>,
}

impl ManifestsBuilder {
    /// Adds a key with its bytes, and replaces an earlier reference under that key.
    pub fn add_inline(&mut self, key: &str, bytes: &[u8]) -> Result<()> {
        let entry = self.table.pool.inline(bytes)?;
        self.table.insert(key, entry)
    }

    /// Adds a key that is `len` bytes of the object at `url`, from `offset` on.
    pub fn add_range(&mut self, key: &str, url: &str, offset: u64, len: u64) -> Result<()> {
        let entry = Entry::range(self.table.pool.url(url)?, offset, len)?;
        self.table.insert(key, entry)
    }

    /// Makes each reference to `url` an error if that object was written after `time`.
    pub fn require_unmodified(&mut self, url: String, time: SystemTime) {
        self.unmodified_since.insert(url, time);
    }

    /// Adds the chunks of a grid of `shape`, in C order. Their keys are `stem` followed by `.` and a number for each
    /// axis. Each is an index into `urls`, an offset and a length, and is absent if its URL is empty.
    pub fn add_grid(
        &mut self,
        stem: &str,
        shape: &[u64],
        urls: &[String],
        chunks: impl Iterator<Item = [u64; 3]>,
    ) -> Result<()> {
        let number_of = |url: &String| (!url.is_empty()).then(|| self.table.pool.url(url)).transpose();
        let urls = urls.iter().map(number_of).collect::<Result<Vec<_>>>()?;
        let mut position = vec![0; shape.len()];
        let mut key = stem.to_owned();
        for [url, offset, len] in chunks {
            let Some(&url) = urls.get(url as usize) else { bail!(InvalidArgument, "there is no URL number {url}") };
            if let Some(url) = url {
                key.truncate(stem.len());
                position.iter().for_each(|at| _ = write!(key, ".{at}"));
                self.table.insert(&key, Entry::range(url, offset, len)?)?;
            }
            for (at, length) in position.iter_mut().zip(shape).rev() {
                *at = (*at + 1) % length;
                if *at > 0 {
                    break;
                }
            }
        }
        Ok(())
    }

    /// The manifests, which messages call `name`. Their references may name `endpoints` and what the caller allows.
    pub fn finish(self, name: String, endpoints: Vec<Endpoint>) -> Result<Manifests> {
        let index = DatedTable { table: self.table.finish()?, unmodified_since: self.unmodified_since };
        Ok(Manifests { name, index: Arc::new(index), endpoints })
    }
}

/// A hierarchy of references in memory.
#[derive(Clone)]
pub struct Manifests {
    name: String,
    index: Arc<DatedTable>,
    endpoints: Vec<Endpoint>,
}

impl Manifests {
    pub(crate) fn open(self, access: &Arc<Access>) -> Result<Arc<dyn Store>> {
        Ok(ReferenceStore::shared(self.name, self.index, Scope::of_endpoints(access, &self.endpoints, false)?, None))
    }
}

/// A table, with the latest time at which some of its objects may have been written.
struct DatedTable {
    table: Table,
    unmodified_since: HashMap<String, SystemTime>,
}

impl Index for DatedTable {
    fn find<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<Option<Reference>>> {
        let mut found = self.table.get(key);
        if let Some(Reference::Virtual { url, precondition, .. }) = &mut found {
            *precondition = self.unmodified_since.get(&**url).copied().map(Precondition::UnmodifiedSince);
        }
        std::future::ready(Ok(found)).boxed()
    }

    fn folders(&self, prefix: &str) -> Vec<String> {
        self.table.folders(prefix)
    }
}
