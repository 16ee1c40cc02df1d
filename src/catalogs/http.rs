//! Sends JSON requests over HTTP, and signs them for AWS.

use std::fmt::Display;
use std::net::IpAddr;

use object_store::aws::{AwsAuthorizer, AwsCredentialProvider};
use object_store::client::{HttpRequest, HttpRequestBody};
use reqwest::header::HeaderMap;
use reqwest::redirect::Policy;
use reqwest::{Client, Method, StatusCode};
use serde_json::Value;
use url::{Host, Url};

use super::address::CatalogAddress;
use super::{CONNECT_TIMEOUT, REQUEST_TIMEOUT};
use crate::error::{Error, Result, cause_chain};
use crate::storage::{StoreSettings, aws_identity};
use crate::units::MIB;

const MAX_REPLY_BYTES: usize = 64 * MIB;
const MAX_MESSAGE_CHARACTERS: usize = 400;

pub struct Request {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// It is null if the reply is not JSON.
    pub body: Value,
}

/// A client for one server. It follows no redirect, so that a secret goes only to the address that the user gave.
pub struct HttpClient(Client);

impl HttpClient {
    pub fn new(server: &Url) -> Result<Self> {
        let builder = Client::builder().connect_timeout(CONNECT_TIMEOUT).timeout(REQUEST_TIMEOUT);
        let builder = builder.redirect(Policy::none()).user_agent(concat!("inlet/", env!("CARGO_PKG_VERSION")));
        // A proxy from the environment would take the request off this machine.
        let client = if is_on_loopback(server) { builder.no_proxy() } else { builder }.build();
        client.map(Self).map_err(|error| Error::setup(cause_chain(&error)).help("check the system's certificates"))
    }

    pub async fn send(&self, Request { method, url, headers, body }: Request) -> Result<Reply> {
        let failed = |error: reqwest::Error| outage_error(cause_chain(&error.without_url()));
        let request = self.0.request(method, url).headers(headers);
        let mut response = if body.is_empty() { request } else { request.body(body) }.send().await.map_err(failed)?;
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(failed)? {
            bytes.extend_from_slice(&chunk);
            if bytes.len() > MAX_REPLY_BYTES {
                return Err(Error::data("the catalog's reply is longer than 64 MiB").help("check the catalog's URL"));
            }
        }
        let body = serde_json::from_slice(&bytes).unwrap_or_default();
        Ok(Reply { status: response.status(), headers: response.headers().clone(), body })
    }
}

pub fn outage_error(cause: impl Display) -> Error {
    Error::unreachable(cause).help("check the catalog's URL, and that the catalog is running")
}

/// Whether the status says that the whole server cannot work now. A plain 500 may be due to one table.
pub fn is_outage(status: StatusCode) -> bool {
    status.is_redirection() || [408, 429, 502, 503, 504].contains(&status.as_u16())
}

/// The start of a server's message, which may go on with a stack trace.
pub fn shortened(message: &str) -> String {
    message.lines().next().unwrap_or_default().chars().take(MAX_MESSAGE_CHARACTERS).collect()
}

pub fn parse_url(text: &str) -> Result<Url> {
    Url::parse(text).map_err(|error| Error::usage(format!("{text} is not a URL: {error}")).help("correct it"))
}

pub fn is_on_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => IpAddr::V6(address).to_canonical().is_loopback(),
        None => false,
    }
}

/// Signs requests with AWS's Signature Version 4. The credentials are found as they are for S3.
pub struct Signer {
    credentials: AwsCredentialProvider,
    service: String,
    pub region: String,
}

impl Signer {
    pub fn new(service: &str, address: &CatalogAddress, store: &StoreSettings) -> Result<Self> {
        let (credentials, default_region) = aws_identity(store)?;
        let region = address.option("region").map_or(default_region, String::from);
        Ok(Self { credentials, service: service.to_owned(), region })
    }

    pub async fn sign(&self, request: &mut Request) -> Result<()> {
        let unusable = |cause: &dyn Display| {
            Error::unreachable(format!("cannot use AWS's credentials: {cause}"))
                .help("set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give this machine a role")
        };
        let credential = self.credentials.get_credential().await.map_err(|error| unusable(&cause_chain(&error)))?;
        // The signer panics on text that does not fit into a header.
        let is_printable = |text: &String| text.bytes().all(|byte| byte.is_ascii_graphic());
        if ![&credential.key_id, &self.region].into_iter().chain(&credential.token).all(is_printable) {
            return Err(unusable(&"the key, the session token or the region has a space or a line break"));
        }
        let mut signed = HttpRequest::new(HttpRequestBody::from(request.body.clone()));
        *signed.method_mut() = request.method.clone();
        *signed.uri_mut() = request.url.as_str().parse().map_err(Error::internal)?;
        *signed.headers_mut() = std::mem::take(&mut request.headers);
        let authorizer = AwsAuthorizer::new(&credential, &self.service, &self.region);
        authorizer.try_authorize(&mut signed, None).map_err(|error| unusable(&error))?;
        request.headers = std::mem::take(signed.headers_mut());
        Ok(())
    }
}
