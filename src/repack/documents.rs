//! Makes the `zarr.json` documents of the result.

use base64::Engine;
use serde_json::{Value, json};
use zarrs::array::FillValue;

use super::{grid::Grid, options::Compression, shapes::Sharding};
use crate::{
    DataType,
    error::{Result, error},
    zarr::{
        blosc::Shuffle,
        cf,
        document::{self, Object},
        element::{Element, zarrs_type},
        metadata::{ArrayMetadata, Format},
        number::Number,
    },
};

/// The attributes that describe stored numbers, and are wrong for decoded ones.
const ENCODING_ATTRIBUTES: [&str; 5] = ["_FillValue", "missing_value", "_Unsigned", "scale_factor", "add_offset"];

/// The attributes that CF states in packed numbers.
const PACKED_RANGES: [&str; 3] = ["valid_range", "valid_min", "valid_max"];

/// What an array holds, whatever its chunks and codecs are.
#[derive(Clone)]
pub struct Contents {
    pub data_type: Value,
    pub fill_value: Value,
    pub dimensions: Vec<Option<String>>,
    pub attributes: Object,
}

impl Contents {
    /// Takes the dimensions and attributes of a source array. Zarr v3 has a field for xarray's list of dimensions.
    pub fn new(source: &ArrayMetadata, data_type: Value, fill_value: Value) -> Self {
        let mut attributes = source.attributes.clone();
        if source.format == Format::V2 && source.dimensions.iter().all(Option::is_some) {
            attributes.shift_remove("_ARRAY_DIMENSIONS");
        }
        Self { data_type, fill_value, dimensions: source.dimensions.clone(), attributes }
    }

    /// Describes an array whose numbers are copied as they are stored.
    pub fn of_stored_numbers(source: &ArrayMetadata, element: &Element) -> Result<Self> {
        let dtype = element.dtype;
        let mut contents = Self::new(source, data_type(dtype), fill_value(dtype, &element.fill[..dtype.size()])?);
        if source.format == Format::V2 && (dtype.is_integer() || dtype.is_float()) {
            contents.keep_missing_value(source, Number::read(dtype, &element.fill), dtype);
        }
        Ok(contents)
    }

    /// Describes an array whose numbers are decoded by the CF conventions from `stored` to `dtype`.
    pub fn of_decoded_numbers(source: &ArrayMetadata, stored: DataType, dtype: DataType) -> Self {
        let fill = match dtype {
            DataType::Bool => json!(false),
            _ if dtype.is_float() => json!("NaN"),
            _ => json!(0),
        };
        let mut contents = Self::new(source, data_type(dtype), fill);
        let was_packed = is_packed(source);
        contents.attributes.retain(|name, _| {
            let name = name.as_str();
            !(ENCODING_ATTRIBUTES.contains(&name) || was_packed && PACKED_RANGES.contains(&name))
        });
        // Times stay CF numbers, which readers without NumPy's types can open too.
        let units = match dtype {
            DataType::DateTime(_) if !stored.is_time() => {
                json!({"units": "nanoseconds since 1970-01-01", "calendar": "proleptic_gregorian"})
            }
            DataType::TimeDelta(_) if !stored.is_time() => json!({"units": "nanoseconds", "dtype": "timedelta64[ns]"}),
            _ => return contents,
        };
        contents.attributes.extend(object(units));
        Self { data_type: json!("int64"), ..contents }
    }

    /// Keeps missing data missing. In Zarr v2 xarray marks it by the fill value, but in v3 only by `_FillValue`.
    fn keep_missing_value(&mut self, source: &ArrayMetadata, fill: Number, dtype: DataType) {
        let has = |name: &str| source.attributes.get(name).is_some_and(|value| !value.is_null());
        let is_stated = source.document.get("fill_value").is_some_and(|fill| !fill.is_null());
        let follows_cf = cf::ATTRIBUTES.into_iter().any(has);
        let is_marker = has("_ARRAY_DIMENSIONS") || (follows_cf && !has("_FillValue") && fill.float() != 0.0);
        // NaN needs no marking, except that it decides the type to which packed floats are decoded.
        let matters = !fill.float().is_nan() || is_packed(source);
        let declared = source.attributes.get("_FillValue");
        let marker = if is_stated && is_marker && matters {
            if let Some(other) = declared.filter(|it| document::float(it).is_some_and(|it| it != fill.float())) {
                self.attributes.entry("missing_value").or_insert(other.clone());
            }
            self.attributes.insert("_FillValue".into(), self.fill_value.clone());
            Some(fill.float())
        } else {
            declared.and_then(document::float)
        };
        if let Some(marker) = marker.filter(|_| dtype.is_float()) {
            // This is the only spelling of a float that xarray accepts in v3.
            let encoded = base64::engine::general_purpose::STANDARD.encode(marker.to_le_bytes());
            self.attributes.insert("_FillValue".into(), encoded.into());
        }
    }

    /// Makes the document of an array whose objects are the cells of `grid`.
    pub fn document(&self, grid: &Grid, codecs: Value) -> Object {
        let mut document = object(json!({
            "zarr_format": 3,
            "node_type": "array",
            "shape": grid.shape,
            "data_type": self.data_type,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": grid.cell}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": self.fill_value,
            "codecs": codecs,
            "attributes": self.attributes,
        }));
        if self.dimensions.iter().any(Option::is_some) {
            document.insert("dimension_names".into(), json!(self.dimensions));
        }
        document
    }

    /// Makes the document of a sharded array of numbers. A scalar has a plain chunk, as other writers give it.
    pub fn sharded_document(&self, sharding: &Sharding, compressor: Option<Value>) -> Object {
        let endian = if cfg!(target_endian = "big") { "big" } else { "little" };
        let codecs: Value = [bytes_codec(endian)].into_iter().chain(compressor).collect();
        if sharding.chunk.is_empty() {
            return self.document(&sharding.shards, codecs);
        }
        let configuration = json!({
            "chunk_shape": sharding.chunk,
            "codecs": codecs,
            "index_codecs": [bytes_codec("little"), {"name": "crc32c"}],
            "index_location": "end",
        });
        self.document(&sharding.shards, json!([{"name": "sharding_indexed", "configuration": configuration}]))
    }
}

/// Makes the document of a group.
pub fn group(attributes: &Object) -> Object {
    object(json!({"zarr_format": 3, "node_type": "group", "attributes": attributes}))
}

/// Adds the documents of a group's descendants to its own, so that it opens with one request and without a listing.
pub fn consolidate<'a>(root: &mut Object, descendants: impl Iterator<Item = (&'a str, &'a Object)>) {
    let metadata: Object = descendants.map(|(path, document)| (path.to_owned(), document.clone().into())).collect();
    let consolidated = json!({"kind": "inline", "must_understand": false, "metadata": metadata});
    root.insert("consolidated_metadata".into(), consolidated);
}

/// Returns the codec that compresses elements of this size, if there is one.
pub fn compressor(compression: Compression, shuffle: Shuffle, element_bytes: usize) -> Option<Value> {
    // A GPU decodes each stream of a Blosc block on its own, and wants many. For LZ4, Blosc takes the block size as
    // that of a stream, and makes one stream for each byte of an element.
    let (name, level, block_bytes) = match compression {
        Compression::Lz4 => ("lz4", 5, 32 << 10),
        Compression::Zstd => ("zstd", 1, 64 << 10),
        Compression::None => return None,
    };
    let shuffle = match shuffle {
        Shuffle::Bit => "bitshuffle",
        Shuffle::Byte if element_bytes > 1 => "shuffle",
        Shuffle::Byte | Shuffle::None => "noshuffle",
    };
    let configuration = json!({"cname": name, "clevel": level, "shuffle": shuffle, "typesize": element_bytes, "blocksize": block_bytes});
    Some(json!({"name": "blosc", "configuration": configuration}))
}

/// Returns the codec that stores elements one after another in this byte order.
pub fn bytes_codec(endian: &str) -> Value {
    json!({"name": "bytes", "configuration": {"endian": endian}})
}

fn data_type(dtype: DataType) -> Value {
    let (name, unit) = match dtype {
        DataType::DateTime(unit) => ("numpy.datetime64", unit),
        DataType::TimeDelta(unit) => ("numpy.timedelta64", unit),
        _ => return dtype.to_string().into(),
    };
    json!({"name": name, "configuration": {"unit": unit.base(), "scale_factor": unit.multiple()}})
}

fn fill_value(dtype: DataType, fill: &[u8]) -> Result<Value> {
    let spelled = zarrs_type(dtype).metadata_fill_value(&FillValue::new(fill.to_vec()));
    spelled.map(|fill| json!(fill)).map_err(|cause| error!(Internal, "its fill value cannot be written: {cause}"))
}

fn is_packed(array: &ArrayMetadata) -> bool {
    ["scale_factor", "add_offset"].iter().any(|name| array.attributes.contains_key(*name))
}

fn object(literal: Value) -> Object {
    if let Value::Object(object) = literal { object } else { unreachable!("the literal is an object") }
}
