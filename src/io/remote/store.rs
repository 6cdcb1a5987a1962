//! A store that is a path in a bucket or on a web server.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::Mutex;

use super::{
    address::{Address, shown},
    answer::Identity,
    config::Config,
    disk_cache::{CachedStore, DiskCache},
    object::RemoteObject,
    options::StorageOptions,
    policy::Policy,
    service::{Listing, Service},
    target::RemoteTarget,
};
use crate::{
    error::{Result, error},
    io::{FirstRead, Object, OpenHint, Opened, Profile, Store},
    memory::Cache,
    plan::pieces::CoalesceLimits,
    runtime::{PerProcess, blocking},
};

/// The profile of a server that sends an object from its start, whatever range is asked for.
const WITHOUT_RANGES: Profile = Profile {
    coalescing: CoalesceLimits { gap: 64 << 20, longest: 64 << 20 },
    whole_frames: 64 << 20,
    ..Profile::REMOTE
};

/// A store spends this many bytes on remembering the objects that are read in part, which is enough for some 50,000.
const KNOWN_BYTES: u64 = 16 << 20;

/// A factory of remote stores under one set of options. The stores of one bucket share their credentials and throttle.
pub struct Remote {
    options: Arc<StorageOptions>,
    timeout: Duration,
    memory: u64,
    disk_cache: Option<Arc<DiskCache>>,
    services: Mutex<Vec<Arc<Service>>>,
}

impl Remote {
    /// Makes a factory. `timeout` is that of the jobs that will read, and decides how long requests are retried.
    pub fn new(options: StorageOptions, timeout: Duration) -> Self {
        Self { options: Arc::new(options), timeout, memory: u64::MAX, disk_cache: None, services: Mutex::default() }
    }

    /// Bounds what connections buffer ahead of their reads.
    pub fn memory(self, memory: u64) -> Self {
        Self { memory, ..self }
    }

    /// Sets the disk cache that [`Self::cached`] puts stores behind.
    pub fn disk_cache(self, disk_cache: Option<DiskCache>) -> Self {
        Self { disk_cache: disk_cache.map(Arc::new), ..self }
    }

    /// Returns a factory with other `options`, and the same timeout, memory and disk cache.
    pub fn with_options(&self, options: StorageOptions) -> Self {
        Self { memory: self.memory, disk_cache: self.disk_cache.clone(), ..Self::new(options, self.timeout) }
    }

    /// Returns the options that stores are opened with.
    pub fn options(&self) -> &StorageOptions {
        &self.options
    }

    /// Opens the one object at `url`, which must exist.
    pub async fn object(&self, url: &str) -> Result<Opened> {
        let store: Arc<dyn Store> = Arc::new(RemoteStore { checks_reads: false, ..self.store(url).await? });
        let opened = Opened::new(&store, String::new(), OpenHint { first: FirstRead::Unknown, ..OpenHint::default() });
        opened.await?.ok_or_else(|| error!(NotFound, "the server answered 404 Not Found").at(store.name(), ""))
    }

    /// Returns the store at `url`, behind the disk cache if there is one. No request is made.
    pub async fn cached_store(&self, url: &str) -> Result<Arc<dyn Store>> {
        Ok(self.cached(Arc::new(self.store(url).await?)))
    }

    /// Puts `store` behind the disk cache, if there is one and the store is slow enough to gain from it.
    pub fn cached(&self, store: Arc<dyn Store>) -> Arc<dyn Store> {
        match &self.disk_cache {
            Some(cache) if store.profile().high_latency => {
                Arc::new(CachedStore::new(store, cache.clone(), Policy::new(self.timeout).silence_limit()))
            }
            _ => store,
        }
    }

    /// Returns the store at `url`, whose wildcards are taken literally. Its empty key is the object at `url` itself. No
    /// request is made.
    pub async fn store(&self, url: &str) -> Result<RemoteStore> {
        let store = async {
            let address = Address::parse(url)?;
            let mut services = self.services.lock().await;
            if let Some(service) = services.iter().find(|service| service.config.origin == address.origin) {
                return Ok(RemoteStore::new(service.clone(), address));
            }
            let origin = address.origin.clone();
            let options = self.options.clone();
            let timeout = self.timeout;
            let config = blocking(move || Config::new(origin, &options, timeout)).await??;
            let service = Arc::new(Service::new(config, self.memory));
            services.push(service.clone());
            Ok(RemoteStore::new(service, address))
        };
        store.await.map_err(|error: crate::Error| error.at(&shown(url), ""))
    }
}

pub struct RemoteStore {
    service: Arc<Service>,
    pub(super) address: Address,
    name: String,
    /// Whether the reader asks [`Object::has_changed`] after its reads, for which they may have to be recorded.
    checks_reads: bool,
    known: PerProcess<Cache<String, Identity>>,
}

impl RemoteStore {
    pub(super) fn new(service: Arc<Service>, address: Address) -> Self {
        Self { service, name: address.name(), address, checks_reads: true, known: PerProcess::new() }
    }

    /// Returns the store at another path of the same origin.
    pub(super) fn at(&self, path: &str) -> Self {
        Self::new(self.service.clone(), self.address.at(path))
    }

    pub(super) async fn list(&self, prefix: &str) -> Result<Option<Listing>> {
        let path = self.address.below(prefix);
        self.service.list(if path.is_empty() || path.ends_with('/') { path } else { path + "/" }).await
    }

    fn target(&self, key: &str) -> RemoteTarget {
        RemoteTarget::new(self.service.clone(), self.address.below(key))
    }

    fn known(&self) -> &Cache<String, Identity> {
        self.known.get_or(|| Cache::new(KNOWN_BYTES))
    }
}

impl Store for RemoteStore {
    fn name(&self) -> &str {
        &self.name
    }

    fn profile(&self) -> Profile {
        if self.service.ignores_ranges.load(Relaxed) { WITHOUT_RANGES } else { Profile::REMOTE }
    }

    fn open<'a>(&'a self, key: &'a str, hint: OpenHint) -> BoxFuture<'a, Result<Option<Box<dyn Object>>>> {
        async move {
            let object = RemoteObject::open(self.target(key), hint, self.checks_reads).await?;
            if hint.first != FirstRead::Whole {
                match object.as_ref().filter(|object| object.version().is_some() && object.len() > 0) {
                    Some(object) => self.known().insert(key.to_owned(), object.identity().clone(), key.len() + 128),
                    None => self.known().remove(&key.to_owned()),
                }
            }
            Ok(object.map(|object| Box::new(object) as Box<dyn Object>))
        }
        .boxed()
    }

    fn recall(&self, key: &str) -> Option<Box<dyn Object>> {
        Some(Box::new(RemoteObject::new(self.target(key), self.known().get(&key.to_owned())?, false)))
    }

    fn folders<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Option<Vec<String>>>> {
        async { Ok(self.list(prefix).await?.map(|listing| listing.folders)) }.boxed()
    }
}
