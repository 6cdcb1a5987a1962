//! The `templates` and `gen` of a version 1 reference set, which are written in Jinja.

use std::{collections::BTreeMap, ops::Range};

use minijinja::{Environment, UndefinedBehavior, Value, value::Kwargs};
use serde::Deserialize;

use super::super::table::{Entry, TableBuilder};
use crate::{
    error::{Error, Result, bail, error},
    limits,
};

/// The instructions that one template may run. A real one takes some ten.
const FUEL: u64 = 1000;

/// The products and filters that one template may have.
const MOST_OPERATORS: usize = 8;

/// The named templates of a set. One that has `{{` in it is a function of its keyword arguments.
pub struct Templates(Environment<'static>);

impl Templates {
    pub fn new(named: BTreeMap<String, String>) -> Self {
        let mut environment = sandbox();
        for (name, text) in named {
            if text.contains("{{") {
                let inner = sandbox();
                environment.add_function(name, move |arguments: Kwargs| inner.render_str(simple(&text)?, arguments));
            } else {
                environment.add_global(name, text);
            }
        }
        Self(environment)
    }

    /// The URL with its templates filled in, if it has any.
    pub fn expand(&self, url: &str) -> Result<Option<String>> {
        url.contains("{{").then(|| simple(url).and_then(|url| self.0.render_str(url, ())).map_err(unusable)).transpose()
    }
}

/// An environment that can load no file, and in which an unknown name is an error.
fn sandbox() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_fuel(Some(FUEL));
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment
}

/// Refuses a template with statements, or with many products and filters. Those could double a text again and again.
fn simple(text: &str) -> Result<&str, minijinja::Error> {
    if text.contains("{%") || text.matches(['*', '|']).count() > MOST_OPERATORS {
        return Err(minijinja::Error::new(minijinja::ErrorKind::InvalidOperation, "it is no simple expression"));
    }
    Ok(text)
}

fn unusable(cause: minijinja::Error) -> Error {
    error!(Metadata, "one of its templates cannot be rendered: {cause}")
}

/// One entry of `gen`, which makes a reference for each combination of the values of its dimensions.
#[derive(Deserialize)]
pub struct Generator {
    key: String,
    url: String,
    offset: Option<Value>,
    length: Option<Value>,
    dimensions: BTreeMap<String, GenDimension>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum GenDimension {
    List(Vec<Value>),
    Range {
        #[serde(default)]
        start: i64,
        stop: i64,
        step: Option<std::num::NonZeroI64>,
    },
}

impl GenDimension {
    fn len(&self) -> u64 {
        match *self {
            Self::List(ref values) => values.len() as u64,
            Self::Range { start, stop, step } => {
                let step = step.map_or(1, i64::from);
                if (stop > start) == (step > 0) { stop.abs_diff(start).div_ceil(step.unsigned_abs()) } else { 0 }
            }
        }
    }

    fn value(&self, index: u64) -> Value {
        match *self {
            Self::List(ref values) => values[index as usize].clone(),
            Self::Range { start, step, .. } => {
                start.wrapping_add(step.map_or(1, i64::from).wrapping_mul(index as i64)).into()
            }
        }
    }
}

/// Fails if the generators together would make too many references.
pub fn check_count(generators: &[Generator]) -> Result<()> {
    let count = generators.iter().map(Generator::len).fold(0, u64::saturating_add);
    if count > limits::GENERATED_REFERENCES {
        bail!(Limit, "its \"gen\" makes {count} references, past the limit of {}", limits::GENERATED_REFERENCES);
    }
    Ok(())
}

impl Generator {
    /// The count of references that it makes.
    pub fn len(&self) -> u64 {
        self.dimensions.values().map(GenDimension::len).fold(1, u64::saturating_mul)
    }

    /// Adds the references of these `numbers` to `table`.
    pub fn generate(&self, numbers: Range<u64>, templates: &Templates, table: &mut TableBuilder) -> Result<()> {
        let range = match (&self.offset, &self.length) {
            (Some(offset), Some(length)) => Some([offset.to_string(), length.to_string()]),
            (None, None) => None,
            _ => bail!(Metadata, "an entry of its \"gen\" has only one of \"offset\" and \"length\""),
        };
        let texts = [&self.key, &self.url].into_iter().chain(range.iter().flatten());
        let compiled =
            texts.map(|text| simple(text).and_then(|text| templates.0.template_from_str(text)).map_err(unusable));
        let compiled = compiled.collect::<Result<Vec<_>>>()?;
        for mut number in numbers {
            let values = Value::from_pairs(self.dimensions.iter().rev().map(|(name, dimension)| {
                let index = number % dimension.len();
                number /= dimension.len();
                (name.as_str(), dimension.value(index))
            }));
            let render = |which: usize| compiled[which].render(&values).map_err(unusable);
            let render_count = |which| -> Result<u64> {
                let text = render(which)?;
                text.trim().parse().map_err(|_| error!(Metadata, "its \"gen\" gives {text:.40} as a count of bytes"))
            };
            let url = table.pool.url(&render(1)?)?;
            let entry = match range {
                Some(_) => Entry::range(url, render_count(2)?, render_count(3)?)?,
                None => Entry::whole(url),
            };
            table.insert(&render(0)?, entry)?;
        }
        Ok(())
    }
}
