//! The objects that one reference set may name, and the stores through which they are opened.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    access::{Access, Endpoint},
    place::{Place, parent_address},
};
use crate::{
    error::{Result, bail, error},
    io::{
        Store,
        local::Folder,
        location::local_store,
        remote::{Address, Remote},
    },
    memory::Cache,
    runtime::{PerProcess, blocking},
};

/// The bytes that a set spends on remembering the stores of its URLs, which is enough for some 60,000.
const REMEMBERED_BYTES: u64 = 64 << 20;

/// The bytes that one remembered store is taken to cost.
const STORE_BYTES: usize = 800;

/// The object that a URL names: a store, and the key within it.
#[derive(Clone)]
pub struct Container {
    pub store: Arc<dyn Store>,
    pub key: String,
}

/// A prefix that references may name.
struct Grant {
    prefix: Place,
    client: Client,
}

/// Which options the requests under a [`Grant`] have.
enum Client {
    /// All that the set itself was opened with.
    OfTheSet,
    /// The caller's without its headers, and with its credentials only if they are for this cloud.
    Allowed,
    /// Those that another library has for the prefix.
    Own(Endpoint, PerProcess<Remote>),
}

/// Turns the URLs of one set into containers, and refuses those that it may not name.
pub struct Scope {
    access: Arc<Access>,
    /// Where the set is stored, unless it is an object in memory.
    home: Option<Place>,
    /// The first that covers a URL applies to it.
    grants: Vec<Grant>,
    parse: fn(&str) -> Result<Place>,
    /// The working directory when the set was opened.
    working_directory: PathBuf,
    containers: PerProcess<Cache<Arc<str>, Container>>,
    folders: PerProcess<Cache<PathBuf, Arc<dyn Store>>>,
}

impl Scope {
    /// The scope of a stored set, in which the path `inside` is what `source` names. The set may name its own origin,
    /// and what the caller allows.
    pub fn of_stored(access: &Arc<Access>, source: &str, inside: &str) -> Result<Self> {
        let home = inside.split_terminator('/').fold(Place::parse(source)?, |place, _| place.parent());
        Ok(Self::new(access, vec![Grant { prefix: home.origin(), client: Client::OfTheSet }], Some(home)))
    }

    /// The scope of a set that another library holds. It may name that library's `endpoints`, and what the caller
    /// allows.
    pub fn of_endpoints(access: &Arc<Access>, endpoints: &[Endpoint], are_encoded: bool) -> Result<Self> {
        let parse = if are_encoded { Place::parse_encoded } else { Place::parse };
        let mut endpoints = endpoints.to_vec();
        endpoints.sort_by_key(|endpoint| std::cmp::Reverse(endpoint.url.len()));
        let grant = |it: Endpoint| Ok(Grant { prefix: parse(&it.url)?, client: Client::Own(it, PerProcess::new()) });
        Ok(Self::new(access, endpoints.into_iter().map(grant).collect::<Result<_>>()?, None))
    }

    fn new(access: &Arc<Access>, mut grants: Vec<Grant>, home: Option<Place>) -> Self {
        grants.extend(access.allowed.iter().map(|prefix| Grant { prefix: prefix.clone(), client: Client::Allowed }));
        Self {
            access: access.clone(),
            home,
            grants,
            parse: Place::parse,
            working_directory: std::env::current_dir().unwrap_or_else(|_| "/".into()),
            containers: PerProcess::new(),
            folders: PerProcess::new(),
        }
    }

    /// The same scope for a set whose URLs are all percent-encoded.
    pub fn with_encoded_urls(self) -> Self {
        Self { parse: Place::parse_encoded, ..self }
    }

    /// Whether the set may name anything but local files.
    pub fn reaches_a_server(&self) -> bool {
        self.grants.iter().any(|grant| matches!(grant.prefix, Place::Remote(_)))
    }

    /// The container that `url` names, if the set may name it. This looks at the file system, but sends no request.
    pub async fn container(&self, url: &Arc<str>) -> Result<Container> {
        let containers = self.containers.get_or(|| Cache::new(REMEMBERED_BYTES));
        if let Some(container) = containers.get(url) {
            return Ok(container);
        }
        let container = Box::pin(self.find_container(url)).await?;
        containers.insert(url.clone(), container.clone(), STORE_BYTES + 2 * url.len());
        Ok(container)
    }

    async fn find_container(&self, url: &str) -> Result<Container> {
        let place = match (self.parse)(url).map_err(|error| error.within("the URL of its reference"))? {
            Place::Local(path) if path.is_relative() => self.resolve_relative(path).await?,
            place => place,
        };
        let Some(grant) = self.grants.iter().find(|grant| grant.prefix.covers(&place)) else {
            bail!(
                PermissionDenied,
                "it refers to {}, which these references may not name; if you trust them, pass allow=[{:?}]",
                place.shown(),
                place.needed_prefix()
            );
        };
        match place {
            Place::Local(path) => self.local_container(&path).await,
            Place::Remote(address) => self.remote_container(address, grant).await,
        }
    }

    /// A local set's relative path starts at the working directory, as in fsspec, or else at the set's folder. A remote
    /// set's starts at its folder, unless it begins with the name of its bucket, as s3fs and gcsfs write paths.
    async fn resolve_relative(&self, path: PathBuf) -> Result<Place> {
        let from_working_directory = self.working_directory.join(&path);
        match &self.home {
            None => Ok(Place::Local(from_working_directory)),
            Some(Place::Local(set)) => {
                let beside_the_set = set.with_file_name(path);
                let choose = move || match !from_working_directory.exists() && beside_the_set.exists() {
                    true => beside_the_set,
                    false => from_working_directory,
                };
                Ok(Place::Local(blocking(choose).await?))
            }
            Some(Place::Remote(set)) => {
                let folder = parent_address(set);
                let path = match path.strip_prefix(&set.origin.authority) {
                    Ok(key) => set.at("").below(&key.to_string_lossy()),
                    Err(_) => folder.below(&path.to_string_lossy()),
                };
                Place::parse(&format!("{}/{path}", set.at("").name()))
            }
        }
    }

    async fn local_container(&self, path: &Path) -> Result<Container> {
        let (folder, name) = path
            .parent()
            .zip(path.file_name().and_then(|name| name.to_str()))
            .ok_or_else(|| error!(Metadata, "it refers to {}, which is no file's name", path.display()))?;
        let folders = self.folders.get_or(|| Cache::new(REMEMBERED_BYTES));
        let folder = folder.to_owned();
        let store = match folders.get(&folder) {
            Some(store) => store,
            None => {
                let path = folder.clone();
                let probed = blocking(move || Folder::probe(&path)).await?;
                let store =
                    local_store(probed, folder.display().to_string(), self.access.io, self.access.remote(false, false));
                folders.insert(folder, store.clone(), STORE_BYTES);
                store
            }
        };
        Ok(Container { store, key: name.to_owned() })
    }

    async fn remote_container(&self, mut address: Address, grant: &Grant) -> Result<Container> {
        let cloud = grant.prefix.cloud();
        let remote = match &grant.client {
            Client::OfTheSet => self.access.remote_for_source(&grant.prefix.shown()),
            Client::Allowed if cloud.is_none() => self.access.remote(false, false),
            Client::Allowed => {
                let owner = match self.home.as_ref().and_then(Place::cloud) {
                    Some(own) => Some(own),
                    None => self.access.cloud_of_options()?,
                };
                self.access.remote(false, cloud == owner)
            }
            Client::Own(endpoint, remote) => remote.get_or(|| self.access.remote_for_endpoint(endpoint)),
        };
        // The credentials in the prefix's own URL serve all below it, but for a signature of one object.
        let place = Place::Remote(address.clone());
        for grant in self.grants.iter().filter(|grant| grant.prefix.covers(&place)) {
            let Place::Remote(Address { origin, .. }) = &grant.prefix else { continue };
            address.origin.user = address.origin.user.or(origin.user.clone());
            address.origin.query =
                address.origin.query.or(origin.query.clone().filter(|it| !it.contains("Signature=")));
        }
        Ok(Container { store: remote.cached_store(&address.source()).await?, key: String::new() })
    }
}
