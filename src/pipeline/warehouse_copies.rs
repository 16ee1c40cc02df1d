//! Distinguishes a copy of a warehouse from a warehouse that was moved or is mounted under another path. A copy holds
//! the checkpoints of the original, but must not use the original's slot, consumer group or subscription.

use super::journal::{Binding, Journal, Record};
use crate::connector::{ServerResources, WarehouseLocation};
use crate::environment::Environment;
use crate::error::Result;
use crate::storage::Folder;

/// How a warehouse relates to the one in which its pipeline last ran. The text says where that original is.
pub enum Relation {
    Same,
    /// The original is still there.
    Copy(String),
    /// The files were copied, and the original cannot be seen from here. It may have been deleted since.
    CopyOrMove(String),
}

/// Finds how `warehouse` relates to the one in which the pipeline last ran. If the source has stored a newer location
/// than the pipeline's [`Binding`] file has, `binding` is updated to that location.
pub async fn relation_to_original(
    (journal, record): (&Journal, &Record),
    binding: &mut Binding,
    warehouse: &Folder,
    server: &dyn ServerResources,
    env: &Environment,
) -> Result<Relation> {
    let identity = binding.identity(record).to_owned();
    for resource in
        server.list_resources().await?.into_iter().filter(|resource| resource.identity.as_ref() == Some(&identity))
    {
        // `moves` counts how often the location has changed, so the location with more moves is the newer one.
        if let WarehouseLocation::Known(home) = resource.warehouse
            && binding.location.as_ref().is_none_or(|own| own.moves <= home.moves)
        {
            binding.location = Some(home);
        }
    }
    // If no location is stored, only the slot can show that the pipeline has continued in another warehouse. The record
    // is read again, because a process that runs in this warehouse advances the slot too.
    if let Some(state) = record.source.as_ref().filter(|_| binding.location.is_none())
        && server.was_read_past(&identity, state).await?
        && journal.newest_record().await?.is_some_and(|newest| newest.id == record.id)
    {
        return Ok(Relation::Copy("another warehouse that has advanced the replication slot".into()));
    }
    let Some(home) = binding.location.as_ref().filter(|home| home.place != warehouse.canonical_location()) else {
        return Ok(Relation::Same);
    };
    if let Some(there) = home.place.open_if_same_host(warehouse).map(|folder| Journal::new(&folder, &journal.name))
        && there.identity().await.is_ok_and(|found| found == Some(identity))
    {
        let is_same = journal.is_same_folder(&there, env).await?;
        return Ok(if is_same { Relation::Same } else { Relation::Copy(home.place.to_string()) });
    }
    // On an object store a move is a copy, and a copy can have the same stamp (the fingerprint of the journal's marker
    // file). So only the same location counts there.
    let can_be_same = !warehouse.is_remote() || home.place.location == warehouse.canonical_location().location;
    let is_same = can_be_same && home.stamp.is_some() && home.stamp == journal.stamp().await?;
    Ok(if is_same { Relation::Same } else { Relation::CopyOrMove(home.place.to_string()) })
}

/// Makes the pipeline in a copied warehouse independent of the original. It then has no resources on the source.
pub fn separate_from_original(binding: &mut Binding, record: &Record, warehouse: &Folder) {
    let moves = binding.location.as_ref().map_or(0, |home| home.moves);
    binding.change_identity(record, &format!("{} {moves}", warehouse.canonical_location()));
    binding.originals_names.extend(binding.source.iter().flat_map(|source| source.names.clone()));
}
