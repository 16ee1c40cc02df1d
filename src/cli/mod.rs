//! The command line. Results go to stdout, and progress, logs and errors to stderr.

#[cfg(feature = "bench")]
mod bench;
mod changes;
mod check;
mod definition;
mod dry_run;
mod examples;
mod lake;
mod output;
mod progress;
mod recopy;
mod run;
mod schema;
mod serve;
mod sql;
mod status;
mod sync;
mod table;
mod teardown;
mod verify;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
#[cfg(test)]
pub use lake::Lake;

use crate::environment::Environment;
use crate::error::{Error, Kind, Result};
use crate::logging::{self, Format};

#[derive(Parser)]
#[command(name = "inlet", version, about, after_help = examples::INLET)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// The form of the lines on stderr. $INLET_LOG sets their level
    #[arg(long, global = true, value_name = "FORMAT", env = "INLET_LOG_FORMAT", default_value = "text")]
    log_format: Format,
}

#[derive(Subcommand)]
enum Command {
    /// Mirror a whole database, topics, or files of JSON lines into a warehouse: copy, then follow
    #[command(after_help = examples::SYNC)]
    Sync(sync::Arguments),
    /// Run a pipeline file
    #[command(after_help = examples::RUN)]
    Run(run::Arguments),
    /// Test whether a source and a warehouse are ready, and print a remedy for each finding
    #[command(after_help = examples::CHECK)]
    Check(check::Arguments),
    /// Compare the lake with its source database, row by row, while both keep changing
    #[command(after_help = examples::VERIFY)]
    Verify(verify::Arguments),
    /// Show a warehouse's pipelines, with their positions, lag and tables
    #[command(after_help = examples::STATUS)]
    Status(status::Arguments),
    /// Query a warehouse, with all of a pipeline's tables at one checkpoint
    #[command(after_help = examples::SQL)]
    Sql(sql::Arguments),
    /// Print a table's changes as lines of Debezium JSON
    #[command(after_help = examples::CHANGES)]
    Changes(changes::Arguments),
    /// Inspect and maintain tables
    #[command(subcommand, after_help = examples::TABLE)]
    Table(table::Command),
    /// Have a pipeline copy tables again, now or at its next start
    #[command(after_help = examples::RECOPY)]
    Recopy(recopy::Arguments),
    /// Answer as a read-only REST catalog, in Paimon's protocol and in Iceberg's
    #[command(after_help = examples::SERVE)]
    Serve(serve::Arguments),
    /// Release the slot, publication, subscription or consumer group of a stopped pipeline, and keep its tables
    #[command(after_help = examples::TEARDOWN)]
    Teardown(teardown::Arguments),
    /// Print the script that completes inlet's commands in a shell
    #[command(after_help = examples::COMPLETIONS)]
    Completions { shell: clap_complete::Shell },
    /// Print the JSON Schema of pipeline files, for editors
    #[command(after_help = examples::SCHEMA)]
    Schema(schema::Arguments),
    #[cfg(feature = "bench")]
    #[command(subcommand, hide = true)]
    Bench(bench::Command),
}

/// Runs the `inlet` command with this process's arguments. The exit code is 0 on success, 1 on failure, and 2 for a
/// wrong command line or pipeline file.
pub fn main() -> ExitCode {
    let Arguments { command, log_format } = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) if error.use_stderr() => {
            return report_failure(&logging::redact_passwords(&error.render().to_string()), 2);
        }
        Err(help) => return help.print().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS),
    };
    let env = Environment::system();
    let Err(error) = execute(command, log_format, &env) else { return ExitCode::SUCCESS };
    let text = match log_format {
        Format::Text => {
            let help = error.remedy().map(|help| format!("  help: {help}\n")).unwrap_or_default();
            logging::redact_passwords(&format!("error: {error}\n{help}"))
        }
        Format::Json => {
            let (message, help) =
                (logging::redact_passwords(&error.to_string()), error.remedy().map(logging::redact_passwords));
            logging::json_line(
                env.now(),
                tracing::Level::ERROR,
                &message,
                help.map(|help| ("help".into(), help.into())),
            )
        }
    };
    report_failure(&text, if error.kind() == Kind::Usage { 2 } else { 1 })
}

fn report_failure(text: &str, code: u8) -> ExitCode {
    // If stderr is closed, there is nowhere to report that.
    let _ = std::io::stderr().write_all(text.as_bytes());
    ExitCode::from(code)
}

fn execute(command: Command, log_format: Format, env: &Environment) -> Result<()> {
    let bars = logging::start(log_format, env);
    // rustls has no default crypto provider if dependencies enable more than one. The call fails only if a provider is
    // already installed, which is harmless.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let runtime =
        tokio::runtime::Runtime::new().map_err(|error| Error::setup(format!("cannot start threads: {error}")))?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Sync(arguments) => sync::execute(arguments, env, &bars).await,
            Command::Run(arguments) => run::execute(arguments, env, &bars).await,
            Command::Check(arguments) => check::execute(arguments, env).await,
            Command::Verify(arguments) => verify::execute(arguments, env).await,
            Command::Teardown(arguments) => teardown::execute(arguments, env).await,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Arguments::command(), "inlet", &mut script);
                output::print(&String::from_utf8_lossy(&script)).map(drop)
            }
            Command::Status(arguments) => status::execute(arguments, env).await,
            Command::Sql(arguments) => sql::execute(arguments, env).await,
            Command::Changes(arguments) => changes::execute(arguments, env).await,
            Command::Recopy(arguments) => recopy::execute(arguments, env).await,
            Command::Serve(arguments) => serve::execute(arguments, env).await,
            Command::Schema(arguments) => schema::execute(arguments),
            Command::Table(command) => table::execute(command, env).await,
            #[cfg(feature = "bench")]
            Command::Bench(command) => bench::execute(command, env).await,
        }
    });
    // The runtime is leaked, and ends with the process. Dropping it would wait for a blocked read of standard input.
    // Shutting it down would remove the timers while a job is still running, and that job would then panic.
    std::mem::forget(runtime);
    outcome
}

/// Runs `table` or `recopy` on this lake, whatever warehouse the line names.
#[cfg(test)]
pub async fn execute_on(lake: Lake, line: &str) -> Result<()> {
    match Arguments::try_parse_from(line.split(' ')).unwrap().command {
        Command::Table(command) => table::execute_on(lake, command).await,
        Command::Recopy(arguments) => recopy::execute_on(&lake, arguments).await,
        _ => panic!("`{line}` needs more than a lake"),
    }
}
