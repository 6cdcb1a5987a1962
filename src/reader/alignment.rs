//! Maps positions between joined stores that order the labels of an axis differently.

use crate::{Error, error::Result, plan::Indices};

/// Where each joined store has the first store's labels along one axis.
#[derive(Debug)]
pub struct Alignment {
    pub axis: usize,
    /// The error for a read that takes this axis by position. It shows the labels of two stores that differ.
    pub refusal: Error,
    /// For each store, its position of each of the first store's labels. The list is `None` where the two are the same.
    pub positions: Vec<Option<Vec<Option<u64>>>>,
}

impl Alignment {
    /// Returns the first store that lacks the label at this position of the first store, or that has it twice.
    pub fn store_lacking(&self, position: u64) -> Option<usize> {
        self.positions.iter().position(|own| own.as_ref().is_some_and(|own| own[position as usize].is_none()))
    }

    /// Returns the positions in `store` of the labels at these positions of the first store.
    pub fn positions_in(&self, store: usize, first: &[u64]) -> Result<Vec<u64>> {
        let Some(positions) = &self.positions[store] else { return Ok(first.to_vec()) };
        first.iter().map(|&position| positions[position as usize].ok_or_else(|| self.refusal.clone())).collect()
    }

    /// Replaces indices of the first store by those of `store`. Each keeps its place in the output.
    pub fn translate(&self, store: usize, indices: &mut Indices) -> Result<()> {
        if self.positions[store].is_none() {
            return Ok(());
        }
        let mut entries: Vec<(u64, i64)> = match *indices {
            Indices::Range { start, step, len, position, direction } => (0..len)
                .map(|number| (start + number * step, position + number as i64 * i64::from(direction)))
                .collect(),
            Indices::List(ref entries) => entries.to_vec(),
        };
        entries.sort_unstable_by_key(|&(_, place)| place);
        let own = self.positions_in(store, &entries.iter().map(|&(index, _)| index).collect::<Vec<_>>())?;
        let place = |number: i64| entries[number as usize].1;
        let has_gaps = entries.windows(2).any(|pair| pair[1].1 != pair[0].1 + 1);
        *indices = match Indices::list(&own) {
            Indices::Range { len: 0, .. } => return Ok(()),
            Indices::Range { start, step, len, position, direction } if !has_gaps => {
                Indices::Range { start, step, len, position: place(position), direction }
            }
            Indices::Range { start, step, len, position, direction } => {
                let entry = |number| (start + number * step, place(position + number as i64 * i64::from(direction)));
                Indices::List((0..len).map(entry).collect())
            }
            Indices::List(list) => Indices::List(list.iter().map(|&(index, number)| (index, place(number))).collect()),
        };
        Ok(())
    }
}
