//! The state that all the waves of one request share.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use super::{
    assemble::Destination,
    decoder::{Codec, GpuDecoder},
    device::Gpu,
    health::Feature,
    route::DecodeRoute,
};
use crate::{
    Tensor,
    error::Error,
    fetch::{Gather, LocalStats, ReadContext, Source},
    memory::{CudaBuffer, Lease},
};

/// A request while it runs on a GPU. Each wave keeps this alive until its queued work is done.
pub struct RequestState {
    pub gpu: &'static Gpu,
    pub context: Arc<ReadContext>,
    /// The name of the store, which is put into errors that come from the device.
    pub name: String,
    pub outputs: Vec<Tensor>,
    /// One destination for each of the request's targets.
    pub destinations: Vec<Destination>,
    pub gathers: Vec<Gather>,
    pub sources: Vec<Arc<Source>>,
    /// The decode route of each source, by the source's id.
    pub routes: HashMap<u64, DecodeRoute>,
    /// The normalisation tables on the device, which the destinations point into.
    pub _normalisations: Vec<Arc<CudaBuffer>>,
    /// The request's part of the memory budget, with one lease for each wave that may exist at once.
    pub leases: Mutex<Vec<Lease>>,
}

impl RequestState {
    pub fn route(&self, source: &Source) -> &DecodeRoute {
        &self.routes[&source.id]
    }

    /// The decoder for a source's streams of `codec`, if one is known to work. A Blosc frame names its own codec, which
    /// need not be the one in the metadata.
    pub fn decoder(&self, source: &Source, codec: Codec) -> Option<GpuDecoder> {
        let chosen = self.route(source).decoder.filter(|decoder| decoder.codec() == codec);
        chosen
            .or_else(|| Some(codec.decoder()).filter(|&decoder| self.gpu.health.has_passed(Feature::Decoder(decoder))))
    }

    /// Counts work that belongs to no single array. It is credited to the first.
    pub fn count(&self, stats: LocalStats) {
        if let Some(source) = self.sources.first() {
            source.counters.add(stats);
        }
    }

    pub fn with_location(&self, error: Error) -> Error {
        error.at(&self.name, "")
    }
}
