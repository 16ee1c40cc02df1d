//! Matches the columns in the stream's `Relation` messages with the table's columns, which may have changed since.
//!
//! The stream has no column numbers. Names are unreliable, because a column can have had any name between two reads of
//! the catalog. But the stream lists the columns in the order of their numbers, so their count and their types usually
//! allow only one match.

use std::sync::Arc;

use super::enum_labels::EnumLabels;
use super::pgoutput::{Cell, Relation, RelationColumn, Tuple};
use super::snapshot::Transaction;
use super::table::{PostgresTable, RecentChanges, TableColumn};
use super::types::have_same_text_form;
use crate::changelog::DataType;

/// Limits the search for a match, which could take long if many columns were dropped.
const MAX_SEARCH_STEPS: usize = 100_000;

/// The columns of a table as the stream's last `Relation` message has described them.
pub struct TableDescription {
    relation: Relation,
    /// The number of each described column, or `None` for a column that has been dropped since.
    column_numbers: Option<Vec<Option<i16>>>,
    column_match: Option<Arc<ColumnMatch>>,
    /// The matches with the tables that this one inherits from.
    ancestor_matches: Vec<Arc<ColumnMatch>>,
}

/// Maps each of a table's columns to its position in the rows that the stream sends.
pub struct ColumnMatch {
    pub table: Arc<PostgresTable>,
    pub has_whole_old_rows: bool,
    /// The position of each of the table's columns. `None` if the rows have exactly the table's columns, in order.
    cell_sources: Option<Vec<CellSource>>,
    /// For each described column that holds enum labels, its position and the labels that it may have.
    labels: Vec<(usize, EnumLabels)>,
}

enum CellSource {
    Index(usize),
    /// The row lacks the column, and this value is used instead. The row is older than the column, or the column is
    /// generated or excluded.
    Missing(Option<String>),
}

impl ColumnMatch {
    /// Whether the enum labels in a described row still have the same names in the catalog.
    pub fn has_current_labels(&self, row: &[Cell], transaction: Transaction) -> bool {
        self.labels.iter().all(|(place, labels)| match row.get(*place) {
            Some(Cell::Text(value)) => labels.are_current(value, transaction),
            _ => true,
        })
    }

    /// Puts the cells of a described row in the order of the table's columns.
    pub fn to_table_order<'a>(&'a self, row: Tuple<'a>) -> Tuple<'a> {
        let cell = |place: &'a CellSource| match place {
            CellSource::Index(index) => row.get(*index).copied().unwrap_or(Cell::Null),
            CellSource::Missing(text) => Cell::from(text),
        };
        match &self.cell_sources {
            Some(places) => places.iter().map(cell).collect(),
            None => row,
        }
    }
}

impl TableDescription {
    pub fn new(relation: Relation) -> Self {
        Self { relation, column_numbers: None, column_match: None, ancestor_matches: Vec::new() }
    }

    /// Whether the columns' numbers are known. Until they are, matching needs a schema that is at least as new as the
    /// transaction.
    pub fn is_matched(&self) -> bool {
        self.column_numbers.is_some()
    }

    /// Matches the described columns with the table's. `None` if there is no way to do so, or more than one.
    pub fn match_table(&mut self, table: &Arc<PostgresTable>, transaction: Transaction) -> Option<Arc<ColumnMatch>> {
        if let Some(matched) = self.column_match.as_ref().filter(|matched| Arc::ptr_eq(&matched.table, table)) {
            return Some(matched.clone());
        }
        let (described, no_changes) = (&self.relation.columns, RecentChanges::default());
        let recent =
            table.recent_changes.as_ref().filter(|recent| transaction.commit_lsn < recent.until).unwrap_or(&no_changes);
        self.column_numbers =
            self.column_numbers.take().or_else(|| unique_match(described, &candidates(table, recent)));
        let numbers = self.column_numbers.as_ref()?;
        let (mut cell_sources, mut labels) = (Vec::new(), Vec::new());
        for (index, column) in table.columns.iter().enumerate() {
            if column.excluded {
                cell_sources.push(CellSource::Missing(None));
                continue;
            }
            let found = numbers.iter().position(|number| *number == Some(column.number));
            labels.extend(found.zip(EnumLabels::for_column(column, recent)));
            // Each partition logs by its own replica identity, which the partitioned table's description does not show.
            let identifies =
                (table.key.is_empty() || table.key.contains(&index)) && !table.is_polled && !table.partitioned;
            cell_sources.push(match found {
                Some(place) if identifies && !described[place].in_replica_identity => return None,
                Some(place) => CellSource::Index(place),
                None if column.generation.is_some() => CellSource::Missing(None),
                None => {
                    CellSource::Missing(recent.added.iter().find(|(number, _)| *number == column.number)?.1.clone())
                }
            });
        }
        let in_place = cell_sources.len() == described.len()
            && cell_sources.iter().all(|place| matches!(place, CellSource::Index(_)));
        let has_whole_old_rows = if table.partitioned {
            table.logs_whole_rows
        } else {
            described.iter().all(|column| column.in_replica_identity)
        };
        let cell_sources = (!in_place).then_some(cell_sources);
        self.column_match =
            Some(Arc::new(ColumnMatch { table: table.clone(), has_whole_old_rows, cell_sources, labels }));
        self.column_match.clone()
    }

    /// Matches the described columns with those of a table that this one inherits from. The column numbers differ
    /// between the two tables, so the match is by name and type. Names are unreliable, but the ancestor is polled:
    /// inlet regularly compares a checksum of its rows with one from the server. That would reveal a wrong match.
    pub fn match_ancestor(&mut self, ancestor: &Arc<PostgresTable>) -> Option<Arc<ColumnMatch>> {
        if let Some(matched) = self.ancestor_matches.iter().find(|matched| Arc::ptr_eq(&matched.table, ancestor)) {
            return Some(matched.clone());
        }
        let described = &self.relation.columns;
        let place = |column: &TableColumn| {
            let is_same = |candidate: &RelationColumn| {
                (&candidate.name, candidate.type_oid, candidate.modifier)
                    == (&column.name, column.type_oid, column.modifier)
            };
            match column.generation.is_some() || column.excluded {
                true => Some(CellSource::Missing(None)),
                false => described.iter().position(is_same).map(CellSource::Index),
            }
        };
        let matched = Arc::new(ColumnMatch {
            table: ancestor.clone(),
            has_whole_old_rows: described.iter().all(|column| column.in_replica_identity),
            cell_sources: Some(ancestor.columns.iter().map(place).collect::<Option<_>>()?),
            labels: Vec::new(),
        });
        self.ancestor_matches.retain(|other| other.table.oid != ancestor.oid);
        self.ancestor_matches.push(matched.clone());
        Some(matched)
    }

    /// Whether the described `partition` logs all columns that identify a row of `table` in the lake.
    pub fn is_identity_logged_by(&self, partition: &Self, table: &PostgresTable) -> bool {
        let is_key = |number: &i16| table.key.iter().any(|&index| table.columns[index].number == *number);
        let columns = self.relation.columns.iter().zip(self.column_numbers.iter().flatten());
        let mut identifying =
            columns.filter(|(_, number)| number.is_some_and(|number| table.key.is_empty() || is_key(&number)));
        identifying.all(|(column, _)| {
            partition.relation.columns.iter().any(|logged| logged.in_replica_identity && logged.name == column.name)
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Presence {
    Existing,
    Added,
    Dropped,
}

/// A present or dropped column of the table that the `Relation` message may list.
struct CandidateColumn {
    number: i16,
    presence: Presence,
    type_oid: Option<u32>,
    /// A decimal's text must fit its scale, which is the low half of the modifier.
    scale: Option<i16>,
}

fn candidates(table: &PostgresTable, recent: &RecentChanges) -> Vec<CandidateColumn> {
    let present = table.columns.iter().filter(|column| column.generation.is_none() && !column.unlisted).map(|column| {
        CandidateColumn {
            number: column.number,
            presence: if recent.added.iter().any(|(number, _)| *number == column.number) {
                Presence::Added
            } else {
                Presence::Existing
            },
            type_oid: Some(column.type_oid),
            scale: matches!(column.mapping.lake, DataType::Decimal { .. }).then_some(column.modifier as i16),
        }
    });
    let dropped = recent.dropped.iter().map(|&(number, type_oid)| CandidateColumn {
        number,
        presence: Presence::Dropped,
        type_oid,
        scale: None,
    });
    let mut candidates = Vec::from_iter(present.chain(dropped));
    candidates.sort_by_key(|candidate| candidate.number);
    candidates
}

/// Returns the number of each described column, if the columns can be assigned to the candidates in exactly one way.
fn unique_match(described: &[RelationColumn], candidates: &[CandidateColumn]) -> Option<Vec<Option<i16>>> {
    // Each open branch of the search holds the index of its next candidate, and the column numbers assigned so far.
    let (mut open, mut found) = (vec![(0, Vec::new())], None);
    for _ in 0..MAX_SEARCH_STEPS {
        let Some((next, mut numbers)) = open.pop() else { return found };
        let Some(column) = described.get(numbers.len()) else {
            if candidates[next..].iter().all(|candidate| candidate.presence != Presence::Existing)
                && *found.get_or_insert(numbers.clone()) != numbers
            {
                return None;
            }
            continue;
        };
        // A column that still exists was added before all columns that follow it, so only dropped columns can be
        // skipped.
        let Some(candidate) = candidates.get(next) else { continue };
        if candidate.presence == Presence::Dropped {
            open.push((next + 1, numbers.clone()));
        }
        if candidate.type_oid.is_none_or(|oid| have_same_text_form(oid, column.type_oid))
            && candidate.scale.is_none_or(|scale| scale == column.modifier as i16)
        {
            numbers.push((candidate.presence != Presence::Dropped).then_some(candidate.number));
            open.push((next + 1, numbers));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::Presence::{Added, Dropped, Existing};
    use super::*;

    fn matched(candidates: &[(Presence, Option<u32>)], types: &[u32]) -> Option<Vec<Option<i16>>> {
        let candidates = (1..).zip(candidates).map(|(number, &(presence, type_oid))| CandidateColumn {
            number,
            presence,
            type_oid,
            scale: None,
        });
        let column =
            |&type_oid| RelationColumn { name: String::new(), in_replica_identity: true, type_oid, modifier: -1 };
        unique_match(&Vec::from_iter(types.iter().map(column)), &Vec::from_iter(candidates))
    }

    #[test]
    fn a_description_is_matched_only_where_there_is_one_way() {
        let (int, date) = (Some(23), Some(1082));
        let replaced = [(Existing, int), (Dropped, int), (Added, date)];
        assert_eq!(matched(&replaced, &[23, 23]), Some(vec![Some(1), None]));
        assert_eq!(matched(&replaced, &[23, 1082]), Some(vec![Some(1), Some(3)]));
        assert_eq!(matched(&replaced, &[1082]), None);
        assert_eq!(matched(&[(Existing, int), (Dropped, int), (Added, int)], &[23, 23]), None);
        assert_eq!(matched(&[(Existing, int), (Dropped, None), (Dropped, None)], &[23, 23]), Some(vec![Some(1), None]));
        assert_eq!(matched(&[(Dropped, int), (Existing, int), (Dropped, int)], &[23, 23]), None);
    }
}
