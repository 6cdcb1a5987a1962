//! Reads arrays of text. No tensor can hold one, but text coordinates, such as the names of channels, serve as labels
//! and are compared between stores.

use serde_json::{Value, json};

use super::{
    Layout,
    codec::{Chain, Covers, FastChain},
    document,
    metadata::{ArrayMetadata, Format},
};
use crate::error::Result;

/// An array of text that has at most one level of shards, and no filters.
pub struct Text {
    /// The layout of an array of bytes with the same chunks and keys.
    pub layout: Layout,
    pub chain: FastChain,
    /// Whether an absent chunk holds empty texts.
    pub fills_empty: bool,
    pub encoding: TextEncoding,
}

/// How a decompressed chunk holds its texts.
#[derive(Clone, Copy)]
pub enum TextEncoding {
    /// The chunk has a count, and then each text in UTF-8 after its length.
    Utf8,
    /// The chunk is laid out as for [`Self::Utf8`], but the texts are any bytes.
    Bytes,
    /// Each text takes this many bytes, and is padded with zeros.
    PaddedBytes(usize),
    /// Each text takes this many bytes of little-endian UTF-32, and is padded with zeros.
    PaddedUtf32(usize),
    /// The chunk is a JSON list of the texts, their type and their shape. Kerchunk embeds HDF5's strings this way.
    Json,
}

impl Text {
    /// Describes an array of text of at most one dimension, or returns `None` for any other array.
    pub fn new(metadata: &ArrayMetadata) -> Option<Self> {
        Self::of_any_rank(metadata).filter(|text| text.layout.shape.len() <= 1)
    }

    /// Describes an array of text, or returns `None` for any other array.
    pub fn of_any_rank(metadata: &ArrayMetadata) -> Option<Self> {
        let mut document = metadata.document.clone();
        let (field, byte, codecs, name) = match metadata.format {
            Format::V2 => ("dtype", "|u1", "filters", "id"),
            Format::V3 => ("data_type", "uint8", "codecs", "name"),
        };
        let declared = document.insert(field.into(), json!(byte))?;
        let fills_empty =
            document.insert("fill_value".into(), json!(0)).is_none_or(|fill| fill.is_null() || fill == "" || fill == 0);
        let encoding_of = |codec: &Value| match codec[name].as_str()? {
            "vlen-utf8" => Some(TextEncoding::Utf8),
            "vlen-bytes" => Some(TextEncoding::Bytes),
            "json2" => Some(TextEncoding::Json),
            _ => None,
        };
        let codecs = document.get_mut(codecs).and_then(|outer| match outer.pointer("/0/configuration/codecs") {
            Some(_) => outer.pointer_mut("/0/configuration/codecs")?.as_array_mut(),
            None => outer.as_array_mut(),
        });
        // A v3 chain must keep a codec that turns the array into bytes.
        let plain = (metadata.format == Format::V3).then(|| json!({"name": "bytes"}));
        let by_codec = codecs.and_then(|codecs| {
            let index = codecs.iter().position(|codec| encoding_of(codec).is_some())?;
            encoding_of(&codecs.splice(index..=index, plain).next()?)
        });
        let encoding = by_codec.or_else(|| TextEncoding::padded(&declared))?;
        let layout = Layout::new(&ArrayMetadata { document, ..metadata.clone() }).ok()?;
        let Chain::Fast(chain @ FastChain { shuffle: None, fletcher32: None | Some(Covers::Stored), .. }) =
            layout.codec.chain
        else {
            return None;
        };
        (layout.shards.len() <= 1).then_some(Self { layout, chain, fills_empty, encoding })
    }

    /// Returns the first `count` texts of a decompressed chunk, unless it is malformed or they are not UTF-8.
    pub fn parse(&self, chunk: &[u8], count: usize) -> Option<Vec<String>> {
        self.split(chunk, count)?.into_iter().map(|text| String::from_utf8(text).ok()).collect()
    }

    /// Returns the bytes of the first `count` texts of a decompressed chunk, unless it is malformed. Padding is
    /// removed, and UTF-32 becomes UTF-8.
    pub fn split(&self, mut chunk: &[u8], count: usize) -> Option<Vec<Vec<u8>>> {
        let unpadded = |text: &[u8]| -> Vec<u8> {
            text[..text.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)].into()
        };
        let number = |rest: &mut &[u8]| Some(u32::from_le_bytes(*rest.split_off(..4)?.first_chunk()?) as usize);
        match self.encoding {
            TextEncoding::Utf8 | TextEncoding::Bytes => {
                number(&mut chunk).filter(|&held| held >= count)?;
                (0..count).map(|_| number(&mut chunk).and_then(|len| chunk.split_off(..len)).map(Vec::from)).collect()
            }
            TextEncoding::PaddedBytes(width) => (0..count).map(|_| chunk.split_off(..width).map(unpadded)).collect(),
            TextEncoding::PaddedUtf32(width) => {
                let next = |_| {
                    let (codes, _) = chunk.split_off(..width)?.as_chunks();
                    let characters = codes.iter().map(|code| char::from_u32(u32::from_le_bytes(*code)));
                    Some(unpadded(characters.collect::<Option<String>>()?.as_bytes()))
                };
                (0..count).map(next).collect()
            }
            TextEncoding::Json => {
                let items: Vec<Value> = serde_json::from_slice(chunk).ok()?;
                let mut texts = Vec::new();
                flatten_texts(&items[..items.len().checked_sub(2)?], &mut texts)?;
                texts.truncate(count);
                (texts.len() == count).then_some(texts)
            }
        }
    }
}

/// Appends the strings of nested lists to `texts`, or returns `None` if the lists hold anything else.
fn flatten_texts(items: &[Value], texts: &mut Vec<Vec<u8>>) -> Option<()> {
    items.iter().try_for_each(|item| match item {
        Value::Array(inner) => flatten_texts(inner, texts),
        other => other.as_str().map(|text| texts.push(text.into())),
    })
}

/// The layout of an array of bytes that has the same stored objects as this array of any type.
pub fn object_layout(metadata: &ArrayMetadata) -> Result<Layout> {
    let plain = match metadata.format {
        Format::V2 => json!({"dtype": "|u1", "fill_value": 0, "filters": null, "compressor": null}),
        Format::V3 => json!({"data_type": "uint8", "fill_value": 0, "codecs": [{"name": "bytes"}]}),
    };
    let mut metadata = metadata.clone();
    metadata.document.extend(plain.as_object().cloned().unwrap_or_default());
    Layout::new(&metadata)
}

impl TextEncoding {
    /// Returns the encoding of a data type of fixed width, if `declared` is one.
    fn padded(declared: &Value) -> Option<Self> {
        let width = |bytes: u64| usize::try_from(bytes).ok().filter(|&bytes| bytes > 0);
        if let Some((kind, length)) = declared.as_str().and_then(|name| name.split_at_checked(2)) {
            return match (kind, length.parse::<u32>().ok()?) {
                ("|S", length) => width(length.into()).map(Self::PaddedBytes),
                ("<U", length) => width(4 * u64::from(length)).map(Self::PaddedUtf32),
                _ => None,
            };
        }
        let bytes = width(document::whole(&declared["configuration"]["length_bytes"])?)?;
        match declared["name"].as_str()? {
            "null_terminated_bytes" => Some(Self::PaddedBytes(bytes)),
            "fixed_length_utf32" => Some(Self::PaddedUtf32(bytes)),
            _ => None,
        }
    }
}
