//! A file that a command writes beside its result, such as a page or a trace.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use crate::{
    bench::enclosing_store,
    error::{Error, Result, error},
};

/// A path that has been checked before the work, so that a mistake in it costs neither time nor data.
pub struct Output(PathBuf);

impl Output {
    /// Refuses a path that would replace `input`, change a store, or replace a file of another kind than `extension`.
    pub fn new(path: &Path, extension: &str, input: Option<&Path>) -> Result<Self> {
        let output = Self(path.to_owned());
        let target =
            path.canonicalize().or_else(|_| std::path::absolute(path)).map_err(|cause| output.blame(cause.into()))?;
        let folder = target.parent().unwrap_or(&target);
        let is_other_kind = target.extension().is_none_or(|own| own != extension)
            && fs::metadata(&target).is_ok_and(|status| status.is_file() && status.len() > 0);
        let fault = match enclosing_store(folder) {
            _ if input.and_then(|input| input.canonicalize().ok()).is_some_and(|input| input == target) => {
                "it is the file that is being read".into()
            }
            Some(store) => format!("it is within the store {}", store.display()),
            _ if target.is_dir() => "it is a folder".into(),
            _ if !folder.is_dir() => "its folder does not exist".into(),
            _ if is_other_kind => format!("it exists, and is not a .{extension} file"),
            _ => return Ok(output),
        };
        Err(output.blame(error!(InvalidArgument, "it cannot be written: {fault}")))
    }

    pub fn write(&self, write: impl FnOnce(File) -> Result<()>) -> Result<()> {
        File::create(&self.0).map_err(Error::from).and_then(write).map_err(|error| self.blame(error))
    }

    fn blame(&self, error: Error) -> Error {
        error.at(&self.0.display().to_string(), "")
    }
}
