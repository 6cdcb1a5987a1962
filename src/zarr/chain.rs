//! Turns the codecs of v2 and v3 metadata into shard levels and a [`ChunkCodec`].
//!
//! Codecs with a decoder here are known by name alone. Their options steer only the encoder, so an unknown or
//! misspelt one does no harm. Every other codec is zarrs' to make.

use serde_json::{Value, json};
use zarrs::{
    array::Codec,
    metadata::{v2::MetadataV2, v3::MetadataV3},
};

use super::{
    blosc::StreamCodec,
    codec::{
        ArrayStep, ByteStep, Chain, Checksum, ChunkCodec, Compressor, FastChain, Filter, FilterKind, GeneralChain,
        Serializer, WholeShard, is_foreign,
    },
    document::{self, Object},
    element::Element,
    grid::Cells,
    metadata::Format,
    shard::ShardLevel,
};
use crate::{
    DataType,
    error::{Result, bail, error},
    limits,
};

/// One codec of a chain, as its metadata has it.
struct Declared<'a> {
    format: Format,
    /// Without v3's `numcodecs.` prefix.
    name: &'a str,
    configuration: Object,
    value: &'a Value,
}

enum Step {
    Array(ArrayStep),
    Serializer(Serializer),
    Bytes(ByteStep),
    /// Decoding leaves the data as it is.
    Nothing,
}

/// The codec of a v2 array.
pub fn from_v2(metadata: &Object, rank: usize, element: &Element) -> Result<ChunkCodec> {
    let order = match metadata.get("order").unwrap_or(&json!("C")) {
        order if order == "C" => (0..rank).collect(),
        order if order == "F" => (0..rank).rev().collect(),
        other => bail!(Metadata, "the order is {}, not \"C\" or \"F\"", document::excerpt(other)),
    };
    let filters = match metadata.get("filters") {
        None | Some(Value::Null) => &[][..],
        Some(filters) => list(filters, "filters")?,
    };
    let compressor = Some(document::field(metadata, "compressor")?).filter(|compressor| !compressor.is_null());
    let codecs = filters.iter().chain(compressor).map(|value| {
        let name = value.get("id").and_then(Value::as_str);
        let name = name.ok_or_else(|| error!(Metadata, "the codec {} has no id", document::excerpt(value)))?;
        Ok(Declared { format: Format::V2, name, configuration: value.as_object().cloned().unwrap_or_default(), value })
    });
    chunk_codec(&codecs.collect::<Result<Vec<_>>>()?, order, element, 0)
}

/// The shard levels, outermost first, and the codec of a v3 array. `grid` becomes that of the innermost chunks.
pub fn from_v3(codecs: &Value, grid: &mut [Cells], element: &Element) -> Result<(Vec<ShardLevel>, ChunkCodec)> {
    let (mut levels, mut order, mut codecs) = (Vec::new(), (0..grid.len()).collect::<Vec<_>>(), codecs.clone());
    loop {
        let declared = declared_v3(&codecs)?;
        let (transposes, rest) =
            declared.split_at(declared.iter().take_while(|codec| codec.name == "transpose").count());
        for transpose in transposes {
            order = transposed(&order, &transpose.configuration)?;
        }
        match rest {
            [shard]
                if shard.name == "sharding_indexed" && grid.iter().all(|cells| matches!(cells, Cells::Regular(_))) =>
            {
                deeper(levels.len())?;
                levels.push(ShardLevel::new(&shard.configuration, &order, grid)?);
                codecs = document::field(&shard.configuration, "codecs")?.clone();
            }
            _ => return chunk_codec(rest, order, element, levels.len()).map(|codec| (levels, codec)),
        }
    }
}

fn declared_v3(codecs: &Value) -> Result<Vec<Declared<'_>>> {
    let declared = list(codecs, "codecs")?.iter().map(|value| {
        let (name, configuration) = document::extension(value)?;
        Ok(Declared { format: Format::V3, name: name.trim_start_matches("numcodecs."), configuration, value })
    });
    declared.collect()
}

/// The depth within a shard that is itself within `depth` shards.
fn deeper(depth: usize) -> Result<usize> {
    if depth == limits::SHARD_DEPTH {
        bail!(Limit, "shards are nested past the limit of {} levels", limits::SHARD_DEPTH);
    }
    Ok(depth + 1)
}

fn list<'a>(value: &'a Value, name: &str) -> Result<&'a [Value]> {
    match value.as_array() {
        Some(items) if items.len() <= limits::CODECS => Ok(items),
        Some(items) => bail!(Limit, "there are {} {name}, and the limit is {}", items.len(), limits::CODECS),
        None => bail!(Metadata, "{name:?} must be a list, not {}", document::excerpt(value)),
    }
}

fn transposed(order: &[usize], configuration: &Object) -> Result<Vec<usize>> {
    let rank = order.len() as u64;
    let permutation = match document::field(configuration, "order")?.as_str() {
        Some("C") => (0..rank).collect(),
        Some("F") => (0..rank).rev().collect(),
        _ => document::whole_numbers(configuration, "order")?,
    };
    if permutation.len() != order.len() || !(0..rank).all(|axis| permutation.contains(&axis)) {
        bail!(Metadata, "the transpose order {permutation:?} is no permutation of {rank} dimensions");
    }
    Ok(permutation.iter().map(|&axis| order[axis as usize]).collect())
}

/// The steps of codecs that are given data of type `dtype`, within `depth` shards.
fn general(codecs: &[Declared], mut dtype: DataType, depth: usize) -> Result<GeneralChain> {
    let (mut array, mut serializer, mut bytes) = (Vec::new(), None, Vec::new());
    for codec in codecs {
        match codec.step(dtype, depth)? {
            Step::Nothing => {}
            Step::Array(step) if serializer.is_none() && bytes.is_empty() => {
                if let ArrayStep::Filter(filter) = &step {
                    dtype = filter.encoded.0;
                }
                array.push(step);
            }
            Step::Serializer(step) if serializer.is_none() && bytes.is_empty() => serializer = Some(step),
            Step::Bytes(step) => bytes.push(step),
            _ => bail!(Unsupported, "the codec {:?} cannot follow the codecs before it", codec.name),
        }
    }
    let names = codecs.iter().map(|codec| codec.name.to_owned()).filter(|name| name != "bytes").collect();
    Ok(GeneralChain { array, serializer: serializer.unwrap_or(Serializer::Bytes { foreign: false }), bytes, names })
}

fn chunk_codec(codecs: &[Declared], order: Vec<usize>, element: &Element, depth: usize) -> Result<ChunkCodec> {
    let chain = general(codecs, element.dtype, depth)?;
    let blosc = match codecs.iter().find_map(|codec| codec.configuration.get("cname")?.as_str()) {
        Some("blosclz") => StreamCodec::BloscLz,
        Some("snappy") => StreamCodec::Snappy,
        Some("zlib") => StreamCodec::Zlib,
        Some("zstd") => StreamCodec::Zstd,
        _ => StreamCodec::Lz4,
    };
    // Other serializers give numbers, not bytes, so a v2 type's byte order does not apply to them.
    let swap = element.foreign && matches!(chain.serializer, Serializer::Bytes { .. });
    if let (Serializer::Bytes { foreign }, [], None, Some(fast)) =
        (&chain.serializer, &chain.array[..], element.narrow, fast(&chain.bytes))
    {
        let swap = (swap || *foreign) && element.dtype.size() > 1;
        return Ok(ChunkCodec { order, swap, chain: Chain::Fast(fast), blosc });
    }
    Ok(ChunkCodec { order, swap, chain: Chain::General(chain), blosc })
}

fn fast(mut steps: &[ByteStep]) -> Option<FastChain> {
    let mut fast = FastChain::default();
    if let [ByteStep::Shuffle(size), rest @ ..] = steps {
        (fast.shuffle, steps) = (Some(*size), rest);
    }
    if let [ByteStep::Compressor(compressor), rest @ ..] = steps {
        (fast.compressor, steps) = (Some(*compressor), rest);
    }
    if let [ByteStep::Checksum { kind: Checksum::Crc32c, at_start: false }, rest @ ..] = steps {
        (fast.crc32c, steps) = (true, rest);
    }
    steps.is_empty().then_some(fast)
}

impl Declared<'_> {
    /// What this codec does to data of type `dtype`, within `depth` shards.
    fn step(&self, dtype: DataType, depth: usize) -> Result<Step> {
        let option = |name| self.configuration.get(name).filter(|value| !value.is_null());
        let checksum = |kind, usual| {
            let at_start = option("location").map_or(usual, |location| location == "start");
            ByteStep::Checksum { kind, at_start }
        };
        Ok(Step::Bytes(match self.name {
            "bytes" | "endian" => {
                return Ok(Step::Serializer(Serializer::Bytes { foreign: is_foreign(&self.configuration)? }));
            }
            // zarrs' own decoders of these would allocate whatever a damaged header says.
            "sharding_indexed" => {
                let (inner, configuration) =
                    (document::field(&self.configuration, "codecs")?, self.configuration.clone());
                let chain = general(&declared_v3(inner)?, dtype, deeper(depth)?)?;
                return Ok(Step::Serializer(Serializer::Shard(Box::new(WholeShard { configuration, chain }))));
            }
            "pcodec" | "https://codec.zarrs.dev/array_to_bytes/pcodec" => {
                return Ok(Step::Serializer(Serializer::Pcodec(dtype.component())));
            }
            name if name.contains("vlen") => bail!(Unsupported, "the codec {name:?} is not for numbers"),
            "bitround" => return Ok(Step::Nothing),
            "blosc" => ByteStep::Compressor(Compressor::Blosc),
            "zstd" => ByteStep::Compressor(Compressor::Zstd),
            "lz4" => ByteStep::Compressor(Compressor::Lz4),
            "gzip" => ByteStep::Compressor(Compressor::Gzip),
            "zlib" => ByteStep::Compressor(Compressor::Zlib),
            "bz2" => ByteStep::Bzip2,
            "lzma" if option("format").is_none_or(|format| format != 3) => ByteStep::Lzma,
            "crc32" => checksum(Checksum::Crc32, true),
            "crc32c" => checksum(Checksum::Crc32c, false),
            "shuffle" => match option("elementsize").map_or(Some(4), document::whole) {
                Some(0 | 1) => return Ok(Step::Nothing),
                Some(size) => ByteStep::Shuffle(size as usize),
                None => bail!(Metadata, "the shuffle filter's element size is not a whole number"),
            },
            _ => match self.filter(dtype).map_err(|error| error.within(format_args!("the filter {:?}", self.name)))? {
                // A v2 filter sees bytes, and may stand anywhere in the chain.
                Some(filter) if self.format == Format::V2 => ByteStep::Filter(filter),
                Some(filter) => return Ok(Step::Array(ArrayStep::Filter(filter))),
                None => return self.by_zarrs(),
            },
        }))
    }

    fn filter(&self, dtype: DataType) -> Result<Option<Filter>> {
        let typed = |name, default| match self.configuration.get(name) {
            None | Some(Value::Null) => Ok(default),
            Some(value) => value
                .as_str()
                .and_then(DataType::from_typestr)
                .ok_or_else(|| error!(Unsupported, "the data type {} is not a number", document::excerpt(value))),
        };
        let number = |name| {
            document::float(document::field(&self.configuration, name)?)
                .ok_or_else(|| error!(Metadata, "{name:?} is not a number"))
        };
        let (kind, decoded, encoded) = match self.name {
            "astype" => (FilterKind::Cast, "decode_dtype", "encode_dtype"),
            "quantize" => (FilterKind::Cast, "dtype", "astype"),
            "delta" => (FilterKind::Delta, "dtype", "astype"),
            "fixedscaleoffset" => {
                (FilterKind::FixedScaleOffset { scale: number("scale")?, offset: number("offset")? }, "dtype", "astype")
            }
            "packbits" if self.format == Format::V2 => {
                let (decoded, encoded) = ((DataType::Bool, false), (DataType::UInt8, false));
                return Ok(Some(Filter { kind: FilterKind::PackBits, decoded, encoded }));
            }
            _ => return Ok(None),
        };
        let decoded = typed(decoded, (dtype, false))?;
        Ok(Some(Filter { kind, decoded, encoded: typed(encoded, decoded)? }))
    }

    fn by_zarrs(&self) -> Result<Step> {
        // zarrs multiplies lengths and counts of bits unchecked, with each other and with a chunk's elements.
        let numbers = document::numbers_within(self.value).into_iter().filter(|&number| number > 0);
        if numbers.fold(1, u64::saturating_mul) >= limits::CHUNK_BYTES {
            bail!(Limit, "the codec {} has numbers too large for any chunk", document::excerpt(self.value));
        }
        let made = match self.format {
            Format::V2 => Codec::from_metadata(&document::typed::<MetadataV2>(self.value)?),
            Format::V3 => Codec::from_metadata(&document::typed::<MetadataV3>(self.value)?),
        };
        Ok(match made {
            Ok(Codec::ArrayToArray(codec)) => Step::Array(ArrayStep::Zarrs(codec)),
            Ok(Codec::ArrayToBytes(codec)) => Step::Serializer(Serializer::Zarrs(codec)),
            Ok(Codec::BytesToBytes(codec)) => Step::Bytes(ByteStep::Zarrs(codec)),
            Err(_) if self.value.get("must_understand") == Some(&Value::Bool(false)) => Step::Nothing,
            Err(cause) => bail!(Unsupported, "the codec {:?} cannot be read: {cause}", self.name),
        })
    }
}
