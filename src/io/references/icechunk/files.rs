//! Reads the binary files of a repository: a header, and then a flatbuffer that is usually compressed by Zstd.

use std::io::Read;

use icechunk_format::{
    IcechunkFormatError, IcechunkFormatErrorKind, IcechunkResult,
    format_constants::{
        CompressionAlgorithmBin, FileTypeBin, ICECHUNK_FILE_HEADER_LEN, SpecVersionBin, parse_file_header,
    },
};

use super::super::store::read_index_file;
use crate::{
    error::{Error, Result, bail, error},
    io::location::Location,
    limits,
    runtime::{blocking, named_wait},
};

/// Reads the file of this `kind` under `name`, unless it is absent. `parse` is given its flatbuffer, on a thread where
/// it may take long.
pub async fn read<T: Send + 'static>(
    repository: &Location,
    name: &str,
    kind: FileTypeBin,
    parse: impl FnOnce(SpecVersionBin, Vec<u8>) -> IcechunkResult<T> + Send + 'static,
) -> Result<Option<T>> {
    let store = &repository.store;
    let key = repository.key(name);
    let Some(file) = read_index_file(store, &key, limits::REFERENCE_FILE_BYTES).await? else { return Ok(None) };
    let decode = move || {
        let header = parse_file_header(&file).map_err(malformed)?;
        if header.file_type != kind {
            bail!(Corrupt, "it is an Icechunk {:?}, where a {kind:?} belongs", header.file_type);
        }
        let body = &file[ICECHUNK_FILE_HEADER_LEN..];
        let buffer = match header.compression {
            CompressionAlgorithmBin::None => body.to_vec(),
            CompressionAlgorithmBin::Zstd => decompress(body)?,
        };
        parse(header.spec_version, buffer).map_err(malformed)
    };
    let parsed = named_wait(store.name(), &key, "it to be parsed", blocking(decode)).await.flatten();
    parsed.map(Some).map_err(|error| error.at(store.name(), &key))
}

fn decompress(body: &[u8]) -> Result<Vec<u8>> {
    let mut buffer = Vec::new();
    let count = zstd::Decoder::with_buffer(body)?.take(limits::REFERENCE_FILE_BYTES + 1).read_to_end(&mut buffer);
    if count.map_err(|cause| error!(Corrupt, "it does not decompress: {cause}").caused_by(cause))? as u64
        > limits::REFERENCE_FILE_BYTES
    {
        bail!(Limit, "it decompresses to more than the limit of {} MiB", limits::REFERENCE_FILE_BYTES >> 20);
    }
    buffer.shrink_to_fit();
    Ok(buffer)
}

/// Our error for one of `icechunk-format`.
pub fn malformed(cause: IcechunkFormatError) -> Error {
    match cause.kind {
        IcechunkFormatErrorKind::InvalidSpecVersion { found, max_supported } => {
            error!(
                Unsupported,
                "it has version {found} of Icechunk's format; versions up to {max_supported} can be read"
            )
        }
        other => error!(Corrupt, "it is not a valid Icechunk file: {other}"),
    }
}
