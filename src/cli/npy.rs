//! Writes [NumPy's file format](https://numpy.org/doc/stable/reference/generated/numpy.lib.format.html).

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use super::report;
use crate::{
    DataType,
    error::{Error, Result, bail},
};

/// A file that appears under its name only once it is whole, so that a failed read leaves what was there.
pub struct NpyFile {
    file: File,
    partial: PathBuf,
    path: PathBuf,
}

impl NpyFile {
    pub fn create(path: &Path, shape: &[u64], dtype: DataType) -> Result<Self> {
        if dtype == DataType::BFloat16 {
            bail!(InvalidArgument, "a .npy file cannot hold bfloat16; pass --dtype float32");
        }
        // A device or a pipe is written to, not replaced.
        let special = fs::metadata(path).is_ok_and(|status| !status.is_file());
        let partial = if special {
            path.to_owned()
        } else {
            path.with_added_extension(format!("{}.partial", std::process::id()))
        };
        let file = File::create(&partial).map_err(|cause| blame(path, cause))?;
        let mut npy = Self { file, partial, path: path.to_owned() };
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
        self.file.write_all(bytes).map_err(|cause| blame(&self.path, cause))
    }

    pub fn finish(self) -> Result<()> {
        fs::rename(&self.partial, &self.path).map_err(|cause| blame(&self.path, cause))
    }
}

impl Drop for NpyFile {
    fn drop(&mut self) {
        if self.partial != self.path {
            let _ = fs::remove_file(&self.partial);
        }
    }
}

fn blame(path: &Path, cause: std::io::Error) -> Error {
    Error::from(cause).at(&path.display().to_string(), "")
}
