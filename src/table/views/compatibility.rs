//! Says which column types and which files the readers of the views get right.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::changelog::{Column, DataType};
use crate::table::Layout;
use crate::table::format::{DataFile, Schema};

/// The type in which a table with views stores these values. Both formats count time in microseconds, and Delta has no
/// time of day.
pub fn storable(data_type: &DataType) -> DataType {
    match data_type {
        DataType::Time => DataType::String,
        DataType::CoarseTimestamp { zoned: false } => DataType::Timestamp,
        DataType::CoarseTimestamp { zoned: true } => DataType::TimestampTz,
        DataType::Array(element) => DataType::Array(Box::new(storable(element))),
        DataType::Map(parts) => DataType::Map(Box::new(parts.each_ref().map(storable))),
        DataType::Row(members) => DataType::Row(
            members.iter().map(|member| Column { data_type: storable(&member.data_type), ..member.clone() }).collect(),
        ),
        other => other.clone(),
    }
}

/// Whether the table's views need these files written anew.
pub fn needs_rewrite<'a>(layout: &Layout, files: impl Iterator<Item = &'a Arc<DataFile>>) -> bool {
    layout.options.views.is_on() && unreadable_files(layout, files).is_some()
}

/// Why these files cannot be published, if there is a reason. Only other writers bring that about, and the pipeline's
/// next change to the table repairs it.
pub fn obstacle<'a>(layout: &Layout, files: impl Iterator<Item = &'a Arc<DataFile>> + Clone) -> Option<String> {
    if let Some(field) = layout.schema.fields.iter().find(|field| storable(&field.data_type) != field.data_type) {
        return Some(format!("they have no type for the {} column {}", field.data_type, field.name));
    }
    let with_deletes = files.clone().find(|file| file.deletes.is_some_and(|count| count > 0));
    with_deletes.map(|file| format!("{} holds deletes", file.name)).or_else(|| unreadable_files(layout, files))
}

/// Why the readers of a view would misread some of these files, if they would.
fn unreadable_files<'a>(layout: &Layout, files: impl Iterator<Item = &'a Arc<DataFile>>) -> Option<String> {
    let mut used = BTreeSet::new();
    for file in files {
        if !file.name.ends_with(".parquet") {
            return Some(format!("{} is no Parquet file", file.name));
        }
        used.insert(file.schema_id);
    }
    let mut older = layout.schemas().filter(|stored| stored.id != layout.schema.id && used.contains(&stored.id));
    let first_misread = |stored: &Arc<Schema>| {
        let formats = layout.options.views.formats.iter();
        formats.filter_map(|format| (format.first_misread_column)(&layout.schema, stored)).min()
    };
    let column = older.find_map(first_misread)?;
    Some(format!("some files are from before the column {} changed", layout.schema.fields[column].name))
}
