//! Records when each stage of a read ran and on which thread, and writes that as a trace that Perfetto opens.
//!
//! The file is in the Trace Event Format. While no trace is being taken, recording costs one relaxed load.

use std::{
    cell::Cell,
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    io::{self, Write},
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use serde_json::json;

use super::{PerProcess, lock};
use crate::error::{Result, bail};

/// The most spans that one trace keeps. They take 50 MB in memory and 100 MB as a file, which a browser still loads
/// easily.
const SPANS: usize = 1 << 20;

static TRACING: AtomicBool = AtomicBool::new(false);
static RECORDING: PerProcess<Mutex<Option<Recording>>> = PerProcess::new();

/// Where a span is drawn.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Track {
    /// The span is drawn on the thread that records it, which did nothing else meanwhile.
    Thread,
    /// The span is drawn among those of the same name. They occupy no thread, and may overlap.
    Overlapping,
}

struct TraceSpan {
    name: &'static str,
    thread: Option<u32>,
    start: Duration,
    length: Duration,
    bytes: u64,
}

struct Recording {
    start: Instant,
    spans: Vec<TraceSpan>,
    threads: BTreeMap<u32, String>,
    dropped: u64,
}

/// Records a span of work on `bytes` that began at `start` and has just ended, and returns its length.
#[inline]
pub fn record(name: &'static str, track: Track, start: Instant, bytes: u64) -> Duration {
    let length = start.elapsed();
    if TRACING.load(Relaxed) {
        push(name, track, start, length, bytes);
    }
    length
}

/// Records this thread's time since its last lap as a span of this name. With `None` it only starts the next lap.
pub fn lap(name: Option<&'static str>) {
    thread_local!(static BEGAN: Cell<Option<Instant>> = const { Cell::new(None) });
    let now = TRACING.load(Relaxed).then(Instant::now);
    if let (Some(start), Some(now), Some(name)) = (BEGAN.replace(now), now, name) {
        push(name, Track::Thread, start, now - start, 0);
    }
}

#[cold]
fn push(name: &'static str, track: Track, start: Instant, length: Duration, bytes: u64) {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    thread_local!(static THREAD: u32 = NEXT.fetch_add(1, Relaxed));

    let thread = (track == Track::Thread).then(|| THREAD.with(|thread| *thread));
    let mut recording = lock(RECORDING.get());
    let Some(recording) = recording.as_mut().filter(|recording| recording.start <= start) else { return };
    if recording.spans.len() == SPANS {
        recording.dropped += 1;
        return;
    }
    if let Some(thread) = thread {
        recording.threads.entry(thread).or_insert_with(|| thread::current().name().unwrap_or("caller").to_owned());
    }
    recording.spans.push(TraceSpan { name, thread, start: start - recording.start, length, bytes });
}

/// A trace of every read and loader of this process, from [`Trace::start`] to [`Trace::finish`].
///
/// ```no_run
/// let volume = zarrdirect::open("volume.zarr")?.into_array()?;
/// let trace = zarrdirect::Trace::start()?;
/// volume.read((0..64, 128..256, 128..256))?;
/// trace.finish(std::fs::File::create("read.json")?)?;
/// # Ok::<(), zarrdirect::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "the trace ends when this is dropped"]
pub struct Trace(());

impl Trace {
    /// Starts recording. A process takes one trace at a time.
    pub fn start() -> Result<Self> {
        let mut recording = lock(RECORDING.get());
        if recording.is_some() {
            bail!(InvalidArgument, "a trace is being taken already, and a process takes one at a time");
        }
        *recording = Some(Recording { start: Instant::now(), spans: Vec::new(), threads: BTreeMap::new(), dropped: 0 });
        TRACING.store(true, Relaxed);
        Ok(Self(()))
    }

    /// Stops recording, and writes the trace as JSON that Perfetto opens.
    pub fn finish(self, to: impl Write) -> Result<()> {
        std::mem::forget(self);
        let Some(recording) = stop() else { bail!(InvalidArgument, "the trace was started by another process") };
        Ok(recording.write(io::BufWriter::new(to))?)
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        stop();
    }
}

fn stop() -> Option<Recording> {
    let mut recording = lock(RECORDING.get());
    TRACING.store(false, Relaxed);
    recording.take()
}

impl Recording {
    fn write(mut self, mut to: impl Write) -> io::Result<()> {
        let process = std::process::id();
        let name =
            |kind, track, name| json!({"ph": "M", "name": kind, "pid": process, "tid": track, "args": {"name": name}});
        write!(to, "{{\"traceEvents\":[\n{}", name("process_name", 0, "zarrdirect".to_owned()))?;

        // The spans of one track must nest, so overlapping ones are spread over as many tracks as they need.
        self.spans.sort_by_key(|span| (span.start, Reverse(span.length)));
        let mut rows: BTreeMap<&str, OverlappingTracks> = BTreeMap::new();
        let mut last_track = self.threads.keys().next_back().copied().unwrap_or(0);
        for TraceSpan { name, thread, start, length, bytes } in self.spans {
            let track = thread.unwrap_or_else(|| {
                rows.entry(name).or_default().place(start, length, |row| {
                    last_track += 1;
                    self.threads.insert(last_track, format!("{name} in flight {row}"));
                    last_track
                })
            });
            let [start, length] = [start, length].map(|time| time.as_nanos() as f64 / 1e3);
            write!(to, ",\n{{\"ph\":\"X\",\"name\":\"{name}\",\"pid\":{process},\"tid\":{track},")?;
            write!(to, "\"ts\":{start},\"dur\":{length}")?;
            if bytes > 0 {
                write!(to, ",\"args\":{{\"bytes\":{bytes}}}")?;
            }
            write!(to, "}}")?;
        }
        for (track, label) in self.threads {
            write!(to, ",\n{}", name("thread_name", track, label))?;
        }
        writeln!(to, "\n],\"otherData\":{}}}", json!({"version": 1, "spans_dropped": self.dropped}))?;
        to.flush()
    }
}

/// The tracks of the overlapping spans of one name.
#[derive(Default)]
struct OverlappingTracks {
    /// The tracks in use, each with the end of its last span.
    busy: BinaryHeap<Reverse<(Duration, u32)>>,
    free: BinaryHeap<Reverse<u32>>,
}

impl OverlappingTracks {
    /// Gives a span the first track that is free at `start`, or else a new one from `add`. Spans must come in order of
    /// their starts.
    fn place(&mut self, start: Duration, length: Duration, add: impl FnOnce(usize) -> u32) -> u32 {
        while let Some(&Reverse((end, track))) = self.busy.peek()
            && end < start
        {
            self.busy.pop();
            self.free.push(Reverse(track));
        }
        let track = self.free.pop().map_or_else(|| add(self.busy.len() + 1), |Reverse(track)| track);
        self.busy.push(Reverse((start + length, track)));
        track
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_spans_take_the_first_free_track() {
        let mut rows = OverlappingTracks::default();
        let spans =
            [(0, 10), (1, 3), (2, 20), (5, 1), (11, 1)].map(|span| <[u64; 2]>::from(span).map(Duration::from_secs));
        assert_eq!(spans.map(|[start, length]| rows.place(start, length, |row| row as u32)), [1, 2, 3, 2, 1]);
    }
}
