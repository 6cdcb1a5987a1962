//! Finds the episodes along the sample dimension from their ends, which the caller gives or a store holds.

use std::ops::Range;

use super::{options::EpisodeEnds, sources::SampleDimension};
use crate::{
    Array, DataType,
    error::{Result, bail, error},
    reader::engine::{Engine, Settings},
    runtime::warn,
};

/// The positions of each episode, counted along the joined stores. `dims` has the sample dimension of each side.
pub fn find(ends: &EpisodeEnds, dims: &[SampleDimension]) -> Result<Vec<Range<u64>>> {
    let (dim, episodes) = match ends {
        EpisodeEnds::Given(ends) => (&dims[0], from_given(ends, &dims[0])?),
        EpisodeEnds::Name(name) => {
            let in_its_side = dims.iter().find_map(|dim| Some((dim, dim.array.within_side(name)?)));
            let (dim, path) = in_its_side.unwrap_or((&dims[0], name));
            (dim, read_stored(path.trim_matches('/'), dim)?)
        }
    };
    let unused = dim.length() - episodes.iter().map(|episode| episode.end - episode.start).sum::<u64>();
    if unused > 0 {
        warn(format!(
            "{unused} of {} positions lie after the last episode of their store, and give no sample; `episodes` lists \
             the exclusive end of each episode",
            dim.length()
        ));
    }
    Ok(episodes)
}

/// The episodes of ends that the caller lists. For several stores the list is counted along all of them if it ends
/// where they do. Otherwise it serves each store if it fits them all, and else holds one store's ends after another's.
fn from_given(mut ends: &[i64], dim: &SampleDimension) -> Result<Vec<Range<u64>>> {
    let stores: Vec<_> = dim.stores().filter(|store| !store.is_empty()).collect();
    if stores.len() <= 1 || ends.last() == Some(&(dim.length() as i64)) {
        return within(ends, 0..dim.length());
    }
    if let Ok(each) = stores.iter().map(|store| within(ends, store.clone())).collect::<Result<Vec<_>>>() {
        return Ok(each.concat());
    }
    let mut episodes = Vec::new();
    for (number, store) in stores.iter().enumerate() {
        let length = (store.end - store.start) as i64;
        let last = ends.iter().position(|&end| end >= length).filter(|_| number + 1 < stores.len());
        let (own, rest) = ends.split_at(last.map_or(ends.len(), |last| last + 1));
        episodes.extend(within(own, store.clone()).map_err(|error| error.within(format_args!("store {number}")))?);
        ends = rest;
    }
    Ok(episodes)
}

/// Reads the array of ends at `path` in each store.
fn read_stored(path: &str, dim: &SampleDimension) -> Result<Vec<Range<u64>>> {
    let data = &dim.array.array;
    let engine = Engine::new(Settings { decode_cf: false, ..data.engine.settings.for_coordinates() })?;
    let copies = data.beside(path, &engine)?;
    if copies.is_empty() {
        // The group's own error lists the names that it has.
        let listed = dim.array.group.as_ref().and_then(|group| group.array(path).err());
        let absent = || data.with_location(error!(UnknownName, "there is no array {path:?} beside it"));
        return Err(listed.unwrap_or_else(absent).within("episodes"));
    }
    let mut reads = Vec::new();
    for ((store, copy), part) in dim.stores().zip(copies).zip(&data.joined.parts) {
        let lacking = || error!(Metadata, "its store lacks {path:?}, which holds the episodes of the first store");
        let array: Array = copy.ok_or_else(|| part.source.location.with_location(lacking()))?;
        let &[count] = array.shape() else {
            let cause = error!(InvalidArgument, "episodes must be a vector, not of shape {:?}", array.shape());
            return Err(array.with_location(cause));
        };
        if !array.dtype().is_integer() || count > store.end - store.start {
            return Err(array.with_location(error!(
                InvalidArgument,
                "episodes must hold integers, and at most one for each of {} positions, but it has {count} of {}",
                store.end - store.start,
                array.dtype()
            )));
        }
        reads.push((array.select(..).dtype(DataType::Int64).submit()?, store, array));
    }
    let mut episodes = Vec::new();
    for (read, store, array) in reads {
        episodes.extend(within(read.result()?.as_slice()?, store).map_err(|error| array.with_location(error))?);
    }
    Ok(episodes)
}

/// The episodes of one store, whose `ends` count from its start.
fn within(ends: &[i64], store: Range<u64>) -> Result<Vec<Range<u64>>> {
    let length = store.end - store.start;
    if ends.is_empty() && length > 0 {
        bail!(InvalidArgument, "episodes holds no end for {length} positions");
    }
    let mut episodes = Vec::new();
    let mut start = 0;
    for (number, &end) in ends.iter().enumerate() {
        if end <= start {
            bail!(
                InvalidArgument,
                "episodes must hold the exclusive end of each episode, rising, but episode {number} begins at {start} \
                 and ends at {end}"
            );
        }
        if end as u64 > length {
            bail!(InvalidArgument, "episodes ends episode {number} at {end}, but there are only {length} positions");
        }
        episodes.push(store.start + start as u64..store.start + end as u64);
        start = end;
    }
    Ok(episodes)
}
