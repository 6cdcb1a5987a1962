//! Applies the `sel` of a loader and of its fields to their arrays.

use crate::{
    Dim, Index, Join, Sel,
    error::{Result, bail, error},
    loader::{
        Field, LoaderBuilder,
        sources::{Named, SampleSource, unknown, widest},
        view::Role,
    },
    reader::{Coordinate, is_place, located_positions},
};

/// Notes in each array which labels to take along which axes. A field's own `sel` goes before the loader's. Nothing is
/// looked up yet, since each store's copy of an array has its own positions.
pub fn assign(
    arrays: &mut [Vec<(Named, Vec<Role>)>],
    fields: &[(String, Field)],
    options: &LoaderBuilder,
    source: &SampleSource,
) -> Result<()> {
    let all: Vec<Named> = arrays.iter().flatten().map(|(named, _)| named.clone()).collect();
    for (dim, _) in &options.sel {
        // One `sel` may serve several loaders, so a dimension that only other arrays of the source have is no mistake.
        if !any_has(&all, dim)? && !source.has_dimension(dim)? {
            return Err(unknown("sel", dim, &all));
        }
    }
    for (arrays, (name, field)) in arrays.iter_mut().zip(fields) {
        assign_field(arrays, field, options, widest(&all))
            .map_err(|error| error.within(format_args!("field {name:?}")))?;
    }
    Ok(())
}

fn assign_field(
    arrays: &mut [(Named, Vec<Role>)],
    field: &Field,
    options: &LoaderBuilder,
    widest_of_all: &Named,
) -> Result<()> {
    let own: Vec<Named> = arrays.iter().map(|(named, _)| named.clone()).collect();
    for (dim, _) in &field.sel {
        if !any_has(&own, dim)? && field.concat.as_ref() != Some(dim) {
            return Err(unknown("sel", dim, &own));
        }
    }
    for (named, roles) in arrays {
        let mut sel: Vec<(usize, Sel)> = Vec::new();
        for (entries, reference, is_own) in [(&field.sel, widest(&own), true), (&options.sel, widest_of_all, false)] {
            let overridden = sel.len();
            for (dim, labels) in entries {
                let Some(axis) = axis_of(named, dim, reference)? else { continue };
                match (roles[axis], sel.iter().position(|(taken, _)| *taken == axis)) {
                    (Role::Sample, _) if is_own => {
                        bail!(InvalidArgument, "sel names {dim}, the sample dimension; give that to the loader's `sel`")
                    }
                    (Role::Sample, _) => {}
                    (_, Some(earlier)) if earlier >= overridden => bail!(InvalidArgument, "sel names {dim} twice"),
                    (_, Some(_)) => {}
                    (_, None) => sel.push((axis, labels.clone())),
                }
            }
        }
        named.array = sel.iter().fold(named.array.clone(), |array, (axis, _)| array.aligned_along(*axis));
        named.sel = sel;
    }
    Ok(())
}

fn axis_of(named: &Named, dim: &Dim, reference: &Named) -> Result<Option<usize>> {
    if let Dim::Name(_) = dim { named.array.labelled_axis(dim) } else { Ok(named.axis(dim, reference)) }
}

fn any_has(arrays: &[Named], dim: &Dim) -> Result<bool> {
    arrays.iter().try_fold(false, |found, named| Ok(found || axis_of(named, dim, widest(arrays))?.is_some()))
}

/// Looks up the labels that an array was assigned, and gives the selection along each axis that has one.
pub fn locate(named: &Named) -> Result<Vec<Option<Index>>> {
    let mut select = vec![None; named.shape.len()];
    for (axis, labels) in &named.sel {
        // Stores that are joined by an axis number join even an array without the sample dimension.
        let array = if named.shape == named.array.shape() { named.array.clone() } else { named.array.first_copy()? };
        let index = array.locate(*axis, labels)?;
        if located_positions(&index).is_empty() {
            return Err(array.empty_selection(*axis));
        }
        select[*axis] = Some(index);
    }
    Ok(select)
}

/// Refuses a slice that finds other labels in one source's array than in the first's. Sources that are samples of their
/// own may differ in where and when they are.
pub fn check_slices(arrays: &[&Named], are_samples: bool) -> Result<()> {
    let [first, others @ ..] = arrays else { return Ok(()) };
    for (axis, labels) in first.sel.iter().filter(|_| first.array.engine.settings.join == Join::Exact) {
        if !matches!(labels, Sel::Slice { .. }) || (are_samples && first.dims[*axis].as_deref().is_some_and(is_place)) {
            continue;
        }
        let taken = |named: &Named| -> Result<Option<Coordinate>> {
            let positions = located_positions(&named.array.locate(*axis, labels)?);
            Ok(named.array.coordinate(*axis)?.map(|coordinate| coordinate.at(&positions)))
        };
        let Some(expected) = taken(first)? else { continue };
        for other in others {
            if let Some(own) = taken(other)?.filter(|own| !own.has_labels_of(&expected)) {
                let [own, expected] = own.describe_difference(&expected);
                return Err(other.array.with_location(error!(
                    Metadata,
                    "sel takes {own} along {}, but {expected} in the first source; give a list of labels",
                    first.dim(*axis)
                )));
            }
        }
    }
    Ok(())
}
