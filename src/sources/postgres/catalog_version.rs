//! Finds out whether the catalog has changed, without reading its tables' definitions.

use super::connection::Connection;
use crate::error::{Kind, Result};

const DIGEST_SQL: &str = include_str!("catalog_version.sql");

/// Stands for the transactions that had ended at one moment, in all databases of the server.
#[derive(Default)]
pub struct EndedTransactions(Option<String>);

impl EndedTransactions {
    pub async fn read(connection: &Connection) -> Result<Self> {
        // The snapshot of a standby does not list the running transactions, so it can stay the same when one ends.
        let sql = "SELECT CASE WHEN NOT pg_is_in_recovery() THEN pg_current_snapshot()::text END";
        Ok(Self(connection.query_one(sql, &[]).await?.get(0)))
    }

    /// Whether it is certain that no transaction has ended between the two moments.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.0.is_some() && self.0 == other.0
    }
}

/// Identifies the state of the catalog at one moment.
pub struct CatalogVersion {
    /// These were read before the digest.
    transactions: EndedTransactions,
    digest: String,
}

impl CatalogVersion {
    /// The digest is taken from `earlier` if no transaction has ended since. Returns `None` if the server refuses the query,
    /// as it does if an administrator has restricted access to the catalog.
    pub async fn read(connection: &Connection, earlier: Option<&Self>) -> Result<Option<Self>> {
        let transactions = EndedTransactions::read(connection).await?;
        if let Some(earlier) = earlier.filter(|earlier| earlier.transactions.is_same_as(&transactions)) {
            return Ok(Some(Self { transactions, digest: earlier.digest.clone() }));
        }
        match connection.query_one(DIGEST_SQL, &[]).await {
            Ok(row) => Ok(Some(Self { transactions, digest: row.get(0) })),
            Err(error) if error.kind() == Kind::Unreachable => Err(error),
            Err(error) => {
                tracing::debug!("cannot tell whether the catalog has changed: {error}");
                Ok(None)
            }
        }
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}
