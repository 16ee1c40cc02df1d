//! `inlet check` reports whether a pipeline's source and warehouse are ready for a run, with a remedy for each problem.

use super::definition::PipelineArguments;
use super::output::print;
use super::run::Flags;
use crate::changelog::escape_control_chars;
use crate::connector::{Finding, Findings};
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::logging::redact_passwords;
use crate::pipeline::{Definition, find_ownership_problems, orphans, run_preflight_checks};
use crate::storage::Folder;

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
    /// Check for a run that is given --take-over
    #[arg(long)]
    take_over: bool,
}

pub async fn execute(Arguments { pipeline, tables, exclude, take_over }: Arguments, env: &Environment) -> Result<()> {
    let mut flags = Flags::default();
    (flags.tables, flags.exclude, flags.take_over) = (tables, exclude, take_over);
    let (definition, mut findings) = (pipeline.definition(Some("."), flags)?, Findings::default());
    let (warehouse, has_warehouse) =
        (Folder::open(&definition.warehouse_location)?, pipeline.is_file() || pipeline.warehouse.is_some());
    if let Err(error) = examine_source(&definition, (&warehouse, has_warehouse), &mut findings, env).await {
        findings.problem(error);
    }
    if has_warehouse {
        let outcome = warehouse.check_conditional_writes(&format!("_inlet-probe-{}", env.uuid())).await;
        findings.record_check(format!("{warehouse} can be written, and honours conditional writes"), outcome);
    }
    print(&redact_passwords(&String::from_iter(findings.0.iter().map(render))))?;
    match findings.problem_count() {
        0 => print("ready\n").map(drop),
        count => Err(Error::setup(format!("not ready: {count} {}", if count == 1 { "problem" } else { "problems" }))
            .help("apply the remedies above, and check again")),
    }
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
    if findings.problem_count() > 0 {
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

fn render(finding: &Finding) -> String {
    let (label, text, remedy) = match finding {
        Finding::Passed(fact) => ("ok", fact.clone(), None),
        Finding::Warning { cause, remedy } => ("warning", cause.clone(), Some(remedy.as_str())),
        Finding::Problem(error) => ("problem", error.to_string(), error.remedy()),
    };
    let remedy = remedy.map(|remedy| format!("{:9}help: {}\n", "", escape_control_chars(remedy))).unwrap_or_default();
    format!("{label:<9}{}\n{remedy}", escape_control_chars(&text))
}
