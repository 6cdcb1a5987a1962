//! Tests of the disk cache over a store in memory. Those with servers and several processes are in Python.

use std::{
    fs,
    ops::Range,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::{BoxFuture, try_join_all};
use proptest::{collection::vec, prelude::*};

use super::{CachedStore, DiskCache, entry::BLOCK};
use crate::{
    Result,
    io::{MemoryObject, Object, OpenHint, Opened, Store, conformance},
    memory::RegionMut,
    runtime::{JobHandle, ThreadQuota},
};

const LEN: u64 = 5 * BLOCK + 1234;

fn bytes(range: Range<u64>) -> Vec<u8> {
    range.map(|index| (index ^ index >> 8 ^ index >> 16) as u8).collect()
}

/// A store in which the key `N` has `N` bytes. It counts the bytes that it sends.
#[derive(Default)]
struct Counting(Arc<AtomicU64>);

struct CountedObject(MemoryObject, Arc<AtomicU64>);

impl Store for Counting {
    fn name(&self) -> &str {
        "counting"
    }

    fn open<'a>(&'a self, key: &'a str, _: OpenHint) -> BoxFuture<'a, Result<Option<Box<dyn Object>>>> {
        let object = |len| Box::new(CountedObject(MemoryObject::new(bytes(0..len)), self.0.clone())) as Box<dyn Object>;
        Box::pin(std::future::ready(Ok(key.parse().ok().map(object))))
    }
}

impl Object for CountedObject {
    fn len(&self) -> u64 {
        self.0.len()
    }

    fn validator(&self) -> Option<String> {
        Some("constant".into())
    }

    fn read_into(&self, offset: u64, into: RegionMut) -> BoxFuture<'_, Result<RegionMut>> {
        self.1.fetch_add(into.len() as u64, Relaxed);
        self.0.read_into(offset, into)
    }
}

fn cached(folder: &Path, limit: Option<u64>) -> (Arc<dyn Store>, Arc<AtomicU64>) {
    let inner = Counting::default();
    let sent = inner.0.clone();
    let cache = Arc::new(DiskCache::new(folder.into(), limit));
    (Arc::new(CachedStore::new(Arc::new(inner), cache, Duration::from_secs(60))), sent)
}

/// Reads `ranges` of the object of `len` bytes at the same time, each through an opening of its own, and checks them.
fn read(store: &Arc<dyn Store>, len: u64, ranges: Vec<Range<u64>>) {
    let read = |range: Range<u64>| {
        let store = store.clone();
        async move {
            let object = Opened::new(&store, len.to_string(), OpenHint::default()).await?.unwrap();
            assert!(*object.read(range.clone()).await? == bytes(range));
            Result::Ok(())
        }
    };
    let reads = try_join_all(ranges.into_iter().map(read).collect::<Vec<_>>());
    JobHandle::start(&ThreadQuota::new(None), Duration::from_secs(60), reads).wait().unwrap();
}

fn read_whole(store: &Arc<dyn Store>, len: u64) {
    read(store, len, std::iter::once(0..len).collect());
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    glob::glob(&format!("{}/*/*/*", folder.display())).unwrap().map(Result::unwrap).collect()
}

#[test]
fn a_cached_store_passes_the_suite_cold_warm_and_without_room() {
    let folder = tempfile::tempdir().unwrap();
    let contents = [0, 1, 4096, BLOCK, LEN].map(|len| (len.to_string(), bytes(0..len)));
    let contents = contents.each_ref().map(|(key, bytes)| (key.as_str(), &bytes[..]));
    conformance::check(cached(folder.path(), Some(1)).0, &contents);
    conformance::check(cached(folder.path(), None).0, &contents);
    let (warm, sent) = cached(folder.path(), None);
    conformance::check(warm, &contents);
    assert_eq!(sent.load(Relaxed), 0);
}

#[test]
fn readers_at_the_same_time_download_each_block_once_and_other_ranges_hit_later() {
    let folder = tempfile::tempdir().unwrap();
    let (store, sent) = cached(folder.path(), None);
    read(&store, LEN, (0..LEN).step_by(20_000).map(|start| start..start + 1).chain([LEN - 1..LEN, 9..10]).collect());
    assert_eq!(sent.load(Relaxed), LEN);
    read(&store, LEN, vec![0..LEN, 5..2 * BLOCK + 7]);
    assert_eq!(sent.load(Relaxed), LEN);
}

#[test]
fn the_entries_that_were_used_longest_ago_are_evicted() {
    let folder = tempfile::tempdir().unwrap();
    let (store, sent) = cached(folder.path(), Some(7 * LEN / 2));
    for len in LEN..LEN + 3 {
        read_whole(&store, len);
    }
    for (entry, age) in entries(folder.path()).iter().zip(100..) {
        fs::File::open(entry).unwrap().set_modified(std::time::SystemTime::now() - Duration::from_secs(age)).unwrap();
    }
    read_whole(&store, LEN);
    read_whole(&store, LEN + 3);
    assert!(entries(folder.path()).iter().map(|entry| entry.metadata().unwrap().len()).sum::<u64>() <= 7 * LEN / 2);
    sent.store(0, Relaxed);
    read_whole(&store, LEN);
    read_whole(&store, LEN + 3);
    assert_eq!(sent.load(Relaxed), 0);
}

proptest! {
    #![proptest_config(crate::testing::seeded(24))]

    #[test]
    fn a_cut_or_damaged_entry_gives_the_right_bytes_and_is_mended(
        flips in vec(prop_oneof![0..500u64, 0..LEN], 0..3),
        cut in prop::option::of(prop_oneof![0..500u64, 0..LEN]),
    ) {
        let folder = tempfile::tempdir().unwrap();
        let (store, sent) = cached(folder.path(), None);
        read_whole(&store, LEN);
        let entry = &entries(folder.path())[0];
        let mut kept = fs::read(entry).unwrap();
        flips.iter().for_each(|&position| kept[position as usize] ^= 0x40);
        kept.truncate(cut.map_or(usize::MAX, |len| len as usize));
        fs::write(entry, kept).unwrap();
        read(&store, LEN, vec![3..LEN - 3, 0..LEN]);
        sent.store(0, Relaxed);
        read_whole(&store, LEN);
        prop_assert_eq!(sent.load(Relaxed), 0);
    }
}
