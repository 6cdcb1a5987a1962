//! Finds and loads NVIDIA's shared libraries, from the system or from their Python wheels.

use std::{
    env,
    error::Error,
    path::{Path, PathBuf},
    sync::Mutex,
};

use libloading::Library;

use crate::runtime::lock;

static PACKAGE_FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Adds folders in which to look for NVIDIA's wheels, such as the entries of Python's `sys.path`.
pub fn add_package_folders(folders: impl IntoIterator<Item = PathBuf>) {
    let mut known = lock(&PACKAGE_FOLDERS);
    for folder in folders {
        // A relative entry depends on the working directory, from which it is unsafe to load a library.
        if folder.is_absolute() && !known.contains(&folder) {
            known.push(folder);
        }
    }
}

/// Lists the paths to try, best first. The bare `names` come first, so that the dynamic loader prefers
/// `LD_LIBRARY_PATH` and a copy that is already loaded. The `wheels` folders of each package folder follow, and then
/// the CUDA toolkit.
pub(super) fn candidates(names: &[&str], wheels: &[&str]) -> Vec<PathBuf> {
    let packages = lock(&PACKAGE_FOLDERS).clone();
    let wheels = packages.iter().flat_map(|package| wheels.iter().map(|wheel| package.join(wheel)));
    let roots = ["CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let toolkits = roots.chain(["/usr/local/cuda".into()]).flat_map(|root| [root.join("lib64"), root.join("lib")]);
    let files = wheels.chain(toolkits).flat_map(|folder| names.iter().map(move |name| folder.join(name)));
    names.iter().map(PathBuf::from).chain(files.filter(|file| file.is_absolute() && file.exists())).collect()
}

/// Returns the first candidate that `load` accepts. If there is none, it reports the failure of a file that exists,
/// which says more than a missing file does.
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
    let informative = failures.iter().find(|failure| !failure.contains("No such file"));
    Err(informative.or(failures.first()).cloned().unwrap_or_default())
}

/// Loads a library and never unloads it. NVIDIA's libraries start threads and register exit handlers, so unloading them
/// would crash.
///
/// # Safety
///
/// The library's initialisers run.
pub(super) unsafe fn open(path: &Path) -> Result<&'static Library, String> {
    // SAFETY: the caller vouches for the library.
    unsafe { Library::new(path) }.map(|library| &*Box::leak(Box::new(library))).map_err(describe)
}

/// Looks up a function by name.
///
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
