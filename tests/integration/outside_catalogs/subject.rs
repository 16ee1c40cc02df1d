//! One format in one catalog, and its readers, which know only the catalog's address.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use crate::support::{CatalogClient, CatalogServer, Lake, PASSWORD};

pub static METASTORE: LazyLock<CatalogServer> = LazyLock::new(CatalogServer::metastore);
pub static GLUE: LazyLock<CatalogServer> = LazyLock::new(CatalogServer::glue);
pub static REST: LazyLock<CatalogServer> = LazyLock::new(CatalogServer::iceberg_rest);

/// A lake whose processes have credentials for the Glue mock.
pub fn new_lake() -> Lake {
    let mut lake = Lake::new();
    lake.environment.extend([("AWS_ACCESS_KEY_ID", "tester".into()), ("AWS_SECRET_ACCESS_KEY", PASSWORD.into())]);
    lake
}

/// Like `new_lake`, but its commands, and its runs without `--catalog`, may send their credentials to this URL.
pub fn lake_trusting(url: String) -> Lake {
    let mut lake = new_lake();
    lake.environment.push(("INLET_TRUSTED_CATALOGS", url));
    lake
}

pub struct Subject {
    pub server: &'static CatalogServer,
    pub format: &'static str,
    /// The name of the lake's database, and the suffix that keeps it apart from those of other tests.
    database: (&'static str, String),
}

impl Subject {
    pub fn new(server: &'static CatalogServer, format: &'static str, database: &'static str) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        Self { server, format, database: (database, format!("_{format}{}", COUNT.fetch_add(1, Ordering::Relaxed))) }
    }

    pub fn flag(&self) -> String {
        self.flag_through(self.server.port)
    }

    pub fn flag_through(&self, port: u16) -> String {
        let url = self.server.url_through(port);
        let separator = if url.contains('?') { '&' } else { '?' };
        format!("--catalog={}={url}{separator}database-suffix={}", self.format, self.database.1)
    }

    /// Sends a request, in the format that `use_catalog.py` describes.
    #[track_caller]
    pub fn ask(&self, mut request: Value) -> Value {
        request["database"] = format!("{}{}", self.database.0, self.database.1).into();
        let answer = if request["do"] == "read paimon" {
            request["do"] = "read".into();
            // Paimon asks for a warehouse, but takes each table's location from the metastore.
            let options = json!({"metastore": "hive", "uri": self.server.url(), "warehouse": self.server.folder()});
            CatalogClient::JavaWithHive.ask(&options, &request)
        } else {
            self.server.ask(&request)
        };
        assert!(answer.get("error").is_none(), "{request} to {}: {answer}", self.server.url());
        answer
    }

    #[track_caller]
    pub fn tables(&self) -> Value {
        self.ask(json!({"do": "tables"}))
    }

    #[track_caller]
    pub fn entry(&self, table: &str) -> Value {
        self.ask(json!({"do": "entry", "table": table}))
    }

    /// Whether these tests have a reader. Trino reads Hudi entries in `engines.rs`, and nothing here reads Paimon through
    /// Glue.
    pub fn has_reader(&self) -> bool {
        self.format != "hudi" && (self.format != "paimon" || self.server.url().starts_with("thrift"))
    }

    /// The table's rows as CSV, sorted as text and joined by spaces.
    #[track_caller]
    pub fn rows(&self, table: &str) -> String {
        as_csv(&self.ask(json!({"do": format!("read {}", self.format), "table": table})))
    }
}

pub fn as_csv(rows: &Value) -> String {
    let line = |row: &Value| {
        Vec::from_iter(row.as_array().unwrap().iter().map(|value| value.as_str().unwrap_or_default())).join(",")
    };
    let mut lines = Vec::from_iter(rows.as_array().unwrap().iter().map(line));
    lines.sort();
    lines.join(" ")
}
