//! What the Kafka source and the Kafka sink share: librdkafka's properties, its admin client, and the meaning of its
//! errors.

mod msk;
mod token_source;
mod tokens;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CStr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions, OwnedResourceSpecifier, ResourceSpecifier};
use rdkafka::client::{Client, DefaultClientContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::metadata::Metadata;
use rdkafka::{ClientConfig, ClientContext};

use self::token_source::TokenSource;
use self::tokens::{KafkaClient, Tokens};
use crate::error::{Error, Result};
use crate::settings::{Block, KeySet, Password, refused_password_error};

pub const LOGIN_KEYS: KeySet = KeySet(include_str!("keys.txt"));
pub const SERVERS_KEY: &str = "properties.bootstrap.servers";
/// The header in which the sink counts how often it has emptied a table, as `<pipeline's identity>:<number>`.
pub const GENERATION_HEADER: &CStr = c"inlet.generation";
/// The JSON field that the sink adds to message keys to distinguish the rows of a table without a key. It is not a
/// column.
pub const MESSAGE_ID_FIELD: &str = "inlet.message";
/// The name of [`MESSAGE_ID_FIELD`] in an Avro key, where a name cannot have a dot.
pub const AVRO_MESSAGE_ID_FIELD: &str = "__inlet_message";
/// The property of an Avro field in which the sink keeps a column's name, if Avro does not allow that name.
pub const COLUMN_NAME_PROPERTY: &str = "inlet.column";
/// Debezium's placeholder for a large value that an update has left out because it did not change.
pub const UNAVAILABLE_VALUE: &str = "__debezium_unavailable_value";
const ADMIN_TIMEOUT: Duration = Duration::from_secs(15);
const PROTOCOL_PROPERTY: &str = "security.protocol";
/// The timeouts of successive metadata requests, in milliseconds. The first ones are short, so that a refused login is
/// reported at once.
const METADATA_TIMEOUTS_MS: [u64; 5] = [500, 1500, 3000, 5000, 5000];

/// The librdkafka properties of one client. They contain passwords, so this type does not implement `Debug`.
#[derive(Clone)]
pub struct Properties {
    pub servers: String,
    values: BTreeMap<String, String>,
    password: Password,
    /// It is set if the client logs in with a token, and not with `password`.
    tokens: Option<Arc<Tokens>>,
    /// The `security.protocol` to suggest for turning TLS off. It is set only if TLS is on by default, and not because
    /// the user chose a protocol.
    plaintext_protocol: Option<&'static str>,
}

impl Properties {
    /// Reads the properties from a block. The user may override `defaults`, but not `fixed`, because the delivery
    /// guarantees depend on the fixed properties.
    pub fn parse(block: &mut Block, keys: KeySet, defaults: &[(&str, &str)], fixed: &[(&str, &str)]) -> Result<Self> {
        let servers = block.required_text(SERVERS_KEY)?;
        let mut values =
            BTreeMap::from_iter(defaults.iter().chain(fixed).map(|(key, value)| ((*key).into(), (*value).into())));
        values.extend([("bootstrap.servers".into(), servers.clone()), ("client.id".into(), "inlet".into())]);
        let token_source = TokenSource::parse(block, keys, &servers)?;
        let tokens = token_source.map(|source| Tokens::parse(block, source)).transpose()?;
        if tokens.is_some() {
            values.insert("sasl.mechanism".into(), "OAUTHBEARER".into());
        }
        let given = block.take_prefixed("properties.");
        let username = block.text("username");
        // A login uses TLS by default even on loopback, because a broker can direct the client to any other address.
        let (protocol, plaintext_protocol) = match &username {
            Some(_) => ("sasl_ssl", Some("SASL_PLAINTEXT, which sends the password unencrypted")),
            None if tokens.is_some() => ("sasl_ssl", Some("SASL_PLAINTEXT, which sends the token unencrypted")),
            None if given.iter().any(|setting| setting.key.starts_with("ssl.")) => ("ssl", Some("PLAINTEXT")),
            None => ("plaintext", None),
        };
        values.insert(PROTOCOL_PROPERTY.into(), protocol.into());
        let plaintext_protocol =
            plaintext_protocol.filter(|_| given.iter().all(|setting| setting.key != PROTOCOL_PROPERTY));
        // The bundled OpenSSL finds the system's CA certificates only through these variables. If neither is set,
        // librdkafka has to probe the usual locations.
        if ["SSL_CERT_FILE", "SSL_CERT_DIR"].iter().all(|variable| std::env::var_os(variable).is_none()) {
            values.insert("ssl.ca.location".into(), "probe".into());
        }
        let mut password = Password::None;
        if let Some(username) = username {
            password = Password::parse(block, keys, "password")?;
            let fixed = if let Password::Fixed(secret) = &password { secret.0.clone() } else { String::new() };
            values.extend([("sasl.username".into(), username), ("sasl.password".into(), fixed)]);
            values.insert("sasl.mechanism".into(), "PLAIN".into());
        }
        for key in ["password", "password-file", "password-command"] {
            block.reject_key(key, "it needs `username`, or the mechanism OAUTHBEARER")?;
        }
        for setting in given {
            let refused = |cause: &str, help| {
                setting.locate_error(Error::usage(format!("`properties.{}`: {cause}", setting.key)).help(help))
            };
            if let Some((_, needed)) = fixed.iter().find(|(key, value)| *key == setting.key && *value != setting.value)
            {
                return Err(refused(&format!("inlet needs `{needed}`, so that no message is lost"), "remove it"));
            }
            // Only the cause is reported, because the error's full text repeats the value, which may be a secret.
            if let Err(KafkaError::ClientConfig(_, cause, ..)) =
                ClientConfig::new().set(&setting.key, &setting.value).create_native_config()
            {
                return Err(refused(&cause, "use librdkafka's properties, which differ in places from Java's"));
            }
            // These are two names for one property. If both were kept, it would be undefined which value applies.
            values.insert(setting.key.replace("sasl.mechanisms", "sasl.mechanism"), setting.value);
        }
        Ok(Self { servers, values, password, tokens, plaintext_protocol })
    }

    /// The properties, without a password that comes from a file or a command.
    pub fn config(&self) -> ClientConfig {
        self.values.clone().into_iter().collect()
    }

    /// The properties for a new client, with the current password. If the client logs in with a token, this makes sure
    /// that [`Self::supply_tokens`] has one.
    pub async fn login_config(&self) -> Result<ClientConfig> {
        self.fetch_token().await?;
        let mut config = self.config();
        if let Some(password) = self.password.read(&[]).await?.filter(|_| self.has_renewable_password()) {
            config.set("sasl.password", password.0);
        }
        Ok(config)
    }

    /// Fetches a token, if the clients log in with one and the last one is due or was refused.
    pub async fn fetch_token(&self) -> Result<()> {
        match &self.tokens {
            Some(tokens) => tokens.renew_if_needed().await,
            None => Ok(()),
        }
    }

    /// Must be called for each new client. A client that logs in with a token does not connect before it has one.
    pub fn supply_tokens(&self, client: &Arc<impl KafkaClient>) -> Result<()> {
        self.tokens.as_ref().map_or(Ok(()), |tokens| tokens.supply(client))
    }

    /// Whether a password comes from a file or a command, so that [`Self::config`] lacks it.
    pub fn needs_login_config(&self) -> bool {
        self.password.is_renewable()
    }

    /// Whether a new client may get another password or token.
    pub fn has_renewable_password(&self) -> bool {
        self.password.is_renewable() || self.tokens.as_ref().is_some_and(|tokens| tokens.source.is_renewable())
    }

    pub fn creation_error(error: KafkaError) -> Error {
        Error::setup(error).help("check the `properties.` keys, and the files that they name")
    }
}

/// A client of Kafka's admin API.
pub struct Admin {
    pub client: Arc<AdminClient<DefaultClientContext>>,
    pub options: AdminOptions,
    pub errors: ErrorTracker,
}

impl Admin {
    pub async fn connect(properties: &Properties) -> Result<Self> {
        let client: AdminClient<DefaultClientContext> =
            properties.login_config().await?.create().map_err(Properties::creation_error)?;
        let client = Arc::new(client);
        properties.supply_tokens(&client)?;
        let options = AdminOptions::new().request_timeout(Some(ADMIN_TIMEOUT));
        Ok(Self { client, options, errors: ErrorTracker::new(properties) })
    }

    /// Returns those of the topics that are compacted, except any whose configuration the user may not read.
    pub async fn compacted_topics(&self, topics: &[&str]) -> Result<BTreeSet<String>> {
        let requested = Vec::from_iter(topics.iter().copied().map(ResourceSpecifier::Topic));
        let described = self.client.describe_configs(&requested, &self.options).await;
        let mut compacted = BTreeSet::new();
        for resource in described.map_err(|error| self.errors.explain(&error))?.into_iter().flatten() {
            let policy = resource.get("cleanup.policy").and_then(|entry| entry.value.as_deref());
            if let OwnedResourceSpecifier::Topic(topic) = &resource.specifier
                && policy.is_some_and(|policy| policy.contains("compact"))
            {
                compacted.insert(topic.clone());
            }
        }
        Ok(compacted)
    }
}

/// Keeps the most informative of the errors that librdkafka reports through its error callback. These errors often
/// explain why a call has failed better than the call's own error does.
pub struct ErrorTracker {
    servers: String,
    plaintext_protocol: Option<&'static str>,
    has_renewable_password: bool,
    tokens: Option<Arc<Tokens>>,
    recorded: Mutex<Option<(Code, String)>>,
}

/// Whether the broker has refused the client for a reason that the user must fix. A TLS error counts only if it
/// mentions a certificate, because handshakes also fail while a broker restarts.
fn is_access_refused(code: Code, reason: &str) -> bool {
    is_login_refused(code, reason)
        || matches!(code, Code::TopicAuthorizationFailed | Code::ClusterAuthorizationFailed)
        || (code == Code::SSL && reason.contains("certificate"))
}

/// librdkafka reports every failure during SASL with the same code. Only the text shows that the connection broke
/// before the broker had answered.
fn is_login_refused(code: Code, reason: &str) -> bool {
    const BROKEN_CONNECTION: [&str; 4] = ["Broker transport failure", "Timed out", "Disconnected", "handle destroyed"];
    matches!(code, Code::Authentication | Code::SaslAuthenticationFailed)
        && !BROKEN_CONNECTION.iter().any(|words| reason.contains(words))
}

impl ErrorTracker {
    pub fn new(properties: &Properties) -> Self {
        Self {
            servers: properties.servers.clone(),
            plaintext_protocol: properties.plaintext_protocol,
            has_renewable_password: properties.has_renewable_password(),
            tokens: properties.tokens.clone(),
            recorded: Mutex::default(),
        }
    }

    pub fn record(&self, error: &KafkaError, reason: &str) {
        let (code, mut last) = (
            error.rdkafka_error_code().unwrap_or(Code::Unknown),
            self.recorded.lock().unwrap_or_else(PoisonError::into_inner),
        );
        if let Some(tokens) = self.tokens.as_ref().filter(|_| is_login_refused(code, reason)) {
            tokens.note_refusal();
        }
        if last.as_ref().is_none_or(|(old, reason)| !is_access_refused(*old, reason) && code != Code::AllBrokersDown) {
            *last = Some((code, reason.to_owned()));
        }
    }

    fn take(&self) -> Option<(Code, String)> {
        self.recorded.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    pub fn explain(&self, error: &KafkaError) -> Error {
        let own = (error.rdkafka_error_code().unwrap_or(Code::Unknown), error.to_string());
        let noted = self.take().filter(|(code, reason)| *code == own.0 || is_access_refused(*code, reason));
        let (code, reason) = noted.unwrap_or(own);
        self.to_error(code, &reason)
    }

    pub fn to_error(&self, code: Code, reason: &str) -> Error {
        if is_access_refused(code, reason) {
            let is_retryable = self.has_renewable_password && is_login_refused(code, reason);
            let password_remedy =
                "check the user, the password, the topics' ACLs, and the `sasl.` and `ssl.` properties";
            return refused_password_error(
                format!("Kafka at {} refuses this client: {reason}", self.servers),
                is_retryable,
            )
            .help(self.tokens.as_ref().map_or(password_remedy, |tokens| tokens.source.remedy()));
        }
        let error = Error::unreachable(format!("cannot use Kafka at {}: {reason}", self.servers));
        match self.plaintext_protocol {
            Some(protocol) => error.help(format!(
                "check the address, and that the brokers' advertised addresses can be reached from here with TLS; \
                 if they have no TLS, set properties.security.protocol={protocol}"
            )),
            None => error.help(
                "check the address and security.protocol, and that the brokers' advertised addresses can be reached from here",
            ),
        }
    }

    /// Fetches the metadata of one topic, or of all topics. This call blocks. `poll_errors` must poll the client, so
    /// that the client runs its error callback.
    pub fn fetch_metadata<C: ClientContext>(
        &self,
        client: &Client<C>,
        topic: Option<&str>,
        poll_errors: impl Fn(),
    ) -> Result<Metadata> {
        let mut failure = None;
        for (attempt, wait) in METADATA_TIMEOUTS_MS.into_iter().enumerate() {
            let error = match client.fetch_metadata(topic, Duration::from_millis(wait)) {
                Ok(metadata) => return Ok(metadata),
                Err(error) => error,
            };
            poll_errors();
            let reported = self.take();
            // The first connection error is not conclusive, because a host's first address may fail while its second
            // works.
            let is_conclusive =
                reported.as_ref().is_some_and(|(code, reason)| is_access_refused(*code, reason) || attempt > 0);
            failure = reported
                .map(|(code, reason)| self.to_error(code, &reason))
                .or(failure)
                .or_else(|| Some(self.explain(&error)));
            if is_conclusive {
                break;
            }
        }
        Err(failure.unwrap_or_else(|| Error::internal("no attempt was made")))
    }
}
