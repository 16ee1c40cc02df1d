//! Configures the client for Azure's Blob API, which also reaches the accounts of Data Lake Storage.

use object_store::azure::{AzureConfigKey as Key, MicrosoftAzureBuilder};
use url::Url;

use super::StoreSettings;
use crate::error::{Error, Result};

/// The domains of Azure's national clouds, which `object_store` does not know.
const NATIONAL_CLOUDS: [&str; 2] = ["core.chinacloudapi.cn", "core.usgovcloudapi.net"];

pub(super) fn azure_builder(url: &Url, settings: &StoreSettings) -> Result<MicrosoftAzureBuilder> {
    let (container, host) = (url.username(), url.host_str().unwrap_or_default());
    // The URL goes into the views' metadata, and other engines understand only this form.
    if url.scheme() != "az" && container.is_empty() {
        return Err(Error::usage(format!("the warehouse {url} does not name both a container and an account"))
            .help("write abfss://CONTAINER@ACCOUNT.dfs.core.windows.net/PATH"));
    }
    let variables = ["AZURE_", "IDENTITY_ENDPOINT"];
    let builder = settings.configure(MicrosoftAzureBuilder::new(), &variables, MicrosoftAzureBuilder::with_config);
    let endpoint = builder.get_config_value(&Key::Endpoint);
    // A user who configures an http:// endpoint has already chosen plain HTTP.
    let is_plain = endpoint.as_ref().is_some_and(|endpoint| endpoint.starts_with("http://"));
    let builder = if is_plain { builder.with_allow_http(true) } else { builder };
    Ok(match host.split_once(".dfs.").filter(|(_, domain)| NATIONAL_CLOUDS.contains(domain)) {
        Some((account, domain)) => builder
            .with_container_name(container)
            .with_account(account)
            .with_endpoint(endpoint.unwrap_or_else(|| format!("https://{account}.blob.{domain}"))),
        None => builder.with_url(url.as_str()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_account_in_a_national_cloud_gets_that_clouds_endpoint() {
        let url = Url::parse("abfss://lake@shop.dfs.core.chinacloudapi.cn/a").unwrap();
        let builder = azure_builder(&url, &StoreSettings::default()).unwrap();
        let found = [Key::ContainerName, Key::AccountName, Key::Endpoint].map(|key| builder.get_config_value(&key));
        assert_eq!(found.map(Option::unwrap), ["lake", "shop", "https://shop.blob.core.chinacloudapi.cn"]);
    }
}
