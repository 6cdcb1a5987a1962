//! Decodes the chains that have no fast path, one codec after another.

mod shard;

use std::{
    io::{ErrorKind, Read},
    num::NonZero,
    ops::Deref,
};

use zarrs::array::{ArrayBytes, BytesRepresentation, CodecError, CodecOptions, DataType, FillValue};

use super::{Isa, blosc, cast, compress, filters, scratch::Decoder, tiff, unshuffle};
use crate::{
    DataType as Number,
    error::{Error, Result, bail, error},
    limits,
    memory::Buffer,
    zarr::{
        codec::{ArrayStep, ByteStep, Compressor, GeneralChain, Serializer},
        element::{Element, zarrs_type},
        filter::{Filter, FilterKind},
    },
};

/// The shape, the data type and the fill value of the array that a codec encodes.
type Representation = (Vec<NonZero<u64>>, DataType, FillValue);

/// The bytes that pass from one codec to the next.
enum Intermediate<'a> {
    Stored(&'a [u8]),
    Pooled(Buffer),
    FromZarrs(Vec<u8>),
}

impl Deref for Intermediate<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Stored(bytes) => bytes,
            Self::Pooled(buffer) => buffer,
            Self::FromZarrs(vector) => vector,
        }
    }
}

fn corrupt(cause: impl std::fmt::Display) -> Error {
    error!(Corrupt, "it cannot be decoded: {cause}")
}

fn fixed(decoded: Result<ArrayBytes, CodecError>) -> Result<Intermediate<'static>> {
    Ok(Intermediate::FromZarrs(decoded.map_err(corrupt)?.into_fixed().map_err(corrupt)?.into_owned()))
}

fn bytes_of((shape, dtype, _): &Representation) -> usize {
    shape.iter().map(|length| length.get() as usize).product::<usize>() * dtype.fixed_size().unwrap_or(0)
}

/// Decodes a chunk of this shape into `output`.
pub fn decode(
    decoder: &mut Decoder,
    chain: &GeneralChain,
    element: &Element,
    shape: &[u64],
    stored: &[u8],
    output: &mut [u8],
) -> Result<()> {
    let shape = shape.iter().copied().filter_map(NonZero::new).collect();
    let array = (shape, element.stored.0.clone(), element.stored.1.clone());
    let mut data = decode_array(decoder, chain, array, stored)?;
    if let Some(narrow) = element.narrow {
        data = Intermediate::FromZarrs(narrow.widen(&data));
    }
    compress::expect_size(data.len(), output.len()).map(|()| output.copy_from_slice(&data))
}

/// Decodes `stored` into the bytes of `array`.
fn decode_array<'a>(
    decoder: &mut Decoder,
    chain: &GeneralChain,
    mut array: Representation,
    stored: &'a [u8],
) -> Result<Intermediate<'a>> {
    let expected = bytes_of(&array);
    let most = limits::stored_bytes(expected).max(limits::WIDENING * expected as u64);
    let unsupported = |cause| error!(Unsupported, "its codecs do not suit its data type or shape: {cause}");
    let options = CodecOptions::default().with_concurrent_target(1);

    // The chain is first followed in the order of encoding, to learn what each codec must decode to.
    let mut arrays = Vec::new();
    for step in &chain.array {
        let encoded = match step {
            ArrayStep::Zarrs(codec) => {
                codec.encoded_representation(&array.0, &array.1, &array.2).map_err(unsupported)?
            }
            ArrayStep::Filter(filter) => filtered(decoder.state.isa, filter, &array, &chain.serializer)?,
        };
        arrays.push(std::mem::replace(&mut array, encoded));
    }
    let mut size = match &chain.serializer {
        Serializer::Bytes { .. } | Serializer::Predicted(_) => BytesRepresentation::FixedSize(bytes_of(&array) as u64),
        Serializer::Shard(_) | Serializer::Pcodec(_) => BytesRepresentation::UnboundedSize,
        Serializer::Zarrs(codec) => codec.encoded_representation(&array.0, &array.1, &array.2).map_err(unsupported)?,
    };
    let mut sizes = Vec::new();
    for step in &chain.bytes {
        sizes.push(size);
        size = encoded_size(step, size);
    }

    let mut data = Intermediate::Stored(stored);
    for (step, size) in chain.bytes.iter().zip(sizes).rev() {
        let room = size.size().unwrap_or(most).min(most) as usize;
        data = match step {
            ByteStep::Compressor(compressor) => {
                into_buffer(room, |buffer| decompress(decoder, *compressor, &data, buffer))?
            }
            ByteStep::Bzip2 => {
                into_buffer(room, |buffer| read_all(bzip2::bufread::MultiBzDecoder::new(&*data), buffer, corrupt))?
            }
            ByteStep::Lzma => into_buffer(room, |buffer| lzma(&data, buffer))?,
            ByteStep::Lzw => into_buffer(room, |buffer| tiff::lzw(&data, buffer))?,
            ByteStep::Shuffle(size) => into_buffer(data.len(), |buffer| {
                unshuffle::bytes(decoder.state.isa, &data, *size, buffer);
                Ok(buffer.len())
            })?,
            ByteStep::Checksum { kind, at_start } => {
                Intermediate::Pooled(Buffer::from_slice(kind.strip(&data, *at_start)?)?)
            }
            ByteStep::Filter(filter) => {
                Intermediate::Pooled(filters::decode_bytes(decoder.state.isa, filter, &data, most)?)
            }
            ByteStep::Zarrs(codec) => {
                Intermediate::FromZarrs(codec.decode((*data).into(), &size, &options).map_err(corrupt)?.into_owned())
            }
        };
    }
    data = match &chain.serializer {
        Serializer::Shard(inner) => Intermediate::Pooled(shard::decode(decoder, inner, &array, &data)?),
        Serializer::Pcodec(number) => into_buffer(bytes_of(&array), |buffer| pcodec(*number, &data, buffer))?,
        Serializer::Zarrs(codec) => fixed(codec.decode((*data).into(), &array.0, &array.1, &array.2, &options))?,
        Serializer::Bytes { swapped: Some(size) } => into_buffer(data.len(), |buffer| {
            cast::swap(*size)(decoder.state.isa, &data, buffer);
            Ok(buffer.len())
        })?,
        Serializer::Bytes { .. } => data,
        Serializer::Predicted(predictor) => into_buffer(bytes_of(&array), |buffer| {
            compress::expect_size(data.len(), buffer.len())?;
            let shape: Vec<usize> = array.0.iter().map(|length| length.get() as usize).collect();
            tiff::undo_predictor(decoder.state.isa, predictor, &shape, &data, buffer);
            Ok(buffer.len())
        })?,
    };
    compress::expect_size(data.len(), bytes_of(&array))?;
    for (step, (shape, dtype, fill)) in chain.array.iter().zip(&arrays).rev() {
        data = match step {
            ArrayStep::Zarrs(codec) => fixed(codec.decode(ArrayBytes::new_flen(&*data), shape, dtype, fill, &options))?,
            ArrayStep::Filter(filter) => Intermediate::Pooled(filters::decode(decoder.state.isa, filter, &data, most)?),
        };
    }
    compress::expect_size(data.len(), expected).map(|()| data)
}

/// Returns the representation that `filter` encodes `array` to, in a chain that ends in `serializer`.
fn filtered(isa: Isa, filter: &Filter, array: &Representation, serializer: &Serializer) -> Result<Representation> {
    let shape = match filter.kind {
        FilterKind::PackBits => {
            NonZero::new(filters::encoded_bytes(filter, bytes_of(array) as u64)).into_iter().collect()
        }
        _ => array.0.clone(),
    };
    // Only a shard needs the fill value, for its absent inner chunks.
    let fill = match serializer {
        Serializer::Shard(_) => filters::encoded_fill(isa, filter, array.2.as_ne_bytes())?,
        _ => vec![0; filter.encoded.0.size()],
    };
    Ok((shape, zarrs_type(filter.encoded.0), fill.into()))
}

fn encoded_size(step: &ByteStep, size: BytesRepresentation) -> BytesRepresentation {
    let scaled = |scale: &dyn Fn(u64) -> u64| match size {
        BytesRepresentation::FixedSize(bytes) => BytesRepresentation::FixedSize(scale(bytes)),
        BytesRepresentation::BoundedSize(bytes) => BytesRepresentation::BoundedSize(scale(bytes)),
        BytesRepresentation::UnboundedSize => size,
    };
    match step {
        ByteStep::Compressor(_) | ByteStep::Bzip2 | ByteStep::Lzma | ByteStep::Lzw => {
            BytesRepresentation::UnboundedSize
        }
        ByteStep::Shuffle(_) => size,
        ByteStep::Checksum { .. } => scaled(&|bytes| bytes.saturating_add(4)),
        ByteStep::Filter(filter) => scaled(&|bytes| filters::encoded_bytes(filter, bytes)),
        ByteStep::Zarrs(codec) => codec.encoded_representation(&size),
    }
}

/// Allocates `room` bytes, and lets `fill` write to their start. `fill` returns how many bytes it wrote.
fn into_buffer(room: usize, fill: impl FnOnce(&mut [u8]) -> Result<usize>) -> Result<Intermediate<'static>> {
    let mut buffer = Buffer::new(room)?;
    let len = fill(&mut buffer)?;
    buffer.truncate(len);
    Ok(Intermediate::Pooled(buffer))
}

/// Decompresses `input` into the start of `output`, and returns the decoded size.
pub fn decompress(decoder: &mut Decoder, compressor: Compressor, input: &[u8], output: &mut [u8]) -> Result<usize> {
    match compressor {
        Compressor::Blosc => blosc::frame(decoder, input, output),
        Compressor::Zstd => decoder.state.zstd(input, output),
        Compressor::Lz4 => compress::sized_lz4(decoder.state.isa, input, output),
        Compressor::Gzip | Compressor::Zlib => decoder.state.inflate(input, output),
    }
}

fn pcodec(number: Number, input: &[u8], output: &mut [u8]) -> Result<usize> {
    fn typed<T: pco::data_types::Number + bytemuck::Pod>(input: &[u8], output: &mut [u8]) -> Result<usize> {
        let done =
            pco::standalone::simple_decompress_into::<T>(input, bytemuck::cast_slice_mut(output)).map_err(corrupt)?;
        if !done.finished {
            bail!(Corrupt, "it holds more than the {} bytes expected", output.len());
        }
        Ok(done.n_processed * size_of::<T>())
    }
    match number {
        Number::Int8 => typed::<i8>(input, output),
        Number::UInt8 => typed::<u8>(input, output),
        Number::Int16 => typed::<i16>(input, output),
        Number::Int32 => typed::<i32>(input, output),
        Number::Int64 => typed::<i64>(input, output),
        Number::UInt16 => typed::<u16>(input, output),
        Number::UInt32 => typed::<u32>(input, output),
        Number::UInt64 => typed::<u64>(input, output),
        // numcodecs' bitround filter hands floats on as the integers of the same bits.
        Number::Float16 => {
            typed::<half::f16>(input, output).or_else(|error| typed::<i16>(input, output).or(Err(error)))
        }
        Number::Float32 => typed::<f32>(input, output).or_else(|error| typed::<i32>(input, output).or(Err(error))),
        Number::Float64 => typed::<f64>(input, output).or_else(|error| typed::<i64>(input, output).or(Err(error))),
        other => bail!(Unsupported, "pcodec cannot hold {other}"),
    }
}

fn lzma(input: &[u8], output: &mut [u8]) -> Result<usize> {
    let too_large = || error!(Limit, "its LZMA dictionary passes the limit of {} MiB", limits::LZMA_DICTIONARY >> 20);
    // The library's memory limit includes its tables, which take under 8 MiB. xz's next larger dictionary is 128 MiB
    // more, so it is still refused.
    let kib = (limits::LZMA_DICTIONARY + (8 << 20)) >> 10;
    let explain =
        |cause: std::io::Error| if cause.kind() == ErrorKind::OutOfMemory { too_large() } else { corrupt(cause) };
    match *input {
        [0xfd, b'7', b'z', b'X', b'Z', ..] => {
            read_all(lzma_rust2::XzReader::new_mem_limit(input, true, kib), output, explain)
        }
        [_, a, b, c, d, ..] if u32::from_le_bytes([a, b, c, d]) > limits::LZMA_DICTIONARY => Err(too_large()),
        _ => read_all(lzma_rust2::LzmaReader::new_mem_limit(input, kib, None).map_err(explain)?, output, explain),
    }
}

fn read_all(mut stream: impl Read, output: &mut [u8], explain: impl Fn(std::io::Error) -> Error) -> Result<usize> {
    let mut done = 0;
    while done < output.len() {
        match stream.read(&mut output[done..]).map_err(&explain)? {
            0 => return Ok(done),
            count => done += count,
        }
    }
    // Reading to the end also makes the stream verify its checksum.
    if stream.read(&mut [0]).map_err(&explain)? > 0 {
        bail!(Corrupt, "it holds more than the {done} bytes expected");
    }
    Ok(done)
}
