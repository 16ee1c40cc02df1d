//! Derives the effect of an ALTER TABLE on a table's schema and existing rows. Wherever the effect is uncertain, the
//! functions return `None`, and the table is copied again.

use super::charset::Charsets;
use super::names::same_name;
use super::table::{MySqlTable, PRIMARY, TableColumn};
use super::{Config, defaults};
use crate::changelog::{ColumnOrigin, DataType, Datum, TableId};
use crate::sources::mysql_dialect::sql::{AlterClause, ColumnDefinition, ColumnPosition, Literal, Token};
use crate::sources::mysql_dialect::{Capacity, ColumnType, Encoding};

pub struct AlterReplay<'a> {
    pub id: &'a TableId,
    pub config: &'a Config,
    pub charsets: &'a Charsets,
    pub is_mariadb: bool,
    /// Whether the statement would have failed rather than change a NULL, or a number that is out of range.
    pub is_strict: bool,
}

impl AlterReplay<'_> {
    /// Returns the table's schema after the statement, and for each column, where existing rows get its value from.
    pub fn apply(&self, before: &MySqlTable, clauses: &[AlterClause]) -> Option<(MySqlTable, Vec<ColumnOrigin>)> {
        let mut table = before.clone();
        for clause in clauses {
            match clause {
                AlterClause::Encoding { charset, collation } => {
                    table.encoding = Some(self.charsets.encoding(charset.as_deref(), collation.as_deref())?);
                }
                // Engines differ in the rows that they keep, and in the indexes and hidden columns that they have.
                AlterClause::UseInnoDb if !table.innodb => return None,
                _ => {}
            }
        }
        let origins: Vec<ColumnOrigin>;
        (table.columns, origins) = self.apply_to_columns(before, table.encoding.as_ref(), clauses)?.into_iter().unzip();
        let renamed = |name: &String| {
            let index = origins.iter().position(|origin| origin.column().is_some_and(|old| same_name(old, name)))?;
            Some(table.columns[index].name.clone())
        };
        let key: Option<Vec<String>> = before.key.iter().map(renamed).collect();
        table.foreign_keys.retain(|key| !clauses.iter().any(|clause| drops_foreign_key(clause, key.name.as_deref())));
        for key in &mut table.foreign_keys {
            key.columns = key.columns.iter().map(renamed).collect::<Option<_>>()?;
        }
        self.apply_to_keys(&mut table, key, clauses)?;
        // If one statement adds a column and makes it part of the primary key, existing rows get zeros instead of
        // NULLs.
        if table.positions_of(&table.key)?.iter().any(|&index| origins[index] == ColumnOrigin::Value(Datum::Null)) {
            return None;
        }
        Some((table, origins))
    }

    /// Applies the clauses to the columns as the server does: all clauses name old columns by their old names, and
    /// FIRST and AFTER are applied last.
    fn apply_to_columns(
        &self,
        before: &MySqlTable,
        encoding: Option<&Encoding>,
        clauses: &[AlterClause],
    ) -> Option<Vec<(TableColumn, ColumnOrigin)>> {
        let mut columns = Vec::from_iter(
            before.columns.iter().map(|column| Some((column.clone(), ColumnOrigin::Column(column.name.clone())))),
        );
        let mut placed = Vec::new();
        for clause in clauses {
            match clause {
                AlterClause::Drop(name) => drop(columns[before.position_of(name)?].take()?),
                AlterClause::SetDefault(name, default) => {
                    let (column, _) = columns[before.position_of(name)?].as_mut()?;
                    column.default = self.effective_default(default, &column.kind, column.capacity);
                }
                AlterClause::Rename(old, new) => {
                    let (column, _) = columns[before.position_of(old)?].as_mut()?;
                    (column.name, column.lake_type) = (
                        new.clone(),
                        Some(self.config.lake_type(self.id, new, &column.kind))
                            .filter(|lake| *lake == column.lake_type)?,
                    );
                }
                AlterClause::Change(old, definition, place) => {
                    let (column, _) = columns[before.position_of(old)?].as_mut()?;
                    let new = self.derive_column(definition, encoding)?;
                    // A generated column can depend on the type of another.
                    *column = Some(new).filter(|new| {
                        self.keeps_values(column, new) && (new.kind == column.kind || !before.has_generated_columns())
                    })?;
                    placed.extend(place.as_ref().map(|place| (None, &definition.name, Some(place))));
                }
                AlterClause::Add(definition, place) => {
                    placed.push((Some(self.derive_column(definition, encoding)?), &definition.name, place.as_ref()))
                }
                _ => {}
            }
        }
        let mut columns: Vec<_> = columns.into_iter().flatten().collect();
        let find = |columns: &[(TableColumn, ColumnOrigin)], name: &str| {
            columns.iter().position(|(column, _)| same_name(&column.name, name))
        };
        for (added, name, place) in placed {
            let column = match added {
                Some(_) if find(&columns, name).is_some() => return None,
                Some(column) => defaults::value(&column).map(|value| (column, ColumnOrigin::Value(value)))?,
                None => columns.remove(find(&columns, name)?),
            };
            let index = match place {
                Some(ColumnPosition::First) => 0,
                Some(ColumnPosition::After(name)) => find(&columns, name)? + 1,
                None => columns.len(),
            };
            columns.insert(index, column);
        }
        Some(columns)
    }

    /// Applies the clauses to the table's key and foreign keys. `kept` lists the old key's columns under their new
    /// names, and is `None` if one of them was dropped.
    fn apply_to_keys(
        &self,
        table: &mut MySqlTable,
        mut kept: Option<Vec<String>>,
        clauses: &[AlterClause],
    ) -> Option<()> {
        for clause in clauses {
            match clause {
                AlterClause::DropIndex(name) if table.key_index.take_if(|index| same_name(index, name)).is_some() => {
                    kept = Some(Vec::new());
                }
                AlterClause::DropForeignKey(_) if table.foreign_keys.iter().any(|key| key.name.is_none()) => {
                    return None;
                }
                _ => {}
            }
        }
        for clause in clauses {
            match clause {
                AlterClause::AddPrimaryKey(columns) => {
                    (table.key_index, kept) = (Some(PRIMARY.into()), Some(columns.clone()))
                }
                AlterClause::AddForeignKey(key) if table.innodb => table.foreign_keys.push(key.clone()),
                _ => {}
            }
        }
        let key = table.positions_of(&kept?)?;
        let old_key =
            std::mem::replace(&mut table.key, key.iter().map(|&index| table.columns[index].name.clone()).collect());
        for index in key {
            let column = &mut table.columns[index];
            // A primary key makes its columns NOT NULL. The lake may have NULL for a zero date.
            let has_date =
                matches!(column.kind, ColumnType::Date | ColumnType::DateTime { .. } | ColumnType::Timestamp { .. });
            let is_new = !old_key.contains(&column.name);
            let stays_null =
                column.nullable && (table.key_index.as_deref() != Some(PRIMARY) || (is_new && !self.is_strict));
            if stays_null || (is_new && (has_date || column.lake_type == DataType::Boolean)) {
                return None;
            }
            column.nullable = false;
        }
        Some(())
    }

    fn derive_column(&self, definition: &ColumnDefinition, table_encoding: Option<&Encoding>) -> Option<TableColumn> {
        let json = [Token::Word("longtext".into())];
        let (data_type, encoding) = match (definition.charset.as_deref(), definition.collation.as_deref()) {
            _ if self.is_mariadb && definition.data_type.first()?.is_keyword("json") => {
                (&json[..], self.charsets.encoding(None, Some("utf8mb4_bin"))?)
            }
            (None, None) => (&definition.data_type[..], table_encoding?.clone()),
            (charset, collation) => (&definition.data_type[..], self.charsets.encoding(charset, collation)?),
        };
        let kind = ColumnType::parse(data_type, Some(encoding.clone()))?;
        let is_derivable = match &kind {
            ColumnType::Text(encoding) => encoding.charset != "binary",
            ColumnType::Enum(labels) | ColumnType::Set(labels) => {
                labels.iter().all(|label| encoding.can_store(label) && !label.ends_with(' '))
            }
            // Unless the definition states them, the column's default and nullability depend on
            // `explicit_defaults_for_timestamp`.
            ColumnType::Timestamp { .. } => {
                definition.nullable == Some(true) || definition.default.is_some() && definition.nullable.is_some()
            }
            _ => true,
        };
        is_derivable.then(|| TableColumn {
            name: definition.name.clone(),
            lake_type: self.config.lake_type(self.id, &definition.name, &kind),
            default: self.effective_default(&definition.default, &kind, Capacity::from_tokens(data_type)),
            kind,
            capacity: Capacity::from_tokens(data_type),
            nullable: definition.nullable.unwrap_or(!definition.auto_increment),
            auto_increment: definition.auto_increment,
            generated: false,
            uncertain_labels: Vec::new(),
            may_change_unlogged: false,
        })
    }

    /// Returns the default that a column really gets. Outside strict mode, MySQL accepts a default for TEXT and BLOB
    /// but ignores it.
    fn effective_default(
        &self,
        written: &Option<Literal>,
        kind: &ColumnType,
        capacity: Option<Capacity>,
    ) -> Option<Literal> {
        let is_blob = matches!(kind, ColumnType::Text(_) | ColumnType::Bytes { .. })
            && matches!(capacity, None | Some(Capacity::Bytes(_)));
        written.clone().map(|literal| {
            if is_blob && !self.is_mariadb && literal != Literal::Null { Literal::Unknown } else { literal }
        })
    }

    /// Whether every value of the `old` column is sure to stay as it is in the `new` one.
    fn keeps_values(&self, old: &TableColumn, new: &TableColumn) -> bool {
        let same_lake = old.lake_type == new.lake_type;
        let has_capacity = || old.capacity.zip(new.capacity).is_some_and(|(old, new)| new.keeps_values_of(old));
        let values_fit = match (&old.kind, &new.kind) {
            (
                &ColumnType::Integer { bytes, unsigned, .. },
                &ColumnType::Integer { bytes: wider, unsigned: to_unsigned, .. },
            ) => {
                let is_flag = |column: &TableColumn| column.lake_type == DataType::Boolean;
                let is_wider = if unsigned == to_unsigned { wider >= bytes } else { unsigned && wider > bytes };
                (is_wider || self.is_strict) && is_flag(old) == is_flag(new)
            }
            (&ColumnType::Decimal { precision, scale }, &ColumnType::Decimal { precision: more, scale: new_scale }) => {
                // A DECIMAL has a capacity only if it is UNSIGNED. Becoming UNSIGNED may change its negative values.
                let unsigned = new.capacity.is_some() && old.capacity.is_none();
                let as_text = old.lake_type == DataType::String || new.lake_type == DataType::String;
                new_scale >= scale
                    && more - new_scale >= precision - scale
                    && !unsigned
                    && (!as_text || old.kind == new.kind)
            }
            (ColumnType::Float, ColumnType::Float) | (ColumnType::Double, ColumnType::Double) => {
                old.capacity.is_none() && new.capacity.is_none()
            }
            (ColumnType::Text(from), ColumnType::Text(to)) => {
                let counts_characters = !matches!(new.capacity, Some(Capacity::Bytes(_)));
                has_capacity() && (from.charset == to.charset || (to.charset == "utf8mb4" && counts_characters))
            }
            (ColumnType::Bytes { .. }, ColumnType::Bytes { .. }) => old.kind == new.kind && has_capacity(),
            (ColumnType::Enum(labels), ColumnType::Enum(more)) | (ColumnType::Set(labels), ColumnType::Set(more)) => {
                more.starts_with(labels) && old.uncertain_labels.is_empty()
            }
            (ColumnType::DateTime { digits }, ColumnType::DateTime { digits: more })
            | (ColumnType::Timestamp { digits }, ColumnType::Timestamp { digits: more }) => {
                same_lake && (more == digits || (more > digits && new.lake_type != DataType::String))
            }
            (from, to) => from == to && same_lake,
        };
        let keeps_nulls =
            new.nullable || !old.nullable || (self.is_strict && !matches!(new.kind, ColumnType::Timestamp { .. }));
        // When a column becomes AUTO_INCREMENT, the server gives its zeros new numbers.
        values_fit && keeps_nulls && !old.generated && (old.auto_increment || !new.auto_increment)
    }
}

fn drops_foreign_key(clause: &AlterClause, foreign_key: Option<&str>) -> bool {
    matches!((clause, foreign_key), (AlterClause::DropForeignKey(dropped), Some(name)) if same_name(dropped, name))
}
