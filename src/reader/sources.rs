//! What a caller can name as the thing to open.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::io::{
    Store,
    references::{Endpoint, icechunk::Session, manifests::Manifests},
    remote,
};

/// What to open: a path, a URL or a glob, a list of them, or a [`Store`] of your own.
///
/// A path or URL may name a Zarr folder, a zip archive, a kerchunk reference set or an Icechunk repository. A list
/// keeps its order, and a glob sorts naturally.
#[derive(Clone)]
pub struct Sources(pub(crate) Vec<SourceItem>);

/// One item of [`Sources`].
#[derive(Clone)]
pub enum SourceItem {
    /// A path, a URL or a glob.
    Path(PathBuf),
    /// The node at a path within a store that has no path of its own. The empty path is the store's root.
    Within(GivenStore, String),
}

/// A store that a caller gives as an object.
#[derive(Clone)]
pub enum GivenStore {
    /// A store that is ready to be read.
    Ready(Arc<dyn Store>),
    /// A URL with its own storage options.
    Endpoint(Endpoint),
    /// References in memory.
    Manifests(Manifests),
    /// An Icechunk session.
    Session(Box<Session>),
}

impl fmt::Debug for Sources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = |item: &SourceItem| match item {
            SourceItem::Path(path) => remote::shown(&path.to_string_lossy()),
            SourceItem::Within(_, path) => format!("<store>/{path}"),
        };
        f.debug_list().entries(self.0.iter().map(shown)).finish()
    }
}

macro_rules! one_path {
    ($($path:ty),+) => {$(
        impl From<$path> for Sources {
            fn from(path: $path) -> Self {
                Self::from([path])
            }
        }
    )+};
}

one_path!(&str, String, &String, &Path, PathBuf, &PathBuf);

impl<P: Into<PathBuf>> From<Vec<P>> for Sources {
    fn from(paths: Vec<P>) -> Self {
        paths.into_iter().map(|path| SourceItem::Path(path.into())).collect()
    }
}

impl<P: Into<PathBuf>, const N: usize> From<[P; N]> for Sources {
    fn from(paths: [P; N]) -> Self {
        Vec::from(paths).into()
    }
}

impl From<Arc<dyn Store>> for Sources {
    fn from(store: Arc<dyn Store>) -> Self {
        Self::from_iter([store])
    }
}

impl FromIterator<Arc<dyn Store>> for Sources {
    fn from_iter<I: IntoIterator<Item = Arc<dyn Store>>>(stores: I) -> Self {
        stores.into_iter().map(|store| SourceItem::Within(GivenStore::Ready(store), String::new())).collect()
    }
}

#[doc(hidden)]
impl FromIterator<SourceItem> for Sources {
    fn from_iter<I: IntoIterator<Item = SourceItem>>(items: I) -> Self {
        Self(items.into_iter().collect())
    }
}
