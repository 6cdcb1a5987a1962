//! Converts Python's selections: by position to a [`Selection`], and by label to a [`Sel`].

use pyo3::{
    IntoPyObjectExt,
    exceptions::PyTypeError,
    intern,
    prelude::*,
    types::{PyBool, PyEllipsis, PyInt, PyList, PyMapping, PyRange, PySlice, PyTuple},
};
use zarrdirect::{Dim, Error, ErrorKind, Index, Label, Sel, Selection};

use crate::{
    arguments,
    calls::{exception, invalid},
};

/// Converts what stands between the brackets of an array.
pub fn selection(value: &Bound<'_, PyAny>) -> PyResult<Selection> {
    match value.cast::<PyTuple>() {
        _ if value.is_exact_instance_of::<PyInt>() => Ok(Index::At(integer(value)?).into()),
        Ok(indices) => indices.iter().map(|value| index(&value)).collect(),
        Err(_) => Ok(index(value)?.into()),
    }
}

/// Converts the selections of a batch.
pub fn selections(values: &Bound<'_, PyAny>) -> PyResult<Vec<Selection>> {
    let values = plain(values)?;
    let mut selections = room_for(&values)?;
    for value in values.try_iter()? {
        selections.push(selection(&value?)?);
    }
    Ok(selections)
}

/// Returns an empty list with room for as many items as `values` has. A `range` may have more than any memory holds.
fn room_for<T>(values: &Bound<'_, PyAny>) -> PyResult<Vec<T>> {
    let mut items = Vec::new();
    let is_range = values.is_instance_of::<PyRange>();
    let refused = |_| exception(Error::new(ErrorKind::OutOfMemory, "no memory holds so many indices"));
    items.try_reserve_exact(values.len().unwrap_or(if is_range { usize::MAX } else { 0 })).map_err(refused)?;
    Ok(items)
}

/// Converts an array or a scalar of NumPy, PyTorch, JAX or xarray to Python's lists and numbers. Anything else stays.
fn plain<'py>(value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    if value.is_instance_of::<PyList>() || value.is_instance_of::<PyInt>() {
        return Ok(value.clone());
    }
    let py = value.py();
    if let Some(tolist) = value.getattr_opt(intern!(py, "tolist"))? {
        return tolist.call0();
    }
    match value.getattr_opt(intern!(py, "__array__"))? {
        Some(to_numpy) => to_numpy.call0()?.call_method0(intern!(py, "tolist")),
        None => Ok(value.clone()),
    }
}

/// Converts the index of one dimension.
pub fn index(value: &Bound<'_, PyAny>) -> PyResult<Index> {
    let py = value.py();
    if let Ok(slice) = value.cast::<PySlice>() {
        let part = |name| {
            let part = slice.getattr(name)?;
            // A bound beyond 64 bits is as far outside any array as the last one within them.
            let huge = |error| {
                if part.is_instance_of::<PyInt>() {
                    Ok(if part.gt(0)? { i64::MAX } else { -i64::MAX })
                } else {
                    Err(error)
                }
            };
            // In a slice, a boolean is a number.
            (!part.is_none()).then(|| part.extract().or_else(|_| integer(&part)).or_else(huge)).transpose()
        };
        let start = part(intern!(py, "start"))?;
        let stop = part(intern!(py, "stop"))?;
        let step = part(intern!(py, "step"))?;
        return Ok(Index::Slice { start, stop, step: step.unwrap_or(1) });
    }
    if value.is_instance_of::<PyEllipsis>() {
        return Ok(Index::Ellipsis);
    }
    let value = plain(value)?;
    if !value.is_instance_of::<PyList>() && !value.is_instance_of::<PyTuple>() && !value.is_instance_of::<PyRange>() {
        return integer(&value).map(Index::At);
    }
    let mut items = room_for(&value)?;
    for item in value.try_iter()? {
        items.push(plain(&item?)?);
    }
    if !items.is_empty() && items.iter().all(|item| item.is_instance_of::<PyBool>()) {
        return items.iter().map(|item| item.is_truthy()).collect::<PyResult<_>>().map(Index::Mask);
    }
    items.iter().map(integer).collect::<PyResult<_>>().map(Index::List)
}

fn integer(value: &Bound<'_, PyAny>) -> PyResult<i64> {
    let cause = match value.extract() {
        Ok(integer) if !value.is_instance_of::<PyBool>() => return Ok(integer),
        Err(_) if value.is_instance_of::<PyInt>() => format!("index {value} is out of bounds"),
        _ => format!("a selection holds integers, slices, ... and flat lists of integers, not {value:?}"),
    };
    Err(exception(Error::new(ErrorKind::Selection, cause)))
}

/// Converts a dict that gives a label, a list of labels or a slice of labels for each of some dimensions.
pub fn sel(value: &Bound<'_, PyAny>) -> PyResult<Vec<(Dim, Sel)>> {
    let py = value.py();
    let refused = |_| invalid(format!("sel must be a dict whose keys are dimensions, not {value:?}"));
    let plain_labels = py.import("zarrdirect._labels")?.getattr("plain_labels")?;
    let entry = |item: Bound<'_, PyAny>| {
        let dim = arguments::dim(&item.get_item(0)?)?;
        let labels = plain_labels.call1((item.get_item(1)?,)).and_then(|plain| labels(&plain));
        let explained = |error: PyErr| match error.is_instance_of::<PyTypeError>(py) {
            true => invalid(format!("sel along {dim}: {}", error.value(py))),
            false => error,
        };
        labels.map_err(explained).map(|labels| (dim, labels))
    };
    value.cast::<PyMapping>().map_err(refused)?.items()?.iter().map(entry).collect()
}

/// Converts what `zarrdirect._labels.plain_labels` gives.
fn labels(plain: &Bound<'_, PyAny>) -> PyResult<Sel> {
    let label = |value: &Bound<'_, PyAny>| {
        let integer = value.extract::<i128>().map(Label::from);
        integer.or_else(|_| value.extract().map(Label::Number)).or_else(|_| value.extract().map(Label::Text))
    };
    if let Ok(list) = plain.cast::<PyList>() {
        return list.iter().map(|item| label(&item)).collect::<PyResult<_>>().map(Sel::List);
    }
    if !plain.is_instance_of::<PySlice>() {
        return label(plain).map(Sel::One);
    }
    let end = |name| plain.getattr(name).and_then(|end| (!end.is_none()).then(|| label(&end)).transpose());
    let step: Option<i64> = plain.getattr("step")?.extract()?;
    Ok(Sel::Slice { start: end("start")?, stop: end("stop")?, step: step.unwrap_or(1) })
}

/// Returns a label as a Python `int`, `float` or `str`.
pub fn label_object(py: Python<'_>, label: &Label) -> PyResult<Py<PyAny>> {
    match label {
        Label::Number(number) if number.fract() == 0.0 && number.abs() < 1e19 => (*number as i128).into_py_any(py),
        Label::Number(number) => number.into_py_any(py),
        Label::Integer(integer) => integer.into_py_any(py),
        Label::Text(text) => text.into_py_any(py),
        other => other.to_string().into_py_any(py),
    }
}
