//! TIFF's two predictors, under the codec names that tifffile and virtual-tiff write into references.
//!
//! A predictor stores each number as its difference from the one to its left, which compresses better. The horizontal
//! predictor is defined in section 14 of TIFF 6.0, and the floating-point one in Adobe's TIFF Technical Note 3.

use super::{document, element::Element, extension::Extension};
use crate::{
    DataType,
    error::{Result, bail, error},
};

/// A predictor, and the rows that it works on.
#[derive(Debug, Clone, Copy)]
pub struct Predictor {
    pub kind: PredictorKind,
    /// The axis that differences are taken along. The axes that are stored after it hold the bands of one pixel.
    ///
    /// [`Self::parse`] gives an axis of the array. In a finished codec chain it is an axis of the stored chunk.
    pub axis: usize,
    /// How many pixels lie between the two numbers of a difference. It is 1 except in DNG files.
    pub distance: usize,
    /// Bytes of one number.
    pub size: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PredictorKind {
    /// Numbers are subtracted as unsigned integers, which are stored in the foreign byte order if `swapped`.
    Horizontal { swapped: bool },
    /// Each row is split into planes of bytes, the most significant first, and bytes are subtracted. The result does
    /// not depend on the file's byte order.
    FloatingPoint,
}

impl Predictor {
    /// The predictor that `codec` names, if it names one. `order` lists the array's axes as the codec receives them.
    pub(super) fn parse(codec: &Extension, element: &Element, order: &[usize]) -> Result<Option<Self>> {
        let dtype = element.dtype;
        let (kind, suits_type) = match codec.name {
            "HorizontalDeltaCodec" | "imagecodecs_delta" => {
                (PredictorKind::Horizontal { swapped: element.foreign }, dtype.is_integer() || dtype.is_float())
            }
            "imagecodecs_floatpred" => (PredictorKind::FloatingPoint, dtype.is_float()),
            _ => return Ok(None),
        };
        codec.check_options(&["axis", "dist", "shape", "dtype"])?;
        let names_other_type = codec.option("dtype").is_some_and(|name| {
            name.as_str().and_then(|name| name.parse::<DataType>().ok()).is_none_or(|named| named != dtype)
        });
        if !suits_type || names_other_type || element.narrow.is_some() {
            bail!(Unsupported, "the codec {} cannot be read for {dtype}", document::excerpt(codec.value));
        }
        let invalid = |name| error!(Metadata, "the codec {} has an invalid {name:?}", document::excerpt(codec.value));
        // The codec's own shape may lack leading axes of length 1, so the axis is counted from the last.
        let rank = codec.option("shape").and_then(|shape| shape.as_array()).map_or(order.len(), Vec::len);
        let axis = codec.option("axis").map_or(Some(-1), |axis| axis.as_i64()).ok_or_else(|| invalid("axis"))?;
        let from_last = if axis < 0 { axis } else { axis - rank as i64 };
        let position = usize::try_from(order.len() as i64 + from_last).ok();
        let axis = *position.and_then(|position| order.get(position)).ok_or_else(|| invalid("axis"))?;
        let distance = codec.option("dist").map_or(Some(1), document::whole).filter(|dist| (1..=4).contains(dist));
        Ok(Some(Self { kind, axis, distance: distance.ok_or_else(|| invalid("dist"))? as usize, size: dtype.size() }))
    }
}

/// Refuses a predictor that states another shape than that of the `chunk`s, since its rows would then be others.
pub(super) fn check_shape(codec: &Extension, chunk: &[u64]) -> Result<()> {
    if codec.option("shape").is_some() {
        let shape = document::whole_numbers(&codec.configuration, "shape")?;
        if chunk.strip_suffix(&shape[..]).is_none_or(|leading| leading.iter().any(|&length| length != 1)) {
            bail!(Unsupported, "the codec {:?} has the shape {shape:?}, but the chunks have {chunk:?}", codec.name);
        }
    }
    Ok(())
}
