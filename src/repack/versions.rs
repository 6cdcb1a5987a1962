//! Identifies the content of a source array without reading it, so that a run which resumes can trust earlier work.

use futures_util::{StreamExt, TryStreamExt, future, stream};
use xxhash_rust::xxh64::Xxh64;

use super::grid::elements;
use crate::{
    Array,
    error::Result,
    io::{FirstRead, OpenHint, Opened, location::Location},
    runtime::interrupted,
};

/// The number of objects that one job opens.
const OBJECTS_A_JOB: u64 = 4096;

/// The number of objects that are being opened at once.
const OBJECTS_AT_ONCE: usize = 64;

/// Opens each stored object of an array, and returns a digest of their validators, or `None` if one has none.
///
/// An object's `Version` would not do, since it tells contents apart only within one opening of the store.
pub fn read_versions(array: &Array) -> Result<Option<u64>> {
    let mut digest = Xxh64::new(0);
    for part in &array.joined.parts {
        digest.update(part.source.location.to_string().as_bytes());
        let count = elements(&part.source.layout.objects);
        for first in (0..count).step_by(OBJECTS_A_JOB as usize) {
            interrupted()?;
            let source = part.source.clone();
            let objects = first..count.min(first + OBJECTS_A_JOB);
            let validators = stream::iter(objects.clone()).map(move |object| {
                let keys = [Some(source.layout.key(object)), source.layout.second_key(object)];
                read_validator(source.location.clone(), keys)
            });
            let known = validators.buffered(OBJECTS_AT_ONCE).try_take_while(|it| future::ok(it.is_some()));
            let known: Vec<_> = array.engine.wait(known.try_collect())?;
            if known.len() < objects.count() {
                return Ok(None);
            }
            known.iter().flatten().for_each(|validator| digest.update(format!("{validator}\0").as_bytes()));
        }
    }
    Ok(Some(digest.digest()))
}

/// Opens the object under the first of `keys` that has one, and returns its length and validator.
async fn read_validator(location: Location, keys: [Option<String>; 2]) -> Result<Option<String>> {
    let hint = OpenHint { first: FirstRead::Nothing, ..OpenHint::default() };
    for key in keys.into_iter().flatten() {
        if let Some(opened) = Opened::new(&location.store, location.key(&key), hint).await? {
            return Ok(opened.validator().map(|validator| format!("{} {validator}", opened.len())));
        }
    }
    Ok(Some("absent".into()))
}
