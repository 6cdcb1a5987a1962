//! References that another library holds in memory, such as the manifests of VirtualiZarr.

use std::{fmt::Write, sync::Arc};

use super::{
    access::{Access, Endpoint},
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
pub struct ManifestsBuilder(TableBuilder);

impl ManifestsBuilder {
    /// Adds a key with its bytes, and replaces an earlier reference under that key.
    pub fn add_inline(&mut self, key: &str, bytes: &[u8]) -> Result<()> {
        let entry = self.0.pool.inline(bytes)?;
        self.0.insert(key, entry)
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
        let number_of = |url: &String| (!url.is_empty()).then(|| self.0.pool.url(url)).transpose();
        let urls = urls.iter().map(number_of).collect::<Result<Vec<_>>>()?;
        let mut position = vec![0; shape.len()];
        let mut key = stem.to_owned();
        for [url, offset, len] in chunks {
            let Some(&url) = urls.get(url as usize) else { bail!(InvalidArgument, "there is no URL number {url}") };
            if let Some(url) = url {
                key.truncate(stem.len());
                position.iter().for_each(|at| _ = write!(key, ".{at}"));
                self.0.insert(&key, Entry::range(url, offset, len)?)?;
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
        Ok(Manifests { name, table: Arc::new(self.0.finish()?), endpoints })
    }
}

/// A hierarchy of references in memory.
#[derive(Clone)]
pub struct Manifests {
    name: String,
    table: Arc<Table>,
    endpoints: Vec<Endpoint>,
}

impl Manifests {
    pub(crate) fn open(self, access: &Arc<Access>) -> Result<Arc<dyn Store>> {
        Ok(ReferenceStore::shared(self.name, self.table, Scope::of_endpoints(access, &self.endpoints, false)?, None))
    }
}
