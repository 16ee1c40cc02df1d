//! The command `inlet sql`, which runs one query on a warehouse and prints the result.

use arrow::array::{Array, AsArray, RecordBatch, StructArray};
use arrow::datatypes::DataType;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use futures::TryStreamExt;

use super::lake::Lake;
use super::output::{TableFormatter, print};
use crate::environment::{Environment, Millis};
use crate::error::Result;
use crate::query::{self, Catalog, MemoryBudget};
use crate::storage::Folder;
use crate::table::SnapshotSelector;
use crate::table::format::SnapshotId;
use crate::units::{MIB, parse_memory_budget, parse_time};

/// The table format lines up about this many bytes of rows at a time.
const TABLE_PART_BYTES: usize = 2 * MIB;
const MAX_COLUMN_WIDTH: usize = 200;
/// The text of a row takes several times as much memory as its values, so a batch is rendered in slices.
const CELLS_PER_SLICE: usize = 16 * 1024;

#[derive(clap::Args)]
pub struct Arguments {
    warehouse: String,
    /// One query. Tables are named db.table
    query: String,
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
    /// The memory budget of the whole process. Larger sorts, groupings and joins spill to TMPDIR
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = parse_memory_budget)]
    memory: usize,
    #[command(flatten)]
    selector: SnapshotFlags,
}

/// A past state of a table.
#[derive(clap::Args)]
#[group(multiple = false)]
pub struct SnapshotFlags {
    /// The snapshot of this number
    #[arg(long, value_name = "ID")]
    snapshot: Option<i64>,
    /// The snapshot that has this tag
    #[arg(long, value_name = "NAME")]
    tag: Option<String>,
    /// The newest snapshot at this time, which is UTC unless it has an offset
    #[arg(long, visible_alias = "timestamp", value_name = "TIME", value_parser = parse_time)]
    at: Option<Millis>,
}

impl SnapshotFlags {
    /// Returns the snapshot that `--snapshot`, `--tag` or `--at` selects, or `None` if none of these flags is given.
    pub fn selector(self) -> Option<SnapshotSelector> {
        self.snapshot
            .map(|id| SnapshotSelector::Snapshot(SnapshotId(id)))
            .or(self.tag.map(SnapshotSelector::Tag))
            .or(self.at.map(SnapshotSelector::Time))
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Table,
    Csv,
    /// One JSON object for each row
    Jsonl,
}

pub async fn execute(arguments: Arguments, env: &Environment) -> Result<()> {
    crate::allocator::tune_for_budget(arguments.memory);
    let lake = Lake::open(&Folder::open(&arguments.warehouse)?, env).await?;
    let catalog = Catalog { as_of: arguments.selector.selector(), ..lake.query_catalog() };
    match print_result(catalog.clone(), &arguments.query, arguments.format, MemoryBudget(arguments.memory)).await {
        Ok(()) => Ok(()),
        Err(error) => Err(query::explain_expiry(&catalog, &error).await.unwrap_or(error)),
    }
}

async fn print_result(catalog: Catalog, sql: &str, format: Format, budget: MemoryBudget) -> Result<()> {
    let mut batches = query::execute(catalog, sql, budget).await?;
    let schema = batches.schema();
    let names: Vec<&str> = schema.fields().iter().map(|field| field.name().as_str()).collect();
    let mut table = TableFormatter::new(&names, MAX_COLUMN_WIDTH);
    let (mut table_rows, mut table_bytes, mut text) = (Vec::new(), 0, String::new());
    if format == Format::Csv {
        text = csv_line(names.iter().map(|name| Some(name.to_string())));
    }
    let slice_rows = CELLS_PER_SLICE.div_ceil(names.len().max(1));
    while let Some(batch) = batches.try_next().await.map_err(query::from_datafusion_error)? {
        for start in (0..batch.num_rows()).step_by(slice_rows) {
            let slice = batch.slice(start, slice_rows.min(batch.num_rows() - start));
            for row in cells(&slice, if format == Format::Jsonl { json_cells } else { plain_cells })? {
                match format {
                    Format::Table => {
                        let row = Vec::from_iter(row.into_iter().map(|cell| cell.unwrap_or("NULL".into())));
                        table_bytes += row.iter().map(|cell| size_of::<String>() + cell.len()).sum::<usize>();
                        table_rows.push(row);
                    }
                    Format::Csv => text += &csv_line(row),
                    Format::Jsonl => text += &(json_object(names.iter().zip(row)) + "\n"),
                }
            }
            if table_bytes >= TABLE_PART_BYTES {
                text = table.format(&std::mem::take(&mut table_rows));
                table_bytes = 0;
            }
            // `print` returns false once the reader of stdout has closed the pipe.
            if !print(&std::mem::take(&mut text))? {
                return Ok(());
            }
        }
    }
    print(&if format == Format::Table { table.format(&table_rows) } else { text }).map(drop)
}

/// The text of each value of an array, or `None` for NULL.
type RenderedColumn = Vec<Option<String>>;

fn cells(batch: &RecordBatch, render: fn(&dyn Array) -> Result<RenderedColumn>) -> Result<Vec<Vec<Option<String>>>> {
    let mut columns = batch.columns().iter().map(|array| render(array)).collect::<Result<Vec<_>>>()?;
    Ok((0..batch.num_rows()).map(|row| columns.iter_mut().map(|column| column[row].take()).collect()).collect())
}

/// Renders each value as text for the table and CSV formats. Lists, maps and structs are rendered as JSON.
fn plain_cells(array: &dyn Array) -> Result<RenderedColumn> {
    if matches!(array.data_type(), DataType::List(_) | DataType::Map(..) | DataType::Struct(_)) {
        return json_cells(array);
    }
    let (formatter, nulls) = (ArrayFormatter::try_new(array, &FormatOptions::default())?, array.logical_nulls());
    let present = |row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
    Ok((0..array.len()).map(|row| present(row).then(|| formatter.value(row).to_string())).collect())
}

/// Renders each value as JSON. Numbers keep all their digits. NaN and the infinities, which JSON lacks, become strings.
fn json_cells(array: &dyn Array) -> Result<RenderedColumn> {
    if let Some(lists) = array.as_list_opt::<i32>() {
        let items = |list: arrow::array::ArrayRef| {
            let items: Vec<String> = json_cells(&list)?.into_iter().map(|item| item.unwrap_or("null".into())).collect();
            Ok(format!("[{}]", items.join(",")))
        };
        return lists.iter().map(|list| list.map(items).transpose()).collect();
    }
    if let Some(maps) = array.as_map_opt() {
        let members = |entries: StructArray| {
            Ok(json_object(plain_cells(entries.column(0))?.into_iter().flatten().zip(json_cells(entries.column(1))?)))
        };
        return maps.iter().map(|entries| entries.map(members).transpose()).collect();
    }
    if let Some(rows) = array.as_struct_opt() {
        let mut members = rows.columns().iter().map(|member| json_cells(member)).collect::<Result<Vec<_>>>()?;
        let mut row = |row: usize| {
            json_object(rows.column_names().into_iter().zip(members.iter_mut().map(|member| member[row].take())))
        };
        return Ok((0..rows.len()).map(|index| rows.is_valid(index).then(|| row(index))).collect());
    }
    let is_unquoted = array.data_type().is_numeric() || *array.data_type() == DataType::Boolean;
    let render = |text: String| match text.as_str() {
        "inf" | "-inf" if is_unquoted => json_string(&text.replace("inf", "Infinity")),
        _ if is_unquoted && text != "NaN" => text,
        _ => json_string(&text),
    };
    Ok(plain_cells(array)?.into_iter().map(|cell| cell.map(render)).collect())
}

fn json_object(members: impl Iterator<Item = (impl AsRef<str>, Option<String>)>) -> String {
    let members =
        members.map(|(name, value)| format!("{}:{}", json_string(name.as_ref()), value.as_deref().unwrap_or("null")));
    format!("{{{}}}", Vec::from_iter(members).join(","))
}

fn json_string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// Formats one line of CSV. NULL is written as an empty field, and an empty string is written as `""`.
fn csv_line(cells: impl IntoIterator<Item = Option<String>>) -> String {
    let field = |cell: Option<String>| match cell {
        Some(text) if text.is_empty() || text.contains([',', '"', '\n', '\r']) => {
            format!("\"{}\"", text.replace('"', "\"\""))
        }
        other => other.unwrap_or_default(),
    };
    Vec::from_iter(cells.into_iter().map(field)).join(",") + "\n"
}
