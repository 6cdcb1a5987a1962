//! The tensors that tell where the samples of a batch are from.

use super::{sample::Sample, samples::Windows};
use crate::{DataType, Tensor, error::Result};

/// Where the samples of a batch are from. These tensors are in host memory.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Positions {
    /// Each sample's position along the sample dimension, or the number of its source, as `Int64`.
    pub index: Tensor,
    /// For each sample, where its box begins along each cropped dimension before any flip or turn, as `Int64`.
    pub origin: Tensor,
    /// Whether each sample only repeats another to keep the ranks in step, as `Bool`.
    pub padding: Tensor,
    /// The number of each sample's episode among [`Loader::episodes`](super::Loader::episodes), as `Int64`, if the
    /// loader has episodes.
    pub episode: Option<Tensor>,
    /// A `Bool` mask for each field, in the order of the fields, if the loader has episode padding. It has a row for
    /// each sample and a column for each of the field's offsets, and is false where a step repeats the nearest one of
    /// its episode. The mask of a field without offsets is a vector.
    pub inside: Vec<Tensor>,
}

/// What a loader needs to make the [`Positions`] of its batches.
pub struct PositionRules {
    pub windows: Windows,
    /// The offsets of each field, if it has any.
    pub field_offsets: Vec<Option<Vec<i64>>>,
}

impl PositionRules {
    /// The positions of a batch of these samples.
    pub fn of(&self, samples: &[Sample]) -> Result<Positions> {
        let count = samples.len() as u64;
        let cropped = samples.first().map_or(0, |sample| sample.origin.len() as u64);
        let integers =
            |values: Vec<i64>, shape| Tensor::from_bytes(bytemuck::cast_slice(&values), shape, DataType::Int64);
        let flags = |values: Vec<u8>, shape| Tensor::from_bytes(&values, shape, DataType::Bool);
        let episodes = samples.iter().map(|sample| self.windows.episode_at(sample.position).0 as i64);
        let mask = |offsets: &Option<Vec<i64>>| {
            let row = |sample: &Sample| {
                let position = sample.position;
                let episode = self.windows.episode_at(position).1;
                let offsets = offsets.as_deref().unwrap_or(&[0]).iter();
                offsets.map(move |&offset| u8::from(self.windows.is_inside(position, &episode, offset)))
            };
            let shape = [count].into_iter().chain(offsets.as_ref().map(|offsets| offsets.len() as u64)).collect();
            flags(samples.iter().flat_map(row).collect(), shape)
        };
        let masked = self.field_offsets.iter().filter(|_| self.windows.episode_padding.is_some());
        Ok(Positions {
            index: integers(samples.iter().map(|sample| sample.position as i64).collect(), vec![count])?,
            origin: integers(
                samples.iter().flat_map(|sample| &sample.origin).copied().collect(),
                vec![count, cropped],
            )?,
            padding: flags(samples.iter().map(|sample| sample.padding.into()).collect(), vec![count])?,
            episode: self.windows.episodes.as_ref().map(|_| integers(episodes.collect(), vec![count])).transpose()?,
            inside: masked.map(mask).collect::<Result<_>>()?,
        })
    }
}
