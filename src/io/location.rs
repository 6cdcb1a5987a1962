//! From what a caller names to stores: paths, URLs, globs and zip archives.

use std::{
    cmp::Ordering,
    ffi::OsString,
    fs, io,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    Store,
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
    /// The top of a store.
    pub fn root(store: Arc<dyn Store>) -> Self {
        Self { store, prefix: String::new() }
    }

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

/// One of the things that a source stands for, before it is known what kind of store it is.
///
/// A local path is either a folder or leads into a file. A URL that has a part named like a file may be either.
pub struct Candidate {
    /// The absolute path or the URL that names it alone.
    pub source: PathBuf,
    pub folder: Option<Location>,
    pub file: Option<StoredFile>,
}

/// A file that may hold a store.
pub struct StoredFile {
    pub store: Arc<dyn Store>,
    pub key: String,
    /// The file's path or URL, fit for a message.
    pub name: String,
    /// The path that the source goes on with inside the file. It may be empty.
    pub inside: String,
}

impl StoredFile {
    pub fn is_named_like_an_archive(&self) -> bool {
        self.name.to_ascii_lowercase().ends_with(".zip")
    }

    /// Reads the file's directory as that of a zip archive, and gives the place that the source names in it.
    async fn open_archive(&self) -> Result<Location> {
        let store = ZipStore::new(self.store.clone(), self.key.clone(), self.name.clone()).await;
        let store = store.map_err(|error| error.at(&self.name, ""))?;
        let inside = if self.inside.is_empty() { String::new() } else { format!("{}/", self.inside) };
        let wrapping = store.wrapping_folder().filter(|folder| !inside.starts_with(folder)).unwrap_or("");
        let prefix = format!("{wrapping}{inside}");
        Ok(Location { store: Arc::new(store), prefix })
    }
}

impl Candidate {
    /// The place in a folder or a zip archive that this is. An archive's directory is read.
    pub async fn location(&self) -> Result<Location> {
        match (&self.file, &self.folder) {
            (Some(file), None) => file.open_archive().await,
            (Some(file), Some(folder)) if file.is_named_like_an_archive() => match file.open_archive().await {
                // A folder may be named like an archive.
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(folder.clone()),
                location => location,
            },
            (_, folder) => Ok(folder.clone().expect("what is no file is a folder")),
        }
    }
}

/// Everything that one source stands for, in natural order. This looks at the file system, or lists a bucket.
pub async fn expand(source: PathBuf, io: Io, remote: &Remote) -> Result<Vec<Candidate>> {
    if let url = source.to_string_lossy()
        && remote::is_url(&url)
    {
        return expand_url(&url, remote).await;
    }
    let name = source.display().to_string();
    let found = named_wait(&name, "", "the file system", blocking(move || find(&local_path(source)?))).await;
    let found = found.flatten().map_err(|error| error.at(&name, ""))?;
    found.into_iter().map(|found| found.into_candidate(io, remote)).collect()
}

/// The folders and the places in zip archives that one source stands for, each with the source that names it alone.
pub async fn resolve(source: PathBuf, io: Io, remote: &Remote) -> Result<Vec<(PathBuf, Location)>> {
    let mut places = Vec::new();
    for candidate in expand(source, io, remote).await? {
        places.push((candidate.source.clone(), candidate.location().await?));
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

async fn expand_url(url: &str, remote: &Remote) -> Result<Vec<Candidate>> {
    let mut matches = remote::expand(remote, url).await?;
    matches.sort_by(|a, b| natural_order(a.store.name().as_bytes(), b.store.name().as_bytes()));
    let candidate = |found: remote::Match| Candidate {
        source: found.source.into(),
        folder: Some(Location::root(found.store)),
        file: found.file.map(|(store, inside)| StoredFile {
            name: store.name().to_owned(),
            store,
            key: String::new(),
            inside,
        }),
    };
    Ok(matches.into_iter().map(candidate).collect())
}

/// A local path that exists, or that leads into a file.
struct Found {
    path: PathBuf,
    /// The file that `path` is, or leads into.
    file: Option<PathBuf>,
    /// The folder that holds that file, or else `path`.
    folder: Folder,
}

impl Found {
    fn into_candidate(self, io: Io, remote: &Remote) -> Result<Candidate> {
        let Some(file) = self.file else {
            let store = local_store(self.folder, self.path.display().to_string(), io, remote);
            return Ok(Candidate { source: self.path, folder: Some(Location::root(store)), file: None });
        };
        let name = file.display().to_string();
        let key = file.file_name().and_then(|key| key.to_str());
        let inside = self.path.strip_prefix(&file).ok().and_then(Path::to_str);
        let (Some(holder), Some(key), Some(inside)) = (file.parent(), key, inside) else {
            return Err(error!(InvalidArgument, "the file's name is not UTF-8").at(&name, ""));
        };
        let store = local_store(self.folder, holder.display().to_string(), io, remote);
        let file = StoredFile { store, key: key.to_owned(), name, inside: inside.to_owned() };
        Ok(Candidate { source: self.path, folder: None, file: Some(file) })
    }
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
