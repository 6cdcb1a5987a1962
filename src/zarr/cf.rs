//! Reads the [CF conventions](https://cfconventions.org) for packed values, missing values and times, as xarray does.

mod origin;
mod time;

use base64::Engine;
use serde_json::Value;
pub use time::{Time, as_time_bounds, may_be_time_bounds};

use super::{
    document,
    element::parse_scalar,
    metadata::{ArrayMetadata, Format},
    netcdf,
    number::{self, Number},
};
use crate::{
    DataType,
    error::{Result, bail, error},
    limits,
};

/// The attributes that mark an array as following the conventions.
pub const ATTRIBUTES: [&str; 7] =
    ["_ARRAY_DIMENSIONS", "_FillValue", "_Unsigned", "add_offset", "missing_value", "scale_factor", "units"];

/// How stored numbers become the values that they stand for. The steps apply in the order of the fields.
#[derive(Debug, Clone, PartialEq)]
pub struct Encoding {
    /// The type that the stored bits are interpreted as, which `_Unsigned` may change.
    pub stored: DataType,
    /// The type that the later steps compute in: `Float32`, `Float64`, or `Int64` if no step needs fractions.
    pub compute: DataType,
    /// The values of the `stored` type that become NaN, or "not a time" if `compute` is `Int64`.
    pub missing: Vec<Missing>,
    /// The packing is undone as `value * scale + offset`, and each operation is rounded to `compute`.
    pub scale: Option<f64>,
    pub offset: Option<f64>,
    pub time: Option<Time>,
    /// The type of the result.
    pub decoded: DataType,
}

/// A missing value, cast to both `Float64` and `Int64`. `integer` is `None` if the stored type is a float.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Missing {
    pub float: f64,
    pub integer: Option<i64>,
}

impl Encoding {
    /// Returns the array's encoding, or `None` if decoding would leave its values unchanged.
    pub fn new(metadata: &ArrayMetadata, dtype: DataType) -> Result<Option<Self>> {
        if let Some((time, decoded)) = Time::from_type(dtype)? {
            let stored = DataType::Int64;
            let time = Some(time);
            return Ok(Some(Self {
                stored,
                compute: stored,
                missing: Vec::new(),
                scale: None,
                offset: None,
                time,
                decoded,
            }));
        }
        let attribute = |name: &str| metadata.attributes.get(name).filter(|value| !value.is_null());
        if dtype.is_complex() {
            // A missing value of NaN needs no masking, since such a complex number already counts as missing.
            let has_effect = |name: &&str| {
                attribute(name).is_some_and(|value| !numbers(value).iter().any(|number| number.float().is_nan()))
            };
            if let Some(name) =
                ["scale_factor", "add_offset", "missing_value", "_FillValue"].into_iter().find(has_effect)
            {
                bail!(Unsupported, "the attribute {name:?} cannot be applied to {dtype}; open without decode_cf");
            }
        }
        if !dtype.is_integer() && !dtype.is_float() {
            return Ok(None);
        }
        let factor = |name| {
            let parse = |value| match numbers(value)[..] {
                [number] => Ok(number.float()),
                _ => Err(error!(Metadata, "the attribute {name:?} is {}, not a number", document::excerpt(value))),
            };
            attribute(name).map(parse).transpose()
        };
        let scale = factor("scale_factor")?;
        let mut offset = factor("add_offset")?;
        let packed = scale.is_some() || offset.is_some();

        let unsigned = attribute("_Unsigned").and_then(flag).filter(|_| dtype.is_integer());
        let stored = unsigned.and_then(|unsigned| DataType::from_kind(if unsigned { 'u' } else { 'i' }, dtype.size()));
        let stored = stored.unwrap_or(dtype);
        let mut declared = missing_fill_value(metadata, dtype)?;
        declared.extend(["_FillValue", "missing_value"].into_iter().filter_map(attribute).flat_map(numbers));
        if declared.len() > limits::SPECIAL_VALUES {
            bail!(Limit, "it has {} missing values, and the limit is {}", declared.len(), limits::SPECIAL_VALUES);
        }
        let masked = declared.iter().any(|number| !number.float().is_nan());
        let mut missing = Missing::in_type(&declared, stored, unsigned.is_some());

        let time = Time::from_attributes(&metadata.attributes)?;
        let (compute, decoded) = match time {
            Some((_, decoded)) if packed || stored.is_float() => (DataType::Float64, decoded),
            Some((_, decoded)) => (DataType::Int64, decoded),
            // xarray unpacks floats in their own type where their only missing value is NaN.
            None if packed && stored == DataType::Float32 && !declared.is_empty() && !masked => (stored, stored),
            None if packed => (DataType::Float64, DataType::Float64),
            None if attribute("dtype").is_some_and(|name| name == "bool") && stored == DataType::Int8 => {
                missing.clear();
                (DataType::Int64, DataType::Bool)
            }
            None if !masked && stored == dtype => return Ok(None),
            None if !masked => (DataType::Int64, stored),
            None if stored.is_float() && stored.size() <= 4 => (DataType::Float32, stored),
            None if stored.size() <= 2 => (DataType::Float32, DataType::Float32),
            None => (DataType::Float64, DataType::Float64),
        };
        let mut time = time.map(|(time, _)| time);
        // As a float, the nanoseconds since a distant origin would be rounded to microseconds. Moving the origin close
        // to 1970 keeps them exact.
        if let Some(time) = time.as_mut().filter(|time| compute.is_float() && i64::try_from(time.origin).is_err()) {
            let shift = (time.origin / i128::from(time.unit)) as f64;
            offset = Some(offset.unwrap_or(0.0) + shift);
            time.origin -= shift as i128 * i128::from(time.unit);
        }
        Ok(Some(Self { stored, compute, missing, scale, offset, time, decoded }))
    }

    /// Whether the missing values must be found before the cast to `compute`, which rounds 64-bit integers.
    pub fn masks_before_cast(&self) -> bool {
        matches!(self.stored, DataType::Int64 | DataType::UInt64)
            && self.compute == DataType::Float64
            && !self.missing.is_empty()
    }
}

impl Missing {
    /// Converts the `declared` values to the `stored` type, sorted and without repeats. A value that the type cannot
    /// hold is dropped. If `either_sign` is set, an integer may be declared as signed or as unsigned.
    fn in_type(declared: &[Number], stored: DataType, either_sign: bool) -> Vec<Self> {
        let held = |number: &Number| {
            let count = 1i128 << (8 * stored.size());
            let number = match number.integer() {
                Some(integer) if either_sign && (-count / 2..count).contains(&integer) => {
                    Number::Integer(number::wrap(stored, integer))
                }
                _ => *number,
            };
            match Number::read(stored, &number.to_scalar(stored)?) {
                Number::Integer(integer) => Some(Self { float: integer as f64, integer: Some(integer as i64) }),
                Number::Float(float) => (!float.is_nan()).then_some(Self { float, integer: None }),
            }
        };
        let unrounded = declared.iter().filter_map(|number| netcdf::unrounded_fill(number.float())).map(Number::Float);
        let mut missing: Vec<Self> = declared.iter().copied().chain(unrounded).filter_map(|it| held(&it)).collect();
        missing.sort_by(|a, b| a.float.total_cmp(&b.float).then(a.integer.cmp(&b.integer)));
        missing.dedup();
        missing
    }
}

/// Returns the array's fill value, if it marks missing data.
///
/// In v2, xarray keeps `_FillValue` there. For other writers a fill value of 0 is only a default, and 0 is a value
/// like any other.
fn missing_fill_value(metadata: &ArrayMetadata, dtype: DataType) -> Result<Vec<Number>> {
    let has = |name| metadata.attributes.get(name).is_some_and(|value| !value.is_null());
    let fill = metadata.document.get("fill_value").filter(|fill| metadata.format == Format::V2 && !fill.is_null());
    let fill = fill.map(|fill| parse_scalar(dtype, fill, "fill value")).transpose()?;
    let meant = |fill: &Number| has("_ARRAY_DIMENSIONS") || (!has("_FillValue") && fill.float() != 0.0);
    Ok(fill.map(|fill| Number::read(dtype, &fill)).filter(meant).into_iter().collect())
}

/// Parses a boolean attribute, given as JSON or as text.
fn flag(value: &Value) -> Option<bool> {
    value.as_bool().or_else(|| value.as_str()?.to_lowercase().parse().ok())
}

/// Parses the numbers in an attribute. Some netCDF files hold them as text, and in v3 xarray writes a float's
/// `_FillValue` as its eight bytes in base64.
fn numbers(value: &Value) -> Vec<Number> {
    if let Value::Array(items) = value {
        return items.iter().flat_map(numbers).collect();
    }
    let text = value.as_str().map(str::trim);
    let base64 = || {
        let bytes = base64::engine::general_purpose::STANDARD.decode(text?).ok()?;
        Some(f64::from_le_bytes(bytes.try_into().ok()?))
    };
    let integer = value.as_number().and_then(|number| number.as_i128()).or_else(|| text?.parse().ok());
    let float = || document::float(value).or_else(|| text?.parse().ok()).or_else(base64).map(Number::Float);
    integer.map(Number::Integer).or_else(float).into_iter().collect()
}
