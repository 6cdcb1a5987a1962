//! The options of a loader.

use std::{ops::Range, sync::Arc};

use super::{
    Edges, Field, Loader,
    boxes::{Boxes, BoxesByEpoch},
    order::Batching,
    progressions::Progression,
    samples::Choice,
};
use crate::{Array, DataType, Dataset, Device, Dim, Node, OpenOptions, Sel, Sources, error::Result, options::choice};

choice! {
    /// In what order a loader gives its samples.
    Shuffle, "shuffle" {
        /// Samples come in the order of their positions, or of the indices or boxes that are given.
        Off = "off",
        /// The order is uniform where that wastes little decoding or the data fits the shuffle buffer, and else by chunks.
        Auto = "auto",
        /// The order is a uniform permutation.
        Uniform = "uniform",
        /// Runs of neighbouring samples are shuffled and then mixed in the shuffle buffer, so that a chunk is decoded
        /// about once an epoch, and ranks take different chunks.
        Chunks = "chunks",
    }
}

choice! {
    /// What becomes of a sample whose offsets cross a gap or an overlap in time.
    Gaps, "gaps" {
        /// The sample is left out, where the sample dimension has a time coordinate.
        Skip = "skip",
        /// The sample is kept: offsets count positions, whatever their times.
        Cross = "cross",
    }
}

/// What a loader reads: anything that [`OpenOptions::open`] takes, or a handle that is open already.
#[derive(Debug, Clone)]
pub struct LoaderSource(pub(super) SourceKind);

#[derive(Debug, Clone)]
pub(super) enum SourceKind {
    Paths(Sources),
    Handles(Vec<Node>),
    SideBySide(Vec<(String, LoaderSource)>),
}

impl LoaderSource {
    /// Makes a source of several open handles, for [`LoaderBuilder::each_source`].
    pub fn handles(handles: impl IntoIterator<Item = Node>) -> Self {
        Self(SourceKind::Handles(handles.into_iter().collect()))
    }

    /// Several sources that describe the same samples, such as pressure levels and the surface. A field names an array
    /// by its source's name, a slash and its path. The sources must agree along the sample dimension.
    ///
    /// ```
    /// use zarrdirect::{Field, Loader, LoaderSource};
    ///
    /// let source = LoaderSource::side_by_side([("pl", "pl/*.zarr"), ("sfc", "sfc/*.zarr")]);
    /// let builder = Loader::builder(source).field("x", Field::stack(["pl/t", "sfc/2t"]).concat("level")).dim("time");
    /// ```
    pub fn side_by_side<N: Into<String>, S: Into<Self>>(sources: impl IntoIterator<Item = (N, S)>) -> Self {
        Self(SourceKind::SideBySide(sources.into_iter().map(|(name, source)| (name.into(), source.into())).collect()))
    }
}

impl<S: Into<Sources>> From<S> for LoaderSource {
    fn from(sources: S) -> Self {
        Self(SourceKind::Paths(sources.into()))
    }
}

impl From<Array> for LoaderSource {
    fn from(array: Array) -> Self {
        Self::handles([Node::Array(array)])
    }
}

impl From<Dataset> for LoaderSource {
    fn from(dataset: Dataset) -> Self {
        Self::handles([Node::Dataset(dataset)])
    }
}

/// The exclusive end of each episode along the sample dimension, rising and counted within each store.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum EpisodeEnds {
    /// The path of the array that holds the ends in each store.
    Name(String),
    /// The ends themselves. For joined stores they are one store's after another's, or the same in all, or else counted
    /// along all the stores.
    Given(Vec<i64>),
}

impl From<&str> for EpisodeEnds {
    fn from(name: &str) -> Self {
        Self::Name(name.into())
    }
}

impl From<Vec<i64>> for EpisodeEnds {
    fn from(ends: Vec<i64>) -> Self {
        Self::Given(ends)
    }
}

/// The options of a [`Loader`]. Wherever a dimension is named, the number of an axis of the stored array works too.
#[derive(Debug, Clone)]
#[must_use]
pub struct LoaderBuilder {
    pub(super) source: LoaderSource,
    pub(super) open: OpenOptions,
    pub(super) decode_cf: Option<bool>,
    pub(super) fields: Vec<(String, Field)>,
    pub(super) dim: Option<Dim>,
    pub(super) batching: Batching,
    pub(super) shuffle: Shuffle,
    pub(super) shuffle_buffer: u64,
    pub(super) seed: u64,
    pub(super) dtype: Option<DataType>,
    pub(super) crop: Vec<(Dim, u64)>,
    /// The strides that are given, if there is a grid.
    pub(super) stride: Option<Vec<(Dim, u64)>>,
    pub(super) edges: Edges,
    pub(super) flip: Vec<Dim>,
    pub(super) rot90: Option<(Dim, Dim)>,
    pub(super) gaps: Gaps,
    pub(super) sel: Vec<(Dim, Sel)>,
    pub(super) choice: Choice,
    pub(super) boxes_by_epoch: Option<BoxesByEpoch>,
    pub(super) episodes: Option<EpisodeEnds>,
    pub(super) episode_padding: Option<(u64, u64)>,
    pub(super) positions: bool,
    pub(super) rank: Option<u64>,
    pub(super) world_size: Option<u64>,
    pub(super) devices: Option<Vec<Device>>,
    pub(super) progress: bool,
}

impl LoaderBuilder {
    pub(super) fn new(source: LoaderSource) -> Self {
        Self {
            source,
            open: OpenOptions::new(),
            decode_cf: None,
            fields: Vec::new(),
            dim: Some(Dim::Axis(0)),
            batching: Batching { size: 1, drop_last: false, pad: true },
            shuffle: Shuffle::Off,
            shuffle_buffer: 1 << 30,
            seed: 0,
            dtype: None,
            crop: Vec::new(),
            stride: None,
            edges: Edges::default(),
            flip: Vec::new(),
            rot90: None,
            gaps: Gaps::default(),
            sel: Vec::new(),
            choice: Choice::default(),
            boxes_by_epoch: None,
            episodes: None,
            episode_padding: None,
            positions: false,
            rank: None,
            world_size: None,
            devices: None,
            progress: false,
        }
    }

    /// Sets how paths are opened. A handle keeps the options that it was opened with.
    pub fn open_options(self, open: OpenOptions) -> Self {
        Self { open, ..self }
    }

    /// Sets [`OpenOptions::decode_cf`] for paths. With `false` it also says that each `mean` and `std` is meant for
    /// the numbers as they are stored, without which packed ones cannot be normalised.
    pub fn decode_cf(self, decode_cf: bool) -> Self {
        Self { decode_cf: Some(decode_cf), ..self }
    }

    /// Adds a tensor to each batch.
    ///
    /// With no field, an array gives one named `"data"`, and a group gives one for each of its arrays that has the
    /// sample dimension and is not its coordinate.
    pub fn field(mut self, name: impl Into<String>, field: impl Into<Field>) -> Self {
        self.fields.push((name.into(), field.into()));
        self
    }

    /// Sets the dimension whose positions are the samples, and along which stores are joined. The default is axis 0.
    pub fn dim(self, dim: impl Into<Dim>) -> Self {
        Self { dim: Some(dim.into()), ..self }
    }

    /// Makes each source a sample, instead of each position along a dimension. Their shapes may differ where they
    /// are cropped.
    pub fn each_source(self) -> Self {
        Self { dim: None, ..self }
    }

    /// Sets the number of samples in each of this rank's batches. The default is 1.
    pub fn batch_size(mut self, size: u64) -> Self {
        self.batching.size = size;
        self
    }

    /// Sets the order of the samples. By default they are not shuffled.
    pub fn shuffle(self, shuffle: Shuffle) -> Self {
        Self { shuffle, ..self }
    }

    /// Limits the bytes of decoded samples that wait for their batch, on the batches' device. The default is 1 GiB.
    pub fn shuffle_buffer(self, bytes: u64) -> Self {
        Self { shuffle_buffer: bytes, ..self }
    }

    /// Sets the seed of the order, the draws, and the random crops, flips and turns. Every rank needs the same one.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets whether to leave out a last batch that is not full.
    pub fn drop_last(mut self, drop_last: bool) -> Self {
        self.batching.drop_last = drop_last;
        self
    }

    /// Sets whether a rank that is one sample short repeats one, as it does by default. Without that each sample comes
    /// exactly once, and the ranks' numbers of batches may differ.
    pub fn pad(mut self, pad: bool) -> Self {
        self.batching.pad = pad;
        self
    }

    /// Sets the type of each field that names none itself, and holds no dates or durations.
    ///
    /// A 16-bit float is refused for integers of 32 or 64 bits that are not normalised, since it would round labels.
    pub fn dtype(self, dtype: DataType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Cuts samples to `size` along `dim`, at a seeded random place that is the same in every field.
    pub fn crop(mut self, dim: impl Into<Dim>, size: u64) -> Self {
        self.crop.push((dim.into(), size));
        self
    }

    /// Takes every box of a regular grid instead of a random one. A cropped dimension with no stride has its size.
    pub fn stride(mut self, dim: impl Into<Dim>, stride: u64) -> Self {
        self.stride.get_or_insert_default().push((dim.into(), stride));
        self
    }

    /// Takes every box of a regular grid, as [`Self::stride`] does, without naming a stride.
    pub fn grid(mut self) -> Self {
        self.stride.get_or_insert_default();
        self
    }

    /// Takes the boxes of a table instead of random ones. Without a shuffle they come in the order of its rows.
    pub fn boxes(mut self, table: impl Into<Boxes>) -> Self {
        self.choice.boxes = Some(table.into());
        Self { boxes_by_epoch: None, ..self }
    }

    /// As [`Self::boxes`], with a table for each epoch. `table` is called with the number of an epoch when that epoch is
    /// first needed, on the caller's thread, and must give the same on every rank and after a resume.
    pub fn boxes_by_epoch(mut self, table: impl Fn(u64) -> Result<Boxes> + Send + Sync + 'static) -> Self {
        self.choice.boxes = None;
        Self { boxes_by_epoch: Some(BoxesByEpoch(Arc::new(table))), ..self }
    }

    /// Sets what becomes of boxes at the edges of the data. By default a grid's last box ends at the far edge.
    pub fn edges(self, edges: Edges) -> Self {
        Self { edges, ..self }
    }

    /// Reverses `dim` in a seeded random half of the samples, alike in every field. Each call adds a dimension.
    pub fn flip(mut self, dim: impl Into<Dim>) -> Self {
        self.flip.push(dim.into());
        // The draws follow this order, so it may not depend on the caller's, which for a Python set varies by process.
        self.flip.sort_by_key(Dim::to_string);
        self
    }

    /// Gives each sample a seeded random number of quarter turns from `first` towards `second`, as `numpy.rot90` does,
    /// alike in every field. The two dimensions must have one length in a sample. Flips come before the turns.
    pub fn rot90(self, first: impl Into<Dim>, second: impl Into<Dim>) -> Self {
        Self { rot90: Some((first.into(), second.into())), ..self }
    }

    /// Sets what becomes of a sample whose offsets cross a gap or an overlap in time. By default it is left out.
    pub fn gaps(self, gaps: Gaps) -> Self {
        Self { gaps, ..self }
    }

    /// Keeps to these labels along `dim`. Along the sample dimension, no sample reads outside them. Any other dimension
    /// is selected in each field that has it, unless that field has its own [`Field::sel`] there.
    pub fn sel(mut self, dim: impl Into<Dim>, labels: impl Into<Sel>) -> Self {
        self.sel.push((dim.into(), labels.into()));
        self
    }

    /// Divides the sample dimension into episodes. No window crosses the end of one.
    pub fn episodes(self, ends: impl Into<EpisodeEnds>) -> Self {
        Self { episodes: Some(ends.into()), ..self }
    }

    /// Lets a window reach this many steps before and after its episode, whose nearest step is then repeated.
    pub fn episode_padding(self, before: u64, after: u64) -> Self {
        Self { episode_padding: Some((before, after)), ..self }
    }

    /// Uses only these positions. Without a shuffle they come in this order.
    pub fn indices(mut self, indices: impl IntoIterator<Item = i64>) -> Self {
        self.choice.indices = Some(ranges(indices).into_iter().map(Progression::from).collect());
        self
    }

    /// As [`Self::indices`] with Python's `range(start, stop, step)`, in constant time and memory.
    pub fn index_range(mut self, start: i64, stop: i64, step: i64) -> Self {
        self.choice.indices = Some(vec![Progression::range(start, stop, step)]);
        self
    }

    /// Leaves out every sample that would read one of these positions, at any offset.
    pub fn exclude(mut self, positions: impl IntoIterator<Item = i64>) -> Self {
        self.choice.exclude = ranges(positions).into_iter().map(Progression::from).collect();
        self
    }

    /// As [`Self::exclude`] with Python's `range(start, stop, step)`.
    pub fn exclude_range(mut self, start: i64, stop: i64, step: i64) -> Self {
        self.choice.exclude = vec![Progression::range(start, stop, step)];
        self
    }

    /// Draws with replacement, by one weight for each of the indices, for each position, or for each row of
    /// [`Self::boxes`]. The boxes of a position share its weight.
    pub fn weights(mut self, weights: impl Into<Vec<f64>>) -> Self {
        self.choice.weights = Some(weights.into());
        self
    }

    /// Gives each of [`Loader::sources`] this share of the samples, whatever its size, in every stretch of a few batches.
    ///
    /// A source is used up before it repeats, and each epoch goes on where the last one stopped. No window crosses from
    /// one source into another. An epoch has [`Self::samples_per_epoch`] samples, or else as many as all sources have.
    pub fn source_weights(mut self, weights: impl Into<Vec<f64>>) -> Self {
        self.choice.source_weights = Some(weights.into());
        self
    }

    /// Sets the samples of an epoch, over all ranks. Without [`Self::source_weights`] they are drawn with replacement.
    pub fn samples_per_epoch(mut self, samples: u64) -> Self {
        self.choice.samples_per_epoch = Some(samples);
        self
    }

    /// Sets whether batches tell where their samples are from. See [`Batch::positions`](super::Batch::positions).
    pub fn positions(self, positions: bool) -> Self {
        Self { positions, ..self }
    }

    /// Sets which rank's samples to take. The default is the launcher's. This does not choose the device.
    pub fn rank(self, rank: u64) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// Sets how many ranks divide the samples. The default is the launcher's.
    pub fn world_size(self, world_size: u64) -> Self {
        Self { world_size: Some(world_size), ..self }
    }

    /// Sends batches to this device, and not to the one that the source is opened for.
    pub fn device(self, device: Device) -> Self {
        self.devices([device])
    }

    /// Splits each batch among these devices. See [`Batch::shards`](super::Batch::shards).
    pub fn devices(self, devices: impl IntoIterator<Item = Device>) -> Self {
        Self { devices: Some(devices.into_iter().collect()), ..self }
    }

    /// Sets whether rank 0 shows the progress of each epoch on standard error.
    pub fn progress(self, progress: bool) -> Self {
        Self { progress, ..self }
    }

    /// Opens the source and checks the options. Coordinates are read now, but no sample before the first epoch begins.
    ///
    /// # Errors
    ///
    /// Fails if a store cannot be opened, if stores disagree, or if an option names what the data does not have.
    pub fn build(self) -> Result<Loader> {
        Loader::new(self)
    }
}

/// The fewest ranges that give these numbers in this order.
pub(super) fn ranges(numbers: impl IntoIterator<Item = i64>) -> Vec<Range<i64>> {
    let mut ranges: Vec<Range<i64>> = Vec::new();
    // No dimension reaches the largest number, so one less is as far out of bounds.
    for number in numbers.into_iter().map(|number| number.min(i64::MAX - 1)) {
        match ranges.last_mut() {
            Some(last) if last.end == number => last.end += 1,
            _ => ranges.push(number..number + 1),
        }
    }
    ranges
}
