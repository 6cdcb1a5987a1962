//! Renders a report as a table with bars. The HTML page shares its wording.

use std::fmt;

use indicatif::{BinaryBytes, DecimalBytes, HumanCount};

use super::report::{Cache, Kind, Pattern, Pipeline, Report, Skipped, SweepPoint, fastest, ratio};
use crate::error::Printable;

/// The length of the longest bar, in characters.
const BAR: usize = 20;

/// The longest bar stands for at most this many times the ceiling of the limiting stage.
const SCALE: f64 = 2.5;

pub fn bytes(count: f64) -> String {
    DecimalBytes(count.round() as u64).to_string()
}

pub fn rate(bytes_per_second: f64) -> String {
    bytes(bytes_per_second) + "/s"
}

pub fn time(seconds: f64) -> String {
    let (scale, unit) =
        [(1e6, "µs"), (1e3, "ms")].into_iter().find(|(scale, _)| seconds * scale < 999.5).unwrap_or((1.0, "s"));
    let number = seconds * scale;
    format!("{number:.*} {unit}", usize::from(number < 99.95) + usize::from(number < 9.995))
}

fn lengths(lengths: &[u64]) -> String {
    lengths.iter().map(u64::to_string).collect::<Vec<_>>().join(" × ")
}

impl Report {
    /// Describes what was measured, on which machine and how, as pairs of a heading and a line.
    pub(super) fn description(&self) -> Vec<(&'static str, String)> {
        let Self { subject, machine, settings, .. } = self;
        let mut lines = vec![match subject.kind {
            Kind::Store => ("store", subject.path.clone()),
            Kind::File => ("file", subject.path.clone()),
            Kind::Sample => ("sample", format!("{} (removed)", subject.path)),
        }];
        if let Some(array) = &subject.array {
            let name = if array.name.is_empty() { String::new() } else { format!("{}: ", array.name) };
            let shards =
                array.shards.as_ref().map(|shards| format!(" in shards of {}", lengths(shards))).unwrap_or_default();
            let shape = lengths(&array.shape);
            let chunks = lengths(&array.chunks);
            lines.push((
                "array",
                format!("{name}{shape} {}, chunks of {chunks}{shards}, {}", array.dtype, array.codecs),
            ));
        }
        let processor = machine.processor.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
        let gpus: String = machine.gpus.iter().map(|name| format!(", {name}")).collect();
        lines.push((
            "machine",
            format!("{} cores{processor}, {} of memory{gpus}", machine.cores, bytes(machine.memory_bytes as f64)),
        ));
        let order = if settings.pattern == Pattern::Sequential { "sequential" } else { "shuffled" };
        if let (Some(size), Some(shape)) = (settings.batch_size, &settings.sample_shape) {
            let samples =
                if settings.pattern == Pattern::Crops { "random crops".into() } else { format!("{order} samples") };
            lines.push(("batches", format!("{size} {samples} of {}, threads={}", lengths(shape), settings.threads)));
        }
        lines.push((
            "blocks",
            format!("{}, {order}, at a queue depth of {}", BinaryBytes(settings.block_size), settings.queue_depth),
        ));
        let cache = match (settings.cache, settings.resident_share, &settings.cache_note) {
            (Cache::Cold, share, _) => {
                format!("cold: at most {:.1}% was in the page cache before a pass", 100.0 * share.unwrap_or(0.0))
            }
            (Cache::Warm, _, Some(note)) => format!("warm: {note}"),
            (Cache::Warm, ..) => "warm: the data was read before, so a read of a file is a copy from memory".into(),
        };
        lines.extend([
            ("cache", cache),
            ("repeats", format!("{} of {} each", settings.repeats, time(settings.seconds))),
        ]);
        lines
    }

    /// Returns the ceiling that the longest bar stands for. A stage far above the limiting one is cut off, to keep the
    /// other bars legible.
    pub(super) fn scale(&self) -> f64 {
        let most = self.stages.iter().map(|figure| figure.ceiling).fold(0.0, f64::max);
        let limit = self.verdict.limiting_stage.and_then(|stage| self.best(stage)).filter(|_| self.pipeline.is_some());
        limit.map_or(most, |limit| most.min(SCALE * limit.ceiling))
    }

    /// Lists the stages that could not run, grouped by their reason.
    pub(super) fn absences(&self) -> Vec<(String, &str)> {
        let mut groups: Vec<(String, &str)> = Vec::new();
        for Skipped { stage, method, reason } in &self.skipped {
            let name = format!("{} ({method})", stage.label());
            match groups.iter_mut().find(|(_, other)| other == reason) {
                Some((names, _)) => *names += &format!(", {name}"),
                None => groups.push((name, reason)),
            }
        }
        groups
    }
}

impl Report {
    /// Returns the heading of the sweep, which says where its bytes came from.
    pub(super) fn sweep_heading(&self) -> &'static str {
        match self.settings.cache {
            Cache::Cold => "Storage to host, by block size and queue depth",
            Cache::Warm => "The page cache to host, by block size and queue depth (these are not storage's figures)",
        }
    }

    /// Returns the rate that the sweep's longest bar stands for, which leaves room for the expected rate.
    pub(super) fn sweep_scale(&self) -> f64 {
        let expected = self.expectation.iter().map(|expectation| expectation.expected_bytes_per_second);
        self.sweep.iter().map(|point| point.bytes_per_second).chain(expected).fold(0.0, f64::max)
    }

    /// Returns whether a point is the fastest of several.
    pub(super) fn is_best_of_sweep(&self, point: &SweepPoint) -> bool {
        self.sweep.len() > 1 && fastest(&self.sweep).is_some_and(|best| best.setting == point.setting)
    }

    fn write_sweep(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.sweep.iter().map(|point| point.method.len()).max().unwrap_or(0);
        let columns = |cells: &[&str]| cells.iter().map(|cell| format!("{cell:>12}")).collect::<String>();
        writeln!(f, "\n{}\n{:<width$}{}", self.sweep_heading(), "method", columns(&SweepPoint::HEADINGS))?;
        for point in &self.sweep {
            let cells = columns(&point.cells().each_ref().map(String::as_str));
            let bar = bar(ratio(point.bytes_per_second, self.sweep_scale()));
            writeln!(
                f,
                "{:<width$}{cells} {bar}{}",
                point.method,
                if self.is_best_of_sweep(point) { " ◀ best" } else { "" }
            )?;
        }
        Ok(())
    }
}

impl SweepPoint {
    pub(super) const HEADINGS: [&str; 8] = ["block", "mean read", "depth", "IOPS", "median", "99%", "99.9%", "rate"];

    /// Returns the figures under [`Self::HEADINGS`]. Reads are shorter than the block where the files are.
    pub(super) fn cells(&self) -> [String; 8] {
        [
            BinaryBytes(self.setting.block_size).to_string(),
            BinaryBytes(ratio(self.bytes_per_second, self.iops).round() as u64).to_string(),
            self.setting.queue_depth.to_string(),
            HumanCount(self.iops.round() as u64).to_string(),
            time(self.latency.median_seconds),
            time(self.latency.p99_seconds),
            time(self.latency.p999_seconds),
            rate(self.bytes_per_second),
        ]
    }
}

impl Pipeline {
    /// Lists the stored, decoded and delivered bytes.
    pub(super) fn flows(&self) -> [(&'static str, f64); 3] {
        [("stored", self.stored_bytes), ("decoded", self.decoded_bytes), ("delivered", self.delivered_bytes)]
            .map(|(name, count)| (name, count as f64))
    }

    /// Lists the pipeline's other figures, each with its heading.
    pub(super) fn facts(&self) -> Vec<(&'static str, String)> {
        let median = time(self.latency.median_seconds);
        let p99 = time(self.latency.p99_seconds);
        let mut facts = vec![
            (
                "compression",
                format!(
                    "{:.2}×, in reads of {}",
                    self.compression_ratio,
                    bytes(ratio(self.stored_bytes as f64, self.reads as f64))
                ),
            ),
            (
                "amplification",
                format!("read {:.2}×, decode {:.2}×", self.read_amplification, self.decode_amplification),
            ),
            ("cores used", format!("{:.1}", self.cores)),
            ("batch latency", format!("median {median}, 99th percentile {p99}, of {} batches", self.batches)),
        ];
        let shares = [
            ("on a GPU", self.gpu_share, "were decoded there"),
            ("absent", self.absent_share, "read as the fill value"),
        ];
        let shares = shares.into_iter().filter(|(_, share, _)| *share > 0.0);
        facts.extend(shares.map(|(name, share, what)| (name, format!("{:.0}% of the chunks {what}", 100.0 * share))));
        facts
    }
}

/// Draws a bar of whole characters and eighths. A `share` of 1 gives the longest.
fn bar(share: f64) -> String {
    if share > 1.0 {
        return bar(1.0) + "…";
    }
    let eighths = ((share * 8.0 * BAR as f64).round() as usize).max(1);
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (heading, line) in self.description() {
            writeln!(f, "{heading:<9}{}", Printable(&line))?;
        }
        if !self.sweep.is_empty() {
            self.write_sweep(f)?;
        }
        let width = self.stages.iter().map(|figure| figure.method.len()).max().unwrap_or(0).max(6);
        let longest = self.scale();
        writeln!(f, "\n{:<19}{:<width$}  {:<22}spread  cores  ceiling, in delivered bytes", "stage", "method", "rate")?;
        for figure in &self.stages {
            write!(f, "{:<19}{:<width$}  ", figure.stage.label(), figure.method)?;
            write!(f, "{:>11} {:<10}", rate(figure.bytes_per_second), figure.counts.label())?;
            write!(f, "{:>5.0}%{:>7.1}  ", 100.0 * figure.spread, figure.cores)?;
            let mark = if Some(figure.stage) == self.verdict.limiting_stage && self.pipeline.is_some() {
                " ◀ limit"
            } else {
                ""
            };
            writeln!(f, "{:>11} {}{mark}", rate(figure.ceiling), bar(ratio(figure.ceiling, longest)))?;
        }
        if let Some(pipeline) = &self.pipeline {
            writeln!(f, "\nThe whole pipeline, over {}", time(pipeline.seconds))?;
            for (name, count) in pipeline.flows() {
                writeln!(f, "  {name:<15}{}, {}", bytes(count), rate(ratio(count, pipeline.seconds)))?;
            }
            pipeline.facts().iter().try_for_each(|(name, fact)| writeln!(f, "  {name:<15}{fact}"))?;
        }
        if !self.skipped.is_empty() {
            writeln!(f, "\nNot measured")?;
        }
        for (names, reason) in self.absences() {
            writeln!(f, "  {names}:\n    {}", Printable(reason))?;
        }
        writeln!(f, "\n{}", self.verdict.sentence)?;
        self.expectation.iter().try_for_each(|expectation| writeln!(f, "{}", expectation.sentence))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_have_three_digits_also_where_they_round_up() {
        assert_eq!([0.000_25, 0.999_9, 61.0].map(time), ["250 µs", "1.00 s", "61.0 s"]);
    }
}
