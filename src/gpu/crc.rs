//! The constants with which a warp computes a CRC. `kernels/checksum.cuh` explains the method.

use bytemuck::{Pod, Zeroable};

/// A reflected polynomial. Bit 31 of a word is the coefficient of x^0.
#[derive(Clone, Copy)]
pub struct Polynomial(u32);

pub const CRC32C: Polynomial = Polynomial(0x82f6_3b78);
pub const CRC32: Polynomial = Polynomial(0xedb8_8320);

/// The tables of one polynomial, as `kernels/checksum.cuh` declares them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct CrcTables {
    row: [[u32; 32]; 7],
    to_row_end: [u32; 32],
    skips: [u32; 32],
    polynomial: u32,
}

impl Polynomial {
    const ONE: u32 = 1 << 31;

    /// The product of two polynomials, modulo this one.
    pub fn multiply(self, a: u32, mut b: u32) -> u32 {
        let mut product = 0;
        for power in 0..32 {
            product ^= if a & (Self::ONE >> power) != 0 { b } else { 0 };
            b = (b >> 1) ^ if b & 1 != 0 { self.0 } else { 0 };
        }
        product
    }

    /// The factor by which a CRC register is multiplied when this many zero bytes follow.
    pub fn skip(self, mut bytes: usize) -> u32 {
        let mut result = Self::ONE;
        let mut square = Self::ONE >> 8;
        while bytes > 0 {
            result = if bytes & 1 != 0 { self.multiply(result, square) } else { result };
            square = self.multiply(square, square);
            bytes >>= 1;
        }
        result
    }

    /// The value of the register after any message that is followed by its own checksum.
    pub fn residue(self) -> u32 {
        self.multiply(!0, self.skip(4))
    }

    pub fn tables(self) -> CrcTables {
        let row = self.skip(128);
        CrcTables {
            row: std::array::from_fn(|digit| {
                std::array::from_fn(|value| self.multiply((value as u32) << (5 * digit), row))
            }),
            to_row_end: std::array::from_fn(|lane| self.skip(4 * (32 - lane))),
            skips: std::array::from_fn(|lane| self.skip(1 << lane)),
            polynomial: self.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_residues_are_those_of_the_catalogue() {
        assert_eq!((CRC32.residue(), CRC32C.residue()), (0xdebb_20e3, 0xb798_b438));
    }
}
