//! The description of one tensor of a batch, and of the statistics that normalise it.

use super::offset::Offset;
use crate::{
    DataType, Dim, Index, Sel,
    error::{Result, bail},
    reader::Label,
};

/// A description of one tensor that each batch has.
///
/// The tensor's axes are the sample, then the offset if there are offsets, then the variable if variables are stacked,
/// and then the array's other axes. An array that lacks the sample dimension is the same in each sample.
///
/// ```
/// use zarrdirect::{DataType, Field};
///
/// let inputs = Field::stack(["t", "u"]).offsets([-1, 0]).mean(vec![250.0, 5.0]).std(vec![15.0, 12.0]);
/// let target = Field::new("t").offsets([1]).select("level", vec![3, 7]).dtype(DataType::BFloat16);
/// ```
///
/// The default field is the source itself if that is an array, and otherwise the array that has the field's name.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Field {
    pub(super) names: Names,
    /// The offsets as counts of positions. Those that are given as durations are filled in when a loader is made.
    pub(super) offsets: Option<Vec<i64>>,
    pub(super) given_offsets: Vec<Offset>,
    pub(super) select: Vec<(Dim, Index)>,
    pub(super) sel: Vec<(Dim, Sel)>,
    pub(super) sparse: bool,
    pub(super) concat: Option<Dim>,
    pub(super) mean: Option<Statistic>,
    pub(super) std: Option<Statistic>,
    pub(super) stats_dim: Option<Dim>,
    pub(super) dtype: Option<DataType>,
    pub(super) nan: Option<f64>,
    pub(super) outside: f64,
    pub(super) scale: Vec<(Dim, u64)>,
}

#[derive(Debug, Clone, Default)]
pub(super) enum Names {
    #[default]
    Implied,
    One(String),
    List(Vec<String>),
}

impl Field {
    /// A field of the array that has this name or path in the store.
    pub fn new(name: impl Into<String>) -> Self {
        Self { names: Names::One(name.into()), ..Self::default() }
    }

    /// A field of these arrays, which are stacked on a new axis unless [`Self::concat`] joins them.
    pub fn stack<S: Into<String>>(names: impl IntoIterator<Item = S>) -> Self {
        Self { names: Names::List(names.into_iter().map(Into::into).collect()), ..Self::default() }
    }

    /// Reads at each of these distances from the sample's position, on an axis of their own. They count
    /// positions, or are durations such as `"-6h"`.
    pub fn offsets(self, offsets: impl IntoIterator<Item = impl Into<Offset>>) -> Self {
        let given_offsets: Vec<Offset> = offsets.into_iter().map(Into::into).collect();
        let offsets = Some(given_offsets.iter().map(|offset| offset.steps().unwrap_or(0)).collect());
        Self { offsets, given_offsets, ..self }
    }

    /// Takes only `index` along `dim`, of each array that has that dimension. One position drops the axis.
    pub fn select(mut self, dim: impl Into<Dim>, index: impl Into<Index>) -> Self {
        self.select.push((dim.into(), index.into()));
        self
    }

    /// Takes only these labels along `dim`, of each array that has that dimension. They are looked up in each store, so
    /// the stores may order them differently. It goes before the loader's `sel` for that dimension.
    pub fn sel(mut self, dim: impl Into<Dim>, labels: impl Into<Sel>) -> Self {
        self.sel.push((dim.into(), labels.into()));
        self
    }

    /// Whether a CSR matrix of AnnData stays sparse, as [`Batch::csr`](crate::Batch::csr) gives it. By default, its rows
    /// are dense.
    pub fn sparse(self, sparse: bool) -> Self {
        Self { sparse, ..self }
    }

    /// Joins the arrays along `dim` instead of stacking them. An array that lacks `dim` counts as one position.
    pub fn concat(self, dim: impl Into<Dim>) -> Self {
        Self { concat: Some(dim.into()), ..self }
    }

    /// Subtracts this from the values. Normalised integers become `Float32`.
    pub fn mean(self, mean: impl Into<Statistic>) -> Self {
        Self { mean: Some(mean.into()), ..self }
    }

    /// Divides the values by this, after the mean is subtracted.
    pub fn std(self, std: impl Into<Statistic>) -> Self {
        Self { std: Some(std.into()), ..self }
    }

    /// Names the dimension that a vector of means or deviations runs along. By default a vector has a value for each
    /// variable.
    pub fn stats_dim(self, dim: impl Into<Dim>) -> Self {
        Self { stats_dim: Some(dim.into()), ..self }
    }

    /// Casts the values to this type, after normalising.
    pub fn dtype(self, dtype: DataType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Replaces each NaN by this value, after normalising. The field's type must hold it.
    pub fn nan(self, value: f64) -> Self {
        Self { nan: Some(value), ..self }
    }

    /// Sets the value of what lies outside the data, with [`Edges::Pad`](super::Edges::Pad). It is not normalised, and
    /// the field's type must hold it. The default is 0.
    pub fn outside(self, value: f64) -> Self {
        Self { outside: value, ..self }
    }

    /// Says that along `dim`, one of this field's pixels covers `factor` of the crop's. With a crop of 256 and a factor
    /// of 2 the field is 128 wide, and covers the same ground as the other fields.
    pub fn scale(mut self, dim: impl Into<Dim>, factor: u64) -> Self {
        self.scale.push((dim.into(), factor));
        self
    }
}

impl From<&str> for Field {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}

/// A mean or a standard deviation: a number, a vector or an array, or one of those for each variable.
///
/// Plain values apply by position. Axes that have a name or labels are matched with the store's, in any order, and may
/// hold more than the field selects:
///
/// ```
/// use zarrdirect::{Field, Statistic};
///
/// let mean = Statistic::array([2, 3], [5.0, 8.0, 11.0, 250.0, 265.0, 280.0])
///     .names(0, ["u", "t"])
///     .dim(1, "level")
///     .coordinate(1, [500.0, 700.0, 850.0]);
/// let field = Field::stack(["t", "u"]).select("level", vec![2, 0]).mean(mean);
/// ```
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct Statistic {
    pub(super) shape: Vec<u64>,
    pub(super) values: Vec<f64>,
    /// The names and labels of the first axes, as far as they are given.
    pub(super) axes: Vec<StatisticAxis>,
    /// Each variable's own statistic. If this is set, the other members mean nothing.
    pub(super) by_name: Option<Vec<(String, Statistic)>>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct StatisticAxis {
    pub name: Option<String>,
    pub labels: Option<Vec<Label>>,
}

impl StatisticAxis {
    pub const NONE: Self = Self { name: None, labels: None };
}

impl Statistic {
    /// An array of values in C order, which broadcasts against one sample after its selection and before its crop.
    pub fn array(shape: impl Into<Vec<u64>>, values: impl Into<Vec<f64>>) -> Self {
        Self { shape: shape.into(), values: values.into(), axes: Vec::new(), by_name: None }
    }

    /// A statistic for each of the field's variables, by its name.
    pub fn by_name<N: Into<String>, S: Into<Self>>(entries: impl IntoIterator<Item = (N, S)>) -> Self {
        let entries = entries.into_iter().map(|(name, statistic)| (name.into(), statistic.into()));
        Self { by_name: Some(entries.collect()), ..Self::array([0], []) }
    }

    /// Says that an axis runs along the dimension of this name.
    pub fn dim(mut self, axis: usize, name: impl Into<String>) -> Self {
        self.axis(axis).name = Some(name.into());
        self
    }

    /// Labels an axis with values of a coordinate. Dates and durations are nanoseconds.
    pub fn coordinate(mut self, axis: usize, values: impl IntoIterator<Item = f64>) -> Self {
        self.axis(axis).labels = Some(values.into_iter().map(Label::Number).collect());
        self
    }

    /// Labels an axis with the names of variables or channels, or with the texts of a coordinate.
    pub fn names<S: Into<String>>(mut self, axis: usize, names: impl IntoIterator<Item = S>) -> Self {
        self.axis(axis).labels = Some(names.into_iter().map(|name| Label::Text(name.into())).collect());
        self
    }

    /// Labels an axis with numbers or texts.
    pub(crate) fn labels(mut self, axis: usize, labels: Vec<Label>) -> Self {
        self.axis(axis).labels = Some(labels);
        self
    }

    /// The name and labels of an axis. An axis beyond the shape is kept just past it, for [`Self::check`] to refuse.
    fn axis(&mut self, axis: usize) -> &mut StatisticAxis {
        let axis = axis.min(self.shape.len());
        self.axes.resize(self.axes.len().max(axis + 1), StatisticAxis::NONE);
        &mut self.axes[axis]
    }

    /// Checks that the values and the labels fit the shape.
    pub(super) fn check(&self) -> Result<()> {
        let Self { shape, values, axes, .. } = self;
        if shape.iter().try_fold(1u64, |count, &length| count.checked_mul(length)) != Some(values.len() as u64) {
            bail!(InvalidArgument, "it has {} values, which make no array of shape {shape:?}", values.len());
        }
        let fits = |(axis, &length): (&StatisticAxis, &u64)| {
            axis.labels.as_ref().is_none_or(|labels| labels.len() as u64 == length)
        };
        if axes.len() > shape.len() || !axes.iter().zip(shape).all(fits) {
            bail!(InvalidArgument, "its names or labels do not fit its shape, {shape:?}");
        }
        Ok(())
    }
}

impl From<f64> for Statistic {
    fn from(value: f64) -> Self {
        Self::array([], [value])
    }
}

impl From<Vec<f64>> for Statistic {
    fn from(values: Vec<f64>) -> Self {
        Self::array([values.len() as u64], values)
    }
}
