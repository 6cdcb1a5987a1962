//! How the arrays of one field, in one source, make up a sample.

use std::ops::Range;

use crate::{
    Array, Dim, Index, Node,
    error::{Result, bail, error},
    loader::{
        Field,
        field::Names,
        options::ranges,
        sources::{Named, unknown, widest},
        view::{Role, Span, Step, View, ViewAxis},
    },
    plan::Indices,
};

/// One array's part of an output.
pub struct Variable {
    pub output: usize,
    /// The array's path in its source.
    pub name: String,
    /// For each axis of the array.
    pub select: Vec<Option<Index>>,
    pub spans: Vec<Span>,
    /// Whether the mean or the deviation depends on the offset.
    pub normalised_by_offset: bool,
}

pub struct Arrangement<'a> {
    /// Of a sample, after its crop.
    pub shape: Vec<u64>,
    /// The same before the crop.
    pub uncropped: Vec<u64>,
    /// The axis of a sample along which the arrays follow one another, stacked or joined.
    pub across: Option<usize>,
    /// The axis of a sample that `stats_dim` names.
    pub stats_axis: Option<usize>,
    /// The axis of a sample that has an entry for each offset.
    pub offsets_axis: Option<usize>,
    /// How many axes of a sample come before those of the arrays.
    leading: usize,
    parts: Vec<Part<'a>>,
}

/// One of the arrays.
pub struct Part<'a> {
    pub named: &'a Named,
    pub roles: Vec<Role>,
    select: Vec<Option<Index>>,
    indices: Vec<Indices>,
    /// Which of its axes each further axis of a sample is. `None` is a joined axis that it lacks.
    kept: Vec<Option<usize>>,
    /// Its positions along `across`.
    pub count: u64,
}

impl<'a> Part<'a> {
    fn new(named: &'a Named, roles: &[Role], field: &Field, reference: &Named) -> Result<Self> {
        let mut select = vec![None; roles.len()];
        let mut roles = roles.to_vec();
        for (dim, index) in &field.select {
            match named.axis(dim, reference) {
                Some(axis) if roles[axis] == Role::Sample => {
                    bail!(InvalidArgument, "select names {dim}, the sample dimension; use `indices` or `offsets`")
                }
                Some(axis) if select[axis].is_some() => bail!(InvalidArgument, "select names {dim} twice"),
                Some(axis) => select[axis] = Some(index.clone()),
                None => {}
            }
        }
        let mut indices = Vec::new();
        let mut kept = Vec::new();
        for (axis, (index, &length)) in select.iter().zip(&named.shape).enumerate() {
            let taken = index.as_ref().unwrap_or(&Index::Ellipsis).resolve(axis, length);
            let taken = taken.map_err(|error| named.array.with_location(error.within("select")))?;
            if taken.len() == 0 && length > 0 {
                return Err(named.array.with_location(error!(
                    Selection,
                    "select takes none of the {length} positions along {}; it counts positions, not coordinates",
                    named.dim(axis)
                )));
            }
            indices.push(taken);
            match (index, roles[axis]) {
                (Some(Index::At(_)), _) => roles[axis] = Role::Whole,
                (_, Role::Sample) => {}
                _ => kept.push(Some(axis)),
            }
        }
        Ok(Self { named, roles, select, indices, kept, count: 1 })
    }

    /// The array's axes, but for the sample axis.
    pub fn whole_or_cropped_axes(&self) -> impl Iterator<Item = usize> {
        (0..self.roles.len()).filter(|&axis| self.roles[axis] != Role::Sample)
    }

    /// The positions that the field takes along an axis, in their order.
    pub fn selected(&self, axis: usize) -> Vec<u64> {
        match self.indices[axis] {
            Indices::Range { start, step, len, direction, .. } => {
                (0..len).map(|place| start + step * if direction > 0 { place } else { len - 1 - place }).collect()
            }
            Indices::List(ref entries) => {
                let mut selected = vec![0; entries.len()];
                entries.iter().for_each(|&(index, place)| selected[place as usize] = index);
                selected
            }
        }
    }

    /// Which of the kept axes `dim` is.
    fn place_of(&self, dim: &Dim, reference: &Named) -> Option<usize> {
        let axis = self.named.axis(dim, reference)?;
        self.kept.iter().position(|kept| *kept == Some(axis))
    }

    /// The lengths of the kept axes, cut to `crop` if there is one.
    fn lengths(&self, crop: Option<&[u64]>) -> Vec<u64> {
        let length = |axis: usize| match (self.roles[axis], crop) {
            (Role::Crop(dimension), Some(sizes)) => sizes[dimension],
            _ => self.indices[axis].len(),
        };
        self.kept.iter().map(|axis| axis.map_or(1, length)).collect()
    }

    fn names(&self) -> Vec<&str> {
        self.kept.iter().filter_map(|axis| self.named.dims[(*axis)?].as_deref()).collect()
    }

    /// Checks that the crop fits, and that each cropped dimension has the length that `extents` knows for it.
    fn check_crop(&self, sizes: &[u64], extents: &mut [Option<u64>]) -> Result<()> {
        for (axis, (role, indices)) in self.roles.iter().zip(&self.indices).enumerate() {
            let (Role::Crop(dimension), length) = (*role, indices.len()) else { continue };
            let dim = self.named.dim(axis);
            let cause = match *extents[dimension].get_or_insert(length) {
                _ if sizes[dimension] > length => format!("which is less than the crop of {}", sizes[dimension]),
                known if known != length => format!("but another array has {known}, so no crop is the same in both"),
                _ => continue,
            };
            return Err(self
                .named
                .array
                .with_location(error!(InvalidArgument, "it has {length} positions along {dim}, {cause}")));
        }
        Ok(())
    }
}

impl<'a> Arrangement<'a> {
    /// `extents` gathers the length of each cropped dimension, over all fields of the source.
    pub fn new(
        field: &Field,
        arrays: &'a [(Named, Vec<Role>)],
        source: &Node,
        crop: &[u64],
        extents: &mut [Option<u64>],
    ) -> Result<Self> {
        let named = arrays.iter().map(|(named, _)| named);
        let reference = widest(named.clone());
        let dims = field
            .select
            .iter()
            .map(|(dim, _)| ("select", dim))
            .chain(field.stats_dim.iter().map(|dim| ("stats_dim", dim)));
        for (option, dim) in dims {
            if named.clone().all(|array| array.axis(dim, reference).is_none()) && field.concat.as_ref() != Some(dim) {
                return Err(unknown(option, dim, named));
            }
        }
        let mut parts = arrays
            .iter()
            .map(|(named, roles)| Part::new(named, roles, field, reference))
            .collect::<Result<Vec<_>>>()?;
        parts.iter().try_for_each(|part| part.check_crop(crop, extents))?;
        let joined = field.concat.as_ref().map(|dim| join(&mut parts, dim, reference, source)).transpose()?;

        let stacked = joined.is_none() && matches!(field.names, Names::List(_));
        let leading: Vec<u64> =
            field.offsets.iter().map(Vec::len).chain(stacked.then_some(parts.len())).map(|len| len as u64).collect();
        let total = parts.iter().map(|part| part.count).fold(0, u64::saturating_add);
        let shape_by = |part: &Part, crop| {
            let mut lengths = part.lengths(crop);
            joined.into_iter().for_each(|axis| lengths[axis] = total);
            [&leading[..], &lengths].concat()
        };
        let shape = shape_by(&parts[0], Some(crop));
        let uncropped = shape_by(&parts[0], None);
        for part in &parts[1..] {
            let first = &parts[0];
            let verb = if stacked { "stacked with" } else { "joined to" };
            let ours = part.names();
            let theirs = first.names();
            let shared = |a: &[&str], b: &[&str]| {
                a.iter().filter(|name| b.contains(name)).map(|name| name.to_string()).collect::<Vec<_>>()
            };
            let cause = if shape_by(part, Some(crop)) != shape || shape_by(part, None) != uncropped {
                let advice = if stacked { "; use `concat`, or a field for each" } else { "" };
                format!("their samples have the shapes {:?} and {:?}{advice}", part.lengths(None), first.lengths(None))
            } else if shared(&ours, &theirs) != shared(&theirs, &ours) {
                format!("their dimensions are in different orders, {ours:?} and {theirs:?}")
            } else {
                continue;
            };
            return Err(part
                .named
                .array
                .with_location(error!(InvalidArgument, "it cannot be {verb} {:?}: {cause}", first.named.name)));
        }
        let stats_axis = field.stats_dim.as_ref().map(|dim| {
            let place = if field.concat.as_ref() == Some(dim) {
                joined
            } else {
                parts.iter().find_map(|part| part.place_of(dim, reference))
            };
            place
                .map(|place| leading.len() + place)
                .ok_or_else(|| error!(InvalidArgument, "stats_dim names {dim}, which is no axis of a sample"))
        });
        let across = joined.map(|axis| leading.len() + axis).or_else(|| stacked.then(|| leading.len() - 1));
        Ok(Self {
            shape,
            uncropped,
            across,
            stats_axis: stats_axis.transpose()?,
            offsets_axis: field.offsets.is_some().then_some(0),
            leading: leading.len(),
            parts,
        })
    }

    pub fn parts(&self) -> &[Part<'a>] {
        &self.parts
    }

    /// Which axis of a sample an axis of one of the arrays is, unless it is dropped.
    pub fn place_of(&self, part: &Part, axis: usize) -> Option<usize> {
        Some(self.leading + part.kept.iter().position(|kept| *kept == Some(axis))?)
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Array> + Clone {
        self.parts.iter().map(|part| &part.named.array)
    }

    /// How many positions along [`Self::across`] each array has.
    pub fn counts(&self) -> impl ExactSizeIterator<Item = u64> {
        self.parts.iter().map(|part| part.count)
    }

    /// Whether the samples of two sources have one shape, and their arrays play the same parts.
    pub fn is_like(&self, other: &Self) -> bool {
        self.shape == other.shape
            && self
                .parts
                .iter()
                .zip(&other.parts)
                .all(|(a, b)| (&a.roles, &a.kept, &a.select, a.count) == (&b.roles, &b.kept, &b.select, b.count))
    }

    /// The variables of output number `output`, whose samples have these `steps` along their axes.
    pub fn variables(&self, field: &Field, output: usize, steps: &[Step]) -> Vec<Variable> {
        let mut next = Step::default();
        let across = self.across.map_or(Step::default(), |axis| steps[axis]);
        let variable = |part: &Part| {
            let start = next;
            next = next.plus(across, part.count);
            Variable {
                output,
                name: part.named.name.clone(),
                select: part.select.clone(),
                spans: spans(field, part.roles.contains(&Role::Sample), start, steps),
                normalised_by_offset: field.offsets.is_some() && steps[0].stats != 0,
            }
        };
        self.parts.iter().map(variable).collect()
    }

    pub fn views(&self, steps: &[Step]) -> impl Iterator<Item = View> {
        self.parts.iter().map(|part| {
            let axes = part.roles.iter().zip(&part.indices).enumerate().map(|(axis, (&role, indices))| {
                let step = match self.place_of(part, axis) {
                    Some(place) => steps[place],
                    // Without offsets there is one position along the sample axis, and any step will do.
                    None if role == Role::Sample && self.leading > 0 => steps[0],
                    None => Step::default(),
                };
                ViewAxis { role, indices: indices.clone(), step }
            });
            View { array: part.named.array.clone(), axes: axes.collect() }
        })
    }
}

/// Gives each part an axis for `dim`, and says which of the kept axes that is.
fn join(parts: &mut [Part], dim: &Dim, reference: &Named, source: &Node) -> Result<usize> {
    // Without names, only its rank tells that an array lacks the axis.
    let has_rank = |part: &Part| part.named.has_names() || part.named.dims.len() == reference.dims.len();
    let role = |part: &Part| Some(part.roles[part.named.axis(dim, reference).filter(|_| has_rank(part))?]);
    match parts.iter().filter_map(role).max_by_key(|role| *role != Role::Whole) {
        Some(Role::Sample) => bail!(InvalidArgument, "concat names {dim}, the sample dimension"),
        Some(Role::Crop(_)) => bail!(InvalidArgument, "concat names {dim}, which is cropped"),
        None if !is_in_store(source, dim)? => return Err(unknown("concat", dim, parts.iter().map(|part| part.named))),
        _ => {}
    }
    let own_place = |part: &Part| part.place_of(dim, reference).filter(|_| has_rank(part));
    let place = parts.iter().find_map(own_place).unwrap_or(0);
    for part in parts {
        match own_place(part) {
            Some(own) if own == place => part.count = part.lengths(None)[place],
            None if place <= part.kept.len() => part.kept.insert(place, None),
            _ => {
                return Err(part
                    .named
                    .array
                    .with_location(error!(InvalidArgument, "its axes do not line up with the others' at {dim}")));
            }
        }
    }
    Ok(place)
}

/// Whether any array of the source has a dimension of this name, which tells surface variables from a misspelling.
fn is_in_store(source: &Node, dim: &Dim) -> Result<bool> {
    let (Node::Dataset(group), Dim::Name(_)) = (source, dim) else { return Ok(false) };
    Ok(group.arrays()?.iter().any(|(_, array)| array.as_ref().is_ok_and(|array| dim.find(array.dims()).is_some())))
}

/// The spans of a variable that begins at `start` in each sample. One without the sample axis has one an offset.
fn spans(field: &Field, moves: bool, start: Step, steps: &[Step]) -> Vec<Span> {
    let Some(offsets) = &field.offsets else { return vec![Span { offsets: 0..1, start }] };
    let parts = if moves {
        ranges(offsets.iter().copied())
    } else {
        offsets.iter().map(|&offset| offset..offset + 1).collect()
    };
    let mut next = start;
    let span = |offsets: Range<i64>| {
        let start = next;
        next = next.plus(steps[0], (offsets.end - offsets.start) as u64);
        Span { offsets, start }
    };
    parts.into_iter().map(span).collect()
}
