//! Metadata documents: JSON, as writers really write it.

use serde_json::{Map, Value};

use crate::{
    error::{Result, bail, error},
    limits,
};

/// A JSON object.
pub type Object = Map<String, Value>;

/// Python writes these bare, which JSON forbids. They are parsed as strings that begin with [`BARE`].
const NON_FINITE: [(&str, f64); 3] = [("NaN", f64::NAN), ("Infinity", f64::INFINITY), ("-Infinity", f64::NEG_INFINITY)];

/// A Unicode noncharacter, so that a bare `NaN` stays apart from the string `"NaN"`.
const BARE: char = '\u{fdd0}';

/// Parses a document, allowing a byte-order mark, bare non-finite numbers and trailing NUL bytes.
pub fn parse(bytes: &[u8]) -> Result<Object> {
    // Every value but the outermost follows one of these.
    if bytes.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count() > limits::METADATA_VALUES {
        bail!(Limit, "the metadata holds more than the limit of {} values", limits::METADATA_VALUES);
    }
    let text = decode_text(bytes);
    let text = text.trim_start_matches('\u{feff}').trim_end_matches('\0');
    if text.trim().is_empty() {
        bail!(Metadata, "the metadata is empty");
    }
    match serde_json::from_str(text).or_else(|_| serde_json::from_str(&quote_non_finite(text))) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(_) => bail!(Metadata, "the metadata is not a JSON object"),
        Err(cause) if cause.to_string().starts_with("recursion limit") => {
            bail!(Limit, "the metadata is nested past the limit of 127 levels")
        }
        Err(cause) => bail!(Metadata, "the metadata is not valid JSON: {cause}"),
    }
}

/// UTF-8, or UTF-16 where a byte-order mark says so.
fn decode_text(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    let unit: fn([u8; 2]) -> u16 = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes),
    };
    String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).into()
}

fn quote_non_finite(mut text: &str) -> String {
    let mut quoted = String::with_capacity(text.len());
    let (mut in_string, mut escaped) = (false, false);
    while let Some(next) = text.chars().next() {
        if !in_string && let Some((word, _)) = NON_FINITE.iter().find(|(word, _)| text.starts_with(word)) {
            quoted += &format!("\"{BARE}{word}\"");
            text = &text[word.len()..];
            continue;
        }
        in_string ^= next == '"' && !escaped;
        escaped = in_string && next == '\\' && !escaped;
        quoted.push(next);
        text = &text[next.len_utf8()..];
    }
    quoted
}

/// The value with each bare non-finite number as the string that the specification asks for.
pub fn standard(value: &Value) -> Value {
    match value {
        Value::String(text) => text.trim_start_matches(BARE).into(),
        Value::Array(items) => items.iter().map(standard).collect(),
        Value::Object(object) => standard_object(object).into(),
        other => other.clone(),
    }
}

/// [`standard`] for an object.
pub fn standard_object(object: &Object) -> Object {
    object.iter().map(|(key, value)| (key.clone(), standard(value))).collect()
}

/// The object as text with its non-finite numbers bare again, which Python's `json` reads.
pub fn python_text(object: &Object) -> String {
    let text = Value::from(object.clone()).to_string();
    NON_FINITE.iter().fold(text, |text, (word, _)| text.replace(&format!("\"{BARE}{word}\""), word))
}

/// A number, finite or not.
pub fn float(value: &Value) -> Option<f64> {
    let word = |text: &str| NON_FINITE.iter().find(|(word, _)| *word == text.trim_start_matches(BARE)).map(|row| row.1);
    value.as_f64().or_else(|| word(value.as_str()?))
}

/// A whole number, which some writers spell `10.0`.
pub fn whole(value: &Value) -> Option<u64> {
    let exact = |number: &f64| number.fract() == 0.0 && (0.0..9e15).contains(number);
    value.as_u64().or_else(|| value.as_f64().filter(exact).map(|number| number as u64))
}

/// The field that must be there.
pub fn field<'a>(object: &'a Object, name: &str) -> Result<&'a Value> {
    object.get(name).ok_or_else(|| error!(Metadata, "the field {name:?} is missing"))
}

/// The field that must be a list of whole numbers.
pub fn whole_numbers(object: &Object, name: &str) -> Result<Vec<u64>> {
    let value = field(object, name)?;
    let numbers = value.as_array().and_then(|items| items.iter().map(whole).collect());
    numbers.ok_or_else(|| error!(Metadata, "{name:?} must be a list of whole numbers, not {}", excerpt(value)))
}

/// The name and configuration of a v3 extension point, which is an object or just its name.
pub fn extension(value: &Value) -> Result<(&str, Object)> {
    let name = value.as_str().or_else(|| value.get("name")?.as_str());
    let name = name.ok_or_else(|| error!(Metadata, "{} has no name", excerpt(value)))?;
    Ok((name, value.get("configuration").and_then(Value::as_object).cloned().unwrap_or_default()))
}

/// Gives a value to zarrs, as the type that it asks for.
pub fn typed<T: serde::de::DeserializeOwned>(value: &Value) -> Result<T> {
    serde_json::from_value(standard(value)).map_err(|cause| error!(Metadata, "{} is invalid: {cause}", excerpt(value)))
}

/// Every whole number within a value, at any depth.
pub fn numbers_within(value: &Value) -> Vec<u64> {
    match value {
        Value::Array(items) => items.iter().flat_map(numbers_within).collect(),
        Value::Object(object) => object.values().flat_map(numbers_within).collect(),
        other => other.as_u64().into_iter().collect(),
    }
}

/// The start of a value, short enough for a message.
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
