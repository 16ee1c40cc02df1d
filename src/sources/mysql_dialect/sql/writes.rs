//! Finds the tables that a statement may write and the routines that it may call. The same works for the body of a
//! trigger, a routine or a view. The result may name too much, such as an alias or a table that is only joined, but
//! never too little.

use std::collections::BTreeSet;

use super::cursor::Cursor;
use super::lexer::{SqlMode, Token, tokenize};
use crate::changelog::TableId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WriteKind {
    Insert,
    Update,
    Delete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RoutineKind {
    Function,
    Procedure,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Writes {
    /// Tables or views, each with what is done to its rows.
    pub targets: BTreeSet<(TableId, WriteKind)>,
    /// Tables or views that follow a `FROM`.
    pub sources: BTreeSet<TableId>,
    /// Every called name that may be a stored routine.
    pub calls: BTreeSet<(RoutineKind, TableId)>,
}

const MODIFIERS: &[&str] = &["low_priority", "high_priority", "delayed", "quick", "ignore", "into"];
/// The keywords that end a list of tables.
const TABLE_LIST_TERMINATORS: &[&str] =
    &["where", "set", "select", "update", "delete", "returning", "limit", "group by"];
const MAX_JOIN_DEPTH: usize = 64;
/// Keywords, types and common built-in functions that a parenthesis follows. A stored function with such a name has to
/// be called with its database.
const BUILT_IN_NAMES: &str = "abs all and any as avg between bigint binary by case cast ceil char char_length coalesce concat \
    concat_ws convert count curdate current_date current_timestamp current_user curtime date date_add date_format \
    date_sub datediff datetime day decimal distinct else elseif exists floor from from_unixtime greatest group_concat \
    having hex if ifnull in index insert int interval is join json_array json_extract json_object json_remove \
    json_replace json_set json_unquote key last_insert_id least left length like lower lpad max md5 min mod month not \
    now nullif on or over partition rand recursive repeat replace return right round row row_number rpad select set \
    sha1 sha2 substr substring sum sysdate then timestamp timestampdiff tinyint trim unhex union unix_timestamp update \
    upper user using utc_timestamp uuid uuid_to_bin value values varbinary varchar when where while year";

impl Writes {
    /// Parses a statement or a body. Names without a database are in `database`.
    pub fn parse(sql: &str, database: &str, mode: SqlMode) -> Self {
        Self::from_cursor(Cursor { tokens: &tokenize(sql, mode), database })
    }

    pub(super) fn from_cursor(mut cursor: Cursor) -> Self {
        let mut writes = Self::default();
        let mut inserted = None;
        while !cursor.is_done() {
            // These words also have uses that write nothing: in functions, locking reads and a trigger's header.
            if cursor.eat_any(&["insert (", "replace (", "for update", "insert on", "update on", "delete on"]) {
                continue;
            } else if cursor.eat("on duplicate key update") {
                writes.add(inserted.clone(), &[WriteKind::Update]);
            } else if cursor.eat("into table") {
                // This is a LOAD DATA statement, which may also replace rows.
                writes.add(cursor.table(), &[WriteKind::Insert, WriteKind::Update, WriteKind::Delete]);
            } else if cursor.peek_any(&["insert", "replace"]) && !cursor.peek_any(&["replace into table"]) {
                let replaces = cursor.next_token().is_some_and(|word| word.is_keyword("replace"));
                while cursor.eat_any(MODIFIERS) {}
                inserted = cursor.table();
                let kinds = [WriteKind::Insert, WriteKind::Update, WriteKind::Delete];
                writes.add(inserted.clone(), if replaces { &kinds } else { &kinds[..1] });
            } else if cursor.peek_any(&["update", "delete"]) {
                let kind = if cursor.next_token().is_some_and(|word| word.is_keyword("update")) {
                    WriteKind::Update
                } else {
                    WriteKind::Delete
                };
                while cursor.eat_any(MODIFIERS) {}
                writes.add(table_list(cursor, 0), &[kind]);
            } else if cursor.eat("from") {
                writes.sources.extend(table_list(cursor, 0));
            } else if cursor.eat("procedure") {
                // The name in a procedure's header is not a call.
                cursor.table();
            } else if cursor.eat("call") {
                writes.calls.extend(cursor.table().map(|name| (RoutineKind::Procedure, name)));
            } else {
                writes.calls.extend(take_name_or_call(&mut cursor).map(|name| (RoutineKind::Function, name)));
            }
        }
        writes
    }

    fn add(&mut self, tables: impl IntoIterator<Item = TableId>, kinds: &[WriteKind]) {
        for table in tables {
            self.targets.extend(kinds.iter().map(|kind| (table.clone(), *kind)));
        }
    }

    /// Whether the statement names anything in a database for which `is_wanted` holds.
    pub fn names_database(&self, is_wanted: impl Fn(&str) -> bool) -> bool {
        let (targets, calls) = (self.targets.iter().map(|target| &target.0), self.calls.iter().map(|call| &call.1));
        targets.chain(calls).chain(&self.sources).any(|id| is_wanted(&id.database))
    }
}

/// Consumes at least one token. If the tokens start a call that may be to a stored function, returns the function's
/// name.
fn take_name_or_call(cursor: &mut Cursor) -> Option<TableId> {
    let first = cursor.next_token()?;
    let name = first.name()?;
    if cursor.eat(".") {
        let second = cursor.name()?;
        return cursor.peek_any(&["("]).then(|| TableId::new(name, second));
    }
    let is_stored = cursor.peek_any(&["("]) && !BUILT_IN_NAMES.split(' ').any(|word| first.is_keyword(word));
    is_stored.then(|| TableId::new(cursor.database, name))
}

/// Returns the tables in a list with commas and joins, as in an UPDATE. Tables in subqueries are not included.
fn table_list(mut cursor: Cursor, depth: usize) -> Vec<TableId> {
    let (mut tables, mut expects_table) = (Vec::new(), true);
    while !cursor.is_done() && !cursor.peek_any(TABLE_LIST_TERMINATORS) && !cursor.peek_any(&[")"]) {
        if cursor.peek_any(&["("]) {
            let Some(group) = cursor.parenthesized() else { break };
            // The server joins no more tables than this limit, so deeper nesting can be ignored.
            if std::mem::take(&mut expects_table) && depth < MAX_JOIN_DEPTH {
                tables.extend(table_list(group, depth + 1));
            }
        } else if cursor.eat_any(&[",", "join", "straight_join", "from", "{ oj"]) {
            // `{ oj` starts an outer join in ODBC syntax.
            expects_table = true;
        } else if cursor.eat("using") {
            expects_table = !cursor.peek_any(&["("]);
        } else if std::mem::take(&mut expects_table) {
            tables.extend(cursor.table());
        } else if cursor.next_token() == Some(&Token::Symbol('.')) {
            // After a dot, a keyword is a column's name.
            cursor.next_token();
        }
    }
    tables
}

#[cfg(test)]
mod tests {
    use super::*;

    fn describe(sql: &str) -> String {
        let writes = Writes::parse(sql, "d", SqlMode::default());
        let targets = writes.targets.iter().map(|(table, verb)| format!("{verb:?} {table}"));
        Vec::from_iter(targets.chain(writes.calls.iter().map(|(kind, name)| format!("{kind:?} {name}")))).join(", ")
    }

    #[test]
    fn written_tables_exclude_read_tables() {
        for (sql, expected) in [
            ("INSERT IGNORE INTO t(a) SELECT REPLACE(b, 'update x', '') FROM big FOR UPDATE", "Insert d.t"),
            ("insert o.`t` values (now()) on duplicate key update a = f(1)", "Insert o.t, Update o.t, Function d.f"),
            ("REPLACE t SET a = 1", "Insert d.t, Update d.t, Delete d.t"),
            ("UPDATE t SET a = 1, b = (SELECT max(b) FROM big)", "Update d.t"),
            (
                "UPDATE (a x JOIN b USING (id)) JOIN c ON x.set = c.id, o.e SET x.n = 1",
                "Update d.a, Update d.b, Update d.c, Update o.e",
            ),
            ("UPDATE a JOIN (SELECT id FROM big) s ON (a.id, 1) = (s.id, 1) SET n = 1", "Update d.a"),
            ("DELETE FROM t WHERE id IN (SELECT id FROM big)", "Delete d.t"),
            ("DELETE x.* FROM t x, u", "Delete d.t, Delete d.u"),
            ("DELETE FROM x.* USING t x JOIN u", "Delete d.t, Delete d.u"),
            ("LOAD DATA INFILE 'f' REPLACE INTO TABLE `t` (a)", "Insert d.t, Update d.t, Delete d.t"),
            ("CREATE PROCEDURE `p`() UPDATE t SET a = 1", "Update d.t"),
            ("SELECT `o`.`f`(1)", "Function o.f"),
            (
                "CREATE TRIGGER g AFTER UPDATE ON t FOR EACH ROW BEGIN DELETE FROM a; CALL p; INSERT b VALUES (NEW.id); END",
                "Delete d.a, Insert d.b, Procedure d.p",
            ),
        ] {
            assert_eq!(describe(sql), expected, "{sql}");
        }
    }
}
