//! Turns a field's means and deviations into one table that broadcasts against a sample.

mod labelled;

use std::sync::Arc;

use labelled::Matcher;

use super::arrangement::Arrangement;
use crate::{
    Join,
    error::{Result, bail, error},
    loader::{Field, Statistic},
    plan::Normalisation,
};

/// The mean and the deviation for each element of a sample.
pub struct Table {
    /// The shape has as many axes as a sample. Each has the length 1, or the sample's length before its crop.
    pub shape: Vec<u64>,
    pub values: Arc<Normalisation>,
}

/// Returns the table that serves a field in each of its sources, if the field is normalised.
pub fn table(field: &Field, arranged: &[&Arrangement]) -> Result<Option<Table>> {
    if field.mean.is_none() && field.std.is_none() {
        if field.stats_dim.is_some() {
            bail!(InvalidArgument, "stats_dim needs a mean or a std");
        }
        return Ok(None);
    }
    let mut matchers: Vec<_> = arranged.iter().map(|sample| Matcher::new(sample)).collect();
    let mut resolved = |option: &str, given: &Statistic| {
        let mut matched =
            matchers.iter_mut().map(|matcher| matcher.matched(given).map_err(|error| error.within(option)));
        let Some(first) = matched.next().expect("there is a source")? else {
            return aligned(option, given, arranged[0]);
        };
        let others = arranged[1..].iter().filter_map(|sample| sample.arrays().next());
        for (array, other) in others.filter(|array| array.engine.settings.join != Join::Override).zip(matched) {
            if other.map_err(|error| array.with_location(error))?.as_ref() != Some(&first) {
                return Err(array.with_location(error!(
                    InvalidArgument,
                    "its labels take other entries of {option} than the first source's"
                )));
            }
        }
        Ok(first)
    };
    let mean = resolved("mean", field.mean.as_ref().unwrap_or(&0.0.into()))?;
    let std = resolved("std", field.std.as_ref().unwrap_or(&1.0.into()))?;
    if std.values.contains(&0.0) {
        bail!(InvalidArgument, "std holds 0, which no value can be divided by; use 1 for what is constant");
    }
    let shape: Vec<u64> = mean.shape.iter().zip(&std.shape).map(|(&a, &b)| if a == 1 { b } else { a }).collect();
    if let Some(other) = arranged.iter().find(|other| !broadcasts(&shape, &other.uncropped)) {
        bail!(
            InvalidArgument,
            "a mean and std of shape {shape:?} do not fit a source whose samples have {:?}",
            other.uncropped
        );
    }
    let values = Arc::new(Normalisation { mean: broadcast(&mean, &shape), std: broadcast(&std, &shape) });
    Ok(Some(Table { shape, values }))
}

/// Gives a statistic that applies by position as many axes as a sample has.
fn aligned(option: &str, given: &Statistic, sample: &Arrangement) -> Result<Statistic> {
    given.check().map_err(|error| error.within(option))?;
    let Statistic { shape, values, .. } = given;
    let target = &sample.uncropped;
    let along = |axes: &[usize], values: Vec<f64>| {
        let shape = (0..target.len()).map(|axis| if axes.contains(&axis) { target[axis] } else { 1 });
        Ok(Statistic::array(shape.collect::<Vec<_>>(), values))
    };
    let variables = sample.counts().len() as u64;
    match (&shape[..], sample.stats_axis, sample.across) {
        ([] | [1], ..) => along(&[], values.clone()),
        (&[len], Some(axis), _) if len == target[axis] => along(&[axis], values.clone()),
        (&[len], Some(axis), _) => {
            bail!(
                InvalidArgument,
                "{option} has {len} values, but a sample has {} positions along stats_dim",
                target[axis]
            )
        }
        (&[rows, len], Some(axis), Some(across)) if across < axis && [rows, len] == [target[across], target[axis]] => {
            along(&[across, axis], values.clone())
        }
        (&[len], None, Some(across)) if len == variables => {
            let each = values
                .iter()
                .zip(sample.counts())
                .flat_map(|(&value, count)| std::iter::repeat_n(value, count as usize));
            along(&[across], each.collect())
        }
        _ if broadcasts(shape, target) => {
            let shape = std::iter::repeat_n(1, target.len() - shape.len()).chain(shape.iter().copied());
            Ok(Statistic::array(shape.collect::<Vec<_>>(), values.clone()))
        }
        (&[len], None, Some(across)) if len == target[across] => along(&[across], values.clone()),
        _ => bail!(
            InvalidArgument,
            "{option} has the shape {shape:?}, which is not one value for each of the {variables} variables and does not \
             broadcast against a sample of shape {target:?}; a vector along a dimension needs `stats_dim`"
        ),
    }
}

fn broadcasts(shape: &[u64], target: &[u64]) -> bool {
    shape.len() <= target.len()
        && shape.iter().rev().zip(target.iter().rev()).all(|(own, wanted)| *own == 1 || own == wanted)
}

/// Repeats a statistic's values to fill `shape`, which has as many axes as the statistic.
fn broadcast(statistic: &Statistic, shape: &[u64]) -> Vec<f64> {
    let value = |mut number: u64| {
        let mut entry = 0;
        let mut stride = 1;
        for (&own, &length) in statistic.shape.iter().zip(shape).rev() {
            entry += number % length % own * stride;
            (number, stride) = (number / length, stride * own);
        }
        statistic.values[entry as usize]
    };
    (0..shape.iter().product()).map(value).collect()
}
