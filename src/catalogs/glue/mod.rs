//! The data catalog of AWS Glue.

use std::collections::BTreeSet;

use async_trait::async_trait;
use reqwest::Method;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use serde_json::{Value, json};
use url::Url;

use super::access::Access;
use super::address::CatalogAddress;
use super::definition::items;
use super::http::{HttpClient, Reply, Request, Signer, is_outage, outage_error, parse_url, shortened};
use super::metastore::{HiveTable, Metastore, Partition};
use crate::changelog::TableId;
use crate::error::{Error, Result};

const MAX_CREATED_PARTITIONS: usize = 100;
const MAX_DELETED_PARTITIONS: usize = 25;
const NOT_FOUND: &str = "EntityNotFoundException";
const EXISTS: &str = "AlreadyExistsException";
const CONFLICT: &str = "ConcurrentModificationException";
const OUTAGES: [&str; 3] = ["ThrottlingException", "InternalServiceException", "OperationTimeoutException"];
const WRONG_CREDENTIALS: [&str; 3] =
    ["UnrecognizedClientException", "InvalidSignatureException", "ExpiredTokenException"];

pub struct Glue {
    client: HttpClient,
    endpoint: Url,
    signer: Signer,
    /// The account that owns the catalog. Without it, Glue takes the caller's.
    catalog_id: Option<String>,
}

impl Glue {
    pub fn new(address: &CatalogAddress, access: &Access) -> Result<Self> {
        // Without this option, the environment or the region chooses the server.
        if address.option("endpoint").is_some() {
            access.require_trust(address)?;
        }
        let signer = Signer::new("glue", address, &access.store)?;
        let variable = |name: &str| access.store.get(name).filter(|url| !url.is_empty());
        let given = address.option("endpoint").map(String::from);
        let given = given.or_else(|| variable("AWS_ENDPOINT_URL_GLUE")).or_else(|| variable("AWS_ENDPOINT_URL"));
        let country = if signer.region.starts_with("cn-") { ".cn" } else { "" };
        let endpoint = parse_url(&given.unwrap_or(format!("https://glue.{}.amazonaws.com{country}", signer.region)))?;
        let catalog_id = Some(address.authority().to_owned()).filter(|id| !id.is_empty());
        Ok(Self { client: HttpClient::new(&endpoint)?, endpoint, signer, catalog_id })
    }

    /// Returns the reply, or `None` if the call fails with one of the `expected` exceptions.
    async fn call(&self, action: &str, mut arguments: Value, expected: &[&str]) -> Result<Option<Value>> {
        if let Some(id) = &self.catalog_id {
            arguments["CatalogId"] = id.as_str().into();
        }
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/x-amz-json-1.1"));
        headers.insert("x-amz-target", HeaderValue::try_from(format!("AWSGlue.{action}")).map_err(Error::internal)?);
        let body = arguments.to_string().into_bytes();
        let mut request = Request { method: Method::POST, url: self.endpoint.clone(), headers, body };
        self.signer.sign(&mut request).await?;
        let reply = self.client.send(request).await?;
        if reply.status.is_success() {
            return Ok(Some(reply.body));
        }
        let Some(exception) = exception_name(&reply) else {
            return Err(outage_error(format!("{} answers {}, and not as Glue does", self.endpoint, reply.status)));
        };
        let message = reply.body["message"].as_str().or(reply.body["Message"].as_str()).unwrap_or_default();
        match exception {
            _ if expected.contains(&exception) => Ok(None),
            _ if is_outage(reply.status) || OUTAGES.contains(&exception) => Err(outage_error(exception)),
            // The message is left out, because it can quote the request with its session token.
            _ if WRONG_CREDENTIALS.contains(&exception) => {
                Err(Error::unreachable(format!("Glue refuses the credentials: {exception}"))
                    .help("check AWS's credentials, the region and this machine's clock"))
            }
            _ => Err(refusal(action, exception, message)),
        }
    }

    /// Makes a call about several partitions, whose reply lists those that have failed.
    async fn call_for_partitions(&self, action: &str, arguments: Value, harmless: &str) -> Result<()> {
        let reply = self.call(action, arguments, &[]).await?.unwrap_or_default();
        let mut errors = items(&reply["Errors"]).iter().map(|error| &error["ErrorDetail"]);
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        match errors.find(|error| error["ErrorCode"] != harmless) {
            Some(error) => Err(refusal(action, &text(&error["ErrorCode"]), &text(&error["ErrorMessage"]))),
            None => Ok(()),
        }
    }
}

/// The name may come with a namespace before a `#`, and with a URL after a `:`.
fn exception_name(reply: &Reply) -> Option<&str> {
    let in_header = reply.headers.get("x-amzn-errortype").and_then(|value| value.to_str().ok());
    in_header.or(reply.body["__type"].as_str())?.split(':').next()?.rsplit('#').next()
}

fn refusal(action: &str, exception: &str, message: &str) -> Error {
    Error::setup(format!("Glue refuses {action}: {exception}: {}", shortened(message)))
        .help(format!("check that Glue allows the table's name, and that IAM and Lake Formation allow glue:{action}"))
}

#[async_trait]
impl Metastore for Glue {
    async fn get_table(&self, name: &TableId) -> Result<Option<Value>> {
        let arguments = json!({"DatabaseName": name.database, "Name": name.table});
        let Some(reply) = self.call("GetTable", arguments, &[NOT_FOUND]).await? else { return Ok(None) };
        let table = reply.get("Table").ok_or_else(|| outage_error(format!("{} is not Glue", self.endpoint)))?;
        Ok(Some(table.clone()))
    }

    /// Glue takes any text as a type, and EMR has had Hive 3 since its release 6.
    async fn knows_zoned_timestamps(&self) -> Result<bool> {
        Ok(true)
    }

    async fn create_table(&self, name: &TableId, table: &HiveTable) -> Result<bool> {
        if self.call("GetDatabase", json!({"Name": name.database}), &[NOT_FOUND]).await?.is_none() {
            let arguments = json!({"DatabaseInput": {"Name": name.database}});
            self.call("CreateDatabase", arguments, &[EXISTS, CONFLICT]).await?;
        }
        let arguments = json!({"DatabaseName": name.database, "TableInput": table});
        Ok(self.call("CreateTable", arguments, &[EXISTS, CONFLICT]).await?.is_some())
    }

    async fn alter_table(&self, name: &TableId, table: &HiveTable, current: &Value) -> Result<bool> {
        // Glue would otherwise keep every version of the table, and refuses changes once it has 100,000.
        let mut arguments = json!({"DatabaseName": name.database, "TableInput": table, "SkipArchive": true});
        if let Some(version) = current["VersionId"].as_str() {
            arguments["VersionId"] = version.into();
        }
        Ok(self.call("UpdateTable", arguments, &[CONFLICT, NOT_FOUND]).await?.is_some())
    }

    async fn drop_table(&self, name: &TableId) -> Result<()> {
        let arguments = json!({"DatabaseName": name.database, "Name": name.table});
        self.call("DeleteTable", arguments, &[NOT_FOUND]).await.map(drop)
    }

    async fn list_partitions(&self, name: &TableId) -> Result<BTreeSet<Vec<String>>> {
        let mut arguments =
            json!({"DatabaseName": name.database, "TableName": name.table, "ExcludeColumnSchema": true});
        let mut partitions = BTreeSet::new();
        loop {
            let page = self.call("GetPartitions", arguments.clone(), &[]).await?.unwrap_or_default();
            for partition in items(&page["Partitions"]) {
                partitions
                    .insert(items(&partition["Values"]).iter().filter_map(Value::as_str).map(String::from).collect());
            }
            match page["NextToken"].as_str().filter(|token| !token.is_empty()) {
                Some(token) => arguments["NextToken"] = token.into(),
                None => return Ok(partitions),
            }
        }
    }

    async fn add_partitions(&self, name: &TableId, partitions: &[Partition]) -> Result<()> {
        for batch in partitions.chunks(MAX_CREATED_PARTITIONS) {
            let arguments =
                json!({"DatabaseName": name.database, "TableName": name.table, "PartitionInputList": batch});
            self.call_for_partitions("BatchCreatePartition", arguments, EXISTS).await?;
        }
        Ok(())
    }

    async fn drop_partitions(&self, name: &TableId, partitions: &[Vec<String>]) -> Result<()> {
        for batch in partitions.chunks(MAX_DELETED_PARTITIONS) {
            let batch = Vec::from_iter(batch.iter().map(|values| json!({"Values": values})));
            let arguments =
                json!({"DatabaseName": name.database, "TableName": name.table, "PartitionsToDelete": batch});
            self.call_for_partitions("BatchDeletePartition", arguments, NOT_FOUND).await?;
        }
        Ok(())
    }
}
