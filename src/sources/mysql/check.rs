//! Checks the requirements on the server and its tables, and gives advice beyond them. `inlet check` prints all
//! findings, and a run stops at the first problem that is not about a single table.

use std::time::Duration;

use super::catalog::CatalogTable;
use super::charset::Charsets;
use super::connection::{Connection, quote_identifier, quote_table};
use super::position::{ExecutedSet, FilePosition};
use super::replica::ReplicaProgress;
use super::{Config, catalog, replication, server_log};
use crate::changelog::TableId;
use crate::connector::{Finding, Findings};
use crate::error::{self, Error, Result};
use crate::sources::database::{ServerConfig, SourceSchema, advise_on_missing_key, advise_on_types};

/// `check` warns if the binlog is kept for less than this. A pipeline that stops on a Friday should still find its
/// position on Monday.
const MIN_RETENTION: Duration = Duration::from_secs(3 * 86_400);
const AZURE_DOMAINS: [&str; 3] = [".database.azure.com", ".database.chinacloudapi.cn", ".database.usgovcloudapi.net"];

/// Returns the scope that makes a SET statement survive a restart. MariaDB has no such scope, so GLOBAL is used there.
fn persistent_set_scope(connection: &Connection) -> &'static str {
    if connection.is_mariadb { "GLOBAL" } else { "PERSIST" }
}

pub async fn examine(config: &Config, findings: &mut Findings) -> Result<()> {
    findings.encoding_statement = Some("SET NAMES utf8mb4");
    let mut connection = match Connection::open(&config.server).await {
        Ok(connection) => connection,
        Err(error) => return examine_without_database(config, error, findings).await,
    };
    check_server_requirements(&mut connection, findings).await?;
    advise_on_server(&mut connection, config, findings).await?;
    examine_replica(config, findings).await?;
    examine_tables(&mut connection, config, findings).await?;
    connection.close().await
}

/// Continues the check after connecting to the database has failed with `error`. A user without any privilege in a
/// database cannot connect to it. In that case this reports the missing grant, and then checks the server over a
/// connection without a database. In any other case it returns `error`.
async fn examine_without_database(config: &Config, error: Error, findings: &mut Findings) -> Result<()> {
    let Some(database) = config.server.database.as_deref().filter(|_| error.kind() == error::Kind::Setup) else {
        return Err(error);
    };
    let Ok(mut connection) = Connection::open(&ServerConfig { database: None, ..config.server.clone() }).await else {
        return Err(error);
    };
    let listed = connection.query_all::<String>(&format!("SHOW TABLES FROM {}", quote_identifier(database)), ()).await;
    if listed.is_ok() || connection.last_error_is_missing_table() {
        return Err(error);
    }
    let grant = database_grant(&mut connection, config).await?;
    findings.problem(error.help(format!("check the database's name, and run `{grant}`")).fixed_by(grant));
    check_server_requirements(&mut connection, findings).await?;
    advise_on_server(&mut connection, config, findings).await?;
    connection.close().await
}

/// The statement that lets the user read the present and the future tables of the database, or of all databases.
async fn database_grant(connection: &mut Connection, config: &Config) -> Result<String> {
    let sql = "SHOW GLOBAL VARIABLES WHERE Variable_name = 'partial_revokes' AND Value = 'ON'";
    let has_wildcards = connection.query_all::<mysql_async::Row>(sql, ()).await?.is_empty();
    let databases = match config.server.database.as_deref() {
        // In a grant on a whole database, the name is a pattern that could match other databases too.
        Some(name) if has_wildcards => {
            quote_identifier(&name.replace('\\', r"\\").replace('_', r"\_").replace('%', r"\%"))
        }
        Some(name) => quote_identifier(name),
        None => "*".to_owned(),
    };
    Ok(format!("GRANT SELECT ON {databases}.* TO {}", connection.account().await?))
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
        _ => {
            let set = format!("SET {} binlog_format = 'ROW'", persistent_set_scope(connection));
            let cause = format!("the server's binlog_format is {format}, so its log does not hold all rows");
            let help = format!("run `{set}`, and reconnect the applications");
            findings.problem(Error::setup(cause).help(help).fixed_by(set));
        }
    }
    if let Err(error) = check_access(connection).await {
        let grant = format!("GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {}", connection.account().await?);
        findings.problem(if error.kind() == error::Kind::Unreachable { error } else { error.help_with_sql(grant) });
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

/// Whether the server is an Azure Database for MySQL or MariaDB. A private endpoint can have any host name, so this
/// also looks for server variables that only Azure's builds have.
async fn is_on_azure(connection: &mut Connection, hostname: &str) -> Result<bool> {
    let sql = "SHOW GLOBAL VARIABLES WHERE Variable_name = 'aad_auth_only' \
               OR (Variable_name = 'version' AND Value LIKE '%azure%')";
    let hostname = hostname.to_lowercase();
    let has_azure_name = AZURE_DOMAINS.iter().any(|domain| hostname.trim_end_matches('.').ends_with(domain));
    Ok(has_azure_name || !connection.query_all::<mysql_async::Row>(sql, ()).await?.is_empty())
}

/// Checks the replica that `copy-from` names. An unusable replica causes only a warning, because the pipeline can
/// follow the binlog without it.
async fn examine_replica(config: &Config, findings: &mut Findings) -> Result<()> {
    let Some(replica) = &config.server.copy_from else { return Ok(()) };
    let mut source = Connection::open(&config.server).await?;
    let by_gtid = source.is_mariadb || source.query_one("SELECT @@gtid_mode = 'ON'", ()).await?;
    let examined = async {
        let mut connection = Connection::open(replica).await?;
        if let Some(progress) = ReplicaProgress::new(source, &mut connection, by_gtid).await? {
            progress.close().await?;
        }
        connection.close().await
    };
    match examined.await {
        Ok(()) => findings.pass("--copy-from names a replica of the server"),
        Err(error) => findings.warn(format!("no table can be copied: {error}"), error.remedy().unwrap_or_default()),
    }
    Ok(())
}

async fn advise_on_server(connection: &mut Connection, config: &Config, findings: &mut Findings) -> Result<()> {
    let seconds = if connection.is_mariadb { "expire_logs_days * 86400" } else { "binlog_expire_logs_seconds" };
    let retention =
        Duration::from_secs(connection.query_one(&format!("SELECT CAST(@@global.{seconds} AS UNSIGNED)"), ()).await?);
    let keep_one_week =
        if connection.is_mariadb { "expire_logs_days = 7" } else { "binlog_expire_logs_seconds = 604800" };
    let text = format!("the server keeps its log for {}", humantime::format_duration(retention));
    let is_on_azure = is_on_azure(connection, &config.server.hostname).await?;
    match retention {
        // On Azure, `SET` cannot change the retention, and zero means no retention instead of an unlimited one.
        _ if is_on_azure && retention < MIN_RETENTION => findings.warn(
            match retention {
                Duration::ZERO => "on Azure, a retention of 0 means that the server deletes its log as soon as nobody \
                                   reads it; after any stop, every table may be copied again"
                    .to_owned(),
                _ => format!("{text}; after a longer stop, every table is copied again"),
            },
            "set the server parameter binlog_expire_logs_seconds to 604800, in the Azure portal or with `az mysql \
             flexible-server parameter set`",
        ),
        Duration::ZERO => findings.pass("the server keeps its log until it is purged"),
        _ if retention >= MIN_RETENTION => findings.pass(text),
        _ => findings.add(Finding::warning_with_sql(
            format!("{text}; after a longer stop, every table is copied again"),
            format!("SET {} {keep_one_week}", persistent_set_scope(connection)),
        )),
    }
    match server_log::full_row_image_statement(connection).await? {
        Some(remedy) => findings.add(Finding::warning_with_sql(
            "the log leaves unchanged columns out, which are then looked up in the lake",
            remedy,
        )),
        None => findings.pass("binlog_row_image is FULL"),
    }
    if connection.is_mariadb || connection.query_one("SELECT @@gtid_mode = 'ON'", ()).await? {
        findings.pass("transactions have GTIDs");
    } else {
        let steps = ["OFF_PERMISSIVE", "ON_PERMISSIVE", "ON"].map(|mode| format!("SET PERSIST gtid_mode = {mode}"));
        let steps = format!("SET PERSIST enforce_gtid_consistency = ON; {}", steps.join("; "));
        let warning = Finding::warning(
            "gtid_mode is not ON, so a pipeline cannot carry on from another server after a failover",
            format!("run `{steps}`, each step on all replicas too"),
        );
        findings.add(warning.fixed_by(steps).needs_decision(true));
    }
    Ok(())
}

async fn examine_tables(connection: &mut Connection, config: &Config, findings: &mut Findings) -> Result<()> {
    let (charsets, account) = (Charsets::read(connection).await?, connection.account().await?);
    let grant = database_grant(connection, config).await?;
    // A table that is locked for a long time must not hold up the start.
    catalog::prepare_session(connection).await?;
    let tables = catalog::read(connection, config, None).await;
    let tables =
        tables.map_err(|error| if error.kind() == error::Kind::Setup { error.help_with_sql(&grant) } else { error })?;
    let (mut plans, findings_before) = (Vec::new(), findings.all.len());
    for (id, found) in &tables {
        if found.is_locked {
            let warning = Finding::warning(
                format!("another session has locked {id}, so it cannot be checked, and its copy has to wait"),
                "run the check again when that session's statement has ended",
            );
            findings.add(warning.about_table(id, "tables are locked, and cannot be checked"));
            continue;
        }
        if let Err(problem) = check_readable(connection, config, (id, found), &account).await {
            findings.add(Finding::problem(problem).about_table(id, "tables cannot be read"));
        }
        match found.to_table(id, config, &charsets, ExecutedSet::Before(FilePosition::default())) {
            Ok(table) => {
                advise_on_table(id, found, !table.key.is_empty(), &account, findings);
                plans.push((id.clone(), table.plan(id, &config.server.mapping)));
            }
            Err(refusal) if found.has_ungranted_columns && !config.server.selection.columns.may_exclude_in(id) => {
                let refusal = refusal.fixed_by(format!("GRANT SELECT ON {} TO {account}", quote_table(id)));
                findings
                    .add(Finding::problem(refusal).about_table(id, "tables have columns that the user may not read"));
            }
            Err(refusal) => findings.add(Finding::problem(refusal).about_table(id, "tables cannot be mirrored")),
        }
    }
    if tables.is_empty() {
        let remedy = format!("check the patterns, or run `{grant}`");
        let warning = Finding::warning("no table is selected, or the user sees none", remedy);
        findings.add(warning.fixed_by(grant).needs_decision(true));
    } else if findings.all.len() == findings_before {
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
        error::Kind::Setup => Err(error.help_with_sql(format!("GRANT {privilege} ON {table} TO {account}"))),
        error::Kind::Data if selected == "*" => Err(error),
        _ => Ok(()),
    }
}

fn advise_on_table(id: &TableId, found: &CatalogTable, has_key: bool, account: &str, findings: &mut Findings) {
    if !found.engine.enforces_keys() {
        let warning = Finding::warning(
            format!("the binlog does not record the row changes of {id}, so it is copied again for every change"),
            format!("mirror the tables that hold its rows, and leave it out with --exclude '{id}'"),
        );
        findings.add(warning.about_table(id, "tables have no row changes in the binlog, so each change costs a copy"));
    } else if !has_key {
        let key = "ADD COLUMN row_id BIGINT AUTO_INCREMENT PRIMARY KEY INVISIBLE";
        advise_on_missing_key(findings, id, &format!("ALTER TABLE {} {key}", quote_table(id)));
    }
    if found.has_unreadable_foreign_keys {
        let warning = Finding::warning_with_sql(
            format!("the user may not see the foreign keys of {id}, so any cascade into it has it copied again"),
            format!("GRANT SHOW VIEW ON {} TO {account}", quote_table(id)),
        );
        findings
            .add(warning.about_table(id, "tables hide their foreign keys from the user, so a cascade costs a copy"));
    }
}
