//! Walks the source and decides what becomes of each node. It reads metadata and a few values, and writes nothing.

use std::collections::BTreeSet;

use serde_json::Value;
use xxhash_rust::xxh64::Xxh64;

use super::{
    documents::{self, Contents},
    grid::elements,
    options::RepackOptions,
    shapes::{self, Inputs, Sharding},
    shuffle,
    text::TextCopy,
};
use crate::{
    Array, Dataset, Dim, ErrorKind, Node,
    error::{Result, bail, error},
    limits,
    plan::{Unit, granularity},
    reader::{StoredNode, engine::Settings},
    runtime::{interrupted, warn},
    zarr::{
        document::{self, Object},
        metadata::ArrayMetadata,
    },
};

/// AnnData's groups whose arrays refer to each other by position, which joining them would break.
const UNJOINABLE_GROUPS: [&str; 3] = ["csr_matrix", "csc_matrix", "categorical"];

/// One node of the result.
pub struct PlannedNode {
    /// The path below the root, whose own is empty.
    pub path: String,
    pub document: Object,
    pub work: Work,
}

/// What must be written for a node, besides its document.
pub enum Work {
    Group,
    Numbers(Box<NumberCopy>),
    Texts(Box<TextCopy>),
}

/// The plan for one array of numbers.
pub struct NumberCopy {
    pub source: Array,
    pub contents: Contents,
    pub sharding: Sharding,
    /// The metadata of the codec that compresses the result's chunks, if there is one.
    pub compressor: Option<Value>,
    /// The sharding of the array that the copy goes through, if it needs one.
    pub intermediate: Option<Sharding>,
}

impl NumberCopy {
    /// Returns the decoded bytes of the result.
    pub fn bytes(&self) -> u64 {
        elements(self.source.shape()).saturating_mul(self.source.dtype().size() as u64)
    }
}

/// Plans each node of the result. A group comes before its members, and those of one group are consecutive.
///
/// The source is read under `settings`, whatever its handle has.
pub fn plan(source: &Node, settings: &Settings, options: &RepackOptions) -> Result<Vec<PlannedNode>> {
    let mut walk = Walk {
        options,
        decoded_root: source.with_settings(Settings { decode_cf: true, ..settings.clone() }),
        nodes: Vec::new(),
        dimensions: BTreeSet::new(),
        excluded: BTreeSet::new(),
    };
    match source.with_settings(settings.clone())? {
        Node::Array(array) => walk.add_numbers("", &array.joined.metadata.clone(), Ok(array))?,
        Node::Dataset(group) => walk.add_group("", &group)?,
    }
    if let Some(path) = options.exclude.iter().find(|path| !walk.excluded.contains(*path)) {
        bail!(UnknownName, "there is no array or group {path:?} to exclude");
    }
    for (dim, _) in &options.sample {
        if walk.dimensions.iter().all(|dimensions| dim.find(dimensions).is_none()) {
            let longest = walk.dimensions.iter().max_by_key(|dimensions| dimensions.len()).cloned();
            let named: Vec<_> = BTreeSet::from_iter(walk.dimensions.iter().flatten().cloned()).into_iter().collect();
            let known = if matches!(dim, Dim::Name(_)) { named } else { longest.unwrap_or_default() };
            return Err(source.stored()[0].location.with_location(dim.unknown(&known).within("sample")));
        }
    }
    let mut nodes = walk.nodes;
    if let [root @ PlannedNode { work: Work::Group, .. }, rest @ ..] = &mut nodes[..] {
        documents::consolidate(&mut root.document, rest.iter().map(|node| (node.path.as_str(), &node.document)));
    }
    Ok(nodes)
}

/// Returns a digest of all that decides which files a run writes, apart from the source's values.
pub fn digest(nodes: &[PlannedNode], stores_empty_chunks: bool) -> u64 {
    let mut digest = Xxh64::new(stores_empty_chunks.into());
    for node in nodes {
        digest.update(document::python_text(&node.document).as_bytes());
        if let Work::Numbers(copy) = &node.work
            && let Some(Sharding { shards, chunk }) = &copy.intermediate
        {
            shards.cell.iter().chain(chunk).for_each(|length| digest.update(&length.to_le_bytes()));
        }
    }
    digest.digest()
}

struct Walk<'a> {
    options: &'a RepackOptions,
    /// The source as it reads under `decode_cf`.
    decoded_root: Result<Node>,
    nodes: Vec<PlannedNode>,
    /// The dimensions of the arrays so far.
    dimensions: BTreeSet<Vec<Option<String>>>,
    /// The paths of `exclude` that have been met.
    excluded: BTreeSet<String>,
}

impl Walk<'_> {
    fn add_group(&mut self, path: &str, group: &Dataset) -> Result<()> {
        if path.matches('/').count() >= limits::GROUP_DEPTH {
            let limit = limits::GROUP_DEPTH;
            return Err(group.with_location(error!(Limit, "groups are nested past the limit of {limit} levels")));
        }
        let encoding = group.attributes().get("encoding-type").and_then(Value::as_str);
        if let Some(encoding) =
            encoding.filter(|it| Node::Dataset(group.clone()).stored().len() > 1 && UNJOINABLE_GROUPS.contains(it))
        {
            return Err(group.with_location(error!(
                Unsupported,
                "an AnnData {encoding} cannot be joined array by array; repack each store on its own"
            )));
        }
        self.nodes.push(PlannedNode {
            path: path.into(),
            document: documents::group(group.attributes()),
            work: Work::Group,
        });
        let mut inner_groups = Vec::new();
        for name in group.keys_of_all_stores()? {
            interrupted()?;
            let path = if path.is_empty() { name.clone() } else { format!("{path}/{name}") };
            if self.options.exclude.contains(&path) {
                self.excluded.insert(path);
                continue;
            }
            let stored = group.stored_member(&name)?;
            match stored[0].array() {
                Some(metadata) => self.add_array(&path, &name, metadata, &stored, group)?,
                None => inner_groups.push((path, group.get(&name)?.into_dataset()?)),
            }
        }
        inner_groups.iter().try_for_each(|(path, group)| self.add_group(path, group))
    }

    fn add_array(
        &mut self,
        path: &str,
        name: &str,
        metadata: &ArrayMetadata,
        stored: &[StoredNode],
        group: &Dataset,
    ) -> Result<()> {
        let join = group.engine.settings.join;
        let Some(texts) = TextCopy::new(name, stored, group.dim.as_ref(), join, self.options.compression)? else {
            return self.add_numbers(path, metadata, group.array(name)).map_err(|error| match error.kind() {
                ErrorKind::Unsupported => error.within("it cannot be repacked, but `exclude` can leave it out"),
                _ => error,
            });
        };
        if let Some(axis) = texts.joined_axis.filter(|_| stored.len() > 1) {
            group.check_joinable(stored, axis)?;
        }
        self.dimensions.insert(metadata.dimensions.clone());
        self.nodes.push(PlannedNode {
            path: path.into(),
            document: texts.document.clone(),
            work: Work::Texts(texts.into()),
        });
        Ok(())
    }

    fn add_numbers(&mut self, path: &str, metadata: &ArrayMetadata, array: Result<Array>) -> Result<()> {
        let source = self.with_one_encoding(path, array)?;
        source.check_aligned()?;
        let element = &source.layout().element;
        let contents = match source.joined.parts.iter().any(|part| part.encoding.is_some()) {
            true => Contents::of_decoded_numbers(metadata, element.dtype, source.dtype()),
            false => Contents::of_stored_numbers(metadata, element)?,
        };
        // A coordinate is read whole, whatever the sample is.
        let is_coordinate = source.dims() == [path.rsplit('/').next().map(str::to_owned)];
        let mut sample = source.shape().to_vec();
        for (dim, length) in self.options.sample.iter().filter(|_| !is_coordinate) {
            dim.find(source.dims()).into_iter().for_each(|axis| sample[axis] = *length);
        }
        let codec = &source.layout().codec;
        let (sharding, intermediate) = shapes::choose(&Inputs {
            shape: source.shape(),
            sample: &sample,
            source_chunk: &source.chunks(),
            source_decodes_in_part: granularity(codec).read != Unit::Chunk && codec.order.is_sorted(),
            element_bytes: source.dtype().size() as u64,
            shard_bytes: self.options.shard_bytes(),
        });
        if sharding.shards.count() > limits::REPACKED_SHARDS {
            let limit = limits::REPACKED_SHARDS;
            return Err(source.with_location(error!(Limit, "it would take more than the limit of {limit} shards")));
        }
        let shuffle = shuffle::choose(&source, &sharding.chunk, self.options.compression)?;
        let compressor = documents::compressor(self.options.compression, shuffle, source.dtype().size());
        let document = contents.sharded_document(&sharding, compressor.clone());
        self.dimensions.insert(source.dims().to_vec());
        let work = Work::Numbers(NumberCopy { source, contents, sharding, compressor, intermediate }.into());
        self.nodes.push(PlannedNode { path: path.into(), document, work });
        Ok(())
    }

    /// Returns the array as it is, or decoded if the joined stores encode it differently. One array can have only one
    /// `scale_factor` or one origin of time, and xarray gives each store its own.
    fn with_one_encoding(&self, path: &str, array: Result<Array>) -> Result<Array> {
        let agreeing = array.and_then(|array| {
            (1..array.joined.parts.len()).try_for_each(|part| array.joined.check_same_meaning(0, part)).map(|()| array)
        });
        if agreeing.as_ref().err().is_none_or(|error| error.kind() != ErrorKind::Metadata) {
            return agreeing;
        }
        let decoded = match self.decoded_root.clone()? {
            Node::Array(array) => array,
            Node::Dataset(root) => root.array(path)?,
        };
        if !decoded.dtype().is_time() {
            warn(format!("the stores encode {path:?} differently, so it is written decoded, as {}", decoded.dtype()));
        }
        Ok(decoded)
    }
}
