//! Turns the codecs of v2 and v3 metadata into shard levels and a [`ChunkCodec`].
//!
//! A compressor is recognised by its name alone. Its options affect only the encoder, so an unknown or misspelt one
//! does no harm. The options of every other codec are checked. A codec that has no decoder here is passed to zarrs.

use serde_json::Value;
use zarrs::{
    array::Codec,
    metadata::{v2::MetadataV2, v3::MetadataV3},
    plugin::PluginCreateError,
};

use super::{
    blosc::StreamCodec,
    codec::{
        ArrayStep, ByteStep, Chain, Checksum, ChunkCodec, Compressor, Covers, FastChain, GeneralChain, Serializer,
        WholeShard, is_foreign,
    },
    document,
    element::Element,
    extension::{Extension, is_optional},
    filter::Filter,
    grid::Cells,
    metadata::{ArrayMetadata, Format},
    narrow::Narrow,
    netcdf,
    predictor::{self, Predictor, PredictorKind},
    shard::ShardLevel,
};
use crate::{
    DataType,
    error::{Result, bail, error},
    limits,
};

const SHARDING: &str = "sharding_indexed";
const SHARDING_OPTIONS: [&str; 4] = ["chunk_shape", "codecs", "index_codecs", "index_location"];

/// Describes the array that a codec encodes.
#[derive(Clone, Copy)]
struct CodecInput {
    format: Format,
    dtype: DataType,
    /// The stored type, if it is narrower than `dtype`.
    narrow: Option<Narrow>,
    /// The byte order to assume if a `bytes` codec names none: `true` for the opposite of this machine's. It is `None`
    /// if the codec must name one.
    implied_foreign: Option<bool>,
    /// The number of shards that enclose the codec.
    depth: usize,
}

/// One parsed codec, by its role in the chain.
enum ParsedCodec {
    Array(ArrayStep),
    Serializer(Serializer),
    Bytes(ByteStep),
    /// The codec has nothing to undo.
    Nothing,
}

/// Parses the order, the filters and the compressor of a v2 array.
pub fn from_v2(metadata: &ArrayMetadata, element: &Element) -> Result<ChunkCodec> {
    let rank = metadata.shape.len();
    let order: Vec<usize> = match document::field(&metadata.document, "order")? {
        order if order == "C" => (0..rank).collect(),
        order if order == "F" => (0..rank).rev().collect(),
        other => bail!(Metadata, "the order is {}, not \"C\" or \"F\"", document::excerpt(other)),
    };
    let filters = match metadata.document.get("filters") {
        None | Some(Value::Null) => &[][..],
        Some(filters) => list(filters, "filters")?,
    };
    let compressor =
        Some(document::field(&metadata.document, "compressor")?).filter(|compressor| !compressor.is_null());
    let codecs = filters.iter().chain(compressor).map(Extension::from_v2).collect::<Result<Vec<_>>>()?;
    let is_zero_shuffle = |codec: &&Extension| {
        codec.name == "shuffle" && codec.option("elementsize").and_then(document::whole) == Some(0)
    };
    if let Some(shuffle) = codecs.iter().find(is_zero_shuffle).filter(|_| element.dtype.size() > 1) {
        netcdf::check_zero_shuffle(metadata, shuffle)?;
    }
    let mut rest = &codecs[..];
    let mut predictor = None;
    // In v2 a filter receives bytes, so a predictor knows its rows only from its own options.
    if let [first, after @ ..] = rest
        && first.option("shape").is_some()
        && order.is_sorted()
        && let Some(found) = Predictor::parse(first, element, &order)?
    {
        predictor::check_shape(first, &document::whole_numbers(&metadata.document, "chunks")?)?;
        predictor = Some(found);
        rest = after;
    }
    chunk_codec(rest, order, predictor, element, CodecInput::new(Format::V2, element))
}

/// Parses the codecs of a v3 array into its shard levels, outermost first, and the codec of its chunks. It replaces
/// `grid` by the grid of the innermost chunks.
pub fn from_v3(codecs: &Value, grid: &mut [Cells], element: &Element) -> Result<(Vec<ShardLevel>, ChunkCodec)> {
    let mut input = CodecInput::new(Format::V3, element);
    let mut levels = Vec::new();
    let mut order: Vec<usize> = (0..grid.len()).collect();
    let mut codecs = codecs.clone();
    loop {
        let mut declared = declared_v3(&codecs)?;
        let mut predictor = None;
        let mut leading = 0;
        for codec in &mut declared {
            if codec.name == "transpose" {
                order = transposed(&order, codec)?;
            } else if codec.name == "ChunkyCodec" {
                // This is virtual-tiff's `bytes` codec for interleaved bands, which stores its input in Fortran order.
                order.reverse();
                codec.name = "bytes";
                break;
            } else if predictor.is_none()
                && let Some(found) = Predictor::parse(codec, element, &order)?
            {
                predictor::check_shape(codec, &order.iter().map(|&axis| grid[axis].longest()).collect::<Vec<_>>())?;
                predictor = Some(found);
            } else {
                break;
            }
            leading += 1;
        }
        let rest = &declared[leading..];
        let is_regular = grid.iter().all(|cells| matches!(cells, Cells::Regular(_)));
        match rest {
            [shard] if shard.name == SHARDING && is_regular && predictor.is_none() => {
                input = input.within(shard)?;
                levels.push(ShardLevel::new(&shard.configuration, &order, grid)?);
                codecs = document::field(&shard.configuration, "codecs")?.clone();
            }
            // A shard that is decoded whole fills its absent chunks without a check, so it needs a stated fill value.
            _ if !element.states_fill && rest.iter().any(|codec| codec.name == SHARDING) => {
                bail!(Metadata, "its \"fill_value\" is null or missing, and its shards need one")
            }
            _ => return chunk_codec(rest, order, predictor, element, input).map(|codec| (levels, codec)),
        }
    }
}

fn declared_v3(codecs: &Value) -> Result<Vec<Extension<'_>>> {
    list(codecs, "codecs")?.iter().map(Extension::from_v3).collect()
}

fn list<'a>(value: &'a Value, name: &str) -> Result<&'a [Value]> {
    match value.as_array() {
        Some(items) if items.len() <= limits::CODECS => Ok(items),
        Some(items) => bail!(Limit, "there are {} {name}, and the limit is {}", items.len(), limits::CODECS),
        None => bail!(Metadata, "{name:?} must be a list, not {}", document::excerpt(value)),
    }
}

/// Applies a `transpose` codec to the `order` of the array's axes.
fn transposed(order: &[usize], transpose: &Extension) -> Result<Vec<usize>> {
    transpose.check_options(&["order"])?;
    let configuration = &transpose.configuration;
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

/// Parses a list of codecs. Unless it `needs_serializer`, it may lack a codec from array to bytes.
fn parse_chain(codecs: &[Extension], mut input: CodecInput, needs_serializer: bool) -> Result<GeneralChain> {
    let mut array = Vec::new();
    let mut serializer = None;
    let mut bytes = Vec::new();
    for codec in codecs {
        match input.step(codec)? {
            ParsedCodec::Nothing => {}
            ParsedCodec::Array(step) if serializer.is_none() && bytes.is_empty() => {
                if let ArrayStep::Filter(filter) = &step {
                    input = input.after(filter);
                }
                array.push(step);
            }
            ParsedCodec::Serializer(step) if serializer.is_none() && bytes.is_empty() => serializer = Some(step),
            ParsedCodec::Bytes(step) => bytes.push(step),
            _ => bail!(Unsupported, "the codec {:?} cannot follow the codecs before it", codec.name),
        }
    }
    let serializer = serializer.or((!needs_serializer).then_some(Serializer::Bytes { swapped: None }));
    let serializer =
        serializer.ok_or_else(|| error!(Metadata, "the codecs lack one from array to bytes, such as \"bytes\""))?;
    let names = codecs.iter().map(|codec| short_name(codec).to_owned()).filter(|name| name != "bytes").collect();
    Ok(GeneralChain { array, serializer, bytes, names })
}

/// Returns a codec's name without v3's `numcodecs.` prefix.
fn short_name<'a>(codec: &Extension<'a>) -> &'a str {
    codec.name.strip_prefix("numcodecs.").unwrap_or(codec.name)
}

/// Parses the codecs of an innermost chunk, which follow its transposes and its predictor.
fn chunk_codec(
    codecs: &[Extension],
    order: Vec<usize>,
    predictor: Option<Predictor>,
    element: &Element,
    input: CodecInput,
) -> Result<ChunkCodec> {
    // tifffile writes the floating-point predictor in the place of a `bytes` codec, and virtual-tiff before one.
    let gives_bytes = predictor.is_some_and(|predictor| predictor.kind == PredictorKind::FloatingPoint);
    let mut chain = parse_chain(codecs, input, input.format == Format::V3 && !gives_bytes)?;
    if let Some(mut predictor) = predictor {
        let (Serializer::Bytes { swapped: swapped_size }, []) = (&chain.serializer, &chain.array[..]) else {
            bail!(Unsupported, "a TIFF predictor cannot be read before the codecs {:?}", chain.names);
        };
        if let PredictorKind::Horizontal { swapped } = &mut predictor.kind {
            *swapped |= swapped_size.is_some();
        }
        predictor.axis = order.iter().take_while(|&&axis| axis != predictor.axis).count();
        chain.serializer = Serializer::Predicted(predictor);
        chain.names.insert(0, "predictor".into());
    }
    let blosc = match codecs.iter().find_map(|codec| codec.configuration.get("cname")?.as_str()) {
        Some("blosclz") => StreamCodec::BloscLz,
        Some("snappy") => StreamCodec::Snappy,
        Some("zlib") => StreamCodec::Zlib,
        Some("zstd") => StreamCodec::Zstd,
        _ => StreamCodec::Lz4,
    };
    // Other serializers decode to numbers and not to bytes, so the byte order of a v2 type does not apply to them.
    let swap = element.foreign && matches!(chain.serializer, Serializer::Bytes { .. });
    if let (Serializer::Bytes { swapped }, [], None, Some(fast)) =
        (&chain.serializer, &chain.array[..], element.narrow, fast(&chain.bytes, element.dtype))
    {
        let swap = swap || swapped.is_some();
        return Ok(ChunkCodec { order, swap, chain: Chain::Fast(fast), blosc });
    }
    Ok(ChunkCodec { order, swap, chain: Chain::General(chain), blosc })
}

/// Returns these steps as a chain with a fast path, if they are one.
fn fast(mut steps: &[ByteStep], dtype: DataType) -> Option<FastChain> {
    let mut fast = FastChain::RAW;
    if let [ByteStep::Checksum { kind: Checksum::Fletcher32, at_start: false }, rest @ ..] = steps
        && let [ByteStep::Shuffle(_) | ByteStep::Compressor(_), ..] = rest
    {
        (fast.fletcher32, steps) = (Some(Covers::Decoded), rest);
    }
    if let [ByteStep::Shuffle(size), rest @ ..] = steps {
        (fast.shuffle, steps) = (Some(*size), rest);
    }
    if let [ByteStep::Compressor(compressor), rest @ ..] = steps {
        (fast.compressor, steps) = (Some(*compressor), rest);
    }
    if let (None, [ByteStep::Checksum { kind: Checksum::Fletcher32, at_start: false }, rest @ ..]) =
        (fast.fletcher32, steps)
    {
        (fast.fletcher32, steps) = (Some(Covers::Stored), rest);
    }
    if let [ByteStep::Checksum { kind: Checksum::Crc32c, at_start: false }, rest @ ..] = steps {
        (fast.crc32c, steps) = (true, rest);
    }
    // The decoders need a shuffled checksum to begin a unit of the shuffle.
    let is_aligned = fast.inner_checksum_bytes() == 0 || dtype.size().is_multiple_of(fast.shuffle.unwrap_or(1));
    (steps.is_empty() && is_aligned).then_some(fast)
}

impl CodecInput {
    fn new(format: Format, element: &Element) -> Self {
        let input = Self { format, dtype: element.dtype, narrow: element.narrow, implied_foreign: None, depth: 0 };
        Self { implied_foreign: (input.number_size() == 1).then_some(false), ..input }
    }

    /// The size of one real number, to which byte order applies.
    fn number_size(self) -> usize {
        self.narrow.map_or(self.dtype.component().size(), Narrow::size)
    }

    /// Returns the input of the codecs of a shard's inner chunks.
    fn within(self, shard: &Extension) -> Result<Self> {
        shard.check_options(&SHARDING_OPTIONS)?;
        if self.depth == limits::SHARD_DEPTH {
            bail!(Limit, "shards are nested past the limit of {} levels", limits::SHARD_DEPTH);
        }
        Ok(Self { depth: self.depth + 1, ..self })
    }

    /// Returns the input of the codec after a v3 filter. For an array of single bytes zarr-python names no byte order,
    /// even if a filter widens them, and stores them in the filter's own order.
    fn after(self, filter: &Filter) -> Self {
        let (dtype, foreign) = filter.encoded;
        Self {
            dtype,
            implied_foreign: (self.implied_foreign.is_some() || dtype.size() == 1).then_some(foreign),
            ..self
        }
    }

    /// Parses a codec that receives this input.
    fn step(self, codec: &Extension) -> Result<ParsedCodec> {
        let checksum = |kind, usual| -> Result<ByteStep> {
            codec.check_options(&["location"])?;
            let at_start = codec.choice("location", &["start", "end"])?.map_or(usual, |choice| choice == 0);
            Ok(ByteStep::Checksum { kind, at_start })
        };
        let is_v3 = self.format == Format::V3;
        Ok(ParsedCodec::Bytes(match short_name(codec) {
            "bytes" | "endian" if is_v3 => return self.bytes(codec).map(ParsedCodec::Serializer),
            // The next two are decoded here, since zarrs' decoders would allocate whatever a damaged header says.
            SHARDING if is_v3 => {
                let configuration = codec.configuration.clone();
                let inner = declared_v3(document::field(&configuration, "codecs")?)?;
                let chain = parse_chain(&inner, self.within(codec)?, true)?;
                return Ok(ParsedCodec::Serializer(Serializer::Shard(Box::new(WholeShard { configuration, chain }))));
            }
            "pcodec" | "https://codec.zarrs.dev/array_to_bytes/pcodec" => {
                return Ok(ParsedCodec::Serializer(Serializer::Pcodec(self.dtype.component())));
            }
            name if name.contains("vlen") => bail!(Unsupported, "the codec {name:?} is not for numbers"),
            "bitround" => return Ok(ParsedCodec::Nothing),
            "blosc" => ByteStep::Compressor(Compressor::Blosc),
            "zstd" | "imagecodecs_zstd" => ByteStep::Compressor(Compressor::Zstd),
            "lz4" => ByteStep::Compressor(Compressor::Lz4),
            "gzip" => ByteStep::Compressor(Compressor::Gzip),
            "zlib" | "imagecodecs_zlib" => ByteStep::Compressor(Compressor::Zlib),
            // With `raw`, the stream lacks zlib's header and checksum.
            "imagecodecs_deflate" if codec.option("raw").is_none_or(|raw| raw == false) => {
                ByteStep::Compressor(Compressor::Zlib)
            }
            "imagecodecs_lzw" => ByteStep::Lzw,
            "imagecodecs_lzma" => ByteStep::Lzma,
            "bz2" => ByteStep::Bzip2,
            "lzma" if codec.option("format").is_none_or(|format| format != 3) => ByteStep::Lzma,
            "crc32" => checksum(Checksum::Crc32, true)?,
            "crc32c" => checksum(Checksum::Crc32c, false)?,
            "fletcher32" | "https://codec.zarrs.dev/bytes_to_bytes/fletcher32" => {
                checksum(Checksum::Fletcher32, false)?
            }
            "shuffle" => match self.shuffled_size(codec)? {
                0 | 1 => return Ok(ParsedCodec::Nothing),
                size => ByteStep::Shuffle(size),
            },
            name => match self.filter(codec).map_err(|error| error.within(format_args!("the filter {name:?}")))? {
                Some(filter) if is_v3 => return Ok(ParsedCodec::Array(ArrayStep::Filter(filter))),
                // A v2 filter sees bytes, and may stand anywhere in the chain.
                Some(filter) => ByteStep::Filter(filter),
                None => return self.by_zarrs(codec),
            },
        }))
    }

    fn bytes(self, codec: &Extension) -> Result<Serializer> {
        let Some(foreign) = is_foreign(codec)?.or(self.implied_foreign) else {
            bail!(Metadata, "the codec \"bytes\" has no \"endian\", which {} needs", self.dtype);
        };
        Ok(Serializer::Bytes { swapped: Some(self.number_size()).filter(|&size| foreign && size > 1) })
    }

    /// Returns the element size of a shuffle filter. netCDF-C writes it as 0, and its older versions write it as text.
    fn shuffled_size(self, codec: &Extension) -> Result<usize> {
        codec.check_options(&["elementsize"])?;
        let Some(declared) = codec.option("elementsize") else {
            // These are the defaults of numcodecs and of zarr-python.
            return Ok(if self.format == Format::V2 { 4 } else { self.dtype.size() });
        };
        match document::whole(declared).or_else(|| declared.as_str()?.parse().ok()) {
            Some(0) if codec.name == "shuffle" || declared.is_string() => Ok(self.dtype.size()),
            Some(size) => Ok(size as usize),
            None => bail!(Metadata, "the shuffle filter's \"elementsize\" is {}", document::excerpt(declared)),
        }
    }

    fn filter(self, codec: &Extension) -> Result<Option<Filter>> {
        let filter = match (self.format, codec.name) {
            (Format::V3, "scale_offset") => Some(Filter::scale_offset(codec, self.dtype)?),
            (Format::V3, "cast_value") => Some(Filter::cast_value(codec, self.dtype)?),
            // Without the `numcodecs.` prefix, this is a different codec from numcodecs' filter.
            (Format::V3, "packbits") => None,
            _ => Filter::from_numcodecs(short_name(codec), codec, self.format, self.dtype)?,
        };
        if filter.is_some() && self.format == Format::V3 && self.narrow.is_some() {
            bail!(Unsupported, "it cannot be read for this data type");
        }
        Ok(filter)
    }

    fn by_zarrs(self, codec: &Extension) -> Result<ParsedCodec> {
        // zarrs multiplies lengths and bit counts with each other and with a chunk's elements, without checking for
        // overflow.
        let numbers = document::numbers_within(codec.value).into_iter().filter(|&number| number > 0);
        if numbers.fold(1, u64::saturating_mul) >= limits::CHUNK_BYTES {
            bail!(Limit, "the codec {} has numbers too large for any chunk", document::excerpt(codec.value));
        }
        let made = match self.format {
            Format::V2 => Codec::from_metadata(&document::typed::<MetadataV2>(codec.value)?),
            Format::V3 => Codec::from_metadata(&document::typed::<MetadataV3>(codec.value)?),
        };
        Ok(match made {
            Ok(Codec::ArrayToArray(codec)) => ParsedCodec::Array(ArrayStep::Zarrs(codec)),
            Ok(Codec::ArrayToBytes(codec)) => ParsedCodec::Serializer(Serializer::Zarrs(codec)),
            Ok(Codec::BytesToBytes(codec)) => ParsedCodec::Bytes(ByteStep::Zarrs(codec)),
            Err(PluginCreateError::Unsupported(_)) if self.format == Format::V3 && is_optional(codec.value) => {
                ParsedCodec::Nothing
            }
            Err(cause) => bail!(Unsupported, "the codec {:?} cannot be read: {cause}", short_name(codec)),
        })
    }
}
