//! A warehouse as the reading commands see it: tables that a pipeline owns are at that pipeline's newest cut.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::changelog::TableId;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::pipeline::journal::Journal;
use crate::query::{Catalog, Pin};
use crate::sinks::{TableCut, TableState};
use crate::storage::Folder;
use crate::table::list_tables;

pub struct Lake {
    pub catalog: Catalog,
    /// For each table in a cut: its pipeline, and its state there.
    pub owners: BTreeMap<TableId, (String, TableState)>,
}

impl Lake {
    pub async fn open(warehouse: &Folder, host: &Host) -> Result<Self> {
        // Listed before the cuts are read, so that a table that is being published is not seen ahead of its cut.
        let mut tables: BTreeMap<_, _> =
            list_tables(warehouse).await?.into_iter().map(|id| (id, Pin::Latest)).collect();
        let journals = Journal::all(warehouse).await?;
        if tables.is_empty() && journals.is_empty() {
            return Err(no_lake(warehouse));
        }
        let mut owners = BTreeMap::new();
        for journal in journals {
            for table in journal.newest_cut().await?.map_or_else(Vec::new, |cut| cut.tables) {
                tables.insert(table.id.clone(), pin(&table, &journal.name));
                owners.insert(table.id, (journal.name.clone(), table.state));
            }
        }
        Ok(Self {
            catalog: Catalog { warehouse: warehouse.clone(), host: host.clone(), tables: Arc::new(tables) },
            owners,
        })
    }
}

pub fn no_lake(warehouse: &Folder) -> Error {
    Error::setup(format!("{warehouse} holds no tables and no pipelines"))
        .help("check the location; `inlet sync` creates a warehouse")
}

fn pin(table: &TableCut, pipeline: &str) -> Pin {
    let id = &table.id;
    match (table.state, table.snapshot.zip(table.schema)) {
        (TableState::Dropped, _) => Pin::Unreadable {
            cause: format!("{id} was dropped at the source"),
            help: "for seven days a Paimon tag of the table holds its last rows".into(),
        },
        (TableState::Copying, _) | (_, None) => Pin::Unreadable {
            cause: format!("the first copy of {id} is unfinished"),
            help: format!("let the pipeline `{pipeline}` run; `inlet status` shows how far it is"),
        },
        (state, Some((snapshot, schema))) => {
            let stale = format!("{id} awaits a new copy, so its rows are older than those of the other tables");
            Pin::At { snapshot, schema, warning: (state == TableState::Recopying).then_some(stale) }
        }
    }
}
