//! Reads the current definitions of a database's tables from the Postgres catalog.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::array_text;
use super::connection::{Connection, qualified_name, quote_identifier};
use super::locks::{Locks, is_lock_timeout};
use super::lsn::Lsn;
use super::publication::{Publication, PublicationState};
use super::snapshot::Snapshot;
use super::table::{GenerationExpression, PostgresTable, RelationStorage, TableColumn};
use super::types::{ColumnDecoding, TypeCatalog};
use crate::changelog::{DataType, SizeEstimate, TableId};
use crate::error::{Error, Kind, Result};
use crate::sources::database::ServerConfig;

const TABLES_SQL: &str = include_str!("catalog.sql");
const MAX_READ_ATTEMPTS: u32 = 4;

/// The tables and the publication, as of one moment.
pub struct Catalog {
    pub tables: BTreeMap<TableId, CatalogTable>,
    pub publication: PublicationState,
    pub snapshot: Snapshot,
    /// The locks that other sessions held just before the snapshot was taken.
    pub locks: Locks,
}

/// Why the log does not have all changes of a table. Such a table is *polled*: see `polling.rs`.
pub struct LogLimitation {
    /// The cause, worded to follow the table's name.
    pub cause: &'static str,
    /// The statements that would lift the limitation, or would at least have the table copied less often.
    pub remedy: Option<String>,
}

impl LogLimitation {
    pub fn describe(&self, id: &TableId) -> String {
        format!("{id} {}, so it is polled, and each change that the log misses costs a new copy", self.cause)
    }
}

#[derive(Deserialize)]
pub struct CatalogTable {
    pub oid: u32,
    pub partitioned: bool,
    partition_column: Option<i16>,
    /// The table's partitions, or the table itself and all that inherit from it.
    pub members: Vec<MemberTable>,
    pub size: SizeEstimate,
    /// Whether the user may read at least one of the table's columns.
    pub readable: bool,
    /// Whether a row security policy applies to the user.
    pub hides_rows: bool,
    /// Whether the user has the rights of the table's owner.
    pub owned: bool,
    /// The name of the table's owner, unless that role has all of the user's rights, as a superuser does.
    owner: Option<String>,
    /// The transaction that last altered, truncated or rewrote the table.
    pub revision: u32,
    /// The unique indexes, the best one for a key first.
    keys: Vec<UniqueKey>,
    columns: Vec<CatalogColumn>,
    /// The number of columns, the dropped ones included.
    columns_ever: i16,
    /// The server's major version.
    server: u32,
}

/// A table that holds rows of a catalog table: that table itself, a partition or a child.
#[derive(Clone, Deserialize)]
pub struct MemberTable {
    #[serde(flatten)]
    pub storage: RelationStorage,
    name: String,
    pub logged: bool,
    foreign: bool,
    /// Whether the user has the privileges of the table's owner.
    pub owned: bool,
    /// How many rows were ever inserted, according to the server's statistics. `changed` counts the updated and deleted
    /// rows.
    inserted: u64,
    changed: u64,
    logs_whole_rows: bool,
    /// The replica identity: the columns of the old row that deletes and updates log, unless they log the whole row.
    identity: BTreeSet<String>,
}

#[derive(Deserialize)]
struct UniqueKey {
    oid: u32,
    is_primary: bool,
    columns: Vec<i16>,
}

#[derive(Deserialize)]
struct CatalogColumn {
    number: i16,
    name: String,
    type_oid: u32,
    modifier: i32,
    dimensions: i32,
    /// The transaction that last altered the column.
    revision: String,
    readable: bool,
    required: bool,
    /// The column's type and collation in SQL.
    cast: String,
    generation: Option<GenerationExpression>,
    /// The value of this column in rows that were written before it was added (`attmissingval`). There is one entry for
    /// each distinct value among the partitions. An entry is the text of a one-item array, or `None` for NULL.
    old_rows_show: Vec<Option<String>>,
    /// How the column's values are decoded, and the parts of its type's definition that their text depends on, such as
    /// the labels of an enum. [`read`] sets this field.
    #[serde(skip)]
    decoding_and_type_facts: Option<(ColumnDecoding, Vec<String>)>,
    #[serde(skip)]
    excluded: bool,
    #[serde(skip)]
    unlisted: bool,
}

pub async fn read(connection: &Connection, server: &ServerConfig, publication: &Publication) -> Result<Catalog> {
    let mut attempts = 1..MAX_READ_ATTEMPTS;
    let (rows, types, publication, snapshot, locks) = loop {
        let (locks, replayed) =
            (Locks::read(connection, &publication.names()).await?, connection.replay_position().await?);
        let locked = locks.unreadable_tables();
        connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ").await?;
        let reading = async {
            Ok((
                connection.query_all(TABLES_SQL, &[&locked]).await?,
                TypeCatalog::read(connection).await?,
                publication.read(connection).await?,
                Snapshot::current(connection, replayed).await?,
                locks,
            ))
        };
        let read: Result<_> = reading.await;
        connection.execute("ROLLBACK").await?;
        match read {
            // The functions that print types and expressions ignore the snapshot, so they fail on an object that has
            // just been dropped or locked.
            Err(error) if (error.kind() == Kind::Data || is_lock_timeout(&error)) && attempts.next().is_some() => {}
            read => break read?,
        }
    };
    let mut tables = BTreeMap::new();
    for row in rows {
        let id = TableId::new(row.get::<_, &str>(0), row.get::<_, &str>(1));
        let mut table: CatalogTable = serde_json::from_str(row.get(2)).map_err(Error::internal)?;
        let key = table.best_key().map(|key| key.columns.clone()).unwrap_or_default();
        for column in &mut table.columns {
            let mapping = types.map(column.type_oid, column.modifier, column.dimensions);
            let array_in_key = key.contains(&column.number) && matches!(mapping.lake, DataType::Array(_));
            let as_text = array_in_key || server.mapping.wants_text(&id, &column.name);
            column.decoding_and_type_facts =
                Some((if as_text { ColumnDecoding::text() } else { mapping }, types.type_facts(column.type_oid)));
        }
        tables.insert(id, table);
    }
    Ok(Catalog { tables, publication, snapshot, locks })
}

impl CatalogTable {
    pub fn column_names(&self) -> Vec<String> {
        self.columns.iter().map(|column| column.name.clone()).collect()
    }

    /// The numbers and names of the columns outside the key. Only these columns can be excluded.
    pub fn excludable_columns(&self) -> impl Iterator<Item = (i16, &str)> {
        let key = self.best_key().map_or(&[][..], |key| &key.columns);
        self.columns
            .iter()
            .filter(|column| !key.contains(&column.number))
            .map(|column| (column.number, column.name.as_str()))
    }

    pub fn exclude(&mut self, names: &BTreeSet<String>) {
        self.columns.iter_mut().for_each(|column| column.excluded = names.contains(&column.name));
    }

    /// Records which columns a publication lists. Returns whether the log then has the columns that the pipeline
    /// expects: every column that is not excluded, and no generated column.
    pub fn apply_column_list(&mut self, listed: &[i16]) -> bool {
        self.columns.iter_mut().for_each(|column| column.unlisted = !listed.contains(&column.number));
        let is_as_expected = |column: &CatalogColumn| {
            if column.generation.is_some() { column.unlisted } else { column.excluded || !column.unlisted }
        };
        self.columns.iter().all(is_as_expected)
    }

    /// Returns the column list for the SQL that inlet suggests when a publication filters out rows or columns that the
    /// pipeline needs. The list omits generated columns, and the excluded columns that the publication already omits,
    /// so that those stay out of the log. If the publication omits no excluded column, it needs no list, and this
    /// returns `None`.
    pub fn needed_column_list(&self) -> Option<String> {
        let needed =
            self.columns.iter().filter(|column| column.generation.is_none() && !(column.excluded && column.unlisted));
        let list = Vec::from_iter(needed.map(|column| quote_identifier(&column.name))).join(", ");
        self.columns.iter().any(|column| column.excluded && column.unlisted).then_some(list)
    }

    /// The columns that the pipeline needs, and that the user may not read.
    pub fn unreadable_columns(&self) -> Vec<&str> {
        self.columns
            .iter()
            .filter(|column| !column.excluded && !column.readable)
            .map(|column| column.name.as_str())
            .collect()
    }

    pub fn has_columns(&self) -> bool {
        !self.columns.is_empty()
    }

    pub fn has_generated_columns(&self) -> bool {
        self.columns.iter().any(|column| column.generation.is_some())
    }

    fn has_children(&self) -> bool {
        !self.partitioned && self.members.len() > 1
    }

    /// An unlogged table cannot be in a publication.
    pub fn is_publishable(&self) -> bool {
        self.members.iter().all(|member| member.logged || member.storage.oid != self.oid)
    }

    fn key_columns<'a>(&'a self, key: &'a UniqueKey) -> impl Iterator<Item = &'a CatalogColumn> {
        self.columns.iter().filter(|column| key.columns.contains(&column.number))
    }

    /// From version 18 on, a published table with a generated column cannot be updated under `REPLICA IDENTITY FULL`.
    fn may_log_whole_rows(&self) -> bool {
        self.server < 18 || !self.has_generated_columns()
    }

    /// Whether the log has this key for every deleted or updated row. The log never has generated columns.
    fn is_key_logged(&self, key: &UniqueKey) -> bool {
        let plain = self.key_columns(key).filter(|column| column.generation.is_none());
        let names = BTreeSet::from_iter(plain.map(|column| column.name.clone()));
        let whole = names.len() == self.key_columns(key).count();
        self.members.iter().all(|member| member.logs_whole_rows || (whole && member.identity == names))
    }

    /// The best key of the table. A table with children has none, because a key is unique only within one table.
    fn best_key(&self) -> Option<&UniqueKey> {
        let is_usable = |key: &&UniqueKey| !self.has_children() && self.key_columns(key).all(|column| column.required);
        let mut usable = self.keys.iter().filter(is_usable);
        usable.clone().find(|key| self.is_key_logged(key)).or(usable.next())
    }

    /// Whether new partitions get a replica identity. They inherit their table's primary key, but no other identity.
    pub fn partitions_inherit_identity(&self) -> bool {
        self.keys.iter().any(|key| key.is_primary && self.key_columns(key).all(|column| column.generation.is_none()))
    }

    /// The reason why the log lacks some of the table's changes, regardless of the publication, if there is one.
    pub fn log_limitation(&self) -> Option<LogLimitation> {
        let unlogged = || self.members.iter().filter(|member| !member.logged);
        // The log has no generated values. inlet cannot compute one if its expression calls a function that a user may
        // have replaced since, or reads an excluded column. It must then look the stored value up by a key that has no
        // such column, a *plain* key.
        let is_replaceable = |column: &CatalogColumn| {
            !column.excluded && column.generation.as_ref().is_some_and(|generation| generation.replaceable)
        };
        let has_excluded_input = |column: &CatalogColumn| {
            let is_excluded = |input: &i16| self.columns.iter().any(|other| other.excluded && other.number == *input);
            !column.excluded
                && column.generation.as_ref().is_some_and(|generation| generation.inputs.iter().any(is_excluded))
        };
        let is_computable = |column: &CatalogColumn| !is_replaceable(column) && !has_excluded_input(column);
        let has_plain_key = self.best_key().is_some_and(|key| self.key_columns(key).all(is_computable));
        let (cause, remedy) = if self.members.iter().any(|member| member.foreign) {
            ("has rows in a foreign table", None)
        } else if unlogged().next().is_some() {
            ("is unlogged, in whole or in part", alter_table_statements(unlogged(), "SET LOGGED"))
        } else if self.has_children() {
            ("has tables that inherit from it", self.old_rows_remedy())
        } else if let Some(remedy) = self.identity_remedy() {
            ("has no replica identity", Some(remedy))
        } else if !has_plain_key && self.columns.iter().any(is_replaceable) {
            ("has a column that a user's function generates, and no other key to find its stored values by", None)
        } else if !has_plain_key && self.columns.iter().any(has_excluded_input) {
            ("has a column that is generated from an excluded one, and no other key to find its stored values by", None)
        } else {
            return None;
        };
        Some(LogLimitation { cause, remedy })
    }

    /// The limitation that applies if the user does not own one of the partitions. inlet's own publications list the
    /// partitions one by one, unless they inherit a replica identity from the table.
    pub fn unowned_partition_limitation(&self) -> Option<LogLimitation> {
        let is_needed = self.partitioned && !self.partitions_inherit_identity();
        let remedy = alter_table_statements(
            self.members.iter().filter(|member| is_needed && !member.owned),
            "OWNER TO <its table's owner>",
        )?;
        Some(LogLimitation { cause: "has a partition that this user may not publish", remedy: Some(remedy) })
    }

    /// The limitation of a table that inlet's `user` would have to publish, and does not own.
    pub fn foreign_owner_limitation(&self, id: &TableId, user: &str) -> LogLimitation {
        let user = quote_identifier(user);
        let remedy = match &self.owner {
            Some(owner) => format!("GRANT {} TO {user}", quote_identifier(owner)),
            // Membership in a superuser's role would give far more than is needed.
            None => format!("ALTER TABLE {} OWNER TO {user}", qualified_name(id)),
        };
        LogLimitation { cause: "cannot be published, because another role owns it", remedy: Some(remedy) }
    }

    /// If the log does not identify the row of an update or a delete, returns the statements that would fix that.
    fn identity_remedy(&self) -> Option<String> {
        match self.best_key() {
            Some(key) if self.is_key_logged(key) => None,
            _ if self.may_log_whole_rows() => self.old_rows_remedy(),
            Some(_) => alter_table_statements(self.members.iter(), "REPLICA IDENTITY DEFAULT"),
            None => alter_table_statements(self.members.iter(), "REPLICA IDENTITY DEFAULT, ADD PRIMARY KEY (…)"),
        }
    }

    /// The statements that give the table the replica identity that it lacks, unless it needs a new key for that.
    pub fn identity_statements(&self) -> Option<String> {
        self.identity_remedy().filter(|_| self.may_log_whole_rows() || self.best_key().is_some())
    }

    /// If the log lacks whole old rows, returns the statements that would make the server log them.
    pub fn old_rows_remedy(&self) -> Option<String> {
        let first = if self.may_log_whole_rows() { "" } else { "DROP COLUMN <each generated column>, " };
        let lacking = self.members.iter().filter(|member| !member.logs_whole_rows);
        alter_table_statements(lacking, &format!("{first}REPLICA IDENTITY FULL"))
    }

    /// The text of the column's value in rows that were written before the column was added. The inner `None` is NULL.
    /// The outer `None` means that the partitions have different values.
    pub fn value_in_old_rows(&self, number: i16) -> Option<Option<String>> {
        match &self.columns.iter().find(|column| column.number == number)?.old_rows_show[..] {
            [] | [None] => Some(None),
            [Some(array)] => array_text::only_item(array),
            _ => None,
        }
    }

    /// The table's source schema. The fields that depend on its publication and its copy keep their defaults.
    pub fn source_schema(&self) -> PostgresTable {
        let generates = self.has_generated_columns();
        let columns = self.columns.iter().map(|column| {
            let (mapping, type_facts) =
                column.decoding_and_type_facts.clone().unwrap_or((ColumnDecoding::text(), Vec::new()));
            let CatalogColumn { number, type_oid, modifier, excluded, unlisted, .. } = *column;
            let (name, revision) = (column.name.clone(), column.revision.clone());
            let (generation, cast) = (column.generation.clone(), generates.then(|| column.cast.clone()));
            TableColumn {
                number,
                name,
                type_oid,
                modifier,
                revision,
                mapping,
                type_facts,
                generation,
                cast,
                excluded,
                unlisted,
            }
        });
        let position = |number: &i16| self.columns.iter().position(|column| column.number == *number);
        let mut seen = BTreeSet::new();
        let key = self
            .best_key()
            .iter()
            .flat_map(|key| &key.columns)
            .filter(|number| seen.insert(**number))
            .filter_map(position)
            .collect();
        PostgresTable {
            oid: self.oid,
            partitioned: self.partitioned,
            partition_column: self.partition_column,
            has_children: self.has_children(),
            storage: self.members.iter().map(|member| member.storage.clone()).collect(),
            columns: columns.collect(),
            columns_ever: self.columns_ever,
            key,
            key_oid: self.best_key().map(|key| key.oid),
            is_polled: false,
            ignores_log: false,
            logs_whole_rows: self.old_rows_remedy().is_none(),
            // These two identify the publication's entry for the table, or for the table's schema.
            publication_entry: None,
            schema_publication_entry: None,
            copied_from: Lsn::default(),
            recent_changes: None,
        }
    }
}

/// A number that changes when the catalog or the statistics show a change of `table` that the log does not deliver.
pub fn activity_counter(members: &[MemberTable], table: &PostgresTable) -> u64 {
    let of_member = |member: &MemberTable| {
        let is_followed = member.logged && !table.ignores_log;
        let inserted = if is_followed { 0 } else { member.inserted };
        let changed = if is_followed && table.applies_updates_from_log() { 0 } else { member.changed };
        u64::from(member.storage.file) + inserted + changed
    };
    members.iter().map(of_member).fold(0, u64::wrapping_add)
}

/// Reads the members' counts of inserted and changed rows again.
pub async fn refresh_statistics(connection: &Connection, members: Vec<&mut MemberTable>) -> Result<()> {
    if members.is_empty() {
        return Ok(());
    }
    let sql = "SELECT pg_stat_get_tuples_inserted(member), pg_stat_get_tuples_updated(member) + pg_stat_get_tuples_deleted(member)
               FROM unnest($1::oid[]) WITH ORDINALITY members (member, number) ORDER BY number";
    let oids = Vec::from_iter(members.iter().map(|member| member.storage.oid));
    let rows = connection.query_all(sql, &[&oids]).await?;
    for (member, row) in members.into_iter().zip(rows) {
        (member.inserted, member.changed) = (row.get::<_, i64>(0).unsigned_abs(), row.get::<_, i64>(1).unsigned_abs());
    }
    Ok(())
}

/// Returns one `ALTER TABLE` statement for each table, or `None` if there are no tables.
fn alter_table_statements<'a>(tables: impl Iterator<Item = &'a MemberTable>, change: &str) -> Option<String> {
    let statements = Vec::from_iter(tables.map(|table| format!("ALTER TABLE {} {change}", table.name)));
    (!statements.is_empty()).then(|| statements.join("; "))
}
