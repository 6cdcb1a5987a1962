//! The file in which the disk cache keeps the blocks of one object.
//!
//! | Part | Content |
//! |---|---|
//! | Header | The SHA-256 digest of the object's validator and length |
//! | Table | A [`BlockRecord`] for each block of the object |
//! | Blocks | Those that have been fetched, in the order of their arrival |
//!
//! Numbers are in the machine's byte order. Every method may block, unless it says otherwise.

use std::{
    fs::File,
    io,
    ops::Range,
    os::unix::fs::FileExt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use bytemuck::{Pod, Zeroable};
use ring::digest::{SHA256, digest};
use rustix::{fs::FallocateFlags, io::Errno};
use smallvec::{SmallVec, smallvec};
use tokio::sync::SemaphorePermit;

use super::{folder::DiskCache, lock::RangeLock};
use crate::{
    error::Result,
    io::sys::{self, Medium},
    zarr::codec::crc32c,
};

/// The unit that is fetched and kept. Receiving it costs about as much CPU time as making a request does.
pub const BLOCK: u64 = 64 << 10;

/// The unit that has a checksum, so that a small read verifies little more than it needs.
const PAGE: usize = 4096;

/// An entry's modification time says when it was last used, to within this.
const RECENCY: Duration = Duration::from_secs(1);

type EntryHeader = [u8; 32];

/// Where a block is in the file, or 0 if it is absent, and the checksums of its pages.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct BlockRecord {
    position: u64,
    checksums: [u32; BLOCK as usize / PAGE],
}

/// One content of an object.
#[derive(Clone, Copy)]
pub struct ObjectContent {
    header: EntryHeader,
    pub len: u64,
}

impl ObjectContent {
    pub fn new(validator: &str, len: u64) -> Self {
        Self { header: sha256(&format!("{len} {validator}")), len }
    }

    /// Widens `range` to whole blocks.
    pub fn blocks_around(&self, range: Range<u64>) -> Range<u64> {
        range.start - range.start % BLOCK..range.end.next_multiple_of(BLOCK).min(self.len)
    }

    /// Returns the checksum of the page at `offset`. It differs for the same bytes at another place or of another content.
    fn checksum(&self, offset: u64, page: &[u8]) -> u32 {
        let seed: u64 = bytemuck::pod_read_unaligned(&self.header[..8]);
        crc32c(page) ^ ((seed ^ offset).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
    }
}

/// Returns the position in an entry of the record of the block that holds `offset`.
fn record_position(offset: u64) -> u64 {
    size_of::<EntryHeader>() as u64 + offset / BLOCK * size_of::<BlockRecord>() as u64
}

fn sha256(text: &str) -> EntryHeader {
    digest(&SHA256, text.as_bytes()).as_ref().try_into().expect("a digest has 32 bytes")
}

/// An open entry. Dropping it may block.
pub struct Entry {
    cache: Arc<DiskCache>,
    name: u128,
    file: Arc<File>,
    medium: Medium,
    /// Whether the header has been seen to be that of the content which is being read.
    is_current: AtomicBool,
    _descriptor: SemaphorePermit<'static>,
}

impl Entry {
    /// Opens the entry of the object at `url`, and marks it as used. See [`DiskCache::open_entry`].
    pub fn open(cache: Arc<DiskCache>, url: &str, descriptor: SemaphorePermit<'static>) -> Result<Option<Self>> {
        let name = bytemuck::pod_read_unaligned(&sha256(url)[..16]);
        let Some((file, medium)) = cache.open_entry(name)? else { return Ok(None) };
        let modified = file.metadata().and_then(|status| status.modified());
        if !modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < RECENCY)) {
            let _ = file.set_modified(SystemTime::now());
        }
        let is_current = AtomicBool::new(false);
        Ok(Some(Self { cache, name, file: Arc::new(file), medium, is_current, _descriptor: descriptor }))
    }

    /// Returns the header, or `None` if nothing is kept yet.
    fn header(&self) -> Option<EntryHeader> {
        let mut header = EntryHeader::default();
        self.file.read_exact_at(&mut header, 0).ok().map(|()| header)
    }

    /// Returns the header if the entry seems to hold `range`, judging by one block, or anything if that is `None`.
    pub fn header_if_kept(&self, range: &Option<Range<u64>>) -> Option<EntryHeader> {
        let is_kept = |range: &Range<u64>| {
            let mut position = [0; 8];
            let _ = self.file.read_exact_at(&mut position, record_position(range.start.midpoint(range.end)));
            position != [0; 8]
        };
        self.header().filter(|_| range.as_ref().is_none_or(is_kept))
    }

    /// Returns whether `header`, which was read from this entry, is that of `content`. This does not block.
    pub fn confirm(&self, header: Option<EntryHeader>, content: &ObjectContent) -> bool {
        let is_current = header == Some(content.header);
        self.is_current.store(is_current, Relaxed);
        is_current
    }

    pub fn remove(&self) {
        self.cache.remove_entry(self.name);
    }

    /// Claims the download of the blocks in `range`, or the first download of all if that is `None`. The outer result is
    /// `None` if another reader has the claim, and the inner one if this file system has no locks.
    pub fn try_claim(&self, range: Option<Range<u64>>) -> Option<Option<RangeLock>> {
        let positions = match range.map(|range| 1 + range.start / BLOCK..1 + range.end.div_ceil(BLOCK)) {
            None => 0..1,
            // A long read does not wait for a neighbour with which it shares only its first or last block.
            Some(blocks) if blocks.end - blocks.start > 2 => blocks.start + 1..blocks.end - 1,
            Some(blocks) => blocks,
        };
        RangeLock::try_new(&self.file, positions).map_or(Some(None), |lock| lock.map(Some))
    }

    /// Fills `into` from `offset` if the page cache has all of it, and returns whether it did. This does not block.
    pub fn read_cached(&self, content: &ObjectContent, offset: u64, into: &mut [u8]) -> bool {
        let read = |position, into: &mut [u8]| match self.medium {
            Medium::Memory => self.file.read_exact_at(into, position).is_ok(),
            Medium::LocalDisk => sys::read_cached(&self.file, position, into),
            Medium::Fuse | Medium::Other => false,
        };
        self.is_current.load(Relaxed) && missing_parts(content, offset, into, read).next().is_none()
    }

    /// Fills as much of `into` from `offset` as is kept and intact, and returns the least range that covers the rest.
    pub fn read(&self, content: &ObjectContent, offset: u64, into: &mut [u8]) -> Option<Range<u64>> {
        if !self.is_current.load(Relaxed) && !self.confirm(self.header(), content) {
            return Some(offset..offset + into.len() as u64);
        }
        let read = |position, into: &mut [u8]| self.file.read_exact_at(into, position).is_ok();
        missing_parts(content, offset, into, read).reduce(|first, last| first.start..last.end)
    }

    /// Keeps `blocks`, which begin at `offset` of the object, if there is room. A failure is only a warning.
    pub fn write(&self, content: &ObjectContent, offset: u64, blocks: &[u8]) {
        if let Err(error) = self.append(content, offset, blocks) {
            self.cache.warn_once(&error);
        }
    }

    fn append(&self, content: &ObjectContent, offset: u64, blocks: &[u8]) -> io::Result<()> {
        let table_end = record_position(content.len + BLOCK - 1);
        // The blocks of another content are dropped.
        let kept = |len: u64| if self.header() == Some(content.header) { len } else { 0 };
        let alignment = if content.len > BLOCK { PAGE as u64 } else { 1 };
        let start = |len: u64| kept(len).max(table_end).next_multiple_of(alignment);
        let resize = |len: u64| {
            let position = start(len);
            if kept(len) == 0 {
                self.file.set_len(0)?;
                self.file.write_all_at(&content.header, 0)?;
            }
            self.extend(position, blocks.len() as u64).map(|()| position)
        };
        let Some(position) = self.cache.grow(&self.file, |len| start(len) + blocks.len() as u64, resize)? else {
            return Ok(());
        };
        self.file.write_all_at(blocks, position)?;
        let record = |(number, block): (usize, &[u8])| {
            let skipped = number as u64 * BLOCK;
            let mut record = BlockRecord { position: position + skipped, ..BlockRecord::zeroed() };
            let pages = block.chunks(PAGE).zip((offset + skipped..).step_by(PAGE));
            record.checksums.iter_mut().zip(pages).for_each(|(sum, (page, at))| *sum = content.checksum(at, page));
            record
        };
        let records: Vec<_> = blocks.chunks(BLOCK as usize).enumerate().map(record).collect();
        self.file.write_all_at(bytemuck::cast_slice(&records), record_position(offset))?;
        self.is_current.store(true, Relaxed);
        Ok(())
    }

    /// Makes the file end with `len` new bytes at `position`. A full disk leaves its length as it was.
    fn extend(&self, position: u64, len: u64) -> io::Result<()> {
        let before = self.file.metadata()?.len();
        match rustix::fs::fallocate(&*self.file, FallocateFlags::empty(), position, len) {
            Ok(()) => Ok(()),
            Err(Errno::OPNOTSUPP) => self.file.set_len(position + len),
            Err(error) => self.file.set_len(before).and(Err(error.into())),
        }
    }
}

/// Fills `into` block by block as the iterator advances, and yields each range of the object that could not be filled.
/// `read` fills a slice from a position of the entry, and returns whether it could.
fn missing_parts(
    content: &ObjectContent,
    offset: u64,
    mut into: &mut [u8],
    read: impl Fn(u64, &mut [u8]) -> bool,
) -> impl Iterator<Item = Range<u64>> {
    let count = (offset + into.len() as u64).div_ceil(BLOCK) - offset / BLOCK;
    let mut records: SmallVec<[BlockRecord; 8]> = smallvec![BlockRecord::zeroed(); count as usize];
    if !read(record_position(offset), bytemuck::cast_slice_mut(&mut records)) {
        records.fill(BlockRecord::zeroed());
    }
    let mut next = offset;
    records.into_iter().filter_map(move |record| {
        let start = next;
        let len = into.len().min((BLOCK - start % BLOCK) as usize);
        let part = into.split_off_mut(..len).expect("the part is within the rest");
        next += len as u64;
        (!read_in_block(content, &record, start, part, &read)).then_some(start..next)
    })
}

/// Fills `into` from `offset`, all within the block of `record`, and returns whether its pages are there and intact.
fn read_in_block(
    content: &ObjectContent,
    record: &BlockRecord,
    offset: u64,
    into: &mut [u8],
    read: impl Fn(u64, &mut [u8]) -> bool,
) -> bool {
    let head = offset as usize % PAGE;
    let start = offset - head as u64;
    let len = ((offset + into.len() as u64).next_multiple_of(PAGE as u64).min(content.len) - start) as usize;
    let read_pages = |pages: &mut [u8]| {
        let checksums = &record.checksums[(start % BLOCK) as usize / PAGE..];
        let is_intact = |((page, at), &sum)| content.checksum(at, page) == sum;
        read(record.position + start % BLOCK, pages)
            && pages.chunks(PAGE).zip((start..).step_by(PAGE)).zip(checksums).all(is_intact)
    };
    if !(1..i64::MAX as u64 / 2).contains(&record.position) {
        return false;
    }
    if len == into.len() {
        return read_pages(into);
    }
    let mut pages = vec![0; len];
    read_pages(&mut pages) && {
        into.copy_from_slice(&pages[head..][..into.len()]);
        true
    }
}
