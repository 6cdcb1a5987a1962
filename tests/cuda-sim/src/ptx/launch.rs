//! Runs a grid: one block at a time, and within it one warp at a time from barrier to barrier.

use std::sync::Arc;

use super::collective::Tally;
use super::cycles::{Cycles, WarpClock};
use super::registers::Registers;
use super::transfer::Spaces;
use super::warp::Warp;
use super::watch::Watch;
use super::{Action, Kernel, LANES, Mask, Row, Special};
use crate::memory::Memory;
use crate::order::Actor;
use crate::panel::{CYCLE_COUNTERS, KERNEL_COUNTERS, Panel};

pub struct Launch {
    pub kernel: Arc<Kernel>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared: u64,
    pub parameters: Vec<u8>,
}

fn volume(shape: [u32; 3]) -> u64 {
    shape.into_iter().map(u64::from).product()
}

fn coordinates(index: u64, shape: [u32; 3]) -> [u64; 3] {
    let [width, height, _] = shape.map(u64::from);
    [index % width, index / width % height, index / width / height]
}

impl Launch {
    pub fn run(&self, memory: &mut Memory, panel: &mut Panel, actor: &Actor) {
        let kernel = &*self.kernel;
        let dynamic = kernel.dynamic_shared..kernel.dynamic_shared + self.dynamic_shared;
        let watch = Watch::new(memory, actor, kernel.shared.iter().cloned().chain([dynamic]));
        let cycles = panel.is_on("count_cycles").then(Cycles::default);
        let mut spaces =
            Spaces { watch, parameters: self.parameters.clone(), sectors_read: 0, sectors_written: 0, cycles };
        let step_limit = panel.setting("step_limit") as u64;
        let mut instructions = 0;
        // The last block runs first, since CUDA promises no order and programs tend to assume the forward one.
        for block in (0..volume(self.grid)).rev() {
            instructions += self.run_block(&mut spaces, actor, coordinates(block, self.grid), step_limit);
            spaces.watch.flush(false);
            spaces.cycles.iter_mut().for_each(Cycles::end_block);
        }
        let read = spaces.sectors_read;
        let written = spaces.sectors_written;
        let counts = KERNEL_COUNTERS.into_iter().zip([1, instructions, read + written, read, written]);
        let cycle_counts = spaces.cycles.iter().flat_map(|cycles| {
            CYCLE_COUNTERS.into_iter().zip([cycles.chain, cycles.blocks, cycles.active_lanes, cycles.bank_conflicts])
        });
        for (counter, amount) in counts.chain(cycle_counts) {
            panel.add(counter, amount as i64);
            panel.add(&format!("{counter}.{}", kernel.name), amount as i64);
        }
    }

    /// Returns the number of warp instructions.
    fn run_block(&self, spaces: &mut Spaces, actor: &Actor, block: [u64; 3], step_limit: u64) -> u64 {
        let kernel = &*self.kernel;
        let mut instructions = 0;
        // This returns the warp if it waits at a barrier. Otherwise the next warp reuses its registers, which are in
        // cache.
        let mut advance = |mut warp: Warp, spaces: &mut Spaces| {
            if let Err((position, (lane, problem))) = warp.run(kernel, spaces, step_limit) {
                let thread = warp.index * LANES + lane;
                let place = kernel.describe(position);
                violation!("{}, block {block:?}, thread {thread}, {place}: {problem}", actor.stamp);
            }
            if let Some(cycles) = &mut spaces.cycles
                && let Some(clock) = &warp.clock
            {
                cycles.block_clock = cycles.block_clock.max(clock.now);
            }
            if !warp.groups.is_empty() {
                return Some(warp);
            }
            instructions += warp.instructions;
            kernel.spare_registers.lock().expect("panics abort").push(warp.registers);
            None
        };
        let warps = 0..volume(self.block).div_ceil(LANES as u64) as usize;
        let has_clock = spaces.cycles.is_some();
        let mut waiting: Vec<_> =
            warps.filter_map(|index| advance(self.start_warp(block, index, has_clock), spaces)).collect();
        while !waiting.is_empty() {
            spaces.watch.block_barrier();
            pass_barrier(kernel, &mut waiting);
            if let Some(cycles) = &spaces.cycles {
                waiting.iter_mut().flat_map(|warp| &mut warp.clock).for_each(|clock| clock.now = cycles.block_clock);
            }
            waiting = waiting.into_iter().filter_map(|warp| advance(warp, spaces)).collect();
        }
        instructions
    }

    fn start_warp(&self, block: [u64; 3], index: usize, has_clock: bool) -> Warp {
        let kernel = &*self.kernel;
        let mut registers = kernel.spare_registers.lock().expect("panics abort").pop().unwrap_or_else(|| {
            let mut registers = Registers::new(kernel.registers);
            kernel.constants.iter().for_each(|&(register, value)| registers.set_scalar(register, value, Mask::MAX));
            registers
        });
        let first = (index * LANES) as u64;
        let by_lane = |value: &dyn Fn(u64) -> u64| -> Row { std::array::from_fn(|lane| value(lane as u64)) };
        for &(register, special) in &kernel.specials {
            let row = match special {
                Special::Thread(0) if self.block[1..] == [1, 1] => by_lane(&|lane| first + lane),
                Special::Thread(axis) => by_lane(&|lane| coordinates(first + lane, self.block)[axis]),
                Special::BlockSize(axis) => [self.block[axis].into(); LANES],
                Special::Block(axis) => [block[axis]; LANES],
                Special::GridSize(axis) => [self.grid[axis].into(); LANES],
                Special::Lane => by_lane(&|lane| lane),
                Special::LaneMask(parts) => by_lane(&|lane| {
                    let masks = [(1 << lane) - 1, 1 << lane, u64::MAX << lane << 1];
                    masks.into_iter().zip(parts).filter(|&(_, wanted)| wanted).map(|(mask, _)| mask).sum()
                }),
                Special::DynamicSharedSize => [self.dynamic_shared; LANES],
            };
            if row == [row[0]; LANES] {
                registers.set_scalar(register, row[0], Mask::MAX);
            } else {
                registers.set_row(register, &row, Mask::MAX);
            }
        }
        let count = (volume(self.block) - first).min(LANES as u64);
        let clock = has_clock.then(|| WarpClock::new(kernel.registers));
        Warp::new(kernel, index, registers, clock, Mask::MAX >> (LANES as u64 - count))
    }
}

/// Releases warps that all wait at a block barrier, with the result of its reduction if it has one.
fn pass_barrier(kernel: &Kernel, warps: &mut [Warp]) {
    let reduction = |position: usize| match &kernel.code[position].action {
        Action::Barrier(barrier) => barrier.reduction,
        _ => None,
    };
    let mut threads = 0;
    let mut votes = 0;
    for warp in warps.iter_mut() {
        for group in &warp.groups {
            if let Some((_, _, predicate)) = reduction(group.position) {
                threads += group.mask.count_ones();
                votes += warp.registers.truth(predicate, group.mask).count_ones();
            }
        }
    }
    for warp in warps {
        for group in &warp.groups {
            if let Some((tally, destination, _)) = reduction(group.position) {
                let result = match tally {
                    Tally::Count => votes.into(),
                    Tally::All => (votes == threads).into(),
                    Tally::Any => (votes != 0).into(),
                };
                warp.registers.set_scalar(destination, result, group.mask);
            }
        }
        warp.release(Mask::MAX);
    }
}
