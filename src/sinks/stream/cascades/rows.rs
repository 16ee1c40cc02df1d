//! The rows of one table that the sink has sent, indexed by primary key and by the columns of each foreign key.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use twox_hash::XxHash64;

use super::add_row;
use super::encoding::{decode, encode, encode_row};
use crate::changelog::{
    BatchBuilder, CascadingForeignKey, ChangeBatch, Collation, Datum, ParentChange, ReferentialAction, RowKind,
    TableSchema,
};
use crate::error::Result;
use crate::sinks::stream::records::{Record, Row};

/// The estimated memory for a row or a deleted parent's value, beyond its own bytes. It covers the entry in `slots`,
/// the allocation, and the entries in two indexes.
const ROW_OVERHEAD_BYTES: usize = 96;

pub type EncodedRow = Arc<[u8]>;

/// A change to the cached rows. Each checkpoint stores its edits in a file, so that the rows survive a restart (see
/// `store.rs`).
pub enum Edit {
    Added(EncodedRow),
    Removed(EncodedRow),
}

pub struct ChildRows {
    schema: Arc<TableSchema>,
    slots: Vec<Option<EncodedRow>>,
    free_slots: Vec<usize>,
    /// The first index is on the key, or on all columns if there is no key. The others are built when a cascade needs
    /// them.
    indexes: Vec<Index>,
    bytes: usize,
    /// The edits since the last checkpoint, or `None` if the next checkpoint must rewrite all stored files.
    pub(super) edits: Option<Vec<Edit>>,
    /// How many edits the stored files have.
    pub(super) stored_edits: usize,
    /// Whether an earlier run may have sent copied rows after its last checkpoint, which would be missing here. The
    /// flag is cleared when the copy ends.
    pub may_be_incomplete: bool,
}

struct Index {
    columns: Vec<usize>,
    collations: Vec<Option<Arc<Collation>>>,
    /// The hash of each row's values, with the row's position in [`ChildRows::slots`].
    entries: BTreeSet<(u64, usize)>,
    /// The referenced values of the parents that were deleted during the copy. Child rows that the copy read before
    /// such a delete may still arrive.
    deleted_parents: HashSet<Vec<u8>>,
    on_delete: Option<ReferentialAction>,
}

impl Index {
    fn new(columns: Vec<usize>, collations: Vec<Option<Arc<Collation>>>) -> Self {
        Self { columns, collations, entries: BTreeSet::new(), deleted_parents: HashSet::new(), on_delete: None }
    }

    /// Encodes values as bytes. Values that the source database considers equal get the same bytes.
    fn encode_comparable<'a>(&self, values: impl Iterator<Item = &'a Datum<'a>>) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (position, value) in values.enumerate() {
            match (value, self.collations.get(position)) {
                (Datum::Text(text), Some(Some(collation))) => {
                    let mut weights = Vec::new();
                    collation.append_comparison_key(text, &mut weights);
                    encode(&Datum::bytes(weights), &mut bytes);
                }
                _ => encode(value, &mut bytes),
            }
        }
        bytes
    }

    fn value_of(&self, row: &[Datum]) -> Vec<u8> {
        self.encode_comparable(self.columns.iter().map(|column| &row[*column]))
    }

    fn entry(&self, row: &[Datum], slot: usize) -> (u64, usize) {
        (XxHash64::oneshot(0, &self.value_of(row)), slot)
    }
}

impl ChildRows {
    pub fn new(schema: Arc<TableSchema>) -> Self {
        let identity = if schema.key.is_empty() { (0..schema.columns.len()).collect() } else { schema.key.clone() };
        Self {
            schema,
            slots: Vec::new(),
            free_slots: Vec::new(),
            indexes: vec![Index::new(identity, Vec::new())],
            bytes: 0,
            edits: None,
            stored_edits: 0,
            may_be_incomplete: false,
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn count(&self) -> usize {
        self.slots.len() - self.free_slots.len()
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &EncodedRow> {
        self.slots.iter().flatten()
    }

    /// Applies the records that are being sent. Returns false if a record omits values of a row that is not cached.
    pub fn apply(&mut self, records: &[Record]) -> bool {
        let width = self.schema.columns.len();
        records.iter().all(|record| {
            let (old, new) = match *record {
                Record::Insert(row) => (None, Some(row)),
                Record::Update(old, new) => (old.or(Some(new)), Some(new)),
                Record::Delete(row) => (Some(row), None),
                Record::Truncate | Record::Drop => (None, None),
            };
            let removed = old.and_then(|old| self.remove(&values(old, width)));
            let Some(new) = new else { return true };
            let earlier = removed.as_deref().and_then(|row| decode(row).ok());
            let value = |column| new.value(column).or_else(|| earlier.as_ref()?.get(column).cloned());
            (0..width).map(value).collect::<Option<Vec<_>>>().map(|row| self.add(&row)).is_some()
        })
    }

    /// Adds a row. If the table has a key, the row replaces any row with the same key.
    pub(super) fn add(&mut self, row: &[Datum]) {
        if !self.schema.key.is_empty() {
            self.remove(row);
        }
        let encoded = EncodedRow::from(encode_row(row));
        let slot = self.free_slots.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        for index in &mut self.indexes {
            index.entries.insert(index.entry(row, slot));
        }
        self.bytes += encoded.len() + ROW_OVERHEAD_BYTES;
        self.slots[slot] = Some(encoded.clone());
        self.record_edit(Edit::Added(encoded));
    }

    /// Removes the row that has the same key as `row`. If the table has no key, it removes one row that equals `row`.
    pub(super) fn remove(&mut self, row: &[Datum]) -> Option<EncodedRow> {
        let slot = self.find(0, &self.indexes[0].value_of(row)).next()?;
        let encoded = self.slots[slot].take()?;
        let stored = decode(&encoded).ok()?;
        for index in &mut self.indexes {
            index.entries.remove(&index.entry(&stored, slot));
        }
        self.free_slots.push(slot);
        self.bytes -= encoded.len() + ROW_OVERHEAD_BYTES;
        self.record_edit(Edit::Removed(encoded.clone()));
        Some(encoded)
    }

    fn record_edit(&mut self, edit: Edit) {
        // Beyond this many edits, rewriting all rows is cheaper. It also frees the memory of the removed rows.
        let max_edits = self.count() + 1000;
        self.edits.take_if(|edits| self.stored_edits + edits.len() > 2 * max_edits || edits.len() > max_edits);
        if let Some(edits) = &mut self.edits {
            edits.push(edit);
        }
    }

    /// The slots of the rows that have this value in an index.
    fn find(&self, index: usize, value: &[u8]) -> impl Iterator<Item = usize> {
        let (index, hash) = (&self.indexes[index], XxHash64::oneshot(0, value));
        let has_value = move |slot: &usize| {
            self.slots[*slot]
                .as_deref()
                .and_then(|row| decode(row).ok())
                .is_some_and(|row| index.value_of(&row) == value)
        };
        index.entries.range((hash, 0)..=(hash, usize::MAX)).map(|(_, slot)| *slot).filter(has_value)
    }

    /// Returns the rows that reference the parent row of `cause`, or `None` if they cannot be determined.
    pub(super) fn children(
        &mut self,
        reference: &CascadingForeignKey,
        cause: &ParentChange,
    ) -> Option<Vec<EncodedRow>> {
        // `awaits_copied_rows` means that the child table is being copied, and that rows which were read before this
        // change may still arrive. A delete of the parent can be applied to those rows later, but an update cannot.
        if self.may_be_incomplete
            || reference.columns.is_empty()
            || (reference.awaits_copied_rows && cause.new.is_some())
        {
            return None;
        }
        let index_number = self.index_for(reference)?;
        let index = &mut self.indexes[index_number];
        let value = index.encode_comparable(cause.old.iter());
        if reference.awaits_copied_rows && index.deleted_parents.insert(value.clone()) {
            index.on_delete = reference.on_delete;
            self.bytes += value.len() + ROW_OVERHEAD_BYTES;
        }
        Some(self.find(index_number, &value).filter_map(|slot| self.slots[slot].clone()).collect())
    }

    fn index_for(&mut self, reference: &CascadingForeignKey) -> Option<usize> {
        let address = |collation: &Option<Arc<Collation>>| collation.as_ref().map(Arc::as_ptr);
        let is_match = |index: &Index| {
            index.columns == reference.columns
                && index.collations.iter().map(address).eq(reference.collations.iter().map(address))
        };
        if let Some(index_number) = self.indexes.iter().position(is_match) {
            return Some(index_number);
        }
        let mut index = Index::new(reference.columns.clone(), reference.collations.clone());
        for (slot, row) in self.slots.iter().enumerate() {
            if let Some(row) = row {
                index.entries.insert(index.entry(&decode(row).ok()?, slot));
            }
        }
        self.indexes.push(index);
        Some(self.indexes.len() - 1)
    }

    /// Applies the `ON DELETE` action to copied rows whose parents were deleted after the copy read the rows. Returns
    /// `None` if no row is left.
    pub fn apply_missed_actions(&self, copied: ChangeBatch) -> Result<Option<ChangeBatch>> {
        if self.indexes.iter().all(|index| index.deleted_parents.is_empty()) {
            return Ok(Some(copied));
        }
        let mut current = BatchBuilder::new(&self.schema);
        for mut row in Row::all(&copied).map(|row| values(row, self.schema.columns.len())) {
            let missed = Vec::from_iter(
                self.indexes.iter().filter(|index| index.deleted_parents.contains(&index.value_of(&row))),
            );
            // A cached row came from the log, and may reference a new parent with the deleted parent's value. It has
            // already been sent and is newer, so the copied row is left out.
            let is_cached = !missed.is_empty() && self.find(0, &self.indexes[0].value_of(&row)).next().is_some();
            if !is_cached && missed.iter().all(|index| index.on_delete == Some(ReferentialAction::SetNull)) {
                missed.iter().flat_map(|index| &index.columns).for_each(|column| row[*column] = Datum::Null);
                add_row(&mut current, &row, RowKind::Insert)?;
            }
        }
        current.finish()
    }

    /// Forgets the deleted parents. Call this after the last copied row has arrived.
    pub fn forget_missed_actions(&mut self) {
        for value in self.indexes.iter_mut().flat_map(|index| index.deleted_parents.drain()) {
            self.bytes -= value.len() + ROW_OVERHEAD_BYTES;
        }
    }

    /// Converts the rows to a new schema, with NULL in new columns. Returns `None` if a value would need a type
    /// conversion, or if deletes of parents are still waiting for copied rows.
    pub fn with_schema(self, schema: &Arc<TableSchema>) -> Option<Self> {
        if self.schema == *schema {
            return Some(self);
        } else if self.indexes.iter().any(|index| !index.deleted_parents.is_empty()) {
            return None;
        }
        let mut origins = Vec::new();
        for new in &schema.columns {
            let origin = self.schema.columns.iter().position(|old| old.name == new.name);
            let old = origin.map_or(&new.data_type, |column| &self.schema.columns[column].data_type);
            (*old == new.data_type || (old.is_integer() && new.data_type.is_integer()))
                .then(|| origins.push(origin))?;
        }
        let mut reshaped = Self { may_be_incomplete: self.may_be_incomplete, ..Self::new(schema.clone()) };
        for encoded in self.slots.into_iter().flatten() {
            let row = decode(&encoded).ok()?;
            reshaped.add(&Vec::from_iter(
                origins.iter().map(|origin| origin.map_or(Datum::Null, |column| row[column].clone())),
            ));
        }
        Some(reshaped)
    }
}

/// Returns the values of a row. Values that the log omitted become NULL.
fn values(row: Row<'_>, width: usize) -> Vec<Datum<'_>> {
    (0..width).map(|column| row.value(column).unwrap_or(Datum::Null)).collect()
}
