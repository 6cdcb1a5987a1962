//! The options that several layers share, such as the device and the I/O back end, and their spellings as text.

use std::{fmt, str::FromStr};

use bytesize::ByteSize;

use crate::error::{Error, Result, bail, error};

/// The device that holds a tensor, or that a read should deliver to.
///
/// ```
/// use zarrdirect::Device;
///
/// assert_eq!("cuda:1".parse::<Device>()?, Device::Cuda(1));
/// # Ok::<(), zarrdirect::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Default)]
#[non_exhaustive]
pub enum Device {
    /// The only visible GPU, or else the GPU of this process's local rank, or else the CPU. A tensor never reports this
    /// value.
    #[default]
    Auto,
    /// Ordinary host memory.
    Cpu,
    /// Page-locked host memory, which a GPU copies from asynchronously.
    Pinned,
    /// The memory of the GPU of this CUDA ordinal.
    Cuda(u32),
    /// The GPU that is current on the thread that starts the read or makes the loader, like `"cuda"` in PyTorch. A
    /// tensor never reports this value.
    CurrentCuda,
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Pinned => f.write_str("pinned"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::CurrentCuda => f.write_str("cuda"),
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match (text, text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok())) {
            ("auto", _) => Ok(Self::Auto),
            ("cpu", _) => Ok(Self::Cpu),
            ("pinned", _) => Ok(Self::Pinned),
            ("cuda", _) => Ok(Self::CurrentCuda),
            (_, Some(ordinal)) => Ok(Self::Cuda(ordinal)),
            _ => bail!(InvalidArgument, r#"device must be "auto", "cpu", "pinned", "cuda" or "cuda:N", not {text:?}"#),
        }
    }
}

/// A dimension, by name or by number.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dim {
    /// The dimension of this name.
    Name(String),
    /// The axis of this number. Negative numbers count from the last.
    Axis(i64),
}

impl Dim {
    /// Returns the axis that this names, given the names of an array's dimensions.
    pub(crate) fn find(&self, dimensions: &[Option<String>]) -> Option<usize> {
        match *self {
            Self::Name(ref name) => dimensions.iter().position(|other| other.as_ref() == Some(name)),
            Self::Axis(axis) => {
                let axis = if axis < 0 { axis + dimensions.len() as i64 } else { axis };
                usize::try_from(axis).ok().filter(|&axis| axis < dimensions.len())
            }
        }
    }

    /// Makes the error for a dimension that [`Self::find`] did not find.
    pub(crate) fn unknown(&self, dimensions: &[Option<String>]) -> Error {
        let names: Vec<&String> = dimensions.iter().flatten().collect();
        match self {
            Self::Axis(axis) => {
                error!(InvalidArgument, "there is no axis {axis} among {} dimensions", dimensions.len())
            }
            Self::Name(name) if names.is_empty() => {
                error!(
                    UnknownName,
                    "there is no dimension {name:?}: the dimensions have no names, so give an axis number"
                )
            }
            Self::Name(name) => error!(UnknownName, "there is no dimension {name:?}; there are {names:?}"),
        }
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => write!(f, "{name:?}"),
            Self::Axis(axis) => write!(f, "axis {axis}"),
        }
    }
}

impl From<&str> for Dim {
    fn from(name: &str) -> Self {
        Self::Name(name.to_owned())
    }
}

impl From<String> for Dim {
    fn from(name: String) -> Self {
        Self::Name(name)
    }
}

impl From<i64> for Dim {
    fn from(axis: i64) -> Self {
        Self::Axis(axis)
    }
}

/// Defines an enum with `Display` and `FromStr`, in which each variant is one word. The first variant is the default.
macro_rules! choice {
    ($(#[$doc:meta])* $name:ident, $option:literal {
        $(#[$first_doc:meta])* $first:ident = $first_word:literal,
        $($(#[$variant_doc:meta])* $variant:ident = $word:literal,)*
    }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Default)]
        #[non_exhaustive]
        pub enum $name {
            $(#[$first_doc])* #[default] $first,
            $($(#[$variant_doc])* $variant,)*
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(match self { Self::$first => $first_word, $(Self::$variant => $word,)* })
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                match text {
                    $first_word => Ok(Self::$first),
                    $($word => Ok(Self::$variant),)*
                    _ => $crate::error::bail!(
                        InvalidArgument, "{} must be one of {:?}, not {text:?}", $option, [$first_word, $($word),*]
                    ),
                }
            }
        }
    };
}

pub(crate) use choice;

choice! {
    /// Where chunks are decoded when the tensor is on a GPU.
    Decode, "decode" {
        /// On whichever of the CPU and the GPU is expected to be faster for each read.
        Auto = "auto",
        /// On the GPU for every codec that it can decode. Other chunks are decoded on the CPU and uploaded.
        Gpu = "gpu",
        /// On the CPU, and then uploaded.
        Cpu = "cpu",
    }
}

choice! {
    /// How local files are read.
    Io, "io" {
        /// Data in the page cache is read by the thread that decodes it, and other data by the best back end that the
        /// machine allows.
        Auto = "auto",
        /// Through io_uring.
        Uring = "uring",
        /// Through cuFile, straight into GPU memory.
        CuFile = "cufile",
        /// By `pread` on a pool of threads.
        Pread = "pread",
        /// Through the `tokio-uring` crate, in a build with the cargo feature of that name.
        TokioUring = "tokio-uring",
    }
}

choice! {
    /// What a read does about a chunk that is absent from its store.
    Missing, "missing" {
        /// It returns the array's fill value there.
        Fill = "fill",
        /// It fails with an error that names the chunk.
        Error = "error",
    }
}

choice! {
    /// What stores that are read together must agree on.
    Join, "join" {
        /// Units, labels and coordinates. Stores that differ in them are refused.
        Exact = "exact",
        /// Only shapes and types. The first store's units, labels and coordinates stand for all, as in xarray.
        Override = "override",
    }
}

/// Parses a size in bytes, such as `"256MiB"`, `"1.5 GB"` or `"4096"`. Units without an `i` are decimal.
pub fn parse_size(text: &str) -> Result<u64> {
    text.trim().trim_start_matches('+').parse().map(|size: ByteSize| size.0).map_err(|_| {
        error!(InvalidArgument, "{text:?} is not a size; write bytes, or a number and a unit such as \"256MiB\"")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_decimal_unless_their_unit_is_binary() {
        for (text, size) in [
            ("4096", 4096),
            ("256MiB", 256 << 20),
            (" 1.5 GB", 1_500_000_000),
            ("4k", 4000),
            ("7B", 7),
            ("2gi", 2 << 30),
            ("1.5", 1),
        ] {
            assert_eq!(parse_size(text).unwrap(), size);
        }
        for text in ["", "MiB", "-1", "3 apples", "1e3"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
