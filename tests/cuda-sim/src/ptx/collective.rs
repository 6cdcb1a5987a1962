//! Instructions that several threads run together: shuffles, votes, reductions and barriers.

use super::integer::{self, Update};
use super::opcode::{Opcode, Type};
use super::{LANES, Mask, Register, Row, assign, lanes};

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
    Match(Type),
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
            ("match", Some("any")) => Self::Match(ty?),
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
    /// The result, and for a shuffle whether its source was in range.
    pub destinations: [Register; 2],
    pub sources: [Register; 3],
}

/// The lanes in which a predicate is true.
pub fn truth(row: &Row) -> Mask {
    (0..LANES).fold(0, |mask, lane| mask | (row[lane] & 1) << lane) as Mask
}

impl Collective {
    /// Runs the instruction, once all of its members that have not exited are in `mask`.
    pub fn run(&self, rows: &mut [Row], mask: Mask) {
        let [a, b, c] = self.sources.map(|source| &rows[source]);
        let (mut result, mut in_range) = ([0; LANES], [0; LANES]);
        let votes = truth(a);
        for lane in lanes(mask) {
            let members = rows[self.members][lane] as Mask & mask;
            let mut shuffle = |source: fn(i32, i32, i32, i32) -> (i32, bool)| {
                let (lane_number, segment) = (lane as i32, (c[lane] >> 8) as i32 & 31);
                let bound = lane_number & segment | c[lane] as i32 & 31 & !segment;
                let (source, valid) = source(lane_number, b[lane] as i32 & 31, bound, segment);
                let source = if valid { source as usize } else { lane };
                in_range[lane] = valid.into();
                if members >> source & 1 != 0 { a[source] } else { UNDEFINED }
            };
            result[lane] = match &self.exchange {
                Exchange::ShuffleUp => shuffle(|lane, b, bound, _| (lane - b, lane - b >= bound)),
                Exchange::ShuffleDown => shuffle(|lane, b, bound, _| (lane + b, lane + b <= bound)),
                Exchange::ShuffleButterfly => shuffle(|lane, b, bound, _| (lane ^ b, lane ^ b <= bound)),
                Exchange::ShuffleIndex => shuffle(|lane, b, bound, segment| {
                    let source = lane & segment | b & !segment;
                    (source, source <= bound)
                }),
                Exchange::All => (votes & members == members).into(),
                Exchange::Any => (votes & members != 0).into(),
                Exchange::Uniform => (votes & members == members || votes & members == 0).into(),
                Exchange::Ballot => (votes & members).into(),
                Exchange::Match(ty) => {
                    lanes(members).filter(|&other| ty.extend(a[other] ^ a[lane]) == 0).map(|other| 1 << other).sum()
                }
                Exchange::Reduce(update) => {
                    lanes(members).map(|other| a[other]).reduce(|sum, value| update(sum, value, 0)).unwrap_or(0)
                }
                Exchange::Synchronize => return,
            };
        }
        assign(&mut rows[self.destinations[0]], &result, mask);
        assign(&mut rows[self.destinations[1]], &in_range, mask);
    }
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
