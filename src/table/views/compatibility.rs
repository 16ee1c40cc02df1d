//! Decides which column types and data files can be read correctly through a table's Iceberg and Delta views.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::ViewFormat;
use crate::changelog::{Column, DataType};
use crate::table::Layout;
use crate::table::format::{DataFile, Schema};

/// Returns the type in which a table with views stores values of `data_type`. Iceberg and Delta both count time in
/// microseconds, so millisecond timestamps are widened. Delta has no time-of-day type, so a time becomes a string.
pub fn storable_type(data_type: &DataType) -> DataType {
    match data_type {
        DataType::Time => DataType::String,
        DataType::CoarseTimestamp { zoned: false } => DataType::Timestamp,
        DataType::CoarseTimestamp { zoned: true } => DataType::TimestampTz,
        DataType::Array(element) => DataType::Array(Box::new(storable_type(element))),
        DataType::Map(parts) => DataType::Map(Box::new(parts.each_ref().map(storable_type))),
        DataType::Row(members) => DataType::Row(
            members
                .iter()
                .map(|member| Column { data_type: storable_type(&member.data_type), ..member.clone() })
                .collect(),
        ),
        other => other.clone(),
    }
}

/// Whether these files must be rewritten before the table's views can be read correctly.
pub fn needs_rewrite<'a>(layout: &Layout, files: impl Iterator<Item = &'a Arc<DataFile>>) -> bool {
    layout.options.views.is_enabled() && misread_reason(&layout.options.views.formats, layout, files).is_some()
}

/// Returns the reason why the views cannot publish these files, or `None` if they can. Only another writer can leave a
/// table in such a state. The pipeline repairs the table when it next changes it.
pub fn unpublishable_reason<'a>(
    layout: &Layout,
    files: impl Iterator<Item = &'a Arc<DataFile>> + Clone,
) -> Option<String> {
    unpublishable_reason_in(&layout.options.views.formats, layout, files)
}

/// Like [`unpublishable_reason`], for views in these formats, whichever ones the layout asks for.
pub fn unpublishable_reason_in<'a>(
    formats: &[&ViewFormat],
    layout: &Layout,
    files: impl Iterator<Item = &'a Arc<DataFile>> + Clone,
) -> Option<String> {
    if let Some(field) = layout.schema.fields.iter().find(|field| storable_type(&field.data_type) != field.data_type) {
        return Some(format!("their formats have no type for the {} column {}", field.data_type, field.name));
    }
    let with_deletes = files.clone().find(|file| file.delete_rows.is_some_and(|count| count > 0));
    with_deletes.map(|file| format!("{} holds deletes", file.name)).or_else(|| misread_reason(formats, layout, files))
}

/// Returns the reason why a view's readers would misread some of these files, or `None` if they would not.
fn misread_reason<'a>(
    formats: &[&ViewFormat],
    layout: &Layout,
    files: impl Iterator<Item = &'a Arc<DataFile>>,
) -> Option<String> {
    let mut used = BTreeSet::new();
    for file in files {
        if !file.name.ends_with(".parquet") {
            return Some(format!("{} is no Parquet file", file.name));
        }
        used.insert(file.schema_id);
    }
    let mut older = layout.schemas().filter(|stored| stored.id != layout.schema.id && used.contains(&stored.id));
    let first_misread = |stored: &Arc<Schema>| {
        formats.iter().filter_map(|format| (format.first_misread_column)(&layout.schema, stored)).min()
    };
    let column = older.find_map(first_misread)?;
    Some(format!("some files are from before the column {} changed", layout.schema.fields[column].name))
}
