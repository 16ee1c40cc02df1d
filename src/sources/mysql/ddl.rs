//! Applies the log's statements to the followed tables: derived where that is certain, and by a new copy otherwise.

use std::collections::BTreeSet;

use mysql_async::binlog::StatusVarKey;
use mysql_async::binlog::events::{QueryEvent, StatusVarVal};

use super::charset::Charsets;
use super::connection::Connection;
use super::log::MySqlLog;
use super::programs::folded;
use super::replay::Replay;
use super::statement_writes::used_databases;
use super::table::same_name;
use super::xa::Held;
use crate::changelog::TableId;
use crate::error::Result;
use crate::sources::database::{Tables, truncate};
use crate::sources::mysql_dialect::sql::{Clause, Mode, Statement, classify};

/// `sql` is in the character set of the client that sent it.
pub async fn read_statement(
    connection: &mut Connection,
    charsets: &mut Charsets,
    event: &QueryEvent<'_>,
    sql: &[u8],
) -> Result<(Statement, Mode)> {
    let (mut mode, mut charset) = (Mode::default(), None);
    for key in [StatusVarKey::SqlMode, StatusVarKey::Charset] {
        match event.status_vars().get_status_var(key).as_ref().map(|variable| variable.get_value()) {
            Some(Ok(StatusVarVal::SqlMode(bits))) => mode = Mode(bits.0),
            Some(Ok(StatusVarVal::Charset { charset_client, .. })) if !sql.is_ascii() => {
                charset = charsets.name_of(charset_client)
            }
            _ => {}
        }
    }
    let charset = charsets.get(connection, charset.as_deref().unwrap_or("utf8mb4")).await?;
    let text = charset.decode(sql);
    let statement = classify(&text.clone().unwrap_or_else(|| String::from_utf8_lossy(sql)), &event.schema(), mode);
    // A statement that failed on the way is logged if it has changed something all the same.
    let statement = match statement {
        Statement::Alter(table, _) if text.is_none() || event.error_code() != 0 || mode.bends_values() => {
            Statement::Redefine { tables: vec![table], renames: true }
        }
        Statement::Drop(tables) if event.error_code() != 0 => Statement::Redefine { tables, renames: false },
        statement => statement,
    };
    Ok((statement, mode))
}

impl MySqlLog {
    pub(super) async fn statement(
        &mut self,
        tables: &mut Tables<Self>,
        event: &QueryEvent<'_>,
        sql: &[u8],
    ) -> Result<()> {
        let (statement, mode) = read_statement(&mut self.connection, &mut self.charsets, event, sql).await?;
        let transaction = self.transaction.get_or_insert_default();
        transaction.begun |= matches!(statement, Statement::Begin | Statement::XaStart);
        let ends = !transaction.begun || matches!(statement, Statement::Commit | Statement::Rollback { wholly: true });
        if !transaction.changes_nothing {
            self.review_earlier_writes(tables, &statement).await?;
            match statement {
                Statement::Write(writes) => {
                    self.follow_write(tables, &writes, used_databases(event.status_vars_raw())).await?
                }
                statement => self.follow_statement(tables, statement, mode).await?,
            }
        }
        if ends {
            self.end_transaction(tables);
        }
        Ok(())
    }

    async fn follow_statement(&mut self, tables: &mut Tables<Self>, statement: Statement, mode: Mode) -> Result<()> {
        let transaction = self.transaction.get_or_insert_default();
        match statement {
            Statement::Begin
            | Statement::Commit
            | Statement::Write(_)
            | Statement::DropProgram
            | Statement::Unrelated => {}
            Statement::XaStart => transaction.held = Some(Held::default()),
            Statement::XaEnd(xid) => transaction.xid = xid,
            Statement::XaVerdict { xid, committed } => self.end_xa(tables, &xid, committed).await?,
            Statement::Rollback { .. } => match &mut transaction.held {
                Some(held) => held.give_up(),
                None => {
                    let touched = transaction.touched.clone();
                    self.copy_with_descendants(tables, touched, "a transaction undid rows that it had logged").await?;
                }
            },
            Statement::Unknown(names) => {
                let named = tables.ids().into_iter().filter(|id| names.contains(&id.table.to_lowercase())).collect();
                self.copy_with_descendants(tables, named, "a statement that inlet does not know names it").await?;
                self.select_tables(tables, None).await?;
            }
            Statement::DropDatabase(name) => {
                let inside = |id: &TableId| id.database == name || (self.folds_names && same_name(&id.database, &name));
                self.drop_tables(tables, tables.ids().into_iter().filter(inside).collect()).await?;
            }
            Statement::Drop(names) => self.drop_tables(tables, names).await?,
            Statement::Grant => self.review_column_grants(tables).await?,
            Statement::Create { table, like } => {
                let id = self.stored(tables, table);
                if let Some(model) = like {
                    tables.masks().note_descent(&self.stored(tables, model), &id);
                }
                if tables.shape(&id).is_none() {
                    self.redefine(tables, id, false).await?;
                }
            }
            Statement::Alter(name, clauses) => {
                let id = self.stored(tables, name);
                self.alter(tables, id.clone(), &clauses, mode).await?;
                self.warn_of_ungranted_columns(tables, &id, &clauses);
            }
            Statement::Redefine { tables: names, renames } => {
                let ids = Vec::from_iter(names.into_iter().map(|name| self.stored(tables, name)));
                for [from, to] in ids.as_chunks().0.iter().filter(|_| renames) {
                    tables.masks().note_descent(from, to);
                }
                for id in BTreeSet::from_iter(ids) {
                    self.redefine(tables, id, renames).await?;
                }
            }
            Statement::Truncate(name) => {
                let id = self.stored(tables, name);
                self.mark_stale_after_statement(tables, &id).await?;
                if self.follows(tables, &id).is_some() {
                    truncate(self, tables, &id).await?;
                }
            }
        }
        Ok(())
    }

    /// A name from a statement, as the server stores it.
    pub(super) fn stored(&self, tables: &Tables<Self>, written: TableId) -> TableId {
        match self.folds_names {
            true => tables.ids().into_iter().find(|id| folded(id) == folded(&written)).unwrap_or(folded(&written)),
            false => written,
        }
    }

    async fn drop_tables(&mut self, tables: &mut Tables<Self>, names: Vec<TableId>) -> Result<()> {
        for name in names {
            let id = self.stored(tables, name);
            if self.follows(tables, &id).is_some() {
                self.expected.remove(&id);
                tables.drop_table(&id).await?;
            }
        }
        Ok(())
    }

    async fn alter(&mut self, tables: &mut Tables<Self>, id: TableId, clauses: &[Clause], mode: Mode) -> Result<()> {
        let key_index = tables.shape(&id).and_then(|table| table.key_index.as_deref()).unwrap_or_default();
        if clauses.iter().all(|clause| matches!(clause, Clause::DropIndex(name) if !same_name(name, key_index))) {
            return Ok(());
        }
        let children = self.children(tables, &id);
        let is_referred_to =
            |name: &str| children.iter().flat_map(|(_, key)| &key.parent_columns).any(|it| same_name(it, name));
        let renames = clauses.iter().any(|clause| match clause {
            Clause::Rename(old, _) => is_referred_to(old),
            Clause::Change(old, new, _) => !same_name(old, &new.name) && is_referred_to(old),
            _ => false,
        });
        let replay = Replay {
            id: &id,
            config: &self.config,
            charsets: &self.charsets,
            mariadb: self.connection.mariadb,
            strict: mode.is_strict() && tables.shape(&id).is_some_and(|table| table.innodb),
        };
        // A copy's shape may have been read after this statement.
        let before = self.follows(tables, &id).filter(|_| !tables.is_copying(&id));
        let before = before.filter(|_| !self.memo.unlogged.is_only_copied(&id));
        // The statement does not say what it does to the places of columns that the user cannot see.
        let before = before.filter(|table| table.unseen_places.is_none());
        // So may that of a new parent, whose own foreign keys at this point are then unknown.
        let is_ahead = |parent: &TableId| self.config.selects(parent) && self.follows(tables, parent).is_none();
        let before = before
            .filter(|_| !clauses.iter().any(|it| matches!(it, Clause::AddForeignKey(key) if is_ahead(&key.parent))));
        let derived = before.and_then(|before| replay.apply(&before, clauses));
        let Some((after, origins)) = derived.filter(|(after, origins)| tables.can_reshape(&id, after, origins)) else {
            return self.redefine(tables, id, renames).await;
        };
        tables.reshape(&id, after, origins).await?;
        self.expect_catalog(&id).await?;
        self.follow_references(tables, &id, renames).await
    }

    /// Takes a table as the catalog has it now, unless its copy is from after this statement.
    async fn redefine(&mut self, tables: &mut Tables<Self>, id: TableId, renames: bool) -> Result<()> {
        if self.config.selects(&id) && (tables.shape(&id).is_none() || self.follows(tables, &id).is_some()) {
            self.copy_table_again(tables, &id, "its definition has changed").await?;
        }
        self.mark_merges_stale(tables, &id);
        self.follow_references(tables, &id, renames).await
    }

    /// Foreign keys follow their parent's new names, without a word in the log.
    async fn follow_references(&mut self, tables: &mut Tables<Self>, parent: &TableId, renames: bool) -> Result<()> {
        let children = self.children(tables, parent).into_iter().map(|(child, _)| child).filter(|_| renames).collect();
        self.copy_each_again(tables, children, "a table that it refers to has new names").await?;
        self.learn_unfollowed_keys(tables).await
    }
}
