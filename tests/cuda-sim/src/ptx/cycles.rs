//! The counts behind the `count_cycles` setting: chains of dependent instructions, active lanes and bank conflicts.
//!
//! A warp issues one instruction a cycle, in order, and waits for its operands. The latencies are assumed round
//! figures, so the counts compare kernels and are no GPU's times.

use std::collections::VecDeque;

use super::collective::Exchange;
use super::registers::Registers;
use super::transfer::{Direction, SECTOR, Transfer};
use super::watch::NumberMap;
use super::{Action, Instruction, LANES, Mask, Register, Row, Space, lanes};
use crate::memory::Access;

const ARITHMETIC_LATENCY: u64 = 5;
const SHARED_LATENCY: u64 = 30;
const CACHE_LATENCY: u64 = 35;
const GLOBAL_LATENCY: u64 = 250;
/// A block's cache holds up to this many of the sectors that it fetched last.
const CACHED_SECTORS: usize = 1024;
const BANKS: usize = 32;
const BANK_BYTES: usize = 4;

pub struct WarpClock {
    /// The first cycle in which the next instruction can issue.
    pub now: u64,
    /// The cycle from which each register can be read.
    ready: Vec<u64>,
}

impl WarpClock {
    pub fn new(registers: usize) -> Self {
        Self { now: 0, ready: vec![0; registers] }
    }

    /// Waits for the guard and the sources of an instruction, and returns the cycle in which it issues.
    fn issue(&mut self, instruction: &Instruction, sources: &[&[Register]]) -> u64 {
        // The further steps of a split instruction share the cycle of the first.
        let earliest = self.now - u64::from(!instruction.counted && self.now > 0);
        let guard = instruction.guard.map(|(predicate, _)| predicate);
        let awaited = sources.iter().copied().flatten().chain(&guard);
        let cycle = awaited.fold(earliest, |cycle, &register| cycle.max(self.ready[register]));
        self.now = cycle + 1;
        cycle
    }

    /// An earlier, slower write may be for other lanes, so a register never becomes ready sooner.
    fn deliver(&mut self, destinations: &[Register], cycle: u64) {
        destinations.iter().for_each(|&register| self.ready[register] = self.ready[register].max(cycle));
    }
}

/// The counts of one launch.
#[derive(Default)]
pub struct Cycles {
    pub chain: u64,
    pub blocks: u64,
    pub active_lanes: u64,
    pub bank_conflicts: u64,
    /// The latest cycle in which a warp of the running block has exited or reached a block barrier.
    pub block_clock: u64,
    /// The cycle in which each cached sector arrives.
    arrivals: NumberMap<u64>,
    oldest_first: VecDeque<u64>,
}

impl Cycles {
    pub fn end_block(&mut self) {
        self.chain = self.chain.max(self.block_clock);
        self.blocks += std::mem::take(&mut self.block_clock);
        self.arrivals.clear();
        self.oldest_first.clear();
    }

    /// Counts an instruction that the lanes of `mask` are about to run. Its guard holds in those of `active`.
    pub fn count(
        &mut self,
        clock: &mut WarpClock,
        instruction: &Instruction,
        registers: &Registers,
        mask: Mask,
        active: Mask,
    ) {
        self.active_lanes += u64::from(instruction.counted) * u64::from(mask.count_ones());
        match &instruction.action {
            _ if active == 0 => _ = clock.issue(instruction, &[]),
            Action::Compute(_, operands) => {
                let cycle = clock.issue(instruction, &[&operands[1..]]);
                clock.deliver(&operands[..1], cycle + ARITHMETIC_LATENCY);
            }
            Action::Transfer(transfer) => {
                let (sources, destinations): (&[Register], &[Register]) = match &transfer.direction {
                    Direction::Load { .. } => (&[], &transfer.values),
                    Direction::Store => (&transfer.values, &[]),
                    Direction::Update(_, sources) => (sources, &transfer.values),
                };
                let cycle = clock.issue(instruction, &[&[transfer.base], sources]);
                let arrival = self.access(transfer, registers, active, cycle);
                clock.deliver(destinations, arrival);
            }
            Action::Collective(collective) => {
                let cycle = clock.issue(instruction, &[&[collective.members], &collective.sources]);
                let latency = match collective.exchange {
                    Exchange::All | Exchange::Any | Exchange::Uniform | Exchange::Ballot => ARITHMETIC_LATENCY,
                    _ => SHARED_LATENCY,
                };
                clock.deliver(&collective.destinations, cycle + latency);
            }
            Action::Barrier(barrier) => {
                let predicate = barrier.reduction.map(|(_, _, predicate)| predicate);
                clock.issue(instruction, &[predicate.as_slice()]);
            }
            Action::ActiveMask(destination) => {
                let cycle = clock.issue(instruction, &[]);
                clock.deliver(&[*destination], cycle + ARITHMETIC_LATENCY);
            }
            Action::Branch(_) | Action::Exit | Action::Trap | Action::Nothing => _ = clock.issue(instruction, &[]),
        }
    }

    /// Counts the bank conflicts of an access that issues in `cycle`, and returns when its last value arrives.
    fn access(&mut self, transfer: &Transfer, registers: &Registers, active: Mask, cycle: u64) -> u64 {
        let mut addresses = [0; LANES];
        let is_cached = transfer.access == Access::Read;
        let mut arrival = cycle;
        let mut shared_lanes: Mask = 0;
        let mut previous_sector = None;
        for lane in lanes(active) {
            addresses[lane] = transfer.address(registers.get(transfer.base, lane));
            let sector = addresses[lane] / SECTOR;
            arrival = arrival.max(match transfer.space_of(addresses[lane]) {
                Space::Parameter => cycle + ARITHMETIC_LATENCY,
                Space::Shared => {
                    shared_lanes |= 1 << lane;
                    cycle + SHARED_LATENCY
                }
                Space::Constant | Space::Local => cycle + CACHE_LATENCY,
                _ if !is_cached => cycle + GLOBAL_LATENCY,
                _ if previous_sector.replace(sector) == Some(sector) => continue,
                _ => self.read_sector(sector, cycle),
            });
        }
        if shared_lanes.count_ones() > 1 {
            self.bank_conflicts += bank_conflicts(transfer, &addresses, shared_lanes);
        }
        arrival
    }

    /// Returns when a sector arrives for a load that issues in `cycle`.
    fn read_sector(&mut self, sector: u64, cycle: u64) -> u64 {
        let fetched = cycle + GLOBAL_LATENCY;
        if let Some(arrival) = self.arrivals.get_mut(&sector) {
            // Warps are simulated one after another, so the load that was simulated first may issue later.
            *arrival = fetched.min(*arrival);
            return (cycle + CACHE_LATENCY).max(*arrival);
        }
        if self.oldest_first.len() == CACHED_SECTORS {
            self.arrivals.remove(&self.oldest_first.pop_front().expect("the cache is full"));
        }
        self.oldest_first.push_back(sector);
        self.arrivals.insert(sector, fetched);
        fetched
    }
}

/// The passes over shared memory that an access needs beyond the fewest.
///
/// A pass serves one word from each bank, so a wide access is made by a half or a quarter of the warp at a time.
/// Lanes can share a word, unless they update it atomically.
fn bank_conflicts(transfer: &Transfer, addresses: &Row, mask: Mask) -> u64 {
    let width = transfer.size().max(BANK_BYTES);
    let group_size = BANKS * BANK_BYTES / width;
    let can_share = !matches!(transfer.direction, Direction::Update(..));
    let word_of = |lane: usize| addresses[lane] >> width.trailing_zeros();
    let in_group = |first: usize| {
        let group = mask & Mask::MAX >> (LANES - group_size) << first;
        let mut passes = [0_u64; BANKS];
        for lane in lanes(group) {
            let word = word_of(lane);
            let bank = word as usize & (group_size - 1);
            let mut earlier_lanes = lanes(group & !(Mask::MAX << lane));
            let is_served = can_share && passes[bank] > 0 && earlier_lanes.any(|other| word_of(other) == word);
            passes[bank] += u64::from(!is_served);
        }
        passes.into_iter().max().unwrap_or(0).saturating_sub(1)
    };
    (0..LANES).step_by(group_size).map(in_group).sum()
}
