//! The values of a JSON reference set: text, `base64:` data, an object, `[url]` or `[url, offset, length]`.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;

use super::{
    super::table::{Entry, PoolBuilder},
    scanner,
};
use crate::{
    error::{Result, bail, error},
    zarr::document,
};

/// Turns values into entries. Neighbouring references mostly share a URL, which is then neither parsed nor looked up.
#[derive(Default)]
pub struct ValueParser {
    /// The last `[url, offset, length]` up to its first comma outside the URL, with the number of that URL.
    last_url: Option<(Vec<u8>, u32)>,
}

impl ValueParser {
    /// The entry for a value, which is given as it is written.
    pub fn entry(&mut self, value: &[u8], pool: &mut PoolBuilder) -> Result<Entry> {
        let Some((start, offset, len)) = split_range(value) else { return parse(value, pool) };
        if let Some((_, url)) = self.last_url.as_ref().filter(|(last, _)| last == start) {
            return Entry::range(*url, offset, len);
        }
        let Some(url) = start.strip_prefix(b"[").and_then(|url| scanner::string(url.trim_ascii())) else {
            return parse(value, pool);
        };
        let url = pool.url(&url)?;
        self.last_url = Some((start.to_vec(), url));
        Entry::range(url, offset, len)
    }
}

/// Splits a list that ends in two plain counts into what comes before them, and the two.
fn split_range(value: &[u8]) -> Option<(&[u8], u64, u64)> {
    let mut parts = value.strip_suffix(b"]")?.rsplitn(3, |&byte| byte == b',');
    let mut count = || std::str::from_utf8(parts.next()?.trim_ascii()).ok()?.parse().ok();
    let len = count()?;
    let offset = count()?;
    Some((parts.next()?, offset, len))
}

fn parse(value: &[u8], pool: &mut PoolBuilder) -> Result<Entry> {
    let malformed = || error!(Metadata, "its value is no text, object, [url] or [url, offset, length]");
    match value {
        b"null" => Ok(Entry::ABSENT),
        [b'{', ..] => pool.inline(value),
        [b'"', ..] => inline_entry(scanner::string(value).ok_or_else(malformed)?.as_bytes(), pool),
        _ => match &serde_json::from_slice::<Vec<Value>>(value).map_err(|_| malformed())?[..] {
            [Value::String(url)] => Ok(Entry::whole(pool.url(url)?)),
            [Value::String(url), offset, len] => {
                let (offset, len) = document::whole(offset).zip(document::whole(len)).ok_or_else(malformed)?;
                Entry::range(pool.url(url)?, offset, len)
            }
            [Value::Null, ..] => {
                bail!(Unsupported, "its URL is null, which stands for fsspec's `target`; write the URL")
            }
            _ => Err(malformed()),
        },
    }
}

/// The entry for bytes that the set holds itself, which may be encoded.
pub fn inline_entry(bytes: &[u8], pool: &mut PoolBuilder) -> Result<Entry> {
    let Some(encoded) = bytes.strip_prefix(b"base64:") else { return pool.inline(bytes) };
    // Python's `encodebytes` breaks its lines.
    let encoded: Vec<u8> = encoded.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).collect();
    pool.inline(
        &BASE64_STANDARD
            .decode(encoded)
            .map_err(|cause| error!(Metadata, "its base64 is invalid: {cause}").caused_by(cause))?,
    )
}
