//! The first step in making a loader: opens its sources, and settles what its fields read from them.

mod sides;

use std::sync::Arc;

use super::{
    Field,
    options::LoaderBuilder,
    samples::{Choice, Durations, SampleRules, Samples},
    sources::{self, Named, SampleDimension, SampleSource, StoreList, widest},
    time::Times,
};
use crate::{
    Array,
    error::{Result, error},
};

/// The open sources of a loader, and its fields with every offset counted in positions.
pub struct Inputs {
    /// One source for all samples, or one for each if the loader has no `dim`.
    pub sources: Vec<SampleSource>,
    /// The sources that give samples, in rising order; or the first, if none does.
    pub used: Vec<usize>,
    pub stores: Vec<StoreList>,
    pub fields: Vec<(String, Field)>,
    /// The sample dimension in each side whose positions matter to a field. The first has a coordinate if any does.
    pub sample_dims: Vec<SampleDimension>,
    pub durations: Option<Arc<Durations>>,
}

impl Inputs {
    /// Opens the sources. It reads the coordinates of sources side by side, and the times that durations refer to.
    pub fn open(options: &LoaderBuilder) -> Result<Self> {
        let (sources, stores) = sources::open(options)?;
        let used = if options.dim.is_none() { used_sources(sources.len(), options)? } else { vec![0] };
        let first = &sources[used[0]];
        let mut fields =
            if options.fields.is_empty() { first.default_fields(options)? } else { options.fields.clone() };
        let arrays = fields.iter().map(|(name, field)| first.arrays_of(name, field)).collect::<Result<Vec<_>>>()?;
        let mut sample_dims = sample_dimensions(&arrays, options);
        for array in arrays.iter().flatten() {
            sample_dims.extend(dimension_beside(array, first, &sample_dims)?);
        }
        sides::check_along_samples(&mut sample_dims)?;
        sides::check_shared_dimensions(&fields, &arrays, options)?;
        let durations = sample_dims.first().map(|dim| count_durations(&mut fields, dim)).transpose()?.flatten();
        Ok(Self { sources, used, stores, fields, sample_dims, durations })
    }
}

/// The sources that `indices`, `exclude`, `boxes` and the weights leave as samples.
fn used_sources(count: usize, options: &LoaderBuilder) -> Result<Vec<usize>> {
    let given = &options.choice;
    // The rows of a table cannot be checked, nor paired with their weights, before the sources' shapes are known.
    let has_table = given.boxes.is_some() || options.boxes_by_epoch.is_some();
    let weights = given.weights.clone().filter(|_| !has_table);
    let choice =
        Choice { indices: given.indices.clone(), exclude: given.exclude.clone(), weights, ..Choice::default() };
    let mut is_named = vec![given.boxes.is_none(); count];
    for position in given.boxes.iter().flat_map(|table| table.positions()) {
        is_named.get_mut(position as usize).into_iter().for_each(|is_named| *is_named = true);
    }
    let samples = Samples::new(&SampleRules::plain(count as u64, choice))?;
    let mut used: Vec<usize> = samples.positions.iter().map(|position| position as usize).collect();
    used.dedup();
    used.retain(|&source| is_named[source]);
    Ok(if used.is_empty() { vec![0] } else { used })
}

/// The sample dimension in the first array of each side that has it.
fn sample_dimensions(arrays: &[Vec<Named>], options: &LoaderBuilder) -> Vec<SampleDimension> {
    let mut found: Vec<SampleDimension> = Vec::new();
    let Some(dim) = options.dim.as_ref().filter(|_| arrays.iter().flatten().next().is_some()) else { return found };
    let reference = widest(arrays.iter().flatten());
    for array in arrays.iter().flatten() {
        if found.iter().all(|other| other.array.side != array.side) {
            found.extend(array.axis(dim, reference).map(|axis| SampleDimension { array: array.clone(), axis }));
        }
    }
    found
}

/// The sample dimension in the side of `array`, if that side is not among those `found` and each of its stores has its
/// own copy of the array. Some other array of that side then tells which store a position lies in.
fn dimension_beside(
    array: &Named,
    source: &SampleSource,
    found: &[SampleDimension],
) -> Result<Option<SampleDimension>> {
    let (Some(first), Some(side), Some(group)) = (found.first(), &array.side, &array.group) else { return Ok(None) };
    if found.iter().any(|dim| dim.array.side == array.side) || array.array.differing_copies()?.is_none() {
        return Ok(None);
    }
    let dim = first.array.dim(first.axis);
    let with_axis = |(name, other): (String, Result<Array>)| Some((name, dim.find(other.ok()?.dims())?));
    let Some((name, axis)) = group.arrays()?.into_iter().find_map(with_axis) else {
        let cause = error!(Metadata, "it differs between its stores, and no array beside it has the dimension {dim}");
        return Err(array.array.with_location(cause));
    };
    Ok(Some(SampleDimension { array: source.array(Some(&format!("{side}/{name}")))?, axis }))
}

/// Replaces each duration among the fields' offsets by a count of positions. Reads the times if there is any duration.
fn count_durations(fields: &mut [(String, Field)], dim: &SampleDimension) -> Result<Option<Arc<Durations>>> {
    let given = || fields.iter().flat_map(|(_, field)| &field.given_offsets);
    let seconds: Vec<f64> = given().filter_map(|offset| offset.seconds().transpose()).collect::<Result<_>>()?;
    if seconds.is_empty() {
        return Ok(None);
    }
    let Some(times) = Times::read(dim)?.filter(Times::are_in_seconds) else {
        return Err(dim.array.array.with_location(error!(
            InvalidArgument,
            "offsets holds durations, but the dimension {:?} has no coordinate of dates or durations; give integers, \
             which count positions",
            dim.label()
        )));
    };
    let counted: Vec<i64> = given().filter_map(|offset| offset.steps()).collect();
    let (step, tolerance) = times.usual_step();
    let durations = Durations::new(times.values, step, tolerance, seconds, &counted)?;
    for (_, field) in fields {
        for (offset, given) in field.offsets.iter_mut().flatten().zip(&field.given_offsets) {
            *offset = given.seconds()?.map_or(*offset, |seconds| durations.offset_of(seconds));
        }
    }
    Ok(Some(Arc::new(durations)))
}
