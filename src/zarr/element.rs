//! An array's data type and fill value.

use serde_json::{Value, json};
use zarrs::{
    array::{self as zarrs_array, FillValue},
    metadata::v3::MetadataV3,
};

use super::{
    document,
    metadata::{ArrayMetadata, Format},
    narrow::Narrow,
};
use crate::{
    DataType, TimeUnit,
    error::{Result, error},
};

/// One element in this machine's byte order, padded with zeros.
pub type Scalar = [u8; 16];

#[derive(Debug, Clone)]
pub struct Element {
    /// The type of a decoded chunk.
    pub dtype: DataType,
    /// Whether a v2 type names the other byte order. In v3 a codec says it.
    pub foreign: bool,
    /// Set where the stored type is narrower than `dtype`.
    pub narrow: Option<Narrow>,
    /// The fill value, as a `dtype`.
    pub fill: Scalar,
    /// The stored type and its fill value, for zarrs' codecs.
    pub stored: (zarrs_array::DataType, FillValue),
}

impl Element {
    pub fn new(metadata: &ArrayMetadata) -> Result<Self> {
        let declared =
            document::field(&metadata.document, if metadata.format == Format::V2 { "dtype" } else { "data_type" })?;
        let name = declared.as_str().or_else(|| declared.get("name")?.as_str()).unwrap_or_default();
        let fill = metadata.document.get("fill_value").map_or(Value::Null, document::standard);
        if let Some((narrow, dtype)) = Narrow::from_name(name) {
            return Self::narrow(name, narrow, dtype, &fill);
        }
        let parsed = match metadata.format {
            Format::V2 => DataType::from_typestr(name),
            Format::V3 => from_v3(name, declared).map(|dtype| (dtype, false)),
        };
        let (dtype, foreign) = parsed.ok_or_else(|| {
            error!(
                Unsupported,
                "the data type {} is not a number, so no tensor can hold it",
                document::excerpt(declared)
            )
        })?;
        let fill = parse_fill(dtype, &fill)?;
        let stored = (zarrs_type(dtype), FillValue::new(fill[..dtype.size()].to_vec()));
        Ok(Self { dtype, foreign, narrow: None, fill, stored })
    }

    fn narrow(name: &str, narrow: Narrow, dtype: DataType, declared: &Value) -> Result<Self> {
        let size = narrow.size() * dtype.size() / dtype.component().size();
        let stored =
            zarrs_array::DataType::from_metadata(&MetadataV3::new(name)).unwrap_or(zarrs_type(DataType::UInt8));
        let hex = declared.as_str().and_then(|text| u8::from_str_radix(text.strip_prefix("0x")?, 16).ok());
        let fill = match hex {
            Some(byte) if size == 1 => scalar(&narrow.widen(&[byte])),
            _ => parse_fill(dtype, declared)?,
        };
        let parsed = document::typed(declared).ok().and_then(|declared| stored.fill_value_v3(&declared).ok());
        let stored = (stored, parsed.unwrap_or_else(|| FillValue::new(vec![0; size])));
        Ok(Self { dtype, foreign: false, narrow: Some(narrow), fill, stored })
    }
}

fn from_v3(name: &str, declared: &Value) -> Option<DataType> {
    let unit = || {
        let configuration = declared.get("configuration")?;
        let multiple = configuration.get("scale_factor").map_or(Some(1), document::whole)?;
        TimeUnit::new(configuration.get("unit")?.as_str()?, multiple.try_into().ok()?)
    };
    match name {
        "numpy.datetime64" => unit().map(DataType::DateTime),
        "numpy.timedelta64" => unit().map(DataType::TimeDelta),
        "complex_float32" => Some(DataType::Complex64),
        "complex_float64" => Some(DataType::Complex128),
        _ => DataType::from_name(name),
    }
}

/// zarrs' type of the same bits.
pub fn zarrs_type(dtype: DataType) -> zarrs_array::DataType {
    let plain = if dtype.is_time() { DataType::Int64 } else { dtype };
    zarrs_array::DataType::from_metadata(&MetadataV3::new(plain.to_string())).expect("zarrs has every core type")
}

fn scalar(bytes: &[u8]) -> Scalar {
    let mut scalar = Scalar::default();
    scalar[..bytes.len()].copy_from_slice(bytes);
    scalar
}

/// Puts the spellings that writers use into the specification's form, and has zarrs parse that.
fn parse_fill(dtype: DataType, declared: &Value) -> Result<Scalar> {
    let whole = |number: f64| if number < 0.0 { json!(number as i64) } else { json!(number as u64) };
    let standard = match declared {
        Value::Null if dtype.is_time() => json!(i64::MIN),
        Value::Null => return Ok(Scalar::default()),
        Value::String(text) if dtype.is_time() && text == "NaT" => json!(i64::MIN),
        Value::String(text) if text.parse::<f64>().is_ok_and(f64::is_finite) => {
            return parse_fill(dtype, &text.parse().unwrap_or(json!([text])));
        }
        Value::Number(number) if dtype == DataType::Bool => json!(number.as_f64() != Some(0.0)),
        Value::Bool(set) if dtype != DataType::Bool => return parse_fill(dtype, &json!(u8::from(*set))),
        Value::Number(_) | Value::String(_) if dtype.is_complex() => json!([declared, 0.0]),
        Value::Number(number) if number.is_f64() && dtype.component().is_integer() => {
            number.as_f64().filter(|number| number.fract() == 0.0).map_or(declared.clone(), whole)
        }
        other => other.clone(),
    };
    let parsed = document::typed(&standard).ok().and_then(|fill| zarrs_type(dtype).fill_value_v3(&fill).ok());
    let parsed = parsed.filter(|fill| fill.size() == dtype.size()).map(|fill| scalar(fill.as_ne_bytes()));
    parsed.ok_or_else(|| error!(Metadata, "the fill value {} is no {dtype}", document::excerpt(declared)))
}
