//! Which features of a device work, as the self-check found.

use std::fmt;

use super::decoder::Decoder;
use crate::{error::Error, runtime};

/// Something that the GPU does, which is checked and switched off on its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Feature {
    Assembly,
    Crc32c,
    Decoder(Decoder),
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

/// The features that have not passed.
#[derive(Default)]
pub struct Health(Vec<(Feature, Outcome)>);

impl Health {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    pub fn outcome(&self, feature: Feature) -> &Outcome {
        self.0.iter().find(|entry| entry.0 == feature).map_or(&Outcome::Passed, |entry| &entry.1)
    }

    pub fn set(&mut self, feature: Feature, outcome: Outcome) {
        self.0.push((feature, outcome));
    }

    pub fn warn(&self, ordinal: u32) {
        for (feature, outcome) in &self.0 {
            if let Outcome::Failed(cause) = outcome {
                runtime::warn(format!(
                    "{feature} failed its self-check on cuda:{ordinal}, and the CPU does its work instead: {cause}; \
                     please report this with the output of `zarrdirect doctor`"
                ));
            }
        }
    }
}
