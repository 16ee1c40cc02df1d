//! Checks that the user may read and publish the selected tables, and that the log has all of their changes.

use std::collections::{BTreeMap, BTreeSet};

use super::catalog::{CatalogTable, LogLimitation};
use super::connection::{Connection, qualified_name, quote_identifier};
use super::publication::Publication;
use super::selection::{self, SelectedTable};
use crate::changelog::TableId;
use crate::connector::{Finding, Findings};
use crate::error::{Error, Result};
use crate::sources::database::{ServerConfig, advise_on_missing_key};

/// Returns a row for each of the given relations that the user does not own. The row says whether the owner already has
/// all of the user's rights, as a superuser does.
const FOREIGN_OWNERS_SQL: &str = "
    SELECT format('%s.%I', relnamespace::regnamespace, relname), pg_get_userbyid(relowner)::text,
           pg_has_role(relowner, current_user, 'MEMBER'), current_setting('server_version_num')::int >= 160000,
           (SELECT rolinherit FROM pg_roles WHERE rolname = current_user)
    FROM pg_class WHERE oid = ANY ($1) AND NOT pg_has_role(relowner, 'USAGE') ORDER BY oid";
/// Returns each pair of owner and schema among the given tables for which the user could not read a new table that this
/// owner creates in this schema.
const MISSING_DEFAULT_PRIVILEGES_SQL: &str = "
    SELECT DISTINCT pg_get_userbyid(c.relowner)::text, n.nspname::text
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.oid = ANY ($1) AND NOT pg_has_role(c.relowner, 'USAGE') AND NOT pg_has_role('pg_read_all_data', 'USAGE')
      AND NOT EXISTS (
          SELECT FROM pg_default_acl d, aclexplode(d.defaclacl) a
          WHERE d.defaclrole = c.relowner AND d.defaclnamespace IN (0, n.oid) AND d.defaclobjtype = 'r'
            AND a.privilege_type = 'SELECT' AND CASE a.grantee WHEN 0 THEN true ELSE pg_has_role(a.grantee, 'USAGE') END)
    ORDER BY 1, 2";

pub struct TableChecker<'a> {
    pub connection: &'a Connection,
    pub server: &'a ServerConfig,
    /// Whether inlet adds the tables to publications of its own, which only their owner may do.
    pub publishes: bool,
    /// Whether the patterns or a given publication leave some of the database's tables out.
    pub leaves_tables_out: bool,
}

impl TableChecker<'_> {
    pub async fn examine(&self, tables: &BTreeMap<TableId, SelectedTable>, findings: &mut Findings) -> Result<()> {
        let before = findings.all.len();
        for (id, selected) in tables {
            if let Err(refusal) = selected.require_readable(id, self.server) {
                findings.add(Finding::problem(refusal).about_table(id, "tables may not be read by the user"));
            }
            if let Err(refusal) = selected.require_all_rows(id, self.server) {
                findings
                    .add(Finding::problem(refusal).about_table(id, "tables have row security that would hide rows"));
            }
            let found = &selected.catalog_table;
            // A table that the user may not publish has a limitation for that reason, which would hide any other.
            let is_publishable = !self.publishes || self.check_ownership(id, found, findings).await?;
            let remaining = found.log_limitation();
            match if is_publishable { &selected.limitation } else { &remaining } {
                Some(limitation) => findings.add(limitation_warning(id, found, limitation)),
                None if selected.source_schema.key.is_empty() => {
                    let key = "ADD COLUMN row_id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY";
                    advise_on_missing_key(findings, id, &format!("ALTER TABLE {} {key}", qualified_name(id)));
                }
                None => {}
            }
        }
        if tables.is_empty() {
            findings.warn("no table is selected", "check the database's name, the patterns and the publication");
        } else if findings.all.len() == before {
            findings.pass(format!("each table has a key that its log carries ({} in all)", tables.len()));
        }
        self.advise_on_future_tables(tables, findings).await
    }

    /// Reports that the given publication does not exist, with the statement that creates it for the selected tables.
    pub async fn examine_missing_publication(&self, name: &str, error: Error, findings: &mut Findings) -> Result<()> {
        let own = Publication { name: String::new(), ours: true };
        let excluded = |id: &_, found: &_| selection::excluded_by_globs(self.server, id, found);
        let mut tables =
            selection::read(self.connection, self.server, &own, &BTreeSet::new(), &excluded).await?.selected;
        let (mut problem, mut names) = (Finding::problem(error), Vec::new());
        for (id, selected) in &mut tables {
            selected.limitation = selected.catalog_table.log_limitation();
            // The application cannot update a published table that has no replica identity. So a table gets one first,
            // or else it is left out.
            if let Some(limitation) = &selected.limitation {
                let Some(statements) = routine_remedy(&selected.catalog_table, limitation) else { continue };
                problem = problem.fixed_by(statements);
            }
            names.push(format!("ONLY {}", qualified_name(id)));
        }
        let list = if names.is_empty() { String::new() } else { format!(" FOR TABLE {}", names.join(", ")) };
        let name = quote_identifier(name);
        findings
            .add(problem.fixed_by(format!("CREATE PUBLICATION {name}{list} WITH (publish_via_partition_root = true)")));
        self.examine(&tables, findings).await
    }

    fn user(&self) -> String {
        quote_identifier(&self.server.username)
    }

    /// Returns whether the user owns the table, and each partition that needs its own entry in the publication. If not,
    /// this adds a problem to the `findings`.
    async fn check_ownership(&self, id: &TableId, found: &CatalogTable, findings: &mut Findings) -> Result<bool> {
        let mut oids = Vec::from_iter(found.is_publishable().then_some(found.oid));
        if found.partitioned && !found.partitions_inherit_identity() {
            oids.extend(found.members.iter().map(|member| member.storage.oid));
        }
        let (user, mut statements) = (self.user(), indexmap::IndexSet::new());
        for row in self.connection.query_all(FOREIGN_OWNERS_SQL, &[&oids]).await? {
            let (relation, owner): (&str, _) = (row.get(0), quote_identifier(row.get(1)));
            let (has_users_rights, has_grant_options, inherits): (bool, bool, bool) =
                (row.get(2), row.get(3), row.get(4));
            // Taking a table from an ordinary role would lock the application out of it. Membership in a superuser's
            // role would give the user far more than it needs.
            statements.insert(match has_users_rights {
                true => format!("ALTER TABLE {relation} OWNER TO {user}"),
                false if has_grant_options => format!("GRANT {owner} TO {user} WITH INHERIT TRUE, SET FALSE"),
                false if inherits => format!("GRANT {owner} TO {user}"),
                false => format!("GRANT {owner} TO {user}; ALTER ROLE {user} INHERIT"),
            });
        }
        if statements.is_empty() {
            return Ok(true);
        }
        let statements = Vec::from_iter(statements).join("; ");
        let problem = Error::setup(format!("the user does not own {id}, and so cannot publish it"))
            .help(format!(
                "run `{statements}`, which also lets the user write the table; or have its owner create a publication, \
                 and add ?publication=NAME to the URL"
            ))
            .fixed_by(statements);
        findings.add(
            Finding::problem(problem).about_table(id, "tables cannot be published, as the user does not own them"),
        );
        Ok(false)
    }

    /// A grant covers only the tables that exist. Default privileges cover those that a role creates later.
    async fn advise_on_future_tables(
        &self,
        tables: &BTreeMap<TableId, SelectedTable>,
        findings: &mut Findings,
    ) -> Result<()> {
        let oids = Vec::from_iter(tables.values().map(|selected| selected.catalog_table.oid));
        // A user who excludes tables or columns may not want inlet to be able to read every new table.
        let columns = &self.server.selection.columns;
        let is_restricted = self.leaves_tables_out || tables.keys().any(|id| columns.may_exclude_in(id));
        for row in self.connection.query_all(MISSING_DEFAULT_PRIVILEGES_SQL, &[&oids]).await? {
            let [owner, schema] = [0_usize, 1].map(|index| quote_identifier(row.get(index)));
            let warning = Finding::warning_with_sql(
                format!("the user could not read a table that {owner} creates later in the schema {schema}"),
                format!(
                    "ALTER DEFAULT PRIVILEGES FOR ROLE {owner} IN SCHEMA {schema} GRANT SELECT ON TABLES TO {}",
                    self.user()
                ),
            );
            let plural_cause = "schemas would get new tables that the user could not read";
            findings
                .add(warning.needs_decision(is_restricted).about_table(format!("{schema} ({owner})"), plural_cause));
        }
        Ok(())
    }
}

/// The limitation's remedy, if it only sets a replica identity. Any other remedy rewrites the table or changes its use.
fn routine_remedy(found: &CatalogTable, limitation: &LogLimitation) -> Option<String> {
    found.identity_statements().filter(|statements| limitation.remedy.as_ref() == Some(statements))
}

fn limitation_warning(id: &TableId, found: &CatalogTable, limitation: &LogLimitation) -> Finding {
    let warning = match &limitation.remedy {
        Some(remedy) => Finding::warning_with_sql(limitation.describe(id), remedy)
            .needs_decision(routine_remedy(found, limitation).is_none()),
        None => Finding::warning(
            limitation.describe(id),
            format!("if the table is large and not needed, leave it out with --exclude '{id}'"),
        ),
    };
    warning.about_table(id, format!("tables are polled, because each {}", limitation.cause))
}
