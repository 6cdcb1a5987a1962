//! Reads coordinates that no tensor can hold, such as arrays of text.

use std::{
    hash::{DefaultHasher, Hasher},
    ops::Range,
};

use super::{hierarchy::StoredNode, join::array_metadata, label::Label};
use crate::{
    cpu,
    error::{Result, bail},
    io::{OpenHint, Opened},
    limits,
    zarr::{
        Layout,
        text::{self, Text},
    },
};

/// Reads the texts of an array. The result is `None` unless the array holds text that can be decoded within the limits.
pub async fn read_texts(stored: StoredNode) -> Result<Option<Vec<Label>>> {
    let Some(text) = Text::new(array_metadata(&stored)?) else { return Ok(None) };
    let layout = &text.layout;
    let length = layout.shape.first().copied().unwrap_or(1);
    let objects = layout.objects.first().copied().unwrap_or(1);
    if length > limits::TEXTS || objects > limits::TEXT_CHUNKS {
        return Ok(None);
    }
    let chunk_length = layout.chunk_shape().first().copied().unwrap_or(1) as usize;
    let mut texts = Vec::new();
    for object in 0..objects {
        let end = layout.object_extent(object).next().map_or(1, |extent| extent.end) as usize;
        let bytes = match open(&stored, layout, object).await? {
            Some(opened) if opened.len() > limits::TEXT_BYTES as u64 => return Ok(None),
            Some(opened) => Some(opened.read(0..opened.len()).await?),
            None => None,
        };
        let whole = 0..bytes.as_ref().map_or(0, |bytes| bytes.len() as u64);
        let part = |range: Range<u64>| bytes.as_ref().map(|bytes| &bytes[range.start as usize..range.end as usize]);
        let index = match layout.shards.first().filter(|_| bytes.is_some()) {
            Some(level) => Some(level.parse_index(part(level.index_range(&whole)?).unwrap_or_default(), &whole)?),
            None => None,
        };
        for entry in 0..(end - texts.len()).div_ceil(chunk_length) {
            let chunk = match &index {
                Some(index) => index.get(entry as u64)?.and_then(part),
                None => bytes.as_deref(),
            };
            let count = if layout.shards.is_empty() { end - texts.len() } else { chunk_length.min(end - texts.len()) };
            let Some(decoded) = decode(&text, chunk, count) else { return Ok(None) };
            texts.extend(decoded.into_iter().map(Label::Text));
        }
    }
    Ok(Some(texts))
}

/// Decodes the first `count` texts of a chunk. An absent chunk holds empty texts, if that is the fill value.
fn decode(text: &Text, chunk: Option<&[u8]>, count: usize) -> Option<Vec<String>> {
    match chunk {
        Some(chunk) => text.parse(&cpu::chunk::decode_unsized(text.chain, chunk, limits::TEXT_BYTES).ok()?, count),
        None => text.fills_empty.then(|| vec![String::new(); count]),
    }
}

/// Reads and hashes the stored bytes of an array of any type. Two arrays with equal metadata and equal digests hold
/// equal values.
pub async fn digest_stored(stored: StoredNode) -> Result<u64> {
    let layout = text::object_layout(array_metadata(&stored)?)?;
    let objects = layout.objects.iter().product();
    if objects > limits::TEXT_CHUNKS {
        bail!(Limit, "it cannot be decoded, and has more than the limit of {} chunks", limits::TEXT_CHUNKS);
    }
    let mut digest = DefaultHasher::new();
    for object in 0..objects {
        let Some(opened) = open(&stored, &layout, object).await? else { continue };
        digest.write_u64(object);
        digest.write_u64(opened.len());
        for start in (0..opened.len()).step_by(limits::TEXT_BYTES) {
            digest.write(&opened.read(start..opened.len().min(start + limits::TEXT_BYTES as u64)).await?);
        }
    }
    Ok(digest.finish())
}

async fn open(stored: &StoredNode, layout: &Layout, object: u64) -> Result<Option<Opened>> {
    let location = &stored.location;
    let hint = OpenHint { most_bytes: Some(limits::CHUNK_BYTES), ..OpenHint::default() };
    let open = |key: String| Opened::new(&location.store, location.key(&key), hint);
    match open(layout.key(object)).await? {
        None if let Some(key) = layout.second_key(object) => open(key).await,
        opened => Ok(opened),
    }
}
