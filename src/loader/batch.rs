//! A batch, as a loader gives it to its caller.

use std::sync::Arc;

use super::positions::Positions;
use crate::Tensor;

/// A batch of samples, with a tensor for each field. Index it by a field's name.
///
/// A loader with several devices splits each tensor among them: see [`Self::shards`].
#[derive(Debug, Clone)]
pub struct Batch {
    names: Arc<[String]>,
    /// For each field, its tensor on each device.
    fields: Vec<Vec<Tensor>>,
    /// For each field, its matrix on each device if it is sparse. The list is empty if no field is.
    matrices: Vec<Vec<Csr>>,
    samples: usize,
    positions: Option<Positions>,
}

/// A sparse matrix in CSR form, with a row for each sample. The columns of each row rise, and none is repeated.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Csr {
    /// The stored values, row after row.
    pub data: Tensor,
    /// The column of each value, as `Int32`.
    pub indices: Tensor,
    /// Where each row begins among the values, and then where the last one ends, as `Int32`.
    pub indptr: Tensor,
    /// The numbers of rows and of columns.
    pub shape: [u64; 2],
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
        Self { names, fields, matrices: Vec::new(), samples, positions }
    }

    /// Adds the sparse fields. For each device, `shards` has the number and the matrix of each.
    pub(super) fn with_matrices(mut self, shards: impl IntoIterator<Item = Vec<(usize, Csr)>>) -> Self {
        for (shard, matrices) in shards.into_iter().enumerate() {
            self.matrices.resize(self.fields.len(), Vec::new());
            for (field, matrix) in matrices {
                self.fields[field][shard] = matrix.data.clone();
                self.matrices[field].push(matrix);
            }
        }
        self
    }

    /// The matrix of a [sparse](crate::Field::sparse) field on each of the loader's devices. Such a field's tensor holds
    /// only the stored values.
    pub fn csr(&self, name: &str) -> Option<&[Csr]> {
        let matrices = self.matrices.get(self.names.iter().position(|own| own == name)?)?;
        (!matrices.is_empty()).then_some(matrices)
    }

    /// How many samples the batch has.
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
        self.fields.iter().flatten().chain(self.matrices.iter().flatten().flat_map(|it| [&it.indices, &it.indptr]))
    }
}

impl std::ops::Index<&str> for Batch {
    type Output = Tensor;

    /// # Panics
    ///
    /// It panics where [`Self::get`] gives `None`.
    fn index(&self, name: &str) -> &Tensor {
        self.get(name).unwrap_or_else(|| panic!("there is no whole field {name:?}; the fields are {:?}", self.names))
    }
}
