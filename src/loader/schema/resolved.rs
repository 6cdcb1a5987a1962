//! Finds the arrays of each field in one source, and the role of each of their axes.

use super::{
    arrangement::Arrangement,
    by_label,
    framing::{CropExtents, Framer},
};
use crate::{
    Dim,
    error::{Result, bail, error},
    loader::{
        Field, LoaderBuilder,
        sources::{Named, SampleDimension, SampleSource, unknown, widest},
        view::Role,
    },
    reader::check_alike,
};

/// The fields as one source has them.
#[derive(Clone)]
pub struct ResolvedFields {
    source: SampleSource,
    /// For each field, its arrays, each with the roles of its axes.
    arrays: Vec<Vec<(Named, Vec<Role>)>>,
}

impl ResolvedFields {
    /// Finds the arrays of each field, and in each the sample axis and the cropped ones.
    pub fn new(source: &SampleSource, fields: &[(String, Field)], options: &LoaderBuilder) -> Result<Self> {
        let arrays = fields.iter().map(|(name, field)| source.arrays_of(name, field));
        let arrays = arrays.collect::<Result<Vec<Vec<Named>>>>()?;
        let reference = widest(arrays.iter().flatten());
        let mut roles = roles(&arrays, reference, options)?.into_iter();
        let widest_dims = reference.dims.clone();
        let sample_axis = options.dim.as_ref().and_then(|dim| dim.find(&widest_dims));
        let samples_run_across =
            |joined: &Dim| matches!(joined, Dim::Axis(_)) && joined.find(&widest_dims) == sample_axis;
        let with_roles = |(mut array, roles): (Named, Vec<Role>)| {
            let joined = &array.array.joined;
            let joined_by_number = array.group.iter().flat_map(|group| &group.dim).any(samples_run_across);
            match roles.iter().position(|role| *role == Role::Sample) {
                _ if !joined_by_number || joined.parts.len() == 1 => {}
                // Joining by an axis number also joins arrays without the sample dimension, of which each store has a
                // copy.
                None => array.shape = array.array.layout().shape.clone(),
                Some(axis) if axis == joined.axis => {}
                Some(axis) => {
                    let cause = error!(InvalidArgument, "its sample dimension is axis {axis}; give `dim` by name");
                    return Err(array.array.with_location(cause));
                }
            }
            if array.shape == array.array.shape() {
                (1..joined.parts.len()).try_for_each(|part| joined.check_same_meaning(0, part))?;
            }
            Ok((array, roles))
        };
        let arrays = arrays.into_iter().map(|arrays| arrays.into_iter().zip(&mut roles).map(with_roles).collect());
        let mut arrays = arrays.collect::<Result<Vec<_>>>()?;
        by_label::assign(&mut arrays, fields, options, source)?;
        Ok(Self { source: source.clone(), arrays })
    }

    /// The fields in each of the stores that are joined along the sample dimension, if some array lacks that dimension
    /// and differs between them. Where one source has fewer stores than another, its last entries mean nothing.
    pub fn by_store(&self, sample_dims: &[SampleDimension]) -> Result<Option<Vec<Self>>> {
        let most = sample_dims.iter().map(|dim| dim.stores().count()).max();
        let Some(count @ 2..) = most else { return Ok(None) };
        let mut stores = None;
        for (field, arrays) in self.arrays.iter().enumerate() {
            for (number, (array, _)) in
                arrays.iter().enumerate().filter(|(_, (_, roles))| !roles.contains(&Role::Sample))
            {
                let Some(copies) = array.array.differing_copies()? else { continue };
                let copies: Vec<Named> = copies.into_iter().map(|copy| array.with_copy(copy)).collect();
                by_label::check_slices(&copies.iter().collect::<Vec<_>>(), false)?;
                for (store, copy) in stores.get_or_insert_with(|| vec![self.clone(); count]).iter_mut().zip(copies) {
                    store.arrays[field][number].0 = copy;
                }
            }
        }
        Ok(stores)
    }

    /// Refuses separate sources in which the numbers of some variable do not mean the same.
    pub fn check_alike(sources: &[&Self]) -> Result<()> {
        for (field, arrays) in sources[0].arrays.iter().enumerate() {
            for (number, (_, roles)) in arrays.iter().enumerate() {
                let named: Vec<_> = sources.iter().map(|source| &source.arrays[field][number].0).collect();
                by_label::check_slices(&named, true)?;
                let arrays: Vec<_> = named.iter().map(|named| &named.array).collect();
                let cropped: Vec<_> = (0..roles.len()).filter(|&axis| matches!(roles[axis], Role::Crop(_))).collect();
                check_alike(&arrays, &cropped)?;
            }
        }
        Ok(())
    }

    /// The arrays of all fields, one for each variable.
    pub fn all(&self) -> impl Iterator<Item = &(Named, Vec<Role>)> + Clone {
        self.arrays.iter().flatten()
    }

    /// Each array that has an axis of this role, with that axis.
    pub fn with_role(&self, role: Role) -> impl Iterator<Item = (&Named, usize)> {
        self.all().filter_map(move |(array, roles)| Some((array, roles.iter().position(|own| *own == role)?)))
    }

    /// How each field's arrays make up a sample, and what they say of the cropped dimensions.
    pub fn arrange(
        &self,
        fields: &[(String, Field)],
        options: &LoaderBuilder,
    ) -> Result<(Vec<Arrangement<'_>>, CropExtents)> {
        let all = self.all().map(|(array, _)| array);
        let mut framer = Framer::new(options, widest(all.clone()), all)?;
        let arranged = fields.iter().zip(&self.arrays).map(|((name, field), arrays)| {
            let arrangement = Arrangement::new(field, arrays, &self.source, &mut framer);
            arrangement.map_err(|error| arrays[0].0.array.with_location(error).within(format_args!("field {name:?}")))
        });
        Ok((arranged.collect::<Result<_>>()?, framer.finish()?))
    }

    /// The length of the sample dimension, on which the arrays must agree.
    pub fn length(&self) -> Result<u64> {
        let mut lengths = self.with_role(Role::Sample).map(|(array, axis)| (array, array.shape[axis]));
        let (first, length) = lengths.next().expect("some array has the sample dimension");
        let Some((other, theirs)) = lengths.find(|(_, theirs)| *theirs != length) else { return Ok(length) };
        Err(other.array.with_location(error!(
            InvalidArgument,
            "it has {theirs} positions along the sample dimension, but {:?} has {length}", first.name
        )))
    }
}

/// The role of each axis of each of the arrays.
fn roles(arrays: &[Vec<Named>], reference: &Named, options: &LoaderBuilder) -> Result<Vec<Vec<Role>>> {
    let all = arrays.iter().flatten();
    let mut roles: Vec<_> = all.clone().map(|array| vec![Role::Whole; array.dims.len()]).collect();
    let crops = options.crop.iter().enumerate().map(|(number, (dim, _))| ("crop", dim, Role::Crop(number)));
    for (option, dim, role) in options.dim.iter().map(|dim| ("dim", dim, Role::Sample)).chain(crops) {
        let mut found = false;
        for (array, roles) in all.clone().zip(&mut roles) {
            match array.axis(dim, reference).map(|axis| &mut roles[axis]) {
                Some(free @ Role::Whole) => (*free, found) = (role, true),
                // Counted from the end, an axis of the images may be the sample axis of their labels.
                Some(_) if array.dims.len() < reference.dims.len() => {}
                Some(Role::Sample) => {
                    bail!(InvalidArgument, "{dim} is the sample dimension and cannot be cropped; use offsets")
                }
                Some(_) => bail!(InvalidArgument, "crop names {dim} twice"),
                None => {}
            }
        }
        if !found {
            return Err(unknown(option, dim, all));
        }
    }
    Ok(roles)
}
