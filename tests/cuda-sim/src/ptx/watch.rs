//! Checks each access of a running block to global and shared memory, and finds races among its threads.
//!
//! Time advances at each barrier. For each byte and kind of access, a cell says who last made one, and when. When the
//! block ends, what it touched goes into the memory's shadow, against which later blocks and operations are checked.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::ops::Range;

use super::{LANES, Mask, Space, lanes};
use crate::memory::{Access, Memory, NO_BITS, PAGE, Touched, View, bits_of};
use crate::order::Actor;

/// A thread of the block, [`some_lanes`] of a warp, or [`SOME_WARPS`].
pub type Who = u32;
const MAX_THREADS: Who = 1024;
const SOME_WARPS: Who = 2047;
const WHO_BITS: u32 = 11;
/// At either limit the block's cells are forgotten, which bounds their size and can hide a race but not invent one.
const TIME_LIMIT: u32 = 1 << (32 - WHO_BITS);
const PAGE_LIMIT: usize = 1 << 14;
const CACHE_SLOTS: usize = 1024;
const NO_PAGE: (u64, usize) = (u64::MAX, 0);

pub fn some_lanes(warp: usize) -> Who {
    MAX_THREADS + warp as Who
}

fn warp_of(who: Who) -> usize {
    (if who < MAX_THREADS { who / LANES as Who } else { who - MAX_THREADS }) as usize
}

/// A bit for each of 64 bytes, of everything that an access to them is checked against. It fills one cache line.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Flags {
    initialised: u64,
    allowed: [u64; 3],
    touched: [u64; 3],
}

struct Page {
    /// An address in the page that belongs to its allocation.
    address: u64,
    /// The host address of the page's first byte.
    data: *mut u8,
    flags: [Flags; PAGE as usize / 64],
    /// A cell is meaningful only where `touched` has its bit set.
    cells: Box<[[u32; PAGE as usize]; 3]>,
}

impl Page {
    fn new(address: u64, view: &View, cells: Box<[[u32; PAGE as usize]; 3]>) -> Self {
        let [read, write, atomic] = &view.allowed;
        let flags = std::array::from_fn(|word| Flags {
            initialised: view.initialised[word],
            allowed: [read[word], write[word], atomic[word]],
            touched: [0; 3],
        });
        Self { address, data: view.data, flags, cells }
    }

    fn touched(&self) -> Touched {
        std::array::from_fn(|access| std::array::from_fn(|word| self.flags[word].touched[access]))
    }
}

/// Hashes the number of a page or a sector by one multiplication.
#[derive(Default)]
pub struct NumberHasher(u64);

impl Hasher for NumberHasher {
    fn write(&mut self, _: &[u8]) {
        unreachable!("the keys are `u64`");
    }

    fn write_u64(&mut self, number: u64) {
        self.0 = scramble(number).rotate_left(32);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

pub type NumberMap<T> = HashMap<u64, T, BuildHasherDefault<NumberHasher>>;

/// The times at which threads last met at a barrier.
#[derive(Default)]
struct Barriers {
    now: u32,
    block: u32,
    warps: [u32; 32],
    /// For a warp that had a barrier among only some lanes: the time up to which each lane follows each other.
    pairs: [Option<Box<[[u32; LANES]; LANES]>>; 32],
}

impl Barriers {
    /// Whether the access in `cell` happens before one that `who` makes now.
    #[inline(always)]
    fn orders(&self, cell: u32, who: Who) -> bool {
        let other = cell & SOME_WARPS;
        let time = cell >> WHO_BITS;
        let warp = warp_of(who);
        if time < self.block || other == who && who < MAX_THREADS {
            return true;
        }
        if warp_of(other) != warp {
            return false;
        }
        // The lanes that made up `some_lanes` are not recorded, so any barrier that this lane was in counts for them.
        let lane = who as usize % LANES;
        let other_lane = if other < MAX_THREADS { other as usize % LANES } else { lane };
        time < self.warps[warp]
            || who < MAX_THREADS && self.pairs[warp].as_ref().is_some_and(|pairs| time < pairs[lane][other_lane])
    }

    /// The cell for an access by `who` that is not ordered after the `other` access in `earlier`, unless they race.
    #[inline(always)]
    fn overlap(&self, access: Access, who: Who, other: Access, earlier: u32) -> Result<u32, Refusal> {
        if access.conflicts_with(other) {
            return Err(Refusal::Race(other, earlier & SOME_WARPS));
        }
        let same_warp = warp_of(earlier & SOME_WARPS) == warp_of(who);
        Ok(self.now << WHO_BITS | if same_warp { some_lanes(warp_of(who)) } else { SOME_WARPS })
    }
}

pub struct Watch<'a> {
    memory: &'a mut Memory,
    actor: &'a Actor,
    /// Each shared variable's generic addresses and contents.
    shared: Vec<(Range<u64>, Vec<u8>)>,
    pages: Vec<Page>,
    spare_cells: Vec<Box<[[u32; PAGE as usize]; 3]>>,
    index: NumberMap<usize>,
    cache: Box<[(u64, usize); CACHE_SLOTS]>,
    barriers: Barriers,
}

impl<'a> Watch<'a> {
    pub fn new(memory: &'a mut Memory, actor: &'a Actor, shared: impl Iterator<Item = Range<u64>>) -> Self {
        let window = Space::Shared.window();
        let shared = shared.map(|at| (window + at.start..window + at.end, vec![0; (at.end - at.start) as usize]));
        Self {
            memory,
            actor,
            shared: shared.collect(),
            pages: Vec::new(),
            spare_cells: Vec::new(),
            index: NumberMap::default(),
            cache: Box::new([NO_PAGE; _]),
            barriers: Barriers::default(),
        }
    }

    pub fn block_barrier(&mut self) {
        self.barriers.block = self.advance();
    }

    /// A barrier among `members` of a warp, of which `alive` have not exited.
    pub fn warp_barrier(&mut self, warp: usize, members: Mask, alive: Mask) {
        let now = self.advance();
        if alive & !members == 0 {
            self.barriers.warps[warp] = now;
            return;
        }
        let pairs = self.barriers.pairs[warp].get_or_insert_default();
        let known = |other: usize| lanes(members).map(|lane| pairs[lane][other]).max().unwrap_or(0);
        let joined = std::array::from_fn(|other| if members >> other & 1 != 0 { now } else { known(other) });
        lanes(members).for_each(|lane| pairs[lane] = joined);
    }

    fn advance(&mut self) -> u32 {
        if self.barriers.now + 1 == TIME_LIMIT {
            self.flush(true);
        }
        self.barriers.now += 1;
        self.barriers.now
    }

    /// Hands what the block touched to the memory's shadow. `partial` says that the block goes on.
    pub fn flush(&mut self, partial: bool) {
        self.index.clear();
        let mut kept = 0;
        for index in 0..self.pages.len() {
            let page = &mut self.pages[index];
            let number = page.address / PAGE;
            self.cache[slot(number)] = NO_PAGE;
            if Space::of_generic(page.address) != Space::Shared {
                self.memory.record(self.actor, page.address, &page.touched(), partial);
            } else if partial {
                page.flags.iter_mut().for_each(|flags| flags.touched = [0; 3]);
                self.index.insert(number, kept);
                self.pages.swap(kept, index);
                kept += 1;
            }
        }
        self.spare_cells.extend(self.pages.drain(kept..).map(|page| page.cells));
        self.barriers = Barriers::default();
    }

    #[cold]
    fn open(&mut self, address: u64) -> Option<usize> {
        let number = address / PAGE;
        if !self.index.contains_key(&number) {
            if self.pages.len() == PAGE_LIMIT {
                self.flush(true);
            }
            let view = match self.shared.iter_mut().find(|(range, _)| range.contains(&address)) {
                Some((range, contents)) => View {
                    data: contents.as_mut_ptr().wrapping_add((number * PAGE).wrapping_sub(range.start) as usize),
                    initialised: NO_BITS,
                    allowed: [bits_of(number * PAGE, range); 3],
                },
                None => self.memory.view(self.actor, address)?,
            };
            let cells = self.spare_cells.pop().unwrap_or_else(|| Box::new([[0; _]; 3]));
            self.index.insert(number, self.pages.len());
            self.pages.push(Page::new(address, &view, cells));
        }
        self.cache[slot(number)] = (number, self.index[&number]);
        Some(self.index[&number])
    }

    #[inline(always)]
    fn page_index(&mut self, address: u64) -> Option<usize> {
        match self.cache[slot(address / PAGE)] {
            (number, index) if number == address / PAGE => Some(index),
            _ => self.open(address),
        }
    }

    /// Checks and records an access of `SIZE` bytes by every lane of a warp, each just after the lane before, and gives
    /// the host address of the first. It does nothing unless all is well, and the block has not touched those bytes.
    #[inline(always)]
    pub fn access_fresh_row<const SIZE: usize>(
        &mut self,
        request: &Request,
        address: u64,
        warp: usize,
    ) -> Option<*mut u8> {
        let start = (address % PAGE) as usize;
        let end = start + SIZE * LANES;
        if end > PAGE as usize || !start.is_multiple_of(SIZE) {
            return None;
        }
        let index = self.page_index(address)?;
        let page = &mut self.pages[index];
        let access = request.access as usize;
        let words = start / 64..end.div_ceil(64);
        let bits = |word: usize| {
            u64::MAX << start.saturating_sub(64 * word) & u64::MAX >> (64 * word + 64).saturating_sub(end)
        };
        for word in words.clone() {
            let Flags { initialised, allowed, touched } = &page.flags[word];
            let unset = if request.reads { !initialised } else { 0 };
            if (unset | !allowed[access] | touched[0] | touched[1] | touched[2]) & bits(word) != 0 {
                return None;
            }
        }
        for word in words {
            page.flags[word].touched[access] |= bits(word);
            page.flags[word].initialised |= bits(word);
        }
        let first_cell = self.barriers.now << WHO_BITS | (warp * LANES) as Who;
        for (byte, cell) in (0..).zip(&mut page.cells[access][start..end]) {
            *cell = first_cell + byte / SIZE as u32;
        }
        Some(page.data.wrapping_add(start))
    }

    /// Checks and records an aligned access of `SIZE` bytes, and gives their host address.
    #[inline(always)]
    pub fn access<const SIZE: usize>(&mut self, request: &Request, address: u64, who: Who) -> Result<*mut u8, Refusal> {
        let index = self.page_index(address).ok_or(Refusal::Memory)?;
        let page = &mut self.pages[index];
        let barriers = &self.barriers;
        let access = request.access;
        let offset = (address % PAGE) as usize / SIZE * SIZE;
        let flags = &mut page.flags[offset / 64];
        let bits = ((1 << SIZE) - 1) << (offset % 64);
        if !flags.allowed[access as usize] & bits != 0 {
            return Err(Refusal::Memory);
        }
        if request.reads && !flags.initialised & bits != 0 {
            return Err(Refusal::Uninitialised);
        }

        let mut cell = [barriers.now << WHO_BITS | who; SIZE];
        for other in Access::ALL {
            let touched = (flags.touched[other as usize] & bits) >> (offset % 64);
            if touched == 0 {
                continue;
            }
            if request.read_only && other != Access::Read {
                return Err(Refusal::NotReadOnly);
            }
            let earlier = &page.cells[other as usize][offset..offset + SIZE];
            // Bytes are mostly accessed in the same groups each time, and then one check serves for all.
            if touched == (1 << SIZE) - 1 && earlier == [earlier[0]; SIZE] {
                if !barriers.orders(earlier[0], who) {
                    cell = [barriers.overlap(access, who, other, earlier[0])?; SIZE];
                }
                continue;
            }
            for byte in lanes(touched as Mask) {
                if !barriers.orders(earlier[byte], who) {
                    cell[byte] = barriers.overlap(access, who, other, earlier[byte])?;
                }
            }
        }
        page.cells[access as usize][offset..offset + SIZE].copy_from_slice(&cell);
        flags.touched[access as usize] |= bits;
        flags.initialised |= bits;
        Ok(page.data.wrapping_add(offset))
    }

    #[cold]
    pub fn explain(&self, refusal: Refusal, access: Access, address: u64, size: usize) -> String {
        let is_shared = Space::of_generic(address) == Space::Shared;
        match refusal {
            Refusal::Memory if is_shared => "out of bounds of every shared variable".to_owned(),
            Refusal::Uninitialised if is_shared => "uninitialised shared memory, or a missing barrier".to_owned(),
            Refusal::Memory | Refusal::Uninitialised => self
                .memory
                .objection(self.actor, access, address, size as u64)
                .unwrap_or_else(|| format!("two allocations share a page of {PAGE} bytes, which is not modelled")),
            Refusal::NotReadOnly => "a non-coherent load of memory that the kernel writes".to_owned(),
            Refusal::Race(other, who) => {
                let who = match who {
                    ..MAX_THREADS => format!("thread {who}"),
                    SOME_WARPS => "several warps".to_owned(),
                    _ => format!("several lanes of warp {}", warp_of(who)),
                };
                format!("a race with the {} by {who}: a barrier is missing", other.noun())
            }
        }
    }
}

/// Planes of shuffled data lie a power of two apart, so the low bits alone would collide.
fn scramble(number: u64) -> u64 {
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn slot(number: u64) -> usize {
    (scramble(number) >> (64 - CACHE_SLOTS.ilog2())) as usize
}

pub struct Request {
    pub access: Access,
    /// Whether the old contents are used.
    pub reads: bool,
    /// Whether the load promises that the kernel never writes there.
    pub read_only: bool,
}

pub enum Refusal {
    /// The access is out of bounds, or races with another block or operation.
    Memory,
    Uninitialised,
    NotReadOnly,
    Race(Access, Who),
}
