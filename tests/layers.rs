//! Imports point one way: each module uses only those that `lib.rs` lists before it.

use std::{
    fs,
    path::{Path, PathBuf},
};

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The first name of each path that starts at `crate`, in code that is no test.
fn imports(source: &str) -> Vec<String> {
    let lines = source.lines().take_while(|line| *line != "#[cfg(test)]");
    let code: String = lines.filter(|line| !line.trim_start().starts_with("//")).collect();
    let mut names = Vec::new();
    for path in code.split("crate::").skip(1) {
        let mut depth = 0;
        for (at, character) in path.char_indices() {
            depth += i32::from(character == '{') - i32::from(character == '}');
            if at == 0 || (depth == 1 && character == ',' && !path[at + 1..].trim_start().starts_with('}')) {
                names.extend(words(&path[at..]).next().map(str::to_owned));
            }
            if depth == 0 {
                break;
            }
        }
    }
    names
}

#[test]
fn no_module_imports_from_a_later_one() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let lib = fs::read_to_string(root.join("lib.rs")).unwrap();
    let modules: Vec<&str> = lib
        .lines()
        .filter_map(|line| line.trim_start_matches("pub ").strip_prefix("mod ")?.strip_suffix(';'))
        .collect();
    let exports: Vec<Vec<&str>> =
        lib.split("pub use ").skip(1).map(|export| words(export.split(';').next().unwrap()).collect()).collect();
    let layer = |name: &str| {
        let exporter = || exports.iter().find(|export| export.contains(&name)).map(|export| export[0]);
        let position = |name| modules.iter().position(|module| *module == name);
        position(name).or_else(|| position(exporter()?))
    };
    let mut checked = 0;
    for path in
        sources(&root).into_iter().filter(|path| path.extension() == Some("rs".as_ref()) && !path.ends_with("tests.rs"))
    {
        let module = Path::new(path.strip_prefix(&root).unwrap().iter().next().unwrap()).file_stem().unwrap();
        let Some(own) = layer(module.to_str().unwrap()) else { continue };
        for name in imports(&fs::read_to_string(&path).unwrap()) {
            assert!(layer(&name).is_some_and(|used| used <= own), "{} imports {name}", path.display());
            checked += 1;
        }
    }
    assert!(checked > modules.len());
}
