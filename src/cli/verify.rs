//! `inlet verify`.

use std::collections::BTreeMap;

use indicatif::HumanCount;
use tokio_util::sync::CancellationToken;

use super::definition::PipelineArguments;
use super::output::print;
use super::run::{Flags, help_with_default, stop_on_signal};
use crate::catalogs::TableRole;
use crate::catalogs::commands::update_entries;
use crate::changelog::{TableId, escape_control_chars};
use crate::connector::Globs;
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::verify::{Counts, Difference, MismatchKind, Outcome, Repair, Report, Verdict, Verifier, require_inspector};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    pipeline: PipelineArguments,
    /// Write the source's rows over those that differ, through the pipeline if it runs, and verify again
    #[arg(long)]
    repair: bool,
    /// Only these tables of the lake: comma-separated globs, such as orders,audit_* or sales.*
    #[arg(long, value_name = "GLOBS", value_parser = Globs::parse)]
    tables: Vec<Globs>,
    /// Not these tables
    #[arg(long, value_name = "GLOBS", value_parser = Globs::parse)]
    exclude: Vec<Globs>,
    #[arg(long, value_name = "COUNT", help = help_with_default("How many connections read tables at once", "parallelism"))]
    copy_connections: Option<String>,
    #[arg(long, value_name = "ROWS", help = help_with_default("The most rows that they read in a second", "copy-rate"))]
    copy_rate: Option<String>,
}

pub async fn execute(arguments: Arguments, env: &Environment) -> Result<()> {
    let Arguments { pipeline, repair, tables, exclude, copy_connections, copy_rate } = arguments;
    let mut flags = Flags::default();
    (flags.copy_connections, flags.copy_rate) = (copy_connections, copy_rate);
    let definition = pipeline.definition(None, flags)?;
    // Only a database source has an *inspector*, which reads the source's rows for the comparison.
    require_inspector(&definition)?;
    if !definition.sink.is_lake() {
        return Err(Error::usage("this pipeline writes no lake").help("`inlet verify` compares a lake with its source"));
    }
    let is_wanted = |id: &TableId| {
        let matches = |globs: &Globs| globs.matches(&[&id.database, &id.table]);
        (tables.is_empty() || tables.iter().any(matches)) && !exclude.iter().any(matches)
    };
    let (warehouse, stopped) = (definition.open_warehouse()?, stop_on_signal(CancellationToken::new())?);
    let verifier = Verifier::new(&definition, &warehouse, env);
    let report = tokio::select! {
        report = verifier.run(is_wanted, repair) => report,
        () = stopped => Err(Error::setup("stopped before all tables were compared").help("run it again")),
    };
    // The verifier keeps the snapshots that it reads from expiring. This lets them expire again, also after a failure
    // or a signal.
    verifier.release_all().await;
    let report = report?;
    let repaired = report.tables.iter().filter(|(_, outcome)| matches!(outcome.repair, Some(Repair::Rows { .. })));
    let repaired = BTreeMap::from_iter(repaired.map(|(id, _)| (id.clone(), TableRole::Followed)));
    if !repaired.is_empty() {
        Box::pin(update_entries(&warehouse, env, &repaired)).await?;
    }
    let tables = report.tables.iter().flat_map(|(id, outcome)| render(id, outcome));
    let unfollowed = report
        .unfollowed_tables
        .iter()
        .map(|id| format!("{id}: not compared, because the pipeline does not follow it"));
    print(&String::from_iter(tables.chain(unfollowed).map(|line| escape_control_chars(&line) + "\n")))?;
    overall_result(&report, repair)
}

fn row_count_text(count: u64) -> String {
    format!("{} {}", HumanCount(count), if count == 1 { "row" } else { "rows" })
}

fn render(id: &TableId, Outcome { verdict, repair }: &Outcome) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(Repair::Rows { count, examples }) = repair {
        lines.push(format!("{id}: repaired {}", row_count_text(*count)));
        lines.extend(examples.iter().map(describe_difference));
    }
    lines.push(match verdict {
        Verdict::Matches(counts) => format!("{id}: {}", describe_match(*counts)),
        Verdict::Differs { rows: count, is_truncated, .. } => {
            format!("{id}: differs in {}{}", if *is_truncated { "more than " } else { "" }, row_count_text(*count))
        }
        // The table differs as a whole, for example in its columns.
        Verdict::Drifted(cause) => format!("{id}: differs, because {cause}"),
        Verdict::Failed(cause) => format!("{id}: cannot be compared: {cause}"),
        Verdict::Skipped(cause) => format!("{id}: not compared, because {cause}"),
    });
    if let Verdict::Differs { examples, .. } = verdict {
        lines.extend(examples.iter().map(describe_difference));
    }
    lines.extend(matches!(repair, Some(Repair::Copy)).then(|| format!("{id}: will be copied again")));
    lines
}

/// Says "equal" only if the table has exactly its source's rows, and "matches" if it has allowed differences.
fn describe_match(
    Counts { source_rows: in_source, unverified_keys, retained_rows, expired_rows, duplicate_key_rows }: Counts,
) -> String {
    let start = match retained_rows + expired_rows + duplicate_key_rows {
        0 => format!("equal, {}", row_count_text(in_source)),
        _ => format!(
            "matches the source in {}",
            row_count_text(in_source.saturating_sub(expired_rows + duplicate_key_rows))
        ),
    };
    let remarks = [
        (retained_rows, format!(", and has kept {} that the source no longer has", row_count_text(retained_rows))),
        (expired_rows, format!(", and lacks {} that may have expired", row_count_text(expired_rows))),
        (
            duplicate_key_rows,
            format!(", and lacks {} whose key another source table has too", row_count_text(duplicate_key_rows)),
        ),
        (unverified_keys, format!(", leaving out {} that changed during every reading", HumanCount(unverified_keys))),
    ];
    remarks.into_iter().filter(|(count, _)| *count > 0).fold(start, |line, (_, remark)| line + &remark)
}

fn describe_difference(Difference { kind, key, columns }: &Difference) -> String {
    match kind {
        MismatchKind::Missing => format!("  {key}: missing from the lake"),
        MismatchKind::Extra => format!("  {key}: only in the lake"),
        MismatchKind::Different if columns.is_empty() => format!("  {key}: differs"),
        MismatchKind::Different => format!("  {key}: differs in {}", columns.join(", ")),
    }
}

fn overall_result(report: &Report, repairs: bool) -> Result<()> {
    let count = |test: fn(&Outcome) -> bool| report.tables.values().filter(|outcome| test(outcome)).count();
    let (right, differing) = (
        count(|outcome| matches!(outcome.verdict, Verdict::Matches(_))),
        count(|outcome| matches!(outcome.verdict, Verdict::Differs { .. } | Verdict::Drifted(_))),
    );
    if differing > 0 {
        let help = match repairs {
            true if count(|outcome| matches!(outcome.repair, Some(Repair::Copy))) > 0 => {
                "the pipeline copies those tables again, now or at its next start; verify them after that"
            }
            true => "something changes these rows without logging it; `inlet recopy` replaces a whole table",
            false if report.may_lag => {
                "the pipeline is not running, so these may be changes that it has yet to apply; if they stay, add --repair"
            }
            false => "add --repair to correct those rows",
        };
        Err(Error::data(format!("the lake differs from the source in {differing} of {} tables", report.tables.len()))
            .help(help))
    } else if count(|outcome| matches!(outcome.verdict, Verdict::Failed(_))) > 0 {
        Err(Error::data("some tables cannot be compared now").help("see above, and run it again"))
    } else if right == 0 {
        Err(Error::setup("no table was compared").help("`inlet status` shows the pipeline's tables"))
    } else {
        Ok(())
    }
}
