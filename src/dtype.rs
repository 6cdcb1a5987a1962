//! The element types that a tensor can hold.

use std::{fmt, str::FromStr};

use crate::error::{Error, Result, error};

/// The type of a tensor's elements. It is displayed and parsed as in NumPy, such as `"float32"` or `"datetime64[ns]"`.
///
/// ```
/// use zarrdirect::DataType;
///
/// let dtype: DataType = "float32".parse()?;
/// assert_eq!((dtype, dtype.size()), (DataType::Float32, 4));
/// # Ok::<(), zarrdirect::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it all")]
pub enum DataType {
    Bool,
    Int8,
    Int16,
    Int32,
    Int64,
    UInt8,
    UInt16,
    UInt32,
    UInt64,
    Float16,
    BFloat16,
    Float32,
    Float64,
    Complex64,
    Complex128,
    /// A date, as an `i64` count of units since 1970. `i64::MIN` is NumPy's "not a time".
    DateTime(TimeUnit),
    /// A duration, as an `i64` count of units. `i64::MIN` is NumPy's "not a time".
    TimeDelta(TimeUnit),
}

/// Each type without a unit, with its name and its NumPy kind code.
const PLAIN: [(DataType, &str, char); 15] = [
    (DataType::Bool, "bool", 'b'),
    (DataType::Int8, "int8", 'i'),
    (DataType::Int16, "int16", 'i'),
    (DataType::Int32, "int32", 'i'),
    (DataType::Int64, "int64", 'i'),
    (DataType::UInt8, "uint8", 'u'),
    (DataType::UInt16, "uint16", 'u'),
    (DataType::UInt32, "uint32", 'u'),
    (DataType::UInt64, "uint64", 'u'),
    (DataType::Float16, "float16", 'f'),
    (DataType::BFloat16, "bfloat16", 'V'),
    (DataType::Float32, "float32", 'f'),
    (DataType::Float64, "float64", 'f'),
    (DataType::Complex64, "complex64", 'c'),
    (DataType::Complex128, "complex128", 'c'),
];

impl DataType {
    /// The size of one element, in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::Bool | Self::Int8 | Self::UInt8 => 1,
            Self::Int16 | Self::UInt16 | Self::Float16 | Self::BFloat16 => 2,
            Self::Int32 | Self::UInt32 | Self::Float32 => 4,
            Self::Int64 | Self::UInt64 | Self::Float64 | Self::Complex64 | Self::DateTime(_) | Self::TimeDelta(_) => 8,
            Self::Complex128 => 16,
        }
    }

    pub(crate) fn is_signed(self) -> bool {
        matches!(self, Self::Int8 | Self::Int16 | Self::Int32 | Self::Int64)
    }

    pub(crate) fn is_unsigned(self) -> bool {
        matches!(self, Self::UInt8 | Self::UInt16 | Self::UInt32 | Self::UInt64)
    }

    pub(crate) fn is_integer(self) -> bool {
        self.is_signed() || self.is_unsigned()
    }

    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::Float16 | Self::BFloat16 | Self::Float32 | Self::Float64)
    }

    pub(crate) fn is_complex(self) -> bool {
        matches!(self, Self::Complex64 | Self::Complex128)
    }

    pub(crate) fn is_time(self) -> bool {
        matches!(self, Self::DateTime(_) | Self::TimeDelta(_))
    }

    /// The type of the real numbers that make up an element. Byte order applies to each of them.
    pub(crate) fn component(self) -> Self {
        match self {
            Self::Complex64 => Self::Float32,
            Self::Complex128 => Self::Float64,
            Self::DateTime(_) | Self::TimeDelta(_) => Self::Int64,
            plain => plain,
        }
    }

    /// The type with this NumPy kind code and size, such as `'f'` and 4.
    pub(crate) fn from_kind(kind: char, size: usize) -> Option<Self> {
        PLAIN.iter().find(|(dtype, _, code)| *code == kind && kind != 'V' && dtype.size() == size).map(|row| row.0)
    }

    /// Parses a NumPy type string such as `">f4"`. The flag says whether its byte order is the opposite of this
    /// machine's.
    pub(crate) fn from_typestr(text: &str) -> Option<(Self, bool)> {
        let foreign = if cfg!(target_endian = "little") { '>' } else { '<' };
        let body = text.strip_prefix(['<', '>', '|', '=']).unwrap_or(text);
        let dtype = match body.split_at_checked(1)? {
            ("M", rest) => Self::DateTime(TimeUnit::from_suffix(rest.strip_prefix('8')?)?),
            ("m", rest) => Self::TimeDelta(TimeUnit::from_suffix(rest.strip_prefix('8')?)?),
            (kind, size) => match size.parse() {
                Ok(size) => Self::from_kind(kind.chars().next()?, size)?,
                Err(_) => Self::from_name(body)?,
            },
        };
        Some((dtype, text.starts_with(foreign) && dtype.size() > 1))
    }

    /// The NumPy type string in this machine's byte order.
    pub(crate) fn typestr(self) -> String {
        let order = if cfg!(target_endian = "little") { '<' } else { '>' };
        match self {
            Self::DateTime(unit) => format!("{order}M8{unit}"),
            Self::TimeDelta(unit) => format!("{order}m8{unit}"),
            plain => format!("{}{}{}", if self.size() == 1 { '|' } else { order }, plain.row().2, self.size()),
        }
    }

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        if let Some(suffix) = name.strip_prefix("datetime64") {
            return TimeUnit::from_suffix(suffix).map(Self::DateTime);
        }
        if let Some(suffix) = name.strip_prefix("timedelta64") {
            return TimeUnit::from_suffix(suffix).map(Self::TimeDelta);
        }
        PLAIN.iter().find(|row| row.1 == name).map(|row| row.0)
    }

    fn row(self) -> (Self, &'static str, char) {
        PLAIN.into_iter().find(|row| row.0 == self).expect("every type without a unit is listed")
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DateTime(unit) => write!(f, "datetime64{unit}"),
            Self::TimeDelta(unit) => write!(f, "timedelta64{unit}"),
            plain => f.write_str(plain.row().1),
        }
    }
}

impl FromStr for DataType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_name(text).or_else(|| Self::from_typestr(text).map(|parsed| parsed.0)).ok_or_else(|| {
            let names = PLAIN.map(|row| row.1).join(", ");
            error!(InvalidArgument, "no tensor has the data type {text:?}; there are {names} and the time types")
        })
    }
}

/// The unit of a datetime or a duration: a multiple of one of NumPy's base units.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct TimeUnit {
    base: u8,
    multiple: u32,
}

const TIME_BASES: [&str; 14] = ["generic", "Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns", "ps", "fs", "as"];

impl TimeUnit {
    pub(crate) const NANOSECOND: Self = Self { base: 10, multiple: 1 };

    pub(crate) fn new(base: &str, multiple: u32) -> Option<Self> {
        let base = if base == "μs" { "us" } else { base };
        let base = TIME_BASES.iter().position(|name| *name == base)? as u8;
        (multiple > 0).then_some(Self { base, multiple })
    }

    /// NumPy's code for the base unit, such as `"ms"`.
    pub fn base(self) -> &'static str {
        TIME_BASES[usize::from(self.base)]
    }

    /// The number of base units in this unit, such as 10 for `[10ms]`.
    pub fn multiple(self) -> u32 {
        self.multiple
    }

    /// Parses `"[10ms]"`, or `""` for the generic unit.
    fn from_suffix(suffix: &str) -> Option<Self> {
        if suffix.is_empty() {
            return Self::new("generic", 1);
        }
        let inner = suffix.strip_prefix('[')?.strip_suffix(']')?;
        let (digits, base) = inner.split_at(inner.find(|c: char| !c.is_ascii_digit())?);
        Self::new(base, if digits.is_empty() { 1 } else { digits.parse().ok()? })
    }
}

impl fmt::Display for TimeUnit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.base(), self.multiple) {
            ("generic", _) => Ok(()),
            (base, 1) => write!(f, "[{base}]"),
            (base, multiple) => write!(f, "[{multiple}{base}]"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_type_strings_parse_back() {
        let times = ["datetime64[ns]", "timedelta64[10ms]", "datetime64"];
        for name in PLAIN.map(|row| row.1).into_iter().chain(times) {
            let dtype: DataType = name.parse().unwrap();
            assert_eq!(dtype.to_string(), name);
            let expected = (dtype != DataType::BFloat16).then_some((dtype, false));
            assert_eq!(DataType::from_typestr(&dtype.typestr()), expected);
        }
    }

    #[test]
    fn strings_and_objects_are_no_data_types() {
        for text in ["<U4", "|S1", "|O", "|V2", "<f16", "", "é"] {
            assert_eq!(DataType::from_typestr(text), None, "{text}");
        }
    }
}
