//! [`Copies`] holds an array's node in each joined store. An array without the joined dimension may differ between
//! them.

use std::sync::{Arc, OnceLock};

use super::{
    compare::{self, Difference},
    coordinate::Coordinate,
    engine::Engine,
    hierarchy::StoredNode,
};
use crate::{Join, error::Result, io::location::Location};

/// The same array in each of the joined stores, with what has been learned about them.
pub struct Copies {
    /// The array in each store that has it.
    pub stored: Vec<StoredNode>,
    /// The first store that lacks the array.
    pub lacking: Option<Location>,
    /// The labels along each axis, once they have been looked for.
    pub coordinates: Vec<OnceLock<Option<Arc<Coordinate>>>>,
    difference: OnceLock<Option<Difference>>,
}

impl Copies {
    pub fn new(stored: Vec<StoredNode>, lacking: Option<Location>) -> Self {
        let coordinates = vec![OnceLock::new(); stored[0].array().map_or(0, |array| array.shape.len())];
        Self { stored, lacking, coordinates, difference: OnceLock::new() }
    }

    /// Returns how the copies differ, or `None` if the first can stand for all. The first call reads and compares them.
    pub fn difference(&self, engine: &Engine) -> Result<Option<&Difference>> {
        if self.stored.len() == 1 || engine.settings.join == Join::Override {
            return Ok(None);
        }
        if let Some(known) = self.difference.get() {
            return Ok(known.as_ref());
        }
        let found = compare::read_difference(engine, &self.stored);
        let found = found.map_err(|error| compare::not_comparable(error, "the array"))?;
        Ok(self.difference.get_or_init(|| found).as_ref())
    }
}
