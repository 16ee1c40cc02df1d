//! Makes the tokens of Amazon MSK's IAM login. A token is a presigned URL in Base64, and making it takes no request.

use std::fmt::Display;
use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SignatureLocation, SigningParams, SigningSettings, sign};
use aws_sigv4::sign::v4;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use object_store::aws::AwsCredential;
use url::Url;

use crate::error::{Error, Result, cause_chain};
use crate::settings::Secret;
use crate::storage::{StoreSettings, aws_identity};

/// The longest lifetime that MSK accepts.
const LIFETIME: Duration = Duration::from_secs(900);

/// Makes a token for these brokers. The credentials are found as they are for S3.
pub async fn create_token(servers: &str) -> Result<Secret> {
    let (provider, default_region) = aws_identity(&StoreSettings::default())?;
    let credential = provider.get_credential().await.map_err(|error| {
        Error::unreachable(format!("cannot use AWS's credentials: {}", cause_chain(&error)))
            .help("set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give this machine a role")
    })?;
    let url = presign(&credential, region_of(servers).unwrap_or(&default_region), SystemTime::now())?;
    Ok(Secret(BASE64_URL_SAFE_NO_PAD.encode(url.as_str())))
}

/// Finds the region in a broker's name, such as `b-1.shop.abc.c2.kafka.eu-west-1.amazonaws.com`.
fn region_of(servers: &str) -> Option<&str> {
    servers.split(',').find_map(|server| server.split_once(".amazonaws.com")?.0.rsplit('.').next())
}

fn presign(credential: &AwsCredential, region: &str, time: SystemTime) -> Result<Url> {
    let failure = |cause: &dyn Display| {
        Error::setup(format!("cannot sign a token for MSK in the region `{region}`: {cause}"))
            .help("correct AWS_REGION, or the brokers' addresses")
    };
    let address = format!("https://kafka.{region}.amazonaws.com/?Action=kafka-cluster%3AConnect");
    let mut url = Url::parse(&address).map_err(|error| failure(&error))?;
    let identity =
        Credentials::new(&credential.key_id, &credential.secret_key, credential.token.clone(), None, "inlet").into();
    let mut settings = SigningSettings::default();
    settings.signature_location = SignatureLocation::QueryParams;
    settings.expires_in = Some(LIFETIME);
    let builder = v4::SigningParams::builder().identity(&identity).region(region).name("kafka-cluster");
    let parameters: SigningParams<'_> =
        builder.time(time).settings(settings).build().map_err(|error| failure(&error))?.into();
    let request = SignableRequest::new("GET", address.as_str(), std::iter::empty(), SignableBody::empty())
        .map_err(|error| failure(&error))?;
    let (signed, _) = sign(request, &parameters).map_err(|error| failure(&error))?.into_parts();
    // AWS's own signers add the user agent after they have signed.
    url.query_pairs_mut()
        .extend_pairs(signed.params())
        .append_pair("User-Agent", concat!("inlet/", env!("CARGO_PKG_VERSION")));
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_has_the_signature_that_botocore_computes() {
        let credential = AwsCredential {
            key_id: "AKIDEXAMPLE".into(),
            secret_key: "secret".into(),
            token: Some("se+ss/ion=".into()),
        };
        let region = region_of("b-1.shop.abc.c2.kafka.eu-west-1.amazonaws.com:9098").unwrap();
        let url = presign(&credential, region, SystemTime::UNIX_EPOCH + Duration::from_secs(1_714_564_800)).unwrap();
        for parameter in [
            "X-Amz-Date=20240501T120000Z",
            "X-Amz-Security-Token=se%2Bss%2Fion%3D",
            "X-Amz-Signature=6547d576007d72e718421180ac22c7aaaa60d1900f8f9dce3200c866248e08f6",
        ] {
            assert!(url.as_str().contains(parameter), "{url}");
        }
        assert_eq!(region_of("kafka.internal:9098"), None);
    }
}
