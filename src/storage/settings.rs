//! The address and the credentials of a store. They come from environment variables, and a pipeline file can override
//! them.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;

/// Each list has variables that belong together or exclude each other. If the pipeline file gives one of a list, the
/// environment gives none of that list. Otherwise a session token in the environment would be sent with the file's key.
const RELATED_VARIABLES: [&[&str]; 6] = [
    &["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_TOKEN", "AWS_SKIP_SIGNATURE"],
    &["AWS_ENDPOINT_URL_S3", "AWS_VIRTUAL_HOSTED_STYLE_REQUEST"],
    &["OSS_ACCESS_KEY_ID", "OSS_ACCESS_KEY_SECRET", "OSS_SESSION_TOKEN"],
    &["AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"],
    &[
        "AZURE_STORAGE_ACCOUNT_KEY",
        "AZURE_STORAGE_ACCESS_KEY",
        "AZURE_STORAGE_MASTER_KEY",
        "AZURE_STORAGE_SAS_KEY",
        "AZURE_STORAGE_SAS_TOKEN",
        "AZURE_STORAGE_TOKEN",
        "AZURE_STORAGE_CLIENT_ID",
        "AZURE_CLIENT_ID",
        "AZURE_STORAGE_CLIENT_SECRET",
        "AZURE_CLIENT_SECRET",
        "AZURE_STORAGE_TENANT_ID",
        "AZURE_TENANT_ID",
        "AZURE_FEDERATED_TOKEN_FILE",
    ],
    &[
        "SERVICE_ACCOUNT",
        "GOOGLE_SERVICE_ACCOUNT",
        "GOOGLE_SERVICE_ACCOUNT_PATH",
        "GOOGLE_SERVICE_ACCOUNT_KEY",
        "GOOGLE_APPLICATION_CREDENTIALS",
        "GOOGLE_BEARER_TOKEN",
        "GOOGLE_SKIP_SIGNATURE",
    ],
];

/// The default is the environment alone. The type has no `Debug`, because its values are secrets.
#[derive(Clone, Default)]
pub struct StoreSettings {
    /// What the pipeline file gives, under the names of the environment variables that it stands for.
    variables: Arc<BTreeMap<String, String>>,
    hadoop: Arc<BTreeMap<String, String>>,
}

impl StoreSettings {
    pub fn set(&mut self, variable: &str, value: impl Into<String>) {
        Arc::make_mut(&mut self.variables).insert(variable.to_owned(), value.into());
    }

    pub fn set_hadoop(&mut self, key: &str, value: impl Into<String>) {
        Arc::make_mut(&mut self.hadoop).insert(key.to_owned(), value.into());
    }

    pub fn get(&self, variable: &str) -> Option<String> {
        let from_environment = || std::env::var(variable).ok().filter(|_| !self.overrides(variable));
        self.variables.get(variable).cloned().or_else(from_environment)
    }

    /// The pipeline file's keys for an HDFS client, such as `dfs.nameservices`.
    pub fn hadoop(&self) -> &BTreeMap<String, String> {
        &self.hadoop
    }

    /// All variables whose names start with `prefix`. Those of the pipeline file come last.
    pub fn with_prefix(&self, prefix: &str) -> Vec<(String, String)> {
        let environment = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .filter(|(name, _)| !self.overrides(name));
        let given = self.variables.iter().map(|(name, value)| (name.clone(), value.clone()));
        environment.chain(given).filter(|(name, _)| name.starts_with(prefix)).collect()
    }

    /// Passes variables to a builder of `object_store`, as its `from_env` does. Each of `names` is the name of a variable,
    /// or a prefix that ends in `_`.
    pub(super) fn configure<Builder, Key: FromStr>(
        &self,
        mut builder: Builder,
        names: &[&str],
        with_config: impl Fn(Builder, Key, String) -> Builder,
    ) -> Builder {
        for wanted in names {
            for (name, value) in self.with_prefix(wanted) {
                if (wanted.ends_with('_') || name == *wanted)
                    && let Ok(key) = name.to_ascii_lowercase().parse()
                {
                    builder = with_config(builder, key, value);
                }
            }
        }
        builder
    }

    /// Replaces the credentials in a store's reply. S3 repeats the key's id and the session token when it refuses them.
    pub(super) fn redact(&self, mut text: String) -> String {
        // A shorter value would also be found in ordinary words.
        const MIN_LENGTH: usize = 6;
        for (name, value) in ["AWS_", "OSS_", "AZURE_", "GOOGLE_"].iter().flat_map(|prefix| self.with_prefix(prefix)) {
            let is_secret =
                ["KEY", "SECRET", "TOKEN"].iter().any(|word| name.contains(word)) && !name.ends_with("FILE");
            if is_secret && value.len() >= MIN_LENGTH {
                text = text.replace(&value, "***");
            }
        }
        // This part of the reply has the signed request again, in hexadecimal.
        match (text.find("<CanonicalRequestBytes>"), text.rfind("</CanonicalRequestBytes>")) {
            (Some(start), end) => [&text[..start], &text[end.unwrap_or(text.len()).max(start)..]].concat(),
            _ => text,
        }
    }

    fn overrides(&self, variable: &str) -> bool {
        let is_given = |name: &&str| self.variables.contains_key(*name);
        is_given(&variable)
            || RELATED_VARIABLES.iter().any(|related| related.contains(&variable) && related.iter().any(is_given))
    }
}
