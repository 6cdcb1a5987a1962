//! Reads a reference set in Parquet, one record at a time as its chunks are wanted.
//!
//! The set is a folder. Its `.zmetadata` holds all metadata and `record_size`. Chunk n of an array, counted in C order,
//! is row `n % record_size` of the file `refs.<n / record_size>.parq` in the array's folder.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use parquet::{
    column::reader::{ColumnReader, ColumnReaderImpl},
    data_type::{ByteArray, DataType},
    errors::ParquetError,
    file::reader::{FileReader, RowGroupReader, SerializedFileReader},
};
use serde_json::Value;

use super::{
    super::{
        access::Access,
        index::{Index, Reference, find_chunk, folders_of},
        lazy::LazyParts,
        scope::Scope,
        store::{ReferenceStore, read_index_file},
        table::{Entry, Pool, PoolBuilder, c_order_number},
    },
    values::inline_entry,
};
use crate::{
    error::{Error, Result, bail, error},
    io::{Store, location::Location},
    limits,
    runtime::blocking,
    zarr::document,
};

const METADATA: &str = ".zmetadata";

/// Opens the set at `location`, whose URL or path is `source`. Gives `None` if there is no such set.
pub async fn open(location: &Location, source: &str, access: &Arc<Access>) -> Result<Option<Arc<dyn Store>>> {
    let Some(metadata) = read_metadata(location).await? else { return Ok(None) };
    let home = location.clone();
    let index = blocking(move || ParquetIndex::new(home, metadata)).await?;
    let Some(index) = index.map_err(|error| error.at(&location.to_string(), METADATA))? else { return Ok(None) };
    let scope = Scope::of_stored(access, source, "")?;
    Ok(Some(ReferenceStore::shared(location.to_string(), Arc::new(index), scope, Some(location.store.clone()))))
}

async fn read_metadata(location: &Location) -> Result<Option<Bytes>> {
    read_index_file(&location.store, &location.key(METADATA), limits::METADATA_BYTES).await
}

struct ParquetIndex {
    location: Location,
    /// The `.zmetadata` as it was when the set was opened.
    metadata: Bytes,
    record_size: u64,
    documents: BTreeMap<String, Bytes>,
    /// Each array's prefix, with that prefix again and the array's count of chunks along each axis.
    arrays: BTreeMap<String, (String, Vec<u64>)>,
    /// The records by their key. One whose file is absent is `None`, and so are all its chunks.
    records: LazyParts<String, Option<Record>>,
}

impl ParquetIndex {
    fn new(location: Location, metadata: Bytes) -> Result<Option<Self>> {
        let content = document::parse(&metadata)?;
        let Some(record_size) = content.get("record_size") else { return Ok(None) };
        let record_size = document::whole(record_size).filter(|&size| size > 0);
        let Some((record_size, listed)) = record_size.zip(content.get("metadata").and_then(Value::as_object)) else {
            bail!(Metadata, "a Parquet reference set needs a \"record_size\" above 0 and an object of \"metadata\"");
        };
        let mut documents = BTreeMap::new();
        let mut arrays = BTreeMap::new();
        for (key, value) in listed {
            let text = match value {
                Value::Object(object) => document::python_text(object),
                other => other.as_str().map_or_else(|| other.to_string(), str::to_owned),
            };
            // An array whose grid is unreadable fails with its own error when it is opened.
            if let Some((prefix, shape)) = key.strip_suffix(".zarray").and_then(|it| Some((it, grid_shape(&text)?))) {
                arrays.insert(prefix.to_owned(), (prefix.to_owned(), shape));
            }
            documents.insert(key.clone(), text.into());
        }
        Ok(Some(Self { location, metadata, record_size, documents, arrays, records: LazyParts::new() }))
    }

    async fn read_record(&self, key: &str) -> Result<(Option<Record>, usize)> {
        let file = read_index_file(&self.location.store, key, limits::REFERENCE_FILE_BYTES).await?;
        // The rows of a rewritten set may be those of other chunks, and a vanished set would read as fill values.
        if read_metadata(&self.location).await?.as_ref() != Some(&self.metadata) {
            bail!(Metadata, "the reference set has changed or vanished since it was opened; open it again");
        }
        let Some(file) = file else { return Ok((None, 0)) };
        // The Parquet library panics on some damaged files.
        let parsed = blocking(move || Record::parse(file)).await.unwrap_or_else(|panic| Err(unreadable(&panic)));
        let (record, bytes) = parsed.map_err(|error| error.at(self.location.store.name(), key))?;
        Ok((Some(record), bytes))
    }
}

/// The count of chunks along each axis of the array that a `.zarray` describes. A scalar has one chunk, named `0`.
fn grid_shape(zarray: &str) -> Option<Vec<u64>> {
    let zarray = document::parse(zarray.as_bytes()).ok()?;
    let shape = document::whole_numbers(&zarray, "shape").ok()?;
    let chunks = document::whole_numbers(&zarray, "chunks").ok()?;
    let counts = shape.iter().zip(&chunks).map(|(length, &chunk)| length.div_ceil(chunk.max(1)));
    Some(if shape.is_empty() { vec![1] } else { counts.collect() })
}

impl Index for ParquetIndex {
    fn find<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<Option<Reference>>> {
        async move {
            if let Some(document) = self.documents.get(key) {
                return Ok(Some(Reference::Inline(document.clone())));
            }
            let Some(((prefix, shape), position)) = find_chunk(&self.arrays, key) else { return Ok(None) };
            let Some(number) = c_order_number(&position, shape) else { return Ok(None) };
            if prefix.split('/').any(|name| name == "..") || prefix.starts_with('/') {
                bail!(Metadata, "the array's name leads out of the reference set");
            }
            let file = self.location.key(&format!("{prefix}refs.{}.parq", number / self.record_size));
            let record = self.records.get_or_load(file.clone(), || self.read_record(&file)).await?;
            let Some(Record { pool, entries }) = &*record else { return Ok(None) };
            let row = number % self.record_size;
            let entry = entries.get(row as usize).ok_or_else(|| error!(Corrupt, "{file} has no row {row}"))?;
            Ok(pool.reference(*entry))
        }
        .boxed()
    }

    fn folders(&self, prefix: &str) -> Vec<String> {
        folders_of(&self.documents, prefix)
    }
}

/// The references of one Parquet file, by row.
struct Record {
    pool: Pool,
    entries: Vec<Entry>,
}

impl Record {
    /// Gives the record, and its size in bytes.
    fn parse(file: Bytes) -> Result<(Self, usize)> {
        let reader = SerializedFileReader::new(file)?;
        let mut pool = PoolBuilder::default();
        let mut entries = Vec::new();
        for group in 0..reader.num_row_groups() {
            let group = reader.get_row_group(group)?;
            let rows = group.metadata().num_rows() as u64;
            if rows.saturating_add(entries.len() as u64) > limits::RECORD_ROWS {
                bail!(Limit, "it has more than the limit of {} rows", limits::RECORD_ROWS);
            }
            pool.charge(rows as usize * size_of::<Entry>())?;
            let places = byte_column(&*group, "path")?.into_iter().zip(byte_column(&*group, "raw")?);
            let ranges = count_column(&*group, "offset")?.into_iter().zip(count_column(&*group, "size")?);
            for ((path, raw), range) in places.zip(ranges) {
                entries.push(match (raw, path, range) {
                    (Some(raw), ..) => inline_entry(raw.data(), &mut pool)?,
                    (None, None, _) => Entry::ABSENT,
                    (None, Some(path), (Some(0), Some(0))) => Entry::whole(pool.url(path.as_utf8()?)?),
                    (None, Some(path), (Some(offset @ 0..), Some(len @ 0..))) => {
                        Entry::range(pool.url(path.as_utf8()?)?, offset as u64, len as u64)?
                    }
                    _ => bail!(Corrupt, "row {} has a path, but no valid offset and size", entries.len()),
                });
            }
        }
        let (pool, bytes) = pool.finish();
        Ok((Self { pool, entries }, bytes))
    }
}

/// A column of text or bytes. It may be absent, and one that is all null may have any type.
fn byte_column(group: &dyn RowGroupReader, name: &str) -> Result<Vec<Option<ByteArray>>> {
    match column(group, name)? {
        Some(ColumnReader::ByteArrayColumnReader(reader)) => read_column(group, reader),
        Some(ColumnReader::DoubleColumnReader(reader)) => all_null(name, read_column(group, reader)?),
        _ => all_null(name, count_column(group, name)?),
    }
}

fn all_null<T>(name: &str, values: Vec<Option<T>>) -> Result<Vec<Option<ByteArray>>> {
    let as_null = |value: Option<T>| value.is_none().then_some(None);
    values.into_iter().map(as_null).collect::<Option<_>>().ok_or_else(|| wrong_type(name))
}

/// A column of integers, which may be absent.
fn count_column(group: &dyn RowGroupReader, name: &str) -> Result<Vec<Option<i64>>> {
    match column(group, name)? {
        Some(ColumnReader::Int64ColumnReader(reader)) => read_column(group, reader),
        Some(ColumnReader::Int32ColumnReader(reader)) => {
            Ok(read_column(group, reader)?.into_iter().map(|value| value.map(i64::from)).collect())
        }
        Some(_) => Err(wrong_type(name)),
        None => Ok(vec![None; group.metadata().num_rows() as usize]),
    }
}

fn column(group: &dyn RowGroupReader, name: &str) -> Result<Option<ColumnReader>> {
    let number = group.metadata().columns().iter().position(|column| column.column_path().string() == name);
    Ok(number.map(|number| group.get_column_reader(number)).transpose()?)
}

/// The value of each row of a column, or `None` where it is null.
fn read_column<T: DataType>(group: &dyn RowGroupReader, mut reader: ColumnReaderImpl<T>) -> Result<Vec<Option<T::T>>> {
    let rows = group.metadata().num_rows() as usize;
    let mut levels = Vec::new();
    let mut values = Vec::new();
    let (count, ..) = reader.read_records(rows, Some(&mut levels), None, &mut values)?;
    if count != rows {
        bail!(Corrupt, "a column has {count} of its {rows} rows");
    }
    // A column that cannot be null has no definition levels.
    let mut values = values.into_iter();
    Ok((0..rows).map(|row| if levels.get(row) == Some(&0) { None } else { values.next() }).collect())
}

fn wrong_type(name: &str) -> Error {
    error!(Metadata, "its column {name:?} has another type than kerchunk writes")
}

fn unreadable(cause: &dyn std::fmt::Display) -> Error {
    error!(Corrupt, "it is not a readable Parquet file: {cause}")
}

#[doc(hidden)]
impl From<ParquetError> for Error {
    fn from(cause: ParquetError) -> Self {
        unreadable(&cause)
    }
}
