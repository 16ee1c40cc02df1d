//! Folders on a local disk, HDFS or an object store, with the few operations that the lake needs.
//!
//! A write is atomic, and is durable when the call returns. Other programs guarantee less: on a local disk, Java Paimon
//! truncates a hint, consumer or tag file and then writes it again.

use std::fmt::{self, Display};
use std::io::Read;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::buffered::BufWriter;
use object_store::path::{Path, PathPart};
use object_store::{GetResult, GetResultPayload, ListResult, ObjectStore, ObjectStoreExt, PutMode};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::location::{Store, StoreKind, abfss_prefix};
use crate::environment::Millis;
use crate::error::{Error, Kind, Result, cause_chain};
use crate::units::MIB;

mod aws;
mod azure;
mod canonical_location;
mod hdfs;
mod leftovers;
mod location;
mod oss;
mod settings;

pub use aws::aws_identity;
pub use canonical_location::{CanonicalLocation, digest};
pub use location::{escape_name, unescape_name};
pub use settings::StoreSettings;

pub const MAX_CONCURRENT_CALLS: usize = 8;
const MAX_CREATE_BACKOFF: Duration = Duration::from_secs(2);
const TRUNCATED_READ_DELAY: Duration = Duration::from_millis(50);
const MAX_TRUNCATED_READ_RETRIES: usize = 10;
/// The maximum length of an object key in bytes. It is the same in S3, GCS and Azure, and OSS has one less.
const MAX_OBJECT_KEY_BYTES: usize = 1024;
const MAX_FILE_NAME_BYTES: usize = 255;

#[derive(Clone)]
pub struct Folder {
    store: Store,
    path: Path,
    /// The location as the user wrote it, for messages.
    display_name: Arc<str>,
    settings: StoreSettings,
}

/// A file somewhere below a folder.
pub struct ListedFile {
    pub folder: Folder,
    /// The names of the folders between the listed folder and the file.
    pub parents: Vec<String>,
    pub name: String,
    pub size: u64,
    pub modified: Millis,
}

impl Folder {
    /// Opens a warehouse location. Nothing is read or written yet.
    pub fn open(location: &str) -> Result<Folder> {
        Self::open_with(location, &StoreSettings::default())
    }

    /// Like `open`, with the settings that a pipeline file has for the store.
    pub fn open_with(location: &str, settings: &StoreSettings) -> Result<Folder> {
        let (store, path) = Store::from_location(location, settings)?;
        Ok(Folder { store, path, display_name: location.trim_end_matches('/').into(), settings: settings.clone() })
    }

    #[cfg(any(test, fuzzing))]
    pub fn in_memory() -> Folder {
        Self::from_store(object_store::memory::InMemory::new())
    }

    #[cfg(any(test, fuzzing))]
    pub fn from_store(objects: impl ObjectStore) -> Folder {
        let store = Store { objects: Arc::new(objects), url_prefix: "memory://".into(), kind: StoreKind::Bucket };
        Folder { store, path: Path::default(), display_name: "memory".into(), settings: StoreSettings::default() }
    }

    /// The folder of that name inside this one. Pass names that users chose through [`escape_name`].
    pub fn child(&self, name: &str) -> Folder {
        Folder { path: self.path_of(name), display_name: format!("{self}/{name}").into(), ..self.clone() }
    }

    /// Returns the folder's absolute URL, for use by other programs. As in Hadoop's paths, the names in the URL are not
    /// percent-encoded a second time. These programs do not know `az://`, so such a folder gets its `abfss://` URL.
    pub fn url(&self) -> String {
        let prefix = &self.store.url_prefix;
        let azure = prefix.strip_prefix("az://").map(|container| abfss_prefix(container, &self.settings));
        let parts = self.path.parts().map(|part| format!("/{}", part.as_ref()));
        String::from_iter([azure.unwrap_or_else(|| prefix.to_string())].into_iter().chain(parts))
    }

    /// Where the folder is, in a form that another machine can compare. The folder need not exist.
    pub fn canonical_location(&self) -> CanonicalLocation {
        match self.is_remote() {
            false => CanonicalLocation::on_disk(self.url().trim_start_matches("file://").as_ref()),
            true => CanonicalLocation::in_store(&self.display_name, &self.store.url_prefix, &self.settings),
        }
    }

    /// Whether the folder is in HDFS or an object store, where each call is a network request.
    pub fn is_remote(&self) -> bool {
        !matches!(self.store.kind, StoreKind::Disk)
    }

    fn is_bucket(&self) -> bool {
        matches!(self.store.kind, StoreKind::Bucket)
    }

    fn path_of(&self, name: &str) -> Path {
        self.path.clone().join(PathPart::parse(name).unwrap_or_else(|_| name.into()))
    }

    pub async fn read(&self, name: &str) -> Result<Option<Bytes>> {
        match async { read_contents(self.store.objects.get(&self.path_of(name)).await?).await }.await {
            Ok(bytes) => Ok(Some(bytes)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(self.operation_error("read", name, &error)),
        }
    }

    pub async fn contains_file(&self, name: &str) -> Result<bool> {
        match self.store.objects.head(&self.path_of(name)).await {
            Ok(_) => Ok(true),
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            Err(error) => Err(self.operation_error("read", name, &error)),
        }
    }

    /// Returns a fingerprint of a file, or `None` if the file does not exist. The fingerprint stays the same when the
    /// folder is renamed or mounted elsewhere, but a copy of the file has a different one. On a local disk it includes
    /// the inode number.
    pub async fn fingerprint(&self, name: &str) -> Result<Option<String>> {
        match self.store.objects.head(&self.path_of(name)).await {
            Ok(file) => {
                let tag = file.e_tag.unwrap_or_default();
                Ok(Some(format!("{}/{}", tag.trim_matches('"'), file.last_modified.timestamp_millis())))
            }
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(self.operation_error("read", name, &error)),
        }
    }

    /// Reads a JSON file. On a local disk or HDFS, truncated JSON is read again a few times, because Java Paimon may be
    /// rewriting the file.
    pub async fn read_json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let mut pauses = if self.is_bucket() { 0 } else { MAX_TRUNCATED_READ_RETRIES };
        loop {
            match self.read(name).await?.map(|bytes| serde_json::from_slice(&bytes)).transpose() {
                Err(error) if error.is_eof() && pauses > 0 => pauses -= 1,
                parsed => return parsed.map_err(|error| self.corrupt_file_error(name, error)),
            }
            tokio::time::sleep(TRUNCATED_READ_DELAY).await;
        }
    }

    pub async fn read_ranges(&self, name: &str, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.store.objects.get_ranges(&self.path_of(name), ranges).await.map_err(|error| match error {
            object_store::Error::NotFound { .. } => self.missing_file_error(name),
            error => self.operation_error("read", name, &error),
        })
    }

    pub async fn write(&self, name: &str, bytes: impl Into<Bytes>) -> Result<()> {
        let written = self.store.objects.put(&self.path_of(name), bytes.into().into()).await;
        written.map(drop).map_err(|error| self.operation_error("write", name, &error))
    }

    pub async fn create_json(&self, name: &str, value: &impl Serialize) -> Result<bool> {
        self.create(name, serde_json::to_vec(value).map_err(Error::internal)?).await
    }

    /// Creates a file unless the name is taken. Returns whether the file now holds these bytes.
    pub async fn create(&self, name: &str, bytes: impl Into<Bytes>) -> Result<bool> {
        let bytes: Bytes = bytes.into();
        let mut pause = Duration::from_millis(50);
        loop {
            let put =
                self.store.objects.put_opts(&self.path_of(name), bytes.clone().into(), PutMode::Create.into()).await;
            let Err(error) = put else { return Ok(true) };
            // The write may have succeeded even though its response was lost, so the contents are compared.
            match self.read(name).await {
                Ok(Some(found)) => return Ok(found == bytes),
                // S3 also refuses while another write is under way, which may be an earlier try of this one.
                Ok(None)
                    if matches!(error, object_store::Error::AlreadyExists { .. }) && pause < MAX_CREATE_BACKOFF => {}
                _ => return Err(self.operation_error("write", name, &error)),
            }
            tokio::time::sleep(pause).await;
            pause *= 2;
        }
    }

    /// Checks that the store supports conditional writes. It creates the file `name` twice and then deletes it, and
    /// fails unless the second attempt is refused.
    pub async fn check_conditional_writes(&self, name: &str) -> Result<()> {
        let outcomes = [self.create(name, "first").await?, self.create(name, "second").await?];
        self.delete(name).await?;
        if outcomes == [true, false] {
            return Ok(());
        }
        let help = match self.store.url_prefix.starts_with("oss:") {
            true => "use a bucket whose versioning has never been turned on, since OSS ignores them otherwise",
            false => {
                "use a store that honours If-None-Match, such as S3, GCS, Azure or a recent MinIO, with no proxy that drops it"
            }
        };
        let cause =
            format!("the store of {self} ignores conditional writes, so two writers could overwrite each other");
        Err(Error::setup(cause).help(help))
    }

    /// Starts a large file, which appears when the writer is shut down.
    pub fn upload(&self, name: &str) -> BufWriter {
        // S3 rejects multipart uploads with parts below 5 MiB.
        let part = if self.is_bucket() { 6 * MIB } else { MIB };
        BufWriter::with_capacity(self.store.objects.clone(), self.path_of(name), part).with_max_concurrency(2)
    }

    pub async fn delete(&self, name: &str) -> Result<()> {
        match self.store.objects.delete(&self.path_of(name)).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(self.operation_error("delete", name, &error)),
        }
    }

    /// Deletes everything in the folder, at any depth.
    pub async fn clear(&self) -> Result<()> {
        let paths = self.store.objects.list(Some(&self.path)).map_ok(|file| file.location).boxed();
        let deleted = self.store.objects.delete_stream(paths).try_for_each(|_| async { Ok(()) }).await;
        deleted.map_err(|error| self.operation_error("delete", "", &error))
    }

    /// Every file in the folder, at any depth.
    pub async fn list_recursively(&self) -> Result<Vec<ListedFile>> {
        let listed = |file: object_store::ObjectMeta| {
            let mut parents =
                Vec::from_iter(file.location.prefix_match(&self.path)?.map(|part| part.as_ref().to_owned()));
            let (name, folder) = (parents.pop()?, parents.iter().fold(self.clone(), |folder, name| folder.child(name)));
            Some(ListedFile {
                folder,
                parents,
                name,
                size: file.size,
                modified: Millis(file.last_modified.timestamp_millis()),
            })
        };
        let files: Vec<_> = self
            .store
            .objects
            .list(Some(&self.path))
            .try_collect()
            .await
            .map_err(|error| self.operation_error("list", "", &error))?;
        Ok(files.into_iter().filter_map(listed).collect())
    }

    pub async fn file_names(&self) -> Result<Vec<String>> {
        Ok(self.list().await?.objects.iter().filter_map(|file| file.location.filename().map(String::from)).collect())
    }

    pub async fn folder_names(&self) -> Result<Vec<String>> {
        Ok(self.list().await?.common_prefixes.iter().filter_map(|path| path.filename().map(String::from)).collect())
    }

    /// The numbers of the files named `<prefix><number>`, ascending.
    pub async fn file_numbers(&self, prefix: &str) -> Result<Vec<i64>> {
        Ok(numbers_in_names(&self.file_names().await?, prefix))
    }

    async fn list(&self) -> Result<ListResult> {
        self.store
            .objects
            .list_with_delimiter(Some(&self.path))
            .await
            .map_err(|error| self.operation_error("list", "", &error))
    }

    pub fn operation_error(&self, action: &str, name: &str, error: &dyn std::error::Error) -> Error {
        let path = self.path_of(name);
        let has_long_name = path.parts().any(|part| part.as_ref().len() > MAX_FILE_NAME_BYTES);
        let (kind, help) = match self.store.kind {
            StoreKind::Bucket if path.as_ref().len() > MAX_OBJECT_KEY_BYTES => (
                Kind::Setup,
                "a store takes paths of up to 1024 bytes: partition by shorter values, or use shorter names",
            ),
            StoreKind::Bucket => (
                Kind::Unreachable,
                "check the bucket's name, its endpoint, and the credentials in the pipeline file, the environment or the profile",
            ),
            StoreKind::Disk | StoreKind::Hdfs(_) if has_long_name => (
                Kind::Setup,
                "a file system takes names of up to 255 bytes: shorten the table's name or its partition values, or \
                 leave it out with --exclude",
            ),
            StoreKind::Hdfs(_) if path.as_ref().contains(':') => {
                (Kind::Setup, "HDFS takes no colon in a path: choose a name without one")
            }
            StoreKind::Hdfs(_) => (
                Kind::Unreachable,
                "check the NameNode's address, the files in HADOOP_CONF_DIR, and the permissions of the user that \
                 HADOOP_USER_NAME or the Kerberos ticket names",
            ),
            StoreKind::Disk => {
                (Kind::Setup, "check that the warehouse is a folder that this user may write, with free space")
            }
        };
        let cause = self.settings.redact(cause_chain(error));
        let error = Error::new(kind, format!("cannot {action} {self}/{name}: {cause}")).help(help);
        // A full or read-only disk affects every table, so the error stops the whole pipeline.
        if self.is_remote() || has_long_name { error } else { error.stops_pipeline() }
    }

    pub fn corrupt_file_error(&self, name: &str, cause: impl Display) -> Error {
        Error::data(format!("cannot read {self}/{name}: {cause}"))
            .help("restore the file from a backup, or sync into a new warehouse")
    }

    pub fn missing_file_error(&self, name: &str) -> Error {
        self.corrupt_file_error(name, "the file is missing")
    }
}

impl Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.display_name)
    }
}

/// The numbers in the `names` of the form `<prefix><number>`, ascending.
pub fn numbers_in_names(names: &[String], prefix: &str) -> Vec<i64> {
    let mut numbers: Vec<i64> = names.iter().filter_map(|name| name.strip_prefix(prefix)?.parse().ok()).collect();
    numbers.sort_unstable();
    numbers
}

/// Returns the contents of an opened file. A local file is read to its current end, because its length may have changed
/// since it was opened.
async fn read_contents(opened: GetResult) -> object_store::Result<Bytes> {
    let GetResultPayload::File(mut file, _) = opened.payload else { return opened.bytes().await };
    let read = tokio::task::spawn_blocking(move || {
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).map(|_| bytes.into())
    });
    read.await?.map_err(|error| object_store::Error::Generic { store: "LocalFileSystem", source: error.into() })
}

/// Runs storage calls a few at a time, and returns their results in order.
pub async fn concurrently<T>(calls: Vec<impl Future<Output = Result<T>>>) -> Result<Vec<T>> {
    concurrently_with_limit(MAX_CONCURRENT_CALLS, calls).await
}

/// Runs at most `limit` calls at a time, and returns their results in order.
pub async fn concurrently_with_limit<T>(limit: usize, calls: Vec<impl Future<Output = Result<T>>>) -> Result<Vec<T>> {
    stream::iter(calls).buffered(limit).try_collect().await
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_disk() -> (tempfile::TempDir, Folder) {
        let directory = tempfile::tempdir().unwrap();
        let folder = Folder::open(directory.path().to_str().unwrap()).unwrap();
        (directory, folder)
    }

    #[tokio::test]
    async fn a_file_may_change_its_length_once_it_is_open() {
        let (directory, folder) = on_disk();
        for rewritten in ["", "1", "100"] {
            folder.write("LATEST", "99").await.unwrap();
            let opened = folder.store.objects.get(&folder.path_of("LATEST")).await.unwrap();
            std::fs::write(directory.path().join("LATEST"), rewritten).unwrap();
            assert_eq!(read_contents(opened).await.unwrap(), rewritten);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn truncated_json_is_an_error_only_if_it_stays_truncated() {
        let (directory, folder) = on_disk();
        folder.write("consumer", "").await.unwrap();
        let error = folder.read_json::<Vec<i64>>("consumer").await.unwrap_err();
        assert!(error.to_string().contains("consumer: EOF"), "{error}");

        let finish = async {
            tokio::time::sleep(2 * TRUNCATED_READ_DELAY).await;
            std::fs::write(directory.path().join("consumer"), "[7]").unwrap();
        };
        let (read, ()) = tokio::join!(folder.read_json::<Vec<i64>>("consumer"), finish);
        assert_eq!(read.unwrap(), Some(vec![7]));
    }
}
