//! From what a caller names to stores: paths, URLs, globs and zip archives.

use std::{
    cmp::Ordering,
    ffi::OsString,
    fs, io,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    FirstRead, OpenHint, Opened, Store,
    local::{Folder, LocalStore},
    remote::{self, Remote},
    zip::ZipStore,
};
use crate::{
    ErrorKind, Io,
    error::{Error, Result, bail, error},
    runtime::{blocking, named_wait},
    zarr::metadata::{DOCUMENTS, NODE_DOCUMENTS},
};

/// Remote archives whose directories are read at once.
const ARCHIVES_AT_ONCE: usize = 16;

/// The bytes of a file that are read to say what it is, if it is no archive.
const SNIFFED_BYTES: u64 = 64;

/// Names that an error lists.
pub const NAMES_SHOWN: usize = 40;

/// A place within a store.
#[derive(Clone)]
pub struct Location {
    pub store: Arc<dyn Store>,
    /// Empty, or ending in `/`.
    pub prefix: String,
}

impl Location {
    /// The place at `path` below this one.
    pub fn child(&self, path: &str) -> Self {
        Self { store: self.store.clone(), prefix: format!("{}{path}/", self.prefix) }
    }

    pub fn key(&self, name: &str) -> String {
        [&self.prefix, name].concat()
    }

    /// The names of the folders directly in this place, or `None` if its store cannot list.
    pub async fn folders(&self) -> Result<Option<Vec<String>>> {
        let Self { store, prefix } = self;
        named_wait(store.name(), prefix, "a listing", store.folders(prefix))
            .await
            .map_err(|error| self.with_location(error))
    }

    /// Whether a listing of the folder above shows this place.
    pub async fn is_listed(&self) -> Result<bool> {
        let path = self.prefix.trim_end_matches('/');
        let (above, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
        let folders = Self { store: self.store.clone(), prefix: above.to_owned() }.folders().await?;
        Ok(folders.is_some_and(|folders| folders.iter().any(|folder| folder == name)))
    }

    /// Names this place in an error.
    pub fn with_location(&self, error: Error) -> Error {
        error.at(self.store.name(), self.prefix.trim_end_matches('/'))
    }
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(format!("{}/{}", self.store.name(), self.prefix).trim_end_matches('/'))
    }
}

/// The places that one source stands for, each with the absolute source that names it alone.
pub async fn resolve(source: PathBuf, io: Io, remote: &Remote) -> Result<Vec<(PathBuf, Location)>> {
    if let url = source.to_string_lossy()
        && remote::is_url(&url)
    {
        return resolve_url(&url, remote).await;
    }
    let name = source.display().to_string();
    let found = named_wait(&name, "", "the file system", blocking(move || find(&local_path(source)?))).await;
    let mut places = Vec::new();
    for Found { path, file, folder } in found.flatten().map_err(|error| error.at(&name, ""))? {
        let location = match file {
            None => {
                Location { store: local_store(folder, path.display().to_string(), io, remote), prefix: String::new() }
            }
            Some(file) => archive(folder, &file, path.strip_prefix(&file).unwrap_or(Path::new("")), io, remote).await?,
        };
        places.push((path, location));
    }
    Ok(places)
}

/// Returns the store in `folder`, which messages call `name`. One on a network mount goes behind the disk cache.
pub fn local_store(folder: Folder, name: String, io: Io, remote: &Remote) -> Arc<dyn Store> {
    remote.cached(Arc::new(LocalStore::new(folder, name, io)))
}

/// The source of the folder above one that [`resolve`] gave, and the name of that one within it.
pub fn split_source(source: &Path) -> Option<(PathBuf, String)> {
    let url = source.to_string_lossy();
    if !remote::is_url(&url) {
        return Some((source.parent()?.into(), source.file_name()?.to_str()?.into()));
    }
    let query = url.find('?').filter(|&start| url[start..].contains('=')).unwrap_or(url.len());
    let (above, name) =
        url[..query].trim_end_matches('/').rsplit_once('/').filter(|(above, _)| !above.ends_with('/'))?;
    Some((format!("{above}{}", &url[query..]).into(), name.into()))
}

async fn resolve_url(url: &str, remote: &Remote) -> Result<Vec<(PathBuf, Location)>> {
    let mut matches = remote::expand(remote, url).await?;
    matches.sort_by(|a, b| natural_order(a.store.name().as_bytes(), b.store.name().as_bytes()));
    let locate = |found: remote::Match| async move {
        if let Some((outer, inside)) = found.archive {
            let name = outer.name().to_owned();
            match within_archive(remote.cached(Arc::new(outer)), "", &name, &inside).await {
                // A folder may be named like an archive.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                location => return Ok((found.source.into(), location?)),
            }
        }
        Ok((found.source.into(), Location { store: remote.cached(Arc::new(found.store)), prefix: String::new() }))
    };
    stream::iter(matches).map(locate).buffered(ARCHIVES_AT_ONCE).try_collect().await
}

struct Found {
    path: PathBuf,
    /// The file that `path` is, or leads into.
    file: Option<PathBuf>,
    /// The folder that holds that file, or else `path`.
    folder: Folder,
}

fn local_path(source: PathBuf) -> Result<PathBuf> {
    let bytes = source.as_os_str().as_bytes();
    if let Some(url) =
        bytes.strip_prefix(b"file://").or(bytes.strip_prefix(b"file:").filter(|url| url.starts_with(b"/")))
    {
        let path = url.strip_prefix(b"localhost/").map_or(url, |_| &url["localhost".len()..]);
        let literal = PathBuf::from(OsString::from_vec(path.to_vec()));
        return Ok(if literal.exists() {
            literal
        } else {
            OsString::from_vec(percent_encoding::percent_decode(path).collect()).into()
        });
    }
    match (source.strip_prefix("~"), std::env::home_dir()) {
        _ if bytes.is_empty() => bail!(InvalidArgument, "the source is an empty string"),
        (Ok(rest), Some(home)) => Ok(home.join(rest)),
        _ => Ok(source),
    }
}

/// What is at `path`. Only a path at which there is nothing is taken as a glob, since names may hold brackets.
fn find(path: &Path) -> Result<Vec<Found>> {
    let error = match probe(path) {
        Ok(found) => return Ok(vec![found]),
        Err(error) => error,
    };
    let Some(pattern) =
        path.to_str().filter(|text| error.kind() == io::ErrorKind::NotFound && text.contains(['*', '?', '[']))
    else {
        return Err(match members_beside(path).filter(|_| error.kind() == io::ErrorKind::NotFound) {
            Some(names) => Error::from(error).within(format_args!("its group holds {names:?}")),
            None => error.into(),
        });
    };
    // The folders that exist are not part of the pattern, whatever their names hold.
    let base = path.ancestors().find(|base| base.is_dir()).and_then(Path::to_str).unwrap_or("");
    let pattern = glob::Pattern::escape(base) + pattern[base.len()..].trim_end_matches('/');
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let matches = glob::glob_with(&pattern, options).map_err(|_| Error::from(error))?;
    let mut paths = matches.map(|found| found.map_err(io::Error::from)).collect::<io::Result<Vec<_>>>()?;
    if paths.is_empty() {
        bail!(NotFound, "no store has this name or matches this pattern");
    }
    // A note or a thumbnail may lie among the stores. Whatever could be a broken store stays, and is an error.
    let could_be_store = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        name.contains(".zarr") || name.contains(".zip") || !path.is_file()
    };
    if paths.iter().any(could_be_store) {
        paths.retain(could_be_store);
    }
    paths.sort_by(|a, b| natural_order(a.as_os_str().as_bytes(), b.as_os_str().as_bytes()));
    paths
        .iter()
        .map(|path| probe(path).map_err(|cause| Error::from(cause).at(&path.display().to_string(), "")))
        .collect()
}

/// The first names in the group that `path` would be a member of, if its parent is one.
fn members_beside(path: &Path) -> Option<Vec<OsString>> {
    let is_node = |folder: &Path| NODE_DOCUMENTS.iter().any(|name| folder.join(name).exists());
    let entries = fs::read_dir(path.parent().filter(|parent| is_node(parent))?).ok()?.flatten();
    let mut names: Vec<_> =
        entries.filter(|entry| is_node(&entry.path())).map(|entry| entry.file_name()).take(NAMES_SHOWN).collect();
    names.sort_by(|a, b| natural_order(a.as_bytes(), b.as_bytes()));
    Some(names).filter(|names| !names.is_empty())
}

fn probe(path: &Path) -> io::Result<Found> {
    let path: PathBuf = std::path::absolute(path)?.components().collect();
    let file = match fs::metadata(&path) {
        Ok(status) if status.is_dir() => None,
        Ok(_) => match path.file_name().and_then(|name| name.to_str()) {
            Some(name) if DOCUMENTS.contains(&name) => return probe(path.parent().unwrap_or(&path)),
            _ => Some(path.clone()),
        },
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => {
            Some(path.ancestors().find(|ancestor| ancestor.is_file()).ok_or(error)?.to_owned())
        }
        Err(error) => return Err(error),
    };
    let folder = Folder::probe(file.as_deref().and_then(Path::parent).unwrap_or(&path));
    Ok(Found { path, file, folder })
}

async fn archive(holder: Folder, file: &Path, inside: &Path, io: Io, remote: &Remote) -> Result<Location> {
    let name = file.display().to_string();
    let (Some(folder), Some(key), Some(inside)) =
        (file.parent(), file.file_name().and_then(|key| key.to_str()), inside.to_str())
    else {
        return Err(error!(InvalidArgument, "the archive's name is not UTF-8").at(&name, ""));
    };
    let outer = local_store(holder, folder.display().to_string(), io, remote);
    within_archive(outer, key, &name, inside).await
}

/// The place at `inside` of the archive under `key`, which messages call `name`.
async fn within_archive(outer: Arc<dyn Store>, key: &str, name: &str, inside: &str) -> Result<Location> {
    let store = match ZipStore::new(outer.clone(), key.to_owned(), name.to_owned()).await {
        Err(error) if error.kind() == ErrorKind::Metadata && begins_as_json(&outer, key).await => {
            Err(error!(Metadata, "it is not a Zarr store but a JSON file; a kerchunk reference set cannot be read"))
        }
        store => store,
    };
    let store = store.map_err(|error| error.at(name, ""))?;
    let inside = if inside.is_empty() { String::new() } else { format!("{inside}/") };
    let wrapping = store.wrapping_folder().filter(|folder| !inside.starts_with(folder)).unwrap_or("");
    let prefix = format!("{wrapping}{inside}");
    Ok(Location { store: Arc::new(store), prefix })
}

async fn begins_as_json(store: &Arc<dyn Store>, key: &str) -> bool {
    let hint = OpenHint { first: FirstRead::Prefix(SNIFFED_BYTES), ..OpenHint::default() };
    let Ok(Some(file)) = Opened::new(store, key.to_owned(), hint).await else { return false };
    let start = file.read(0..file.len().min(SNIFFED_BYTES)).await;
    start.is_ok_and(|start| start.iter().find(|byte| byte.is_ascii_graphic()) == Some(&b'{'))
}

/// Orders names as people do, with `part-2` before `part-10`.
pub fn natural_order(a: &[u8], b: &[u8]) -> Ordering {
    fn key(name: &[u8]) -> impl Iterator<Item = (u8, usize, &[u8])> {
        name.chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit()).map(|run| {
            let number = &run[run.iter().take_while(|&&digit| digit == b'0').count()..];
            (if run[0].is_ascii_digit() { b'0' } else { run[0] }, number.len(), number)
        })
    }
    key(a).cmp(key(b)).then_with(|| a.cmp(b))
}
