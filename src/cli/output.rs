//! Writes files for a user: values, traces and pages.
//!
//! An [`Output`] is checked before the work, so that a mistake in its path costs neither time nor data. It follows
//! links, and it never lies within a store or replaces a file of another kind.

mod draft;

use std::{
    fs::{self, File, Metadata},
    io::{self, Read},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::{FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

pub use draft::Draft;

use crate::{
    error::{Error, Result, bail, error},
    reader::{enclosing_store, is_metadata},
};

/// The most symbolic links that are followed, as in Linux.
const MOST_LINKS: usize = 40;

/// The kind of content that an output holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Content {
    /// An array in NumPy's format.
    Values,
    /// A trace in JSON.
    Trace,
    /// A report in HTML.
    Page,
}

impl Content {
    fn name(self) -> &'static str {
        match self {
            Self::Values => "the values",
            Self::Trace => "a trace",
            Self::Page => "a page",
        }
    }

    fn extension(self) -> &'static str {
        match self {
            Self::Values => "npy",
            Self::Trace => "json",
            Self::Page => "html",
        }
    }

    /// Returns whether an existing file is of this kind, judging by its name or its first bytes.
    fn is_in(self, path: &Path) -> bool {
        let starts_with = |signature: &[u8]| {
            let mut start = vec![0; signature.len()];
            File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == signature
        };
        path.extension().is_some_and(|extension| extension == self.extension())
            || match self {
                Self::Values => starts_with(b"\x93NUMPY"),
                Self::Trace => starts_with(b"{\"traceEvents\":["),
                Self::Page => false,
            }
    }
}

/// The way in which an output's bytes reach their destination.
enum Delivery {
    /// The bytes go to a temporary file, which replaces the target once it is complete.
    Replacement,
    /// The bytes go straight into a device, a pipe or an empty file, so that whoever has it open sees them.
    InPlace,
    /// The bytes go through this process's standard output, which may be appending to a file.
    StandardOutput,
}

/// A path that may be written.
pub struct Output {
    /// The path as it was given, for messages.
    name: String,
    /// The absolute path, with links followed if it is a file's.
    target: PathBuf,
    content: Content,
    delivery: Delivery,
}

impl Output {
    /// Refuses a path that cannot be written, that would change a store, or that holds something else than `content`.
    pub fn new(path: &Path, content: Content) -> Result<Self> {
        let name = path.display().to_string();
        let mut output = Self { name, target: path.to_owned(), content, delivery: Delivery::InPlace };
        output.resolve().map_err(|error| output.with_location(error))?;
        Ok(output)
    }

    fn resolve(&mut self) -> Result<()> {
        self.target = std::path::absolute(&self.target)?;
        let existing = match fs::metadata(&self.target) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => None,
            status => Some(status?),
        };
        if let Some(status) = &existing {
            let kind = status.file_type();
            if kind.is_dir() || kind.is_block_device() {
                bail!(InvalidArgument, "it is a {}", if kind.is_dir() { "folder" } else { "block device" });
            }
            if !kind.is_char_device() && status_of(io::stdout().as_fd()).is_ok_and(|other| is_same(status, &other)) {
                self.delivery = Delivery::StandardOutput;
                return Ok(());
            }
            // A file that has lost its name can still be reached through /dev/fd.
            if !kind.is_file() || status.nlink() == 0 {
                return Ok(());
            }
        }
        let resolved = follow_links(&self.target)?;
        if let Some(store) = enclosing_store(&self.target).or_else(|| enclosing_store(&resolved)) {
            bail!(InvalidArgument, "it is within the store {}", store.display());
        }
        if is_metadata(&resolved) {
            bail!(InvalidArgument, "it has the name of a store's metadata");
        }
        self.target = resolved;
        if let Some(status) = existing {
            if status.len() > 0 && !self.content.is_in(&self.target) {
                bail!(InvalidArgument, "it exists, and is not a .{} file", self.content.extension());
            }
            // A rename would pass over the file's own protection.
            if status.permissions().readonly() {
                bail!(PermissionDenied, "it is read-only");
            }
            File::options().write(true).open(&self.target)?;
            if status.len() == 0 {
                return Ok(());
            }
        }
        self.delivery = Delivery::Replacement;
        Ok(Draft::beside(&self.target).map(drop)?)
    }

    /// Refuses an output that is also the file at `other`, which messages call `role`.
    pub fn check_apart(&self, other: &Path, role: &str) -> Result<()> {
        let is_shared = match (fs::metadata(&self.target), fs::metadata(other)) {
            (Ok(own), Ok(other)) => is_same(&own, &other) && !own.file_type().is_char_device(),
            _ => std::path::absolute(other).and_then(|other| follow_links(&other)).is_ok_and(|it| it == self.target),
        };
        if is_shared { Err(self.with_location(error!(InvalidArgument, "it is {role}"))) } else { Ok(()) }
    }

    /// Returns whether the output is standard output, where nothing else may then be printed.
    pub fn is_standard_output(&self) -> bool {
        matches!(self.delivery, Delivery::StandardOutput)
    }

    /// Writes all of the content. If `write` fails, a file that was there keeps what it held.
    pub fn write(&self, write: impl FnOnce(&mut Draft) -> Result<()>) -> Result<()> {
        let mut draft = self.begin()?;
        write(&mut draft).map_err(|error| self.with_location(error))?;
        self.finish(draft)
    }

    pub(super) fn begin(&self) -> Result<Draft> {
        let draft = match self.delivery {
            Delivery::Replacement => Draft::beside(&self.target),
            Delivery::InPlace => File::create(&self.target).map(Draft::InPlace),
            Delivery::StandardOutput => io::stdout().as_fd().try_clone_to_owned().map(|own| Draft::InPlace(own.into())),
        };
        draft.map_err(|cause| self.with_location(cause.into()))
    }

    pub(super) fn finish(&self, draft: Draft) -> Result<()> {
        draft.publish(&self.target).map_err(|cause| self.with_location(cause.into()))
    }

    pub(super) fn with_location(&self, error: Error) -> Error {
        error.within(format_args!("cannot write {}", self.content.name())).at(&self.name, "")
    }
}

fn status_of(descriptor: BorrowedFd<'_>) -> io::Result<Metadata> {
    File::from(descriptor.try_clone_to_owned()?).metadata()
}

fn is_same(a: &Metadata, b: &Metadata) -> bool {
    a.dev() == b.dev() && a.ino() == b.ino()
}

/// Follows all links of an absolute path. The file need not exist, but its folder must.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MOST_LINKS {
        let (folder, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::NotFound)?;
        match fs::read_link(&path) {
            Ok(link) => path = folder.join(link),
            Err(_) => return Ok(folder.canonicalize()?.join(name)),
        }
    }
    Err(io::Error::from_raw_os_error(libc::ELOOP))
}
