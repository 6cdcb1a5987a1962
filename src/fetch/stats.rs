//! Statistics of the work that reads have done.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use crate::runtime::{
    PerProcess, lock,
    trace::{self, Track},
};

macro_rules! counts {
    ($($(#[$doc:meta])* $count:ident,)+ ; $($(#[$time_doc:meta])* $time:ident: $seconds:ident,)+) => {
        /// The work that a handle has done since it was opened.
        #[derive(Debug, Clone, Default, PartialEq, serde::Serialize)]
        #[non_exhaustive]
        pub struct Stats {
            $($(#[$doc])* pub $count: u64,)+
            $($(#[$time_doc])* pub $seconds: f64,)+
            /// Which processor decoded the latest read to a GPU and why, and how its bytes were read.
            pub gpu_route: Option<String>,
            /// Why the latest of `pieces_refused` was refused.
            pub gpu_refusal: Option<&'static str>,
        }

        /// The work of one task, which it adds to its [`Counters`] all at once.
        #[derive(Debug, Default)]
        pub struct LocalStats {
            $(pub $count: u64,)+
            $(pub $time: Duration,)+
        }

        /// The statistics of one array, which any thread may add to.
        #[derive(Default)]
        pub struct Counters {
            $($count: AtomicU64,)+
            $($time: AtomicU64,)+
            gpu_route: PerProcess<Mutex<Option<String>>>,
            gpu_refusal: PerProcess<Mutex<Option<&'static str>>>,
        }

        impl Stats {
            /// The sum of two sets of statistics.
            pub(crate) fn plus(self, other: &Self) -> Self {
                Self {
                    $($count: self.$count + other.$count,)+
                    $($seconds: self.$seconds + other.$seconds,)+
                    gpu_route: self.gpu_route.or_else(|| other.gpu_route.clone()),
                    gpu_refusal: self.gpu_refusal.or(other.gpu_refusal),
                }
            }

            /// The work that has been done since the `earlier` statistics were taken.
            pub(crate) fn since(self, earlier: &Self) -> Self {
                Self {
                    $($count: self.$count - earlier.$count,)+
                    $($seconds: self.$seconds - earlier.$seconds,)+
                    ..self
                }
            }
        }

        impl Counters {
            pub fn add(&self, stats: LocalStats) {
                let add = |counter: &AtomicU64, amount| {
                    if amount > 0 {
                        counter.fetch_add(amount, Relaxed);
                    }
                };
                $(add(&self.$count, stats.$count);)+
                $(add(&self.$time, stats.$time.as_nanos() as u64);)+
            }

            pub fn set_gpu_route(&self, route: String) {
                *lock(self.gpu_route.get()) = Some(route);
            }

            pub fn set_gpu_refusal(&self, reason: &'static str) {
                *lock(self.gpu_refusal.get()) = Some(reason);
            }

            pub fn stats(&self) -> Stats {
                Stats {
                    $($count: self.$count.load(Relaxed),)+
                    $($seconds: self.$time.load(Relaxed) as f64 / 1e9,)+
                    gpu_route: lock(self.gpu_route.get()).clone(),
                    gpu_refusal: *lock(self.gpu_refusal.get()),
                }
            }
        }
    };
}

counts! {
    /// Stored bytes read, shard indexes and Blosc tables included.
    bytes_read,
    /// Bytes that decoding gave. For uncompressed data, the bytes read.
    bytes_decoded,
    /// Bytes written to tensors.
    bytes_delivered,
    /// Requests to storage.
    reads,
    /// Chunks decoded on the CPU, whole or in part.
    chunks_cpu,
    /// Chunks decoded on a GPU, whole or in part.
    chunks_gpu,
    /// Chunks that were absent, and read as the fill value.
    chunks_absent,
    /// Pieces that came from the cache of decoded data.
    cache_hits,
    /// Stored or decoded bytes that went from pinned memory to a GPU.
    bytes_uploaded,
    /// Stored bytes that cuFile read into a GPU's memory.
    bytes_cufile,
    /// Waves that a GPU was given. A wave is a set of pieces that share their kernel launches.
    waves,
    /// Pieces that a GPU's decoder refused as unusual or damaged, and that went to the CPU.
    pieces_refused,
    /// Bytes that the refused pieces decode to.
    bytes_refused,
    ;
    /// Time from asking for bytes to having them, summed over requests, which overlap.
    read: read_seconds,
    /// Time spent decompressing on the CPU, summed over threads.
    decode: decode_seconds,
    /// Time spent unshuffling, converting and writing to tensors on the CPU, summed over threads.
    assemble: assemble_seconds,
    /// Time spent decompressing on a GPU, summed over waves, which overlap.
    gpu_decode: gpu_decode_seconds,
}

impl LocalStats {
    /// Counts a read of `bytes` that a task has waited for since `start`.
    pub fn count_read(&mut self, bytes: usize, start: Instant) {
        self.count_reads_on(Track::Overlapping, 1, bytes, start);
    }

    /// Counts reads that this thread has copied from the page cache since `start`.
    pub fn count_cached_reads(&mut self, reads: usize, bytes: usize, start: Instant) {
        self.count_reads_on(Track::Thread, reads, bytes, start);
    }

    /// As [`Self::count_read`], for so many reads that were waited for together.
    pub fn count_batch(&mut self, reads: usize, bytes: usize, start: Instant) {
        self.count_reads_on(Track::Overlapping, reads, bytes, start);
    }

    /// Counts the time that this thread has just spent on decoding to `bytes`.
    pub fn time_decode(&mut self, bytes: usize, start: Instant) {
        self.decode += trace::record("decode", Track::Thread, start, bytes as u64);
    }

    /// Counts the time that this thread has just spent on assembly.
    pub fn time_assembly(&mut self, start: Instant) {
        self.assemble += trace::record("assemble", Track::Thread, start, 0);
    }

    fn count_reads_on(&mut self, track: Track, reads: usize, bytes: usize, start: Instant) {
        self.reads += reads as u64;
        self.bytes_read += bytes as u64;
        self.read += trace::record("read", track, start, bytes as u64);
    }
}
