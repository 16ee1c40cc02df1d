//! `inlet check` reports whether a pipeline's source and warehouse are ready for a run, with a remedy for each problem.

use super::definition::PipelineArguments;
use super::output::print;
use super::run::Flags;
use crate::changelog::printable;
use crate::connector::{Finding, Findings};
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::logging::without_passwords;
use crate::pipeline::{Definition, admit, examine_ownership, orphans};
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
        (Folder::open(&definition.home)?, pipeline.is_file() || pipeline.warehouse.is_some());
    if let Err(error) = examine_source(&definition, (&warehouse, has_warehouse), &mut findings, env).await {
        findings.problem(error);
    }
    if has_warehouse {
        let outcome = warehouse.probe(&format!("_inlet-probe-{}", env.uuid())).await;
        findings.require(format!("{warehouse} can be written, and honours conditional writes"), outcome);
    }
    print(&without_passwords(&String::from_iter(findings.0.iter().map(render))))?;
    match findings.problems() {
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
    definition.source.examine(findings).await?;
    // An orphan is a replication slot or a publication whose pipeline was not found. Orphans are reported even if the
    // source has a problem, because they use up the server's slots and so may be its cause.
    for (cause, remedy) in
        orphans::find(definition, warehouse).await?.iter().filter_map(|orphan| orphan.advice(definition, warehouse))
    {
        findings.warn(cause, remedy);
    }
    if findings.problems() > 0 {
        return Ok(());
    }
    let admission = admit(definition, has_warehouse.then_some(warehouse), env).await?;
    if let Some(original) = admission.original {
        findings.warn(
            format!("{warehouse} is a copy of {original}, so it would go on as a pipeline of its own"),
            "if it replaces that warehouse, run once with --take-over",
        );
    }
    if admission.has_tried_rules {
        findings.fine("the transforms, checks and routes fit the tables");
    }
    if has_warehouse { examine_ownership(definition, warehouse, env, findings).await } else { Ok(()) }
}

fn render(finding: &Finding) -> String {
    let (label, text, remedy) = match finding {
        Finding::Fine(fact) => ("ok", fact.clone(), None),
        Finding::Warning { cause, remedy } => ("warning", cause.clone(), Some(remedy.as_str())),
        Finding::Problem(error) => ("problem", error.to_string(), error.remedy()),
    };
    let remedy = remedy.map(|remedy| format!("{:9}help: {}\n", "", printable(remedy))).unwrap_or_default();
    format!("{label:<9}{}\n{remedy}", printable(&text))
}
