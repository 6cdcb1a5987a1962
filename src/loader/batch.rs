//! What a loader gives.

use std::sync::Arc;

use super::positions::Positions;
use crate::Tensor;

/// A tensor for each field. Index it by a field's name.
#[derive(Debug, Clone)]
pub struct Batch {
    names: Arc<[String]>,
    /// For each field, one for each device.
    fields: Vec<Vec<Tensor>>,
    samples: usize,
    positions: Option<Positions>,
}

impl Batch {
    /// For each device, `shards` has a tensor for each field.
    pub(super) fn new(
        names: Arc<[String]>,
        samples: usize,
        shards: Vec<Vec<Tensor>>,
        positions: Option<Positions>,
    ) -> Self {
        let mut fields = vec![Vec::new(); names.len()];
        for shard in shards {
            fields.iter_mut().zip(shard).for_each(|(field, tensor)| field.push(tensor));
        }
        Self { names, fields, samples, positions }
    }

    /// How many samples it has.
    pub fn samples(&self) -> usize {
        self.samples
    }

    /// The tensor of a field, if there is such a field and the batch is not split among devices.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        if let [whole] = self.shards(name)? { Some(whole) } else { None }
    }

    /// A field's tensor on each of the loader's devices, which together hold the samples in their order.
    pub fn shards(&self, name: &str) -> Option<&[Tensor]> {
        self.fields().find(|(other, _)| *other == name).map(|(_, shards)| shards)
    }

    /// Each field's name and shards, in the order that the fields were given.
    pub fn fields(&self) -> impl Iterator<Item = (&str, &[Tensor])> {
        self.names.iter().map(String::as_str).zip(self.fields.iter().map(Vec::as_slice))
    }

    /// Where the samples are from, if the loader was built with `positions`.
    pub fn positions(&self) -> Option<&Positions> {
        self.positions.as_ref()
    }

    pub(super) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.fields.iter().flatten()
    }
}

impl std::ops::Index<&str> for Batch {
    type Output = Tensor;

    /// # Panics
    ///
    /// Where [`Self::get`] gives nothing.
    fn index(&self, name: &str) -> &Tensor {
        self.get(name).unwrap_or_else(|| panic!("there is no whole field {name:?}; the fields are {:?}", self.names))
    }
}
