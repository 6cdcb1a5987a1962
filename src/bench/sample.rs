//! Writes a sample store in the layout of a weather archive, and removes it again.
//!
//! Each time step is one Blosc LZ4 chunk of a float32 field. The field is waves of many lengths with some noise, held
//! to the 16 bits of precision that such archives have, so that it compresses about as real ones do.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::Duration,
};

use serde_json::json;

use crate::{
    error::{Error, Result, bail},
    loader::random::Key,
    runtime::{interrupted, machine, warn},
};

/// The levels, latitudes and longitudes of a time step, which are those of ERA5 at half a degree.
const STEP: [usize; 3] = [13, 361, 720];

/// A small sample has a coarser grid, so that it still has this many steps.
const LEAST_STEPS: u64 = 16;

const WAVES: usize = 5;

/// The field's values are multiples of this.
const QUANTUM: f32 = 1.0 / 512.0;

/// The most threads that write.
const WRITERS: usize = 16;

/// The start of a sample's name. It is hidden and has no `.zarr`, so that no glob for a user's stores matches it.
const PREFIX: &str = ".zarrdirect-bench-";

/// A store that is removed when this is dropped.
pub struct SampleStore {
    pub path: PathBuf,
}

impl SampleStore {
    /// Writes about `bytes` of values in a new folder within `parent`. It tells `progress` the share that is done.
    pub fn write(parent: &Path, bytes: u64, seed: u64, progress: impl Fn(f64)) -> Result<Self> {
        let sample = Self::create(parent).map_err(|cause| {
            Error::from(cause).within("cannot write a sample store here").at(&parent.display().to_string(), "")
        })?;
        let with_location = |error: Error| error.at(&sample.path.display().to_string(), "");
        let (steps, step) = shape(bytes);
        let shape = [steps as usize, step[0], step[1], step[2]];
        let chunks = [1, step[0], step[1], step[2]];
        let compressor = json!({"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1, "blocksize": 0});
        let metadata = json!({
            "zarr_format": 2, "shape": shape, "chunks": chunks, "dtype": if cfg!(target_endian = "little") { "<f4" } else { ">f4" },
            "compressor": compressor, "filters": null, "fill_value": "NaN", "order": "C", "dimension_separator": ".",
        });
        let attributes = json!({"_ARRAY_DIMENSIONS": ["time", "level", "latitude", "longitude"]});
        for (name, document) in [(".zarray", metadata), (".zattrs", attributes)] {
            fs::write(sample.path.join(name), document.to_string()).map_err(|cause| with_location(cause.into()))?;
        }
        sample.write_steps(steps, step, seed, progress).map_err(with_location)?;
        Ok(sample)
    }

    fn create(parent: &Path) -> io::Result<Self> {
        for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(PREFIX) {
                warn(format!("{} is another run's sample; remove it if that run has ended", entry.path().display()));
            }
        }
        Ok(Self { path: tempfile::Builder::new().prefix(PREFIX).tempdir_in(parent)?.keep() })
    }

    /// Writes the chunks. Every writer has ended when this returns, so that none can create a file after the store is
    /// removed.
    fn write_steps(&self, steps: u64, step: [usize; 3], seed: u64, progress: impl Fn(f64)) -> Result<()> {
        let next = AtomicU64::new(0);
        let write = || {
            let mut values = vec![0.0; step.iter().product()];
            let mut stored = Vec::new();
            let written = std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
                .take_while(|&time| time < steps)
                .try_for_each(|time| {
                    fill(&mut values, step, Key::new(seed).with(time));
                    compress(&values, &mut stored)?;
                    let mut file = File::create(self.path.join(format!("{time}.0.0.0")))?;
                    file.write_all(&stored)?;
                    Ok(file.sync_data()?)
                });
            written.inspect_err(|_| next.store(steps, Relaxed))
        };
        thread::scope(|scope| {
            // There is one more writer than cores, since each in turn waits for the disk.
            let writers: Vec<_> = (0..(machine::cores() + 1).min(WRITERS)).map(|_| scope.spawn(write)).collect();
            while !writers.iter().all(|writer| writer.is_finished()) {
                interrupted().inspect_err(|_| next.store(steps, Relaxed))?;
                progress(next.load(Relaxed).min(steps) as f64 / steps as f64);
                thread::sleep(Duration::from_millis(10));
            }
            writers
                .into_iter()
                .try_for_each(|writer| writer.join().unwrap_or_else(|panic| Err(crate::runtime::bug(&*panic))))
        })
    }
}

impl Drop for SampleStore {
    fn drop(&mut self) {
        // On NFS, a file that a cancelled read still has open lingers in its folder until it is closed.
        let retry = |_| {
            thread::sleep(Duration::from_millis(500));
            fs::remove_dir_all(&self.path)
        };
        if let Err(cause) = fs::remove_dir_all(&self.path).or_else(retry) {
            warn(format!("cannot remove {}: {cause}", self.path.display()));
        }
    }
}

/// Returns the number and the shape of the time steps that make about `bytes`.
fn shape(bytes: u64) -> (u64, [usize; 3]) {
    let (mut step, step_bytes) = (STEP, |step: [usize; 3]| (step.iter().product::<usize>() * size_of::<f32>()) as u64);
    while step[1] > 8 && step_bytes(step) * LEAST_STEPS > bytes {
        step = [step[0], step[1].div_ceil(2), step[2] / 2];
    }
    ((bytes / step_bytes(step)).max(1), step)
}

/// Fills a step with temperatures: on each level, a sum of waves whose heights fall with their lengths.
fn fill(values: &mut [f32], [_, rows, columns]: [usize; 3], key: Key) {
    let mut drawn = 0;
    let mut draw = || {
        drawn += 1;
        key.with(drawn)
    };
    for (level, plane) in values.chunks_mut(rows * columns).enumerate() {
        let mut wave = |len: usize, number: usize| -> Vec<f32> {
            let phase = draw().below(628) as f32 / 100.0;
            let turns = 2.3f32.powi(number as i32);
            (0..len).map(|at| (phase + std::f32::consts::TAU * turns * at as f32 / len as f32).sin()).collect()
        };
        let waves: [_; WAVES] = std::array::from_fn(|number| (wave(rows, number), wave(columns, number)));
        for (number, row) in plane.chunks_mut(columns).enumerate() {
            for four in row.chunks_mut(4) {
                let noise = draw().0.to_le_bytes();
                for (value, noise) in four.iter_mut().zip(noise) {
                    *value = 220.0 + 5.0 * level as f32 + f32::from(noise) * QUANTUM;
                }
            }
            for (order, (down, along)) in waves.iter().enumerate() {
                let height = 20.0 * down[number] / (1 << order) as f32;
                row.iter_mut().zip(along).for_each(|(value, wave)| *value += height * wave);
            }
            row.iter_mut().for_each(|value| *value = (*value / QUANTUM) as i32 as f32 * QUANTUM);
        }
    }
}

fn compress(values: &[f32], stored: &mut Vec<u8>) -> Result<()> {
    let bytes = size_of_val(values);
    stored.resize(bytes + blosc_src::BLOSC_MAX_OVERHEAD as usize, 0);
    let from = values.as_ptr().cast();
    let to = stored.as_mut_ptr().cast();
    // SAFETY: both buffers have the sizes given, and this form of the call shares no state.
    match unsafe {
        blosc_src::blosc_compress_ctx(5, 1, size_of::<f32>(), bytes, from, to, stored.len(), c"lz4".as_ptr(), 0, 1)
    } {
        len if len > 0 => stored.truncate(len as usize),
        code => bail!(Internal, "Blosc failed to compress a chunk, with code {code}"),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_reads_as_temperatures_that_compress_about_twofold_and_is_then_removed() {
        let folder = tempfile::tempdir().unwrap();
        let sample = SampleStore::write(folder.path(), 4 << 20, 0, |_| {}).unwrap();
        let array =
            crate::OpenOptions::new().device(crate::Device::Cpu).open(&sample.path).unwrap().into_array().unwrap();
        assert!(array.shape()[0] >= LEAST_STEPS && (3 << 20..=4 << 20).contains(&array.bytes()));
        let values = array.read(..).unwrap();
        assert!(values.as_slice::<f32>().unwrap().iter().all(|value| (170.0..330.0).contains(value)));
        let compression = array.bytes() as f64 / array.stats().bytes_read as f64;
        assert!((1.3..3.0).contains(&compression), "{compression}");
        drop(sample);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
