//! Opens sources with a caller's options, and gives a handle: an array or a dataset.

use std::{fmt, path::PathBuf, sync::Arc, time::Duration};

use super::{
    Node,
    engine::{Engine, Settings},
    hierarchy::StoredNode,
    roots,
    sources::Sources,
    surroundings,
};
use crate::{
    Decode, Device, Dim, Io, Join, Missing,
    error::{Result, bail},
    io::{references::Access, remote},
    zarr::metadata::{ArrayMetadata, Format},
};

/// Opens an array or a group with the default options.
///
/// ```no_run
/// let volume = zarrdirect::open("volume.zarr")?.into_array()?;
/// let crop = volume.read((0..64, 128..256, 128..256))?;
/// println!("{:?}", crop.as_slice::<u16>()?.iter().max());
/// # Ok::<(), zarrdirect::Error>(())
/// ```
pub fn open(source: impl Into<Sources>) -> Result<Node> {
    OpenOptions::new().open(source)
}

/// A builder of the options with which sources are opened.
///
/// ```no_run
/// use zarrdirect::{DataType, OpenOptions};
///
/// let era5 = OpenOptions::new().dim("time").decode_cf(true).open("era5/*.zarr")?.into_dataset()?;
/// let steps = era5.array("t")?.select_batch([7, 2, 9]).dtype(DataType::BFloat16).read()?;
/// # Ok::<(), zarrdirect::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct OpenOptions {
    pub(crate) dim: Option<Dim>,
    pub(crate) settings: Settings,
    version: Option<String>,
    allow: Prefixes,
}

/// The prefixes of `allow`, whose URLs may hold credentials.
#[derive(Clone, Default)]
struct Prefixes(Vec<String>);

impl fmt::Debug for Prefixes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|prefix| remote::shown(prefix))).finish()
    }
}

impl OpenOptions {
    /// Returns the default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the dimension along which several stores are joined.
    pub fn dim(mut self, dim: impl Into<Dim>) -> Self {
        self.dim = Some(dim.into());
        self
    }

    /// Sets whether joined stores must agree in their units, labels and coordinates. By default they must.
    pub fn join(mut self, join: Join) -> Self {
        self.settings.join = join;
        self
    }

    /// Sets the device that tensors are read to, unless a read says otherwise.
    pub fn device(mut self, device: Device) -> Self {
        self.settings.device = device;
        self
    }

    /// Sets where chunks are decoded when the tensor is on a GPU.
    pub fn decode(mut self, decode: Decode) -> Self {
        self.settings.decode = decode;
        self
    }

    /// Sets how local files are read.
    pub fn io(mut self, io: Io) -> Self {
        self.settings.io = io;
        self
    }

    /// Sets whether `scale_factor`, `add_offset`, `_FillValue` and time `units` are applied as xarray does. Each joined
    /// store is decoded by its own attributes.
    pub fn decode_cf(mut self, decode_cf: bool) -> Self {
        self.settings.decode_cf = decode_cf;
        self
    }

    /// Sets whether an absent chunk reads as the fill value or is an error.
    pub fn missing(mut self, missing: Missing) -> Self {
        self.settings.missing = missing;
        self
    }

    /// Sets the most threads that decode at once. The default is this rank's share of the cores.
    pub fn threads(mut self, threads: usize) -> Self {
        self.settings.threads = Some(threads);
        self
    }

    /// Sets the most bytes of working memory, on the host and on the device each. A chunk that needs more is still read,
    /// with nothing beside it.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.settings.memory = Some(bytes);
        self
    }

    /// Sets how many bytes of decoded chunks are kept from one read to the next. The default is none.
    pub fn cache(mut self, bytes: u64) -> Self {
        self.settings.cache = bytes;
        self
    }

    /// Keeps the stored bytes that are read from a server or a network mount in this local folder, which is made if it
    /// is absent. The processes of one user may share it. An object that has changed is never served from it.
    ///
    /// ```no_run
    /// let options = zarrdirect::OpenOptions::new().disk_cache("/nvme/cache").disk_cache_size(2 << 40);
    /// let era5 = options.open("gs://bucket/era5.zarr")?;
    /// # Ok::<(), zarrdirect::Error>(())
    /// ```
    pub fn disk_cache(mut self, folder: impl Into<PathBuf>) -> Self {
        self.settings.disk_cache = Some(folder.into());
        self
    }

    /// Sets the most bytes that the disk cache may hold. The default is half of the free space of its file system.
    pub fn disk_cache_size(mut self, bytes: u64) -> Self {
        self.settings.disk_cache_size = Some(bytes);
        self
    }

    /// Sets how long a read may make no progress before it fails. The default is a minute.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// Sets the endpoint, credentials and other settings of an object store, by `object_store`'s names or fsspec's.
    ///
    /// ```
    /// let options = zarrdirect::OpenOptions::new().storage_options([("region", "us-west-2"), ("secret", "hunter2")]);
    /// assert!(!format!("{options:?}").contains("hunter2"));
    /// ```
    pub fn storage_options(
        mut self,
        options: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        options.into_iter().for_each(|(name, value)| self.settings.storage.set(name, value));
        self
    }

    /// Sets the branch, tag or snapshot id at which an Icechunk repository is opened. The default is the branch `main`.
    ///
    /// A handle stays on the snapshot that it opened, whatever is committed later.
    pub fn version(mut self, version: impl Into<String>) -> Self {
        self.version = Some(version.into());
        self
    }

    /// Adds prefixes that the references of a kerchunk set or an Icechunk repository may name.
    ///
    /// References are untrusted. By default a remote set may name only its own bucket or origin, and a local set only
    /// local files.
    ///
    /// ```no_run
    /// let options = zarrdirect::OpenOptions::new().allow(["s3://other/", "file:///data/"]);
    /// let era5 = options.version("v1").open("s3://bucket/repository")?;
    /// # Ok::<(), zarrdirect::Error>(())
    /// ```
    pub fn allow(mut self, prefixes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.allow.0.extend(prefixes.into_iter().map(Into::into));
        self
    }

    /// Opens an array or a group. This reads its metadata, and blocks until that is done.
    pub fn open(&self, source: impl Into<Sources>) -> Result<Node> {
        self.open_resolving(source.into()).map(|(node, _)| node)
    }

    /// Opens as [`Self::open`] does, and also gives a source for each store that opens it again from any working
    /// directory and on the same snapshot. That source is empty for a store that was given as an object.
    #[doc(hidden)]
    pub fn open_resolving(&self, sources: Sources) -> Result<(Node, Vec<PathBuf>)> {
        let engine = Engine::new(self.settings.clone())?;
        let (paths, roots) = self.read_roots(&engine, sources)?;
        if roots.len() > 1 && self.dim.is_none() {
            bail!(InvalidArgument, "there are {} stores; give `dim`, the dimension to join them along", roots.len());
        }
        if let (Some(dim), Some(array)) = (&self.dim, roots[0].array()) {
            dim.find(&array.dimensions)
                .ok_or_else(|| roots[0].location.with_location(dim.unknown(&array.dimensions)))?;
        }
        let node = Node::new(engine, roots, self.dim.clone(), Arc::default())?;
        if let (Some(dim), Node::Dataset(dataset)) = (&self.dim, &node) {
            dataset.check_join(dim)?;
        }
        Ok((node, paths))
    }

    /// Opens as [`Self::open_resolving`] does, but gives a handle for each store in place of joining them. The handles
    /// share their threads, memory and caches.
    pub(crate) fn open_each(&self, sources: Sources) -> Result<(Vec<Node>, Vec<PathBuf>)> {
        let engine = Engine::new(self.settings.clone())?;
        let (paths, roots) = self.read_roots(&engine, sources)?;
        let nodes = roots.into_iter().map(|root| Node::new(engine.clone(), vec![root], None, Arc::default()));
        Ok((nodes.collect::<Result<_>>()?, paths))
    }

    /// Reads the root of each store that the sources stand for, and gives it with the source that names it alone.
    fn read_roots(&self, engine: &Engine, sources: Sources) -> Result<(Vec<PathBuf>, Vec<StoredNode>)> {
        if sources.0.is_empty() {
            bail!(InvalidArgument, "the list of sources is empty");
        }
        let access = Arc::new(Access::new(engine.settings.io, engine.remote().clone(), &self.allow.0)?);
        let roots = engine.wait(roots::open(sources.0, self.version.clone(), access))?;
        let (paths, roots): (_, Vec<StoredNode>) = roots.into_iter().map(|root| (root.source, root.node)).unzip();
        // In Zarr v2 the axes of an OME-Zarr image are named only by its group, so that is read too. A single remote
        // array is spared the round trip.
        let lacks_names = |array: &ArrayMetadata| {
            array.format == Format::V2 && array.shape.len() > 1 && array.dimensions.iter().all(Option::is_none)
        };
        let is_lone_and_remote = roots.len() == 1 && roots[0].location.store.profile().remote;
        if !is_lone_and_remote && roots.iter().filter_map(StoredNode::array).any(lacks_names) {
            return Ok((paths, surroundings::with_parents(engine, roots)?));
        }
        Ok((paths, roots))
    }
}
