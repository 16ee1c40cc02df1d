//! Configures the S3 client. Without keys in the environment, the credentials come from AWS's own chain: the profile
//! (with roles, SSO and `credential_process`), a web identity, the container's role, and the instance's role.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use object_store::CredentialProvider;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential, AwsCredentialProvider};
use tokio::sync::Mutex;

use super::StoreSettings;
use crate::error::{Error, Result};

/// Credentials are renewed this long before they expire. Those that never expire are read again at this interval.
const RENEWAL_MARGIN: Duration = Duration::from_secs(5 * 60);
/// The shortest time between two requests for credentials, as long as the present ones are valid.
const MIN_RENEWAL_PAUSE: Duration = Duration::from_secs(10);
const FETCH_TIMEOUT: Duration = Duration::from_secs(60);
const DEFAULT_REGION: &str = "us-east-1";

pub(super) fn s3_builder(settings: &StoreSettings) -> Result<AmazonS3Builder> {
    let mut builder = settings.configure(AmazonS3Builder::new(), &["AWS_"], AmazonS3Builder::with_config);
    // AWS's credential chain does not support IMDSv1. If the user has enabled that, `object_store`'s own provider is
    // kept.
    let uses_chain = [Key::AccessKeyId, Key::SecretAccessKey].iter().all(|key| builder.get_config_value(key).is_none())
        && builder.get_config_value(&Key::ImdsV1Fallback).is_none_or(|allowed| allowed == "false");
    if uses_chain {
        let Profile { region, endpoint, credentials } = Profile::shared(&builder)?;
        if let (None, Some(endpoint)) = (builder.get_config_value(&Key::Endpoint), endpoint) {
            builder = builder.with_endpoint(endpoint);
        }
        // A pipeline file may give its store another region than the one that the profile was loaded with.
        let region = builder.get_config_value(&Key::Region).unwrap_or(region.clone());
        builder = builder.with_region(region).with_credentials(credentials.clone());
    }
    // A user who configures an http:// endpoint has already chosen plain HTTP.
    let endpoints = [Key::Endpoint, Key::S3Endpoint].map(|key| builder.get_config_value(&key));
    let is_plain = endpoints.iter().flatten().any(|endpoint| endpoint.starts_with("http://"));
    Ok(if is_plain { builder.with_allow_http(true) } else { builder })
}

/// The credentials and the region that S3 would get, for other services of AWS.
pub fn aws_identity(settings: &StoreSettings) -> Result<(AwsCredentialProvider, String)> {
    let builder = s3_builder(settings)?;
    let region = builder.get_config_value(&Key::Region).unwrap_or_else(|| DEFAULT_REGION.into());
    // Only a built client gives its credentials. It makes no request.
    let client = builder.with_bucket_name("unused").build().map_err(|error| {
        Error::usage(format!("cannot use AWS's settings: {error}")).help("correct the AWS_ variables")
    })?;
    Ok((client.credentials().clone(), region))
}

/// What AWS's environment variables and configuration files say.
struct Profile {
    region: String,
    endpoint: Option<String>,
    credentials: Arc<CachedCredentials>,
}

impl Profile {
    /// Loads the profile once for the process. That reads only local files, but the library's interface is
    /// asynchronous, so it runs on a runtime of its own.
    fn shared(builder: &AmazonS3Builder) -> Result<&'static Self> {
        static SHARED: OnceLock<Profile> = OnceLock::new();
        if let Some(profile) = SHARED.get() {
            return Ok(profile);
        }
        let [region, metadata_endpoint] =
            [Key::Region, Key::MetadataEndpoint].map(|key| builder.get_config_value(&key));
        let loading = std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.map_err(Error::internal)?.block_on(Self::load(region, metadata_endpoint))
        });
        let profile = loading.join().map_err(|_| Error::internal("AWS's configuration could not be loaded"))??;
        Ok(SHARED.get_or_init(|| profile))
    }

    async fn load(region: Option<String>, metadata_endpoint: Option<String>) -> Result<Self> {
        // AWS's own chain of regions would ask the instance metadata service, which takes seconds where there is none.
        let regions = RegionProviderChain::first_try(region.map(Region::new)).or_else(ProfileFileRegionProvider::new());
        let region = regions.region().await.unwrap_or(Region::new(DEFAULT_REGION));
        let config =
            aws_config::defaults(BehaviorVersion::latest()).region(region.clone()).no_credentials().load().await;
        let mut chain = DefaultCredentialsChain::builder().region(region.clone());
        if let Some(endpoint) = metadata_endpoint {
            let client = aws_config::imds::Client::builder().endpoint(endpoint).map_err(|error| {
                Error::usage(format!("AWS_METADATA_ENDPOINT is not a URL: {error}")).help("correct or unset it")
            })?;
            chain = chain.imds_client(client.build());
        }
        let credentials = Arc::new(CachedCredentials { chain: chain.build().await, current: Mutex::default() });
        Ok(Self { region: region.to_string(), endpoint: config.endpoint_url().map(String::from), credentials })
    }
}

/// Caches the credentials. `object_store` asks for them before every request, and AWS's chain would fetch them each
/// time.
#[derive(Debug)]
struct CachedCredentials {
    chain: DefaultCredentialsChain,
    current: Mutex<Option<FetchedCredential>>,
}

#[derive(Debug)]
struct FetchedCredential {
    credential: Arc<AwsCredential>,
    expires_at: Option<SystemTime>,
    renew_at: SystemTime,
}

#[async_trait]
impl CredentialProvider for CachedCredentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut current = self.current.lock().await;
        let now = SystemTime::now();
        let valid = current.as_mut().filter(|fetched| fetched.expires_at.is_none_or(|expiry| now < expiry));
        if let Some(fetched) = valid.as_ref().filter(|fetched| now < fetched.renew_at) {
            return Ok(fetched.credential.clone());
        }
        let fetched = tokio::time::timeout(FETCH_TIMEOUT, self.chain.provide_credentials()).await;
        let found = match (fetched.unwrap_or(Err(CredentialsError::provider_timed_out(FETCH_TIMEOUT))), valid) {
            (Ok(found), _) => found,
            // A failed renewal does no harm while the present credentials last.
            (Err(_), Some(fetched)) => {
                fetched.renew_at = SystemTime::now() + MIN_RENEWAL_PAUSE;
                return Ok(fetched.credential.clone());
            }
            (Err(error), None) => return Err(object_store::Error::Generic { store: "S3", source: error.into() }),
        };
        let credential = Arc::new(AwsCredential {
            key_id: found.access_key_id().to_owned(),
            secret_key: found.secret_access_key().to_owned(),
            token: found.session_token().map(String::from),
        });
        let expires_at = found.expiry();
        let due = expires_at.and_then(|expiry| expiry.checked_sub(RENEWAL_MARGIN)).unwrap_or(now + RENEWAL_MARGIN);
        let renew_at = due.max(now + MIN_RENEWAL_PAUSE);
        *current = Some(FetchedCredential { credential: credential.clone(), expires_at, renew_at });
        Ok(credential)
    }
}
