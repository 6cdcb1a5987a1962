//! Device and pinned memory. A *shadow* records which bytes are initialised, and which operations have touched them.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use crate::order::{Actor, Stamp};

/// The number of bytes that one page of the shadow describes.
pub const PAGE: u64 = 1024;
/// The value that memory holds where its contents are undefined.
pub const GARBAGE: u8 = 0xdb;
/// Device addresses come from ranges of this size that the host has reserved and cannot touch.
const RESERVATION: u64 = 64 << 30;
/// This bounds the shadow's size while pending work that nobody waits for keeps old records from being dropped.
const HISTORY_LIMIT: usize = 64;

/// A bit for each byte of a page.
pub type Bits = [u64; PAGE as usize / 64];
pub const NO_BITS: Bits = [0; _];

/// The bits of the page at `page` that lie in `range`.
pub fn bits_of(page: u64, range: &Range<u64>) -> Bits {
    let below = |limit: u64, word: u64| match limit.saturating_sub(word) {
        64.. => !0,
        count => (1 << count) - 1,
    };
    std::array::from_fn(|index| {
        let word = page + 64 * index as u64;
        below(range.end, word) & !below(range.start, word)
    })
}

fn merge(into: &mut Bits, from: &Bits) {
    into.iter_mut().zip(from).for_each(|(into, from)| *into |= from);
}

fn first_common(a: &Bits, b: &Bits) -> Option<u64> {
    let index = (0..a.len()).find(|&index| a[index] & b[index] != 0)?;
    Some(64 * index as u64 + u64::from((a[index] & b[index]).trailing_zeros()))
}

fn pages_of(range: &Range<u64>) -> impl Iterator<Item = u64> + use<> {
    (range.start / PAGE..range.end.div_ceil(PAGE)).map(|page| page * PAGE)
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Access {
    Read,
    Write,
    Atomic,
}

impl Access {
    pub const ALL: [Self; 3] = [Self::Read, Self::Write, Self::Atomic];

    pub fn conflicts_with(self, other: Self) -> bool {
        self != other || self == Self::Write
    }

    pub fn noun(self) -> &'static str {
        ["read", "write", "atomic access"][self as usize]
    }
}

/// The bytes that were touched, for each kind of [`Access`].
pub type Touched = [Bits; 3];

struct Record {
    by: Arc<Stamp>,
    touched: Touched,
    /// Whether a block that is still running left this record. Such a record does not count as a race within the same
    /// launch.
    partial: bool,
}

impl Record {
    fn is_concurrent(&self, actor: &Actor) -> bool {
        if self.by.number == actor.stamp.number { !self.partial } else { !actor.follows(&self.by) }
    }
}

#[derive(Default)]
struct Shadow {
    initialised: Bits,
    history: Vec<Record>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Device,
    /// A module's `.global` or `.const` variable.
    Variable,
    Pinned,
    /// The caller's own memory, pinned in place.
    Registered,
}

pub struct Allocation {
    pub range: Range<u64>,
    pub kind: Kind,
    pub device: usize,
    /// The stream and number of a stream-ordered allocation, which every use must follow.
    pub made_by: Option<(usize, u64)>,
    /// The time at which that operation ran, as in [`Stamp::known_from`].
    pub known_from: u64,
    /// The host memory that really holds the bytes.
    host: u64,
    shadow: HashMap<u64, Shadow>,
}

impl Allocation {
    pub fn is_host(&self) -> bool {
        matches!(self.kind, Kind::Pinned | Kind::Registered)
    }

    pub fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    fn host_address(&self, address: u64) -> *mut u8 {
        address.wrapping_sub(self.range.start).wrapping_add(self.host) as *mut u8
    }

    fn refusal(&self, actor: &Actor) -> Option<String> {
        if !self.is_host() && self.device != actor.device {
            return Some(format!("device {} uses memory of device {}", actor.device, self.device));
        }
        let (stream, number) = self.made_by?;
        let exists = self.known_from <= actor.stamp.number || actor.after.covers(stream, number);
        (!exists).then(|| format!("not ordered after the memory's allocation on stream {stream:#x}"))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.kind != Kind::Registered {
            // SAFETY: the mapping is this allocation's own. It stays reserved if the host knows its address, so that a
            // use after free faults.
            unsafe {
                if self.kind == Kind::Pinned {
                    libc::mmap(self.host as _, self.size() as _, libc::PROT_NONE, MAP_FLAGS | libc::MAP_FIXED, -1, 0);
                } else {
                    libc::munmap(self.host as _, self.size() as _);
                }
            }
        }
    }
}

const MAP_FLAGS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

fn map(size: u64, protection: i32) -> u64 {
    // SAFETY: a new anonymous mapping disturbs nothing.
    let address = unsafe { libc::mmap(std::ptr::null_mut(), size as usize, protection, MAP_FLAGS, -1, 0) };
    require!(address != libc::MAP_FAILED, "the simulator cannot map {size} bytes");
    address as u64
}

/// What a kernel's block may do in one page.
pub struct View {
    /// The host address of the page's first byte.
    pub data: *mut u8,
    pub initialised: Bits,
    /// The bytes that are in bounds and free of races with other blocks and operations.
    pub allowed: Touched,
}

#[derive(Default)]
pub struct Memory {
    allocations: BTreeMap<u64, Allocation>,
    unused: Range<u64>,
    reservations: Vec<Range<u64>>,
    /// The pinned memory that the running operation has written.
    pub host_writes: Vec<Range<u64>>,
}

impl Memory {
    pub fn allocate(&mut self, kind: Kind, device: usize, size: u64) -> u64 {
        let host = map(size, libc::PROT_READ | libc::PROT_WRITE);
        let start = if kind == Kind::Pinned {
            // SAFETY: the mapping is new and this long.
            unsafe { (host as *mut u8).write_bytes(GARBAGE, size as usize) };
            host
        } else {
            self.device_address(size)
        };
        self.insert(kind, device, start..start + size, host);
        start
    }

    /// Returns an unused address with a gap on both sides. A small allocation gets only the alignment that CUDA
    /// promises.
    fn device_address(&mut self, size: u64) -> u64 {
        const GAP: u64 = 1 << 16;
        if self.unused.end - self.unused.start < size + 4 * GAP {
            let length = RESERVATION.max(size + 4 * GAP);
            let start = map(length, libc::PROT_NONE);
            self.unused = start..start + length;
            self.reservations.push(self.unused.clone());
        }
        let start = (self.unused.start + GAP).next_multiple_of(GAP) + if size < 1 << 20 { 256 } else { 0 };
        self.unused.start = start + size;
        start
    }

    pub fn insert(&mut self, kind: Kind, device: usize, range: Range<u64>, host: u64) {
        let allocation = Allocation { range, kind, device, made_by: None, known_from: 0, host, shadow: HashMap::new() };
        self.allocations.insert(allocation.range.start, allocation);
    }

    pub fn remove(&mut self, start: u64) -> Option<Allocation> {
        self.allocations.remove(&start)
    }

    pub fn all(&self) -> impl Iterator<Item = &Allocation> {
        self.allocations.values()
    }

    pub fn find(&self, address: u64) -> Option<&Allocation> {
        let (_, allocation) = self.allocations.range(..=address).next_back()?;
        allocation.range.contains(&address).then_some(allocation)
    }

    pub fn find_mut(&mut self, address: u64) -> Option<&mut Allocation> {
        let (_, allocation) = self.allocations.range_mut(..=address).next_back()?;
        allocation.range.contains(&address).then_some(allocation)
    }

    /// Whether an address is in device memory, even if that has been freed.
    pub fn is_device_address(&self, address: u64) -> bool {
        self.reservations.iter().any(|range| range.contains(&address))
    }

    /// The allocation that holds all of a range, or what is wrong with the range.
    pub fn holder(&self, address: u64, size: u64) -> Result<&Allocation, String> {
        match self.allocations.range(..=address).next_back() {
            Some((_, found)) if address.saturating_add(size) <= found.range.end => Ok(found),
            Some((start, found)) if address - start < found.size() + PAGE => {
                Err(format!("out of bounds, at offset {} of an allocation of {} bytes", address - start, found.size()))
            }
            _ => Err("out of bounds: in no live allocation of device or pinned memory".to_owned()),
        }
    }

    /// Describes what is wrong with an access, if anything is.
    pub fn objection(&self, actor: &Actor, access: Access, address: u64, size: u64) -> Option<String> {
        let allocation = match self.holder(address, size) {
            Ok(allocation) => allocation,
            Err(objection) => return Some(objection),
        };
        let range = address..address + size;
        let in_page = |page| {
            let wanted = bits_of(page, &range);
            let shadow = allocation.shadow.get(&page);
            for record in shadow.iter().flat_map(|shadow| &shadow.history).filter(|record| record.is_concurrent(actor))
            {
                for other in Access::ALL.into_iter().filter(|&other| access.conflicts_with(other)) {
                    if let Some(byte) = first_common(&wanted, &record.touched[other as usize]) {
                        let block = if record.by.number == actor.stamp.number { "another block of " } else { "" };
                        let at = page + byte;
                        let other = other.noun();
                        return Some(format!("a race at {at:#x} with the {other} by {block}{}", record.by));
                    }
                }
            }
            if access == Access::Write || allocation.is_host() {
                return None;
            }
            let unset = shadow.map_or(NO_BITS, |shadow| shadow.initialised).map(|word| !word);
            let offset = page + first_common(&wanted, &unset)? - allocation.range.start;
            Some(format!(
                "uninitialised at offset {offset} of an allocation of {} bytes: nothing that comes before it writes there",
                allocation.size()
            ))
        };
        allocation.refusal(actor).or_else(|| pages_of(&range).find_map(in_page))
    }

    /// The page around `address`, unless the actor may not use its allocation at all.
    pub fn view(&self, actor: &Actor, address: u64) -> Option<View> {
        let allocation = self.find(address).filter(|allocation| allocation.refusal(actor).is_none())?;
        let page = address / PAGE * PAGE;
        let shadow = allocation.shadow.get(&page);
        let mut allowed = [bits_of(page, &allocation.range); 3];
        for record in shadow.iter().flat_map(|shadow| &shadow.history).filter(|record| record.is_concurrent(actor)) {
            for access in Access::ALL {
                for other in Access::ALL.into_iter().filter(|&other| access.conflicts_with(other)) {
                    let taken = &record.touched[other as usize];
                    allowed[access as usize].iter_mut().zip(taken).for_each(|(word, taken)| *word &= !taken);
                }
            }
        }
        let initialised = if allocation.is_host() { [!0; _] } else { shadow.map_or(NO_BITS, |page| page.initialised) };
        Some(View { data: allocation.host_address(page), initialised, allowed })
    }

    /// Remembers what an actor did in the page around `address`.
    pub fn record(&mut self, actor: &Actor, address: u64, touched: &Touched, partial: bool) {
        let page = address / PAGE * PAGE;
        let allocation = self.find_mut(address).expect("the access was checked");
        let mut written = touched[Access::Write as usize];
        merge(&mut written, &touched[Access::Atomic as usize]);
        let is_host_write = allocation.is_host() && written != NO_BITS;
        let Shadow { initialised, history } = allocation.shadow.entry(page).or_default();
        merge(initialised, &written);
        history.retain(|record| record.by.known_from > actor.horizon);
        match history.iter_mut().find(|record| record.by.number == actor.stamp.number && record.partial == partial) {
            Some(record) => record.touched.iter_mut().zip(touched).for_each(|(into, from)| merge(into, from)),
            None => {
                if history.len() == HISTORY_LIMIT {
                    history.remove(0);
                }
                history.reserve_exact(1);
                history.push(Record { by: actor.stamp.clone(), touched: *touched, partial });
            }
        }
        if is_host_write {
            match self.host_writes.last_mut() {
                Some(last) if last.end == page => last.end += PAGE,
                _ => self.host_writes.push(page..page + PAGE),
            }
        }
    }

    /// Checks and records an access to a whole range. An operation may read a byte twice, but write it only once.
    fn claim(&mut self, actor: &Actor, access: Access, address: u64, size: u64) -> &mut [u8] {
        if size == 0 {
            return &mut [];
        }
        if let Some(objection) = self.objection(actor, access, address, size) {
            violation!("{}: {} of {size} bytes at {address:#x}: {objection}", actor.stamp, access.noun());
        }
        let range = address..address + size;
        for page in pages_of(&range) {
            let mut touched = [NO_BITS; 3];
            touched[access as usize] = bits_of(page, &range);
            self.record(actor, page.max(address), &touched, false);
        }
        self.bytes(address, size)
    }

    fn bytes(&mut self, address: u64, size: u64) -> &mut [u8] {
        let host = self.holder(address, size).expect("the access was checked").host_address(address);
        // SAFETY: the range is inside a live allocation, which `self` keeps alive.
        unsafe { std::slice::from_raw_parts_mut(host, size as usize) }
    }

    pub fn read(&mut self, actor: &Actor, address: u64, size: u64) -> &[u8] {
        self.claim(actor, Access::Read, address, size)
    }

    pub fn write(&mut self, actor: &Actor, address: u64, size: u64) -> &mut [u8] {
        self.claim(actor, Access::Write, address, size)
    }

    /// Writes a range, and leaves its contents undefined.
    pub fn clobber(&mut self, actor: &Actor, address: u64, size: u64) {
        self.write(actor, address, size).fill(GARBAGE);
        self.mark(address..address + size, false);
    }

    /// Fills a module's variable, which no operation can have touched yet.
    pub fn preset(&mut self, address: u64, contents: &[u8]) {
        self.bytes(address, contents.len() as u64).copy_from_slice(contents);
        self.mark(address..address + contents.len() as u64, true);
    }

    fn mark(&mut self, range: Range<u64>, initialised: bool) {
        let Some(allocation) = self.find_mut(range.start) else { return };
        for page in pages_of(&range) {
            let words = &mut allocation.shadow.entry(page).or_default().initialised;
            for (word, bits) in words.iter_mut().zip(bits_of(page, &range)) {
                *word = if initialised { *word | bits } else { *word & !bits };
            }
        }
    }
}
