//! Tests of local stores, on every back end.

use std::{fs, io::Read, os::unix::fs::symlink, path::Path, sync::Arc, time::Duration};

use futures_util::future::try_join_all;

use super::{
    Caching, Direction, OpenHint, Opened, Store,
    backend::Backend,
    conformance,
    local::{Folder, LocalStore},
    location::natural_order,
    zip::ZipStore,
};
use crate::testing::skip;
use crate::{
    ErrorKind, Io, Result,
    memory::{Buffer, Region},
    runtime::{JobHandle, ThreadQuota},
    zarr::codec::crc32,
};

fn backends() -> impl Iterator<Item = Io> {
    [Io::Auto, Io::Uring, Io::Pread].into_iter().chain(cfg!(feature = "tokio-uring").then_some(Io::TokioUring))
}

/// Runs `test` on a store in `folder` for each back end, through the page cache and past it.
fn on_every_backend<F: Future<Output = Result<()>> + Send + 'static>(
    folder: &Path,
    test: impl Fn(Arc<dyn Store>, OpenHint) -> F,
) {
    for io in backends() {
        if let Err(reason) = Backend::choose(io) {
            assert!(std::env::var_os("CI").is_none(), "{reason}");
            skip(&reason);
            continue;
        }
        for caching in [Caching::Always, Caching::WhenReused, Caching::Never] {
            fs::read_dir(folder).unwrap().for_each(|entry| evict(&entry.unwrap().path()));
            let store = Arc::new(LocalStore::new(Folder::probe(folder), "store".into(), io));
            let work = test(store, OpenHint { caching, ..OpenHint::default() });
            let outcome = JobHandle::start(&ThreadQuota::new(None), Duration::from_secs(60), work).wait();
            outcome.unwrap_or_else(|error| panic!("io={io}, {caching:?}: {error}"));
        }
    }
}

fn evict(path: &Path) {
    if path.is_file() {
        let file = fs::File::open(path).unwrap();
        file.sync_all().unwrap();
        let _ = super::sys::evict(&file, 0, 0);
    }
}

fn content(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index ^ index >> 8 ^ index >> 16) as u8).collect()
}

#[test]
fn a_folder_passes_the_suite_on_every_back_end() {
    let folder = tempfile::tempdir().unwrap();
    let large = content(300_001);
    let contents = [("empty", &[][..]), ("a/b/zarr.json", b"{}"), ("a/b/c/0", &large)];
    fs::create_dir_all(folder.path().join("a/b/c")).unwrap();
    contents.iter().for_each(|(key, bytes)| fs::write(folder.path().join(key), bytes).unwrap());
    for io in backends().filter(|&io| Backend::choose(io).is_ok()) {
        evict(&folder.path().join("a/b/c/0"));
        conformance::check(Arc::new(LocalStore::new(Folder::probe(folder.path()), "store".into(), io)), &contents);
    }
}

/// Makes a zip archive whose members are all stored, or all deflated.
fn zip_archive(contents: &[(&str, &[u8])], is_deflated: bool) -> Vec<u8> {
    let mut members = Vec::new();
    let mut directory = Vec::new();
    let word = |number: usize| (number as u32).to_le_bytes();
    for (key, bytes) in contents {
        let mut stored = bytes.to_vec();
        if is_deflated {
            stored.clear();
            flate2::read::DeflateEncoder::new(*bytes, flate2::Compression::fast()).read_to_end(&mut stored).unwrap();
        }
        let start = [20, 0, 0, 0, 8 * u8::from(is_deflated), 0, 0, 0, 33, 0];
        let sizes = [crc32(bytes) as usize, stored.len(), bytes.len(), key.len()].map(word).concat();
        directory
            .extend([b"PK\x01\x02\x14\0", &start[..], &sizes, &[0; 10], &word(members.len()), key.as_bytes()].concat());
        members.extend([b"PK\x03\x04", &start[..], &sizes, key.as_bytes(), &stored].concat());
    }
    let end = [0, contents.len() * 0x1_0001, directory.len(), members.len()].map(word).concat();
    [&members[..], &directory, b"PK\x05\x06", &end, &[0; 2]].concat()
}

#[test]
fn a_zip_archive_passes_the_suite() {
    let folder = tempfile::tempdir().unwrap();
    let large = content(100_001);
    let contents = [("empty", &[][..]), ("a/zarr.json", b"{}"), ("a/c/0", &large)];
    for is_deflated in [false, true] {
        let key = format!("{is_deflated}.zip");
        fs::write(folder.path().join(&key), zip_archive(&contents, is_deflated)).unwrap();
        let outer = Arc::new(LocalStore::new(Folder::probe(folder.path()), "folder".into(), Io::Auto));
        let store = ZipStore::new(outer, key, "archive".into());
        let store = JobHandle::start(&ThreadQuota::new(None), Duration::from_secs(60), store).wait().unwrap();
        conformance::check(Arc::new(store), &contents);
    }
}

#[test]
#[should_panic(expected = "key has other bytes")]
fn a_store_that_gives_wrong_bytes_fails_the_suite() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("key"), "wrong").unwrap();
    let store = LocalStore::new(Folder::probe(folder.path()), "store".into(), Io::Auto);
    conformance::check(Arc::new(store), &[("key", b"right")]);
}

#[test]
fn many_unaligned_ranges_in_flight_all_arrive() {
    const LEN: u64 = 1_000_003;
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("chunk"), content(LEN as usize)).unwrap();
    on_every_backend(folder.path(), |store, hint| async move {
        let object = Opened::new(&store, "chunk".into(), hint).await?.unwrap();
        let expected = content(LEN as usize);
        let scattered = (0..700).map(|number| number * 1409..number * 1409 + number * 7 % 9000);
        let ranges: Vec<_> = scattered.chain([0..LEN, LEN - 1..LEN, LEN..LEN]).collect();
        for (range, bytes) in
            ranges.iter().zip(try_join_all(ranges.iter().map(|range| object.read(range.clone()))).await?)
        {
            assert!(*bytes == expected[range.start as usize..range.end as usize], "{range:?}");
        }
        object.check_unchanged().await
    });
}

#[test]
#[cfg(target_os = "linux")]
fn scattered_reads_share_a_call_and_only_those_that_arrive_whole_are_done() {
    let folder = tempfile::tempdir_in(env!("CARGO_MANIFEST_DIR")).unwrap();
    let path = folder.path().join("shard");
    let expected = content(100_000);
    fs::write(&path, &expected).unwrap();
    let file = fs::File::open(&path).unwrap();
    if Backend::uring().is_err() || !super::sys::read_cached(&file, 0, &mut [0]) {
        return skip("io_uring is forbidden, or this file system cannot say that a read would wait");
    }
    let offsets = [70_001, 0, 99_500, 5, 200_000, 99_000];
    let mut rows = offsets.map(|_| [0; 1000]);
    let read = |(offset, into)| super::CachedRead { offset, into, is_done: false };
    let mut reads: Vec<_> = offsets.into_iter().zip(rows.iter_mut().map(|row| &mut row[..])).map(read).collect();
    if !super::scatter::read_cached(&file, &mut reads) {
        assert!(std::env::var_os("CI").is_none());
        return skip("the kernel is older than 5.17, or little memory may be locked");
    }
    for super::CachedRead { offset, into, is_done } in reads {
        assert_eq!(is_done.then_some(&*into), expected.get(offset as usize..offset as usize + 1000), "{offset}");
    }
}

#[test]
fn what_is_written_at_an_offset_lands_there() {
    let folder = tempfile::tempdir().unwrap();
    for backend in backends().filter_map(|io| Backend::choose(io).ok()) {
        let path = folder.path().join("out");
        let bytes = Arc::new(Buffer::from_slice(&content(70_001)).unwrap());
        let file = Arc::new(fs::File::create(&path).unwrap());
        // SAFETY: the buffer is only read.
        let from = unsafe { Region::new(bytes.start(), bytes.size(), bytes.clone()) };
        // SAFETY: nothing changes the buffer.
        let work = async move { unsafe { backend.transfer(Direction::Write, &file, 3, u64::MAX, from) }.await };
        assert_eq!(JobHandle::start(&ThreadQuota::new(None), Duration::from_secs(60), work).wait().unwrap(), 70_001);
        assert!(fs::read(path).unwrap() == [&[0; 3], &bytes[..]].concat(), "{backend:?}");
    }
}

/// The start of a process's own memory is never mapped, and reads as EIO. A pipe that no one writes to never answers.
#[test]
#[cfg(target_os = "linux")]
fn a_read_that_fails_gives_its_errno_and_one_that_never_ends_holds_up_no_other() {
    let read = |backend: Backend, file: fs::File, timeout| {
        let file = Arc::new(file);
        let into = Buffer::new(64).unwrap().into_region();
        let work = async move {
            // SAFETY: nothing else has the buffer.
            crate::runtime::named_wait("file", "", "a read", unsafe { backend.read(&file, 0, 64, into) }).await
        };
        JobHandle::start(&ThreadQuota::new(None), Duration::from_millis(timeout), work).wait()
    };
    for backend in backends().filter_map(|io| Backend::choose(io).ok()) {
        let (silent, _writer) = std::io::pipe().unwrap();
        if backend != Backend::Pread {
            let error = read(backend, std::os::fd::OwnedFd::from(silent).into(), 100).unwrap_err();
            assert_eq!((error.kind(), error.store()), (ErrorKind::Timeout, Some("file")), "{backend:?}");
        }
        let error = read(backend, fs::File::open("/proc/self/mem").unwrap(), 60_000).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EIO), "{backend:?}");
        assert_eq!(read(backend, fs::File::open("/dev/zero").unwrap(), 60_000).unwrap(), 64);
    }
}

#[test]
fn a_bulk_read_passes_the_page_cache_by_until_the_file_is_read_again() {
    let folder = tempfile::tempdir_in(env!("CARGO_MANIFEST_DIR")).unwrap();
    let path = folder.path().join("chunk");
    fs::write(&path, content(4 << 20)).unwrap();
    evict(&path);
    let file = fs::File::open(&path).unwrap();
    if !super::sys::would_wait(&file, 0) || !super::sys::set_direct(&file, true) {
        return skip("this file system lacks O_DIRECT, or cannot say that a read would wait");
    }
    let store: Arc<dyn Store> = Arc::new(LocalStore::new(Folder::probe(folder.path()), "store".into(), Io::Auto));
    let is_direct = || {
        let store = store.clone();
        let hint = OpenHint { caching: Caching::WhenReused, ..OpenHint::default() };
        let open =
            async move { Ok(Opened::new(&store, "chunk".into(), hint).await?.unwrap().aligned(&(1..2)) != (1..2)) };
        JobHandle::start(&ThreadQuota::new(None), Duration::from_secs(60), open).wait().unwrap()
    };
    // The page that marks the file arrives in the background, and on fast storage even during the first opening.
    let first_is_direct = (0..20).any(|_| {
        evict(&path);
        is_direct()
    });
    assert!(first_is_direct);
    assert!((0..10_000).any(|_| !is_direct()));
}

#[test]
fn a_file_cut_while_it_is_open_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    on_every_backend(folder.path(), |store, hint| {
        let path = folder.path().join("chunk");
        fs::write(&path, content(600_000)).unwrap();
        evict(&path);
        async move {
            let object = Opened::new(&store, "chunk".into(), hint).await?.unwrap();
            fs::File::options().write(true).open(&path)?.set_len(300_001)?;
            let error = object.read(0..600_000).await.err().unwrap();
            assert_eq!((error.kind(), error.key()), (ErrorKind::Corrupt, Some("chunk")));
            assert!(object.check_unchanged().await.is_err());
            Ok(())
        }
    });
}

#[test]
fn only_a_key_with_nothing_in_its_place_is_absent() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("file"), "x").unwrap();
    fs::create_dir(folder.path().join("folder")).unwrap();
    symlink("nowhere", folder.path().join("dangling")).unwrap();
    symlink("file", folder.path().join("link")).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(folder.path().join("fifo")).status().unwrap().success());
    on_every_backend(folder.path(), |store, hint| async move {
        for key in ["file", "link"] {
            assert!(Opened::new(&store, key.into(), hint).await?.is_some(), "{key}");
        }
        for key in ["absent", "folder/absent", "absent/absent"] {
            assert!(Opened::new(&store, key.into(), hint).await?.is_none(), "{key}");
        }
        for key in ["folder", "fifo", "dangling", "dangling/chunk", "file/chunk"] {
            assert_eq!(Opened::new(&store, key.into(), hint).await.err().unwrap().key(), Some(key));
        }
        Ok(())
    });
}

#[test]
fn numbers_in_names_sort_by_value() {
    let mut names = ["p10", "p2", "p02b", "p", "o99", "p1-10", "p1-9"];
    names.sort_by(|a, b| natural_order(a.as_bytes(), b.as_bytes()));
    assert_eq!(names, ["o99", "p", "p1-9", "p1-10", "p2", "p02b", "p10"]);
}
