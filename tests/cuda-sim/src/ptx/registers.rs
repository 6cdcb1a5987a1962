//! A warp's registers.
//!
//! Serial code runs in one lane, or with the same values in every lane. So beside its row of 32 values, each register
//! has one value that some lanes share. An instruction whose sources are all shared is computed once, and its row is
//! brought up to date only if a later instruction needs it.

use super::{LANES, Mask, Register, Row, lanes};
use crate::memory::GARBAGE;

/// Up to this many lanes, a loop over them is quicker than vector instructions over the whole row.
const FEW_LANES: u32 = 4;

#[derive(Clone, Copy, Default)]
struct Scalar {
    value: u64,
    /// The lanes that hold `value`.
    lanes: Mask,
    /// Those of them for which the row is out of date.
    stale: Mask,
}

#[derive(Clone)]
#[repr(align(64))]
struct AlignedRow(Row);

pub struct Registers {
    scalars: Box<[Scalar]>,
    rows: Box<[AlignedRow]>,
}

impl Registers {
    pub fn new(count: usize) -> Self {
        let garbage = AlignedRow([u64::from_le_bytes([GARBAGE; 8]); LANES]);
        Self { scalars: vec![Scalar::default(); count].into(), rows: vec![garbage; count].into() }
    }

    #[inline(always)]
    pub fn get(&self, register: Register, lane: usize) -> u64 {
        let scalar = &self.scalars[register];
        if scalar.lanes >> lane & 1 != 0 { scalar.value } else { self.rows[register].0[lane] }
    }

    /// The value of a register, if it is known without a search to be the same in all the lanes of `mask`.
    #[inline(always)]
    pub fn scalar(&self, register: Register, mask: Mask) -> Option<u64> {
        let scalar = &self.scalars[register];
        if mask & !scalar.lanes == 0 {
            return Some(scalar.value);
        }
        mask.is_power_of_two().then(|| self.rows[register].0[mask.trailing_zeros() as usize])
    }

    #[inline(always)]
    pub fn rows<const N: usize>(&mut self, registers: [Register; N]) -> [&Row; N] {
        for register in registers {
            if self.scalars[register].stale != 0 {
                self.refresh_row(register);
            }
        }
        // `array::map` is not inlined here, and costs more than the instruction that it serves.
        let mut rows = [&self.rows[0].0; N];
        for (row, register) in rows.iter_mut().zip(registers) {
            *row = &self.rows[register].0;
        }
        rows
    }

    /// The lanes of `mask` in which a predicate is true.
    #[inline(always)]
    pub fn truth(&mut self, predicate: Register, mask: Mask) -> Mask {
        if let Some(value) = self.scalar(predicate, mask) {
            return if value & 1 != 0 { mask } else { 0 };
        }
        let [row] = self.rows([predicate]);
        mask & (0..LANES).fold(0, |all, lane| all | (row[lane] & 1) << lane) as Mask
    }

    #[inline(always)]
    pub fn set_scalar(&mut self, register: Register, value: u64, mask: Mask) {
        if self.scalars[register].stale & !mask == 0 {
            self.scalars[register] = Scalar { value, lanes: mask, stale: mask };
        } else {
            self.displace_scalar(register, value, mask);
        }
    }

    #[inline(never)]
    fn displace_scalar(&mut self, register: Register, value: u64, mask: Mask) {
        self.refresh_row(register);
        self.scalars[register] = Scalar { value, lanes: mask, stale: mask };
    }

    #[inline(always)]
    pub fn set_row(&mut self, register: Register, values: &Row, mask: Mask) {
        assign(self.row_to_write(register, mask), values, mask);
    }

    /// The row of a register, in which the caller then writes every lane of `mask`.
    #[inline(always)]
    fn row_to_write(&mut self, register: Register, mask: Mask) -> &mut Row {
        let scalar = &mut self.scalars[register];
        scalar.lanes &= !mask;
        scalar.stale &= !mask;
        &mut self.rows[register].0
    }

    #[inline(never)]
    fn refresh_row(&mut self, register: Register) {
        let scalar = &mut self.scalars[register];
        assign(&mut self.rows[register].0, &[scalar.value; LANES], std::mem::take(&mut scalar.stale));
    }

    /// Sets the first operand to `function` of the other four, in each lane of `mask`.
    #[inline(always)]
    pub fn compute(&mut self, operands: &[Register; 5], mask: Mask, function: &impl Fn(u64, u64, u64, u64) -> u64) {
        let &[destination, a, b, c, d] = operands;
        let [a, b, c, d] = [&self.scalars[a], &self.scalars[b], &self.scalars[c], &self.scalars[d]];
        if mask & !(a.lanes & b.lanes & c.lanes & d.lanes) == 0 {
            self.set_scalar(destination, function(a.value, b.value, c.value, d.value), mask);
        } else {
            self.compute_lanes(operands, mask, function);
        }
    }

    #[inline(never)]
    fn compute_lanes(&mut self, operands: &[Register; 5], mask: Mask, function: &impl Fn(u64, u64, u64, u64) -> u64) {
        let &[destination, a, b, c, d] = operands;
        if mask.count_ones() > FEW_LANES {
            let [a, b, c, d] = self.rows([a, b, c, d]);
            let mut result = [0; LANES];
            for lane in 0..LANES {
                result[lane] = function(a[lane], b[lane], c[lane], d[lane]);
            }
            return self.set_row(destination, &result, mask);
        }
        for lane in lanes(mask) {
            let value = function(self.get(a, lane), self.get(b, lane), self.get(c, lane), self.get(d, lane));
            if mask.is_power_of_two() {
                self.set_scalar(destination, value, mask);
            } else {
                self.row_to_write(destination, 1 << lane)[lane] = value;
            }
        }
    }
}

#[inline(always)]
fn assign(row: &mut Row, values: &Row, mask: Mask) {
    if mask == Mask::MAX {
        *row = *values;
    } else {
        for lane in 0..LANES {
            let chosen = (u64::from(mask) >> lane & 1).wrapping_neg();
            row[lane] = values[lane] & chosen | row[lane] & !chosen;
        }
    }
}
