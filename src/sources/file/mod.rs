//! The file source, which needs no server. It reads JSON lines from a file, a folder or standard input.

mod descriptor;
mod reader;
mod resume;
mod split;

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use descriptor::DESCRIPTOR;

use self::reader::Reader;
use super::formats::FormatConfig;
use crate::connector::{Link, Source, SourceDescriptor, SourceProperties};
use crate::error::{Error, Result};
use crate::settings::Block;

const EXTENSIONS: [&str; 3] = [".json", ".jsonl", ".ndjson"];

pub struct FileSource {
    /// `None` for standard input.
    path: Option<PathBuf>,
    format: FormatConfig,
}

impl FileSource {
    pub fn parse(block: &mut Block) -> Result<Self> {
        let path = Some(block.required_text("path")?).filter(|path| path != "-").map(PathBuf::from);
        let format = FormatConfig::parse(block)?;
        if format.is_binary() {
            let error =
                Error::usage("a file holds lines of text, and cannot be debezium-avro, avro, protobuf or json-schema");
            return Err(block.locate_error(error.help("read the topic itself, or export it as debezium-json or json")));
        }
        Ok(Self { path, format })
    }
}

#[async_trait]
impl Source for FileSource {
    fn descriptor(&self) -> &'static SourceDescriptor {
        &DESCRIPTOR
    }

    fn describe(&self) -> String {
        self.path.as_ref().map_or("standard input".into(), |path| path.display().to_string())
    }

    fn default_name(&self) -> String {
        self.path.as_ref().map_or("stdin".into(), |path| file_stem(&std::path::absolute(path).unwrap_or(path.clone())))
    }

    fn properties(&self) -> SourceProperties {
        let can_replay = self.path.as_ref().is_some_and(|path| !is_pipe(path));
        SourceProperties { can_replay, ..SourceProperties::default() }
    }

    async fn check(&self) -> Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        let files = list_input_files(path)?;
        if files.is_empty() {
            tracing::warn!("{} has no file that ends in {} or .gz", path.display(), EXTENSIONS.join(", "));
        }
        Ok(())
    }

    async fn run(&self, link: Link) -> Result<()> {
        let reader = Reader::open(link, self.format.clone()).await?;
        match &self.path {
            Some(path) if is_pipe(path) => {
                let pipe = tokio::fs::File::open(path).await.map_err(|error| unreadable_error(path, error))?;
                reader.read_stream(pipe, &self.describe(), &self.default_name()).await
            }
            Some(path) => reader.read_files(path).await,
            None => reader.read_stream(tokio::io::stdin(), &self.describe(), &self.default_name()).await,
        }
    }
}

fn is_pipe(path: &Path) -> bool {
    path.exists() && !path.is_file() && !path.is_dir()
}

/// Returns the files to read. For a folder, these are its JSON lines files, sorted by name. Any other path is returned
/// as the only file.
fn list_input_files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.metadata().map_err(|error| unreadable_error(path, error))?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries = path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = entries.map_err(|error| unreadable_error(path, error))?;
    files.retain(|file| {
        let name = file_name(file).to_lowercase();
        let known = name.ends_with(".gz") || EXTENSIONS.iter().any(|extension| name.ends_with(extension));
        known && !name.starts_with('.') && file.is_file()
    });
    files.sort();
    Ok(files)
}

fn file_name(path: &Path) -> String {
    path.file_name().map_or("files".into(), |name| name.to_string_lossy().into_owned())
}

/// Returns the file's name without `.gz` and without its extension. For example, `in.jsonl.gz` gives `in`.
fn file_stem(path: &Path) -> String {
    let name = file_name(path);
    let plain = name.strip_suffix(".gz").unwrap_or(&name);
    Path::new(plain).file_stem().map_or(name.clone(), |stem| stem.to_string_lossy().into_owned())
}

fn unreadable_error(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::setup(format!("cannot read {}: {cause}", path.display()))
        .help("a source is a readable file or folder of JSON lines, `-`, or the URL of a database or a queue")
}
