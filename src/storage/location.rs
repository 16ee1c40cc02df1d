//! Parses warehouse locations into a store and a path, and escapes names so that they are safe as path segments.

use std::path::{Component, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ObjectStore, RetryConfig};
use percent_encoding::percent_decode_str;
use url::Url;

use super::StoreSettings;
use super::aws::s3_builder;
use super::azure::azure_builder;
use super::hdfs::Hdfs;
use super::oss::oss_builder;
use crate::error::{Error, Result, cause_chain};

const LOCATION_HELP: &str = "a warehouse is a path, or a file://, s3://, gs://, abfss://, az://, oss:// or hdfs:// URL";

/// A local disk, an HDFS cluster or a bucket.
#[derive(Clone)]
pub(super) struct Store {
    pub objects: Arc<dyn ObjectStore>,
    /// What comes before the path in a URL.
    pub url_prefix: Arc<str>,
    pub kind: StoreKind,
}

#[derive(Clone)]
pub(super) enum StoreKind {
    Disk,
    Hdfs(Hdfs),
    Bucket,
}

impl Store {
    /// Returns the store that a warehouse location is in, and the location's path there.
    pub fn from_location(location: &str, settings: &StoreSettings) -> Result<(Self, Path)> {
        let display_name = location.trim_end_matches('/');
        if location.is_empty() {
            return Err(Error::usage("the warehouse location is empty").help(LOCATION_HELP));
        }
        // Hadoop also takes a URL with one slash, which has no host.
        if !location.contains("://") && !location.starts_with("file:") && !location.starts_with("hdfs:/") {
            return local_store(location.into(), display_name);
        }
        let url = Url::parse(location)
            .map_err(|error| Error::usage(format!("bad warehouse URL: {error}")).help(LOCATION_HELP))?;
        if url.password().is_some() {
            return Err(Error::usage("the warehouse URL holds a password")
                .help("pass credentials in the environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"));
        }
        // The stores ignore parameters, but the URL is logged and stored, and Azure's signatures are often pasted there.
        if url.query().is_some() {
            return Err(Error::usage("the warehouse URL has parameters").help(
                "remove the `?` and what follows it; a shared access signature goes into AZURE_STORAGE_SAS_TOKEN",
            ));
        }
        let unusable = |error: &dyn std::error::Error| {
            Error::usage(format!("cannot use the warehouse {display_name}: {}", cause_chain(error))).help(LOCATION_HELP)
        };
        let retry = RetryConfig { retry_timeout: Duration::from_secs(60), ..RetryConfig::default() };
        let mut kind = StoreKind::Bucket;
        let store = match url.scheme() {
            "file" => {
                let not_local =
                    || Error::usage(format!("{display_name} is not a local path")).help("write file:///path/to/lake");
                return local_store(url.to_file_path().map_err(|()| not_local())?, display_name);
            }
            "s3" | "s3a" => s3_builder(settings)?.with_url(location).with_retry(retry).build().map(into_shared_store),
            "gs" => settings
                .configure(
                    GoogleCloudStorageBuilder::new(),
                    &["SERVICE_ACCOUNT", "GOOGLE_"],
                    GoogleCloudStorageBuilder::with_config,
                )
                .with_url(location)
                .with_retry(retry)
                .build()
                .map(into_shared_store),
            "az" | "abfs" | "abfss" => azure_builder(&url, settings)?.with_retry(retry).build().map(into_shared_store),
            "oss" => oss_builder(&url, settings)?.with_retry(retry).build().map(into_shared_store),
            "hdfs" | "viewfs" => Hdfs::open(&url, settings).map(|hdfs| {
                kind = StoreKind::Hdfs(hdfs.clone());
                into_shared_store(hdfs)
            }),
            other => return Err(Error::usage(format!("{other}:// warehouses are not supported")).help(LOCATION_HELP)),
        };
        let path = Path::from_url_path(url.path()).map_err(|error| unusable(&error))?;
        let (objects, origin) = (store.map_err(|error| unusable(&error))?, &url[..url::Position::BeforePath]);
        Ok((Self { objects, url_prefix: origin.into(), kind }, path))
    }
}

/// The start of the `abfss://` URLs in a container of an `az://` warehouse.
pub(super) fn abfss_prefix(container: &str, settings: &StoreSettings) -> String {
    // An `az://` URL may name the account itself.
    if container.contains('@') {
        return format!("abfss://{container}");
    }
    // Only the emulator works without an account's name.
    let account = settings.get("AZURE_STORAGE_ACCOUNT_NAME").unwrap_or_else(|| "devstoreaccount1".into());
    // A national cloud has its own domain, which only the endpoint tells.
    let endpoint = settings.get("AZURE_STORAGE_ENDPOINT").or_else(|| settings.get("AZURE_ENDPOINT"));
    let endpoint = endpoint.and_then(|endpoint| Url::parse(&endpoint).ok());
    let domain = endpoint.as_ref().and_then(|endpoint| Some(endpoint.host_str()?.split_once(".blob.")?.1));
    format!("abfss://{container}@{account}.dfs.{}", domain.unwrap_or("core.windows.net"))
}

fn into_shared_store(store: impl ObjectStore) -> Arc<dyn ObjectStore> {
    Arc::new(store)
}

fn local_store(path: PathBuf, display_name: &str) -> Result<(Store, Path)> {
    let unusable = |error: &dyn std::error::Error| {
        Error::setup(format!("cannot use the warehouse {display_name}: {error}")).help("choose another folder")
    };
    // The store refuses `..`, which must be resolved through symbolic links and not as text.
    let mut resolved = PathBuf::new();
    for component in std::path::absolute(path).map_err(|error| unusable(&error))?.components() {
        if component == Component::ParentDir {
            resolved = resolved.canonicalize().unwrap_or(resolved);
            resolved.pop();
        } else {
            resolved.push(component);
        }
    }
    let path = Path::from_absolute_path(resolved).map_err(|error| unusable(&error))?;
    let objects = into_shared_store(LocalFileSystem::new().with_fsync(true));
    Ok((Store { objects, url_prefix: "file://".into(), kind: StoreKind::Disk }, path))
}

/// Percent-encodes the characters that would keep a name from being exactly one path segment.
pub fn escape_name(name: &str) -> String {
    let only_dots = name.chars().all(|c| c == '.');
    let mut escaped = String::with_capacity(name.len());
    for c in name.chars() {
        if only_dots || c.is_ascii_control() || matches!(c, '/' | '\\' | '%' | '#') {
            escaped.push_str(&format!("%{:02X}", u32::from(c)));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

pub fn unescape_name(segment: &str) -> String {
    percent_decode_str(segment).decode_utf8_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_programs_get_an_abfss_url_for_an_az_warehouse() {
        for (endpoint, domain) in [
            ("http://127.0.0.1:1", "core.windows.net"),
            ("https://shop.blob.core.usgovcloudapi.net", "core.usgovcloudapi.net"),
        ] {
            let mut settings = StoreSettings::default();
            settings.set("AZURE_STORAGE_ACCOUNT_NAME", "shop");
            settings.set("AZURE_STORAGE_ENDPOINT", endpoint);
            assert_eq!(abfss_prefix("lake", &settings), format!("abfss://lake@shop.dfs.{domain}"));
        }
    }

    #[test]
    fn a_url_with_a_signature_is_refused_and_not_repeated() {
        let error = Store::from_location("az://lake/a?sig=sesame", &StoreSettings::default()).err().unwrap();
        assert_eq!(error.to_string(), "the warehouse URL has parameters");
    }

    #[test]
    fn any_name_is_one_segment_and_round_trips() {
        assert_eq!(escape_name("order items é"), "order items é");
        for name in ["..", ".", "../../etc", "a/b", "100%2F", "line\nbreak", "x#1"] {
            let escaped = escape_name(name);
            assert_eq!(Path::parse(&escaped).unwrap().parts().count(), 1, "{name}");
            assert_eq!(unescape_name(&escaped), name);
        }
    }
}
