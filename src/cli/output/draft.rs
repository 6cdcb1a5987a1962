//! Holds an output while it is being written, and replaces an older file with it without widening who may read that.

use std::{
    fs::{File, Permissions},
    io::{self, Seek, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::Path,
};

use tempfile::NamedTempFile;

/// The file that an output's bytes are written to.
pub enum Draft {
    /// A hidden file, which is removed unless it is published.
    Temporary(NamedTempFile),
    /// The output's own file, which is written in place.
    InPlace(File),
}

impl Draft {
    /// Creates a temporary file in the folder of `target`. It is private if it will replace a file, and otherwise has
    /// the permissions that the umask allows.
    pub(super) fn beside(target: &Path) -> io::Result<Self> {
        let mode = if target.exists() { 0o600 } else { 0o666 };
        let mut builder = tempfile::Builder::new();
        builder.prefix(".zarrdirect-").suffix(".partial").permissions(Permissions::from_mode(mode));
        builder.tempfile_in(target.parent().unwrap_or(target)).map(Self::Temporary)
    }

    /// Moves the bytes to `target`. It renames the draft if that can keep the older file's owner and permissions, and
    /// otherwise copies into that file.
    pub(super) fn publish(self, target: &Path) -> io::Result<()> {
        let Self::Temporary(mut temporary) = self else { return Ok(()) };
        let Ok(older) = File::options().write(true).open(target) else {
            return Ok(temporary.persist(target).map(drop)?);
        };
        // A network file system may report a full disk only now, while the older file is still whole.
        temporary.as_file().sync_data()?;
        if copy_rights(&older, temporary.as_file()).is_ok() {
            match temporary.persist(target) {
                Ok(_) => return Ok(()),
                // A file that is mounted by itself, as containers do, cannot be renamed over.
                Err(refusal) => temporary = refusal.file,
            }
        }
        temporary.rewind()?;
        io::copy(temporary.as_file_mut(), &mut File::create(target)?).map(drop)
    }

    fn file(&mut self) -> &mut File {
        match self {
            Self::Temporary(temporary) => temporary.as_file_mut(),
            Self::InPlace(file) => file,
        }
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file().flush()
    }
}

/// Gives `to` the owner, group and mode of `from`. It fails if either file has an access control list, which would not
/// be copied.
fn copy_rights(from: &File, to: &File) -> io::Result<()> {
    if has_access_list(from) || has_access_list(to) {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let status = from.metadata()?;
    fchown(to, Some(status.uid()), Some(status.gid()))?;
    to.set_permissions(status.permissions())
}

fn has_access_list(file: &File) -> bool {
    rustix::fs::fgetxattr_query(file, c"system.posix_acl_access").is_ok_and(|size| size > 0)
}
