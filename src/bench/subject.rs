//! Finds out what a path names: a store, a plain file, or a folder to write a sample store in.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
};

use super::{
    Options,
    files::at_path,
    report::{ArrayLayout, Kind, SubjectInfo},
    sample::SampleStore,
};
use crate::{
    Array, ErrorKind, Node,
    error::{Result, bail, error},
    io::sys,
    reader::{enclosing_store, engine::Engine, is_metadata, is_node},
};

pub struct Subject {
    pub path: PathBuf,
    /// The array to read. A plain file has none.
    pub array: Option<Array>,
    /// The array's path within its store.
    name: String,
    sample: Option<SampleStore>,
}

impl Subject {
    pub fn find(options: &Options, engine: &Engine, progress: &dyn Fn(&str, f64)) -> Result<Self> {
        let write_in = |folder: &Path| {
            if let Some(store) = enclosing_store(folder) {
                bail!(
                    InvalidArgument,
                    "{} is within the store {}, where no sample is written",
                    folder.display(),
                    store.display()
                );
            }
            let sample = SampleStore::write(folder, options.size, options.seed, |done| {
                progress("writing a sample store", done)
            })?;
            let subject = Self::open(&sample.path, options)?;
            Ok(Self { sample: Some(sample), ..subject })
        };
        let Some(path) = &options.path else { return write_in(&scratch_folder()) };
        let look = |path: &Path| fs::metadata(path).map(|status| (status, is_node(path)));
        match at_path(engine, path, look) {
            Ok((status, false)) if status.is_dir() => write_in(path),
            Ok((status, _)) if status.is_file() && !is_metadata(path) => match Self::open(path, options) {
                Err(error) if error.kind() != ErrorKind::Interrupted && options.array.is_none() => {
                    Ok(Self { path: path.clone(), array: None, name: String::new(), sample: None })
                }
                archive => archive,
            },
            Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::Timeout) => Err(error),
            // A path that does not exist may be a URL, a glob or a path into an archive.
            _ => Self::open(path, options),
        }
    }

    /// Opens the array that is asked for, or else the store's largest.
    fn open(path: &Path, options: &Options) -> Result<Self> {
        let root = options.open.open(path)?;
        let within = options.array.clone().unwrap_or_default();
        let node = if options.array.is_some() { root.into_dataset()?.get(&within)? } else { root };
        let (name, array) = match node {
            Node::Array(array) => (within, array),
            Node::Dataset(group) => {
                let size = |(_, array): &(String, Result<Array>)| array.as_ref().ok().map(Array::bytes);
                let Some((name, array)) = group.arrays()?.into_iter().rev().max_by_key(size) else {
                    return Err(group.with_location(error!(InvalidArgument, "the group holds no arrays")));
                };
                (Path::new(&within).join(name).display().to_string(), array?)
            }
        };
        Ok(Self { path: path.to_owned(), array: Some(array), name, sample: None })
    }

    pub fn describe(&self) -> SubjectInfo {
        let Some(array) = &self.array else {
            return SubjectInfo { kind: Kind::File, path: self.path.display().to_string(), array: None };
        };
        let codec = &array.layout().codec;
        let parts = &array.joined.parts;
        // A store's own name holds no credentials, which its URL may.
        let store = parts[0].source.location.store.as_ref();
        SubjectInfo {
            kind: if self.sample.is_some() { Kind::Sample } else { Kind::Store },
            path: if store.profile().remote { store.name().to_owned() } else { self.path.display().to_string() },
            array: Some(ArrayLayout {
                name: self.name.clone(),
                shape: array.shape().to_vec(),
                dtype: array.dtype().to_string(),
                chunks: array.chunks(),
                shards: array.shards(),
                codecs: codec.chain.to_string(),
                fast_codecs: codec.fast().is_some(),
                transposed: !codec.order.is_sorted(),
            }),
        }
    }
}

/// Returns the folder for the sample store. That is `TMPDIR` if it is set, and else the first usual folder that is not
/// in memory, where there would be no storage to measure.
fn scratch_folder() -> PathBuf {
    let is_on_storage =
        |folder: &PathBuf| File::open(folder).is_ok_and(|folder| sys::medium(&folder) != sys::Medium::Memory);
    let usual = [env::temp_dir(), "/var/tmp".into()].into_iter().find(is_on_storage);
    usual.filter(|_| env::var_os("TMPDIR").is_none()).unwrap_or_else(env::temp_dir)
}
