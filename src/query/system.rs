//! System tables, such as `orders$snapshots`, which show a table's metadata under Paimon's column names.

use std::sync::Arc;

use arrow::array::RecordBatch;
use serde::Serialize;

use crate::changelog::DataType::{BigInt, Int, String as Text, TimestampTz};
use crate::changelog::{ColumnBuilder, DataType, Datum, text_of};
use crate::environment::Millis;
use crate::error::{Error, Result};
use crate::storage::concurrently;
use crate::table::format::{DataFile, Snapshot, SnapshotId, binary_row};
use crate::table::{Layout, Tag, Version};

type Value = Datum<'static>;
type Columns<'a, T> = &'a [(&'a str, DataType, &'a dyn Fn(&T) -> Value)];

/// `None` if there is no such system table.
pub async fn read(name: &str, layout: &Layout, version: &Version) -> Result<Option<RecordBatch>> {
    let folder = &layout.folder;
    let batch = match name {
        "snapshots" => {
            let reads = folder.snapshots.ids().await?.into_iter().map(|id| folder.snapshots.get(SnapshotId(id)));
            snapshots(Vec::from_iter(concurrently(reads.collect()).await?.into_iter().flatten()))
        }
        "schemas" => schemas(layout),
        "files" => files(layout, version),
        "partitions" => partitions(layout, version),
        "tags" => tags(folder.tags.list().await?),
        "consumers" => table(
            folder.consumers.list().await?,
            &[("consumer_id", Text, &|it| text(&it.name)), ("next_snapshot_id", BigInt, &|it| number(it.next.0))],
        ),
        "options" => {
            table(&layout.schema.options, &[("key", Text, &|it| text(it.0)), ("value", Text, &|it| text(it.1))])
        }
        _ => return Ok(None),
    };
    batch.map(Some)
}

fn snapshots(snapshots: Vec<Snapshot>) -> Result<RecordBatch> {
    table(
        snapshots,
        &[
            ("snapshot_id", BigInt, &|it| number(it.id.0)),
            ("schema_id", BigInt, &|it| number(it.schema_id.0)),
            ("commit_user", Text, &|it| text(&it.commit_user)),
            ("commit_identifier", BigInt, &|it| number(it.commit_identifier)),
            ("commit_kind", Text, &|it| text(it.commit_kind.name())),
            ("commit_time", TimestampTz, &|it| time(it.time_millis)),
            ("base_manifest_list", Text, &|it| text(&it.base_manifest_list)),
            ("delta_manifest_list", Text, &|it| text(&it.delta_manifest_list)),
            ("changelog_manifest_list", Text, &|it| it.changelog_manifest_list.as_ref().map_or(Datum::Null, text)),
            ("total_record_count", BigInt, &|it| number(it.total_record_count)),
            ("delta_record_count", BigInt, &|it| number(it.delta_record_count)),
            ("changelog_record_count", BigInt, &|it| number(it.changelog_record_count)),
            ("watermark", BigInt, &|it| number(it.other.get("watermark").and_then(|it| it.as_i64()))),
        ],
    )
}

fn schemas(layout: &Layout) -> Result<RecordBatch> {
    table(
        layout.schemas(),
        &[
            ("schema_id", BigInt, &|it| number(it.id.0)),
            ("fields", Text, &|it| json(&it.fields)),
            ("partition_keys", Text, &|it| json(&it.partition_keys)),
            ("primary_keys", Text, &|it| json(&it.primary_keys)),
            ("options", Text, &|it| json(&it.options)),
            ("comment", Text, &|it| it.comment.as_ref().map_or(Datum::Null, text)),
            ("update_time", TimestampTz, &|it| time(it.time_millis)),
        ],
    )
}

fn files(layout: &Layout, version: &Version) -> Result<RecordBatch> {
    let key = |key: Option<Vec<Datum>>| {
        let parts =
            |key: Vec<Datum>| Vec::from_iter(key.iter().zip(layout.key_types()).map(|(it, kind)| text_of(it, kind)));
        key.filter(|_| layout.has_key()).map_or(Datum::Null, |key| text(format!("[{}]", parts(key).join(", "))))
    };
    table(
        version.tree.files(),
        &[
            ("partition", Text, &|it| partition(layout, it)),
            ("bucket", Int, &|it| number(i64::from(it.bucket.number))),
            ("file_path", Text, &|it| {
                layout.folder_of(it).map_or(Datum::Null, |folder| text(format!("{folder}/{}", it.name)))
            }),
            ("file_format", Text, &|it| it.name.rsplit('.').next().map_or(Datum::Null, text)),
            ("schema_id", BigInt, &|it| number(it.schema_id.0)),
            ("level", Int, &|it| number(i64::from(it.level.0))),
            ("record_count", BigInt, &|it| number(it.rows)),
            ("file_size_in_bytes", BigInt, &|it| number(it.size as i64)),
            ("min_key", Text, &|it| key(layout.key_range(it).ok().map(|range| range.0))),
            ("max_key", Text, &|it| key(layout.key_range(it).ok().map(|range| range.1))),
            ("null_value_counts", Text, &|it| {
                stats(layout, it, |index, _| it.value_stats.null_counts.get(index)?.map(|count| count.to_string()))
            }),
            ("min_value_stats", Text, &|it| stats(layout, it, |index, kind| bound(&it.value_stats.min, index, kind))),
            ("max_value_stats", Text, &|it| stats(layout, it, |index, kind| bound(&it.value_stats.max, index, kind))),
            ("min_sequence_number", BigInt, &|it| number(it.min_sequence.0)),
            ("max_sequence_number", BigInt, &|it| number(it.max_sequence.0)),
            ("creation_time", TimestampTz, &|it| time(it.created)),
            ("delete_row_count", BigInt, &|it| number(it.deletes)),
            ("masked_row_count", BigInt, &|it| number(it.masked_rows())),
            ("file_source", Text, &|it| text(if it.compacted { "COMPACT" } else { "APPEND" })),
        ],
    )
}

fn partitions(layout: &Layout, version: &Version) -> Result<RecordBatch> {
    table(
        version.tree.partitions(),
        &[
            ("partition", Text, &|it| partition(layout, it[0])),
            ("record_count", BigInt, &|it| number(it.iter().map(|file| file.rows).sum::<i64>())),
            ("file_size_in_bytes", BigInt, &|it| number(it.iter().map(|file| file.size as i64).sum::<i64>())),
            ("file_count", BigInt, &|it| number(it.len() as i64)),
            ("last_update_time", TimestampTz, &|it| it.iter().map(|file| file.created).max().map_or(Datum::Null, time)),
        ],
    )
}

fn tags(tags: Vec<Tag>) -> Result<RecordBatch> {
    table(
        tags,
        &[
            ("tag_name", Text, &|it| text(&it.name)),
            ("snapshot_id", BigInt, &|it| number(it.snapshot.id.0)),
            ("schema_id", BigInt, &|it| number(it.snapshot.schema_id.0)),
            ("commit_time", TimestampTz, &|it| time(it.snapshot.time_millis)),
            ("record_count", BigInt, &|it| number(it.snapshot.total_record_count)),
            ("create_time", TimestampTz, &|it| it.created.map_or(Datum::Null, time)),
            ("time_retained", Text, &|it| it.retained.map_or(Datum::Null, |it| text(humantime::format_duration(it)))),
        ],
    )
}

fn table<T>(rows: impl IntoIterator<Item = T>, columns: Columns<T>) -> Result<RecordBatch> {
    let rows = Vec::from_iter(rows);
    let arrays = columns.iter().map(|(name, data_type, value)| {
        let mut builder = ColumnBuilder::new(data_type, rows.len(), 0);
        rows.iter().try_for_each(|row| builder.push(&value(row)).map(drop))?;
        Ok::<_, Error>((name, builder.finish()?, true))
    });
    Ok(RecordBatch::try_from_iter_with_nullable(arrays.collect::<Result<Vec<_>>>()?)?)
}

/// Such as `{id=1, name=a}`, with what `value` finds at each column's place in the file's statistics.
fn stats(layout: &Layout, file: &DataFile, value: impl Fn(usize, &DataType) -> Option<String>) -> Value {
    let Some(stored) = layout.schemas().find(|schema| schema.id == file.schema_id) else { return Datum::Null };
    let named = stored.fields.iter().map(|field| {
        format!(
            "{}={}",
            field.name,
            file.stats_index(stored, field).and_then(|index| value(index, &field.data_type)).unwrap_or("null".into())
        )
    });
    text(format!("{{{}}}", Vec::from_iter(named).join(", ")))
}

fn bound(row: &[u8], index: usize, data_type: &DataType) -> Option<String> {
    binary_row::field(row, index, data_type).map(|value| text_of(&value, data_type))
}

fn partition(layout: &Layout, file: &Arc<DataFile>) -> Value {
    layout.partition_of(file).map_or(Datum::Null, |folders| text(folders.join("/")))
}

fn text(text: impl ToString) -> Value {
    Datum::text(text.to_string())
}

fn json(value: &impl Serialize) -> Value {
    serde_json::to_string(value).map_or(Datum::Null, Datum::text)
}

fn number(number: impl Into<Option<i64>>) -> Value {
    number.into().map_or(Datum::Null, Datum::Integer)
}

fn time(time: Millis) -> Value {
    Datum::Integer(time.0.saturating_mul(1000))
}
