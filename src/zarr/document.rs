//! Reads the fields of JSON metadata documents, with errors that name the field.

use serde_json::{Map, Value};

pub use super::json::parse;
use super::json::{BARE, NON_FINITE};
use crate::error::{Result, bail, error};

/// A JSON object.
pub type Object = Map<String, Value>;

/// Returns the value with each bare non-finite number, such as `NaN`, replaced by the string that the specification
/// asks for.
pub fn standard(value: &Value) -> Value {
    match value {
        Value::String(text) => text.trim_start_matches(BARE).into(),
        Value::Array(items) => items.iter().map(standard).collect(),
        Value::Object(object) => standard_object(object).into(),
        other => other.clone(),
    }
}

/// Applies [`standard`] to the values of an object.
pub fn standard_object(object: &Object) -> Object {
    object.iter().map(|(key, value)| (key.clone(), standard(value))).collect()
}

/// Serialises the object with its non-finite numbers bare again, which Python's `json` module reads as floats.
pub fn python_text(object: &Object) -> String {
    let text = Value::from(object.clone()).to_string();
    NON_FINITE.iter().fold(text, |text, (word, _)| text.replace(&format!("\"{BARE}{word}\""), word))
}

/// Reads a number, which may be NaN or infinite.
pub fn float(value: &Value) -> Option<f64> {
    let word = |text: &str| NON_FINITE.iter().find(|(word, _)| *word == text.trim_start_matches(BARE)).map(|row| row.1);
    value.as_f64().or_else(|| word(value.as_str()?))
}

/// Reads a whole number, which some writers spell as `10.0`.
pub fn whole(value: &Value) -> Option<u64> {
    let exact = |number: &f64| number.fract() == 0.0 && (0.0..9e15).contains(number);
    value.as_u64().or_else(|| value.as_f64().filter(exact).map(|number| number as u64))
}

/// Returns a required field.
pub fn field<'a>(object: &'a Object, name: &str) -> Result<&'a Value> {
    object.get(name).ok_or_else(|| error!(Metadata, "the field {name:?} is missing"))
}

/// Returns a required field that is a list of whole numbers.
pub fn whole_numbers(object: &Object, name: &str) -> Result<Vec<u64>> {
    let value = field(object, name)?;
    let numbers = value.as_array().and_then(|items| items.iter().map(whole).collect());
    numbers.ok_or_else(|| error!(Metadata, "{name:?} must be a list of whole numbers, not {}", excerpt(value)))
}

/// Returns the `value` of the optional field `name` as an object. R and MATLAB write an empty object as `[]`.
pub fn optional_object(value: Option<Value>, name: &str) -> Result<Object> {
    match value {
        Some(Value::Object(object)) => Ok(object),
        Some(Value::Array(items)) if items.is_empty() => Ok(Object::new()),
        None | Some(Value::Null) => Ok(Object::new()),
        Some(other) => bail!(Metadata, "{name:?} must be an object, not {}", excerpt(&other)),
    }
}

/// Deserialises a value into one of zarrs' metadata types.
pub fn typed<T: serde::de::DeserializeOwned>(value: &Value) -> Result<T> {
    serde_json::from_value(standard(value))
        .map_err(|cause| error!(Metadata, "{} is invalid: {cause}", excerpt(value)).caused_by(cause))
}

/// Collects every whole number within a value, at any depth.
pub fn numbers_within(value: &Value) -> Vec<u64> {
    match value {
        Value::Array(items) => items.iter().flat_map(numbers_within).collect(),
        Value::Object(object) => object.values().flat_map(numbers_within).collect(),
        other => other.as_u64().into_iter().collect(),
    }
}

/// Returns the start of a value as text that is short enough for an error message.
pub fn excerpt(value: &Value) -> String {
    let text = standard(value).to_string();
    match text.char_indices().nth(120) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bare_non_finite_numbers_survive_and_strings_stay_strings() {
        let text = r#"{"a":NaN,"b":[-Infinity,Infinity],"c":"NaN \" NaN \\","d":"NaN"}"#;
        let object = parse(format!("\u{feff}{text}\r\n").as_bytes()).unwrap();
        assert!(float(&object["a"]).unwrap().is_nan());
        assert_eq!(float(&object["b"][0]), Some(f64::NEG_INFINITY));
        assert_eq!(python_text(&object), text);
    }
}
