//! The loader's randomness: one hash and one permutation, each a pure function of its key.
//!
//! Saved states depend on every bit of both, so neither may ever change.

/// The increment of SplitMix64, which is 2^64 divided by the golden ratio.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// A permutation works on at least this many bits, so that neither half of a number is empty.
const LEAST_BITS: u32 = 4;

/// Below this many bits a round mixes little, so a permutation takes three times as many rounds.
const FEW_BITS: u32 = 10;
const ROUNDS: u64 = 8;

/// A key is 64 random bits, from which any number of further keys derive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Key(pub u64);

impl Key {
    pub fn new(seed: u64) -> Self {
        Self(seed).with(0)
    }

    /// Output number `label` of the SplitMix64 generator whose state is this key.
    #[inline]
    pub fn with(self, label: u64) -> Self {
        let mut bits = self.0.wrapping_add(GOLDEN.wrapping_mul(label.wrapping_add(1)));
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(bits ^ (bits >> 31))
    }

    /// A number in `0..count`.
    #[inline]
    pub fn below(self, count: u64) -> u64 {
        ((u128::from(self.0) * u128::from(count)) >> 64) as u64
    }

    /// A number that is at least 0 and less than 1.
    pub fn fraction(self) -> f64 {
        (self.0 >> 11) as f64 / (1u64 << 53) as f64
    }
}

/// A permutation of `0..len` that takes no memory.
///
/// It is a Feistel network on the fewest bits that hold `len`. Each round adds a hash of one half to the other. A
/// result that is out of range goes through the network again.
#[derive(Debug, Clone, Copy)]
pub struct Permutation {
    key: Key,
    len: u64,
    bits: u32,
}

impl Permutation {
    pub fn new(key: Key, len: u64) -> Self {
        Self { key, len, bits: (u64::BITS - len.saturating_sub(1).leading_zeros()).max(LEAST_BITS) }
    }

    /// The value that the permutation puts at `place`.
    #[inline]
    pub fn at(&self, place: u64) -> u64 {
        self.walk(place, 0..self.rounds(), u64::wrapping_add)
    }

    /// Replaces each place by its value. Several numbers go through the network together, because the rounds of one
    /// number depend on each other and would leave the processor idle.
    pub fn apply(&self, places: &mut [u64]) {
        const TOGETHER: usize = 8;
        assert!(places.iter().all(|&place| place < self.len));
        let mut outside: Vec<usize> = if self.len > 1 { (0..places.len()).collect() } else { Vec::new() };
        while !outside.is_empty() {
            for group in outside.chunks(TOGETHER) {
                let numbers: [u64; TOGETHER] =
                    std::array::from_fn(|member| group.get(member).map_or(0, |&index| places[index]));
                let numbers = self.network(numbers, 0..self.rounds(), u64::wrapping_add);
                group.iter().zip(numbers).for_each(|(&index, number)| places[index] = number);
            }
            outside.retain(|&index| places[index] >= self.len);
        }
    }

    /// The place at which the permutation puts `value`.
    pub fn place_of(&self, value: u64) -> u64 {
        self.walk(value, (0..self.rounds()).rev(), u64::wrapping_sub)
    }

    fn rounds(&self) -> u64 {
        if self.bits < FEW_BITS { 3 * ROUNDS } else { ROUNDS }
    }

    /// Sends a number through the network until it comes out within range.
    #[inline]
    fn walk(&self, mut number: u64, rounds: impl Iterator<Item = u64> + Clone, join: impl Fn(u64, u64) -> u64) -> u64 {
        assert!(number < self.len);
        if self.len == 1 {
            return 0;
        }
        loop {
            [number] = self.network([number], rounds.clone(), &join);
            if number < self.len {
                return number;
            }
        }
    }

    #[inline]
    fn network<const N: usize>(
        &self,
        numbers: [u64; N],
        rounds: impl Iterator<Item = u64>,
        join: impl Fn(u64, u64) -> u64,
    ) -> [u64; N] {
        let low_bits = self.bits / 2;
        let low_mask = (1 << low_bits) - 1;
        let high_mask = (1 << (self.bits - low_bits)) - 1;
        let mut lows = numbers.map(|number| number & low_mask);
        let mut highs = numbers.map(|number| number >> low_bits);
        for round in rounds {
            let (changed, other, mask) =
                if round % 2 == 0 { (&mut highs, &lows, high_mask) } else { (&mut lows, &highs, low_mask) };
            for (half, other) in changed.iter_mut().zip(other) {
                *half = join(*half, self.key.with(other << 8 | round).0) & mask;
            }
        }
        std::array::from_fn(|member| highs[member] << low_bits | lows[member])
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn keys_are_the_outputs_of_splitmix64() {
        assert_eq!([0, 1].map(|label| Key(0).with(label).0), [0xe220_a839_7b1d_cdaf, 0x6e78_9e6a_a1b9_65f4]);
    }

    #[test]
    fn every_order_of_five_is_about_as_likely() {
        let mut counts = HashMap::new();
        let trials = 12_000;
        for seed in 0..trials {
            let permutation = Permutation::new(Key::new(seed), 5);
            *counts.entry([0, 1, 2, 3, 4].map(|place| permutation.at(place))).or_insert(0.0) += 1.0;
        }
        let expected = trials as f64 / 120.0;
        let chi_square: f64 = counts.values().map(|count| (count - expected) * (count - expected) / expected).sum();
        // With 119 degrees of freedom, chance passes 173 once in a thousand times.
        assert!(counts.len() == 120 && chi_square < 173.0, "{chi_square}");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn a_permutation_of_any_length_has_an_inverse(seed: u64, len: u64, shift in 0..64u32, place: u64) {
            let len = (len >> shift).max(1);
            let permutation = Permutation::new(Key::new(seed), len);
            prop_assert_eq!(permutation.place_of(permutation.at(place % len)), place % len);
            let mut places: Vec<u64> = (0..place % 40).map(|number| Key(seed).with(number).below(len)).collect();
            let expected: Vec<u64> = places.iter().map(|&place| permutation.at(place)).collect();
            permutation.apply(&mut places);
            prop_assert_eq!(places, expected);
        }
    }
}
