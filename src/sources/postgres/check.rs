//! Checks the requirements on the server and its tables, and gives advice beyond them.

use super::check_tables::TableChecker;
use super::config::StartupMode;
use super::connection::{Connection, quote_identifier};
use super::hosts::{Host, Instance};
use super::publication::Publication;
use super::{PostgresSource, copy_server, guard, replication, standby, start, stream};
use crate::connector::{Finding, Findings};
use crate::error::{Error, Result};
use crate::sources::database::{SourceSchema, advise_on_types};

const OLDEST_VERSION: i32 = 14;
/// For each major version, the first minor release without a known bug in logical decoding. Earlier releases can miss
/// that a table was added to a publication while a transaction wrote to it.
const FIRST_FIXED_RELEASES: [i32; 4] = [140_018, 150_013, 160_009, 170_005];

impl PostgresSource {
    pub(super) async fn check_requirements(&self, host: &Host, findings: &mut Findings) -> Result<()> {
        let Host { server, connection, instance: Instance { version, is_standby, .. } } = host;
        if *version < OLDEST_VERSION {
            return Err(Error::setup(format!("Postgres {version} is not supported"))
                .help(format!("use {OLDEST_VERSION} or newer")));
        }
        let role = if *is_standby { "standby" } else { "primary" };
        findings.pass(format!("the server is a {role} of Postgres {version}"));
        let wal_level: String = connection.query_one("SELECT current_setting('wal_level')", &[]).await?.get(0);
        match wal_level.as_str() {
            "logical" => findings.pass("wal_level is logical"),
            _ => findings.problem(
                Error::setup(format!("the server's wal_level is {wal_level}, so it has no logical log to follow"))
                    .help("run `ALTER SYSTEM SET wal_level = logical` and restart the server")
                    .fixed_by("ALTER SYSTEM SET wal_level = logical"),
            ),
        }
        // Hosted servers have their own ways of granting replication, so the only reliable check is to try it.
        match replication::check_access(server).await {
            Ok(()) => findings.pass("the user may read the log"),
            Err(error) => {
                findings.problem(self.replication_grant(connection).await?.into_iter().fold(error, Error::fixed_by))
            }
        }
        if let Some(name) = self.config.publication.as_ref().filter(|_| !self.config.publication_is_optional) {
            let publication = Publication { name: name.clone(), ours: false };
            if let Err(missing) = publication.require_existing(&publication.read(connection).await?) {
                findings.problem(missing);
            }
        }
        Ok(())
    }

    /// The statement that lets the user read the log, unless the user has that right already.
    async fn replication_grant(&self, connection: &Connection) -> Result<Option<String>> {
        let sql = "SELECT to_regrole('rds_replication') IS NOT NULL FROM pg_roles
                   WHERE rolname = current_user AND NOT rolreplication AND NOT rolsuper";
        let user = quote_identifier(&self.config.server.username);
        Ok(connection.query_all(sql, &[]).await?.pop().map(|row| match row.get(0) {
            true => format!("GRANT rds_replication TO {user}"),
            false => format!("ALTER ROLE {user} REPLICATION"),
        }))
    }

    pub(super) async fn advise(&self, connection: &Connection, findings: &mut Findings) -> Result<()> {
        findings.encoding_statement = Some("SET client_encoding = 'UTF8'");
        let given = start::given_publication(&self.config, None, connection).await?;
        let (is_given, mut selection) = (given.is_some(), self.first_run_selection(connection).await?);
        advise_on_release_and_standby(connection, findings).await?;
        self.advise_on_server(connection, is_given, findings).await?;
        let leaves_tables_out =
            !selection.excluded.is_empty() || (selection.publication.exists && !selection.unpublished.is_empty());
        let checker = TableChecker { connection, server: &self.config.server, publishes: !is_given, leaves_tables_out };
        if let Some(name) = given {
            let publication = Publication { name, ours: false };
            if let Err(missing) = publication.require_existing(&selection.publication) {
                return checker.examine_missing_publication(&publication.name, missing, findings).await;
            }
            let fact = format!("the publication {} has every kind of change", publication.name);
            findings.record_check(fact, publication.require_all_changes(&selection.publication));
        }
        for (id, refusal) in selection.refusals {
            findings.add(Finding::problem(refusal).about_table(id, "tables are published only in part"));
        }
        // Once its filter is lifted, a table has to meet the same requirements as the others.
        selection.selected.append(&mut selection.filtered);
        for id in &selection.without_columns {
            let warning =
                Finding::warning(format!("{id} is left out until it has a column"), "add one, or drop the table");
            findings.add(warning.about_table(id, "tables are left out until they have a column"));
        }
        checker.examine(&selection.selected, findings).await?;
        let plans = (selection.selected.iter())
            .map(|(id, selected)| (id.clone(), selected.source_schema.plan(id, &self.config.server.mapping)));
        advise_on_types(findings, &Vec::from_iter(plans));
        if !is_given {
            guard::advise(connection, findings).await?;
        }
        Ok(())
    }

    /// Checks the standby that the pipeline reads or copies from, and says what a failover would cost.
    pub(super) async fn advise_on_standbys(&self, host: &Host, findings: &mut Findings) -> Result<()> {
        let is_given = start::given_publication(&self.config, None, &host.connection).await?.is_some();
        if let Err(refusal) = standby::require_followable(host, &self.config.server, is_given) {
            findings.problem(refusal);
        }
        if let Some(replica) = &host.server.copy_from {
            let outcome = copy_server::connect_to_replica(replica, host, None).await.map(drop);
            findings.record_check("the replica for copies has the source's log", outcome);
        }
        standby::advise(host, findings).await
    }

    async fn advise_on_server(&self, connection: &Connection, is_given: bool, findings: &mut Findings) -> Result<()> {
        let sql = "SELECT current_setting('max_replication_slots')::int8, count(*), current_setting('max_slot_wal_keep_size'),
                          has_database_privilege(current_database(), 'CREATE'), current_database()::text,
                          count(*) FILTER (WHERE database = current_database() AND (slot_name = $1 OR slot_name ~ '^inlet_'))
                   FROM pg_replication_slots";
        let row = connection.query_one(sql, &[&self.config.slot]).await?;
        let (most, used, kept, maybe_own): (i64, i64, &str, i64) = (row.get(0), row.get(1), row.get(2), row.get(5));
        let full = format!("all {most} replication slots are in use");
        let raise = format!("ALTER SYSTEM SET max_replication_slots = {}", most + 5);
        let help = format!("run `{raise}` and restart the server");
        match most - used {
            free @ 1.. => findings.pass(format!("{free} of {most} replication slots are free")),
            _ if maybe_own > 0 => {
                findings.add(Finding::warning(format!("{full}, so no new pipeline can start"), help).fixed_by(raise))
            }
            _ => findings.problem(Error::setup(full).help(help).fixed_by(raise)),
        }
        match kept {
            "-1" if self.config.startup != StartupMode::Snapshot => {
                let limit = "ALTER SYSTEM SET max_slot_wal_keep_size = '50GB'; SELECT pg_reload_conf()";
                let warning = Finding::warning(
                    "a slot may hold any amount of log, so a pipeline that stays down fills the server's disk",
                    format!("choose a size that the disk can spare, as in `{limit}`"),
                );
                findings.add(warning.fixed_by(limit).needs_decision(true));
            }
            "-1" => {}
            _ => findings.pass(format!("a slot holds at most {kept} of log; past that, the tables are copied again")),
        }
        if !is_given && !row.get::<_, bool>(3) {
            let (database, user) = (quote_identifier(row.get(4)), quote_identifier(&self.config.server.username));
            findings.problem(
                Error::setup("the user may not create a publication")
                    .help_with_sql(format!("GRANT CREATE ON DATABASE {database} TO {user}")),
            );
        }
        Ok(())
    }
}

async fn advise_on_release_and_standby(connection: &Connection, findings: &mut Findings) -> Result<()> {
    let release: i32 = connection.query_one("SELECT current_setting('server_version_num')::int", &[]).await?.get(0);
    if let Some(fixed) =
        FIRST_FIXED_RELEASES.iter().find(|fixed| *fixed / 10_000 == release / 10_000 && release < **fixed)
    {
        findings.warn(
            "this release of Postgres can leave out the changes of a table that is published while it is being written",
            format!("upgrade to {}.{} or a later minor release", fixed / 10_000, fixed % 10_000),
        );
    }
    if stream::could_be_synchronous(connection).await? {
        findings.pass("synchronous_standby_names matches inlet, which reads so that it never counts as a standby");
    }
    Ok(())
}
