//! Instructions that several threads run together: shuffles, votes, reductions and barriers.

use super::integer::{self, Update};
use super::opcode::{Opcode, Type};
use super::registers::Registers;
use super::{LANES, Mask, Register, Row, lanes};

/// The value that a shuffle gives if its source lane takes no part.
const UNDEFINED: u64 = 0xdbdb_dbdb;

pub enum Exchange {
    ShuffleUp,
    ShuffleDown,
    ShuffleButterfly,
    ShuffleIndex,
    All,
    Any,
    Uniform,
    Ballot,
    MatchAny(Type),
    MatchAll(Type),
    Reduce(Update),
    /// `bar.warp.sync`, which is the only one of these that orders memory accesses.
    Synchronize,
}

impl Exchange {
    pub fn decode(opcode: &mut Opcode) -> Option<Self> {
        opcode.take("sync").then_some(())?;
        let ty = opcode.take_type();
        let modes = ["up", "down", "bfly", "idx", "all", "any", "uni", "ballot", "warp"];
        Some(match (opcode.name, opcode.take_any(&modes)) {
            ("shfl", Some("up")) => Self::ShuffleUp,
            ("shfl", Some("down")) => Self::ShuffleDown,
            ("shfl", Some("bfly")) => Self::ShuffleButterfly,
            ("shfl", Some("idx")) => Self::ShuffleIndex,
            ("vote", Some("all")) => Self::All,
            ("vote", Some("any")) => Self::Any,
            ("vote", Some("uni")) => Self::Uniform,
            ("vote", Some("ballot")) => Self::Ballot,
            ("match", Some("any")) => Self::MatchAny(ty?),
            ("match", Some("all")) => Self::MatchAll(ty?),
            ("redux", None) => Self::Reduce(integer::update(opcode, ty?)?),
            ("bar", Some("warp")) => Self::Synchronize,
            _ => return None,
        })
    }
}

/// An instruction among the lanes of one warp.
pub struct Collective {
    pub exchange: Exchange,
    pub members: Register,
    /// The result, and whether a shuffle's source was in range, or all the values of a `match.all` were equal.
    pub destinations: [Register; 2],
    pub sources: [Register; 3],
}

impl Collective {
    /// Runs the instruction, once all of its members that have not exited are in `mask`.
    pub fn run(&self, registers: &mut Registers, mask: Mask) {
        match &self.exchange {
            Exchange::ShuffleUp => self.shuffle(registers, mask, |lane, b, bound, _| (lane - b, lane - b >= bound)),
            Exchange::ShuffleDown => self.shuffle(registers, mask, |lane, b, bound, _| (lane + b, lane + b <= bound)),
            Exchange::ShuffleButterfly => {
                self.shuffle(registers, mask, |lane, b, bound, _| (lane ^ b, lane ^ b <= bound));
            }
            Exchange::ShuffleIndex => match self.broadcast_lane(registers, mask) {
                Some(source) => {
                    registers.set_scalar(self.destinations[0], registers.get(self.sources[0], source), mask);
                    registers.set_scalar(self.destinations[1], 1, mask);
                }
                None => self.shuffle(registers, mask, |lane, b, bound, segment| {
                    let source = lane & segment | b & !segment;
                    (source, source <= bound)
                }),
            },
            Exchange::All => self.vote(registers, mask, |votes, members| (votes == members).into()),
            Exchange::Any => self.vote(registers, mask, |votes, _| (votes != 0).into()),
            Exchange::Uniform => self.vote(registers, mask, |votes, members| (votes == members || votes == 0).into()),
            Exchange::Ballot => self.vote(registers, mask, |votes, _| votes.into()),
            Exchange::MatchAny(ty) => {
                self.combine(registers, mask, |values, lane, members| equals(*ty, values, lane, members).into());
            }
            Exchange::MatchAll(ty) => {
                let result = self.combine(registers, mask, |values, lane, members| {
                    if equals(*ty, values, lane, members) == members { members.into() } else { 0 }
                });
                registers.set_row(self.destinations[1], &result.map(|members| (members != 0).into()), mask);
            }
            Exchange::Reduce(update) => {
                self.combine(registers, mask, |values, _, members| {
                    lanes(members).map(|other| values[other]).reduce(|sum, value| update(sum, value, 0)).unwrap_or(0)
                });
            }
            Exchange::Synchronize => {}
        }
    }

    /// Gives each lane `function` of all the values, the lane and its members, and returns the results.
    fn combine(&self, registers: &mut Registers, mask: Mask, function: impl Fn(&Row, usize, Mask) -> u64) -> Row {
        let [values, members] = registers.rows([self.sources[0], self.members]);
        let result = std::array::from_fn(|lane| function(values, lane, members[lane] as Mask & mask));
        registers.set_row(self.destinations[0], &result, mask);
        result
    }

    /// `count` gives a lane's result, from the members that vote for the predicate and from all its members.
    fn vote(&self, registers: &mut Registers, mask: Mask, count: impl Fn(Mask, Mask) -> u64) {
        let votes = registers.truth(self.sources[0], mask);
        let operands = [self.destinations[0], self.members, self.members, self.members, self.members];
        registers.compute(&operands, mask, &|members, _, _, _| count(votes & members as Mask, mask & members as Mask));
    }

    /// The source of an indexed shuffle across the whole warp, if all lanes name the same member.
    fn broadcast_lane(&self, registers: &Registers, mask: Mask) -> Option<usize> {
        let source = registers.scalar(self.sources[1], mask)? as usize % LANES;
        let is_whole_warp = registers.scalar(self.sources[2], mask)? as u32 == 31;
        let members = registers.scalar(self.members, mask)? as Mask & mask;
        (is_whole_warp && members >> source & 1 != 0).then_some(source)
    }

    /// `pick` gives a lane's source and whether it is in range, from the lane, its operand, its bound and the mask of
    /// its segment.
    fn shuffle(&self, registers: &mut Registers, mask: Mask, pick: impl Fn(i32, i32, i32, i32) -> (i32, bool)) {
        let [a, b, c, members] = registers.rows([self.sources[0], self.sources[1], self.sources[2], self.members]);
        let mut result = [0; LANES];
        let mut in_range = [0; LANES];
        for lane in 0..LANES {
            let number = lane as i32;
            let segment = (c[lane] >> 8) as i32 & 31;
            let bound = number & segment | c[lane] as i32 & 31 & !segment;
            let (source, valid) = pick(number, b[lane] as i32 & 31, bound, segment);
            let source = if valid { source as usize % LANES } else { lane };
            let value = a[source];
            in_range[lane] = valid.into();
            result[lane] = if (members[lane] as Mask & mask) >> source & 1 != 0 { value } else { UNDEFINED };
        }
        registers.set_row(self.destinations[0], &result, mask);
        registers.set_row(self.destinations[1], &in_range, mask);
    }
}

/// The members whose value is that of `lane`.
fn equals(ty: Type, values: &Row, lane: usize, members: Mask) -> Mask {
    let compared = u64::MAX >> (64 - ty.bits);
    members & (0..LANES).fold(0, |all, other| all | Mask::from((values[other] ^ values[lane]) & compared == 0) << other)
}

#[derive(Clone, Copy)]
pub enum Tally {
    Count,
    All,
    Any,
}

/// A barrier among all the threads of a block.
pub struct Barrier {
    /// Whether a warp's lanes must all wait at the same instruction.
    pub aligned: bool,
    /// For `bar.red`, this is the reduction, its destination register and its source predicate.
    pub reduction: Option<(Tally, Register, Register)>,
}
