//! The smallest sink, as an example and for tests. It counts each table's changes exactly once, in a JSON file.

use std::collections::BTreeMap;

use async_trait::async_trait;

use crate::changelog::{Change, CheckpointId, SavedState, TableId};
use crate::connector::{Sink, SinkConfig, SinkContext, SinkDescriptor, SinkPhase, TableSnapshot};
use crate::error::Result;
use crate::settings::KeySet;
use crate::storage::Folder;

const KEYS: KeySet = KeySet(include_str!("keys.txt"));

pub static DESCRIPTOR: SinkDescriptor = SinkDescriptor {
    kind: "toy",
    keys: &[KEYS],
    build: |block, _| Ok(Box::new(Config { file: KEYS.text(block, "file") })),
    reopen: None,
};
inventory::submit!(&DESCRIPTOR);

struct Config {
    file: String,
}

impl SinkConfig for Config {
    fn kind(&self) -> &'static str {
        DESCRIPTOR.kind
    }

    fn describe(&self, state_folder: &Folder) -> String {
        format!("{state_folder}/{}", self.file)
    }

    fn open(&self, context: &SinkContext) -> Result<Box<dyn Sink>> {
        Ok(Box::new(CountingSink {
            folder: context.warehouse.clone(),
            file: self.file.clone(),
            counts: BTreeMap::new(),
        }))
    }
}

struct CountingSink {
    folder: Folder,
    file: String,
    counts: BTreeMap<TableId, usize>,
}

#[async_trait]
impl Sink for CountingSink {
    async fn recover(&mut self, state: Option<&SavedState>) -> Result<()> {
        self.counts = SavedState::read_or_default::<Vec<(TableId, usize)>>(state)?.into_iter().collect();
        Ok(())
    }

    async fn apply(&mut self, table: TableId, change: Change) -> Result<()> {
        if let Change::Rows(batch) | Change::CopiedRows(batch) = change {
            *self.counts.entry(table).or_default() += batch.rows();
        }
        Ok(())
    }

    /// The state holds all that `commit` writes, so a new process can repeat an interrupted commit.
    async fn prepare(&mut self, _: CheckpointId) -> Result<SavedState> {
        SavedState::from_value(&Vec::from_iter(&self.counts))
    }

    async fn commit(&mut self) -> Result<Vec<TableSnapshot<SinkPhase>>> {
        let by_name = BTreeMap::from_iter(self.counts.iter().map(|(table, count)| (table.to_string(), count)));
        self.folder.write(&self.file, serde_json::json!(by_name).to_string()).await?;
        Ok(self.counts.keys().map(|table| TableSnapshot::new(table.clone(), SinkPhase::Live)).collect())
    }
}
