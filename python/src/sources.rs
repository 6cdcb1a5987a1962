//! Converts Python's sources: paths, lists of them, and the objects of other libraries.
//!
//! `zarrdirect._foreign` describes each such object by one of four plain classes, which are read here.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use pyo3::{
    buffer::PyBuffer,
    prelude::*,
    types::{PyBytes, PyDict, PyString},
};
use zarrdirect::{
    Sources,
    internal::sources::{self, Endpoint, GivenStore, ManifestsBuilder, Session, SessionNode, SourceItem},
};

use crate::{
    arguments,
    calls::{detached, exception},
};

type Value<'py> = Bound<'py, PyAny>;

/// Converts a source or a list of them. It also gives the description of each object among them, in order.
pub fn described<'py>(value: &Value<'py>) -> PyResult<(Sources, Vec<Value<'py>>)> {
    let mut items = Vec::new();
    let mut descriptions = Vec::new();
    for item in value.py().import("zarrdirect._foreign")?.call_method1("items", (value,))?.try_iter()? {
        let item = item?;
        if item.is_instance_of::<PyString>() {
            items.push(SourceItem::Path(item.extract::<PathBuf>()?));
        } else {
            items.push(SourceItem::Within(store(&item.getattr("store")?)?, item.getattr("path")?.extract()?));
            descriptions.push(item);
        }
    }
    Ok((items.into_iter().collect(), descriptions))
}

/// Converts a source or a list of them.
pub fn sources(value: &Value) -> PyResult<Sources> {
    Ok(described(value)?.0)
}

fn store(description: &Value) -> PyResult<GivenStore> {
    Ok(match &*description.get_type().name()?.to_cow()? {
        "Endpoint" => GivenStore::Endpoint(endpoint(description)?),
        "Manifests" => manifests(description)?,
        "Session" => GivenStore::Session(Box::new(session(description)?)),
        _ => {
            let name = description.getattr("name")?.extract()?;
            GivenStore::Ready(sources::relayed_store(name, Arc::new(description.clone().unbind())))
        }
    })
}

fn endpoint(description: &Value) -> PyResult<Endpoint> {
    let options = arguments::storage_options(&description.getattr("options")?)?;
    Ok(Endpoint { url: description.getattr("url")?.extract()?, options })
}

fn endpoints(descriptions: &Value) -> PyResult<Vec<Endpoint>> {
    descriptions.try_iter()?.map(|description| endpoint(&description?)).collect()
}

fn manifests(description: &Value) -> PyResult<GivenStore> {
    let py = description.py();
    let mut builder = ManifestsBuilder::default();
    for grid in description.getattr("grids")?.try_iter()? {
        let (stem, shape, urls, chunks): (String, Vec<u64>, Vec<String>, PyBuffer<u64>) = grid?.extract()?;
        let chunks = chunks.to_vec(py)?;
        detached(py, || builder.add_grid(&stem, &shape, &urls, chunks.as_chunks().0.iter().copied()))?;
    }
    for (key, bytes) in description.getattr("inline")?.cast::<PyDict>()? {
        builder.add_inline(&key.extract::<String>()?, bytes.cast::<PyBytes>()?.as_bytes()).map_err(exception)?;
    }
    for range in description.getattr("ranges")?.try_iter()? {
        let (key, url, offset, len): (String, String, u64, u64) = range?.extract()?;
        builder.add_range(&key, &url, offset, len).map_err(exception)?;
    }
    for (url, nanoseconds) in description.getattr("unmodified_since")?.extract::<BTreeMap<String, u64>>()? {
        builder.require_unmodified(url, UNIX_EPOCH + Duration::from_nanos(nanoseconds));
    }
    let name = description.getattr("name")?.extract()?;
    let endpoints = endpoints(&description.getattr("endpoints")?)?;
    detached(py, || builder.finish(name, endpoints).map(GivenStore::Manifests))
}

fn session(description: &Value) -> PyResult<Session> {
    let nodes: Option<Vec<(String, String, Vec<u8>)>> = description.getattr("nodes")?.extract()?;
    let node = |(path, id, document)| SessionNode { path, id, document };
    Ok(Session {
        state: description.getattr("state")?.extract()?,
        repository: endpoint(&description.getattr("repository")?)?,
        authorised: endpoints(&description.getattr("authorised")?)?,
        containers: description.getattr("containers")?.extract::<BTreeMap<_, _>>()?,
        nodes: nodes.map(|nodes| nodes.into_iter().map(node).collect()),
    })
}

/// Describes the pickled state of an Icechunk session as JSON, if its layout is known.
#[pyfunction]
pub fn describe_session(state: &[u8]) -> Option<String> {
    sources::describe_session(state)
}
