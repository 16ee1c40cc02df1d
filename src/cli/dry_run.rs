//! `--dry-run`: where each table would go, and with which columns.

use super::output::print;
use crate::environment::Environment;
use crate::error::Result;
use crate::pipeline::Definition;
use crate::routing::{PlannedTable, plan};

pub async fn execute(definition: &Definition, env: &Environment) -> Result<()> {
    definition.source.check().await?;
    let text = match definition.source.list_tables().await? {
        Some(tables) if tables.is_empty() => "no table is selected\n".into(),
        Some(tables) => {
            Vec::from_iter(plan(&tables, &definition.rules, (true, None), &[], env).await?.iter().map(describe))
                .join("\n")
        }
        None => format!(
            "the file is valid; the tables of {} are known only once it is read\n",
            definition.source.describe()
        ),
    };
    print(&text).map(drop)
}

fn describe(PlannedTable { id, sources, schema, partition }: &PlannedTable) -> String {
    let width = schema.columns.iter().map(|column| column.name.chars().count()).max().unwrap_or(0);
    let columns = schema.columns.iter().map(|column| format!("  {:width$}  {}\n", column.name, column.declared_type()));
    let lists = [("primary key", &schema.key_names()), ("partitioned by", partition)];
    let lists = lists
        .iter()
        .filter(|(_, names)| !names.is_empty())
        .map(|(what, names)| format!("  {what} ({})\n", names.join(", ")));
    sources.iter().map(|source| format!("{source} -> {id}\n")).chain(columns).chain(lists).collect()
}
