//! Read-only SQL over lake tables, on DataFusion.

mod catalog;
mod comparisons;
mod filters;
mod provider;
mod system_tables;
mod time_travel;

use std::sync::Arc;

use datafusion::error::DataFusionError;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::context::SQLOptions;
use datafusion::prelude::{DataFrame, SessionConfig, SessionContext};

pub use self::catalog::{Catalog, TablePin};
use crate::error::{Error, Result};

/// Starts a query. Tables are named `db.table`, and `table` alone means `default.table`.
pub async fn execute(catalog: Catalog, sql: &str) -> Result<SendableRecordBatchStream> {
    let config = SessionConfig::new().with_default_catalog_and_schema("lake", "default").with_information_schema(true);
    let context = SessionContext::new_with_config(config);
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
    DataFrame::new(state, comparisons::make_exact(plan).map_err(from_datafusion_error)?)
        .execute_stream()
        .await
        .map_err(from_datafusion_error)
}

pub fn from_datafusion_error(error: DataFusionError) -> Error {
    match error.find_root() {
        DataFusionError::External(cause) if let Some(own) = cause.downcast_ref::<Error>() => {
            Error::new(own.kind(), own).help(own.remedy().unwrap_or("run the query again"))
        }
        root => Error::data(root.strip_backtrace()).help(
            "`inlet sql` runs one query and writes nothing; `inlet table list` shows the tables, \
             and names with capitals need double quotes",
        ),
    }
}

fn to_datafusion_error(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}
