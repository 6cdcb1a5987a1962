//! Interprets the quirks of the metadata that netCDF-C's Zarr writer produces.

use super::{extension::Extension, metadata::ArrayMetadata};
use crate::error::{Result, bail};

/// Common fill values, rounded to six digits as in netCDF-C's metadata, and exact as in the chunks. They are netCDF's
/// default, and the largest `float32` and `float64`, which GDAL and ArcGIS use.
const ROUNDED_FILLS: [(f64, f64); 3] =
    [(9.96921e36, 9.969_209_968_386_869e36), (3.40282e38, f32::MAX as f64), (1.79769e308, f64::MAX)];

/// Returns the common fill value, of either sign, that netCDF-C rounds to this number.
pub fn unrounded_fill(declared: f64) -> Option<f64> {
    let (_, exact) = ROUNDED_FILLS.into_iter().find(|(rounded, _)| *rounded == declared.abs())?;
    Some(exact.copysign(declared))
}

/// Refuses a v2 shuffle filter whose `elementsize` of 0 may not be netCDF-C's.
///
/// netCDF-C writes 0 for the size of the array's type, but to numcodecs 0 means no shuffle. So a document that
/// zarr-python wrote or rewrote could mean either, unless NCZarr's own fields show where the chunks came from.
pub fn check_zero_shuffle(metadata: &ArrayMetadata, shuffle: &Extension) -> Result<()> {
    let mut keys = metadata.document.keys().chain(metadata.attributes.keys());
    let is_nczarr = keys.any(|key| key.to_lowercase().starts_with("_nczarr"));
    // zarr-python 3 spells out the default separator, and zarr-python 2 sorts the keys. netCDF-C does neither.
    let by_zarr_python = metadata.document.get("dimension_separator").is_some_and(|separator| separator == ".")
        || shuffle.configuration.keys().next().is_some_and(|key| key == "elementsize");
    if by_zarr_python && !is_nczarr {
        bail!(
            Metadata,
            "the shuffle filter's \"elementsize\" is 0, which is ambiguous; set it to the size of the data type if \
             netCDF-C wrote the chunks, or to 1 if numcodecs did"
        );
    }
    Ok(())
}
