//! Turns the keys that Paimon, Hadoop, Flink and Iceberg have for an object store into the store's settings. No message
//! here repeats a value, because many are secrets.

use std::collections::BTreeMap;

use url::{Host, Url};

use super::config::WAREHOUSE_KEY;
use crate::error::{Error, Result};
use crate::settings::{
    Block, FLINK_PREFIX, ForeignKeys, Setting, Treatment, choice, nearest_key_help, notice_ignored, one_of,
};
use crate::storage::StoreSettings;
use crate::units::parse_flag;

const OTHER_KEYS: ForeignKeys = ForeignKeys(include_str!("other_store_keys.txt"));

/// What precedes a key of Hadoop's configuration in the sink's block.
pub(super) const SINK_PREFIXES: [&str; 3] = ["catalog.properties.hadoop.", "catalog.properties.", "hadoop.conf."];
/// Prefixes that mean the same, and the one that the lists use.
const SYNONYMS: [(&str, &str); 10] = [
    ("fs.s3a.", "s3."),
    ("fs.s3.", "s3."),
    ("s3a.", "s3."),
    ("presto.s3.", "s3."),
    ("fs.oss.", "oss."),
    ("fs.azure.", "azure."),
    ("fs.wasb.", "azure."),
    ("fs.gs.", "gs."),
    ("google.cloud.", "gs."),
    ("fs.default.name", DEFAULT_FILE_SYSTEM),
];
/// For each store, its URL schemes and the prefixes of its keys.
const STORES: [(&[&str], &[&str]); 5] = [
    (&["s3", "s3a"], &["s3.", "client.region"]),
    (&["oss"], &["oss.", "client.access-key-", "client.security-token"]),
    (&["az", "abfs", "abfss"], &AZURE_PREFIXES),
    (&["gs"], &["gs.", "gcs."]),
    (&["hdfs", "viewfs"], &HDFS_PREFIXES),
];
const AZURE_PREFIXES: [&str; 2] = ["azure.", "adls."];
const HDFS_PREFIXES: [&str; 8] = [
    "dfs.",
    "ipc.",
    "hadoop.security.",
    "hadoop.rpc.",
    "fs.permissions.",
    "fs.viewfs.",
    DEFAULT_FILE_SYSTEM,
    CONFIGURATION_FOLDER,
];
const DEFAULT_FILE_SYSTEM: &str = "fs.defaultFS";
const CONFIGURATION_FOLDER: &str = "hadoop-conf-dir";

/// The keys that inlet acts on. Each entry has an environment variable or one of the names below, and the keys for it.
const VARIABLES: &[(&str, &[&str])] = &[
    ("AWS_ACCESS_KEY_ID", &["s3.access-key", "s3.access.key", "s3.access-key-id"]),
    ("AWS_SECRET_ACCESS_KEY", &["s3.secret-key", "s3.secret.key", "s3.secret-access-key"]),
    ("AWS_SESSION_TOKEN", &["s3.session.token", "s3.session-token"]),
    ("AWS_REGION", &["s3.endpoint.region", "s3.region", "client.region"]),
    ("AWS_REQUEST_PAYER", &["s3.requester.pays.enabled"]),
    (S3_ENDPOINT, &["s3.endpoint"]),
    (PATH_STYLE, &["s3.path.style.access", "s3.path-style-access", "s3.path-style.access"]),
    (USES_TLS, &["s3.connection.ssl.enabled", "s3.ssl.enabled", "oss.connection.secure.enabled"]),
    (ENCRYPTION, &["s3.sse.type", "s3.encryption.algorithm", "s3.server-side-encryption-algorithm"]),
    (ENCRYPTION_KEY, &["s3.sse.key", "s3.encryption.key", "s3.server-side-encryption.key"]),
    ("OSS_ACCESS_KEY_ID", &["oss.accessKeyId", "client.access-key-id"]),
    ("OSS_ACCESS_KEY_SECRET", &["oss.accessKeySecret", "client.access-key-secret"]),
    ("OSS_SESSION_TOKEN", &["oss.securityToken", "client.security-token"]),
    ("OSS_ENDPOINT", &["oss.endpoint"]),
    ("OSS_REGION", &["oss.region"]),
    (AZURE_ACCOUNT, &["adls.auth.shared-key.account.name"]),
    ("AZURE_STORAGE_ACCOUNT_KEY", &["azure.account.key", "adls.auth.shared-key.account.key"]),
    ("AZURE_STORAGE_SAS_TOKEN", &["azure.sas.fixed.token", "adls.sas-token"]),
    ("AZURE_STORAGE_TOKEN", &["adls.token"]),
    ("AZURE_STORAGE_CLIENT_ID", &["azure.account.oauth2.client.id"]),
    ("AZURE_STORAGE_CLIENT_SECRET", &["azure.account.oauth2.client.secret"]),
    (AZURE_LOGIN, &["azure.account.oauth2.client.endpoint"]),
    ("AZURE_STORAGE_ENDPOINT", &["adls.connection-string"]),
    ("GOOGLE_SERVICE_ACCOUNT", &["gs.auth.service.account.json.keyfile"]),
    ("GOOGLE_BEARER_TOKEN", &["gcs.oauth2.token"]),
    ("GOOGLE_BASE_URL", &["gcs.service.host", "gs.storage.root.url"]),
    ("GOOGLE_SKIP_SIGNATURE", &["gcs.no-auth"]),
    ("HADOOP_CONF_DIR", &[CONFIGURATION_FOLDER]),
];
const AZURE_ACCOUNT: &str = "AZURE_STORAGE_ACCOUNT_NAME";
// These settings have no environment variable of the same meaning.
const S3_ENDPOINT: &str = "S3 endpoint";
const PATH_STYLE: &str = "path style";
const USES_TLS: &str = "uses TLS";
const ENCRYPTION: &str = "encryption";
const ENCRYPTION_KEY: &str = "encryption key";
const AZURE_LOGIN: &str = "Azure login";

/// A setting, and its key without the prefixes that only say which program reads it.
struct Property {
    name: String,
    setting: Setting,
}

/// The settings that inlet acts on, by the first member of their entry in [`VARIABLES`].
type Given = BTreeMap<&'static str, Setting>;

/// Takes the warehouse, and all keys of the catalog and of Hadoop that are still in the block.
pub(super) fn take_store(block: &mut Block) -> Result<(String, StoreSettings)> {
    let warehouse = block.required_text(WAREHOUSE_KEY)?;
    let own = take_properties(block, &SINK_PREFIXES);
    let flinks = take_properties(block, &[&format!("{FLINK_PREFIX}flink.hadoop."), FLINK_PREFIX]);
    let warehouse = with_default_file_system(warehouse, &own, &flinks)?;
    let (url, mut settings) = (Url::parse(&warehouse).ok(), StoreSettings::default());
    let mut given = collect(own, url.as_ref(), &mut settings)?;
    // As in Paimon, Flink's file system is used only if the catalog sets up none. Its keys may be for checkpoints alone.
    if given.is_empty() {
        given = collect(flinks, url.as_ref(), &mut settings)?;
    } else {
        let reason = "The sink has its own keys for the store";
        flinks.iter().for_each(|property| notice_ignored(&property.setting.key, reason));
    }
    apply(given, url.as_ref().and_then(Url::host_str).unwrap_or_default(), &mut settings)?;
    Ok((warehouse, settings))
}

fn take_properties(block: &mut Block, prefixes: &[&str]) -> Vec<Property> {
    let mut properties = Vec::new();
    for prefix in prefixes {
        for setting in block.take_prefixed(prefix) {
            let respelt = |(other, usual): &(&str, &str)| Some(format!("{usual}{}", setting.key.strip_prefix(other)?));
            let name = SYNONYMS.iter().find_map(respelt).unwrap_or_else(|| setting.key.clone());
            let (key, value) = (format!("{prefix}{}", setting.key), setting.value.trim().to_owned());
            properties.push(Property { name, setting: Setting { key, value, location: setting.location } });
        }
    }
    properties.retain(|property| !property.setting.value.is_empty());
    properties
}

/// Hadoop looks for a path without a scheme in its default file system, and not on the local disk.
fn with_default_file_system(warehouse: String, own: &[Property], flinks: &[Property]) -> Result<String> {
    let find = |name: &str| own.iter().chain(flinks).find(|property| property.name == name);
    match (find(DEFAULT_FILE_SYSTEM).or(find("fs.default-scheme")), find(CONFIGURATION_FOLDER)) {
        _ if warehouse.contains(":/") || warehouse.starts_with("file:") => Ok(warehouse),
        (None, None) => Ok(warehouse),
        (Some(default), _) if default.setting.value.starts_with("file:") => Ok(warehouse),
        (Some(default), _) if warehouse.starts_with('/') => {
            Ok(format!("{}{warehouse}", default.setting.value.trim_end_matches('/')))
        }
        (None, Some(_)) if warehouse.starts_with('/') => Ok(format!("hdfs://{warehouse}")),
        (Some(property), _) | (_, Some(property)) => {
            let cause =
                format!("with `{}`, the warehouse may be local or in another file system", property.setting.key);
            let help = "write the warehouse as hdfs://namenode/path, or as file:///path";
            Err(property.setting.locate_error(Error::usage(cause).help(help)))
        }
    }
}

/// Returns the properties that inlet acts on. Those of the HDFS client go straight into `settings`.
fn collect(properties: Vec<Property>, warehouse: Option<&Url>, settings: &mut StoreSettings) -> Result<Given> {
    let (scheme, mut given) = (warehouse.map_or("", Url::scheme), Given::new());
    for Property { name, setting } in properties {
        let Some(general) = without_qualifier(&name, warehouse, settings) else {
            notice_ignored(&setting.key, "It is for another bucket or account than the warehouse's");
            continue;
        };
        let store = STORES.iter().find(|(_, prefixes)| prefixes.iter().any(|prefix| general.starts_with(prefix)));
        let entry = VARIABLES.iter().find(|(_, keys)| keys.iter().any(|key| key.eq_ignore_ascii_case(&general)));
        match (store, entry) {
            // Glue and SigV4 use this key too, so it gets no notice.
            (Some((schemes, _)), _) if name == "client.region" && !schemes.contains(&scheme) => {}
            (Some((schemes, _)), _) if !schemes.contains(&scheme) => {
                notice_ignored(&setting.key, "The warehouse is not in that kind of store");
            }
            // A key for the warehouse's own bucket or account wins over the general one.
            (_, Some((variable, _))) if general == name && given.contains_key(variable) => {}
            (_, Some((variable, _))) => drop(given.insert(*variable, setting)),
            (Some((schemes, _)), None) if schemes.contains(&"hdfs") => settings.set_hadoop(&name, setting.value),
            _ => treat_other_key(&general, &setting).map_err(|error| setting.locate_error(error))?,
        }
    }
    Ok(given)
}

/// Removes the bucket from `s3.bucket.NAME.endpoint`, and the account from `azure.account.key.NAME.dfs.core.windows.net`.
/// Returns `None` if that is not the warehouse's. An `az://` URL names no account, so the first one is taken for it.
fn without_qualifier(name: &str, warehouse: Option<&Url>, settings: &mut StoreSettings) -> Option<String> {
    let (scheme, host) = warehouse.map_or(("", ""), |url| (url.scheme(), url.host_str().unwrap_or_default()));
    if let Some(rest) = name.strip_prefix("s3.bucket.").filter(|rest| rest.contains('.')) {
        return Some(format!("s3.{}", rest.strip_prefix(host)?.strip_prefix('.')?));
    }
    let azure_keys = VARIABLES
        .iter()
        .flat_map(|(_, keys)| *keys)
        .filter(|key| AZURE_PREFIXES.iter().any(|prefix| key.starts_with(prefix)));
    let mut qualified = azure_keys.filter_map(|key| Some((*key, name.strip_prefix(key)?.strip_prefix('.')?)));
    let Some((key, qualifier)) = qualified.next() else { return Some(name.to_owned()) };
    let account = qualifier.split('.').next()?;
    if scheme == "az" && settings.get(AZURE_ACCOUNT).is_none() {
        settings.set(AZURE_ACCOUNT, account);
    }
    let wanted = if scheme == "az" { settings.get(AZURE_ACCOUNT)? } else { host.split('.').next()?.to_owned() };
    (account == wanted).then(|| key.to_owned())
}

fn treat_other_key(name: &str, setting: &Setting) -> Result<()> {
    match OTHER_KEYS.treat(name, &setting.value, &setting.key)? {
        // Flink has many file systems, and its configuration takes any key.
        Treatment::Unknown if setting.key.starts_with(FLINK_PREFIX) => notice_ignored(&setting.key, "It sets up Flink"),
        Treatment::Unknown => {
            let known = VARIABLES.iter().flat_map(|(_, keys)| keys.iter().copied()).chain(OTHER_KEYS.names());
            let error = Error::usage(format!("`{}` is unknown", setting.key));
            return Err(error.help(nearest_key_help(name, known)));
        }
        Treatment::Ignored | Treatment::Stored(_) => {}
    }
    Ok(())
}

fn parse<T>(setting: &Setting, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<T> {
    let invalid = |cause| Error::usage(format!("`{}`: {cause}", setting.key)).help("correct the value");
    parse(&setting.value).map_err(|cause| setting.locate_error(invalid(cause)))
}

fn take<T>(given: &mut Given, name: &str, parser: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<T>> {
    given.remove(name).map(|setting| parse(&setting, parser)).transpose()
}

fn apply(mut given: Given, bucket: &str, settings: &mut StoreSettings) -> Result<()> {
    let uses_tls = take(&mut given, USES_TLS, parse_flag)?.unwrap_or(true);
    let is_path_style = take(&mut given, PATH_STYLE, parse_flag)?.unwrap_or(false);
    if let Some(endpoint) = take(&mut given, S3_ENDPOINT, |text| parse_endpoint(text, uses_tls))? {
        apply_s3_endpoint(endpoint, bucket, is_path_style, settings);
    }
    for variable in ["OSS_ENDPOINT", "AZURE_STORAGE_ENDPOINT", "GOOGLE_BASE_URL"] {
        if let Some(endpoint) = take(&mut given, variable, |text| parse_endpoint(text, uses_tls))? {
            settings.set(variable, endpoint.as_str().trim_end_matches('/'));
        }
    }
    // The URL is such as https://login.microsoftonline.com/TENANT/oauth2/token.
    if let Some(login) = take(&mut given, AZURE_LOGIN, |text| parse_endpoint(text, true))? {
        settings.set("AZURE_STORAGE_AUTHORITY_HOST", login.origin().ascii_serialization());
        settings.set("AZURE_STORAGE_TENANT_ID", login.path().split('/').nth(1).unwrap_or_default());
    }
    apply_encryption(&mut given, settings)?;
    for (variable, setting) in &given {
        // Most of these go into the headers of requests.
        let is_path = ["HADOOP_CONF_DIR", "GOOGLE_SERVICE_ACCOUNT"].contains(variable);
        let value = parse(setting, |text| match is_path || text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
            true => Ok(text.to_owned()),
            false => Err("it has a line break, or a character that is not ASCII".into()),
        })?;
        settings.set(variable, value);
    }
    Ok(())
}

fn parse_endpoint(text: &str, uses_tls: bool) -> Result<Url, String> {
    let scheme = if uses_tls { "https" } else { "http" };
    let url = Url::parse(&if text.contains("://") { text.to_owned() } else { format!("{scheme}://{text}") });
    let is_usable = |url: &Url| one_of(&["http", "https"])(url.scheme()).is_ok() && !text.contains(['@', '?', ';']);
    url.ok().filter(is_usable).ok_or("it must be a host or an http(s):// URL, without credentials".into())
}

/// As in AWS's Java client, the bucket goes before the host unless the path style is asked for, or that gives no name
/// that DNS and TLS accept.
fn apply_s3_endpoint(mut endpoint: Url, bucket: &str, is_path_style: bool, settings: &mut StoreSettings) {
    let domain = if let Some(Host::Domain(domain)) = endpoint.host() { domain.to_owned() } else { String::new() };
    let is_region = |label: &&str| {
        let parts = Vec::from_iter(label.split('-'));
        matches!(parts[..], [area, _, .., number] if area.len() == 2 && number.parse::<u8>().is_ok())
    };
    // Such a host is s3.eu-west-1.amazonaws.com.
    let labels = domain.split('.').skip_while(|label| !label.starts_with("s3"));
    if let Some(region) = labels.map(|label| label.trim_start_matches("s3-")).find(is_region) {
        settings.set("AWS_REGION", region);
    }
    let is_in_host = !is_path_style
        && domain.contains('.')
        && !bucket.contains(['.', '_'])
        && endpoint.set_host(Some(&format!("{bucket}.{domain}"))).is_ok();
    settings.set("AWS_ENDPOINT_URL_S3", endpoint.as_str().trim_end_matches('/'));
    settings.set("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", is_in_host.to_string());
}

fn apply_encryption(given: &mut Given, settings: &mut StoreSettings) -> Result<()> {
    // Iceberg's and Hadoop's names for each method, with that of `object_store`.
    const METHODS: [(&str, &str); 10] = [
        ("none", ""),
        ("s3", "AES256"),
        ("AES256", "AES256"),
        ("SSE-S3", "AES256"),
        ("kms", "aws:kms"),
        ("SSE-KMS", "aws:kms"),
        ("dsse-kms", "aws:kms:dsse"),
        ("aws:kms", "aws:kms"),
        ("custom", "sse-c"),
        ("SSE-C", "sse-c"),
    ];
    let method = take(given, ENCRYPTION, choice(&METHODS))?.unwrap_or_default();
    if !method.is_empty() {
        settings.set("AWS_SERVER_SIDE_ENCRYPTION", method);
    }
    match (given.remove(ENCRYPTION_KEY), method) {
        (Some(key), "sse-c") => drop(given.insert("AWS_SSE_CUSTOMER_KEY_BASE64", key)),
        (Some(key), "aws:kms" | "aws:kms:dsse") => drop(given.insert("AWS_SSE_KMS_KEY_ID", key)),
        (Some(key), _) => notice_ignored(&key.key, "The method of encryption takes no key"),
        (None, _) => {}
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the warehouse and these variables, for a block with the lines `key value`.
    fn settings_of(warehouse: &str, lines: &str, variables: &str) -> Result<String> {
        let mut block = Block::new("sink");
        block.set(WAREHOUSE_KEY, warehouse);
        for (key, value) in lines.lines().filter_map(|line| line.trim().split_once(' ')) {
            block.set(key.replace('~', "catalog.properties."), value);
        }
        let (warehouse, settings) = take_store(&mut block)?;
        assert!(block.settings.is_empty());
        let values = variables.split_whitespace().map(|name| settings.get(name).unwrap_or("-".into()));
        Ok(Vec::from_iter([warehouse].into_iter().chain(values).chain(settings.hadoop().keys().cloned())).join(" "))
    }

    #[test]
    fn each_programs_keys_become_the_same_variables() {
        const S3: &str = "AWS_ENDPOINT_URL_S3 AWS_VIRTUAL_HOSTED_STYLE_REQUEST AWS_ACCESS_KEY_ID";
        for (warehouse, lines, variables, expected) in [
            ("s3://b", "~s3.endpoint http://minio:9000/\n~s3.access-key a", S3, "s3://b http://minio:9000 false a"),
            ("s3://b", "~s3.endpoint s.example\n~s3.access-key-id a", S3, "s3://b https://b.s.example true a"),
            (
                "s3a://b",
                "hadoop.conf.fs.s3a.endpoint s.example\n~hadoop.fs.s3a.path.style.access true\n\
                 ~s3a.connection.ssl.enabled false\n~fs.s3a.bucket.b.access.key own\n~s3.access-key any\n\
                 ~s3.bucket.c.access.key other",
                S3,
                "s3a://b http://s.example false own",
            ),
            (
                "s3://b",
                "flink-conf.s3.endpoint 127.0.0.1:1\nflink-conf.s3.access-key f",
                S3,
                "s3://b https://127.0.0.1:1 false f",
            ),
            (
                "s3://b",
                "flink-conf.s3.access-key f\n~s3.access-key a",
                "AWS_ACCESS_KEY_ID AWS_SESSION_TOKEN",
                "s3://b a -",
            ),
            ("s3://b", "~s3.endpoint s3.cn-north-1.amazonaws.com.cn", "AWS_REGION", "s3://b cn-north-1"),
            ("s3://b", "~s3.endpoint s3-eu-west-1.example\n~client.region r", "AWS_REGION", "s3://b r"),
            (
                "s3://b",
                "~s3.sse.type kms\n~s3.sse.key k",
                "AWS_SERVER_SIDE_ENCRYPTION AWS_SSE_KMS_KEY_ID",
                "s3://b aws:kms k",
            ),
            (
                "oss://b",
                "~fs.oss.endpoint o.example\n~fs.oss.accesskeyid a",
                "OSS_ENDPOINT OSS_ACCESS_KEY_ID",
                "oss://b https://o.example a",
            ),
            (
                "abfss://c@me.dfs.core.windows.net",
                "~fs.azure.account.key.you.dfs.core.windows.net y\n~fs.azure.account.key.me.blob.core.windows.net m",
                "AZURE_STORAGE_ACCOUNT_KEY",
                "abfss://c@me.dfs.core.windows.net m",
            ),
            (
                "/lake",
                "hadoop.conf.fs.defaultFS hdfs://nn/\n~dfs.replication 1",
                "",
                "hdfs://nn/lake dfs.replication fs.defaultFS",
            ),
            ("/lake", "~hadoop-conf-dir /etc/hadoop", "HADOOP_CONF_DIR", "hdfs:///lake /etc/hadoop"),
            ("s3://b", "~s3.signer-type S3SignerType\n~fs.s3a.ssl.channel.mode openssl", "", "s3://b"),
            ("oss://b", "~fs.oss.signer.version 1", "", "oss://b"),
            ("/lake", "~s3.acl private\n~dfs.replication 1", "", "/lake"),
        ] {
            assert_eq!(settings_of(warehouse, lines, variables).unwrap(), expected);
        }
    }

    #[test]
    fn a_wrong_key_is_named_and_its_value_is_not() {
        for (warehouse, line, expected) in [
            ("s3://b", "~s3.secret-ky sesame", "did you mean `s3.secret-key`?"),
            ("s3://b", "~s3.endpoint http://me:sesame@host", "without credentials"),
            ("s3://b", "~s3.session-token sesame\u{e9}", "not ASCII"),
            ("s3://b", "~s3.proxy.password sesame", "set HTTPS_PROXY"),
            ("lake", "~hadoop-conf-dir /etc/hadoop", "hdfs://namenode/path"),
        ] {
            let error = settings_of(warehouse, line, "").unwrap_err();
            let message = format!("{error}; {}", error.remedy().unwrap());
            assert!(message.contains(expected) && !message.contains("sesame"), "{message}");
        }
    }
}
