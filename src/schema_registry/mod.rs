//! A client for Confluent's schema registry API, which Redpanda, Karapace and Apicurio also implement.
//!
//! No error of this client is of the kind `Data`, so no message becomes a dead letter because of the registry.

mod config;

use std::collections::HashSet;
use std::time::Duration;

pub use config::{REGISTRY_KEYS, RegistryConfig};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, Method, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::error::{Error, Kind, Result, cause_chain};
use crate::events::InternalEvent;
use crate::units::MIB;

/// The pauses between the tries of one request. No checkpoint is taken meanwhile, so they are short. A longer fault is
/// left to the pipeline, which starts again from its last checkpoint.
const PAUSES_IN_MILLIS: [u64; 5] = [100, 200, 400, 800, 1600];
/// The limit on one answer, and on a schema together with its references.
const MAX_SCHEMA_BYTES: usize = 16 * MIB;
const MAX_REFERENCES: usize = 1000;
/// The registry's codes for a missing subject, version and schema.
const NOT_FOUND_CODES: [u64; 3] = [40401, 40402, 40403];
const CONNECTION_HELP: &str = "check schema.registry.url, and schema.registry.username and .password";

pub struct RegisteredSchema {
    pub id: u32,
    /// `AVRO`, `PROTOBUF` or `JSON`.
    pub kind: String,
    pub text: String,
    /// The schemas that it refers to, directly or not. Each comes after those that it refers to itself.
    pub references: Vec<SchemaReference>,
}

pub struct SchemaReference {
    /// The name by which other schemas refer to it: an Avro type, a Protobuf file, or the URL of a JSON Schema.
    pub name: String,
    pub text: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SchemaAnswer {
    schema: String,
    schema_type: Option<String>,
    references: Option<Vec<Link>>,
}

#[derive(Clone, Deserialize, PartialEq, Eq, Hash)]
struct Link {
    name: String,
    subject: String,
    version: i64,
}

pub struct RegistryClient {
    config: RegistryConfig,
    client: Client,
}

impl RegistryClient {
    pub fn new(config: &RegistryConfig) -> Result<Self> {
        Ok(Self { client: config.client()?, config: config.clone() })
    }

    /// The registry's address, without credentials.
    pub fn url(&self) -> &str {
        &self.config.url
    }

    /// Fetches a schema with its references. Returns `None` if the registry has not known the id at any try.
    pub async fn fetch(&self, id: u32) -> Result<Option<RegisteredSchema>> {
        let request = || self.config.request(&self.client, Method::GET, &["schemas", "ids", &id.to_string()]);
        let Some(answer) = self.ask::<SchemaAnswer>(&format!("get schema {id}"), request).await? else {
            return Ok(None);
        };
        let references = self.fetch_references(id, answer.references.unwrap_or_default()).await?;
        let kind = answer.schema_type.unwrap_or_else(|| "AVRO".into());
        Ok(Some(RegisteredSchema { id, kind, text: answer.schema, references }))
    }

    /// Registers an Avro schema under a subject, and returns its id. A schema that the registry has keeps its id.
    pub async fn register_avro(&self, subject: &str, schema: &Value) -> Result<u32> {
        #[derive(Deserialize)]
        struct Registered {
            id: u32,
        }
        let (task, body) =
            (format!("register a schema for {subject}"), json!({"schema": schema.to_string()}).to_string());
        let request = || {
            let request = self.config.request(&self.client, Method::POST, &["subjects", subject, "versions"]);
            request.header(CONTENT_TYPE, "application/vnd.schemaregistry.v1+json").body(body.clone())
        };
        let not_found =
            || Error::setup(format!("cannot {task} at {}: 404 Not Found", self.url())).help(CONNECTION_HELP);
        Ok(self.ask::<Registered>(&task, request).await?.ok_or_else(not_found)?.id)
    }

    /// Walks the references depth first. Each is fetched once, even if they form a cycle.
    async fn fetch_references(&self, id: u32, links: Vec<Link>) -> Result<Vec<SchemaReference>> {
        let (mut finished, mut seen, mut bytes) = (Vec::new(), HashSet::new(), 0);
        // Each entry is a schema, or `None` for the first one, with those of its references that are still to be read.
        let mut path = vec![(None, links.into_iter())];
        while let Some((_, unread)) = path.last_mut() {
            let Some(link) = unread.next() else {
                finished.extend(path.pop().and_then(|(reference, _)| reference));
                continue;
            };
            if !seen.insert(link.clone()) {
                continue;
            }
            let answer = self.fetch_version(id, &link).await?;
            bytes += answer.schema.len();
            if seen.len() > MAX_REFERENCES || bytes > MAX_SCHEMA_BYTES {
                let limits = format!("{MAX_REFERENCES} schemas or {} MiB", MAX_SCHEMA_BYTES / MIB);
                return Err(Error::setup(format!("schema {id} refers to more than {limits}"))
                    .help("have the producer register a smaller schema"));
            }
            let reference = SchemaReference { name: link.name, text: answer.schema };
            path.push((Some(reference), answer.references.unwrap_or_default().into_iter()));
        }
        Ok(finished)
    }

    async fn fetch_version(&self, id: u32, Link { subject, version, .. }: &Link) -> Result<SchemaAnswer> {
        let task = format!("get version {version} of {subject}, to which schema {id} refers,");
        let request = || {
            let path = ["subjects", subject, "versions", &version.to_string()];
            self.config.request(&self.client, Method::GET, &path)
        };
        self.ask(&task, request).await?.ok_or_else(|| {
            Error::unreachable(format!("cannot {task} at {}: the registry does not have it", self.url()))
                .help("check schema.registry.url, or restore that version in the registry")
        })
    }

    /// Sends a request, and repeats it if the registry fails or lacks what is asked for, as a node that lags does.
    /// Returns `None` if the registry still lacks it at the last try. `task` completes the words "cannot …".
    async fn ask<T: DeserializeOwned>(&self, task: &str, request: impl Fn() -> RequestBuilder) -> Result<Option<T>> {
        let context = format!("cannot {task} at {}", self.url());
        let mut pauses = PAUSES_IN_MILLIS.into_iter().map(Duration::from_millis);
        loop {
            let outcome = ask_once(request()).await.map_err(|error| error.with_context(&context));
            let (error, pause) = match (outcome, pauses.next()) {
                (Ok(None), Some(pause)) => (format!("{context}: the registry does not have it"), pause),
                (Err(error), Some(pause)) if error.kind() == Kind::Unreachable => (error.to_string(), pause),
                (outcome, _) => return outcome,
            };
            InternalEvent::RegistryRetrying { error, pause: humantime::format_duration(pause).to_string() }.emit();
            tokio::time::sleep(pause).await;
        }
    }
}

async fn ask_once<T: DeserializeOwned>(request: RequestBuilder) -> Result<Option<T>> {
    let unreachable =
        |error: reqwest::Error| Error::unreachable(cause_chain(&error.without_url())).help(CONNECTION_HELP);
    let (mut response, mut body) = (request.send().await.map_err(unreachable)?, Vec::new());
    while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_SCHEMA_BYTES {
            let cause = format!("the answer is longer than {} MiB", MAX_SCHEMA_BYTES / MIB);
            return Err(Error::setup(cause).help(CONNECTION_HELP));
        }
    }
    let status = response.status();
    if status.is_success()
        && let Ok(answer) = serde_json::from_slice(&body)
    {
        return Ok(Some(answer));
    }
    let code = serde_json::from_slice::<Value>(&body).unwrap_or_default()["error_code"].as_u64();
    match status {
        StatusCode::NOT_FOUND if code.is_some_and(|code| NOT_FOUND_CODES.contains(&code)) => Ok(None),
        _ if status.is_redirection() => {
            Err(Error::setup("it redirects to another server, away from TLS, or in a circle")
                .help("set schema.registry.url to the address that answers"))
        }
        // A proxy in front of the registry may answer with a 404 of its own while it has no node to ask.
        StatusCode::NOT_FOUND | StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => {
            Err(Error::unreachable(status).help(CONNECTION_HELP))
        }
        StatusCode::CONFLICT => Err(Error::setup("the schema is not compatible with the subject's earlier schemas")
            .help("set the subject's compatibility level to NONE in the registry, or name another topic")),
        StatusCode::UNPROCESSABLE_ENTITY => Err(Error::setup(format!("{status}, with the code {}", code.unwrap_or(0)))
            .help("check that the registry and the subject are in the mode READWRITE")),
        _ if status.is_server_error() => Err(Error::unreachable(status).help(CONNECTION_HELP)),
        _ => Err(Error::setup(format!("{status}, and no schema")).help(CONNECTION_HELP)),
    }
}
