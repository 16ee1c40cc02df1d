//! System tables, such as `orders$snapshots`, which show a table's metadata under Paimon's column names.

use std::sync::Arc;

use arrow::array::RecordBatch;
use serde::Serialize;

use crate::changelog::DataType::{BigInt, Int, String as Text, TimestampTz};
use crate::changelog::{ColumnBuilder, DataType, Datum, value_to_text};
use crate::environment::Millis;
use crate::error::{Error, Result};
use crate::storage::concurrently;
use crate::table::format::{DataFile, Snapshot, SnapshotId, binary_row};
use crate::table::{Layout, Tag, Version};

type Value = Datum<'static>;
type Columns<'a, T> = &'a [(&'a str, DataType, &'a dyn Fn(&T) -> Value)];

/// Returns the rows of the system table with this name, or `None` if there is no such system table.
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
        "consumers" => build_batch(
            folder.consumers.list().await?,
            &[
                ("consumer_id", Text, &|consumer| text(&consumer.name)),
                ("next_snapshot_id", BigInt, &|consumer| number(consumer.next_snapshot.0)),
            ],
        ),
        "options" => build_batch(
            &layout.schema.options,
            &[("key", Text, &|(key, _)| text(key)), ("value", Text, &|(_, value)| text(value))],
        ),
        _ => return Ok(None),
    };
    batch.map(Some)
}

fn snapshots(snapshots: Vec<Snapshot>) -> Result<RecordBatch> {
    build_batch(
        snapshots,
        &[
            ("snapshot_id", BigInt, &|snapshot| number(snapshot.id.0)),
            ("schema_id", BigInt, &|snapshot| number(snapshot.schema_id.0)),
            ("commit_user", Text, &|snapshot| text(&snapshot.commit_user)),
            ("commit_identifier", BigInt, &|snapshot| number(snapshot.commit_identifier)),
            ("commit_kind", Text, &|snapshot| text(snapshot.commit_kind.name())),
            ("commit_time", TimestampTz, &|snapshot| time(snapshot.time_millis)),
            ("base_manifest_list", Text, &|snapshot| text(&snapshot.base_manifest_list)),
            ("delta_manifest_list", Text, &|snapshot| text(&snapshot.delta_manifest_list)),
            ("changelog_manifest_list", Text, &|snapshot| {
                snapshot.changelog_manifest_list.as_ref().map_or(Datum::Null, text)
            }),
            ("total_record_count", BigInt, &|snapshot| number(snapshot.total_record_count)),
            ("delta_record_count", BigInt, &|snapshot| number(snapshot.delta_record_count)),
            ("changelog_record_count", BigInt, &|snapshot| number(snapshot.changelog_record_count)),
            ("watermark", BigInt, &|snapshot| number(snapshot.other.get("watermark").and_then(|value| value.as_i64()))),
        ],
    )
}

fn schemas(layout: &Layout) -> Result<RecordBatch> {
    build_batch(
        layout.schemas(),
        &[
            ("schema_id", BigInt, &|schema| number(schema.id.0)),
            ("fields", Text, &|schema| json(&schema.fields)),
            ("partition_keys", Text, &|schema| json(&schema.partition_keys)),
            ("primary_keys", Text, &|schema| json(&schema.primary_keys)),
            ("options", Text, &|schema| json(&schema.options)),
            ("comment", Text, &|schema| schema.comment.as_ref().map_or(Datum::Null, text)),
            ("update_time", TimestampTz, &|schema| time(schema.time_millis)),
        ],
    )
}

fn files(layout: &Layout, version: &Version) -> Result<RecordBatch> {
    let key = |key: Option<Vec<Datum>>| {
        let parts = |key: Vec<Datum>| {
            Vec::from_iter(key.iter().zip(layout.key_types()).map(|(value, kind)| value_to_text(value, kind)))
        };
        key.filter(|_| layout.has_key()).map_or(Datum::Null, |key| text(format!("[{}]", parts(key).join(", "))))
    };
    build_batch(
        version.tree.files(),
        &[
            ("partition", Text, &|file| partition_path(layout, file)),
            ("bucket", Int, &|file| number(i64::from(file.bucket.number))),
            ("file_path", Text, &|file| {
                layout.folder_of(file).map_or(Datum::Null, |folder| text(format!("{folder}/{}", file.name)))
            }),
            ("file_format", Text, &|file| file.name.rsplit('.').next().map_or(Datum::Null, text)),
            ("schema_id", BigInt, &|file| number(file.schema_id.0)),
            ("level", Int, &|file| number(i64::from(file.level.0))),
            ("record_count", BigInt, &|file| number(file.rows)),
            ("file_size_in_bytes", BigInt, &|file| number(file.size as i64)),
            ("min_key", Text, &|file| key(layout.key_range(file).ok().map(|range| range.0))),
            ("max_key", Text, &|file| key(layout.key_range(file).ok().map(|range| range.1))),
            ("null_value_counts", Text, &|file| {
                format_stats(layout, file, |index, _| {
                    file.value_stats.null_counts.get(index)?.map(|count| count.to_string())
                })
            }),
            ("min_value_stats", Text, &|file| {
                format_stats(layout, file, |index, kind| format_bound(&file.value_stats.min, index, kind))
            }),
            ("max_value_stats", Text, &|file| {
                format_stats(layout, file, |index, kind| format_bound(&file.value_stats.max, index, kind))
            }),
            ("min_sequence_number", BigInt, &|file| number(file.min_sequence.0)),
            ("max_sequence_number", BigInt, &|file| number(file.max_sequence.0)),
            ("creation_time", TimestampTz, &|file| time(file.created)),
            ("delete_row_count", BigInt, &|file| number(file.delete_rows)),
            ("masked_row_count", BigInt, &|file| number(file.masked_rows())),
            ("file_source", Text, &|file| text(if file.is_compacted { "COMPACT" } else { "APPEND" })),
        ],
    )
}

fn partitions(layout: &Layout, version: &Version) -> Result<RecordBatch> {
    build_batch(
        version.tree.partitions(),
        &[
            ("partition", Text, &|files| partition_path(layout, files[0])),
            ("record_count", BigInt, &|files| number(files.iter().map(|file| file.rows).sum::<i64>())),
            ("file_size_in_bytes", BigInt, &|files| number(files.iter().map(|file| file.size as i64).sum::<i64>())),
            ("file_count", BigInt, &|files| number(files.len() as i64)),
            ("last_update_time", TimestampTz, &|files| {
                files.iter().map(|file| file.created).max().map_or(Datum::Null, time)
            }),
        ],
    )
}

fn tags(tags: Vec<Tag>) -> Result<RecordBatch> {
    build_batch(
        tags,
        &[
            ("tag_name", Text, &|tag| text(&tag.name)),
            ("snapshot_id", BigInt, &|tag| number(tag.snapshot.id.0)),
            ("schema_id", BigInt, &|tag| number(tag.snapshot.schema_id.0)),
            ("commit_time", TimestampTz, &|tag| time(tag.snapshot.time_millis)),
            ("record_count", BigInt, &|tag| number(tag.snapshot.total_record_count)),
            ("create_time", TimestampTz, &|tag| tag.created.map_or(Datum::Null, time)),
            ("time_retained", Text, &|tag| {
                tag.time_retained.map_or(Datum::Null, |duration| text(humantime::format_duration(duration)))
            }),
        ],
    )
}

fn build_batch<T>(rows: impl IntoIterator<Item = T>, columns: Columns<T>) -> Result<RecordBatch> {
    let rows = Vec::from_iter(rows);
    let arrays = columns.iter().map(|(name, data_type, value)| {
        let mut builder = ColumnBuilder::new(data_type, rows.len(), 0);
        rows.iter().try_for_each(|row| builder.push(&value(row)).map(drop))?;
        Ok::<_, Error>((name, builder.finish()?, true))
    });
    Ok(RecordBatch::try_from_iter_with_nullable(arrays.collect::<Result<Vec<_>>>()?)?)
}

/// Formats one statistic of a file, as in `{id=1, name=a}`. `value` is called with each column's index in the file's
/// statistics.
fn format_stats(layout: &Layout, file: &DataFile, value: impl Fn(usize, &DataType) -> Option<String>) -> Value {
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

fn format_bound(row: &[u8], index: usize, data_type: &DataType) -> Option<String> {
    binary_row::field(row, index, data_type).map(|value| value_to_text(&value, data_type))
}

fn partition_path(layout: &Layout, file: &Arc<DataFile>) -> Value {
    layout.partition_path(file).map_or(Datum::Null, |folders| text(folders.join("/")))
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
