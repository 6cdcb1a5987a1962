//! What a batch holds: the fields, resolved against the arrays and checked.

mod arrangement;
mod statistics;

use std::{ops::Range, path::PathBuf, sync::Arc};

use arrangement::Arrangement;

use super::{
    Field, Positions,
    field::Names,
    options::{LoaderBuilder, ranges},
    ranges::merged,
    samples::{Crop, Point, Sample},
    sources::{self, Named, unknown, widest},
    view::{Role, Span, Step, View},
};
use crate::{
    DataType, Device, Dim, Index, Node, Tensor,
    error::{Result, bail, error},
    fetch::{Counters, Request},
    memory::Buffer,
    plan::{Conversion, Normalisation},
    reader::engine::Engine,
};

/// Offsets further than this from 0 are refused, which keeps sums of positions and offsets from overflowing.
const FURTHEST_OFFSET: u64 = 1 << 61;

/// One tensor of a batch.
pub struct Output {
    /// Of one sample.
    pub shape: Vec<u64>,
    pub elements: i64,
    pub dtype: DataType,
    pub normalise: Option<Arc<Normalisation>>,
}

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

pub struct Schema {
    pub engine: Arc<Engine>,
    /// What opens the same stores again, whatever a glob comes to match. It is empty for handles.
    pub paths: Vec<PathBuf>,
    pub names: Arc<[String]>,
    pub outputs: Vec<Output>,
    pub variables: Vec<Variable>,
    /// The view of each variable in each *member*: in each source if those are the samples, else in the only one.
    pub members: Vec<Vec<View>>,
    /// Whether the members are the samples.
    pub each_source: bool,
    /// How many positions there are.
    pub length: u64,
    /// Every offset that some field reads at, in rising order.
    pub offsets: Vec<Range<i64>>,
    pub crop: Crop,
    /// Whether some array is in an object store, so that its reads must start long before they are needed.
    pub is_remote: bool,
    has_positions: bool,
    /// The work of bringing samples from the shuffle buffer to their batch.
    pub gathered: Arc<Counters>,
}

/// The arrays of each field in one source, with the role of each of their axes.
type Cast = Vec<Vec<(Named, Vec<Role>)>>;

impl Schema {
    pub fn new(options: &LoaderBuilder) -> Result<Self> {
        let (sources, paths) = sources::open(options)?;
        let fields = match &options.fields[..] {
            [] => sources::default_fields(&sources[0], options.dim.as_ref())?,
            fields => fields.to_vec(),
        };
        check_options(options, &fields)?;
        let in_field = |name: &String| {
            let part = format!("field {name:?}");
            move |error: crate::Error| error.within(part)
        };
        let casts = sources.iter().map(|source| cast(source, &fields, options)).collect::<Result<Vec<_>>>()?;
        let (mut outputs, mut variables, mut members) = (Vec::new(), Vec::new(), vec![Vec::new(); sources.len()]);
        let mut extents = vec![vec![None; options.crop.len()]; sources.len()];
        let sizes: Point = options.crop.iter().map(|(_, size)| *size).collect();
        for (number, (name, field)) in fields.iter().enumerate() {
            let arranged = casts.iter().zip(&sources).zip(&mut extents).map(|((cast, source), extents)| {
                let arrangement = Arrangement::new(field, &cast[number], source, &sizes, extents);
                arrangement.map_err(|error| cast[number][0].0.array.blame(error))
            });
            let arranged = arranged.collect::<Result<Vec<_>>>().map_err(in_field(name))?;
            let (output, steps) = output(field, &arranged, options.dtype).map_err(in_field(name))?;
            variables.extend(arranged[0].variables(field, number, &steps));
            members.iter_mut().zip(&arranged).for_each(|(views, arrangement)| views.extend(arrangement.views(&steps)));
            outputs.push(output);
        }
        let extents = extents.into_iter().map(|extents| extents.into_iter().collect::<Option<Point>>());
        let extents = extents
            .collect::<Option<_>>()
            .ok_or_else(|| error!(InvalidArgument, "`select` drops a cropped axis from every field"))?;
        let strides = strides(options, widest(casts[0].iter().flatten().map(|(array, _)| array)))?;
        let offsets = merged(variables.iter().flat_map(|variable| &variable.spans).map(|span| span.offsets.clone()));
        let length = match options.dim {
            None => sources.len() as u64,
            Some(_) => length(&sources[0], &casts[0], offsets.iter().any(|span| *span != (0..1)))?,
        };
        Ok(Self {
            engine: casts[0][0][0].0.array.engine.clone(),
            is_remote: casts.iter().flatten().flatten().any(|(named, _)| named.array.joined.is_remote()),
            paths,
            names: fields.into_iter().map(|(name, _)| name).collect(),
            outputs,
            variables,
            members,
            each_source: options.dim.is_none(),
            length,
            offsets,
            crop: Crop { sizes, strides, extents },
            has_positions: options.positions,
            gathered: Arc::default(),
        })
    }

    /// Which member holds a sample.
    #[inline]
    pub fn member(&self, sample: &Sample) -> usize {
        if self.each_source { sample.position as usize } else { 0 }
    }

    /// Bytes of all the fields of one sample.
    pub fn sample_bytes(&self) -> u64 {
        self.outputs
            .iter()
            .map(|output| output.elements as u64 * output.dtype.size() as u64)
            .fold(0, u64::saturating_add)
    }

    /// Where these samples are from, if batches are to say so.
    pub fn positions(&self, samples: &[Sample]) -> Result<Option<Positions>> {
        self.has_positions.then(|| Positions::new(samples)).transpose()
    }

    /// The tensors of a batch, not yet filled. On the CPU they have the memory of at least `room` samples.
    pub fn allocate(&self, device: Device, samples: usize, room: usize) -> Result<Vec<Tensor>> {
        let allocate = |output: &Output| {
            let shape =
                |samples: usize| [samples as u64].into_iter().chain(output.shape.iter().copied()).collect::<Vec<_>>();
            if device != Device::Cpu || samples >= room {
                return self.engine.allocate(device, shape(samples), output.dtype);
            }
            let buffer = Buffer::new(Tensor::bytes_of(&shape(room), output.dtype)?)?;
            Tensor::within(buffer, shape(samples), output.dtype)
        };
        self.outputs.iter().map(allocate).collect()
    }

    /// Adds the reads that bring one variable of these samples from storage straight to their batch.
    pub fn read_directly(&self, request: &mut Request, variable: usize, samples: &[Sample]) -> Result<()> {
        let Variable { output: number, spans, .. } = &self.variables[variable];
        let (output, mut start) = (&self.outputs[*number], 0);
        for samples in samples.chunk_by(|a, b| self.member(a) == self.member(b)) {
            let view = &self.members[self.member(&samples[0])][variable];
            let mut binding = view.array.bind(*number, output.dtype, output.normalise.clone())?;
            if let Some(reads) = view.read_positions(samples, spans, start, output.elements) {
                reads.into_iter().try_for_each(|read| binding.add(request, read))?;
                start += samples.len() as i64 * output.elements;
                continue;
            }
            for sample in samples {
                for span in spans {
                    let (bounds, start) = view.locate(sample, span, &self.crop.sizes, start);
                    binding.add(request, view.read(&bounds, start))?;
                }
                start += output.elements;
            }
        }
        Ok(())
    }
}

/// Checks what needs no array.
fn check_options(options: &LoaderBuilder, fields: &[(String, Field)]) -> Result<()> {
    for (number, (name, field)) in fields.iter().enumerate() {
        let problem = match (&field.names, &field.offsets) {
            _ if fields[..number].iter().any(|(other, _)| other == name) => "is given twice",
            (Names::List(names), _) if names.is_empty() => "has an empty list of names",
            (_, Some(offsets)) if offsets.is_empty() => "has an empty list of offsets",
            (_, Some(offsets)) if offsets.iter().any(|offset| offset.unsigned_abs() > FURTHEST_OFFSET) => {
                "has an offset beyond any array"
            }
            (_, Some(_)) if options.dim.is_none() => "has offsets, but no `dim` for them to run along",
            _ => continue,
        };
        bail!(InvalidArgument, "field {name:?} {problem}");
    }
    for (option, entries) in [("crop", &options.crop), ("stride", &options.stride)] {
        if let Some((dim, _)) = entries.iter().find(|(_, size)| *size == 0) {
            bail!(InvalidArgument, "{option} must be at least 1, but is 0 along {dim}");
        }
    }
    Ok(())
}

/// Finds the arrays of each field, and in each the sample axis and the cropped ones.
fn cast(source: &Node, fields: &[(String, Field)], options: &LoaderBuilder) -> Result<Cast> {
    let arrays = fields.iter().map(|(name, field)| match (&field.names, source) {
        (Names::Implied, Node::Array(_)) => Ok(vec![Named::new(source, None)?]),
        (Names::Implied, _) => Ok(vec![Named::new(source, Some(name))?]),
        (Names::One(name), _) => Ok(vec![Named::new(source, Some(name))?]),
        (Names::List(names), _) => names.iter().map(|name| Named::new(source, Some(name))).collect(),
    });
    let arrays = arrays.collect::<Result<Vec<Vec<Named>>>>()?;
    let all = arrays.iter().flatten();
    let (reference, mut roles): (_, Vec<_>) =
        (widest(all.clone()), all.clone().map(|array| vec![Role::Whole; array.dims.len()]).collect());
    let crops = options.crop.iter().enumerate().map(|(number, (dim, _))| ("crop", dim, Role::Crop(number)));
    for (option, dim, role) in options.dim.iter().map(|dim| ("dim", dim, Role::Sample)).chain(crops) {
        let mut found = false;
        for (array, roles) in all.clone().zip(&mut roles) {
            match array.axis(dim, reference).map(|axis| &mut roles[axis]) {
                Some(free @ Role::Whole) => (*free, found) = (role, true),
                // Counted from the end, an axis of the images may be the sample axis of their labels.
                Some(_) if array.dims.len() < reference.dims.len() => {}
                Some(Role::Sample) => {
                    bail!(InvalidArgument, "{dim} is the sample dimension and cannot be cropped; use offsets")
                }
                Some(_) => bail!(InvalidArgument, "crop names {dim} twice"),
                None => {}
            }
        }
        if !found {
            return Err(unknown(option, dim, all));
        }
    }
    let samples_run_across = |joined: &Dim| {
        let sample_axis = options.dim.as_ref().and_then(|dim| dim.find(&reference.dims));
        matches!(joined, Dim::Axis(_)) && joined.find(&reference.dims) == sample_axis
    };
    let joined_by_number = matches!(source, Node::Dataset(group) if group.dim.as_ref().is_some_and(samples_run_across));
    let mut roles = roles.into_iter();
    let with_roles = |mut array: Named, roles: Vec<Role>| {
        let joined = &array.array.joined;
        match roles.iter().position(|role| *role == Role::Sample) {
            _ if !joined_by_number || joined.parts.len() == 1 => {}
            // A number joins even what lacks the sample dimension, of which each store has its own copy.
            None => array.shape = array.array.layout().shape.clone(),
            Some(axis) if axis == joined.axis => {}
            Some(axis) => {
                return Err(array
                    .array
                    .blame(error!(InvalidArgument, "its sample dimension is axis {axis}; give `dim` by name")));
            }
        }
        if array.shape == array.array.shape() {
            (1..joined.parts.len()).try_for_each(|part| joined.check_same_meaning(0, part))?;
        }
        Ok((array, roles))
    };
    arrays
        .into_iter()
        .map(|arrays| arrays.into_iter().zip(&mut roles).map(|(array, roles)| with_roles(array, roles)).collect())
        .collect()
}

/// The length of the sample dimension, on which the arrays must agree.
fn length(source: &Node, cast: &Cast, has_offsets: bool) -> Result<u64> {
    let with_axis = |(array, roles): &'_ (Named, Vec<Role>)| {
        roles.iter().position(|role| *role == Role::Sample).map(|axis| (array.shape[axis], axis))
    };
    let mut arrays = cast.iter().flatten().filter_map(|entry| Some((&entry.0, with_axis(entry)?)));
    let (first, (length, axis)) = arrays.next().expect("some array has the sample dimension");
    if let Some((other, (theirs, _))) = arrays.find(|(_, (theirs, _))| *theirs != length) {
        let cause = error!(
            InvalidArgument,
            "it has {theirs} positions along the sample dimension, but {:?} has {length}", first.name
        );
        return Err(other.array.blame(cause));
    }
    if let (Node::Dataset(group), Some(dim), 2..) = (source, &first.dims[axis], first.array.joined.parts.len()) {
        let coordinate =
            first.name.rsplit_once('/').map_or_else(|| dim.clone(), |(parent, _)| format!("{parent}/{dim}"));
        sources::warn_of_uneven_borders(group, &coordinate, has_offsets)?;
    }
    Ok(length)
}

/// The stride of the grid along each cropped dimension, if there is a grid.
fn strides(options: &LoaderBuilder, reference: &Named) -> Result<Option<Point>> {
    let mut strides: Point = options.crop.iter().map(|(_, size)| *size).collect();
    for (dim, stride) in &options.stride {
        let axis = dim.find(&reference.dims);
        let is_same = |(other, _): &(Dim, u64)| other == dim || (axis.is_some() && other.find(&reference.dims) == axis);
        let Some(cropped) = options.crop.iter().position(is_same) else {
            bail!(InvalidArgument, "stride names {dim}, but crop does not");
        };
        strides[cropped] = *stride;
    }
    Ok((!options.stride.is_empty()).then_some(strides))
}

/// A field's tensor, and the step along each axis of one of its samples.
fn output(field: &Field, arranged: &[Arrangement], default: Option<DataType>) -> Result<(Output, Vec<Step>)> {
    let first = &arranged[0];
    if let Some(other) = arranged.iter().find(|other| other.shape != first.shape || !other.is_like(first)) {
        let (theirs, ours) = (&other.shape, &first.shape);
        let cause = error!(
            InvalidArgument,
            "its samples have the shape {theirs:?}, but the first source's have {ours:?}; `crop` the axes that differ"
        );
        return Err(other.arrays().next().expect("a field has an array").blame(cause));
    }
    let table = statistics::table(field, arranged)?;
    let normalise = table.as_ref().map(|table| table.values.clone());
    let arrays = arranged.iter().flat_map(Arrangement::arrays);
    let own = arrays.clone().map(|array| match array.dtype() {
        whole if normalise.is_some() && (whole.is_integer() || whole == DataType::Bool) => DataType::Float32,
        dtype => dtype,
    });
    let dtype = match field.dtype.or(default.filter(|_| !own.clone().any(DataType::is_time))) {
        Some(dtype) => dtype,
        None => common_type(own)?,
    };
    for array in arrays {
        Conversion { normalise: normalise.clone(), ..Conversion::cast(array.dtype(), dtype) }
            .check()
            .map_err(|error| array.blame(error))?;
    }
    let elements = (Tensor::bytes_of(&first.shape, dtype)? / dtype.size()) as i64;
    let (mut steps, mut step) = (vec![Step::default(); first.shape.len()], Step { output: 1, stats: 1 });
    for axis in (0..steps.len()).rev() {
        let entries = table.as_ref().map_or(1, |table| table.shape[axis] as i64);
        steps[axis] = Step { stats: if entries > 1 { step.stats } else { 0 }, ..step };
        step = Step { output: step.output.saturating_mul(first.shape[axis] as i64), stats: step.stats * entries };
    }
    Ok((Output { shape: first.shape.clone(), elements, dtype, normalise }, steps))
}

/// The narrowest type that holds the values of all of these, as in NumPy.
fn common_type(dtypes: impl Iterator<Item = DataType> + Clone) -> Result<DataType> {
    use DataType::*;
    let holds = |wide: DataType, narrow: DataType| {
        let (room, needed) = (wide.component().size(), narrow.component().size());
        match narrow {
            _ if wide == narrow => true,
            _ if wide.is_time() || narrow.is_time() || wide == Bool => false,
            Bool => true,
            _ if narrow.is_integer() && wide.is_integer() => {
                room > needed && (wide.is_signed() || narrow.is_unsigned())
            }
            _ if narrow.is_integer() => room > needed || room == 8,
            _ if wide.is_complex() => room >= needed,
            _ => wide.is_float() && narrow.is_float() && room > needed,
        }
    };
    let candidates = dtypes.clone().take(1).chain([
        UInt8, Int8, UInt16, Int16, UInt32, Int32, UInt64, Int64, Float16, Float32, Float64, Complex64, Complex128,
    ]);
    candidates.into_iter().find(|&wide| dtypes.clone().all(|narrow| holds(wide, narrow))).ok_or_else(|| {
        let names: std::collections::BTreeSet<String> = dtypes.map(|dtype| dtype.to_string()).collect();
        error!(InvalidArgument, "no type holds all of {names:?}; give `dtype`")
    })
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
