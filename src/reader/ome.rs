//! Interprets the attributes of an [OME-Zarr](https://ngff.openmicroscopy.org) group, which describe the nodes below
//! it.

use serde_json::Value;

use crate::zarr::document::Object;

/// Before version 0.3, every image has these axes, and its metadata does not name them.
const IMPLIED_AXES: [&str; 5] = ["t", "c", "z", "y", "x"];

/// Returns the names of the axes of the array at `path`, according to the multiscale image that lists it. An image that
/// lists no levels describes the arrays directly in its group.
pub fn axes(group: &Object, path: &str) -> Option<Vec<Option<String>>> {
    let mut unlisting = items(field(group, "multiscales")).filter(|image| image.get("datasets").is_none());
    let declared = match level(group, path) {
        Some((image, level)) => declared_axes(image, level),
        None => Some(unlisting.next().filter(|_| !path.contains('/'))?.get("axes")?),
    };
    match declared {
        Some(axes) => Some(axes.as_array()?.iter().map(|axis| name_of(axis).map(String::from)).collect()),
        None => Some(IMPLIED_AXES.map(|name| Some(name.into())).into()),
    }
}

/// Returns the size of a pixel of the array at `path` along an axis, with its unit if that is stated.
pub fn pixel_size<'a>(group: &'a Object, path: &str, axis: usize) -> Option<(f64, Option<&'a str>)> {
    let (image, level) = level(group, path)?;
    let transforms = items(level.get("coordinateTransformations")).chain(items(image.get("coordinateTransformations")));
    let steps = transforms.flat_map(|transform| items(transform.get("transformations")).chain([transform]));
    let size = steps.filter_map(|step| step.get("scale")?.get(axis)?.as_f64()).reduce(|a, b| a * b)?;
    Some((size, declared_axes(image, level).and_then(|axes| axes.get(axis)?.get("unit")?.as_str())))
}

/// Returns the axes of a level. From version 0.6 on, they are those of the coordinate system that the level's transform
/// leads to.
fn declared_axes<'a>(image: &'a Value, level: &Value) -> Option<&'a Value> {
    let output = level.pointer("/coordinateTransformations/0/output").and_then(name_of);
    let mut systems = items(image.get("coordinateSystems"));
    systems.find(|system| output.is_none() || name_of(system) == output).unwrap_or(image).get("axes")
}

/// Returns whether a multiscale image lists the array at `path`.
pub fn is_level(group: &Object, path: &str) -> bool {
    level(group, path).is_some()
}

/// Returns whether the group is a plate, whose wells hold its images.
pub fn is_plate(group: &Object) -> bool {
    field(group, "plate").is_some()
}

/// Returns the descriptions of the image's channels.
pub fn channels(group: &Object) -> Option<&Value> {
    field(group, "omero")?.get("channels")
}

/// Returns the paths that the group says it holds: the levels of its images, its wells and their images.
pub fn listed_paths(group: &Object) -> impl Iterator<Item = &str> {
    let levels = items(field(group, "multiscales")).flat_map(|image| items(image.get("datasets")));
    let wells = items(field(group, "plate").and_then(|plate| plate.get("wells")));
    let images = items(field(group, "well").and_then(|well| well.get("images")));
    levels.chain(wells).chain(images).filter_map(path_of)
}

/// Returns the multiscale image that lists `path`, and its entry for that level.
fn level<'a>(group: &'a Object, path: &str) -> Option<(&'a Value, &'a Value)> {
    items(field(group, "multiscales"))
        .find_map(|image| Some((image, items(image.get("datasets")).find(|level| path_of(level) == Some(path))?)))
}

/// Returns an OME attribute of a group. From version 0.5 on, those are nested in the attribute `ome`.
fn field<'a>(group: &'a Object, name: &str) -> Option<&'a Value> {
    group.get("ome").and_then(|ome| ome.get(name)).or_else(|| group.get(name))
}

fn items(list: Option<&Value>) -> impl Iterator<Item = &Value> {
    list.and_then(Value::as_array).into_iter().flatten()
}

fn path_of(entry: &Value) -> Option<&str> {
    Some(entry.get("path")?.as_str()?.trim_start_matches("./").trim_matches('/'))
}

/// Returns the name of an entry. Some versions write a plain name where others write an object that has one.
fn name_of(value: &Value) -> Option<&str> {
    value.get("name").unwrap_or(value).as_str()
}
