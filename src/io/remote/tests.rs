//! Tests of remote stores against a web server on loopback. Those of buckets and of broken servers are in Python.

use std::{
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use super::{
    DiskCache, Remote, StorageOptions, address::Address, config::Config, service::Service, store::RemoteStore,
};
use crate::{
    ErrorKind,
    io::{OpenHint, Opened, Store, conformance},
    runtime::{JobHandle, ThreadQuota},
};

static LARGE: LazyLock<Vec<u8>> = LazyLock::new(|| (0..200_001).map(|index: u32| (index ^ index >> 8) as u8).collect());

fn contents() -> [(&'static str, &'static [u8]); 3] {
    [("empty", b""), ("a/zarr.json", b"{}"), ("a/c/0", &LARGE)]
}

/// Starts a server of [`contents`] that answers 503 while `is_down`, and returns its URL.
fn serve(is_down: Arc<AtomicBool>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let is_down = is_down.load(Relaxed);
            thread::spawn(move || answer(stream, is_down));
        }
    });
    url
}

fn answer(mut stream: TcpStream, is_down: bool) -> Option<()> {
    let lines: Vec<_> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let (method, target) = lines.first()?.strip_suffix(" HTTP/1.1")?.split_once(" /")?;
    let range = lines.iter().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
    let found = contents().into_iter().find(|(key, _)| *key == target).map(|(_, bytes)| bytes);
    let (status, body) = match (found, range) {
        _ if is_down => ("503 -".into(), &[][..]),
        (None, _) => ("404 -".into(), &[][..]),
        (Some(bytes), None) => ("200 -".into(), bytes),
        (Some(bytes), Some((first, last))) => {
            let len = bytes.len();
            let last: usize = last.parse().ok()?;
            match first.parse().map_or(len.saturating_sub(last)..len, |first| first..len.min(last + 1)) {
                part if part.is_empty() => ("416 -".into(), &[][..]),
                part => (format!("206 -\r\nContent-Range: bytes {}-{}/{len}", part.start, part.end - 1), &bytes[part]),
            }
        }
    };
    let head =
        format!("HTTP/1.1 {status}\r\nETag: \"1\"\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
    stream.write_all(&[head.as_bytes(), if method == "HEAD" { &[] } else { body }].concat()).ok()
}

/// Returns options that keep requests away from any proxy that the environment names.
fn direct(url: &str) -> StorageOptions {
    let mut options = StorageOptions::default();
    options.set("proxy_url", url);
    options.set("proxy_excludes", "127.0.0.1");
    options
}

#[test]
fn a_web_server_passes_the_suite_with_and_without_a_disk_cache() {
    let folder = tempfile::tempdir().unwrap();
    let timeout = Duration::from_secs(60);
    for disk_cache in [None, Some(DiskCache::new(folder.path().into(), None))] {
        let url = serve(Arc::default());
        let store = async move { Remote::new(direct(&url), timeout).disk_cache(disk_cache).cached_store(&url).await };
        conformance::check(JobHandle::start(&ThreadQuota::new(None), timeout, store).wait().unwrap(), &contents());
    }
}

/// The default times, a timeout of 60 s and outages of 150 s, are scaled down.
#[test]
fn an_outage_that_outlasts_the_timeout_is_survived_and_one_without_end_names_its_cause() {
    let timeout = Duration::from_secs(1);
    let read_in_outage = |retry_time: Duration, length: Duration| {
        let is_down = Arc::new(AtomicBool::new(false));
        let url = serve(is_down.clone());
        let address = Address::parse(&url).unwrap();
        let mut config = Config::new(address.origin.clone(), &direct(&url), timeout).unwrap();
        config.policy.outage = Some(retry_time);
        let store: Arc<dyn Store> = Arc::new(RemoteStore::new(Arc::new(Service::new(config, u64::MAX)), address));
        let read = |timeout| {
            let store = store.clone();
            let open =
                async move { Ok(Opened::new(&store, "a/zarr.json".into(), OpenHint::default()).await?.is_some()) };
            JobHandle::start(&ThreadQuota::new(None), timeout, open).wait()
        };
        assert!(read(Duration::from_secs(60)).unwrap());
        is_down.store(true, Relaxed);
        thread::spawn(move || {
            thread::sleep(length);
            is_down.store(false, Relaxed);
        });
        read(timeout)
    };
    assert!(read_in_outage(60 * timeout, timeout * 3 / 2).unwrap());
    let error = read_in_outage(timeout * 3 / 2, Duration::from_secs(3600)).unwrap_err();
    assert!(error.kind() == ErrorKind::Io && error.to_string().contains("503"), "{error}");
}
