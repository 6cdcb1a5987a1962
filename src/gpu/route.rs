//! The decode route of an array: which processor decodes its chunks in one request, and how much scratch that takes.

use std::sync::Arc;

use super::{
    decode,
    decoder::{Codec, GpuDecoder},
    health::Feature,
    rates::ArrayRates,
};
use crate::zarr::{Layout, codec::Compressor};

/// The bytes that a stream of c-blosc usually decodes to. Only a frame's own header gives the exact size.
const BLOSC_STREAM_BYTES: usize = 128 << 10;

/// The bytes of tables that every item of a wave takes, besides those for its placements and its decoder.
pub const ITEM_TABLE_BYTES: usize = 64;

/// How the chunks of one array are decoded in one request.
#[derive(Clone)]
pub struct DecodeRoute {
    /// The codec that the metadata names, if the chunks are compressed and the GPU could decode them.
    pub codec: Option<Codec>,
    /// Whether the GPU gets the stored bytes. Otherwise it gets bytes that the CPU has decoded.
    pub on_gpu: bool,
    /// The decoder that the GPU is to use, if it needs one.
    pub decoder: Option<GpuDecoder>,
    /// An nvCOMP decoder that later requests like this one will try. Its first launch loads code, which may wait for
    /// the whole device. So it is checked now, while the caller waits for a first batch, and not in the middle of
    /// training.
    pub trial_decoder: Option<GpuDecoder>,
    /// Why this route was chosen, in words for the user.
    pub reason: String,
    pub rates: Arc<ArrayRates>,
}

impl DecodeRoute {
    pub fn use_decoder(&mut self, decoder: GpuDecoder) {
        self.decoder = Some(decoder);
        self.reason = takes_streams(decoder);
    }

    pub fn use_cpu(&mut self, reason: String) {
        self.on_gpu = false;
        self.decoder = None;
        self.reason = reason;
    }

    /// The route and its reason, as `stats()` reports them.
    pub fn describe(&self) -> String {
        format!("{}: {}", if self.on_gpu { "GPU" } else { "CPU" }, self.reason)
    }

    /// Estimates how many bytes each stream of a chunk decodes to.
    pub fn stream_bytes(&self, layout: &Layout, chunk_bytes: usize) -> usize {
        let each =
            if is_blosc(layout) { self.rates.largest_stream().unwrap_or(BLOSC_STREAM_BYTES) } else { chunk_bytes };
        each.min(chunk_bytes).max(1)
    }

    /// Estimates the bytes of tables and scratch that it takes to decode a piece with this many streams.
    pub fn scratch_bytes(&self, streams: usize, stored: usize, decoded: usize) -> usize {
        ITEM_TABLE_BYTES + self.decoder.map_or(0, |decoder| decode::scratch_bytes(decoder, streams, stored, decoded))
    }
}

/// The reason that is reported for a route through `decoder`.
pub fn takes_streams(decoder: GpuDecoder) -> String {
    format!("{decoder} takes its streams")
}

pub fn is_blosc(layout: &Layout) -> bool {
    layout.codec.fast().is_some_and(|chain| chain.compressor == Some(Compressor::Blosc))
}

pub fn has_checksum(layout: &Layout) -> bool {
    layout.codec.fast().is_some_and(|chain| chain.crc32c)
}

/// The features of the GPU that it takes to decode an array with `decoder`.
pub fn features(layout: &Layout, decoder: Option<GpuDecoder>) -> impl Iterator<Item = Feature> + use<> {
    let checksum = has_checksum(layout).then_some(Feature::Crc32c);
    let fletcher32 = layout.codec.fast().and_then(|chain| chain.fletcher32).map(|_| Feature::Fletcher32);
    [Some(Feature::Assembly), checksum, fletcher32, decoder.map(Feature::Decoder)].into_iter().flatten()
}
