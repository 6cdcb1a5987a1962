//! Reads metadata documents from a store.

use crate::{
    error::{Result, error},
    io::{OpenHint, Opened, Version, location::Location},
    limits,
    runtime::blocking,
    zarr::document::{self, Object},
};

/// A document above this size is parsed on a blocking thread, so that a caller who works on its own job can still be
/// interrupted.
const QUICK_DOCUMENT_BYTES: usize = 1 << 20;

/// A parsed document, with the version of the object that held it.
pub struct Document {
    pub content: Object,
    pub version: Option<Version>,
}

/// Opens the document called `name` at `location`, unless it is absent.
pub async fn open(location: &Location, name: &str) -> Result<Option<Opened>> {
    let hint = OpenHint { most_bytes: Some(limits::METADATA_BYTES), ..OpenHint::default() };
    Opened::new(&location.store, location.key(name), hint).await
}

/// Reads and parses the document called `name` at `location`, unless it is absent.
pub async fn read(location: &Location, name: &str) -> Result<Option<Document>> {
    let Some(opened) = open(location, name).await? else {
        return Ok(None);
    };
    Ok(Some(Document { content: read_opened(&opened).await?, version: opened.version() }))
}

/// Reads and parses an object that holds a document.
pub async fn read_opened(opened: &Opened) -> Result<Object> {
    check_size(opened)?;
    let bytes = opened.read(0..opened.len()).await?;
    let parsed = match bytes.len() {
        ..=QUICK_DOCUMENT_BYTES => document::parse(&bytes),
        _ => opened.named_wait("it to be parsed", blocking(move || document::parse(&bytes))).await.flatten(),
    };
    parsed.map_err(|error| opened.with_location(error))
}

/// Refuses a document past the limit before it is read.
pub fn check_size(opened: &Opened) -> Result<()> {
    if opened.len() <= limits::METADATA_BYTES {
        return Ok(());
    }
    let limit = limits::METADATA_BYTES >> 20;
    Err(opened.with_location(error!(
        Limit,
        "it has {} bytes, past the limit of {limit} MiB for metadata",
        opened.len()
    )))
}
