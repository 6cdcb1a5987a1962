//! Records which features of a device the self-check has found to work.

use std::{fmt, sync::OnceLock};

use super::decoder::GpuDecoder;
use crate::error::Error;

/// A kernel or a decoder that is checked, and switched off, independently of the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Feature {
    Assembly,
    Crc32c,
    Fletcher32,
    SparseRows,
    Decoder(GpuDecoder),
}

impl Feature {
    const COUNT: usize = 4 + GpuDecoder::ALL.len();

    /// All the features, each after those that its check relies on.
    pub fn all() -> impl Iterator<Item = Self> {
        [Self::Assembly, Self::Crc32c, Self::Fletcher32, Self::SparseRows]
            .into_iter()
            .chain(GpuDecoder::ALL.map(Self::Decoder))
    }

    /// The decoder that the feature is, if it is one.
    pub fn decoder(self) -> Option<GpuDecoder> {
        if let Self::Decoder(decoder) = self { Some(decoder) } else { None }
    }

    fn index(self) -> usize {
        match self {
            Self::Assembly => 0,
            Self::Crc32c => 1,
            Self::Fletcher32 => 2,
            Self::SparseRows => 3,
            Self::Decoder(decoder) => 4 + decoder.index(),
        }
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Assembly => f.write_str("the assemble kernel"),
            Self::Crc32c => f.write_str("the CRC32C kernel"),
            Self::Fletcher32 => f.write_str("the Fletcher-32 kernel"),
            Self::SparseRows => f.write_str("the kernel for sparse rows"),
            Self::Decoder(decoder) => decoder.fmt(f),
        }
    }
}

/// The result of a feature's self-check.
#[derive(Debug, Clone)]
pub enum CheckOutcome {
    Passed,
    /// A library or another feature that it needs is not available.
    Missing(Error),
    /// It gave an error, or values that differ from the CPU's.
    Failed(Error),
}

/// The outcome of each feature that has been checked.
#[derive(Default)]
pub struct Health([OnceLock<CheckOutcome>; Feature::COUNT]);

impl Health {
    pub fn outcome(&self, feature: Feature) -> Option<&CheckOutcome> {
        self.0[feature.index()].get()
    }

    pub fn has_passed(&self, feature: Feature) -> bool {
        matches!(self.outcome(feature), Some(CheckOutcome::Passed))
    }

    /// Records the outcome of a feature, unless it has one already, and returns the one that stands.
    pub fn record(&self, feature: Feature, outcome: CheckOutcome) -> &CheckOutcome {
        self.0[feature.index()].get_or_init(|| outcome)
    }
}
