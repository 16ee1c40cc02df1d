//! Tests of the lake sink. They control the clock, and compare the tables with a simple in-memory model.

mod clock;
mod costs;
mod gated_store;
mod groups;
mod histories;
mod hudi;
mod idle_tables;
mod lookups;
mod model;
mod rescales;
mod views;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use arrow::array::{ArrayRef, StringArray};
use futures::TryStreamExt;
use futures::stream::BoxStream;
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::Value;

use super::{LakeConfig, LakeSink, PROPERTIES_PREFIX, WAREHOUSE_KEY};
use crate::changelog::{
    Change, ChangeBatch, CheckpointId, Column, DataType, Datum, OldRowCompleteness, RowKind, SavedState, TableId,
    TableSchema, convert, write_json,
};
use crate::connector::{CatchUp, Maintenance, Sink, SinkContext};
use crate::environment::{Environment, Millis};
use crate::error::Result;
use crate::settings::Block;
use crate::storage::Folder;
use crate::table::format::Schema;
use crate::table::read::Scan;
use crate::table::{Layout, SnapshotSelector, TableFolder, Version};

/// A row as a map from column name to value. NULL values are omitted.
type Row = BTreeMap<String, Value>;

/// The time at which the test clock starts, in Unix milliseconds. It is 2100-01-01, so that it is later than the
/// modification time of every file, which comes from the real clock.
const START: i64 = 4_102_444_800_000;

/// A lake sink with one table. The tests call the sink in the same way as a running pipeline does.
struct Fixture {
    sink: LakeSink,
    config: LakeConfig,
    warehouse: Folder,
    folder: TableFolder,
    now: Arc<AtomicI64>,
    memory: usize,
    schema: TableSchema,
    checkpoint: CheckpointId,
    /// The state that the sink returned for the last prepared checkpoint. `restart` recovers from it.
    record: Option<SavedState>,
}

fn open_sink(config: &LakeConfig, warehouse: &Folder, env: &Environment, memory: usize) -> LakeSink {
    let context = SinkContext {
        warehouse,
        env,
        pipeline: "test",
        identity: "0123456789ab",
        memory,
        source_can_copy_again: true,
        role: crate::connector::Role::Alone,
        maintenance_share: Default::default(),
    };
    let sink = LakeSink::new(Some(config.clone()), &context);
    // Tests with such a small budget also have tiny files. The first search reads such a file, and later ones the cache.
    sink.lake.lookup_cache.caches_every_file.store(memory < crate::units::MIB, Relaxed);
    sink
}

/// Parses a schema from a column list such as `id BIGINT, name STRING`.
fn parse_schema(columns: &str, key: &[&str]) -> TableSchema {
    let column = |text: &str| text.trim().split_once(' ').map(|(name, kind)| Column::new(name, kind.parse().unwrap()));
    let columns = Vec::from_iter(columns.split(',').filter_map(column));
    TableSchema {
        key: key.iter().map(|name| columns.iter().position(|column| column.name == *name).unwrap()).collect(),
        columns,
    }
}

fn row(json: Value) -> Row {
    json.as_object().unwrap().clone().into_iter().filter(|(_, value)| !value.is_null()).collect()
}

impl Fixture {
    /// Opens a sink and gives it the table's schema. `options` holds table options as `key=value`, separated by spaces.
    async fn new(warehouse: Folder, schema: TableSchema, options: &str, memory: usize) -> Self {
        let mut block = Block::new("sink");
        block.set(WAREHOUSE_KEY, "unused");
        for (key, value) in options.split_whitespace().map(|option| option.split_once('=').unwrap()) {
            block.set(format!("{PROPERTIES_PREFIX}{key}"), value);
        }
        let (config, now) = (LakeConfig::parse(&mut block).unwrap(), Arc::new(AtomicI64::new(START)));
        let clock = now.clone();
        let env = Environment::new(move || Millis(clock.load(Relaxed)), StdRng::seed_from_u64(0));
        let (sink, folder) = (
            open_sink(&config, &warehouse, &env, memory),
            TableFolder::new(&warehouse, &TableId::new("shop", "t"), &env),
        );
        let mut fixture = Self {
            sink,
            config,
            warehouse,
            folder,
            now,
            memory,
            schema: schema.clone(),
            checkpoint: CheckpointId(0),
            record: None,
        };
        fixture.apply(Change::Schema(Arc::new(schema))).await;
        fixture
    }

    fn advance_clock(&self, time: Duration) {
        self.now.fetch_add(time.as_millis() as i64, Relaxed);
    }

    async fn apply(&mut self, change: Change) {
        self.sink.apply(self.folder.id.clone(), change).await.unwrap();
    }

    fn batch(&self, changes: &[(RowKind, Row)]) -> ChangeBatch {
        let column = |column: &Column| {
            let text = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
            let texts: ArrayRef =
                Arc::new(StringArray::from_iter(changes.iter().map(|(_, row)| row.get(&column.name).map(text))));
            convert(&texts, &DataType::String, &column.data_type).unwrap()
        };
        let columns = self.schema.columns.iter().map(column).collect();
        let mut batch = ChangeBatch::new(columns, changes.iter().map(|(kind, _)| *kind).collect());
        batch.log_metadata.old_rows = OldRowCompleteness::Whole;
        batch
    }

    async fn write(&mut self, changes: &[(RowKind, Row)]) {
        self.apply(Change::Rows(self.batch(changes))).await;
    }

    async fn prepare(&mut self) {
        self.checkpoint = self.checkpoint.next();
        self.record = Some(self.sink.prepare(self.checkpoint).await.unwrap());
    }

    async fn checkpoint(&mut self, until: CatchUp) {
        self.prepare().await;
        self.sink.commit().await.unwrap();
        self.sink.catch_up(until).await.unwrap();
    }

    /// Opens a new sink and recovers from the last checkpoint record, as a process does after a kill.
    async fn restart(&mut self) {
        self.sink = open_sink(&self.config, &self.warehouse, &self.folder.env, self.memory);
        self.sink.recover(self.record.as_ref()).await.unwrap();
        self.sink.commit().await.unwrap();
    }

    async fn latest(&self) -> (Arc<Layout>, Version) {
        (Layout::latest(&self.folder).await.unwrap().unwrap(), Version::latest(&self.folder).await.unwrap())
    }

    async fn rows_at(&self, selector: Option<SnapshotSelector>) -> Vec<Row> {
        let (layout, mut version) = self.latest().await;
        if let Some(selector) = selector {
            version =
                Version::load(&self.folder, self.folder.resolve_snapshot(&selector).await.unwrap()).await.unwrap();
        }
        let rows = read(&layout.schema, Scan::full(&layout, &version.tree).unwrap().inserts()).await;
        rows.into_iter().map(|(_, row)| row).collect()
    }
}

async fn read(schema: &Schema, batches: BoxStream<'_, Result<ChangeBatch>>) -> Vec<(RowKind, Row)> {
    let mut changes = Vec::new();
    for batch in batches.try_collect::<Vec<_>>().await.unwrap() {
        for (index, kind) in batch.kinds.iter().enumerate() {
            let values = schema.fields.iter().zip(&batch.columns).map(|(field, values)| {
                let mut json = String::new();
                write_json(&mut json, &Datum::at_nested(values, index), &field.data_type);
                (field.name.clone(), serde_json::from_str::<Value>(&json).unwrap())
            });
            changes.push((*kind, row(Value::Object(values.collect()))));
        }
    }
    changes
}
