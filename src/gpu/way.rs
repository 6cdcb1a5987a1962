//! How one array's chunks are decoded in one request, and the room that this takes.

use std::sync::Arc;

use super::{
    decode,
    decoder::{Codec, Decoder},
    health::Feature,
    rates::ArrayRates,
};
use crate::zarr::{Layout, codec::Compressor};

/// What c-blosc's streams usually decode to. Only each frame knows for sure.
const BLOSC_STREAM_BYTES: usize = 128 << 10;

/// The tables of a piece that no decoder of the GPU sees.
const PLAIN_TABLE_BYTES: usize = 64;

#[derive(Clone)]
pub struct DecodeRoute {
    /// The codec that the metadata leads one to expect, if the chunks are compressed and the GPU could decode them.
    pub codec: Option<Codec>,
    /// Whether stored bytes go to the GPU, and not bytes that the CPU has decoded.
    pub on_gpu: bool,
    /// The GPU's decoder, if it is to use one.
    pub decoder: Option<Decoder>,
    /// nvCOMP's decoder, if later requests like this one will try it. Its first launch loads code, which may wait for the
    /// whole device, so that is done now, while the caller waits for a first batch, and not in the middle of training.
    pub contender: Option<Decoder>,
    pub reason: String,
    pub rates: Arc<ArrayRates>,
}

impl DecodeRoute {
    pub fn use_decoder(&mut self, decoder: Decoder) {
        self.decoder = Some(decoder);
        self.reason = takes_streams(decoder);
    }

    pub fn use_cpu(&mut self, reason: String) {
        self.on_gpu = false;
        self.decoder = None;
        self.reason = reason;
    }

    /// As `stats()` puts it.
    pub fn describe(&self) -> String {
        format!("{}: {}", if self.on_gpu { "GPU" } else { "CPU" }, self.reason)
    }

    /// About how many bytes each stream of a chunk decodes to.
    pub fn stream_bytes(&self, layout: &Layout, chunk_bytes: usize) -> usize {
        let each =
            if is_blosc(layout) { self.rates.largest_stream().unwrap_or(BLOSC_STREAM_BYTES) } else { chunk_bytes };
        each.min(chunk_bytes).max(1)
    }

    /// About how many bytes of tables and scratch it takes to decode a piece of so many streams.
    pub fn scratch_bytes(&self, streams: usize, stored: usize, decoded: usize) -> usize {
        PLAIN_TABLE_BYTES + self.decoder.map_or(0, |decoder| decode::scratch_bytes(decoder, streams, stored, decoded))
    }
}

pub fn takes_streams(decoder: Decoder) -> String {
    format!("{decoder} takes its streams")
}

pub fn is_blosc(layout: &Layout) -> bool {
    layout.codec.fast().is_some_and(|chain| chain.compressor == Some(Compressor::Blosc))
}

pub fn has_checksum(layout: &Layout) -> bool {
    layout.codec.fast().is_some_and(|chain| chain.crc32c)
}

/// What the GPU uses to decode an array with `decoder`.
pub fn features(layout: &Layout, decoder: Option<Decoder>) -> impl Iterator<Item = Feature> + use<> {
    let checksum = has_checksum(layout).then_some(Feature::Crc32c);
    [Some(Feature::Assembly), checksum, decoder.map(Feature::Decoder)].into_iter().flatten()
}
