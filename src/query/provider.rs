//! Exposes one Paimon table to DataFusion.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, StringArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::{StreamExt, TryStreamExt};

use super::execution::PlannedScans;
use super::{filters, to_datafusion_error};
use crate::changelog::ChangeBatch;
use crate::table::read::Scan;
use crate::table::{Layout, Tree};

pub struct PaimonTable {
    layout: Arc<Layout>,
    /// The data files of the table version that is queried, by bucket.
    tree: Tree,
    schema: SchemaRef,
    /// Whether this is the `$audit_log` system table. It shows the last change of each key, including deletes, and has
    /// an extra first column for the kind of change.
    is_audit_log: bool,
}

impl PaimonTable {
    pub fn new(layout: Arc<Layout>, tree: Tree, is_audit_log: bool) -> Self {
        let kind = is_audit_log.then(|| Field::new("rowkind", DataType::Utf8, false));
        let fields = Vec::from_iter(
            kind.into_iter().chain(layout.all_columns().into_iter().map(|column| layout.arrow_field(column))),
        );
        Self { layout, tree, is_audit_log, schema: Arc::new(Schema::new(fields)) }
    }
}

impl fmt::Debug for PaimonTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.layout.folder.id)
    }
}

#[async_trait]
impl TableProvider for PaimonTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&[usize]>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let columns = projection.map_or_else(|| (0..self.schema.fields().len()).collect(), <[usize]>::to_vec);
        let schema = Arc::new(self.schema.project(&columns)?);
        let audit_columns = self.is_audit_log.then(|| columns.clone());
        let scan = match self.is_audit_log {
            true => Scan::full(&self.layout, &self.tree),
            false => Scan::plan(&self.layout, &self.tree, columns, filters::translate(&self.schema, filters)),
        };
        let scan = scan.map_err(to_datafusion_error)?;
        if let Some(planned) = session.config().get_extension::<PlannedScans>() {
            planned.add(&scan);
        }
        let parts = scan
            .split(session.config().target_partitions())
            .into_iter()
            .map(|scan| {
                Arc::new(ScanPartition { scan, schema: schema.clone(), audit_columns: audit_columns.clone() }) as _
            })
            .collect();
        Ok(Arc::new(StreamingTableExec::try_new(schema, parts, None, [], false, limit)?))
    }
}

struct ScanPartition {
    scan: Scan,
    schema: SchemaRef,
    /// The projected columns, if the scan is of an audit log.
    audit_columns: Option<Vec<usize>>,
}

impl fmt::Debug for ScanPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} files", self.scan.file_count())
    }
}

impl PartitionStream for ScanPartition {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (scan, schema) = (self.scan.clone(), self.schema.clone());
        let batches = match self.audit_columns.clone() {
            None => scan.rows(),
            Some(columns) => scan.last_changes().map(move |batch| audit_rows(batch?, &columns, &schema)).boxed(),
        };
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches.map_err(to_datafusion_error)))
    }
}

fn audit_rows(batch: ChangeBatch, columns: &[usize], schema: &SchemaRef) -> crate::error::Result<RecordBatch> {
    let kinds: ArrayRef = Arc::new(StringArray::from_iter_values(batch.kinds.iter().map(|kind| kind.short_name())));
    let columns =
        columns.iter().map(|column| column.checked_sub(1).map_or(&kinds, |index| &batch.columns[index]).clone());
    let options = RecordBatchOptions::new().with_row_count(Some(batch.rows()));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns.collect(), &options)?)
}
