//! Whole requests on a store whose chunks are ranges of a few containers, as in a reference set.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use serde_json::json;

use crate::{
    DataType, Decode, ErrorKind, Io, Tensor, cuda,
    error::Result,
    fetch::{ReadContext, Request, Source, Target},
    gpu::GpuOptions,
    io::{Extent, Extents, Object, OpenHint, Profile, Store, Version, location::Location},
    memory::{RegionMut, Side},
    plan::{AxisSelection, Conversion, Indices, Read},
    runtime::{JobHandle, lock},
    zarr::{Layout, metadata::Node},
};

const TIMEOUT: Duration = Duration::from_secs(60);
const ROWS: u64 = 12;
const COLUMNS: u64 = 16;

/// Every byte of a row is its number, but for the row that is absent.
const ABSENT: u64 = 5;
const FILL: u8 = 99;

/// A row's Zstd frame is far from the others in its container from this row on.
const FIRST_FAR: u64 = 8;

/// Even rows lie in one container and odd rows in another, each in falling order.
struct References {
    profile: Profile,
    containers: [Vec<u8>; 2],
    ranges: Vec<Range<u64>>,
    openings: Mutex<usize>,
}

impl References {
    fn new(profile: Profile) -> Self {
        let mut containers = [vec![0; 7], vec![0; 3]];
        let mut ranges = vec![0..0; ROWS as usize];
        for row in (0..ROWS).rev() {
            let container = &mut containers[row as usize % 2];
            if (FIRST_FAR - 2..FIRST_FAR).contains(&row) {
                container.resize(container.len() + (1 << 20), 0);
            }
            let mut frame = [0; 128];
            let len = zstd_safe::compress(&mut frame[..], &[row as u8; COLUMNS as usize], 1).unwrap();
            ranges[row as usize] = container.len() as u64..(container.len() + len) as u64;
            container.extend(&frame[..len]);
        }
        Self { profile, containers, ranges, openings: Mutex::default() }
    }

    fn row(key: &str) -> Option<usize> {
        key.strip_suffix(".0")?.parse().ok().filter(|&row| row != ABSENT as usize)
    }

    fn window(&self, row: usize, range: Range<u64>) -> Box<dyn Object> {
        *lock(&self.openings) += 1;
        Box::new(Window(self.containers[row % 2][range.start as usize..range.end as usize].to_vec()))
    }
}

impl Store for References {
    fn name(&self) -> &str {
        "references"
    }

    fn profile(&self) -> Profile {
        self.profile
    }

    fn open<'a>(&'a self, key: &'a str, _: OpenHint) -> BoxFuture<'a, Result<Option<Box<dyn Object>>>> {
        async { Ok(Self::row(key).map(|row| self.window(row, self.ranges[row].clone()))) }.boxed()
    }

    fn extents(&self) -> Option<&dyn Extents> {
        Some(self)
    }
}

impl Extents for References {
    fn extent<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<Option<Extent>>> {
        let extent = |row: usize| Extent { container: (row % 2).to_string().into(), range: self.ranges[row].clone() };
        std::future::ready(Ok(Self::row(key).map(extent))).boxed()
    }

    fn open_extent<'a>(
        &'a self,
        key: &'a str,
        range: Range<u64>,
        _: OpenHint,
    ) -> BoxFuture<'a, Result<Box<dyn Object>>> {
        async { Ok(self.window(Self::row(key).unwrap(), range)) }.boxed()
    }
}

struct Window(Vec<u8>);

impl Object for Window {
    fn len(&self) -> u64 {
        self.0.len() as u64
    }

    fn version(&self) -> Option<Version> {
        Some(Version::of(0))
    }

    fn read_into(&self, offset: u64, mut into: RegionMut) -> BoxFuture<'_, Result<RegionMut>> {
        let len = into.len();
        into.copy_from_slice(&self.0[offset as usize..][..len]);
        async { Ok(into) }.boxed()
    }
}

fn source(store: &Arc<References>) -> Arc<Source> {
    let document = json!({
        "shape": [ROWS, COLUMNS], "chunks": [1, COLUMNS], "dtype": "|u1", "order": "C",
        "compressor": {"id": "zstd"}, "fill_value": FILL,
    });
    let Ok(Node::Array(metadata)) = Node::from_v2_array(document.as_object().unwrap().clone(), Default::default())
    else {
        panic!("the metadata is valid");
    };
    let location = Location { store: store.clone(), prefix: String::new() };
    Arc::new(Source::new(location, Arc::new(Layout::new(&metadata).unwrap())))
}

/// Reads `rows` to the host or to a GPU, and checks their values.
fn check_read(context: &Arc<ReadContext>, source: &Arc<Source>, rows: Range<u64>, on_gpu: bool) -> Result<()> {
    let shape = vec![rows.end - rows.start, COLUMNS];
    let axes = [Indices::range(rows.start, shape[0], 1), Indices::range(0, COLUMNS, 1)].map(AxisSelection::new);
    let output = match on_gpu {
        true => Tensor::on_cuda(cuda::Context::get(0)?, Side::Device, shape, DataType::UInt8)?,
        false => Tensor::on_host(shape, DataType::UInt8)?,
    };
    let request = Request {
        sources: vec![source.clone()],
        outputs: vec![output.clone()],
        targets: vec![Target { output: 0, conversion: Conversion::cast(DataType::UInt8, DataType::UInt8) }],
        reads: vec![Read::dense(axes.into_iter().collect(), 0)],
        ..Request::default()
    };
    let options = GpuOptions { decode: Decode::Gpu, io: Io::Pread, timeout: TIMEOUT };
    // SAFETY: the request is one dense read into a new tensor.
    JobHandle::start(&context.quota, TIMEOUT, unsafe { super::run(context.clone(), request, options) }).wait()?;
    let expected = rows.flat_map(|row| [if row == ABSENT { FILL } else { row as u8 }; COLUMNS as usize]);
    assert_eq!(output.to_host()?.as_bytes()?, expected.collect::<Vec<_>>());
    Ok(())
}

fn check_neighbours_share_reads(on_gpu: bool) {
    // Each container has two runs of neighbours. A local one is opened once, and a remote one for each run.
    for (profile, openings) in [(Profile::LOCAL, 2), (Profile::REMOTE, 4)] {
        let store = Arc::new(References::new(profile));
        let source = source(&store);
        check_read(&Arc::new(ReadContext::new(None, 64 << 20, 0)), &source, 0..ROWS, on_gpu).unwrap();
        let stats = source.counters.stats();
        assert_eq!((*lock(&store.openings), stats.reads, stats.chunks_absent), (openings, 4, 1));
        assert_eq!(if on_gpu { stats.chunks_gpu } else { stats.chunks_cpu }, ROWS - 1);
    }
}

#[test]
fn neighbours_in_a_container_share_a_read_on_the_cpu() {
    check_neighbours_share_reads(false);
}

#[test]
fn neighbours_in_a_container_share_a_read_on_a_gpu() {
    cuda_sim::control::simulate(&[], || check_neighbours_share_reads(true));
}

#[test]
fn a_decoded_chunk_is_found_in_the_cache_whichever_neighbours_it_is_read_with() {
    let source = source(&Arc::new(References::new(Profile::REMOTE)));
    let context = Arc::new(ReadContext::new(None, 64 << 20, 1 << 20));
    for (rows, hits) in [(0..5, 0), (2..3, 1), (1..4, 4), (0..8, 9)] {
        check_read(&context, &source, rows, false).unwrap();
        assert_eq!(source.counters.stats().cache_hits, hits);
    }
}

#[test]
fn a_damaged_chunk_among_neighbours_is_named_by_its_own_key() {
    let mut store = References::new(Profile::REMOTE);
    store.containers[0][store.ranges[2].start as usize] ^= 1;
    let context = Arc::new(ReadContext::new(None, 64 << 20, 0));
    let error = check_read(&context, &source(&Arc::new(store)), 0..ROWS, false).unwrap_err();
    assert_eq!((error.kind(), error.key()), (ErrorKind::Corrupt, Some("2.0")));
}
