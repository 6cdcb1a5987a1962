//! What decides a loader's samples, as short text that a state keeps, so that a refusal can say what differs.
//!
//! It holds nothing that changes when a store is moved, or grows beyond the positions in use. Saved states depend on
//! its wording and its hashes, so neither may change.

use std::{collections::BTreeMap, fmt};

use super::{options::LoaderBuilder, random::Key, samples::Samples, schema::Schema};
use crate::{Dim, Label, Sel};

/// A longer value is replaced by its hash.
const LONGEST_VALUE: usize = 48;

/// The entry for the names of the sources: a hash of which they are, then a hash of their order.
const NAMES: &str = "names";

/// A fingerprint maps each aspect that applies to a loader to its value.
pub struct Fingerprint(BTreeMap<&'static str, String>);

/// The key of each aspect, and what an error calls it.
const ASPECTS: [(&str, &str); 21] = [
    ("dim", "`dim`"),
    ("offsets", "the offsets"),
    ("durations", "the durations of the offsets in seconds"),
    ("crop", "`crop`"),
    ("stride", "`stride`"),
    ("edges", "`edges`"),
    ("scale", "the multiples on which `scale` puts the origins"),
    ("boxes", "`boxes`"),
    ("flip", "`flip`"),
    ("rot90", "`rot90`"),
    ("episodes", "`episodes`"),
    ("episode_padding", "`episode_padding`"),
    ("source_weights", "`source_weights`"),
    ("gaps", "the number of windows that `gaps` leaves out"),
    ("draws", "`samples_per_epoch`"),
    ("weights", "`weights`"),
    ("positions", "the positions that `sel`, `indices` and `exclude` leave"),
    ("shapes", "the lengths of the cropped dimensions"),
    ("region", "the `sel` of the cropped dimensions"),
    ("borders", "the borders between the stores"),
    ("times", "the times at which the stores begin"),
];

impl Fingerprint {
    /// Describes a loader. `start_times` has the first time of each store in seconds, if there is a time coordinate.
    pub fn new(options: &LoaderBuilder, schema: &Schema, samples: &Samples, start_times: &[f64]) -> Self {
        let Samples { positions, windows, crop, .. } = samples;
        let hull = positions.hull();
        let stores = schema.stores_read(hull.clone());
        let sources: Vec<u64> = if schema.each_source { positions.iter().collect() } else { vec![0] };
        let offsets = windows.offsets.iter().map(|run| format!("{}..{}", run.start, run.end));
        let sizes = schema.crop_dims.iter().zip(&crop.sizes).map(|(dim, size)| format!("{dim}:{size}"));
        let mut shapes: Vec<_> = sources.iter().map(|&source| crop.extents_at(source)).collect();
        if shapes.iter().all(|shape| *shape == shapes[0]) {
            shapes.truncate(1);
        }
        let is_by_epoch = options.boxes_by_epoch.is_some();
        let weights = if is_by_epoch { options.choice.weights.as_ref() } else { samples.masses.as_ref() };
        let origins = samples.given_origins().map(|origins| hash(origins.map(i64::cast_unsigned)));
        let episodes = windows.episodes.as_ref().map(|episodes| {
            let used = episodes.iter().filter(|episode| episode.start < hull.end && hull.start < episode.end);
            hash(used.flat_map(|episode| [episode.start, episode.end]))
        });
        let padding = windows.episode_padding.filter(|padding| *padding != (0, 0));
        let name = |dim: &Dim| dim.to_string().replace('"', "");
        let misses_an_edge = sources.iter().any(|&source| crop.misses_an_edge(source));
        let region = options.crop.iter().filter_map(|(dim, _)| options.sel.iter().find(|(named, _)| named == dim));
        let aspects = [
            ("dim", schema.sample_dim.clone().unwrap_or_default()),
            ("offsets", listed(offsets)),
            ("durations", listed(windows.durations.iter().filter_map(|it| it.unless_regular()).flatten())),
            ("crop", listed(sizes)),
            ("stride", listed(crop.strides.iter().flatten())),
            ("edges", listed(misses_an_edge.then_some(crop.edges))),
            ("scale", listed(crop.alignment.iter().filter(|_| crop.alignment.iter().any(|&multiple| multiple > 1)))),
            ("boxes", listed(is_by_epoch.then(|| "a function".to_owned()).or(origins))),
            ("flip", listed(options.flip.iter().map(name))),
            ("rot90", listed(options.rot90.iter().flat_map(|(first, second)| [first, second]).map(name))),
            ("episodes", listed(episodes)),
            ("episode_padding", listed(padding.into_iter().flat_map(<[u64; 2]>::from))),
            ("source_weights", listed(samples.mix.as_ref().map(|mix| hash(mix.digest())))),
            ("gaps", listed(Some(samples.lost_to_breaks).filter(|lost| *lost > 0))),
            ("draws", listed(samples.draws.or(options.choice.samples_per_epoch))),
            ("weights", listed(weights.map(|weights| hash(weight_digest(weights))))),
            ("positions", hash(position_digest(samples))),
            ("shapes", listed(shapes.into_iter().flatten())),
            ("region", listed(region.map(|(dim, sel)| format!("{}:{}", name(dim), spelled(sel))))),
            ("borders", listed(schema.store_starts[stores.clone()].iter().skip(1))),
            ("times", listed(start_times.get(stores).unwrap_or_default().iter().map(|time| time.round()))),
            (NAMES, names(&schema.source_names)),
        ];
        Self(aspects.into_iter().filter(|(_, value)| !value.is_empty()).collect())
    }

    /// A sentence for each aspect of this loader that the releases which saved version 1 did not have.
    pub fn beyond_version_1(&self) -> Vec<String> {
        let later = ["scale", "boxes", "flip", "rot90", "episode_padding", "source_weights"];
        let used = later.into_iter().filter(|key| self.0.contains_key(key));
        used.map(|key| format!("only this loader has `{key}`")).collect()
    }

    /// A sentence for each aspect in which the `saved` text of a fingerprint differs from this one.
    pub fn differences(&self, saved: &str) -> Vec<String> {
        let saved: BTreeMap<&str, &str> = saved.split(';').filter_map(|entry| entry.split_once('=')).collect();
        let sides =
            |key: &str| (saved.get(key).copied().unwrap_or("none"), self.0.get(key).map_or("none", String::as_str));
        let mut differences = Vec::new();
        for (key, subject) in ASPECTS {
            match sides(key) {
                (theirs, ours) if theirs == ours => {}
                (theirs, ours) if theirs.starts_with('#') || ours.starts_with('#') => {
                    differences.push(format!("they differ in {subject}"));
                }
                (theirs, ours) => differences.push(format!("they differ in {subject} ({theirs} there, {ours} here)")),
            }
        }
        // Other names may be the same stores after a move, but the same names in another order are not.
        let (theirs, ours) = sides(NAMES);
        if theirs != ours && theirs.split(',').next() == ours.split(',').next() {
            differences.push("their sources are in different orders".into());
        }
        differences
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries: Vec<String> = self.0.iter().map(|(key, value)| format!("{key}={value}")).collect();
        f.write_str(&entries.join(";"))
    }
}

/// A hash of the samples that one epoch's table of boxes gives.
pub fn of_table(samples: &Samples) -> String {
    let origins = samples.given_origins().into_iter().flatten().map(i64::cast_unsigned);
    hash(position_digest(samples).chain(origins).chain(samples.masses.iter().flat_map(|masses| weight_digest(masses))))
}

/// Labels as text. Numbers are spelled alike whatever type they were given in.
fn spelled(sel: &Sel) -> String {
    let end = |label: &Option<Label>| label.as_ref().map(Label::to_string).unwrap_or_default();
    match sel {
        Sel::One(label) => label.to_string(),
        Sel::List(labels) => listed(labels),
        Sel::Slice { start, stop, step } => format!("{}..{}/{step}", end(start), end(stop)),
    }
}

fn position_digest(samples: &Samples) -> impl Iterator<Item = u64> {
    samples.positions.parts().flat_map(|part| [part.first as u64, part.step as u64, part.len])
}

/// Weights that differ only by a common factor give the same draws but for rounding, and so have the same digest.
fn weight_digest(weights: &[f64]) -> impl Iterator<Item = u64> {
    let greatest = weights.iter().copied().fold(0.0, f64::max);
    weights.iter().map(move |weight| ((weight / greatest) as f32).to_bits().into())
}

/// The items with commas between them, or the hash of that if it is long or holds the fingerprint's own separator.
fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    let text = items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",");
    if text.len() <= LONGEST_VALUE && !text.contains(';') { text } else { hash(text.bytes().map(u64::from)) }
}

fn hash(numbers: impl Iterator<Item = u64>) -> String {
    format!("#{:016x}", numbers.fold(Key::new(0), Key::with).0)
}

/// The value of the [`NAMES`] entry. The folder that the sources share is no part of it.
fn names(sources: &[String]) -> String {
    let [first, _, ..] = sources else { return String::new() };
    let folders = first.rmatch_indices('/').map(|(at, _)| &first[..=at]);
    let shared = folders.into_iter().find(|folder| sources.iter().all(|source| source.starts_with(folder)));
    let mut names: Vec<&str> = sources.iter().map(|source| &source[shared.map_or(0, str::len)..]).collect();
    let digest = |names: &[&str]| hash(names.join("\n").bytes().map(u64::from));
    let order = digest(&names);
    names.sort_unstable();
    format!("{},{order}", digest(&names))
}
