//! `inlet table`, and the list of tables that a finished run shows.

use std::collections::BTreeMap;
use std::sync::Arc;

use indicatif::HumanBytes;

use super::lake::Lake;
use super::output::{aligned, print};
use crate::changelog::TableId;
use crate::error::{Error, Result, closest};
use crate::host::Host;
use crate::sinks::TableState;
use crate::storage::{Folder, concurrently};
use crate::table::format::DataFile;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List a warehouse's tables
    List { warehouse: String },
    /// Show a table's columns, key, options and files
    Describe {
        warehouse: String,
        #[arg(value_name = "DB.TABLE")]
        table: String,
    },
}

pub async fn execute(command: Command, host: &Host) -> Result<()> {
    let (Command::List { warehouse } | Command::Describe { warehouse, .. }) = &command;
    let lake = Lake::open(&Folder::open(warehouse)?, host).await?;
    let text = match &command {
        Command::List { .. } => list(&lake, lake.catalog.tables.keys()).await?,
        Command::Describe { table, .. } => describe(&lake, table).await?,
    };
    print(&text).map(drop)
}

/// Shows a pipeline's tables, and a query to try on them.
pub async fn summarize(warehouse: &Folder, pipeline: &str, host: &Host) -> Result<()> {
    let lake = Lake::open(warehouse, host).await?;
    let own = || {
        lake.owners
            .iter()
            .filter(|(_, (owner, state))| owner == pipeline && *state == TableState::Current)
            .map(|(id, _)| id)
    };
    let Some(first) = own().next() else { return print("no tables yet\n").map(drop) };
    let query = format!("SELECT * FROM {}.{} LIMIT 10", sql_name(&first.database), sql_name(&first.table));
    let program = std::env::args().next().unwrap_or("inlet".into());
    let command = [&program, "sql", &warehouse.to_string(), &query].map(shell_word).join(" ");
    print(&format!("{}\nTry: {command}\n", list(&lake, own()).await?)).map(drop)
}

fn sql_name(name: &str) -> String {
    let plain = name.starts_with(|c: char| c.is_ascii_lowercase())
        && name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '_'));
    if plain { name.to_owned() } else { sqlparser::ast::Ident::with_quote('"', name).to_string() }
}

fn shell_word(word: &str) -> String {
    let plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "/._-:".contains(c));
    if plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

fn totals<'a>(files: impl Iterator<Item = &'a Arc<DataFile>>) -> [String; 3] {
    let (count, rows, bytes) =
        files.fold((0, 0, 0), |(count, rows, bytes), file| (count + 1, rows + file.rows, bytes + file.size));
    [count.to_string(), rows.to_string(), HumanBytes(bytes).to_string()]
}

async fn list(lake: &Lake, ids: impl Iterator<Item = &TableId>) -> Result<String> {
    let row = async |id: &TableId| {
        let state = lake.owners.get(id).map(|(_, state)| *state);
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
    Ok(aligned(&["table", "state", "key", "files", "records", "size"], rows.into_iter().flatten().collect()))
}

async fn describe(lake: &Lake, name: &str) -> Result<String> {
    let names: BTreeMap<String, &TableId> = lake.catalog.tables.keys().map(|id| (id.to_string(), id)).collect();
    let unknown = || {
        let guess = closest(name, names.keys().map(String::as_str)).map(|name| format!("did you mean {name}?"));
        Error::setup(format!("there is no table {name}"))
            .help(guess.unwrap_or("`inlet table list` shows the tables".into()))
    };
    let (layout, version) = lake.catalog.open(names.get(name).ok_or_else(unknown)?).await?.ok_or_else(unknown)?;
    let schema = &layout.schema;
    let snapshot = version.snapshot.as_ref().map(|it| format!("{}, at {}", it.id, it.time_millis.rfc3339()));
    let columns = schema.fields.iter().map(|field| {
        vec![field.name.clone(), format!("{}{}", field.data_type, if field.nullable { "" } else { " NOT NULL" })]
    });
    let mut levels: BTreeMap<_, Vec<_>> = BTreeMap::new();
    version.tree.files().for_each(|file| levels.entry(file.level).or_default().push(file));
    let levels =
        levels.into_iter().map(|(level, files)| [&[level.to_string()][..], &totals(files.into_iter())].concat());
    let sections = [
        format!(
            "table        {name}\nlocation     {}\nprimary key  {}\nsnapshot     {}\n",
            layout.folder,
            if layout.has_key() { schema.primary_keys.join(", ") } else { "none".into() },
            snapshot.unwrap_or("none".into())
        ),
        aligned(&["column", "type"], columns.collect()),
        aligned(
            &["option", "value"],
            schema.options.iter().map(|(key, value)| vec![key.clone(), value.clone()]).collect(),
        ),
        aligned(&["level", "files", "records", "size"], levels.collect()),
    ];
    Ok(sections.join("\n"))
}
