//! Reads one table's rows from its sources and from the lake, into the same columns, keys and digests.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, new_null_array};
use arrow::row::{RowConverter, Rows, SortField};
use futures::TryStreamExt;
use futures::stream::FuturesOrdered;
use tokio::sync::mpsc;

use super::digest::digests;
use super::mismatch::{AllowedMismatches, Mismatch};
use super::spill::{Observation, Side};
use crate::changelog::{ChangeBatch, Datum, RowKind, convert};
use crate::connector::{CopyConnections, InspectedTable, KeyBound, ScanItem};
use crate::environment::Job;
use crate::error::{Error, Result};
use crate::routing::ExpectedTable;
use crate::table::format::{CommitKind, SnapshotId};
use crate::table::read::{Condition, Filter, Scan};
use crate::table::{Layout, Tree, changes};

/// If there are more keys than this, only their minimum and maximum are used to skip files and pages.
const MAX_KEYS_LISTED: usize = 10_000;

pub struct TableReader<'a> {
    expected: &'a ExpectedTable,
    pub sources: Vec<&'a InspectedTable>,
    pub layout: Arc<Layout>,
    /// Limits the connections on which the source is read.
    pub connections: &'a CopyConnections,
    /// For each of the lake's columns, the index of the column with the same name in `expected`, the table that the
    /// pipeline's rules make of the sources.
    expected_indexes: Vec<Option<usize>>,
    /// The indexes of the lake's columns that are compared.
    pub compared_columns: Vec<usize>,
    pub allowed_mismatches: AllowedMismatches,
    digester: Arc<Digester>,
    /// For each key range that has been read, the index of its source table and the key after which it starts.
    ranges: RefCell<Vec<(usize, Option<KeyBound>)>>,
}

/// A batch of rows in the lake's columns, with the key and the digest of each row.
pub struct DigestedRows {
    pub columns: Vec<ArrayRef>,
    pub kinds: Vec<RowKind>,
    digests: Vec<[u8; 8]>,
    keys: Option<Rows>,
    /// For rows from the source, the index of the key range that they were read in.
    pub range: u32,
}

impl DigestedRows {
    pub fn key(&self, row: usize) -> &[u8] {
        self.keys.as_ref().map_or(&self.digests[row], |keys| keys.row(row).data())
    }

    pub fn digest(&self, row: usize) -> u64 {
        u64::from_le_bytes(self.digests[row])
    }
}

/// Computes keys and digests. It is shared with the threads that do this work.
struct Digester {
    key_columns: Vec<usize>,
    key_converter: RowConverter,
    compared_columns: Vec<usize>,
}

impl Digester {
    fn digest(&self, columns: Vec<ArrayRef>, kinds: Vec<RowKind>, range: u32) -> Result<DigestedRows> {
        let key = Vec::from_iter(self.key_columns.iter().map(|column| columns[*column].clone()));
        let keys = (!key.is_empty()).then(|| self.key_converter.convert_columns(&key)).transpose()?;
        let digests = digests(kinds.len(), self.compared_columns.iter().map(|column| &columns[*column]));
        Ok(DigestedRows { digests: digests.into_iter().map(u64::to_le_bytes).collect(), keys, columns, kinds, range })
    }
}

impl<'a> TableReader<'a> {
    /// The inner error is the reason why the table is not expected to equal its sources.
    pub fn new(
        expected: &'a ExpectedTable,
        sources: Vec<&'a InspectedTable>,
        layout: Arc<Layout>,
        connections: &'a CopyConnections,
    ) -> Result<Result<Self, String>> {
        let (fields, options, id) = (&layout.schema.fields, &layout.options, &expected.id);
        if let Some(missing) = expected.schema.columns.iter().find(|column| layout.schema.field(&column.name).is_none())
        {
            return Err(Error::diverged(id, format!("the lake has no column `{}`", missing.name)));
        }
        let place = |name: &str| expected.schema.columns.iter().position(|column| column.name == name);
        let expected_indexes = Vec::from_iter(fields.iter().map(|field| place(&field.name)));
        // A column is not compared if it may hold old values that the source no longer has. Nor is it compared unless
        // it is *repeatable*, which means that the same source row gives the same value at any time.
        let is_compared = |column| !expected.may_keep_old_values(column) && expected.is_repeatable(column);
        let compared_columns =
            Vec::from_iter((0..fields.len()).filter(|column| expected_indexes[*column].is_some_and(is_compared)));
        if layout.has_key() && !layout.engine.keeps_last_row() {
            return Ok(Err("its merge engine or its options make its rows from the history of a key".into()));
        } else if !expected.has_repeatable_rows()
            || compared_columns.is_empty()
            || layout.primary_key.iter().any(|column| !compared_columns.contains(column))
        {
            return Ok(Err("its filter or its key depends on the time, or on the kind of change".into()));
        }
        let expires = options.record_lifetime.or(options.partition_expiry.lifetime).is_some();
        let allowed_mismatches = AllowedMismatches {
            extra: expected.keeps_deleted_rows || options.merging.ignores_deletes,
            missing: expires,
        };
        let key_converter = RowConverter::new(
            layout.primary_key.iter().map(|column| SortField::new(fields[*column].data_type.to_arrow())).collect(),
        )?;
        let digester = Digester {
            key_columns: layout.primary_key.clone(),
            key_converter,
            compared_columns: compared_columns.clone(),
        };
        Ok(Ok(Self {
            expected,
            sources,
            layout,
            connections,
            expected_indexes,
            compared_columns,
            allowed_mismatches,
            digester: Arc::new(digester),
            ranges: RefCell::default(),
        }))
    }

    /// The lake's columns that this range's source table does not fill. A repair must not change their values.
    pub fn kept_columns(&self, range: u32) -> Vec<usize> {
        let source = self.ranges.borrow()[range as usize].0;
        let is_kept =
            |column| self.expected.may_keep_old_values(column) && !self.expected.source_fills_column(source, column);
        (0..self.expected_indexes.len()).filter(|column| self.expected_indexes[*column].is_none_or(is_kept)).collect()
    }

    /// How many rows of one key are not in the lake because another source table has that key too.
    pub fn duplicate_key_rows(&self, seen: &[Observation]) -> u64 {
        if self.sources.len() < 2 || !self.layout.has_key() {
            return 0;
        }
        let (ranges, of_source) =
            (self.ranges.borrow(), seen.iter().filter(|observation| observation.side == Side::Source));
        BTreeSet::from_iter(of_source.map(|observation| ranges[observation.range as usize].0)).len().saturating_sub(1)
            as u64
    }

    /// How many threads each side of the table gets. A few rows that are read again need only one.
    fn threads(&self, only: Option<&[Mismatch]>) -> usize {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        if only.is_some() { 1 } else { self.connections.even_share().min(cores) }
    }

    /// Turns rows of a source table into the lake's columns.
    fn lake_columns(&self, source: usize, batch: ChangeBatch) -> Result<Vec<ArrayRef>> {
        let transformed = self.expected.transform_rows(source, batch, self.layout.folder.env.now().0)?;
        let rows = transformed.first().map_or(0, |column| column.len());
        let columns = self.expected_indexes.iter().zip(&self.layout.schema.fields).map(|(place, field)| match *place {
            Some(place) => {
                convert(&transformed[place], &self.expected.schema.columns[place].data_type, &field.data_type)
            }
            None => Ok(new_null_array(&field.data_type.to_arrow(), rows)),
        });
        columns.collect()
    }

    /// Reads all of the source, or `only` the key ranges that these mismatches were in. Returns how many rows it has
    /// read.
    pub async fn read_source(
        &self,
        only: Option<&[Mismatch]>,
        mut on_rows: impl AsyncFnMut(DigestedRows) -> Result<()>,
    ) -> Result<u64> {
        let wanted = only
            .map(|mismatches| BTreeSet::from_iter(mismatches.iter().filter_map(|mismatch| Some(mismatch.source?.0))));
        let (mut rows, threads, mut digesting) = (0, self.threads(only), FuturesOrdered::new());
        for (source, table) in self.sources.iter().enumerate() {
            let own = wanted.as_ref().map(|wanted| self.range_starts(source, wanted));
            let mut ranges = own.clone().map(BTreeMap::into_keys);
            let mut next_range = |start: Option<KeyBound>| match &mut ranges {
                Some(ranges) => ranges.next(),
                None => Some(self.add_range(source, start)),
            };
            let Some(mut range) = next_range(None) else { continue };
            let mut reading = table.read(own.map(|own| own.into_values().collect()));
            while let Some(piece) = reading.next().await? {
                let (batch, is_counted) = match piece {
                    ScanItem::Rows(batch) => (batch, true),
                    // These are the previous rows again, with their values formatted as the log would deliver them. The
                    // lake may hold either form, and the rows are not counted twice.
                    ScanItem::RowsInLogFormat(batch) => (batch, false),
                    ScanItem::NextRange(start) => {
                        range = next_range(Some(start)).unwrap_or(range);
                        continue;
                    }
                };
                let (columns, digester) = (self.lake_columns(source, batch)?, self.digester.clone());
                let count = columns.first().map_or(0, |column| column.len());
                rows += if is_counted { count as u64 } else { 0 };
                digesting.push_back(Job::spawn(async move {
                    digester.digest(columns, vec![RowKind::Insert; count], range)
                }));
                if digesting.len() > threads
                    && let Some(digested) = digesting.try_next().await?
                {
                    on_rows(digested).await?;
                }
            }
        }
        while let Some(digested) = digesting.try_next().await? {
            on_rows(digested).await?;
        }
        Ok(rows)
    }

    fn range_starts(&self, source: usize, wanted: &BTreeSet<u32>) -> BTreeMap<u32, Option<KeyBound>> {
        let ranges = self.ranges.borrow();
        let own =
            wanted.iter().map(|range| (*range, &ranges[*range as usize])).filter(|(_, (owner, _))| *owner == source);
        own.map(|(range, (_, start))| (range, start.clone())).collect()
    }

    fn add_range(&self, source: usize, start: Option<KeyBound>) -> u32 {
        let mut ranges = self.ranges.borrow_mut();
        ranges.push((source, start));
        ranges.len() as u32 - 1
    }

    /// Reads all rows of the tree. With `only`, it may skip the rows that are not among these mismatches.
    pub async fn read_lake(
        &self,
        tree: &Tree,
        only: Option<&[Mismatch]>,
        mut on_rows: impl AsyncFnMut(DigestedRows) -> Result<()>,
    ) -> Result<()> {
        let keys = only
            .filter(|_| self.layout.has_key())
            .map(|mismatches| self.key_columns(mismatches))
            .transpose()?
            .unwrap_or_default();
        let conditions = self.layout.primary_key.iter().zip(&keys).flat_map(|(column, values)| {
            let values = (0..values.len()).map(|row| Datum::at(values, row));
            Condition::covering(values, MAX_KEYS_LISTED).into_iter().map(|condition| (*column, condition))
        });
        let scan = Scan::plan(&self.layout, tree, self.layout.all_columns(), Filter(conditions.collect()))?;
        let (sender, mut digested) = mpsc::channel(1);
        let jobs = Vec::from_iter(scan.split(self.threads(only)).into_iter().map(|scan| {
            let (sender, digester) = (sender.clone(), self.digester.clone());
            Job::spawn(async move {
                let mut rows = scan.inserts();
                while let Some(batch) = rows.try_next().await? {
                    let digested = digester.digest(batch.columns, batch.kinds, 0)?;
                    sender.send(digested).await.map_err(|_| Error::internal("the reading has ended"))?;
                }
                Ok(())
            })
        }));
        drop(sender);
        let receiving = async {
            while let Some(rows) = digested.recv().await {
                on_rows(rows).await?;
                // The source's rows are handled on the same task, and must get their turn.
                tokio::task::yield_now().await;
            }
            Ok(())
        };
        futures::try_join!(futures::future::try_join_all(jobs), receiving).map(drop)
    }

    /// Reads the changes that were committed after a snapshot. Returns the id of the newest snapshot.
    pub async fn read_commits(
        &self,
        after: SnapshotId,
        mut on_rows: impl FnMut(DigestedRows) -> Result<()>,
    ) -> Result<SnapshotId> {
        let folder = &self.layout.folder;
        let last = folder.snapshots.latest().await?.map_or(SnapshotId(0), |snapshot| snapshot.id);
        let replaced = || Error::data("it was altered or replaced while it was read");
        if last < after {
            return Err(replaced());
        }
        for id in after.0 + 1..=last.0 {
            let snapshot = folder.snapshots.get_existing(SnapshotId(id)).await?;
            if snapshot.commit_kind == CommitKind::Overwrite || snapshot.schema_id > self.layout.schema.id {
                return Err(replaced());
            } else if snapshot.commit_kind == CommitKind::Append {
                let mut written = changes::written_changes(&self.layout, &snapshot).await?;
                while let Some(batch) = written.try_next().await? {
                    on_rows(self.digester.digest(batch.columns, batch.kinds, 0)?)?;
                }
            }
        }
        Ok(last)
    }

    /// The keys of these mismatches, as one array for each key column. The table must have a key.
    pub fn key_columns(&self, mismatches: &[Mismatch]) -> Result<Vec<ArrayRef>> {
        let converter = &self.digester.key_converter;
        let parser = converter.parser();
        Ok(converter.convert_rows(mismatches.iter().map(|mismatch| parser.parse(&mismatch.key)))?)
    }
}
