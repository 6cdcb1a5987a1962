//! Resolves selections by label against an array, store by store.

use std::sync::Arc;

use super::{Array, Sel, coordinate::Coordinate, labels, surroundings};
use crate::{
    Dim, Error, Index, Selection,
    error::{Result, bail, error},
};

const ALL: Index = Index::Slice { start: None, stop: None, step: 1 };

impl Array {
    /// Returns the axis that `dim` names in a selection by label. The axes of anemoi and AnnData have names even where
    /// their stores state none.
    pub(crate) fn labelled_axis(&self, dim: &Dim) -> Result<Option<usize>> {
        if let Some(axis) = dim.find(self.dims()) {
            return Ok(Some(axis));
        }
        let Dim::Name(name) = dim else { return Ok(None) };
        let first = surroundings::with_parents(&self.engine, self.copies.stored[..1].to_vec())?;
        let by_group = first[0].array().and_then(|array| dim.find(&array.dimensions));
        Ok(by_group.or_else(|| labels::implied_axis(&first[0], name)))
    }

    /// Reads the labels along an axis, once for all clones of the handle, and gives the positions that `sel` takes.
    ///
    /// Along the joined axis they are positions of the joined array. Along any other they are the first store's, and
    /// every other store must have the same labels somewhere.
    pub(crate) fn locate(&self, axis: usize, sel: &Sel) -> Result<Index> {
        let dim = self.dim(axis);
        let Some(coordinate) = self.coordinate(axis)? else {
            let cause = error!(InvalidArgument, "sel names {dim}, which has no labels; select by position instead");
            return Err(self.with_location(cause));
        };
        let index = coordinate
            .locate(sel)
            .map_err(|error| self.with_location(error.within(format_args!("sel along {dim}"))))?;
        let Some(alignment) = self.joined.alignments.iter().find(|alignment| alignment.axis == axis) else {
            return Ok(index);
        };
        for position in located_positions(&index) {
            let Some(store) = alignment.store_lacking(position) else { continue };
            let label = coordinate.spell(&coordinate.labels[position as usize]);
            let stored = &self.copies.stored[store..=store];
            let own = Coordinate::read_each(&self.engine, stored, axis)?.unwrap_or_default();
            let cause = own
                .first()
                .map_or(alignment.refusal.clone(), |own| own.absent(format_args!("{label}, or more than one,")));
            return Err(stored[0].location.with_location(cause.within(format_args!("sel along {dim}"))));
        }
        Ok(index)
    }

    /// Returns the error that a selection by label takes no position along an axis.
    pub(crate) fn empty_selection(&self, axis: usize) -> Error {
        let labels = self.coordinate(axis).ok().flatten().map(|coordinate| coordinate.listing()).unwrap_or_default();
        self.with_location(error!(
            Selection,
            "sel takes no position along {}, which has {labels}; a slice runs in the order of the labels",
            self.dim(axis)
        ))
    }

    fn dim(&self, axis: usize) -> Dim {
        self.dims()[axis].clone().map_or(Dim::Axis(axis as i64), Dim::Name)
    }

    /// Returns the labels along an axis: those of all stores along the joined one, and the first store's along any
    /// other.
    pub(crate) fn coordinate(&self, axis: usize) -> Result<Option<Arc<Coordinate>>> {
        if let Some(known) = self.copies.coordinates[axis].get() {
            return Ok(known.clone());
        }
        let stores = self.copies.stored[..self.joined.parts_along(axis).count()].to_vec();
        let stores = surroundings::with_parents(&self.engine, stores)?;
        let mut each = Coordinate::read_each(&self.engine, &stores, axis)?.into_iter().flatten().zip(&stores);
        let mut joined = each.next().map(|(first, _)| first);
        for (next, store) in each {
            let Some(joined) = joined.as_mut().filter(|first| first.is_comparable(&next)) else {
                let cause = error!(Metadata, "{} has another unit or calendar than the first store's", next.subject);
                return Err(store.location.with_location(cause));
            };
            joined.is_joined = true;
            joined.labels.extend(next.labels);
        }
        Ok(self.copies.coordinates[axis].get_or_init(|| joined.map(Arc::new)).clone())
    }

    /// Returns this array, for reads whose positions along `axis` came from [`Self::locate`]. Its stores may then order
    /// the labels of that axis differently.
    pub(crate) fn aligned_along(mut self, axis: usize) -> Self {
        self.axes_by_label |= 1 << axis;
        self
    }

    /// Adds what `sel` takes to each of the selections, and gives the array that they are to be read from.
    pub(super) fn with_labels(&self, sel: &[(Dim, Sel)], selections: &mut [Selection]) -> Result<Self> {
        let mut array = self.clone();
        let mut named = Vec::new();
        for (dim, labels) in sel {
            let axis =
                self.labelled_axis(dim)?.ok_or_else(|| self.with_location(dim.unknown(self.dims()).within("sel")))?;
            if named.contains(&axis) {
                bail!(InvalidArgument, "sel names {dim} twice");
            }
            named.push(axis);
            let index = self.locate(axis, labels)?;
            for selection in &mut *selections {
                selection.resolve(self.shape()).map_err(|error| self.with_location(error))?;
                let mut indices = selection.0.to_vec();
                let gap = indices.iter().position(|index| *index == Index::Ellipsis).unwrap_or(indices.len());
                indices.retain(|index| *index != Index::Ellipsis);
                indices.splice(gap..gap, vec![ALL; self.shape().len() - indices.len()]);
                if std::mem::replace(&mut indices[axis], index.clone()) != ALL {
                    bail!(InvalidArgument, "both sel and the selection by position name {dim}; give one of them");
                }
                *selection = indices.into_iter().collect();
            }
            array = array.aligned_along(axis);
        }
        Ok(array)
    }
}

/// Returns the positions of an index that [`Array::locate`] gave.
pub(crate) fn located_positions(index: &Index) -> Vec<u64> {
    match *index {
        Index::At(position) => vec![position as u64],
        Index::Slice { start: Some(start), stop: Some(stop), .. } => (start as u64..stop as u64).collect(),
        Index::List(ref list) => list.iter().map(|&position| position as u64).collect(),
        _ => unreachable!("a search by label gives a position, a range or a list"),
    }
}
