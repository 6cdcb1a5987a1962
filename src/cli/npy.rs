//! Writes [NumPy's file format](https://numpy.org/doc/stable/reference/generated/numpy.lib.format.html).

use std::io::Write;

use super::{
    output::{Draft, Output},
    report,
};
use crate::{
    DataType,
    error::{Result, bail},
};

/// An array that is being written. Until it is finished, an older file at that path keeps its contents.
pub struct NpyFile<'a> {
    output: &'a Output,
    draft: Draft,
}

impl<'a> NpyFile<'a> {
    pub fn create(output: &'a Output, shape: &[u64], dtype: DataType) -> Result<Self> {
        if dtype == DataType::BFloat16 {
            bail!(InvalidArgument, "a .npy file cannot hold bfloat16; pass --dtype float32");
        }
        let mut npy = Self { output, draft: output.begin()? };
        let fields =
            format!("{{'descr': '{}', 'fortran_order': False, 'shape': {}}}", dtype.typestr(), report::shape(shape));
        // Ten bytes come before the text, and the data starts at a multiple of 64.
        let width = (10 + fields.len() + 1).next_multiple_of(64) - 10;
        npy.write(
            &[b"\x93NUMPY\x01\x00", &(width as u16).to_le_bytes()[..], format!("{fields:<0$}\n", width - 1).as_bytes()]
                .concat(),
        )?;
        Ok(npy)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.draft.write_all(bytes).map_err(|cause| self.output.with_location(cause.into()))
    }

    pub fn finish(self) -> Result<()> {
        self.output.finish(self.draft)
    }
}
