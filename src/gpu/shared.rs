//! What the waves of one request share.

use std::sync::{Arc, Mutex};

use super::{
    assemble::Destination,
    decoder::{Decoder, Load},
    device::Gpu,
    health::Feature,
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
    /// The decoder that the self-check is testing.
    pub on_trial: Option<Decoder>,
    pub _normalisations: Vec<Arc<CudaBuffer>>,
    /// One for each wave that may exist at once.
    pub leases: Mutex<Vec<Lease>>,
}

impl Shared {
    /// Whether a decoder has passed its check, or the streams are the check's own.
    pub fn may_use(&self, decoder: Decoder) -> bool {
        self.on_trial.is_some() || self.gpu.health.has_passed(Feature::Decoder(decoder))
    }

    /// The decoder for a wave's streams of the format of `decoder`.
    pub fn choose(&self, decoder: Decoder, load: Load) -> Decoder {
        match (decoder, self.on_trial) {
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
