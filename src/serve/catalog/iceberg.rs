//! The read side of Iceberg's REST catalog protocol. Each database is a namespace.
//!
//! In inlet, a table's *Iceberg view* is the Iceberg metadata that inlet publishes over the Paimon table's files. The
//! catalog serves it as an Iceberg table. The protocol's `/views` routes mean SQL views, of which there are none.

use std::collections::HashMap;

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::json;

use super::{Lake, RestError, RestResult};
use crate::changelog::TableId;
use crate::error::Result;
use crate::storage::concurrently;
use crate::table::views::iceberg::{MetadataFolder, MetadataLocation};
use crate::table::{TableFolder, list_database_tables, list_databases};

pub(super) const ENDPOINTS: [&str; 6] = [
    "GET /v1/{prefix}/namespaces",
    "GET /v1/{prefix}/namespaces/{namespace}",
    "HEAD /v1/{prefix}/namespaces/{namespace}",
    "GET /v1/{prefix}/namespaces/{namespace}/tables",
    "GET /v1/{prefix}/namespaces/{namespace}/tables/{table}",
    "HEAD /v1/{prefix}/namespaces/{namespace}/tables/{table}",
];

pub(super) fn routes(lake: Lake) -> Router {
    let exists = StatusCode::NO_CONTENT;
    let namespace_exists = async move |lake, name| load_namespace(lake, name).await.map(|_| exists);
    let table_exists = async move |lake, names| load_table(lake, names).await.map(|_| exists);
    let views = async |lake, name| load_namespace(lake, name).await.map(|_| Json(json!({"identifiers": []})));
    let view = async || RestError::new(StatusCode::NOT_FOUND, "NoSuchViewException", "this catalog has only tables");
    Router::new()
        .route("/namespaces", get(list_namespaces))
        .route("/namespaces/{namespace}", get(load_namespace).head(namespace_exists))
        .route("/namespaces/{namespace}/tables", get(list_tables))
        .route("/namespaces/{namespace}/tables/{table}", get(load_table).head(table_exists))
        // These routes are for clients that ignore the `endpoints` list.
        .route("/namespaces/{namespace}/tables/{table}/metrics", post(async || StatusCode::NO_CONTENT))
        .route("/namespaces/{namespace}/views", get(views))
        .route("/namespaces/{namespace}/views/{view}", get(view))
        .with_state(lake)
}

impl Lake {
    async fn metadata_folder(&self, id: &TableId) -> Result<Option<MetadataFolder>> {
        let folder = TableFolder::open(&self.warehouse, id, &self.env).await?;
        for metadata in MetadataLocation::ALL.map(|location| MetadataFolder::for_table(&folder, location)) {
            if metadata.exists().await? {
                return Ok(Some(metadata));
            }
        }
        Ok(None)
    }

    async fn has_iceberg_views(&self, database: &str) -> Result<bool> {
        for id in list_database_tables(&self.warehouse, database).await? {
            if self.metadata_folder(&id).await?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn resolve_database(&self, requested: &str) -> RestResult<String> {
        match find_existing_name(requested, list_databases(&self.warehouse).await?) {
            Some(database) if self.has_iceberg_views(&database).await? => Ok(database),
            _ => {
                let message = format!("there is no database {requested} with Iceberg views");
                Err(RestError::new(StatusCode::NOT_FOUND, "NoSuchNamespaceException", message))
            }
        }
    }
}

/// Looks up a requested name among the names that exist in the lake, so that text from a client never becomes part of a
/// path. Java's client sends a space as `+`.
fn find_existing_name(requested: &str, known: Vec<String>) -> Option<String> {
    let exact = known.iter().find(|name| *name == requested);
    exact.or_else(|| known.iter().find(|name| name.replace(' ', "+") == requested)).cloned()
}

async fn list_namespaces(State(lake): State<Lake>, Query(query): Query<HashMap<String, String>>) -> RestResult {
    let mut found = Vec::new();
    if let Some(parent) = query.get("parent").filter(|parent| !parent.is_empty()) {
        lake.resolve_database(parent).await?;
    } else {
        for database in list_databases(&lake.warehouse).await? {
            found.extend(lake.has_iceberg_views(&database).await?.then_some([database]));
        }
    }
    Ok(Json(json!({"namespaces": found})))
}

async fn load_namespace(State(lake): State<Lake>, Path(name): Path<String>) -> RestResult {
    Ok(Json(json!({"namespace": [lake.resolve_database(&name).await?], "properties": {}})))
}

async fn list_tables(State(lake): State<Lake>, Path(name): Path<String>) -> RestResult {
    let ids = list_database_tables(&lake.warehouse, &lake.resolve_database(&name).await?).await?;
    let folders = concurrently(Vec::from_iter(ids.iter().map(|id| lake.metadata_folder(id)))).await?;
    let with_views = ids.iter().zip(folders).filter(|(_, folder)| folder.is_some());
    let identifiers = Vec::from_iter(with_views.map(|(id, _)| json!({"namespace": [id.database], "name": id.table})));
    Ok(Json(json!({"identifiers": identifiers})))
}

async fn load_table(State(lake): State<Lake>, Path((namespace, name)): Path<(String, String)>) -> RestResult {
    if let Some(database) = find_existing_name(&namespace, list_databases(&lake.warehouse).await?)
        && let ids = list_database_tables(&lake.warehouse, &database).await?
        && let Some(table) = find_existing_name(&name, ids.into_iter().map(|id| id.table).collect())
        && let Some(folder) = lake.metadata_folder(&TableId::new(database, table)).await?
        && let Some((location, metadata)) = folder.catalog_document().await?
    {
        return Ok(Json(json!({"metadata-location": location, "metadata": metadata, "config": {}})));
    }
    let message = format!("there is no table {namespace}.{name} with an Iceberg view");
    Err(RestError::new(StatusCode::NOT_FOUND, "NoSuchTableException", message))
}
