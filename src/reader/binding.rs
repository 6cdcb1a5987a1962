//! Adds the reads of one array to a request, cutting them at the borders between its stores.

use std::sync::Arc;

use super::join::Joined;
use crate::{
    DataType, Join,
    error::Result,
    fetch::{Request, Target},
    plan::{Conversion, Normalisation, Read},
};

/// The link between an array and one output of a request. It adds the request's sources and targets as reads first need
/// them.
pub struct Binding<'a> {
    array: &'a Joined,
    output: usize,
    to: DataType,
    normalise: Option<Arc<Normalisation>>,
    nan: Option<f64>,
    /// The stores that reads have used so far, in rising order.
    bound: Vec<BoundPart>,
    /// How many sources the request had before this binding added any.
    earlier_sources: Option<usize>,
}

/// One store of the array, with the indices of its source and its target in the request.
#[derive(Clone, Copy)]
struct BoundPart {
    part: usize,
    source: u32,
    target: u32,
}

impl<'a> Binding<'a> {
    pub(super) fn new(array: &'a Joined, output: usize, to: DataType, normalise: Option<Arc<Normalisation>>) -> Self {
        Self { array, output, to, normalise, nan: None, bound: Vec::new(), earlier_sources: None }
    }

    /// Replaces each NaN by this value, if there is one, after normalising.
    pub fn replacing_nan(self, nan: Option<f64>) -> Self {
        Self { nan, ..self }
    }

    /// Adds a read whose indices are the joined array's. Its `source` and `target` are set here.
    #[inline]
    pub fn add(&mut self, request: &mut Request, read: Read) -> Result<()> {
        let Joined { axis, parts, alignments, .. } = self.array;
        if parts.len() == 1 {
            return self.add_to_part(request, 0, read);
        }
        if read.is_empty() {
            return Ok(());
        }
        let part_of = |index| {
            let number = parts.partition_point(|part| part.start <= index) - 1;
            let part = &parts[number];
            (number, part.start..part.start + part.source.layout.shape[*axis])
        };
        for (number, indices) in read.axes[*axis].indices.split(part_of) {
            let mut read = read.clone();
            read.axes[*axis].indices = indices;
            for alignment in alignments {
                alignment.translate(number, &mut read.axes[alignment.axis].indices)?;
            }
            self.add_to_part(request, number, read)?;
        }
        Ok(())
    }

    #[inline]
    fn add_to_part(&mut self, request: &mut Request, part: usize, read: Read) -> Result<()> {
        let BoundPart { source, target, .. } = match self.bound.binary_search_by_key(&part, |bound| bound.part) {
            Ok(place) => self.bound[place],
            Err(place) => {
                let bound = self.bind(request, part)?;
                self.bound.insert(place, bound);
                bound
            }
        };
        let read = Read { source, target, ..read };
        // Along the fastest axis, ranges are copied with vectors, and a list one element at a time.
        let Some(ranges) = read.axes.last().and_then(|last| last.indices.as_few_ranges()) else {
            request.reads.push(read);
            return Ok(());
        };
        for range in ranges {
            let mut part = read.clone();
            part.axes[read.axes.len() - 1].indices = range;
            request.reads.push(part);
        }
        Ok(())
    }

    /// Adds the source and the target for the store with this `number` to the request.
    fn bind(&mut self, request: &mut Request, number: usize) -> Result<BoundPart> {
        let part = &self.array.parts[number];
        // The handle's attributes are the first store's, so stored numbers that mean something else would be misread.
        let reference =
            if self.array.join == Join::Exact { 0 } else { self.bound.first().map_or(number, |it| it.part) };
        if reference != number {
            self.array.check_same_meaning(reference, number)?;
        }
        let from = part.source.layout.element.dtype;
        let swap = part.source.layout.codec.swap;
        let conversion = Conversion {
            from,
            swap,
            cf: part.encoding.clone(),
            normalise: self.normalise.clone(),
            nan: self.nan,
            to: self.to,
        };
        conversion.check().map_err(|error| part.source.location.with_location(error))?;
        request.targets.push(Target { output: self.output, conversion });
        // Bindings of one array share their source, and so share each chunk's decoding.
        let earlier = &request.sources[..*self.earlier_sources.get_or_insert(request.sources.len())];
        let source = earlier.iter().position(|source| source.id == part.source.id).unwrap_or_else(|| {
            request.sources.push(part.source.clone());
            request.sources.len() - 1
        });
        Ok(BoundPart { part: number, source: source as u32, target: request.targets.len() as u32 - 1 })
    }
}
