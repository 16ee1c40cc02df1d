//! HDFS as an `ObjectStore`, through a native client that needs no JVM.
//!
//! HDFS shows a file to readers while it is being written. So each file is written under a hidden name, `.NAME#N`, and
//! is then renamed. The NameNode renames atomically, and refuses to replace a file unless it is told to.

use std::fmt::{self, Debug, Display};
use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use chrono::DateTime;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt, future, stream};
use hdfs_native::client::FileStatus;
use hdfs_native::file::{FileReader, FileWriter};
use hdfs_native::{Client, ClientBuilder, HdfsError, WriteOptions};
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetRange, GetResult, GetResultPayload, ListResult, MultipartUpload,
    OBJECT_STORE_COALESCE_DEFAULT, ObjectMeta, ObjectStore, PutMode, PutMultipartOptions, PutOptions, PutPayload,
    PutResult, Result, UploadPart, coalesce_ranges,
};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use url::Url;

use super::leftovers::is_unfinished;
use super::{MAX_CONCURRENT_CALLS, StoreSettings};

const DEFAULT_PORT: u16 = 8020;
/// A file can be replaced or deleted after the NameNode has said where its blocks are. It is then opened again.
const MAX_READ_ATTEMPTS: usize = 3;
/// With Hadoop's default of 15 attempts, a wrong address would take minutes to fail.
const SINGLE_NAMENODE_ATTEMPTS: (&str, &str) = ("dfs.client.failover.max.attempts", "3");

#[derive(Clone)]
pub(super) struct Hdfs(Client);

impl Hdfs {
    /// Reads Hadoop's configuration files, and makes no connection yet. As in Hadoop, a host without a port is a name
    /// service if the configuration has one of that name, and otherwise a NameNode on the default port.
    pub fn open(url: &Url, settings: &StoreSettings) -> Result<Self> {
        let mut with_port = url.clone();
        let can_add_port =
            url.scheme() == "hdfs" && url.port().is_none() && with_port.set_port(Some(DEFAULT_PORT)).is_ok();
        let client = match build_client(url, settings) {
            Err(HdfsError::InvalidArgument(_)) if can_add_port => build_client(&with_port, settings),
            client => client,
        };
        client.map(Self).map_err(store_error)
    }

    /// Lists the files and folders in a folder, including unfinished files. A missing folder has none.
    pub fn entries(&self, folder: &Path, recursive: bool) -> BoxStream<'static, Result<FileStatus>> {
        let folder = absolute(folder);
        let listing = self.0.list_status_iter(&folder, recursive).into_stream();
        let wanted = listing.filter_map(move |entry| {
            future::ready(match entry {
                // The listing of a file has that file.
                Ok(entry) => (entry.path != folder).then_some(Ok(entry)),
                Err(HdfsError::FileNotFound(_)) => None,
                Err(error) => Some(Err(store_error(error))),
            })
        });
        wanted.boxed()
    }

    /// Removes a folder, unless it is missing or has any entry.
    pub async fn remove_empty_folder(&self, folder: &Path) -> Result<()> {
        match self.0.delete(&absolute(folder), false).await {
            Err(HdfsError::RPCError(class, _)) if class.ends_with(".PathIsNotEmptyDirectoryException") => Ok(()),
            outcome => outcome.map(drop).map_err(store_error),
        }
    }

    async fn describe(&self, location: &Path) -> Result<ObjectMeta> {
        let status = self.0.get_file_info(&absolute(location)).await.map_err(store_error)?;
        if status.isdir { Err(store_error(HdfsError::FileNotFound(status.path))) } else { object_meta(&status) }
    }

    /// Opens a file and passes it to `read`, so that everything that `read` sees is from one version of the file.
    async fn read_with<T, Reading>(&self, location: &Path, read: impl Fn(FileReader) -> Reading) -> Result<T>
    where
        Reading: Future<Output = Result<T>>,
    {
        let mut attempts = 1;
        loop {
            let file = self.0.read(&absolute(location)).await.map_err(store_error)?;
            match read(file).await {
                Err(_) if attempts < MAX_READ_ATTEMPTS => attempts += 1,
                outcome => return outcome,
            }
        }
    }
}

fn build_client(url: &Url, settings: &StoreSettings) -> Result<Client, HdfsError> {
    let (key, attempts) = SINGLE_NAMENODE_ATTEMPTS;
    let defaults = url.port().map(|_| (key.to_owned(), attempts.to_owned()));
    let mut builder =
        ClientBuilder::new().with_url(url.as_str()).with_config(defaults.into_iter().chain(settings.hadoop().clone()));
    if let Some(folder) = settings.get("HADOOP_CONF_DIR") {
        builder = builder.with_config_dir(folder);
    }
    // Connections outlive a call, so they must not belong to the short-lived runtime of a job.
    if let Ok(runtime) = Handle::try_current() {
        builder = builder.with_io_runtime(runtime);
    }
    builder.build()
}

fn absolute(path: &Path) -> String {
    format!("/{path}")
}

/// The last segment of an entry's path.
pub(super) fn entry_name(entry: &FileStatus) -> &str {
    entry.path.rsplit('/').next().unwrap_or_default()
}

fn is_finished_file(entry: &FileStatus) -> bool {
    !entry.isdir && !is_unfinished(entry_name(entry))
}

fn object_meta(status: &FileStatus) -> Result<ObjectMeta> {
    Ok(ObjectMeta {
        location: Path::parse(&status.path)?,
        last_modified: DateTime::from_timestamp_millis(status.modification_time as i64).unwrap_or_default(),
        size: status.length as u64,
        e_tag: Some(format!("{:x}-{:x}", status.modification_time, status.length)),
        version: None,
    })
}

fn generic_error(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::Generic { store: "HDFS", source: cause.into() }
}

fn store_error(error: HdfsError) -> Error {
    // The NameNode's messages end in a Java stack trace.
    let first_line = |text: &str| text.lines().next().unwrap_or_default().to_owned();
    let cause = first_line(&error.to_string());
    match error {
        HdfsError::FileNotFound(path) => Error::NotFound { path: first_line(&path), source: cause.into() },
        HdfsError::AlreadyExists(path) => Error::AlreadyExists { path: first_line(&path), source: cause.into() },
        _ => generic_error(cause),
    }
}

fn not_implemented(operation: &str) -> Error {
    Error::NotImplemented { operation: operation.into(), implementer: "HDFS".into() }
}

/// Reads a range, or the whole file. As in other stores, a range is cut off at the end of the file. The client would
/// panic on such a range.
async fn read_range(file: &FileReader, range: Option<GetRange>) -> Result<(Range<u64>, Bytes)> {
    let size = file.file_length() as u64;
    let range = range.map_or(Ok(0..size), |range| range.as_range(size)).map_err(generic_error)?;
    let length = (range.end - range.start) as usize;
    let bytes = file.read_range(range.start as usize, length).await.map_err(store_error)?;
    if bytes.len() == length { Ok((range, bytes)) } else { Err(generic_error("a block has ended too early")) }
}

impl Debug for Hdfs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl Display for Hdfs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("HDFS")
    }
}

#[async_trait]
impl ObjectStore for Hdfs {
    async fn put_opts(&self, location: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let may_replace = match options.mode {
            PutMode::Overwrite => true,
            PutMode::Create => false,
            PutMode::Update(_) => return Err(not_implemented("a conditional update")),
        };
        let mut file = UnfinishedFile::create(&self.0, location).await?;
        file.write(payload).await?;
        file.finish(may_replace).await
    }

    async fn put_multipart_opts(&self, location: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        let (file, (sender, receiver)) = (UnfinishedFile::create(&self.0, location).await?, oneshot::channel());
        drop(sender.send(file));
        Ok(Box::new(Upload(Some(receiver))))
    }

    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        let read = |file: FileReader| {
            let range = options.range.clone();
            async move { read_range(&file, range).await.map(|read| (file.file_length() as u64, read)) }
        };
        let (meta, (range, bytes)) = if options.head {
            (self.describe(location).await?, (0..0, Bytes::new()))
        } else {
            let (meta, (size, read)) =
                future::try_join(self.describe(location), self.read_with(location, read)).await?;
            (ObjectMeta { size, ..meta }, read)
        };
        options.check_preconditions(&meta)?;
        let payload = GetResultPayload::Stream(stream::iter([Ok(bytes)]).boxed());
        Ok(GetResult { payload, meta, range, attributes: Default::default(), extensions: Default::default() })
    }

    async fn get_ranges(&self, location: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let read = |file: FileReader| async move {
            let fetch =
                |range: Range<u64>| read_range(&file, Some(range.into())).map(|read| read.map(|(_, bytes)| bytes));
            coalesce_ranges(ranges, fetch, OBJECT_STORE_COALESCE_DEFAULT).await
        };
        self.read_with(location, read).await
    }

    fn delete_stream(&self, locations: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let client = self.0.clone();
        let deletions = locations.map_ok(move |location| {
            let client = client.clone();
            async move { client.delete(&absolute(&location), false).await.map(|_| location).map_err(store_error) }
        });
        deletions.try_buffered(MAX_CONCURRENT_CALLS).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let entries = self.entries(prefix.unwrap_or(&Path::default()), true);
        entries
            .try_filter_map(|entry| future::ready(is_finished_file(&entry).then(|| object_meta(&entry)).transpose()))
            .boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        let listing = self.entries(prefix.unwrap_or(&Path::default()), false);
        let entries: Vec<FileStatus> = listing.try_collect().await?;
        let mut listed =
            ListResult { common_prefixes: Vec::new(), objects: Vec::new(), extensions: Default::default() };
        for entry in &entries {
            if entry.isdir {
                listed.common_prefixes.push(Path::parse(&entry.path)?);
            } else if is_finished_file(entry) {
                listed.objects.push(object_meta(entry)?);
            }
        }
        Ok(listed)
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        Err(not_implemented("copying"))
    }
}

/// A file that is being written under its hidden name. It is deleted if it is dropped before it is finished.
struct UnfinishedFile {
    client: Client,
    writer: FileWriter,
    /// `None` once there is nothing left to delete.
    hidden_path: Option<String>,
    final_path: String,
}

impl UnfinishedFile {
    async fn create(client: &Client, location: &Path) -> Result<Self> {
        let final_path = absolute(location);
        let (folder, name) = final_path.rsplit_once('/').unwrap_or_default();
        // The number is random, so that a writer whose file has been cleaned up never renames another writer's file.
        let hidden_path = format!("{folder}/.{name}#{}", rand::random::<u64>());
        let writer = client.create(&hidden_path, WriteOptions::default()).await.map_err(store_error)?;
        Ok(Self { client: client.clone(), writer, hidden_path: Some(hidden_path), final_path })
    }

    async fn write(&mut self, payload: PutPayload) -> Result<()> {
        for bytes in payload {
            self.writer.write_bytes(bytes).await.map_err(store_error)?;
        }
        Ok(())
    }

    async fn finish(mut self, may_replace: bool) -> Result<PutResult> {
        // Closing a file does not make the DataNodes write it to their disks.
        match self.writer.hsync().await {
            Err(HdfsError::OperationFailed(cause)) if cause.contains("erasure-coded") => {}
            outcome => outcome.map_err(store_error)?,
        }
        self.writer.close().await.map_err(store_error)?;
        let hidden_path = self.hidden_path.take().unwrap_or_default();
        if let Err(error) = self.client.rename(&hidden_path, &self.final_path, may_replace).await {
            // The reason for the failed rename is the more useful error.
            drop(self.client.delete(&hidden_path, false).await);
            return Err(store_error(error));
        }
        Ok(PutResult { e_tag: None, version: None, extensions: Default::default() })
    }
}

impl Drop for UnfinishedFile {
    fn drop(&mut self) {
        if let (Some(path), Ok(runtime)) = (self.hidden_path.take(), Handle::try_current()) {
            let client = self.client.clone();
            runtime.spawn(async move { client.delete(&path, false).await });
        }
    }
}

/// A large file. Its parts are submitted concurrently but must be written in order, so each part receives the file from
/// the part before it.
struct Upload(Option<oneshot::Receiver<UnfinishedFile>>);

async fn receive_file(previous: Option<oneshot::Receiver<UnfinishedFile>>) -> Result<UnfinishedFile> {
    let ended = || generic_error("the upload has failed or ended already");
    previous.ok_or_else(ended)?.await.map_err(|_| ended())
}

impl Debug for Upload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an upload to HDFS")
    }
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, payload: PutPayload) -> UploadPart {
        let (sender, receiver) = oneshot::channel();
        let previous = self.0.replace(receiver);
        Box::pin(async move {
            let mut file = receive_file(previous).await?;
            file.write(payload).await?;
            // This fails if the upload was aborted, and dropping the file then deletes it.
            drop(sender.send(file));
            Ok(())
        })
    }

    async fn complete(&mut self) -> Result<PutResult> {
        receive_file(self.0.take()).await?.finish(true).await
    }

    async fn abort(&mut self) -> Result<()> {
        self.0 = None;
        Ok(())
    }
}
