//! What happens to a target when one of its source tables is set aside.

use std::sync::Arc;

use super::Target;
use crate::changelog::TableId;
use crate::error::Result;
use crate::routing::RoutingContext;

const REASON_FOR_COPY: &str = "it was set aside";

/// Stops the changes of `source` from reaching the target until the next copy of `source` starts. Returns whether the
/// target still exists.
///
/// A target with no other input goes back to its last checkpoint. A target that has other inputs goes on receiving their
/// changes, unless the sink has failed in the middle of a change. It then goes back too, and all inputs need a copy.
pub async fn set_input_aside(target: &mut Target, source: &TableId, context: &mut RoutingContext<'_>) -> Result<bool> {
    let is_alone = target.inputs.iter().all(|input| input.source == *source);
    // While a copy replaces the target's rows, the rows that readers see may include those of any input.
    let is_being_replaced = target.is_copying && !target.columns.is_new;
    // The sink may have the table even if the fault came before the input was added.
    let index = if is_alone { Some(target.inputs.find_or_add(source)) } else { target.inputs.position(source) };
    if let Some(index) = index {
        target.inputs[index].suspend(&target.id, REASON_FOR_COPY, context).await?;
        target.inputs[index].mapping = None;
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
    // The changes of columns that are passed over cannot be replayed, so a mirror takes the columns of its next copy.
    target.columns.is_new |= !exists || (context.rules.behavior.mirrors_columns() && !target.keeps_deleted_rows);
    target.inputs.iter_mut().for_each(|input| input.has_rows = exists);
    target.is_copying = false;
    target.is_partly_changed = false;
    target.empty_copy_size = None;
    Ok(exists || !is_alone)
}
