//! The self-check of the kernel that expands sparse rows.

use std::time::Duration;

use crate::{
    DataType, Tensor,
    error::{Result, bail},
    fetch::ReadContext,
    gpu::{self, Gpu, PackedRows},
    memory::Side,
    runtime::JobHandle,
};

/// The rows are wider than a warp, and of no round width.
const WIDTH: usize = 75;

/// Each row stores every so-manyth column. The first is full, and the last has one value.
const COLUMN_STEPS: [usize; 4] = [1, 2, 7, WIDTH];

/// Expands a small matrix of each element size, over zeros and over a background. A `Corrupt` error means that the
/// result is wrong.
pub fn check(gpu: &'static Gpu, context: &ReadContext, timeout: Duration) -> Result<()> {
    for dtype in [DataType::UInt8, DataType::UInt16, DataType::UInt32, DataType::UInt64, DataType::Complex128] {
        let row_bytes = WIDTH * dtype.size();
        for background in [None, Some((0..row_bytes).map(|at| 128 | at as u8).collect::<Vec<_>>())] {
            let mut expected = background.clone().unwrap_or(vec![0; row_bytes]).repeat(COLUMN_STEPS.len());
            let places: Vec<u64> = (0..COLUMN_STEPS.len()).rev().map(|row| (row * WIDTH) as u64).collect();
            let mut starts = vec![0u32];
            let mut columns = Vec::new();
            let mut values = Vec::new();
            for (&place, step) in places.iter().zip(COLUMN_STEPS) {
                for column in (step - 1..WIDTH).step_by(step) {
                    let element = &mut expected[(place as usize + column) * dtype.size()..][..dtype.size()];
                    element.iter_mut().zip(values.len()..).for_each(|(byte, at)| *byte = 1 + (at % 127) as u8);
                    values.extend_from_slice(element);
                    columns.push(column as u32);
                }
                starts.push(columns.len() as u32);
            }
            let rows = PackedRows {
                places: pinned(gpu, bytemuck::cast_slice(&places), DataType::UInt64)?,
                csr: [
                    pinned(gpu, bytemuck::cast_slice(&starts), DataType::Int32)?,
                    pinned(gpu, bytemuck::cast_slice(&columns), DataType::Int32)?,
                    pinned(gpu, &values, dtype)?,
                ],
                background: background.map(|row| pinned(gpu, &row, dtype)).transpose()?,
                width: WIDTH as u32,
            };
            let found = Tensor::on_cuda(gpu.context, Side::Device, vec![(places.len() * WIDTH) as u64], dtype)?;
            found.upload(&vec![0x7f; found.nbytes()], timeout)?;
            // SAFETY: each row's columns rise and are less than the width, and the rows tile a new tensor.
            JobHandle::start(&context.quota, timeout, unsafe { gpu::expand_rows(gpu, rows, found.clone()) }).wait()?;
            if found.download(timeout)?.as_bytes()? != expected {
                bail!(Corrupt, "it expanded rows of {dtype} to wrong values");
            }
        }
    }
    Ok(())
}

fn pinned(gpu: &'static Gpu, bytes: &[u8], dtype: DataType) -> Result<Tensor> {
    let tensor = Tensor::on_cuda(gpu.context, Side::Pinned, vec![(bytes.len() / dtype.size()) as u64], dtype)?;
    // SAFETY: the tensor is new.
    unsafe { tensor.region().part(0, bytes.len()).copy_from_slice(bytes) };
    Ok(tensor)
}
