//! Delta's deletion vector files. Their names are UUIDs, and inlet starts each UUID with the log version that wrote it.

use std::collections::{HashMap, HashSet};

use uuid::Uuid;

use super::actions::DeletionVectorDescriptor;
use crate::error::{Error, Result};
use crate::storage::{Folder, concurrently};
use crate::table::TableFolder;
use crate::table::format::{DataFile, DeletionVector};
use crate::table::views::state::{ViewState, group_by_bucket};

pub const VECTOR_FOLDER: &str = "_delta_vectors";
/// How many leading bytes of a UUID hold the log version. The UUID's own version field comes right after them.
const VERSION_BYTES: usize = 6;

pub fn vector_folder(table: &TableFolder) -> Folder {
    table.root.child(VECTOR_FOLDER)
}

fn encoded_path(id: Uuid) -> String {
    format!("{VECTOR_FOLDER}{}", z85::encode(id))
}

/// Writes the deletion vectors of those files that have one. Returns where each vector is, by the name of its data
/// file.
pub async fn write(
    state: &ViewState<'_>,
    version: i64,
    files: &[&DataFile],
) -> Result<HashMap<String, DeletionVectorDescriptor>> {
    let table = &state.layout.folder;
    let write = async |files: Vec<&DataFile>| {
        let (vectors, bytes) = state.encode_64_bit_vectors(&files).await?;
        let mut id = table.env.uuid().into_bytes();
        id[..VERSION_BYTES].copy_from_slice(&version.to_be_bytes()[8 - VERSION_BYTES..]);
        let id = Uuid::from_bytes(id);
        vector_folder(table).write(&format!("deletion_vector_{id}.bin"), bytes).await?;
        let described = |vector: DeletionVector| DeletionVectorDescriptor {
            // In Delta's protocol, `u` means a file in the table's folder that is named by a UUID.
            storage_type: "u".into(),
            path_or_inline_dv: encoded_path(id),
            offset: Some(vector.offset),
            size_in_bytes: vector.length - DeletionVector::FRAME_BYTES,
            cardinality: vector.masked_rows.unwrap_or(0),
        };
        Ok::<_, Error>(Vec::from_iter(vectors.into_iter().map(|(name, vector)| (name, described(vector)))))
    };
    let buckets = group_by_bucket(files.iter().copied().filter(|file| file.deletion_vector.is_some()));
    Ok(concurrently(buckets.into_iter().map(write).collect()).await?.into_iter().flatten().collect())
}

/// Deletes the vector files that were written up to the `oldest` retained version, except for those that are `live` in
/// that version.
pub async fn delete_unneeded_files(
    table: &TableFolder,
    oldest: i64,
    live: impl Iterator<Item = &DeletionVectorDescriptor>,
) -> Result<()> {
    let (folder, live) =
        (vector_folder(table), HashSet::<_>::from_iter(live.map(|vector| vector.path_or_inline_dv.clone())));
    let is_unneeded = |name: &&String| {
        let id =
            name.strip_prefix("deletion_vector_").and_then(|rest| Uuid::parse_str(rest.strip_suffix(".bin")?).ok());
        let version = |id: Uuid| (id.as_u128() >> (8 * (16 - VERSION_BYTES))) as i64;
        id.is_some_and(|id| version(id) <= oldest && !live.contains(&encoded_path(id)))
    };
    let names = folder.file_names().await?;
    concurrently(names.iter().filter(is_unneeded).map(|name| folder.delete(name)).collect()).await.map(drop)
}
