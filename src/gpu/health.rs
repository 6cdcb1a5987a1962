//! Which features of a device work, as far as the self-check has found out.

use std::{fmt, sync::OnceLock};

use super::decoder::Decoder;
use crate::error::Error;

/// Something that the GPU does, which is checked and switched off on its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Feature {
    Assembly,
    Crc32c,
    Decoder(Decoder),
}

impl Feature {
    const COUNT: usize = 2 + Decoder::ALL.len();

    /// Each feature comes after those that its check relies on.
    pub fn all() -> impl Iterator<Item = Self> {
        [Self::Assembly, Self::Crc32c].into_iter().chain(Decoder::ALL.map(Self::Decoder))
    }

    /// The decoder that the feature is, if it is one.
    pub fn decoder(self) -> Option<Decoder> {
        if let Self::Decoder(decoder) = self { Some(decoder) } else { None }
    }

    fn index(self) -> usize {
        match self {
            Self::Assembly => 0,
            Self::Crc32c => 1,
            Self::Decoder(decoder) => 2 + decoder.index(),
        }
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Assembly => f.write_str("the assemble kernel"),
            Self::Crc32c => f.write_str("the CRC32C kernel"),
            Self::Decoder(decoder) => decoder.fmt(f),
        }
    }
}

#[derive(Debug, Clone)]
pub enum Outcome {
    Passed,
    /// Something that it needs is not there.
    Missing(Error),
    /// It gave an error, or other values than the CPU.
    Failed(Error),
}

/// The outcome of each feature that has been checked.
#[derive(Default)]
pub struct Health([OnceLock<Outcome>; Feature::COUNT]);

impl Health {
    pub fn outcome(&self, feature: Feature) -> Option<&Outcome> {
        self.0[feature.index()].get()
    }

    pub fn has_passed(&self, feature: Feature) -> bool {
        matches!(self.outcome(feature), Some(Outcome::Passed))
    }

    /// The first outcome of a feature stands.
    pub fn record(&self, feature: Feature, outcome: Outcome) -> &Outcome {
        self.0[feature.index()].get_or_init(|| outcome)
    }
}
