//! Reads a reference set in JSON, of version 0 or 1, into a table. It may be compressed by gzip or Zstd.

use std::{
    collections::BTreeMap,
    io::{self, Read},
    sync::Arc,
};

use futures_util::future::join;
use tokio::sync::mpsc;

use super::{
    super::{
        access::Access,
        scope::Scope,
        store::ReferenceStore,
        table::{Table, TableBuilder},
    },
    scanner::Scanner,
    templates::{Generator, Templates, check_count},
    values::ValueParser,
};
use crate::{
    error::{Result, bail, error},
    io::{FirstRead, OpenHint, Opened, Store, location::StoredFile},
    runtime::blocking,
    zarr::metadata::DOCUMENTS,
};

/// The first bytes of a file, which tell whether it is a reference set.
const HEAD_BYTES: u64 = 4096;

/// The bytes of the file that are read at once, while those before them are parsed.
const BLOCK_BYTES: u64 = 8 << 20;

/// The references that `gen` makes between two signs of progress.
const GENERATED_AT_ONCE: u64 = 1 << 16;

/// Opens the set in `file`, which the URL or path `source` leads into. Gives `None` if the file is absent or is no JSON.
pub async fn open(file: &StoredFile, source: &str, access: &Arc<Access>) -> Result<Option<Arc<dyn Store>>> {
    let hint = OpenHint { first: FirstRead::Prefix(HEAD_BYTES), ..OpenHint::default() };
    let Some(opened) = Opened::new(&file.store, file.key.clone(), hint).await? else { return Ok(None) };
    let Some(encoding) = Encoding::of(&opened.read(0..opened.len().min(HEAD_BYTES)).await?) else { return Ok(None) };
    let table = read_table(&opened, encoding).await.map_err(|error| error.at(&file.name, ""))?;
    let scope = Scope::of_stored(access, source, &file.inside)?;
    Ok(Some(ReferenceStore::shared(file.name.clone(), Arc::new(table), scope, Some(file.store.clone()))))
}

#[derive(Clone, Copy)]
enum Encoding {
    Plain,
    Gzip,
    Zstd,
}

impl Encoding {
    /// The encoding of a file that begins with `head`, if it may be a JSON object.
    fn of(head: &[u8]) -> Option<Self> {
        match head {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Self::Zstd),
            _ => head
                .strip_prefix(b"\xef\xbb\xbf")
                .unwrap_or(head)
                .trim_ascii_start()
                .starts_with(b"{")
                .then_some(Self::Plain),
        }
    }

    fn decoder(self, stored: Blocks) -> Result<Box<dyn Read>> {
        Ok(match self {
            Self::Plain => Box::new(stored),
            Self::Gzip => Box::new(flate2::read::MultiGzDecoder::new(stored)),
            Self::Zstd => Box::new(zstd::Decoder::new(stored)?),
        })
    }
}

/// The blocks of a file as the parser's thread receives them. They end early if the opening is given up.
struct Blocks {
    receiver: mpsc::Receiver<crate::io::Bytes>,
    current: Option<io::Cursor<Vec<u8>>>,
}

impl Read for Blocks {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.current.as_mut().map(|block| block.read(into)).transpose()? {
                Some(count) if count > 0 || into.is_empty() => return Ok(count),
                _ => {}
            }
            let Some(block) = self.receiver.blocking_recv() else { return Ok(0) };
            self.current = Some(io::Cursor::new(block.to_vec()));
        }
    }
}

async fn read_table(file: &Opened, encoding: Encoding) -> Result<Table> {
    let (sender, receiver) = mpsc::channel(1);
    let feed = async move {
        for start in (0..file.len()).step_by(BLOCK_BYTES as usize) {
            let block = file.read(start..file.len().min(start + BLOCK_BYTES)).await?;
            if sender.send(block).await.is_err() {
                break;
            }
        }
        file.check_unchanged().await
    };
    let parse = blocking(move || Parsed::from_json(encoding.decoder(Blocks { receiver, current: None })?));
    let (fed, parsed) = file.named_wait("it to be parsed", join(feed, parse)).await;
    let Parsed { mut table, templates, generators } = fed.and(parsed.flatten())?;
    let templates = Arc::new(templates);
    for generator in generators.into_iter().map(Arc::new) {
        for start in (0..generator.len()).step_by(GENERATED_AT_ONCE as usize) {
            let numbers = start..generator.len().min(start + GENERATED_AT_ONCE);
            let generator = generator.clone();
            let templates = templates.clone();
            let generate = blocking(move || generator.generate(numbers, &templates, &mut table).map(|()| table));
            table = file.named_wait("its references to be generated", generate).await??;
        }
    }
    let table = file.named_wait("its references to be sorted", blocking(move || table.finish())).await??;
    if DOCUMENTS.iter().all(|name| table.get(name).is_none()) {
        bail!(Metadata, "it is JSON, but no kerchunk reference set: it has no .zgroup, .zarray or zarr.json");
    }
    Ok(table)
}

/// A set whose `gen` has yet to be expanded.
struct Parsed {
    table: TableBuilder,
    templates: Templates,
    generators: Vec<Generator>,
}

impl Parsed {
    /// Parses a set whose fields come in any order.
    fn from_json(text: impl Read) -> Result<Self> {
        let mut table = TableBuilder::default();
        let mut templates = BTreeMap::new();
        let mut generators = Vec::new();
        let mut has_version = false;
        // Version 0 has its references at the top, where version 1 may have anything.
        let mut fault_at_the_top = Ok(());
        let mut values = ValueParser::default();
        let mut insert = |key: &str, value: &[u8]| {
            let entry = values.entry(value, &mut table.pool);
            table.insert(key, entry.map_err(|error| error.within(format_args!("the key {key:?}")))?)
        };
        let mut scanner = Scanner::new(text);
        if scanner.peek()? != Some(b'{') {
            bail!(Metadata, "it is not a Zarr store, but a compressed file that holds no kerchunk reference set");
        }
        scanner.members(|scanner, key| {
            match key {
                "refs" if scanner.peek()? == Some(b'{') => {
                    scanner.members(|scanner, key| insert(key, scanner.value()?))?;
                }
                "version" => match field::<serde_json::Value>(key, scanner.value()?)? {
                    version if version == 1 => has_version = true,
                    version => {
                        bail!(Unsupported, "it has version {version}; kerchunk's are 0, which is not written, and 1")
                    }
                },
                "templates" => templates = field(key, scanner.value()?)?,
                "gen" => generators = field(key, scanner.value()?)?,
                _ => {
                    let inserted = insert(key, scanner.value()?);
                    fault_at_the_top = fault_at_the_top.clone().and(inserted);
                }
            }
            Ok(())
        })?;
        scanner.end()?;
        if !has_version {
            fault_at_the_top.map_err(|error| error.within("it is no kerchunk reference set"))?;
        }
        check_count(&generators)?;
        let templates = Templates::new(templates);
        table.pool.replace_urls(|url| templates.expand(url))?;
        Ok(Self { table, templates, generators })
    }
}

fn field<T: serde::de::DeserializeOwned + Default>(name: &str, value: &[u8]) -> Result<T> {
    let parsed = serde_json::from_slice(value).map(Option::unwrap_or_default);
    parsed.map_err(|cause| error!(Metadata, "its {name:?} is malformed: {cause}").caused_by(cause))
}
