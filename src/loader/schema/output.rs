//! Works out a field's tensor: its shape, its type, and the conversion of its values.

use std::sync::Arc;

use super::{arrangement::Arrangement, statistics};
use crate::{
    Array, DataType, Tensor,
    error::{Result, error},
    loader::{Edges, Field, LoaderBuilder, view::Distance},
    plan::{Conversion, Normalisation},
    reader::Binding,
    zarr::{
        cf::Encoding,
        number::{Number, Scalar},
    },
};

/// The tensor that one field has in each batch.
pub struct FieldTensor {
    /// The shape of one sample, and below its number of elements.
    pub shape: Vec<u64>,
    pub elements: i64,
    pub dtype: DataType,
    normalise: Option<Arc<Normalisation>>,
    nan: Option<f64>,
    /// The element that fills what lies outside the data, if a sample can reach there.
    pub outside: Option<Scalar>,
    /// Whether the field is a CSR matrix, which takes the place of this tensor.
    pub stays_sparse: bool,
}

impl FieldTensor {
    /// Gives a field's tensor, and the step along each axis of one of its samples. The field is `arranged` in each
    /// source, and samples are taken from the sources that are `used`.
    pub fn new(
        field: &Field,
        arranged: &[&Arrangement],
        used: &[usize],
        options: &LoaderBuilder,
    ) -> Result<(Self, Vec<Distance>)> {
        let first = arranged[0];
        if let Some(other) = arranged.iter().find(|other| !other.is_like(first)) {
            let cause = error!(
                InvalidArgument,
                "its samples have the shape {:?}, but the first source's have {:?}; `crop` the axes that differ",
                other.shape,
                first.shape
            );
            return Err(other.arrays().next().expect("a field has an array").with_location(cause));
        }
        let used: Vec<_> = used.iter().map(|&source| arranged[source]).collect();
        let table = statistics::table(field, &used)?;
        let normalise = table.as_ref().map(|table| table.values.clone());
        let arrays = arranged.iter().flat_map(|source| source.arrays());
        let own = arrays.clone().map(|array| match array.dtype() {
            whole if normalise.is_some() && (whole.is_integer() || whole == DataType::Bool) => DataType::Float32,
            dtype => dtype,
        });
        let holds_codes = normalise.is_none() && arrays.clone().any(Array::is_categorical);
        let keeps_its_type = holds_codes || own.clone().any(DataType::is_time);
        let dtype = match field.dtype.or(options.dtype.filter(|_| !keeps_its_type)) {
            Some(dtype) => dtype,
            None => common_type(own)?,
        };
        for array in used.iter().flat_map(|source| source.arrays()) {
            let conversion =
                Conversion { normalise: normalise.clone(), nan: field.nan, ..Conversion::cast(array.dtype(), dtype) };
            let checked = conversion.check().and_then(|()| match normalise {
                Some(_) if options.decode_cf != Some(false) => check_unpacked(array),
                None if field.dtype.is_none() => check_unrounded(array.dtype(), dtype),
                _ => Ok(()),
            });
            array.check_aligned().and(checked).map_err(|error| array.with_location(error))?;
        }
        field.nan.map(|nan| element("nan", nan, dtype)).transpose()?;
        let outside = Some(element("outside", field.outside, dtype)?).filter(|_| options.edges == Edges::Pad);
        let elements = (Tensor::bytes_of(&first.shape, dtype)? / dtype.size()) as i64;
        let mut steps = vec![Distance::default(); first.shape.len()];
        let mut step = Distance { output: 1, stats: 1 };
        for axis in (0..steps.len()).rev() {
            let entries = table.as_ref().map_or(1, |table| table.shape[axis] as i64);
            steps[axis] = Distance { stats: if entries > 1 { step.stats } else { 0 }, ..step };
            step =
                Distance { output: step.output.saturating_mul(first.shape[axis] as i64), stats: step.stats * entries };
        }
        Ok((
            Self {
                shape: first.shape.clone(),
                elements,
                dtype,
                normalise,
                nan: field.nan,
                outside,
                stays_sparse: field.sparse,
            },
            steps,
        ))
    }

    /// Whether a cast is all that happens to the values.
    pub fn is_only_cast(&self) -> bool {
        self.normalise.is_none() && self.nan.is_none()
    }

    /// The conversion that makes this field's values of decoded ones of type `from`.
    pub fn conversion(&self, from: DataType) -> Conversion {
        Conversion { normalise: self.normalise.clone(), nan: self.nan, ..Conversion::cast(from, self.dtype) }
    }

    /// Prepares to read an array as this field's values, into a request's output of this number.
    pub fn bind<'a>(&self, array: &'a Array, output: usize) -> Result<Binding<'a>> {
        Ok(array.bind(output, self.dtype, self.normalise.clone())?.replacing_nan(self.nan))
    }
}

/// The value of an option as an element of `dtype`. For dates and durations, NaN stands for "not a time".
fn element(option: &str, value: f64, dtype: DataType) -> Result<Scalar> {
    let number =
        if dtype.is_time() && value.is_nan() { Number::Integer(i64::MIN.into()) } else { Number::Float(value) };
    let element =
        number.to_scalar(dtype.component()).filter(|_| dtype != DataType::Bool || value == 0.0 || value == 1.0);
    element.ok_or_else(|| {
        error!(InvalidArgument, "{option} is {value}, which {dtype} cannot hold; give another, or a `dtype`")
    })
}

/// Refuses to normalise stored numbers that stand for other values, since statistics are nearly always of those.
pub fn check_unpacked(array: &Array) -> Result<()> {
    let stored = array.layout().element.dtype;
    let is_packed = |encoding: Encoding| {
        encoding.scale.is_some_and(|scale| scale != 1.0)
            || encoding.offset.is_some_and(|offset| offset != 0.0)
            || encoding.stored != stored
    };
    if array.engine.settings.decode_cf
        || !Encoding::new(&array.joined.metadata, stored).ok().flatten().is_some_and(is_packed)
    {
        return Ok(());
    }
    Err(error!(
        InvalidArgument,
        "its values are packed (scale_factor, add_offset or _Unsigned), so mean and std would meet the stored numbers; \
         give decode_cf=True, or decode_cf=False if the statistics are of the stored numbers"
    ))
}

/// Refuses a loader's 16-bit float type for wide integers, which are usually labels or tokens.
fn check_unrounded(own: DataType, dtype: DataType) -> Result<()> {
    if !(own.is_integer() && own.size() >= 4 && dtype.is_float() && dtype.size() == 2) {
        return Ok(());
    }
    Err(error!(
        InvalidArgument,
        "the loader's dtype, {dtype}, would round its {own} values; give this field a dtype of its own, as in \
         Field(dtype=\"{own}\")"
    ))
}

/// The narrowest type that holds the values of all of these, as in NumPy.
fn common_type(dtypes: impl Iterator<Item = DataType> + Clone) -> Result<DataType> {
    use DataType::*;
    let holds = |wide: DataType, narrow: DataType| {
        let room = wide.component().size();
        let needed = narrow.component().size();
        match narrow {
            _ if wide == narrow => true,
            _ if wide.is_time() || narrow.is_time() || wide == Bool => false,
            Bool => true,
            _ if narrow.is_integer() && wide.is_integer() => {
                room > needed && (wide.is_signed() || narrow.is_unsigned())
            }
            _ if narrow.is_integer() => room > needed || room == 8,
            _ if wide.is_complex() => room >= needed,
            _ => wide.is_float() && narrow.is_float() && room > needed,
        }
    };
    let candidates = dtypes.clone().take(1).chain([
        UInt8, Int8, UInt16, Int16, UInt32, Int32, UInt64, Int64, Float16, Float32, Float64, Complex64, Complex128,
    ]);
    candidates.into_iter().find(|&wide| dtypes.clone().all(|narrow| holds(wide, narrow))).ok_or_else(|| {
        let names: std::collections::BTreeSet<String> = dtypes.map(|dtype| dtype.to_string()).collect();
        error!(InvalidArgument, "no type holds all of {names:?}; give `dtype`")
    })
}
