//! Copies an array of text, such as the names of stations or genes, which no tensor can hold.
//!
//! Such arrays are small beside the numbers that they label. They are written as plain chunks of the same type, and
//! written again by a run that resumes.

use std::ops::Range;

use base64::Engine as _;
use serde_json::{Value, json};

use super::{
    documents::{self, Contents},
    encode::ChunkCompressor,
    grid::{Bounds, Grid, elements, lengths, positions},
    options::Compression,
    shapes,
    target::{Target, write_file},
};
use crate::{
    Dim, Join, Missing, cpu,
    error::{Result, error},
    io::{OpenHint, Opened, location::Location},
    limits,
    reader::{StoredNode, engine::Engine},
    runtime::interrupted,
    zarr::{
        blosc::Shuffle,
        document::Object,
        metadata::{ArrayMetadata, Node},
        text::{Text, TextEncoding},
    },
};

/// Small chunks of the source are joined until they hold this many texts.
const CHUNK_TEXTS: u64 = 1 << 16;

/// The sizes of buffer in which a chunk is tried, since its decoded size is not in the metadata.
const BUFFER_BYTES: [usize; 3] = [limits::TEXT_BYTES, 256 << 20, 2 << 30];

/// An array of text in one store.
struct StoredTexts {
    location: Location,
    text: Text,
    /// The text that an absent chunk holds.
    fill: Vec<u8>,
}

/// The plan for one array of text.
pub struct TextCopy {
    /// The array in each store.
    sources: Vec<StoredTexts>,
    /// The axis along which the stores are joined. Without one, they must all hold the same texts.
    pub joined_axis: Option<usize>,
    pub grid: Grid,
    encoding: TextEncoding,
    compressor: Option<Value>,
    pub document: Object,
}

impl TextCopy {
    /// Plans the copy of the array called `name`, or returns `None` if it holds no text that can be decoded.
    pub fn new(
        name: &str,
        stored: &[StoredNode],
        dim: Option<&Dim>,
        join: Join,
        compression: Compression,
    ) -> Result<Option<Self>> {
        let Some(first) = stored[0].array() else { return Ok(None) };
        let joined_axis = dim.and_then(|dim| dim.find(&first.dimensions));
        // Opening the stores has compared their coordinates, or aligned them with the first store's.
        let first_stands_for_all = join == Join::Override || first.dimensions == [Some(name.to_owned())];
        let used = if joined_axis.is_none() && first_stands_for_all { &stored[..1] } else { stored };
        let sources = used.iter().map(|node| StoredTexts::new(node.location.clone(), node.array()?));
        let Some(sources) = sources.collect::<Option<Vec<_>>>() else { return Ok(None) };

        let mut shape = first.shape.clone();
        let mut encoding = sources[0].text.encoding;
        for other in &sources[1..] {
            let own = &other.text.layout.shape;
            let fits = |axis| Some(axis) == joined_axis || own[axis] == shape[axis];
            let common = common_encoding(encoding, other.text.encoding);
            let Some(common) = common.filter(|_| own.len() == shape.len() && (0..own.len()).all(fits)) else {
                let cause = error!(Metadata, "its shape or its type differs from that of {}", sources[0].location);
                return Err(other.location.with_location(cause));
            };
            encoding = common;
            joined_axis.into_iter().for_each(|axis| shape[axis] = shape[axis].saturating_add(own[axis]));
        }
        let source_chunk = sources[0].text.layout.chunk_shape();
        let cell = source_chunk.iter().zip(&shape).map(|(chunk, length)| *chunk.min(length).max(&1)).collect();
        let grid = Grid { cell: shapes::grown(cell, &shape, CHUNK_TEXTS), shape };

        let fixed = |name, bytes| json!({"name": name, "configuration": {"length_bytes": bytes}});
        let (data_type, serializer) = match encoding {
            TextEncoding::Utf8 | TextEncoding::Json => {
                (json!("string"), json!({"name": "vlen-utf8", "configuration": {}}))
            }
            TextEncoding::Bytes => (json!("variable_length_bytes"), json!({"name": "vlen-bytes", "configuration": {}})),
            TextEncoding::PaddedBytes(width) => (fixed("null_terminated_bytes", width), json!({"name": "bytes"})),
            TextEncoding::PaddedUtf32(width) => (fixed("fixed_length_utf32", width), documents::bytes_codec("little")),
        };
        let compressor = documents::compressor(compression, Shuffle::None, 1);
        let codecs = [serializer].into_iter().chain(compressor.clone()).collect();
        let document = Contents::new(first, data_type, json!("")).document(&grid, codecs);
        Ok(Some(Self { sources, joined_axis, grid, encoding, compressor, document }))
    }

    /// Writes the chunks into `folder` of the work folder, reads each back, and returns their stored size.
    pub fn write(&self, engine: &Engine, target: &Target, work: &Location, folder: &str) -> Result<u64> {
        let compressor = ChunkCompressor::new(self.compressor.as_ref())?;
        let written = match Node::from_v3(self.document.clone())? {
            Node::Array(metadata) => StoredTexts::new(work.child(folder), &metadata),
            Node::Group { .. } => None,
        };
        let written = written.ok_or_else(|| error!(Internal, "the texts in {folder} cannot be read back"))?;
        let mut stored_bytes = 0;
        for number in 0..self.grid.count() {
            interrupted()?;
            let bounds = self.grid.bounds(number);
            let texts = self.read(engine, &bounds)?;
            let stored = compressor.compress(&self.serialize(&texts, &bounds))?;
            let key = format!("{folder}/{}", self.grid.key(number));
            write_file(&target.work_folder.join(&key), &stored).map_err(|it| target.with_location(it.into(), &key))?;
            if written.read(engine, &bounds)? != texts {
                return Err(
                    target.with_location(error!(Corrupt, "it reads back as other texts than were written"), &key)
                );
            }
            stored_bytes += stored.len() as u64;
        }
        Ok(stored_bytes)
    }

    /// Reads a box of the joined array, in C order.
    fn read(&self, engine: &Engine, bounds: &Bounds) -> Result<Vec<Vec<u8>>> {
        let Some(axis) = self.joined_axis else {
            let texts = self.sources[0].read(engine, bounds)?;
            for other in &self.sources[1..] {
                if other.read(engine, bounds)? != texts {
                    return Err(other.location.with_location(error!(
                        Metadata,
                        "it lacks the joined dimension, and differs from {}; exclude it, or use join=\"override\"",
                        self.sources[0].location
                    )));
                }
            }
            return Ok(texts);
        };
        let mut texts = vec![Vec::new(); elements(&lengths(bounds)) as usize];
        let mut start = 0;
        for source in &self.sources {
            let end = start + source.text.layout.shape[axis];
            let mut shared = bounds.clone();
            shared[axis] = overlap(&bounds[axis], &(start..end));
            if !shared[axis].is_empty() {
                let mut own = shared.clone();
                own[axis] = shared[axis].start - start..shared[axis].end - start;
                for (position, text) in positions(&shared).zip(source.read(engine, &own)?) {
                    texts[offset(&position, bounds, 0..bounds.len())] = text;
                }
            }
            start = end;
        }
        Ok(texts)
    }

    /// Lays out the texts of a box as one chunk, which is padded with empty texts at the array's edge.
    fn serialize(&self, texts: &[Vec<u8>], bounds: &Bounds) -> Vec<u8> {
        let cell: Bounds = bounds.iter().zip(&self.grid.cell).map(|(it, length)| it.start..it.start + length).collect();
        let mut padded = vec![&[][..]; elements(&self.grid.cell) as usize];
        for (position, text) in positions(bounds).zip(texts) {
            padded[offset(&position, &cell, 0..cell.len())] = text;
        }
        let mut chunk = Vec::new();
        for (number, text) in padded.iter().enumerate() {
            match self.encoding {
                TextEncoding::PaddedBytes(width) => {
                    chunk.extend(*text);
                    chunk.resize((number + 1) * width, 0);
                }
                TextEncoding::PaddedUtf32(width) => {
                    chunk.extend(String::from_utf8_lossy(text).chars().flat_map(|it| u32::from(it).to_le_bytes()));
                    chunk.resize((number + 1) * width, 0);
                }
                TextEncoding::Utf8 | TextEncoding::Bytes | TextEncoding::Json => {
                    if number == 0 {
                        chunk.extend((padded.len() as u32).to_le_bytes());
                    }
                    chunk.extend((text.len() as u32).to_le_bytes());
                    chunk.extend(*text);
                }
            }
        }
        chunk
    }
}

impl StoredTexts {
    fn new(location: Location, metadata: &ArrayMetadata) -> Option<Self> {
        let text = Text::of_any_rank(metadata)?;
        let fill = metadata.document.get("fill_value").and_then(Value::as_str).unwrap_or_default();
        let in_base64 =
            base64::engine::general_purpose::STANDARD.decode(fill).ok().filter(|_| holds_bytes(text.encoding));
        Some(Self { location, text, fill: in_base64.unwrap_or_else(|| fill.into()) })
    }

    /// Reads a box that is not empty, in C order.
    fn read(&self, engine: &Engine, bounds: &Bounds) -> Result<Vec<Vec<u8>>> {
        let layout = &self.text.layout;
        let axes = || layout.grid.iter().enumerate();
        let cell_of = |axis: usize, index| layout.grid[axis].locate(index);
        let mut texts = vec![self.fill.clone(); elements(&lengths(bounds)) as usize];
        // Each chunk that the box touches is named by one index within it along each axis.
        let starts_along = |(axis, range): (usize, &Range<u64>)| -> Vec<u64> {
            let next = |&index: &u64| Some(cell_of(axis, index).1.end).filter(|&next| next < range.end);
            std::iter::successors(Some(range.start), next).collect()
        };
        let starts: Vec<_> = bounds.iter().enumerate().map(starts_along).collect();
        for choice in positions(&starts.iter().map(|starts| 0..starts.len() as u64).collect::<Bounds>()) {
            let (cell, chunk): (Vec<u64>, Bounds) =
                axes().map(|(axis, cells)| cells.locate(starts[axis][choice[axis] as usize])).unzip();
            let Some(mut decoded) = self.read_chunk(engine, &cell, elements(&lengths(&chunk)) as usize)? else {
                if engine.settings.missing == Missing::Error {
                    return Err(self.location.with_location(error!(NotFound, "its chunk {cell:?} is absent")));
                }
                continue;
            };
            let shared: Bounds = bounds.iter().zip(&chunk).map(|(a, b)| overlap(a, b)).collect();
            for position in positions(&shared) {
                let stored_at = offset(&position, &chunk, layout.codec.order.iter().copied());
                texts[offset(&position, bounds, 0..bounds.len())] = std::mem::take(&mut decoded[stored_at]);
            }
        }
        Ok(texts)
    }

    /// Reads and decodes the chunk at `cell` of the grid, which holds `count` texts, unless it is absent.
    fn read_chunk(&self, engine: &Engine, cell: &[u64], count: usize) -> Result<Option<Vec<Vec<u8>>>> {
        let layout = &self.text.layout;
        let addresses = || cell.iter().enumerate().map(|(axis, &cell)| layout.address(axis, cell));
        let object = addresses().map(|address| address.object).sum();
        let entry = addresses().map(|address| address.inner).sum();
        let key = self.location.key(&layout.key(object));
        let second_key = layout.second_key(object).map(|key| self.location.key(&key));
        let store = self.location.store.clone();
        let shard = layout.shards.first().cloned();
        let own_key = key.clone();
        let stored = engine.wait(async move {
            let open = |key| {
                Opened::new(&store, key, OpenHint { most_bytes: Some(limits::CHUNK_BYTES), ..OpenHint::default() })
            };
            let opened = match (open(own_key).await?, second_key) {
                (None, Some(key)) => open(key).await?,
                (opened, _) => opened,
            };
            let Some(opened) = opened else { return Ok(None) };
            let whole = 0..opened.len();
            let range = match shard {
                Some(level) => {
                    level.parse_index(&opened.read(level.index_range(&whole)?).await?, &whole)?.get(entry)?
                }
                None => Some(whole),
            };
            let Some(range) = range else { return Ok(None) };
            opened.read(range).await.map(Some)
        });
        let decode = |stored: &[u8]| {
            let mut attempts =
                BUFFER_BYTES.into_iter().map(|most| cpu::chunk::decode_unsized(self.text.chain, stored, most));
            let texts = attempts.find_map(Result::ok).and_then(|decoded| self.text.split(&decoded, count));
            texts.ok_or_else(|| error!(Corrupt, "it does not decode to {count} texts"))
        };
        let texts = stored.and_then(|stored| stored.map(|stored| decode(&stored)).transpose());
        texts.map_err(|error| error.at(self.location.store.name(), &key))
    }
}

fn holds_bytes(encoding: TextEncoding) -> bool {
    matches!(encoding, TextEncoding::Bytes | TextEncoding::PaddedBytes(_))
}

/// Returns an encoding that holds the texts of both, unless one is of characters and the other of bytes.
fn common_encoding(a: TextEncoding, b: TextEncoding) -> Option<TextEncoding> {
    (holds_bytes(a) == holds_bytes(b)).then(|| match (a, b) {
        (TextEncoding::PaddedBytes(a), TextEncoding::PaddedBytes(b)) => TextEncoding::PaddedBytes(a.max(b)),
        (TextEncoding::PaddedUtf32(a), TextEncoding::PaddedUtf32(b)) => TextEncoding::PaddedUtf32(a.max(b)),
        _ if holds_bytes(a) => TextEncoding::Bytes,
        _ => TextEncoding::Utf8,
    })
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// Returns the number of the element at `position` in a box whose axes are laid out in `order`, slowest first.
fn offset(position: &[u64], bounds: &Bounds, order: impl Iterator<Item = usize>) -> usize {
    let along = |offset, axis: usize| {
        let Range { start, end } = bounds[axis];
        offset * (end - start) + position[axis] - start
    };
    order.fold(0, along) as usize
}
