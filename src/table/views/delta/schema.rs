//! Converts a table's columns to a Delta schema, and determines the table features that they need.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::actions::{FileFormat, Metadata, Protocol};
use super::names;
use crate::changelog::DataType;
use crate::table::Layout;
use crate::table::format::{Settings, TypeNode};
use crate::table::views::{VIEW_PROPERTY, highest_field_id};

/// The table's columns, as the `schemaString` of its metadata.
pub fn schema_string(layout: &Layout) -> String {
    let members = layout.schema.fields.iter().map(|field| (&field.name, &field.data_type, field.type_node()));
    struct_type(members.collect(), names::needs_column_mapping(&layout.schema)).to_string()
}

/// Returns a struct type. All of its fields are nullable, because NOT NULL would require a table feature and is of no
/// use in a read-only view.
fn struct_type(members: Vec<(&String, &DataType, TypeNode)>, is_mapped: bool) -> Value {
    let names = names::disambiguate(members.iter().map(|(name, ..)| *name));
    let fields = members.iter().zip(names).map(|((_, data_type, node), name)| {
        let metadata = match is_mapped {
            true => json!({"delta.columnMapping.id": node.id, "delta.columnMapping.physicalName": name}),
            false => json!({}),
        };
        json!({"name": name, "type": delta_type(data_type, node, is_mapped), "nullable": true, "metadata": metadata})
    });
    json!({"type": "struct", "fields": Vec::from_iter(fields)})
}

fn delta_type(data_type: &DataType, node: &TypeNode, is_mapped: bool) -> Value {
    let inner = node.children();
    let inner_type = |data_type, index: usize| inner.get(index).map(|node| delta_type(data_type, node, is_mapped));
    match data_type {
        DataType::Array(element) => {
            json!({"type": "array", "elementType": inner_type(element, 0), "containsNull": true})
        }
        DataType::Map(types) => {
            let [key, value] = [0, 1].map(|index| inner_type(&types[index], index));
            json!({"type": "map", "keyType": key, "valueType": value, "valueContainsNull": true})
        }
        DataType::Row(members) => {
            let members =
                members.iter().zip(node.children()).map(|(member, node)| (&member.name, &member.data_type, node));
            struct_type(members.collect(), is_mapped)
        }
        DataType::Decimal { precision, scale } => format!("decimal({precision},{scale})").into(),
        DataType::Boolean => "boolean".into(),
        DataType::TinyInt => "byte".into(),
        DataType::SmallInt => "short".into(),
        DataType::Int => "integer".into(),
        DataType::BigInt => "long".into(),
        DataType::Float => "float".into(),
        DataType::Double => "double".into(),
        DataType::Bytes => "binary".into(),
        DataType::Date => "date".into(),
        // A `CoarseTimestamp` has millisecond precision. A table with views stores such values in microseconds instead.
        DataType::Timestamp | DataType::CoarseTimestamp { zoned: false } => "timestamp_ntz".into(),
        DataType::TimestampTz | DataType::CoarseTimestamp { zoned: true } => "timestamp".into(),
        DataType::String | DataType::Time => "string".into(),
    }
}

fn has_timestamp_ntz(data_type: &DataType) -> bool {
    match data_type {
        DataType::Array(element) => has_timestamp_ntz(element),
        DataType::Map(parts) => parts.iter().any(has_timestamp_ntz),
        DataType::Row(members) => members.iter().any(|member| has_timestamp_ntz(&member.data_type)),
        other => *other == DataType::Timestamp,
    }
}

/// Returns the Delta metadata of the table. `VIEW_PROPERTY` marks it as inlet's own. `is_partitioned` is false if Delta
/// cannot represent the table's partitions, and the metadata then names no partition columns.
pub fn metadata(layout: &Layout, before: Option<&Metadata>, is_partitioned: bool) -> Metadata {
    let (schema, env) = (&layout.schema, &layout.folder.env);
    let mut configuration = Settings::from([(VIEW_PROPERTY.into(), "true".into())]);
    configuration
        .extend(layout.options.deletion_vectors.then(|| ("delta.enableDeletionVectors".into(), "true".into())));
    if names::needs_column_mapping(schema) {
        configuration.insert("delta.columnMapping.mode".into(), "id".into());
        configuration.insert("delta.columnMapping.maxColumnId".into(), highest_field_id(layout).to_string());
    }
    let names = names::column_names(schema);
    let partition_columns =
        layout.partitioning.columns.iter().filter(|_| is_partitioned).map(|column| names[*column].clone());
    Metadata {
        id: before.map_or_else(|| env.uuid().to_string(), |metadata| metadata.id.clone()),
        format: FileFormat { provider: "parquet".into(), options: Settings::new() },
        schema_string: schema_string(layout),
        partition_columns: partition_columns.collect(),
        created_time: before.map_or(Some(env.now()), |metadata| metadata.created_time),
        configuration,
    }
    .into_read_only()
}

/// Returns the protocol that the table needs. A feature is never removed, because earlier versions still need it.
/// `into_read_only` adds a writer feature that no engine supports, so that other engines refuse to write the table.
pub fn protocol(layout: &Layout, before: Option<&Protocol>) -> Protocol {
    let needs = [
        ("columnMapping", names::needs_column_mapping(&layout.schema)),
        ("deletionVectors", layout.options.deletion_vectors),
        ("timestampNtz", layout.schema.fields.iter().any(|field| has_timestamp_ntz(&field.data_type))),
    ];
    let had = BTreeSet::from_iter(
        before.iter().flat_map(|protocol| protocol.reader_features.iter().flatten()).map(String::as_str),
    );
    let features = needs.into_iter().filter(|(name, is_needed)| *is_needed || had.contains(name));
    let features = Some(Vec::from_iter(features.map(|(name, _)| name.to_owned()))).filter(|names| !names.is_empty());
    // Delta lists features by name from reader version 3 and writer version 7 on.
    let (min_reader_version, min_writer_version) = if features.is_some() { (3, 7) } else { (1, 2) };
    Protocol { min_reader_version, min_writer_version, reader_features: features.clone(), writer_features: features }
        .into_read_only()
}
