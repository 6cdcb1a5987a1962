//! Parses the codecs that turn numbers into other numbers: the [numcodecs
//! filters](https://numcodecs.readthedocs.io/en/stable/filter/index.html), and the `scale_offset` and `cast_value`
//! [extensions](https://github.com/zarr-developers/zarr-extensions/tree/main/codecs) of v3.

use serde_json::Value;

use super::{
    document,
    element::{parse_scalar, v3_type},
    extension::Extension,
    metadata::Format,
    number::{Number, Scalar},
};
use crate::{
    DataType,
    error::{Result, bail, error},
    limits,
};

/// A filter, and the types on its two sides. The flag beside each type says whether its byte order is the opposite of
/// this machine's.
#[derive(Debug, Clone)]
pub struct Filter {
    pub kind: FilterKind,
    pub decoded: (DataType, bool),
    pub encoded: (DataType, bool),
}

#[derive(Debug, Clone)]
pub enum FilterKind {
    /// NumPy's `astype`.
    Cast,
    Delta,
    FixedScaleOffset {
        scale: f64,
        offset: f64,
    },
    PackBits,
    /// Decodes as `stored / scale + offset`, all in the array's own type.
    ScaleOffset {
        scale: Number,
        offset: Number,
    },
    CastValue {
        encode: ValueCast,
        decode: ValueCast,
    },
}

/// One direction of the `cast_value` codec.
#[derive(Debug, Clone)]
pub struct ValueCast {
    /// The numbers that are replaced by a given value instead of being cast.
    pub map: Vec<(Number, Scalar)>,
    pub rounding: Rounding,
    pub out_of_range: OutOfRange,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rounding {
    NearestEven,
    TowardsZero,
    TowardsPositive,
    TowardsNegative,
    NearestAway,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum OutOfRange {
    Error,
    Clamp,
    Wrap,
}

impl Filter {
    /// Parses the filter that numcodecs knows by `name`, or returns `None` if there is none. In v3 its input is an
    /// array of `dtype`.
    pub(super) fn from_numcodecs(
        name: &str,
        codec: &Extension,
        format: Format,
        dtype: DataType,
    ) -> Result<Option<Self>> {
        let number = |name| {
            document::float(document::field(&codec.configuration, name)?)
                .ok_or_else(|| error!(Metadata, "{name:?} is not a number"))
        };
        let (kind, options): (_, &[&str]) = match name {
            "astype" => (FilterKind::Cast, &["decode_dtype", "encode_dtype"]),
            "quantize" => (FilterKind::Cast, &["dtype", "astype", "digits"]),
            "delta" => (FilterKind::Delta, &["dtype", "astype"]),
            "fixedscaleoffset" => (
                FilterKind::FixedScaleOffset { scale: number("scale")?, offset: number("offset")? },
                &["dtype", "astype", "scale", "offset"],
            ),
            "packbits" => (FilterKind::PackBits, &[]),
            _ => return Ok(None),
        };
        codec.check_options(options)?;
        let typed = |name, default: Option<_>| match codec.option(name) {
            None => default.ok_or_else(|| error!(Metadata, "the field {name:?} is missing")),
            Some(value) => (value.as_str().and_then(DataType::from_typestr))
                .ok_or_else(|| error!(Unsupported, "the data type {} is not a number", document::excerpt(value))),
        };
        let filter = match *options {
            [decoded_name, encoded_name, ..] => {
                let decoded = typed(decoded_name, (format == Format::V3).then_some((dtype, false)))?;
                Self { kind, decoded, encoded: typed(encoded_name, (name != "astype").then_some(decoded))? }
            }
            _ => Self { kind, decoded: (DataType::Bool, false), encoded: (DataType::UInt8, false) },
        };
        filter.check_types((format == Format::V3).then_some(dtype))?;
        Ok(Some(filter))
    }

    fn check_types(&self, given: Option<DataType>) -> Result<()> {
        let decoded = self.decoded.0;
        let encoded = self.encoded.0;
        if let Some(given) = given.filter(|given| given.size() != decoded.size()) {
            bail!(Metadata, "it decodes to {decoded}, but the array holds {given}");
        }
        let changes_unit = decoded.is_time() && encoded.is_time() && decoded != encoded;
        if changes_unit || (encoded.is_complex() && matches!(self.kind, FilterKind::FixedScaleOffset { .. })) {
            bail!(Unsupported, "it cannot be read from {encoded} to {decoded}");
        }
        Ok(())
    }

    /// Parses the `scale_offset` codec of an array of `dtype`.
    pub(super) fn scale_offset(codec: &Extension, dtype: DataType) -> Result<Self> {
        codec.check_options(&["scale", "offset"])?;
        check_real(dtype)?;
        let number = |name, default| match codec.option(name) {
            Some(value) => parse_scalar(dtype, value, name).map(|scalar| Number::read(dtype, &scalar)),
            None => Ok(Number::Integer(default)),
        };
        let scale = number("scale", 1)?;
        if scale.float() == 0.0 {
            bail!(Metadata, "its scale is 0 as a {dtype}");
        }
        let kind = FilterKind::ScaleOffset { scale, offset: number("offset", 0)? };
        Ok(Self { kind, decoded: (dtype, false), encoded: (dtype, false) })
    }

    /// Parses the `cast_value` codec of an array of `dtype`.
    pub(super) fn cast_value(codec: &Extension, dtype: DataType) -> Result<Self> {
        use {OutOfRange::*, Rounding::*};

        codec.check_options(&["data_type", "rounding", "out_of_range", "scalar_map"])?;
        let encoded = v3_type(document::field(&codec.configuration, "data_type")?)?;
        check_real(dtype).and(check_real(encoded))?;
        let roundings = ["nearest-even", "towards-zero", "towards-positive", "towards-negative", "nearest-away"];
        let rounding = codec.choice("rounding", &roundings)?.unwrap_or(0);
        let rounding = [NearestEven, TowardsZero, TowardsPositive, TowardsNegative, NearestAway][rounding];
        let out_of_range =
            [Error, Clamp, Wrap][codec.choice("out_of_range", &["error", "clamp", "wrap"])?.unwrap_or(0)];
        let maps = document::optional_object(codec.option("scalar_map").cloned(), "scalar_map")?;
        if let Some(key) = maps.keys().find(|key| !["encode", "decode"].contains(&key.as_str())) {
            bail!(Metadata, "its scalar_map has the unknown field {key:?}");
        }
        let direction = |name, from, to| -> Result<ValueCast> {
            let pairs: Option<Vec<[Value; 2]>> = maps.get(name).map(document::typed).transpose()?.flatten();
            if pairs.as_ref().is_some_and(|pairs| pairs.len() > limits::SPECIAL_VALUES) {
                bail!(Limit, "its scalar_map passes the limit of {} entries", limits::SPECIAL_VALUES);
            }
            let parse = |dtype, value| parse_scalar(dtype, value, "scalar_map entry");
            let map = pairs
                .iter()
                .flatten()
                .map(|[key, value]| Ok((Number::read(from, &parse(from, key)?), parse(to, value)?)));
            Ok(ValueCast { map: map.collect::<Result<_>>()?, rounding, out_of_range })
        };
        let encode = direction("encode", dtype, encoded)?;
        let decode = direction("decode", encoded, dtype)?;
        Ok(Self { kind: FilterKind::CastValue { encode, decode }, decoded: (dtype, false), encoded: (encoded, false) })
    }
}

fn check_real(dtype: DataType) -> Result<()> {
    if !dtype.is_integer() && !dtype.is_float() {
        bail!(Unsupported, "it is for integers and floats, not for {dtype}");
    }
    Ok(())
}
