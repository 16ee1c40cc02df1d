//! What happens to a target when one of its source tables is set aside.

use std::sync::Arc;

use super::{InputPhase, Target};
use crate::changelog::TableId;
use crate::error::{Error, Result};
use crate::routing::fingerprint::{edited_settings_except_behavior, fingerprint};
use crate::routing::program::TransformProgram;
use crate::routing::rules::OnEdit;
use crate::routing::{RoutingContext, Rules};

const REASON_FOR_COPY: &str = "it was set aside";

/// Whether ignoring the changes of `source` would leave the target permanently wrong. That is so if the target keeps
/// deleted rows. A new copy is merged into such a target, so it would neither remove nor mark the rows that the source
/// has deleted in the meantime.
pub fn needs_every_delete(target: &Target, source: &TableId, rules: &Rules) -> bool {
    let keeps_rows = target.keeps_deleted_rows || rules.transform(source).is_some_and(|rule| rule.soft_deletes);
    let mut followed = target.inputs.iter().filter(|input| input.has_rows && input.phase != InputPhase::Suspended);
    keeps_rows && !target.columns.is_new && followed.any(|input| input.source == *source)
}

/// Handles rules that the user has edited while the input was set aside. This is called when the input's copy starts.
/// After an edit, the copy must replace all rows and columns, as with `--on-edit recopy`. Otherwise a newly hidden
/// column would keep its old values. The user has to accept the edit only if the target has kept rows or columns that
/// the source no longer has.
pub async fn handle_edited_rules(
    target: &mut Target,
    index: usize,
    program: &Arc<TransformProgram>,
    is_copy_requested: bool,
    context: &mut RoutingContext<'_>,
) -> Result<()> {
    let (input, rules) = (&target.inputs[index], context.rules);
    if target.columns.is_new || !input.has_rows || input.mapping.is_some() {
        return Ok(());
    }
    let current = fingerprint(&target.mapping_for(program, rules)?, &target.columns.schema, rules);
    let edits = edited_settings_except_behavior(&input.rules, &current);
    if edits.is_empty() {
        return Ok(());
    }
    let cause =
        format!("{} changed since the rows of {} were written to {}", edits.join(" and "), program.id, target.id);
    let has_kept = target.keeps_deleted_rows || !target.columns.lost_columns.is_empty();
    if has_kept && rules.on_edit != OnEdit::Recopy && !is_copy_requested {
        return Err(Error::usage(cause).help(
            "undo the edit, or accept it with `--on-edit recopy`, which removes the rows and columns that the table has kept",
        ));
    }
    target.columns.is_new = true;
    target.is_copying = false;
    target.inputs.suspend_all(&target.id, &cause, context).await
}

/// Stops the changes of `source` from reaching the target until the next copy of `source` starts. Returns whether the
/// target still exists.
///
/// If the target has no other input, it is rolled back to its last checkpoint. Otherwise it keeps receiving the changes
/// of the other inputs. The exception is a target that the sink has left partly changed: it is rolled back too, and all
/// of its inputs need a new copy.
pub async fn set_input_aside(target: &mut Target, source: &TableId, context: &mut RoutingContext<'_>) -> Result<bool> {
    let is_alone = target.inputs.iter().all(|input| input.source == *source);
    // While a copy replaces the target's rows, the rows that readers see may include those of any input.
    let is_being_replaced = target.is_copying && !target.columns.is_new;
    // The sink may have the table even if the fault came before the input was added.
    let index = if is_alone { Some(target.inputs.find_or_add(source)) } else { target.inputs.position(source) };
    if let Some(index) = index {
        target.inputs[index].suspend(&target.id, REASON_FOR_COPY, context).await?;
        target.inputs[index].mapping = None;
        target.inputs[index].is_on_trial = !is_alone && !target.is_partly_changed && context.sink.can_stage();
        // An input that has contributed no rows must not hold up the copies of the others.
        if !is_alone && !is_being_replaced && !target.inputs[index].has_rows {
            target.inputs.remove(index);
        }
    }
    if !is_alone && !std::mem::take(&mut target.is_partly_changed) {
        return target.finish_copies(context).await.map(|()| true);
    }

    let reason = format!("it shares {} with {source}, which was set aside", target.id);
    target.inputs.suspend_all(&target.id, &reason, context).await?;
    let kept = context.sink.roll_back(&target.id).await?;
    let exists = kept.is_some();
    if let Some(schema) = kept.and_then(|table| table.schema) {
        target.columns.schema = Arc::new(schema);
    }
    // Schema changes are ignored from now on and cannot be replayed. So a target that mirrors its source's columns
    // takes them from the next copy.
    target.columns.is_new |= !exists || (context.rules.behavior.mirrors_columns() && !target.keeps_deleted_rows);
    target.inputs.iter_mut().for_each(|input| input.has_rows = exists);
    target.is_copying = false;
    target.is_partly_changed = false;
    target.empty_copy_size = None;
    Ok(exists || !is_alone)
}
