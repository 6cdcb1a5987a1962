//! Adds the reads of one array to a request, cutting them at the borders between its stores.

use std::sync::Arc;

use super::join::Joined;
use crate::{
    DataType,
    error::{Result, error},
    fetch::{Request, Target},
    plan::{Conversion, Indices, Normalisation, Read},
};

/// An array on its way to one output of one request.
pub struct Binding<'a> {
    array: &'a Joined,
    output: usize,
    to: DataType,
    normalise: Option<Arc<Normalisation>>,
    /// The parts used so far, each with its source and its target in the request.
    bound: Vec<(usize, u32, u32)>,
}

impl<'a> Binding<'a> {
    pub(super) fn new(array: &'a Joined, output: usize, to: DataType, normalise: Option<Arc<Normalisation>>) -> Self {
        Self { array, output, to, normalise, bound: Vec::new() }
    }

    /// Adds a read whose indices are the joined array's. Its `source` and `target` are set here.
    #[inline]
    pub fn add(&mut self, request: &mut Request, read: Read) -> Result<()> {
        let Joined { axis, parts, .. } = self.array;
        if parts.len() == 1 {
            return self.add_to_part(request, 0, read);
        }
        let (least, most) = match &read.picks[*axis].indices {
            _ if read.is_empty() => return Ok(()),
            Indices::Range { start, step, len, .. } => (*start, start + (len - 1) * step),
            Indices::List(entries) => {
                entries.iter().fold((u64::MAX, 0), |(least, most), entry| (least.min(entry.0), most.max(entry.0)))
            }
        };
        let part_of = |index| parts.partition_point(|part| part.start <= index) - 1;
        for (number, part) in parts.iter().enumerate().take(part_of(most) + 1).skip(part_of(least)) {
            let mut read = read.clone();
            let pick = &mut read.picks[*axis];
            pick.indices = pick.indices.within(part.start..part.start + part.source.layout.shape[*axis]);
            if !read.is_empty() {
                self.add_to_part(request, number, read)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn add_to_part(&mut self, request: &mut Request, part: usize, read: Read) -> Result<()> {
        let (_, source, target) = match self.bound.iter().find(|bound| bound.0 == part) {
            Some(bound) => *bound,
            None => self.bind(request, part)?,
        };
        request.reads.push(Read { source, target, ..read });
        Ok(())
    }

    fn bind(&mut self, request: &mut Request, number: usize) -> Result<(usize, u32, u32)> {
        let part = &self.array.parts[number];
        if let Some(&(first, ..)) = self.bound.first() {
            self.array.check_same_meaning(first, number)?;
        }
        let (from, swap) = (part.source.layout.element.dtype, part.source.layout.codec.swap);
        let conversion =
            Conversion { from, swap, cf: part.encoding.clone(), normalise: self.normalise.clone(), to: self.to };
        conversion.check().map_err(|error| part.source.location.blame(error))?;
        request.targets.push(Target { output: self.output, conversion });
        // Bindings of one array share their source, and so share each chunk's decoding.
        let source = request.sources.iter().position(|source| source.id == part.source.id).unwrap_or_else(|| {
            request.sources.push(part.source.clone());
            request.sources.len() - 1
        });
        let bound = (number, source as u32, request.targets.len() as u32 - 1);
        self.bound.push(bound);
        Ok(bound)
    }
}

impl Joined {
    /// Refuses to mix the stored numbers of two parts that encode their values differently.
    pub fn check_same_meaning(&self, first: usize, other: usize) -> Result<()> {
        let (first, other) = (&self.parts[first], &self.parts[other]);
        if first.meaning == other.meaning {
            return Ok(());
        }
        let cause = error!(
            Metadata,
            "its encoding (scale_factor, add_offset, _FillValue or time units) differs from that of {}, so their stored \
             numbers cannot be read together; open with decode_cf=True",
            first.source.location
        );
        Err(other.source.location.blame(cause))
    }
}
