//! Arranges the arrays of one field, in one source, into a sample: selected, cropped, and stacked or joined.

use std::ops::Range;

use super::{by_label, framing::Framer};
use crate::{
    Array, Dim, Index,
    error::{Result, bail, error},
    loader::{
        Field,
        field::Names,
        options::ranges,
        sources::{Named, SampleSource, unknown, widest},
        view::{Distance, FieldView, Framing, OffsetRun, Role, SourceRule, Variable, ViewAxis},
    },
    plan::Indices,
    zarr::grid::Cells,
};

/// The shape of one field's samples, and where each of its arrays goes in them.
pub struct Arrangement<'a> {
    /// The shape of a sample, after its crop.
    pub shape: Vec<u64>,
    /// The shape of a sample before its crop.
    pub uncropped: Vec<u64>,
    /// The axis of a sample along which the arrays follow one another, stacked or joined.
    pub across: Option<usize>,
    /// The axis of a sample that `stats_dim` names.
    pub stats_axis: Option<usize>,
    /// The axis of a sample that has an entry for each offset.
    pub offsets_axis: Option<usize>,
    /// How many axes of a sample come before those of the arrays.
    leading: usize,
    parts: Vec<FieldArray<'a>>,
}

/// One of a field's arrays, with what the field takes of it.
pub struct FieldArray<'a> {
    pub named: &'a Named,
    pub roles: Vec<Role>,
    select: Vec<Option<Index>>,
    indices: Vec<Indices>,
    framings: Vec<Framing>,
    turned_axes: Option<[usize; 2]>,
    /// For each axis of a sample after the leading ones, the array's axis. `None` is a `concat` axis that it lacks.
    kept: Vec<Option<usize>>,
    /// How many positions the array has along [`Arrangement::across`].
    pub count: u64,
}

impl<'a> FieldArray<'a> {
    fn new(named: &'a Named, roles: &[Role], field: &Field, reference: &Named, framer: &mut Framer) -> Result<Self> {
        let mut select = by_label::locate(named)?;
        let mut roles = roles.to_vec();
        for (dim, index) in &field.select {
            match named.axis(dim, reference) {
                Some(axis) if roles[axis] == Role::Sample => {
                    bail!(InvalidArgument, "select names {dim}, the sample dimension; use `indices` or `offsets`")
                }
                Some(axis) if named.sel.iter().any(|(own, _)| *own == axis) => {
                    bail!(InvalidArgument, "both sel and select name {}; give one of them", named.dim(axis))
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
        let framings = framer.frame(field, reference, named, &roles, &indices)?;
        let turned_axes = framer.turned_axes(field, reference, named, &roles, &framings)?;
        Ok(Self { named, roles, select, indices, framings, turned_axes, kept, count: 1 })
    }

    /// The array's axes other than the sample axis.
    pub fn whole_or_cropped_axes(&self) -> impl Iterator<Item = usize> {
        (0..self.roles.len()).filter(|&axis| self.roles[axis] != Role::Sample)
    }

    /// The positions that the field takes along an axis, in their order.
    pub fn selected(&self, axis: usize) -> Vec<u64> {
        self.indices[axis].in_order()
    }

    /// Which of the kept axes `dim` is.
    fn place_of(&self, dim: &Dim, reference: &Named) -> Option<usize> {
        let axis = self.named.axis(dim, reference)?;
        self.kept.iter().position(|kept| *kept == Some(axis))
    }

    /// The lengths of the kept axes, after the crop or before it.
    fn lengths(&self, cropped: bool) -> Vec<u64> {
        let length = |axis: usize| if cropped { self.framings[axis].len } else { self.indices[axis].len() };
        self.kept.iter().map(|axis| axis.map_or(1, length)).collect()
    }

    fn names(&self) -> Vec<&str> {
        self.kept.iter().filter_map(|axis| self.named.dims[(*axis)?].as_deref()).collect()
    }
}

impl<'a> Arrangement<'a> {
    /// Arranges a field's arrays. One `framer` serves all fields of the source.
    pub fn new(
        field: &Field,
        arrays: &'a [(Named, Vec<Role>)],
        source: &SampleSource,
        framer: &mut Framer,
    ) -> Result<Self> {
        let named = arrays.iter().map(|(named, _)| named);
        let reference = widest(named.clone());
        let dims = field
            .select
            .iter()
            .map(|(dim, _)| ("select", dim))
            .chain(field.scale.iter().map(|(dim, _)| ("scale", dim)))
            .chain(field.stats_dim.iter().map(|dim| ("stats_dim", dim)));
        for (option, dim) in dims {
            if named.clone().all(|array| array.axis(dim, reference).is_none()) && field.concat.as_ref() != Some(dim) {
                return Err(unknown(option, dim, named));
            }
        }
        let mut parts = arrays
            .iter()
            .map(|(named, roles)| FieldArray::new(named, roles, field, reference, framer))
            .collect::<Result<Vec<_>>>()?;
        let joined = field.concat.as_ref().map(|dim| join(&mut parts, dim, reference, source)).transpose()?;

        let stacked = joined.is_none() && matches!(field.names, Names::List(_));
        let leading: Vec<u64> =
            field.offsets.iter().map(Vec::len).chain(stacked.then_some(parts.len())).map(|len| len as u64).collect();
        let total = parts.iter().map(|part| part.count).fold(0, u64::saturating_add);
        let shape_by = |part: &FieldArray, cropped| {
            let mut lengths = part.lengths(cropped);
            joined.into_iter().for_each(|axis| lengths[axis] = total);
            [&leading[..], &lengths].concat()
        };
        let shape = shape_by(&parts[0], true);
        let uncropped = shape_by(&parts[0], false);
        for part in &parts[1..] {
            let first = &parts[0];
            let verb = if stacked { "stacked with" } else { "joined to" };
            let ours = part.names();
            let theirs = first.names();
            let shared = |a: &[&str], b: &[&str]| {
                a.iter().filter(|name| b.contains(name)).map(|name| name.to_string()).collect::<Vec<_>>()
            };
            let cause = if shape_by(part, true) != shape || shape_by(part, false) != uncropped {
                let advice = if stacked { "; use `concat`, or a field for each" } else { "" };
                format!(
                    "their samples have the shapes {:?} and {:?}{advice}",
                    part.lengths(false),
                    first.lengths(false)
                )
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

    pub fn parts(&self) -> &[FieldArray<'a>] {
        &self.parts
    }

    /// Which axis of a sample an axis of one of the arrays is, unless it is dropped.
    pub fn place_of(&self, part: &FieldArray, axis: usize) -> Option<usize> {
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
                .all(|(a, b)| (&a.roles, &a.kept, a.count) == (&b.roles, &b.kept, b.count))
    }

    /// The variables of output number `output`, as yet without views. Its samples have so many `elements`, and these
    /// `steps` along their axes.
    pub fn variables(&self, field: &Field, output: usize, elements: i64, steps: &[Distance]) -> Vec<Variable> {
        let mut next = Distance::default();
        let across = self.across.map_or(Distance::default(), |axis| steps[axis]);
        let variable = |part: &FieldArray| {
            let start = next;
            next = next.plus(across, part.count);
            Variable {
                output,
                sample_elements: elements,
                name: part.named.name.clone(),
                views: Vec::new(),
                source_rule: SourceRule::Single,
                runs: offset_runs(field, part.roles.contains(&Role::Sample), start, steps),
                is_sparse: part.named.array.is_sparse(),
                normalised_by_offset: field.offsets.is_some() && steps[0].stats != 0,
            }
        };
        self.parts.iter().map(variable).collect()
    }

    pub fn views(&self, steps: &[Distance]) -> impl Iterator<Item = FieldView> {
        self.parts.iter().map(|part| {
            let axes = part.roles.iter().zip(&part.indices).enumerate().map(|(axis, (&role, indices))| {
                let step = match self.place_of(part, axis) {
                    Some(place) => steps[place],
                    // Without offsets there is one position along the sample axis, and any step will do.
                    None if role == Role::Sample && self.leading > 0 => steps[0],
                    None => Distance::default(),
                };
                ViewAxis { role, indices: indices.clone(), step, framing: part.framings[axis] }
            });
            let stores = &part.named.array.joined.parts;
            FieldView {
                axes: axes.collect(),
                turned_axes: part.turned_axes,
                select: part.select.clone(),
                // A list of positions would be searched once for each joined store.
                has_chunk_per_position: stores.len() == 1
                    && stores[0].source.layout.grid.first() == Some(&Cells::Regular(1)),
            }
        })
    }
}

/// Gives each array an axis for the `concat` dimension `dim`, and says which of the kept axes that is.
fn join(parts: &mut [FieldArray], dim: &Dim, reference: &Named, source: &SampleSource) -> Result<usize> {
    // Without names, only its rank tells that an array lacks the axis.
    let has_rank = |part: &FieldArray| part.named.has_names() || part.named.dims.len() == reference.dims.len();
    let role = |part: &FieldArray| Some(part.roles[part.named.axis(dim, reference).filter(|_| has_rank(part))?]);
    match parts.iter().filter_map(role).max_by_key(|role| *role != Role::Whole) {
        Some(Role::Sample) => bail!(InvalidArgument, "concat names {dim}, the sample dimension"),
        Some(Role::Crop(_)) => bail!(InvalidArgument, "concat names {dim}, which is cropped"),
        // A dimension that another array has tells surface variables from a misspelling.
        None if !source.has_dimension(dim)? => return Err(unknown("concat", dim, parts.iter().map(|part| part.named))),
        _ => {}
    }
    let own_place = |part: &FieldArray| part.place_of(dim, reference).filter(|_| has_rank(part));
    let place = parts.iter().find_map(own_place).unwrap_or(0);
    for part in parts {
        match own_place(part) {
            Some(own) if own == place => part.count = part.lengths(false)[place],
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

/// The runs of a variable that begins at `start` in each sample. Without a sample axis, each offset is a run.
fn offset_runs(field: &Field, has_sample_axis: bool, start: Distance, steps: &[Distance]) -> Vec<OffsetRun> {
    let Some(offsets) = &field.offsets else { return vec![OffsetRun { offsets: 0..1, start }] };
    let parts = if has_sample_axis {
        ranges(offsets.iter().copied())
    } else {
        offsets.iter().map(|&offset| offset..offset + 1).collect()
    };
    let mut next = start;
    let run = |offsets: Range<i64>| {
        let start = next;
        next = next.plus(steps[0], (offsets.end - offsets.start) as u64);
        OffsetRun { offsets, start }
    };
    parts.into_iter().map(run).collect()
}
