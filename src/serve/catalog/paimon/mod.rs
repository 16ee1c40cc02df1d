//! The read side of Paimon's REST catalog protocol.
//!
//! Databases and tables have the names of their folders, which is what they have in Paimon's catalog of a file system.
//! A requested name is looked up among those that exist, so that text from a client never becomes part of a path.

mod listing;
mod table;

use axum::body::Bytes;
use axum::extract::State;
use axum::extract::rejection::BytesRejection;
use axum::http::{Method, Uri};
use axum::routing::any;
use axum::{Json, Router};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use self::listing::{Listing, Query};
use self::table::TotalsCache;
use super::{Lake, RestError, RestResult};
use crate::changelog::TableId;
use crate::error::Result;
use crate::table::format::SchemaId;
use crate::table::{TableFolder, encode_database, encode_table, list_database_tables, list_databases};

/// Flink and Spark try to create this database if it is missing, and fail if they may not. So it always exists.
const DEFAULT_DATABASE: &str = "default";
/// In a requested name, this comes between the name of a table and that of one of its branches.
const BRANCH_SEPARATOR: &str = "$branch_";
const OWNER: &str = "inlet";

#[derive(Clone)]
struct Catalog {
    lake: Lake,
    totals: TotalsCache,
}

pub(super) fn routes(lake: Lake) -> Router {
    let paths = ["/databases", "/databases/{*rest}", "/tables", "/tables/{*rest}", "/views", "/functions"];
    let routes = paths.into_iter().fold(Router::new(), |routes, path| routes.route(path, any(answer)));
    routes.with_state(Catalog { lake, totals: TotalsCache::default() })
}

/// The body is never needed, but it is read, because a client may miss the answer on a connection that is closed early.
async fn answer(
    State(catalog): State<Catalog>,
    method: Method,
    uri: Uri,
    _body: Result<Bytes, BytesRejection>,
) -> RestResult {
    // Clients write a space as `+` and a plus sign as `%2B`, which axum's own decoding would not tell apart.
    let decode = |segment: &str| percent_decode_str(&segment.replace('+', " ")).decode_utf8_lossy().into_owned();
    let segments = Vec::from_iter(uri.path().split('/').skip(1).map(decode));
    let segments = Vec::from_iter(segments.iter().map(String::as_str));
    let is_question = matches!(
        segments[..],
        ["databases", _, "tables", _, "auth"]
            | ["databases", _, "tables", _, "partitions", "list-by-names" | "list-by-filter"]
    );
    if !(method == Method::GET || method == Method::HEAD || (method == Method::POST && is_question)) {
        return Err(RestError::read_only());
    }
    catalog.read(&segments, &Query::parse(uri.query().unwrap_or_default())).await.map(Json)
}

impl Catalog {
    async fn read(&self, path: &[&str], query: &Query) -> RestResult<Value> {
        match *path {
            ["databases"] => {
                let mut listing = Listing::default();
                for name in self.matching_databases(query).await?.iter().map(|name| encode_database(name)) {
                    listing.add_value(name.clone(), name.into());
                }
                listing.page("databases", query).await
            }
            ["databases", name] => {
                self.find_database(name).await?;
                let location = self.lake.warehouse.child(&format!("{name}.db")).url();
                Ok(json!({"id": name, "name": name, "location": location, "options": {}, "owner": OWNER}))
            }
            ["databases", name, "tables"] => {
                let databases = [self.find_database(name).await?];
                self.list_tables(&databases, query, TableForm::Name).await?.page("tables", query).await
            }
            ["databases", name, "table-details"] => {
                let databases = [self.find_database(name).await?];
                self.list_tables(&databases, query, TableForm::Details).await?.page("tableDetails", query).await
            }
            ["tables"] => {
                let databases = self.matching_databases(query).await?;
                self.list_tables(&databases, query, TableForm::Identifier).await?.page("tables", query).await
            }
            ["tables", "id", id] => self.load_table_by_id(id).await,
            ["databases", database, "tables", name] => self.load_table(database, name).await,
            ["databases", database, "tables", name, ref rest @ ..] => {
                let (folder, _) = self.find_table(database, name).await?;
                table::read(&folder, rest, query, &self.totals).await
            }
            // The lake has no SQL views and no functions.
            [kind @ ("views" | "functions")] => Ok(json!({kind: []})),
            ["databases", name, kind @ ("views" | "functions")] => self.empty_list(name, kind).await,
            ["databases", name, "view-details"] => self.empty_list(name, "viewDetails").await,
            ["databases", name, "function-details"] => self.empty_list(name, "functionDetails").await,
            ["databases", _, "views", name] => Err(RestError::missing("VIEW", name)),
            ["databases", _, "functions", name] => Err(RestError::missing("FUNCTION", name)),
            _ => Err(RestError::unknown_path(&path.join("/"))),
        }
    }

    async fn empty_list(&self, database: &str, member: &str) -> RestResult<Value> {
        self.find_database(database).await?;
        Ok(json!({member: []}))
    }

    async fn databases(&self) -> Result<Vec<String>> {
        let mut databases = list_databases(&self.lake.warehouse).await?;
        if !databases.iter().any(|database| database == DEFAULT_DATABASE) {
            databases.push(DEFAULT_DATABASE.into());
        }
        Ok(databases)
    }

    async fn matching_databases(&self, query: &Query) -> RestResult<Vec<String>> {
        let (pattern, mut databases) = (query.pattern("databaseNamePattern")?, self.databases().await?);
        databases.retain(|database| pattern.matches(&encode_database(database)));
        Ok(databases)
    }

    async fn find_database(&self, requested: &str) -> RestResult<String> {
        let found = self.databases().await?.into_iter().find(|database| encode_database(database) == requested);
        found.ok_or_else(|| RestError::missing("DATABASE", requested))
    }

    /// Returns the folder of a table or of one of its branches, and the id of its newest schema.
    async fn find_table(&self, database: &str, requested: &str) -> RestResult<(TableFolder, SchemaId)> {
        let missing = || RestError::missing("TABLE", &format!("{database}.{requested}"));
        let (name, branch) = requested.split_once(BRANCH_SEPARATOR).unwrap_or((requested, "main"));
        let database = self.find_database(database).await?;
        let tables = list_database_tables(&self.lake.warehouse, &database).await?;
        let id = tables.into_iter().find(|id| encode_table(&id.table) == name).ok_or_else(missing)?;
        let mut folder = TableFolder::open(&self.lake.warehouse, &id, &self.lake.env).await?;
        if branch != "main" {
            folder = folder.branch(branch).await?.ok_or_else(missing)?;
        }
        let schema = folder.schemas.latest_id().await?.ok_or_else(missing)?;
        Ok((folder, schema))
    }

    async fn load_table(&self, database: &str, name: &str) -> RestResult<Value> {
        let (folder, schema) = self.find_table(database, name).await?;
        Ok(describe_table(&folder, name, schema).await?)
    }

    async fn load_table_by_id(&self, id: &str) -> RestResult<Value> {
        let text = BASE64_URL_SAFE_NO_PAD.decode(id).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        let parts = Vec::from_iter(text.as_deref().unwrap_or_default().split('/'));
        if let [database, name, _created] = parts[..] {
            let table = self.load_table(database, name).await?;
            if table["id"] == id {
                return Ok(table);
            }
        }
        Err(RestError::missing("TABLE", id))
    }

    async fn list_tables(&self, databases: &[String], query: &Query, form: TableForm) -> RestResult<Listing> {
        let (pattern, mut listing) = (query.pattern("tableNamePattern")?, Listing::default());
        for database in databases {
            for id in list_database_tables(&self.lake.warehouse, database).await? {
                let name = encode_table(&id.table);
                if pattern.matches(&name) {
                    let table_type = query.get("tableType").map(String::from);
                    let key = format!("{}/{name}", encode_database(database));
                    listing.add(key, listed_table(self.lake.clone(), id, table_type, form));
                }
            }
        }
        Ok(listing)
    }
}

/// How a listing shows each table.
#[derive(Clone, Copy)]
enum TableForm {
    Name,
    Identifier,
    Details,
}

/// Returns `None` for a folder that has no schema yet, and for a table that does not have the wanted type.
async fn listed_table(lake: Lake, id: TableId, wanted_type: Option<String>, form: TableForm) -> Result<Option<Value>> {
    let (folder, name) = (TableFolder::open(&lake.warehouse, &id, &lake.env).await?, encode_table(&id.table));
    let Some(schema) = folder.schemas.latest_id().await? else { return Ok(None) };
    if let Some(wanted) = wanted_type {
        let options = folder.schemas.get_with_raw_fields(schema).await?.options;
        if options.get("type").map_or("table", String::as_str) != wanted {
            return Ok(None);
        }
    }
    Ok(Some(match form {
        TableForm::Name => name.into(),
        TableForm::Identifier => json!({"database": encode_database(&id.database), "object": name}),
        TableForm::Details => describe_table(&folder, &name, schema).await?,
    }))
}

async fn describe_table(folder: &TableFolder, name: &str, schema: SchemaId) -> Result<Value> {
    let database = encode_database(&folder.id.database);
    let created = folder.schemas.get_with_raw_fields(SchemaId(0)).await?.time_millis;
    let schema = folder.schemas.get_with_raw_fields(schema).await?;
    Ok(json!({
        // Engines cache a table by its id, so a table that is dropped and made again gets another.
        "id": BASE64_URL_SAFE_NO_PAD.encode(format!("{database}/{name}/{}", created.0)),
        "database": database,
        "name": name,
        "path": folder.url(),
        // A client would commit to an external table without asking the catalog, which could then not refuse that.
        "isExternal": false,
        "schemaId": schema.id,
        "schema": {
            "fields": schema.fields,
            "partitionKeys": schema.partition_keys,
            "primaryKeys": schema.primary_keys,
            "options": schema.options,
            "comment": schema.comment,
        },
        "owner": OWNER,
        "createdAt": created,
        "createdBy": OWNER,
        "updatedAt": schema.time_millis,
        "updatedBy": OWNER,
    }))
}
