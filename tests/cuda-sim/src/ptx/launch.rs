//! Runs a grid: one block at a time, and within it one warp at a time from barrier to barrier.

use std::sync::Arc;

use super::collective::Tally;
use super::transfer::Spaces;
use super::warp::Warp;
use super::watch::Watch;
use super::{Action, Kernel, LANES, Mask, Row, Special, assign, truth};
use crate::memory::{GARBAGE, Memory};
use crate::order::Actor;
use crate::panel::{KERNEL_COUNTERS, Panel};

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
        let mut spaces = Spaces { watch, parameters: self.parameters.clone(), sectors_read: 0, sectors_written: 0 };
        let step_limit = panel.setting("step_limit") as u64;
        let mut instructions = 0;
        // Last block first, since CUDA promises no order and programs tend to assume the forward one.
        for block in (0..volume(self.grid)).rev() {
            instructions += self.run_block(&mut spaces, actor, coordinates(block, self.grid), step_limit);
            spaces.watch.flush(false);
        }
        let (read, written) = (spaces.sectors_read, spaces.sectors_written);
        for (counter, amount) in KERNEL_COUNTERS.into_iter().zip([1, instructions, read + written, read, written]) {
            panel.add(counter, amount as i64);
            panel.add(&format!("{counter}.{}", kernel.name), amount as i64);
        }
    }

    /// Returns the number of warp instructions.
    fn run_block(&self, spaces: &mut Spaces, actor: &Actor, block: [u64; 3], step_limit: u64) -> u64 {
        let kernel = &*self.kernel;
        let mut instructions = 0;
        // Gives the warp back if it waits at a barrier. Otherwise the next warp takes its rows, which are in cache.
        let mut advance = |mut warp: Warp, spaces: &mut Spaces| {
            if let Err((position, (lane, problem))) = warp.run(kernel, spaces, step_limit) {
                let (thread, place) = (warp.index * LANES + lane, kernel.describe(position));
                violation!("{}, block {block:?}, thread {thread}, {place}: {problem}", actor.stamp);
            }
            if !warp.groups.is_empty() {
                return Some(warp);
            }
            instructions += warp.instructions;
            kernel.spare_rows.lock().expect("panics abort").push(warp.rows);
            None
        };
        let warps = 0..volume(self.block).div_ceil(LANES as u64) as usize;
        let mut waiting: Vec<_> = warps.filter_map(|index| advance(self.start_warp(block, index), spaces)).collect();
        while !waiting.is_empty() {
            spaces.watch.block_barrier();
            pass_barrier(kernel, &mut waiting);
            waiting = waiting.into_iter().filter_map(|warp| advance(warp, spaces)).collect();
        }
        instructions
    }

    fn start_warp(&self, block: [u64; 3], index: usize) -> Warp {
        let kernel = &*self.kernel;
        let mut rows = kernel.spare_rows.lock().expect("panics abort").pop().unwrap_or_else(|| {
            let mut rows = vec![[u64::from_le_bytes([GARBAGE; 8]); LANES]; kernel.registers];
            kernel.constants.iter().for_each(|&(register, value)| rows[register] = [value; LANES]);
            rows
        });
        let first = (index * LANES) as u64;
        let by_lane = |value: &dyn Fn(u64) -> u64| -> Row { std::array::from_fn(|lane| value(lane as u64)) };
        for &(register, special) in &kernel.specials {
            rows[register] = match special {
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
        }
        let count = (volume(self.block) - first).min(LANES as u64);
        Warp::new(kernel, index, rows, Mask::MAX >> (LANES as u64 - count))
    }
}

/// Releases warps that all wait at a block barrier, with the result of its reduction if it has one.
fn pass_barrier(kernel: &Kernel, warps: &mut [Warp]) {
    let reduction = |position: usize| match &kernel.code[position].action {
        Action::Barrier(barrier) => barrier.reduction,
        _ => None,
    };
    let (mut threads, mut votes) = (0, 0);
    for warp in warps.iter() {
        for group in &warp.groups {
            if let Some((_, _, predicate)) = reduction(group.position) {
                threads += group.mask.count_ones();
                votes += (group.mask & truth(&warp.rows[predicate])).count_ones();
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
                assign(&mut warp.rows[destination], &[result; LANES], group.mask);
            }
        }
        warp.release(Mask::MAX);
    }
}
