//! Imports point one way: each module uses only those that `lib.rs` lists before it, and no files of one module use
//! each other in a circle.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

/// The imports that may close a circle. The CUDA driver owns its contexts and a context its idle streams, and each of
/// those makes its calls through its owner.
const OWNED: [(&str, &str, &str); 2] = [("src/cuda", "driver", "context"), ("src/cuda", "context", "stream")];

/// The Rust files below a folder that are no tests.
fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] });
    files.filter(|path| path.extension() == Some("rs".as_ref()) && !path.ends_with("tests.rs")).collect()
}

/// A file without its comments and its tests.
fn code(path: &Path) -> String {
    let source = fs::read_to_string(path).unwrap();
    let lines = source.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
    lines.filter(|line| !line.trim_start().starts_with("//")).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The text from the start of each branch of `{a, b::{c, d}}` on. A plain path is its own one branch.
fn branches(tree: &str) -> Vec<&str> {
    let mut branches = Vec::new();
    let mut depth = 0;
    for (at, character) in tree.char_indices() {
        depth += i32::from(character == '{') - i32::from(character == '}');
        match (depth, character) {
            (0, '}') => break,
            (0, _) => return vec![tree],
            (1, '{' | ',') => branches.push(tree[at + 1..].trim_start()),
            _ => {}
        }
    }
    branches.into_iter().filter(|branch| !branch.starts_with('}')).collect()
}

/// The text from the end of `prefix` on, for each path that starts with it.
fn paths<'a>(code: &'a str, prefix: &[&str]) -> Vec<&'a str> {
    let mut paths: Vec<&str> = code.match_indices(prefix[0]).map(|(at, _)| &code[at..]).collect();
    for name in prefix {
        paths =
            paths.iter().filter_map(|path| path.strip_prefix(name)?.strip_prefix("::")).flat_map(branches).collect();
    }
    paths
}

/// The name that follows `prefix` in each path that starts with it.
fn imports<'a>(code: &'a str, prefix: &[&str]) -> Vec<&'a str> {
    paths(code, prefix).into_iter().filter_map(|path| words(path).next()).collect()
}

/// The child of the module with this code that `name` is, or that the module takes it from.
fn origin<'a>(module: &'a str, name: &'a str) -> &'a str {
    let children = || module.split("mod ").skip(1).filter_map(|rest| words(rest).next());
    let uses = || module.split("use ").skip(1).filter_map(|rest| rest.split(';').next());
    let gives_name = |path: &str| words(path.split([',', '}']).next().unwrap()).last() == Some(name);
    let exporter = || children().find(|child| uses().flat_map(|tree| paths(tree, &[child])).any(gives_name));
    children().find(|child| *child == name).or_else(exporter).unwrap_or(name)
}

/// The file or the subfolder of `folder` that `path` is in, and how many modules deep.
fn child_of(folder: &Path, path: &Path) -> (String, usize) {
    let below = path.strip_prefix(folder).unwrap().with_extension("");
    (below.iter().next().unwrap().to_str().unwrap().to_owned(), below.iter().count())
}

/// The imports between the children of a folder's module that are part of a circle.
fn circles(root: &Path, folder: &Path) -> Vec<String> {
    let module = code(&if folder == root { root.join("lib.rs") } else { folder.with_extension("rs") });
    let from_crate = folder.strip_prefix(root).unwrap().iter().map(|name| name.to_str().unwrap());
    let absolute: Vec<&str> = ["crate"].into_iter().chain(from_crate).collect();
    let mut uses = BTreeSet::new();
    for path in sources(folder).iter().filter(|path| !path.ends_with("lib.rs")) {
        let (child, depth) = child_of(folder, path);
        let code = code(path);
        let names = [imports(&code, &vec!["super"; depth]), imports(&code, &absolute)].concat();
        uses.extend(names.iter().map(|name| (child.clone(), origin(&module, name).to_owned())));
    }
    uses.retain(|(from, to)| from != to && !OWNED.contains(&(folder.to_str().unwrap(), from, to)));
    // An import is in no circle if nothing imports its user, or if what it uses imports nothing.
    while let Some(loose) = uses
        .iter()
        .find(|(from, to)| uses.iter().all(|other| other.1 != *from) || uses.iter().all(|other| other.0 != *to))
    {
        uses.remove(&loose.clone());
    }
    uses.iter().map(|(from, to)| format!("{}: {from} imports {to}", folder.display())).collect()
}

#[test]
fn no_module_imports_from_a_later_one() {
    let root = Path::new("src");
    let lib = code(&root.join("lib.rs"));
    let layer = |name: &str| lib.find(&format!("mod {};", origin(&lib, name)));
    let mut checked = 0;
    for path in sources(root) {
        let Some(own) = layer(&child_of(root, &path).0) else { continue };
        for name in imports(&code(&path), &["crate"]) {
            assert!(layer(name).is_some_and(|used| used <= own), "{} imports {name}", path.display());
            checked += 1;
        }
    }
    assert!(checked > lib.matches("mod ").count());
}

#[test]
fn no_files_of_one_module_import_each_other_in_a_circle() {
    let mut found = Vec::new();
    for root in ["src", "python/src"].map(Path::new) {
        let folders: BTreeSet<PathBuf> = sources(root).iter().map(|path| path.parent().unwrap().into()).collect();
        found.extend(folders.iter().flat_map(|folder| circles(root, folder)));
    }
    assert!(found.is_empty(), "{found:#?}");
}
