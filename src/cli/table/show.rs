//! `inlet table list` and `describe`, and the list of tables that a finished run shows.

use std::collections::BTreeMap;
use std::sync::Arc;

use indicatif::HumanBytes;

use crate::changelog::TableId;
use crate::cli::lake::Lake;
use crate::cli::output::{format_table, print};
use crate::connector::TableState;
use crate::environment::Environment;
use crate::error::{Result, shell_quote};
use crate::storage::{Folder, concurrently};
use crate::table::format::DataFile;

/// Shows a pipeline's tables, and a query to try on them.
pub async fn summarize(warehouse: &Folder, pipeline: &str, env: &Environment) -> Result<()> {
    let lake = Lake::open(warehouse, env).await?;
    let own = || {
        lake.owners
            .iter()
            .filter(|(_, (owner, state))| owner == pipeline && *state == TableState::Current)
            .map(|(id, _)| id)
    };
    let Some(first) = own().next() else { return print("no tables yet\n").map(drop) };
    let query = format!("SELECT * FROM {}.{} LIMIT 10", sql_name(&first.database), sql_name(&first.table));
    let program = std::env::args().next().unwrap_or("inlet".into());
    let command = [&program, "sql", &warehouse.to_string(), &query].map(shell_quote).join(" ");
    print(&format!("{}\nTry: {command}\n", list(&lake, own()).await?)).map(drop)
}

fn sql_name(name: &str) -> String {
    let plain = name.starts_with(|c: char| c.is_ascii_lowercase())
        && name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '_'));
    if plain { name.to_owned() } else { sqlparser::ast::Ident::with_quote('"', name).to_string() }
}

fn totals<'a>(files: impl Iterator<Item = &'a Arc<DataFile>>) -> [String; 3] {
    let (count, rows, bytes) =
        files.fold((0, 0, 0), |(count, rows, bytes), file| (count + 1, rows + file.rows, bytes + file.size));
    [count.to_string(), rows.to_string(), HumanBytes(bytes).to_string()]
}

pub async fn list(lake: &Lake, ids: impl Iterator<Item = &TableId>) -> Result<String> {
    let row = async |id: &TableId| {
        let state = lake.state(id);
        let mut row = vec![id.to_string(), state.map_or("", TableState::name).to_owned()];
        match lake.catalog.open(id).await {
            _ if state == Some(TableState::Dropped) => return Ok(None),
            Ok(None) => return Ok(None),
            Ok(Some((layout, version))) => {
                row.extend([layout.schema.primary_keys.join(", ")].into_iter().chain(totals(version.tree.files())))
            }
            Err(_) if state == Some(TableState::Copying) => {}
            Err(error) => tracing::warn!("{error}"),
        }
        row.resize(6, String::new());
        Ok(Some(row))
    };
    let rows = concurrently(ids.map(row).collect()).await?;
    Ok(format_table(&["table", "state", "key", "files", "records", "size"], rows.into_iter().flatten().collect()))
}

pub async fn describe(lake: &Lake, name: &str) -> Result<String> {
    let (layout, version) = lake.catalog.open(lake.find(name)?).await?.ok_or_else(|| lake.unknown_table_error(name))?;
    let schema = &layout.schema;
    let snapshot =
        version.snapshot.as_ref().map(|snapshot| format!("{}, at {}", snapshot.id, snapshot.time_millis.rfc3339()));
    let columns = schema.fields.iter().map(|field| {
        vec![field.name.clone(), format!("{}{}", field.data_type, if field.is_nullable() { "" } else { " NOT NULL" })]
    });
    let mut levels: BTreeMap<_, Vec<_>> = BTreeMap::new();
    version.tree.files().for_each(|file| levels.entry(file.level).or_default().push(file));
    let levels =
        levels.into_iter().map(|(level, files)| [&[level.to_string()][..], &totals(files.into_iter())].concat());
    let sections = [
        format!(
            "table        {name}\nlocation     {}\nprimary key  {}\npartition    {}\nsnapshot     {}\n",
            layout.folder,
            if layout.has_key() { schema.primary_keys.join(", ") } else { "none".into() },
            if schema.partition_keys.is_empty() { "none".into() } else { schema.partition_keys.join(", ") },
            snapshot.unwrap_or("none".into())
        ),
        format_table(&["column", "type"], columns.collect()),
        format_table(
            &["option", "value"],
            schema.options.iter().map(|(key, value)| vec![key.clone(), value.clone()]).collect(),
        ),
        format_table(&["level", "files", "records", "size"], levels.collect()),
    ];
    Ok(sections.join("\n"))
}
