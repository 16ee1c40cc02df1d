//! Matches the columns in the stream's `Relation` messages with the table's columns, which may have changed since.
//!
//! The stream has no column numbers. Names are unreliable, because a column can have had any name between two reads of
//! the catalog. But the stream lists the columns in the order of their numbers, so their count and their types usually
//! allow only one match.

use std::sync::Arc;

use super::labels::Labels;
use super::pgoutput::{Cell, Relation, RelationColumn, Tuple};
use super::snapshot::Transaction;
use super::table::{PostgresTable, RecentChanges, TableColumn};
use super::types::same_text;
use crate::changelog::DataType;

/// Limits the search for a match, which could take long if many columns were dropped.
const MOST_STEPS: usize = 100_000;

/// The columns of a table as the stream's last `Relation` message has described them.
pub struct TableDescription {
    relation: Relation,
    /// The number of each described column, or `None` for a column that has been dropped since.
    numbers: Option<Vec<Option<i16>>>,
    matched: Option<Arc<ColumnMatch>>,
    /// The matches with the tables that this one inherits from.
    matched_to_ancestors: Vec<Arc<ColumnMatch>>,
}

/// Maps each of a table's columns to its position in the rows that the stream sends.
pub struct ColumnMatch {
    pub table: Arc<PostgresTable>,
    pub has_whole_old_rows: bool,
    /// The position of each of the table's columns. `None` if the rows have exactly the table's columns, in order.
    places: Option<Vec<Place>>,
    /// For each described column that holds enum labels, its position and the labels that it may have.
    labels: Vec<(usize, Labels)>,
}

enum Place {
    At(usize),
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
    pub fn arrange<'a>(&'a self, row: Tuple<'a>) -> Tuple<'a> {
        let cell = |place: &'a Place| match place {
            Place::At(index) => row.get(*index).copied().unwrap_or(Cell::Null),
            Place::Missing(text) => Cell::from(text),
        };
        match &self.places {
            Some(places) => places.iter().map(cell).collect(),
            None => row,
        }
    }
}

impl TableDescription {
    pub fn new(relation: Relation) -> Self {
        Self { relation, numbers: None, matched: None, matched_to_ancestors: Vec::new() }
    }

    /// Whether the columns' numbers are known. Until they are, matching needs a schema that is at least as new as the
    /// transaction.
    pub fn is_matched(&self) -> bool {
        self.numbers.is_some()
    }

    /// Matches the described columns with the table's. `None` if there is no way to do so, or more than one.
    pub fn match_table(&mut self, table: &Arc<PostgresTable>, transaction: Transaction) -> Option<Arc<ColumnMatch>> {
        if let Some(matched) = self.matched.as_ref().filter(|matched| Arc::ptr_eq(&matched.table, table)) {
            return Some(matched.clone());
        }
        let (described, no_changes) = (&self.relation.columns, RecentChanges::default());
        let recent =
            table.recent_changes.as_ref().filter(|recent| transaction.commit < recent.until).unwrap_or(&no_changes);
        self.numbers = self.numbers.take().or_else(|| only_match(described, &candidates(table, recent)));
        let numbers = self.numbers.as_ref()?;
        let (mut places, mut labels) = (Vec::new(), Vec::new());
        for (index, column) in table.columns.iter().enumerate() {
            if column.excluded {
                places.push(Place::Missing(None));
                continue;
            }
            let found = numbers.iter().position(|number| *number == Some(column.number));
            labels.extend(found.zip(Labels::of(column, recent)));
            // Each partition logs by its own replica identity, which the partitioned table's description does not show.
            let identifies =
                (table.key.is_empty() || table.key.contains(&index)) && !table.polled && !table.partitioned;
            places.push(match found {
                Some(place) if identifies && !described[place].in_identity => return None,
                Some(place) => Place::At(place),
                None if column.generation.is_some() => Place::Missing(None),
                None => Place::Missing(recent.added.iter().find(|(number, _)| *number == column.number)?.1.clone()),
            });
        }
        let in_place = places.len() == described.len() && places.iter().all(|place| matches!(place, Place::At(_)));
        let has_whole_old_rows =
            if table.partitioned { table.logs_whole_rows } else { described.iter().all(|column| column.in_identity) };
        let places = (!in_place).then_some(places);
        self.matched = Some(Arc::new(ColumnMatch { table: table.clone(), has_whole_old_rows, places, labels }));
        self.matched.clone()
    }

    /// Matches the described columns with those of a table that this one inherits from. The column numbers differ
    /// between the two tables, so the match is by name and type. Names are unreliable, but the ancestor is polled, so
    /// its checksum would reveal a wrong match.
    pub fn match_ancestor(&mut self, ancestor: &Arc<PostgresTable>) -> Option<Arc<ColumnMatch>> {
        if let Some(matched) = self.matched_to_ancestors.iter().find(|matched| Arc::ptr_eq(&matched.table, ancestor)) {
            return Some(matched.clone());
        }
        let described = &self.relation.columns;
        let place = |column: &TableColumn| {
            let is_same = |candidate: &RelationColumn| {
                (&candidate.name, candidate.type_oid, candidate.modifier)
                    == (&column.name, column.type_oid, column.modifier)
            };
            match column.generation.is_some() || column.excluded {
                true => Some(Place::Missing(None)),
                false => described.iter().position(is_same).map(Place::At),
            }
        };
        let matched = Arc::new(ColumnMatch {
            table: ancestor.clone(),
            has_whole_old_rows: described.iter().all(|column| column.in_identity),
            places: Some(ancestor.columns.iter().map(place).collect::<Option<_>>()?),
            labels: Vec::new(),
        });
        self.matched_to_ancestors.retain(|other| other.table.oid != ancestor.oid);
        self.matched_to_ancestors.push(matched.clone());
        Some(matched)
    }

    /// Whether the described `partition` logs all columns that identify a row of `table` in the lake.
    pub fn is_identified_in(&self, partition: &Self, table: &PostgresTable) -> bool {
        let is_key = |number: &i16| table.key.iter().any(|&index| table.columns[index].number == *number);
        let columns = self.relation.columns.iter().zip(self.numbers.iter().flatten());
        let mut identifying =
            columns.filter(|(_, number)| number.is_some_and(|number| table.key.is_empty() || is_key(&number)));
        identifying.all(|(column, _)| {
            partition.relation.columns.iter().any(|logged| logged.in_identity && logged.name == column.name)
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Presence {
    Lasting,
    Added,
    Dropped,
}

/// A column that the description may have.
struct Candidate {
    number: i16,
    presence: Presence,
    type_oid: Option<u32>,
    /// A decimal's text must fit its scale, which is the low half of the modifier.
    scale: Option<i16>,
}

fn candidates(table: &PostgresTable, recent: &RecentChanges) -> Vec<Candidate> {
    let present =
        table.columns.iter().filter(|column| column.generation.is_none() && !column.unlisted).map(|column| Candidate {
            number: column.number,
            presence: if recent.added.iter().any(|(number, _)| *number == column.number) {
                Presence::Added
            } else {
                Presence::Lasting
            },
            type_oid: Some(column.type_oid),
            scale: matches!(column.mapping.lake, DataType::Decimal { .. }).then_some(column.modifier as i16),
        });
    let dropped = recent.dropped.iter().map(|&(number, type_oid)| Candidate {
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
fn only_match(described: &[RelationColumn], candidates: &[Candidate]) -> Option<Vec<Option<i16>>> {
    // Each open branch of the search holds the index of its next candidate, and the column numbers assigned so far.
    let (mut open, mut found) = (vec![(0, Vec::new())], None);
    for _ in 0..MOST_STEPS {
        let Some((next, mut numbers)) = open.pop() else { return found };
        let Some(column) = described.get(numbers.len()) else {
            if candidates[next..].iter().all(|candidate| candidate.presence != Presence::Lasting)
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
        if candidate.type_oid.is_none_or(|oid| same_text(oid, column.type_oid))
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
    use super::Presence::{Added, Dropped, Lasting};
    use super::*;

    fn matched(candidates: &[(Presence, Option<u32>)], types: &[u32]) -> Option<Vec<Option<i16>>> {
        let candidates = (1..).zip(candidates).map(|(number, &(presence, type_oid))| Candidate {
            number,
            presence,
            type_oid,
            scale: None,
        });
        let column = |&type_oid| RelationColumn { name: String::new(), in_identity: true, type_oid, modifier: -1 };
        only_match(&Vec::from_iter(types.iter().map(column)), &Vec::from_iter(candidates))
    }

    #[test]
    fn a_description_is_matched_only_where_there_is_one_way() {
        let (int, date) = (Some(23), Some(1082));
        let replaced = [(Lasting, int), (Dropped, int), (Added, date)];
        assert_eq!(matched(&replaced, &[23, 23]), Some(vec![Some(1), None]));
        assert_eq!(matched(&replaced, &[23, 1082]), Some(vec![Some(1), Some(3)]));
        assert_eq!(matched(&replaced, &[1082]), None);
        assert_eq!(matched(&[(Lasting, int), (Dropped, int), (Added, int)], &[23, 23]), None);
        assert_eq!(matched(&[(Lasting, int), (Dropped, None), (Dropped, None)], &[23, 23]), Some(vec![Some(1), None]));
        assert_eq!(matched(&[(Dropped, int), (Lasting, int), (Dropped, int)], &[23, 23]), None);
    }
}
