//! The catalogs' error responses.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::json;

use crate::error::{Error, Kind};

/// An error that the clients of both protocols understand. Iceberg's read the member `error`, and Paimon's the others.
pub struct RestError {
    status: StatusCode,
    /// The name of Iceberg's exception.
    kind: &'static str,
    message: String,
    /// The type and the name of what is missing, in Paimon's terms.
    resource: Option<(&'static str, String)>,
}

impl RestError {
    pub(super) fn new(status: StatusCode, kind: &'static str, message: impl Into<String>) -> Self {
        Self { status, kind, message: message.into(), resource: None }
    }

    pub fn unauthorized() -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "NotAuthorizedException", "the bearer token is missing or wrong")
    }

    pub fn forbidden(message: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, "ForbiddenException", message)
    }

    pub(super) fn read_only() -> Self {
        Self::forbidden("this catalog is read-only: inlet writes its tables")
    }

    pub(super) fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "BadRequestException", message)
    }

    pub(super) fn unknown_path(path: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, "NotFoundException", format!("there is no {path}"))
    }

    /// `resource` is one of Paimon's resource types, such as `TABLE` or `TAG`.
    pub(super) fn missing(resource: &'static str, name: &str) -> Self {
        let error = Self::unknown_path(&format!("{} {name}", resource.to_lowercase()));
        Self { resource: Some((resource, name.to_owned())), ..error }
    }
}

impl From<Error> for RestError {
    fn from(error: Error) -> Self {
        // The cause may name the store's address, so it goes to the log and not to the client.
        tracing::warn!("the catalog cannot answer: {error}");
        let message = "the lake cannot be read; inlet's log says why";
        match error.kind() {
            Kind::Unreachable => Self::new(StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailableException", message),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, "InternalServerError", message),
        }
    }
}

impl IntoResponse for RestError {
    fn into_response(self) -> Response {
        let (code, (resource_type, resource_name)) = (self.status.as_u16(), self.resource.unzip());
        let body = json!({
            "error": {"message": self.message, "type": self.kind, "code": code},
            "message": self.message,
            "code": code,
            "resourceType": resource_type,
            "resourceName": resource_name,
        });
        (self.status, Json(body)).into_response()
    }
}
