//! Where a warehouse is, in a form that another machine can compare.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Folder, StoreSettings};

/// For each URL scheme, the environment variables that select an endpoint or account other than the default.
const ENDPOINT_VARIABLES: [(&str, &[&str]); 5] = [
    ("s3", &["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"]),
    ("az", &["AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT", "AZURE_STORAGE_ACCOUNT_NAME"]),
    ("abfs", &["AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"]),
    ("gs", &["GOOGLE_BASE_URL"]),
    ("oss", &["OSS_ENDPOINT", "OSS_REGION"]),
];

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CanonicalLocation {
    /// An absolute path without symbolic links, or the URL of a folder in an object store.
    pub location: String,
    /// The machine that the path is on, or the store that the URL is in.
    pub host: String,
}

impl CanonicalLocation {
    /// The location of a folder on this machine, which need not exist.
    pub(super) fn on_disk(path: &Path) -> Self {
        Self { location: resolve_symlinks(path).display().to_string(), host: hostname() }
    }

    /// The location of a folder in HDFS or an object store. `origin` is the URL without its path.
    pub(super) fn in_store(url: &str, origin: &str, settings: &StoreSettings) -> Self {
        let (scheme, authority) = origin.split_once(':').unwrap_or_default();
        let scheme = match scheme {
            "s3a" => "s3",
            "abfss" => "abfs",
            scheme => scheme,
        };
        let variables = ENDPOINT_VARIABLES.iter().filter(|(prefix, _)| *prefix == scheme).flat_map(|(_, names)| *names);
        let configured = variables.into_iter().find_map(|name| settings.get(name));
        let endpoint = match (scheme, authority.split_once('.')) {
            ("hdfs" | "viewfs", _) if authority.trim_matches('/').is_empty() => "the default file system",
            ("hdfs" | "viewfs", _) => authority,
            ("oss", Some((_bucket, endpoint))) => endpoint,
            ("abfs", _) => configured.as_deref().unwrap_or(authority),
            _ => configured.as_deref().unwrap_or_default(),
        };
        // An endpoint's URL may hold credentials.
        let endpoint = endpoint.rsplit(['@', '/']).find(|part| !part.is_empty()).unwrap_or("the cloud");
        Self { location: url.to_owned(), host: format!("{endpoint} ({scheme})") }
    }

    /// Opens the folder if it is a path on this machine, or is in the same store as the `given` warehouse. Otherwise
    /// this returns `None`, so that a stored location never makes the process contact a store that the user has not
    /// named.
    pub fn open_if_same_host(&self, given: &Folder) -> Option<Folder> {
        let is_local = !self.location.contains("://");
        let host = if is_local { hostname() } else { given.canonical_location().host };
        let folder = (self.host == host).then(|| Folder::open_with(&self.location, &given.settings).ok())??;
        // The stored host need not be the one that the stored URL leads to. Opening has not contacted it.
        (folder.canonical_location().host == host).then_some(folder)
    }

    /// Returns a digest of the location and a digest of the host, each of eight hexadecimal digits.
    pub fn digests(&self) -> [String; 2] {
        [&self.location, &self.host].map(|text| digest(text, 4))
    }
}

impl Display for CanonicalLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.location, self.host)
    }
}

/// The first `bytes` of the text's SHA-256, in hexadecimal.
pub fn digest(text: &str, bytes: usize) -> String {
    Sha256::digest(text).iter().take(bytes).map(|byte| format!("{byte:02x}")).collect()
}

fn hostname() -> String {
    whoami::hostname().unwrap_or_else(|_| "localhost".into())
}

/// Resolves the symbolic links in the part of the path that exists.
fn resolve_symlinks(path: &Path) -> PathBuf {
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Ok(resolved), ..) => resolved,
        (Err(_), Some(parent), Some(name)) => resolve_symlinks(parent).join(name),
        _ => path.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_stored_location_is_opened_only_in_the_store_that_the_user_has_named() {
        let given = Folder::open("hdfs://127.0.0.1:1/lake").unwrap();
        let host = given.canonical_location().host;
        assert_eq!(host, "127.0.0.1:1 (hdfs)");
        for (location, is_opened) in [("hdfs://127.0.0.1:1/original", true), ("hdfs://127.0.0.1:2/lake", false)] {
            let stored = CanonicalLocation { location: location.into(), host: host.clone() };
            assert_eq!(stored.open_if_same_host(&given).is_some(), is_opened, "{location}");
        }
    }
}
