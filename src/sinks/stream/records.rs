//! Converts a batch of changes to stream records, in which an update holds both the old and the new row.

use crate::changelog::{ChangeBatch, Datum, RowKind, UnchangedValue};

#[derive(Clone, Copy)]
pub enum Record<'a> {
    Insert(Row<'a>),
    /// The old row and the new row. The old row is `None` if the source does not log it.
    Update(Option<Row<'a>>, Row<'a>),
    Delete(Row<'a>),
    Truncate,
    Drop,
}

#[derive(Clone, Copy)]
pub struct Row<'a> {
    batch: &'a ChangeBatch,
    index: usize,
    absent: &'a [UnchangedValue],
}

impl<'a> Row<'a> {
    pub fn all(batch: &'a ChangeBatch) -> impl Iterator<Item = Self> {
        let mut rest = &batch.unchanged_values[..];
        (0..batch.rows()).map(move |index| {
            let absent;
            (absent, rest) = rest.split_at(rest.iter().take_while(|absent| absent.row == index).count());
            Self { batch, index, absent }
        })
    }

    /// `None` for a value that the source left out because it did not change.
    pub fn value(&self, column: usize) -> Option<Datum<'a>> {
        let present = self.absent.iter().all(|absent| absent.column != column);
        present.then(|| Datum::at_nested(&self.batch.columns[column], self.index))
    }
}

impl<'a> Record<'a> {
    /// The row that has the record's key.
    pub fn keyed_row(&self) -> Option<Row<'a>> {
        match *self {
            Self::Insert(row) | Self::Update(_, row) | Self::Delete(row) => Some(row),
            Self::Truncate | Self::Drop => None,
        }
    }

    /// The row before the change, and the row after it.
    pub fn images(&self) -> [Option<Row<'a>>; 2] {
        match *self {
            Self::Insert(row) => [None, Some(row)],
            Self::Update(old, new) => [old, Some(new)],
            Self::Delete(row) => [Some(row), None],
            Self::Truncate | Self::Drop => [None, None],
        }
    }

    pub fn debezium_operation(&self) -> &'static str {
        match self {
            Self::Insert(_) => "c",
            Self::Update(..) => "u",
            Self::Delete(_) => "d",
            // Debezium's row events have no operation for a drop, so a drop is sent as a truncate.
            Self::Truncate | Self::Drop => "t",
        }
    }

    /// The columns that an update has left out of its new row.
    pub fn omitted_columns(&self) -> impl Iterator<Item = usize> {
        let absent = if let Self::Update(_, row) = self { row.absent } else { &[] };
        absent.iter().map(|absent| absent.column)
    }

    /// Whether the record is an update that changes the key. Only an update that omits unchanged values can do so.
    pub fn changes_key(&self) -> bool {
        matches!(self, Self::Update(_, row) if row.absent.iter().any(|absent| absent.old_key_row != row.index))
    }
}

/// Converts a batch to records. A change of key normally stays a delete and an insert, each under its own key. If the
/// new row omits unchanged values, it becomes one update instead, because only an update identifies the old row that
/// has those values.
pub fn to_records(batch: &ChangeBatch) -> Vec<Record<'_>> {
    let (mut records, mut before) = (Vec::with_capacity(batch.rows()), None);
    for (row, kind) in Row::all(batch).zip(&batch.kinds) {
        match (kind, records.last().copied()) {
            (RowKind::Before, _) => before = Some(row),
            (RowKind::Delete, _) => records.push(Record::Delete(row)),
            (RowKind::Insert, Some(Record::Delete(old)))
                if row.absent.iter().any(|absent| absent.old_key_row == old.index) =>
            {
                records.pop();
                records.push(Record::Update(Some(old), row));
            }
            (RowKind::Insert, _) if row.absent.is_empty() => records.push(Record::Insert(row)),
            (RowKind::Insert | RowKind::Update, _) => records.push(Record::Update(before.take(), row)),
        }
    }
    records
}
