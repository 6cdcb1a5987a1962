//! [Kerchunk](https://fsspec.github.io/kerchunk/spec.html) reference sets, in JSON and in Parquet.

mod scanner;
mod templates;

mod values;

mod json;
mod parquet;

pub use self::{json::open as open_json, parquet::open as open_parquet};
