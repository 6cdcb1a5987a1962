//! Turns a caller's selections into a request, and starts it.

use std::sync::Arc;

use super::{Array, PendingRead, Sel};
use crate::{
    DataType, Device, Dim, Selection, Tensor,
    cuda::{Allocation, Driver},
    error::{Result, bail},
    fetch::Request,
    plan::Read,
    tensor::Borrowed,
};

impl Array {
    /// Reads a selection into a new tensor on the handle's device.
    ///
    /// ```no_run
    /// use zarrdirect::Index;
    ///
    /// let array = zarrdirect::open("images.zarr")?.into_array()?;
    /// let crop = array.read((7, .., 0..64, 0..64))?; // array[7, :, :64, :64] in NumPy
    /// let last = array.read(Index::at(array.shape()[0] - 1))?;
    /// let pixels: &[u8] = last.as_slice()?;
    /// # Ok::<(), zarrdirect::Error>(())
    /// ```
    pub fn read(&self, selection: impl Into<Selection>) -> Result<Tensor> {
        self.select(selection).read()
    }

    /// Reads selections of one shape, stacked on a new first axis. A chunk that several need is decoded once.
    ///
    /// ```no_run
    /// # let array = zarrdirect::open("images.zarr")?.into_array()?;
    /// let samples: Vec<usize> = vec![7, 2, 9];
    /// let batch = array.read_batch(samples.into_iter().map(zarrdirect::Index::at))?;
    /// assert_eq!(batch.shape()[0], 3);
    /// # Ok::<(), zarrdirect::Error>(())
    /// ```
    pub fn read_batch<S: Into<Selection>>(&self, selections: impl IntoIterator<Item = S>) -> Result<Tensor> {
        self.select_batch(selections).read()
    }

    /// Describes a read that takes options, goes into a buffer or runs in the background. Nothing is read yet.
    pub fn select(&self, selection: impl Into<Selection>) -> ReadBuilder<'_> {
        ReadBuilder::new(self, vec![selection.into()], false)
    }

    /// Describes a read of stacked selections, as [`Self::read_batch`] makes it. Nothing is read yet.
    pub fn select_batch<S: Into<Selection>>(&self, selections: impl IntoIterator<Item = S>) -> ReadBuilder<'_> {
        let selections: Vec<Selection> = selections.into_iter().map(Into::into).collect();
        // One index list is cheaper to plan than a selection for each of its entries.
        match Selection::of_rows(&selections) {
            Some(rows) => self.select(rows),
            None => ReadBuilder::new(self, selections, true),
        }
    }
}

/// A read that has not begun. [`Array::select`] and [`Array::select_batch`] make one.
///
/// ```no_run
/// use zarrdirect::{DataType, Device};
///
/// let array = zarrdirect::open("era5.zarr/t")?.into_array()?;
/// let on_gpu = array.select(0..4).device(Device::Cuda(0)).dtype(DataType::BFloat16).read()?;
///
/// let mut series = vec![0f32; 24];
/// array.select((0..24, 5, 5)).dtype(DataType::Float32).read_into(&mut series)?;
/// # Ok::<(), zarrdirect::Error>(())
/// ```
#[must_use = "nothing is read until `read`, `read_into` or `submit` is called"]
pub struct ReadBuilder<'a> {
    array: &'a Array,
    selections: Vec<Selection>,
    sel: Vec<(Dim, Sel)>,
    /// Whether the result has a new first axis, with a position for each selection.
    stacked: bool,
    device: Option<Device>,
    dtype: Option<DataType>,
}

impl<'a> ReadBuilder<'a> {
    fn new(array: &'a Array, selections: Vec<Selection>, stacked: bool) -> Self {
        Self { array, selections, sel: Vec::new(), stacked, device: None, dtype: None }
    }

    /// Takes these labels along `dim`, as xarray's `sel` does. The selection must take all of that dimension.
    ///
    /// ```no_run
    /// let t = zarrdirect::open("era5.zarr/t")?.into_array()?;
    /// let february = t.select(..).sel("time", "2020-02").sel("level", [850, 500]).read()?;
    /// # Ok::<(), zarrdirect::Error>(())
    /// ```
    pub fn sel(mut self, dim: impl Into<Dim>, labels: impl Into<Sel>) -> Self {
        self.sel.push((dim.into(), labels.into()));
        self
    }

    /// Reads to this device, and not to the handle's.
    pub fn device(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Casts to this type, as NumPy's `astype` does.
    pub fn dtype(self, dtype: DataType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Reads into a new tensor.
    pub fn read(self) -> Result<Tensor> {
        self.start(None, true)?.result()
    }

    /// Reads into `out`, which must have exactly the size of the result. After an error its content is unspecified.
    pub fn read_into<T: crate::Element>(self, out: &mut [T]) -> Result<()> {
        let dtype = self.dtype.unwrap_or(self.array.dtype());
        if T::DTYPE != dtype.component() && T::DTYPE != DataType::UInt8 {
            bail!(InvalidArgument, "`out` holds {}, but the read gives {dtype}", T::DTYPE);
        }
        // SAFETY: `out` is borrowed until the job, which borrows it too, has been dropped and so has stopped writing.
        let out = unsafe { Borrowed::new(out.as_mut_ptr().cast(), size_of_val(out), Device::Cpu, None, Arc::new(())) };
        self.start(Some(out), true)?.result().map(drop)
    }

    /// Reads into the `len` bytes of GPU memory at `address`, which must be exactly the size of the result.
    ///
    /// If a `stream` is given, the memory is written only after the work that the stream holds now. The values are in
    /// place when this returns. After an error the memory's content is unspecified.
    ///
    /// ```no_run
    /// # let array = zarrdirect::open("era5.zarr/t")?.into_array()?;
    /// # let (address, len, stream) = (0, 0, 0);
    /// // SAFETY: the memory is from cudaMalloc, and only work that is already queued on `stream` uses it.
    /// unsafe { array.select(0..4).read_into_device(address, len, Some(stream)) }?;
    /// # Ok::<(), zarrdirect::Error>(())
    /// ```
    ///
    /// # Safety
    ///
    /// - The bytes must be allocated in a device's primary context, which is the one that the CUDA runtime uses.
    /// - Nothing else may use or free them during the call, apart from work that `stream` already holds.
    /// - `stream` must be a live `CUstream`, or 1 for the legacy default stream, or 2 for this thread's default stream.
    /// - After an error, a GPU that is stuck may still write to the memory. Synchronise the device before reusing it.
    pub unsafe fn read_into_device(self, address: u64, len: usize, stream: Option<usize>) -> Result<()> {
        let device = match Driver::get()?.allocation(address)? {
            Allocation::Device(ordinal) => Device::Cuda(ordinal),
            // An allocator may give any address for an empty buffer.
            _ if len == 0 => self.array.engine.device(Some(self.device.unwrap_or(Device::Cpu)))?,
            _ => bail!(InvalidArgument, "the address {address:#x} is not device memory"),
        };
        // SAFETY: the caller lends the memory until the read has ended, and vouches for the stream.
        let out = unsafe { Borrowed::new(address as *mut u8, len, device, None, Arc::new(())).after_stream(stream) }?;
        self.start(Some(out), true)?.result().map(drop)
    }

    /// Starts reading into a new tensor in the background. A selection that does not fit the array is an error at once.
    pub fn submit(self) -> Result<PendingRead> {
        self.start(None, false)
    }

    /// Builds the request and starts its job, into `out` if there is one. A caller that is `waiting` for the result
    /// works on the job too.
    pub(crate) fn start(mut self, out: Option<Borrowed>, waiting: bool) -> Result<PendingRead> {
        if !self.sel.is_empty() {
            let array = &self.array.with_labels(&std::mem::take(&mut self.sel), &mut self.selections)?;
            return ReadBuilder { array, ..self }.start(out, waiting);
        }
        let engine = &self.array.engine;
        let dtype = self.dtype.unwrap_or(self.array.dtype());
        let mut request = Request { reads: Vec::with_capacity(self.selections.len()), ..Request::default() };
        let shape = self.add_reads(&mut request, dtype).map_err(|error| self.array.with_location(error))?;
        let out = match out {
            None => engine.allocate(engine.device(self.device)?, shape, dtype)?,
            Some(out) => {
                let own = engine.device(Some(out.device))?;
                let admits_own = |asked: Device| match (asked, own) {
                    (Device::Auto, _) | (Device::Pinned, Device::Cpu) | (Device::CurrentCuda, Device::Cuda(_)) => true,
                    _ => asked == own,
                };
                if let Some(asked) = self.device.filter(|&asked| !admits_own(asked)) {
                    bail!(InvalidArgument, "`out` is on {own}, but the read is asked for on {asked}");
                }
                Tensor::borrow(out, shape, dtype)?
            }
        };
        request.outputs.push(out.clone());
        // SAFETY: each selection fills its own dense part of the output, which is new or was lent exclusively.
        let job = unsafe { engine.start(request, waiting) };
        Ok(PendingRead::new(job, out, engine.settings.timeout))
    }

    /// Adds a read for each selection to the request, and returns the shape of the result.
    pub(crate) fn add_reads(&self, request: &mut Request, dtype: DataType) -> Result<Vec<u64>> {
        let mut binding = self.array.bind(0, dtype, None)?;
        let mut common = None;
        for (number, selection) in self.selections.iter().enumerate() {
            let (axes, shape) = selection.resolve(self.array.shape())?;
            let (first, elements) = match &common {
                Some(common) => common,
                None => common.insert((shape.clone(), (Tensor::bytes_of(&shape, dtype)? / dtype.size()) as i64)),
            };
            if *first != shape {
                bail!(
                    InvalidArgument,
                    "a batch's selections must have one shape, but the first has {first:?} and number {number} has {shape:?}"
                );
            }
            binding.add(request, Read::dense(axes, elements.saturating_mul(number as i64)))?;
        }
        let Some((shape, _)) = common else { bail!(InvalidArgument, "a batch needs at least one selection") };
        Ok(self.stacked.then_some(self.selections.len() as u64).into_iter().chain(shape).collect())
    }
}

#[cfg(test)]
mod tests;
