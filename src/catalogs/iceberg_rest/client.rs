//! Sends requests to a REST catalog, with a bearer token, OAuth2's client credentials or AWS's signature.

use std::time::Duration;

use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Method, StatusCode};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;
use url::{Url, form_urlencoded};

use crate::catalogs::access::{Access, Login, trust_help};
use crate::catalogs::address::CatalogAddress;
use crate::catalogs::http::{HttpClient, Reply, Request, Signer, is_outage, outage_error, parse_url, shortened};
use crate::error::{Error, Result};
use crate::settings::Secret;

const LOGIN_HELP: &str =
    "set INLET_CATALOG_TOKEN, or INLET_CATALOG_CREDENTIAL as id:secret, to what the catalog accepts";
/// The protocol's status for a token that has expired.
const AUTHENTICATION_TIMEOUT: u16 = 419;
/// A token is renewed after this time at the latest.
const MAX_TOKEN_LIFETIME: Duration = Duration::from_secs(3600);

pub struct RestClient {
    http: HttpClient,
    headers: HeaderMap,
    login: Option<Login>,
    /// The remedy if the catalog refuses the login.
    login_help: String,
    token_server: TokenServer,
    signer: Option<Signer>,
}

/// The OAuth2 server that gives tokens for client credentials.
struct TokenServer {
    url: Url,
    scope: String,
    /// The newest token, and when it has to be renewed.
    token: Mutex<Option<(Secret, Instant)>>,
}

impl RestClient {
    pub fn new(address: &CatalogAddress, access: &Access) -> Result<Self> {
        let own_token_server = format!("{}/v1/oauth/tokens", address.base);
        let service = address.option("signing-name").unwrap_or("execute-api");
        let signs =
            address.flag("sigv4") || (address.option("sigv4").is_none() && address.option("signing-name").is_some());
        if signs {
            access.require_trust(address)?;
        }
        Ok(Self {
            http: HttpClient::new(&parse_url(&address.base)?)?,
            headers: access.headers(address)?,
            login: access.login(address)?,
            login_help: if access.trusts(address)? { LOGIN_HELP.to_owned() } else { trust_help() },
            token_server: TokenServer {
                url: parse_url(address.option("oauth2-server-uri").unwrap_or(&own_token_server))?,
                scope: address.option("scope").unwrap_or("catalog").to_owned(),
                token: Mutex::default(),
            },
            signer: signs.then(|| Signer::new(service, address, &access.store)).transpose()?,
        })
    }

    /// Returns the status and the body of the reply, if the request succeeds or fails with one of the `expected`
    /// statuses. A null `body` is not sent.
    pub async fn send(&self, method: Method, url: &str, body: &Value, expected: &[u16]) -> Result<(StatusCode, Value)> {
        let is_login_refused = |reply: &Reply| [401, AUTHENTICATION_TIMEOUT].contains(&reply.status.as_u16());
        let (mut reply, mut token) = self.send_once(method.clone(), url, body).await?;
        // A token can be revoked before it expires.
        if is_login_refused(&reply) && self.token_server.token.lock().await.take().is_some() {
            (reply, token) = self.send_once(method, url, body).await?;
        }
        if reply.status.is_success() || expected.contains(&reply.status.as_u16()) {
            return Ok((reply.status, reply.body));
        }
        let message = reply.body["error"]["message"].as_str().unwrap_or("no reason is given");
        let message = token.map_or_else(|| message.to_owned(), |token| message.replace(&token.0, "***"));
        let cause = format!("the catalog answers {}: {}", reply.status, shortened(&message));
        Err(match reply.status {
            _ if is_login_refused(&reply) => Error::unreachable(cause).help(&self.login_help),
            status if is_outage(status) => outage_error(cause),
            _ => Error::setup(cause).help(
                "check that the catalog can read and write the warehouse, and lets this login register, change and drop tables",
            ),
        })
    }

    /// Also returns the token that was sent.
    async fn send_once(&self, method: Method, url: &str, body: &Value) -> Result<(Reply, Option<Secret>)> {
        let mut request = Request { method, url: parse_url(url)?, headers: self.headers.clone(), body: Vec::new() };
        if !body.is_null() {
            request.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            request.body = body.to_string().into_bytes();
        }
        let token = self.token().await?;
        if let Some(Secret(token)) = &token {
            let value =
                HeaderValue::try_from(format!("Bearer {token}")).ok().filter(|_| token.is_ascii() && !token.is_empty());
            let mut value =
                value.ok_or_else(|| Error::unreachable("the token is not one line of ASCII").help(LOGIN_HELP))?;
            value.set_sensitive(true);
            // The signature takes the usual header. Iceberg's own client then moves the token to this one.
            request
                .headers
                .insert(if self.signer.is_some() { "original-authorization" } else { "authorization" }, value);
        }
        if let Some(signer) = &self.signer {
            signer.sign(&mut request).await?;
        }
        Ok((self.http.send(request).await?, token))
    }

    async fn token(&self) -> Result<Option<Secret>> {
        match &self.login {
            None => Ok(None),
            Some(Login::Token(Secret(token))) => Ok(Some(Secret(token.trim().to_owned()))),
            Some(Login::TokenFile(path)) => match tokio::fs::read_to_string(path).await {
                Ok(token) => Ok(Some(Secret(token.trim().to_owned()))),
                Err(error) => {
                    Err(Error::unreachable(format!("cannot read the token file {}: {error}", path.display()))
                        .help("correct its path, or let this user read the file"))
                }
            },
            Some(Login::ClientCredentials(credential)) => self.token_server.token(credential).await.map(Some),
        }
    }
}

impl TokenServer {
    async fn token(&self, Secret(credential): &Secret) -> Result<Secret> {
        let mut newest = self.token.lock().await;
        if let Some((token, _)) = newest.as_ref().filter(|(_, renewal)| Instant::now() < *renewal) {
            return Ok(token.clone());
        }
        let (id, secret) =
            credential.split_once(':').map_or((None, credential.as_str()), |(id, secret)| (Some(id), secret));
        let body = form_urlencoded::Serializer::new(String::new())
            .extend_pairs([
                ("grant_type", "client_credentials"),
                ("scope", self.scope.as_str()),
                ("client_secret", secret),
            ])
            .extend_pairs(id.map(|id| ("client_id", id)))
            .finish();
        let headers =
            HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/x-www-form-urlencoded"))]);
        let request = Request { method: Method::POST, url: self.url.clone(), headers, body: body.into_bytes() };
        let context = format!("cannot get a token from {}", self.url);
        let reply = HttpClient::new(&self.url)?.send(request).await.map_err(|error| error.with_context(&context))?;
        let Some(token) = reply.body["access_token"].as_str().filter(|_| reply.status.is_success()) else {
            // Only the error's code is repeated, because its description may quote the secret.
            let code = reply.body["error"].as_str().map_or_else(|| reply.status.to_string(), shortened);
            return Err(Error::unreachable(format!("{context}: {code}"))
                .help("check the credential, and the options `scope` and `oauth2-server-uri` of the catalog's URL"));
        };
        let lifetime = reply.body["expires_in"].as_u64().map_or(MAX_TOKEN_LIFETIME, Duration::from_secs);
        let token = Secret(token.to_owned());
        *newest = Some((token.clone(), Instant::now() + lifetime.min(MAX_TOKEN_LIFETIME) * 9 / 10));
        Ok(token)
    }
}
