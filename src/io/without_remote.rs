//! The module `remote` of a build without the Cargo feature of that name. It understands URLs, and refuses to open one.

#[path = "remote/address.rs"]
mod address;

use std::{path::PathBuf, sync::Arc, time::Duration};

pub use address::{Address, Provider, is_url, shown};

use super::{Opened, Store};
use crate::error::{Error, Result, error};

fn unsupported(what: &str) -> Error {
    error!(Unsupported, "{what} needs a build of zarrdirect with the Cargo feature `remote`")
}

fn refuse<T>(url: &str) -> Result<T> {
    Err(unsupported("reading a URL").at(&shown(url), ""))
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct StorageOptions {}

impl StorageOptions {
    pub fn set(&mut self, _: impl Into<String>, _: impl Into<String>) {}

    pub fn named_cloud(&self) -> Option<Provider> {
        None
    }

    pub fn narrowed(&self, _: bool, _: bool) -> Self {
        Self {}
    }
}

pub struct DiskCache;

impl DiskCache {
    pub fn checked_folder(folder: Option<PathBuf>, limit: Option<u64>) -> Result<Option<PathBuf>> {
        if folder.is_some() || limit.is_some() { Err(unsupported("disk_cache")) } else { Ok(None) }
    }

    pub fn new(_: PathBuf, _: Option<u64>) -> Self {
        Self
    }
}

pub struct Remote(StorageOptions);

impl Remote {
    pub fn new(options: StorageOptions, _: Duration) -> Self {
        Self(options)
    }

    pub fn memory(self, _: u64) -> Self {
        self
    }

    pub fn disk_cache(self, _: Option<DiskCache>) -> Self {
        self
    }

    pub fn with_options(&self, options: StorageOptions) -> Self {
        Self(options)
    }

    pub fn options(&self) -> &StorageOptions {
        &self.0
    }

    pub async fn object(&self, url: &str) -> Result<Opened> {
        refuse(url)
    }

    pub async fn cached_store(&self, url: &str) -> Result<Arc<dyn Store>> {
        refuse(url)
    }

    pub fn cached(&self, store: Arc<dyn Store>) -> Arc<dyn Store> {
        store
    }
}

pub struct Match {
    pub source: String,
    pub store: Arc<dyn Store>,
    pub file: Option<(Arc<dyn Store>, String)>,
}

pub async fn expand(_: &Remote, url: &str) -> Result<Vec<Match>> {
    refuse(url)
}
