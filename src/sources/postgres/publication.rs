//! The publication: the list of tables whose changes the server sends.
//!
//! The server fails updates and deletes of a table without a replica identity if they are published. Such tables go
//! into a second publication, which has only inserts and truncates.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tokio_postgres::types::ToSql;

use super::blocking::BlockingCanceller;
use super::connection::{Connection, quote_identifier};
use crate::changelog::TableId;
use crate::error::{Error, Kind, Result};

/// The publication that Debezium, and so Flink CDC, creates unless told otherwise.
pub const DEBEZIUM_PUBLICATION: &str = "dbz_publication";
/// How many times a change of the publication is tried. A table can be renamed between the query for its name and the
/// statement that uses the name.
const MAX_ALTER_ATTEMPTS: u32 = 5;

// Settings that are newer than Postgres 14 are looked up with `to_jsonb` and `to_regclass`, so that the query also runs
// on version 14.
const SETTINGS_SQL: &str = "
    SELECT pubname::text, oid || '/' || xmin, puballtables, pubviaroot, pubinsert AND pubtruncate,
           pubupdate AND pubdelete, pubupdate OR pubdelete, to_jsonb(p) ->> 'pubgencols' IS NOT DISTINCT FROM 's',
           to_regclass('pg_catalog.pg_publication_namespace') IS NOT NULL
    FROM pg_publication p WHERE pubname = ANY ($1) ORDER BY pubname";
const ENTRIES_SQL: &str = "
    SELECT r.prrelid, p.pubname::text, r.oid, to_jsonb(r) ->> 'prqual' IS NOT NULL,
           n.nspname::text, c.relname::text, CASE WHEN c.relispartition THEN pg_partition_root(c.oid)::oid END,
           CASE WHEN to_jsonb(r) ->> 'prattrs' IS NOT NULL THEN ARRAY(
               SELECT number[1]::int2 FROM regexp_matches(to_jsonb(r) ->> 'prattrs', '[0-9]+', 'g') number) END
    FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
    JOIN pg_class c ON c.oid = r.prrelid JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE p.pubname = ANY ($1)";
/// The tables that are published with their schema. A table's row in `pg_depend` is written anew when it moves to
/// another schema.
const SCHEMA_ENTRIES_SQL: &str = "
    SELECT d.objid, s.oid || '/' || d.xmin
    FROM pg_publication_namespace s JOIN pg_publication p ON p.oid = s.pnpubid
    JOIN pg_depend d ON d.refclassid = 'pg_namespace'::regclass AND d.refobjid = s.pnnspid AND d.classid = 'pg_class'::regclass
    WHERE p.pubname = $1";
/// An SQL condition on the row `c` of `pg_class`: the table has no replica identity.
pub const LACKS_IDENTITY: &str = include_str!("lacks_identity.sql");

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Publication {
    pub name: String,
    /// Whether inlet maintains the publication's list of tables. Otherwise the publication is *given*: someone else
    /// maintains it, and its list decides which tables the pipeline follows.
    pub ours: bool,
}

/// Which of a pipeline's two publications a table is in. A given publication counts as `AllChanges`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PublicationKind {
    Inserts,
    AllChanges,
}

/// A publication as the catalog has it.
#[derive(Default)]
pub struct PublicationState {
    /// Changes whenever the publication is altered as a whole or created again, even to the same settings.
    pub version: String,
    pub exists: bool,
    pub has_all_tables: bool,
    pub has_all_changes: bool,
    pub sends_partitions_as_root: bool,
    pub sends_generated_columns: bool,
    /// Whether both of inlet's own publications have the settings that it gave them.
    pub is_as_created: bool,
    /// The tables that are listed, by oid and publication.
    pub entries: BTreeMap<(u32, PublicationKind), PublicationEntry>,
    /// For each table in a published schema, by oid: a version string that changes if the table leaves the publication,
    /// even temporarily.
    pub schema_entries: BTreeMap<u32, String>,
}

pub struct PublicationEntry {
    pub oid: u32,
    pub table: TableId,
    pub has_row_filter: bool,
    /// The numbers of the published columns, if the entry has a column list.
    pub columns: Option<Vec<i16>>,
    /// The oid of the partitioned table, if this is a partition.
    pub partition_root: Option<u32>,
}

/// An entry that is to be added to one of inlet's own publications, or removed from it.
pub struct EntryChange {
    /// The table that needs the change. The entry can be that of one of its partitions or children.
    pub table: TableId,
    pub oid: u32,
    pub published: PublicationKind,
    pub is_addition: bool,
    /// Whether another session is known to hold a lock that the change needs.
    pub is_blocked: bool,
}

impl PublicationEntry {
    pub fn is_filtered(&self) -> bool {
        self.has_row_filter || self.columns.is_some()
    }
}

impl Publication {
    fn name_for(&self, published: PublicationKind) -> String {
        match published {
            PublicationKind::Inserts if self.ours => format!("{}_inserts", self.name),
            _ => self.name.clone(),
        }
    }

    pub fn names(&self) -> Vec<String> {
        let second = self.ours.then(|| self.name_for(PublicationKind::Inserts));
        std::iter::once(self.name.clone()).chain(second).collect()
    }

    /// The names of the publications that do not exist.
    pub async fn missing_names(&self, connection: &Connection) -> Result<Vec<String>> {
        let sql = "SELECT unnest($1::text[]) EXCEPT SELECT pubname::text FROM pg_publication";
        Ok(connection.query_all(sql, &[&self.names()]).await?.iter().map(|row| row.get(0)).collect())
    }

    /// Reads the publication from the catalog's tables only, so that the result is consistent with the snapshot of the
    /// connection's transaction. The view `pg_publication_tables` is avoided, because it ignores that snapshot.
    pub async fn read(&self, connection: &Connection) -> Result<PublicationState> {
        let names = self.names();
        let settings = connection.query_all(SETTINGS_SQL, &[&names]).await?;
        let named = |published| settings.iter().find(|row| row.get::<_, &str>(0) == self.name_for(published));
        let version = Vec::from_iter(settings.iter().map(|row| row.get::<_, &str>(1))).join(" ");
        let Some(first) = named(PublicationKind::AllChanges) else {
            return Ok(PublicationState { version, ..PublicationState::default() });
        };
        // Both of inlet's publications send partitions under their root's name (column 3 of `SETTINGS_SQL`), have
        // inserts and truncates (4), and omit generated columns (7). The first also has updates and deletes (5), and
        // the second has neither (6).
        let has_inserts = |row: &tokio_postgres::Row| row.get(3) && row.get(4) && !row.get::<_, bool>(7);
        let mut contents = PublicationState {
            version,
            exists: true,
            has_all_tables: first.get(2),
            has_all_changes: first.get(4) && first.get(5),
            sends_partitions_as_root: first.get(3),
            sends_generated_columns: first.get(7),
            is_as_created: has_inserts(first)
                && first.get(5)
                && named(PublicationKind::Inserts)
                    .is_some_and(|second| has_inserts(second) && !second.get::<_, bool>(6)),
            ..PublicationState::default()
        };
        for row in connection.query_all(ENTRIES_SQL, &[&names]).await? {
            let published =
                if row.get::<_, &str>(1) == self.name { PublicationKind::AllChanges } else { PublicationKind::Inserts };
            let table = TableId::new(row.get::<_, &str>(4), row.get::<_, &str>(5));
            let entry = PublicationEntry {
                oid: row.get(2),
                table,
                has_row_filter: row.get(3),
                partition_root: row.get(6),
                columns: row.get(7),
            };
            contents.entries.insert((row.get(0), published), entry);
        }
        // Column 8 says whether the server can publish whole schemas.
        if !self.ours && first.get(8) {
            let rows = connection.query_all(SCHEMA_ENTRIES_SQL, &[&self.name]).await?;
            contents.schema_entries = rows.iter().map(|row| (row.get(0), row.get(1))).collect();
        }
        Ok(contents)
    }

    /// Whether inlet's own publication has a table that has lost its replica identity, and so cannot be updated.
    pub async fn blocks_writes(&self, connection: &Connection) -> Result<bool> {
        let listed = "SELECT r.prrelid FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid WHERE p.pubname = $1";
        Ok(self.ours && !connection.query_all(&missing_identity_query(listed), &[&self.name]).await?.is_empty())
    }

    /// Waits while `pg_restore` is connected to the database. With `--clean` it drops the publications first and
    /// creates them last, and it fails if they exist by then.
    pub async fn wait_for_restore(connection: &Connection) -> Result<()> {
        let sql = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pg_restore'";
        connection.wait_while(sql, &[], "pg_restore to finish").await
    }

    pub fn require_existing(&self, contents: &PublicationState) -> Result<()> {
        let name = quote_identifier(&self.name);
        match contents.exists {
            true => Ok(()),
            false => Err(Error::setup(format!("the publication {name} does not exist"))
                .help(format!("run `CREATE PUBLICATION {name} FOR TABLE … WITH (publish_via_partition_root = true)`"))),
        }
    }

    /// Fails unless a given publication exists and has every kind of change, as a new pipeline needs.
    pub fn require_all_changes(&self, contents: &PublicationState) -> Result<()> {
        self.require_existing(contents)?;
        match contents.has_all_changes {
            true => Ok(()),
            false => Err(Error::setup(format!(
                "the publication {} leaves out some kinds of change",
                quote_identifier(&self.name)
            ))
            .help_with_sql(self.statement_for_all_changes())),
        }
    }

    pub fn statement_for_all_changes(&self) -> String {
        format!("ALTER PUBLICATION {} SET (publish = 'insert, update, delete, truncate')", quote_identifier(&self.name))
    }

    pub async fn create(&self, connection: &Connection) -> Result<()> {
        let create = |published, changes| {
            let name = quote_identifier(&self.name_for(published));
            format!("CREATE PUBLICATION {name} WITH (publish = '{changes}', publish_via_partition_root = true);")
        };
        let sql = create(PublicationKind::AllChanges, "insert, update, delete, truncate")
            + &create(PublicationKind::Inserts, "insert, truncate");
        let remedy = "run `GRANT CREATE ON DATABASE … TO …` for this user";
        connection
            .execute(&sql)
            .await
            .map_err(|error| add_permission_help(error, remedy).with_context("cannot create a publication"))
    }

    pub async fn drop_if_exists(&self, connection: &Connection) -> Result<()> {
        let names = Vec::from_iter(self.names().iter().map(|name| quote_identifier(name))).join(", ");
        connection.execute(&format!("DROP PUBLICATION IF EXISTS {names}")).await
    }

    /// Adds or removes the table with the change's oid, whatever its current name is. Does nothing if the table has been
    /// dropped, or if it has lost the replica identity that [`PublicationKind::AllChanges`] needs.
    pub async fn alter(
        &self,
        connection: &Connection,
        canceller: &BlockingCanceller,
        change: &EntryChange,
        lock_timeout: &str,
    ) -> Result<()> {
        let mut attempts = 1..MAX_ALTER_ATTEMPTS;
        while let Err(error) = canceller.retry(connection, || self.alter_once(connection, change, lock_timeout)).await {
            connection.execute("ROLLBACK").await?;
            if error.kind() != Kind::Data || attempts.next().is_none() {
                let remedy = format!(
                    "make this user the owner of the table and of the publication {}, or a member of the owning roles \
                     (`GRANT owner TO user`)",
                    self.name_for(change.published)
                );
                let verb = if change.is_addition { "publish" } else { "stop publishing" };
                return Err(add_permission_help(error, &remedy).with_context(format!("cannot {verb} {}", change.table)));
            }
        }
        Ok(())
    }

    /// Altering a publication locks it, and the guard needs that lock within a migration. So the table is locked first,
    /// and the publication only for one round trip.
    async fn alter_once(&self, connection: &Connection, change: &EntryChange, lock_timeout: &str) -> Result<()> {
        let EntryChange { oid: table, published, is_addition: add, .. } = *change;
        let (publication, needs_identity) = (self.name_for(published), add && published == PublicationKind::AllChanges);
        // This query returns a row only while the change still has to be made. The row has the table's name, and
        // whether this user may lock the table.
        let pending = format!(
            "SELECT format('%s.%I', relnamespace::regnamespace, relname), has_table_privilege(oid, 'UPDATE') IS TRUE
             FROM pg_class t
             WHERE oid = $1 AND relpersistence = 'p' AND NOT ($4 AND EXISTS ({})) AND $3 <> EXISTS (
                 SELECT FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
                 WHERE p.pubname = $2 AND r.prrelid = t.oid)",
            missing_identity_query("SELECT $1::oid")
        );
        let parameters: [&(dyn ToSql + Sync); 4] = [&table, &publication, &add, &needs_identity];
        let Some(row) = connection.query_all(&pending, &parameters).await?.pop() else { return Ok(()) };
        let name: &str = row.get(0);
        let mut begin = format!("BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '{lock_timeout}';");
        if row.get(1) {
            begin += &format!("LOCK ONLY {name} IN SHARE UPDATE EXCLUSIVE MODE;");
            if needs_identity {
                // This lock keeps the replica identities of the table's partitions from changing.
                begin += &format!("LOCK {name} IN ACCESS SHARE MODE");
            }
        }
        connection.execute(&begin).await?;
        match connection.query_all(&pending, &parameters).await?.pop() {
            None => connection.execute("ROLLBACK").await,
            Some(locked) if locked.get::<_, &str>(0) == name => {
                let (publication, verb) = (quote_identifier(&publication), if add { "ADD" } else { "DROP" });
                connection.execute(&format!("ALTER PUBLICATION {publication} {verb} TABLE ONLY {name}; COMMIT")).await
            }
            Some(_) => Err(Error::data(format!("another table has taken the name {name}")).help("run inlet again")),
        }
    }
}

/// Returns a query that yields a row if a table, or one of its partitions, has no replica identity. `tables` is a query
/// for the oids of the tables to look at.
fn missing_identity_query(tables: &str) -> String {
    format!(
        "WITH RECURSIVE tree (oid) AS (
             {tables}
             UNION ALL
             SELECT p.oid FROM tree JOIN pg_inherits i ON i.inhparent = tree.oid
             JOIN pg_class p ON p.oid = i.inhrelid AND p.relispartition)
         SELECT FROM tree JOIN pg_class c USING (oid) WHERE {LACKS_IDENTITY} LIMIT 1"
    )
}

fn add_permission_help(error: Error, remedy: &str) -> Error {
    match error.kind() {
        Kind::Setup => error.help(format!(
            "{remedy}; or have an administrator create a publication, and add ?publication=NAME to the URL"
        )),
        _ => error,
    }
}
