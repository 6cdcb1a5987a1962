//! The test suite that every [`Store`] passes.

use std::{collections::BTreeSet, ops::Range, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::try_join_all};

use super::{CachedRead, Caching, FirstRead, OpenHint, Opened, Store};
use crate::{
    error::Result,
    memory::staging_mut,
    runtime::{JobHandle, ThreadQuota},
};

const FIRST_READS: [FirstRead; 7] = [
    FirstRead::Whole,
    FirstRead::Prefix(7),
    FirstRead::PrefixThenRest(7),
    FirstRead::Suffix(7),
    FirstRead::Range(3, 70_000),
    FirstRead::Unknown,
    FirstRead::Nothing,
];

/// A key that the store under test must not have.
const ABSENT_KEY: &str = "no-such-key";

/// Tests that `store` keeps the promises of [`Store`] and [`Object`](super::Object). It blocks until it is done.
///
/// `contents` lists keys that the store has, each with its bytes. Include an empty object, a nested key and an object
/// of some hundred kilobytes if the store can hold them.
///
/// # Panics
///
/// Panics with a description of the first promise that is broken.
pub fn check(store: Arc<dyn Store>, contents: &[(&str, &[u8])]) {
    assert!(!contents.is_empty(), "the suite needs at least one key");
    let contents: Vec<_> = contents.iter().map(|(key, bytes)| (key.to_string(), bytes.to_vec())).collect();
    let suite = async move {
        let cachings = [Caching::Never, Caching::WhenReused, Caching::Always].into_iter().cycle();
        for (first, caching) in FIRST_READS.into_iter().zip(cachings) {
            let hint = OpenHint { first, caching, ..OpenHint::default() };
            assert!(Opened::new(&store, ABSENT_KEY.into(), hint).await?.is_none(), "{ABSENT_KEY} is not absent");
            for (key, expected) in &contents {
                let object = Opened::new(&store, key.clone(), hint).await?;
                check_reads(&object.unwrap_or_else(|| panic!("{key} is absent under {hint:?}")), expected).await?;
            }
        }
        for (key, expected) in &contents {
            check_object(&store, key, expected).await?;
            check_shortcuts(&store, key, expected).await?;
            check_listed(&*store, key).await?;
        }
        Ok(())
    };
    if let Err(error) = JobHandle::start(&ThreadQuota::new(None), Duration::from_secs(60), suite).wait() {
        panic!("the store fails the suite: {error}");
    }
}

/// Returns overlapping and unaligned ranges of an object of `len` bytes, with its edges among them.
fn ranges(len: u64) -> Vec<Range<u64>> {
    let inner = (1..8).map(|number| len * number / 9..len.min(len * number / 9 + number.pow(6)));
    [0..len, 0..0, len..len, 0..len.min(1), len.saturating_sub(1)..len].into_iter().chain(inner).collect()
}

/// Checks that concurrent reads, reads that need no waiting, and reads after a cancelled one give the right bytes.
async fn check_reads(object: &Opened, expected: &[u8]) -> Result<()> {
    let key = object.key();
    assert_eq!(object.len(), expected.len() as u64, "{key} has another length");
    let part = |range: &Range<u64>| &expected[range.start as usize..range.end as usize];
    let ranges = ranges(object.len());
    object.read(0..object.len()).now_or_never().transpose()?;
    let results = try_join_all(ranges.iter().map(|range| object.read(range.clone()))).await?;
    for (range, bytes) in ranges.iter().zip(results) {
        assert!(*bytes == *part(range), "{key} has other bytes at {range:?}");
    }
    let mut buffers: Vec<_> = ranges.iter().map(|range| vec![0; part(range).len()]).collect();
    let reads = ranges.iter().zip(&mut buffers);
    let mut reads: Vec<_> =
        reads.map(|(range, into)| CachedRead { offset: range.start, into, is_done: false }).collect();
    object.read_each_cached(&mut reads);
    for (range, read) in ranges.iter().zip(reads) {
        assert!(!read.is_done || read.into == part(range), "{key} has other cached bytes at {range:?}");
    }
    let (count, batch) = object.read_batch(ranges.clone()).await?;
    let batched: Vec<_> = ranges[..count].iter().map(part).collect();
    assert!(batch.starts_with(&batched.concat()), "{key} has other bytes in a batch");
    assert!(!object.read_cached(object.len(), &mut [0]), "{key} has a cached byte past its end");
    object.check_unchanged().await
}

/// Checks that a read stops at the end of the object, and that an unchanged object keeps its identity.
async fn check_object(store: &Arc<dyn Store>, key: &str, expected: &[u8]) -> Result<()> {
    let open = async || store.open(key, OpenHint::default()).await.map(|object| object.expect("the key was there"));
    let object = open().await?;
    let too_long = staging_mut((expected.len() + 1).next_multiple_of(object.alignment()))?;
    assert!(*object.read_into(0, too_long).await? == *expected, "a read of {key} does not stop at its end");
    let identity = (object.version(), object.validator());
    drop(object);
    let again = open().await?;
    assert!(identity.0.is_none() || identity.0 == again.version(), "{key} changes its version");
    assert!(identity.1.is_none() || identity.1 == again.validator(), "{key} changes its validator");
    Ok(())
}

/// Checks the optional ways to reach an object, where the store has them.
async fn check_shortcuts(store: &Arc<dyn Store>, key: &str, expected: &[u8]) -> Result<()> {
    if let Some(recalled) = Opened::recall(store, key.into()) {
        assert!(recalled.confirm(Vec::new()).await?, "{key} is recalled, but not confirmed");
        check_reads(&recalled, expected).await?;
    }
    if let Some(extents) = store.extents()
        && let Some(extent) = extents.extent(key).await?
    {
        check_reads(&Opened::extent(store, key.into(), extent.range, OpenHint::default()).await?, expected).await?;
    }
    Ok(())
}

/// Checks that a store that can list shows each folder above `key` once, and does not show the key as a folder.
async fn check_listed(store: &dyn Store, key: &str) -> Result<()> {
    let mut start = 0;
    for name in key.split('/') {
        let Some(folders) = store.folders(&key[..start]).await? else { return Ok(()) };
        let distinct: BTreeSet<_> = folders.iter().map(String::as_str).collect();
        assert_eq!(distinct.len(), folders.len(), "a folder is listed twice in {folders:?}");
        start += name.len() + 1;
        // The folders within an array hold only chunks, and need not be listed.
        let is_optional = start <= key.len() && !key.ends_with("zarr.json") && !key.contains("/.z");
        assert!(is_optional || distinct.contains(name) == (start <= key.len()), "{name} of {key}, in {folders:?}");
    }
    Ok(())
}
