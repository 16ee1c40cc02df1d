//! Where the tokens of SASL's `OAUTHBEARER` come from. No error here repeats a token or a secret.

use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use reqwest::header::{ACCEPT, CONTENT_TYPE};
use reqwest::redirect::Policy;
use reqwest::{Client, StatusCode};
use serde_json::Value;
use url::{Url, form_urlencoded};

use super::{LOGIN_KEYS, msk};
use crate::error::{Error, Result, cause_chain};
use crate::settings::{Block, KeySet, Password, Secret, is_loopback, one_of, refused_password_error};
use crate::units::{MIB, parse_flag};

const ENDPOINT_KEY: &str = "properties.sasl.oauthbearer.token.endpoint.url";
const CLIENT_ID_KEY: &str = "properties.sasl.oauthbearer.client.id";
const CLIENT_SECRET_KEY: &str = "properties.sasl.oauthbearer.client.secret";
const SCOPE_KEY: &str = "properties.sasl.oauthbearer.scope";
const ALLOW_HTTP_KEY: &str = "properties.sasl.oauthbearer.allow-http";
const METHOD_KEY: &str = "properties.sasl.oauthbearer.method";
/// With this property, librdkafka makes unsigned tokens by itself, for development.
const UNSIGNED_TOKENS_KEY: &str = "properties.enable.sasl.oauthbearer.unsecure.jwt";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// The errors that RFC 6749 defines. Only these are repeated, because any other text may quote the secret.
const ERROR_CODES: [&str; 6] = [
    "invalid_request",
    "invalid_client",
    "invalid_grant",
    "unauthorized_client",
    "unsupported_grant_type",
    "invalid_scope",
];

pub struct Token {
    pub value: Secret,
    /// It is `None` if the token's source does not say when it expires.
    pub expires_at: Option<SystemTime>,
}

pub enum TokenSource {
    /// The password is the token.
    Password(Password),
    ClientCredentials(TokenServer),
    MskIam {
        servers: String,
    },
}

impl TokenSource {
    /// Takes the keys of a login by token out of the block. Returns `None` if the block asks for another login, or none.
    pub fn parse(block: &mut Block, keys: KeySet, servers: &str) -> Result<Option<Self>> {
        let mechanism_keys = ["properties.sasl.mechanism", "properties.sasl.mechanisms"];
        let mechanism = mechanism_keys.iter().find_map(|key| block.peek(key)).map(str::to_ascii_uppercase);
        let source = match (mechanism.as_deref(), block.peek(ENDPOINT_KEY).is_some()) {
            (Some("OAUTHBEARER"), false) if block.peek(UNSIGNED_TOKENS_KEY) == Some("true") => return Ok(None),
            (Some("OAUTHBEARER") | None, true) => Self::ClientCredentials(TokenServer::parse(block, keys)?),
            (_, true) => return block.reject_key(ENDPOINT_KEY, "it needs the mechanism OAUTHBEARER").map(|()| None),
            (Some("OAUTHBEARER"), false) => {
                for key in [CLIENT_ID_KEY, CLIENT_SECRET_KEY, SCOPE_KEY] {
                    block.reject_key(key, &format!("it needs `{ENDPOINT_KEY}`"))?;
                }
                block.reject_key("username", "the token says who the user is")?;
                match Password::parse(block, keys, "password")? {
                    Password::None => {
                        let help = format!("give it with --password-command, or set `{ENDPOINT_KEY}`");
                        return Err(block.locate_error(Error::usage("OAUTHBEARER needs a token").help(help)));
                    }
                    password => Self::Password(password),
                }
            }
            (Some("AWS_MSK_IAM"), false) => {
                for key in ["username", "password", "password-file", "password-command"] {
                    block.reject_key(key, "AWS_MSK_IAM logs in with AWS's credentials")?;
                }
                Self::MskIam { servers: servers.to_owned() }
            }
            _ => return Ok(None),
        };
        // librdkafka needs this key to ask a token server. inlet accepts it, so that a client's properties can be copied.
        block.optional(METHOD_KEY, one_of(&["oidc", "default"]))?;
        block.settings.retain(|setting| !mechanism_keys.contains(&setting.key.as_str()));
        Ok(Some(source))
    }

    /// Whether a later [`fetch`](Self::fetch) may give another token.
    pub fn is_renewable(&self) -> bool {
        !matches!(self, Self::Password(Password::Fixed(_)))
    }

    /// The remedy for a token that the brokers have refused.
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::MskIam { .. } => {
                "check the IAM policy's `kafka-cluster:` actions, the region and the `ssl.` properties"
            }
            _ => {
                "check the token's scope, audience and expiry, the topics' ACLs, and the `sasl.` and `ssl.` properties"
            }
        }
    }

    pub async fn fetch(&self) -> Result<Token> {
        let token = match self {
            Self::Password(password) => {
                let value = password.read(&[]).await?.ok_or_else(|| Error::internal("there is no token"))?;
                Token { expires_at: expiry_of_jwt(&value.0), value }
            }
            Self::ClientCredentials(server) => server.request_token().await?,
            // The token expires with the credentials that have signed it, and their expiry is not known here.
            Self::MskIam { servers } => Token { value: msk::create_token(servers).await?, expires_at: None },
        };
        if token.value.0.is_empty() || !token.value.0.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::unreachable(
                "the token for Kafka is empty, or has a space or a character outside ASCII",
            )
            .help("give only the token, without `Bearer` and without JSON around it"));
        }
        Ok(token)
    }
}

/// A server that gives tokens by OAuth 2's grant of client credentials.
pub struct TokenServer {
    url: Url,
    client_id: String,
    client_secret: Password,
    scope: Option<String>,
}

impl TokenServer {
    fn parse(block: &mut Block, keys: KeySet) -> Result<Self> {
        let allows_http = LOGIN_KEYS.read(block, ALLOW_HTTP_KEY, parse_flag)?;
        let url = block.required(ENDPOINT_KEY, |text| {
            let has_no_login = |url: &Url| url.username().is_empty() && url.password().is_none();
            let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https") && has_no_login(url));
            url.ok_or_else(|| "it is not like https://host/path".to_owned())
        })?;
        if url.scheme() == "http" && !allows_http && !url.host_str().is_some_and(is_loopback) {
            let error = Error::usage("the token server has no TLS, so the client's secret would be sent in the clear");
            let help = format!("use its https:// address; or set {ALLOW_HTTP_KEY}=true, to send it unencrypted");
            return Err(block.locate_error(error.help(help)));
        }
        let client_id = match block.text("username") {
            Some(username) => block.reject_key(CLIENT_ID_KEY, "the user is the client's id").map(|()| username)?,
            None => block.required_text(CLIENT_ID_KEY)?,
        };
        let client_secret = match block.text(CLIENT_SECRET_KEY) {
            Some(secret) => {
                for key in ["password", "password-file", "password-command"] {
                    block.reject_key(key, &format!("`{CLIENT_SECRET_KEY}` is there too"))?;
                }
                Password::Fixed(Secret(secret))
            }
            None => Password::parse(block, keys, "password")?,
        };
        if let Password::None = client_secret {
            let help = format!("give it with --password-file or KAFKA_PASSWORD, or set `{CLIENT_SECRET_KEY}`");
            return Err(block.locate_error(Error::usage("the token server needs the client's secret").help(help)));
        }
        Ok(Self { url, client_id, client_secret, scope: block.text(SCOPE_KEY) })
    }

    async fn request_token(&self) -> Result<Token> {
        // The URL's query is left out, because it may hold a secret.
        let context = format!("cannot get a token from {}{}", self.url.origin().ascii_serialization(), self.url.path());
        let outage = |cause: String| {
            Error::unreachable(format!("{context}: {cause}")).help(format!("check `{ENDPOINT_KEY}`, and that server"))
        };
        let (secret, asked_at) = (self.client_secret.read(&[]).await?, SystemTime::now());
        let (status, reply) = self.post(secret).await.map_err(|error| outage(cause_chain(&error.without_url())))?;
        if [400, 401, 403].contains(&status.as_u16()) {
            let code = reply["error"].as_str().filter(|code| ERROR_CODES.contains(code));
            let cause = code.map_or_else(|| status.to_string(), String::from);
            return Err(refused_password_error(format!("{context}: {cause}"), self.client_secret.is_renewable())
                .help(format!("check the client's id and secret, and `{SCOPE_KEY}`")));
        }
        let Some(value) = reply["access_token"].as_str().filter(|_| status.is_success()) else {
            return Err(outage(format!("it answers {status}, without a token")));
        };
        // Some servers write the number as a string. It is preferred to the token's own expiry, because it does not
        // depend on the server's clock.
        let lifetime = &reply["expires_in"];
        let seconds = lifetime.as_u64().or_else(|| lifetime.as_str()?.parse().ok());
        let expires_at = seconds.and_then(|seconds| asked_at.checked_add(Duration::from_secs(seconds)));
        Ok(Token { expires_at: expires_at.or_else(|| expiry_of_jwt(value)), value: Secret(value.to_owned()) })
    }

    /// Sends the request. The reply is null if it is not JSON, or is too long.
    async fn post(&self, secret: Option<Secret>) -> reqwest::Result<(StatusCode, Value)> {
        // Neither a redirect nor a proxy for a local server may take the secret to an address that the user has not named.
        let builder = Client::builder().timeout(REQUEST_TIMEOUT).redirect(Policy::none());
        let client = if self.url.host_str().is_some_and(is_loopback) { builder.no_proxy() } else { builder }.build()?;
        let form = form_urlencoded::Serializer::new(String::new())
            .append_pair("grant_type", "client_credentials")
            .extend_pairs(self.scope.iter().map(|scope| ("scope", scope)))
            .finish();
        let request = client.post(self.url.clone()).basic_auth(&self.client_id, secret.map(|secret| secret.0));
        let request =
            request.header(CONTENT_TYPE, "application/x-www-form-urlencoded").header(ACCEPT, "application/json");
        let (mut response, mut bytes) = (request.body(form).send().await?, Vec::new());
        while let Some(chunk) = response.chunk().await? {
            bytes.extend_from_slice(&chunk);
            if bytes.len() > MIB {
                return Ok((response.status(), Value::Null));
            }
        }
        Ok((response.status(), serde_json::from_slice(&bytes).unwrap_or_default()))
    }
}

/// Returns the claim `exp`, if the token is a JSON Web Token. The brokers check its signature.
fn expiry_of_jwt(token: &str) -> Option<SystemTime> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?.trim_end_matches('=')).ok()?;
    let seconds = serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_f64()?;
    SystemTime::UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(seconds).ok()?)
}
