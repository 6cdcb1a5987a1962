//! Opens what a loader reads, and finds the arrays that its fields name.

mod defaults;
mod named;

use std::path::PathBuf;

pub use named::{Named, SampleDimension, unknown, widest};

use super::{
    Field,
    field::Names,
    options::{EpisodeEnds, LoaderBuilder, LoaderSource, SourceKind},
};
use crate::{
    Dim, Node, OpenOptions,
    error::{Result, bail, error},
};

/// The name of the one field of an array that is given no fields.
const ARRAY_FIELD: &str = "data";

/// What the fields of a sample are read from. A loader has one for all samples, or one for each if it has no `dim`.
#[derive(Clone)]
pub enum SampleSource {
    One(Node),
    /// Several *sides*, each with the name that begins the names of its arrays.
    SideBySide(Vec<(String, Node)>),
}

/// The stores of a loader's source, or of one of its sides.
pub struct StoreList {
    pub side: Option<String>,
    /// The absolute paths or URLs that open the same stores again, whatever a glob comes to match. Handles have none.
    pub paths: Vec<PathBuf>,
    /// The location of each joined store, or of each sample's source.
    pub locations: Vec<String>,
}

impl SampleSource {
    /// The node that holds the array `name`, and that array's path within it. A side's own name has no path.
    pub fn node_of<'a>(&self, name: Option<&'a str>) -> Result<(Option<&str>, &Node, Option<&'a str>)> {
        let sides = match self {
            Self::One(node) => return Ok((None, node, name)),
            Self::SideBySide(sides) => sides,
        };
        let name = name.unwrap_or_default().trim_matches('/');
        let (first, path) = name.split_once('/').map_or((name, None), |(first, path)| (first, Some(path)));
        let (side, node) = sides.iter().find(|(side, _)| side == first).ok_or_else(|| {
            let sides: Vec<_> = sides.iter().map(|(side, _)| side).collect();
            let example = format!("{}/{name}", sides[0]);
            error!(
                UnknownName,
                "{name:?} must begin with the name of a source, as {example:?} does; there are {sides:?}"
            )
        })?;
        Ok((Some(side), node, path))
    }

    /// The array of this name, or else the source itself.
    pub fn array(&self, name: Option<&str>) -> Result<Named> {
        let (side, node, path) = self.node_of(name)?;
        Ok(side.into_iter().fold(Named::new(node, path)?, Named::in_side))
    }

    /// The arrays of the field `name`.
    pub fn arrays_of(&self, name: &str, field: &Field) -> Result<Vec<Named>> {
        match (&field.names, self) {
            (Names::Implied, Self::One(Node::Array(_))) => Ok(vec![self.array(None)?]),
            (Names::Implied, _) => Ok(vec![self.array(Some(name))?]),
            (Names::One(name), _) => Ok(vec![self.array(Some(name))?]),
            (Names::List(names), _) => names.iter().map(|name| self.array(Some(name))).collect(),
        }
    }

    /// Whether any array of any group has a dimension of this name.
    pub fn has_dimension(&self, dim: &Dim) -> Result<bool> {
        for (_, node) in self.sides() {
            if let (Node::Dataset(group), Dim::Name(_)) = (node, dim)
                && group.arrays()?.iter().flat_map(|(_, array)| array).any(|array| dim.find(array.dims()).is_some())
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The fields of a loader that is given none.
    pub fn default_fields(&self, options: &LoaderBuilder) -> Result<Vec<(String, Field)>> {
        let mut names = Vec::new();
        for (side, node) in self.sides() {
            let prefix = side.map(|side| format!("{side}/")).unwrap_or_default();
            let episodes = match &options.episodes {
                Some(EpisodeEnds::Name(name)) => Some(name.strip_prefix(&prefix).unwrap_or(name)),
                _ => None,
            };
            match node {
                Node::Array(_) => names.push(side.unwrap_or(ARRAY_FIELD).to_owned()),
                Node::Dataset(group) => {
                    let paths = defaults::data_arrays(group, options.dim.as_ref(), episodes)?;
                    names.extend(paths.iter().map(|path| format!("{prefix}{path}")));
                }
            }
        }
        Ok(names.into_iter().map(|name| (name, Field::default())).collect())
    }

    fn sides(&self) -> Vec<(Option<&str>, &Node)> {
        match self {
            Self::One(node) => vec![(None, node)],
            Self::SideBySide(sides) => sides.iter().map(|(side, node)| (Some(side.as_str()), node)).collect(),
        }
    }
}

/// Opens the stores. Returns one source for all samples or one for each, and the stores of each side.
pub fn open(options: &LoaderBuilder) -> Result<(Vec<SampleSource>, Vec<StoreList>)> {
    let SourceKind::SideBySide(sides) = &options.source.0 else {
        let (nodes, stores) = open_side(None, &options.source, options)?;
        return Ok((nodes.into_iter().map(SampleSource::One).collect(), vec![stores]));
    };
    let mut sources: Vec<Vec<(String, Node)>> = Vec::new();
    let mut store_lists = Vec::new();
    for (number, (side, source)) in sides.iter().enumerate() {
        if side.is_empty() || side.contains('/') || sides[..number].iter().any(|(other, _)| other == side) {
            bail!(InvalidArgument, "sources side by side need distinct names without a slash, but one is {side:?}");
        }
        let opened = open_side(Some(side), source, options);
        let (nodes, stores) = opened.map_err(|error| error.within(format_args!("source {side:?}")))?;
        if number == 0 {
            sources.resize(nodes.len(), Vec::new());
        } else if nodes.len() != sources.len() {
            bail!(
                InvalidArgument,
                "source {side:?} has {} stores, but {:?} has {}; without `dim`, a sample takes one store of each",
                nodes.len(),
                sides[0].0,
                sources.len()
            );
        }
        sources.iter_mut().zip(nodes).for_each(|(source, node)| source.push((side.clone(), node)));
        store_lists.push(stores);
    }
    if sources.is_empty() {
        bail!(InvalidArgument, "the dict of sources is empty");
    }
    Ok((sources.into_iter().map(SampleSource::SideBySide).collect(), store_lists))
}

/// Opens the stores of one side: joined along `dim`, or else each on its own.
fn open_side(side: Option<&str>, source: &LoaderSource, options: &LoaderBuilder) -> Result<(Vec<Node>, StoreList)> {
    let open = options.decode_cf.into_iter().fold(options.open.clone(), OpenOptions::decode_cf);
    let (mut nodes, paths) = match (&source.0, &options.dim) {
        (SourceKind::Paths(paths), None) => open.open_each(paths.clone())?,
        (SourceKind::Paths(paths), Some(dim)) => {
            open.dim(dim.clone()).open_resolving(paths.clone()).map(|(node, paths)| (vec![node], paths))?
        }
        (SourceKind::Handles(handles), _) if handles.is_empty() => {
            bail!(InvalidArgument, "the list of sources is empty")
        }
        (SourceKind::Handles(handles), Some(_)) if handles.len() > 1 => {
            bail!(InvalidArgument, "open handles cannot be joined; give their paths, or open those together with `dim`")
        }
        (SourceKind::Handles(handles), _) => (handles.clone(), Vec::new()),
        (SourceKind::SideBySide(_), _) => bail!(InvalidArgument, "sources side by side cannot be nested"),
    };
    // A sparse matrix or a categorical is one array, unless the fields name the arrays that it consists of.
    let naming: Vec<_> = options.fields.iter().filter(|(_, it)| !matches!(it.names, Names::Implied)).cloned().collect();
    for node in nodes.iter_mut().filter(|_| first_name(side, &naming).is_none()) {
        if matches!(node, Node::Dataset(group) if group.is_variable()) {
            *node = Node::Array(node.clone().into_variable()?);
        }
    }
    let locations = if options.dim.is_some() {
        nodes[0].locations()
    } else {
        let name = first_name(side, &options.fields);
        let images = nodes.into_iter().map(|node| images_or_itself(node, name));
        nodes = images.collect::<Result<Vec<_>>>()?.concat();
        nodes.iter().map(|node| node.locations().swap_remove(0)).collect()
    };
    Ok((nodes, StoreList { side: side.map(Into::into), paths, locations }))
}

/// The path of the first array that the fields name in a side.
fn first_name<'a>(side: Option<&str>, fields: &'a [(String, Field)]) -> Option<&'a str> {
    let mut names = fields.iter().flat_map(|(name, field)| match &field.names {
        Names::Implied => std::slice::from_ref(name),
        Names::One(name) => std::slice::from_ref(name),
        Names::List(names) => names,
    });
    names.find_map(|name| side.map_or(Some(name.as_str()), |side| name.strip_prefix(side)?.strip_prefix('/')))
}

/// The images of an OME-Zarr plate, or any other node by itself. A plate stays whole if `name` is the path of an array
/// from the plate's own root, such as `A/1/0/0`.
fn images_or_itself(node: Node, name: Option<&str>) -> Result<Vec<Node>> {
    match &node {
        Node::Dataset(plate) if plate.is_plate() && name.is_none_or(|name| plate.array(name).is_err()) => {
            plate.images()
        }
        _ => Ok(vec![node]),
    }
}
