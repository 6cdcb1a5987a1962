//! Runs one warp. Lanes that diverge form groups, which take turns and merge where they meet.

use super::collective::{Collective, Exchange};
use super::cycles::WarpClock;
use super::registers::Registers;
use super::transfer::{Fault, Locals, Spaces};
use super::{Action, Instruction, Kernel, Mask, lanes};

/// A set of lanes that are at the same instruction.
#[derive(Clone, Copy)]
pub struct Group {
    pub position: usize,
    pub mask: Mask,
    /// Whether the lanes are waiting at that instruction for other threads.
    pub waiting: bool,
}

pub struct Warp {
    pub index: usize,
    pub registers: Registers,
    /// The warp's clock, which exists only while cycles are counted.
    pub clock: Option<WarpClock>,
    /// Every lane that has not exited, except those that are running.
    pub groups: Vec<Group>,
    pub instructions: u64,
    alive: Mask,
    locals: Locals,
}

/// A fault, and the position of its instruction.
pub type Stop = (usize, Fault);

impl Warp {
    pub fn new(kernel: &Kernel, index: usize, registers: Registers, clock: Option<WarpClock>, alive: Mask) -> Self {
        let groups = vec![Group { position: 0, mask: alive, waiting: false }];
        Self { index, registers, clock, groups, instructions: 0, alive, locals: Locals::new(kernel.local_bytes) }
    }

    /// Runs until every lane has exited or waits at a block barrier.
    pub fn run(&mut self, kernel: &Kernel, spaces: &mut Spaces, step_limit: u64) -> Result<(), Stop> {
        loop {
            let ready = self.groups.iter().enumerate().filter(|(_, group)| !group.waiting);
            if let Some((index, _)) = ready.min_by_key(|(_, group)| kernel.ranks[group.position]) {
                let group = self.groups.swap_remove(index);
                self.run_group(kernel, spaces, step_limit, group.position, group.mask)?;
            } else if !self.meet_apart(kernel, spaces) {
                break;
            }
        }
        // If lanes are stuck at a warp's instruction, they are the reason why others wait at a block barrier.
        self.groups.sort_by_key(|group| matches!(kernel.code[group.position].action, Action::Barrier(_)));
        for group in &self.groups {
            let problem = match &kernel.code[group.position].action {
                Action::Barrier(barrier) if barrier.aligned && group.mask != self.alive => "a divergent block barrier",
                Action::Barrier(_) => continue,
                _ => "a deadlock: lanes in the mask never reach this instruction",
            };
            return Err((group.position, (group.mask.trailing_zeros() as usize, problem.to_owned())));
        }
        Ok(())
    }

    fn park(&mut self, position: usize, mask: Mask, waiting: bool) {
        match self.groups.iter_mut().find(|group| group.position == position) {
            Some(group) => *group = Group { position, mask: group.mask | mask, waiting },
            None if mask != 0 => self.groups.push(Group { position, mask, waiting }),
            None => {}
        }
    }

    /// Runs a group until it exits, waits, or should let another group catch up.
    fn run_group(
        &mut self,
        kernel: &Kernel,
        spaces: &mut Spaces,
        step_limit: u64,
        mut position: usize,
        mut mask: Mask,
    ) -> Result<(), Stop> {
        loop {
            if self.clock.is_none() {
                position = self.run_arithmetic(kernel, position, mask);
            }
            let instruction = &kernel.code[position];
            let stop = move |message: String| Err((position, (mask.trailing_zeros() as usize, message)));
            let active = match instruction.guard {
                Some((predicate, true)) => self.registers.truth(predicate, mask),
                Some((predicate, false)) => mask & !self.registers.truth(predicate, mask),
                None => mask,
            };
            if let Some(clock) = &mut self.clock
                && let Some(cycles) = &mut spaces.cycles
            {
                cycles.count(clock, instruction, &self.registers, mask, active);
            }
            self.instructions += u64::from(instruction.counted);
            let mut next = position + 1;
            match &instruction.action {
                _ if active == 0 => {}
                Action::Compute(compute, operands) => compute(&mut self.registers, operands, active),
                Action::Transfer(transfer) => transfer
                    .run(spaces, self.index, &mut self.registers, &mut self.locals, active)
                    .map_err(|fault| (position, fault))?,
                Action::ActiveMask(destination) => self.registers.set_scalar(*destination, active.into(), active),
                Action::Nothing => {}
                Action::Trap => return stop("the kernel traps".to_owned()),
                Action::Branch(_) if self.instructions > step_limit => {
                    return stop(format!("an endless loop: the warp passed the step limit of {step_limit}"));
                }
                Action::Branch(target) => {
                    self.leave_behind(next, mask & !active);
                    (next, mask) = (*target, active);
                }
                Action::Exit => {
                    self.leave_behind(next, mask & !active);
                    self.alive &= !active;
                    // Lanes that were waiting for these lanes stop waiting.
                    for group in &mut self.groups {
                        group.waiting &= matches!(kernel.code[group.position].action, Action::Barrier(_));
                    }
                    return Ok(());
                }
                Action::Barrier(_) => {
                    self.leave_behind(next, mask & !active);
                    self.park(position, active, true);
                    return Ok(());
                }
                Action::Collective(collective) => {
                    self.leave_behind(next, mask & !active);
                    let earlier = self.groups.iter().position(|group| group.position == position && group.waiting);
                    mask = active | earlier.map_or(0, |index| self.groups.swap_remove(index).mask);
                    let members = self.members(collective, mask).map_err(|fault| (position, fault))?;
                    if members & self.alive & !mask != 0 {
                        self.park(position, mask, true);
                        return Ok(());
                    }
                    match collective.exchange {
                        Exchange::Synchronize => self.synchronize(collective, spaces, mask),
                        _ => collective.run(&mut self.registers, mask),
                    }
                }
            }
            position = next;
            if instruction.ends_block
                && self
                    .groups
                    .iter()
                    .any(|group| !group.waiting && kernel.ranks[group.position] <= kernel.ranks[position])
            {
                self.park(position, mask, false);
                return Ok(());
            }
        }
    }

    /// Runs the unguarded arithmetic that starts at `position`, short of the last instruction of its basic block, and
    /// returns the position after it. Most instructions are of this kind, and need none of the checks in `run_group`.
    #[inline(always)]
    fn run_arithmetic(&mut self, kernel: &Kernel, mut position: usize, mask: Mask) -> usize {
        for instruction in &kernel.code[position..] {
            let Instruction { action: Action::Compute(compute, operands), guard: None, ends_block: false, .. } =
                instruction
            else {
                break;
            };
            compute(&mut self.registers, operands, mask);
            self.instructions += u64::from(instruction.counted);
            position += 1;
        }
        position
    }

    fn leave_behind(&mut self, position: usize, mask: Mask) {
        if mask != 0 {
            self.park(position, mask, false);
        }
    }

    /// All the lanes that `mask` waits for. Each must be in its own mask, and agree on it with the others there.
    fn members(&self, collective: &Collective, mask: Mask) -> Result<Mask, Fault> {
        if let Some(members) = self.registers.scalar(collective.members, mask)
            && mask & !(members as Mask) == 0
        {
            return Ok(members as Mask);
        }
        let members_of = |lane| self.registers.get(collective.members, lane) as Mask;
        let mut all = 0;
        let mut unchecked = mask;
        while let Some(lane) = lanes(unchecked).next() {
            let members = members_of(lane);
            if members >> lane & 1 == 0 {
                return Err((lane, format!("the lane is not in its own mask {members:#x}")));
            }
            if let Some(other) = lanes(members & mask).find(|&other| members_of(other) != members) {
                return Err((lane, format!("lane {other} is in the mask {members:#x}, but names another")));
            }
            all |= members;
            unchecked &= !members;
        }
        Ok(all)
    }

    fn synchronize(&self, collective: &Collective, spaces: &mut Spaces, mut mask: Mask) {
        while let Some(lane) = lanes(mask).next() {
            let members = self.registers.get(collective.members, lane) as Mask;
            spaces.watch.warp_barrier(self.index, members, self.alive);
            mask &= !members;
        }
    }

    /// Releases lanes that wait for each other at different `bar.warp.sync` instructions, if there are any.
    fn meet_apart(&mut self, kernel: &Kernel, spaces: &mut Spaces) -> bool {
        let wanted = |group: &Group| match &kernel.code[group.position].action {
            Action::Collective(collective) if matches!(collective.exchange, Exchange::Synchronize) => {
                self.members(collective, group.mask).ok()
            }
            _ => None,
        };
        let arrived = |members| {
            self.groups.iter().filter(|group| wanted(group) == Some(members)).fold(0, |all, group| all | group.mask)
        };
        let Some(members) =
            self.groups.iter().filter_map(wanted).find(|&members| members & self.alive == arrived(members))
        else {
            return false;
        };
        spaces.watch.warp_barrier(self.index, members, self.alive);
        self.release(members);
        true
    }

    /// Lets the waiting groups among `mask` go on to their next instructions.
    pub fn release(&mut self, mask: Mask) {
        for group in self.groups.iter_mut().filter(|group| group.mask & mask != 0) {
            *group = Group { position: group.position + 1, mask: group.mask, waiting: false };
        }
    }
}
