//! Cuts a transfer into the portions that its tasks take.

use std::{collections::VecDeque, ops::Range};

use smallvec::SmallVec;

/// The most spans of a batch, which are all in flight at once.
const MOST_SPANS: usize = 32;

/// A run of bytes in a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FileRange {
    /// Where it starts.
    pub offset: u64,
    /// How many bytes it has.
    pub len: usize,
}

impl FileRange {
    pub(super) fn end(&self) -> u64 {
        self.offset + self.len as u64
    }
}

/// Spans that lie end to end in one part of memory.
#[derive(Debug)]
pub struct Batch {
    pub memory: Range<usize>,
    pub spans: SmallVec<[FileRange; 1]>,
}

impl Batch {
    /// Each span, with its place counted from the start of the batch.
    pub fn places(&self) -> impl Iterator<Item = (FileRange, Range<usize>)> {
        self.spans.iter().scan(0, |end, &span| {
            *end += span.len;
            Some((span, *end - span.len..*end))
        })
    }
}

/// Batches of at most `bytes`. Neighbours in the file are joined. A longer span is cut at the file's multiples of
/// `bytes`, so that its inner parts suit direct I/O wherever it starts.
pub struct Batches {
    spans: VecDeque<FileRange>,
    bytes: usize,
    done: usize,
}

impl Batches {
    pub fn new(mut spans: Vec<FileRange>, bytes: usize) -> Self {
        spans.retain(|span| span.len > 0);
        Self { spans: spans.into(), bytes, done: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }
}

impl Iterator for Batches {
    type Item = Batch;

    fn next(&mut self) -> Option<Batch> {
        let start = self.done;
        let mut spans = SmallVec::<[FileRange; 1]>::new();
        while spans.len() < MOST_SPANS
            && let Some(rest) = self.spans.front_mut()
        {
            let to_border = self.bytes - (rest.offset % self.bytes as u64) as usize;
            let len = if rest.len <= self.bytes { rest.len } else { to_border };
            if self.done - start + len > self.bytes {
                break;
            }
            match spans.last_mut() {
                Some(last) if last.end() == rest.offset => last.len += len,
                _ => spans.push(FileRange { offset: rest.offset, len }),
            }
            self.done += len;
            *rest = FileRange { offset: rest.offset + len as u64, len: rest.len - len };
            self.spans.pop_front_if(|rest| rest.len == 0);
        }
        (self.done > start).then_some(Batch { memory: start..self.done, spans })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn batches_put_each_byte_in_its_place_once(spans in vec((0..60u64, 0..40usize), 0..80), bytes in 1..2000usize) {
            let spans: Vec<FileRange> = spans.into_iter().map(|(offset, len)| FileRange { offset, len }).collect();
            let expected: Vec<u64> = spans.iter().flat_map(|span| span.offset..span.end()).collect();
            let mut placed = Vec::new();
            for batch in Batches::new(spans, bytes) {
                prop_assert!(batch.memory.len() <= bytes && batch.spans.len() <= MOST_SPANS);
                for (span, place) in batch.places() {
                    prop_assert_eq!(batch.memory.start + place.start, placed.len());
                    placed.extend(span.offset..span.end());
                }
                prop_assert_eq!(batch.memory.end, placed.len());
            }
            prop_assert_eq!(placed, expected);
        }
    }

    #[test]
    fn a_long_span_is_cut_at_multiples_of_the_batch_size() {
        let batches = Batches::new(vec![FileRange { offset: 7, len: 30 }], 10);
        assert_eq!(batches.map(|batch| batch.spans[0].offset).collect::<Vec<_>>(), [7, 10, 20, 30]);
    }
}
