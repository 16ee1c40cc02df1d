//! Read-only SQL over lake tables, on DataFusion.

mod arithmetic;
mod catalog;
mod comparisons;
mod execution;
mod expiry;
mod filters;
mod memory;
mod provider;
mod spill;
mod sum;
mod system_tables;
mod time_travel;

use std::sync::Arc;

use arrow::error::ArrowError;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::DataFusionError;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::context::SQLOptions;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{AggregateUDF, Expr, LogicalPlan};
use datafusion::prelude::SessionContext;

pub use self::catalog::{Catalog, TablePin};
pub use self::expiry::{OpenedSnapshots, explain_expiry};
pub use self::memory::MemoryBudget;
use crate::error::{Error, Result};

/// Starts a query. Tables are named `db.table`, and `table` alone means `default.table`.
pub async fn execute(catalog: Catalog, sql: &str, budget: MemoryBudget) -> Result<SendableRecordBatchStream> {
    let config =
        budget.session_config().with_default_catalog_and_schema("lake", "default").with_information_schema(true);
    let context = SessionContext::new_with_config_rt(config, budget.runtime().map_err(from_datafusion_error)?);
    context.add_analyzer_rule(Arc::new(arithmetic::CheckOverflow));
    context.register_udaf(AggregateUDF::new_from_impl(sum::ExactSum::default()));
    // Each `AS OF` clause is taken out of the query, and its table is read from a catalog of its own for that version.
    let (sql, selectors) = time_travel::extract(sql)?;
    for (index, selector) in selectors.into_iter().enumerate() {
        context.register_catalog(
            time_travel::catalog_name(index),
            Arc::new(Catalog { as_of: Some(selector), ..catalog.clone() }),
        );
    }
    context.register_catalog("lake", Arc::new(catalog));
    let read_only = SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false);
    let sql = comparisons::cast_long_numbers(sql);
    let (state, plan) = context.sql_with_options(&sql, read_only).await.map_err(from_datafusion_error)?.into_parts();
    let plan = comparisons::make_exact(plan).map_err(from_datafusion_error)?;
    execution::start(state, &plan, budget).await.map_err(from_datafusion_error)
}

/// Applies `change` to every expression of the plan, operands first. The plan's columns keep their names.
fn rewrite_expressions(
    plan: LogicalPlan,
    change: fn(Expr, &DFSchema) -> Result<Transformed<Expr>, DataFusionError>,
) -> Result<LogicalPlan, DataFusionError> {
    let rewritten = plan.transform_up_with_subqueries(|plan| {
        let (schema, names) = (merge_schema(&plan.inputs()), NamePreserver::new(&plan));
        let rewrite = |expr: Expr| {
            let name = names.save(&expr);
            Ok(expr.transform_up(|expr| change(expr, &schema))?.update_data(|expr| name.restore(expr)))
        };
        // Restoring the name adds an alias, and an aliased grouping set is no longer recognised. So only its children
        // are rewritten.
        plan.map_expressions(|expr| match expr {
            Expr::GroupingSet(_) => expr.map_children(&rewrite),
            _ => rewrite(expr),
        })
    });
    Ok(rewritten?.data)
}

pub fn from_datafusion_error(error: DataFusionError) -> Error {
    match error.find_root() {
        DataFusionError::External(cause) if let Some(own) = cause.downcast_ref::<Error>() => {
            Error::new(own.kind(), own).help(own.remedy().unwrap_or("run the query again"))
        }
        DataFusionError::ResourcesExhausted(cause) => {
            Error::setup(format!("a part of the query that cannot spill to disk needs more memory: {cause}"))
                .help("raise --memory")
        }
        // The errors of the lake's own files are external ones, so this error is about a spill file.
        DataFusionError::IoError(cause) => spill_error(cause),
        DataFusionError::ArrowError(cause, _) if let ArrowError::IoError(_, cause) = &**cause => spill_error(cause),
        root => Error::data(root.strip_backtrace()).help(
            "`inlet sql` runs one query and writes nothing; `inlet table list` shows the tables, \
             and names with capitals need double quotes",
        ),
    }
}

fn spill_error(cause: &std::io::Error) -> Error {
    Error::setup(format!("cannot spill to a temporary file: {cause}"))
        .help("set TMPDIR to a folder with room for the rows that the query reads, or raise --memory")
}

fn to_datafusion_error(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}
