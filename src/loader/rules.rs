//! Gathers all that decides a loader's samples, from its options and from its stores' coordinates.

use std::sync::Arc;

use super::{
    Gaps, Shuffle, episodes,
    inputs::Inputs,
    options::LoaderBuilder,
    progressions::{Progression, Progressions},
    samples::{SampleRules, Windows},
    schema::Schema,
    sources::SampleDimension,
    time::{self, TimeFacts},
};
use crate::{
    error::{Result, bail},
    limits,
    reader::located_positions,
};

/// Refuses options that contradict each other, before any store is opened.
pub fn check_options(options: &LoaderBuilder) -> Result<()> {
    let has_table = options.choice.boxes.is_some() || options.boxes_by_epoch.is_some();
    let problem = if has_table && options.stride.is_some() {
        "boxes and stride each say where the boxes lie; give only one"
    } else if options.episodes.is_some() && options.dim.is_none() {
        "episodes needs a `dim` to run along"
    } else if options.episode_padding.is_some() && options.episodes.is_none() {
        "episode_padding needs `episodes`"
    } else if options.flip.len() > limits::RANK {
        "flip names more dimensions than any array has"
    } else {
        return Ok(());
    };
    bail!(InvalidArgument, "{problem}")
}

/// The rules of a loader's samples, and the time at which each of its stores begins. Reads the time coordinate and the
/// ends of episodes.
pub fn gather(options: &LoaderBuilder, inputs: &Inputs, schema: &Schema) -> Result<(SampleRules, Vec<f64>)> {
    let crop = schema.crop.clone();
    for (dimension, stride) in crop.strides.iter().flatten().enumerate() {
        let alignment = crop.alignment_of(dimension);
        if !stride.is_multiple_of(alignment) {
            let dim = &options.crop[dimension].0;
            bail!(
                InvalidArgument,
                "stride is {stride} along {dim}, but a field's `scale` needs a multiple of {alignment}"
            );
        }
    }
    let dims = &inputs.sample_dims;
    let mut choice = options.choice.clone();
    choice.selected = dims.first().map(|dim| selected(options, dim)).transpose()?.flatten();
    let mut windows = Windows {
        length: schema.length,
        offsets: schema.offsets.clone(),
        durations: inputs.durations.clone(),
        borders: match (&choice.source_weights, &options.dim) {
            (None, _) => Vec::new(),
            (Some(_), None) => (0..schema.length).collect(),
            (Some(weights), Some(_)) => {
                // Sources side by side may be divided into stores differently.
                let side = dims.iter().find(|dim| dim.stores().count() == weights.len()).unwrap_or(&dims[0]);
                side.stores().map(|store| store.start).collect()
            }
        },
        episodes: options.episodes.as_ref().map(|ends| episodes::find(ends, dims)).transpose()?.map(Arc::from),
        episode_padding: options.episode_padding,
        ..Windows::default()
    };
    let mut facts = TimeFacts::default();
    if let Some(dim) = dims.first() {
        // Durations find their steps across a gap, and need no breaks.
        let offsets = inputs.fields.iter().flat_map(|(_, field)| &field.given_offsets);
        let counts_positions = offsets.filter_map(|offset| offset.steps()).any(|steps| steps != 0);
        let skips_gaps = options.gaps == Gaps::Skip;
        let needs_breaks = skips_gaps && counts_positions && windows.are_long();
        // Mixed sources and episodes may well cover the same times.
        let warns_of_repeats = skips_gaps && choice.source_weights.is_none() && windows.episodes.is_none();
        let used = windows.reach(choice.given(schema.length)?.hull());
        facts = TimeFacts::read(dim, used, needs_breaks, warns_of_repeats)?;
    }
    windows.breaks = facts.breaks;
    windows.missing = facts.missing;
    for dim in dims.iter().skip(1) {
        windows.missing.extend(time::missing_dates(dim)?);
    }
    let rules = SampleRules {
        windows,
        choice,
        crop,
        flips: options.flip.len(),
        turns: options.rot90.is_some(),
        is_shuffled: options.shuffle != Shuffle::Off,
        weighs_each_box: false,
    };
    Ok((rules, facts.start_times))
}

/// The positions that the loader's `sel` finds along the sample dimension, if it names that dimension.
fn selected(options: &LoaderBuilder, dim: &SampleDimension) -> Result<Option<Progressions>> {
    let SampleDimension { array, axis } = dim;
    let mut selected = None;
    for (named, sel) in &options.sel {
        if Some(named) == options.dim.as_ref() || array.array.labelled_axis(named)? == Some(*axis) {
            let positions = located_positions(&array.array.locate(*axis, sel)?);
            if positions.is_empty() {
                return Err(array.array.empty_selection(*axis));
            }
            let positions = positions.into_iter().map(|position| Progression::single(position as i64));
            if selected.replace(positions.collect()).is_some() {
                bail!(InvalidArgument, "sel names {:?} twice", dim.label());
            }
        }
    }
    Ok(selected)
}
