//! Removes a stopped pipeline from its warehouse, which frees its name and those of its tables.

use super::Definition;
use super::journal::{Journal, Record, Writer};
use super::lease::SinkOpener;
use super::teardown::{require_stopped, tear_down};
use crate::connector::Role;
use crate::environment::Environment;
use crate::error::{Error, Kind, Result};
use crate::storage::Folder;

/// Tears the pipeline down, unless `leaves_source` is set, and deletes its checkpoints. Its tables stay. Returns lines
/// for the user that say what was removed.
pub async fn forget(
    definition: &Definition,
    warehouse: &Folder,
    leaves_source: bool,
    env: &Environment,
) -> Result<Vec<String>> {
    let (journal, mut lines) = (Journal::new(warehouse, &definition.name), Vec::new());
    let is_half_removed = journal.newest_record().await?.is_none() && journal.has_files().await?;
    if !is_half_removed {
        let record = definition.require_newest_record(warehouse).await?;
        require_stopped(&journal, &record, env).await?;
        if !leaves_source {
            require_own_server(definition, &journal, &record).await.map_err(|error| {
                let help = error.remedy().filter(|_| error.kind() == Kind::Unreachable);
                let help = help.unwrap_or("check the source's URL").to_owned();
                error.help(format!(
                    "{help}; if the pipeline's server or database is gone for good, add --without-source"
                ))
            })?;
            lines = tear_down(definition, warehouse, false, env).await?;
        }
        // Taking the pipeline over fences any process that looks stopped but is only suspended.
        let kinds = [record.source_type.as_str(), record.sink_type.as_str()];
        let is_committed = record.sink.is_none() || journal.has_snapshot_set(record.id).await?;
        let writer = Writer::take_over(journal.clone(), kinds, false, None, env).await?;
        // The last checkpoint may be committed in only some of the tables. It has to be completed now, because that
        // needs the record which is about to be deleted.
        if !is_committed && definition.registry.sink(&record.sink_type).is_some_and(|sink| sink.reopen.is_some()) {
            let opener = SinkOpener { warehouse, env, registry: definition.registry };
            match opener.roll_forward(&writer, Role::Alone).await {
                // A damaged or deleted table must not prevent the removal of its pipeline.
                Err(error) if error.kind() == Kind::Data => {
                    tracing::warn!("cannot finish the last checkpoint: {error}")
                }
                outcome => drop(outcome?),
            }
        }
    }
    journal.remove().await?;
    lines.push(format!("removed the pipeline `{}` from {warehouse}", definition.name));
    Ok(lines)
}

/// Fails if the given source is not the server that the pipeline ran on. Otherwise the replication slot on the real
/// server would be left behind, and no record would name it any more.
async fn require_own_server(definition: &Definition, journal: &Journal, record: &Record) -> Result<()> {
    let Some(source_server) = definition.source.server_resources() else { return Ok(()) };
    let (server_id, address) = (source_server.server_id().await?, definition.source.describe());
    let bound = journal.binding().await?.source;
    if bound.as_ref().is_some_and(|bound| bound.server_id == server_id) {
        return Ok(());
    }
    let is_recognized = match &record.source {
        Some(state) => source_server.recognizes_checkpoint(state).await?,
        None => false,
    };
    match bound.filter(|bound| !is_recognized && bound.address != address) {
        Some(bound) => {
            let (name, kind) = (&definition.name, source_server.kind_of_server());
            Err(Error::setup(format!("the pipeline `{name}` was started on another {kind}, {}", bound.address)))
        }
        None => Ok(()),
    }
}
