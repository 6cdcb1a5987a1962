//! What decides a loader's samples, as short text that a state keeps, so that a refusal can say what differs.
//!
//! It holds nothing that changes when a store is moved, or grows beyond the positions in use. Saved states depend on
//! its wording and its hashes, so neither may change.

use std::{collections::BTreeMap, fmt};

use super::{
    random::Key,
    samples::{SampleRules, Samples},
    schema::Schema,
};

/// A longer value is replaced by its hash.
const LONGEST_VALUE: usize = 48;

/// The entry for the names of the sources: a hash of which they are, then a hash of their order.
const NAMES: &str = "names";

/// Each aspect that applies to the loader, with its value.
pub struct Fingerprint(BTreeMap<&'static str, String>);

/// The key of each aspect, and what an error calls it.
const ASPECTS: [(&str, &str); 12] = [
    ("dim", "`dim`"),
    ("offsets", "the offsets"),
    ("crop", "`crop`"),
    ("stride", "`stride`"),
    ("edges", "`edges`"),
    ("gaps", "the number of windows that `gaps` leaves out"),
    ("draws", "`samples_per_epoch`"),
    ("weights", "`weights`"),
    ("positions", "the positions that `indices` and `exclude` leave"),
    ("shapes", "the lengths of the cropped dimensions"),
    ("borders", "the borders between the stores"),
    ("times", "the times at which the stores begin"),
];

impl Fingerprint {
    /// `start_times` has the first time of each store in seconds, if there is a time coordinate.
    pub fn new(schema: &Schema, rules: &SampleRules, samples: &Samples, start_times: &[f64]) -> Self {
        let Samples { positions, crop, .. } = samples;
        let hull = positions.hull();
        let stores = schema.stores_read(hull.clone());
        let members: Vec<u64> = if schema.each_source { positions.iter().collect() } else { vec![0] };
        let offsets = rules.offsets.iter().map(|span| format!("{}..{}", span.start, span.end));
        let sizes = schema.crop_dims.iter().zip(&crop.sizes).map(|(dim, size)| format!("{dim}:{size}"));
        let parts = positions.parts().map(|part| [part.first as u64, part.step as u64, part.len]);
        let mut shapes: Vec<_> = members.iter().map(|&member| crop.extents_at(member)).collect();
        if shapes.iter().all(|shape| *shape == shapes[0]) {
            shapes.truncate(1);
        }
        // Weights that differ only by a common factor give the same draws, but for rounding.
        let shares = |masses: &Vec<f64>| {
            hash(masses.iter().map(|mass| ((mass / masses[masses.len() - 1]) as f32).to_bits().into()))
        };
        let misses_an_edge = members.iter().any(|&member| crop.misses_an_edge(member));
        let aspects = [
            ("dim", schema.sample_dim.as_ref().map(|dim| dim.label()).unwrap_or_default()),
            ("offsets", listed(offsets)),
            ("crop", listed(sizes)),
            ("stride", listed(crop.strides.iter().flatten())),
            ("edges", listed(misses_an_edge.then_some(crop.edges))),
            ("gaps", listed(Some(samples.lost_to_breaks).filter(|lost| *lost > 0))),
            ("draws", listed(samples.draws)),
            ("weights", listed(samples.masses.as_ref().map(shares))),
            ("positions", hash(parts.flatten())),
            ("shapes", listed(shapes.into_iter().flatten())),
            ("borders", listed(schema.store_starts[stores.clone()].iter().skip(1))),
            ("times", listed(start_times.get(stores).unwrap_or_default().iter().map(|time| time.round()))),
            (NAMES, names(&schema.source_names)),
        ];
        Self(aspects.into_iter().filter(|(_, value)| !value.is_empty()).collect())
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
