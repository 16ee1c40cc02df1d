//! Access control for the catalog, the metrics and the status page's data.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, HOST, WWW_AUTHENTICATE};
use axum::http::uri::Authority;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::catalog::RestError;
use crate::error::{Error, Result};
use crate::settings::{Access, Address};

const TOKEN_VARIABLE: &str = "INLET_TOKEN";

/// The check that a request has to pass.
#[derive(Clone)]
pub(super) enum Guard {
    /// The request must have the bearer token with this digest.
    Token(Arc<[u8]>),
    /// The request's `Host` header must be an IP address, `localhost` or this host name. This blocks DNS rebinding: a
    /// web page can point its own domain at loopback, but its requests then have that domain in the header.
    LocalHost(String),
    Open,
}

impl Guard {
    /// Chooses the guard for a server that listens on `address`, which resolves to the sockets in `resolved`. An
    /// address outside loopback is refused unless there is a token or anonymous access is allowed.
    pub fn new(access: &Access, address: &Address, resolved: &[SocketAddr]) -> Result<Self> {
        match access.token.clone().or_else(|| std::env::var(TOKEN_VARIABLE).ok()) {
            Some(token) if token.trim().is_empty() => {
                Err(Error::usage("the token is empty").help(format!("give one, or unset {TOKEN_VARIABLE}")))
            }
            Some(token) => Ok(Self::Token(digest(&token))),
            None if access.allows_anonymous => Ok(Self::Open),
            None if resolved.iter().all(|socket| socket.ip().to_canonical().is_loopback()) => {
                Ok(Self::LocalHost(address.host.clone()))
            }
            None => Err(Error::usage(format!(
                "{address} is not on loopback, and without a token anyone who reaches it could read the tables' \
                 schemas, paths and warnings"
            ))
            .help(format!(
                "set {TOKEN_VARIABLE} to a secret for clients to send, which /healthz and /readyz do not need; \
                 or answer everyone with --allow-anonymous (`listen.allow-anonymous` in a pipeline file)"
            ))),
        }
    }

    pub async fn check_request(State(guard): State<Self>, request: Request, next: Next) -> Response {
        match &guard {
            Self::Token(expected) if !has_token(&request, expected) => {
                ([(WWW_AUTHENTICATE, "Bearer")], RestError::unauthorized()).into_response()
            }
            Self::LocalHost(own_name) if !is_for_local_host(&request, own_name) => RestError::forbidden(format!(
                "without a token, inlet answers only requests for localhost or an IP address; \
                 start it with {TOKEN_VARIABLE} or --allow-anonymous"
            ))
            .into_response(),
            _ => next.run(request).await,
        }
    }
}

/// Tokens are compared by their digests, so that the time of a comparison does not reveal the token's length.
fn digest(token: &str) -> Arc<[u8]> {
    Sha256::digest(token.trim()).as_slice().into()
}

fn has_token(request: &Request, expected: &[u8]) -> bool {
    let offered = request.headers().get(AUTHORIZATION).and_then(|header| header.to_str().ok()?.split_once(' '));
    offered.is_some_and(|(scheme, token)| scheme.eq_ignore_ascii_case("bearer") && digest(token).ct_eq(expected).into())
}

fn is_for_local_host(request: &Request, own_name: &str) -> bool {
    // A request without the header is not from a browser, so DNS rebinding is no concern.
    let Some(header) = request.headers().get(HOST) else { return true };
    Authority::try_from(header.as_bytes()).is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.parse::<IpAddr>().is_ok() || ["localhost", own_name].iter().any(|name| host.eq_ignore_ascii_case(name))
    })
}
