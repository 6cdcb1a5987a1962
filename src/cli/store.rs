//! The arguments that name a store and say how to open it.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use crate::{
    Array, Decode, Device, Dim, Io, Join, Missing, Node, OpenOptions,
    error::{Result, error},
    options::parse_size,
};

#[derive(clap::Args)]
pub struct Store {
    /// A path, a URL or a quoted glob
    store: PathBuf,
    #[command(flatten)]
    options: StoreOptions,
}

/// The arguments that say what to take from a store, and how to open it.
#[derive(clap::Args)]
pub struct StoreOptions {
    /// The array or group within the store
    #[arg(long, short, value_name = "PATH")]
    pub array: Option<String>,
    /// The dimension to join several stores along, by name or number
    #[arg(long, allow_negative_numbers = true)]
    dim: Option<String>,
    /// Whether joined stores must agree in units, labels and coordinates: exact or override
    #[arg(long, default_value_t)]
    join: Join,
    /// The branch, tag or snapshot of an Icechunk repository [default: main]
    #[arg(long)]
    version: Option<String>,
    /// A prefix that references may name, such as s3://other/ or file:///data/; may be repeated
    #[arg(long, value_name = "PREFIX")]
    allow: Vec<String>,
    /// Apply scale_factor, add_offset, _FillValue and time units
    #[arg(long)]
    decode_cf: bool,
    /// What an absent chunk is: fill or error
    #[arg(long, default_value_t)]
    missing: Missing,
    #[command(flatten)]
    engine: EngineArguments,
}

/// The arguments that tune reading, whichever store is read.
#[derive(clap::Args)]
pub struct EngineArguments {
    /// Where tensors go: auto, cpu, pinned or cuda:N
    #[arg(long, default_value_t)]
    device: Device,
    /// Where chunks are decoded: auto, gpu or cpu
    #[arg(long, default_value_t)]
    decode: Decode,
    /// How local files are read: auto, uring, cufile, pread, or tokio-uring if built with it
    #[arg(long, default_value_t)]
    io: Io,
    /// The most threads that decode at once [default: all cores]
    #[arg(long)]
    threads: Option<usize>,
    /// The most working memory, such as 256MiB
    #[arg(long, value_parser = parse_size)]
    memory: Option<u64>,
    /// A local folder that keeps what is read from a server or a network mount
    #[arg(long, value_name = "FOLDER")]
    disk_cache: Option<PathBuf>,
    /// The most that the disk cache may hold, such as 2TB [default: half of the free space]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    disk_cache_size: Option<u64>,
    /// Seconds without progress before a read fails
    #[arg(long, default_value_t = 60.0)]
    timeout: f64,
    /// A setting of an object store, such as anon=true or endpoint_url=URL; may be repeated
    #[arg(long = "storage-option", value_name = "NAME=VALUE")]
    storage_options: Vec<String>,
}

impl EngineArguments {
    pub fn options(&self) -> Result<OpenOptions> {
        let timeout = Duration::try_from_secs_f64(self.timeout);
        let timeout = timeout
            .map_err(|_| error!(InvalidArgument, "timeout must be a number of seconds, not {}", self.timeout))?;
        let mut options = OpenOptions::new().device(self.device).decode(self.decode).io(self.io).timeout(timeout);
        (options.settings.threads, options.settings.memory) = (self.threads, self.memory);
        options = self.disk_cache.iter().fold(options, OpenOptions::disk_cache);
        options.settings.disk_cache_size = self.disk_cache_size;
        // The pairs are split here, because clap's error would repeat what may be a credential.
        let pairs: Option<Vec<_>> = self.storage_options.iter().map(|option| option.split_once('=')).collect();
        Ok(options.storage_options(pairs.ok_or_else(|| error!(InvalidArgument, "--storage-option takes NAME=VALUE"))?))
    }
}

/// Takes a whole number for an axis, and any other text for the name of a dimension.
pub fn parse_dim(text: &str) -> Dim {
    text.parse().map_or_else(|_| Dim::Name(text.into()), Dim::Axis)
}

impl StoreOptions {
    /// Returns the node within `root` that `--array` names, or else `root`.
    pub fn within(&self, root: Node) -> Result<Node> {
        match &self.array {
            Some(path) => root.into_dataset()?.get(path),
            None => Ok(root),
        }
    }

    pub fn options(&self) -> Result<OpenOptions> {
        let mut options = self.engine.options()?.decode_cf(self.decode_cf).missing(self.missing).join(self.join);
        options.dim = self.dim.as_deref().map(parse_dim);
        Ok(self.version.iter().fold(options.allow(&self.allow), OpenOptions::version))
    }
}

impl Store {
    pub fn source(&self) -> &Path {
        &self.store
    }

    pub fn has_dim(&self) -> bool {
        self.options.dim.is_some()
    }

    /// Opens the node that the arguments name, joined if there are several stores.
    pub fn open(&self) -> Result<Node> {
        self.options.within(self.options.options()?.open(&self.store)?)
    }

    /// Opens that node in each store separately.
    pub fn open_each(&self) -> Result<Vec<Node>> {
        let (roots, _) = self.options.options()?.open_each((&self.store).into())?;
        roots.into_iter().map(|root| self.options.within(root)).collect()
    }

    /// Returns the command that repacks what these arguments open. Storage options are left out, as they may be secret.
    pub fn repack_command(&self, sample: &[(Dim, u64)]) -> String {
        let StoreOptions { array, dim, join, version, allow, .. } = &self.options;
        let join = (*join != Join::default()).then(|| join.to_string());
        let named = [("--array", array), ("--dim", dim), ("--join", &join), ("--version", version)];
        let given = named.into_iter().filter_map(|(flag, value)| Some((flag, value.clone()?)));
        let flags: Vec<_> = given.chain(allow.iter().map(|prefix| ("--allow", prefix.clone()))).collect();
        crate::repack::command(&[self.store.to_string_lossy().into()], &flags, sample)
    }
}

/// Lists every array with its path, or with the reason why it cannot be read. A node that is itself an array has an
/// empty path.
pub fn arrays(node: &Node) -> Result<Vec<(String, Result<Array>)>> {
    match node {
        Node::Array(array) => Ok(vec![(String::new(), Ok(array.clone()))]),
        Node::Dataset(group) => group.arrays(),
    }
}
