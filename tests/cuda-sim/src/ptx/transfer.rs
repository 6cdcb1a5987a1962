//! Loads, stores and atomic updates, in every state space.

use super::cycles::Cycles;
use super::integer::Update;
use super::opcode::Type;
use super::registers::Registers;
use super::watch::{Request, Watch, Who, some_lanes};
use super::{LANES, Mask, Register, Row, Space, lanes};
use crate::memory::Access;

pub const SECTOR: u64 = 32;

pub enum Direction {
    Load { read_only: bool },
    Store,
    Update(Update, [Register; 2]),
}

pub struct Transfer {
    pub direction: Direction,
    pub access: Access,
    pub space: Space,
    pub ty: Type,
    pub base: Register,
    pub offset: u64,
    /// The elements loaded or stored, or where an update puts the old value.
    pub values: Vec<Register>,
}

/// The memory of a running block, and its traffic.
pub struct Spaces<'a> {
    pub watch: Watch<'a>,
    pub parameters: Vec<u8>,
    pub sectors_read: u64,
    pub sectors_written: u64,
    pub cycles: Option<Cycles>,
}

/// The local memory of a warp's lanes, one after the other.
pub struct Locals {
    bytes: Vec<u8>,
    initialised: Vec<bool>,
}

impl Locals {
    pub fn new(size: usize) -> Self {
        Self { bytes: vec![0; size * LANES], initialised: vec![false; size * LANES] }
    }

    fn access(&mut self, request: &Request, lane: usize, offset: usize, size: usize) -> Result<*mut u8, &'static str> {
        let frame = self.bytes.len() / LANES;
        if offset + size > frame {
            return Err("out of bounds of local memory");
        }
        let start = lane * frame + offset;
        let initialised = &mut self.initialised[start..start + size];
        if request.reads && initialised.contains(&false) {
            return Err("uninitialised local memory");
        }
        initialised.fill(true);
        Ok(self.bytes[start..].as_mut_ptr())
    }
}

/// A lane, and what it did wrong.
pub type Fault = (usize, String);

impl Transfer {
    /// The bytes that each lane accesses.
    pub fn size(&self) -> usize {
        self.ty.bytes() * self.values.len()
    }

    /// The generic address that a lane accesses, from the value of its base register.
    #[inline(always)]
    pub fn address(&self, base: u64) -> u64 {
        let window = self.space.window();
        let kept = if window == 0 { u64::MAX } else { u64::MAX >> (64 - Space::WINDOW_BITS) };
        (base.wrapping_add(self.offset) & kept) + window
    }

    #[inline(always)]
    pub fn space_of(&self, address: u64) -> Space {
        if self.space == Space::Generic { Space::of_generic(address) } else { self.space }
    }

    pub fn run(
        &self,
        spaces: &mut Spaces,
        warp: usize,
        registers: &mut Registers,
        locals: &mut Locals,
        mask: Mask,
    ) -> Result<(), Fault> {
        let run = match (self.ty.bytes(), self.values.len()) {
            (1, 1) => Self::run_sized::<1, 1>,
            (1, 2) => Self::run_sized::<1, 2>,
            (1, _) => Self::run_sized::<1, 4>,
            (2, 1) => Self::run_sized::<2, 2>,
            (2, 2) => Self::run_sized::<2, 4>,
            (2, _) => Self::run_sized::<2, 8>,
            (4, 1) => Self::run_sized::<4, 4>,
            (4, 2) => Self::run_sized::<4, 8>,
            (4, _) => Self::run_sized::<4, 16>,
            (_, 1) => Self::run_sized::<8, 8>,
            _ => Self::run_sized::<8, 16>,
        };
        run(self, spaces, warp, registers, locals, mask)
    }

    fn run_sized<const ELEMENT: usize, const SIZE: usize>(
        &self,
        spaces: &mut Spaces,
        warp: usize,
        registers: &mut Registers,
        locals: &mut Locals,
        mask: Mask,
    ) -> Result<(), Fault> {
        let request = Request {
            access: self.access,
            reads: !matches!(self.direction, Direction::Store),
            read_only: matches!(self.direction, Direction::Load { read_only: true }),
        };
        let values = &self.values[..SIZE / ELEMENT];
        let load = |data: *mut u8, index: usize| {
            let mut bytes = [0; 8];
            // SAFETY: `locate` has checked `SIZE` bytes at `data`.
            unsafe { data.add(index * ELEMENT).copy_to_nonoverlapping(bytes.as_mut_ptr(), ELEMENT) };
            self.ty.extend(u64::from_le_bytes(bytes))
        };
        // SAFETY: as for `load`.
        let store = |data: *mut u8, index: usize, value: u64| unsafe {
            data.add(index * ELEMENT).copy_from_nonoverlapping(value.to_le_bytes().as_ptr(), ELEMENT);
        };

        let first_lane = mask.trailing_zeros() as usize;
        let first = self.address(registers.get(self.base, first_lane));
        let thread = |lane: usize| (warp * LANES + lane) as Who;
        let is_alone = mask.is_power_of_two();
        let is_uniform = registers.scalar(self.base, mask).is_some() || {
            let [bases] = registers.rows([self.base]);
            mask & (0..LANES).fold(0, |all, lane| all | Mask::from(bases[lane] != bases[first_lane]) << lane) == 0
        };

        // Most loads give every lane the same value, so one check serves for all. If that check fails, each lane is
        // checked alone.
        let is_load = matches!(self.direction, Direction::Load { .. });
        let who = if is_alone { thread(first_lane) } else { some_lanes(warp) };
        if (is_alone && !matches!(self.direction, Direction::Update(..))
            || is_uniform && is_load && self.space_of(first) != Space::Local)
            && let Ok(data) = self.locate::<SIZE>(spaces, locals, &request, first, who)
        {
            for (index, &value) in values.iter().enumerate() {
                if is_load {
                    registers.set_scalar(value, load(data, index), mask);
                } else {
                    store(data, index, registers.get(value, first_lane));
                }
            }
            self.count_sectors(spaces, first, || 1);
            return Ok(());
        }

        let [bases] = registers.rows([self.base]);
        let mut addresses = [0; LANES];
        let mut strays = 0;
        for lane in 0..LANES {
            addresses[lane] = self.address(bases[lane]);
            strays |= addresses[lane].wrapping_sub((lane * SIZE) as u64) ^ first;
        }
        let mut places = [std::ptr::null_mut(); LANES];
        if mask == Mask::MAX
            && strays == 0
            && matches!(self.space_of(first), Space::Global | Space::Shared)
            && let Some(data) = spaces.watch.access_fresh_row::<SIZE>(&request, first, warp)
        {
            (0..LANES).for_each(|lane| places[lane] = data.wrapping_add(lane * SIZE));
        } else {
            for lane in lanes(mask) {
                let address = addresses[lane];
                places[lane] =
                    self.locate::<SIZE>(spaces, locals, &request, address, thread(lane)).map_err(|reason| {
                        (lane, format!("{} of {SIZE} bytes at {address:#x}: {reason}", self.access.noun()))
                    })?;
            }
        }
        for (index, &value) in values.iter().enumerate() {
            let mut loaded = [0; LANES];
            match &self.direction {
                Direction::Load { .. } => lanes(mask).for_each(|lane| loaded[lane] = load(places[lane], index)),
                Direction::Store => {
                    let [stored] = registers.rows([value]);
                    lanes(mask).for_each(|lane| store(places[lane], index, stored[lane]));
                    continue;
                }
                Direction::Update(update, sources) => {
                    let [b, c] = registers.rows(*sources);
                    for lane in lanes(mask) {
                        loaded[lane] = load(places[lane], index);
                        store(places[lane], index, update(loaded[lane], b[lane], c[lane]));
                    }
                }
            }
            registers.set_row(value, &loaded, mask);
        }
        self.count_sectors(spaces, first, || distinct_sectors(&addresses, mask));
        Ok(())
    }

    /// Checks one access, and gives the host address of its bytes.
    #[inline(always)]
    fn locate<const SIZE: usize>(
        &self,
        spaces: &mut Spaces,
        locals: &mut Locals,
        request: &Request,
        address: u64,
        who: Who,
    ) -> Result<*mut u8, String> {
        if !address.is_multiple_of(SIZE as u64) {
            return Err("misaligned".to_owned());
        }
        let offset = address as u32 as usize;
        match self.space_of(address) {
            Space::Local => Ok(locals.access(request, who as usize % LANES, offset, SIZE)?),
            Space::Parameter => match spaces.parameters.get_mut(offset..offset + SIZE) {
                Some(bytes) if self.access == Access::Read => Ok(bytes.as_mut_ptr()),
                _ => Err("out of bounds of the parameters, or not a read of them".to_owned()),
            },
            _ => spaces
                .watch
                .access::<SIZE>(request, address, who)
                .map_err(|refusal| spaces.watch.explain(refusal, self.access, address, SIZE)),
        }
    }

    /// Counts the sectors of an access whose first lane is at `address`, if that is in global memory.
    #[inline(always)]
    fn count_sectors(&self, spaces: &mut Spaces, address: u64, count: impl FnOnce() -> usize) {
        match self.direction {
            _ if self.space_of(address) != Space::Global => {}
            Direction::Load { .. } => spaces.sectors_read += count() as u64,
            _ => spaces.sectors_written += count() as u64,
        }
    }
}

fn distinct_sectors(addresses: &Row, mask: Mask) -> usize {
    let mut sectors = [0; LANES];
    let mut count = 0;
    let mut highest = 0;
    for sector in lanes(mask).map(|lane| addresses[lane] / SECTOR) {
        if sector > highest || sector < highest && !sectors[..count].contains(&sector) {
            sectors[count] = sector;
            count += 1;
            highest = highest.max(sector);
        }
    }
    count
}
