//! Checks sources that lie side by side against each other, so that one position means the same in all of them.

use crate::{
    Dim, Error, Join, Sel,
    error::{Result, error},
    loader::{
        Field, LoaderBuilder,
        sources::{Named, SampleDimension, widest},
        time::Times,
    },
    reader::{Label, located_positions},
};

/// The coordinate of one side along a dimension.
enum SideCoordinate {
    Times(Times),
    Labels(Vec<Label>),
}

impl SideCoordinate {
    /// Reads the coordinate of the sample dimension, if it has one.
    fn read(dim: &SampleDimension) -> Result<Option<Self>> {
        match Times::read(dim)? {
            Some(times) => Ok(Some(Self::Times(times))),
            None => Ok(dim.array.array.joined_labels(dim.axis)?.map(Self::Labels)),
        }
    }

    fn agrees_at(&self, other: &Self, position: usize) -> bool {
        match (self, other) {
            (Self::Times(own), Self::Times(other)) => own.agrees_at(other, position),
            (Self::Labels(own), Self::Labels(other)) => match (&own[position], &other[position]) {
                // One side may hold in 32 bits what the other holds in 64.
                (&Label::Number(a), &Label::Number(b)) => {
                    a == b || f64::from(a as f32) == b || a == f64::from(b as f32) || (a.is_nan() && b.is_nan())
                }
                (own, other) => own == other,
            },
            _ => false,
        }
    }

    fn shown_at(&self, position: usize) -> String {
        match self {
            Self::Times(times) => times.shown_at(position),
            Self::Labels(labels) => labels[position].to_string(),
        }
    }

    /// Refuses this coordinate of `own` where it differs from that of `first`, which has the same length.
    fn check(&self, own: &SampleDimension, expected: &Self, first: &SampleDimension) -> Result<()> {
        let length = match self {
            Self::Times(_) => own.length() as usize,
            Self::Labels(labels) => labels.len(),
        };
        let Some(position) = (0..length).find(|&position| !self.agrees_at(expected, position)) else {
            return Ok(());
        };
        let here = format!("at position {position} it has {}", self.shown_at(position));
        let there = format!("{}; join=\"override\" pairs them by position", expected.shown_at(position));
        Err(disagreement(own, &here, first, &there))
    }
}

/// Checks that all sides have the same positions along the sample dimension, and moves one with a coordinate to the
/// front. A side without a coordinate needs only the same length.
pub fn check_along_samples(dims: &mut [SampleDimension]) -> Result<()> {
    if dims.len() < 2 {
        return Ok(());
    }
    let coordinates = dims.iter().map(SideCoordinate::read).collect::<Result<Vec<_>>>()?;
    let extent = |side: usize| match (dims[side].length() as usize, &coordinates[side]) {
        (length @ 1.., Some(it)) => {
            format!("{length} positions from {} to {}", it.shown_at(0), it.shown_at(length - 1))
        }
        (length, _) => format!("{length} positions"),
    };
    let first = coordinates.iter().position(Option::is_some).unwrap_or(0);
    for (side, dim) in dims.iter().enumerate() {
        if dim.length() != dims[first].length() {
            return Err(disagreement(dim, &format!("it has {}", extent(side)), &dims[first], &extent(first)));
        }
        if let (Some(own), Some(expected), Join::Exact) = (&coordinates[side], &coordinates[first], join(&dim.array)) {
            own.check(dim, expected, &dims[first])?;
        }
    }
    dims.swap(0, first);
    Ok(())
}

/// Checks the coordinates of the other dimensions along which sides meet: in one field, or under one crop.
pub fn check_shared_dimensions(
    fields: &[(String, Field)],
    arrays: &[Vec<Named>],
    options: &LoaderBuilder,
) -> Result<()> {
    let each = fields.iter().zip(arrays).enumerate();
    let each = each.flat_map(|(number, ((_, field), arrays))| arrays.iter().map(move |array| (number, field, array)));
    let all: Vec<_> = each.filter(|(_, _, array)| array.side.is_some() && join(array) == Join::Exact).collect();
    let mut checked = Vec::new();
    for (place, &(number, field, array)) in all.iter().enumerate() {
        let reference = widest(arrays.iter().flatten());
        for &(other_number, other_field, other) in all[..place].iter().filter(|other| other.2.side != array.side) {
            for (axis, name) in array.dims.iter().enumerate().filter_map(|(axis, name)| Some((axis, name.as_ref()?))) {
                let Some(other_axis) = Dim::from(name.as_str()).find(&other.dims) else { continue };
                let is_this = |dim: &Dim| array.axis(dim, reference) == Some(axis);
                let meet = number == other_number || options.crop.iter().any(|(dim, _)| is_this(dim));
                let sels = [field, other_field].map(|field| {
                    field.sel.iter().chain(&options.sel).find(|(dim, _)| is_this(dim)).map(|(_, sel)| sel)
                });
                // A list of labels is looked up in each side, and so brings the sides into one order.
                let by_labels = sels.iter().all(|sel| matches!(sel, Some(Sel::One(_) | Sel::List(_))));
                let slice = sels[0].filter(|_| sels[0] == sels[1]);
                let is_exempt = by_labels || options.dim.iter().chain(&field.concat).any(is_this);
                let key = (&array.side, &other.side, name, slice);
                if !meet || is_exempt || checked.contains(&key) {
                    continue;
                }
                checked.push(key);
                let labels = labels_in(array, axis, slice)?.zip(labels_in(other, other_axis, slice)?);
                if let Some((mut own, expected)) = labels.filter(|(own, expected)| own.len() == expected.len()) {
                    // One slice finds numbers that lie 360 apart only among longitudes, where they are one place.
                    for (own, expected) in own.iter_mut().zip(&expected).filter(|_| slice.is_some()) {
                        if own
                            .number()
                            .zip(expected.number())
                            .is_some_and(|(a, b)| ((a - b).abs() - 360.0).abs() < 1e-4)
                        {
                            own.clone_from(expected);
                        }
                    }
                    let dim = SampleDimension { array: array.clone(), axis };
                    let first = SampleDimension { array: other.clone(), axis: other_axis };
                    SideCoordinate::Labels(own).check(&dim, &SideCoordinate::Labels(expected), &first)?;
                }
            }
        }
    }
    Ok(())
}

/// The labels along an axis that `slice` takes, or all of them.
fn labels_in(named: &Named, axis: usize, slice: Option<&Sel>) -> Result<Option<Vec<Label>>> {
    let Some(labels) = named.array.labels(axis)? else { return Ok(None) };
    let Some(slice) = slice else { return Ok(Some(labels)) };
    let positions = located_positions(&named.array.locate(axis, slice)?);
    Ok(positions.into_iter().map(|position| labels.get(position as usize).cloned()).collect())
}

fn join(array: &Named) -> Join {
    array.array.engine.settings.join
}

/// The error that the side of `own` has `here` along its dimension, where that of `first` has `there`.
fn disagreement(own: &SampleDimension, here: &str, first: &SampleDimension, there: &str) -> Error {
    let [side, first_side] = [own, first].map(|dim| dim.array.side.as_deref().unwrap_or_default());
    own.array.array.with_location(error!(
        Metadata,
        "source {side:?} differs from {first_side:?} along {:?}: {here}, and {first_side:?} has {there}",
        own.label()
    ))
}
