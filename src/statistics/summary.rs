//! The statistics of one variable, and the form in which they are saved.

use serde::{Deserialize, Serialize};

use crate::{
    Label, Statistic,
    error::{Result, bail},
};

/// The statistics of one variable. Each list has a value for each position of the kept dimensions, in C order.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// The variable's name.
    pub name: String,
    /// The kept dimensions, in the array's order.
    pub dims: Vec<KeptDimension>,
    /// How many values are not NaN. Where none is, the other statistics are NaN.
    pub count: Vec<u64>,
    /// The mean.
    #[serde(with = "floats")]
    pub mean: Vec<f64>,
    /// The standard deviation, with the count as its divisor.
    #[serde(with = "floats")]
    pub std: Vec<f64>,
    /// The least value.
    #[serde(with = "floats")]
    pub min: Vec<f64>,
    /// The greatest value.
    #[serde(with = "floats")]
    pub max: Vec<f64>,
}

/// A dimension that statistics were not reduced along.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KeptDimension {
    /// The dimension's name. One that has none is called `axis_1` and so on.
    pub name: String,
    /// The number of positions.
    pub len: u64,
    /// The label of each position, if the store has labels.
    pub labels: Option<Vec<Label>>,
    /// `datetime64[ns]` or `timedelta64[ns]`, where the labels are such nanoseconds.
    pub time_type: Option<String>,
}

impl Summary {
    /// Returns the length of each kept dimension.
    pub fn shape(&self) -> Vec<u64> {
        self.dims.iter().map(|dim| dim.len).collect()
    }

    /// Returns one of this summary's lists, with its names and labels.
    pub(super) fn labelled(&self, values: Vec<f64>) -> Statistic {
        let label = |statistic: Statistic, (axis, dim): (usize, &KeptDimension)| {
            dim.labels
                .iter()
                .fold(statistic.dim(axis, &dim.name), |statistic, labels| statistic.labels(axis, labels.clone()))
        };
        self.dims.iter().enumerate().fold(Statistic::array(self.shape(), values), label)
    }

    /// Checks that a summary from a file has as many values and labels as its shape says.
    pub(super) fn check(&self) -> Result<()> {
        let results = self.shape().into_iter().try_fold(1, u64::checked_mul);
        let lengths = [self.count.len(), self.mean.len(), self.std.len(), self.min.len(), self.max.len()];
        let has_its_labels = |dim: &KeptDimension| dim.labels.as_ref().is_none_or(|it| it.len() as u64 == dim.len);
        if lengths.iter().any(|&len| Some(len as u64) != results) || !self.dims.iter().all(has_its_labels) {
            bail!(InvalidArgument, "the values or labels of {:?} do not fit its shape, {:?}", self.name, self.shape());
        }
        Ok(())
    }
}

/// Lists of floats in JSON, where NaN and the infinities are texts.
mod floats {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};
    use serde_json::Value;

    pub fn serialize<S: Serializer>(values: &[f64], serializer: S) -> Result<S::Ok, S::Error> {
        serializer
            .collect_seq(values.iter().map(|&it| if it.is_finite() { it.into() } else { Value::from(it.to_string()) }))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<f64>, D::Error> {
        let float = |value: Value| {
            let float = value.as_f64().or_else(|| value.as_str()?.parse().ok());
            float.ok_or_else(|| D::Error::custom(format!("{value} is no number")))
        };
        Vec::deserialize(deserializer)?.into_iter().map(float).collect()
    }
}
