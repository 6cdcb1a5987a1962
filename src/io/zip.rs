//! A store that is a zip archive within another store.
//!
//! Zarr writers store members uncompressed. Such a member is a range of the archive, and is read like any file.

mod crc;

use std::{
    collections::BTreeMap,
    io::Read,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use crc::CrcCheck;
use futures_util::{FutureExt, future::BoxFuture};
use rc_zip::{
    fsm::{ArchiveFsm, FsmResult},
    parse::{Entry, Method},
};

use tokio::sync::OnceCell;

use super::{FirstRead, Object, OpenHint, Opened, Profile, Store, Version};
use crate::{
    error::{Error, Result, bail, error},
    limits,
    memory::{Budget, Buffer, Lease, RegionMut},
    runtime::{PerProcess, blocking},
    zarr::codec::crc32,
};

const LOCAL_HEADER_BYTES: u64 = 30;
/// The most bytes that one byte of Deflate can stand for.
const DEFLATE_RATIO: u64 = 1032;
const ENCRYPTED: u16 = 1;

/// The deflated members of one archive that are open at once take at most this many bytes. A larger one is open alone.
const INFLATED_BYTES: u64 = 256 << 20;

/// The unread parts of a stored member are read this many bytes at a time, to complete its CRC-32.
const GAP_BYTES: u64 = 4 << 20;

pub struct ZipStore {
    outer: Arc<dyn Store>,
    key: String,
    name: String,
    /// The archive's length and version when its directory was read.
    identity: (u64, Option<Version>),
    members: BTreeMap<String, Entry>,
    inflated: PerProcess<Budget>,
    /// Whether a stored member has failed its CRC-32 after parts of it may have been cached.
    is_damaged: Arc<AtomicBool>,
}

impl ZipStore {
    /// Reads the directory of the archive under `key`.
    pub async fn new(outer: Arc<dyn Store>, key: String, name: String) -> Result<Self> {
        let archive = open(&outer, &key).await?;
        let mut parser = ArchiveFsm::new(archive.len());
        let directory = loop {
            if let Some(offset) = parser.wants_read() {
                let count = archive.len().saturating_sub(offset).min(parser.space().len() as u64) as usize;
                if count == 0 {
                    bail!(Metadata, "it is not a Zarr store: neither a folder nor a whole zip archive");
                }
                parser.space()[..count].copy_from_slice(&archive.read(offset..offset + count as u64).await?);
                parser.fill(count);
            }
            match parser.process() {
                Ok(FsmResult::Continue(next)) => parser = next,
                Ok(FsmResult::Done(directory)) => break directory,
                Err(cause) => {
                    bail!(Metadata, "it is not a Zarr store: neither a folder nor a whole zip archive ({cause})")
                }
            }
        };
        // If a member was written twice, the later one counts.
        let files = directory.entries().filter(|entry| !entry.name.ends_with('/'));
        let members =
            files.map(|entry| (entry.name.trim_start_matches("./").replace('\\', "/"), entry.clone())).collect();
        Ok(Self {
            outer,
            key,
            name,
            identity: (archive.len(), archive.version()),
            members,
            inflated: PerProcess::new(),
            is_damaged: Arc::default(),
        })
    }

    /// Returns the one folder that holds every member, if the archive was made of the store's folder and not of its
    /// content.
    pub fn wrapping_folder(&self) -> Option<&str> {
        let mut names = self.members.keys().filter(|name| !name.starts_with("__MACOSX/") && *name != ".DS_Store");
        let first = names.next()?;
        let folder = &first[..=first.find('/')?];
        names.all(|name| name.starts_with(folder)).then_some(folder)
    }

    async fn open_member(&self, entry: &Entry) -> Result<Box<dyn Object>> {
        // Reading the member's header shows whether a recalled archive is still the same.
        let archive = match Opened::recall(&self.outer, self.key.clone()) {
            Some(archive) => archive,
            None => open(&self.outer, &self.key).await?,
        };
        if archive.len() != self.identity.0 || self.identity.1.is_some_and(|version| archive.version() != Some(version))
        {
            bail!(Io, "the archive has changed since it was opened; open it again");
        }
        let within = |start: u64, len: u64| {
            let end = start.checked_add(len).filter(|&end| end <= archive.len());
            end.map(|end| start..end).ok_or_else(|| error!(Corrupt, "it lies outside the archive"))
        };
        let header = archive.read(within(entry.header_offset, LOCAL_HEADER_BYTES)?).await?;
        if !header.starts_with(b"PK\x03\x04") {
            bail!(Corrupt, "the archive has no member where its directory says");
        }
        let field = |at: usize| u64::from(u16::from_le_bytes([header[at], header[at + 1]]));
        let stored = within(entry.header_offset + LOCAL_HEADER_BYTES + field(26) + field(28), entry.compressed_size)?;
        match entry.method {
            _ if entry.flags & ENCRYPTED != 0 => bail!(Unsupported, "it is encrypted"),
            Method::Store => {
                let len = entry.compressed_size;
                let crc = CrcCheck::new(len, entry.crc32);
                Ok(Box::new(StoredMember {
                    archive,
                    start: stored.start,
                    len,
                    crc,
                    is_damaged: self.is_damaged.clone(),
                }))
            }
            Method::Deflate => {
                let len = entry.uncompressed_size;
                let crc32 = entry.crc32;
                if len > limits::CHUNK_BYTES {
                    bail!(Limit, "it inflates to {len} bytes, past the limit of {} GiB", limits::CHUNK_BYTES >> 30);
                }
                if len / DEFLATE_RATIO > entry.compressed_size {
                    bail!(Corrupt, "its {} bytes cannot inflate to {len}", entry.compressed_size);
                }
                let _memory = self.inflated.get_or(|| Budget::new(INFLATED_BYTES)).lease(len).await;
                Ok(Box::new(DeflatedMember { archive, stored, len, crc32, bytes: OnceCell::new(), _memory }))
            }
            other => bail!(
                Unsupported,
                "the archive compresses it by {other:?}; only stored and deflated members can be read"
            ),
        }
    }
}

async fn open(outer: &Arc<dyn Store>, key: &str) -> Result<Opened> {
    let hint = OpenHint { first: FirstRead::Unknown, ..OpenHint::default() };
    Opened::new(outer, key.to_owned(), hint).await?.ok_or_else(|| error!(NotFound, "the archive does not exist"))
}

fn inflate(stored: &[u8], len: u64, checksum: u32) -> Result<Buffer> {
    let mut bytes = Buffer::new(len as usize)?;
    match flate2::bufread::DeflateDecoder::new(stored).read_exact(&mut bytes) {
        Ok(()) if crc32(&bytes) == checksum => Ok(bytes),
        _ => bail!(Corrupt, "it does not inflate to what the archive's checksum says"),
    }
}

impl Store for ZipStore {
    fn name(&self) -> &str {
        &self.name
    }

    fn profile(&self) -> Profile {
        self.outer.profile()
    }

    fn open<'a>(&'a self, key: &'a str, _: OpenHint) -> BoxFuture<'a, Result<Option<Box<dyn Object>>>> {
        async move {
            let Some(entry) = self.members.get(key) else { return Ok(None) };
            self.open_member(entry).await.map(Some).map_err(|error| error.within(format_args!("member {key}")))
        }
        .boxed()
    }

    fn folders<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Option<Vec<String>>>> {
        let below = self.members.range(prefix.to_owned()..).map_while(|(name, _)| name.strip_prefix(prefix));
        let mut folders: Vec<&str> = below.filter_map(|rest| Some(rest.split_once('/')?.0)).collect();
        folders.dedup();
        std::future::ready(Ok(Some(folders.into_iter().map(str::to_owned).collect()))).boxed()
    }
}

/// An uncompressed member, which is a range of the archive.
struct StoredMember {
    archive: Opened,
    start: u64,
    len: u64,
    crc: CrcCheck,
    is_damaged: Arc<AtomicBool>,
}

impl StoredMember {
    /// Checks the CRC-32 of a member that was read whole, or nearly, in several parts. It reads whatever those left
    /// out.
    async fn check_parts(&self) -> Result<()> {
        let Some(parts) = self.crc.take_parts() else { return Ok(()) };
        let mut whole = flate2::Crc::new();
        for (range, sum) in parts {
            if let Some(sum) = sum {
                whole.combine(&sum);
                continue;
            }
            for start in range.clone().step_by(GAP_BYTES as usize) {
                let end = range.end.min(start + GAP_BYTES);
                whole.update(&self.archive.read(self.start + start..self.start + end).await?);
            }
        }
        if !self.crc.matches(&whole) {
            self.is_damaged.store(true, Relaxed);
            return Err(self.mismatch());
        }
        Ok(())
    }

    fn mismatch(&self) -> Error {
        error!(Corrupt, "its {} bytes do not match the archive's CRC-32", self.len)
    }
}

impl Object for StoredMember {
    fn len(&self) -> u64 {
        self.len
    }

    fn version(&self) -> Option<Version> {
        // Without a version nothing comes from a cache, so the damage is found again.
        self.archive.version().filter(|_| !self.is_damaged.load(Relaxed))
    }

    fn read_cached(&self, offset: u64, into: &mut [u8]) -> bool {
        // After a mismatch the caller reads again by `read_into`, which can report it.
        offset + into.len() as u64 <= self.len
            && self.archive.read_cached(self.start + offset, into)
            && self.crc.note(offset, into)
    }

    fn read_into(&self, offset: u64, into: RegionMut) -> BoxFuture<'_, Result<RegionMut>> {
        let start = self.start + offset;
        let count = self.len.saturating_sub(offset).min(into.len() as u64);
        async move {
            let filled = self.archive.read_into(&(start..start + count), into.truncated(count as usize)).await?;
            if self.crc.note(offset, &filled) { Ok(filled) } else { Err(self.mismatch()) }
        }
        .boxed()
    }

    fn take_surplus(&self) -> u64 {
        self.archive.take_surplus()
    }

    fn has_changed(&self) -> BoxFuture<'_, Result<bool>> {
        async {
            self.archive.check_unchanged().await?;
            self.check_parts().await.map(|()| false)
        }
        .boxed()
    }
}

/// A member that the archive compresses, which cannot be read in part. Its first read inflates it, so that the reader
/// can refuse its length before that.
struct DeflatedMember {
    archive: Opened,
    stored: Range<u64>,
    len: u64,
    crc32: u32,
    bytes: OnceCell<Buffer>,
    _memory: Lease,
}

impl DeflatedMember {
    async fn inflate(&self) -> Result<Buffer> {
        let stored = self.archive.read(self.stored.clone()).await?;
        let len = self.len;
        let crc32 = self.crc32;
        blocking(move || inflate(&stored, len, crc32)).await?
    }
}

impl Object for DeflatedMember {
    fn len(&self) -> u64 {
        self.len
    }

    fn version(&self) -> Option<Version> {
        self.archive.version()
    }

    fn read_cached(&self, offset: u64, into: &mut [u8]) -> bool {
        let part = self.bytes.get().and_then(|bytes| bytes.get(offset as usize..offset as usize + into.len()));
        part.map(|bytes| into.copy_from_slice(bytes)).is_some()
    }

    fn read_into(&self, offset: u64, into: RegionMut) -> BoxFuture<'_, Result<RegionMut>> {
        async move {
            let bytes = self.bytes.get_or_try_init(|| self.inflate()).await?;
            let mut into = into.truncated(bytes.len().saturating_sub(offset as usize));
            self.read_cached(offset, &mut into);
            Ok(into)
        }
        .boxed()
    }

    fn take_surplus(&self) -> u64 {
        self.archive.take_surplus()
    }
}
