//! Checks that a table's options are compatible with each other and with its columns. Java Paimon refuses most of the
//! same combinations.

use super::engine::{MergeEngine, column_position};
use super::format::bloom;
use super::format::partition_path::PartitionNaming;
use super::views::hudi;
use super::views::iceberg::MetadataLocation;
use super::{BucketMode, CATALOGS_FOLDER, ChangelogProducer, Layout};
use crate::changelog::DataType;

/// Fails with the message of the first rule that is broken. Each rule is a pair of "is broken" and a message.
fn check_rules<const N: usize>(rules: [(bool, &str); N]) -> Result<(), String> {
    rules.into_iter().find(|(broken, _)| *broken).map_or(Ok(()), |(_, rule)| Err(rule.into()))
}

pub fn check_readable(layout: &Layout) -> Result<(), String> {
    let field = |column: &usize| &layout.schema.fields[*column];
    if let Some(field) =
        layout.partitioning.columns.iter().map(field).find(|field| !PartitionNaming::supports(&field.data_type))
    {
        return Err(format!("a `partition` by the {} column {} is not implemented", field.data_type, field.name));
    }
    let sorted = layout.trimmed_key.iter().chain(&layout.bucket_key).copied().chain(layout.engine.ordering_columns());
    match sorted.map(|column| field(&column)).find(|field| field.data_type.is_nested()) {
        Some(field) => {
            Err(format!("the {} column {} cannot be a key or a sequence field", field.data_type, field.name))
        }
        None => check_rules([(
            layout.has_key() && layout.trimmed_key.is_empty(),
            "`partition` must leave a column of the key out",
        )]),
    }
}

pub fn check_writable(layout: &Layout) -> Result<(), String> {
    let (schema, options, database) = (&layout.schema, &layout.options, &layout.folder.id.database);
    options.read_only_reason.clone().map_or(Ok(()), Err)?;
    if let Some(field) =
        schema.fields.iter().find(|field| field.other.get("defaultValue").is_some_and(|value| !value.is_null()))
    {
        return Err(format!("the `defaultValue` of the column {} is not implemented", field.name));
    }
    for name in &options.bloom_columns {
        let data_type = &schema.fields[column_position(schema, "file-index.bloom-filter.columns", name)?].data_type;
        check_rules([(
            !bloom::supports(data_type),
            &format!("a bloom filter cannot index the {data_type} column {name}"),
        )])?;
    }
    if let Some(name) = &options.record_time_column {
        let data_type = &schema.fields[column_position(schema, "record-level.time-field", name)?].data_type;
        let is_time = data_type.is_timestamp() || matches!(data_type, DataType::Int | DataType::BigInt);
        check_rules([(
            !is_time,
            &format!("`record-level.time-field` needs an INT, BIGINT or TIMESTAMP, and {name} is {data_type}"),
        )])?;
    }
    check_rules([
        (
            options.views.iceberg_location == MetadataLocation::Catalog
                && (database.ends_with(".db") || database == "_inlet" || database == CATALOGS_FOLDER),
            "in Iceberg's catalog, the folder of this database would be one of Paimon's or inlet's",
        ),
        (options.write_only && hudi::is_enabled(layout), "a Hudi view needs compactions, which `write-only` turns off"),
        (!options.bucket_key.is_empty() && options.buckets < 1, "`bucket-key` needs a fixed number of buckets"),
        (
            options.partition_expiry.lifetime.is_some() && layout.partitioning.columns.is_empty(),
            "`partition.expiration-time` needs `partition`",
        ),
        (
            options.record_lifetime.is_some() && options.record_time_column.is_none(),
            "`record-level.expire-time` needs `record-level.time-field`",
        ),
    ])?;
    if layout.has_key() { check_primary_key_table(layout) } else { check_append_table(layout) }
}

fn check_append_table(layout: &Layout) -> Result<(), String> {
    let options = &layout.options;
    check_rules([
        (options.merging.engine != MergeEngine::Deduplicate, "`merge-engine` needs a primary key"),
        (!options.merging.sequence_columns.is_empty(), "`sequence.field` needs a primary key"),
        (options.record_lifetime.is_some(), "`record-level.expire-time` needs a primary key"),
        (layout.has_changelog(), "`changelog-producer` needs a primary key"),
    ])
}

fn check_primary_key_table(layout: &Layout) -> Result<(), String> {
    let (options, merging) = (&layout.options, &layout.options.merging);
    let first_row = merging.engine == MergeEngine::FirstRow;
    let is_cross_partition = layout.partitioning.columns.iter().any(|column| !layout.primary_key.contains(column));
    let removes_on_delete = merging.partial_update_removes_on_delete || !merging.removing_groups.is_empty();
    let has_aggregates =
        merging.default_function.is_some() || options.columns.values().any(|column| column.function.is_some());
    let counts_a_key = layout
        .schema
        .primary_keys
        .iter()
        .chain(&layout.schema.partition_keys)
        .any(|name| options.columns.get(name).is_some_and(|column| column.is_count));
    let full_compaction = options.changelog_producer == ChangelogProducer::FullCompaction;
    let reads_overwrites = layout.schema.options.get("streaming-read-overwrite").is_some_and(|value| value == "true");
    check_rules([
        (
            reads_overwrites && (full_compaction || options.changelog_producer == ChangelogProducer::Lookup),
            "`streaming-read-overwrite` rules out the changelog producers lookup and full-compaction",
        ),
        (
            layout.bucket_key.iter().any(|column| !layout.trimmed_key.contains(column)),
            "`bucket-key` must be part of the key, and no partition column",
        ),
        (
            is_cross_partition && layout.bucket_mode != BucketMode::CrossPartition,
            "a key that lacks a `partition` column needs bucket=-1",
        ),
        (
            is_cross_partition && !merging.sequence_columns.is_empty(),
            "`sequence.field` needs a key that has all partition columns",
        ),
        (
            is_cross_partition && merging.ignores_deletes && merging.engine == MergeEngine::Deduplicate,
            "`ignore-delete` would keep rows that move to another partition",
        ),
        (counts_a_key, "`count` cannot take a column of the key or of `partition`"),
        (
            has_aggregates && !merging.engine.combines_versions(),
            "an `aggregate-function` needs merge-engine=aggregation or partial-update",
        ),
        (
            !merging.sequence_groups.is_empty() && merging.engine != MergeEngine::PartialUpdate,
            "a `sequence-group` needs merge-engine=partial-update",
        ),
        (
            removes_on_delete && merging.ignores_deletes,
            "`ignore-delete` contradicts `partial-update.remove-record-on-…`",
        ),
        (
            merging.partial_update_removes_on_delete && !merging.sequence_groups.is_empty(),
            "with a `sequence-group`, use `partial-update.remove-record-on-sequence-group`",
        ),
        (first_row && !merging.sequence_columns.is_empty(), "first-row takes no `sequence.field`"),
        (first_row && options.deletion_vectors, "first-row needs no `deletion-vectors.enabled`"),
        (
            first_row && !matches!(options.changelog_producer, ChangelogProducer::None | ChangelogProducer::Lookup),
            "first-row takes only the `changelog-producer` lookup",
        ),
        (
            full_compaction && options.needs_lookup(),
            "the `changelog-producer` full-compaction rules out `deletion-vectors.enabled` and `force-lookup`",
        ),
        (
            options.changelog_producer == ChangelogProducer::Lookup && options.full_compaction_commits().is_some(),
            "the `changelog-producer` lookup rules out `full-compaction.delta-commits`",
        ),
    ])
}
