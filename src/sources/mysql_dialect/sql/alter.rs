//! The clauses of ALTER TABLE.

use super::cursor::Cursor;
use super::definition::{self, ColumnDefinition, ForeignKey, Literal};

#[derive(Debug, PartialEq)]
pub enum Clause {
    Add(ColumnDefinition, Option<Place>),
    /// Gives the column of that name a new definition.
    Change(String, ColumnDefinition, Option<Place>),
    Rename(String, String),
    Drop(String),
    SetDefault(String, Option<Literal>),
    AddPrimaryKey(Vec<String>),
    AddForeignKey(ForeignKey),
    /// Drops or renames the index of that name.
    DropIndex(String),
    DropForeignKey(String),
    /// Sets the table's default encoding for columns that are added later.
    Encoding {
        charset: Option<String>,
        collation: Option<String>,
    },
    UseInnoDb,
}

#[derive(Debug, PartialEq)]
pub enum Place {
    First,
    After(String),
}

/// Clauses that leave columns and rows as they are, by their first words.
const HARMLESS: &[&str] = &[
    "add index",
    "add key",
    "add unique",
    "add fulltext",
    "add spatial",
    "add check",
    "drop check",
    "alter index",
    "alter check",
    "alter constraint",
    "enable keys",
    "disable keys",
    "force",
    "add partition",
    "coalesce partition",
    "analyze partition",
    "optimize partition",
    "rebuild partition",
    "partition by",
    "remove partitioning",
];
const HARMLESS_OPTIONS: &[&str] = &[
    "algorithm",
    "lock",
    "comment",
    "auto_increment",
    "row_format",
    "key_block_size",
    "stats_persistent",
    "stats_auto_recalc",
    "stats_sample_pages",
    "compression",
    "encryption",
    "avg_row_length",
    "max_rows",
    "min_rows",
];
/// Keywords that can appear where a column name is expected, but that start a different kind of clause.
const NO_COLUMN: &[&str] = &["if", "partition", "period", "system", "vector", "primary", "foreign", "constraint"];

/// Parses one clause and appends its effects to `clauses`. Returns `None` if the clause is not understood.
pub(super) fn clause(mut cursor: Cursor, clauses: &mut Vec<Clause>) -> Option<()> {
    let cursor = &mut cursor;
    match () {
        () if cursor.eat_any(HARMLESS) => return Some(()),
        () if cursor.sees_any(&["add constraint", "add primary", "add foreign"]) => {
            return constraint(*cursor, clauses);
        }
        () if cursor.eat_any(&["add column", "add"]) => {
            let columns: Vec<Cursor> = match cursor.group() {
                Some(group) => group.clauses().collect(),
                None => vec![Cursor { tokens: std::mem::take(&mut cursor.tokens), ..*cursor }],
            };
            for mut column in columns {
                let (definition, place) = placed_column(&mut column).filter(|_| column.is_done())?;
                clauses.push(Clause::Add(definition, place));
            }
        }
        () if cursor.eat_any(&["modify column", "modify"]) => {
            let (definition, place) = placed_column(cursor)?;
            clauses.push(Clause::Change(definition.name.clone(), definition, place));
        }
        () if cursor.eat_any(&["change column", "change"]) => {
            let (old, (definition, place)) = (column_name(cursor)?, placed_column(cursor)?);
            clauses.push(Clause::Change(old, definition, place));
        }
        () if cursor.eat("rename column") => {
            clauses.push(Clause::Rename(cursor.name().filter(|_| cursor.eat("to"))?, cursor.name()?))
        }
        () if cursor.eat_any(&["rename index", "rename key"]) => {
            clauses.push(Clause::DropIndex(cursor.name().filter(|_| cursor.eat("to") && cursor.name().is_some())?));
        }
        () if cursor.eat("drop primary key") => clauses.push(Clause::DropIndex("PRIMARY".into())),
        () if cursor.eat_any(&["drop index", "drop key"]) => clauses.push(Clause::DropIndex(cursor.name()?)),
        () if cursor.eat("drop foreign key") => clauses.push(Clause::DropForeignKey(cursor.name()?)),
        () if cursor.eat("drop constraint") => {
            let name = cursor.name()?;
            clauses.extend([Clause::DropIndex(name.clone()), Clause::DropForeignKey(name)]);
        }
        () if cursor.eat_any(&["drop column", "drop"]) => clauses.push(Clause::Drop(column_name(cursor)?)),
        () if cursor.eat_any(&["alter column", "alter"]) => {
            let name = column_name(cursor)?;
            if !cursor.eat_any(&["set visible", "set invisible"]) {
                let sets = cursor.eat("set default");
                let default = if sets {
                    Some(definition::literal(cursor)?)
                } else {
                    cursor.eat("drop default").then_some(None)?
                };
                clauses.push(Clause::SetDefault(name, default));
            }
        }
        () => options(cursor, clauses)?,
    }
    cursor.is_done().then_some(())
}

fn column_name(cursor: &mut Cursor) -> Option<String> {
    if cursor.sees_any(NO_COLUMN) { None } else { cursor.name() }
}

fn placed_column(cursor: &mut Cursor) -> Option<(ColumnDefinition, Option<Place>)> {
    column_name(&mut { *cursor })?;
    let definition = definition::column(cursor)?;
    let place = if cursor.eat("after") {
        Some(Place::After(cursor.name()?))
    } else {
        cursor.eat("first").then_some(Place::First)
    };
    Some((definition, place))
}

fn constraint(mut cursor: Cursor, clauses: &mut Vec<Clause>) -> Option<()> {
    cursor.eat("add");
    let named = cursor.eat("constraint") && !cursor.sees_any(&["primary", "foreign", "unique", "check"]);
    let name = if named { cursor.name() } else { None };
    match () {
        () if cursor.eat("foreign key") => {
            clauses.extend(definition::foreign_key(cursor, name)?.map(Clause::AddForeignKey))
        }
        () if cursor.eat("primary key") => clauses.push(Clause::AddPrimaryKey(cursor.columns()?)),
        () => cursor.eat_any(&["unique", "check"]).then_some(())?,
    }
    Some(())
}

/// Parses table options, which follow each other without commas.
fn options(cursor: &mut Cursor, clauses: &mut Vec<Clause>) -> Option<()> {
    let (mut charset, mut collation) = (None, None);
    while !cursor.is_done() {
        cursor.eat("default");
        match () {
            () if cursor.eat_any(HARMLESS_OPTIONS) => drop(cursor.setting()?),
            () if cursor.eat_any(&["character set", "charset"]) => charset = Some(cursor.setting()?),
            () if cursor.eat("collate") => collation = Some(cursor.setting()?),
            () if cursor.eat("engine") && cursor.setting()? == "innodb" => clauses.push(Clause::UseInnoDb),
            () => return None,
        }
    }
    clauses.extend((charset.is_some() || collation.is_some()).then_some(Clause::Encoding { charset, collation }));
    Some(())
}
