//! Parses the deployment's address, connects with the driver, and converts the driver's errors.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bson::{Document, RawDocument, doc};
use futures::TryStreamExt;
use mongodb::Client;
use mongodb::error::{Error as DriverError, ErrorKind};
use mongodb::options::{AuthMechanism, ClientOptions, RunCursorCommandOptions, ServerAddress};
use mongodb::raw_batch_cursor::{RawBatch, RawBatchCursor};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::descriptor::KEYS;
use super::projection::omit_document;
use super::time::ClusterTime;
use super::{Config, stream};
use crate::error::{Error, Result};
use crate::settings::{Block, Password, Secret, is_loopback, one_of, refused_password_error};
use crate::sources::documents::invalid_bson_error;

/// The wire version of MongoDB 6.0, the first release whose change streams report new collections.
const OLDEST_WIRE_VERSION: i32 = 17;
const UNAUTHORIZED: i32 = 13;
/// The error codes for a collection that was renamed or dropped, either during a query or before a query that names the
/// collection's UUID.
const COLLECTION_CHANGED_CODES: [i32; 3] = [26, 175, 361];
/// The error codes of a failover, a shutdown, a time limit, an overload, a lost cursor or stale routing.
const TRANSIENT_CODES: &[i32] = &[
    6, 7, 24, 43, 50, 63, 89, 91, 133, 134, 150, 189, 202, 234, 237, 262, 365, 402, 407, 433, 449, 450, 453, 462, 9001,
    10107, 11600, 11601, 11602, 13388, 13435, 13436, 46841, 91331, 10045600,
];
const TIMEOUT: Duration = Duration::from_secs(15);

/// The error for a member that answers before it has loaded its replica set's configuration.
fn not_ready_error() -> Error {
    Error::unreachable("the server has not joined its replica set yet")
        .help("wait until it has started; if the set is new, run `rs.initiate()`")
}

pub struct Address {
    scheme: &'static str,
    hosts: String,
    username: Option<String>,
    password: Password,
    /// `None` for the whole deployment.
    pub database: Option<String>,
    /// The query part of a connection string, which can contain secrets.
    options: Secret,
}

impl Address {
    pub fn parse(block: &mut Block) -> Result<Self> {
        Ok(Self {
            scheme: KEYS.read(block, "scheme", one_of(&["mongodb", "mongodb+srv"]))?,
            hosts: block.required("hosts", |hosts| match hosts.is_empty() || hosts.contains(['@', '/', '?']) {
                true => Err("write host:port, or several with commas".into()),
                false => Ok(hosts.to_owned()),
            })?,
            username: block.text("username"),
            password: Password::parse(block, KEYS, "password")?,
            database: block.text("database"),
            options: Secret(block.text("connection.options").unwrap_or_default()),
        })
    }

    async fn connection_string(&self) -> Result<String> {
        let password = self.password.read(&[]).await?;
        let encoded = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
        let password = password.map(|password| format!(":{}", encoded(&password.0))).unwrap_or_default();
        let credentials =
            self.username.as_ref().map(|name| format!("{}{password}@", encoded(name))).unwrap_or_default();
        let database = encoded(self.database.as_deref().unwrap_or_default());
        let query = if self.options.0.is_empty() { String::new() } else { format!("?{}", self.options.0) };
        Ok(format!("{}://{credentials}{}/{database}{query}", self.scheme, self.hosts))
    }

    pub fn convert_error(&self, error: DriverError) -> Error {
        let text = format!("cannot read {self}: {}", short_description(&error));
        match (&*error.kind, server_error_code(&error)) {
            (ErrorKind::InvalidArgument { .. }, _) => Error::usage(text).help("correct the address or its options"),
            (ErrorKind::InvalidTlsConfig { .. }, _) => {
                Error::setup(text).help("check tlsCAFile and tlsCertificateKeyFile")
            }
            (ErrorKind::Authentication { .. }, _) => refused_password_error(text, self.password.is_renewable())
                .help("check the user and the password; a user of the admin database needs authSource=admin"),
            (_, Some(UNAUTHORIZED)) => Error::setup(text)
                .help("log in as a user with the role `read` on the database, or `readAnyDatabase` for all"),
            (_, Some(code)) if COLLECTION_CHANGED_CODES.contains(&code) => Error::data(text).help("run again"),
            (_, Some(code))
                if !TRANSIENT_CODES.contains(&code) && !error.contains_label("ResumableChangeStreamError") =>
            {
                Error::setup(text).help("see the server's log")
            }
            _ => Error::unreachable(text).help(
                "check the address and the TLS options. The names that a replica set gives its members must be \
                 reachable from here; otherwise add directConnection=true",
            ),
        }
    }
}

/// Refuses a login that would send a secret unencrypted, unless the user has set `tls=false` or connects directly to a
/// local server. SCRAM, the default, sends only a proof of the password. PLAIN and OIDC send the password or the token
/// itself.
fn refuse_cleartext_login(options: &ClientOptions) -> Result<()> {
    let mechanism = options.credential.as_ref().and_then(|credential| credential.mechanism.as_ref());
    let is_local = |address: &ServerAddress| match address {
        ServerAddress::Tcp { host, .. } => is_loopback(host),
        _ => true,
    };
    // Without a direct connection, the driver also logs in to the members that the server names.
    let stays_local = options.direct_connection == Some(true) && options.hosts.iter().all(is_local);
    match mechanism {
        Some(mechanism @ (AuthMechanism::Plain | AuthMechanism::MongoDbOidc))
            if options.tls.is_none() && !stays_local =>
        {
            Err(Error::usage(format!("authMechanism={} would send the password in the clear", mechanism.as_str()))
                .help("add tls=true to the URL or to `connection.options`; or tls=false, to send it unencrypted"))
        }
        _ => Ok(()),
    }
}

/// Returns a short description of an error. For a failed server selection, the driver's own message is a long dump of
/// the topology.
fn short_description(error: &DriverError) -> String {
    match &*error.kind {
        ErrorKind::ServerSelection { message, .. } => match message.split_once("Error: Kind: ") {
            Some((_, rest)) => rest.split(", labels:").next().unwrap_or(rest).to_owned(),
            None => "no primary answers".into(),
        },
        ErrorKind::Command(refusal) => format!("{:.300} ({})", refusal.message, refusal.code_name),
        other => other.to_string(),
    }
}

pub fn server_error_code(error: &DriverError) -> Option<i32> {
    if let ErrorKind::Command(refusal) = &*error.kind { Some(refusal.code) } else { None }
}

impl Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}/{}", self.scheme, self.hosts, self.database.as_deref().unwrap_or_default())
    }
}

#[derive(Clone)]
pub struct Connection {
    pub client: Client,
    pub config: Arc<Config>,
    /// Whether the server is the router of a sharded cluster.
    pub is_sharded: bool,
    /// Set if queries follow the user's `readPreference`. A secondary answers them only once it has reached this time.
    secondary_reads_after: Option<ClusterTime>,
}

impl Connection {
    pub async fn open(config: &Arc<Config>) -> Result<Self> {
        let explain = |error| config.address.convert_error(error);
        let mut options = ClientOptions::parse(config.address.connection_string().await?).await.map_err(explain)?;
        refuse_cleartext_login(&options)?;
        options.server_selection_timeout.get_or_insert(TIMEOUT);
        options.app_name.get_or_insert("inlet".into());
        let client = Client::with_options(options).map_err(explain)?;
        let hello = client.database("admin").run_command(doc! {"hello": 1}).await.map_err(explain)?;
        let is_sharded = hello.get_str("msg").ok() == Some("isdbgrid");
        Ok(Self { client, config: config.clone(), is_sharded, secondary_reads_after: None })
    }

    /// Returns a connection whose cursors follow the user's `readPreference`, and see every write made so far.
    pub async fn with_read_preference(self) -> Result<Self> {
        if self.client.selection_criteria().is_none() {
            return Ok(self);
        }
        let now = self.cluster_time().await?;
        Ok(Self { secondary_reads_after: Some(now), ..self })
    }

    pub fn convert_error(&self, error: DriverError) -> Error {
        self.config.address.convert_error(error)
    }

    pub async fn command(&self, database: &str, command: Document) -> Result<Document> {
        self.client.database(database).run_command(command).await.map_err(|error| self.convert_error(error))
    }

    pub async fn cursor(&self, database: &str, mut command: Document) -> Result<RawBatchCursor, DriverError> {
        let mut options = RunCursorCommandOptions::default();
        if let (Some(time), Ok(concern)) = (self.secondary_reads_after, command.get_document_mut("readConcern")) {
            concern.insert("afterClusterTime", time);
            options.selection_criteria = self.client.selection_criteria().cloned();
        }
        self.client.database(database).run_cursor_command(command).with_options(options).batch().await
    }

    /// Returns the cluster time of the newest write. The change stream will reach this time even if nothing more is
    /// written.
    pub async fn cluster_time(&self) -> Result<ClusterTime> {
        if self.is_sharded {
            return self.time_across_shards(None).await;
        }
        let answer = self.command("admin", doc! {"ping": 1}).await?;
        answer.get_timestamp("operationTime").map(Into::into).map_err(|_| not_ready_error())
    }

    /// Makes each idle shard write a no-op to its oplog, which it otherwise does only every ten seconds. Returns the
    /// cluster time after that.
    pub async fn advance_oplogs_to(&self, time: ClusterTime) -> Result<ClusterTime> {
        self.time_across_shards(Some(time)).await
    }

    /// Returns the cluster time after the router has contacted every shard and the config server. A router does not
    /// otherwise know the time of writes through other routers. For a read-only user, opening a change stream is the
    /// cheapest way to cause that contact.
    async fn time_across_shards(&self, after: Option<ClusterTime>) -> Result<ClusterTime> {
        let first_batch =
            async { stream::watch(self, Document::new(), omit_document(), after).await?.try_next().await };
        let answer = first_batch.await.map_err(|error| self.convert_error(error))?.ok_or_else(not_ready_error)?;
        let clock = answer.as_raw_document().get_document("$clusterTime").map_err(|_| not_ready_error())?;
        clock.get_timestamp("clusterTime").map(Into::into).map_err(|_| not_ready_error())
    }

    pub async fn check_deployment(&self) -> Result<()> {
        let hello = self.command("admin", doc! {"hello": 1}).await?;
        if hello.get_i32("maxWireVersion").unwrap_or(0) < OLDEST_WIRE_VERSION {
            return Err(
                Error::setup("the server is older than MongoDB 6.0, which is not supported").help("use 6.0 or newer")
            );
        }
        if hello.contains_key("isreplicaset") && !hello.contains_key("setName") {
            return Err(not_ready_error());
        }
        if !hello.contains_key("setName") && !self.is_sharded {
            return Err(Error::setup("the server is in no replica set, so it has no change streams")
                .help("restart it with --replSet rs0, and run `rs.initiate()`; one member is enough"));
        }
        Ok(())
    }
}

pub fn documents(batch: &RawBatch) -> Result<impl Iterator<Item = Result<&RawDocument>>> {
    let items = batch.doc_slices().map_err(invalid_bson_error)?.into_iter();
    Ok(items.map(|item| {
        item.map_err(invalid_bson_error)?.as_document().ok_or_else(|| invalid_bson_error("it is not a document"))
    }))
}

/// Encodes BSON for a checkpoint. Base64 is used because JSON would lose the BSON types.
pub fn to_base64(document: &RawDocument) -> String {
    BASE64_STANDARD.encode(document.as_bytes())
}

pub fn from_base64(text: &str) -> Result<Document> {
    Document::from_reader(&BASE64_STANDARD.decode(text).map_err(Error::internal)?[..]).map_err(Error::internal)
}
