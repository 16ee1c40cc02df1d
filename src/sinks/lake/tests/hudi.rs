//! Tests of when the Hudi view is refreshed, what that costs, and which rows its readers find. The integration tests
//! run the readers themselves.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::{Fixture, parse_schema, row};
use crate::changelog::{Change, RowKind};
use crate::connector::{CatchUp, Maintenance, Sink};
use crate::storage::Folder;
use crate::table::compact::RewriteResources;
use crate::table::maintenance::{Orphans, tag_and_expire};
use crate::table::views::audit;
use crate::table::views::hudi::{self, Refresh};
use crate::units::MIB;

const INTERVAL: Duration = Duration::from_secs(600);

/// The value of each id.
type Rows = BTreeMap<i64, i64>;

struct HudiTable {
    fixture: Fixture,
    rows: Rows,
}

impl HudiTable {
    async fn new(key: &[&str], options: &str) -> Self {
        let (schema, options) =
            (parse_schema("id BIGINT, v BIGINT, p BIGINT", key), format!("inlet.views=hudi {options}"));
        Self { fixture: Fixture::new(Folder::in_memory(), schema, &options, 64 * MIB).await, rows: Rows::new() }
    }

    /// Inserts or updates the rows with these ids, or deletes them if there is no value.
    async fn set(&mut self, ids: impl IntoIterator<Item = i64>, value: Option<i64>) {
        let mut changes = Vec::new();
        for id in ids {
            let with = |value: i64| row(json!({"id": id, "v": value, "p": id % 2}));
            changes.extend(self.rows.remove(&id).map(|old| (RowKind::Delete, with(old))));
            changes.extend(value.map(|value| (RowKind::Insert, with(value))));
            self.rows.extend(value.map(|value| (id, value)));
        }
        if !changes.is_empty() {
            self.fixture.write(&changes).await;
        }
    }

    /// Does what a pipeline does at the end of `--once`.
    async fn end_run(&mut self) {
        self.fixture.checkpoint(CatchUp::UntilIdle).await;
        self.fixture.checkpoint(CatchUp::UntilIdle).await;
        self.fixture.sink.finish_publishing().await.unwrap();
    }

    /// Takes a checkpoint, and waits until the refresh that starts after it has written its files.
    async fn prepare_refresh(&mut self) {
        self.fixture.checkpoint(CatchUp::UntilWritable).await;
        let sink = &mut self.fixture.sink;
        while sink.tables.values().all(|table| table.hudi.prepared.is_none()) {
            tokio::time::timeout(Duration::from_secs(60), sink.wait_for_maintenance()).await.expect("none has started");
            sink.maintain().await.unwrap();
        }
    }

    /// The rows that Hudi's readers find, or `None` if they find no table.
    async fn shown_rows(&self) -> Option<Rows> {
        hudi::audit::check(&self.fixture.folder).await.unwrap();
        let mut rows = Rows::new();
        for file in hudi::audit::visible_files(&self.fixture.folder).await? {
            let bytes = file.folder.read(&file.name).await.unwrap().unwrap();
            for batch in ParquetRecordBatchReaderBuilder::try_new(bytes).unwrap().build().unwrap() {
                let batch = batch.unwrap();
                let [ids, values] = ["id", "v"].map(|name| batch[name].as_primitive::<Int64Type>().values());
                for (id, value) in ids.iter().zip(values) {
                    assert_eq!(rows.insert(*id, *value), None, "the id {id} is there twice");
                }
            }
        }
        Some(rows)
    }

    async fn shown_files(&self) -> BTreeSet<String> {
        hudi::audit::visible_files(&self.fixture.folder).await.unwrap().into_iter().map(|file| file.name).collect()
    }

    async fn assert_current_and_shared(&self) {
        assert_eq!(self.shown_rows().await.as_ref(), Some(&self.rows));
        let (_, version) = self.fixture.latest().await;
        assert_eq!(self.shown_files().await, version.tree.files().map(|file| file.name.clone()).collect());
        let rows = self.fixture.rows_at(None).await;
        let number = |row: &super::Row, name: &str| row[name].as_i64().unwrap();
        assert_eq!(Rows::from_iter(rows.iter().map(|row| (number(row, "id"), number(row, "v")))), self.rows);
        assert_eq!(rows.len(), self.rows.len());
    }

    fn hoodie(&self) -> Folder {
        self.fixture.warehouse.child("shop.db").child("t").child(".hoodie")
    }

    async fn timeline_files(&self, part: &str) -> Vec<String> {
        let mut names = self.hoodie().file_names().await.unwrap();
        names.retain(|name| name.contains(part));
        names.sort();
        names
    }

    /// Deletes every snapshot and every file that is not needed any more.
    async fn clean_up(&mut self) {
        let sink = &mut self.fixture.sink;
        sink.finish_publishing().await.unwrap();
        while sink.maintenance.is_expiring() {
            sink.wait_for_maintenance().await;
            sink.maintain().await.unwrap();
        }
        let (layout, mut version) = self.fixture.latest().await;
        tag_and_expire(&layout, layout.options.retention).await.unwrap();
        Orphans::find(&layout, Duration::ZERO).await.unwrap().remove(&layout, &mut version).await.unwrap();
        self.fixture.restart().await;
    }
}

const SHAPES: [(&[&str], &str); 8] = [
    (&["id"], "bucket=2"),
    (&["id"], "inlet.views=iceberg,delta,hudi target-file-size=1kb"),
    (&["id", "p"], "partition=p changelog-producer=lookup"),
    (&["id"], "partition=p"),
    (&["id"], "deletion-vectors.enabled=false num-sorted-run.compaction-trigger=2"),
    (&["id"], "changelog-producer=full-compaction full-compaction.delta-commits=3"),
    (&[], ""),
    (&[], "inlet.views=delta,hudi partition=p"),
];

#[tokio::test]
async fn the_view_always_shows_one_checkpoint_through_changes_restarts_and_cleanups() {
    for (seed, (key, options)) in SHAPES.into_iter().enumerate() {
        println!("{key:?} {options}");
        let mut random = StdRng::seed_from_u64(seed as u64);
        let mut table = HudiTable::new(key, &format!("snapshot.num-retained.max=1 {options}")).await;
        table.set(0..40, Some(0)).await;
        table.end_run().await;
        table.assert_current_and_shared().await;
        for round in 1..=12 {
            let (shown, first) = (table.rows.clone(), random.random_range(0..50));
            table.set(first..first + 5, Some(round)).await;
            table.set([random.random_range(0..50)], None).await;
            table.fixture.advance_clock(INTERVAL);
            table.prepare_refresh().await;
            assert_eq!(table.shown_rows().await, Some(shown.clone()));

            // The table changes while the refresh is under way.
            let refreshed = table.rows.clone();
            table.set([random.random_range(0..50)], Some(-round)).await;
            if round % 3 == 0 {
                table.fixture.prepare().await;
                table.fixture.restart().await;
                assert_eq!(table.shown_rows().await, Some(shown));
            } else {
                table.fixture.checkpoint(CatchUp::UntilWritable).await;
                table.clean_up().await;
                assert_eq!(table.shown_rows().await, Some(refreshed));
            }
            table.end_run().await;
            table.assert_current_and_shared().await;
            audit::check(&table.fixture.latest().await.0).await.unwrap();
        }
        table.fixture.apply(Change::Truncate).await;
        table.rows.clear();
        table.end_run().await;
        table.assert_current_and_shared().await;
    }
}

#[tokio::test]
async fn a_refresh_waits_for_its_interval_and_status_says_as_of_when_the_view_is() {
    let mut table = HudiTable::new(&["id"], "").await;
    let status = async |table: &mut HudiTable| {
        table.fixture.prepare().await;
        let status = table.fixture.sink.commit().await.unwrap().remove(0).views.unwrap().hudi.unwrap();
        (status.as_of, status.is_current)
    };
    table.set(0..3, Some(0)).await;
    assert_eq!(status(&mut table).await, (None, false));
    assert_eq!(table.shown_rows().await, None);
    table.prepare_refresh().await;
    let (first, rows) = (Some("2100-01-01T00:00:00.000Z".to_owned()), table.rows.clone());
    assert_eq!(status(&mut table).await, (first.clone(), true));

    table.set([1], None).await;
    table.fixture.advance_clock(INTERVAL / 2);
    table.fixture.checkpoint(CatchUp::UntilWritable).await;
    table.fixture.restart().await;
    table.fixture.checkpoint(CatchUp::UntilWritable).await;
    assert_eq!(status(&mut table).await, (first, false));
    assert_eq!((table.shown_rows().await, table.timeline_files("instant").await.len()), (Some(rows), 1));

    table.fixture.advance_clock(INTERVAL / 2);
    table.prepare_refresh().await;
    assert_eq!(status(&mut table).await, (Some("2100-01-01T00:10:00.000Z".to_owned()), true));
    table.assert_current_and_shared().await;
}

#[tokio::test]
async fn a_refresh_rewrites_only_changed_files_and_the_timeline_stays_short() {
    let mut table = HudiTable::new(&["id"], "bucket=8").await;
    table.set(0..800, Some(0)).await;
    table.end_run().await;
    let before = table.shown_files().await;
    table.set([7], None).await;
    table.end_run().await;
    assert_eq!((before.len(), table.shown_files().await.difference(&before).count()), (8, 1));
    table.end_run().await;
    assert_eq!(table.timeline_files(".replacecommit").await.len(), 2);

    // No compaction merges these files, so each of them needs the commit of its instant.
    let mut table = HudiTable::new(&[], "compaction.min.file-num=1000").await;
    for id in 0..80 {
        table.set([id], Some(0)).await;
        table.end_run().await;
        assert!(table.timeline_files(".replacecommit").await.len() <= 55);
    }
    table.assert_current_and_shared().await;
    assert_eq!(table.timeline_files("inlet-").await.len(), 6);
}

#[tokio::test]
async fn a_late_refresh_of_another_process_changes_nothing() {
    let mut table = HudiTable::new(&["id"], "").await;
    table.set(0..3, Some(0)).await;
    table.end_run().await;
    table.set([1], Some(1)).await;
    table.fixture.checkpoint(CatchUp::UntilWritable).await;
    let (layout, mut version) = table.fixture.latest().await;
    let mut late = Refresh::prepare(layout.clone(), version.clone(), MIB).await.unwrap();
    table.set([2], None).await;
    table.end_run().await;

    version.refresh(&layout.folder).await.unwrap();
    assert!(late.commit_rewrites(&layout, &mut version).await.unwrap());
    assert!(!late.publish(&version).await.unwrap());
    table.assert_current_and_shared().await;
}

#[tokio::test]
async fn a_commit_that_a_pause_has_delayed_shows_no_row_twice() {
    let mut table = HudiTable::new(&["id"], "").await;
    table.set(0..3, Some(0)).await;
    table.end_run().await;
    table.set([1], Some(1)).await;
    table.end_run().await;
    // The process has created its state, and is paused before the commit.
    let (hoodie, name) = (table.hoodie(), table.timeline_files(".replacecommit").await.pop().unwrap());
    let commit = hoodie.read(&name).await.unwrap().unwrap();
    hoodie.delete(&name).await.unwrap();
    assert_eq!(table.shown_rows().await, Some(Rows::from([(0, 0), (1, 0), (2, 0)])));

    table.fixture.restart().await;
    table.end_run().await;
    let (layout, mut version) = table.fixture.latest().await;
    hudi::refresh_now(&layout, &mut version, &RewriteResources::for_memory_budget(64 * MIB)).await.unwrap();
    hoodie.write(&name, commit).await.unwrap();
    table.assert_current_and_shared().await;
}

#[tokio::test]
async fn a_view_that_lacks_any_of_its_files_is_published_anew() {
    for part in ["hoodie.properties", "0.commit", ".replacecommit", "inlet-state", ""] {
        let mut table = HudiTable::new(&["id"], "bucket=2").await;
        table.set(0..20, Some(0)).await;
        table.end_run().await;
        table.set([1], None).await;
        table.end_run().await;
        for name in table.timeline_files(part).await {
            table.hoodie().delete(&name).await.unwrap();
        }
        table.fixture.advance_clock(Duration::from_secs(1));
        table.fixture.restart().await;
        table.end_run().await;
        table.assert_current_and_shared().await;
    }
}

#[tokio::test]
async fn a_table_that_leaves_the_pipeline_takes_a_current_view_along() {
    let mut table = HudiTable::new(&["id"], "").await;
    table.set(0..3, Some(0)).await;
    table.end_run().await;
    table.set([1], None).await;
    table.fixture.checkpoint(CatchUp::UntilWritable).await;
    table.fixture.apply(Change::Release).await;
    table.fixture.prepare().await;
    table.fixture.restart().await;
    table.assert_current_and_shared().await;
}
