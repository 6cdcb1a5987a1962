//! The label of a position: a value of a coordinate, or a name.

use std::{cmp::Ordering, fmt};

use serde::{Deserialize, Serialize};
use serde_json::{Number, Value};

/// What one position along a dimension stands for: a number, a name, a date or a duration.
///
/// A date is a text in ISO 8601, which may be partial, such as `"2020-02"`. A duration is a text such as `"6h"`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(into = "Value", try_from = "Value")]
#[non_exhaustive]
pub enum Label {
    /// A number.
    Number(f64),
    /// An integer that an `f64` cannot hold. `From` makes any other integer a [`Self::Number`].
    Integer(i128),
    /// A name, a date or a duration.
    Text(String),
}

/// A label in a form that can be hashed.
#[derive(PartialEq, Eq, Hash)]
pub enum LabelKey<'a> {
    Bits(u64),
    Integer(i128),
    Text(&'a str),
}

impl Label {
    /// Returns the label as a number, which is rounded if it is a large integer.
    pub(crate) fn number(&self) -> Option<f64> {
        match *self {
            Self::Number(number) => Some(number),
            Self::Integer(integer) => Some(integer as f64),
            Self::Text(_) => None,
        }
    }

    /// Returns the label as an integer, without its fraction. NaN is none.
    pub(crate) fn integer(&self) -> Option<i128> {
        match *self {
            Self::Number(number) => (!number.is_nan()).then_some(number as i128),
            Self::Integer(integer) => Some(integer),
            Self::Text(_) => None,
        }
    }

    /// Returns the order of two numbers or of two texts. NaN has none.
    pub(crate) fn compare(&self, other: &Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Text(own), Self::Text(other)) => Some(own.cmp(other)),
            _ => Some(self.number()?.partial_cmp(&other.number()?)?.then_with(|| self.integer().cmp(&other.integer()))),
        }
    }

    pub(crate) fn key(&self) -> LabelKey<'_> {
        match *self {
            // Adding 0 turns -0 into 0.
            Self::Number(number) => LabelKey::Bits((number + 0.0).to_bits()),
            Self::Integer(integer) => LabelKey::Integer(integer),
            Self::Text(ref text) => LabelKey::Text(text),
        }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Integer(integer) => write!(f, "{integer}"),
            Self::Text(text) => write!(f, "{text:?}"),
        }
    }
}

impl From<Label> for Value {
    fn from(label: Label) -> Self {
        match label {
            Label::Number(number) => number.into(),
            Label::Integer(integer) => Number::from_i128(integer).map_or((integer as f64).into(), Self::Number),
            Label::Text(text) => text.into(),
        }
    }
}

impl TryFrom<Value> for Label {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let integer = value.as_number().and_then(Number::as_i128).map(Self::from);
        let other = || value.as_f64().map(Self::Number).or_else(|| value.as_str().map(Self::from));
        integer.or_else(other).ok_or("a label is a number or a text")
    }
}

impl From<i128> for Label {
    fn from(integer: i128) -> Self {
        if integer as f64 as i128 == integer { Self::Number(integer as f64) } else { Self::Integer(integer) }
    }
}

macro_rules! from_types {
    ($($given:ty => $make:expr),+) => {$(
        impl From<$given> for Label {
            fn from(value: $given) -> Self {
                $make(value.into())
            }
        }
    )+};
}

from_types!(f32 => Label::Number, f64 => Label::Number, &str => Label::Text, String => Label::Text);
from_types!(i32 => Label::Number, i64 => <Label as From<i128>>::from, u64 => <Label as From<i128>>::from);
