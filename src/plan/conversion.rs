//! What happens to each element between the decoded chunk and the output.

use std::sync::Arc;

use crate::{
    DataType,
    error::{Result, bail},
    zarr::cf::Encoding,
};

/// The steps apply in the order of the fields. `cpu::convert` is the formula that every executor must match.
#[derive(Debug, Clone, PartialEq)]
pub struct Conversion {
    pub from: DataType,
    /// Reverses the bytes of each real number. A fill value is in native order already, and skips this step.
    pub swap: bool,
    pub cf: Option<Arc<Encoding>>,
    pub normalise: Option<Arc<Normalisation>>,
    /// Casts as NumPy's `astype` does, with one rounding to the nearest even.
    pub to: DataType,
}

/// `(value - mean) / std`, with a true division. A placement's `stats` offset chooses the entry of both tables.
#[derive(Debug, PartialEq)]
pub struct Normalisation {
    pub mean: Vec<f64>,
    pub std: Vec<f64>,
}

impl Conversion {
    pub fn cast(from: DataType, to: DataType) -> Self {
        Self { from, swap: false, cf: None, normalise: None, to }
    }

    /// The type after `cf`.
    pub fn decoded(&self) -> DataType {
        self.cf.as_ref().map_or(self.from, |cf| cf.decoded)
    }

    /// The type that values and tables are cast to for normalising: `Float32`, unless it would lose bits of the
    /// input or the output.
    pub fn normalised_in(&self) -> DataType {
        let decoded = self.decoded();
        let fits = decoded.size() <= 2 || decoded == DataType::Float32;
        if fits && self.to.component().size() <= 4 { DataType::Float32 } else { DataType::Float64 }
    }

    /// Refuses what has no meaning.
    pub fn check(&self) -> Result<()> {
        let from = self.decoded();
        let to = self.to;
        if self.normalise.is_some() && (from.is_complex() || from.is_time()) {
            bail!(InvalidArgument, "values of type {from} cannot be normalised");
        }
        if from.is_time() && to.is_time() && from != to {
            bail!(InvalidArgument, "{from} cannot be cast to {to}; read it as it is and convert its unit afterwards");
        }
        Ok(())
    }
}

/// Whether a cast leaves the bits as they are.
pub fn same_bits(from: DataType, to: DataType) -> bool {
    let integer = |dtype: DataType| dtype.is_integer() || dtype.is_time();
    from == to || (integer(from) && integer(to) && from.size() == to.size())
}
