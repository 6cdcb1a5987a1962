//! Matches a mean or a deviation that has names and labels with a field's variables, dimensions and positions.

use std::collections::{HashMap, hash_map::Entry};

use crate::{
    error::{Result, bail, error},
    loader::{
        Statistic,
        field::StatisticAxis,
        schema::arrangement::{Arrangement, FieldArray},
        view::Role,
    },
    reader::Label,
};

/// An error shows at most this many labels of each side.
const LABELS_SHOWN: usize = 12;

/// The place of one variable's entries among a statistic's values.
#[derive(PartialEq)]
struct VariableEntries<'a> {
    statistic: &'a Statistic,
    /// The index of the variable's first entry.
    first: usize,
    /// For each axis of a sample along which the entries vary, the distance from `first` at each position.
    along: Vec<(usize, Vec<usize>)>,
}

/// Matches statistics with one source's sample, and reads each dimension's labels at most once.
pub struct Matcher<'a> {
    sample: &'a Arrangement<'a>,
    /// The labels of each named dimension, by its group and its name.
    known: HashMap<(&'a str, &'a str), Option<Vec<Label>>>,
}

impl<'a> Matcher<'a> {
    pub fn new(sample: &'a Arrangement<'a>) -> Self {
        Self { sample, known: HashMap::new() }
    }

    /// Arranges a statistic in the axes of a sample, and reads labels for that. The result is `None` if the statistic
    /// and the field share no name or label.
    pub fn matched(&mut self, given: &Statistic) -> Result<Option<Statistic>> {
        if given.by_name.is_none() && !self.can_match(given)? {
            return Ok(None);
        }
        let mut lookups = Vec::new();
        let mut across_start = 0;
        for part in self.sample.parts() {
            let own = given.by_name.as_ref().map_or(Ok(given), |entries| entry_of(entries, part))?;
            lookups.push(self.lookup(own, part, across_start, given.by_name.is_some())?);
            across_start += part.count as usize;
        }
        Ok(Some(self.filled(&lookups)))
    }

    fn can_match(&mut self, given: &Statistic) -> Result<bool> {
        let parts = self.sample.parts();
        if given.axes.iter().any(|axis| parts.iter().any(|part| axis_named(part, axis).is_some())) {
            return Ok(true);
        }
        if given.axes.iter().all(|axis| axis.labels.is_none()) {
            return Ok(false);
        }
        if parts.len() > 1 || given.axes.iter().any(|axis| entry_named(axis, &parts[0]).is_some()) {
            return Ok(true);
        }
        for axis in parts[0].whole_or_cropped_axes() {
            if self.labels(&parts[0], axis)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Finds one variable's entries. With `is_its_own`, the statistic is of this variable alone.
    /// `across_start` is the variable's first position along the axis on which the variables follow one another.
    fn lookup<'s>(
        &mut self,
        statistic: &'s Statistic,
        part: &'a FieldArray<'a>,
        across_start: usize,
        is_its_own: bool,
    ) -> Result<VariableEntries<'s>> {
        statistic.check()?;
        let sample = self.sample;
        let mut lookup = VariableEntries { statistic, first: 0, along: Vec::new() };
        let mut stride = 1;
        for (number, &len) in statistic.shape.iter().enumerate().rev() {
            let given = statistic.axes.get(number).unwrap_or(&StatisticAxis::NONE);
            let is_free = |place: Option<usize>| lookup.along.iter().all(|(taken, _)| Some(*taken) != place);
            let by_position = |place: Option<usize>| {
                place.filter(|&place| given.labels.is_none() && sample.uncropped[place] == len && is_free(Some(place)))
            };
            let named = axis_named(part, given);
            let is_across = named.is_none_or(|axis| sample.place_of(part, axis) == sample.across) && !is_its_own;
            let (place, entries) = if let Some(across) = by_position(sample.across).filter(|_| is_across) {
                (Some(across), (across_start..across_start + part.count as usize).collect())
            } else if let Some(entry) = entry_named(given, part).filter(|_| named.is_none()) {
                (None, vec![entry])
            } else if let Some(axis) =
                named.map_or_else(|| self.axis_for(statistic, number, part, is_its_own), |axis| Ok(Some(axis)))?
            {
                (sample.place_of(part, axis), self.entries(given, len, part, axis)?)
            } else if let Some(offsets) = by_position(sample.offsets_axis) {
                (Some(offsets), (0..len as usize).collect())
            } else if len == 1 && given.labels.is_none() {
                (None, vec![0])
            } else {
                return Err(unmatched(given, number, part));
            };
            match place {
                Some(place) if is_free(Some(place)) => {
                    lookup.along.push((place, entries.iter().map(|entry| entry * stride).collect()));
                }
                Some(_) => bail!(InvalidArgument, "two of its axes run along one dimension of {:?}", part.named.name),
                None => lookup.first += entries[0] * stride,
            }
            stride *= len as usize;
        }
        Ok(lookup)
    }

    /// Finds the array's axis for an axis of a statistic whose name matches no dimension. That is the axis of
    /// `stats_dim`, or else the only axis whose labels the statistic has.
    fn axis_for(
        &mut self,
        statistic: &Statistic,
        number: usize,
        part: &'a FieldArray<'a>,
        is_its_own: bool,
    ) -> Result<Option<usize>> {
        let labels = statistic.axes.get(number).and_then(|axis| axis.labels.as_ref());
        let is_unclaimed = |&axis: &usize| statistic.axes.iter().all(|given| axis_named(part, given) != Some(axis));
        let free: Vec<usize> = part.whole_or_cropped_axes().filter(is_unclaimed).collect();
        let stats_axis =
            self.sample.stats_axis.filter(|_| number + 1 == statistic.shape.len() && (labels.is_some() || is_its_own));
        if let Some(&axis) =
            free.iter().find(|&&axis| stats_axis.is_some() && self.sample.place_of(part, axis) == stats_axis)
        {
            return Ok(Some(axis));
        }
        let Some(index) = labels.map(|labels| LabelIndex::new(labels)) else { return Ok(None) };
        let mut covered = Vec::new();
        for axis in free {
            let covers =
                |own: Vec<Label>| part.selected(axis).iter().all(|&at| index.find(&own[at as usize]).is_some());
            covered.extend(self.labels(part, axis)?.is_some_and(covers).then_some(axis));
        }
        Ok(covered.first().copied().filter(|_| covered.len() == 1))
    }

    /// Returns, for each position that the field takes along an array's axis, its entry among the `len` of a
    /// statistic's axis.
    fn entries(
        &mut self,
        given: &StatisticAxis,
        len: u64,
        part: &'a FieldArray<'a>,
        axis: usize,
    ) -> Result<Vec<usize>> {
        let dim = part.named.dim(axis);
        if part.roles[axis] == Role::Sample {
            return if len == 1 {
                Ok(vec![0])
            } else {
                Err(error!(InvalidArgument, "it varies along {dim}, the sample dimension"))
            };
        }
        let selected = part.selected(axis);
        let own = if given.labels.is_some() { self.labels(part, axis)? } else { None };
        if let Some((theirs, own)) = given.labels.as_ref().zip(own) {
            let wanted: Vec<&Label> = selected.iter().map(|&at| &own[at as usize]).collect();
            if theirs.iter().eq(wanted.iter().copied()) {
                return Ok((0..wanted.len()).collect());
            }
            let index = LabelIndex::new(theirs);
            let find = |label: &Label| {
                index.find(label).ok_or_else(|| {
                    error!(InvalidArgument, "it has no single entry for {label} along {dim}; it has {}", shown(theirs))
                })
            };
            return wanted.into_iter().map(find).collect();
        }
        let stored = part.named.shape[axis];
        match (len == selected.len() as u64, len == stored) {
            (true, true) if !selected.iter().copied().eq(0..stored) => bail!(
                InvalidArgument,
                "`select` reorders {dim}, and no labels on both sides tell whether it is in the stored order or the \
                 selected one; give its plain values, in the selected order"
            ),
            (true, _) => Ok((0..selected.len()).collect()),
            (_, true) => Ok(selected.iter().map(|&at| at as usize).collect()),
            _ if len == 1 => Ok(vec![0; selected.len()]),
            _ => bail!(InvalidArgument, "it has {len} values along {dim}, where a sample has {}", selected.len()),
        }
    }

    fn labels(&mut self, part: &'a FieldArray<'a>, axis: usize) -> Result<Option<Vec<Label>>> {
        let named = part.named;
        let is_whole = |labels: &Vec<Label>| labels.len() as u64 == named.shape[axis];
        let group = named.name.rsplit_once('/').map_or(named.side.as_deref().unwrap_or(""), |(group, _)| group);
        let Some(dim) = named.dims[axis].as_deref() else { return Ok(named.array.labels(axis)?.filter(is_whole)) };
        let labels = match self.known.entry((group, dim)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(named.array.labels(axis)?),
        };
        Ok(labels.clone().filter(is_whole))
    }

    /// Gathers the values that the lookups of all variables lead to, with an axis of length 1 wherever they do not
    /// vary.
    fn filled(&self, lookups: &[VariableEntries]) -> Statistic {
        let Arrangement { uncropped, across, .. } = self.sample;
        let varies = |axis: usize| {
            lookups.iter().any(|lookup| lookup.along.iter().any(|(own, _)| *own == axis))
                || (*across == Some(axis) && lookups.iter().any(|lookup| *lookup != lookups[0]))
        };
        let shape: Vec<u64> = (0..uncropped.len()).map(|axis| if varies(axis) { uncropped[axis] } else { 1 }).collect();
        let counts = lookups.iter().zip(self.sample.counts());
        let owners: Vec<_> =
            counts.flat_map(|(lookup, count)| (0..count as usize).map(move |own| (lookup, own))).collect();
        let strides: Vec<u64> = (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect();
        let value = |number: u64| {
            let index = |axis: usize| (number / strides[axis] % shape[axis]) as usize;
            let (lookup, own) = owners[across.map_or(0, index)];
            let distance = |(axis, distances): &(usize, Vec<usize>)| {
                distances[if *across == Some(*axis) { own } else { index(*axis) }]
            };
            lookup.statistic.values[lookup.first + lookup.along.iter().map(distance).sum::<usize>()]
        };
        let values: Vec<f64> = (0..shape.iter().product()).map(value).collect();
        Statistic::array(shape, values)
    }
}

/// Returns the array's axis that has the name of a statistic's axis. [`crate::statistics`] calls an unnamed one
/// `axis_1` or so.
fn axis_named(part: &FieldArray, given: &StatisticAxis) -> Option<usize> {
    let name = given.name.as_ref()?;
    let has_name =
        |(axis, dim): (usize, &Option<String>)| *name == dim.clone().unwrap_or_else(|| format!("axis_{axis}"));
    let by_convention = || part.named.array.labelled_axis(&name.as_str().into()).ok()?;
    part.named.dims.iter().enumerate().position(has_name).or_else(by_convention)
}

/// Returns the names that a variable goes by: its path, and the last part of that.
fn names<'a>(part: &'a FieldArray) -> [&'a str; 2] {
    let path = part.named.path.as_str();
    [path, path.rsplit('/').next().unwrap_or(path)]
}

/// Returns the entry of a statistic's axis whose label is the variable's name.
fn entry_named(given: &StatisticAxis, part: &FieldArray) -> Option<usize> {
    let labels = given.labels.as_ref()?;
    let find = |name| labels.iter().position(|label| matches!(label, Label::Text(text) if text == name));
    names(part).into_iter().find_map(find)
}

/// Finds a variable's own statistic among several that are keyed by name.
fn entry_of<'s>(entries: &'s [(String, Statistic)], part: &FieldArray) -> Result<&'s Statistic> {
    let found = names(part).into_iter().find_map(|name| entries.iter().find(|(key, _)| key == name));
    found.map(|(_, statistic)| statistic).ok_or_else(|| {
        let keys: Vec<Label> = entries.iter().map(|(key, _)| Label::Text(key.clone())).collect();
        error!(InvalidArgument, "it has no entry for {:?}; it has {}", part.named.path, shown(&keys))
    })
}

fn unmatched(given: &StatisticAxis, number: usize, part: &FieldArray) -> crate::Error {
    let axis = given.name.as_ref().map_or(number.to_string(), |name| format!("{name:?}"));
    let labels = given.labels.as_ref().map_or(String::new(), |labels| format!(", whose labels are {},", shown(labels)));
    let dims: Vec<_> = part.named.dims.iter().flatten().collect();
    error!(
        InvalidArgument,
        "its axis {axis}{labels} names neither the variable {:?} nor one of its dimensions, {dims:?}; label it as the \
         store does, or give its plain values to apply them by position",
        part.named.path
    )
}

fn shown(labels: &[Label]) -> String {
    let first: Vec<String> = labels.iter().take(LABELS_SHOWN).map(Label::to_string).collect();
    format!("[{}{}]", first.join(", "), if labels.len() > LABELS_SHOWN { ", ..." } else { "" })
}

/// An index from labels to their places in a list. A label that the list holds twice has no place.
struct LabelIndex<'a>(HashMap<MatchKey<'a>, Option<usize>>);

#[derive(PartialEq, Eq, Hash)]
enum MatchKey<'a> {
    Text(&'a str),
    Exact(u64),
    /// A number after rounding to 32 bits, since one side may hold in 32 bits what the other holds in 64.
    Rounded(u32),
}

impl<'a> LabelIndex<'a> {
    fn new(labels: &'a [Label]) -> Self {
        let mut places = HashMap::new();
        for (place, label) in labels.iter().enumerate() {
            let keys = match *label {
                Label::Text(ref text) => [Some(MatchKey::Text(text)), None],
                Label::Integer(integer) => [Some(exact(integer as f64)), None],
                Label::Number(number) => [Some(exact(number)), Some(MatchKey::Rounded((number as f32).to_bits()))],
            };
            for key in keys.into_iter().flatten() {
                places.entry(key).and_modify(|twice| *twice = None).or_insert(Some(place));
            }
        }
        Self(places)
    }

    fn find(&self, label: &'a Label) -> Option<usize> {
        let number = match *label {
            Label::Text(ref text) => return *self.0.get(&MatchKey::Text(text))?,
            Label::Integer(integer) => integer as f64,
            Label::Number(number) => number,
        };
        let single = number as f32;
        let rough =
            if f64::from(single) == number { MatchKey::Rounded(single.to_bits()) } else { exact(single.into()) };
        // Whole numbers, such as identifiers and times, are never rounded.
        *self.0.get(&exact(number)).or_else(|| self.0.get(&rough).filter(|_| number.fract() != 0.0))?
    }
}

fn exact(number: f64) -> MatchKey<'static> {
    // Adding 0 turns -0 into 0.
    MatchKey::Exact((number + 0.0).to_bits())
}
