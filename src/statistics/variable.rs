//! Resolves `sel` and `keep` against the arrays of one variable.

use super::{blocks::Taken, summary::KeptDimension};
use crate::{
    Array, Dim, Index, Join, Label, Sel,
    error::{Result, bail, error},
    limits,
    reader::{Meaning, check_alike, located_positions},
};

/// What is taken of one variable in each of its sources.
pub struct Variable {
    pub name: String,
    pub dims: Vec<KeptDimension>,
    pub sources: Vec<(Array, Vec<Taken>)>,
}

impl Variable {
    /// Reads the labels that `sel` and `keep` need. A dimension that the arrays lack is passed over.
    pub fn new(name: String, arrays: Vec<Array>, sel: &[(Dim, Sel)], keep: &[Dim]) -> Result<Self> {
        let mut dims = None;
        let mut sources = Vec::new();
        for array in &arrays {
            let (aligned, taken, own) = resolve(array, sel, keep).map_err(|error| array.with_location(error))?;
            let first: &Vec<KeptDimension> = dims.get_or_insert_with(|| own.clone());
            let lengths = |dims: &[KeptDimension]| dims.iter().map(|dim| dim.len).collect::<Vec<_>>();
            if lengths(&own) != lengths(first) || (own != *first && array.engine.settings.join == Join::Exact) {
                let cause = error!(Metadata, "it keeps {}, but the first source keeps {}", listed(&own), listed(first));
                return Err(array.with_location(cause));
            }
            sources.push((aligned, taken));
        }
        check_alike(&sources.iter().map(|(array, _)| array).collect::<Vec<_>>(), &[])?;
        let is_emptied = |taken: &Taken| taken.len == 0 && taken.listed.is_some();
        if sources.iter().all(|(_, taken)| taken.iter().any(is_emptied)) {
            let axis = sources[0].1.iter().position(is_emptied).expect("each source has such an axis");
            return Err(arrays[0].empty_selection(axis));
        }
        Ok(Self { name, dims: dims.unwrap_or_default(), sources })
    }
}

fn resolve(array: &Array, sel: &[(Dim, Sel)], keep: &[Dim]) -> Result<(Array, Vec<Taken>, Vec<KeptDimension>)> {
    if array.dtype().is_complex() || array.dtype().is_time() {
        bail!(InvalidArgument, "it holds {}, and statistics are of real numbers", array.dtype());
    }
    let mut aligned = array.clone();
    let mut selected: Vec<Option<Index>> = vec![None; array.shape().len()];
    for (dim, labels) in sel {
        let Some(axis) = array.labelled_axis(dim)? else { continue };
        if selected[axis].replace(array.locate(axis, labels)?).is_some() {
            bail!(InvalidArgument, "sel names {dim} twice");
        }
        aligned = aligned.aligned_along(axis);
    }
    aligned.check_aligned()?;
    let kept = keep.iter().map(|dim| array.labelled_axis(dim)).collect::<Result<Vec<_>>>()?;
    let mut taken = Vec::new();
    let mut dims = Vec::new();
    let mut results = 1u64;
    for (axis, index) in selected.iter().enumerate().rev() {
        let positions = index.as_ref().map(located_positions);
        let len = positions.as_ref().map_or(array.shape()[axis], |positions| positions.len() as u64);
        let kept_as = kept.iter().position(|own| *own == Some(axis)).filter(|_| !matches!(index, Some(Index::At(_))));
        let stride = kept_as.map(|_| results);
        if let Some(number) = kept_as {
            results = results.saturating_mul(len);
            if results > limits::STATISTICS {
                bail!(Limit, "`keep` leaves more than the limit of {} results", limits::STATISTICS);
            }
            dims.insert(0, kept_dimension(array, &keep[number], axis, positions.as_deref(), len)?);
        }
        let mut listed = positions.map(|positions| positions.into_iter().zip(0..).collect::<Vec<_>>());
        listed.iter_mut().for_each(|listed| listed.sort_unstable());
        taken.insert(0, Taken { listed, len, stride });
    }
    Ok((aligned, taken, dims))
}

fn kept_dimension(array: &Array, dim: &Dim, axis: usize, positions: Option<&[u64]>, len: u64) -> Result<KeptDimension> {
    let name = match dim {
        Dim::Name(name) => name.clone(),
        _ => array.dims()[axis].clone().unwrap_or_else(|| format!("axis_{axis}")),
    };
    let Some(coordinate) = array.coordinate(axis)? else {
        return Ok(KeptDimension { name, len, labels: None, time_type: None });
    };
    let time_type = match coordinate.meaning {
        Meaning::Date(calendar) if calendar.is_civil() => Some("datetime64[ns]"),
        Meaning::Duration => Some("timedelta64[ns]"),
        _ => None,
    };
    let label = |place: u64| {
        let label = &coordinate.labels[positions.map_or(place, |positions| positions[place as usize]) as usize];
        let is_model_date = time_type.is_none() && matches!(coordinate.meaning, Meaning::Date(_));
        if is_model_date { Label::Text(coordinate.spell(label)) } else { label.clone() }
    };
    // NaN labels nothing, and JSON cannot hold it.
    let are_finite = |labels: &Vec<Label>| labels.iter().filter_map(Label::number).all(f64::is_finite);
    let labels = Some((0..len).map(label).collect()).filter(are_finite);
    Ok(KeptDimension { name, len, labels, time_type: time_type.map(String::from) })
}

/// Returns kept dimensions in words, for an error.
fn listed(dims: &[KeptDimension]) -> String {
    let described = dims.iter().map(|dim| {
        let labels: Vec<String> = dim.labels.iter().flatten().take(12).map(Label::to_string).collect();
        format!("{} positions of {:?} [{}]", dim.len, dim.name, labels.join(", "))
    });
    described.collect::<Vec<_>>().join(" and ")
}
