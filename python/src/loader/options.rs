//! Converts a loader's source, fields and options from the forms that Python callers give them in.

use pyo3::{
    exceptions::{PyOverflowError, PyTypeError, PyValueError},
    prelude::*,
    types::{PyBool, PyBytes, PyDict, PyList, PyMapping, PyRange, PyString, PyTuple},
};
use zarrdirect::{
    Boxes, Dim, EpisodeEnds, Field, Loader, LoaderBuilder, LoaderSource, Node, Offset, Shuffle, Statistic,
};

use crate::{arguments, array::Array, calls::invalid, dataset::Dataset, selection};

type Value<'py> = Bound<'py, PyAny>;

/// Makes the builder of a loader. `options` holds the keyword arguments of `Loader`, with `device` as a list.
pub fn builder(
    source: &Value,
    fields: &[(String, Value)],
    options: &Bound<'_, PyDict>,
    open_options: &Bound<'_, PyDict>,
) -> PyResult<LoaderBuilder> {
    let mut builder = Loader::builder(self::source(source)?).open_options(arguments::open_options(open_options)?);
    if let Some(decode_cf) = open_options.get_item("decode_cf")?.filter(|given| !given.is_none()) {
        builder = builder.decode_cf(decode_cf.is_truthy()?);
    }
    for (name, given) in fields {
        builder = builder.field(name, field(given)?);
    }
    let crop = options
        .get_item("crop")?
        .filter(|crop| !crop.is_none())
        .map_or(Ok(Vec::new()), |crop| counts("crop", &crop))?;
    options.iter().try_fold(builder, |builder, (name, value)| {
        let name = &*name.str()?.to_cow()?.into_owned();
        Ok(match name {
            "dim" if value.is_none() => builder.each_source(),
            _ if value.is_none() => builder,
            "dim" => builder.dim(arguments::dim(&value)?),
            "batch_size" => builder.batch_size(count(name, &value)?),
            "shuffle" => builder.shuffle(shuffle(&value)?),
            "shuffle_buffer" => builder.shuffle_buffer(arguments::size(&value)?),
            "seed" => builder.seed(value.extract().map(i64::cast_unsigned).or_else(|_| count(name, &value))?),
            "drop_last" => builder.drop_last(value.is_truthy()?),
            "pad" => builder.pad(value.is_truthy()?),
            "dtype" => builder.dtype(arguments::dtype(&value)?),
            "crop" => crop.iter().fold(builder, |builder, (dim, size)| builder.crop(dim.clone(), *size)),
            "stride" => {
                let strides = strides(&value, &crop)?.into_iter();
                strides.fold(builder.grid(), |builder, (dim, stride)| builder.stride(dim, stride))
            }
            "edges" => builder.edges(arguments::parsed(&value)?),
            // The caller gives the builder a function of the epoch, since it must keep track of that object.
            "boxes" if value.is_callable() => builder,
            "boxes" => builder.boxes(boxes(&value)?),
            "flip" => dims(name, &value)?.into_iter().fold(builder, LoaderBuilder::flip),
            "rot90" => match <[Dim; 2]>::try_from(dims(name, &value)?) {
                Ok([first, second]) => builder.rot90(first, second),
                Err(_) => return Err(invalid(format!("rot90 must be a pair of dimensions, not {value:?}"))),
            },
            "sel" => {
                selection::sel(&value)?.into_iter().fold(builder, |builder, (dim, labels)| builder.sel(dim, labels))
            }
            "episodes" => builder.episodes(match value.extract() {
                Ok(path) => EpisodeEnds::Name(path),
                Err(_) => EpisodeEnds::Given(integers(name, &value)?),
            }),
            "episode_padding" => match integers(name, &value).as_deref() {
                Ok(&[before @ (0..), after @ (0..)]) => builder.episode_padding(before as u64, after as u64),
                _ => return Err(invalid(format!("{name} must be two counts, (before, after), not {value:?}"))),
            },
            "gaps" => builder.gaps(arguments::parsed(&value)?),
            "indices" => match range(&value) {
                Some((start, stop, step)) => builder.index_range(start, stop, step),
                None => builder.indices(integers(name, &value)?),
            },
            "exclude" => match range(&value) {
                Some((start, stop, step)) => builder.exclude_range(start, stop, step),
                None => builder.exclude(integers(name, &value)?),
            },
            "weights" => builder.weights(vector(name, &value)?),
            "source_weights" => builder.source_weights(vector(name, &value)?),
            "samples_per_epoch" => builder.samples_per_epoch(count(name, &value)?),
            "positions" => builder.positions(value.is_truthy()?),
            "rank" => builder.rank(count(name, &value)?),
            "world_size" => builder.world_size(count(name, &value)?),
            "progress" => builder.progress(value.is_truthy()?),
            "device" => builder
                .devices(value.try_iter()?.map(|device| crate::cuda::device(&device?)).collect::<PyResult<Vec<_>>>()?),
            other => return Err(invalid(format!("there is no option {other:?}"))),
        })
    })
}

/// Converts paths, handles, or a dict of either for sources side by side.
pub fn source(value: &Value) -> PyResult<LoaderSource> {
    if let Ok(sides) = value.cast::<PyDict>() {
        let sides = sides.iter().map(|(name, side)| Ok((name.to_string(), source(&side)?)));
        return sides.collect::<PyResult<Vec<_>>>().map(LoaderSource::side_by_side);
    }
    let handle = |value: &Value| {
        let array = value.cast::<Array>().ok().map(|array| Node::Array(array.get().array.clone()));
        array.or_else(|| value.cast::<Dataset>().ok().map(|dataset| Node::Dataset(dataset.get().dataset.clone())))
    };
    let handles = match value.cast::<PyList>() {
        Ok(list) => list.iter().map(|item| handle(&item)).collect(),
        Err(_) => handle(value).map(|only| vec![only]),
    };
    handles.map_or_else(|| Ok(crate::sources::sources(value)?.into()), |handles| Ok(LoaderSource::handles(handles)))
}

/// Converts a `zarrdirect.Field`.
fn field(given: &Value) -> PyResult<Field> {
    let names = given.getattr("names")?;
    let field = match names.extract::<Option<String>>() {
        Ok(name) => name.map_or_else(Field::default, Field::new),
        Err(_) => Field::stack(
            names
                .extract::<Vec<String>>()
                .map_err(|_| invalid(format!("a field's names are a name or a list of names, not {names:?}")))?,
        ),
    };
    ["offsets", "select", "sel", "sparse", "scale", "concat", "mean", "std", "stats_dim", "nan", "outside", "dtype"]
        .into_iter()
        .try_fold(field, |field, name| {
            let value = given.getattr(name)?;
            Ok(match name {
                _ if value.is_none() => field,
                "offsets" => field.offsets(offsets(&value)?),
                "select" => by_dim(name, &value)?.into_iter().try_fold(field, |field, (dim, index)| {
                    PyResult::Ok(field.select(dim, selection::index(&index)?))
                })?,
                "sel" => selection::sel(&value)?.into_iter().fold(field, |field, (dim, labels)| field.sel(dim, labels)),
                "sparse" => field.sparse(value.is_truthy()?),
                "scale" => {
                    counts(name, &value)?.into_iter().fold(field, |field, (dim, factor)| field.scale(dim, factor))
                }
                "nan" => field.nan(number(name, &value)?),
                "outside" => field.outside(number(name, &value)?),
                "concat" => field.concat(arguments::dim(&value)?),
                "mean" => field.mean(statistic(name, &value)?),
                "std" => field.std(statistic(name, &value)?),
                "stats_dim" => field.stats_dim(arguments::dim(&value)?),
                _ => field.dtype(arguments::dtype(&value)?),
            })
        })
}

/// Converts offsets, which are integers or else durations as text, `timedelta` or `timedelta64`.
fn offsets(value: &Value) -> PyResult<Vec<Offset>> {
    let plain = value.py().import("zarrdirect._fields")?.call_method1("plain_offsets", (value,))?;
    let offset = |given: Value| match given.extract() {
        Ok(text) => Ok(Offset::Text(text)),
        Err(_) => given.extract().map(Offset::Steps),
    };
    plain.try_iter()?.map(|given| offset(given?)).collect()
}

/// Converts one dimension, or an iterable of them.
fn dims(option: &str, value: &Value) -> PyResult<Vec<Dim>> {
    match value.try_iter() {
        _ if value.is_instance_of::<PyBool>() => {
            Err(invalid(format!("{option} names dimensions, such as (\"y\", \"x\"), and cannot be {value}")))
        }
        Ok(dims) if !value.is_instance_of::<PyString>() => dims.map(|dim| arguments::dim(&dim?)).collect(),
        _ => Ok(vec![arguments::dim(value)?]),
    }
}

/// Converts a table of integers of any library, or a list of rows.
pub fn boxes(value: &Value) -> PyResult<Boxes> {
    let refused = |found: String| {
        invalid(format!("boxes must be a table of integers with a row for each sample, its position first; {found}"))
    };
    let table = value.py().import("numpy")?.call_method1("asarray", (value,));
    let table =
        table.map_err(|cause| if is_bad_argument(value.py(), &cause) { refused(cause.to_string()) } else { cause })?;
    let dtype = table.getattr("dtype")?;
    let shape: Vec<usize> = table.getattr("shape")?.extract()?;
    match (dtype.getattr("kind")?.extract()?, &shape[..]) {
        (_, [0] | [0, _]) => Ok(Boxes::new(1, [])),
        ('i' | 'u', &[_, columns @ (1..)]) => {
            Ok(Boxes::new(columns, integers("boxes", &table.call_method0("ravel")?)?))
        }
        _ => Err(refused(format!("it has the shape {shape:?} and the type {dtype}"))),
    }
}

fn number(option: &str, value: &Value) -> PyResult<f64> {
    value.extract().map_err(|_| invalid(format!("{option} must be a number, not {value:?}")))
}

/// Converts a vector of numbers of any library.
fn vector(option: &str, value: &Value) -> PyResult<Vec<f64>> {
    match numbers(option, value)? {
        (shape, values) if shape.len() == 1 => Ok(values),
        (shape, _) => Err(invalid(format!("{option} must be a vector, not of shape {shape:?}"))),
    }
}

/// Converts a mean or a deviation, with the names and labels that `zarrdirect._described` finds in it.
fn statistic(option: &str, value: &Value) -> PyResult<Statistic> {
    let labelled = |described: Value| {
        let (values, axes): (Value, Vec<Value>) = described.extract()?;
        let (shape, values) = numbers(option, &values)?;
        let mut statistic = Statistic::array(shape, values);
        for (axis, known) in axes.into_iter().enumerate() {
            let (name, labels): (Option<String>, Option<Value>) = known.extract()?;
            statistic = name.into_iter().fold(statistic, |statistic, name| statistic.dim(axis, name));
            statistic = match labels.map(|labels| (labels.extract::<Vec<f64>>(), labels)) {
                None => statistic,
                Some((Ok(numbers), _)) => statistic.coordinate(axis, numbers),
                Some((_, texts)) => statistic.names(axis, texts.extract::<Vec<String>>()?),
            };
        }
        Ok(statistic)
    };
    let described = value.py().import("zarrdirect._described")?.call_method1("described", (value,))?;
    let Ok(entries) = described.cast::<PyDict>() else { return labelled(described) };
    let entries = entries.iter().map(|(name, entry)| Ok((name.to_string(), labelled(entry)?)));
    entries.collect::<PyResult<Vec<_>>>().map(Statistic::by_name)
}

/// Converts a whole number that is not negative, and refuses a truth value.
pub fn count(option: &str, value: &Value) -> PyResult<u64> {
    let count = value.extract().ok().filter(|_| !value.is_instance_of::<PyBool>());
    count.ok_or_else(|| invalid(format!("{option} must be a whole number from 0 to 2**64, not {value:?}")))
}

fn shuffle(value: &Value) -> PyResult<Shuffle> {
    let flag = value
        .extract::<bool>()
        .ok()
        .or_else(|| value.extract::<u8>().ok().filter(|flag| *flag <= 1).map(|flag| flag == 1));
    let named = || value.extract::<String>().ok()?.parse().ok();
    flag.map(|on| if on { Shuffle::Auto } else { Shuffle::Off })
        .or_else(named)
        .ok_or_else(|| invalid(format!("shuffle must be True, False, \"uniform\" or \"chunks\", not {value:?}")))
}

fn by_dim<'py>(option: &str, value: &Value<'py>) -> PyResult<Vec<(Dim, Value<'py>)>> {
    let refused = || invalid(format!("{option} must be a dict whose keys are dimensions, not {value:?}"));
    let items = value.cast::<PyMapping>().map_err(|_| refused())?.items()?;
    items.iter().map(|item| Ok((arguments::dim(&item.get_item(0)?)?, item.get_item(1)?))).collect()
}

fn counts(option: &str, value: &Value) -> PyResult<Vec<(Dim, u64)>> {
    by_dim(option, value)?.into_iter().map(|(dim, size)| Ok((dim, count(option, &size)?))).collect()
}

/// Converts a dict of strides by dimension, or one stride for all that are cropped.
fn strides(value: &Value, crop: &[(Dim, u64)]) -> PyResult<Vec<(Dim, u64)>> {
    if crop.is_empty() {
        return Err(invalid("stride needs crop, the size of the boxes"));
    }
    count("stride", value).map_or_else(
        |_| counts("stride", value),
        |stride| Ok(crop.iter().map(|(dim, _)| (dim.clone(), stride)).collect()),
    )
}

/// The start, stop and step of a `range`, so that it need not be listed. A number beyond 64 bits is clamped.
fn range(value: &Value) -> Option<(i64, i64, i64)> {
    let range = value.cast::<PyRange>().ok()?;
    let part = |name| {
        let part = range.getattr(name).ok()?;
        part.extract().ok().or_else(|| Some(if part.gt(0).ok()? { i64::MAX } else { -i64::MAX }))
    };
    Some((part("start")?, part("stop")?, part("step")?))
}

/// Converts a vector of integers of any library, or any iterable of them.
fn integers(option: &str, value: &Value) -> PyResult<Vec<i64>> {
    let refused = |advice| invalid(format!("{option} must be a flat list of integers{advice}"));
    let is_array = value.hasattr("__array__")? || value.is_instance_of::<PyString>();
    let listed = if is_array { Ok(value.clone()) } else { value.py().get_type::<PyTuple>().call1((value,)) };
    let array = listed
        .and_then(|listed| value.py().import("numpy")?.call_method1("asarray", (listed,)))
        .map_err(|cause| if is_bad_argument(value.py(), &cause) { refused("") } else { cause })?;
    let (kind, shape): (char, Vec<u64>) =
        (array.getattr("dtype")?.getattr("kind")?.extract()?, array.getattr("shape")?.extract()?);
    match (kind, &shape[..]) {
        (_, [0]) => Ok(Vec::new()),
        ('i', [_]) => elements(&array, "int64", i64::from_ne_bytes),
        ('u', [_]) => elements(&array, "uint64", |bytes| u64::from_ne_bytes(bytes).min(i64::MAX as u64) as i64),
        ('b', _) => Err(refused(", not a mask; use numpy.flatnonzero(mask)")),
        _ => Err(refused("")),
    }
}

/// The shape and the values of a number or an array of any library.
fn numbers(option: &str, value: &Value) -> PyResult<(Vec<u64>, Vec<f64>)> {
    let array = value.py().import("numpy")?.call_method1("asarray", (value, "float64"));
    let array = array.map_err(|cause| match is_bad_argument(value.py(), &cause) {
        true => invalid(format!("{option} must be a number or an array of numbers: {cause}")),
        false => cause,
    })?;
    Ok((array.getattr("shape")?.extract()?, elements(&array, "float64", f64::from_ne_bytes)?))
}

/// Whether a conversion failed because of the value, and not because of Ctrl-C or a fault in the caller's own code.
fn is_bad_argument(py: Python<'_>, error: &PyErr) -> bool {
    error.is_instance_of::<PyTypeError>(py)
        || error.is_instance_of::<PyValueError>(py)
        || error.is_instance_of::<PyOverflowError>(py)
}

fn elements<T>(array: &Value, dtype: &str, from_bytes: impl Fn([u8; 8]) -> T) -> PyResult<Vec<T>> {
    let bytes = array.call_method1("astype", (dtype,))?.call_method0("tobytes")?;
    Ok(bytes.cast::<PyBytes>()?.as_bytes().as_chunks().0.iter().copied().map(from_bytes).collect())
}
