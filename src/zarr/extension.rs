//! Parses the named, configurable parts of metadata: codecs, chunk grids, key encodings and data types.

use serde_json::Value;

use super::document::{self, Object};
use crate::error::{Result, bail, error};

/// A v3 extension point, or a v2 codec.
pub struct Extension<'a> {
    pub name: &'a str,
    pub configuration: Object,
    /// The fields of a v3 object other than its name and configuration.
    stray_fields: Vec<&'a String>,
    /// The whole JSON value, as it is in the metadata.
    pub value: &'a Value,
}

impl<'a> Extension<'a> {
    /// Parses a v3 extension, which is an object with a name, or just the name.
    pub fn from_v3(value: &'a Value) -> Result<Self> {
        let name = value.as_str().or_else(|| value.get("name")?.as_str());
        let name = name.ok_or_else(|| error!(Metadata, "{} has no name", document::excerpt(value)))?;
        let configuration = document::optional_object(value.get("configuration").cloned(), "configuration")?;
        let fields = value.as_object().into_iter().flat_map(Object::keys);
        let stray_fields = fields.filter(|key| !["name", "configuration", "must_understand"].contains(&key.as_str()));
        Ok(Self { name, configuration, stray_fields: stray_fields.collect(), value })
    }

    /// Parses a v2 codec, which is an object with its options beside its `id`.
    pub fn from_v2(value: &'a Value) -> Result<Self> {
        let name = value.get("id").and_then(Value::as_str);
        let name = name.ok_or_else(|| error!(Metadata, "the codec {} has no id", document::excerpt(value)))?;
        let configuration = value.as_object().cloned().unwrap_or_default();
        Ok(Self { name, configuration, stray_fields: Vec::new(), value })
    }

    /// Returns the option of this name, unless it is absent or null.
    pub fn option(&self, name: &str) -> Option<&Value> {
        self.configuration.get(name).filter(|value| !value.is_null())
    }

    /// Returns the index in `words` of the value of the option `name`. Any other value is an error.
    pub fn choice(&self, name: &str, words: &[&str]) -> Result<Option<usize>> {
        let find = |value: &Value| {
            let unknown = || error!(Metadata, "{name:?} is {}, not one of {words:?}", document::excerpt(value));
            words.iter().position(|word| value == word).ok_or_else(unknown)
        };
        self.option(name).map(find).transpose()
    }

    /// Refuses an option that is misplaced or not among the `known`, since it may change what the stored bytes mean.
    pub fn check_options(&self, known: &[&str]) -> Result<()> {
        if let Some(field) = self.stray_fields.first() {
            bail!(Metadata, "{:?} has the field {field:?} outside its \"configuration\"", self.name);
        }
        // Early versions of numcodecs left their `id` among the options of a v3 codec.
        let is_unknown = |key: &&String| *key != "id" && !known.contains(&key.as_str()) && self.option(key).is_some();
        match self.configuration.keys().find(is_unknown) {
            Some(key) => bail!(Unsupported, "{:?} has the unknown option {key:?}; known are {known:?}", self.name),
            None => Ok(()),
        }
    }
}

/// Whether a reader that does not know this field or extension may ignore it.
pub fn is_optional(value: &Value) -> bool {
    value.get("must_understand") == Some(&Value::Bool(false))
}
