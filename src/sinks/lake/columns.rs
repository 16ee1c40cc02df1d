//! Maps the source's columns to those of the lake table, where the two differ.
//!
//! The columns can differ in two ways. First, an aggregate function, an Iceberg or Delta view of the table, or the
//! option `inlet.type.<column>` can require another type. Second, when messages are written to a table that another
//! writer has created, the table keeps its own columns, with their order and their types.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Int64Array, new_null_array};

use super::options::is_adopted;
use crate::changelog::{
    Alteration, ChangeBatch, Column, ColumnOrigin, DataType, Datum, TableId, TableSchema, UnchangedValue,
    constant_array, convert,
};
use crate::error::{Error, Result};
use crate::table::format::Schema;
use crate::table::views::storable_type;
use crate::table::{AggregateFunction, Layout, Options};

pub struct ColumnMapper<'a> {
    pub id: &'a TableId,
    /// The table's current layout, if it has a schema.
    pub layout: Option<&'a Layout>,
    /// Whether the source is a database, whose tables can be copied again, and not a queue or a file of messages.
    pub source_can_copy_again: bool,
}

impl ColumnMapper<'_> {
    /// Returns the table's schema if its columns take precedence over the source's. They do if another writer has
    /// created the table, unless the source is a database.
    fn overriding_schema(&self) -> Option<&Schema> {
        self.layout
            .map(|layout| layout.schema.as_ref())
            .filter(|schema| is_adopted(schema) && !self.source_can_copy_again)
    }

    /// Returns the columns and the key that the table gets for this source schema, before options change any type.
    pub fn with_table_columns(&self, source: &Alteration) -> Result<Alteration> {
        let Some(existing) = self.overriding_schema() else { return Ok(source.clone()) };
        let (mut schema, source_key) = (existing.table_schema(), source.schema.key_names());
        let same_key = source_key.len() == existing.primary_keys.len()
            && source_key.iter().all(|name| existing.primary_keys.contains(name));
        if !source_key.is_empty() && !same_key {
            let (id, table_key) = (self.id, existing.primary_keys.join(","));
            return Err(Error::data(format!(
                "the key of {id} is ({}), not ({})",
                existing.primary_keys.join(", "),
                source_key.join(", ")
            ))
            .help(format!("name it with --primary-key {id}:{table_key}")));
        }
        schema
            .columns
            .extend(source.schema.columns.iter().filter(|column| existing.field(&column.name).is_none()).cloned());
        Ok(Alteration {
            origins: ColumnOrigin::by_name(&schema, |name| existing.field(name).is_some()),
            schema: Arc::new(schema),
        })
    }

    /// Gives each column the type that the options require, and converts the column's default to that type.
    pub fn with_required_types(&self, mut alteration: Alteration, options: &Options) -> Result<Alteration> {
        let mut schema = TableSchema::clone(&alteration.schema);
        for (index, (column, origin)) in schema.columns.iter_mut().zip(&mut alteration.origins).enumerate() {
            let stored = self.layout.and_then(|layout| layout.schema.field(&column.name));
            let is_key = alteration.schema.key.contains(&index);
            let required = required_type(column, stored.map(|field| &field.data_type), is_key, options);
            // If a column has only had NULLs so far, a message source reports it as new once it learns the column's
            // type. The table may already have that column.
            let is_new = *origin == ColumnOrigin::Value(Datum::Null) && !self.source_can_copy_again;
            if required.is_some() && stored.is_some() && is_new {
                *origin = ColumnOrigin::Column(column.name.clone());
            }
            let required = required.unwrap_or(column.data_type.clone());
            let source_type = std::mem::replace(
                &mut column.data_type,
                if options.views.is_enabled() { storable_type(&required) } else { required },
            );
            if let ColumnOrigin::Value(value) = origin
                && source_type != column.data_type
            {
                let converted = convert(&constant_array(value, &source_type, 1)?, &source_type, &column.data_type);
                let name_column =
                    |error: Error| error.with_context(format!("the default of {}.{}", self.id, column.name));
                *value = Datum::at_nested(&converted.map_err(name_column)?, 0).into_owned();
            }
        }
        Ok(Alteration { schema: Arc::new(schema), ..alteration })
    }

    /// Converts a batch from the `source` schema to the table's columns and types. Fails if a row lacks a key value.
    pub fn conform(&self, mut batch: ChangeBatch, source: Option<&TableSchema>) -> Result<ChangeBatch> {
        let id = self.id;
        let layout = self.layout.ok_or_else(|| Error::internal(format!("{id} got rows before its schema")))?;
        let fields = &layout.schema.fields;
        if let Some(source) = source.filter(|_| self.overriding_schema().is_some()) {
            batch = reorder_by_name(batch, source, layout);
        } else if batch.columns.len() != fields.len() {
            return Err(Error::diverged(id, format!("another writer has changed the columns of {id}")));
        }
        for (values, field) in batch.columns.iter_mut().zip(fields) {
            if layout.options.columns.get(&field.name).is_some_and(|options| options.is_count) {
                // The aggregate function `count` is stored as a sum, so each value becomes 1 and each NULL becomes 0.
                let ones = Int64Array::from_iter_values((0..values.len()).map(|row| values.is_valid(row).into()));
                *values = Arc::new(ones) as ArrayRef;
            }
            if *values.data_type() != field.data_type.to_arrow() {
                let from = DataType::from_arrow(values.data_type()).unwrap_or_else(|| field.data_type.clone());
                *values = convert(values, &from, &field.data_type).map_err(|error| {
                    error
                        .with_context(format!("{id}.{}", field.name))
                        .help(format!("give it another type with --set {id}:inlet.type.{}=TYPE", field.name))
                })?;
            }
        }
        // A NULL in the batch is not a missing key value if it stands for a value that an update left unchanged.
        let is_given = |row: usize, column: usize| {
            batch.columns[column].is_valid(row)
                || batch.unchanged_values.iter().any(|unchanged| (unchanged.row, unchanged.column) == (row, column))
        };
        match layout.primary_key.iter().find(|column| {
            batch.columns[**column].null_count() > 0 && !(0..batch.rows()).all(|row| is_given(row, **column))
        }) {
            Some(column) => Err(Error::data(format!(
                "a row has no value for `{}`, which is in the key of {id}",
                fields[*column].name
            ))
            .help(format!("name the key with --primary-key {id}:{}", layout.schema.primary_keys.join(",")))),
            None => Ok(batch),
        }
    }
}

/// Reorders the columns of a batch to those of `layout`. A column that the source lacks is all NULL.
fn reorder_by_name(batch: ChangeBatch, source: &TableSchema, layout: &Layout) -> ChangeBatch {
    let columns = layout.schema.fields.iter().map(|field| {
        match source.columns.iter().position(|column| column.name == field.name) {
            Some(index) => batch.columns[index].clone(),
            None => new_null_array(&field.data_type.to_arrow(), batch.rows()),
        }
    });
    let moved = |unchanged: &UnchangedValue| {
        Some(UnchangedValue { column: layout.schema.position(&source.columns[unchanged.column].name)?, ..*unchanged })
    };
    ChangeBatch {
        columns: columns.collect(),
        unchanged_values: batch.unchanged_values.iter().filter_map(moved).collect(),
        ..batch
    }
}

/// Returns the type that the options require for a column, if any. In messages without a schema, arrays, objects and
/// all-NULL columns arrive as text. So a text column may stand for any type that its aggregate function accepts.
fn required_type(column: &Column, stored: Option<&DataType>, is_key: bool, options: &Options) -> Option<DataType> {
    let (column_options, merging) = (options.columns.get(&column.name).cloned().unwrap_or_default(), &options.merging);
    let is_ordering = merging.sequence_columns.contains(&column.name)
        || merging.sequence_groups.iter().any(|[ordering, _]| ordering.contains(&column.name));
    let function = column_options.function.or(merging.default_function.filter(|_| !is_key && !is_ordering));
    let (source_type, usable_stored_type) = (
        &column.data_type,
        stored.filter(|data_type| function.is_some_and(|function| function.supports_type(data_type))).cloned(),
    );
    match (function, source_type) {
        _ if column_options.data_type.is_some() => column_options.data_type,
        _ if column_options.is_count => usable_stored_type.or(Some(DataType::BigInt)),
        (Some(function), _) if function.supports_type(source_type) => None,
        (Some(AggregateFunction::Sum | AggregateFunction::Product), DataType::String) => {
            usable_stored_type.or(Some(DataType::BigInt))
        }
        (Some(AggregateFunction::BoolAnd | AggregateFunction::BoolOr), DataType::String) => Some(DataType::Boolean),
        (Some(AggregateFunction::ListAgg), _) => Some(DataType::String),
        (Some(AggregateFunction::Collect), _) => Some(DataType::Array(Box::new(source_type.clone()))),
        (Some(AggregateFunction::MergeMap), DataType::String) => {
            Some(DataType::Map(Box::new([DataType::String, DataType::String])))
        }
        _ => None,
    }
}
