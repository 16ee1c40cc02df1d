//! Applies the log's statements to the followed tables: derived where that is certain, and by a new copy otherwise.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use super::catalog::{self, CatalogTable, Table};
use super::connection::qualified;
use super::log::MySqlLog;
use super::position::Executed;
use super::start;
use super::statement::{NewColumn, Place, Statement, classify};
use super::types::Kind;
use crate::changelog::TableId;
use crate::error::{Kind as ErrorKind, Result};
use crate::sources::database::Tables;

/// Without GTIDs nothing tells when a logged commit becomes visible, so a copy waits this long.
const VISIBILITY_GRACE: Duration = Duration::from_millis(500);

impl MySqlLog {
    /// At the start of a run. With a `gap`, every table is copied again for that reason.
    pub(super) async fn select_tables(&mut self, tables: &mut Tables<Self>, gap: Option<&str>) -> Result<()> {
        let copied = self.start_of_copy().await?;
        let found = catalog::read(&mut self.connection, &self.config, None).await?;
        self.memo.cascades.learn(&mut self.connection).await?;
        for database in BTreeSet::from_iter(found.keys().map(|id| &id.database)) {
            start::check_logged(&mut self.connection, database).await?;
        }
        for id in tables.ids() {
            if !self.config.selects(&id) {
                tables.release(&id).await?;
            } else if gap.is_some() && !found.contains_key(&id) {
                tables.drop_table(&id).await?;
            }
        }
        if found.is_empty() && tables.ids().is_empty() {
            tracing::info!("no table that this user can see is selected; tables are copied as they are created");
        }
        for (id, found) in &found {
            let remapped =
                |known: &Table| known.columns.iter().any(|it| *it != self.config.column(id, &it.name, it.kind.clone()));
            let reason = match tables.shape(id) {
                Some(known) => gap.or(remapped(known).then_some("its types are mapped differently now")),
                None => Some("it is new"),
            };
            if let Some(reason) = reason {
                self.copy(tables, id, found, copied.clone(), reason).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn statement(&mut self, tables: &mut Tables<Self>, sql: &str, database: &str) -> Result<()> {
        let transaction = self.transaction.get_or_insert_default();
        let statement = classify(sql, database);
        transaction.begun |= matches!(statement, Statement::Begin | Statement::XaStart(_));
        let ends = !transaction.begun || matches!(statement, Statement::Commit | Statement::Rollback { wholly: true });
        match statement {
            Statement::Begin | Statement::Commit | Statement::Unrelated => {}
            Statement::XaStart(xid) => transaction.xid = Some(xid),
            Statement::Rollback { .. } => {
                let touched = transaction.touched.clone();
                self.copy_each_again(tables, touched, "a transaction undid rows that it had logged").await?;
            }
            Statement::XaVerdict { xid, committed } => match self.memo.prepared.remove(&xid) {
                Some(touched) if committed => {
                    self.copy_each_again(tables, touched, "an XA transaction changed it").await?
                }
                None if committed => {
                    self.copy_all_again(tables, "an XA transaction from before the pipeline committed").await?
                }
                _ => {}
            },
            Statement::Write(names) => {
                // Triggers and views can reach any table of a database.
                let reached =
                    tables.ids().into_iter().filter(|id| names.contains(&id.database.to_lowercase())).collect();
                self.copy_each_again(
                    tables,
                    reached,
                    "a session logged a statement and not its rows (see binlog_format)",
                )
                .await?;
            }
            Statement::DropDatabase(name) => {
                let name = self.stored(tables, TableId::new(name, "")).database;
                self.drop_tables(tables, tables.ids().into_iter().filter(|id| id.database == name).collect()).await?;
            }
            Statement::Drop(names) => self.drop_tables(tables, names).await?,
            Statement::Create(name) => self.define(tables, vec![name], Some(&[])).await?,
            Statement::AddColumns(name, added) => self.define(tables, vec![name], Some(&added)).await?,
            Statement::Redefine(names) => self.define(tables, names, None).await?,
            Statement::Truncate(name) => {
                let id = self.stored(tables, name);
                if tables.is_copying(&id) {
                    self.copy_again(tables, &id, "it was truncated").await?;
                } else if self.target(tables, &id).is_some() {
                    tables.truncate(&id).await?;
                }
            }
        }
        if ends {
            self.end_transaction(tables);
        }
        Ok(())
    }

    pub(super) async fn xa_prepared(&mut self, tables: &mut Tables<Self>, also_committed: bool) -> Result<()> {
        let transaction = self.transaction.get_or_insert_default();
        let (xid, touched) = (transaction.xid.take().unwrap_or_default(), std::mem::take(&mut transaction.touched));
        if also_committed {
            self.copy_each_again(tables, touched, "an XA transaction changed it").await?;
        } else {
            self.memo.prepared.insert(xid, touched);
        }
        self.end_transaction(tables);
        Ok(())
    }

    /// A name from a statement, as the server stores it.
    fn stored(&self, tables: &Tables<Self>, written: TableId) -> TableId {
        let folded = |id: &TableId| TableId::new(id.database.to_lowercase(), id.table.to_lowercase());
        match self.folds_names {
            true => tables.ids().into_iter().find(|id| folded(id) == folded(&written)).unwrap_or(folded(&written)),
            false => written,
        }
    }

    async fn drop_tables(&mut self, tables: &mut Tables<Self>, names: Vec<TableId>) -> Result<()> {
        for name in names {
            let id = self.stored(tables, name);
            if self.target(tables, &id).is_some() {
                self.memo.cascades.forget_child(&id);
                tables.drop_table(&id).await?;
            }
        }
        Ok(())
    }

    /// Follows a statement that creates or alters tables. `added` is all that it does, if that is known.
    async fn define(
        &mut self,
        tables: &mut Tables<Self>,
        names: Vec<TableId>,
        added: Option<&[NewColumn]>,
    ) -> Result<()> {
        for id in BTreeSet::from_iter(names.into_iter().map(|name| self.stored(tables, name))) {
            let known = self.target(tables, &id);
            if !self.config.selects(&id) || (known.is_none() && tables.shape(&id).is_some()) {
                continue;
            }
            let (copied, found) = self.look_up(&id).await?;
            let derived = match (known, added, &found) {
                (Some(known), Some([]), _) => Some((*known).clone()),
                (Some(known), Some(added), Some(found)) if !tables.is_copying(&id) => {
                    self.with_columns(&id, &known, added, found)
                }
                _ => None,
            };
            if let Some(table) = derived {
                tables.reshape(&id, table).await?;
            } else {
                self.memo.cascades.forget_child(&id);
                self.follow_catalog(tables, &id, found, copied, "its definition has changed").await?;
            }
        }
        self.memo.cascades.learn(&mut self.connection).await
    }

    /// The statement does not say a column's character set, so the catalog does, if it agrees with the statement.
    fn with_columns(&self, id: &TableId, known: &Table, added: &[NewColumn], found: &CatalogTable) -> Option<Table> {
        let mut table = known.clone();
        for column in added {
            let kind = found.nullable_kind(&column.name)?.clone();
            let (charset, collation) = match kind.clone() {
                Kind::Text { charset, collation } => (Some(charset), Some(collation)),
                _ => (None, None),
            };
            Kind::from_tokens(&column.definition, charset, collation).filter(|written| *written == kind)?;
            let index = match &column.place {
                _ if table.position_of(&column.name).is_some() => return None,
                Place::First => 0,
                Place::After(name) => table.position_of(name)? + 1,
                Place::Last => table.columns.len(),
            };
            table.columns.insert(index, self.config.column(id, &column.name, kind));
        }
        Some(table)
    }

    pub(super) async fn copy_all_again(&mut self, tables: &mut Tables<Self>, reason: &str) -> Result<()> {
        self.copy_each_again(tables, tables.ids().into_iter().collect(), reason).await
    }

    async fn copy_each_again(&mut self, tables: &mut Tables<Self>, ids: BTreeSet<TableId>, reason: &str) -> Result<()> {
        for id in ids {
            self.copy_again(tables, &id, reason).await?;
        }
        Ok(())
    }

    /// Does nothing if the table is not followed, or if its copy holds the current transaction.
    pub(super) async fn copy_again(&mut self, tables: &mut Tables<Self>, id: &TableId, reason: &str) -> Result<()> {
        if self.target(tables, id).is_none() {
            return Ok(());
        }
        let (copied, found) = self.look_up(id).await?;
        self.follow_catalog(tables, id, found, copied, reason).await
    }

    pub(super) async fn copy_again_if_changed(&mut self, tables: &mut Tables<Self>, id: &TableId) -> Result<()> {
        let (copied, found) = self.look_up(id).await?;
        let now = found.as_ref().map(|found| found.supported(id, &self.config, copied.clone())).transpose()?;
        if now.zip(tables.shape(id)).is_some_and(|(now, known)| now.same_columns(known)) {
            return Ok(());
        }
        self.follow_catalog(tables, id, found, copied, "its definition has changed").await
    }

    async fn follow_catalog(
        &mut self,
        tables: &mut Tables<Self>,
        id: &TableId,
        found: Option<CatalogTable>,
        copied: Executed,
        reason: &str,
    ) -> Result<()> {
        match found {
            Some(found) => self.copy(tables, id, &found, copied, reason).await,
            None if tables.shape(id).is_some() => tables.drop_table(id).await,
            None => Ok(()),
        }
    }

    async fn copy(
        &mut self,
        tables: &mut Tables<Self>,
        id: &TableId,
        found: &CatalogTable,
        copied: Executed,
        reason: &str,
    ) -> Result<()> {
        let table = found.supported(id, &self.config, copied)?;
        for column in &table.columns {
            if let Kind::Text { charset, .. } = &column.kind {
                self.charsets
                    .get(&mut self.connection, charset)
                    .await
                    .map_err(|error| error.within(format!("cannot mirror {id}")))?;
            }
        }
        tables.copy(id, table, found.size, reason).await
    }

    /// Where a copy of the table would start, and the table as it is there or later.
    async fn look_up(&mut self, id: &TableId) -> Result<(Executed, Option<CatalogTable>)> {
        let copied = self.start_of_copy().await?;
        // DDL is logged before the catalog shows it, but holds its lock on the name until then.
        match self.connection.execute(&format!("SELECT 1 FROM {} LIMIT 0", qualified(id))).await {
            Err(error) if error.kind() == ErrorKind::Unreachable => Err(error),
            _ => Ok((copied, catalog::read(&mut self.connection, &self.config, Some(id)).await?.into_values().next())),
        }
    }

    /// Covers everything that has been read from the log, the current transaction included.
    async fn start_of_copy(&mut self) -> Result<Executed> {
        let Executed::Gtids(mut read) = self.memo.executed.clone() else {
            self.visible = Instant::now() + VISIBILITY_GRACE;
            return start::executed(&mut self.connection, false).await;
        };
        self.transaction.iter().filter_map(|transaction| transaction.gtid.clone()).for_each(|gtid| read.add(gtid));
        while self.connection.one("SELECT WAIT_FOR_EXECUTED_GTID_SET(?, 10)", (read.to_string(),)).await? {
            tracing::info!("waiting for a logged transaction to become visible");
        }
        start::executed(&mut self.connection, true).await
    }
}
