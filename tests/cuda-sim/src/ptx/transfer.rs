//! Loads, stores and atomic updates, in every state space.

use super::integer::Update;
use super::opcode::Type;
use super::watch::{Request, Watch, Who, some_lanes};
use super::{LANES, Mask, Register, Row, Space, assign, lanes};
use crate::memory::Access;

const SECTOR: u64 = 32;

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
    pub fn run(
        &self,
        spaces: &mut Spaces,
        warp: usize,
        rows: &mut [Row],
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
        run(self, spaces, warp, rows, locals, mask)
    }

    fn run_sized<const ELEMENT: usize, const SIZE: usize>(
        &self,
        spaces: &mut Spaces,
        warp: usize,
        rows: &mut [Row],
        locals: &mut Locals,
        mask: Mask,
    ) -> Result<(), Fault> {
        let request = Request {
            access: self.access,
            reads: !matches!(self.direction, Direction::Store),
            read_only: matches!(self.direction, Direction::Load { read_only: true }),
        };
        let window = self.space.window();
        let kept = if window == 0 { u64::MAX } else { u64::MAX >> (64 - Space::WINDOW_BITS) };
        let addresses = rows[self.base].map(|base| (base.wrapping_add(self.offset) & kept) + window);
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

        // Most loads give every lane the same value, and one check serves for all. A refusal is left to the lanes.
        let first_lane = mask.trailing_zeros() as usize;
        let first = addresses[first_lane];
        let differing = (0..LANES).fold(0, |all, lane| all | u32::from(addresses[lane] != first) << lane);
        if matches!(self.direction, Direction::Load { .. })
            && differing & mask == 0
            && !mask.is_power_of_two()
            && Space::of_generic(first) != Space::Local
            && let Ok(data) = self.locate::<SIZE>(spaces, locals, &request, first, some_lanes(warp))
        {
            for (index, &value) in values.iter().enumerate() {
                assign(&mut rows[value], &[load(data, index); LANES], mask);
            }
            self.count_sectors(spaces, &addresses, 1 << first_lane);
            return Ok(());
        }

        for lane in lanes(mask) {
            let (address, thread) = (addresses[lane], (warp * LANES + lane) as Who);
            let data = self.locate::<SIZE>(spaces, locals, &request, address, thread).map_err(|reason| {
                (lane, format!("{} of {SIZE} bytes at {address:#x}: {reason}", self.access.noun()))
            })?;
            for (index, &value) in values.iter().enumerate() {
                match &self.direction {
                    Direction::Load { .. } => rows[value][lane] = load(data, index),
                    Direction::Store => store(data, index, rows[value][lane]),
                    Direction::Update(update, [b, c]) => {
                        let old = load(data, index);
                        store(data, index, update(old, rows[*b][lane], rows[*c][lane]));
                        rows[value][lane] = old;
                    }
                }
            }
        }
        self.count_sectors(spaces, &addresses, mask);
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
        match if self.space == Space::Generic { Space::of_generic(address) } else { self.space } {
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

    fn count_sectors(&self, spaces: &mut Spaces, addresses: &Row, mask: Mask) {
        let is_global = || Space::of_generic(addresses[mask.trailing_zeros() as usize]) == Space::Global;
        if !(self.space == Space::Global || self.space == Space::Generic && is_global()) {
            return;
        }
        let (mut sectors, mut count, mut highest) = ([0; LANES], 0, 0);
        for sector in lanes(mask).map(|lane| addresses[lane] / SECTOR) {
            if sector > highest || sector < highest && !sectors[..count].contains(&sector) {
                sectors[count] = sector;
                count += 1;
                highest = highest.max(sector);
            }
        }
        match self.direction {
            Direction::Load { .. } => spaces.sectors_read += count as u64,
            _ => spaces.sectors_written += count as u64,
        }
    }
}
