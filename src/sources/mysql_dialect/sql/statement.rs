//! Classifies a binlog statement by its effect on tables. For a statement that is not fully understood, only the names
//! of its tables are extracted, and those tables are then copied again.

use super::alter::{self, AlterClause};
use super::cursor::Cursor;
use super::lexer::{SqlMode, Token, tokenize};
use super::partitions::{self, PartitionChange};
use super::writes::Writes;
use crate::changelog::TableId;

#[derive(Debug, PartialEq)]
pub enum Statement {
    Begin,
    Commit,
    /// Undoes rows that are already in the binlog. `is_full` is true for a full rollback, which ends the transaction,
    /// and false for a rollback to a savepoint.
    Rollback {
        is_full: bool,
    },
    XaStart,
    XaEnd(String),
    XaCommitOrRollback {
        xid: String,
        committed: bool,
    },
    Create {
        table: TableId,
        like: Option<TableId>,
    },
    Drop(Vec<TableId>),
    DropDatabase(String),
    Truncate(TableId),
    Alter(TableId, Vec<AlterClause>),
    /// May have changed these tables in any way. `renames` is true if the tables or their columns may have been
    /// renamed. In `tables`, the old name of a renamed table is followed by its new one.
    Redefine {
        tables: Vec<TableId>,
        renames: bool,
    },
    /// Only [`classify_row_move`] returns this.
    AlterPartitions(TableId, PartitionChange),
    /// Pairs of an old name and a new name, in the order of the renames. Only [`classify_row_move`] returns this.
    Rename(Vec<TableId>),
    /// Changes rows, and is logged as a statement instead of as row events.
    Write(Writes),
    /// Drops or replaces a trigger, a view or a routine.
    DropStoredProgram,
    Grant,
    /// A statement that is not understood, with all the names in it in lower case.
    Unknown(Vec<String>),
    Unrelated,
}

const WRITE_KEYWORDS: &[&str] =
    &["insert", "replace", "update", "delete", "with", "select", "do", "call", "load", "import"];
const UNRELATED_KEYWORDS: &[&str] =
    &["revoke", "flush", "analyze", "optimize", "savepoint", "release", "set", "install", "uninstall", "rename user"];
/// The kinds of object that CREATE, ALTER and DROP can act on without changing a table's rows or columns.
const OTHER_OBJECTS: &[&str] = &[
    "user",
    "role",
    "view",
    "trigger",
    "procedure",
    "function",
    "event",
    "database",
    "schema",
    "index",
    "server",
    "tablespace",
    "temporary",
    "sequence",
    "package",
    "spatial",
    "resource",
    "instance",
    "logfile",
];

/// Classifies a statement. `database` is the session's current database.
pub fn classify(sql: &str, database: &str, mode: SqlMode) -> Statement {
    let tokens = tokenize(sql, mode);
    let mut cursor = Cursor { tokens: &tokens, database };
    if cursor.eat("set statement") {
        while cursor.next_token().is_some_and(|token| !token.is_keyword("for")) {}
    }
    let names = || tokens.iter().filter_map(Token::name).map(str::to_lowercase);
    match cursor.peek_any(WRITE_KEYWORDS) {
        true => Statement::Write(Writes::from_cursor(cursor)),
        false => parse_statement(cursor).unwrap_or_else(|| Statement::Unknown(names().collect())),
    }
}

/// Classifies a statement that only renames tables, or only changes partitions. [`classify`] says less about such
/// a statement, which is enough for a reader that cannot move rows.
pub fn classify_row_move(sql: &str, database: &str, mode: SqlMode) -> Option<Statement> {
    let tokens = tokenize(sql, mode);
    let mut cursor = Cursor { tokens: &tokens, database };
    if cursor.eat_any(&["rename table", "rename tables"]) {
        return cursor.tables().filter(|names| names.len() % 2 == 0 && cursor.is_done()).map(Statement::Rename);
    }
    let table = cursor.eat("alter table").then(|| cursor.table()).flatten()?;
    if cursor.eat_any(&["rename to", "rename as", "rename"]) {
        return cursor.table().filter(|_| cursor.is_done()).map(|new| Statement::Rename(vec![table, new]));
    }
    Some(Statement::AlterPartitions(table, partitions::parse_change(cursor)?))
}

fn parse_statement(mut cursor: Cursor) -> Option<Statement> {
    let xid = |cursor: Cursor| format!("{:?}", cursor.tokens);
    Some(match () {
        () if cursor.is_done() || cursor.peek_any(UNRELATED_KEYWORDS) => Statement::Unrelated,
        () if cursor.eat("grant") => Statement::Grant,
        () if cursor.eat("begin") => Statement::Begin,
        () if cursor.eat("commit") => Statement::Commit,
        () if cursor.eat("rollback") => Statement::Rollback { is_full: cursor.is_done() },
        () if cursor.eat("xa start") => Statement::XaStart,
        () if cursor.eat("xa end") => Statement::XaEnd(xid(cursor)),
        () if cursor.eat("xa commit") => Statement::XaCommitOrRollback { xid: xid(cursor), committed: true },
        () if cursor.eat("xa rollback") => Statement::XaCommitOrRollback { xid: xid(cursor), committed: false },
        () if cursor.eat_any(&["create table if not exists", "create table"]) => {
            let table = cursor.table()?;
            Statement::Create { table, like: cursor.eat_any(&["like", "( like"]).then(|| cursor.table()).flatten() }
        }
        () if cursor.eat_any(&["truncate table", "truncate"]) => Statement::Truncate(cursor.table()?),
        () if cursor.eat_any(&["drop table", "drop tables"]) => {
            cursor.eat("if exists");
            Statement::Drop(cursor.tables()?)
        }
        () if cursor.eat_any(&[
            "drop database",
            "drop schema",
            "create or replace database",
            "create or replace schema",
        ]) =>
        {
            cursor.eat("if exists");
            Statement::DropDatabase(cursor.name()?)
        }
        () if cursor.eat_any(&["rename table", "rename tables"]) => {
            cursor.eat("if exists");
            Statement::Redefine { tables: cursor.tables()?, renames: true }
        }
        () if cursor.eat_any(&["repair table", "repair tables", "create or replace table"]) => {
            Statement::Redefine { tables: cursor.tables()?, renames: false }
        }
        () if cursor.eat_any(&["alter table", "alter online table"]) => parse_alter_table(cursor, true)?,
        // With IGNORE, the server deletes the rows that would fail the statement.
        () if cursor.eat_any(&["alter ignore table", "alter online ignore table"]) => parse_alter_table(cursor, false)?,
        () if cursor.eat("drop index") => {
            cursor.eat("if exists");
            let index = cursor.name().filter(|_| cursor.eat("on"))?;
            Statement::Alter(cursor.table()?, vec![AlterClause::DropIndex(index)])
        }
        () if cursor.peek_any(&["create", "alter", "drop"]) => {
            let removes = cursor.peek_any(&["create or replace", "alter", "drop"]);
            cursor.next_token();
            let is_object = |token: &&Token| {
                token.is_keyword("table") || OTHER_OBJECTS.iter().any(|object| token.is_keyword(object))
            };
            let object = cursor.tokens.iter().find(is_object)?;
            if removes
                && ["view", "trigger", "procedure", "function", "package"].iter().any(|kind| object.is_keyword(kind))
            {
                return Some(Statement::DropStoredProgram);
            }
            let replaces_index = object.is_keyword("index") && cursor.eat("or replace");
            (!object.is_keyword("table") && !replaces_index).then_some(Statement::Unrelated)?
        }
        () => return None,
    })
}

fn parse_alter_table(mut cursor: Cursor, mut understood: bool) -> Option<Statement> {
    cursor.eat("if exists");
    let table = cursor.table()?;
    let (mut clauses, mut tables) = (Vec::new(), vec![table.clone()]);
    for mut clause in cursor.split_at_commas() {
        // The unqualified parent of a foreign key is in the table's database. Other names are in the session's.
        understood &= alter::parse_clause(Cursor { database: &table.database, ..clause }, &mut clauses).is_some();
        let renames = !clause.peek_any(&["rename column", "rename index", "rename key"]);
        let moves_rows = clause.peek_any(&["exchange partition", "convert partition", "convert table"]);
        if renames && clause.eat_any(&["rename to", "rename as", "rename =", "rename"]) {
            tables.push(clause.table()?);
        } else if moves_rows {
            while !clause.next_token()?.is_keyword("table") {}
            tables.push(clause.table()?);
        }
    }
    let keeps_partitions = cursor.peek_any(&["analyze partition", "optimize partition", "rebuild partition"]);
    let is_about_partitions = |token: &Token| token.is_keyword("partition") || token.is_keyword("partitioning");
    if !keeps_partitions && cursor.tokens.iter().any(is_about_partitions) {
        clauses.push(AlterClause::Repartition);
    }
    let renames = cursor.tokens.iter().any(|token| token.is_keyword("rename") || token.is_keyword("change"));
    Some(if understood { Statement::Alter(table, clauses) } else { Statement::Redefine { tables, renames } })
}

#[cfg(test)]
mod tests {
    use super::super::{ColumnPosition, Literal};
    use super::*;

    fn table(name: &str) -> TableId {
        TableId::new("shop", name)
    }

    fn classify(sql: &str) -> Statement {
        super::classify(sql, "shop", SqlMode::default())
    }

    #[test]
    fn a_clause_is_understood_whole_or_not_at_all() {
        let sql =
            "/* app */ alter TABLE `a``b` ADD x DECIMAL(9,2) DEFAULT -1.5 COMMENT 'a, b' AFTER id, ADD INDEX i (x, y)";
        let Statement::Alter(id, clauses) = classify(sql) else { panic!() };
        let [AlterClause::Add(column, Some(ColumnPosition::After(after)))] = &clauses[..] else { panic!() };
        assert_eq!((id, &**after, &column.default), (table("a`b"), "id", &Some(Literal::Number("-1.5".into()))));
        for clause in [
            "ADD x INT AS (1)",
            "ADD x INT PRIMARY KEY",
            "ADD x INT DEFAULT 'a' 'b'",
            "ADD COLUMN IF NOT EXISTS x INT",
            "DROP PARTITION p",
            "COMMENT 'x' ENGINE = BLACKHOLE",
            "CONVERT TO CHARACTER SET latin1",
            "FROB x",
        ] {
            let expected = Statement::Redefine { tables: vec![table("t")], renames: false };
            assert_eq!(classify(&format!("ALTER TABLE t {clause}")), expected, "{clause}");
        }
    }

    #[test]
    fn statements_name_all_their_tables() {
        let other = || TableId::new("old", "t");
        let redefine = |tables, renames| Statement::Redefine { tables, renames };
        let names = |names: &str| names.split(' ').map(String::from).collect();
        for (sql, expected) in [
            ("RENAME TABLE t TO old.t, n TO t", redefine(vec![table("t"), other(), table("n"), table("t")], true)),
            ("ALTER TABLE t ADD x INT, RENAME TO `old` . t", redefine(vec![table("t"), other()], true)),
            ("ALTER TABLE t EXCHANGE PARTITION p WITH TABLE n", redefine(vec![table("t"), table("n")], false)),
            (
                "DROP TABLE IF EXISTS `t`,`old`.`t` /* generated by server */",
                Statement::Drop(vec![table("t"), other()]),
            ),
            ("-- why\n/*!40000 TRUNCATE t */", Statement::Truncate(table("t"))),
            ("SET STATEMENT lock_wait_timeout = 1 FOR TRUNCATE t NOWAIT", Statement::Truncate(table("t"))),
            ("DROP TRIGGER IF EXISTS t", Statement::DropStoredProgram),
            ("FROBNICATE `T`", Statement::Unknown(names("frobnicate t"))),
            ("CREATE MAGIC TABLE t", Statement::Unknown(names("create magic table t"))),
            ("DROP /*!40005 TEMPORARY */ TABLE t", Statement::Unrelated),
            ("CREATE DEFINER=x PROCEDURE p() TRUNCATE TABLE t", Statement::Unrelated),
            ("GRANT 'unclosed", Statement::Grant),
        ] {
            assert_eq!(classify(sql), expected, "{sql}");
        }
    }
}
