//! One read: from selections to a request, and from its job to a tensor.

use std::{sync::Arc, time::Duration};

use super::{Array, Sel};
use crate::{
    DataType, Device, Dim, ErrorKind, Selection, Tensor,
    error::{Result, bail},
    fetch::Request,
    plan::Read,
    runtime::{JobHandle, generation},
    tensor::Borrowed,
};

impl Array {
    /// Reads a selection to the handle's device.
    pub fn read(&self, selection: impl Into<Selection>) -> Result<Tensor> {
        self.select(selection).read()
    }

    /// Reads selections of one shape, stacked on a new first axis. A chunk that several need is decoded once.
    pub fn read_batch<S: Into<Selection>>(&self, selections: impl IntoIterator<Item = S>) -> Result<Tensor> {
        self.select_batch(selections).read()
    }

    /// Begins a read that takes options, goes into a buffer or runs in the background.
    pub fn select(&self, selection: impl Into<Selection>) -> ReadBuilder<'_> {
        ReadBuilder::new(self, vec![selection.into()], false)
    }

    /// As [`Self::select`], for [`Self::read_batch`].
    pub fn select_batch<S: Into<Selection>>(&self, selections: impl IntoIterator<Item = S>) -> ReadBuilder<'_> {
        let selections: Vec<Selection> = selections.into_iter().map(Into::into).collect();
        // One index list is cheaper to plan than a selection for each of its entries.
        match Selection::of_rows(&selections) {
            Some(rows) => self.select(rows),
            None => ReadBuilder::new(self, selections, true),
        }
    }
}

/// A read that has not begun. [`Array::select`] makes one.
#[must_use = "nothing is read until `read`, `read_into` or `submit` is called"]
pub struct ReadBuilder<'a> {
    array: &'a Array,
    selections: Vec<Selection>,
    sel: Vec<(Dim, Sel)>,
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

    /// Starts reading into a new tensor in the background.
    pub fn submit(self) -> Result<PendingRead> {
        self.start(None, false)
    }

    /// Starts the read, into `out` if there is one. A caller that is `waiting` for it lends its thread.
    #[doc(hidden)]
    pub fn start(mut self, out: Option<Borrowed>, waiting: bool) -> Result<PendingRead> {
        if !self.sel.is_empty() {
            let array = &self.array.with_labels(&std::mem::take(&mut self.sel), &mut self.selections)?;
            return ReadBuilder { array, ..self }.start(out, waiting);
        }
        let engine = &self.array.engine;
        let dtype = self.dtype.unwrap_or(self.array.dtype());
        let mut request = Request { reads: Vec::with_capacity(self.selections.len()), ..Request::default() };
        let shape = self.add_reads(&mut request, dtype).map_err(|error| self.array.with_location(error))?;
        request.outputs.push(match out {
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
        });
        let lent = request.outputs.first().filter(|out| out.is_borrowed() && matches!(out.device(), Device::Cuda(_)));
        let lent =
            lent.map(|out| Lent { out: out.clone(), timeout: engine.settings.timeout, generation: generation() });
        // SAFETY: each selection fills its own dense part of the output, which is new or was lent exclusively.
        Ok(PendingRead(unsafe { engine.start(request, waiting) }, lent))
    }

    /// Adds a read for each selection, and gives the shape of the result.
    pub(crate) fn add_reads(&self, request: &mut Request, dtype: DataType) -> Result<Vec<u64>> {
        let mut binding = self.array.bind(0, dtype, None)?;
        let mut common = None;
        for (number, selection) in self.selections.iter().enumerate() {
            let (picks, shape) = selection.resolve(self.array.shape())?;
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
            binding.add(request, Read::dense(picks, elements.saturating_mul(number as i64)))?;
        }
        let Some((shape, _)) = common else { bail!(InvalidArgument, "a batch needs at least one selection") };
        Ok(self.stacked.then_some(self.selections.len() as u64).into_iter().chain(shape).collect())
    }
}

/// A read that runs in the background. Dropping it cancels the read.
pub struct PendingRead(JobHandle<Vec<Tensor>>, Option<Lent>);

/// A caller's memory on a GPU, to which queued kernels may still write after the job has failed or been dropped.
struct Lent {
    out: Tensor,
    timeout: Duration,
    generation: u64,
}

/// How long those kernels are waited for after a timeout or a cancellation, when the GPU itself may be stuck.
const LAST_WRITES: Duration = Duration::from_millis(500);

impl Lent {
    fn take_back(&self, patience: Duration) {
        if self.generation == generation() {
            self.out.end_writes(patience);
        }
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.take_back(LAST_WRITES);
    }
}

impl PendingRead {
    /// Whether [`Self::result`] would return at once.
    pub fn is_done(&self) -> bool {
        self.0.is_done()
    }

    /// Waits until the read is done or `patience` runs out, and says whether it is done.
    pub fn wait_for(&self, patience: Duration) -> Result<bool> {
        self.0.wait_for(patience)
    }

    /// Waits for the tensor.
    pub fn result(&self) -> Result<Tensor> {
        let result = self.0.result();
        // An interrupted wait leaves the job running.
        if let (Err(error), Some(lent), true) = (&result, &self.1, self.is_done()) {
            lent.take_back(if error.kind() == ErrorKind::Timeout { LAST_WRITES } else { lent.timeout });
        }
        Ok(result?.swap_remove(0))
    }
}
