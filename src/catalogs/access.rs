//! The secrets with which catalogs are reached. None of them is stored in the lake.

use std::path::PathBuf;

use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use url::Url;

use super::address::{CatalogAddress, Protocol};
use super::http::is_on_loopback;
use crate::error::{Error, Result};
use crate::settings::{Block, Secret};
use crate::storage::StoreSettings;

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
    /// Whether the login and the headers are kept from every catalog that has no `login` option.
    withholds_secrets: bool,
    pub store: StoreSettings,
}

impl Access {
    pub fn parse(block: &mut Block, store: &StoreSettings) -> Result<Self> {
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
        Ok(Self { login, headers, withholds_secrets: false, store: store.clone() })
    }

    /// The access to a catalog that the run no longer names. It gets no secret that is meant for one of `named`.
    pub fn for_former_catalog(&self, named: &[CatalogAddress]) -> Self {
        let uses_secrets =
            |address: &CatalogAddress| address.protocol == Protocol::IcebergRest && address.option("login").is_none();
        Self { withholds_secrets: named.iter().any(uses_secrets), ..self.clone() }
    }

    pub fn headers(&self) -> HeaderMap {
        if self.withholds_secrets { HeaderMap::new() } else { self.headers.clone() }
    }

    /// The login for a catalog. Fails if it would leave this machine without TLS, unless the user allows that.
    pub fn login(&self, address: &CatalogAddress) -> Result<Option<Login>> {
        let login = match (address.option("login"), &self.login) {
            _ if address.protocol != Protocol::IcebergRest => None,
            (Some(name), _) => login_from_environment(&format!("_{}", name.to_ascii_uppercase()))?,
            (None, _) if self.withholds_secrets => None,
            (None, Some(login)) => Some(login.clone()),
            (None, None) => login_from_environment("")?,
        };
        let is_exposed = |url: &&str| Url::parse(url).is_ok_and(|url| url.scheme() == "http" && !is_on_loopback(&url));
        let exposed = [address.base.as_str()].into_iter().chain(address.option("oauth2-server-uri")).find(is_exposed);
        match exposed.filter(|_| login.is_some() && !address.flag("allow-http")) {
            Some(url) => Err(Error::usage(format!(
                "{url} has no TLS, so the catalog's secret would be sent in the clear"
            ))
            .help("use its https:// address; or add ?allow-http=true to the catalog's URL, to send it unencrypted")),
            None => Ok(login),
        }
    }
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
