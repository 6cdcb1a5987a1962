//! From a URL to the stores that it stands for: wildcards, and paths that lead into a zip archive.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    address::Provider,
    store::{Remote, RemoteStore},
};
use crate::{
    error::{Result, bail, error},
    io::Store,
    runtime::named_wait,
    zarr::metadata::DOCUMENTS,
};

/// The number of folders that are listed at once.
const LISTINGS: usize = 32;

const WILDCARDS: [char; 3] = ['*', '?', '['];

/// One store that a URL stands for.
pub struct Match {
    /// The URL that names this store alone, with its credentials.
    pub source: String,
    pub store: Arc<dyn Store>,
    /// If the path has a part named like a zip archive or a reference set: the store at that part, and the rest of the
    /// path.
    pub file: Option<(Arc<dyn Store>, String)>,
}

fn is_archive(name: &str) -> bool {
    name.to_ascii_lowercase().ends_with(".zip")
}

fn is_json(name: &str) -> bool {
    [".json", ".json.gz", ".json.zst", ".json.zstd"].iter().any(|end| name.to_ascii_lowercase().ends_with(end))
}

/// Finds the stores that `url` stands for, in no order. A URL with wildcards lists its bucket.
pub async fn expand(remote: &Remote, url: &str) -> Result<Vec<Match>> {
    let given = remote.store(url).await?;
    let mut parts: Vec<_> = given.address.path.trim_end_matches('/').split('/').collect();
    parts.pop_if(|last| DOCUMENTS.contains(last));
    let paths = paths(&given, &parts).await.map_err(|error| error.at(given.name(), ""))?;
    let found = paths.into_iter().map(|path| {
        let parts: Vec<_> = path.split('/').collect();
        let file = parts.iter().position(|part| is_archive(part) || is_json(part));
        let file = file.map(|at| {
            (remote.cached(Arc::new(given.at(&parts[..=at].join("/")))), given.address.key(&parts[at + 1..].join("/")))
        });
        let store = given.at(&path);
        Match { source: store.address.source(), store: remote.cached(Arc::new(store)), file }
    });
    Ok(found.collect())
}

async fn paths(given: &RemoteStore, parts: &[&str]) -> Result<Vec<String>> {
    let literal = vec![parts.join("/")];
    let starred = given.address.path.contains('*');
    match (given.address.origin.provider, parts.iter().position(|part| part.contains(WILDCARDS))) {
        (Provider::Http, _) if starred => {
            bail!(Unsupported, "a plain HTTP server cannot be listed, so a pattern cannot match; give a list of URLs")
        }
        (Provider::Http, _) | (_, None) => Ok(literal),
        (_, Some(first)) => match matches(given, parts[..first].join("/"), &parts[first..]).await {
            Ok(paths) if paths.is_empty() => bail!(NotFound, "no store has this name or matches this pattern"),
            // It may be a name with brackets, in a bucket that may be read but not listed.
            Err(error) if error.kind() == crate::ErrorKind::PermissionDenied && !starred => Ok(literal),
            paths => paths,
        },
    }
}

/// Lists the paths below `base` that match `patterns`, which has one pattern for each level.
async fn matches(origin: &RemoteStore, base: String, patterns: &[&str]) -> Result<Vec<String>> {
    let mut folders = vec![base];
    let mut archives = Vec::new();
    for (level, pattern) in patterns.iter().enumerate() {
        if *pattern == "**" {
            bail!(Unsupported, "** would list every chunk in the bucket; give one * for each level");
        }
        let stores: Vec<_> = folders.drain(..).map(|path| origin.at(&path)).collect();
        let list = |store: RemoteStore| async move {
            let listing = named_wait(store.name(), "", "a listing", store.list("")).await?;
            listing.map(|listing| (store, listing)).ok_or_else(|| error!(Unsupported, "it cannot be listed"))
        };
        let listings: Vec<_> = stream::iter(stores).map(list).buffered(LISTINGS).try_collect().await?;
        let compiled = glob::Pattern::new(pattern).ok();
        let rest = &patterns[level + 1..];
        let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
        for (store, listing) in listings {
            // A name that is there is not a pattern, whatever it holds.
            let exact = listing.folders.iter().chain(&listing.objects).any(|name| name == pattern);
            let fits = |name: &&String| match &compiled {
                Some(compiled) if !exact => compiled.matches_with(name, options),
                _ => name == pattern,
            };
            folders.extend(listing.folders.iter().filter(fits).map(|name| store.address.below(name)));
            // A note in JSON may lie among the stores, so only a pattern that asks for JSON matches it.
            let files = listing.objects.iter().filter(fits).filter(|name| is_archive(name) || is_json(pattern));
            archives.extend(files.map(|name| store.address.below(&[&[name.as_str()], rest].concat().join("/"))));
        }
    }
    Ok([folders, archives].concat())
}
