//! What a pipeline's tables should hold, given the present rows of their sources.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::ArrayRef;

use super::Rules;
use super::fingerprint::{edited, fingerprint};
use super::fit::Fit;
use super::program::Program;
use super::target::{Feed, Phase, Target};
use crate::changelog::{ChangeBatch, SavedState, TableId, TableSchema};
use crate::connector::Inspection;
use crate::error::{Error, Result};

pub struct Expected {
    pub id: TableId,
    pub schema: Arc<TableSchema>,
    /// Whether it is meant to have rows that its sources lack.
    pub keeps_rows: bool,
    lost_columns: BTreeSet<String>,
    fits: Vec<Fit>,
}

/// `stored` is the router's part of the checkpoint that `inspection` is from, which gets its masks here. Fails unless
/// that checkpoint was made by these rules.
pub fn expectations(rules: &Rules, stored: Option<&SavedState>, inspection: &mut Inspection) -> Result<Vec<Expected>> {
    let (mut rules, mut targets) = rules.resumed(stored)?;
    let masks = rules.open_masks();
    inspection.mask(&masks)?;
    rules.update_masks(masks.take_changes());
    let sources = inspection.tables.iter().map(|(id, table)| (id.clone(), table.schema.clone()));
    let (rules, sources) = (&rules, &BTreeMap::from_iter(sources));
    for (id, schema) in sources {
        let is_stored = |to: &TableId| targets.iter().any(|it| it.id == *to && it.position(id).is_some());
        let wanted = rules.targets(id);
        let is_plain = wanted.contains(id) && !is_stored(id);
        if let Some(to) = wanted.iter().find(|to| *to != id && !is_stored(to)) {
            return Err(other_rules(format!("the pipeline does not send {id} to {to}")));
        } else if let Some(it) = targets.iter().find(|it| it.position(id).is_some() && !wanted.contains(&it.id)) {
            return Err(other_rules(format!("the pipeline sends {id} to {}", it.id)));
        } else if is_plain {
            targets.push(Target { feeds: vec![Feed::new(id, Phase::Live)], ..Target::new(id, schema.clone()) });
        }
    }
    targets.retain(|target| target.keeps_rows || !target.feeds.is_empty());
    targets.retain(|target| target.feeds.iter().all(|it| sources.contains_key(&it.source)));
    targets.sort_by(|a, b| a.id.cmp(&b.id));
    targets.iter().map(|target| expect(target, rules, sources)).collect()
}

fn expect(target: &Target, rules: &Rules, sources: &BTreeMap<TableId, Arc<TableSchema>>) -> Result<Expected> {
    let mut fits = Vec::new();
    for (feed, schema) in target.feeds.iter().filter_map(|feed| Some((feed, sources.get(&feed.source)?))) {
        let fit = target.fit(&Arc::new(Program::bind(rules, &feed.source, schema.clone())?), rules)?;
        let parts = edited(&feed.rules, &fingerprint(&fit, &target.schema, rules));
        if !parts.is_empty() && feed.phase != Phase::Void {
            return Err(other_rules(format!(
                "the rows of {} were written with another {}",
                target.id,
                parts.join(" and ")
            )));
        }
        fits.push(fit);
    }
    let keeps_rows = target.keeps_rows || fits.iter().any(|fit| fit.program.soft_deletes);
    Ok(Expected {
        id: target.id.clone(),
        schema: target.schema.clone(),
        keeps_rows,
        lost_columns: target.lost_columns.clone(),
        fits,
    })
}

fn other_rules(cause: String) -> Error {
    Error::usage(cause).help("name the pipeline file that it runs from, or give the flags that it runs with")
}

impl Expected {
    /// There are none for a table that has outlived them.
    pub fn sources(&self) -> impl Iterator<Item = &TableId> {
        self.fits.iter().map(|fit| &fit.program.id)
    }

    /// Whether the same source rows give the same rows here at any time.
    pub fn has_repeatable_rows(&self) -> bool {
        let varies = |program: &Program| {
            program
                .sieves()
                .any(|it| it.is_volatile || it.inputs.iter().any(|input| program.scope.is_of_change(*input)))
        };
        !self.fits.iter().any(|fit| varies(&fit.program))
    }

    pub fn fills(&self, source: usize, column: usize) -> bool {
        self.fits[source].place(&self.schema, column).is_some()
    }

    /// Whether the column may have values from earlier, which their source no longer has.
    pub fn keeps_values(&self, column: usize) -> bool {
        let filling = (0..self.fits.len()).filter(|source| self.fills(*source, column)).count();
        filling == 0 || (filling < self.fits.len() && self.lost_columns.contains(&self.schema.columns[column].name))
    }

    /// Whether the same source row gives the same value there at any time.
    pub fn is_repeatable(&self, column: usize) -> bool {
        let repeats = |fit: &Fit| {
            fit.place(&self.schema, column).is_none_or(|it| fit.program.is_repeatable(&fit.program.outputs[it]))
        };
        self.fits.iter().all(repeats)
    }

    /// What rows of the source of this index become.
    pub fn make(&self, source: usize, batch: ChangeBatch, now_millis: i64) -> Result<Vec<ArrayRef>> {
        let fit = &self.fits[source];
        let made = fit.cut_to_milliseconds(fit.program.run(batch, now_millis)?.batch);
        Ok(fit.conform(made, &self.id, &self.schema)?.columns)
    }
}
