//! Tests that a checkpoint reads as much as its changes need, whatever the size of the table, and that no row depends on
//! the lookup cache.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arrow::array::{ArrayRef, AsArray, Int64Array, StringArray};
use arrow::datatypes::Int64Type;
use futures::TryStreamExt;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::gated_store::GatedStore;
use super::{Fixture, parse_schema};
use crate::changelog::{Change, ChangeBatch, OldRowCompleteness, RowKind, UnchangedValue};
use crate::connector::{CatchUp, Maintenance};
use crate::storage::Folder;
use crate::table::compact::{CompactionMode, compact_table};
use crate::table::read::Scan;
use crate::units::MIB;

const BODY_COLUMN: usize = 2;
/// After this many checkpoints, every lookup file has been built.
const WARM_UP_CHECKPOINTS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Shape {
    /// The log leaves a large value out of each update.
    LargeValues,
    /// The table has no key, and has each row twice.
    NoKey,
    /// The table has random keys, and views. Each checkpoint also inserts a row.
    Views,
    Changelog,
}

const SHAPES: [Shape; 4] = [Shape::LargeValues, Shape::NoKey, Shape::Views, Shape::Changelog];

type TestRow = (String, i64, String);

struct Workload {
    shape: Shape,
    fixture: Fixture,
    bytes_read: Arc<AtomicU64>,
    rows: Vec<TestRow>,
    random: StdRng,
}

fn random_text(random: &mut StdRng, length: usize) -> String {
    String::from_iter((0..length / 32).map(|_| format!("{:032x}", random.random::<u128>())))
}

fn batch_of(rows: &[TestRow], kinds: Vec<RowKind>) -> ChangeBatch {
    let columns: Vec<ArrayRef> = vec![
        Arc::new(StringArray::from_iter_values(rows.iter().map(|row| &row.0))),
        Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.1))),
        Arc::new(StringArray::from_iter_values(rows.iter().map(|row| &row.2))),
    ];
    let mut batch = ChangeBatch::new(columns, kinds);
    batch.log_metadata.old_rows = OldRowCompleteness::Whole;
    batch
}

impl Workload {
    /// Commits a table whose size is proportional to `scale`.
    async fn start(shape: Shape, scale: usize) -> Self {
        let (key, options, row_count, body_length): (&[&str], _, _, _) = match shape {
            Shape::LargeValues => (&["id"], "bucket=2", 600, 2048),
            Shape::NoKey => (&[], "", 2000, 32),
            Shape::Views => (&["id"], "inlet.views=iceberg,delta", 4000, 32),
            Shape::Changelog => (&["id"], "changelog-producer=lookup", 4000, 32),
        };
        let (store, mut random) = (GatedStore::default(), StdRng::seed_from_u64(1));
        let (bytes_read, schema) = (store.bytes_read.clone(), parse_schema("id STRING, n BIGINT, body STRING", key));
        let mut fixture = Fixture::new(Folder::from_store(store), schema, options, 512 * MIB).await;
        let new_row = |_| (random_text(&mut random, 32), 0, random_text(&mut random, body_length));
        let mut rows = Vec::from_iter((0..row_count * scale).map(new_row));
        if shape == Shape::NoKey {
            rows.extend_from_within(..);
        }
        fixture.apply(Change::Rows(batch_of(&rows, vec![RowKind::Insert; rows.len()]))).await;
        fixture.checkpoint(CatchUp::UntilIdle).await;
        let mut workload = Self { shape, fixture, bytes_read, rows, random };
        // The rows then lie on the top level, as after a copy, where the merges of small files leave them alone.
        workload.compact_fully().await;
        workload
    }

    async fn compact_fully(&mut self) {
        let sink = &mut self.fixture.sink;
        let stored = &mut sink.tables.get_mut(&self.fixture.folder.id).unwrap().stored;
        let layout = stored.layout.clone().unwrap();
        compact_table(&layout, &mut stored.version, CompactionMode::Full, &sink.lake.resources).await.unwrap();
    }

    async fn restart_with_cache_of(&mut self, bytes: usize) {
        self.fixture.config.lookup_cache_bytes = bytes;
        self.fixture.restart().await;
    }

    /// Runs checkpoints of random updates, and returns how many bytes they have read from the warehouse. Half of the
    /// updates are of the same few rows, so that rows with a deleted version are looked up too.
    async fn update(&mut self, checkpoints: usize, updates: usize) -> u64 {
        let before = self.bytes_read.load(Relaxed);
        for _ in 0..checkpoints {
            let (mut rows, mut kinds, mut unchanged) = (Vec::new(), Vec::new(), Vec::new());
            for nth in 0..updates {
                let chosen = self.random.random_range(0..if nth % 2 == 0 { self.rows.len() } else { 20 });
                let row = &mut self.rows[chosen];
                if self.shape == Shape::NoKey {
                    rows.push(row.clone());
                    kinds.push(RowKind::Before);
                }
                row.1 += 1;
                if self.shape == Shape::LargeValues {
                    unchanged.push(UnchangedValue { row: rows.len(), column: BODY_COLUMN, old_key_row: rows.len() });
                    rows.push((row.0.clone(), row.1, String::new()));
                } else {
                    rows.push(row.clone());
                }
                kinds.push(RowKind::Update);
            }
            if self.shape == Shape::Views {
                rows.push(self.rows.push_mut((random_text(&mut self.random, 32), 0, String::new())).clone());
                kinds.push(RowKind::Insert);
            }
            let mut batch = batch_of(&rows, kinds);
            batch.unchanged_values = unchanged;
            self.fixture.apply(Change::Rows(batch)).await;
            self.fixture.checkpoint(CatchUp::UntilIdle).await;
            self.fixture.sink.finish_publishing().await.unwrap();
        }
        self.bytes_read.load(Relaxed) - before
    }

    fn lookup_files(&self) -> Vec<std::fs::File> {
        self.fixture.sink.lake.lookup_cache.files_on_disk()
    }

    async fn assert_exact(&self) {
        let (layout, version) = self.fixture.latest().await;
        let mut stored: Vec<TestRow> = Vec::new();
        for batch in Scan::full(&layout, &version.tree).unwrap().rows().try_collect::<Vec<_>>().await.unwrap() {
            let text = |column: usize, row| batch.column(column).as_string::<i32>().value(row).to_owned();
            let numbers = batch.column(1).as_primitive::<Int64Type>();
            stored.extend((0..batch.num_rows()).map(|row| (text(0, row), numbers.value(row), text(BODY_COLUMN, row))));
        }
        let mut expected = self.rows.clone();
        stored.sort();
        expected.sort();
        assert!(stored == expected, "{:?}: {} rows for {}", self.shape, stored.len(), expected.len());
    }
}

#[tokio::test]
async fn a_checkpoint_reads_no_more_of_a_table_ten_times_as_large() {
    let mut growing = Vec::new();
    for shape in SHAPES {
        let mut bytes_read = Vec::new();
        for scale in [1, 10] {
            let mut workload = Workload::start(shape, scale).await;
            workload.update(WARM_UP_CHECKPOINTS, 20).await;
            bytes_read.push(workload.update(8, 20).await);
            workload.assert_exact().await;
        }
        println!("{shape:?}: {bytes_read:?}");
        growing.extend((bytes_read[1] * 4 > bytes_read[0] * 5).then_some((shape, bytes_read)));
    }
    assert!(growing.is_empty(), "{growing:?}");
}

#[tokio::test]
async fn damaged_lookup_files_are_dropped_and_change_no_row() {
    for shape in SHAPES {
        for truncates in [false, true] {
            let mut workload = Workload::start(shape, 1).await;
            workload.update(WARM_UP_CHECKPOINTS, 20).await;
            let files = workload.lookup_files();
            assert!(!files.is_empty(), "{shape:?}");
            for file in &files {
                let length = file.metadata().unwrap().len();
                file.set_len(length / 4).unwrap();
                if !truncates {
                    // This fills the rest of the file with zeros.
                    file.set_len(length).unwrap();
                }
            }
            workload.update(3, 20).await;
            // A file with only the keys may have taken the place of a damaged one with values.
            let inode = |file: &std::fs::File| file.metadata().unwrap().ino();
            let damaged = Vec::from_iter(files.iter().map(inode));
            assert!(workload.lookup_files().iter().all(|file| !damaged.contains(&inode(file))), "{shape:?}");
            workload.assert_exact().await;
        }
    }
}

#[tokio::test]
async fn a_cache_without_room_for_large_values_still_finds_their_pages() {
    let mut workload = Workload::start(Shape::LargeValues, 10).await;
    workload.restart_with_cache_of(0).await;
    workload.update(WARM_UP_CHECKPOINTS, 2).await;
    let without_cache = workload.update(8, 2).await;
    assert!(workload.lookup_files().is_empty());

    workload.restart_with_cache_of(MIB).await;
    workload.update(2 * WARM_UP_CHECKPOINTS, 2).await;
    let with_keys = workload.update(8, 2).await;
    let cached_bytes: u64 = workload.lookup_files().iter().map(|file| file.metadata().unwrap().len()).sum();
    assert!((1..=MIB as u64).contains(&cached_bytes), "{cached_bytes}");
    // The store also downloads the gaps between nearby pages, which is most of what remains.
    assert!(with_keys * 2 < without_cache, "{with_keys} and {without_cache}");
    workload.assert_exact().await;
}

#[tokio::test]
async fn lookup_files_have_no_name_and_end_with_their_data_files() {
    let mut workload = Workload::start(Shape::LargeValues, 1).await;
    workload.update(WARM_UP_CHECKPOINTS, 20).await;
    let links = |file: &std::fs::File| file.metadata().unwrap().nlink();
    assert_eq!(Vec::from_iter(workload.lookup_files().iter().map(links)), [0, 0]);

    workload.compact_fully().await;
    assert!(workload.lookup_files().is_empty());
    workload.assert_exact().await;
}
