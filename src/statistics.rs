//! The mean, standard deviation, extremes and count of whole variables, in one pass over their stores.
//!
//! [`variable`] resolves the labels, [`blocks`] cuts the selection along the chunks, and [`pass`] reads and summarises
//! the blocks. The results are a [`Summary`] for each variable.

mod blocks;
mod pass;
mod summary;
mod variable;

use std::{fs, io::Write, path::Path};

use pass::Pass;
use serde::{Deserialize, Serialize};
pub use summary::{KeptDimension, Summary};
use variable::Variable;

use crate::{
    Array, Dim, Error, Loader, LoaderBuilder, LoaderSource, OpenOptions, Sel, Statistic,
    cpu::Moments,
    error::{Result, bail, error},
    loader,
    runtime::warn,
};

/// The version of the saved form.
const VERSION: u64 = 1;

/// Begins to describe the statistics of a source, which is anything that a [`Loader`] reads.
///
/// ```no_run
/// use zarrdirect::{Field, statistics};
///
/// let train = statistics("era5/*.zarr").names(["t", "u"]).dim("time").sel("time", "1979"..="2019");
/// let stats = train.keep("level").compute()?;
/// let inputs = Field::stack(["t", "u"]).mean(stats.mean()).std(stats.std());
/// stats.save("statistics.json")?;
/// # Ok::<(), zarrdirect::Error>(())
/// ```
pub fn statistics(source: impl Into<LoaderSource>) -> StatisticsBuilder {
    StatisticsBuilder { sources: Loader::builder(source).each_source(), names: None, sel: Vec::new(), keep: Vec::new() }
}

/// The options of [`statistics`].
#[derive(Debug, Clone)]
#[must_use = "nothing is read until `compute` is called"]
pub struct StatisticsBuilder {
    /// The sources are opened as a loader would open them.
    sources: LoaderBuilder,
    names: Option<Vec<String>>,
    sel: Vec<(Dim, Sel)>,
    keep: Vec<Dim>,
}

impl StatisticsBuilder {
    /// Chooses the arrays to summarise. The default is the source if that is an array, and otherwise its data
    /// variables.
    pub fn names<S: Into<String>>(self, names: impl IntoIterator<Item = S>) -> Self {
        Self { names: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Joins the stores along this dimension. Without one, the values of all stores are pooled, whatever their shapes.
    pub fn dim(self, dim: impl Into<Dim>) -> Self {
        Self { sources: self.sources.dim(dim), ..self }
    }

    /// Takes only these labels along `dim`, of each array that has that dimension.
    pub fn sel(mut self, dim: impl Into<Dim>, labels: impl Into<Sel>) -> Self {
        self.sel.push((dim.into(), labels.into()));
        self
    }

    /// Gives a result for each position along `dim`, for each array that has that dimension.
    pub fn keep(mut self, dim: impl Into<Dim>) -> Self {
        self.keep.push(dim.into());
        self
    }

    /// Sets how to open sources that are paths.
    pub fn open_options(self, options: OpenOptions) -> Self {
        Self { sources: self.sources.open_options(options), ..self }
    }

    /// Sets whether to decode packed values. Packed arrays are refused unless they are decoded, or this is set to
    /// `false`.
    pub fn decode_cf(self, decode_cf: bool) -> Self {
        Self { sources: self.sources.decode_cf(decode_cf), ..self }
    }

    /// Reads the selected data once, on the CPU and in bounded memory. NaN is skipped.
    pub fn compute(self) -> Result<Statistics> {
        let opened = loader::open_variables(&self.sources, self.names.as_deref())?;
        let firsts: Vec<&Array> = opened.variables.iter().map(|(_, arrays)| &arrays[0]).collect();
        let named = self.sel.iter().map(|(dim, _)| ("sel", dim)).chain(self.keep.iter().map(|dim| ("keep", dim)));
        for (option, dim) in named {
            let axes = firsts.iter().map(|array| array.labelled_axis(dim)).collect::<Result<Vec<_>>>()?;
            if axes.iter().all(Option::is_none) && !opened.has_dimension(dim)? {
                let widest = firsts.iter().max_by_key(|array| array.dims().len()).expect("there is a variable");
                return Err(widest.with_location(dim.unknown(widest.dims()).within(option)));
            }
        }
        let variables =
            opened.variables.into_iter().map(|(name, arrays)| Variable::new(name, arrays, &self.sel, &self.keep));
        let variables = variables.collect::<Result<Vec<_>>>()?;

        let mut pass = Pass::default();
        for variable in &variables {
            let table = pass.add_table(variable.dims.iter().map(|dim| dim.len as usize).product());
            variable.sources.iter().try_for_each(|(array, taken)| pass.read(array, taken, table))?;
        }
        let variables = variables.into_iter().zip(pass.finish()?).map(|(variable, table)| summarise(variable, &table));
        Ok(Statistics { version: VERSION, is_of_an_array: opened.is_an_array, variables: variables.collect() })
    }
}

fn summarise(Variable { name, dims, sources }: Variable, table: &[Moments]) -> Summary {
    let [mean, std, min, max] = [0, 1, 2, 3].map(|which| table.iter().map(|it| it.finish()[which]).collect::<Vec<_>>());
    let undecoded = sources.iter().flat_map(|(array, _)| &array.joined.parts).filter_map(|it| it.meaning.as_ref().ok());
    let mut missing = undecoded.flatten().flat_map(|encoding| &encoding.missing).map(|missing| missing.float);
    if let Some(value) = missing.find(|value| min.contains(value) || max.contains(value)) {
        warn(format!("the statistics of {name:?} count its missing value, {value}; decode_cf=True skips it"));
    }
    Summary { name, dims, count: table.iter().map(|moments| moments.count).collect(), mean, std, min, max }
}

/// The results of [`statistics`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Statistics {
    #[serde(rename = "zarrdirect_statistics")]
    version: u64,
    is_of_an_array: bool,
    variables: Vec<Summary>,
}

impl Statistics {
    /// Returns the results of each variable, in the order of the names.
    pub fn variables(&self) -> &[Summary] {
        &self.variables
    }

    /// Returns the results of the variable of this name.
    pub fn get(&self, name: &str) -> Option<&Summary> {
        self.variables.iter().find(|summary| summary.name == name)
    }

    /// Returns whether the source was an array and no group. The one result then serves a field of any name.
    pub fn is_of_an_array(&self) -> bool {
        self.is_of_an_array
    }

    /// Returns the means with their names and labels, for [`Field::mean`](crate::Field::mean).
    pub fn mean(&self) -> Statistic {
        self.by_name(|summary| &summary.mean)
    }

    /// Returns the standard deviations with their names and labels, for [`Field::std`](crate::Field::std).
    pub fn std(&self) -> Statistic {
        self.by_name(|summary| &summary.std)
    }

    /// Returns the least values, with their names and labels.
    pub fn min(&self) -> Statistic {
        self.by_name(|summary| &summary.min)
    }

    /// Returns the greatest values, with their names and labels.
    pub fn max(&self) -> Statistic {
        self.by_name(|summary| &summary.max)
    }

    fn by_name(&self, values: impl Fn(&Summary) -> &Vec<f64>) -> Statistic {
        let labelled = |summary: &Summary| summary.labelled(values(summary).clone());
        match &self.variables[..] {
            [only] if self.is_of_an_array => labelled(only),
            all => Statistic::by_name(all.iter().map(|summary| (summary.name.clone(), labelled(summary)))),
        }
    }

    /// Returns the statistics as JSON, from which [`Self::from_json`] restores every bit.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("statistics are plain data")
    }

    /// Parses what [`Self::to_json`] gave.
    pub fn from_json(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            zarrdirect_statistics: u64,
        }
        let refused = |cause: serde_json::Error| error!(InvalidArgument, "these are no saved statistics: {cause}");
        let version = serde_json::from_str::<Versioned>(text).map_err(refused)?.zarrdirect_statistics;
        if version != VERSION {
            bail!(InvalidArgument, "the statistics were saved in version {version}, and this release reads {VERSION}");
        }
        let statistics: Self = serde_json::from_str(text).map_err(refused)?;
        statistics.variables.iter().try_for_each(Summary::check)?;
        Ok(statistics)
    }

    /// Writes the statistics to a JSON file. The file is replaced at once, so several ranks may save to one path.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let write = || {
            let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
            let create = |draft: &Path| fs::File::create_new(draft);
            let mut draft = tempfile::Builder::new().make_in(folder, create)?;
            draft.write_all(self.to_json().as_bytes())?;
            draft.as_file().sync_all()?;
            draft.persist(path).map(drop).map_err(std::io::Error::from)
        };
        write().map_err(|cause| Error::from(cause).at(&path.to_string_lossy(), ""))
    }

    /// Reads a file that [`Self::save`] wrote.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let text = fs::read(&path).map_err(Error::from);
        let statistics = text.and_then(|bytes| Self::from_json(&String::from_utf8_lossy(&bytes)));
        statistics.map_err(|error| error.at(&path.as_ref().to_string_lossy(), ""))
    }
}
