//! Turns the keys with which Flink CDC sets up Paimon's or Iceberg's catalog into the sink's key `catalogs`. No message
//! here repeats an address or a credential.

use super::config::{PROPERTIES_PREFIX, WAREHOUSE_KEY};
use super::iceberg_compatibility::{APART_FROM_TABLE, ICEBERG_STORAGE_OPTION};
use super::store_keys::SINK_PREFIXES;
use crate::catalogs::add_to_block;
use crate::error::{Error, Result};
use crate::settings::{Block, Setting, choice, notice_ignored, one_of};
use crate::storage::StoreSettings;
use crate::units::parse_flag;

const CATALOG: &str = "catalog.properties.";
/// What precedes the properties of the REST catalog that Paimon registers its Iceberg metadata in.
const REST_CATALOG_OF_TABLES: &str = "table.properties.metadata.iceberg.rest.";
/// The keys that only some kinds of catalog have.
const CONNECTION_KEYS: [&str; 12] = [
    "uri",
    "token",
    "credential",
    "scope",
    "oauth2-server-uri",
    "prefix",
    "rest.auth.type",
    "rest.sigv4-enabled",
    "rest.signing-name",
    "rest.signing-region",
    "glue.id",
    "glue.endpoint",
];
const SIGNING_KEYS: [(&str, &str); 3] = [
    ("rest.access-key-id", "AWS_ACCESS_KEY_ID"),
    ("rest.secret-access-key", "AWS_SECRET_ACCESS_KEY"),
    ("rest.session-token", "AWS_SESSION_TOKEN"),
];
const ICEBERG_CLASSES: [(&str, &str); 4] = [
    ("org.apache.iceberg.hadoop.HadoopCatalog", "hadoop"),
    ("org.apache.iceberg.hive.HiveCatalog", "hive"),
    ("org.apache.iceberg.rest.RESTCatalog", "rest"),
    ("org.apache.iceberg.aws.glue.GlueCatalog", "glue"),
];

pub(super) fn translate_paimon_catalog(block: &mut Block) -> Result<()> {
    let metastore = block.optional("catalog.properties.metastore", one_of(&["filesystem", "hive"]))?;
    let uri = if metastore == Some("hive") { Some(take_metastore_uri(block)?) } else { None };
    if let Some(uri) = &uri {
        add_to_block(block, "paimon", uri, &[]);
    }
    translate_iceberg_compatibility(block, uri)?;
    ignore_unused_keys(block);
    Ok(())
}

/// Paimon can register its Iceberg metadata in a second catalog. `metastore_uri` is the address of its own, if it has one.
fn translate_iceberg_compatibility(block: &mut Block, metastore_uri: Option<String>) -> Result<()> {
    let (key, prefix) =
        (format!("{PROPERTIES_PREFIX}{ICEBERG_STORAGE_OPTION}"), format!("{PROPERTIES_PREFIX}metadata.iceberg."));
    match block.peek(&key).map(|storage| storage.trim().to_ascii_lowercase()).as_deref() {
        Some("hive-catalog") => {
            let uri_key = format!("{prefix}uri");
            let uri = match metastore_uri {
                Some(uri) if block.peek(&uri_key).is_none() => uri,
                _ => block.required(&uri_key, parse_metastore_uri)?,
            };
            add_to_block(block, "iceberg", &uri, &[]);
        }
        Some("rest-catalog") => {
            let prefix = REST_CATALOG_OF_TABLES;
            let warehouse = block.text(&format!("{prefix}warehouse"));
            add_rest_catalog(block, prefix, warehouse)?;
            if block.text(&format!("{prefix}clients")).is_some() {
                notice_ignored(&format!("{prefix}clients"), "It tunes Java Iceberg's catalog");
            }
        }
        Some(APART_FROM_TABLE) => {
            tracing::warn!("Iceberg's Hadoop catalog is at the warehouse itself, and not in its folder `iceberg`");
            return Ok(());
        }
        _ => return Ok(()),
    }
    block.set(key, APART_FROM_TABLE);
    Ok(())
}

pub(super) fn translate_iceberg_catalog(block: &mut Block) -> Result<()> {
    let named = block.optional("catalog.properties.type", one_of(&ICEBERG_CLASSES.map(|(_, kind)| kind)))?;
    let by_class = block.optional("catalog.properties.catalog-impl", choice(&ICEBERG_CLASSES))?;
    // Iceberg's default is `hive`, which cannot be meant without an address.
    let default = if block.peek("catalog.properties.uri").is_some() { "hive" } else { "hadoop" };
    let kind = by_class.or(named).unwrap_or(default);
    let catalogs_warehouse = block.peek(WAREHOUSE_KEY).map(String::from);
    if let Some(location) = block.text("location") {
        block.set(WAREHOUSE_KEY, location);
    } else if kind == "rest" && !catalogs_warehouse.as_deref().is_some_and(is_location) {
        let error =
            Error::usage("the REST catalog's `warehouse` is not a location, so the tables' files have no place");
        return Err(
            block.locate_error(error.help("add `location: s3://bucket/path` to the sink, or another URL or path"))
        );
    }
    match kind {
        "hive" => {
            let uri = take_metastore_uri(block)?;
            add_to_block(block, "iceberg", &uri, &[]);
        }
        "rest" => add_rest_catalog(block, CATALOG, catalogs_warehouse)?,
        "glue" => add_glue_catalog(block)?,
        _ => {}
    }
    ignore_unused_keys(block);
    Ok(())
}

/// A REST catalog's `warehouse` may also be a name that only the server knows.
fn is_location(warehouse: &str) -> bool {
    warehouse.contains("://") || ["/", "./", "file:"].iter().any(|start| warehouse.starts_with(start))
}

fn take_metastore_uri(block: &mut Block) -> Result<String> {
    let mut uri = block.optional("catalog.properties.uri", parse_metastore_uri)?;
    for prefix in SINK_PREFIXES {
        uri = uri.or(block.optional(&format!("{prefix}hive.metastore.uris"), parse_metastore_uri)?);
    }
    uri.ok_or_else(|| {
        let help = "add `catalog.properties.uri: thrift://host:9083`; inlet does not read hive-site.xml";
        block.locate_error(Error::usage("the Hive metastore has no address").help(help))
    })
}

fn parse_metastore_uri(list: &str) -> Result<String, String> {
    let uris = Vec::from_iter(list.split(',').map(str::trim));
    match uris.iter().all(|uri| uri.starts_with("thrift://")) {
        true => Ok(uris.join(",")),
        false => Err("it must be thrift://host:port, or several of them with commas".into()),
    }
}

fn parse_http_url(text: &str) -> Result<String, String> {
    match ["http://", "https://"].iter().any(|scheme| text.starts_with(scheme)) && !text.contains(['@', ',']) {
        true => Ok(text.to_owned()),
        false => Err("it must be one http(s):// URL, without credentials".into()),
    }
}

/// `prefix` precedes the names of Iceberg's catalog properties in the block.
fn add_rest_catalog(block: &mut Block, prefix: &str, warehouse: Option<String>) -> Result<()> {
    let key = |name: &str| format!("{prefix}{name}");
    let uri = block.required(&key("uri"), parse_http_url)?;
    let method = block.optional(&key("rest.auth.type"), one_of(&["none", "oauth2", "sigv4"]))?;
    let signs = block.optional(&key("rest.sigv4-enabled"), parse_flag)? == Some(true) || method == Some("sigv4");
    let mut options = vec![("warehouse", warehouse), ("prefix", block.text(&key("prefix")))];
    let mut token = block.optional(&key("header.Authorization"), |value| {
        value.strip_prefix("Bearer ").map(String::from).ok_or("only a bearer token is supported".into())
    })?;
    let mut credential = None;
    if method != Some("none") {
        options.extend(["scope", "oauth2-server-uri"].map(|name| (name, block.text(&key(name)))));
        (token, credential) = (block.text(&key("token")).or(token), block.text(&key("credential")));
    }
    // Beside a credential, a token only saves the first login.
    match (credential, token) {
        (Some(credential), _) => block.set("catalogs.credential", credential),
        (None, Some(token)) => block.set("catalogs.token", token),
        (None, None) => {}
    }
    for header in block.take_prefixed(&key("header.")) {
        block.settings.push(Setting { key: format!("catalogs.header.{}", header.key), ..header });
    }
    if signs {
        let region = block.text(&key("rest.signing-region")).or(block.peek(&key("client.region")).map(String::from));
        let name = block.text(&key("rest.signing-name"));
        options.extend([("sigv4", Some("true".into())), ("signing-name", name), ("region", region)]);
    }
    add_iceberg_catalog(block, &uri, &options);
    Ok(())
}

fn add_glue_catalog(block: &mut Block) -> Result<()> {
    let account = block.text("catalog.properties.glue.id").unwrap_or_default();
    let endpoint = block.optional("catalog.properties.glue.endpoint", parse_http_url)?;
    // The store takes the region too.
    let region = block.peek("catalog.properties.client.region").map(String::from);
    add_iceberg_catalog(block, &format!("glue://{account}"), &[("region", region), ("endpoint", endpoint)]);
    Ok(())
}

fn add_iceberg_catalog(block: &mut Block, url: &str, options: &[(&str, Option<String>)]) {
    let given = Vec::from_iter(options.iter().filter_map(|(name, value)| Some((*name, value.as_deref()?))));
    add_to_block(block, "iceberg", url, &given);
}

fn ignore_unused_keys(block: &mut Block) {
    let is_unused = |name: &str| CONNECTION_KEYS.contains(&name) || name.starts_with("header.");
    for setting in block.settings.extract_if(.., |setting| setting.key.strip_prefix(CATALOG).is_some_and(is_unused)) {
        notice_ignored(&setting.key, "The catalog, as the other keys set it up, does not use it");
    }
}

/// Takes the AWS credentials with which requests to catalogs are signed. As in Iceberg, they are the environment's by
/// default, and not those of the warehouse's store, which may belong to another account.
pub(super) fn take_signing_credentials(block: &mut Block) -> StoreSettings {
    let mut settings = StoreSettings::default();
    for (name, variable) in SIGNING_KEYS {
        for prefix in [CATALOG, REST_CATALOG_OF_TABLES] {
            if let Some(value) = block.text(&format!("{prefix}{name}")) {
                settings.set(variable, value.trim());
            }
        }
    }
    settings
}
