//! Uploads the rows of a sparse matrix, and expands them on the device, so that their zeros never cross the bus.

use super::{device::Gpu, kernels::launch};
use crate::{
    Tensor,
    cuda::{Argument, Context, GuardedStream},
    error::Result,
    memory::Side,
    runtime::{blocking, named_wait},
};

/// Sparse rows in pinned memory, each with its place in a dense output.
pub struct PackedRows {
    /// For each row, the element of the output at which it begins, as `UInt64`.
    pub places: Tensor,
    /// The CSR form of the rows: their starts and their columns in 32 bits, and their values.
    pub csr: [Tensor; 3],
    /// The dense row that gives the elements which are not stored, unless they are zeros.
    pub background: Option<Tensor>,
    pub width: u32,
}

/// Copies tensors from pinned memory to a GPU, and waits for that.
pub async fn upload_pinned(ordinal: u32, pinned: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let (queue, copies) = blocking(move || start_uploads(Context::get(ordinal)?, pinned, None)).await??;
    named_wait(&format!("cuda:{ordinal}"), "", "an upload", queue.finish()).await?;
    Ok(copies)
}

/// Uploads the rows, launches the kernel that writes them into `output`, and waits for it.
///
/// # Safety
///
/// Each row's columns must be distinct and less than the width. The rows must lie apart within `output`, which is on
/// this GPU and has the type of the values, and nothing else may use them meanwhile.
pub async unsafe fn expand_rows(gpu: &'static Gpu, rows: PackedRows, output: Tensor) -> Result<()> {
    let start = move || {
        let kernel = &gpu.kernels()?.expand_rows;
        let PackedRows { places, csr, background, width } = rows;
        let count = places.shape()[0] as u32;
        let size = output.dtype().size() as u32;
        let address = output.as_ptr() as u64;
        let pinned = [places].into_iter().chain(csr).chain(background).collect();
        let (queue, copies) = start_uploads(gpu.context, pinned, Some(output))?;
        let [places, starts, columns, values, background] =
            std::array::from_fn(|number| copies.get(number).map_or(0, |copy| copy.as_ptr() as u64));
        let arguments: [&dyn Argument; 9] =
            [&address, &count, &width, &size, &places, &starts, &columns, &values, &background];
        // SAFETY: the arguments are those of `expand_rows`, the queue keeps all their memory, and the caller vouches
        // for the rows.
        unsafe { launch(queue.stream(), kernel, count, &arguments) }.map(|()| queue)
    };
    let queue = blocking(start).await??;
    let ordinal = gpu.context.ordinal();
    named_wait(&format!("cuda:{ordinal}"), "", "the expansion of sparse rows", queue.finish()).await.map(drop)
}

/// Allocates a copy of each tensor on the device, and queues its upload. The queue also keeps `output` alive.
fn start_uploads(
    context: &'static Context,
    pinned: Vec<Tensor>,
    output: Option<Tensor>,
) -> Result<(GuardedStream<Vec<Tensor>>, Vec<Tensor>)> {
    let copy = |tensor: &Tensor| Tensor::on_cuda(context, Side::Device, tensor.shape().to_vec(), tensor.dtype());
    let copies = pinned.iter().map(copy).collect::<Result<Vec<_>>>()?;
    let used: Vec<Tensor> = pinned.iter().chain(&copies).chain(&output).cloned().collect();
    let queue = GuardedStream::new(context, used)?;
    for (from, to) in pinned.iter().zip(&copies).filter(|(from, _)| from.nbytes() > 0) {
        // SAFETY: both have one size, the queue keeps them, and the copy is new.
        unsafe { queue.stream().upload(to.as_ptr() as u64, from.as_ptr(), from.nbytes()) }?;
    }
    Ok((queue, copies))
}
