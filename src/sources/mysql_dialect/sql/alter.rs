//! The clauses of ALTER TABLE.

use super::cursor::Cursor;
use super::definition::{self, ColumnDefinition, ForeignKey, Literal};

#[derive(Debug, PartialEq)]
pub enum AlterClause {
    Add(ColumnDefinition, Option<ColumnPosition>),
    /// Gives the column of that name a new definition.
    Change(String, ColumnDefinition, Option<ColumnPosition>),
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
    /// May change the partitions in any way that keeps all rows.
    Repartition,
}

#[derive(Debug, PartialEq)]
pub enum ColumnPosition {
    First,
    After(String),
}

/// Clauses that leave columns and rows as they are, by their first words.
const IGNORED_CLAUSES: &[&str] = &[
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
const IGNORED_OPTIONS: &[&str] = &[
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
const NON_COLUMN_KEYWORDS: &[&str] =
    &["if", "partition", "period", "system", "vector", "primary", "foreign", "constraint"];

/// Parses one clause and appends its effects to `clauses`. Returns `None` if the clause is not understood.
pub(super) fn parse_clause(mut cursor: Cursor, clauses: &mut Vec<AlterClause>) -> Option<()> {
    let cursor = &mut cursor;
    match () {
        () if cursor.eat_any(IGNORED_CLAUSES) => return Some(()),
        () if cursor.peek_any(&["add constraint", "add primary", "add foreign"]) => {
            return parse_constraint(*cursor, clauses);
        }
        () if cursor.eat_any(&["add column", "add"]) => {
            let columns: Vec<Cursor> = match cursor.parenthesized() {
                Some(group) => group.split_at_commas().collect(),
                None => vec![Cursor { tokens: std::mem::take(&mut cursor.tokens), ..*cursor }],
            };
            for mut column in columns {
                let (definition, position) = column_with_position(&mut column).filter(|_| column.is_done())?;
                clauses.push(AlterClause::Add(definition, position));
            }
        }
        () if cursor.eat_any(&["modify column", "modify"]) => {
            let (definition, position) = column_with_position(cursor)?;
            clauses.push(AlterClause::Change(definition.name.clone(), definition, position));
        }
        () if cursor.eat_any(&["change column", "change"]) => {
            let (old, (definition, position)) = (column_name(cursor)?, column_with_position(cursor)?);
            clauses.push(AlterClause::Change(old, definition, position));
        }
        () if cursor.eat("rename column") => {
            clauses.push(AlterClause::Rename(cursor.name().filter(|_| cursor.eat("to"))?, cursor.name()?))
        }
        () if cursor.eat_any(&["rename index", "rename key"]) => {
            clauses
                .push(AlterClause::DropIndex(cursor.name().filter(|_| cursor.eat("to") && cursor.name().is_some())?));
        }
        () if cursor.eat("drop primary key") => clauses.push(AlterClause::DropIndex("PRIMARY".into())),
        () if cursor.eat_any(&["drop index", "drop key"]) => clauses.push(AlterClause::DropIndex(cursor.name()?)),
        () if cursor.eat("drop foreign key") => clauses.push(AlterClause::DropForeignKey(cursor.name()?)),
        () if cursor.eat("drop constraint") => {
            let name = cursor.name()?;
            clauses.extend([AlterClause::DropIndex(name.clone()), AlterClause::DropForeignKey(name)]);
        }
        () if cursor.eat_any(&["drop column", "drop"]) => clauses.push(AlterClause::Drop(column_name(cursor)?)),
        () if cursor.eat_any(&["alter column", "alter"]) => {
            let name = column_name(cursor)?;
            if !cursor.eat_any(&["set visible", "set invisible"]) {
                let sets = cursor.eat("set default");
                let default = if sets {
                    Some(definition::parse_literal(cursor)?)
                } else {
                    cursor.eat("drop default").then_some(None)?
                };
                clauses.push(AlterClause::SetDefault(name, default));
            }
        }
        () => parse_table_options(cursor, clauses)?,
    }
    cursor.is_done().then_some(())
}

fn column_name(cursor: &mut Cursor) -> Option<String> {
    if cursor.peek_any(NON_COLUMN_KEYWORDS) { None } else { cursor.name() }
}

fn column_with_position(cursor: &mut Cursor) -> Option<(ColumnDefinition, Option<ColumnPosition>)> {
    column_name(&mut { *cursor })?;
    let definition = definition::parse_column(cursor)?;
    let position = if cursor.eat("after") {
        Some(ColumnPosition::After(cursor.name()?))
    } else {
        cursor.eat("first").then_some(ColumnPosition::First)
    };
    Some((definition, position))
}

fn parse_constraint(mut cursor: Cursor, clauses: &mut Vec<AlterClause>) -> Option<()> {
    cursor.eat("add");
    let named = cursor.eat("constraint") && !cursor.peek_any(&["primary", "foreign", "unique", "check"]);
    let name = if named { cursor.name() } else { None };
    match () {
        () if cursor.eat("foreign key") => {
            clauses.extend(definition::parse_foreign_key(cursor, name)?.map(AlterClause::AddForeignKey))
        }
        () if cursor.eat("primary key") => clauses.push(AlterClause::AddPrimaryKey(cursor.columns()?)),
        () => cursor.eat_any(&["unique", "check"]).then_some(())?,
    }
    Some(())
}

/// Parses table options, which follow each other without commas.
fn parse_table_options(cursor: &mut Cursor, clauses: &mut Vec<AlterClause>) -> Option<()> {
    let (mut charset, mut collation) = (None, None);
    while !cursor.is_done() {
        cursor.eat("default");
        match () {
            () if cursor.eat_any(IGNORED_OPTIONS) => drop(cursor.option_value()?),
            () if cursor.eat_any(&["character set", "charset"]) => charset = Some(cursor.option_value()?),
            () if cursor.eat("collate") => collation = Some(cursor.option_value()?),
            () if cursor.eat("engine") && cursor.option_value()? == "innodb" => clauses.push(AlterClause::UseInnoDb),
            () => return None,
        }
    }
    clauses.extend((charset.is_some() || collation.is_some()).then_some(AlterClause::Encoding { charset, collation }));
    Some(())
}
