//! Chooses the batch size, the sorts and the joins with which a query fits in its memory budget, and starts the query.

use std::sync::{Arc, Mutex, PoisonError};

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::limit::LocalLimitExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::union::{InterleaveExec, UnionExec};
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::{StreamExt, TryStreamExt, future, stream};

use super::MemoryBudget;
use crate::table::read::Scan;

const MAX_BATCHES_IN_LIMITED_SORT: usize = 8;

/// An extension of the session, to which each table adds its scan while a query is planned.
#[derive(Default)]
pub struct PlannedScans(Mutex<Vec<Scan>>);

impl PlannedScans {
    pub fn add(&self, scan: &Scan) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(scan.clone());
    }

    fn take(&self) -> Vec<Scan> {
        std::mem::take(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Starts the query. A hash join is the fastest join, but it cannot spill. If a query with hash joins runs out of
/// memory before its first row, it starts again with sort-merge joins, on the same snapshots.
pub async fn start(
    mut state: SessionState,
    query: &LogicalPlan,
    budget: MemoryBudget,
) -> Result<SendableRecordBatchStream> {
    // A hash join that is not partitioned has all the memory that it needs before it returns a row.
    state.config_mut().options_mut().optimizer.repartition_joins = false;
    let plan = plan_with_fitting_batches(&mut state, query, budget).await?;
    if !has_hash_join(plan.as_ref()) {
        return execute_stream(plan, state.task_ctx());
    }
    if !has_hash_join_in_union(plan.as_ref()) {
        let schema = plan.schema();
        let mut batches =
            execute_stream(plan, state.task_ctx())?.try_filter(|batch| future::ready(batch.num_rows() > 0));
        match batches.try_next().await {
            Err(error) if matches!(error.find_root(), DataFusionError::ResourcesExhausted(_)) => {}
            first => {
                let all = stream::iter(first?.map(Ok)).chain(batches.fuse());
                return Ok(Box::pin(RecordBatchStreamAdapter::new(schema, all)));
            }
        }
    }
    let options = state.config_mut().options_mut();
    options.optimizer.prefer_hash_join = false;
    // DataFusion plans a sort-merge join only if it may partition the join.
    options.optimizer.repartition_joins = true;
    options.execution.target_partitions = options.execution.target_partitions.max(2);
    execute_stream(create_plan(&state, query).await?, state.task_ctx())
}

/// DataFusion limits a batch by its number of rows, so this function lowers that number if the rows are wide.
async fn plan_with_fitting_batches(
    state: &mut SessionState,
    query: &LogicalPlan,
    budget: MemoryBudget,
) -> Result<Arc<dyn ExecutionPlan>> {
    let scans = Arc::new(PlannedScans::default());
    state.config_mut().set_extension(scans.clone());
    let plan = create_plan(state, query).await?;
    let scans = scans.take();
    let widths = future::join_all(scans.iter().map(|scan| scan.estimate_row_bytes(budget.outlier_bytes()))).await;
    let row_bytes = widths.into_iter().fold(1, usize::max);
    let batch_rows = (budget.batch_bytes() / row_bytes).clamp(1, state.config().batch_size());
    state.runtime_env().disk_manager.set_max_spill_merge_fan_in(budget.files_per_merge(batch_rows * row_bytes));
    if batch_rows == state.config().batch_size() {
        return Ok(plan);
    }
    *state.config_mut() = state.config().clone().with_batch_size(batch_rows);
    create_plan(state, query).await
}

/// Plans the query. A sort with a limit keeps that many rows in memory, so one with a high limit becomes a full sort,
/// which can spill.
async fn create_plan(state: &SessionState, query: &LogicalPlan) -> Result<Arc<dyn ExecutionPlan>> {
    let max_rows = MAX_BATCHES_IN_LIMITED_SORT * state.config().batch_size();
    let plan = state.create_physical_plan(query).await?.transform_up(|node| {
        let (Some(sort), Some(limit)) = (node.downcast_ref::<SortExec>(), node.fetch().filter(|rows| *rows > max_rows))
        else {
            return Ok(Transformed::no(node));
        };
        let limited: Arc<dyn ExecutionPlan> = Arc::new(LocalLimitExec::new(Arc::new(sort.with_fetch(None)), limit));
        Ok(Transformed::yes(limited))
    });
    Ok(plan?.data)
}

fn has_hash_join(plan: &dyn ExecutionPlan) -> bool {
    plan.is::<HashJoinExec>() || plan.children().into_iter().any(|child| has_hash_join(child.as_ref()))
}

/// One branch of a union can return rows before a join in another branch runs out of memory. It is then too late to
/// start again.
fn has_hash_join_in_union(plan: &dyn ExecutionPlan) -> bool {
    match plan.is::<UnionExec>() || plan.is::<InterleaveExec>() {
        true => has_hash_join(plan),
        false => plan.children().into_iter().any(|child| has_hash_join_in_union(child.as_ref())),
    }
}
