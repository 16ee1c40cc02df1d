//! An object store in memory, whose every call goes through a [`Process`] and its faults.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

use super::process::Process;
use super::world::Effect;
use crate::environment::Millis;

/// The calls that create a file only if it is absent are the commits. They are rare among all calls but matter most, so
/// their fault rate is multiplied by this weight.
const CREATE_FAULT_WEIGHT: u32 = 6;

#[derive(Clone, Default)]
pub struct Files(Arc<Mutex<BTreeMap<Path, (Bytes, Millis)>>>);

impl Files {
    pub fn write(&self, path: Path, bytes: Bytes, time: Millis) {
        self.0.lock().unwrap().insert(path, (bytes, time));
    }

    /// Deletes a file, and returns whether it existed.
    pub fn delete(&self, path: &Path) -> bool {
        self.0.lock().unwrap().remove(path).is_some()
    }

    fn read(&self, path: &Path) -> Option<(Bytes, ObjectMeta)> {
        self.0.lock().unwrap().get(path).map(|file| (file.0.clone(), object_meta(path, file)))
    }

    pub fn list_under(&self, folder: &Path) -> Vec<ObjectMeta> {
        let (files, start) = (self.0.lock().unwrap(), format!("{folder}/"));
        let with_prefix = files.range(folder..).take_while(|(path, _)| path.as_ref().starts_with(folder.as_ref()));
        let inside = with_prefix.filter(|(path, _)| folder.as_ref().is_empty() || path.as_ref().starts_with(&start));
        inside.map(|(path, file)| object_meta(path, file)).collect()
    }
}

fn object_meta(path: &Path, (bytes, time): &(Bytes, Millis)) -> ObjectMeta {
    let (location, size) = (path.clone(), bytes.len() as u64);
    ObjectMeta { location, last_modified: time.date_time(), size, e_tag: None, version: None }
}

#[derive(Clone)]
pub struct Store {
    files: Files,
    process: Option<Process>,
}

fn store_error(cause: impl fmt::Display) -> Error {
    Error::Generic { store: "simulation", source: cause.to_string().into() }
}

impl Store {
    pub fn for_process(process: &Process) -> Self {
        Self { files: process.world.files.clone(), process: Some(process.clone()) }
    }

    /// A read-only store whose calls take no time and never fail.
    pub fn faultless(files: &Files) -> Self {
        Self { files: files.clone(), process: None }
    }

    async fn read_with_faults<T>(&self, read: impl FnOnce(&Files) -> T + Send + 'static) -> Result<T> {
        match &self.process {
            Some(process) => process.call_store(1, |process| read(&process.world.files)).await.map_err(store_error),
            None => Ok(read(&self.files)),
        }
    }

    fn writer(&self) -> Result<&Process> {
        self.process.as_ref().ok_or_else(|| store_error("this store is only for reading"))
    }

    async fn delete_one(self, path: Path) -> Result<Path> {
        let delete = move |process: &Process| {
            if process.world.files.delete(&path) {
                process.record(Effect::Deleted(path.clone()));
            }
            path
        };
        self.writer()?.call_store(1, delete).await.map_err(store_error)
    }
}

#[async_trait]
impl ObjectStore for Store {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let (path, bytes, creates) = (path.clone(), Bytes::from(payload), options.mode == PutMode::Create);
        let put = move |process: &Process| {
            let world = &process.world;
            if creates && world.files.read(&path).is_some() {
                return Err(Error::AlreadyExists { path: path.to_string(), source: "it exists".into() });
            }
            world.files.write(path.clone(), bytes.clone(), world.now());
            process.record(Effect::Wrote(path, bytes));
            Ok(PutResult { e_tag: None, version: None, extensions: Default::default() })
        };
        self.writer()?.call_store(if creates { CREATE_FAULT_WEIGHT } else { 1 }, put).await.map_err(store_error)?
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let wanted = path.clone();
        let found = self.read_with_faults(move |files| files.read(&wanted)).await?;
        let (bytes, meta) = found.ok_or_else(|| Error::NotFound { path: path.to_string(), source: "gone".into() })?;
        let range = options.range.map_or(Ok(0..meta.size), |range| range.as_range(meta.size)).map_err(store_error)?;
        let part = bytes.slice(range.start as usize..range.end as usize);
        let payload = GetResultPayload::Stream(stream::iter([Ok(part)]).boxed());
        Ok(GetResult { payload, meta, range, attributes: Default::default(), extensions: Default::default() })
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        paths.and_then(move |path| store.clone().delete_one(path)).boxed()
    }

    fn list(&self, folder: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (store, folder) = (self.clone(), folder.cloned().unwrap_or_default());
        let listed =
            async move { store.read_with_faults(move |files| stream::iter(files.list_under(&folder)).map(Ok)).await };
        stream::once(listed).try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, folder: Option<&Path>) -> Result<ListResult> {
        let (folder, mut objects, mut folders) = (folder.cloned().unwrap_or_default(), Vec::new(), BTreeSet::new());
        for file in self.list(Some(&folder)).try_collect::<Vec<_>>().await? {
            let child = folder.clone().join(file.location.prefix_match(&folder).unwrap().next().unwrap());
            if child == file.location {
                objects.push(file);
            } else {
                folders.insert(child);
            }
        }
        Ok(ListResult { objects, common_prefixes: folders.into_iter().collect(), extensions: Default::default() })
    }

    async fn put_multipart_opts(&self, _: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        panic!("no simulated file is large enough for parts")
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        panic!("inlet copies no file")
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("simulation")
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
