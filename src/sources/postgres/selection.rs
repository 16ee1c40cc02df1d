//! Decides which tables a pipeline follows, which of their changes the log has, and which entries inlet's own
//! publications need for them.

use std::collections::{BTreeMap, BTreeSet};

use super::catalog::{self, Catalog, CatalogTable, LogLimitation};
use super::connection::{Connection, qualified_name, quote_identifier};
use super::locks::Locks;
use super::publication::{EntryChange, Publication, PublicationEntry, PublicationKind, PublicationState};
use super::snapshot::Snapshot;
use super::table::{PostgresTable, TableColumn};
use crate::changelog::TableId;
use crate::error::{Error, Result};
use crate::sources::database::ServerConfig;

/// A table that the pipeline follows, as the catalog has it now.
pub struct SelectedTable {
    pub catalog_table: CatalogTable,
    pub source_schema: PostgresTable,
    /// Why the table is polled, if it is.
    pub limitation: Option<LogLimitation>,
    /// Whether inlet's own publications still lack an entry for the table, so that the log would miss its changes.
    pub awaits_publication_entry: bool,
    /// Whether the table is polled because the user may not add it to inlet's own publications.
    pub is_unpublishable: bool,
}

/// The tables of the database at one moment, grouped by what the pipeline does with them.
pub struct TableSelection {
    pub selected: BTreeMap<TableId, SelectedTable>,
    /// Tables that the patterns leave out.
    pub excluded: BTreeSet<TableId>,
    /// Tables that the patterns select but that a *given* publication, one that someone else maintains, lacks.
    pub unpublished: BTreeSet<TableId>,
    /// Tables that the patterns select but that have no columns. A lake table needs at least one column.
    pub without_columns: BTreeSet<TableId>,
    /// An error for each table that a given publication has only in part. It is unclear what the lake should hold of
    /// such a table. A run adds the tables whose entries in inlet's own publications the server has refused to change.
    pub refusals: BTreeMap<TableId, Error>,
    /// The refused tables that the publication filters. They are kept so that the user's rules for their columns are
    /// not reported as matching nothing.
    pub filtered: BTreeMap<TableId, SelectedTable>,
    pub publication: PublicationState,
    pub snapshot: Snapshot,
    pub locks: Locks,
}

/// Names the columns of a table that the server must not be asked for.
pub type ExcludedColumnsFn<'a> = &'a (dyn Fn(&TableId, &CatalogTable) -> BTreeSet<String> + Sync);

/// The columns that the user's globs exclude by their present names. Only a checkpoint knows of excluded columns that
/// have been renamed since.
pub fn excluded_by_globs(server: &ServerConfig, id: &TableId, found: &CatalogTable) -> BTreeSet<String> {
    let names = found.excludable_columns().map(|(_, name)| name);
    names.filter(|name| server.selection.columns.excludes(id, name)).map(String::from).collect()
}

/// Reads the catalog and classifies its tables. A table in `followed` stays selected, even if a given publication now
/// filters it or leaves it out.
pub async fn read(
    connection: &Connection,
    server: &ServerConfig,
    publication: &Publication,
    followed: &BTreeSet<TableId>,
    excluded: ExcludedColumnsFn<'_>,
) -> Result<TableSelection> {
    let Catalog { tables, publication: contents, snapshot, locks } =
        catalog::read(connection, server, publication).await?;
    let mut selection = TableSelection {
        selected: BTreeMap::new(),
        excluded: BTreeSet::new(),
        unpublished: BTreeSet::new(),
        without_columns: BTreeSet::new(),
        refusals: BTreeMap::new(),
        filtered: BTreeMap::new(),
        publication: contents,
        snapshot,
        locks,
    };
    for (id, mut found) in tables {
        if !server.selection.includes(&id) {
            selection.excluded.insert(id);
            continue;
        }
        found.exclude(&excluded(&id, &found));
        if !found.has_columns() {
            selection.without_columns.insert(id);
        } else if publication.ours {
            let selected = select_in_own_publication(&id, found, &selection.publication, &server.username);
            selection.selected.insert(id, selected);
        } else {
            let is_followed = followed.contains(&id);
            selection.add_from_given_publication(publication, id, found, is_followed);
        }
    }
    if !publication.ours {
        selection.refuse_lone_partitions(server, publication);
    }
    Ok(selection)
}

impl SelectedTable {
    fn new(catalog_table: CatalogTable, limitation: Option<LogLimitation>) -> Self {
        let mut source_schema = PostgresTable { is_polled: limitation.is_some(), ..catalog_table.source_schema() };
        // The checksum of a polled table needs the generated values of the logged rows. They cannot be computed if an
        // input is excluded.
        let mut generations = source_schema.columns.iter().filter_map(TableColumn::needed_generation);
        source_schema.ignores_log =
            source_schema.is_polled && generations.any(|generation| source_schema.excludes_input_of(generation));
        Self { catalog_table, source_schema, limitation, awaits_publication_entry: false, is_unpublishable: false }
    }

    /// Fails if the user may read nothing of the table.
    pub fn require_access(&self, id: &TableId, server: &ServerConfig) -> Result<()> {
        if self.catalog_table.readable {
            return Ok(());
        }
        let (schema, user) = (quote_identifier(&id.database), quote_identifier(&server.username));
        let grants = [format!("GRANT USAGE ON SCHEMA {schema} TO {user}"), self.grant_statement(id, server)];
        let error = Error::setup(format!("permission denied: {user} may not read {id}"))
            .help(format!("run `{}`, or leave the table out with --exclude", grants.join("; ")));
        Err(grants.into_iter().fold(error, Error::fixed_by))
    }

    /// Fails unless the user may read every column that is not excluded.
    pub fn require_readable(&self, id: &TableId, server: &ServerConfig) -> Result<()> {
        self.require_access(id, server)?;
        let unreadable = self.catalog_table.unreadable_columns();
        if unreadable.is_empty() {
            return Ok(());
        }
        let user = quote_identifier(&server.username);
        let names = Vec::from_iter(unreadable.iter().map(|name| format!("{id}.{name}")));
        Err(Error::setup(format!("permission denied: {user} may not read {}", names.join(", ")))
            .help(format!(
                "run `{}`, or add `--exclude-columns '{}'`",
                self.grant_statement(id, server),
                names.join(",")
            ))
            .fixed_by(self.grant_statement(id, server)))
    }

    /// Fails unless a copy would get all of the table's rows, with every column that is not excluded.
    pub fn require_copyable(&self, id: &TableId, server: &ServerConfig) -> Result<()> {
        self.require_readable(id, server).and(self.require_all_rows(id, server))
    }

    /// Fails if a row security policy applies to the user.
    pub fn require_all_rows(&self, id: &TableId, server: &ServerConfig) -> Result<()> {
        match self.catalog_table.hides_rows {
            true => Err(Error::setup(format!("row security would hide rows of {id} from the copy"))
                .help_with_sql(format!("ALTER ROLE {} BYPASSRLS", quote_identifier(&server.username)))),
            false => Ok(()),
        }
    }

    /// The `GRANT` statement that lets the user read the table's columns, except for the excluded ones.
    fn grant_statement(&self, id: &TableId, server: &ServerConfig) -> String {
        let unreadable = self.catalog_table.unreadable_columns();
        let columns = match unreadable.is_empty() || unreadable.len() == self.source_schema.columns.len() {
            true => String::new(),
            false => format!(" ({})", Vec::from_iter(unreadable.into_iter().map(quote_identifier)).join(", ")),
        };
        format!("GRANT SELECT{columns} ON {} TO {}", qualified_name(id), quote_identifier(&server.username))
    }

    /// The entries that inlet's own publications should have for this table, each as an oid and a publication. Updates
    /// and deletes are published only for relations that have a replica identity. They are not published for a
    /// partitioned table whose next partition would have none.
    pub fn wanted_entries(&self) -> Vec<(u32, PublicationKind)> {
        let Self { catalog_table, source_schema, .. } = self;
        if self.is_unpublishable {
            Vec::new()
        } else if !source_schema.partitioned {
            let is_whole = !source_schema.is_polled || source_schema.applies_updates_from_log();
            let published = if is_whole { PublicationKind::AllChanges } else { PublicationKind::Inserts };
            let members = catalog_table
                .members
                .iter()
                .filter(|member| member.logged && (member.owned || member.storage.oid == source_schema.oid));
            members.map(|member| (member.storage.oid, published)).collect()
        } else if source_schema.is_polled {
            vec![(source_schema.oid, PublicationKind::Inserts)]
        } else if catalog_table.partitions_inherit_identity() {
            vec![(source_schema.oid, PublicationKind::AllChanges)]
        } else {
            // The entry for the partitioned table makes the server send the partitions' changes under that table's
            // name.
            let partitions = source_schema.storage.iter().map(|partition| (partition.oid, PublicationKind::AllChanges));
            std::iter::once((source_schema.oid, PublicationKind::Inserts)).chain(partitions).collect()
        }
    }
}

fn select_in_own_publication(
    id: &TableId,
    found: CatalogTable,
    contents: &PublicationState,
    user: &str,
) -> SelectedTable {
    let limitation = found.log_limitation().or_else(|| found.unowned_partition_limitation());
    let mut selected = SelectedTable::new(found, limitation);
    // A table that was given to another role keeps the entry that it has.
    let lacks_own_entry =
        |key: &(u32, PublicationKind)| key.0 == selected.source_schema.oid && !contents.entries.contains_key(key);
    if !selected.catalog_table.owned && selected.wanted_entries().iter().any(lacks_own_entry) {
        selected.limitation = Some(selected.catalog_table.foreign_owner_limitation(id, user));
        selected.is_unpublishable = true;
        (selected.source_schema.is_polled, selected.source_schema.ignores_log) = (true, true);
    }
    if !selected.source_schema.is_polled {
        let publication_entry = |key: &(u32, PublicationKind)| {
            contents.entries.get(key).filter(|entry| !entry.is_filtered()).map(|entry| entry.oid)
        };
        let entry_oids =
            BTreeMap::from_iter(selected.wanted_entries().iter().map(|key| (key.0, publication_entry(key))));
        let table = &mut selected.source_schema;
        selected.awaits_publication_entry = entry_oids.values().any(Option::is_none);
        table.publication_entry = entry_oids.get(&table.oid).copied().flatten();
        for partition in table.storage.iter_mut().filter(|_| table.partitioned) {
            partition.publication_entry = entry_oids.get(&partition.oid).copied().flatten();
        }
    }
    selected
}

impl TableSelection {
    fn add_from_given_publication(
        &mut self,
        publication: &Publication,
        id: TableId,
        mut found: CatalogTable,
        is_followed: bool,
    ) {
        let (contents, name, table) = (&self.publication, quote_identifier(&publication.name), qualified_name(&id));
        let entry = contents.entries.get(&(found.oid, PublicationKind::AllChanges));
        let schema_entry = contents.schema_entries.get(&found.oid);
        let is_published =
            entry.is_some() || (found.is_publishable() && (contents.has_all_tables || schema_entry.is_some()));
        let listed = entry.and_then(|entry| entry.columns.as_deref());
        let has_needed_columns = listed.is_none_or(|listed| found.apply_column_list(listed));
        let is_filtered = !has_needed_columns || entry.is_some_and(|entry| entry.has_row_filter);
        let alter = |change: &str| format!("ALTER PUBLICATION {name} {change}");
        let unfilter = || {
            let list = found.needed_column_list().map(|list| format!(" ({list})")).unwrap_or_default();
            alter(&format!("DROP TABLE ONLY {table}; ")) + &alter(&format!("ADD TABLE ONLY {table}{list}"))
        };
        if !is_followed && !is_published {
            self.unpublished.insert(id);
            return;
        } else if !is_followed && is_filtered {
            let refusal = Error::setup(format!("the publication {name} filters the rows or columns of {id}"));
            self.refusals.insert(id.clone(), refusal.fixed_by(unfilter()).help(format!(
                "run `{}`, which publishes the whole table but for what --exclude-columns names, or leave it out with --exclude",
                unfilter()
            )));
            self.filtered.insert(id, SelectedTable::new(found, None));
            return;
        }
        let narrowing = if !found.is_publishable() {
            None
        } else if !is_published {
            Some(("has left the publication", alter(&format!("ADD TABLE {table}"))))
        } else if is_filtered {
            Some(("is published with only some of its rows or columns", unfilter()))
        } else if !contents.has_all_changes {
            Some(("is published with only some kinds of change", publication.statement_for_all_changes()))
        } else if found.partitioned && !contents.sends_partitions_as_root {
            Some(("is published under the names of its partitions", alter("SET (publish_via_partition_root = true)")))
        } else if contents.sends_generated_columns && found.has_generated_columns() {
            Some(("is published with its generated columns", alter("SET (publish_generated_columns = none)")))
        } else {
            None
        };
        let ignores_log = narrowing.is_some();
        let limitation = narrowing.map(|(cause, remedy)| LogLimitation { cause, remedy: Some(remedy) });
        let limitation = limitation.or_else(|| found.log_limitation());
        let mut selected = SelectedTable::new(found, limitation);
        selected.source_schema.ignores_log |= ignores_log;
        selected.source_schema.publication_entry = entry.map(|entry| entry.oid);
        selected.source_schema.schema_publication_entry = schema_entry.filter(|_| entry.is_none()).cloned();
        self.selected.insert(id, selected);
    }

    fn refuse_lone_partitions(&mut self, server: &ServerConfig, publication: &Publication) {
        let name = quote_identifier(&publication.name);
        for entry in self.publication.entries.values().filter(|entry| server.selection.includes(&entry.table)) {
            if entry
                .partition_root
                .is_some_and(|root| self.selected.values().all(|selected| selected.source_schema.oid != root))
            {
                let cause = format!("the publication {name} sends the partition {} as a table of its own", entry.table);
                self.refusals.insert(
                    entry.table.clone(),
                    Error::setup(cause).help(format!(
                        "publish its parent, and run `ALTER PUBLICATION {name} SET (publish_via_partition_root = true)`"
                    )),
                );
            }
        }
    }

    /// The changes that give inlet's own publications the entries that the selected tables need, and no others. A table
    /// that cannot be copied, or for which `is_set_aside` is true, gets no new entry.
    pub fn entry_changes(&self, server: &ServerConfig, is_set_aside: impl Fn(&TableId) -> bool) -> Vec<EntryChange> {
        // A child table can be wanted both for itself and for its parent. It goes into the publication that has more
        // kinds of change.
        let mut wanted = BTreeMap::new();
        for (id, selected) in &self.selected {
            let may_add = !is_set_aside(id) && selected.require_copyable(id, server).is_ok();
            for (oid, published) in selected.wanted_entries() {
                let (widest, wanted_by) = wanted.entry(oid).or_insert((published, None));
                *widest = published.max(*widest);
                *wanted_by = wanted_by.or(may_add.then_some((id, selected)));
            }
        }
        let change = |table: &TableId, (oid, published): (u32, PublicationKind), is_addition, members: &[u32]| {
            let blocker = self.locks.blocker_of_publishing(&[oid]).or(self.locks.blocker_of_reading(members));
            EntryChange { table: table.clone(), oid, published, is_addition, is_blocked: blocker.is_some() }
        };
        let mut changes = Vec::new();
        // Entries are removed first. The application cannot update a table that has lost its replica identity while its
        // updates are published.
        for (&key, entry) in &self.publication.entries {
            if entry.is_filtered() || wanted.get(&key.0).is_none_or(|wanted| wanted.0 != key.1) {
                changes.push(change(&entry.table, key, false, &[]));
            }
        }
        for (oid, (published, wanted_by)) in wanted {
            let is_missing = self.publication.entries.get(&(oid, published)).is_none_or(PublicationEntry::is_filtered);
            if let Some((id, selected)) = wanted_by.filter(|_| is_missing) {
                changes.push(change(id, (oid, published), true, &selected.source_schema.relation_oids()));
            }
        }
        changes
    }
}
