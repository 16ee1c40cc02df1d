//! The secrets with which catalogs are reached. None of them is stored in the lake.
//!
//! The lake does store the catalogs' addresses, and whoever can write the lake can change them. So secrets go only to a
//! *trusted* address, which is one that the run or the environment names.

use std::path::PathBuf;

use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};
use url::Url;

use super::address::{CatalogAddress, Protocol};
use super::http::is_on_loopback;
use crate::error::{Error, Result};
use crate::settings::{Block, Secret};
use crate::storage::StoreSettings;

const TRUSTED_VARIABLE: &str = "INLET_TRUSTED_CATALOGS";

/// How a client proves its identity to a REST catalog.
#[derive(Clone)]
pub enum Login {
    Token(Secret),
    /// A file with a token, which is read again for each request.
    TokenFile(PathBuf),
    /// OAuth2's client credentials, as `id:secret`.
    ClientCredentials(Secret),
}

/// The default has only what the environment gives.
#[derive(Clone, Default)]
pub struct Access {
    login: Option<Login>,
    headers: HeaderMap,
    /// The catalogs that the run names.
    named: Vec<CatalogAddress>,
    pub store: StoreSettings,
}

impl Access {
    pub fn parse(block: &mut Block, store: &StoreSettings, named: &[CatalogAddress]) -> Result<Self> {
        let given = [
            block.text("catalogs.token").map(|token| Login::Token(Secret(token))),
            block.text("catalogs.token-file").map(|path| Login::TokenFile(path.into())),
            block.text("catalogs.credential").map(|credential| Login::ClientCredentials(Secret(credential))),
        ];
        let login = at_most_one(given).map_err(|error| block.locate_error(error))?;
        let mut headers = HeaderMap::new();
        for setting in block.take_prefixed("catalogs.header.") {
            let value = HeaderValue::try_from(&setting.value).ok().filter(|_| setting.value.is_ascii());
            let Some((name, mut value)) = HeaderName::try_from(&setting.key).ok().zip(value) else {
                let error = Error::usage(format!("`{}` and its value are not an HTTP header", setting.key));
                return Err(setting.locate_error(error.help("use only printable ASCII characters")));
            };
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        Ok(Self { login, headers, named: named.to_vec(), store: store.clone() })
    }

    pub fn trusts(&self, address: &CatalogAddress) -> Result<bool> {
        let listed =
            CatalogAddress::parse_list(&std::env::var(TRUSTED_VARIABLE).unwrap_or_default()).map_err(|cause| {
                Error::usage(format!("{TRUSTED_VARIABLE}: {cause}"))
                    .help("list the catalogs as for --catalog, with commas")
            })?;
        Ok(self.named.iter().chain(&listed).any(|trusted| trusted.is_reached_like(address)))
    }

    /// Call this before signing for a server that the address chooses. A signed request has AWS's session token.
    pub fn require_trust(&self, address: &CatalogAddress) -> Result<()> {
        match self.trusts(address)? {
            true => Ok(()),
            false => {
                Err(Error::setup("its requests would have to be signed with AWS's credentials").help(trust_help()))
            }
        }
    }

    pub fn headers(&self, address: &CatalogAddress) -> Result<HeaderMap> {
        let gets_headers = address.protocol == Protocol::IcebergRest && self.trusts(address)?;
        Ok(if gets_headers { self.headers.clone() } else { HeaderMap::new() })
    }

    /// The login for a catalog. Fails if it would leave this machine without TLS, unless the user allows that.
    pub fn login(&self, address: &CatalogAddress) -> Result<Option<Login>> {
        let login = match (address.option("login"), &self.login) {
            _ if address.protocol != Protocol::IcebergRest || !self.trusts(address)? => None,
            (Some(name), _) => login_from_environment(&format!("_{}", name.to_ascii_uppercase()))?,
            (None, Some(login)) => Some(login.clone()),
            (None, None) => login_from_environment("")?,
        };
        let has_secret = login.is_some() || self.headers(address)?.contains_key(AUTHORIZATION);
        let is_exposed = |url: &&str| Url::parse(url).is_ok_and(|url| url.scheme() == "http" && !is_on_loopback(&url));
        let exposed = [address.base.as_str()].into_iter().chain(address.option("oauth2-server-uri")).find(is_exposed);
        match exposed.filter(|_| has_secret && !address.flag("allow-http")) {
            Some(url) => Err(Error::usage(format!(
                "{url} has no TLS, so the catalog's secret would be sent in the clear"
            ))
            .help("use its https:// address; or add ?allow-http=true to the catalog's URL, to send it unencrypted")),
            None => Ok(login),
        }
    }
}

/// The remedy for a catalog that needs a secret, but is not trusted.
pub fn trust_help() -> String {
    format!(
        "only the lake names this catalog, so it gets no credentials; if the URL is yours, put it into {TRUSTED_VARIABLE}, \
         with its options"
    )
}

fn login_from_environment(suffix: &str) -> Result<Option<Login>> {
    let read = |name: &str| std::env::var(format!("INLET_CATALOG_{name}{suffix}")).ok().filter(|text| !text.is_empty());
    at_most_one([
        read("TOKEN").map(|token| Login::Token(Secret(token))),
        read("TOKEN_FILE").map(|path| Login::TokenFile(path.into())),
        read("CREDENTIAL").map(|credential| Login::ClientCredentials(Secret(credential))),
    ])
}

fn at_most_one(given: [Option<Login>; 3]) -> Result<Option<Login>> {
    let mut given = given.into_iter().flatten();
    match (given.next(), given.next()) {
        (first, None) => Ok(first),
        _ => Err(Error::usage("the catalog has more than one login")
            .help("keep only one of the token, the token file and the credential")),
    }
}
