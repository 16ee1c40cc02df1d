//! The source schema of a Postgres table, which checkpoints store.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::connection::{qualified_name, quote_identifier, quote_literal};
use super::lsn::Lsn;
use super::types::ColumnDecoding;
use crate::changelog::{Column, ColumnOrigin, Datum, TableId, TableSchema};
use crate::connector::masks::CatalogIds;
use crate::sources::database::SourceSchema;
use crate::sources::mapping::DeclaredType;

/// No table has this oid.
pub const UNKNOWN_OID: u32 = 0;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PostgresTable {
    /// It is [`UNKNOWN_OID`] if the schema was read from another server.
    pub oid: u32,
    pub partitioned: bool,
    /// The number of the one column by whose ranges or lists of values the table is partitioned, if it has a key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition_column: Option<i16>,
    /// Whether other tables inherit from this table. Such a table includes their rows, has no key, and is polled.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_children: bool,
    /// The storage of each partition, or of the table itself and of each table that inherits from it.
    pub storage: Vec<RelationStorage>,
    pub columns: Vec<TableColumn>,
    /// The number of columns, the dropped ones included.
    pub columns_ever: i16,
    pub key: Vec<usize>,
    /// The oid of the key's constraint or index. If the oid changes, the key may not have been unique for a while.
    pub key_oid: Option<u32>,
    /// Whether the log may lack some of the table's changes, so that its checksum has to be compared with the server's.
    #[serde(rename = "inserts_only")]
    pub is_polled: bool,
    /// Whether the table's logged changes are ignored. That is so if a publication that someone else maintains omits or
    /// filters the table, or if the table is polled and has a column that is generated from an excluded one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ignores_log: bool,
    /// Whether every relation in `storage` has REPLICA IDENTITY FULL.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub logs_whole_rows: bool,
    /// The oid of the table's entry in the publication. If the oid changes, changes may have gone unpublished for a
    /// while.
    #[serde(rename = "listing")]
    pub publication_entry: Option<u32>,
    /// Replaces `publication_entry` for a table that is published only through its schema.
    #[serde(default, skip_serializing_if = "Option::is_none", rename = "schema_listing")]
    pub schema_publication_entry: Option<String>,
    /// The copy contains all transactions that committed before this position.
    pub copied_from: Lsn,
    #[serde(rename = "past", default, skip_serializing_if = "Option::is_none")]
    pub recent_changes: Option<RecentChanges>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct RelationStorage {
    pub oid: u32,
    /// The file node, which rewriting or truncating changes.
    pub file: u32,
    /// A number that changes when a partition is detached and attached again.
    pub attached: u64,
    /// The `FOR VALUES` clause of a partition, or of its topmost ancestor that is a partition. It is kept only if the
    /// table has a `partition_column`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bound: Option<String>,
    /// The oid of a partition's own entry in the publication, where it needs one.
    #[serde(default, skip_serializing_if = "Option::is_none", rename = "listing")]
    pub publication_entry: Option<u32>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct TableColumn {
    pub number: i16,
    pub name: String,
    pub type_oid: u32,
    pub modifier: i32,
    /// A version string that changes whenever the column is altered.
    pub revision: String,
    #[serde(flatten)]
    pub mapping: ColumnDecoding,
    /// What the text of the column's values depends on, such as the labels of an enum. See `TypeCatalog::type_facts`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub type_facts: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generation: Option<GenerationExpression>,
    /// The column's type and collation in SQL, if the table has generated columns.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cast: Option<String>,
    /// Whether the column is excluded, so that no query may read it. The rows hold NULL in its place.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub excluded: bool,
    /// Whether a publication that someone else maintains has a column list that leaves the column out of the log.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unlisted: bool,
}

impl TableColumn {
    /// What a query selects for the column.
    pub fn select_expression(&self) -> String {
        if self.excluded { "NULL::text".to_owned() } else { quote_identifier(&self.name) }
    }

    /// The column's expression, if the column is generated and not excluded.
    pub fn needed_generation(&self) -> Option<&GenerationExpression> {
        self.generation.as_ref().filter(|_| !self.excluded)
    }
}

/// The expression of a generated column.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct GenerationExpression {
    pub expression: String,
    /// The numbers of the columns that the expression reads.
    pub inputs: Vec<i16>,
    /// Whether the expression calls something that a user can replace. Rows keep the values that they were stored with.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub replaceable: bool,
}

/// Changes of a table that the catalog already shows. The log is behind the catalog, and can still bring rows from
/// before them.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RecentChanges {
    /// All of these changes committed before this position.
    pub until: Lsn,
    /// Each added column's number, and the text of what older rows hold in it.
    pub added: Vec<(i16, Option<String>)>,
    /// Each dropped column's number, and its type if that is known.
    pub dropped: Vec<(i16, Option<u32>)>,
    /// The entries of [`TableColumn::type_facts`] for enum labels that are new to the table.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
    /// For a table without its own entry in the publication, the transaction that last gave the table a new file.
    /// Unless the log shows a truncate in that transaction, the table may have been unlogged, and so unpublished, for a
    /// while.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rewritten_by: Option<u32>,
}

impl PostgresTable {
    /// The table's name for a FROM clause. A table without known children is read with `ONLY`, because a child that the
    /// pipeline does not know of yet could repeat a key.
    pub fn relation_sql(&self, id: &TableId) -> String {
        format!("{}{}", if self.partitioned || self.has_children { "" } else { "ONLY " }, qualified_name(id))
    }

    /// The oids of the table and of its partitions or children.
    pub fn relation_oids(&self) -> Vec<u32> {
        self.storage.iter().map(|storage| storage.oid).chain([self.oid]).collect()
    }

    /// Forgets how the table is partitioned, unless `is_usable` accepts the name of its partition column.
    pub fn keep_bounds_if(&mut self, is_usable: impl FnOnce(&str) -> bool) {
        let column = self.partition_column.and_then(|number| self.column(number));
        if self.key.is_empty() || !column.is_some_and(|column| is_usable(&column.name)) {
            self.partition_column = None;
            self.storage.iter_mut().for_each(|storage| storage.bound = None);
        }
    }

    /// Fills in missing expressions of generated columns from an earlier schema. The catalog cannot show them while the
    /// table is locked. If an expression has changed, the first catalog read after the lock is released notices that,
    /// and the table is copied again.
    pub fn fill_in_expressions(&mut self, known: &Self) {
        for column in &mut self.columns {
            let earlier = known.column(column.number).and_then(|column| column.generation.as_ref());
            if let Some((generation, earlier)) = column.generation.as_mut().zip(earlier)
                && generation.expression.is_empty()
            {
                generation.expression.clone_from(&earlier.expression);
            }
        }
    }

    /// Returns a query that takes the locks needed to read the table. Unlike `LOCK`, it needs only a grant on some
    /// column.
    pub fn locking_query(&self, id: &TableId) -> String {
        format!("SELECT FROM {} LIMIT 0", self.relation_sql(id))
    }

    /// Returns a WHERE condition for any query that reads the table's values. Queries refer to columns by name, and a
    /// migration can give a masked or excluded column the name of another column. So if the pipeline `has_masks`, the
    /// condition fails the query unless each name still refers to the same table or column.
    pub fn same_names_condition(&self, id: &TableId, has_masks: bool) -> String {
        let needed = self.columns.iter().filter(|column| !column.excluded);
        let columns =
            Vec::from_iter(needed.map(|column| format!("({}, {})", column.number, quote_literal(&column.name))));
        if !has_masks || columns.is_empty() {
            return "true".to_owned();
        }
        // These functions ignore the snapshot, and run once the query has its lock. On a mismatch, the cast to `bool`
        // raises the error.
        format!(
            "(SELECT CASE WHEN to_regclass({table})::oid = {oid} AND bool_and(name IS NOT DISTINCT FROM
                              (pg_identify_object_as_address('pg_class'::regclass, {oid}, number)).object_names[3])
                     THEN 'true' ELSE 'a migration has changed the names' END::bool
              FROM (VALUES {columns}) known (number, name))",
            table = quote_literal(&qualified_name(id)),
            oid = format_args!("{}::oid", self.oid),
            columns = columns.join(", ")
        )
    }

    /// For a polled table: whether its updates and deletes are still applied from the log.
    pub fn applies_updates_from_log(&self) -> bool {
        let mut generations = self.columns.iter().filter_map(TableColumn::needed_generation);
        self.has_children && self.logs_whole_rows && !generations.any(|generation| generation.replaceable)
    }

    pub fn excluded_names(&self) -> BTreeSet<String> {
        self.columns.iter().filter(|column| column.excluded).map(|column| column.name.clone()).collect()
    }

    /// Whether an expression reads an excluded column. inlet then cannot compute the value, and has to read the stored
    /// one.
    pub fn excludes_input_of(&self, generation: &GenerationExpression) -> bool {
        generation.inputs.iter().any(|&number| self.column(number).is_some_and(|input| input.excluded))
    }

    pub fn key_list(&self) -> String {
        Vec::from_iter(self.key.iter().map(|&index| quote_identifier(&self.columns[index].name))).join(", ")
    }

    pub fn column(&self, number: i16) -> Option<&TableColumn> {
        self.columns.iter().find(|column| column.number == number)
    }
}

impl SourceSchema for PostgresTable {
    fn schema(&self) -> TableSchema {
        let columns = self.columns.iter().map(|column| Column::new(column.name.clone(), column.mapping.lake.clone()));
        TableSchema { columns: columns.collect(), key: self.key.clone() }
    }

    fn declared_type(&self, column: usize) -> Option<DeclaredType> {
        self.columns[column].mapping.declared
    }

    fn is_polled(&self) -> bool {
        self.is_polled
    }

    fn identity(&self) -> Option<CatalogIds> {
        Some(CatalogIds { table: self.oid, columns: self.columns.iter().map(|column| column.number).collect() })
    }

    fn column_origins(&self, before: &Self) -> Vec<ColumnOrigin> {
        let origin = |column: &TableColumn| match before.column(column.number) {
            _ if before.oid != self.oid => ColumnOrigin::Column(column.name.clone()),
            Some(old) => ColumnOrigin::Column(old.name.clone()),
            None => ColumnOrigin::Value(Datum::Null),
        };
        self.columns.iter().map(origin).collect()
    }
}
