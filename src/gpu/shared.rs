//! What the waves of one request share.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use super::{
    assemble::Destination,
    decoder::{Codec, Decoder},
    device::Gpu,
    health::Feature,
    way::DecodeRoute,
};
use crate::{
    Tensor,
    error::Error,
    fetch::{Context, Gather, LocalStats, Source},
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
    /// By the source's id.
    pub ways: HashMap<u64, DecodeRoute>,
    pub _normalisations: Vec<Arc<CudaBuffer>>,
    /// One for each wave that may exist at once.
    pub leases: Mutex<Vec<Lease>>,
}

impl Shared {
    pub fn way(&self, source: &Source) -> &DecodeRoute {
        &self.ways[&source.id]
    }

    /// The decoder for a source's streams of `codec`. A Blosc frame names its own, which need not be the metadata's.
    pub fn decoder(&self, source: &Source, codec: Codec) -> Option<Decoder> {
        let chosen = self.way(source).decoder.filter(|decoder| decoder.codec() == codec);
        chosen
            .or_else(|| Some(codec.decoder()).filter(|&decoder| self.gpu.health.has_passed(Feature::Decoder(decoder))))
    }

    /// Counts what belongs to no one array.
    pub fn count(&self, tally: LocalStats) {
        if let Some(source) = self.sources.first() {
            source.counters.add(tally);
        }
    }

    pub fn with_location(&self, error: Error) -> Error {
        error.at(&self.name, "")
    }
}
