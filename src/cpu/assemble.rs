//! The CPU's assembly pass, which writes decoded elements to their places in an output.
//!
//! Unshuffling, cropping, flipping, transposing and converting happen in this one pass. A row goes straight from the
//! decoded piece to the output, or, if its values must change, through a strip that fits the L1 cache.

mod reorder;
mod transpose;

use std::ops::Range;

use smallvec::SmallVec;
use transpose::{BAND, BAND_WIDTH};

use super::{
    Isa,
    convert::{Converter, STRIP, StatsEntries, Strip},
    copy,
    unshuffle::{self, Stores},
    view::{View, sized},
};
use crate::{
    error::Result,
    memory::Region,
    plan::{Axis, Conversion, Offsets, Placement},
};

/// An output this large leaves the CPU's caches before anyone reads it, so its stores bypass them.
const STREAMING_OUTPUT: usize = 16 << 20;

/// Only rows of at least this many bytes are written past the caches, since a shorter one has few whole cache lines.
const STREAMING_ROW: usize = 1024;

/// The places of short rows are prefetched this far ahead, which is about as many lines as a core can wait for at once.
const PREFETCH_BYTES: usize = 4096;

/// Short rows that run backwards are written forwards, and reversed after this many bytes, while they are in L1.
const REVERSED_BYTES: usize = 16 << 10;

/// A row of up to this many bytes that directly follows another, such as the channels of a pixel, is moved as one value.
const PIXEL_BYTES: usize = 32;

/// The scratch buffers that one thread assembles with.
pub struct AssemblyScratch {
    row: RowStrips,
    converted: Box<Strip>,
    band: Vec<u8>,
    /// This holds the band once it is transposed.
    columns: Vec<u8>,
}

/// The buffers through which one row is loaded and converted.
struct RowStrips {
    loaded: Box<Strip>,
    spare: [Box<Strip>; 2],
    entries: Vec<usize>,
}

impl Default for AssemblyScratch {
    fn default() -> Self {
        let row = RowStrips { loaded: Strip::boxed(), spare: [Strip::boxed(), Strip::boxed()], entries: Vec::new() };
        let [band, columns] = [(); 2].map(|()| vec![0; BAND * BAND_WIDTH * 16]);
        Self { row, converted: Strip::boxed(), band, columns }
    }
}

/// Writes placements to one target of a request, which is an output and the conversion on the way there.
pub struct Writer {
    isa: Isa,
    output: Region,
    /// The size of an output element in bytes.
    size: usize,
    converter: Converter,
    normalises: bool,
}

/// The indices from `start` to `start + len` along one axis of a placement.
#[derive(Clone, Copy)]
struct Row<'a> {
    axis: &'a Axis,
    start: usize,
    len: usize,
}

impl<'a> Row<'a> {
    /// Cuts the row into parts of at most `most` indices.
    fn parts(self, most: usize) -> impl Iterator<Item = Row<'a>> {
        (0..self.len).step_by(most).map(move |done| Row {
            start: self.start + done,
            len: most.min(self.len - done),
            ..self
        })
    }

    #[inline]
    fn at(&self, base: Offsets, index: usize) -> Offsets {
        base + self.axis.at(self.start + index)
    }

    #[inline]
    fn step(&self) -> Option<Offsets> {
        match self.axis {
            Axis::Strided { step, .. } => Some(*step),
            Axis::Listed(_) => None,
        }
    }
}

/// The axis that stands in for a placement of one element, which has none.
static SINGLE: Axis = Axis::Strided { len: 1, step: Offsets { source: 1, output: 1, stats: 0 } };

impl Writer {
    /// # Safety
    ///
    /// No two placements given to the writers of one region may hold the same output element, and nothing else may
    /// use the region meanwhile.
    pub unsafe fn new(isa: Isa, output: Region, conversion: &Conversion) -> Self {
        let size = conversion.to.size();
        let normalises = conversion.normalise.is_some();
        Self { isa, output, size, converter: Converter::new(isa, conversion), normalises }
    }

    /// The size of an output element in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The bytes of the output that the `decoded` bytes of a chunk go to, if the placement takes them all unchanged.
    #[inline]
    pub fn direct_range(&self, placement: &Placement, decoded: &Range<usize>) -> Option<Range<usize>> {
        if !self.converter.is_identity() || !placement.is_run() {
            return None;
        }
        let skipped = decoded.start.checked_sub(placement.base.source as usize * self.size)?;
        let start = placement.base.output as usize * self.size + skipped;
        (skipped + decoded.len() <= placement.len() * self.size).then(|| start..start + decoded.len())
    }

    /// Borrows a [`Self::direct_range`] of the output, to read or decode straight into it.
    ///
    /// # Safety
    ///
    /// Nothing else may borrow or write those bytes while the slice lives.
    #[inline]
    #[allow(clippy::mut_from_ref, reason = "the caller has these bytes alone")]
    pub unsafe fn direct_output(&self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: the caller has these bytes alone.
        unsafe { self.output.part(range.start, range.len()) }
    }

    /// Writes the elements of a placement that have these `numbers`.
    pub fn write(
        &self,
        view: &View,
        placement: &Placement,
        numbers: Range<usize>,
        assembly: &mut AssemblyScratch,
    ) -> Result<()> {
        if numbers.is_empty() {
            return Ok(());
        }
        let (fastest, slower) = placement.axes.split_last().unwrap_or((&SINGLE, &[]));
        if slower.is_empty() {
            let result = self.row(
                view,
                placement.base,
                Row { axis: fastest, start: numbers.start, len: numbers.len() },
                assembly,
            );
            self.fence();
            return result;
        }
        let runs_in_output = |axis: &Axis| matches!(axis, Axis::Strided { step: Offsets { output: 1 | -1, .. }, .. });
        let transposed = slower.iter().position(runs_in_output);
        // A box is written a plane at a time, of the fastest axis and one other.
        let other = transposed.unwrap_or(slower.len() - 1);
        let mut result = Ok(());
        placement.boxes(numbers, |ranges| {
            let row = |axis, range: &Range<usize>| Row { axis, start: range.start, len: range.len() };
            let along = row(fastest, &ranges[slower.len()]);
            let across = row(&slower[other], &ranges[other]);
            let mut planes: SmallVec<[Offsets; BAND]> = SmallVec::new();
            walk(placement.base, slower, ranges, Some(other), &mut |base| {
                if result.is_ok() && transposed.is_none() {
                    result = self.rows(view, base, along, across, assembly);
                } else if result.is_ok() {
                    planes.push(base);
                    if (planes.len() + 1) * across.len > BAND {
                        result = self.transpose(view, &planes, along, across, assembly);
                        planes.clear();
                    }
                }
            });
            if result.is_ok() && !planes.is_empty() {
                result = self.transpose(view, &planes, along, across, assembly);
            }
        });
        self.fence();
        result
    }

    /// Makes the stores that went past the caches visible to other threads.
    #[inline]
    fn fence(&self) {
        if self.output.len() >= STREAMING_OUTPUT {
            unshuffle::fence();
        }
    }

    /// The bytes of `count` consecutive output elements.
    #[inline]
    #[allow(clippy::mut_from_ref, reason = "each element is written by one placement")]
    fn place(&self, first: i64, count: usize) -> &mut [u8] {
        // SAFETY: callers ask only for elements of their placement, which `new` was promised are its alone.
        unsafe { self.output.part(first as usize * self.size, count * self.size) }
    }

    /// Writes the row `along` at each step `across`. Short rows are prefetched, since the CPU does not foresee them.
    fn rows(&self, view: &View, base: Offsets, along: Row, across: Row, assembly: &mut AssemblyScratch) -> Result<()> {
        let bytes = along.len * self.size;
        match (along.step(), across.step()) {
            (Some(step @ Offsets { output: -1, .. }), _) if bytes < STREAMING_ROW => {
                return self.reversed_rows(view, along.at(base, 0), step, along.len, across, assembly);
            }
            (Some(step @ Offsets { output: 1, .. }), Some(next))
                if bytes <= PIXEL_BYTES && (Offsets { output: next.output, ..step * along.len }) == next =>
            {
                return self.pixels(view, along.at(base, 0), step, along.len, across, assembly);
            }
            _ => {}
        }
        let short = bytes < STREAMING_ROW && along.step().is_some_and(|step| step.output == 1);
        let ahead = if short { (PREFETCH_BYTES / bytes.max(64)).min(across.len) } else { 0 };
        let prefetch = |index| {
            let first = along.at(across.at(base, index), 0).output as usize;
            copy::prefetch(self.output.as_ptr().wrapping_add(first * self.size), bytes);
        };
        (0..ahead).for_each(prefetch);
        if let (true, Some(Offsets { source: 1, .. }), Some(step)) =
            (short && self.converter.is_identity(), along.step(), across.step())
        {
            let first = along.at(across.at(base, 0), 0);
            let rows = (0..across.len).map(|index| {
                let at = first + step * index;
                let coming = first + step * (index + ahead);
                if index + ahead < across.len {
                    copy::prefetch(self.output.as_ptr().wrapping_add(coming.output as usize * self.size), bytes);
                }
                (at.source as usize, self.place(at.output, along.len))
            });
            view.copy_rows(self.isa, rows);
            return Ok(());
        }
        if let (true, Some(step @ Offsets { source: 1, .. }), Some(next)) = (short, along.step(), across.step())
            && along.len <= STRIP / 2
            && (!self.normalises || (step.stats, next.stats) == (0, 0))
        {
            return self.converted_rows(view, along.at(base, 0), along.len, across, assembly);
        }
        for index in 0..across.len {
            if short && index + ahead < across.len {
                prefetch(index + ahead);
            }
            self.row(view, across.at(base, index), along, assembly)?;
        }
        Ok(())
    }

    /// Writes a short row of `len` consecutive elements at each step `across`. The rows share their statistics, so a
    /// strip of them is converted at once.
    fn converted_rows(
        &self,
        view: &View,
        base: Offsets,
        len: usize,
        across: Row,
        assembly: &mut AssemblyScratch,
    ) -> Result<()> {
        let bytes = len * self.size;
        let entry = if self.normalises { across.at(base, 0).stats as usize } else { 0 };
        for group in across.parts(STRIP / len) {
            let elements = group.len * len;
            let loaded = &mut assembly.row.loaded.0[..elements * view.size()];
            let rows = loaded.chunks_exact_mut(len * view.size()).enumerate().map(|(index, row)| {
                let at = group.at(base, index);
                copy::prefetch(self.output.as_ptr().wrapping_add(at.output as usize * self.size), bytes);
                (at.source as usize, row)
            });
            view.copy_rows(self.isa, rows);
            let converted = &mut assembly.converted.0[..elements * self.size];
            self.converter.run(elements, loaded, converted, StatsEntries::Same(entry), &mut assembly.row.spare)?;
            for (index, row) in converted.chunks_exact(bytes).enumerate() {
                self.place(group.at(base, index).output, len).copy_from_slice(row);
            }
        }
        Ok(())
    }

    /// Writes a short row of `len` elements, whose `step` runs backwards in the output, at each step `across`.
    fn reversed_rows(
        &self,
        view: &View,
        base: Offsets,
        step: Offsets,
        len: usize,
        across: Row,
        assembly: &mut AssemblyScratch,
    ) -> Result<()> {
        let base = Offsets { output: base.output + 1 - len as i64, ..base };
        let forwards = Axis::Strided { len, step: Offsets { output: 1, ..step } };
        for group in across.parts(REVERSED_BYTES / (len * self.size)) {
            self.rows(view, base, Row { axis: &forwards, start: 0, len }, group, assembly)?;
            self.reverse_each((0..group.len).map(|index| self.place(group.at(base, index).output, len)));
        }
        Ok(())
    }

    /// Reverses the order of the elements in each row.
    #[inline]
    fn reverse_each<'a>(&self, rows: impl Iterator<Item = &'a mut [u8]>) {
        sized!(self.size, N => self.isa.vectorise(
            #[inline(always)]
            move || {
                for row in rows {
                    reorder::reverse::<N>(row);
                }
            },
        ));
    }

    /// Writes a pixel of `len` elements at each step `across`. The pixels follow one another in the chunk, so many are
    /// converted as one row.
    fn pixels(
        &self,
        view: &View,
        base: Offsets,
        step: Offsets,
        len: usize,
        across: Row,
        assembly: &mut AssemblyScratch,
    ) -> Result<()> {
        for group in across.parts(STRIP / len) {
            let elements = group.len * len;
            let joined = Axis::Strided { len: elements, step };
            let converted = &mut assembly.converted.0[..elements * self.size];
            let row = Row { axis: &joined, start: 0, len: elements };
            self.produce(view, group.at(base, 0), row, converted, &mut assembly.row)?;
            match len * self.size {
                3 => self.scatter_pixels(converted, 3, base, group),
                4 => self.scatter_pixels(converted, 4, base, group),
                6 => self.scatter_pixels(converted, 6, base, group),
                8 => self.scatter_pixels(converted, 8, base, group),
                12 => self.scatter_pixels(converted, 12, base, group),
                16 => self.scatter_pixels(converted, 16, base, group),
                bytes => self.scatter_pixels(converted, bytes, base, group),
            }
        }
        Ok(())
    }

    /// Copies a pixel of so many `bytes` to each step `across`. Where that is a constant, a copy is one or two moves.
    #[inline(always)]
    fn scatter_pixels(&self, pixels: &[u8], bytes: usize, base: Offsets, across: Row) {
        for (index, pixel) in pixels.chunks_exact(bytes).enumerate() {
            // SAFETY: as in `place`.
            unsafe { self.output.part(across.at(base, index).output as usize * self.size, bytes) }
                .copy_from_slice(pixel);
        }
    }

    /// Writes one row, which is a plain copy where nothing changes.
    #[inline]
    fn row(&self, view: &View, base: Offsets, row: Row, assembly: &mut AssemblyScratch) -> Result<()> {
        let long = self.output.len() >= STREAMING_OUTPUT && row.len * self.size >= STREAMING_ROW;
        let stores = if long { Stores::Streaming } else { Stores::Cached };
        match row.step() {
            Some(Offsets { source: 1, output: 1, .. }) if self.converter.is_identity() => {
                let first = row.at(base, 0);
                view.copy(self.isa, first.source as usize, self.place(first.output, row.len), stores);
                Ok(())
            }
            _ => self.row_by_strips(view, base, row, stores, assembly),
        }
    }

    /// Writes a row that is converted, reversed or scattered, a strip at a time.
    fn row_by_strips(
        &self,
        view: &View,
        base: Offsets,
        row: Row,
        stores: Stores,
        assembly: &mut AssemblyScratch,
    ) -> Result<()> {
        let consecutive = row.step().is_some_and(|step| step.output.abs() == 1);
        let is_reversed = row.step().is_some_and(|step| step.output == -1);
        for part in row.parts(STRIP) {
            let first = part.at(base, if is_reversed { part.len - 1 } else { 0 }).output;
            if consecutive && !is_reversed && stores == Stores::Cached {
                self.produce(view, base, part, self.place(first, part.len), &mut assembly.row)?;
                continue;
            }
            let converted = &mut assembly.converted.0[..part.len * self.size];
            self.produce(view, base, part, converted, &mut assembly.row)?;
            if is_reversed {
                self.reverse_each(std::iter::once(&mut *converted));
            }
            if consecutive {
                unshuffle::copy(self.isa, converted, self.place(first, part.len), stores);
            } else {
                sized!(self.size, N => for (index, element) in converted.as_chunks::<N>().0.iter().enumerate() {
                    self.place(part.at(base, index).output, 1)[..N].copy_from_slice(element);
                });
            }
        }
        Ok(())
    }

    /// Loads a row of at most one strip, and converts it into `output`.
    #[inline]
    fn produce(&self, view: &View, base: Offsets, row: Row, output: &mut [u8], strips: &mut RowStrips) -> Result<()> {
        let first = row.at(base, 0);
        let step = row.step();
        let load = |into: &mut [u8]| match step {
            Some(Offsets { source: 1, .. }) => view.copy(self.isa, first.source as usize, into, Stores::Cached),
            Some(Offsets { source: 0, .. }) => view.gather(|_| first.source as usize, into),
            Some(step) => view.gather(|index| (first + step * index).source as usize, into),
            None => view.gather(|index| row.at(base, index).source as usize, into),
        };
        if self.converter.is_identity() {
            load(output);
            return Ok(());
        }
        let borrowed = step.filter(|step| step.source == 1).and_then(|_| view.slice(first.source as usize, row.len));
        let input = borrowed.unwrap_or_else(|| {
            let loaded = &mut strips.loaded.0[..row.len * view.size()];
            load(loaded);
            loaded
        });
        let entries = match step {
            _ if !self.normalises => StatsEntries::Same(0),
            Some(Offsets { stats: 0, .. }) => StatsEntries::Same(first.stats as usize),
            Some(Offsets { stats: 1, .. }) => StatsEntries::From(first.stats as usize),
            _ => {
                strips.entries.clear();
                strips.entries.extend((0..row.len).map(|index| row.at(base, index).stats as usize));
                StatsEntries::Each(&strips.entries)
            }
        };
        self.converter.run(row.len, input, output, entries, &mut strips.spare)
    }
}

/// Visits each combination of `ranges` along `axes`, leaving out the axis `skipped`.
#[inline]
fn walk(
    base: Offsets,
    axes: &[Axis],
    ranges: &[Range<usize>],
    skipped: Option<usize>,
    visit: &mut impl FnMut(Offsets),
) {
    let inner = skipped.and_then(|axis| axis.checked_sub(1));
    match axes {
        [] => visit(base),
        [_, rest @ ..] if skipped == Some(0) => walk(base, rest, &ranges[1..], None, visit),
        [axis] => ranges[0].clone().for_each(|index| visit(base + axis.at(index))),
        [axis, rest @ ..] => {
            ranges[0].clone().for_each(|index| walk(base + axis.at(index), rest, &ranges[1..], inner, visit))
        }
    }
}

#[cfg(test)]
mod tests;
