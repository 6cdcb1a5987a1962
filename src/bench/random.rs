//! Seeded numbers, for orders and noise that are the same on every run.

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    #[inline]
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.bits()) * u128::from(bound)) >> 64) as u64
    }

    /// The first `count` of a uniform permutation of `0..len`, in memory that grows with `count` alone.
    pub fn distinct(&mut self, len: u64, count: u64) -> Vec<u64> {
        let mut moved = std::collections::HashMap::new();
        let draw = |place| {
            let (other, displaced) = (place + self.below(len - place), moved.get(&place).copied().unwrap_or(place));
            moved.insert(other, displaced).unwrap_or(other)
        };
        (0..count.min(len)).map(draw).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::Random;

    #[test]
    fn a_whole_draw_is_a_shuffled_permutation() {
        let mut drawn = Random(1).distinct(1000, 5000);
        assert!(!drawn.is_sorted());
        drawn.sort_unstable();
        assert!(drawn.into_iter().eq(0..1000));
    }
}
