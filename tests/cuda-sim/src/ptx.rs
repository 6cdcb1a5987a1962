//! The PTX interpreter. A module is decoded once, when it loads, and runs a warp at a time.
//!
//! Semantics follow the [PTX ISA](https://docs.nvidia.com/cuda/parallel-thread-execution/).

mod collective;
mod convert;
mod cycles;
mod decode;
mod float;
mod flow;
mod integer;
mod launch;
mod opcode;
mod parse;
mod registers;
mod transfer;
mod warp;
mod watch;

use std::ops::Range;

pub use launch::Launch;
pub use parse::{header, parse};
use registers::Registers;

const LANES: usize = 32;

/// One register of a warp. The bits above a value's width mean nothing: each instruction truncates what it reads.
type Row = [u64; LANES];
/// An index into a warp's rows. Constants and special registers have rows too.
type Register = usize;
/// A bit for each lane.
type Mask = u32;

fn lanes(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % LANES)?;
        mask &= mask - 1;
        Some(lane)
    })
}

/// Computes a destination from up to four sources, in the given lanes.
type Compute = Box<dyn Fn(&mut Registers, &[Register; 5], Mask) + Send + Sync>;

/// Makes a [`Compute`] from the computation of one lane. Each use is compiled and vectorised on its own.
fn each_lane(function: impl Fn(u64, u64, u64, u64) -> u64 + Send + Sync + 'static) -> Compute {
    Box::new(move |registers, operands, mask| registers.compute(operands, mask, &function))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Space {
    Generic,
    Global,
    Constant,
    Shared,
    Local,
    Parameter,
}

impl Space {
    /// The bits of a generic address that lie within a window.
    const WINDOW_BITS: u32 = 32;

    /// Where the space starts among generic addresses. Constants live in global memory.
    const fn window(self) -> u64 {
        match self {
            Self::Generic | Self::Global | Self::Constant => 0,
            Self::Shared => 0xfff1 << 48,
            Self::Local => 0xfff2 << 48,
            Self::Parameter => 0xfff3 << 48,
        }
    }

    fn of_generic(address: u64) -> Self {
        let window = address >> Self::WINDOW_BITS << Self::WINDOW_BITS;
        [Self::Shared, Self::Local, Self::Parameter]
            .into_iter()
            .find(|space| space.window() == window)
            .unwrap_or(Self::Global)
    }
}

enum Action {
    Compute(Compute, [Register; 5]),
    Transfer(transfer::Transfer),
    Collective(collective::Collective),
    Barrier(collective::Barrier),
    ActiveMask(Register),
    Branch(usize),
    Exit,
    Trap,
    Nothing,
}

struct Instruction {
    action: Action,
    /// The predicate that guards the instruction, and the value that it must have for the instruction to run.
    guard: Option<(Register, bool)>,
    /// This is false for the further steps into which one PTX instruction is split.
    counted: bool,
    /// Whether the next instruction starts a basic block, where diverged lanes may meet.
    ends_block: bool,
    line: usize,
}

/// A value that a row holds before the kernel starts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Special {
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Lane,
    /// The mask of the lanes that are below, equal to and above this one.
    LaneMask([bool; 3]),
    DynamicSharedSize,
}

/// A decoded `.entry`.
#[derive(Default)]
pub struct Kernel {
    pub name: String,
    /// Where each parameter lies in the parameter space.
    pub parameters: Vec<Range<usize>>,
    /// The limit that `.maxntid` declares.
    pub thread_limit: Option<u32>,
    /// The block shape that `.reqntid` declares.
    pub required_block: Option<[u32; 3]>,
    pub local_bytes: usize,
    /// The addresses of the shared variables. They lie far apart, so that running off one is out of bounds.
    shared: Vec<Range<u64>>,
    /// The address of the `.extern` shared array.
    dynamic_shared: u64,
    code: Vec<Instruction>,
    /// For an instruction at which diverged lanes may meet, its place in the order that they run in.
    ranks: Vec<u32>,
    registers: usize,
    constants: Vec<(Register, u64)>,
    specials: Vec<(Register, Special)>,
    source: std::sync::Arc<str>,
    /// The register files of earlier warps, which are reused since their constants are already in place.
    spare_registers: std::sync::Mutex<Vec<Registers>>,
}

impl Kernel {
    pub fn shared_bytes(&self) -> u64 {
        self.shared.iter().map(|range| range.end - range.start).sum()
    }

    fn describe(&self, position: usize) -> String {
        let line = self.code[position].line;
        let text = self.source.lines().nth(line - 1).unwrap_or_default();
        format!("PTX line {line}, `{}`", text.split_whitespace().collect::<Vec<_>>().join(" "))
    }
}
