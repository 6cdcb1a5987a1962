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

/// The entry for a value, which is given as it is written.
pub fn entry(value: &[u8], pool: &mut PoolBuilder) -> Result<Entry> {
    let malformed = || error!(Metadata, "its value is no text, object, [url] or [url, offset, length]");
    match value {
        b"null" => Ok(Entry::ABSENT),
        [b'{', ..] => pool.inline(value),
        [b'"', ..] => inline_entry(scanner::string(value).ok_or_else(malformed)?.as_bytes(), pool),
        _ if let Ok((url, offset, len)) = serde_json::from_slice::<(String, u64, u64)>(value) => {
            Entry::range(pool.url(&url)?, offset, len)
        }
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
