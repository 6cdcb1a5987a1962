//! How the loader's crop, flips and turns, and a field's scales, apply to the axes of each array.

use crate::{
    Dim,
    error::{Result, bail, error},
    loader::{
        Edges, Field, LoaderBuilder,
        crop::Point,
        geometry::gcd,
        sources::{Named, unknown},
        view::{Framing, Role},
    },
    plan::Indices,
};

/// A flipped dimension takes one bit of a sample's `flips`.
const MOST_FLIPS: usize = u32::BITS as usize;

/// Frames the arrays of one source, and finds the size of the ground that they all cover.
pub struct Framer<'a> {
    options: &'a LoaderBuilder,
    /// The array whose axes the numbers in the options stand for.
    reference: &'a Named,
    /// What is known of each cropped dimension, once an array has it.
    grounds: Vec<Option<Ground>>,
}

/// The cropped dimensions of one source.
pub struct CropExtents {
    /// The length of each, in the crop's pixels.
    pub lengths: Point,
    /// The number that origins must be multiples of along each.
    pub alignment: Point,
}

/// One cropped dimension, over the arrays seen so far.
#[derive(Clone, Copy)]
struct Ground {
    /// The least scale of any array, and that array's length.
    finest_scale: u64,
    finest_length: u64,
    /// How many of the crop's pixels every array covers. A coarse level may lack the last few.
    covered: u64,
    /// The least common multiple of the scales.
    alignment: u64,
}

impl<'a> Framer<'a> {
    /// Checks that each dimension of `flip` and `rot90` is one that some of the source's `arrays` has.
    pub fn new(
        options: &'a LoaderBuilder,
        reference: &'a Named,
        arrays: impl Iterator<Item = &'a Named> + Clone,
    ) -> Result<Self> {
        if options.flip.len() > MOST_FLIPS {
            bail!(Limit, "flip names {} dimensions, and at most {MOST_FLIPS} can be flipped", options.flip.len());
        }
        let turned = options.rot90.iter().flat_map(|(first, second)| [("rot90", first), ("rot90", second)]);
        for (option, dim) in options.flip.iter().map(|dim| ("flip", dim)).chain(turned) {
            if arrays.clone().all(|array| array.axis(dim, reference).is_none()) {
                return Err(unknown(option, dim, arrays));
            }
        }
        Ok(Self { options, reference, grounds: vec![None; options.crop.len()] })
    }

    /// The framing of each axis of an array, of which a field selects these `indices`. `widest` is the field's array
    /// whose axes the numbers in its `scale` stand for.
    pub fn frame(
        &mut self,
        field: &Field,
        widest: &Named,
        array: &Named,
        roles: &[Role],
        indices: &[Indices],
    ) -> Result<Vec<Framing>> {
        let mut framings: Vec<_> =
            indices.iter().map(|indices| Framing { len: indices.len(), scale: 1, flip: 0 }).collect();
        for (dim, scale) in &field.scale {
            match array.axis(dim, widest) {
                _ if *scale == 0 => bail!(InvalidArgument, "scale must be at least 1, but is 0 along {dim}"),
                Some(axis) if roles[axis] == Role::Sample => {
                    bail!(InvalidArgument, "scale names {dim}, the sample dimension")
                }
                Some(axis) => framings[axis].scale = *scale,
                None => {}
            }
        }
        for (axis, (role, framing)) in roles.iter().zip(&mut framings).enumerate() {
            if let Role::Crop(dimension) = *role {
                let cropped = self.cropped_len(dimension, array.dim(axis), framing.len, framing.scale);
                framing.len = cropped.map_err(|error| array.array.with_location(error))?;
            }
        }
        for (bit, dim) in self.options.flip.iter().enumerate() {
            match self.axis("flip", dim, field, widest, array, roles)? {
                Some(axis) if framings[axis].flip != 0 => bail!(InvalidArgument, "flip names {dim} twice"),
                Some(axis) => framings[axis].flip = 1 << bit,
                None => {}
            }
        }
        Ok(framings)
    }

    /// The two axes of an array that `rot90` turns, if it has them. `framings` are those of [`Self::frame`].
    pub fn turned_axes(
        &self,
        field: &Field,
        widest: &Named,
        array: &Named,
        roles: &[Role],
        framings: &[Framing],
    ) -> Result<Option<[usize; 2]>> {
        let Some((first, second)) = &self.options.rot90 else { return Ok(None) };
        let axis = |dim| self.axis("rot90", dim, field, widest, array, roles);
        let cause = match (axis(first)?, axis(second)?) {
            (None, None) => return Ok(None),
            (Some(a), Some(b)) if a == b => bail!(InvalidArgument, "rot90 names {first} twice"),
            (Some(a), Some(b)) if framings[a].len == framings[b].len => return Ok(Some([a, b])),
            (Some(a), Some(b)) => format!(
                "its samples have {} positions along {first} and {} along {second}; crop them to a square",
                framings[a].len, framings[b].len
            ),
            _ => format!("it has only one of {first} and {second}"),
        };
        Err(array.array.with_location(error!(InvalidArgument, "rot90 cannot turn it: {cause}")))
    }

    /// The axis of an array that a dimension of `flip` or `rot90` stands for.
    fn axis(
        &self,
        option: &str,
        dim: &Dim,
        field: &Field,
        widest: &Named,
        array: &Named,
        roles: &[Role],
    ) -> Result<Option<usize>> {
        let Some(axis) = array.axis(dim, self.reference) else { return Ok(None) };
        let concat_axis = field.concat.as_ref().and_then(|concat| array.axis(concat, widest));
        let is_narrower = array.dims.len() < self.reference.dims.len();
        match roles[axis] {
            // Counted from the end, an axis of the images may be the sample axis of their labels.
            Role::Sample if is_narrower && matches!(dim, Dim::Axis(_)) => Ok(None),
            Role::Sample => bail!(InvalidArgument, "{option} names {dim}, the sample dimension"),
            _ if concat_axis == Some(axis) => bail!(InvalidArgument, "{option} names {dim}, as `concat` does"),
            _ => Ok(Some(axis)),
        }
    }

    /// A sample's length along a cropped dimension, for an array that has `length` positions there at this `scale`.
    fn cropped_len(&mut self, dimension: usize, dim: Dim, length: u64, scale: u64) -> Result<u64> {
        let size = self.options.crop[dimension].1;
        let covered = length.saturating_mul(scale);
        let first = Ground { finest_scale: scale, finest_length: length, covered, alignment: scale };
        let ground = self.grounds[dimension].get_or_insert(first);
        let Ground { finest_scale, finest_length, .. } = *ground;
        if !size.is_multiple_of(scale) {
            bail!(InvalidArgument, "the crop of {size} along {dim} is no multiple of its scale, {scale}");
        }
        let at_scale = |scale| if scale == 1 { String::new() } else { format!(" at scale {scale}") };
        let own = format!("it has {length} positions along {dim}{}", at_scale(scale));
        if size > covered && self.options.edges != Edges::Pad {
            bail!(InvalidArgument, "{own}, which is less than the crop of {size}; edges=\"pad\" fills the rest");
        }
        // A level's length may be rounded either way, so it covers the true ground to within one of its pixels.
        let tolerance = if scale == finest_scale { 0 } else { (scale - 1).saturating_add(finest_scale - 1) };
        if covered.abs_diff(finest_length.saturating_mul(finest_scale)) > tolerance {
            bail!(
                InvalidArgument,
                "{own}, but another array has {finest_length}{}, so no crop is the same in both; `scale` says how much \
                 coarser a field is",
                at_scale(finest_scale)
            );
        }
        if scale < finest_scale {
            (ground.finest_scale, ground.finest_length) = (scale, length);
        }
        ground.covered = ground.covered.min(covered);
        // Every scale divides the crop, and so does their least common multiple.
        ground.alignment *= scale / gcd(ground.alignment, scale);
        Ok(size / scale)
    }

    /// What all the arrays that were framed say of the cropped dimensions.
    pub fn finish(self) -> Result<CropExtents> {
        // A padded grid should reach the last pixel of the finest level, even if a coarser level lacks it.
        let is_padded_grid = self.options.edges == Edges::Pad && self.options.stride.is_some();
        let extent_and_alignment = |ground: Option<Ground>| {
            let ground =
                ground.ok_or_else(|| error!(InvalidArgument, "`select` drops a cropped axis from every field"))?;
            let finest = ground.finest_length.saturating_mul(ground.finest_scale);
            Ok((if is_padded_grid { finest } else { ground.covered }, ground.alignment))
        };
        let (lengths, alignment) = self.grounds.into_iter().map(extent_and_alignment).collect::<Result<_>>()?;
        Ok(CropExtents { lengths, alignment })
    }
}
