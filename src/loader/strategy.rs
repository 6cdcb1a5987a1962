//! Chooses the order, and what goes through the shuffle buffer, from the arguments and the metadata alone.
//!
//! A column is read straight into the batch, unless that would decode its chunks again and again. Then it is
//! *buffered*: whole if it fits, and otherwise for the window of samples in use and the next one.
//!
//! The constants here choose the order of the samples, so saved states depend on them.

mod bundle;
mod cost;

use std::sync::Arc;

use cost::Cost;

use super::{
    Shuffle,
    column::{Column, tiling_along},
    geometry::gcd,
    order::{Batching, Grouping, Order, RunRule, Scheme},
    samples::{Mix, Samples},
    schema::Schema,
};

/// Decoding up to this many times what is needed counts as little waste, so it is no reason to shuffle by chunks.
const LITTLE_WASTE: f64 = 1.25;

/// Decoding up to this many times what is needed costs less than a second copy of everything.
const NO_WASTE: f64 = 1.05;

/// Small columns, such as labels, are kept whole if together they fit one part in this many of the buffer.
const SMALL_SHARE: u64 = 8;

/// Runs are made longer than a chunk only while a window still holds this many runs.
const LEAST_MIXED: u64 = 4;

/// The boxes of a grid are cut into runs so that a window holds about this many runs.
const GRID_MIXED: u64 = 8;

/// Chunks up to this size are kept whole however small the buffer is, since cutting them means decoding them again.
const UNCUT_BYTES: u64 = 16 << 20;

/// A sequential order is decoded this many bytes ahead, from local or from remote storage, but by no more than one part
/// in `SEQUENTIAL_SHARE` of the working memory.
const SEQUENTIAL_BYTES: u64 = 32 << 20;
const SEQUENTIAL_REMOTE_BYTES: u64 = 256 << 20;
const SEQUENTIAL_SHARE: u64 = 8;

/// A loader's order and its way of reading each array. It never changes while the loader runs.
pub struct Strategy {
    pub schema: Arc<Schema>,
    pub order: Arc<Order>,
    /// The columns that go through the shuffle buffer. The other variables are read straight into the batch.
    pub buffered: Arc<[Column]>,
    /// Likewise the columns of sparse matrices, whose tiles stay sparse and in host memory.
    pub sparse: Vec<Column>,
    /// The most batches that are read as one request.
    pub bundle: u64,
    /// A warning, if the buffer is too small for the chunks, so that they are decoded again and again.
    pub warning: Option<String>,
}

/// The arguments that a strategy depends on.
#[derive(Debug, Clone, Copy)]
pub struct SamplingOptions {
    pub shuffle: Shuffle,
    pub buffer: u64,
    pub seed: u64,
    pub batching: Batching,
}

impl Strategy {
    /// Chooses a strategy. If a state is being resumed, `saved` is the order that it was saved for, which is kept.
    pub fn new(schema: Arc<Schema>, samples: Arc<Samples>, sampling: SamplingOptions, saved: Option<&Scheme>) -> Self {
        let mut columns = Column::all(&schema);
        shorten_tiles(&schema, &mut columns, sampling.buffer);
        let costs: Vec<Cost> = columns.iter().map(|column| Cost::new(&schema, &samples, column)).collect();
        let is_sequential = saved
            .map_or(sampling.shuffle == Shuffle::Off && samples.draws.is_none(), |saved| *saved == Scheme::Sequential);
        let streams = is_sequential && samples.positions.is_sorted();
        let ahead = if schema.has_high_latency { SEQUENTIAL_REMOTE_BYTES } else { SEQUENTIAL_BYTES };
        let ahead = ahead.min(schema.engine.context().budget.bytes() / SEQUENTIAL_SHARE).min(sampling.buffer / 2);
        let resident = if streams { small(&costs, ahead / 2, |_| true) } else { resident(&costs, sampling.buffer) };
        let room = sampling.buffer.saturating_sub(
            costs.iter().zip(&resident).filter(|(_, whole)| **whole).map(|(cost, _)| cost.total_bytes()).sum(),
        );
        let passing = Passing::new(&schema, &samples, &costs, &resident);

        let scheme = match (saved, sampling.shuffle) {
            (Some(saved), _) => saved.clone(),
            _ if is_sequential => Scheme::Sequential,
            (_, Shuffle::Chunks) if passing.all_fit => Scheme::Chunks(passing.grouping(sampling.buffer, true)),
            (_, Shuffle::Chunks) => Scheme::Chunks(passing.grouping(room / 2, true)),
            (_, Shuffle::Auto) if !passing.all_fit && passing.uniform_waste(room / 2) > LITTLE_WASTE => {
                Scheme::Chunks(passing.grouping(room / 2, true))
            }
            _ => Scheme::Uniform,
        };
        let reading = streams.then(|| passing.grouping(ahead, false));
        let grouping = if let Scheme::Chunks(grouping) = &scheme { Some(grouping) } else { reading.as_ref() };

        let batch = sampling.batching.size;
        let mixed_sources = samples.mix.as_ref().map_or(0, Mix::source_count);
        let is_shared = |cost: &Cost| cost.is_shared(&samples, streams.then_some(batch));
        // An order without windows leaves the whole buffer to the columns that fit it.
        let kept =
            if grouping.is_none() && !passing.all_fit { small(&costs, sampling.buffer, is_shared) } else { resident };
        let slots = costs.iter().zip(&kept).map(|(cost, &whole)| match grouping {
            _ if !is_shared(cost) => 0,
            _ if whole => cost.tiles,
            Some(grouping) => cost.window_slots(grouping, streams, batch, mixed_sources).min(cost.tiles),
            None => 0,
        });
        let mut slots: Vec<u64> = slots.collect();
        // Windows are sized so that two fit the buffer. If the columns still want far more, each gets a share of it.
        let most = sampling
            .buffer
            .max(UNCUT_BYTES)
            .saturating_mul(2)
            .saturating_add(schema.sample_bytes().saturating_mul(batch).saturating_mul(2));
        let wanted: f64 = costs.iter().zip(&slots).map(|(cost, &slots)| cost.tile_bytes as f64 * slots as f64).sum();
        if wanted > most as f64 {
            slots.iter_mut().for_each(|slots| *slots = (*slots as f64 * sampling.buffer as f64 / wanted) as u64);
        }

        let reading = reading.filter(|_| slots.iter().any(|&slots| slots > 0));
        let warning = (sampling.shuffle != Shuffle::Uniform).then(|| repeated_decoding(&schema, &columns)).flatten();
        let is_uniform = scheme == Scheme::Uniform;
        let order = Arc::new(Order::new(samples.clone(), scheme, reading.as_ref(), sampling.seed, sampling.batching));
        let columns = columns.into_iter().zip(slots).map(|(column, slots)| Column { slots: slots as usize, ..column });
        let (buffered, direct): (Vec<_>, Vec<_>) = columns.partition(|column| column.slots > 0);
        let (sparse, buffered): (Vec<_>, Vec<_>) = buffered.into_iter().partition(|it| it.variable(&schema).is_sparse);
        let direct: Vec<_> = direct.iter().flat_map(Column::variables).collect();
        let bundle = match direct[..] {
            [] => bundle::gathered_batches(&schema, batch),
            _ if is_uniform => bundle::batches(&schema, &direct, batch),
            _ => 1,
        };
        Self { schema, order, buffered: buffered.into(), sparse, bundle, warning }
    }

    /// The most memory that the buffer takes on one device.
    pub fn buffer_bytes(&self) -> u64 {
        self.buffered.iter().chain(&self.sparse).map(|column| column.tile_bytes() * column.slots as u64).sum()
    }
}

/// Cuts the largest tiles along the sample axis, if one of each column would not fit the buffer.
fn shorten_tiles(schema: &Schema, columns: &mut [Column], buffer: u64) {
    let bytes = |columns: &[Column]| {
        columns.iter().filter(|column| column.rows > Some(1)).map(Column::tile_bytes).fold(0, u64::saturating_add)
    };
    if bytes(columns) <= buffer.max(UNCUT_BYTES) {
        return;
    }
    while bytes(columns) > (buffer / 2).max(UNCUT_BYTES)
        && let Some(column) =
            columns.iter_mut().filter(|column| column.rows > Some(1)).max_by_key(|column| column.tile_bytes())
    {
        column.cut(schema, column.rows.unwrap_or(1).div_ceil(2));
    }
}

/// Says which array's chunks are decoded most often because [`shorten_tiles`] cut them, if any are.
fn repeated_decoding(schema: &Schema, columns: &[Column]) -> Option<String> {
    let (times, column) =
        columns.iter().map(|column| (column.tiles_per_chunk(schema), column)).max_by_key(|entry| entry.0)?;
    let array = column.array(schema);
    (times > 1).then(|| {
        format!(
            "{}: a sample's chunks of {:?} do not fit the shuffle buffer, so each is decoded {times} times an epoch or \
             more; give a larger `shuffle_buffer`, or store chunks that are shorter along the sample dimension",
            array.joined.parts[0].source.location,
            array.chunks()
        )
    })
}

/// For each column, whether it can stay in the buffer from one epoch to the next.
fn resident(costs: &[Cost], buffer: u64) -> Vec<bool> {
    // The bookkeeping of tiles does not decide whether the data fits, unless the tiles are very small.
    let bytes = |cost: &Cost| cost.tiles.saturating_mul(cost.column.value_bytes().max(cost.tile_bytes / 2));
    if costs.iter().map(bytes).fold(0, u64::saturating_add) <= buffer {
        vec![true; costs.len()]
    } else {
        small(costs, buffer / SMALL_SHARE, |_| true)
    }
}

/// Marks the smallest of the columns that are `wanted`, as many as fit `room` bytes together.
fn small(costs: &[Cost], mut room: u64, wanted: impl Fn(&Cost) -> bool) -> Vec<bool> {
    let mut by_size: Vec<usize> = (0..costs.len()).filter(|&column| wanted(&costs[column])).collect();
    let mut chosen = vec![false; costs.len()];
    by_size.sort_by_key(|&column| costs[column].total_bytes());
    for column in by_size {
        let Some(left) = room.checked_sub(costs[column].total_bytes()) else { break };
        (chosen[column], room) = (true, left);
    }
    chosen
}

/// The columns that the order must suit. They are those that do not stay in the buffer, or all of them if all stay.
struct Passing<'a> {
    schema: &'a Schema,
    samples: &'a Samples,
    costs: Vec<&'a Cost<'a>>,
    all_fit: bool,
}

impl<'a> Passing<'a> {
    fn new(schema: &'a Schema, samples: &'a Samples, costs: &'a [Cost<'a>], resident: &[bool]) -> Self {
        let all_fit = resident.iter().all(|whole| *whole);
        let costs = costs.iter().zip(resident).filter(|(_, whole)| all_fit || !**whole).map(|(cost, _)| cost).collect();
        Self { schema, samples, costs, all_fit }
    }

    /// How many times more a uniform order decodes than one by chunks with windows of `room` bytes would.
    fn uniform_waste(&self, room: u64) -> f64 {
        let run_length = self.lead().and_then(|lead| lead.column.rows).map_or(1, |rows| self.run_length(rows, room));
        let mut decoded = 0.0;
        let mut needed = 0.0;
        for cost in &self.costs {
            let bytes = cost.tile_bytes as f64;
            let alone = cost.rows_alone().1 * cost.across_alone();
            let is_grid = self.samples.crop.strides.is_some();
            let across =
                if is_grid { cost.across(cost.boxes, true) as f64 / cost.boxes as f64 } else { cost.across_alone() };
            decoded += alone * bytes;
            needed += if cost.is_shared(self.samples, None) {
                let rows = cost.column.rows.or(cost.store_length).unwrap_or(1);
                alone.min(cost.rows_in_runs(self.samples, run_length) / rows as f64 * across)
            } else {
                alone
            } * bytes;
        }
        decoded / needed
    }

    /// The largest column that has the sample axis. The runs follow its chunks.
    fn lead(&self) -> Option<&'a Cost<'a>> {
        self.costs.iter().copied().filter(|cost| cost.column.rows.is_some()).max_by_key(|cost| cost.total_bytes())
    }

    /// The most buffer memory that a run of this many samples needs. See [`Cost::along`] for `aligned`.
    fn run_bytes(&self, samples: u64, aligned: bool) -> u64 {
        self.costs
            .iter()
            .map(|cost| cost.of_run(samples, aligned).saturating_mul(cost.tile_bytes))
            .fold(0, u64::saturating_add)
            .max(1)
    }

    /// Groups the samples into runs, and the runs into windows of at most `room` bytes. If the order is to `mix`
    /// samples, each window needs several runs.
    fn grouping(&self, room: u64, mix: bool) -> Grouping {
        let boxes = self.costs[0].boxes;
        let lead = self.lead();
        let positions = lead
            .and_then(|lead| lead.column.rows)
            .map_or(1, |rows| if mix { self.run_length(rows, room) } else { rows });
        // The boxes of one position go into separate runs only if that makes the runs need less memory.
        let whole = positions.saturating_mul(boxes);
        let most = if mix { room / GRID_MIXED } else { room.max(UNCUT_BYTES) };
        let mut run = if self.run_bytes(whole, true) > most && boxes > 1 { boxes } else { whole };
        while boxes > 1 && run > 1 && self.run_bytes(run, true) > most.max(2 * self.run_bytes(1, true)) {
            run = run.div_ceil(2);
        }
        let (runs, bytes) = match lead.zip(self.samples.boxes_each()) {
            Some((lead, _)) if run >= boxes => (
                RunRule::Cells(tiling_along(lead.column.array(self.schema), lead.column.axes[0], positions)),
                self.run_bytes(whole, true),
            ),
            _ => (RunRule::Samples(run), self.run_bytes(run, false)),
        };
        Grouping { runs, window: (room / bytes).max(1) }
    }

    /// The shortest run, of at least `rows` positions, with which the other columns and the offsets waste little
    /// decoding.
    fn run_length(&self, rows: u64, room: u64) -> u64 {
        let moving = || self.costs.iter().filter_map(|cost| Some((cost, cost.column.rows?)));
        let waste = |positions: u64| {
            let sum = |tiles: &dyn Fn(&Cost, u64) -> f64| {
                moving().map(|(cost, rows)| tiles(cost, rows) * cost.total_bytes() as f64).sum::<f64>()
            };
            sum(&|cost, rows| cost.along(positions, true) as f64 * rows as f64 / positions as f64) / sum(&|_, _| 1.0)
        };
        let common = moving().fold(rows, |common, (_, rows)| (common / gcd(common, rows)).saturating_mul(rows));
        let bases = moving().map(|(_, rows)| rows).chain([common]);
        let mut lengths: Vec<u64> =
            bases.flat_map(|base| (0..32).map(move |doublings| base.saturating_mul(1 << doublings))).collect();
        let fits =
            |positions: u64| self.run_bytes(positions.saturating_mul(self.costs[0].boxes), true) <= room / LEAST_MIXED;
        lengths
            .retain(|&positions| positions > rows && positions <= self.schema.length / LEAST_MIXED && fits(positions));
        lengths.push(rows);
        lengths.sort_unstable();
        let enough = if self.schema.offsets.iter().all(|span| *span == (0..1)) { NO_WASTE } else { LITTLE_WASTE };
        lengths.into_iter().min_by(|&a, &b| waste(a).max(enough).total_cmp(&waste(b).max(enough))).unwrap_or(rows)
    }
}
