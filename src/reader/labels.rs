//! Finds where a store keeps the labels of its positions and codes: channels, variables, genes and categories.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    hierarchy::StoredNode,
    label::Label,
    ome,
    surroundings::{array_beside, optional_child},
};
use crate::{
    error::Result,
    zarr::{document::Object, metadata::ArrayMetadata},
};

/// These attributes of an array or its group list a label for each position of one axis. anemoi uses `variables`, and
/// rioxarray names bands in `long_name`.
const AXIS_LISTS: [&str; 10] = [
    "variables",
    "variable_names",
    "channels",
    "channel_names",
    "bands",
    "band_names",
    "features",
    "feature_names",
    "columns",
    "long_name",
];

/// These attributes of an array say what its codes stand for. The first three are from the CF conventions.
const CODE_LISTS: [&str; 6] = ["flag_meanings", "flag_values", "flag_masks", "categories", "classes", "class_names"];

/// Where several axes are as long as a list of labels, the list belongs to the axis that has one of these names.
const LABELLED_DIMENSIONS: [&str; 8] =
    ["c", "channel", "channels", "variable", "variables", "band", "bands", "feature"];

/// These are the conventional names of the axes of anemoi's `data`, and of an AnnData matrix.
const ANEMOI_AXES: [&str; 4] = ["time", "variable", "ensemble", "cell"];
const ANNDATA_AXES: [&str; 2] = ["obs", "var"];

/// The place where a store keeps the labels along one axis of an array. The `subject` names that place in an error.
pub enum AxisLabels {
    Array { subject: String, node: StoredNode },
    Listed { subject: String, labels: Vec<Label> },
}

/// Looks for the labels along an axis of an array that comes with its group. No chunk is read.
pub async fn find_along(node: StoredNode, axis: usize) -> Result<Option<AxisLabels>> {
    let Some(array) = node.array().filter(|array| axis < array.shape.len()) else { return Ok(None) };
    let fitting = |found: Option<StoredNode>, subject: String| {
        let node = found.filter(|found| found.array().is_some_and(|found| found.shape == [array.shape[axis]]))?;
        Some(AxisLabels::Array { subject, node })
    };
    let dates = (axis == 0 && is_of_anemoi(&node)).then_some("dates");
    for name in array.dimensions[axis].as_deref().into_iter().chain(dates) {
        if let Some(found) = fitting(array_beside(&node, name).await?, format!("the coordinate {name:?}")) {
            return Ok(Some(found));
        }
    }
    if array.shape.len() == ANNDATA_AXES.len()
        && let Some(found) = fitting(find_index(node.clone(), ANNDATA_AXES[axis]).await?, index_subject(axis).into())
    {
        return Ok(Some(found));
    }
    let list = lists(&node).into_iter().find(|(_, list)| list.axes.contains(&axis));
    Ok(list.map(|(name, list)| AxisLabels::Listed { subject: format!("the list {name:?}"), labels: list.labels }))
}

/// Returns what an error calls the labels along an axis of an AnnData matrix.
pub fn index_subject(axis: usize) -> &'static str {
    ["the list of cells", "the list of genes"][axis]
}

/// Returns the unnamed axis that has this name by the conventions of anemoi or AnnData.
pub fn implied_axis(node: &StoredNode, name: &str) -> Option<usize> {
    let array = node.array()?;
    let names: &[&str] = match array.shape.len() {
        2 if matrix_owner(node).is_some() => &ANNDATA_AXES,
        4 if is_of_anemoi(node) => &ANEMOI_AXES,
        _ => &[],
    };
    let listed = || lists(node).remove("variables").filter(|_| name == "variable")?.axes.first().copied();
    names.iter().position(|own| *own == name).or_else(listed).filter(|&axis| array.dimensions[axis].is_none())
}

/// A list of labels from the attributes of an array or of its groups.
pub struct LabelList {
    pub labels: Vec<Label>,
    /// The axes that the list may label. It is empty if the list describes the values, or the array as a whole.
    pub axes: Vec<usize>,
}

/// Returns the lists that an array's attributes and those of its groups hold for it, keyed by attribute name.
pub fn lists(node: &StoredNode) -> BTreeMap<&'static str, LabelList> {
    let mut lists = BTreeMap::new();
    let Some(array) = node.array() else { return lists };
    let mut add = |name, labels: Option<Vec<Label>>| {
        let Some(labels) = labels else { return };
        let mut axes = axes_of_length(array, labels.len());
        if name == "variables" && array.shape.len() >= ANEMOI_AXES.len() && axes.contains(&1) {
            axes = vec![1];
        }
        // An image of one channel need not have an axis for it.
        if !axes.is_empty() || labels.len() == 1 {
            lists.insert(name, LabelList { labels, axes });
        }
    };
    let parent = node.ancestors().next().map(|(group, _)| group.attributes());
    for attributes in parent.into_iter().chain([&array.attributes]) {
        add("variables", numbered_names(attributes));
        AXIS_LISTS.into_iter().for_each(|name| add(name, attributes.get(name).and_then(parse_list)));
    }
    let image = node.ancestors().find(|(group, path)| ome::is_level(group.attributes(), path));
    add("channels", image.map(|(group, _)| group.attributes()).or(parent).and_then(ome::channels).and_then(parse_list));
    for name in CODE_LISTS {
        let labels = array.attributes.get(name).and_then(|list| match list {
            Value::String(words) if name.starts_with("flag_") => {
                Some(words.split_whitespace().map(|word| Label::Text(word.into())).collect())
            }
            list => parse_list(list),
        });
        lists.extend(labels.map(|labels| (name, LabelList { labels, axes: Vec::new() })));
    }
    lists
}

/// Returns whether the array is in a group that anemoi wrote.
pub fn is_of_anemoi(node: &StoredNode) -> bool {
    let names_variables =
        |attributes: &Object| attributes.contains_key("variables") || attributes.contains_key("name_to_index");
    node.ancestors().next().is_some_and(|(group, _)| names_variables(group.attributes()))
}

/// Returns the axes that a list of this length may label.
fn axes_of_length(array: &ArrayMetadata, length: usize) -> Vec<usize> {
    let axes = (0..array.shape.len()).filter(|&axis| array.shape[axis] == length as u64);
    let is_labelled =
        |&axis: &usize| array.dimensions[axis].as_deref().is_some_and(|it| LABELLED_DIMENSIONS.contains(&it));
    axes.clone().find(is_labelled).map_or_else(|| axes.collect(), |axis| vec![axis])
}

/// Parses a list of names, of numbers, or of objects that have a `label` or a `name`.
fn parse_list(list: &Value) -> Option<Vec<Label>> {
    let parse = |item: &Value| match item.get("label").or(item.get("name")).unwrap_or(item) {
        Value::String(text) => Some(Label::Text(text.clone())),
        other => other.as_f64().map(Label::Number),
    };
    list.as_array()?.iter().map(parse).collect()
}

/// Returns the variables of an early anemoi store, which maps each name to its position.
fn numbered_names(attributes: &Object) -> Option<Vec<Label>> {
    let mut names: Vec<_> = attributes.get("name_to_index")?.as_object()?.iter().collect();
    names.sort_by_key(|(_, position)| position.as_u64());
    Some(names.into_iter().map(|(name, _)| Label::Text(name.clone())).collect())
}

/// Returns the AnnData group whose matrix of cells by genes this array is, or is a part of.
pub fn matrix_owner(node: &StoredNode) -> Option<&StoredNode> {
    let is_matrix = |path: &str| path == "X" || path.starts_with("X/") || path.starts_with("layers/");
    node.ancestors().find(|(_, path)| is_matrix(path)).map(|(group, _)| group)
}

/// Finds the array that names the rows of the table `obs` or `var`, beside an AnnData matrix.
pub async fn find_index(node: StoredNode, table: &str) -> Result<Option<StoredNode>> {
    let Some(owner) = matrix_owner(&node) else { return Ok(None) };
    let Some(table) = optional_child(owner, table).await? else { return Ok(None) };
    let name = table.attributes().get("_index").and_then(Value::as_str).unwrap_or("_index");
    find_column(&table, name).await
}

/// Returns the path, within its group, of the array that names the codes of an AnnData categorical.
pub fn categories_path(node: &StoredNode) -> Option<&str> {
    let (_, name) = node.ancestors().next()?;
    // Before AnnData 0.8, an attribute of the codes gives the path.
    if name == "codes" { Some("categories") } else { node.attributes().get("categories")?.as_str() }
}

/// Finds the array at [`categories_path`].
pub async fn find_categories(node: StoredNode) -> Result<Option<StoredNode>> {
    let parent = node.ancestors().next();
    let Some((path, (group, _))) = categories_path(&node).zip(parent) else { return Ok(None) };
    find_column(group, path).await
}

/// Finds the array of a table's column. A nullable column is a group, whose array is `values`.
pub async fn find_column(group: &StoredNode, path: &str) -> Result<Option<StoredNode>> {
    match optional_child(group, path).await? {
        Some(column) if column.array().is_none() => {
            Ok(Some(optional_child(&column, "values").await?.unwrap_or(column)))
        }
        column => Ok(column),
    }
}
