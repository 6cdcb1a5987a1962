//! Parses the nodes of a hierarchy from their metadata documents. An array of any type is a valid node, and
//! [`super::Layout`] decides whether it can be read.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    document::{self, Object},
    extension::is_optional,
};
use crate::{
    error::{Result, bail},
    limits,
};

/// The names of the files that hold a node's metadata. `zarr.json`, which makes the others needless, is first.
pub const DOCUMENTS: [&str; 5] = ["zarr.json", ".zarray", ".zgroup", ".zmetadata", ".zattrs"];

/// The documents that make their folder an array or a group.
pub const NODE_DOCUMENTS: &[&str] = DOCUMENTS.split_at(3).0;

/// The fields of a v3 group, other than its attributes.
const GROUP_FIELDS: [&str; 3] = ["zarr_format", "node_type", "consolidated_metadata"];

/// The version of the specification that a node follows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    V2,
    V3,
}

/// An array or a group.
#[derive(Debug, Clone)]
pub enum Node {
    Array(ArrayMetadata),
    Group { attributes: Object },
}

/// The metadata of an array, parsed as far as is possible for every data type and codec.
#[derive(Debug, Clone)]
pub struct ArrayMetadata {
    pub format: Format,
    pub shape: Vec<u64>,
    /// The name of each dimension, if it has one.
    pub dimensions: Vec<Option<String>>,
    pub attributes: Object,
    /// The other fields of `zarr.json` or `.zarray`.
    pub document: Object,
}

/// The documents of a group's descendants by key, such as `"t/.zarray"`, from its consolidated metadata.
pub type Consolidated = BTreeMap<String, Object>;

impl Node {
    /// Parses the node that a `zarr.json` describes.
    pub fn from_v3(mut document: Object) -> Result<Self> {
        check_format(&document, 3)?;
        let attributes = document::optional_object(document.remove("attributes"), "attributes")?;
        match document::field(&document, "node_type")? {
            kind if kind == "array" => ArrayMetadata::new(Format::V3, document, attributes).map(Self::Array),
            kind if kind == "group" => check_understood(&document, &GROUP_FIELDS).map(|()| Self::Group { attributes }),
            other => bail!(Metadata, "the node type is {}, not \"array\" or \"group\"", document::excerpt(other)),
        }
    }

    /// Parses the array that a `.zarray` and its `.zattrs` describe.
    pub fn from_v2_array(document: Object, attributes: Object) -> Result<Self> {
        check_format(&document, 2)?;
        ArrayMetadata::new(Format::V2, document, attributes).map(Self::Array)
    }
}

fn check_format(document: &Object, expected: u64) -> Result<()> {
    match document.get("zarr_format") {
        Some(found) if document::whole(found) != Some(expected) => {
            bail!(Unsupported, "\"zarr_format\" is {}, where this file must have {expected}", document::excerpt(found))
        }
        _ => Ok(()),
    }
}

/// Refuses a field of a v3 node that is neither `known` nor marked optional, since it may change what the node means.
pub(super) fn check_understood(document: &Object, known: &[&str]) -> Result<()> {
    match document
        .iter()
        .find(|(name, value)| !known.contains(&name.as_str()) && !value.is_null() && !is_optional(value))
    {
        Some((name, _)) => {
            bail!(Unsupported, "the metadata field {name:?} is unknown, and not marked \"must_understand\": false")
        }
        None => Ok(()),
    }
}

impl ArrayMetadata {
    fn new(format: Format, document: Object, attributes: Object) -> Result<Self> {
        let shape = document::whole_numbers(&document, "shape")?;
        if shape.len() > limits::RANK {
            bail!(Limit, "the array has {} dimensions, and the limit is {}", shape.len(), limits::RANK);
        }
        if shape.iter().any(|&length| length > i64::MAX as u64) {
            bail!(Limit, "the shape {shape:?} has a length that no index can reach");
        }
        let declared = document.get("dimension_names").filter(|names| !names.is_null());
        let fits = |names: &Vec<Value>| {
            names.len() == shape.len() && names.iter().all(|name| name.is_string() || name.is_null())
        };
        if let Some(names) = declared.filter(|names| format == Format::V3 && !names.as_array().is_some_and(fits)) {
            bail!(
                Metadata,
                "\"dimension_names\" must be a list of {} names, not {}",
                shape.len(),
                document::excerpt(names)
            );
        }
        let names = [declared, attributes.get("_ARRAY_DIMENSIONS")];
        let names = names.into_iter().flatten().filter_map(Value::as_array).find(|names| names.len() == shape.len());
        let dimensions = (0..shape.len()).map(|axis| Some(names?[axis].as_str()?.to_owned())).collect();
        Ok(Self { format, shape, dimensions, attributes, document })
    }
}

/// Returns the documents in a `.zmetadata`. GDAL on Windows has written their keys with backslashes.
pub fn consolidated_v2(mut document: Object) -> Consolidated {
    objects(document.remove("metadata")).map(|(key, document)| (key.replace('\\', "/"), document)).collect()
}

/// Removes the consolidated documents from a v3 group's `zarr.json` and returns them, if it has any.
pub fn take_consolidated_v3(document: &mut Object) -> Option<Consolidated> {
    let mut consolidated = document.remove("consolidated_metadata")?;
    let is_inline = consolidated.get("kind").is_none_or(|kind| kind == "inline");
    let nodes = consolidated.as_object_mut().filter(|_| is_inline)?.remove("metadata");
    Some(objects(nodes).map(|(path, node)| (format!("{path}/zarr.json"), node)).collect())
}

fn objects(map: Option<Value>) -> impl Iterator<Item = (String, Object)> {
    let entries = if let Some(Value::Object(map)) = map { map } else { Object::new() };
    entries
        .into_iter()
        .filter_map(|(key, value)| if let Value::Object(value) = value { Some((key, value)) } else { None })
}
