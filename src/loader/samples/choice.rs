//! The caller's choice of samples: positions, boxes and weights.

use std::ops::Range;

use crate::{
    error::{Result, bail},
    loader::{
        boxes::Boxes,
        progressions::{Progression, Progressions},
    },
};

/// The options that choose among the samples. Negative positions count from the end.
#[derive(Debug, Clone, Default)]
pub struct Choice {
    pub indices: Option<Vec<Progression>>,
    /// The positions that the loader's `sel` finds along the sample dimension.
    pub selected: Option<Progressions>,
    pub exclude: Vec<Progression>,
    pub boxes: Option<Boxes>,
    pub weights: Option<Vec<f64>>,
    pub source_weights: Option<Vec<f64>>,
    pub samples_per_epoch: Option<u64>,
}

impl Choice {
    /// The positions that `indices` names, or else those that `sel` finds, or else all `length` of them.
    pub fn given(&self, length: u64) -> Result<Progressions> {
        match (&self.indices, &self.selected) {
            (Some(indices), _) => from_start("indices", indices, length),
            (None, Some(selected)) => Ok(selected.clone()),
            (None, None) => Ok(std::iter::once(Progression::from(0..length as i64)).collect()),
        }
    }

    /// The positions that `exclude` names.
    pub fn excluded(&self, length: u64) -> Result<Progressions> {
        from_start("exclude", &self.exclude, length)
    }
}

/// Counts the positions of `option` from the start of a dimension of this length, and checks their bounds.
fn from_start(option: &str, parts: &[Progression], length: u64) -> Result<Progressions> {
    let length = length as i64;
    let parts = parts.iter().filter(|part| part.len > 0);
    let mut ends = parts.clone().flat_map(|part| [part.first, part.last()]);
    if let Some(outside) = ends.find(|end| !(-length..length).contains(end)) {
        bail!(Selection, "{option} holds {outside}, which is out of bounds for {length} positions");
    }
    let by_sign = |part: Progression| {
        let negative = part.count_below(0);
        let from_end = Progression { first: part.first.wrapping_add(length), len: negative, ..part };
        vec![from_end, part.slice(negative..part.len)]
    };
    Ok(parts.flat_map(|part| part.split_rising(by_sign)).collect())
}

/// The positions that are in none of the `barred` ranges, which rise and do not touch.
pub fn without(positions: &Progressions, barred: &[Range<u64>]) -> Progressions {
    let between_bars = |part: Progression| {
        let mut pieces = Vec::new();
        let mut place = 0;
        while place < part.len {
            let next = barred.get(barred.partition_point(|bar| bar.end <= part.at(place) as u64));
            let bar = next
                .map_or(part.len..part.len, |bar| part.count_below(bar.start as i64)..part.count_below(bar.end as i64));
            pieces.push(part.slice(place..bar.start.max(place)));
            place = bar.end;
        }
        pieces
    };
    positions.parts().flat_map(|part| part.split_rising(between_bars)).collect()
}

/// Checks that the values of `option` can serve as weights.
pub fn check_weights(option: &str, weights: &[f64]) -> Result<()> {
    match weights.iter().find(|weight| !(weight.is_finite() && **weight >= 0.0)) {
        Some(bad) => bail!(InvalidArgument, "{option} must be finite and not negative, but one is {bad}"),
        None => Ok(()),
    }
}

/// Pairs each weight with its position. There is a weight for each `given` position, for each position of the
/// dimension, or for each position of one of the `narrowed` lists.
pub fn paired(
    weights: &[f64],
    length: u64,
    given: &Progressions,
    narrowed: [&Progressions; 2],
) -> Result<Vec<(u64, f64)>> {
    let count = weights.len() as u64;
    if count == length && count != given.len() {
        return Ok(given.iter().map(|position| (position, weights[position as usize])).collect());
    }
    let Some(positions) = std::iter::once(given).chain(narrowed).find(|positions| positions.len() == count) else {
        let indices =
            if given.len() == length { String::new() } else { format!(", or of the {} indices", given.len()) };
        bail!(InvalidArgument, "there are {count} weights; give one for each of the {length} positions{indices}")
    };
    Ok(positions.iter().zip(weights.iter().copied()).collect())
}

/// The weight of each row of a table. A weight that is given for a position is shared by that position's rows.
pub fn row_weights(weights: &[f64], length: u64, table: &Boxes) -> Result<Vec<f64>> {
    if weights.len() == table.len() {
        return Ok(weights.to_vec());
    }
    if weights.len() as u64 != length {
        bail!(
            InvalidArgument,
            "there are {} weights; give one for each of the {} rows of boxes, or of the {length} positions",
            weights.len(),
            table.len()
        );
    }
    let mut rows = vec![0.0; weights.len()];
    table.positions().for_each(|position| rows[position as usize] += 1.0);
    Ok(table.positions().map(|position| weights[position as usize] / rows[position as usize]).collect())
}
