//! `inlet check` reports whether a pipeline's source and warehouse are ready for a run, with a remedy for each problem.

mod report;

use super::definition::PipelineArguments;
use super::output::print;
use super::run::Flags;
use crate::changelog::TableId;
use crate::connector::Findings;
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::pipeline::{Definition, find_ownership_problems, orphans, run_preflight_checks};
use crate::routing::plan;
use crate::storage::Folder;
use crate::table::list_tables;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    pipeline: PipelineArguments,
    /// Only these tables: comma-separated globs, such as orders,audit_* or sales.*
    #[arg(long, value_name = "GLOBS")]
    tables: Vec<String>,
    /// Not these tables
    #[arg(long, value_name = "GLOBS")]
    exclude: Vec<String>,
    /// Also check this outside catalog
    #[arg(long = "catalog", value_name = "[FORMAT=]URL")]
    catalogs: Vec<String>,
    /// Check for a run that is given --take-over
    #[arg(long)]
    take_over: bool,
    /// Check for a run that is given --accept-new-server
    #[arg(long)]
    accept_new_server: bool,
    /// Print all remedies as one SQL script, for an administrator to run with psql or mysql
    #[arg(long)]
    script: bool,
}

pub async fn execute(arguments: Arguments, env: &Environment) -> Result<()> {
    let Arguments { pipeline, tables, exclude, catalogs, take_over, accept_new_server, script } = arguments;
    let mut flags = Flags::default();
    (flags.tables, flags.exclude, flags.take_over) = (tables, exclude, take_over);
    (flags.catalogs, flags.accept_new_server) = (catalogs, accept_new_server);
    let (definition, mut findings) = (pipeline.definition(Some("."), flags)?, Findings::default());
    let (warehouse, has_warehouse) = (definition.open_warehouse()?, pipeline.is_file() || pipeline.warehouse.is_some());
    if let Err(error) = examine_source(&definition, (&warehouse, has_warehouse), &mut findings, env).await {
        findings.problem(error);
    }
    if has_warehouse {
        let outcome = warehouse.check_conditional_writes(&format!("_inlet-probe-{}", env.uuid())).await;
        findings.record_check(format!("{warehouse} can be written, and honours conditional writes"), outcome);
    }
    let catalogs = definition.sink.warehouse().map(|lake| lake.outside_catalogs());
    if let Some(catalogs) = catalogs.filter(|catalogs| catalogs.are_named()) {
        // Without the warehouse, the entries of its own tables would look like those of another one.
        let tables = if has_warehouse { lake_tables(&definition, &warehouse, env).await } else { Vec::new() };
        catalogs.check(&warehouse, &tables, definition.take_over, env, &mut findings).await;
    }
    let groups = report::group(&findings);
    print(&match script {
        true => report::format_script(&groups, &definition.source.describe(), findings.encoding_statement),
        false => report::format_report(&groups),
    })?;
    let help = if script {
        "apply the remedies in the script, and check again"
    } else if findings.all.iter().any(|finding| !finding.statements.is_empty()) {
        "apply the remedies above, and check again; --script prints them as one SQL script"
    } else {
        "apply the remedies above, and check again"
    };
    match groups.iter().filter(|group| group.first.is_problem()).count() {
        0 if script => Ok(()),
        0 => print("ready\n").map(drop),
        1 => Err(Error::setup("not ready: 1 problem").help(help)),
        count => Err(Error::setup(format!("not ready: {count} problems")).help(help)),
    }
}

/// The tables that a run would write, or else those that the warehouse has. An error is ignored, because the other checks
/// have reported it.
async fn lake_tables(definition: &Definition, warehouse: &Folder, env: &Environment) -> Vec<TableId> {
    if let Ok(Some(tables)) = definition.source.list_tables().await
        && let Ok(planned) = plan(&tables, &definition.rules, (false, None), &[], env).await
    {
        return planned.into_iter().map(|table| table.id).collect();
    }
    list_tables(warehouse).await.unwrap_or_default()
}

async fn examine_source(
    definition: &Definition,
    (warehouse, has_warehouse): (&Folder, bool),
    findings: &mut Findings,
    env: &Environment,
) -> Result<()> {
    definition.source.run_all_checks(findings).await?;
    // An orphan is a replication slot or a publication whose pipeline was not found. Orphans are reported even if the
    // source has a problem, because they use up the server's slots and so may be its cause.
    for (cause, remedy) in
        orphans::find(definition, warehouse).await?.iter().filter_map(|orphan| orphan.advice(definition, warehouse))
    {
        findings.warn(cause, remedy);
    }
    if findings.has_problem() {
        return Ok(());
    }
    let admission = run_preflight_checks(definition, has_warehouse.then_some(warehouse), env).await?;
    if let Some(original) = admission.copied_from {
        findings.warn(
            format!("{warehouse} is a copy of {original}, so it would go on as a pipeline of its own"),
            "if it replaces that warehouse, run once with --take-over",
        );
    }
    if admission.has_validated_rules {
        findings.pass("the transforms, checks and routes fit the tables");
    }
    if has_warehouse { find_ownership_problems(definition, warehouse, env, findings).await } else { Ok(()) }
}
