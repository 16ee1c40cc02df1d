//! A model database that remembers its contents at every position of its log, and generates random transactions.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use tokio::sync::watch;

use super::world::{Effect, World};
use crate::changelog::{Column, ColumnOrigin, DataType, Datum, TableId, TableSchema};
use crate::error::{Error, Result};

pub const KEYED_TABLE: &str = "orders";
pub const KEYLESS_TABLE: &str = "ledger";
/// The columns that no schema change touches. Each version of a row has a different `stamp`.
pub const FIXED_COLUMNS: [&str; 3] = ["id", "stamp", "part"];
/// A text column that the pipeline is told to store as a number, so the sink refuses each of its values but NULL.
pub const UNSTORABLE_COLUMN: &str = "unstorable";
const KEY_COUNT: usize = 12;

pub type Row = Vec<Datum<'static>>;
pub type DatabaseState = BTreeMap<TableId, Table>;

#[derive(Clone)]
pub struct Table {
    pub schema: TableSchema,
    /// The position of the table's last change of schema.
    pub schema_revision: usize,
    pub rows: Vec<Row>,
    /// Whether the pipeline's user may read the table.
    pub is_readable: bool,
}

#[derive(Clone, Debug)]
pub enum LogEntry {
    Row {
        old: Option<Row>,
        new: Option<Row>,
    },
    Alter(Vec<ColumnOrigin>),
    Truncate,
    Drop,
    /// The table is created, or its rows are replaced without row changes in the log.
    Replace,
    /// The log has a change of a row that the table never had, so a lake that follows it diverges. It is a delete, or
    /// in a table with a key an update that leaves a value out.
    Phantom(Row),
    /// The pipeline's user loses the right to read the table.
    Revoke,
    /// The user gets that right back.
    Grant,
}

/// What the application does to one table.
#[derive(Clone, Copy)]
pub(super) enum Statement {
    Create,
    Drop,
    Truncate,
    Alter,
    /// Adds a column whose default is not NULL, so that the lake's files have to be rewritten.
    AddColumnWithDefault,
    ChangeRow,
    Phantom,
    Revoke,
    Grant,
    AddUnstorableColumn,
    DropUnstorableColumn,
}

/// The point at which the database breaks connections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DisconnectPoint {
    AtStartOfCopy,
    /// All connections break during each copy.
    DuringCopy,
    /// Only the copy's own connection breaks.
    CopyConnection,
}

#[derive(Clone, Default)]
pub struct Transaction {
    pub entries: Vec<(TableId, LogEntry)>,
    /// The tables after the transaction.
    pub state: DatabaseState,
}

pub struct Database {
    /// The committed transactions. A log position is an index into this list.
    log: watch::Sender<Vec<Arc<Transaction>>>,
    /// The log before this position is purged.
    purged_before: AtomicUsize,
    disconnect_point: OnceLock<DisconnectPoint>,
}

impl Default for Database {
    fn default() -> Self {
        Self {
            log: watch::Sender::new(vec![Arc::default()]),
            purged_before: AtomicUsize::new(0),
            disconnect_point: OnceLock::new(),
        }
    }
}

impl Database {
    pub fn end_position(&self) -> usize {
        self.log.borrow().len() - 1
    }

    pub fn transaction_at(&self, position: usize) -> Arc<Transaction> {
        self.log.borrow()[position].clone()
    }

    pub async fn wait_until_past(&self, position: usize) {
        self.log.subscribe().wait_for(|log| log.len() > position + 1).await.unwrap();
    }

    pub fn purge_before(&self, position: usize) {
        self.purged_before.fetch_max(position, Relaxed);
    }

    pub fn has_log_after(&self, position: usize) -> bool {
        self.purged_before.load(Relaxed) <= position
    }

    pub fn has_logged_phantom(&self, table: &TableId) -> bool {
        let is_phantom = |(id, step): &(TableId, LogEntry)| id == table && matches!(step, LogEntry::Phantom(_));
        self.log.borrow().iter().any(|transaction| transaction.entries.iter().any(is_phantom))
    }

    /// Whether the table has ever had a fault for which it may be set aside.
    pub fn has_had_fault(&self, id: &TableId) -> bool {
        let is_faulty = |table: &Table| !table.is_readable || table.schema.column(UNSTORABLE_COLUMN).is_some();
        self.log.borrow().iter().any(|transaction| transaction.state.get(id).is_some_and(is_faulty))
    }

    pub(super) fn break_connections(&self, breakage: DisconnectPoint) {
        self.disconnect_point.set(breakage).unwrap();
    }

    /// Fails if the database is set to break connections at this `point`.
    pub fn check_connection(&self, point: DisconnectPoint) -> Result<()> {
        if self.disconnect_point.get() == Some(&point) {
            Err(Error::unreachable("the connection broke"))
        } else {
            Ok(())
        }
    }

    /// Commits a random transaction on these tables.
    pub(super) fn execute_at_random(&self, world: &World, names: &[&str]) {
        let name = world.random_choice(names);
        let exists = self.transaction_at(self.end_position()).state.contains_key(&TableId::new("shop", name));
        let statement = match (exists, world.random_below(24)) {
            (false, _) | (_, 0) => Statement::Create,
            (_, 1) => Statement::Drop,
            (_, 2) => Statement::Truncate,
            (_, 3..7) => Statement::Alter,
            _ => {
                return self.commit(
                    world,
                    (0..=world.random_below(6)).map(|_| (world.random_choice(names), Statement::ChangeRow)),
                );
            }
        };
        self.execute(world, &[(name, statement)]);
    }

    /// Commits these statements as one transaction. Only `Create` does anything to a table that does not exist.
    pub(super) fn execute(&self, world: &World, statements: &[(&str, Statement)]) {
        self.commit(world, statements.iter().copied());
    }

    fn commit<'a>(&self, world: &World, statements: impl Iterator<Item = (&'a str, Statement)>) {
        let position = self.end_position() + 1;
        let (mut state, mut entries) = (self.transaction_at(position - 1).state.clone(), Vec::new());
        for (name, statement) in statements {
            let id = TableId::new("shop", name);
            let step = match (statement, state.get_mut(&id)) {
                (Statement::Create, _) => {
                    state.insert(id.clone(), Table::random(world, name == KEYED_TABLE, position));
                    LogEntry::Replace
                }
                (_, None) => continue,
                (Statement::Drop, Some(_)) => {
                    state.remove(&id);
                    LogEntry::Drop
                }
                (Statement::Truncate, Some(table)) => {
                    table.rows.clear();
                    LogEntry::Truncate
                }
                (Statement::Alter, Some(table)) => LogEntry::Alter(table.alter(world, position)),
                (Statement::AddColumnWithDefault, Some(table)) => {
                    let column = Column::new(format!("d{position}"), DataType::Int);
                    LogEntry::Alter(table.add_column(column, Datum::Integer(7), position))
                }
                (Statement::ChangeRow, Some(table)) => table.change_a_row(world),
                (Statement::Phantom, Some(table)) => {
                    let mut row = vec![Datum::Null; table.schema.columns.len()];
                    row[0] = Datum::Integer(KEY_COUNT as i64);
                    LogEntry::Phantom(row)
                }
                (Statement::Revoke | Statement::Grant, Some(table)) => {
                    table.is_readable = matches!(statement, Statement::Grant);
                    if table.is_readable { LogEntry::Grant } else { LogEntry::Revoke }
                }
                (Statement::AddUnstorableColumn | Statement::DropUnstorableColumn, Some(table)) => {
                    let is_wanted = matches!(statement, Statement::AddUnstorableColumn);
                    let Some(origins) = table.set_unstorable_column(world, is_wanted, position) else { continue };
                    LogEntry::Alter(origins)
                }
            };
            entries.push((id, step));
        }
        world.record("application", Effect::Note(format!("committed {position}: {entries:?}")));
        self.log.send_modify(|log| log.push(Arc::new(Transaction { entries, state })));
    }
}

fn random_value(world: &World, data_type: &DataType) -> Datum<'static> {
    match data_type {
        _ if world.random_below(4) == 0 => Datum::Null,
        DataType::String => Datum::text(format!("text {}", world.random_below(100))),
        _ => Datum::Integer(world.random_below(100) as i64),
    }
}

impl Table {
    fn random(world: &World, has_key: bool, schema_revision: usize) -> Self {
        let types = [DataType::BigInt, DataType::BigInt, DataType::String];
        let columns =
            FIXED_COLUMNS.into_iter().zip(types).map(|(name, data_type)| Column::new(name, data_type)).collect();
        let schema = TableSchema { columns, key: Vec::from_iter(has_key.then_some(0)) };
        let mut table = Self { schema, schema_revision, rows: Vec::new(), is_readable: true };
        (0..world.random_below(2 * KEY_COUNT)).for_each(|_| drop(table.change_a_row(world)));
        table
    }

    fn change_a_row(&mut self, world: &World) -> LogEntry {
        let (has_key, id) = (!self.schema.key.is_empty(), Datum::Integer(world.random_below(KEY_COUNT) as i64));
        let taken = self.rows.iter().position(|row| row[0] == id);
        let other = (!self.rows.is_empty() && world.random_below(4) == 0).then(|| world.random_below(self.rows.len()));
        if !has_key && let Some(duplicate) = other.map(|index| self.rows[index].clone()) {
            self.rows.push(duplicate.clone());
            return LogEntry::Row { old: None, new: Some(duplicate) };
        }
        // If the key is free and `other` is set, that row gets the key. This produces an update that changes the key.
        let old = taken.or(other).map(|index| self.rows.remove(index));
        let new = (old.is_none() || world.random_below(3) > 0).then(|| {
            let fixed =
                [id, Datum::Integer(world.random_below(1 << 40) as i64), Datum::text(world.random_choice(&["a", "b"]))];
            let rest =
                self.schema.columns[FIXED_COLUMNS.len()..].iter().map(|column| random_value(world, &column.data_type));
            Row::from_iter(fixed.into_iter().chain(rest))
        });
        self.rows.extend(new.clone());
        LogEntry::Row { old, new }
    }

    /// Adds or drops the [`UNSTORABLE_COLUMN`]. Returns `None` if there is nothing to do.
    fn set_unstorable_column(&mut self, world: &World, is_wanted: bool, position: usize) -> Option<Vec<ColumnOrigin>> {
        match self.schema.columns.iter().position(|column| column.name == UNSTORABLE_COLUMN) {
            None if is_wanted => {
                // With a default of NULL, the table fails only at a later row.
                let default = if world.random_below(2) == 0 { Datum::Null } else { Datum::text("text") };
                Some(self.add_column(Column::new(UNSTORABLE_COLUMN, DataType::String), default, position))
            }
            Some(index) if !is_wanted => {
                self.rows.iter_mut().for_each(|row| drop(row.remove(index)));
                self.schema.columns.remove(index);
                self.schema_revision = position;
                Some(ColumnOrigin::by_name(&self.schema, |_| true))
            }
            _ => None,
        }
    }

    fn add_column(&mut self, column: Column, default: Datum<'static>, position: usize) -> Vec<ColumnOrigin> {
        let mut origins = ColumnOrigin::by_name(&self.schema, |_| true);
        self.rows.iter_mut().for_each(|row| row.push(default.clone()));
        origins.push(ColumnOrigin::Value(default));
        self.schema.columns.push(column);
        self.schema_revision = position;
        origins
    }

    fn alter(&mut self, world: &World, position: usize) -> Vec<ColumnOrigin> {
        let (mut origins, name) = (ColumnOrigin::by_name(&self.schema, |_| true), format!("c{position}"));
        let (columns, last) = (&mut self.schema.columns, origins.len() - 1);
        match world.random_below(if last < FIXED_COLUMNS.len() { 1 } else { 4 }) {
            0 => {
                let data_type = if world.random_below(2) == 0 { DataType::Int } else { DataType::String };
                let default = random_value(world, &data_type);
                self.rows.iter_mut().for_each(|row| row.push(default.clone()));
                origins.push(ColumnOrigin::Value(default));
                columns.push(Column::new(name, data_type));
            }
            1 => {
                self.rows.iter_mut().for_each(|row| drop(row.pop()));
                origins.pop();
                columns.pop();
            }
            2 if columns[last].data_type == DataType::Int => columns[last].data_type = DataType::BigInt,
            _ => columns[last].name = name,
        }
        self.schema_revision = position;
        origins
    }
}
