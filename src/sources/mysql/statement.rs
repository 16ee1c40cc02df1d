//! What a statement in the binlog means for the tables. A change that is not fully understood only names its tables,
//! which are then copied again, so nothing is ever guessed.

use super::lexer::{Token, tokens};
use crate::changelog::TableId;

#[derive(Debug, PartialEq)]
pub enum Statement {
    Begin,
    Commit,
    /// Undoes rows that are in the log. `wholly` also ends the transaction.
    Rollback {
        wholly: bool,
    },
    XaStart(String),
    XaVerdict {
        xid: String,
        committed: bool,
    },
    Create(TableId),
    Drop(Vec<TableId>),
    DropDatabase(String),
    Truncate(TableId),
    /// Columns that are NULL in all old rows. With none, the statement changes no rows at all.
    AddColumns(TableId, Vec<NewColumn>),
    Redefine(Vec<TableId>),
    /// Changes rows without logging them. These are all the names in it, and the session's database.
    Write(Vec<String>),
    Unrelated,
}

#[derive(Debug, PartialEq)]
pub struct NewColumn {
    pub name: String,
    /// The type, and the words after it.
    pub definition: Vec<Token>,
    pub place: Place,
}

#[derive(Debug, PartialEq)]
pub enum Place {
    First,
    After(String),
    Last,
}

/// Clauses of ALTER TABLE that leave columns and rows as they are, by their first words.
const HARMLESS: &[&str] = &[
    "add index",
    "add key",
    "add unique",
    "add fulltext",
    "add spatial",
    "add foreign",
    "add check",
    "add partition",
    "drop index",
    "drop key",
    "drop check",
    "rename index",
    "rename key",
    "alter",
    "algorithm",
    "lock",
    "comment",
    "auto_increment",
    "enable keys",
    "disable keys",
    "force",
    "row_format",
    "engine innodb",
    "engine = innodb",
];
const WRITES: &[&str] = &["insert", "replace", "update", "delete", "with", "select", "do", "call", "load", "import"];
const PLAIN_ATTRIBUTES: &[&str] = &["unsigned", "signed", "zerofill", "precision", "null", "default null"];

#[derive(Clone, Copy)]
struct Cursor<'a> {
    tokens: &'a [Token],
    database: &'a str,
}

impl<'a> Cursor<'a> {
    /// Takes the space-separated words and symbols, if they all come next.
    fn eat(&mut self, phrase: &str) -> bool {
        let mut rest = self.tokens;
        let is =
            |token: &Token, word: &str| token.is(word) || matches!(token, Token::Symbol(c) if word.chars().eq([*c]));
        let found = phrase.split(' ').all(|word| rest.split_off_first().is_some_and(|token| is(token, word)));
        self.tokens = if found { rest } else { self.tokens };
        found
    }

    fn eat_any(&mut self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.eat(phrase))
    }

    fn name(&mut self) -> Option<&'a str> {
        self.tokens.split_off_first()?.name()
    }

    fn table(&mut self) -> Option<TableId> {
        self.eat(".");
        let first = self.name()?;
        Some(if self.eat(".") { TableId::new(first, self.name()?) } else { TableId::new(self.database, first) })
    }

    fn tables(&mut self) -> Option<Vec<TableId>> {
        let mut tables = vec![self.table()?];
        while self.eat_any(&[",", "to"]) {
            tables.push(self.table()?);
        }
        Some(tables)
    }

    /// The rest, split at commas outside parentheses.
    fn clauses(self) -> impl Iterator<Item = Cursor<'a>> {
        let mut depth = 0;
        let parts = self.tokens.split(move |token| {
            depth += i32::from(*token == Token::Symbol('(')) - i32::from(*token == Token::Symbol(')'));
            depth == 0 && *token == Token::Symbol(',')
        });
        parts.map(move |tokens| Cursor { tokens, ..self })
    }
}

/// `database` is the session's current one.
pub fn classify(sql: &str, database: &str) -> Statement {
    let tokens = tokens(sql);
    let names = || tokens.iter().filter_map(Token::name).chain([database]).map(str::to_lowercase).collect();
    read(Cursor { tokens: &tokens, database }, sql).unwrap_or_else(|| Statement::Write(names()))
}

/// `None` if it may have changed any rows.
fn read(mut cursor: Cursor, sql: &str) -> Option<Statement> {
    let xid = |cursor: Cursor| format!("{:?}", cursor.tokens);
    Some(match () {
        () if cursor.eat("begin") => Statement::Begin,
        () if cursor.eat("commit") => Statement::Commit,
        () if cursor.eat("rollback") => Statement::Rollback { wholly: cursor.tokens.is_empty() },
        () if cursor.eat("xa start") => Statement::XaStart(xid(cursor)),
        () if cursor.eat("xa commit") => Statement::XaVerdict { xid: xid(cursor), committed: true },
        () if cursor.eat("xa rollback") => Statement::XaVerdict { xid: xid(cursor), committed: false },
        () if cursor.eat_any(&["create table if not exists", "create table"]) => Statement::Create(cursor.table()?),
        () if cursor.eat_any(&["truncate table", "truncate"]) => Statement::Truncate(cursor.table()?),
        () if cursor.eat_any(&["drop table", "drop tables"]) => {
            cursor.eat("if exists");
            Statement::Drop(cursor.tables()?)
        }
        () if cursor.eat_any(&["drop database", "drop schema"]) => {
            cursor.eat("if exists");
            Statement::DropDatabase(cursor.name()?.to_owned())
        }
        () if cursor.eat_any(&["rename table", "rename tables", "repair table", "repair tables"]) => {
            Statement::Redefine(cursor.tables()?)
        }
        () if cursor.eat("alter table") => alter(cursor, sql)?,
        () if cursor.eat("drop index") && is_primary(cursor) => {
            cursor.name().filter(|_| cursor.eat("on"))?;
            Statement::Redefine(vec![cursor.table()?])
        }
        () if cursor.eat_any(WRITES) => return None,
        () => Statement::Unrelated,
    })
}

fn is_primary(mut cursor: Cursor) -> bool {
    cursor.name().is_some_and(|name| name.eq_ignore_ascii_case("primary"))
}

fn alter(mut cursor: Cursor, sql: &str) -> Option<Statement> {
    let table = cursor.table()?;
    // Whether a backslash escapes a quote depends on the session, so where the clauses end is then in doubt.
    let (mut added, mut named, mut understood) =
        (Vec::new(), vec![table.clone()], !sql.contains("\\'") && !sql.contains("\\\""));
    for mut clause in cursor.clauses().filter(|clause| !clause.tokens.is_empty()) {
        if clause.eat("add constraint") {
            let kinds = ["foreign", "check", "unique"];
            understood &= clause.eat_any(&kinds) || (clause.name().is_some() && clause.eat_any(&kinds));
        } else if clause.eat_any(HARMLESS) {
            understood &= !is_primary(clause);
        } else if clause.eat_any(&["add column", "add"]) {
            understood &= new_column(clause).map(|column| added.push(column)).is_some();
        } else {
            understood = false;
            let renames = !clause.eat("rename column") && clause.eat_any(&["rename to", "rename as", "rename"]);
            if renames || (clause.eat("exchange partition") && clause.name().is_some() && clause.eat("with table")) {
                named.push(clause.table()?);
            }
        }
    }
    Some(if understood { Statement::AddColumns(table, added) } else { Statement::Redefine(named) })
}

fn new_column(mut cursor: Cursor) -> Option<NewColumn> {
    let (name, definition) = (cursor.name()?.to_owned(), cursor.tokens.to_vec());
    cursor.name().filter(|_| !name.eq_ignore_ascii_case("primary"))?;
    if cursor.eat("(") {
        while *cursor.tokens.split_off_first()? != Token::Symbol(')') {}
    }
    let mut place = Place::Last;
    while !cursor.tokens.is_empty() {
        if cursor.eat_any(&["character set", "charset", "collate", "comment"]) {
            cursor.tokens.split_off_first()?;
        } else if cursor.eat("first") {
            place = Place::First;
        } else if cursor.eat("after") {
            place = Place::After(cursor.name()?.to_owned());
        } else if !cursor.eat_any(PLAIN_ATTRIBUTES) {
            return None;
        }
    }
    Some(NewColumn { name, definition, place })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(name: &str) -> TableId {
        TableId::new("shop", name)
    }

    #[test]
    fn only_columns_that_are_null_in_old_rows_are_derived() {
        let sql =
            "/* app */ alter TABLE `a``b` ADD x DECIMAL(9,2) DEFAULT NULL COMMENT 'a, b' AFTER id, ADD INDEX i (x, y)";
        let Statement::AddColumns(id, added) = classify(sql, "shop") else { panic!() };
        assert_eq!((id, added.len(), &added[0].place), (table("a`b"), 1, &Place::After("id".into())));
        for clause in [
            "ADD x INT NOT NULL",
            "ADD x INT DEFAULT 3",
            "ADD x INT AS (1)",
            "ADD (x INT)",
            "DROP INDEX `PRIMARY`",
            "FROB x",
        ] {
            assert_eq!(
                classify(&format!("ALTER TABLE t {clause}"), "shop"),
                Statement::Redefine(vec![table("t")]),
                "{clause}"
            );
        }
    }

    #[test]
    fn statements_name_all_their_tables() {
        let other = TableId::new("old", "t");
        for (sql, expected) in [
            (
                "RENAME TABLE t TO old.t, n TO t",
                Statement::Redefine(vec![table("t"), other.clone(), table("n"), table("t")]),
            ),
            ("ALTER TABLE t ADD x INT, RENAME TO `old` . t", Statement::Redefine(vec![table("t"), other.clone()])),
            ("ALTER TABLE t EXCHANGE PARTITION p WITH TABLE n", Statement::Redefine(vec![table("t"), table("n")])),
            ("DROP TABLE IF EXISTS `t`,`old`.`t` /* generated by server */", Statement::Drop(vec![table("t"), other])),
            ("-- why\n/*!40000 TRUNCATE t */", Statement::Truncate(table("t"))),
            ("DELETE FROM Old.t", Statement::Write(["delete", "from", "old", "t", "shop"].map(String::from).into())),
            ("DROP /*!40005 TEMPORARY */ TABLE t", Statement::Unrelated),
            ("CREATE DEFINER=x PROCEDURE p() TRUNCATE t", Statement::Unrelated),
            ("GRANT 'unclosed", Statement::Unrelated),
        ] {
            assert_eq!(classify(sql, "shop"), expected, "{sql}");
        }
    }
}
