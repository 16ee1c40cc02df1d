//! Checks the requirements on the server and its tables, and gives advice beyond them. `inlet check` prints all
//! findings, and a run stops at the first problem.

use std::time::Duration;

use super::catalog::CatalogTable;
use super::charset::Charsets;
use super::connection::{Connection, quote_identifier, quote_table};
use super::position::{ExecutedSet, FilePosition};
use super::table::MySqlTable;
use super::{Config, catalog, replication, server_log};
use crate::changelog::TableId;
use crate::connector::Findings;
use crate::error::{self, Error, Result};
use crate::sources::database::{SourceSchema, advise_on_types};

/// `check` warns if the binlog is kept for less than this. A pipeline that stops on a Friday should still find its
/// position on Monday.
const MIN_RETENTION: Duration = Duration::from_secs(3 * 86_400);

/// Returns the scope that makes a SET statement survive a restart. MariaDB has no such scope, so GLOBAL is used there.
fn persistent_set_scope(connection: &Connection) -> &'static str {
    if connection.is_mariadb { "GLOBAL" } else { "PERSIST" }
}

pub async fn examine(connection: &mut Connection, config: &Config, findings: &mut Findings) -> Result<()> {
    check_server_requirements(connection, findings).await?;
    advise_on_server(connection, findings).await?;
    examine_tables(connection, config, findings).await
}

async fn check_server_requirements(connection: &mut Connection, findings: &mut Findings) -> Result<()> {
    let (version, logging, format): (String, bool, String) =
        connection.query_one("SELECT @@version, @@log_bin, @@global.binlog_format", ()).await?;
    let numbers = Vec::from_iter(version.split(['.', '-']).map_while(|part| part.parse::<u16>().ok()));
    if numbers < if connection.is_mariadb { vec![10, 5] } else { vec![8] } {
        return Err(Error::setup(format!("the server is {version}, which is not supported"))
            .help("use MySQL 8.0 or MariaDB 10.5, or newer"));
    }
    findings.pass(format!("the server is {version}"));
    if !logging {
        let remedy = match connection.is_mariadb {
            true => "start it with --log-bin --binlog-format=ROW",
            false => "start it without --skip-log-bin or --disable-log-bin",
        };
        return Err(
            Error::setup("the server's binary log is off (log_bin), so it has no changes to follow").help(remedy)
        );
    }
    let engine = "SHOW GLOBAL VARIABLES LIKE 'binlog_storage_engine'";
    if connection
        .query_all::<(String, Option<String>)>(engine, ())
        .await?
        .iter()
        .any(|setting| setting.1.as_deref() > Some(""))
    {
        return Err(Error::setup("the server keeps its log in a storage engine, which is not supported")
            .help("start it without --binlog-storage-engine"));
    }
    match format.as_str() {
        "ROW" => findings.pass("binlog_format is ROW"),
        _ => findings.problem(
            Error::setup(format!("the server's binlog_format is {format}, so its log does not hold all rows")).help(
                format!(
                    "run `SET {} binlog_format = 'ROW'`, and reconnect the applications",
                    persistent_set_scope(connection)
                ),
            ),
        ),
    }
    if let Err(error) = check_access(connection).await {
        let grant =
            format!("run `GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {}`", connection.account().await?);
        findings.problem(if error.kind() == error::Kind::Unreachable { error } else { error.help(grant) });
        return Ok(());
    }
    findings.pass("the user may read the log");
    findings.record_check("the server logs every database", server_log::require_unfiltered_log(connection).await);
    if !replication::logs_replica_updates(connection).await? && replication::is_running(connection).await? {
        findings.problem(replication::unlogged_replica_error(connection, error::Kind::Setup));
    }
    Ok(())
}

async fn check_access(connection: &mut Connection) -> Result<()> {
    server_log::log_end(connection).await?;
    // On MySQL, listing the replicas needs the same privilege as reading the binlog, so it tests that privilege. On
    // MariaDB, it needs a different one.
    if connection.is_mariadb { Ok(()) } else { connection.execute(replication::show_replicas(connection)).await }
}

async fn advise_on_server(connection: &mut Connection, findings: &mut Findings) -> Result<()> {
    let seconds = if connection.is_mariadb { "expire_logs_days * 86400" } else { "binlog_expire_logs_seconds" };
    let retention =
        Duration::from_secs(connection.query_one(&format!("SELECT CAST(@@global.{seconds} AS UNSIGNED)"), ()).await?);
    let keep_one_week =
        if connection.is_mariadb { "expire_logs_days = 7" } else { "binlog_expire_logs_seconds = 604800" };
    let text = format!("the server keeps its log for {}", humantime::format_duration(retention));
    match retention {
        Duration::ZERO => findings.pass("the server keeps its log until it is purged"),
        _ if retention >= MIN_RETENTION => findings.pass(text),
        _ => findings.warn(
            format!("{text}; after a longer stop, every table is copied again"),
            format!("run `SET {} {keep_one_week}`", persistent_set_scope(connection)),
        ),
    }
    match server_log::full_row_image_statement(connection).await? {
        Some(remedy) => findings.warn(
            "the log leaves unchanged columns out, which are then looked up in the lake",
            format!("run `{remedy}`"),
        ),
        None => findings.pass("binlog_row_image is FULL"),
    }
    if connection.is_mariadb || connection.query_one("SELECT @@gtid_mode = 'ON'", ()).await? {
        findings.pass("transactions have GTIDs");
    } else {
        let steps = ["OFF_PERMISSIVE", "ON_PERMISSIVE", "ON"].map(|mode| format!("SET PERSIST gtid_mode = {mode}"));
        findings.warn(
            "gtid_mode is not ON, so a pipeline cannot carry on from another server after a failover",
            format!(
                "run `SET PERSIST enforce_gtid_consistency = ON; {}`, each step on all replicas too",
                steps.join("; ")
            ),
        );
    }
    Ok(())
}

async fn examine_tables(connection: &mut Connection, config: &Config, findings: &mut Findings) -> Result<()> {
    let (charsets, account) = (Charsets::read(connection).await?, connection.account().await?);
    let databases = config.server.database.as_deref().map_or("*".into(), quote_identifier);
    let grant_advice = format!("run `GRANT SELECT ON {databases}.* TO {account}`");
    let tables = catalog::read(connection, config, None).await;
    let tables =
        tables.map_err(|error| if error.kind() == error::Kind::Setup { error.help(&grant_advice) } else { error })?;
    // A table that is locked for a long time must not hold up the start.
    connection.execute("SET lock_wait_timeout = 1").await?;
    let (mut plans, findings_before) = (Vec::new(), findings.0.len());
    for (id, found) in &tables {
        if let Err(problem) = check_readable(connection, config, (id, found), &account).await {
            findings.problem(problem);
        }
        match found.to_table(id, config, &charsets, ExecutedSet::Before(FilePosition::default())) {
            Ok(table) => {
                match found.engine.enforces_keys() {
                    true => advise_on_table(id, &table, findings),
                    false => findings.warn(
                        format!(
                            "the binlog does not record the row changes of {id}, so it is copied again for every \
                             change"
                        ),
                        format!("mirror the tables that hold its rows, and leave it out with --exclude '{id}'"),
                    ),
                }
                if found.has_unreadable_foreign_keys {
                    findings.warn(
                        format!(
                            "the user may not see the foreign keys of {id}, so any cascade into it has it copied again"
                        ),
                        format!("run `GRANT SHOW VIEW ON {} TO {account}`", quote_table(id)),
                    );
                }
                plans.push((id.clone(), table.plan(id, &config.server.mapping)));
            }
            Err(refusal) => findings.problem(refusal),
        }
    }
    if tables.is_empty() {
        findings.warn("no table is selected, or the user sees none", format!("check the patterns, or {grant_advice}"));
    } else if findings.0.len() == findings_before {
        findings.pass(format!("each table can be read, and has a key ({} in all)", tables.len()));
    }
    advise_on_types(findings, &plans);
    Ok(())
}

/// Fails if the user may not read the table. A table that is locked, or that has been altered or dropped since the
/// catalog was read, passes.
async fn check_readable(
    connection: &mut Connection,
    config: &Config,
    (id, found): (&TableId, &CatalogTable),
    account: &str,
) -> Result<()> {
    let (rules, table) = (&config.server.selection.columns, quote_table(id));
    let wanted = found.column_names().into_iter().filter(|name| !rules.excludes(id, name));
    let columns = Vec::from_iter(wanted.map(|name| quote_identifier(&name))).join(", ");
    let (selected, privilege) = match rules.may_exclude_in(id) {
        true if columns.is_empty() => return Ok(()),
        true => (columns.as_str(), format!("SELECT ({columns})")),
        // `CatalogTable::to_table` refuses this table, with a remedy that needs no wider grant.
        false if found.has_ungranted_columns => return Ok(()),
        false => ("*", "SELECT".to_owned()),
    };
    let Err(error) =
        connection.query_all::<mysql_async::Row>(&format!("SELECT {selected} FROM {table} LIMIT 0"), ()).await
    else {
        return Ok(());
    };
    let error = error.with_context(format!("cannot read {id}"));
    match error.kind() {
        _ if connection.last_error_is_missing_table() => Ok(()),
        error::Kind::Setup => Err(error.help(format!("run `GRANT {privilege} ON {table} TO {account}`"))),
        error::Kind::Data if selected == "*" => Err(error),
        _ => Ok(()),
    }
}

fn advise_on_table(id: &TableId, table: &MySqlTable, findings: &mut Findings) {
    if table.key.is_empty() {
        let key = "ADD COLUMN row_id BIGINT AUTO_INCREMENT PRIMARY KEY INVISIBLE";
        findings.warn(
            format!("{id} has no key, so it is copied in one snapshot, and each delete is a search"),
            format!("run `ALTER TABLE {} {key}`", quote_table(id)),
        );
    }
}
