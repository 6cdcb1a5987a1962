//! Parses an array's data type and fill value.

use serde_json::{Value, json};
use zarrs::{
    array::{self as zarrs_array, FillValue},
    metadata::v3::MetadataV3,
};

use super::{
    document,
    extension::Extension,
    metadata::{ArrayMetadata, Format},
    narrow::Narrow,
    number::{Scalar, scalar},
};
use crate::{
    DataType, TimeUnit,
    error::{Error, Result, bail, error},
};

/// The data type of an array's elements, and its fill value.
#[derive(Debug, Clone)]
pub struct Element {
    /// The type of a decoded chunk.
    pub dtype: DataType,
    /// Whether a v2 type names the byte order opposite to this machine's. In v3 the byte order belongs to a codec.
    pub foreign: bool,
    /// The stored type, if it is narrower than `dtype`.
    pub narrow: Option<Narrow>,
    /// The fill value, as a `dtype`.
    pub fill: Scalar,
    /// Whether the metadata states the fill value. In v3 a null does not, since zarrita.js has written NaN as null.
    pub states_fill: bool,
    /// The stored type and its fill value, for zarrs' codecs.
    pub stored: (zarrs_array::DataType, FillValue),
}

impl Element {
    pub fn new(metadata: &ArrayMetadata) -> Result<Self> {
        let declared =
            document::field(&metadata.document, if metadata.format == Format::V2 { "dtype" } else { "data_type" })?;
        let name = declared.as_str().or_else(|| declared.get("name")?.as_str()).unwrap_or_default();
        let fill = metadata.document.get("fill_value").map_or(Value::Null, document::standard);
        let states_fill = metadata.format == Format::V2 || !fill.is_null();
        if let Some((narrow, dtype)) = Narrow::from_name(name) {
            return Ok(Self { states_fill, ..Self::narrow(name, narrow, dtype, &fill)? });
        }
        let (dtype, foreign) = match metadata.format {
            Format::V2 => v2_type(declared, name)?,
            Format::V3 => (v3_type(declared)?, false),
        };
        let fill = parse_scalar(dtype, &fill, "fill value")?;
        let stored = (zarrs_type(dtype), FillValue::new(fill[..dtype.size()].to_vec()));
        Ok(Self { dtype, foreign, narrow: None, fill, states_fill, stored })
    }

    fn narrow(name: &str, narrow: Narrow, dtype: DataType, declared: &Value) -> Result<Self> {
        let size = narrow.size() * dtype.size() / dtype.component().size();
        let stored =
            zarrs_array::DataType::from_metadata(&MetadataV3::new(name)).unwrap_or(zarrs_type(DataType::UInt8));
        let hex = declared.as_str().and_then(|text| u8::from_str_radix(text.strip_prefix("0x")?, 16).ok());
        let fill = match hex {
            Some(byte) if size == 1 => vec![byte],
            _ => {
                let wide = parse_scalar(dtype, declared, "fill value")?;
                let numbers = wide[..dtype.size()].chunks(dtype.component().size());
                let numbers = numbers.map(|number| narrow.narrow(number)).collect::<Option<Vec<_>>>();
                numbers
                    .ok_or_else(|| error!(Metadata, "the fill value {} is no {name}", document::excerpt(declared)))?
                    .concat()
            }
        };
        Ok(Self {
            dtype,
            foreign: false,
            narrow: Some(narrow),
            fill: scalar(&narrow.widen(&fill)),
            states_fill: true,
            stored: (stored, FillValue::new(fill)),
        })
    }
}

fn not_a_number(declared: &Value) -> Error {
    error!(Unsupported, "the data type {} is not a number, so no tensor can hold it", document::excerpt(declared))
}

/// Returns the type that a v2 `dtype` names, and whether its byte order is the opposite of this machine's.
fn v2_type(declared: &Value, name: &str) -> Result<(DataType, bool)> {
    let (dtype, foreign) = DataType::from_typestr(name).ok_or_else(|| not_a_number(declared))?;
    // TensorStore's name for bfloat16 has no byte order, and means little-endian.
    if dtype.size() > 1 && dtype != DataType::BFloat16 && !name.starts_with(['<', '>']) {
        let usual = dtype.typestr();
        bail!(Metadata, "the \"dtype\" {name:?} has no byte order; it must start with < or >, as {usual:?} does");
    }
    Ok((dtype, foreign))
}

/// Returns the type that a v3 `data_type` names.
pub(super) fn v3_type(declared: &Value) -> Result<DataType> {
    let extension = Extension::from_v3(declared).map_err(|_| not_a_number(declared))?;
    let unit = || {
        let multiple = extension.option("scale_factor").map_or(Some(1), document::whole)?;
        TimeUnit::new(extension.option("unit")?.as_str()?, multiple.try_into().ok()?)
    };
    let (dtype, options): (_, &[&str]) = match extension.name {
        "numpy.datetime64" => (unit().map(DataType::DateTime), &["unit", "scale_factor"]),
        "numpy.timedelta64" => (unit().map(DataType::TimeDelta), &["unit", "scale_factor"]),
        "complex_float32" => (Some(DataType::Complex64), &[]),
        "complex_float64" => (Some(DataType::Complex128), &[]),
        name => (DataType::from_name(name), &[]),
    };
    let dtype = dtype.ok_or_else(|| not_a_number(declared))?;
    extension.check_options(options).map(|()| dtype)
}

/// Returns zarrs' type with the same bits.
pub fn zarrs_type(dtype: DataType) -> zarrs_array::DataType {
    let plain = if dtype.is_time() { DataType::Int64 } else { dtype };
    zarrs_array::DataType::from_metadata(&MetadataV3::new(plain.to_string())).expect("zarrs has every core type")
}

/// Parses one element in the notation of fill values. `what` names it in an error.
pub(super) fn parse_scalar(dtype: DataType, declared: &Value, what: &str) -> Result<Scalar> {
    let standard = respell(dtype, &document::standard(declared));
    let parsed = document::typed(&standard).ok().and_then(|fill| zarrs_type(dtype).fill_value_v3(&fill).ok());
    let parsed = parsed.filter(|fill| fill.size() == dtype.size()).map(|fill| scalar(fill.as_ne_bytes()));
    parsed.ok_or_else(|| error!(Metadata, "the {what} {} is no {dtype}", document::excerpt(declared)))
}

/// Rewrites a value that a writer has spelt in its own way into the specification's form, if it has only one possible
/// meaning.
fn respell(dtype: DataType, declared: &Value) -> Value {
    match declared {
        Value::Null if dtype.is_time() => json!(i64::MIN),
        Value::Null => respell(dtype, &json!(0)),
        Value::Array(parts) if dtype.is_complex() => {
            parts.iter().map(|part| respell(dtype.component(), part)).collect()
        }
        _ if dtype.is_complex() => json!([respell(dtype.component(), declared), 0.0]),
        Value::String(text) if dtype.is_time() && text == "NaT" => json!(i64::MIN),
        Value::String(text) => match text.parse::<f64>() {
            Ok(number) if number.is_finite() => text.parse().map_or(declared.clone(), |number| respell(dtype, &number)),
            Ok(number) if number.is_nan() => json!("NaN"),
            Ok(number) => json!(if number > 0.0 { "Infinity" } else { "-Infinity" }),
            Err(_) => declared.clone(),
        },
        Value::Bool(set) if dtype != DataType::Bool => json!(u8::from(*set)),
        _ if dtype == DataType::Bool
            && let Some(bit @ (0 | 1)) = document::whole(declared) =>
        {
            json!(bit == 1)
        }
        // An integer just below the range of `i64` is parsed as the float `i64::MIN`, which therefore must not be
        // accepted.
        Value::Number(number) if number.is_f64() && dtype.component().is_integer() => {
            let whole = number.as_f64().filter(|&number| number.fract() == 0.0 && number > i64::MIN as f64);
            whole
                .and_then(|number| serde_json::Number::from_i128(number as i128))
                .map_or(declared.clone(), Value::Number)
        }
        other => other.clone(),
    }
}
