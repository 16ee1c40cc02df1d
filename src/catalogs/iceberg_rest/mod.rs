//! A catalog that speaks Iceberg's REST protocol.
//!
//! A table is *registered* with a metadata file, because creating it would renumber its fields. The catalog then owns the
//! table's metadata, so later changes are sent as commits.

mod client;
mod updates;

use async_trait::async_trait;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use self::client::RestClient;
use super::access::Access;
use super::address::CatalogAddress;
use super::definition::{IcebergMetadata, TableDefinition};
use super::http::outage_error;
use super::{Catalog, Entry, TABLE_PROPERTY};
use crate::changelog::TableId;
use crate::error::{Error, Kind, Result};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

pub struct RestCatalog {
    address: CatalogAddress,
    client: RestClient,
    /// The URL of the list of namespaces, which depends on the catalog's configuration.
    namespaces: OnceCell<String>,
}

enum CommitOutcome {
    /// It has the catalog's reply, with the new metadata.
    Committed(Value),
    Conflict,
    /// The catalog does not accept these updates.
    Invalid,
}

impl RestCatalog {
    pub fn new(address: &CatalogAddress, access: &Access) -> Result<Self> {
        Ok(Self { address: address.clone(), client: RestClient::new(address, access)?, namespaces: OnceCell::new() })
    }

    async fn namespaces_url(&self) -> Result<&String> {
        self.namespaces.get_or_try_init(|| self.read_configuration()).await
    }

    async fn read_configuration(&self) -> Result<String> {
        let (base, warehouse) = (&self.address.base, self.address.option("warehouse"));
        let query = warehouse.map(|name| format!("?warehouse={}", utf8_percent_encode(name, RESERVED)));
        let url = format!("{base}/v1/config{}", query.unwrap_or_default());
        let config = match self.client.send(Method::GET, &url, &Value::Null, &[]).await {
            Ok((_, config)) if config.is_object() => config,
            Ok(_) => return Err(outage_error(format!("{base} is not an Iceberg REST catalog"))),
            Err(error) if error.kind() == Kind::Unreachable => return Err(error),
            Err(error) => {
                return Err(Error::unreachable(error).help(
                    "check the login, and the catalog's URL, which ends before /v1 and may need ?warehouse=NAME",
                ));
            }
        };
        let [overriding, default] = ["overrides", "defaults"].map(|part| config[part]["prefix"].as_str());
        let prefix = overriding.or(self.address.option("prefix")).or(default).unwrap_or_default().trim_matches('/');
        Ok(if prefix.is_empty() { format!("{base}/v1/namespaces") } else { format!("{base}/v1/{prefix}/namespaces") })
    }

    async fn namespace_url(&self, name: &TableId) -> Result<String> {
        Ok(format!("{}/{}", self.namespaces_url().await?, path_segment(&name.database)?))
    }

    async fn table_url(&self, name: &TableId) -> Result<String> {
        Ok(format!("{}/tables/{}", self.namespace_url(name).await?, path_segment(&name.table)?))
    }

    async fn create_missing_namespace(&self, name: &TableId) -> Result<()> {
        let (status, _) = self.client.send(Method::GET, &self.namespace_url(name).await?, &Value::Null, &[404]).await?;
        if status == StatusCode::NOT_FOUND {
            let namespace = json!({"namespace": [name.database], "properties": {}});
            self.client.send(Method::POST, self.namespaces_url().await?, &namespace, &[409]).await?;
        }
        Ok(())
    }

    async fn register(&self, name: &TableId, metadata: &IcebergMetadata, replaces: bool) -> Result<Option<String>> {
        self.create_missing_namespace(name).await?;
        metadata.write().await?;
        let url = format!("{}/register", self.namespace_url(name).await?);
        let request = json!({"name": name.table, "metadata-location": metadata.url()});
        if replaces {
            let mut request = request.clone();
            request["overwrite"] = true.into();
            let (status, reply) = self.client.send(Method::POST, &url, &request, &[400, 406, 409, 501]).await?;
            if status.is_success() {
                return Ok(Some(version_of(&reply)));
            }
            // This catalog cannot replace an entry in one step, so readers miss the table for a moment.
            self.remove(name).await?;
        }
        let (status, reply) = self.client.send(Method::POST, &url, &request, &[409]).await?;
        Ok(status.is_success().then(|| version_of(&reply)))
    }

    /// Applies the updates to the table, which was as in `loaded`.
    async fn commit(&self, name: &TableId, loaded: Value, updates: Vec<Value>) -> Result<CommitOutcome> {
        if updates.is_empty() {
            return Ok(CommitOutcome::Committed(loaded));
        }
        let request = json!({
            "identifier": {"namespace": [name.database], "name": name.table},
            "requirements": updates::requirements(&loaded["metadata"]),
            "updates": updates,
        });
        let (status, reply) =
            self.client.send(Method::POST, &self.table_url(name).await?, &request, &[400, 404, 409]).await?;
        Ok(match status {
            StatusCode::BAD_REQUEST => CommitOutcome::Invalid,
            StatusCode::NOT_FOUND | StatusCode::CONFLICT => CommitOutcome::Conflict,
            _ => CommitOutcome::Committed(reply),
        })
    }

    /// Commits what the catalog lacks of `view`.
    async fn follow(&self, name: &TableId, loaded: &Value, view: &Value) -> Result<CommitOutcome> {
        let additions = updates::schema_additions(&loaded["metadata"], view);
        match self.commit(name, loaded.clone(), additions).await? {
            CommitOutcome::Committed(loaded) => match updates::remaining_updates(&loaded["metadata"], view) {
                Some(updates) => self.commit(name, loaded, updates).await,
                None => Ok(CommitOutcome::Invalid),
            },
            failure => Ok(failure),
        }
    }
}

#[async_trait]
impl Catalog for RestCatalog {
    async fn load(&self, name: &TableId) -> Result<Option<Entry>> {
        let (status, document) =
            self.client.send(Method::GET, &self.table_url(name).await?, &Value::Null, &[404]).await?;
        Ok(status.is_success().then(|| Entry {
            lake_table: document["metadata"]["properties"][TABLE_PROPERTY].as_str().map(String::from),
            version: version_of(&document),
            metadata_location: document["metadata-location"].as_str().map(String::from),
            document,
        }))
    }

    async fn store(&self, name: &TableId, table: &TableDefinition, current: Option<&Entry>) -> Result<Option<String>> {
        let view = table.iceberg().ok_or_else(|| Error::internal("a REST catalog was given another format"))?;
        if let Some(current) = current.filter(|entry| updates::can_follow(&entry.document["metadata"], &view.document))
        {
            match self.follow(name, &current.document, &view.document).await? {
                CommitOutcome::Committed(reply) => return Ok(Some(version_of(&reply))),
                CommitOutcome::Conflict => return Ok(None),
                CommitOutcome::Invalid => {
                    tracing::warn!("{} does not accept a commit to {name}, which is registered anew", self.address);
                }
            }
        }
        self.register(name, view, current.is_some()).await
    }

    async fn remove(&self, name: &TableId) -> Result<()> {
        let url = format!("{}?purgeRequested=false", self.table_url(name).await?);
        self.client.send(Method::DELETE, &url, &Value::Null, &[404]).await.map(drop)
    }
}

fn version_of(reply: &Value) -> String {
    reply["metadata-location"].to_string()
}

fn path_segment(name: &str) -> Result<String> {
    // Even if they are encoded, these names would make the URL lead elsewhere.
    if matches!(name, "" | "." | "..") {
        return Err(Error::setup(format!("a REST catalog cannot have the name `{name}`"))
            .help("give the table another name with a `route`"));
    }
    Ok(utf8_percent_encode(name, RESERVED).to_string())
}
