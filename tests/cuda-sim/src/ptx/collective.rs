//! Instructions that several threads run together: shuffles, votes, reductions and barriers.

use super::integer::{self, Update};
use super::opcode::{Opcode, Type};
use super::{LANES, Mask, Register, Row, assign, lanes, truth};

/// What a shuffle from a lane that takes no part gives.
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
    /// `bar.warp.sync`, the only one that orders memory.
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
    pub fn run(&self, rows: &mut [Row], mask: Mask) {
        let a = &rows[self.sources[0]];
        let members = rows[self.members].map(|members| members as Mask & mask);
        let result = match &self.exchange {
            Exchange::ShuffleUp => return self.shuffle(rows, mask, |lane, b, bound, _| (lane - b, lane - b >= bound)),
            Exchange::ShuffleDown => {
                return self.shuffle(rows, mask, |lane, b, bound, _| (lane + b, lane + b <= bound));
            }
            Exchange::ShuffleButterfly => {
                return self.shuffle(rows, mask, |lane, b, bound, _| (lane ^ b, lane ^ b <= bound));
            }
            Exchange::ShuffleIndex => {
                return self.shuffle(rows, mask, |lane, b, bound, segment| {
                    let source = lane & segment | b & !segment;
                    (source, source <= bound)
                });
            }
            Exchange::All => vote(a, members, |votes, members| (votes == members).into()),
            Exchange::Any => vote(a, members, |votes, _| (votes != 0).into()),
            Exchange::Uniform => vote(a, members, |votes, members| (votes == members || votes == 0).into()),
            Exchange::Ballot => vote(a, members, |votes, _| votes.into()),
            Exchange::MatchAny(ty) => std::array::from_fn(|lane| equals(*ty, a, lane, members[lane]).into()),
            Exchange::MatchAll(ty) => {
                let agreed = |lane| equals(*ty, a, lane, members[lane]) == members[lane];
                let result = std::array::from_fn(|lane| if agreed(lane) { members[lane].into() } else { 0 });
                assign(&mut rows[self.destinations[1]], &result.map(|mask| (mask != 0).into()), mask);
                result
            }
            Exchange::Reduce(update) => members.map(|members| {
                lanes(members).map(|other| a[other]).reduce(|sum, value| update(sum, value, 0)).unwrap_or(0)
            }),
            Exchange::Synchronize => return,
        };
        assign(&mut rows[self.destinations[0]], &result, mask);
    }

    /// `pick` gives a lane's source and whether it is in range, from the lane, its operand, its bound and the mask of
    /// its segment.
    fn shuffle(&self, rows: &mut [Row], mask: Mask, pick: impl Fn(i32, i32, i32, i32) -> (i32, bool)) {
        let ([a, b, c], members) = (self.sources.map(|source| &rows[source]), &rows[self.members]);
        let (mut result, mut in_range) = ([0; LANES], [0; LANES]);
        for lane in 0..LANES {
            let (number, segment) = (lane as i32, (c[lane] >> 8) as i32 & 31);
            let bound = number & segment | c[lane] as i32 & 31 & !segment;
            let (source, valid) = pick(number, b[lane] as i32 & 31, bound, segment);
            let source = if valid { source as usize % LANES } else { lane };
            let value = a[source];
            in_range[lane] = valid.into();
            result[lane] = if (members[lane] as Mask & mask) >> source & 1 != 0 { value } else { UNDEFINED };
        }
        assign(&mut rows[self.destinations[0]], &result, mask);
        assign(&mut rows[self.destinations[1]], &in_range, mask);
    }
}

/// The members whose value is that of `lane`.
fn equals(ty: Type, values: &Row, lane: usize, members: Mask) -> Mask {
    let compared = u64::MAX >> (64 - ty.bits);
    members & (0..LANES).fold(0, |all, other| all | Mask::from((values[other] ^ values[lane]) & compared == 0) << other)
}

fn vote(predicate: &Row, members: [Mask; LANES], count: impl Fn(Mask, Mask) -> u64) -> Row {
    let votes = truth(predicate);
    members.map(|members| count(votes & members, members))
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
    /// For `bar.red`: what it computes, into which register, from which predicate.
    pub reduction: Option<(Tally, Register, Register)>,
}
