//! Compares the values of the same array in several stores.

use std::{fmt::Display, ops::Range, sync::Arc};

use super::{
    Binding,
    engine::{Engine, Settings},
    hierarchy::{NODES_AT_ONCE, StoredNode},
    join::{Joined, array_metadata},
    label::Label,
    surroundings::in_each,
    texts, units,
};
use crate::{
    DataType, Device, ErrorKind, Tensor,
    error::{Error, Result, bail, error},
    fetch::Request,
    limits,
    plan::{AxisSelection, Indices, Read},
    runtime::JobHandle,
    zarr::{cf, metadata::ArrayMetadata},
};

/// Numbers are compared in blocks of at most this many, so that a large grid takes little memory.
const BLOCK_ELEMENTS: u64 = 1 << 20;

/// An error shows this many entries of a list.
const ENTRIES_SHOWN: usize = 12;

/// A difference between the arrays of two stores.
#[derive(Debug, Clone)]
pub struct Difference {
    /// The index of the store that differs, and that of the store which it was compared with.
    store: usize,
    reference: usize,
    /// The description of what each of the two stores has.
    own: String,
    expected: String,
}

impl Difference {
    /// Finds the first store whose value disagrees with the first value. A store whose value is `None` is passed over.
    pub fn among<T>(
        values: impl IntoIterator<Item = Option<T>>,
        agree: impl Fn(&T, &T) -> bool,
        describe: impl Fn(&T, &T) -> [String; 2],
    ) -> Option<Self> {
        let mut values = values.into_iter().enumerate().filter_map(|(store, value)| Some((store, value?)));
        let (reference, expected) = values.next()?;
        let (store, own) = values.find(|(_, own)| !agree(own, &expected))?;
        let [own, expected] = describe(&own, &expected);
        Some(Self { store, reference, own, expected })
    }

    /// Finds the first store that has something which store 0 lacks, or the reverse.
    pub fn of_presence(present: impl IntoIterator<Item = bool>) -> Option<Self> {
        let describe = |present: &bool| if *present { "present" } else { "absent" }.to_owned();
        Self::among(present.into_iter().map(Some), bool::eq, |own, expected| [own, expected].map(describe))
    }

    /// Returns the error for this difference among `nodes`. The `subject` names the thing that differs.
    pub fn error(&self, nodes: &[StoredNode], subject: impl Display) -> Error {
        let Self { store, reference, own, expected } = self;
        nodes[*store].location.with_location(error!(
            Metadata,
            "{subject} differs from that of {}: it is {own}, and that one is {expected}; join=\"override\" takes the \
             first store's for all",
            nodes[*reference].location
        ))
    }
}

/// Describes two lists that differ, in full if they are short and otherwise from their first difference on.
pub fn describe_lists<T: PartialEq + Display>(own: &[T], expected: &[T]) -> [String; 2] {
    let same = own.iter().zip(expected).take_while(|(own, expected)| own == expected).count();
    let start = if own.len().max(expected.len()) > ENTRIES_SHOWN { same } else { 0 };
    [own, expected].map(|list| excerpt(list, start, start))
}

/// Describes a list from its entry `start` on, which lies at `position` in the whole array.
fn excerpt(list: &[impl Display], start: usize, position: impl std::fmt::Debug) -> String {
    let shown: Vec<String> = list.iter().skip(start).take(ENTRIES_SHOWN).map(ToString::to_string).collect();
    let more = if list.len() > start + ENTRIES_SHOWN { ", ..." } else { "" };
    let place =
        if list.len() > ENTRIES_SHOWN || start > 0 { format!(" from position {position:?} on") } else { String::new() };
    format!("[{}{more}]{place}", shown.join(", "))
}

/// Finds the first array whose stated units differ from the others'. Units of time may differ, since decoding unifies
/// them.
pub fn units_difference(arrays: &[StoredNode]) -> Option<Difference> {
    let stated = |array| Some((units::stated(array)?, units::are_of_time(array)));
    Difference::among(
        arrays.iter().map(|array| array.array().and_then(stated)),
        |own, expected| (own.1 && expected.1) || units::are_same(own.0, expected.0),
        |own, expected| [own, expected].map(|(units, _)| format!("in {units:?}")),
    )
}

/// Finds the first array whose shape, dimensions or units differ from the others'.
pub fn metadata_difference(arrays: &[StoredNode]) -> Result<Option<Difference>> {
    let metadata = arrays.iter().map(array_metadata).collect::<Result<Vec<_>>>()?;
    let shapes = Difference::among(metadata.iter().map(|array| Some(&array.shape)), PartialEq::eq, |own, expected| {
        [own, expected].map(|shape| format!("of shape {shape:?}"))
    });
    // A coordinate of one dimension is found by its name, and so cannot be transposed.
    let names =
        |array: &ArrayMetadata| array.dimensions.iter().cloned().collect::<Option<Vec<_>>>().filter(|it| it.len() > 1);
    let dimensions = Difference::among(metadata.iter().copied().map(names), PartialEq::eq, |own, expected| {
        [own, expected].map(|names| format!("along {names:?}"))
    });
    Ok(shapes.or(dimensions).or_else(|| units_difference(arrays)))
}

/// Reads the arrays, and finds the first whose values differ from those of array 0. Arrays that cannot be compared
/// are an error.
pub fn read_difference(engine: &Engine, arrays: &[StoredNode]) -> Result<Option<Difference>> {
    if let Some(difference) = metadata_difference(arrays)? {
        return Ok(Some(difference));
    }
    match NumericArrays::comparable(engine, arrays) {
        Err(error) if error.kind() == ErrorKind::Unsupported => undecoded_difference(engine, arrays),
        numbers => numbers?.difference(),
    }
}

/// Reads a one-dimensional array of numbers or of text, unless it cannot be decoded.
pub fn read_labels(engine: &Engine, array: &StoredNode) -> Result<Option<Vec<Label>>> {
    let numbers = match NumericArrays::new(engine, std::slice::from_ref(array), true) {
        Err(error) if error.kind() == ErrorKind::Unsupported => return engine.wait(texts::read_texts(array.clone())),
        numbers => numbers?,
    };
    let whole: Vec<_> = numbers.arrays[0].metadata.shape.iter().map(|&length| 0..length).collect();
    let values = numbers.start_read(0, &whole, DataType::Float64)?.wait()?;
    Ok(Some(values[0].as_slice::<f64>()?.iter().copied().map(Label::Number).collect()))
}

/// The same array of numbers in several stores, opened for reading on the host.
pub struct NumericArrays {
    engine: Arc<Engine>,
    arrays: Vec<Joined>,
}

impl NumericArrays {
    pub fn new(engine: &Engine, arrays: &[StoredNode], decode_cf: bool) -> Result<Self> {
        let engine = Engine::new(Settings { decode_cf, cache: 0, ..engine.settings.for_coordinates() })?;
        let arrays = arrays.iter().map(|array| Joined::alone(&engine, array, Arc::default())).collect::<Result<_>>()?;
        Ok(Self { engine, arrays })
    }

    /// Opens the arrays undecoded if their stored numbers mean the same, which works for any calendar, and else
    /// decoded.
    fn comparable(engine: &Engine, arrays: &[StoredNode]) -> Result<Self> {
        let stored = Self::new(engine, arrays, false)?;
        let first = &stored.arrays[0];
        let means_the_same = |other: &Joined| {
            other.parts[0].meaning == first.parts[0].meaning
                && (other.dtype == first.dtype || !(other.dtype.is_time() || first.dtype.is_time()))
        };
        if stored.arrays.iter().all(means_the_same) { Ok(stored) } else { Self::new(engine, arrays, true) }
    }

    /// Returns the metadata of each array, and the type that it is read as.
    pub fn described(&self) -> impl Iterator<Item = (&ArrayMetadata, DataType)> {
        self.arrays.iter().map(|array| (&array.metadata, array.dtype))
    }

    /// Reads all of each array, as the widest type of its kind.
    pub fn read_whole(&self) -> Result<Vec<Tensor>> {
        let start = |(store, array): (usize, &Joined)| {
            let whole: Vec<_> = array.metadata.shape.iter().map(|&length| 0..length).collect();
            let dtype = match array.dtype {
                DataType::UInt64 => DataType::UInt64,
                dtype if dtype.is_float() => DataType::Float64,
                _ => DataType::Int64,
            };
            self.start_read(store, &whole, dtype)
        };
        let reads = self.arrays.iter().enumerate().map(start).collect::<Result<Vec<_>>>()?;
        reads.into_iter().map(|read| Ok(read.wait()?.swap_remove(0))).collect()
    }

    fn start_read(&self, store: usize, block: &[Range<u64>], dtype: DataType) -> Result<JobHandle<Vec<Tensor>>> {
        let mut request = Request::default();
        let shape: Vec<u64> = block.iter().map(|range| range.end - range.start).collect();
        let axes =
            block.iter().zip(&shape).map(|(range, &length)| AxisSelection::new(Indices::range(range.start, length, 1)));
        Binding::new(&self.arrays[store], 0, dtype, None).add(&mut request, Read::dense(axes.collect(), 0))?;
        request.outputs.push(self.engine.allocate(Device::Cpu, shape, dtype)?);
        // SAFETY: the request is one dense read into a new tensor.
        Ok(unsafe { self.engine.start(request, false) })
    }

    fn difference(&self) -> Result<Option<Difference>> {
        let first = &self.arrays[0];
        if first.parts[0].source.layout.bytes() > limits::COMPARED_BYTES {
            bail!(Limit, "it is past the limit of {} GiB for that", limits::COMPARED_BYTES >> 30);
        }
        let dtypes = self.arrays.iter().map(|array| array.dtype);
        let dtype = match dtypes.clone().find(|dtype| dtype.is_complex()) {
            Some(_) => DataType::Complex128,
            None if dtypes.clone().any(DataType::is_float) => DataType::Float64,
            None => DataType::Int64,
        };
        let others: Vec<usize> = (1..self.arrays.len()).collect();
        for block in blocks(&first.metadata.shape, &first.parts[0].source.layout.chunk_shape()) {
            let expected = self.start_read(0, &block, dtype)?.wait()?.swap_remove(0);
            for stores in others.chunks(NODES_AT_ONCE) {
                let reads = stores.iter().map(|&store| self.start_read(store, &block, dtype));
                for (&store, read) in stores.iter().zip(reads.collect::<Result<Vec<_>>>()?) {
                    // One store may hold in 32 bits what another holds in 64.
                    let in_float32 =
                        (first.dtype == DataType::Float32) != (self.arrays[store].dtype == DataType::Float32);
                    if let Some([own, expected]) = block_difference(&read.wait()?[0], &expected, &block, in_float32)? {
                        return Ok(Some(Difference { store, reference: 0, own, expected }));
                    }
                }
            }
        }
        Ok(None)
    }
}

/// Cuts an array into boxes of at most [`BLOCK_ELEMENTS`], which hold whole chunks where those are small enough.
fn blocks(shape: &[u64], chunks: &[u64]) -> impl Iterator<Item = Vec<Range<u64>>> {
    let mut lengths: Vec<u64> = shape.iter().map(|&length| length.max(1)).collect();
    while lengths.iter().fold(1, |elements: u64, &length| elements.saturating_mul(length)) > BLOCK_ELEMENTS {
        if let Some((length, &chunk)) = lengths.iter_mut().zip(chunks).find(|(length, chunk)| **length > **chunk) {
            *length = (length.div_ceil(chunk) / 2) * chunk;
        } else if let Some(length) = lengths.iter_mut().find(|length| **length > 1) {
            *length = length.div_ceil(2);
        }
    }
    let counts: Vec<u64> = shape.iter().zip(&lengths).map(|(whole, &length)| whole.div_ceil(length)).collect();
    (0..counts.iter().product()).map(move |number| {
        let starts = unravel(number, &counts).into_iter().zip(&lengths).map(|(cell, length)| cell * length);
        starts.zip(&lengths).zip(shape).map(|((start, length), &whole)| start..whole.min(start + length)).collect()
    })
}

/// Returns the index along each axis of the element that is this `number` in C order.
fn unravel(mut number: u64, shape: &[u64]) -> Vec<u64> {
    let mut index = vec![0; shape.len()];
    for (place, &length) in index.iter_mut().zip(shape).rev() {
        *place = number % length;
        number /= length;
    }
    index
}

/// Describes both blocks, if they differ. With `in_float32`, floats are compared in single precision.
fn block_difference(
    own: &Tensor,
    expected: &Tensor,
    block: &[Range<u64>],
    in_float32: bool,
) -> Result<Option<[String; 2]>> {
    fn describe<T: Display>(
        lists: [&[T]; 2],
        at: Option<usize>,
        shape: &[u64],
        block: &[Range<u64>],
    ) -> Option<[String; 2]> {
        let start = at.map(|at| if lists[0].len() > ENTRIES_SHOWN { at } else { 0 })?;
        // A complex element takes two entries of a list.
        let element = start as u64 / (lists[0].len() as u64 / shape.iter().product::<u64>());
        let index: Vec<u64> =
            unravel(element, shape).iter().zip(block).map(|(index, range)| range.start + index).collect();
        Some(lists.map(|list| excerpt(list, start, &index)))
    }
    if own.as_bytes()? == expected.as_bytes()? {
        return Ok(None);
    }
    if own.dtype() == DataType::Int64 {
        let lists = [own.as_slice::<i64>()?, expected.as_slice()?];
        return Ok(describe(lists, lists[0].iter().zip(lists[1]).position(|(a, b)| a != b), own.shape(), block));
    }
    let same = |a: f64, b: f64| a == b || (in_float32 && a as f32 == b as f32) || (a.is_nan() && b.is_nan());
    let lists = [own.as_slice::<f64>()?, expected.as_slice()?];
    Ok(describe(lists, lists[0].iter().zip(lists[1]).position(|(&a, &b)| !same(a, b)), own.shape(), block))
}

/// Compares arrays of text by their texts, and any others that no tensor can hold by their stored bytes.
fn undecoded_difference(engine: &Engine, arrays: &[StoredNode]) -> Result<Option<Difference>> {
    let expected = engine.wait(texts::read_texts(arrays[0].clone()))?;
    let mut undecoded = vec![arrays[0].clone()];
    for (number, some) in arrays[1..].chunks(NODES_AT_ONCE).enumerate() {
        for (place, own) in in_each(engine, some, texts::read_texts)?.into_iter().enumerate() {
            match own.as_ref().zip(expected.as_ref()) {
                Some((own, expected)) if own == expected => {}
                Some((own, expected)) => {
                    let [own, expected] = describe_lists(own, expected);
                    return Ok(Some(Difference {
                        store: 1 + number * NODES_AT_ONCE + place,
                        reference: 0,
                        own,
                        expected,
                    }));
                }
                None => undecoded.push(some[place].clone()),
            }
        }
    }
    if undecoded.len() == 1 {
        return Ok(None);
    }
    let digests = in_each(engine, &undecoded, texts::digest_stored)?;
    let first = array_metadata(&arrays[0])?;
    for (other, digest) in undecoded.iter().zip(&digests) {
        let metadata = array_metadata(other)?;
        let mut encoding = cf::ATTRIBUTES.into_iter().chain(["calendar"]);
        if *digest != digests[0]
            || metadata.document != first.document
            || encoding.any(|name| metadata.attributes.get(name) != first.attributes.get(name))
        {
            let cause = error!(Metadata, "it cannot be decoded, and is not stored as {} is", arrays[0].location);
            return Err(other.location.with_location(cause));
        }
    }
    Ok(None)
}

/// Adds to an error that `subject` could not be compared, and how to skip the comparison.
pub fn not_comparable(error: Error, subject: impl Display) -> Error {
    error.within(format_args!("{subject} cannot be compared between the stores (join=\"override\" skips that)"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_bounded_and_cover_the_array_once() {
        let cases: [(&[u64], &[u64]); 5] = [
            (&[], &[]),
            (&[0, 5], &[1, 5]),
            (&[3, 3000, 1001], &[1, 700, 1001]),
            (&[5_000_001], &[5_000_001]),
            (&[9, 1 << 21], &[4, 7]),
        ];
        for (shape, chunks) in cases {
            let sizes: Vec<u64> = blocks(shape, chunks)
                .map(|block| block.iter().map(|range| range.end - range.start).product())
                .collect();
            assert!(sizes.iter().all(|&size| size <= BLOCK_ELEMENTS));
            assert_eq!(sizes.iter().sum::<u64>(), shape.iter().product::<u64>());
        }
    }
}
