//! Checks the requirements on the server and its tables, and gives advice beyond them. `inlet check` prints all
//! findings, and a run stops at the first problem.

use std::time::Duration;

use super::catalog::CatalogTable;
use super::charset::Charsets;
use super::connection::{Connection, identifier, qualified};
use super::position::{Executed, FilePosition};
use super::table::MySqlTable;
use super::{Config, catalog, replication, server_log};
use crate::changelog::TableId;
use crate::connector::Findings;
use crate::error::{self, Error, Result};
use crate::sources::database::{SourceSchema, advise_on_types};

/// `check` warns if the binlog is kept for less than this. A pipeline that stops on a Friday should still find its
/// position on Monday.
const LEAST_RETENTION: Duration = Duration::from_secs(3 * 86_400);

/// Returns the scope that makes a SET statement survive a restart. MariaDB has no such scope, so GLOBAL is used there.
fn scope(connection: &Connection) -> &'static str {
    if connection.mariadb { "GLOBAL" } else { "PERSIST" }
}

pub async fn examine(connection: &mut Connection, config: &Config, findings: &mut Findings) -> Result<()> {
    find_obstacles(connection, findings).await?;
    advise_on_server(connection, findings).await?;
    examine_tables(connection, config, findings).await
}

async fn find_obstacles(connection: &mut Connection, findings: &mut Findings) -> Result<()> {
    let (version, logging, format): (String, bool, String) =
        connection.one("SELECT @@version, @@log_bin, @@global.binlog_format", ()).await?;
    let numbers = Vec::from_iter(version.split(['.', '-']).map_while(|part| part.parse::<u16>().ok()));
    if numbers < if connection.mariadb { vec![10, 5] } else { vec![8] } {
        return Err(Error::setup(format!("the server is {version}, which is not supported"))
            .help("use MySQL 8.0 or MariaDB 10.5, or newer"));
    }
    findings.fine(format!("the server is {version}"));
    if !logging {
        let remedy = match connection.mariadb {
            true => "start it with --log-bin --binlog-format=ROW",
            false => "start it without --skip-log-bin or --disable-log-bin",
        };
        return Err(
            Error::setup("the server's binary log is off (log_bin), so it has no changes to follow").help(remedy)
        );
    }
    let engine = "SHOW GLOBAL VARIABLES LIKE 'binlog_storage_engine'";
    if connection
        .all::<(String, Option<String>)>(engine, ())
        .await?
        .iter()
        .any(|setting| setting.1.as_deref() > Some(""))
    {
        return Err(Error::setup("the server keeps its log in a storage engine, which is not supported")
            .help("start it without --binlog-storage-engine"));
    }
    match format.as_str() {
        "ROW" => findings.fine("binlog_format is ROW"),
        _ => findings.problem(
            Error::setup(format!("the server's binlog_format is {format}, so its log does not hold all rows"))
                .help(format!("run `SET {} binlog_format = 'ROW'`, and reconnect the applications", scope(connection))),
        ),
    }
    if let Err(error) = check_access(connection).await {
        let grant =
            format!("run `GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {}`", connection.account().await?);
        findings.problem(if error.kind() == error::Kind::Unreachable { error } else { error.help(grant) });
        return Ok(());
    }
    findings.fine("the user may read the log");
    findings.require("the server logs every database", server_log::require_whole_log(connection).await);
    if !replication::logs_what_it_replicates(connection).await? && replication::is_running(connection).await? {
        findings.problem(replication::refusal(connection, error::Kind::Setup));
    }
    Ok(())
}

async fn check_access(connection: &mut Connection) -> Result<()> {
    server_log::log_end(connection).await?;
    // On MySQL, listing the replicas needs the same privilege as reading the binlog, so it tests that privilege. On
    // MariaDB, it needs a different one.
    if connection.mariadb { Ok(()) } else { connection.execute(replication::show_replicas(connection)).await }
}

async fn advise_on_server(connection: &mut Connection, findings: &mut Findings) -> Result<()> {
    let seconds = if connection.mariadb { "expire_logs_days * 86400" } else { "binlog_expire_logs_seconds" };
    let retention =
        Duration::from_secs(connection.one(&format!("SELECT CAST(@@global.{seconds} AS UNSIGNED)"), ()).await?);
    let keep_one_week = if connection.mariadb { "expire_logs_days = 7" } else { "binlog_expire_logs_seconds = 604800" };
    let text = format!("the server keeps its log for {}", humantime::format_duration(retention));
    match retention {
        Duration::ZERO => findings.fine("the server keeps its log until it is purged"),
        _ if retention >= LEAST_RETENTION => findings.fine(text),
        _ => findings.warn(
            format!("{text}; after a longer stop, every table is copied again"),
            format!("run `SET {} {keep_one_week}`", scope(connection)),
        ),
    }
    match server_log::old_rows_remedy(connection).await? {
        Some(remedy) => findings.warn(
            "the log leaves unchanged columns out, which are then looked up in the lake",
            format!("run `{remedy}`"),
        ),
        None => findings.fine("binlog_row_image is FULL"),
    }
    if connection.mariadb || connection.one("SELECT @@gtid_mode = 'ON'", ()).await? {
        findings.fine("transactions have GTIDs");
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
    let databases = config.server.database.as_deref().map_or("*".into(), identifier);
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
        match found.to_table(id, config, &charsets, Executed::Before(FilePosition::default())) {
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
                if found.has_unseen_keys {
                    findings.warn(
                        format!(
                            "the user may not see the foreign keys of {id}, so any cascade into it has it copied again"
                        ),
                        format!("run `GRANT SHOW VIEW ON {} TO {account}`", qualified(id)),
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
        findings.fine(format!("each table can be read, and has a key ({} in all)", tables.len()));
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
    let (rules, table) = (&config.server.selection.columns, qualified(id));
    let wanted = found.column_names().into_iter().filter(|name| !rules.excludes(id, name));
    let columns = Vec::from_iter(wanted.map(|name| identifier(&name))).join(", ");
    let (selected, privilege) = match rules.may_exclude_in(id) {
        true if columns.is_empty() => return Ok(()),
        true => (columns.as_str(), format!("SELECT ({columns})")),
        // `CatalogTable::to_table` refuses this table, with a remedy that needs no wider grant.
        false if found.lacks_columns => return Ok(()),
        false => ("*", "SELECT".to_owned()),
    };
    let Err(error) = connection.all::<mysql_async::Row>(&format!("SELECT {selected} FROM {table} LIMIT 0"), ()).await
    else {
        return Ok(());
    };
    let error = error.within(format!("cannot read {id}"));
    match error.kind() {
        _ if connection.found_no_table() => Ok(()),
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
            format!("run `ALTER TABLE {} {key}`", qualified(id)),
        );
    }
}
