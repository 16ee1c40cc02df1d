//! Delta's deletion vector files. Their names are UUIDs, and inlet starts each UUID with the log version that wrote it.

use std::collections::{BTreeMap, HashMap, HashSet};

use uuid::Uuid;

use super::actions::{Action, Add, DeletionVectorDescriptor, Remove};
use super::log::DeltaLog;
use crate::error::{Error, Result};
use crate::storage::concurrently;
use crate::table::TableFolder;
use crate::table::format::{DataFile, DeletionVector};
use crate::table::views::state::{ViewState, group_by_bucket};

/// Trino and Presto accept only letters and digits in this folder's name.
const FOLDER: &str = "deltaVectors";
/// The folder that earlier releases wrote to.
const OLD_FOLDER: &str = "_delta_vectors";
pub const FOLDERS: [&str; 2] = [FOLDER, OLD_FOLDER];
/// How many leading bytes of a UUID hold the log version. The UUID's own version field comes right after them.
const VERSION_BYTES: usize = 6;

fn file_name(id: Uuid) -> String {
    format!("deletion_vector_{id}.bin")
}

fn encoded_path(folder: &str, id: Uuid) -> String {
    format!("{folder}{}", z85::encode(id))
}

/// Writes a vector file for the log's `version`, and returns its path as the log spells it.
async fn write_file(table: &TableFolder, version: i64, bytes: Vec<u8>) -> Result<String> {
    let mut id = table.env.uuid().into_bytes();
    id[..VERSION_BYTES].copy_from_slice(&version.to_be_bytes()[8 - VERSION_BYTES..]);
    let id = Uuid::from_bytes(id);
    table.root.child(FOLDER).write(&file_name(id), bytes).await?;
    Ok(encoded_path(FOLDER, id))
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
        let path = write_file(table, version, bytes).await?;
        let described = |vector: DeletionVector| DeletionVectorDescriptor {
            // In Delta's protocol, `u` means a file in the table's folder that is named by a UUID.
            storage_type: "u".into(),
            path_or_inline_dv: path.clone(),
            offset: Some(vector.offset),
            size_in_bytes: vector.length - DeletionVector::FRAME_BYTES,
            cardinality: vector.masked_rows.unwrap_or(0),
        };
        Ok::<_, Error>(Vec::from_iter(vectors.into_iter().map(|(name, vector)| (name, described(vector)))))
    };
    let buckets = group_by_bucket(files.iter().copied().filter(|file| file.deletion_vector.is_some()));
    Ok(concurrently(buckets.into_iter().map(write).collect()).await?.into_iter().flatten().collect())
}

/// Copies the live vector files from the old folder to the new one. Returns the actions with which the log's next
/// commit switches to the copies. Expiry deletes the originals once no version needs them.
pub async fn move_to_new_folder(table: &TableFolder, log: &DeltaLog) -> Result<Vec<Action>> {
    let mut by_old_file = BTreeMap::<Uuid, Vec<(&Add, &DeletionVectorDescriptor)>>::new();
    for (add, vector) in log.files.values().filter_map(|add| Some((add, add.deletion_vector.as_ref()?))) {
        let encoded = vector.path_or_inline_dv.strip_prefix(OLD_FOLDER);
        if let Some(id) = encoded.and_then(|encoded| Uuid::from_slice(&z85::decode(encoded).ok()?).ok()) {
            by_old_file.entry(id).or_default().push((add, vector));
        }
    }
    let (mut removals, mut additions, now) = (Vec::new(), Vec::new(), table.env.now());
    for (id, users) in by_old_file {
        // If the file is gone, another process has moved the log on, or the view was damaged already.
        let Some(bytes) = table.root.child(OLD_FOLDER).read(&file_name(id)).await? else { continue };
        let path = write_file(table, log.next_version(), bytes.to_vec()).await?;
        for (add, vector) in users {
            let deletion_vector = Some(DeletionVectorDescriptor { path_or_inline_dv: path.clone(), ..vector.clone() });
            removals.push(Action::from_remove(Remove::from_add(add, now, false)));
            additions.push(Action::from_add(Add { deletion_vector, data_change: false, ..add.clone() }));
        }
    }
    removals.extend(additions);
    Ok(removals)
}

/// Deletes the vector files that were written up to the `oldest` retained version, except for those that are `live` in
/// that version.
pub async fn delete_unneeded_files(
    table: &TableFolder,
    oldest: i64,
    live: impl Iterator<Item = &DeletionVectorDescriptor>,
) -> Result<()> {
    let live = HashSet::<_>::from_iter(live.map(|vector| vector.path_or_inline_dv.clone()));
    for folder_name in FOLDERS {
        let is_unneeded = |name: &&String| {
            let id =
                name.strip_prefix("deletion_vector_").and_then(|rest| Uuid::parse_str(rest.strip_suffix(".bin")?).ok());
            let version = |id: Uuid| (id.as_u128() >> (8 * (16 - VERSION_BYTES))) as i64;
            id.is_some_and(|id| version(id) <= oldest && !live.contains(&encoded_path(folder_name, id)))
        };
        let folder = table.root.child(folder_name);
        let names = folder.file_names().await?;
        concurrently(names.iter().filter(is_unneeded).map(|name| folder.delete(name)).collect()).await?;
    }
    Ok(())
}
