//! Arrays of text. No tensor holds one, but joined stores must agree on coordinates such as the names of channels.

use serde_json::{Value, json};

use super::{
    Layout,
    codec::{Chain, FastChain},
    document,
    metadata::{ArrayMetadata, Format},
};
use crate::error::Result;

/// An array of text of at most one dimension and one level of shards, without filters.
pub struct Text {
    /// That of an array of bytes with the same chunks and keys.
    pub layout: Layout,
    pub chain: FastChain,
    /// Whether an absent chunk holds empty texts.
    pub fills_empty: bool,
    form: Form,
}

#[derive(Clone, Copy)]
enum Form {
    /// A count, and then each text after its length.
    Counted,
    /// So many bytes each, padded with zeros.
    Bytes(usize),
    /// So many bytes of little-endian UTF-32 each, padded with zeros.
    Wide(usize),
}

impl Text {
    /// `None` for any other array.
    pub fn new(metadata: &ArrayMetadata) -> Option<Self> {
        let mut document = metadata.document.clone();
        let (field, byte, codecs, name) = match metadata.format {
            Format::V2 => ("dtype", "|u1", "filters", "id"),
            Format::V3 => ("data_type", "uint8", "codecs", "name"),
        };
        let declared = document.insert(field.into(), json!(byte))?;
        let fills_empty =
            document.insert("fill_value".into(), json!(0)).is_none_or(|fill| fill.is_null() || fill == "" || fill == 0);
        let is_counting = |codec: &Value| matches!(codec[name].as_str(), Some("vlen-utf8" | "vlen-bytes"));
        let codecs = document.get_mut(codecs).and_then(|outer| match outer.pointer("/0/configuration/codecs") {
            Some(_) => outer.pointer_mut("/0/configuration/codecs")?.as_array_mut(),
            None => outer.as_array_mut(),
        });
        // A v3 chain must keep a codec that turns the array into bytes.
        let plain = (metadata.format == Format::V3).then(|| json!({"name": "bytes"}));
        let counting = codecs.and_then(|codecs| {
            let index = codecs.iter().position(is_counting)?;
            codecs.splice(index..=index, plain).next()
        });
        let form = counting.map(|_| Form::Counted).or_else(|| Form::fixed(&declared))?;
        let layout = Layout::new(&ArrayMetadata { document, ..metadata.clone() }).ok()?;
        let Chain::Fast(chain @ FastChain { shuffle: None, .. }) = layout.codec.chain else { return None };
        (layout.shape.len() <= 1 && layout.shards.len() <= 1).then_some(Self { layout, chain, fills_empty, form })
    }

    /// The first `count` texts of a decompressed chunk, unless it is malformed or holds bytes that are not UTF-8.
    pub fn parse(&self, mut chunk: &[u8], count: usize) -> Option<Vec<String>> {
        let unpadded = |text: &[u8]| -> Vec<u8> {
            text[..text.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)].into()
        };
        let number = |rest: &mut &[u8]| Some(u32::from_le_bytes(*rest.split_off(..4)?.first_chunk()?) as usize);
        if let Form::Counted = self.form {
            number(&mut chunk).filter(|&held| held >= count)?;
        }
        let next = |_| match self.form {
            Form::Counted => number(&mut chunk).and_then(|len| chunk.split_off(..len)).map(Vec::from),
            Form::Bytes(width) => chunk.split_off(..width).map(unpadded),
            Form::Wide(width) => {
                let characters = chunk
                    .split_off(..width)?
                    .as_chunks()
                    .0
                    .iter()
                    .map(|code| char::from_u32(u32::from_le_bytes(*code)));
                Some(unpadded(characters.collect::<Option<String>>()?.as_bytes()))
            }
        };
        (0..count).map(next).map(|text| String::from_utf8(text?).ok()).collect()
    }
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

impl Form {
    fn fixed(declared: &Value) -> Option<Self> {
        let width = |bytes: u64| usize::try_from(bytes).ok().filter(|&bytes| bytes > 0);
        if let Some((kind, length)) = declared.as_str().and_then(|name| name.split_at_checked(2)) {
            return match (kind, length.parse::<u32>().ok()?) {
                ("|S", length) => width(length.into()).map(Self::Bytes),
                ("<U", length) => width(4 * u64::from(length)).map(Self::Wide),
                _ => None,
            };
        }
        let bytes = width(document::whole(&declared["configuration"]["length_bytes"])?)?;
        match declared["name"].as_str()? {
            "null_terminated_bytes" => Some(Self::Bytes(bytes)),
            "fixed_length_utf32" => Some(Self::Wide(bytes)),
            _ => None,
        }
    }
}
