//! The tables of a database as its catalog has them now.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::connection::{Connection, identifier, qualified};
use super::lsn::Lsn;
use super::types::{Mapping, Types};
use crate::changelog::{Column, SizeEstimate, TableId, TableSchema};
use crate::error::{Error, Result};
use crate::sources::database::{Server, Shape};

/// One statement, so that all of it is true of one moment. `leaves` is a table's partitions, or the table itself.
const TABLES: &str = "
    SELECT n.nspname::text, c.relname::text, json_build_object(
        'oid', c.oid::int8,
        'partitioned', c.relkind = 'p',
        'storage', coalesce(leaves.storage, '[]'),
        'size', json_build_object('rows', coalesce(leaves.rows, 0), 'bytes', coalesce(leaves.bytes, 0)),
        'logged', coalesce(leaves.logged, true),
        'readable', (has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')) IS NOT FALSE,
        'columns_ever', c.relnatts,
        'listing', (SELECT r.oid::int8 FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
                    WHERE p.pubname = $1 AND r.prrelid = c.oid),
        'key', (pk.indkey::int2[])[0:pk.indnkeyatts - 1],
        'deferrable', NOT pk.indimmediate,
        'identified', NOT EXISTS (
            SELECT FROM pg_class l WHERE l.oid = ANY (leaves.oids || c.oid) AND l.relreplident NOT IN ('d', 'f')
            AND NOT EXISTS (SELECT FROM pg_index i WHERE i.indrelid = l.oid AND i.indisreplident AND i.indisprimary)),
        'columns', (
            SELECT coalesce(json_agg(json_build_object(
                'number', a.attnum, 'name', a.attname, 'type_oid', a.atttypid::int8, 'modifier', a.atttypmod,
                'dimensions', a.attndims, 'revision', a.xmin::text, 'generated', a.attgenerated <> '',
                'fills_old_rows', EXISTS (SELECT FROM pg_attribute m WHERE m.attrelid = ANY (leaves.oids)
                                          AND m.attname = a.attname AND m.atthasmissing)
            ) ORDER BY a.attnum), '[]')
            FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped)
    )::text
    FROM pg_class c
    JOIN pg_namespace n ON n.oid = c.relnamespace
    LEFT JOIN pg_index pk ON pk.indrelid = c.oid AND pk.indisprimary
    CROSS JOIN LATERAL (
        WITH RECURSIVE tree (oid) AS (
            SELECT c.oid UNION ALL
            SELECT i.inhrelid FROM pg_inherits i JOIN tree ON i.inhparent = tree.oid WHERE c.relkind = 'p')
        SELECT array_agg(l.oid) AS oids, bool_and(l.relpersistence = 'p' AND l.relkind = 'r') AS logged,
               json_agg(ARRAY[l.oid::int8, l.relfilenode::int8] ORDER BY l.oid) AS storage,
               sum(greatest(l.reltuples, pg_stat_get_live_tuples(l.oid)))::int8 AS rows,
               sum(l.relpages::int8 * current_setting('block_size')::int8) AS bytes
        FROM tree JOIN pg_class l USING (oid) WHERE l.relkind <> 'p') leaves
    WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition
      AND n.nspname <> 'information_schema' AND n.nspname !~ '^pg_'";

#[derive(Deserialize)]
pub struct CatalogTable {
    pub oid: u32,
    pub partitioned: bool,
    storage: Vec<(u32, u32)>,
    pub size: SizeEstimate,
    logged: bool,
    pub readable: bool,
    pub listing: Option<u32>,
    key: Option<Vec<i16>>,
    deferrable: Option<bool>,
    /// Whether deletes and updates log the old key.
    identified: bool,
    columns: Vec<CatalogColumn>,
    columns_ever: usize,
}

#[derive(Deserialize)]
struct CatalogColumn {
    number: i16,
    name: String,
    type_oid: u32,
    modifier: i32,
    dimensions: i32,
    revision: String,
    generated: bool,
    fills_old_rows: bool,
    #[serde(skip)]
    mapped: Option<(Mapping, Vec<String>)>,
}

/// What checkpoints remember of a table.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub oid: u32,
    pub partitioned: bool,
    /// The oid and file node of each partition, or of the table itself. Rewriting or truncating changes the file node.
    pub storage: Vec<(u32, u32)>,
    pub columns: Vec<TableColumn>,
    /// Counts dropped columns too.
    pub columns_ever: usize,
    pub key: Vec<usize>,
    /// The oid of its entry in the publication. Under a new entry, changes may have gone unpublished for a while.
    pub listing: Option<u32>,
    /// The copy holds all transactions that committed before this.
    pub copied_from: Lsn,
    /// Until the log gets here, the lake may hold large values that were read ahead of it.
    pub read_ahead_to: Lsn,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct TableColumn {
    pub number: i16,
    pub name: String,
    pub type_oid: u32,
    pub modifier: i32,
    /// Changes whenever the column is altered.
    pub revision: String,
    /// Whether rows from before the column was added show a default.
    pub fills_old_rows: bool,
    #[serde(flatten)]
    pub mapping: Mapping,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub type_facts: Vec<String>,
}

pub async fn read(
    connection: &Connection,
    server: &Server,
    publication: &str,
) -> Result<BTreeMap<TableId, CatalogTable>> {
    // The types must be those of the same moment as the tables.
    connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ").await?;
    let (rows, types) = (connection.all(TABLES, &[&publication]).await?, Types::read(connection).await?);
    connection.execute("COMMIT").await?;
    let mut tables = BTreeMap::new();
    for row in rows {
        let id = TableId::new(row.get::<_, &str>(0), row.get::<_, &str>(1));
        let mut table: CatalogTable = serde_json::from_str(row.get(2)).map_err(Error::internal)?;
        for column in &mut table.columns {
            let mapping = types.map(column.type_oid, column.modifier, column.dimensions);
            let in_key = table.key.iter().flatten().any(|number| *number == column.number);
            let is_array = matches!(mapping.lake, crate::changelog::DataType::Array(_));
            let as_text = server.wants_text(&id, &column.name) || (in_key && is_array);
            column.mapped = Some((if as_text { Mapping::text() } else { mapping }, types.facts(column.type_oid)));
        }
        tables.insert(id, table);
    }
    Ok(tables)
}

pub fn unreadable(id: &TableId, user: &str) -> Error {
    let schema = identifier(&id.database);
    Error::setup(format!("permission denied: {user} may not read {id}")).help(format!(
        "run `GRANT USAGE ON SCHEMA {schema} TO {user}; GRANT SELECT ON {} TO {user}`, or leave the table out with --exclude",
        qualified(id)
    ))
}

impl CatalogTable {
    pub fn has_key(&self) -> bool {
        self.key.is_some()
    }

    /// Fails for a table that cannot be mirrored exactly, or whose publishing would make the source's writes fail.
    pub fn supported(&self, id: &TableId) -> Result<Table> {
        let refuse = |cause: &str, remedy: &str| {
            Err(Error::setup(format!("cannot mirror {id}: {cause}"))
                .help(format!("{remedy}, or leave it out with --exclude '{id}'")))
        };
        let Some(key) = &self.key else {
            return refuse("it has no primary key, and such tables are not implemented", "add a primary key");
        };
        if !self.logged {
            return refuse(
                "it is unlogged or foreign, in whole or in part",
                &format!("run `ALTER TABLE {} SET LOGGED`", qualified(id)),
            );
        }
        if self.deferrable == Some(true) {
            return refuse(
                "its primary key is deferrable, so the log cannot tell its rows apart",
                "make the key immediate",
            );
        }
        if !self.identified {
            let remedy =
                format!("run `ALTER TABLE {} REPLICA IDENTITY DEFAULT` (on its partitions too)", qualified(id));
            return refuse("its replica identity is neither its primary key nor FULL", &remedy);
        }
        if let Some(column) = self.columns.iter().find(|column| column.generated) {
            return refuse(
                &format!("the log lacks its generated column {}", column.name),
                "drop the column's expression",
            );
        }
        let columns = self.columns.iter().map(|column| {
            let (mapping, type_facts) = column.mapped.clone().unwrap_or((Mapping::text(), Vec::new()));
            let CatalogColumn { number, type_oid, modifier, fills_old_rows, .. } = *column;
            let (name, revision) = (column.name.clone(), column.revision.clone());
            TableColumn { number, name, type_oid, modifier, revision, fills_old_rows, mapping, type_facts }
        });
        Ok(Table {
            oid: self.oid,
            partitioned: self.partitioned,
            storage: self.storage.clone(),
            listing: self.listing,
            key: key
                .iter()
                .filter_map(|number| self.columns.iter().position(|column| column.number == *number))
                .collect(),
            columns: columns.collect(),
            columns_ever: self.columns_ever,
            copied_from: Lsn::default(),
            read_ahead_to: Lsn::default(),
        })
    }
}

impl Table {
    /// The table as a FROM clause names it. Tables that inherit from it are tables of their own.
    pub fn relation(&self, id: &TableId) -> String {
        format!("{}{}", if self.partitioned { "" } else { "ONLY " }, qualified(id))
    }

    pub fn key_list(&self) -> String {
        Vec::from_iter(self.key.iter().map(|&index| identifier(&self.columns[index].name))).join(", ")
    }
}

impl Shape for Table {
    fn schema(&self) -> TableSchema {
        let columns =
            self.columns.iter().map(|it| Column { name: it.name.clone(), data_type: it.mapping.lake.clone() });
        TableSchema { columns: columns.collect(), key: self.key.clone() }
    }
}
