//! Computes what a pipeline's tables should hold, given the current rows of their source tables. `inlet verify`
//! compares the lake with this.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::ArrayRef;

use super::Rules;
use super::column_mapping::ColumnMapping;
use super::fingerprint::{edited_settings, fingerprint};
use super::program::TransformProgram;
use super::target::{InputPhase, Target};
use crate::changelog::{ChangeBatch, SavedState, TableId, TableSchema};
use crate::connector::Inspection;
use crate::error::{Error, Result};

/// What one table of the sink should hold. The methods identify a source table by its index in [`Self::sources`].
pub struct ExpectedTable {
    pub id: TableId,
    pub schema: Arc<TableSchema>,
    /// Whether the table is meant to keep rows that its sources no longer have.
    pub keeps_deleted_rows: bool,
    /// The columns that a source table no longer has, but this table keeps.
    lost_columns: BTreeSet<String>,
    mappings: Vec<ColumnMapping>,
}

/// Returns what each of the pipeline's tables should hold, and applies the masks to `inspection`. `stored` is the
/// router's part of the checkpoint that `inspection` is from. Fails unless that checkpoint was made by these rules.
pub fn expected_tables(
    rules: &Rules,
    stored: Option<&SavedState>,
    inspection: &mut Inspection,
) -> Result<Vec<ExpectedTable>> {
    let (mut rules, mut targets) = rules.restore_from(stored)?;
    let masks = rules.masks_for_source();
    inspection.apply_masks(&masks)?;
    rules.update_masks(masks.take_changes());
    let sources = inspection.tables.iter().map(|(id, table)| (id.clone(), table.schema.clone()));
    let (rules, sources) = (&rules, &BTreeMap::from_iter(sources));
    for (id, schema) in sources {
        let is_stored =
            |to: &TableId| targets.iter().any(|target| target.id == *to && target.inputs.position(id).is_some());
        let wanted = rules.targets(id);
        // A checkpoint does not store a target that is an exact mirror of one source table, so it is added here.
        let is_plain = wanted.contains(id) && !is_stored(id);
        if let Some(to) = wanted.iter().find(|to| *to != id && !is_stored(to)) {
            return Err(rules_mismatch_error(format!("the pipeline does not send {id} to {to}")));
        } else if let Some(other) =
            targets.iter().find(|target| target.inputs.position(id).is_some() && !wanted.contains(&target.id))
        {
            return Err(rules_mismatch_error(format!("the pipeline sends {id} to {}", other.id)));
        } else if is_plain {
            let mut target = Target::with_schema(id, schema.clone());
            target.inputs.add_live(id);
            targets.push(target);
        }
    }
    targets.retain(|target| target.keeps_deleted_rows || !target.inputs.is_empty());
    // A target's expected rows cannot be computed unless the inspection includes every one of its source tables.
    targets.retain(|target| target.inputs.iter().all(|input| sources.contains_key(&input.source)));
    targets.sort_by(|a, b| a.id.cmp(&b.id));
    targets.iter().map(|target| expected_table(target, rules, sources)).collect()
}

fn expected_table(
    target: &Target,
    rules: &Rules,
    sources: &BTreeMap<TableId, Arc<TableSchema>>,
) -> Result<ExpectedTable> {
    let mut mappings = Vec::new();
    for (input, schema) in target.inputs.iter().filter_map(|input| Some((input, sources.get(&input.source)?))) {
        let mapping =
            target.mapping_for(&Arc::new(TransformProgram::bind(rules, &input.source, schema.clone())?), rules)?;
        // The checkpoint has a fingerprint of the rules that wrote this input's rows. Comparing it with that of the
        // current rules gives the settings of the pipeline file that differ, such as `projection` or `filter`.
        let edited_settings = edited_settings(&input.rules, &fingerprint(&mapping, &target.columns.schema, rules));
        // A suspended input is waiting for a new copy, which will replace its rows, so its old rules do not matter.
        if !edited_settings.is_empty() && input.phase != InputPhase::Suspended {
            return Err(rules_mismatch_error(format!(
                "{} changed since the rows of {} were written",
                edited_settings.join(" and "),
                target.id
            )));
        }
        mappings.push(mapping);
    }
    let keeps_deleted_rows = target.keeps_deleted_rows || mappings.iter().any(|mapping| mapping.program.soft_deletes);
    Ok(ExpectedTable {
        id: target.id.clone(),
        schema: target.columns.schema.clone(),
        keeps_deleted_rows,
        lost_columns: target.columns.lost_columns.clone(),
        mappings,
    })
}

fn rules_mismatch_error(cause: String) -> Error {
    Error::usage(cause).help("name the pipeline file that it runs from, or give the flags that it runs with")
}

impl ExpectedTable {
    /// The table's source tables. The list is empty if all of them were dropped and the table keeps their rows.
    pub fn sources(&self) -> impl Iterator<Item = &TableId> {
        self.mappings.iter().map(|mapping| &mapping.program.id)
    }

    /// Whether the same source rows give the same rows here at any time.
    pub fn has_repeatable_rows(&self) -> bool {
        let varies = |program: &TransformProgram| {
            program.filters().any(|filter| {
                filter.is_volatile || filter.inputs.iter().any(|input| program.scope.is_change_metadata(*input))
            })
        };
        !self.mappings.iter().any(|mapping| varies(&mapping.program))
    }

    pub fn source_fills_column(&self, source: usize, column: usize) -> bool {
        self.mappings[source].output_for(&self.schema, column).is_some()
    }

    /// Whether the column may hold old values that the source no longer has.
    pub fn may_keep_old_values(&self, column: usize) -> bool {
        let filling = (0..self.mappings.len()).filter(|source| self.source_fills_column(*source, column)).count();
        filling == 0 || (filling < self.mappings.len() && self.lost_columns.contains(&self.schema.columns[column].name))
    }

    /// Whether the same source row gives the same value in this column at any time.
    pub fn is_repeatable(&self, column: usize) -> bool {
        let repeats = |mapping: &ColumnMapping| {
            mapping
                .output_for(&self.schema, column)
                .is_none_or(|output| mapping.program.is_repeatable(&mapping.program.outputs[output]))
        };
        self.mappings.iter().all(repeats)
    }

    /// Transforms rows of a source table into the table's columns.
    pub fn transform_rows(&self, source: usize, batch: ChangeBatch, now_millis: i64) -> Result<Vec<ArrayRef>> {
        let mapping = &self.mappings[source];
        let transformed = mapping.truncate_to_milliseconds(mapping.program.run(batch, now_millis)?.batch);
        Ok(mapping.convert_to_target(transformed, &self.id, &self.schema)?.columns)
    }
}
