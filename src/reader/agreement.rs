//! Checks that stores which are read together agree on what their numbers mean: on units, labels and coordinates.
//!
//! Stores that differ are refused, with both sides in the error, unless [`Join::Override`] is set. The exception is an
//! axis whose labels the stores share in another order or in part. It gets an [`Alignment`], and can be read by label.

use std::{
    collections::BTreeSet,
    fmt::Display,
    hash::{DefaultHasher, Hash, Hasher},
};

use super::{
    alignment::Alignment,
    compare::{self, Difference},
    coordinate::Coordinate,
    engine::Engine,
    hierarchy::StoredNode,
    label::Label,
    labels::{self, AxisLabels},
    ome,
    surroundings::{beside_each, in_each},
    units,
};
use crate::{
    Dim, ErrorKind, Join,
    error::Result,
    zarr::{document::Object, metadata::ArrayMetadata},
};

/// These dimensions tell where or when a sample is, so their coordinates may differ between the sources of a loader.
const PLACE_DIMENSIONS: [&str; 26] = [
    "x",
    "y",
    "z",
    "t",
    "i",
    "j",
    "lat",
    "lon",
    "latitude",
    "longitude",
    "rlat",
    "rlon",
    "row",
    "col",
    "column",
    "easting",
    "northing",
    "date",
    "frame",
    "cell",
    "point",
    "node",
    "station",
    "index",
    "sample",
    "obs",
];

/// A scalar coordinate with one of these words in its name says when its store was written, and nothing about the
/// values.
const WRITING_TIME_WORDS: [&str; 8] =
    ["created", "creation", "modified", "updated", "processed", "ingested", "ingestion", "downloaded"];

/// These scalar coordinates name the period of a store, so they differ between stores that follow one another in time.
const PERIOD_COORDINATES: [&str; 4] = ["year", "month", "day", "date"];

/// Pixel sizes that differ by less than this fraction count as equal, since writers round them differently.
const PIXEL_TOLERANCE: f64 = 1e-3;

/// The way in which the arrays of several stores are read together.
#[derive(Clone, Copy)]
pub struct Relation<'a> {
    /// The axis along which the arrays follow one another. Without one, each array is a sample or a source of crops.
    pub joined: Option<usize>,
    /// The axes that are cropped or are selected by label, which the stores may label differently.
    pub free: &'a [usize],
}

impl Relation<'_> {
    /// Returns whether the stores may label an axis differently.
    fn may_differ_along(self, array: &ArrayMetadata, axis: usize) -> bool {
        let is_place = || array.dimensions[axis].as_deref().is_some_and(is_place);
        self.free.contains(&axis) || self.joined.map_or_else(is_place, |joined| axis == joined)
    }
}

/// Returns whether a dimension of this name tells where or when a sample is.
pub fn is_place(name: &str) -> bool {
    PLACE_DIMENSIONS.contains(&&*name.to_lowercase()) || name.contains("time")
}

/// Checks arrays that are joined along an axis, and aligns the other axes whose labels differ only in order or in part.
pub fn check_joined(engine: &Engine, arrays: &[StoredNode], joined: usize) -> Result<Vec<Alignment>> {
    let refusal = match check_arrays(engine, arrays, Relation { joined: Some(joined), free: &[] }) {
        Err(error) if error.kind() == ErrorKind::Metadata => error,
        checked => return checked.map(|()| Vec::new()),
    };
    let rank = arrays[0].array().map_or(0, |array| array.shape.len());
    let mut alignments = Vec::new();
    for axis in (0..rank).filter(|&axis| axis != joined) {
        alignments.extend(align(engine, arrays, axis)?);
    }
    if alignments.is_empty() {
        return Err(refusal);
    }
    let free: Vec<usize> = alignments.iter().map(|alignment| alignment.axis).collect();
    check_arrays(engine, arrays, Relation { joined: Some(joined), free: &free }).map(|()| alignments)
}

/// Reads each store's labels along an axis, and aligns them if they differ but some are common to all.
fn align(engine: &Engine, arrays: &[StoredNode], axis: usize) -> Result<Option<Alignment>> {
    let coordinates = match Coordinate::read_each(engine, arrays, axis) {
        Err(error) if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Limit) => None,
        coordinates => coordinates?,
    };
    let Some(each @ [first, ..]) = coordinates.as_deref() else { return Ok(None) };
    let difference =
        Difference::among(each.iter().map(Some), |a, b| a.has_labels_of(b), |a, b| a.describe_difference(b));
    let Some(difference) = difference.filter(|_| each.iter().all(|own| own.is_comparable(first))) else {
        return Ok(None);
    };
    let dim =
        arrays[0].array().and_then(|array| array.dimensions[axis].clone()).map_or(Dim::Axis(axis as i64), Dim::Name);
    let refusal = difference.error(arrays, &first.subject).within(format_args!("{dim} can be read only by `sel`"));
    let positions = each.iter().map(|own| (!own.has_labels_of(first)).then(|| first.positions_in(own)));
    let alignment = Alignment { axis, refusal, positions: positions.collect() };
    let shares_a_label = (0..first.labels.len() as u64).any(|position| alignment.store_lacking(position).is_none());
    Ok(shares_a_label.then_some(alignment))
}

/// Checks that the same array of several stores agrees, and reads coordinates for that. Each array comes with its
/// group, if it has one.
pub fn check_arrays(engine: &Engine, arrays: &[StoredNode], relation: Relation) -> Result<()> {
    let Some(first) = arrays[0].array().filter(|_| arrays.len() > 1 && engine.settings.join == Join::Exact) else {
        return Ok(());
    };
    if let Some(difference) = compare::units_difference(arrays) {
        return Err(difference.error(arrays, "the unit"));
    }
    check_lists(arrays, relation)?;
    if labels::categories_path(&arrays[0]).is_some() {
        check_found(engine, arrays, "the list of categories", in_each(engine, arrays, labels::find_categories)?)?;
    }
    let (matrix_axis, table) = if relation.joined == Some(1) { (0, "obs") } else { (1, "var") };
    if labels::matrix_owner(&arrays[0]).is_some() && !relation.free.contains(&matrix_axis) {
        let indexes = in_each(engine, arrays, move |array| labels::find_index(array, table))?;
        check_found(engine, arrays, labels::index_subject(matrix_axis), indexes)?;
    }

    let (free, constrained): (Vec<_>, Vec<_>) =
        (0..first.shape.len()).partition(|&axis| relation.may_differ_along(first, axis));
    let named =
        |axes: &[usize]| -> Vec<&str> { axes.iter().filter_map(|&axis| first.dimensions[axis].as_deref()).collect() };
    if relation.joined.is_some() {
        constrained.iter().try_for_each(|&axis| check_pixel_size(arrays, axis))?;
    }
    let free_names = named(&free);
    let applies = |coordinate: &ArrayMetadata| {
        let lacks_free_dimensions = lacks_all(coordinate, &free_names);
        lacks_free_dimensions && (relation.joined.is_some() || !tells_place(coordinate))
    };
    let groups = arrays.iter().filter_map(|array| Some(array.ancestors().next()?.0));
    let mut names: BTreeSet<&str> =
        arrays.iter().chain(groups).flat_map(|node| auxiliary_names(node.attributes())).collect();
    names.extend(named(&constrained));
    for name in names {
        check_coordinate(engine, arrays, name, |found| {
            applies(found) && !only_dates_its_store(name, found, &free_names)
        })?;
    }

    // anemoi does not mark its coordinates as such. They run along its last axis, and must agree unless that is joined.
    if relation.joined.is_some_and(|axis| axis + 1 < first.shape.len()) && labels::is_of_anemoi(&arrays[0]) {
        ["latitudes", "longitudes"]
            .into_iter()
            .try_for_each(|name| check_coordinate(engine, arrays, name, |_| true))?;
    }
    Ok(())
}

/// Checks the coordinates among the first group's `arrays`, so that stores which disagree are refused as they are
/// opened.
pub fn check_groups(
    engine: &Engine,
    groups: &[StoredNode],
    arrays: &[(&str, &ArrayMetadata)],
    dim: &Dim,
) -> Result<()> {
    if groups.len() == 1 || engine.settings.join == Join::Override {
        return Ok(());
    }
    let widest = arrays.iter().map(|(_, array)| &array.dimensions).max_by_key(|dimensions| dimensions.len());
    let joined = match dim {
        Dim::Name(name) => Some(name.as_str()),
        _ => widest.and_then(|dimensions| dimensions[dim.find(dimensions)?].as_deref()),
    };
    let Some(joined) = joined else { return Ok(()) };
    let attributes = arrays.iter().map(|(_, array)| &array.attributes).chain([groups[0].attributes()]);
    let listed: BTreeSet<&str> = attributes.flat_map(auxiliary_names).collect();
    let is_dimension = |name: &str, array: &ArrayMetadata| array.dimensions == [Some(name.to_owned())];
    let mut free = vec![joined];
    for (name, _) in arrays.iter().filter(|(name, array)| is_dimension(name, array) && *name != joined) {
        let Err(refusal) = check_coordinate(engine, groups, name, |_| true) else { continue };
        let copies = (refusal.kind() == ErrorKind::Metadata).then(|| beside_each(engine, groups, name)).transpose()?;
        match copies.and_then(|copies| copies.into_iter().collect::<Option<Vec<_>>>()) {
            Some(copies) if align(engine, &copies, 0)?.is_some() => free.push(name),
            _ => return Err(refusal),
        }
    }
    for (name, _) in arrays.iter().filter(|(name, array)| listed.contains(name) && lacks_all(array, &free)) {
        check_coordinate(engine, groups, name, |found| !only_dates_its_store(name, found, &[joined]))?;
    }
    Ok(())
}

/// Reads the labels along an axis of an array that comes with its group. Dates are nanoseconds, rounded to `f64`.
pub fn read_labels(engine: &Engine, node: &StoredNode, axis: usize) -> Result<Option<Vec<Label>>> {
    match engine.wait(labels::find_along(node.clone(), axis))? {
        Some(AxisLabels::Array { node, .. }) => compare::read_labels(engine, &node),
        Some(AxisLabels::Listed { labels, .. }) => Ok(Some(labels)),
        None => Ok(None),
    }
}

/// Checks that the stores' attributes list the same labels, along the axes where they must.
fn check_lists(arrays: &[StoredNode], relation: Relation) -> Result<()> {
    let lists: Vec<_> = arrays.iter().map(labels::lists).collect();
    let mut must_agree = BTreeSet::new();
    for (array, lists) in arrays.iter().zip(&lists).filter_map(|(array, lists)| Some((array.array()?, lists))) {
        let is_constrained =
            |axes: &[usize]| axes.is_empty() || axes.iter().any(|&axis| !relation.may_differ_along(array, axis));
        must_agree.extend(lists.iter().filter(|(_, list)| is_constrained(&list.axes)).map(|(name, _)| *name));
    }
    for name in must_agree {
        let each = lists.iter().map(|lists| Some(lists.get(name).map_or(&[][..], |list| &list.labels)));
        if let Some(difference) =
            Difference::among(each, PartialEq::eq, |own, first| compare::describe_lists(own, first))
        {
            return Err(difference.error(arrays, format_args!("the list {name:?}")));
        }
    }
    Ok(())
}

/// Checks the size of OME-Zarr pixels along an axis. That format has pixel sizes in the place of coordinates.
fn check_pixel_size(arrays: &[StoredNode], axis: usize) -> Result<()> {
    let sizes = arrays
        .iter()
        .map(|array| array.ancestors().find_map(|(group, path)| ome::pixel_size(group.attributes(), &path, axis)));
    let difference = Difference::among(
        sizes,
        |(own, own_unit), (first, first_unit)| {
            (own - first).abs() <= PIXEL_TOLERANCE * first.abs()
                && own_unit.zip(*first_unit).is_none_or(|(a, b)| units::are_same(a, b))
        },
        |own, first| [own, first].map(|(size, unit)| format!("{size} {}", unit.unwrap_or("without a unit"))),
    );
    difference
        .map_or(Ok(()), |difference| Err(difference.error(arrays, format_args!("the pixel size along axis {axis}"))))
}

/// Reads and compares the coordinate `name` beside each of the nodes, unless `applies` is false for its metadata.
fn check_coordinate(
    engine: &Engine,
    nodes: &[StoredNode],
    name: &str,
    applies: impl Fn(&ArrayMetadata) -> bool,
) -> Result<()> {
    // Most arrays of a group have the same coordinates, which are compared once.
    let mut key = DefaultHasher::new();
    name.hash(&mut key);
    for node in nodes {
        let group = if node.array().is_none() { Some(node) } else { node.ancestors().next().map(|(group, _)| group) };
        group.map(|group| (group.location.store.name(), &group.location.prefix)).hash(&mut key);
    }
    if engine.agreed().contains(&key.finish()) {
        return Ok(());
    }
    let subject = format!("the coordinate {name:?}");
    let find = |nodes| beside_each(engine, nodes, name).map_err(|error| compare::not_comparable(error, &subject));
    let is_irrelevant = |found: &[Option<StoredNode>]| {
        found.iter().flatten().find_map(StoredNode::array).is_some_and(|it| !applies(it))
    };
    let mut found = find(&nodes[..1])?;
    if !is_irrelevant(&found) {
        found.extend(find(&nodes[1..])?);
    }
    if !is_irrelevant(&found) {
        check_found(engine, nodes, &subject, found)?;
        engine.agreed().insert(key.finish());
    }
    Ok(())
}

/// Checks that the arrays which were `found` for the nodes, and which errors call `subject`, hold the same everywhere.
fn check_found(
    engine: &Engine,
    nodes: &[StoredNode],
    subject: impl Display,
    found: Vec<Option<StoredNode>>,
) -> Result<()> {
    if let Some(difference) = Difference::of_presence(found.iter().map(Option::is_some)) {
        return Err(difference.error(nodes, subject));
    }
    let mut found: Vec<StoredNode> = found.into_iter().flatten().collect();
    found.dedup_by_key(|array| array.location.to_string());
    if found.len() < 2 {
        return Ok(());
    }
    let difference = if projection(found[0].attributes()).is_some() {
        // A grid mapping keeps its meaning in its attributes, and its value is arbitrary.
        let names = found.iter().map(|array| projection(array.attributes()));
        Difference::among(names, PartialEq::eq, |own, first| [own, first].map(|name| format!("{name:?}")))
    } else {
        compare::read_difference(engine, &found).map_err(|error| compare::not_comparable(error, &subject))?
    };
    difference.map_or(Ok(()), |difference| Err(difference.error(&found, subject)))
}

/// Returns the names of the auxiliary and scalar coordinates, and of the grid mapping, that attributes list.
fn auxiliary_names(attributes: &Object) -> impl Iterator<Item = &str> {
    let lists = ["coordinates", "grid_mapping"].into_iter().filter_map(|name| attributes.get(name)?.as_str());
    lists.flat_map(str::split_whitespace).map(|name| name.trim_end_matches(':'))
}

/// Returns whether a coordinate is known to have none of these dimensions.
fn lacks_all(coordinate: &ArrayMetadata, names: &[&str]) -> bool {
    coordinate.dimensions.iter().all(|name| name.as_deref().is_some_and(|name| !names.contains(&name)))
}

/// Returns whether the coordinate `name` only says when its store was written, or which part of the `joined` time it
/// holds.
fn only_dates_its_store(name: &str, coordinate: &ArrayMetadata, joined: &[&str]) -> bool {
    let name = name.to_lowercase();
    let is_along_time = joined.iter().any(|dim| dim.to_lowercase().contains("time"));
    coordinate.shape.is_empty()
        && (name.split('_').any(|word| WRITING_TIME_WORDS.contains(&word))
            || (is_along_time && PERIOD_COORDINATES.contains(&name.as_str())))
}

/// Returns whether a coordinate describes its source as a whole, or is one of time or of horizontal position.
fn tells_place(coordinate: &ArrayMetadata) -> bool {
    let axis = coordinate.attributes.get("axis").and_then(|axis| axis.as_str());
    coordinate.shape.is_empty()
        || matches!(axis, Some("X" | "Y" | "T"))
        || units::stated(coordinate).is_some_and(|units| units.contains(" since ") || units.starts_with("degree"))
}

/// Returns the name of a grid mapping's reference system. The rest of its WKT depends on the writer's version.
fn projection(attributes: &Object) -> Option<&str> {
    let wkt = ["crs_wkt", "spatial_ref"].iter().find_map(|name| attributes.get(*name)?.as_str());
    wkt.and_then(|wkt| wkt.split('"').nth(1)).or_else(|| attributes.get("grid_mapping_name")?.as_str())
}
