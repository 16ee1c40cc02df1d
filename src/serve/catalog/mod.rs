//! The read-only REST catalogs of Iceberg and Paimon. Every response is read from the lake.
//!
//! Both protocols start at `/v1/config` and have no other route in common, so they share one address.

mod error;
mod iceberg;
mod paimon;

use axum::http::{Method, Uri};
use axum::routing::get;
use axum::{Json, Router};
pub use error::RestError;
use serde_json::{Value, json};

use crate::environment::Environment;
use crate::storage::Folder;

/// The path segment that clients are told to put after `/v1`. Paimon's clients fail without one.
const PREFIX: &str = "inlet";

type RestResult<T = Json<Value>> = Result<T, RestError>;

#[derive(Clone)]
struct Lake {
    warehouse: Folder,
    env: Environment,
}

pub fn routes(warehouse: &Folder, env: &Environment) -> Router {
    let lake = Lake { warehouse: warehouse.clone(), env: env.clone() };
    let config =
        async || Json(json!({"defaults": {}, "overrides": {"prefix": PREFIX}, "endpoints": iceberg::ENDPOINTS}));
    Router::new()
        .route("/v1/config", get(config))
        .nest(&format!("/v1/{PREFIX}"), iceberg::routes(lake.clone()).merge(paimon::routes(lake.clone())))
        // These routes are for Iceberg's clients that do not ask for the configuration.
        .nest("/v1", iceberg::routes(lake))
        .fallback(unknown_request)
        .method_not_allowed_fallback(unknown_request)
}

async fn unknown_request(method: Method, uri: Uri) -> RestError {
    match method {
        Method::GET | Method::HEAD => RestError::unknown_path(uri.path()),
        _ => RestError::read_only(),
    }
}
