//! Checks the requirements on the server and its tables, and gives advice beyond them.

use super::config::StartupMode;
use super::connection::{Connection, qualified_name, quote_identifier};
use super::publication::Publication;
use super::selection::SelectedTable;
use super::{PostgresSource, guard, replication, start, stream};
use crate::changelog::TableId;
use crate::connector::Findings;
use crate::error::{Error, Result};
use crate::sources::database::{SourceSchema, advise_on_types};

const OLDEST_VERSION: i32 = 14;
/// For each major version, the first minor release without a known bug in logical decoding. Earlier releases can miss
/// that a table was added to a publication while a transaction wrote to it.
const FIRST_FIXED_RELEASES: [i32; 4] = [140_018, 150_013, 160_009, 170_005];

impl PostgresSource {
    pub(super) async fn check_requirements(&self, connection: &Connection, findings: &mut Findings) -> Result<()> {
        let settings = "SELECT current_setting('server_version_num')::int / 10000, current_setting('wal_level'), pg_is_in_recovery()";
        let settings = connection.query_one(settings, &[]).await?;
        let (version, wal_level): (i32, String) = (settings.get(0), settings.get(1));
        if version < OLDEST_VERSION {
            return Err(Error::setup(format!("Postgres {version} is not supported"))
                .help(format!("use {OLDEST_VERSION} or newer")));
        } else if settings.get(2) {
            return Err(Error::setup("the server is a standby, which is not supported").help("sync from the primary"));
        }
        findings.pass(format!("the server is a primary of Postgres {version}"));
        match wal_level.as_str() {
            "logical" => findings.pass("wal_level is logical"),
            _ => findings.problem(
                Error::setup(format!("the server's wal_level is {wal_level}, so it has no logical log to follow"))
                    .help("run `ALTER SYSTEM SET wal_level = logical` and restart the server"),
            ),
        }
        // Hosted servers have their own ways of granting replication, so the only reliable check is to try it.
        findings.record_check("the user may read the log", replication::check_access(&self.config.server).await);
        // A named publication is *optional* if Debezium would create it when it is missing. inlet then creates its own.
        if let Some(name) = self.config.publication.as_ref().filter(|_| !self.config.publication_is_optional) {
            let publication = Publication { name: name.clone(), ours: false };
            return publication.require_existing(&publication.read(connection).await?);
        }
        self.check_readable(connection, findings).await
    }

    async fn check_readable(&self, connection: &Connection, findings: &mut Findings) -> Result<()> {
        for (id, selected) in &self.first_run_selection(connection).await?.selected {
            if let Err(refusal) = selected.require_access(id, &self.config.server) {
                findings.problem(refusal);
            }
        }
        Ok(())
    }

    pub(super) async fn advise(&self, connection: &Connection, findings: &mut Findings) -> Result<()> {
        // A *given* publication is one that the user supplies. Without one, inlet creates and maintains its own.
        let given = start::given_publication(&self.config, None, connection).await?;
        let (is_given, selection) = (given.is_some(), self.first_run_selection(connection).await?);
        if let Some(name) = given {
            let publication = Publication { name, ours: false };
            publication.require_all_changes(&selection.publication)?;
            findings.pass(format!("the publication {} has every kind of change", publication.name));
        }
        if is_given && !self.config.publication_is_optional {
            self.check_readable(connection, findings).await?;
        }
        advise_on_release_and_standby(connection, findings).await?;
        self.advise_on_server(connection, is_given, findings).await?;
        let (tables, mut plans, before) = (selection.selected, Vec::new(), findings.0.len());
        selection.refusal_errors.into_iter().for_each(|refusal| findings.problem(refusal));
        for id in &selection.without_columns {
            findings.warn(format!("{id} is left out until it has a column"), "add one, or drop the table");
        }
        for (id, selected) in &tables {
            self.advise_on_access(connection, (id, selected), is_given, findings).await?;
            if selected.catalog_table.readable
                && let Err(refusal) = selected.require_readable(id, &self.config.server)
            {
                findings.problem(refusal);
            }
            let table = &selected.source_schema;
            if let Some(limitation) = &selected.limitation {
                let help = match &limitation.remedy {
                    Some(remedy) => format!("run `{remedy}`"),
                    None => format!("if the table is large and not needed, leave it out with --exclude '{id}'"),
                };
                findings.warn(limitation.describe(id), help);
            } else if table.key.is_empty() {
                let key = "ADD COLUMN row_id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY";
                findings.warn(
                    format!("{id} has no key, so it is copied in one snapshot, and each delete is a search"),
                    format!("run `ALTER TABLE {} {key}`", qualified_name(id)),
                );
            }
            plans.push((id.clone(), table.plan(id, &self.config.server.mapping)));
        }
        if tables.is_empty() {
            findings.warn("no table is selected", "check the database's name, the patterns and the publication");
        } else if findings.0.len() == before {
            findings.pass(format!("each table has a key that its log carries ({} in all)", tables.len()));
        }
        advise_on_types(findings, &plans);
        if !is_given {
            guard::advise(connection, findings).await?;
        }
        Ok(())
    }

    async fn advise_on_server(&self, connection: &Connection, is_given: bool, findings: &mut Findings) -> Result<()> {
        let sql = "SELECT current_setting('max_replication_slots')::int8, count(*), current_setting('max_slot_wal_keep_size'),
                          has_database_privilege(current_database(), 'CREATE'), current_database()::text,
                          count(*) FILTER (WHERE database = current_database() AND (slot_name = $1 OR slot_name ~ '^inlet_'))
                   FROM pg_replication_slots";
        let row = connection.query_one(sql, &[&self.config.slot]).await?;
        let (most, used, kept, maybe_own): (i64, i64, &str, i64) = (row.get(0), row.get(1), row.get(2), row.get(5));
        let (full, raise) = (
            format!("all {most} replication slots are in use"),
            format!("run `ALTER SYSTEM SET max_replication_slots = {}` and restart the server", most + 5),
        );
        match most - used {
            free @ 1.. => findings.pass(format!("{free} of {most} replication slots are free")),
            _ if maybe_own > 0 => findings.warn(format!("{full}, so no new pipeline can start"), raise),
            _ => findings.problem(Error::setup(full).help(raise)),
        }
        match kept {
            "-1" if self.config.startup != StartupMode::Snapshot => findings.warn(
                "a slot may hold any amount of log, so a pipeline that stays down fills the server's disk",
                "choose a size that the disk can spare, as in `ALTER SYSTEM SET max_slot_wal_keep_size = '50GB'; SELECT pg_reload_conf()`",
            ),
            "-1" => {}
            _ => findings.pass(format!("a slot holds at most {kept} of log; past that, the tables are copied again")),
        }
        if !is_given && !row.get::<_, bool>(3) {
            let (database, user) = (quote_identifier(row.get(4)), quote_identifier(&self.config.server.username));
            findings.problem(
                Error::setup("the user may not create a publication")
                    .help(format!("run `GRANT CREATE ON DATABASE {database} TO {user}`")),
            );
        }
        Ok(())
    }

    async fn advise_on_access(
        &self,
        connection: &Connection,
        (id, selected): (&TableId, &SelectedTable),
        is_given: bool,
        findings: &mut Findings,
    ) -> Result<()> {
        let sql = "SELECT pg_has_role(relowner, 'USAGE'), row_security_active(oid) FROM pg_class WHERE oid = $1";
        let (rows, user) = (
            connection.query_all(sql, &[&selected.source_schema.oid]).await?,
            quote_identifier(&self.config.server.username),
        );
        let Some(row) = rows.first() else { return Ok(()) };
        if !is_given && selected.catalog_table.is_publishable() && !row.get::<_, bool>(0) {
            findings.problem(Error::setup(format!("the user does not own {id}, and so cannot publish it")).help(format!(
                "run `ALTER TABLE {} OWNER TO {user}`; or have its owner create a publication, and add ?publication=NAME to the URL",
                qualified_name(id)
            )));
        }
        if row.get(1) {
            findings.problem(
                Error::setup(format!("row security would hide rows of {id} from the copy"))
                    .help(format!("run `ALTER ROLE {user} BYPASSRLS`")),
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
