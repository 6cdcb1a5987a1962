//! What a caller asks one tensor of a batch to hold.

use crate::{DataType, Dim, Index};

/// One tensor of each batch.
///
/// Its axes are the sample, then the offset if there are offsets, then the variable if they are stacked, then the
/// rest of the array's. An array that lacks the sample dimension is the same in each sample.
///
/// ```
/// use zarrdirect::{DataType, Field};
///
/// let inputs = Field::stack(["t", "u"]).offsets([-1, 0]).mean(vec![250.0, 5.0]).std(vec![15.0, 12.0]);
/// let target = Field::new("t").offsets([1]).select("level", vec![3, 7]).dtype(DataType::BFloat16);
/// ```
///
/// The default is the source itself if that is an array, and otherwise the array that has the field's name.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Field {
    pub(super) names: Names,
    pub(super) offsets: Option<Vec<i64>>,
    pub(super) select: Vec<(Dim, Index)>,
    pub(super) concat: Option<Dim>,
    pub(super) mean: Option<Statistic>,
    pub(super) std: Option<Statistic>,
    pub(super) stats_dim: Option<Dim>,
    pub(super) dtype: Option<DataType>,
}

#[derive(Debug, Clone, Default)]
pub(super) enum Names {
    #[default]
    Implied,
    One(String),
    List(Vec<String>),
}

impl Field {
    /// The array of this name, or at this path in the store.
    pub fn new(name: impl Into<String>) -> Self {
        Self { names: Names::One(name.into()), ..Self::default() }
    }

    /// These arrays, stacked on a new axis unless [`Self::concat`] joins them.
    pub fn stack<S: Into<String>>(names: impl IntoIterator<Item = S>) -> Self {
        Self { names: Names::List(names.into_iter().map(Into::into).collect()), ..Self::default() }
    }

    /// Reads at each of these distances from the sample's position, on an axis of their own.
    pub fn offsets(self, offsets: impl IntoIterator<Item = i64>) -> Self {
        Self { offsets: Some(offsets.into_iter().collect()), ..self }
    }

    /// Takes only `index` along `dim`, of each array that has that dimension. One position drops the axis.
    pub fn select(mut self, dim: impl Into<Dim>, index: impl Into<Index>) -> Self {
        self.select.push((dim.into(), index.into()));
        self
    }

    /// Joins the arrays along `dim` instead of stacking them. One that lacks it counts as one position.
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

    /// The dimension that a vector of means or deviations runs along. Without it, it has one for each variable.
    pub fn stats_dim(self, dim: impl Into<Dim>) -> Self {
        Self { stats_dim: Some(dim.into()), ..self }
    }

    /// Casts to this type, after normalising.
    pub fn dtype(self, dtype: DataType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }
}

impl From<&str> for Field {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}

/// A mean or a standard deviation: a number, a vector or an array.
#[derive(Debug, Clone)]
pub struct Statistic {
    pub(super) shape: Vec<u64>,
    pub(super) values: Vec<f64>,
}

impl Statistic {
    /// Values in C order, which broadcast against one sample after its selection and before its crop.
    pub fn array(shape: impl Into<Vec<u64>>, values: impl Into<Vec<f64>>) -> Self {
        Self { shape: shape.into(), values: values.into() }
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
