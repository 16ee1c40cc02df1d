//! Finds the tables that a statement can write through triggers, views and stored routines, as far as the user may see
//! their definitions. This module calls all three kinds "programs".

use std::collections::{BTreeMap, BTreeSet};

use mysql_async::Row;

use super::connection::{Connection, quote_table};
use super::names::lowercased;
use crate::changelog::TableId;
use crate::error::{Kind, Result};
use crate::sources::mysql_dialect::sql::{RoutineKind, SqlMode, WriteKind, Writes};

/// What a statement can change, apart from the actions of foreign keys.
#[derive(Default)]
pub struct WriteEffects {
    pub written: BTreeSet<(TableId, WriteKind)>,
    /// If the statement may also change tables that are not in `written`, the reason for that.
    pub incomplete_reason: Option<String>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum StoredProgram {
    Trigger(TableId),
    View(TableId),
    Routine(RoutineKind, TableId),
}

/// A cache of the catalog's triggers, views and routines. It is valid until the binlog has a statement that may change
/// one of them.
pub struct StoredPrograms {
    /// The names of the triggers, by [`lowercased`] table name and event.
    triggers: BTreeMap<(TableId, WriteKind), Vec<TableId>>,
    /// The names of the views, by their [`lowercased`] names.
    views: BTreeMap<TableId, TableId>,
    /// The databases and tables whose triggers the user sees. An empty name stands for all.
    trigger_grants: BTreeSet<TableId>,
    /// The [`lowercased`] names of all routines, if the user sees them all.
    routines: Option<BTreeSet<TableId>>,
    /// What each program that has been read writes and calls. `None` for a program that the user may not read.
    bodies: BTreeMap<StoredProgram, Option<Writes>>,
    /// Whether the catalog has been queried since this flag was last cleared.
    pub has_read_catalog: bool,
}

impl StoredPrograms {
    pub async fn read(connection: &mut Connection) -> Result<Self> {
        let mut triggers = BTreeMap::<_, Vec<_>>::new();
        let sql = "SELECT TRIGGER_SCHEMA, TRIGGER_NAME, EVENT_OBJECT_TABLE, EVENT_MANIPULATION FROM information_schema.TRIGGERS";
        let found = connection.query_catalog::<(String, String, String, String)>(sql, ()).await?;
        let has_all_triggers = found.is_some();
        for (database, name, table, events) in found.unwrap_or_default() {
            for (event, verb) in
                [("INSERT", WriteKind::Insert), ("UPDATE", WriteKind::Update), ("DELETE", WriteKind::Delete)]
            {
                if events.contains(event) {
                    let table = lowercased(&TableId::new(&database, &table));
                    triggers.entry((table, verb)).or_default().push(TableId::new(&database, &name));
                }
            }
        }
        let views = query_names(connection, "SELECT TABLE_SCHEMA, TABLE_NAME FROM information_schema.VIEWS").await?;
        // If a lock has made the list of triggers or views incomplete, any write may run an unknown trigger or go
        // through an unknown view. That is handled as if the user could see no triggers.
        let trigger_grants = match has_all_triggers && views.is_some() {
            true => granted_scopes(connection, "TRIGGER").await?,
            false => BTreeSet::new(),
        };
        // The list of routines is used only if the user has a global SELECT grant, and so sees them all.
        let routines = match granted_scopes(connection, "SELECT").await?.contains(&TableId::new("", "")) {
            true => {
                query_names(connection, "SELECT ROUTINE_SCHEMA, ROUTINE_NAME FROM information_schema.ROUTINES").await?
            }
            false => None,
        };
        Ok(Self {
            triggers,
            views: views.into_iter().flatten().map(|view| (lowercased(&view), view)).collect(),
            trigger_grants,
            routines: routines.map(|routines| routines.iter().map(lowercased).collect()),
            bodies: BTreeMap::new(),
            has_read_catalog: true,
        })
    }

    pub async fn effects_of(&mut self, connection: &mut Connection, statement: &Writes) -> Result<WriteEffects> {
        let (mut effects, mut pending, mut seen) = (WriteEffects::default(), vec![statement.clone()], BTreeSet::new());
        while let Some(writes) = pending.pop() {
            // The programs to examine next. A view that is written to is paired with the kind of write.
            let mut programs = Vec::new();
            for (target, verb) in writes.targets {
                let name = lowercased(&target);
                match self.views.get(&name) {
                    Some(view) => programs.push((StoredProgram::View(view.clone()), Some(verb))),
                    None if self.sees_triggers_of(&name) => {
                        let triggers = self.triggers.get(&(name, verb)).into_iter().flatten();
                        programs.extend(triggers.map(|trigger| (StoredProgram::Trigger(trigger.clone()), None)));
                    }
                    None => effects.incomplete_reason = Some(format!("the user may not see the triggers of {target}")),
                }
                effects.written.insert((target, verb));
            }
            // A view that is only read can call a function.
            let views = writes.sources.iter().filter_map(|source| self.views.get(&lowercased(source)));
            programs.extend(views.map(|view| (StoredProgram::View(view.clone()), None)));
            for (kind, name) in writes.calls {
                // A function that the catalog lacks is built in, and is skipped. A procedure that the catalog lacks is
                // part of a package.
                let is_absent = self.routines.as_ref().is_some_and(|all| !all.contains(&lowercased(&name)));
                if kind == RoutineKind::Procedure || !is_absent {
                    programs.push((StoredProgram::Routine(kind, name), None));
                }
            }
            for (program, verb) in programs {
                if !seen.insert((program.clone(), verb)) {
                    continue;
                }
                let Some(mut body) = self.body(connection, &program).await? else {
                    effects.incomplete_reason =
                        Some(format!("the user may not see what {} does", program.kind_and_name().1));
                    continue;
                };
                // A write to a view can change any table that the view reads.
                body.targets.extend(
                    verb.into_iter().flat_map(|verb| body.sources.iter().map(move |source| (source.clone(), verb))),
                );
                pending.push(body);
            }
        }
        Ok(effects)
    }

    fn sees_triggers_of(&self, table: &TableId) -> bool {
        [TableId::new("", ""), TableId::new(&table.database, ""), table.clone()]
            .iter()
            .any(|scope| self.trigger_grants.contains(scope))
    }

    /// Reads what a program writes and calls. The text in `information_schema` has lost its escapes, so this uses `SHOW
    /// CREATE`.
    async fn body(&mut self, connection: &mut Connection, program: &StoredProgram) -> Result<Option<Writes>> {
        if let Some(body) = self.bodies.get(program) {
            return Ok(body.clone());
        }
        let (kind, name) = program.kind_and_name();
        let row = match connection.query_one::<Row>(&format!("SHOW CREATE {kind} {}", quote_table(name)), ()).await {
            Err(error) if error.kind() == Kind::Unreachable && !connection.last_error_is_lock_timeout() => {
                return Err(error);
            }
            row => row.ok(),
        };
        let text = |column: usize| row.as_ref()?.get_opt::<String, _>(column)?.ok();
        // For a view, the second column of the answer is the definition. For other programs, it is their `sql_mode`,
        // and the third is the definition.
        let definition = match program {
            StoredProgram::View(_) => text(1).zip(Some(SqlMode::default())),
            _ => text(2).zip(text(1).and_then(|names| SqlMode::from_names(&names))),
        };
        let body = definition.map(|(sql, mode)| Writes::parse(&sql, &name.database, mode));
        self.bodies.insert(program.clone(), body.clone());
        self.has_read_catalog = true;
        Ok(body)
    }
}

impl StoredProgram {
    fn kind_and_name(&self) -> (&'static str, &TableId) {
        match self {
            Self::Trigger(name) => ("TRIGGER", name),
            Self::View(name) => ("VIEW", name),
            Self::Routine(RoutineKind::Function, name) => ("FUNCTION", name),
            Self::Routine(RoutineKind::Procedure, name) => ("PROCEDURE", name),
        }
    }
}

/// Returns `None` if a locked table has made the result incomplete.
async fn query_names(connection: &mut Connection, sql: &str) -> Result<Option<Vec<TableId>>> {
    let rows = connection.query_catalog::<(String, String)>(sql, ()).await?;
    Ok(rows.map(|rows| rows.into_iter().map(|(database, name)| TableId::new(database, name)).collect()))
}

/// Returns the databases and tables on which the account itself has a privilege, by [`lowercased`] name. An empty name
/// stands for all. The result omits privileges that come through a role or a wildcard pattern. It also omits a global
/// grant if `partial_revokes` allows exceptions to it.
async fn granted_scopes(connection: &mut Connection, privilege: &str) -> Result<BTreeSet<TableId>> {
    let (account, mut granted) = (connection.account().await?, BTreeSet::new());
    let has_exceptions =
        connection.query_all::<(String, String)>("SHOW GLOBAL VARIABLES LIKE 'partial_revokes'", ()).await?;
    let has_exceptions = has_exceptions.iter().any(|(_, value)| value == "ON");
    for (columns, view) in [("'', ''", "USER"), ("TABLE_SCHEMA, ''", "SCHEMA"), ("TABLE_SCHEMA, TABLE_NAME", "TABLE")] {
        let sql = format!(
            "SELECT {columns} FROM information_schema.{view}_PRIVILEGES WHERE GRANTEE = ? AND PRIVILEGE_TYPE = ?"
        );
        for (database, table) in connection.query_all::<(String, String)>(&sql, (&account, privilege)).await? {
            if !(database.is_empty() && has_exceptions) {
                granted.insert(lowercased(&TableId::new(database.replace("\\_", "_"), table)));
            }
        }
    }
    Ok(granted)
}
