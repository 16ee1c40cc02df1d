//! Computes the new columns of a target (a table of the sink) when one of its inputs (the source tables routed to it)
//! changes its columns, or when another input is added.

use std::sync::Arc;

use super::behavior::{SchemaChangeBehavior, SchemaChangeKind, SchemaChangeMode};
use crate::changelog::{Alteration, Column, ColumnOrigin, Datum, TableId, TableSchema, is_unfit_column, merged_column};
use crate::error::{Error, Result};

/// A change of the columns that one input sends to a target.
pub struct InputChange<'a> {
    pub source: &'a TableId,
    /// The input's columns so far, or `None` if it is joining the target.
    pub old: Option<&'a TableSchema>,
    /// The input's new columns. Their origins refer to the columns in `old`.
    pub new: &'a Alteration,
    /// Whether the target also has rows of other inputs. The origins do not apply to those rows.
    pub is_shared: bool,
}

pub struct EvolvedSchema {
    pub alteration: Alteration,
    /// Set if the input's rows in the target are no longer correct, so that the input needs a new copy.
    pub recopy_reason: Option<String>,
}

pub fn evolve(
    id: &TableId,
    target: &TableSchema,
    change: &InputChange,
    behavior: &SchemaChangeBehavior,
) -> Result<EvolvedSchema> {
    // A target that has exactly the columns of its only input, and follows every change of them, takes the new ones.
    if !change.is_shared && behavior.mirrors_columns() && change.old == Some(target) {
        return Ok(EvolvedSchema { alteration: change.new.clone(), recopy_reason: None });
    }
    let kept = |column: &Column| (column.clone(), ColumnOrigin::Column(column.name.clone()));
    let mut draft = SchemaDraft { change, behavior, columns: target.columns.iter().map(kept).collect() };
    draft.drop_and_rename()?;
    for (column, origin) in change.new.schema.columns.iter().zip(&change.new.origins) {
        match draft.position(&column.name) {
            Some(index) if !target.key_names().contains(&column.name) && draft.reuses_kept_name(column, origin) => {
                draft.columns[index] = (column.clone(), origin.clone());
            }
            Some(index) => draft.alter_column_type(index, column, origin)?,
            None => draft.add_column(column, origin)?,
        }
    }
    if draft.may_remove_columns() && behavior.mode == SchemaChangeMode::Evolve {
        let new = &change.new.schema.columns;
        draft
            .columns
            .sort_by_key(|(column, _)| new.iter().position(|other| other.name == column.name).unwrap_or(new.len()));
    }
    let (key, recopy_reason) = (draft.evolved_key(id, target)?, draft.recopy_reason(id));
    let (columns, origins) = draft.columns.into_iter().unzip();
    Ok(EvolvedSchema {
        alteration: Alteration { schema: Arc::new(TableSchema { columns, key }), origins },
        recopy_reason,
    })
}

struct SchemaDraft<'a> {
    change: &'a InputChange<'a>,
    behavior: &'a SchemaChangeBehavior,
    /// The target's new columns so far, each with its origin among the target's old ones.
    columns: Vec<(Column, ColumnOrigin)>,
}

impl SchemaDraft<'_> {
    fn position(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|(column, _)| column.name == name)
    }

    fn position_of_old(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|(_, origin)| origin.column() == Some(name))
    }

    fn may_remove_columns(&self) -> bool {
        !self.change.is_shared && !matches!(self.behavior.mode, SchemaChangeMode::Lenient | SchemaChangeMode::Preserve)
    }

    /// Whether the target's existing rows should be filled with the values that `origin` refers to.
    fn should_backfill_from(&self, origin: &ColumnOrigin) -> bool {
        let exists = origin.column().is_none_or(|name| self.position(name).is_some());
        self.behavior.mode == SchemaChangeMode::Preserve && !self.change.is_shared && exists
    }

    /// Whether `new` reuses the name of a dropped or renamed column that the target has kept. The kept column's values
    /// must not appear in the new column.
    fn reuses_kept_name(&self, new: &Column, origin: &ColumnOrigin) -> bool {
        origin.column() != Some(&new.name) && self.should_backfill_from(origin)
    }

    fn should_apply(&self, event: SchemaChangeKind, what: String) -> Result<bool> {
        self.behavior.should_apply(event, format!("{} {what}", self.change.source))
    }

    fn drop_and_rename(&mut self) -> Result<()> {
        let (Some(old), new) = (self.change.old, self.change.new) else { return Ok(()) };
        for lost in old.columns.iter().filter(|column| new.origins.iter().all(|to| to.column() != Some(&column.name))) {
            let name = &lost.name;
            // inlet adds the column `_unfit` for the text of values that do not fit their type. It is not a column of
            // the source, so `schema.change.behavior` does not apply to it.
            let is_removed = match is_unfit_column(lost) {
                true => !self.change.is_shared,
                false => {
                    self.should_apply(SchemaChangeKind::DropColumn, format!("has lost the column `{name}`"))?
                        && self.may_remove_columns()
                }
            };
            if is_removed {
                self.columns.retain(|(column, _)| column.name != *name);
            }
        }
        let mut renamed = self.columns.clone();
        for (Column { name, .. }, origin) in new.schema.columns.iter().zip(&new.origins) {
            if let Some(from) = origin.column().filter(|from| from != name)
                && self.should_apply(SchemaChangeKind::RenameColumn, format!("has renamed `{from}` to `{name}`"))?
                && let Some(index) = self.position_of_old(from).filter(|_| self.may_remove_columns())
            {
                renamed[index].0.name = name.clone();
            }
        }
        // If a kept column already has one of the new names, nothing is renamed. The kept column then receives the
        // renamed column's values from now on.
        if std::collections::BTreeSet::from_iter(renamed.iter().map(|(column, _)| &column.name)).len() == renamed.len()
        {
            self.columns = renamed;
        }
        Ok(())
    }

    fn alter_column_type(&mut self, index: usize, new: &Column, origin: &ColumnOrigin) -> Result<()> {
        let (current, current_origin) = &self.columns[index];
        let before = origin.column().and_then(|name| self.change.old?.column(name));
        let same_type = |one: &Column, other: &Column| (&one.data_type, one.size) == (&other.data_type, other.size);
        if before.is_some_and(|before| before.name == new.name && same_type(before, new)) {
            return Ok(());
        }
        let has_only_this_input = !self.change.is_shared
            && current_origin.column() == origin.column()
            && before.is_some_and(|before| same_type(before, current));
        let wanted = if has_only_this_input { new.clone() } else { merged_column(current, new) };
        if !same_type(&wanted, current)
            && self
                .should_apply(SchemaChangeKind::AlterType, format!("has `{}` as {}", new.name, new.declared_type()))?
        {
            self.columns[index].0 = wanted;
            if has_only_this_input {
                self.columns[index].1 = origin.clone();
            }
        }
        Ok(())
    }

    fn add_column(&mut self, new: &Column, origin: &ColumnOrigin) -> Result<()> {
        // `follows` says whether the target gets the column. If the input had the column before, the target has
        // declined it then, and adds it now only as the result of a rename.
        let follows = match origin.column().filter(|from| self.change.old.is_some_and(|old| old.column(from).is_some()))
        {
            _ if is_unfit_column(new) => true,
            Some(from) => from != new.name && self.behavior.allows(SchemaChangeKind::RenameColumn),
            None => self.should_apply(SchemaChangeKind::AddColumn, format!("has the new column `{}`", new.name))?,
        };
        let origin = match origin {
            ColumnOrigin::Value(_) if !self.change.is_shared => origin.clone(),
            ColumnOrigin::Column(_) if self.should_backfill_from(origin) => origin.clone(),
            _ => ColumnOrigin::Value(Datum::Null),
        };
        self.columns.extend(follows.then(|| (new.clone(), origin)));
        Ok(())
    }

    /// Returns a reason if the change fills existing rows of a shared target. Only a new copy can fill the rows of one
    /// input without touching those of the others.
    fn recopy_reason(&self, id: &TableId) -> Option<String> {
        let fills_new_names = matches!(self.behavior.mode, SchemaChangeMode::Evolve | SchemaChangeMode::Preserve);
        let reason = |(column, origin): (&Column, &ColumnOrigin)| {
            let name = self.position(&column.name).map(|_| &column.name)?;
            match origin {
                ColumnOrigin::Value(value) if *value != Datum::Null => {
                    Some(format!("its new column `{name}` has a default"))
                }
                ColumnOrigin::Column(from) if from != name && fills_new_names => {
                    Some(format!("`{from}` is `{name}` now"))
                }
                _ => None,
            }
        };
        let new = self.change.new;
        let cause = new.schema.columns.iter().zip(&new.origins).find_map(reason).filter(|_| self.change.is_shared)?;
        Some(format!("{cause}, and {id} has other rows too"))
    }

    /// Returns the positions of the key's columns in the draft. The target keeps its key if the input's key is
    /// unchanged or equals the target's. Otherwise it takes the input's key, which is an error if it has other inputs.
    fn evolved_key(&self, id: &TableId, target: &TableSchema) -> Result<Vec<usize>> {
        let (InputChange { source, old, new, is_shared }, target_key) = (self.change, target.key_names());
        let (names, origins) =
            (new.schema.key_names(), new.schema.key.iter().map(|index| new.origins[*index].column()));
        let is_same = old.is_some_and(|old| old.key.iter().map(|index| Some(&*old.columns[*index].name)).eq(origins))
            || (names.len() == target_key.len() && names.iter().all(|name| target_key.contains(name)));
        let found: Option<_> = match is_same {
            true => target_key.iter().map(|name| self.position_of_old(name).or(self.position(name))).collect(),
            false => names.iter().map(|name| self.position(name).filter(|_| !is_shared)).collect(),
        };
        found.filter(|_| is_same || !is_shared).ok_or_else(|| {
            let (names, target_key) = (names.join(", "), target_key.join(", "));
            Error::data(format!("the key of {source} is ({names}), and that of {id}, where it goes, is ({target_key})"))
                .help("give it that key with `primary-keys` in a transform, or route it to another table")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Block;

    /// The first column is the key.
    fn schema(text: &str) -> TableSchema {
        let column =
            |text: &str| text.split_once(' ').map(|(name, kind)| Column::new(name, kind.parse().unwrap())).unwrap();
        TableSchema { columns: text.split(", ").map(column).collect(), key: vec![0] }
    }

    fn evolved(mode: &str, is_shared: bool) -> Result<String> {
        let mut pipeline = Block::new("pipeline");
        pipeline.set("schema.change.behavior", mode);
        let behavior = SchemaChangeBehavior::parse(&mut pipeline, &mut Block::new("sink"), false)?;
        let (id, old) = (TableId::new("d", "t"), schema("id INT, gone INT, was INT, n INT"));
        let from = |name: &str| ColumnOrigin::Column(name.into());
        let new = Alteration {
            schema: Arc::new(schema("uid INT, added DATE, is INT, n BIGINT")),
            origins: vec![from("id"), ColumnOrigin::Value(Datum::Integer(1)), from("was"), from("n")],
        };
        let change = InputChange { source: &id, old: Some(&old), new: &new, is_shared };
        let EvolvedSchema { alteration: Alteration { schema, .. }, recopy_reason } =
            evolve(&id, &old, &change, &behavior)?;
        let columns =
            Vec::from_iter(schema.columns.iter().map(|column| format!("{} {}", column.name, column.data_type)));
        Ok(format!("{}; {}{}", columns.join(", "), schema.key_names()[0], recopy_reason.map_or("", |_| "; recopy")))
    }

    #[test]
    fn each_mode_follows_only_the_kinds_of_change_that_it_allows() {
        let keeping = "id INT, gone INT, was INT, n BIGINT, uid INT, added DATE, is INT; id";
        assert_eq!(evolved("evolve", false).unwrap(), "uid INT, added DATE, is INT, n BIGINT; uid");
        assert_eq!(evolved("lenient", false).unwrap(), keeping);
        assert_eq!(evolved("evolve", true).unwrap(), format!("{keeping}; recopy"));
        assert_eq!(evolved("ignore", false).unwrap(), "id INT, gone INT, was INT, n INT; id");
        assert!(evolved("exception", false).unwrap_err().to_string().contains("d.t has lost the column `gone`"));
    }
}
