//! Finds the arrays and groups that have lost their own metadata, which a walk through the hierarchy passes over.

use crate::{
    Array, Dataset, ErrorKind, Node,
    error::{Error, Result, error},
    reader::objects::{list_folders, read_object},
    zarr::metadata::NODE_DOCUMENTS,
};

/// The keys that show a node whose metadata is gone: its attributes, or its first chunk where chunks have no folders.
const REMAINS: [&str; 7] = [".zattrs", "0", "0.0", "0.0.0", "0.0.0.0", "0.0.0.0.0", "c.0"];

/// Adds an error to a store's `arrays` for each node that has lost its metadata, unless they already have one for it.
pub fn add(store: &Node, arrays: &mut Vec<(String, Result<Array>)>) -> Result<()> {
    let Node::Dataset(root) = store else { return Ok(()) };
    // A store may be published with nothing but its consolidated metadata.
    if !has_any(root, "", NODE_DOCUMENTS)? {
        return Ok(());
    }
    let mut groups = vec![(String::new(), root.clone())];
    while let Some((prefix, group)) = groups.pop() {
        let members = group.keys()?;
        let mut names = members.clone();
        names.extend(folders(&group, "")?.into_iter().filter(|name| !members.contains(name)));
        for name in names {
            let path = format!("{prefix}{name}");
            let is_member = members.contains(&name);
            let cause = match has_any(&group, &format!("{name}/"), NODE_DOCUMENTS)? {
                true => None,
                false if is_member => Some("only the consolidated metadata names it"),
                false => has_remains(&group, &name)?.then_some("it holds parts of an array or a group"),
            };
            if let Some(cause) = cause
                && !arrays.iter().any(|(other, array)| *other == path && array.is_err())
            {
                let lost = error!(Metadata, "{name:?} has no zarr.json, .zarray or .zgroup, though {cause}");
                // Reading the array would report the same loss again.
                arrays.retain(|(other, _)| *other != path);
                arrays.push((path.clone(), Err(group.with_location(lost))));
            }
            if is_member && let Ok(Node::Dataset(inner)) = group.get(&name) {
                groups.push((format!("{path}/"), inner));
            }
        }
    }
    Ok(())
}

/// Returns whether a folder holds chunks, attributes or nodes, and so is not just a stray folder of other files.
fn has_remains(group: &Dataset, name: &str) -> Result<bool> {
    for inner in folders(group, name)? {
        if inner == "c" || inner == "0" || has_any(group, &format!("{name}/{inner}/"), NODE_DOCUMENTS)? {
            return Ok(true);
        }
    }
    has_any(group, &format!("{name}/"), &REMAINS)
}

/// Returns whether any of these names exists, readable or not. A refusal counts as absence, since a bucket may refuse
/// the keys that it lacks.
fn has_any(group: &Dataset, prefix: &str, names: &[&str]) -> Result<bool> {
    for name in names {
        match read_object(group, &format!("{prefix}{name}"), 0, Some(1)) {
            Err(error) if ends_the_search(&error) => return Err(error),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
            Ok(None) => {}
            _ => return Ok(true),
        }
    }
    Ok(false)
}

/// Lists the folders in `path`, except hidden ones, which editors and version control leave. A server that cannot list
/// gives none.
fn folders(group: &Dataset, path: &str) -> Result<Vec<String>> {
    match list_folders(group, path) {
        Err(error) if ends_the_search(&error) => Err(error),
        names => Ok(names.unwrap_or_default().into_iter().filter(|name| !name.starts_with('.')).collect()),
    }
}

fn ends_the_search(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::Timeout)
}
