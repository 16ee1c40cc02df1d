//! The contents of the files that Hudi's readers read: the table's properties, its commits and its partition markers.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::timeline::{FileSet, HudiState, PROPERTIES_FILE, Timeline, folder_path, instant_of};
use super::{PARTITION_COLUMN, schema};
use crate::error::Result;
use crate::table::Layout;
use crate::table::format::{DataFile, file_name};
use crate::table::views::VIEW_PROPERTY;

pub const PARTITION_MARKER: &str = ".hoodie_partition_metadata";

pub fn partition_marker(path: &str, instant: &str) -> String {
    format!("commitTime={instant}\npartitionDepth={}\n", path.split('/').count())
}

pub fn properties(layout: &Layout) -> String {
    // The name is only a label. Other characters would need escapes, and Hudi derives Avro names from it.
    let name = layout.folder.id.table.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
    let properties = [
        ("hoodie.table.name", name.as_str()),
        ("hoodie.table.type", "COPY_ON_WRITE"),
        ("hoodie.table.version", "6"),
        ("hoodie.timeline.layout.version", "1"),
        ("hoodie.table.timeline.timezone", "UTC"),
        ("hoodie.table.base.file.format", "PARQUET"),
        ("hoodie.populate.meta.fields", "false"),
        ("hoodie.table.partition.fields", PARTITION_COLUMN),
        ("hoodie.datasource.write.drop.partition.columns", "false"),
        ("hoodie.datasource.write.hive_style_partitioning", "false"),
        ("hoodie.datasource.write.partitionpath.urlencode", "false"),
        // Only writers load this class. It does not exist, so they fail before they change anything.
        ("hoodie.table.keygenerator.class", "inlet.ReadOnlyView"),
        (VIEW_PROPERTY, "true"),
    ];
    properties.iter().map(|(key, value)| format!("{key}={value}\n")).collect()
}

/// Whether `.hoodie` belongs to another writer's table.
pub async fn is_foreign(timeline: &Timeline) -> Result<bool> {
    if !timeline.has(PROPERTIES_FILE) {
        let is_instant = |name: &String| name.starts_with(|letter: char| letter.is_ascii_digit());
        return Ok(timeline.reservations().is_empty() && timeline.names.iter().any(is_instant));
    }
    let Some(properties) = timeline.folder.read(PROPERTIES_FILE).await? else { return Ok(false) };
    Ok(!String::from_utf8_lossy(&properties).lines().any(|line| line.starts_with(VIEW_PROPERTY)))
}

/// A commit that names no file. It still makes the files of its instant visible.
pub fn empty_commit() -> String {
    json!({"partitionToWriteStats": {}, "compacted": false, "extraMetadata": {}, "operationType": "INSERT"}).to_string()
}

/// Like [`empty_commit`], for a commit that had replaced files.
pub fn empty_replace_commit() -> String {
    replace_commit(json!({}), json!({}), json!({}))
}

/// The commit of `state`, whose files are `files`. It repeats the files that earlier commits have replaced, so that those
/// commits are not needed to hide them.
pub fn commit_of(
    layout: &Layout,
    state: &HudiState,
    files: &[Arc<DataFile>],
    replaced_files: &FileSet,
) -> Result<String> {
    let id_of = |name: &str| file_name::id_and_instant(name).map(|(id, _)| id.to_owned());
    let (instant, mut written) = (state.instant(), BTreeMap::<String, Vec<Value>>::new());
    for file in files.iter().filter(|file| instant_of(&file.name) == instant) {
        let folder = folder_path(layout, file)?;
        let statistics = json!({
            "fileId": id_of(&file.name),
            "path": format!("{folder}/{}", file.name),
            "partitionPath": folder,
            "prevCommit": "null",
            "numWrites": file.rows,
            "numInserts": file.rows,
            "totalWriteBytes": file.size,
            "fileSizeInBytes": file.size,
        });
        written.entry(folder).or_default().push(statistics);
    }
    let mut replaced = BTreeMap::<&String, Vec<String>>::new();
    for (folder, name) in replaced_files.iter() {
        replaced.entry(folder).or_default().extend(id_of(name));
    }
    let mut extra = state.provenance.properties();
    extra.insert("schema".into(), schema::avro_schema(&layout.schema).to_string());
    Ok(replace_commit(json!(written), json!(replaced), json!(extra)))
}

fn replace_commit(written: Value, replaced: Value, extra: Value) -> String {
    let commit = json!({
        "partitionToWriteStats": written,
        "partitionToReplaceFileIds": replaced,
        "compacted": false,
        "extraMetadata": extra,
        "operationType": "INSERT_OVERWRITE",
    });
    commit.to_string()
}
