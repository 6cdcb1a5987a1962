//! Finds NVIDIA's libraries: on the system, or where their wheels put them.

use std::{
    env,
    error::Error,
    path::{Path, PathBuf},
    sync::Mutex,
};

use libloading::Library;

use crate::runtime::lock;

static PACKAGE_FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Names folders that may hold NVIDIA's wheels, such as the entries of Python's `sys.path`.
pub fn add_package_folders(folders: impl IntoIterator<Item = PathBuf>) {
    let mut known = lock(&PACKAGE_FOLDERS);
    for folder in folders {
        // A relative entry is the working directory, which is no place to take a library from.
        if folder.is_absolute() && !known.contains(&folder) {
            known.push(folder);
        }
    }
}

/// What to try loading, best first: each of `names` by the dynamic loader's own search, so that `LD_LIBRARY_PATH`
/// and a copy that is loaded already come first; then in the `wheels` folders of each package folder; then in the
/// toolkit.
pub(super) fn candidates(names: &[&str], wheels: &[&str]) -> Vec<PathBuf> {
    let packages = lock(&PACKAGE_FOLDERS).clone();
    let wheels = packages.iter().flat_map(|package| wheels.iter().map(|wheel| package.join(wheel)));
    let roots = ["CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let toolkits = roots.chain(["/usr/local/cuda".into()]).flat_map(|root| [root.join("lib64"), root.join("lib")]);
    let files = wheels.chain(toolkits).flat_map(|folder| names.iter().map(move |name| folder.join(name)));
    names.iter().map(PathBuf::from).chain(files.filter(|file| file.is_absolute() && file.exists())).collect()
}

/// The first candidate that `load` takes. Otherwise the most telling failure: that of a file that was there.
pub(super) fn first_usable<T>(
    candidates: Vec<PathBuf>,
    load: impl Fn(&Path) -> Result<T, String>,
) -> Result<(T, PathBuf), String> {
    let mut failures = Vec::new();
    for candidate in candidates {
        match load(&candidate) {
            Ok(loaded) => return Ok((loaded, candidate)),
            Err(failure) => failures.push(failure),
        }
    }
    let telling = failures.iter().find(|failure| !failure.contains("No such file"));
    Err(telling.or(failures.first()).cloned().unwrap_or_default())
}

/// Loads a library for good: NVIDIA's start threads and exit handlers, and do not survive being unloaded.
///
/// # Safety
///
/// The library's initialisers run.
pub(super) unsafe fn open(path: &Path) -> Result<&'static Library, String> {
    // SAFETY: the caller vouches for the library.
    unsafe { Library::new(path) }.map(|library| &*Box::leak(Box::new(library))).map_err(describe)
}

/// # Safety
///
/// `F` is the type of the function.
pub(super) unsafe fn function<F: Copy>(library: &'static Library, name: &str) -> Result<F, String> {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    unsafe { library.get::<F>(name) }.map(|symbol| *symbol).map_err(describe)
}

fn describe(error: libloading::Error) -> String {
    error.source().map_or_else(|| error.to_string(), ToString::to_string)
}
