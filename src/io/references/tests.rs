//! Runs the suite of store tests on each kind of reference store.

use std::{fs, path::Path, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::FutureExt;
use icechunk_format::{
    ChunkId, ChunkIndices, ManifestId, NodeId,
    format_constants::{FileTypeBin, ICECHUNK_FORMAT_MAGIC_BYTES, SpecVersionBin},
    manifest::{
        ChunkInfo, ChunkPayload, ChunkRef, Manifest, ManifestExtents, ManifestRef, VirtualChunkLocation,
        VirtualChunkRef,
    },
    snapshot::{ArrayShape, ManifestFileInfo, NodeData, NodeSnapshot, Snapshot},
};
use parquet::{
    data_type::{ByteArray, ByteArrayType, Int64Type},
    file::writer::SerializedFileWriter,
    schema::parser::parse_message_type,
};
use serde_json::json;
use tempfile::TempDir;

use super::{Access, Endpoint, icechunk, kerchunk, manifests::ManifestsBuilder};
use crate::{
    Io, Result,
    io::{
        Store, conformance,
        location::{self, Candidate},
        remote::{Remote, StorageOptions},
    },
    runtime::{JobHandle, ThreadQuota},
};

const TIMEOUT: Duration = Duration::from_secs(60);
const ZARRAY: &str = r#"{"shape":[3],"chunks":[1]}"#;

/// A folder with the file `data`, which references point into, and that file's URL and bytes.
fn container() -> (TempDir, String, Vec<u8>) {
    let folder = tempfile::tempdir().unwrap();
    let bytes: Vec<u8> = (0..300_000usize).map(|index| (index ^ index >> 8) as u8).collect();
    fs::write(folder.path().join("data"), &bytes).unwrap();
    let url = format!("file://{}/data", folder.path().display());
    (folder, url, bytes)
}

fn write(path: &Path, bytes: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

fn access() -> Arc<Access> {
    Arc::new(Access::new(Io::Auto, Arc::new(Remote::new(StorageOptions::default(), TIMEOUT)), &[]).unwrap())
}

/// The store that `open` makes of what is at `path`.
fn opened<F>(path: &Path, open: impl FnOnce(Candidate, String) -> F + Send + 'static) -> Arc<dyn Store>
where
    F: Future<Output = Result<Option<Arc<dyn Store>>>> + Send,
{
    let source = path.display().to_string();
    let work = async move {
        let found = location::expand(source.clone().into(), Io::Auto, access().remote_for_source(&source)).await;
        open(found?.remove(0), source).await
    };
    JobHandle::start(&ThreadQuota::new(None), TIMEOUT, work).wait().unwrap().unwrap()
}

#[test]
fn a_json_set_passes_the_suite() {
    let (folder, url, data) = container();
    let inline = format!("base64:{}", BASE64_STANDARD.encode(&data[..99]));
    let refs = json!({
        ".zgroup": "{}", "a/b/.zarray": ZARRAY, "a/b/0": ["{{u}}", 5, 200_000], "a/b/1": [url], "a/b/2": inline,
        "empty": [url, 7, 0],
    });
    let path = folder.path().join("refs.json");
    write(&path, json!({ "refs": refs, "version": 1, "templates": { "u": url } }).to_string().as_bytes());
    let store = opened(&path, async |it, source| kerchunk::open_json(&it.file.unwrap(), &source, &access()).await);
    let chunks = [("a/b/0", &data[5..200_005]), ("a/b/1", &data), ("a/b/2", &data[..99]), ("empty", &[])];
    conformance::check(store, &[&chunks[..], &[("a/b/.zarray", ZARRAY.as_bytes())]].concat());
}

#[test]
fn a_parquet_set_passes_the_suite() {
    let (folder, url, data) = container();
    let path = folder.path().join("refs.parq");
    let metadata = json!({ "record_size": 3, "metadata": { ".zgroup": {}, "t/.zarray": ZARRAY } });
    write(&path.join(".zmetadata"), metadata.to_string().as_bytes());
    let schema = "message m { optional binary path; required int64 offset; required int64 size; optional binary raw; }";
    let schema = Arc::new(parse_message_type(schema).unwrap());
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, Arc::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    let paths = [url.as_str(), url.as_str()].map(ByteArray::from);
    for name in ["path", "offset", "size", "raw"] {
        let mut column = group.next_column().unwrap().unwrap();
        let written = match name {
            "path" => column.typed::<ByteArrayType>().write_batch(&paths, Some(&[1, 1, 0]), None),
            "offset" => column.typed::<Int64Type>().write_batch(&[5, 0, 0], None, None),
            "size" => column.typed::<Int64Type>().write_batch(&[200_000, 0, 0], None, None),
            _ => column.typed::<ByteArrayType>().write_batch(&["raw".into()], Some(&[0, 0, 1]), None),
        };
        written.and(column.close()).unwrap();
    }
    group.close().unwrap();
    write(&path.join("t/refs.0.parq"), &writer.into_inner().unwrap());
    let store = opened(&path, async |it, source| kerchunk::open_parquet(&it.folder.unwrap(), &source, &access()).await);
    let contents = [("t/0", &data[5..200_005]), ("t/1", &data), ("t/2", b"raw"), ("t/.zarray", ZARRAY.as_bytes())];
    conformance::check(store, &contents);
}

#[test]
fn an_icechunk_repository_passes_the_suite() {
    let (folder, url, data) = container();
    let path = folder.path().join("repository");
    let write_binary = |name: String, kind: FileTypeBin, body: &[u8]| {
        write(&path.join(name), &[ICECHUNK_FORMAT_MAGIC_BYTES, &[b' '; 24], &[1, kind as u8, 0], body].concat());
    };
    let node = NodeId::new([1; 8]);
    let chunk = ChunkId::new([2; 12]);
    write(&path.join(format!("chunks/{chunk}")), &data);
    let location = VirtualChunkLocation::from_url(&url).unwrap();
    let payloads = [
        ChunkPayload::Virtual(VirtualChunkRef { location, offset: 5, length: 200_000, checksum: None }),
        ChunkPayload::Ref(ChunkRef { id: chunk, offset: 9, length: 1000 }),
        ChunkPayload::Inline("raw".into()),
    ];
    let info = |(at, payload)| ChunkInfo { node: node.clone(), coord: ChunkIndices(vec![at]), payload };
    let id = ManifestId::new([3; 12]);
    let manifest =
        Manifest::from_iter(&id, (0..).zip(payloads).map(info), None).now_or_never().unwrap().unwrap().unwrap();
    write_binary(format!("manifests/{id}"), FileTypeBin::Manifest, manifest.bytes());
    let manifests = vec![ManifestRef { object_id: id, extents: ManifestExtents::new(&[0], &[3]) }];
    let node_data = NodeData::Array { shape: ArrayShape::new([(3, 3)]).unwrap(), dimension_names: None, manifests };
    let array = NodeSnapshot { id: node, path: "/t".try_into().unwrap(), user_data: ZARRAY.into(), node_data };
    let files = vec![ManifestFileInfo::new(&manifest, 0)];
    let snapshot = Snapshot::from_iter(None, None, SpecVersionBin::V1, "", None, files, None, [Ok(array)]).unwrap();
    write_binary(format!("snapshots/{}", snapshot.id()), FileTypeBin::Snapshot, snapshot.bytes());
    write(
        &path.join("refs/branch.main/ref.json"),
        json!({ "snapshot": snapshot.id().to_string() }).to_string().as_bytes(),
    );
    let store = opened(&path, async |it, source| {
        Ok(icechunk::open(&it.folder.unwrap(), &source, "main", &access()).await?.map(|(store, _)| store))
    });
    let chunks = [("t/c/0", &data[5..200_005]), ("t/c/1", &data[9..1009]), ("t/c/2", b"raw")];
    conformance::check(store, &[&chunks[..], &[("t/zarr.json", ZARRAY.as_bytes())]].concat());
}

#[test]
fn manifests_in_memory_pass_the_suite() {
    let (_folder, url, data) = container();
    let mut builder = ManifestsBuilder::default();
    let chunks = [[0, 5, 200_000], [1, 0, 0], [0, 1, 2], [0, 9, 1000]];
    builder.add_grid("t/c", &[2, 2], &[url.clone(), String::new()], chunks.into_iter()).unwrap();
    builder.add_inline("t/zarr.json", b"{}").unwrap();
    let manifests = builder.finish("manifests".into(), vec![Endpoint { url, options: Vec::new() }]).unwrap();
    let contents =
        [("t/c.0.0", &data[5..200_005]), ("t/c.1.0", &data[1..3]), ("t/c.1.1", &data[9..1009]), ("t/zarr.json", b"{}")];
    conformance::check(manifests.open(&access()).unwrap(), &contents);
}
