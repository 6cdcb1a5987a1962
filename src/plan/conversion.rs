//! A description of what happens to each element between the decoded chunk and the output.

use std::sync::Arc;

use crate::{
    DataType,
    error::{Result, bail},
    zarr::{cf::Encoding, number::Number},
};

/// The steps that an element goes through, in the order of the fields. Every executor must give what `cpu::convert`
/// gives.
#[derive(Debug, Clone, PartialEq)]
pub struct Conversion {
    pub from: DataType,
    /// Whether the bytes of each real number are reversed. A fill value is in native order already, and skips this
    /// step.
    pub swap: bool,
    /// The CF encoding that is decoded: missing values, scale, offset and times.
    pub cf: Option<Arc<Encoding>>,
    pub normalise: Option<Arc<Normalisation>>,
    /// The value that replaces each NaN. See [`Self::nan_replacement`].
    pub nan: Option<f64>,
    /// The type of the output. The cast is NumPy's `astype`, with one rounding to the nearest even value.
    pub to: DataType,
}

/// The tables for `(value - mean) / std`, with a true division. A placement's `stats` offset chooses the entry of both.
#[derive(Debug, PartialEq)]
pub struct Normalisation {
    pub mean: Vec<f64>,
    pub std: Vec<f64>,
}

/// The replacement of NaN, as a test of bits that gives the same result on every processor.
#[derive(Debug, Clone, Copy)]
pub struct NanReplacement {
    /// The float type that values are cast to first. It is the output's, or else `Float64`, which holds any value.
    pub dtype: DataType,
    /// The bits of positive infinity. A value is NaN if its bits, without the sign, are greater.
    pub infinity: u64,
    /// The bits that replace a NaN.
    pub value: u64,
}

impl Conversion {
    /// The conversion that only casts.
    pub fn cast(from: DataType, to: DataType) -> Self {
        Self { from, swap: false, cf: None, normalise: None, nan: None, to }
    }

    /// The type of the values once `cf` is decoded.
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

    /// How NaN is replaced, if there is a replacement and a value can be NaN.
    pub fn nan_replacement(&self) -> Option<NanReplacement> {
        let value = self.nan.filter(|_| self.normalise.is_some() || self.decoded().is_float())?;
        let dtype = if self.to.is_float() { self.to } else { DataType::Float64 };
        let bits = |value: f64| {
            let scalar = Number::Float(value).to_scalar(dtype)?;
            Number::read(unsigned_like(dtype), &scalar).integer().map(|bits| bits as u64)
        };
        Some(NanReplacement { dtype, infinity: bits(f64::INFINITY)?, value: bits(value)? })
    }

    /// Refuses a conversion that has no meaning, such as the normalising of dates.
    pub fn check(&self) -> Result<()> {
        let from = self.decoded();
        let to = self.to;
        if self.normalise.is_some() && (from.is_complex() || from.is_time()) {
            bail!(InvalidArgument, "values of type {from} cannot be normalised");
        }
        if self.nan.is_some() && (from.is_complex() || to.is_complex()) {
            bail!(InvalidArgument, "nan cannot be given for complex numbers");
        }
        if from.is_time() && to.is_time() && from != to {
            bail!(InvalidArgument, "{from} cannot be cast to {to}; read it as it is and convert its unit afterwards");
        }
        Ok(())
    }
}

/// The unsigned integer type of the same size as a float type.
fn unsigned_like(float: DataType) -> DataType {
    match float.size() {
        2 => DataType::UInt16,
        4 => DataType::UInt32,
        _ => DataType::UInt64,
    }
}

/// Whether a cast leaves the bits as they are.
pub fn same_bits(from: DataType, to: DataType) -> bool {
    let integer = |dtype: DataType| dtype.is_integer() || dtype.is_time();
    from == to || (integer(from) && integer(to) && from.size() == to.size())
}
