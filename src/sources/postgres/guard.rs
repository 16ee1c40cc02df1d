//! The guard: an event trigger that keeps inlet's own publications from failing the application's statements.
//!
//! Postgres refuses to update a published table that has no replica identity. When a migration removes a table's
//! identity, the guard takes the table out of the publication, in the migration's own transaction. Before its next
//! checkpoint, the pipeline notices that the table's entry is gone, and copies the table again.
//!
//! A database has one guard for all of its pipelines. The guard does not depend on any pipeline's publications, tables
//! or role.

use std::time::Duration;

use super::connection::Connection;
use super::publication::LACKS_IDENTITY;
use crate::connector::{Finding, Findings};
use crate::error::{Kind, Result};

const INSTALL_SQL: &str = include_str!("guard.sql");
const DROP_TRIGGERS: &str = "DROP EVENT TRIGGER IF EXISTS inlet_guard, inlet_guard_unlogged";
const DROP_FUNCTION: &str = "DROP FUNCTION inlet_guard.keep_tables_writable(); DROP SCHEMA inlet_guard";
/// The pause between dropping the triggers and dropping their function. A statement that has just looked the triggers
/// up would fail if the function were already gone.
const PAUSE_BETWEEN_DROPS: Duration = Duration::from_secs(1);
/// Returns whether the guard is enabled, and whether the user may install it. Hosted servers have no superusers, but
/// they let the members of one role create event triggers.
const STATE_SQL: &str = "
    SELECT (SELECT evtenabled <> 'D' FROM pg_event_trigger WHERE evtname = 'inlet_guard'),
           current_setting('is_superuser')::bool OR EXISTS (
               SELECT FROM pg_roles WHERE pg_has_role(oid, 'USAGE')
               AND rolname IN ('rds_superuser', 'cloudsqlsuperuser', 'alloydbsuperuser', 'azure_pg_admin', 'neon_superuser'))";
/// Returns a row only if the guard's function exists and no pipeline has publications. The row says whether the user
/// may drop the function.
const UNUSED_GUARD_SQL: &str = "
    SELECT pg_has_role(f.proowner, 'USAGE') FROM pg_proc f JOIN pg_namespace n ON n.oid = f.pronamespace
    WHERE n.nspname = 'inlet_guard' AND f.proname = 'keep_tables_writable' AND NOT EXISTS (
        SELECT FROM pg_publication main JOIN pg_publication inserts ON inserts.pubname = main.pubname || '_inserts'
        WHERE starts_with(main.pubname, 'inlet_'))";
const RISK_WITHOUT_GUARD: &str =
    "a migration that takes a table's replica identity away can make the application's updates fail";

enum GuardState {
    Enabled,
    Disabled,
    Installable,
    NeedsAdministrator,
}

async fn state(connection: &Connection) -> Result<GuardState> {
    let row = connection.query_one(STATE_SQL, &[]).await?;
    Ok(match (row.get(0), row.get(1)) {
        (Some(true), _) => GuardState::Enabled,
        (Some(false), _) => GuardState::Disabled,
        (None, true) => GuardState::Installable,
        (None, false) => GuardState::NeedsAdministrator,
    })
}

/// The statements that install the guard, on one line.
fn install_script() -> String {
    let sql = INSTALL_SQL.replace("LACKS_IDENTITY", &format!("\n{LACKS_IDENTITY}"));
    Vec::from_iter(sql.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("--"))).join(" ")
}

/// Installs the guard if the database has none and the user is allowed to. A pipeline also runs without the guard.
pub async fn install(connection: &Connection) -> Result<()> {
    match state(connection).await? {
        GuardState::Enabled | GuardState::Disabled => {}
        GuardState::NeedsAdministrator => {
            tracing::info!("{RISK_WITHOUT_GUARD}; `inlet check` prints an event trigger that prevents this")
        }
        GuardState::Installable => match connection.execute(&install_script()).await {
            Ok(()) => tracing::info!("installed the event trigger inlet_guard"),
            Err(error) if error.kind() == Kind::Unreachable => return Err(error),
            Err(error) => {
                connection.execute("ROLLBACK").await?;
                // Another pipeline may have installed it at the same moment.
                if !matches!(state(connection).await?, GuardState::Enabled) {
                    tracing::warn!("cannot install the event trigger inlet_guard, so {RISK_WITHOUT_GUARD}: {error}");
                }
            }
        },
    }
    Ok(())
}

pub async fn advise(connection: &Connection, findings: &mut Findings) -> Result<()> {
    match state(connection).await? {
        GuardState::Enabled => findings.pass("the event trigger inlet_guard keeps migrations from failing updates"),
        GuardState::Installable => findings.pass("the user may install the event trigger inlet_guard"),
        GuardState::Disabled => {
            let enable = "ALTER EVENT TRIGGER inlet_guard ENABLE ALWAYS";
            let cause = format!("the event trigger inlet_guard is disabled, so {RISK_WITHOUT_GUARD}");
            // Someone has disabled it on purpose.
            let warning = Finding::warning(cause, format!("have a superuser run `{enable}`")).needs_decision(true);
            findings.add(warning.fixed_by(enable));
        }
        GuardState::NeedsAdministrator => {
            let cause = format!("the user may not install the event trigger inlet_guard, so {RISK_WITHOUT_GUARD}");
            let remedy = format!("in this database, have a superuser run `{}`", install_script());
            findings.add(Finding::warning(cause, remedy).fixed_by(install_script()));
        }
    }
    Ok(())
}

/// Removes the guard once the last pipeline's publications are gone. Returns a message for the user, if there is one.
pub async fn remove_if_unused(connection: &Connection) -> Result<Option<String>> {
    let Some(unused) = connection.query_all(UNUSED_GUARD_SQL, &[]).await?.pop() else { return Ok(None) };
    if !unused.get::<_, bool>(0) {
        return Ok(Some(format!(
            "left the event trigger inlet_guard, which another role installed and no pipeline needs; \
             to remove it, have a superuser run `{DROP_TRIGGERS}; {DROP_FUNCTION}`"
        )));
    }
    connection.execute(DROP_TRIGGERS).await?;
    tokio::time::sleep(PAUSE_BETWEEN_DROPS).await;
    // A pipeline that started during the pause has installed the guard again.
    if connection.query_all(UNUSED_GUARD_SQL, &[]).await?.is_empty() {
        return Ok(None);
    }
    connection.execute(DROP_FUNCTION).await?;
    Ok(Some("dropped the event trigger inlet_guard".into()))
}
