//! Verifies HDF5's Fletcher-32 checksums on the GPU. The structs are those of `kernels/fletcher32.cu`.

use bytemuck::{Pod, Zeroable};

use super::{
    kernels::{Kernels, launch},
    tables::Tables,
};
use crate::{cuda::Stream, error::Result};

/// The most bytes that one warp sums.
const SEGMENT_BYTES: usize = 32 << 10;

/// A range of bytes that one checksum covers.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Covered {
    address: u64,
    is_shuffled: u32,
    typesize: u32,
    items: u32,
    status: u32,
    size: u32,
    totals: [u32; 2],
    unused: u32,
}

const _: () = assert!(size_of::<Covered>() == 40);

/// The checksums that one wave verifies.
#[derive(Default)]
pub struct Fletcher32Checks {
    covered: Vec<Covered>,
    /// The index in `covered` and the first byte of each segment.
    segments: Vec<[u32; 2]>,
}

/// The addresses and lengths of the tables of [`Fletcher32Checks`].
pub struct Fletcher32Call {
    covered: (u64, u32),
    segments: (u64, u32),
}

/// Estimates the bytes of tables that it takes to verify `len` bytes.
pub fn table_bytes(len: usize) -> usize {
    size_of::<Covered>() + len.div_ceil(SEGMENT_BYTES) * size_of::<[u32; 2]>()
}

impl Fletcher32Checks {
    /// Adds the `len` bytes at `address`, whose last four are the checksum of the others once a byte shuffle of
    /// `typesize` is undone. A mismatch refuses the piece with this `status`.
    pub fn add(&mut self, status: u32, address: u64, len: usize, typesize: usize) {
        let index = self.covered.len() as u32;
        let size = len as u32 - 4;
        self.segments.extend((0..size).step_by(SEGMENT_BYTES).map(|start| [index, start]));
        self.covered.push(Covered {
            address,
            is_shuffled: (typesize > 1).into(),
            typesize: typesize as u32,
            items: (len / typesize) as u32,
            status,
            size,
            ..Covered::default()
        });
    }

    /// Writes the tables.
    pub fn lay_out(self, tables: &mut Tables) -> Fletcher32Call {
        Fletcher32Call {
            covered: (tables.push(&self.covered), self.covered.len() as u32),
            segments: (tables.push(&self.segments), self.segments.len() as u32),
        }
    }
}

impl Fletcher32Call {
    /// Launches the kernels. `statuses` is the address of each piece's status.
    ///
    /// # Safety
    ///
    /// The tables and the covered bytes must be on the device by then, and outlive the work.
    pub unsafe fn launch(&self, kernels: &Kernels, statuses: u64, stream: &Stream) -> Result<()> {
        let (covered, count) = self.covered;
        let (segments, warps) = self.segments;
        // SAFETY: the arguments are the kernels', and the caller vouches for the memory.
        unsafe {
            launch(stream, &kernels.sum_fletcher32, warps, &[&segments, &warps, &covered, &statuses])?;
            launch(stream, &kernels.check_fletcher32, count, &[&covered, &count, &statuses])
        }
    }
}
