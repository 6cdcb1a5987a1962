//! What the waves of one request share.

use std::sync::{Arc, Mutex};

use super::{
    assemble::Destination,
    decoder::{Decoder, Load},
    device::Gpu,
    health::{Feature, Outcome},
};
use crate::{
    Tensor,
    error::Error,
    fetch::{Context, Gather, Source, Tally},
    memory::{CudaBuffer, Lease},
};

/// It outlives the waves' queued work.
pub struct Shared {
    pub gpu: &'static Gpu,
    pub context: Arc<Context>,
    /// The store that errors of the device name.
    pub name: String,
    pub outputs: Vec<Tensor>,
    pub destinations: Vec<Destination>,
    pub gathers: Vec<Gather>,
    pub sources: Vec<Arc<Source>>,
    /// The LZ4 decoder that the self-check is testing.
    pub lz4: Option<Decoder>,
    pub _normalisations: Vec<Arc<CudaBuffer>>,
    /// One for each wave that may exist at once.
    pub leases: Mutex<Vec<Lease>>,
}

impl Shared {
    pub fn may_use(&self, decoder: Decoder) -> bool {
        matches!(self.gpu.health().outcome(Feature::Decoder(decoder)), Outcome::Passed)
    }

    /// The decoder for a wave's streams of the format of `decoder`.
    pub fn choose(&self, decoder: Decoder, load: Load) -> Decoder {
        match (decoder, self.lz4) {
            (Decoder::Lz4, Some(tested)) => tested,
            (Decoder::Lz4, None) if self.may_use(Decoder::NvcompLz4) => self.gpu.rates.faster_lz4(load),
            _ => decoder,
        }
    }

    /// Counts what belongs to no one array.
    pub fn count(&self, tally: Tally) {
        if let Some(source) = self.sources.first() {
            source.counters.add(tally);
        }
    }

    pub fn blame(&self, error: Error) -> Error {
        error.at(&self.name, "")
    }
}
