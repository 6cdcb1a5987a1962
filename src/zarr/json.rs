//! Parses JSON metadata, including the deviations from the standard that real writers produce.

use std::{cell::OnceCell, fmt};

use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use crate::{
    error::{Result, bail},
    limits,
};

/// The numbers that Python writes without quotes, which JSON forbids. They are parsed as strings that begin with
/// [`BARE`].
pub const NON_FINITE: [(&str, f64); 3] =
    [("NaN", f64::NAN), ("Infinity", f64::INFINITY), ("-Infinity", f64::NEG_INFINITY)];

/// A Unicode noncharacter that marks a bare `NaN`, so that it stays distinct from the string `"NaN"`.
pub const BARE: char = '\u{fdd0}';

/// Parses a document. It may be UTF-16 with a byte-order mark, and may have bare non-finite numbers or trailing NUL
/// bytes. Invalid characters become U+FFFD.
pub fn parse(bytes: &[u8]) -> Result<Map<String, Value>> {
    // Every value but the outermost follows one of these characters, so their number bounds that of the values.
    if bytes.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count() > limits::METADATA_VALUES {
        bail!(Limit, "the metadata holds more than the limit of {} values", limits::METADATA_VALUES);
    }
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let text = text.trim_end_matches('\0');
    if text.trim().is_empty() {
        bail!(Metadata, "the metadata is empty");
    }
    let conflict = OnceCell::new();
    let object = match parse_strict(text, &conflict).or_else(|_| parse_strict(&repaired(text), &conflict)) {
        Ok(Value::Object(object)) => object,
        Ok(_) => bail!(Metadata, "the metadata is not a JSON object"),
        Err(cause) if cause.to_string().starts_with("recursion limit") => {
            bail!(Limit, "the metadata is nested past the limit of 127 levels")
        }
        Err(cause) => bail!(Metadata, "the metadata is not valid JSON: {cause}"),
    };
    // A document with neither field is a `.zattrs`, which holds nothing but attributes.
    let describes_nodes = object.contains_key("zarr_format") || object.contains_key("zarr_consolidated_format");
    match conflict.get() {
        Some(key) if describes_nodes => bail!(Metadata, "the field {key:?} is given twice, with different values"),
        _ => Ok(object),
    }
}

fn parse_strict(text: &str, conflict: &OnceCell<String>) -> serde_json::Result<Value> {
    let mut parser = serde_json::Deserializer::from_str(text);
    let value = ConflictFinder(conflict).deserialize(&mut parser)?;
    parser.end().map(|()| value)
}

/// Returns the text with its bare non-finite numbers quoted, and each escaped lone surrogate replaced.
fn repaired(mut text: &str) -> String {
    let escaped_unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    let mut repaired = String::with_capacity(text.len());
    let mut in_string = false;
    let mut escaped = false;
    while let Some(next) = text.chars().next() {
        if !in_string && let Some((word, _)) = NON_FINITE.iter().find(|(word, _)| text.starts_with(word)) {
            repaired += &format!("\"{BARE}{word}\"");
            text = &text[word.len()..];
        } else if in_string
            && !escaped
            && let Some(first @ 0xd800..=0xdfff) = escaped_unit(text)
        {
            let pair = [first, escaped_unit(&text[6..]).unwrap_or(0)];
            let character = char::decode_utf16(pair).next().and_then(Result::ok);
            repaired.push(character.unwrap_or(char::REPLACEMENT_CHARACTER));
            text = &text[if character.is_some() { 12 } else { 6 }..];
        } else {
            in_string ^= next == '"' && !escaped;
            escaped = in_string && next == '\\' && !escaped;
            repaired.push(next);
            text = &text[next.len_utf8()..];
        }
    }
    repaired
}

/// Builds a value, and records the first key outside attributes that has two different values in one object. Readers
/// disagree on which of the two counts.
#[derive(Clone, Copy)]
struct ConflictFinder<'a>(&'a OnceCell<String>);

impl<'de> DeserializeSeed<'de> for ConflictFinder<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Value, D::Error> {
        parser.deserialize_any(self)
    }
}

macro_rules! visit_as_is {
    ($($method:ident($type:ty)),+) => {$(
        fn $method<E>(self, value: $type) -> Result<Value, E> {
            Ok(value.into())
        }
    )+};
}

impl<'de> Visitor<'de> for ConflictFinder<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    visit_as_is!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some(key) = fields.next_key::<String>()? {
            let holds_attributes = key == "attributes" || key.ends_with(".zattrs");
            let value = if holds_attributes { fields.next_value()? } else { fields.next_value_seed(self)? };
            if object.get(&key).is_some_and(|earlier| *earlier != value) {
                self.0.get_or_init(|| key.clone());
            }
            object.insert(key, value);
        }
        Ok(object.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_surrogate_without_its_partner_is_replaced() {
        let object = parse(br#"{"a": "\udce9 \ud83d\ude00 \ud83d\ud83d\ude00 \\udce9 \ud83d"}"#).unwrap();
        assert_eq!(object["a"], "\u{fffd} \u{1f600} \u{fffd}\u{1f600} \\udce9 \u{fffd}");
    }
}
