//! Matches the columns that the stream describes with those of the table, which may have changed since.
//!
//! The stream has no column numbers, and names prove nothing: a column can have had any name between two readings of
//! the catalog. It does list the columns in the order of their numbers, so their count and types usually leave one way.

use std::sync::Arc;

use super::labels::Labels;
use super::pgoutput::{Cell, Relation, RelationColumn, Tuple};
use super::snapshot::Transaction;
use super::table::{Past, PostgresTable, TableColumn};
use super::types::same_text;
use crate::changelog::DataType;

/// Bounds the search, which many dropped columns would make long.
const MOST_STEPS: usize = 100_000;

/// The columns of a table as the stream's last `Relation` message has described them.
pub struct Route {
    relation: Relation,
    /// For each described column, its number, unless it has been dropped.
    numbers: Option<Vec<Option<i16>>>,
    fitted: Option<Arc<Fit>>,
    /// The matches with the tables that this one inherits from.
    fitted_to_ancestors: Vec<Arc<Fit>>,
}

/// Where the rows of a description have each of a table's columns.
pub struct Fit {
    pub table: Arc<PostgresTable>,
    pub has_whole_old_rows: bool,
    /// The place of each of the table's columns. `None` if the rows have exactly those columns, in order.
    places: Option<Vec<Place>>,
    /// For each described column that holds enum labels, its place and the labels that it may have.
    labels: Vec<(usize, Labels)>,
}

enum Place {
    At(usize),
    /// The row is older than the column, or the column is generated or excluded.
    Missing(Option<String>),
}

impl Fit {
    /// Whether a described row spells its enum labels as the table has them.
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

impl Route {
    pub fn new(relation: Relation) -> Self {
        Self { relation, numbers: None, fitted: None, fitted_to_ancestors: Vec::new() }
    }

    /// Whether the columns' numbers are known. Until they are, matching needs a schema that is at least as new as the
    /// transaction.
    pub fn is_matched(&self) -> bool {
        self.numbers.is_some()
    }

    /// Matches the described columns with the table's. `None` if there is no way to do so, or more than one.
    pub fn fit(&mut self, table: &Arc<PostgresTable>, transaction: Transaction) -> Option<Arc<Fit>> {
        if let Some(fit) = self.fitted.as_ref().filter(|fit| Arc::ptr_eq(&fit.table, table)) {
            return Some(fit.clone());
        }
        let (described, nothing) = (&self.relation.columns, Past::default());
        let past = table.past.as_ref().filter(|past| transaction.commit < past.until).unwrap_or(&nothing);
        self.numbers = self.numbers.take().or_else(|| only_match(described, &slots(table, past)));
        let numbers = self.numbers.as_ref()?;
        let (mut places, mut labels) = (Vec::new(), Vec::new());
        for (index, column) in table.columns.iter().enumerate() {
            if column.excluded {
                places.push(Place::Missing(None));
                continue;
            }
            let found = numbers.iter().position(|number| *number == Some(column.number));
            labels.extend(found.zip(Labels::of(column, past)));
            // Partitions log by their own identities, which the description does not have.
            let identifies =
                (table.key.is_empty() || table.key.contains(&index)) && !table.polled && !table.partitioned;
            places.push(match found {
                Some(place) if identifies && !described[place].in_identity => return None,
                Some(place) => Place::At(place),
                None if column.generation.is_some() => Place::Missing(None),
                None => Place::Missing(past.added.iter().find(|(number, _)| *number == column.number)?.1.clone()),
            });
        }
        let in_place = places.len() == described.len() && places.iter().all(|place| matches!(place, Place::At(_)));
        let has_whole_old_rows =
            if table.partitioned { table.logs_whole_rows } else { described.iter().all(|column| column.in_identity) };
        let places = (!in_place).then_some(places);
        self.fitted = Some(Arc::new(Fit { table: table.clone(), has_whole_old_rows, places, labels }));
        self.fitted.clone()
    }

    /// Matches the columns with those of a table that this one inherits from, where they have other numbers. Names
    /// prove nothing here either, but that table is polled, and its checksum would show a wrong match.
    pub fn fit_ancestor(&mut self, ancestor: &Arc<PostgresTable>) -> Option<Arc<Fit>> {
        if let Some(fit) = self.fitted_to_ancestors.iter().find(|fit| Arc::ptr_eq(&fit.table, ancestor)) {
            return Some(fit.clone());
        }
        let described = &self.relation.columns;
        let place = |column: &TableColumn| {
            let is_same = |it: &RelationColumn| {
                (&it.name, it.type_oid, it.modifier) == (&column.name, column.type_oid, column.modifier)
            };
            match column.generation.is_some() || column.excluded {
                true => Some(Place::Missing(None)),
                false => described.iter().position(is_same).map(Place::At),
            }
        };
        let fit = Arc::new(Fit {
            table: ancestor.clone(),
            has_whole_old_rows: described.iter().all(|column| column.in_identity),
            places: Some(ancestor.columns.iter().map(place).collect::<Option<_>>()?),
            labels: Vec::new(),
        });
        self.fitted_to_ancestors.retain(|other| other.table.oid != ancestor.oid);
        self.fitted_to_ancestors.push(fit.clone());
        Some(fit)
    }

    /// Whether one of the table's partitions, as it is described, logs what identifies a row in the lake.
    pub fn is_identified_in(&self, partition: &Self, table: &PostgresTable) -> bool {
        let is_key = |number: &i16| table.key.iter().any(|&index| table.columns[index].number == *number);
        let columns = self.relation.columns.iter().zip(self.numbers.iter().flatten());
        let mut identifying =
            columns.filter(|(_, number)| number.is_some_and(|it| table.key.is_empty() || is_key(&it)));
        identifying
            .all(|(column, _)| partition.relation.columns.iter().any(|it| it.in_identity && it.name == column.name))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Lasting,
    Added,
    Dropped,
}

/// A column that the description may have.
struct Slot {
    number: i16,
    life: Life,
    type_oid: Option<u32>,
    /// A decimal's text must fit its scale, which is the low half of the modifier.
    scale: Option<i16>,
}

fn slots(table: &PostgresTable, past: &Past) -> Vec<Slot> {
    let present =
        table.columns.iter().filter(|column| column.generation.is_none() && !column.unlisted).map(|column| Slot {
            number: column.number,
            life: if past.added.iter().any(|(number, _)| *number == column.number) {
                Life::Added
            } else {
                Life::Lasting
            },
            type_oid: Some(column.type_oid),
            scale: matches!(column.mapping.lake, DataType::Decimal { .. }).then_some(column.modifier as i16),
        });
    let dropped =
        past.dropped.iter().map(|&(number, type_oid)| Slot { number, life: Life::Dropped, type_oid, scale: None });
    let mut slots = Vec::from_iter(present.chain(dropped));
    slots.sort_by_key(|slot| slot.number);
    slots
}

/// The number of each described column, if exactly one assignment to the candidates is possible.
fn only_match(described: &[RelationColumn], slots: &[Slot]) -> Option<Vec<Option<i16>>> {
    // Each open branch of the search holds its next candidate, and the numbers of the described columns so far.
    let (mut open, mut found) = (vec![(0, Vec::new())], None);
    for _ in 0..MOST_STEPS {
        let Some((next, mut numbers)) = open.pop() else { return found };
        let Some(column) = described.get(numbers.len()) else {
            if slots[next..].iter().all(|slot| slot.life != Life::Lasting)
                && *found.get_or_insert(numbers.clone()) != numbers
            {
                return None;
            }
            continue;
        };
        // A column that is still there was added before all that follow it, so only dropped ones can be skipped.
        let Some(slot) = slots.get(next) else { continue };
        if slot.life == Life::Dropped {
            open.push((next + 1, numbers.clone()));
        }
        if slot.type_oid.is_none_or(|oid| same_text(oid, column.type_oid))
            && slot.scale.is_none_or(|it| it == column.modifier as i16)
        {
            numbers.push((slot.life != Life::Dropped).then_some(slot.number));
            open.push((next + 1, numbers));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::Life::{Added, Dropped, Lasting};
    use super::*;

    fn matched(slots: &[(Life, Option<u32>)], types: &[u32]) -> Option<Vec<Option<i16>>> {
        let slots = (1..).zip(slots).map(|(number, &(life, type_oid))| Slot { number, life, type_oid, scale: None });
        let column = |&type_oid| RelationColumn { name: String::new(), in_identity: true, type_oid, modifier: -1 };
        only_match(&Vec::from_iter(types.iter().map(column)), &Vec::from_iter(slots))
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
