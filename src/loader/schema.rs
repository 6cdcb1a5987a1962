//! The schema, which says what a batch holds. It is the loader's fields, resolved against the arrays and checked.

mod arrangement;
mod by_label;
mod framing;
mod output;
mod resolved;
mod statistics;

use std::{ops::Range, sync::Arc};

use output::FieldTensor;
pub use output::check_unpacked;
use resolved::ResolvedFields;

use super::{
    Field, Positions,
    crop::{Crop, Point},
    field::Names,
    inputs::Inputs,
    options::LoaderBuilder,
    positions::PositionRules,
    ranges::union,
    samples::Sample,
    sources::{Named, SampleSource, widest},
    sparse_source::SparseSource,
    view::{Role, SourceRule, Variable, stores_holding},
};
use crate::{
    Array, Device, Dim, ErrorKind, Tensor,
    error::{Result, bail, error},
    fetch::Counters,
    memory::Buffer,
    reader::engine::Engine,
};

/// Offsets further than this from 0 are refused, which keeps sums of positions and offsets from overflowing.
const FURTHEST_OFFSET: u64 = 1 << 61;

/// The tensors of a batch, the arrays that they are read from, and the dimensions that samples run along.
pub struct Schema {
    pub engine: Arc<Engine>,
    pub names: Arc<[String]>,
    pub outputs: Vec<FieldTensor>,
    pub variables: Arc<[Variable]>,
    /// For each variable, its array in each of its sources, as its `source_rule` counts them.
    pub arrays: Vec<Vec<Array>>,
    /// The variables that read CSR matrices.
    pub sparse: Vec<Arc<SparseSource>>,
    /// Whether the sources are the samples.
    pub each_source: bool,
    /// The name of the sample dimension, or else the number of its axis, unless the sources are the samples.
    pub sample_dim: Option<String>,
    /// How many positions there are.
    pub length: u64,
    /// The first position of each of the stores that are joined along the sample dimension. It is `[0]` without a join.
    pub store_starts: Vec<u64>,
    /// The location of one variable in each source or joined store.
    pub source_names: Vec<String>,
    /// Every offset that some field reads at, in rising order.
    pub offsets: Vec<Range<i64>>,
    pub crop: Crop,
    /// The name of each cropped dimension, or else the number of its axis.
    pub crop_dims: Vec<String>,
    /// Whether some array is in an object store or on a slow mount, so that its reads must start long before they are needed.
    pub has_high_latency: bool,
    /// What makes the positions of a batch, if batches are to have them.
    pub position_rules: Option<PositionRules>,
    /// These count the work of bringing samples from the shuffle buffer to their batch.
    pub gathered: Arc<Counters>,
}

fn label((array, axis): (&Named, usize)) -> String {
    array.dims[axis].clone().unwrap_or_else(|| axis.to_string())
}

impl Schema {
    pub fn new(options: &LoaderBuilder, inputs: &Inputs) -> Result<Self> {
        let Inputs { sources, used, fields, .. } = inputs;
        let each_source = options.dim.is_none();
        check_options(options, fields)?;
        let sizes: Point = options.crop.iter().map(|(_, size)| *size).collect();
        let by_source = resolve_sources(sources, used, fields, options)?;
        let first = by_source[used[0]].clone();
        let sample_dim = first.with_role(Role::Sample).next();
        let stores: Vec<_> =
            sample_dim.iter().flat_map(|(array, axis)| array.array.joined.parts_along(*axis)).collect();
        let mut store_starts: Vec<u64> = stores.iter().map(|part| part.start).collect();
        store_starts.resize(store_starts.len().max(1), 0);
        let by_source = first.by_store(&inputs.sample_dims)?.unwrap_or(by_source);

        let arranged = by_source.iter().map(|source| source.arrange(fields, options));
        let (arranged, mut extents): (Vec<_>, Vec<_>) = arranged.collect::<Result<_>>()?;
        let mut outputs = Vec::new();
        let mut variables: Vec<Variable> = Vec::new();
        let mut arrays: Vec<Vec<Array>> = Vec::new();
        for (number, (name, field)) in fields.iter().enumerate() {
            let arranged: Vec<_> = arranged.iter().map(|source| &source[number]).collect();
            let output = FieldTensor::new(field, &arranged, used, options);
            let (output, steps) = output.map_err(|error| error.within(format_args!("field {name:?}")))?;
            let before = variables.len();
            variables.extend(arranged[0].variables(field, number, output.elements, &steps));
            arrays.resize(variables.len(), Vec::new());
            for source in arranged {
                variables[before..].iter_mut().zip(source.views(&steps)).for_each(|(own, view)| own.views.push(view));
                arrays[before..].iter_mut().zip(source.arrays()).for_each(|(own, array)| own.push(array.clone()));
            }
            outputs.push(output);
        }
        if each_source {
            ResolvedFields::check_alike(&used.iter().map(|&source| &by_source[source]).collect::<Vec<_>>())?;
            variables.iter_mut().for_each(|variable| variable.source_rule = SourceRule::BySample);
        } else {
            extents.truncate(1);
            for ((variable, arrays), (shared, _)) in variables.iter_mut().zip(&mut arrays).zip(first.all()) {
                let own_copies =
                    arrays.iter().take_while(|array| !Arc::ptr_eq(&array.joined, &shared.array.joined)).count();
                arrays.truncate(own_copies.max(1));
                variable.views.truncate(own_copies.max(1));
                if own_copies > 0 {
                    let own_side = inputs.sample_dims.iter().find(|dim| dim.array.side == shared.side);
                    let starts: Vec<u64> = own_side.iter().flat_map(|dim| dim.stores()).map(|it| it.start).collect();
                    if starts.len() != own_copies {
                        let cause =
                            error!(InvalidArgument, "it differs between stores that are not joined along `dim`");
                        return Err(shared.array.with_location(cause));
                    }
                    variable.source_rule = SourceRule::ByStore(starts.into());
                }
            }
        }
        let mut sparse = Vec::new();
        for (number, (variable, arrays)) in variables.iter().zip(&arrays).enumerate() {
            let (name, field) = &fields[variable.output];
            let source = SparseSource::new(
                number,
                variable,
                &arrays[0],
                field,
                outputs[variable.output].conversion(arrays[0].dtype()),
            );
            sparse.extend(
                source
                    .map_err(|error| arrays[0].with_location(error).within(format_args!("field {name:?}")))?
                    .map(Arc::new),
            );
        }
        let strides = strides(options, widest(first.all().map(|(array, _)| array)))?;
        let parts = arrays[0].iter().filter(|_| each_source).map(|array| &array.joined.parts[0]).chain(stores);
        let crop_dims = (0..sizes.len()).filter_map(|number| first.with_role(Role::Crop(number)).next()).map(label);
        Ok(Self {
            engine: arrays[0][0].engine.clone(),
            has_high_latency: arrays
                .iter()
                .flatten()
                .flat_map(|array| &array.joined.parts)
                .any(|part| part.source.location.store.profile().high_latency),
            names: fields.iter().map(|(name, _)| name.clone()).collect(),
            outputs,
            offsets: union(variables.iter().flat_map(|variable| &variable.runs).map(|run| run.offsets.clone())),
            variables: variables.into(),
            source_names: parts.map(|part| part.source.location.to_string()).collect(),
            arrays,
            sparse,
            each_source,
            sample_dim: sample_dim.map(label),
            length: if each_source { sources.len() as u64 } else { first.length()? },
            store_starts,
            crop_dims: crop_dims.collect(),
            crop: Crop {
                sizes,
                strides,
                edges: options.edges,
                alignment: extents[0].alignment.clone(),
                extents: extents.into_iter().map(|extents| extents.lengths).collect(),
            },
            position_rules: None,
            gathered: Arc::default(),
        })
    }

    /// The positions from the least to the greatest that samples at these positions read.
    pub fn reach(&self, positions: Range<u64>) -> Range<u64> {
        let start = positions.start.saturating_add_signed(self.offsets[0].start);
        let end = positions.end.saturating_add_signed(self.offsets[self.offsets.len() - 1].end - 1);
        start.min(self.length)..end.min(self.length)
    }

    /// The joined stores that samples at these positions read from.
    pub fn stores_read(&self, positions: Range<u64>) -> Range<usize> {
        stores_holding(&self.store_starts, self.reach(positions))
    }

    /// The size in bytes of one sample, over all fields.
    pub fn sample_bytes(&self) -> u64 {
        let dense = self.outputs.iter().filter(|output| !output.stays_sparse);
        let sparse =
            self.sparse.iter().filter(|source| self.outputs[self.variables[source.variable].output].stays_sparse);
        dense
            .map(|output| output.elements as u64 * output.dtype.size() as u64)
            .chain(sparse.map(|source| source.row_bytes()))
            .fold(0, u64::saturating_add)
    }

    /// Where these samples are from, if batches are to say so.
    pub fn positions(&self, samples: &[Sample]) -> Result<Option<Positions>> {
        self.position_rules.as_ref().map(|rules| rules.of(samples)).transpose()
    }

    /// Allocates the tensors of a batch. On the CPU they have the memory of at least `room` samples.
    pub fn allocate(&self, device: Device, samples: usize, room: usize) -> Result<Vec<Tensor>> {
        let allocate = |output: &FieldTensor| {
            let shape =
                |samples: usize| [samples as u64].into_iter().chain(output.shape.iter().copied()).collect::<Vec<_>>();
            if output.stays_sparse {
                return self.engine.allocate(device, vec![0], output.dtype);
            }
            if device != Device::Cpu || samples >= room {
                return self.engine.allocate(device, shape(samples), output.dtype);
            }
            let buffer = Buffer::new(Tensor::bytes_of(&shape(room), output.dtype)?)?;
            Tensor::within(buffer, shape(samples), output.dtype)
        };
        self.outputs.iter().map(allocate).collect()
    }
}

/// Resolves the fields in each source. A source that gives no sample need not suit them, in which case the first used
/// source stands in for it.
fn resolve_sources(
    sources: &[SampleSource],
    used: &[usize],
    fields: &[(String, Field)],
    options: &LoaderBuilder,
) -> Result<Vec<ResolvedFields>> {
    let first = ResolvedFields::new(&sources[used[0]], fields, options)?;
    let (expected, _) = first.arrange(fields, options)?;
    let suitable = |source: &SampleSource| {
        let own = ResolvedFields::new(source, fields, options)?;
        let suits = own.arrange(fields, options)?.0.iter().zip(&expected).all(|(own, expected)| own.is_like(expected));
        Ok::<_, crate::Error>(suits.then_some(own))
    };
    let resolve = |(number, source)| match used.binary_search(&number) {
        Ok(0) => Ok(first.clone()),
        Ok(_) => ResolvedFields::new(source, fields, options),
        Err(_) => match suitable(source) {
            Err(error) if error.kind() == ErrorKind::Interrupted => Err(error),
            own => Ok(own.ok().flatten().unwrap_or_else(|| first.clone())),
        },
    };
    sources.iter().enumerate().map(resolve).collect()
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
    for (option, entries) in [("crop", &options.crop[..]), ("stride", options.stride.as_deref().unwrap_or_default())] {
        if let Some((dim, _)) = entries.iter().find(|(_, size)| *size == 0) {
            bail!(InvalidArgument, "{option} must be at least 1, but is 0 along {dim}");
        }
    }
    Ok(())
}

/// The stride of the grid along each cropped dimension, if there is a grid.
fn strides(options: &LoaderBuilder, reference: &Named) -> Result<Option<Point>> {
    let mut strides: Point = options.crop.iter().map(|(_, size)| *size).collect();
    for (dim, stride) in options.stride.iter().flatten() {
        let axis = dim.find(&reference.dims);
        let is_same = |(other, _): &(Dim, u64)| other == dim || (axis.is_some() && other.find(&reference.dims) == axis);
        let Some(cropped) = options.crop.iter().position(is_same) else {
            bail!(InvalidArgument, "stride names {dim}, but crop does not");
        };
        strides[cropped] = *stride;
    }
    Ok((options.stride.is_some() && !strides.is_empty()).then_some(strides))
}
