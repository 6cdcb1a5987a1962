//! Presents AnnData's sparse matrices and categorical columns, which are stored as groups, as arrays.
//!
//! A CSR matrix becomes an array of its dense shape, which has labels and is joined like any other but has no chunks of
//! its own: its rows are read through [`Array::sparse_parts`]. A categorical becomes the array of its codes.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde_json::{Value, json};

use super::{
    Array, Dataset, Label, Node,
    array::Encoded,
    coordinate::Coordinate,
    hierarchy::StoredNode,
    join::{Joined, array_metadata},
    labels,
    sparse::CsrMatrix,
    surroundings::{in_each, with_parents},
};
use crate::{
    DataType, Device, Join,
    cpu::ColumnMap,
    error::{Result, bail, error},
    fetch::Provenance,
    io::{MemoryObject, Object, OpenHint, Store, location::Location},
    limits,
    zarr::{document, metadata},
};

/// The rows that are decoded together span about this many chunks of `data`. Those at their two ends are decoded for
/// their neighbours again, which adds an eighth. Large chunks are gathered only up to [`TILE_ENTRIES`], but two at
/// least.
const CHUNKS_PER_TILE: u64 = 8;
const TILE_ENTRIES: u64 = 8 << 20;

/// Codes that were translated are kept in chunks of this many.
const CODES_PER_CHUNK: usize = 1 << 16;

impl Dataset {
    /// Returns the array at `path`, which may also be a CSR matrix or a categorical of AnnData.
    pub(crate) fn variable(&self, path: &str) -> Result<Array> {
        self.get(path)?.into_variable()
    }

    /// Returns whether this group stands for one array.
    pub(crate) fn is_variable(&self) -> bool {
        matches!(encoding_type(&self.groups[0]), Some("csr_matrix" | "csc_matrix" | "categorical"))
    }

    /// Returns the array `name` in each store's group.
    fn members(&self, groups: &[StoredNode], name: &'static str) -> Result<Vec<StoredNode>> {
        in_each(&self.engine, groups, move |group| async move {
            let lacking = || group.location.with_location(error!(Metadata, "it lacks the array {name:?}"));
            labels::find_column(&group, name).await?.filter(|found| found.array().is_some()).ok_or_else(lacking)
        })
    }

    fn joined(&self, arrays: Vec<StoredNode>) -> Result<Array> {
        let array = Array::new(self.engine.clone(), arrays, None, self.dim.as_ref(), self.close_flag.child())?;
        if self.groups.len() > 1 && (array.joined.axis != 0 || array.joined.parts.len() == 1) {
            return Err(
                self.with_location(error!(InvalidArgument, "its stores can be joined only by rows, with dim=0"))
            );
        }
        Ok(array)
    }

    /// Reads the `indptr` of the matrix in each store.
    fn sparse_matrix(&self, groups: &[StoredNode]) -> Result<Array> {
        let [indptr, indices, data] = ["indptr", "indices", "data"].map(|name| self.members(groups, name));
        let members: Vec<[StoredNode; 3]> =
            indptr?.into_iter().zip(indices?).zip(data?).map(|((a, b), c)| [a, b, c]).collect();
        let mut shapes = Vec::new();
        let mut dense = Vec::new();
        for (group, [.., data]) in groups.iter().zip(&members) {
            let shape = matrix_shape(group).map_err(|error| group.location.with_location(error))?;
            let data = Joined::alone(&self.engine, data, Arc::default())?;
            let chunk = data.parts[0].source.layout.chunk_shape().first().copied().unwrap_or(1);
            let tile = chunk.saturating_mul(CHUNKS_PER_TILE).min(TILE_ENTRIES).max(2 * chunk);
            let entries = data.metadata.shape.first().copied().unwrap_or(0).max(1);
            let rows = (shape[0] as f64 * (tile as f64 / entries as f64).min(1.0)) as u64;
            // The dense chunk only says which rows go together, but must pass the limit on a chunk's size.
            let codecs = json!([{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "zstd"}]);
            let document = array_document(&shape, &[rows.clamp(1, 1 << 24), 1], data.dtype, codecs);
            let metadata::Node::Array(array) = parse(&document)? else { unreachable!("the document is an array's") };
            dense.push(group.clone().described_as(array));
            shapes.push(shape);
        }
        let array = self.joined(dense)?;
        let open = |(members, shape)| CsrMatrix::open(&self.engine, members, shape, &array.joined.counters);
        let parts = members.iter().zip(shapes).map(open).collect::<Result<_>>()?;
        Ok(Array { encoded: Some(Arc::new(Encoded::Sparse(parts))), ..array })
    }

    /// Returns the codes of a categorical. Where the stores' categories differ, all codes are read and translated to
    /// their union.
    fn categorical(&self, groups: &[StoredNode]) -> Result<Array> {
        let mut codes = self.members(groups, "codes")?;
        let lists = self.members(groups, "categories")?;
        let lists = if self.engine.settings.join == Join::Override { &lists[..1] } else { &lists[..] };
        let read = |list| Coordinate::read_arrays(&self.engine, list).map(|mut read| read.swap_remove(0).labels);
        let mut lists = lists.chunks(1).map(read).collect::<Result<Vec<_>>>()?;
        let categories = if lists.iter().all(|list| *list == lists[0]) {
            lists.swap_remove(0)
        } else {
            let mut union = Vec::new();
            let mut known = HashMap::new();
            for label in lists.iter().flatten() {
                known.entry(label.key()).or_insert_with(|| {
                    union.push(label.clone());
                    union.len() as i32 - 1
                });
            }
            for (codes, list) in codes.iter_mut().zip(&lists) {
                let translation: Vec<i32> = list.iter().map(|label| known[&label.key()]).collect();
                let translated = self.translated(codes, &translation, union.len());
                *codes = translated.map_err(|error| codes.location.with_location(error))?;
            }
            union
        };
        Ok(Array { encoded: Some(Arc::new(Encoded::Categorical(categories))), ..self.joined(codes)? })
    }

    /// Reads a store's codes, and gives an array in memory that holds their `translation` into so many `categories`.
    fn translated(&self, codes: &StoredNode, translation: &[i32], categories: usize) -> Result<StoredNode> {
        let shape = &array_metadata(codes)?.shape;
        if shape.len() != 1 || shape[0] > limits::ANNDATA_ROWS {
            bail!(Limit, "its shape is {shape:?}, and codes are a list of at most {}", limits::ANNDATA_ROWS);
        }
        let array = Array::new(self.engine.clone(), vec![codes.clone()], None, None, self.close_flag.child())?;
        let stored = array.select(..).device(Device::Cpu).dtype(DataType::Int64).read()?;
        // As in pandas, codes have the narrowest type that holds them.
        let dtype = match categories {
            ..127 => DataType::Int8,
            127..32_767 => DataType::Int16,
            _ => DataType::Int32,
        };
        let codecs = json!([{"name": "bytes", "configuration": {"endian": "little"}}]);
        let chunk_len = CODES_PER_CHUNK.min(shape[0] as usize).max(1);
        let document = array_document(shape, &[chunk_len as u64], dtype, codecs);
        let mut objects = HashMap::from([(codes.location.key("zarr.json"), Bytes::from(document.clone()))]);
        for (number, chunk) in stored.as_slice::<i64>()?.chunks(chunk_len).enumerate() {
            let mut bytes = Vec::with_capacity(chunk_len * dtype.size());
            for &code in chunk {
                let translated = if code == -1 { Some(&-1) } else { translation.get(code as usize) };
                let Some(translated) = translated else {
                    bail!(Corrupt, "it holds the code {code}, but there are {} categories", translation.len());
                };
                bytes.extend_from_slice(&translated.to_le_bytes()[..dtype.size()]);
            }
            bytes.resize(chunk_len * dtype.size(), 0);
            objects.insert(codes.location.key(&format!("c/{number}")), bytes.into());
        }
        let store = Arc::new(TranslatedCodes { name: codes.location.store.name().into(), objects });
        Ok(StoredNode::new(Location { store, ..codes.location.clone() }, parse(&document)?, Provenance::Copy))
    }
}

impl Node {
    /// Returns the array that this is, or that this group of AnnData stands for.
    pub(crate) fn into_variable(self) -> Result<Array> {
        let dataset = match self {
            Self::Dataset(dataset) if dataset.is_variable() => dataset,
            other => return other.into_array(),
        };
        let groups = with_parents(&dataset.engine, dataset.groups.to_vec())?;
        let expected = encoding_type(&groups[0]);
        for group in &groups {
            let cause = match encoding_type(group) {
                Some("csc_matrix") => error!(
                    Unsupported,
                    "it is a CSC matrix (csc_matrix), which scatters each row over the whole store; write it as CSR, \
                     as by `adata.X = adata.X.tocsr()`"
                ),
                own if own != expected => {
                    error!(Metadata, "its encoding is {own:?}, and the first store's is {expected:?}")
                }
                _ => continue,
            };
            return Err(group.location.with_location(cause));
        }
        if expected == Some("categorical") { dataset.categorical(&groups) } else { dataset.sparse_matrix(&groups) }
    }
}

impl Array {
    /// Returns the map that takes these columns of a sparse matrix from one of its joined stores. They count as in the
    /// first.
    pub(crate) fn sparse_columns(&self, store: usize, columns: &[u64]) -> Result<Option<ColumnMap>> {
        let own = self.joined.alignments.iter().try_fold(columns.to_vec(), |own, it| it.positions_in(store, &own))?;
        Ok(ColumnMap::new(&own, self.sparse_parts()[store].width.into()))
    }

    /// Returns what the codes stand for, if this is a categorical of AnnData. For a plain array of codes, the list is
    /// read now.
    pub(crate) fn categories(&self) -> Result<Option<Vec<Label>>> {
        if let Some(Encoded::Categorical(categories)) = self.encoded.as_deref() {
            return Ok(Some(categories.clone()));
        }
        let first = with_parents(&self.engine, self.copies.stored[..1].to_vec())?.swap_remove(0);
        let Some(list) = self.engine.wait(labels::find_categories(first))? else { return Ok(None) };
        Ok(Some(Coordinate::read_arrays(&self.engine, &[list])?.swap_remove(0).labels))
    }
}

fn encoding_type(group: &StoredNode) -> Option<&str> {
    group.attributes().get("encoding-type")?.as_str()
}

fn matrix_shape(group: &StoredNode) -> Result<[u64; 2]> {
    let stated = group.attributes().get("shape").unwrap_or(&Value::Null);
    let Ok([rows, width]) = serde_json::from_value::<[u64; 2]>(stated.clone()) else {
        bail!(Metadata, "its attribute \"shape\" is {}, and not two lengths", document::excerpt(stated));
    };
    if rows > limits::ANNDATA_ROWS || width > limits::SPARSE_COLUMNS {
        let limit = [limits::ANNDATA_ROWS, limits::SPARSE_COLUMNS];
        bail!(Limit, "its shape is {:?}, and the limit for a sparse matrix is {limit:?}", [rows, width]);
    }
    Ok([rows, width])
}

/// Returns the `zarr.json` of an array that no store holds.
fn array_document(shape: &[u64], chunks: &[u64], dtype: DataType, codecs: Value) -> Vec<u8> {
    let fill_value = match dtype {
        DataType::Bool => json!(false),
        _ if dtype.is_complex() => json!([0, 0]),
        _ => json!(0),
    };
    let document = json!({
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype.to_string(),
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "chunk_key_encoding": {"name": "default"},
        "fill_value": fill_value,
        "codecs": codecs,
    });
    document.to_string().into_bytes()
}

fn parse(document: &[u8]) -> Result<metadata::Node> {
    metadata::Node::from_v3(document::parse(document)?)
}

/// One store's translated codes, in memory. It has the name of that store.
struct TranslatedCodes {
    name: String,
    objects: HashMap<String, Bytes>,
}

impl Store for TranslatedCodes {
    fn name(&self) -> &str {
        &self.name
    }

    fn open<'a>(&'a self, key: &'a str, _: OpenHint) -> BoxFuture<'a, Result<Option<Box<dyn Object>>>> {
        Box::pin(async move { Ok(self.objects.get(key).map(|bytes| Box::new(MemoryObject::new(bytes.clone())) as _)) })
    }
}
