//! Postgres logs no DDL, so the catalog is compared with what the pipeline knows before every checkpoint.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::catalog::{self, CatalogTable, Table};
use super::connection::{Connection, identifier};
use super::log::PostgresLog;
use super::publication::Publication;
use crate::changelog::TableId;
use crate::error::{Kind, Result};
use crate::sources::database::{Server, Tables};

pub struct Reviewer {
    pub server: Arc<Server>,
    pub connection: Connection,
    publication: Publication,
    /// The followed tables, by oid.
    pub names: BTreeMap<u32, Arc<TableId>>,
}

struct Selected {
    found: CatalogTable,
    table: Table,
}

impl Reviewer {
    pub fn new(server: Arc<Server>, connection: Connection, publication: Publication) -> Self {
        Self { server, connection, publication, names: BTreeMap::new() }
    }

    pub async fn publish_selected(&self) -> Result<()> {
        for (id, selected) in self.select().await?.0 {
            self.publish(&id, &selected.found).await?;
        }
        Ok(())
    }

    /// With a `gap`, every table is copied again for that reason.
    pub async fn review(&mut self, tables: &mut Tables<PostgresLog>, gap: Option<&str>) -> Result<()> {
        let (selected, others) = self.select().await?;
        for id in tables.ids().iter().filter(|id| !selected.contains_key(id)) {
            if others.contains_key(id) { tables.release(id).await? } else { tables.drop_table(id).await? }
        }
        for (id, _) in others.iter().filter(|(_, found)| self.publication.ours && found.listing.is_some()) {
            match self.publication.remove(&self.connection, id).await {
                // It was dropped or renamed a moment ago, which the next review will see.
                Err(error) if error.kind() == Kind::Data => {}
                outcome => outcome?,
            }
        }
        if gap.is_some() && selected.is_empty() && !others.is_empty() {
            tracing::warn!("none of the database's {} tables is selected", others.len());
        }
        self.names = selected.iter().map(|(id, it)| (it.table.oid, Arc::new(id.clone()))).collect();

        for (id, Selected { found, table }) in selected {
            let known = tables.shape(&id).cloned();
            let reason = match &known {
                Some(known) => gap.or_else(|| difference(known, &table, tables.is_copying(&id))),
                None => Some("it is new"),
            };
            if let Some(reason) = reason {
                self.copy(tables, &id, Selected { found, table }, reason).await?;
            } else if let Some(known) = known {
                let table = Table { copied_from: known.copied_from, read_ahead_to: known.read_ahead_to, ..table };
                if table != *known {
                    tables.reshape(&id, table).await?;
                }
            }
        }
        Ok(())
    }

    /// Starts a table's copy over, whatever the catalog says of it.
    pub async fn copy_again(&mut self, tables: &mut Tables<PostgresLog>, id: &TableId, reason: &str) -> Result<()> {
        match self.select().await?.0.remove(id).filter(|it| self.names.contains_key(&it.table.oid)) {
            Some(selected) => self.copy(tables, id, selected, reason).await,
            None => self.review(tables, None).await,
        }
    }

    async fn copy(
        &self,
        tables: &mut Tables<PostgresLog>,
        id: &TableId,
        selected: Selected,
        reason: &str,
    ) -> Result<()> {
        let listing = match self.publish(id, &selected.found).await {
            // It was dropped or renamed a moment ago, which the next review will see.
            Err(error)
                if error.kind() == Kind::Data
                    && tables.shape(id).is_none()
                    && !self.select().await?.0.contains_key(id) =>
            {
                return Ok(());
            }
            outcome => outcome?,
        };
        // Taken after the catalog was read, so that no later transaction has an older shape.
        let copied_from = self.connection.log_position().await?;
        tables.copy(id, Table { listing, copied_from, ..selected.table }, selected.found.size, reason).await
    }

    async fn publish(&self, id: &TableId, found: &CatalogTable) -> Result<Option<u32>> {
        if !found.readable {
            return Err(catalog::unreadable(id, &identifier(&self.server.username)));
        }
        match found.listing {
            None if self.publication.ours => self.publication.add(&self.connection, id, found.oid).await,
            listing => Ok(listing),
        }
    }

    /// The tables to follow, and all others.
    async fn select(&self) -> Result<(BTreeMap<TableId, Selected>, BTreeMap<TableId, CatalogTable>)> {
        let wanted = |id: &TableId| self.server.selection.includes(id);
        let catalog = catalog::read(&self.connection, &self.server, &self.publication.name).await?;
        let offered =
            if self.publication.ours { None } else { Some(self.publication.tables(&self.connection, wanted).await?) };
        let (mut selected, mut others) = (BTreeMap::new(), BTreeMap::new());
        for (id, found) in catalog {
            if wanted(&id) && offered.as_ref().is_none_or(|offered| offered.contains(&id)) {
                let table = found.supported(&id);
                // While it is published, the source cannot update a table that has lost its key.
                if self.publication.ours && found.listing.is_some() && !found.has_key() {
                    self.publication.remove(&self.connection, &id).await?;
                }
                selected.insert(id, Selected { table: table?, found });
            } else {
                others.insert(id, found);
            }
        }
        Ok((selected, others))
    }
}

/// Why the rows that the lake has, or is getting, may no longer be the table's rows.
fn difference(known: &Table, now: &Table, copying: bool) -> Option<&'static str> {
    let rewritten = known.storage != now.storage;
    if known.oid != now.oid {
        return Some("another table has taken its name");
    }
    if known.listing != now.listing {
        return Some("it was taken out of the publication");
    }
    // Detaching or truncating one partition leaves no trace in the stream.
    if now.partitioned && !known.storage.iter().all(|partition| now.storage.contains(partition)) {
        return Some("a partition was removed, truncated or rewritten");
    }
    if now.partitioned && rewritten {
        return Some("a partition was added, and may have brought rows");
    }
    let (kept, added) = now.columns.split_at(known.columns.len().min(now.columns.len()));
    let same = |(old, new): (&catalog::TableColumn, &catalog::TableColumn)| {
        (old.number, &old.name, old.type_oid, &old.mapping) == (new.number, &new.name, new.type_oid, &new.mapping)
            && old.type_facts.iter().all(|fact| new.type_facts.contains(fact))
            && (old.revision == new.revision || !rewritten)
    };
    if kept.len() < known.columns.len() || !known.columns.iter().zip(kept).all(same) {
        return Some("a column was dropped, renamed or changed");
    }
    // The stream names columns, and a column that has come and gone may have had the name of a new one.
    if now.columns_ever != known.columns_ever + added.len() {
        return Some("a column was added and dropped again");
    }
    if known.key != now.key {
        return Some("its primary key has changed");
    }
    let fills_old_rows = added.iter().any(|column| column.fills_old_rows || rewritten);
    (fills_old_rows || (copying && !added.is_empty()))
        .then_some("a column was added that its old rows may have values in")
}
