//! The address of a schema registry, and how to connect and log in to it.

use std::path::PathBuf;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use reqwest::redirect::Policy;
use reqwest::{Certificate, Client, Method, RequestBuilder};
use url::Url;

use crate::error::{Error, Result, cause_chain};
use crate::settings::{Block, KeySet, Secret, is_loopback};
use crate::units::parse_flag;

pub const REGISTRY_KEYS: KeySet = KeySet(include_str!("keys.txt"));
const MAX_REDIRECTS: usize = 10;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

#[derive(Clone)]
pub struct RegistryConfig {
    /// The registry's address, without credentials.
    pub(super) url: String,
    username: Option<String>,
    password: Option<Secret>,
    ca: Option<PathBuf>,
    is_on_loopback: bool,
}

impl RegistryConfig {
    pub fn parse(block: &mut Block) -> Result<Option<Self>> {
        let url = block.optional("schema.registry.url", |text| {
            let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
            url.ok_or_else(|| "it is not an http:// or https:// URL".to_owned())
        })?;
        let Some(mut url) = url else {
            for key in ["username", "password", "ssl.ca", "allow-http"] {
                block.reject_key(&format!("schema.registry.{key}"), "it needs `schema.registry.url`")?;
            }
            return Ok(None);
        };
        let decoded = |text: &str| {
            Some(percent_decode_str(text).decode_utf8_lossy().into_owned()).filter(|decoded| !decoded.is_empty())
        };
        let username = block.text("schema.registry.username").or(decoded(url.username()));
        let password = block.text("schema.registry.password").or(url.password().and_then(decoded)).map(Secret);
        url.set_username("").and(url.set_password(None)).map_err(|()| Error::internal("a URL has no host"))?;
        let allows_http = REGISTRY_KEYS.read(block, "schema.registry.allow-http", parse_flag)?;
        let is_on_loopback = url.host_str().is_some_and(is_loopback);
        if username.is_some() && url.scheme() == "http" && !is_on_loopback && !allows_http {
            let error =
                Error::usage(format!("{url} has no TLS, so the registry's password would be sent in the clear"));
            return Err(block.locate_error(
                error.help("use its https:// address; or set schema.registry.allow-http=true, to send it unencrypted"),
            ));
        }
        let (url, ca) = (url.as_str().trim_end_matches('/').to_owned(), block.text("schema.registry.ssl.ca"));
        Ok(Some(Self { url, username, password, ca: ca.map(PathBuf::from), is_on_loopback }))
    }

    /// A redirect is not followed from HTTPS to HTTP. A request with a password is not redirected to another server.
    fn redirect_policy(&self) -> Policy {
        let has_password = self.username.is_some();
        Policy::custom(move |attempt| {
            let next = attempt.url();
            let forbids = |earlier: &Url| {
                (earlier.scheme() == "https" && next.scheme() != "https")
                    || (has_password && earlier.origin() != next.origin())
            };
            if attempt.previous().iter().any(forbids) || attempt.previous().len() > MAX_REDIRECTS {
                attempt.stop()
            } else {
                attempt.follow()
            }
        })
    }

    pub(super) fn client(&self) -> Result<Client> {
        let mut builder = Client::builder().timeout(Duration::from_secs(15)).redirect(self.redirect_policy());
        if self.is_on_loopback {
            // A proxy from the environment would take the request off this machine.
            builder = builder.no_proxy();
        }
        if let Some(path) = &self.ca {
            let unusable = |cause: &dyn std::error::Error| {
                Error::setup(format!("cannot use {}: {cause}", path.display()))
                    .help("name a readable file in PEM format")
            };
            let pem = std::fs::read(path).map_err(|error| unusable(&error))?;
            builder = builder.tls_certs_only(Certificate::from_pem_bundle(&pem).map_err(|error| unusable(&error))?);
        }
        builder.build().map_err(|error| Error::setup(cause_chain(&error)).help("check the system's certificates"))
    }

    /// Starts a request for `path`, whose segments are escaped here, with the user's credentials.
    pub(super) fn request(&self, client: &Client, method: Method, path: &[&str]) -> RequestBuilder {
        let escaped = String::from_iter(path.iter().map(|part| format!("/{}", utf8_percent_encode(part, ESCAPED))));
        let request = client.request(method, format!("{}{escaped}", self.url));
        match &self.username {
            Some(username) => request.basic_auth(username, self.password.as_ref().map(|password| &password.0)),
            None => request,
        }
    }
}
