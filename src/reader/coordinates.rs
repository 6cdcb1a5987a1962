//! Checks that stores which are joined along a dimension agree on the others.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use futures_util::{FutureExt, StreamExt, stream};

use super::{
    Array, Dataset, Node,
    engine::Engine,
    hierarchy::{NODES_AT_ONCE, Stored},
    join::array_metadata,
};
use crate::{
    DataType, Dim, ErrorKind, Index, Selection, Tensor, cpu,
    error::{Result, error},
    io::{Intent, Opened},
    limits,
    runtime::warn,
    zarr::{metadata::ArrayMetadata, text::Text},
};

/// About as many values of an auxiliary coordinate are compared. All of a large grid would slow every opening.
const AUXILIARY_VALUES: f64 = 65_536.0;

/// Checks that the joined dimension exists, and that the stores agree on the coordinates of the others.
pub fn check(dataset: &Dataset, dim: &Dim) -> Result<()> {
    let children = match dataset.children() {
        Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(()),
        children => children?,
    };
    let arrays = children.iter().filter_map(|(name, child)| Some((name, array_metadata(child.as_ref().ok()?).ok()?)));
    let arrays: Vec<_> = arrays.collect();
    // A group within may have the dimension, where no array here does.
    if arrays.len() == children.len() && arrays.iter().all(|(_, array)| dim.find(&array.dimensions).is_none()) {
        let mut names: Vec<_> = arrays.iter().flat_map(|(_, array)| array.dimensions.clone()).collect();
        names.sort();
        names.dedup();
        return Err(dataset.blame(dim.unknown(&names)));
    }
    if dataset.groups.len() == 1 {
        return Ok(());
    }
    let widest = arrays.iter().map(|(_, array)| &array.dimensions).max_by_key(|dimensions| dimensions.len());
    let joined = match dim {
        Dim::Name(name) => Some(name),
        _ => widest.and_then(|dimensions| dimensions[dim.find(dimensions)?].as_ref()),
    };
    let attributes = arrays.iter().map(|(_, array)| &array.attributes).chain([dataset.attributes()]);
    let auxiliary: Vec<&str> =
        attributes.filter_map(|all| all.get("coordinates")?.as_str()).flat_map(str::split_whitespace).collect();
    let is_apart =
        |array: &ArrayMetadata| array.dimensions.iter().all(|name| name.is_some() && name.as_ref() != joined);

    let first = &dataset.groups[0].location;
    for (name, array) in arrays.iter().filter(|(_, array)| is_apart(array) && !array.shape.is_empty()) {
        if array.dimensions == [Some(name.to_string())] {
            if let Some(other) = first_to_differ(dataset, name, i64::MAX)? {
                return Err(other.location.blame(error!(
                    Metadata,
                    "the coordinate {name:?} differs from that of {first}, so the stores cannot be joined"
                )));
            }
        } else if auxiliary.contains(&name.as_str()) {
            let corner = AUXILIARY_VALUES.powf(1.0 / array.shape.len() as f64) as i64;
            // The grid of a moving domain differs by design, and one that cannot be read is no reason to refuse data.
            match first_to_differ(dataset, name, corner) {
                Ok(Some(other)) => warn(format!(
                    "{}: the coordinate {name:?} differs from that of {first}, which stands for all the joined stores",
                    other.location
                )),
                Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
        }
    }
    Ok(())
}

/// The array `name` of the first store in which it is not as in the first of all, up to `corner` along each axis.
fn first_to_differ(dataset: &Dataset, name: &str, corner: i64) -> Result<Option<Stored>> {
    let engine = Engine::new(dataset.engine.settings.for_coordinates())?;
    let stored: Vec<Stored> = dataset.in_stores(name, 0..dataset.groups.len())?.into_iter().flatten().collect();
    let open = |stored: &Stored| Node::new(engine.clone(), vec![stored.clone()], None, Arc::default())?.into_array();
    let differing = match stored.iter().map(open).collect::<Result<Vec<_>>>() {
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            let texts = stream::iter(stored.clone()).map(digest_texts).buffered(NODES_AT_ONCE);
            let texts: Vec<_> = engine.wait(texts.collect().map(Ok))?;
            if texts.contains(&None) {
                warn(format!("{}: the coordinate {name:?} cannot be read, so it is not compared", stored[0].location));
                return Ok(None);
            }
            texts.iter().position(|other| *other != texts[0])
        }
        arrays => numbers_differ(&arrays?, corner)?,
    };
    Ok(differing.map(|store| stored[store].clone()))
}

fn numbers_differ(arrays: &[Array], corner: i64) -> Result<Option<usize>> {
    let common =
        if arrays.iter().all(|array| array.dtype().is_integer()) { DataType::Int64 } else { DataType::Float64 };
    let submit = |array: &Array| {
        let dtype = if array.dtype().is_time() { array.dtype() } else { common };
        array.select(array.shape().iter().map(|_| Index::from(..corner)).collect::<Selection>()).dtype(dtype).submit()
    };
    let reads = arrays.iter().map(submit).collect::<Result<Vec<_>>>()?;
    let values = reads.iter().map(|read| read.result()).collect::<Result<Vec<Tensor>>>()?;
    // One store may hold in 32 bits what another holds in 64.
    let same = |a: f64, b: f64, roughly| a == b || (roughly && a as f32 == b as f32) || (a.is_nan() && b.is_nan());
    let is_single = |store: usize| arrays[store].dtype() == DataType::Float32;
    let agree = |store: usize| match (values[0].as_slice(), values[store].as_slice()) {
        (Ok(a), Ok(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(&a, &b)| same(a, b, is_single(0) != is_single(store)))
        }
        _ => values[0].as_bytes().ok() == values[store].as_bytes().ok(),
    };
    Ok((1..arrays.len()).find(|&store| !agree(store)))
}

/// A digest of the texts of an array, if it is one of text that can be read.
async fn digest_texts(stored: Stored) -> Option<u64> {
    let text = Text::new(array_metadata(&stored).ok()?)?;
    let (location, layout, mut digest) = (&stored.location, &text.layout, DefaultHasher::new());
    if layout.shape[0] > limits::TEXTS || layout.objects[0] > limits::TEXT_CHUNKS {
        return None;
    }
    for object in 0..layout.objects[0] {
        let count = layout.object_extent(object).next()?.count();
        let texts =
            match Opened::new(&location.store, location.key(&layout.key(object)), Intent::default()).await.ok()? {
                Some(opened) if opened.len() <= limits::TEXT_BYTES as u64 => {
                    let bytes = opened.read(0..opened.len()).await.ok()?;
                    text.parse(&cpu::chunk::decode_unsized(text.chain, &bytes, limits::TEXT_BYTES).ok()?, count)?
                }
                None if text.fills_empty => vec![Vec::new(); count],
                _ => return None,
            };
        texts.iter().for_each(|text| text.hash(&mut digest));
    }
    Some(digest.finish())
}
