//! Turns a kernel's statements into instructions whose operands are all rows.

use std::collections::HashMap;

use super::collective::{Barrier, Collective, Exchange, Tally};
use super::opcode::{Opcode, Type};
use super::transfer::{Direction, Transfer};
use super::{Action, Compute, Instruction, Kernel, Register, Space, Special, convert, each_lane, float, flow, integer};
use crate::memory::Access;

/// The row of zeros, which stands for an absent source.
const ZERO: Register = 0;
/// The row that takes results that nobody wants.
const SINK: Register = 1;

pub enum Operand<'a> {
    Name(&'a str),
    Number(u64),
    /// `!p`
    Not(&'a str),
    /// `d|p`
    Pair(&'a str, &'a str),
    /// `{a, b}`
    Vector(Vec<Operand<'a>>),
    /// `[base+offset]`
    Address(Box<Operand<'a>>, u64),
}

pub struct Decoder<'a> {
    pub kernel: Kernel,
    /// The address of each variable and parameter, in its own space.
    pub symbols: HashMap<&'a str, u64>,
    pub scopes: Vec<HashMap<&'a str, Register>>,
    pub jump_tables: HashMap<&'a str, Vec<&'a str>>,
    constants: HashMap<u64, Register>,
    labels: HashMap<&'a str, usize>,
    branches: Vec<(usize, &'a str)>,
    /// The line of the statement that is being decoded.
    line: usize,
    guard: Option<(Register, bool)>,
    counted: bool,
}

fn special(name: &str) -> Option<Special> {
    let (name, axis) = name.split_once('.').unwrap_or((name, "x"));
    let axis = "xyz".find(axis)?;
    Some(match name {
        "%tid" => Special::Thread(axis),
        "%ntid" => Special::BlockSize(axis),
        "%ctaid" => Special::Block(axis),
        "%nctaid" => Special::GridSize(axis),
        "%laneid" => Special::Lane,
        "%lanemask_lt" => Special::LaneMask([true, false, false]),
        "%lanemask_le" => Special::LaneMask([true, true, false]),
        "%lanemask_eq" => Special::LaneMask([false, true, false]),
        "%lanemask_ge" => Special::LaneMask([false, true, true]),
        "%lanemask_gt" => Special::LaneMask([false, false, true]),
        "%dynamic_smem_size" => Special::DynamicSharedSize,
        _ => return None,
    })
}

/// Whether a name is one of the numbered registers that the compiler declares by ranges.
fn is_numbered(name: &str) -> bool {
    let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
    prefix != name && ["%p", "%rs", "%r", "%rd", "%f", "%fd", "%h", "%hh"].contains(&prefix)
}

impl<'a> Decoder<'a> {
    pub fn new(kernel: Kernel, symbols: HashMap<&'a str, u64>) -> Self {
        Self {
            kernel: Kernel { registers: SINK + 1, ..kernel },
            symbols,
            scopes: vec![HashMap::from([("_", SINK)])],
            jump_tables: HashMap::new(),
            constants: HashMap::from([(0, ZERO)]),
            labels: HashMap::new(),
            branches: Vec::new(),
            line: 0,
            guard: None,
            counted: false,
        }
    }

    pub fn finish(mut self, line: usize) -> Kernel {
        (self.line, self.guard) = (line, None);
        self.emit(Action::Exit);
        for (position, label) in self.branches {
            let target = self.labels.get(label).unwrap_or_else(|| violation!("the PTX has no label {label}"));
            self.kernel.code[position].action = Action::Branch(*target);
        }
        self.kernel.constants = self.constants.into_iter().map(|(value, register)| (register, value)).collect();
        self.kernel.ranks = flow::rank(&mut self.kernel.code);
        self.kernel
    }

    pub fn label(&mut self, name: &'a str) {
        require!(self.labels.insert(name, self.kernel.code.len()).is_none(), "the PTX has two labels {name}");
    }

    pub fn declare(&mut self, name: &'a str) {
        let register = self.new_row();
        self.scopes.last_mut().expect("a scope is open").insert(name, register);
    }

    fn new_row(&mut self) -> Register {
        self.kernel.registers += 1;
        self.kernel.registers - 1
    }

    fn constant(&mut self, value: u64) -> Register {
        if !self.constants.contains_key(&value) {
            let register = self.new_row();
            self.constants.insert(value, register);
        }
        self.constants[&value]
    }

    fn named(&mut self, name: &'a str) -> Option<Register> {
        if let Some(register) = self.scopes.iter().rev().find_map(|scope| scope.get(name)) {
            return Some(*register);
        }
        if let Some(value) = self.symbols.get(name).copied().or((name == "WARP_SZ").then_some(32)) {
            return Some(self.constant(value));
        }
        let register = self.new_row();
        if !is_numbered(name) {
            self.kernel.specials.push((register, special(name)?));
        }
        self.scopes[0].insert(name, register);
        Some(register)
    }

    fn row(&mut self, operand: &Operand<'a>) -> Option<Register> {
        match *operand {
            Operand::Name(name) => self.named(name),
            Operand::Number(value) => Some(self.constant(value)),
            Operand::Not(name) => {
                let negated = self.new_row();
                let source = self.named(name)?;
                self.compute(each_lane(|a, _, _, _| !a), &[negated, source])?;
                Some(negated)
            }
            _ => None,
        }
    }

    fn rows(&mut self, operands: &[Operand<'a>]) -> Option<Vec<Register>> {
        operands.iter().map(|operand| self.row(operand)).collect()
    }

    fn emit(&mut self, action: Action) {
        let counted = std::mem::take(&mut self.counted);
        self.kernel.code.push(Instruction { action, guard: self.guard, counted, ends_block: false, line: self.line });
    }

    fn compute(&mut self, compute: Compute, rows: &[Register]) -> Option<()> {
        self.emit(Action::Compute(compute, padded(rows)?));
        Some(())
    }

    fn branch(&mut self, label: &'a str) {
        self.branches.push((self.kernel.code.len(), label));
        self.emit(Action::Branch(0));
    }

    /// Decodes one statement, or gives nothing if any part of it is unknown.
    pub fn instruction(
        &mut self,
        line: usize,
        guard: Option<(bool, &'a str)>,
        opcode: &'a str,
        operands: &[Operand<'a>],
    ) -> Option<()> {
        self.guard = match guard {
            Some((value, name)) => Some((self.named(name)?, value)),
            None => None,
        };
        (self.line, self.counted) = (line, true);
        let is_warp_barrier = opcode == "bar.warp.sync";
        let mut opcode = Opcode::new(opcode);
        match (opcode.name, operands) {
            ("ld" | "ldu" | "st" | "atom" | "red", _) => self.transfer(&mut opcode, operands)?,
            ("shfl" | "vote" | "match" | "redux", _) => self.collective(&mut opcode, operands)?,
            ("bar", _) if is_warp_barrier => self.collective(&mut opcode, operands)?,
            ("bar" | "barrier", _) => self.barrier(&mut opcode, operands)?,
            ("mov", [destination, source]) => self.mov(opcode.take_type()?, destination, source)?,
            ("bra", [Operand::Name(label)]) => {
                opcode.take("uni");
                self.branch(label);
            }
            ("brx", [index, Operand::Name(table)]) if opcode.take("idx") && self.guard.is_none() => {
                opcode.take("uni");
                self.jump(index, table)?;
            }
            ("activemask", [destination]) => {
                opcode.take_type();
                let destination = self.row(destination)?;
                self.emit(Action::ActiveMask(destination));
            }
            ("ret" | "exit", []) => self.emit(Action::Exit),
            ("trap", []) => self.emit(Action::Trap),
            // A fence is not taken to order anything. That can report more races, but cannot hide one.
            ("membar" | "fence" | "prefetch" | "nanosleep", _) => {
                self.emit(Action::Nothing);
                return Some(());
            }
            _ => self.arithmetic(&mut opcode, operands)?,
        }
        opcode.is_spent().then_some(())
    }

    fn arithmetic(&mut self, opcode: &mut Opcode, operands: &[Operand<'a>]) -> Option<()> {
        let compute = match opcode.name {
            "cvt" => convert::decode(opcode)?,
            "cvta" => {
                let window = opcode.take_space().window();
                let _ = opcode.take_type()?;
                let change = if opcode.take("to") { window.wrapping_neg() } else { window };
                each_lane(move |a, _, _, _| a.wrapping_add(change))
            }
            "isspacep" => {
                let space = Some(opcode.take_space()).filter(|&space| space != Space::Constant)?;
                each_lane(move |a, _, _, _| (Space::of_generic(a) == space).into())
            }
            "selp" => opcode.take_type().map(|_| each_lane(|a, b, c, _| if c & 1 != 0 { a } else { b }))?,
            _ => match opcode.take_type()? {
                ty if ty.is_float() => float::decode(opcode, ty)?,
                ty => integer::decode(opcode, ty)?,
            },
        };
        let rows = self.rows(operands)?;
        self.compute(compute, &rows)
    }

    fn mov(&mut self, ty: Type, destination: &Operand<'a>, source: &Operand<'a>) -> Option<()> {
        match (destination, source) {
            (Operand::Vector(parts), _) => {
                let source = self.row(source)?;
                let width = ty.bits / parts.len() as u32;
                for (index, part) in (0..).zip(self.rows(parts)?) {
                    self.compute(each_lane(move |a, _, _, _| a >> (index * width)), &[part, source])?;
                }
                Some(())
            }
            (_, Operand::Vector(parts)) => {
                let width = ty.bits / parts.len() as u32;
                let place = move |part: u64, index| (part & !(u64::MAX << width)).unbounded_shl(index * width);
                let rows = [vec![self.row(destination)?], self.rows(parts)?].concat();
                self.compute(each_lane(move |a, b, c, d| place(a, 0) | place(b, 1) | place(c, 2) | place(d, 3)), &rows)
            }
            _ => {
                let rows = [self.row(destination)?, self.row(source)?];
                self.compute(each_lane(|a, _, _, _| a), &rows)
            }
        }
    }

    /// Decodes `brx.idx` as a chain of branches.
    fn jump(&mut self, index: &Operand<'a>, table: &str) -> Option<()> {
        let index = self.row(index)?;
        let chosen = self.new_row();
        for (case, label) in (0..).zip(self.jump_tables.get(table)?.clone()) {
            self.compute(each_lane(move |a, _, _, _| (a as u32 == case).into()), &[chosen, index])?;
            self.guard = Some((chosen, true));
            self.branch(label);
            self.guard = None;
        }
        self.emit(Action::Trap);
        Some(())
    }

    fn transfer(&mut self, opcode: &mut Opcode, operands: &[Operand<'a>]) -> Option<()> {
        opcode.drop_hints();
        opcode.take("weak");
        opcode.take_any(&["cta", "gpu", "sys"]);
        let strong = opcode.take_any(&["volatile", "relaxed", "acquire", "release", "acq_rel"]).is_some();
        let space = opcode.take_space();
        let ty = opcode.take_type()?;
        let count = opcode.take_any(&["v2", "v4"]).map_or(1, |name| if name == "v2" { 2 } else { 4 });
        let (direction, access, address, values) = match (opcode.name, operands) {
            ("ld" | "ldu", [values, address]) => {
                let read_only = opcode.take("nc") || opcode.name == "ldu";
                (Direction::Load { read_only }, Access::Read, address, Some(values))
            }
            ("st", [address, values]) => (Direction::Store, Access::Write, address, Some(values)),
            ("atom", [old, address, sources @ ..]) => {
                let update = Direction::Update(integer::update(opcode, ty)?, padded(&self.rows(sources)?)?);
                (update, Access::Atomic, address, Some(old))
            }
            ("red", [address, sources @ ..]) => {
                let update = Direction::Update(integer::update(opcode, ty)?, padded(&self.rows(sources)?)?);
                (update, Access::Atomic, address, None)
            }
            _ => return None,
        };
        let values = match values {
            Some(Operand::Vector(values)) => self.rows(values)?,
            Some(value) => vec![self.row(value)?],
            None => vec![SINK],
        };
        let Operand::Address(base, offset) = address else { return None };
        let base = self.row(base)?;
        let access = if strong { Access::Atomic } else { access };
        (values.len() == count && count * ty.bytes() <= 16).then_some(())?;
        self.emit(Action::Transfer(Transfer { direction, access, space, ty, base, offset: *offset, values }));
        Some(())
    }

    fn collective(&mut self, opcode: &mut Opcode, operands: &[Operand<'a>]) -> Option<()> {
        let (members, operands) = operands.split_last()?;
        let destinations = match operands.first() {
            Some(Operand::Pair(value, in_range)) => [self.named(value)?, self.named(in_range)?],
            Some(value) => [self.row(value)?, SINK],
            None => [SINK; 2],
        };
        let sources = padded(&self.rows(operands.get(1..).unwrap_or_default())?)?;
        let exchange = Exchange::decode(opcode)?;
        let members = self.row(members)?;
        self.emit(Action::Collective(Collective { exchange, members, destinations, sources }));
        Some(())
    }

    fn barrier(&mut self, opcode: &mut Opcode, operands: &[Operand<'a>]) -> Option<()> {
        opcode.take("cta");
        let aligned = opcode.take("aligned") || opcode.name == "bar";
        let reduction = match (opcode.take_any(&["sync", "red"])?, operands) {
            ("sync", [Operand::Number(0)]) => None,
            ("red", [destination, Operand::Number(0), predicate]) => {
                opcode.take_type();
                let tally = match opcode.take_any(&["popc", "and", "or"])? {
                    "popc" => Tally::Count,
                    "and" => Tally::All,
                    _ => Tally::Any,
                };
                Some((tally, self.row(destination)?, self.row(predicate)?))
            }
            _ => return None,
        };
        self.emit(Action::Barrier(Barrier { aligned, reduction }));
        Some(())
    }
}

fn padded<const N: usize>(rows: &[Register]) -> Option<[Register; N]> {
    let mut all = [ZERO; N];
    all.get_mut(..rows.len())?.copy_from_slice(rows);
    Some(all)
}
