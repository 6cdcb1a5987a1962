//! Converts Python arguments into the library's types, sizes and options.

use std::{path::PathBuf, str::FromStr, time::Duration};

use pyo3::{
    prelude::*,
    types::{PyBytes, PyDict, PyFrozenSet, PyList, PyMapping, PySet, PyString, PyTuple},
};
use zarrdirect::{DataType, Dim, Error, OpenOptions, internal};

use crate::{
    calls::{exception, invalid},
    cuda,
};

/// Parses any object whose text names a value, such as `"pread"` or a `torch.device`.
pub fn parsed<T: FromStr<Err = Error>>(value: &Bound<'_, PyAny>) -> PyResult<T> {
    value.str()?.to_cow()?.parse().map_err(exception)
}

/// Converts a type's name, or a type of NumPy, PyTorch or JAX.
pub fn dtype(value: &Bound<'_, PyAny>) -> PyResult<DataType> {
    value.str()?.to_cow()?.trim_start_matches("torch.").parse().or_else(|error| {
        let by_numpy = value.py().import("numpy")?.call_method1("dtype", (value,));
        by_numpy.map_or_else(|_| Err(exception(error)), |dtype| parsed(&dtype))
    })
}

/// Returns the NumPy type. NumPy needs `ml_dtypes` for bfloat16, so without it that type is given as its name.
pub fn numpy_dtype(py: Python<'_>, dtype: DataType) -> PyResult<Bound<'_, PyAny>> {
    let name = PyString::new(py, &dtype.to_string()).into_any();
    if dtype == DataType::BFloat16 && py.import("ml_dtypes").is_err() {
        return Ok(name);
    }
    py.import("numpy")?.call_method1("dtype", (name,))
}

/// Converts a count of bytes, or text such as `"256MiB"`.
pub fn size(value: &Bound<'_, PyAny>) -> PyResult<u64> {
    value.extract().or_else(|_| internal::parse_size(&value.str()?.to_cow()?).map_err(exception))
}

/// Converts a dimension's name or an axis number.
pub fn dim(value: &Bound<'_, PyAny>) -> PyResult<Dim> {
    let named = value.extract().map(Dim::Name);
    named
        .or_else(|_| value.extract().map(Dim::Axis))
        .map_err(|_| invalid(format!("{value:?} is no dimension's name or number")))
}

/// Converts a number of seconds, where `None` and infinity mean no limit.
pub fn seconds(value: &Bound<'_, PyAny>) -> PyResult<Duration> {
    match value.extract::<Option<f64>>() {
        Ok(None) => Ok(Duration::MAX),
        Ok(Some(seconds)) if seconds >= 0.0 => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        _ => Err(invalid(format!("timeout must be a number of seconds, not {value:?}"))),
    }
}

/// Flattens a mapping into names and texts. A nested mapping, such as fsspec's `client_kwargs`, gives names with dots.
pub fn storage_options(given: &Bound<'_, PyAny>) -> PyResult<Vec<(String, String)>> {
    let refused = || invalid(format!("storage_options must be a mapping, not {}", given.get_type()));
    let py = given.py();
    let mut options = Vec::new();
    for item in given.cast::<PyMapping>().map_err(|_| refused())?.items()? {
        let (name, value): (Bound<'_, PyAny>, Bound<'_, PyAny>) = item.extract()?;
        if value.is_instance_of::<PyDict>() && name.eq("token")? {
            // gcsfs takes a service account's key as a dict.
            options.push((name.to_string(), py.import("json")?.call_method1("dumps", (value,))?.extract()?));
        } else if value.cast::<PyMapping>().is_ok() {
            options.extend(storage_options(&value)?.into_iter().map(|(inner, text)| (format!("{name}.{inner}"), text)));
        } else if !value.is_none() {
            options.push((name.to_string(), option_text(&name, &value)?));
        }
    }
    Ok(options)
}

/// Converts the value of a storage option to text. An object such as a credentials provider is refused, since its text
/// is not its value.
fn option_text(name: &Bound<'_, PyAny>, value: &Bound<'_, PyAny>) -> PyResult<String> {
    let kind = value.get_type().name()?;
    let is_list = value.is_instance_of::<PyList>()
        || value.is_instance_of::<PyTuple>()
        || value.is_instance_of::<PySet>()
        || value.is_instance_of::<PyFrozenSet>();
    if let Ok(text) = value.cast::<PyString>() {
        Ok(text.to_cow()?.into_owned())
    } else if value.is_instance_of::<PyBytes>() || value.hasattr("__fspath__")? {
        value.py().import("os")?.call_method1("fsdecode", (value,))?.extract()
    } else if value.extract::<f64>().is_ok() {
        Ok(value.to_string())
    } else if is_list {
        let items = value.try_iter()?.map(|item| option_text(name, &item?)).collect::<PyResult<Vec<_>>>()?;
        Ok(format!("[{}]", items.join(", ")))
    } else if kind == "UNSIGNED" {
        // This is botocore's `signature_version` for a public bucket.
        Ok("unsigned".into())
    } else {
        Err(invalid(format!(
            "the storage option {name:?} is a {kind} object, but must be text, a path, a number or a boolean; for \
             credentials, give their key, key file or access token"
        )))
    }
}

/// Converts the prefixes of `allow`: one URL or path, or several.
fn prefixes(given: &Bound<'_, PyAny>) -> PyResult<Vec<String>> {
    let text = |prefix: &Bound<'_, PyAny>| given.py().import("os")?.call_method1("fsdecode", (prefix,))?.extract();
    let prefixes = text(given).map(|only| vec![only]).or_else(|_| given.try_iter()?.map(|it| text(&it?)).collect());
    prefixes.map_err(|_| invalid(format!("allow must be a list of URLs and paths, not this {}", given.get_type())))
}

/// Converts the keyword arguments of `open`. One that is absent or `None` keeps its default.
pub fn open_options(given: &Bound<'_, PyDict>) -> PyResult<OpenOptions> {
    given.iter().try_fold(OpenOptions::new(), |options, (name, value)| {
        Ok(match &*name.str()?.to_cow()? {
            "timeout" => options.timeout(seconds(&value)?),
            _ if value.is_none() => options,
            "dim" => options.dim(dim(&value)?),
            "join" => options.join(parsed(&value)?),
            "device" => options.device(cuda::device(&value)?),
            "decode" => options.decode(parsed(&value)?),
            "io" => options.io(parsed(&value)?),
            "decode_cf" => options.decode_cf(value.is_truthy()?),
            "missing" => options.missing(parsed(&value)?),
            "threads" => options
                .threads(value.extract().map_err(|_| invalid(format!("threads must be a count, not {value:?}")))?),
            "memory" => options.memory(size(&value)?),
            "cache" => options.cache(size(&value)?),
            "disk_cache" => options.disk_cache(
                value
                    .extract::<PathBuf>()
                    .map_err(|_| invalid(format!("disk_cache must be the path of a folder, not {value:?}")))?,
            ),
            "disk_cache_size" => options.disk_cache_size(size(&value)?),
            "version" => options.version(
                value.extract::<String>().map_err(|_| invalid(format!("version must be text, not {value:?}")))?,
            ),
            "allow" => options.allow(prefixes(&value)?),
            "storage_options" => options.storage_options(storage_options(&value)?),
            other => return Err(invalid(format!("there is no option {other:?}"))),
        })
    })
}
