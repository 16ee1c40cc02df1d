//! Reads the source's dead letters back from the sink, so that the source can replay them.

use futures::TryStreamExt;

use super::Definition;
use crate::changelog::{ChangeBatch, DEAD_LETTER_DATABASE, TableId};
use crate::connector::Sink;
use crate::error::{Error, Result};

/// Returns no rows unless the user has asked for a replay.
pub(super) async fn read_for_replay(definition: &Definition, sink: &mut dyn Sink) -> Result<Vec<ChangeBatch>> {
    let (id, mut batches, mut bytes) = (TableId::new(DEAD_LETTER_DATABASE, &definition.name), Vec::new(), 0);
    // A commit without changes only lists the pipeline's tables.
    if !definition.replays_dead_letters || !sink.commit().await?.iter().any(|table| table.id == id) {
        return Ok(batches);
    }
    let mut rows = sink.staged_rows(&id).await?;
    while let Some(batch) = rows.try_next().await? {
        bytes += batch.memory_bytes();
        if bytes > definition.memory / 4 {
            return Err(Error::setup(format!("{id} takes more than a quarter of the memory budget"))
                .help("raise --memory for the run that replays it"));
        }
        batches.push(batch);
    }
    Ok(batches)
}
