//! Alibaba Cloud's Object Storage Service.
//!
//! The requests and responses of OSS have the form of S3's, so `object_store`'s S3 client makes them. Two things differ.
//! OSS creates a file conditionally with `x-oss-forbid-overwrite` instead of `If-None-Match`, and it has a signature of
//! its own. [`OssService`] changes both in each request.

use std::fmt::Write;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use chrono::{DateTime, Utc};
use hmac::{Hmac, KeyInit, Mac};
use object_store::aws::AmazonS3Builder;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use object_store::{ClientOptions, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use sha2::Sha256;
use url::{Host, Url, form_urlencoded};

use super::{StoreSettings, digest};
use crate::error::{Error, Result};
use crate::settings::Secret;

const ALGORITHM: &str = "OSS4-HMAC-SHA256";
const UNSIGNED_PAYLOAD: &str = "UNSIGNED-PAYLOAD";
const ESCAPED_IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_QUERY.remove(b'/');

type BoxedError = Box<dyn std::error::Error + Send + Sync>;

pub(super) fn oss_builder(url: &Url, settings: &StoreSettings) -> Result<AmazonS3Builder> {
    let variable = |name: &str| settings.get(name).filter(|value| !value.is_empty());
    let bucket = Bucket::locate(url.host_str().unwrap_or_default(), variable("OSS_ENDPOINT"), variable("OSS_REGION"))?;
    let (Some(key_id), Some(secret)) = (variable("OSS_ACCESS_KEY_ID"), variable("OSS_ACCESS_KEY_SECRET")) else {
        return Err(Error::usage("an oss:// warehouse needs credentials")
            .help("set OSS_ACCESS_KEY_ID and OSS_ACCESS_KEY_SECRET, and OSS_SESSION_TOKEN for temporary ones"));
    };
    let builder = AmazonS3Builder::new()
        .with_bucket_name(&bucket.name)
        // With this, the client uses the endpoint as the bucket's URL.
        .with_virtual_hosted_style_request(true)
        .with_endpoint(bucket.url.as_str().trim_end_matches('/'))
        .with_allow_http(bucket.url.scheme() == "http")
        .with_skip_signature(true)
        // The body that deletes many files at once is not the same as in S3.
        .with_disable_bulk_delete(true);
    let signer = Signer { bucket, key_id, secret: Secret(secret), token: variable("OSS_SESSION_TOKEN").map(Secret) };
    Ok(builder.with_http_connector(OssConnector(Arc::new(signer))))
}

#[derive(Debug)]
struct Bucket {
    name: String,
    url: Url,
    region: String,
}

impl Bucket {
    /// `host` is the host in the warehouse's URL: a bucket's name, which may be followed by a dot and an endpoint.
    fn locate(host: &str, endpoint: Option<String>, region: Option<String>) -> Result<Self> {
        let unknown = |what: &str| {
            Error::usage(format!("cannot tell the {what} of oss://{host}")).help(
                "write oss://BUCKET/PATH, and set OSS_ENDPOINT to a host such as oss-cn-hangzhou.aliyuncs.com; \
                 if its name has no region, also set OSS_REGION",
            )
        };
        let (name, endpoint) = host.split_once('.').map_or((host, endpoint), |(name, rest)| (name, Some(rest.into())));
        let region = region.map(|region| region.trim_start_matches("oss-").to_owned());
        let endpoint = endpoint.or_else(|| region.as_ref().map(|region| format!("oss-{region}.aliyuncs.com")));
        let endpoint = endpoint.map(|text| if text.contains("://") { text } else { format!("https://{text}") });
        let url =
            endpoint.and_then(|text| Url::parse(&text).ok()).filter(|url| ["http", "https"].contains(&url.scheme()));
        let mut url = url.filter(|url| url.username().is_empty()).ok_or_else(|| unknown("endpoint"))?;
        let region = region.or_else(|| region_of(url.host_str()?)).ok_or_else(|| unknown("region"))?;
        // Like Alibaba's clients, this puts the bucket into the path only if it cannot be put into the host name.
        match url.host() {
            Some(Host::Domain(domain)) => {
                let host = format!("{name}.{domain}");
                url.set_host(Some(&host)).map_err(|_| unknown("bucket"))?;
                url.set_path("/");
            }
            _ => url.set_path(&format!("/{name}/")),
        }
        if name.is_empty() { Err(unknown("bucket")) } else { Ok(Self { name: name.to_owned(), url, region }) }
    }
}

/// The region in an endpoint such as `oss-cn-hangzhou-internal.aliyuncs.com` or `cn-hangzhou.oss.aliyuncs.com`.
fn region_of(endpoint: &str) -> Option<String> {
    let name = endpoint.strip_suffix(".aliyuncs.com")?;
    let region = name.strip_suffix(".oss").or_else(|| name.strip_prefix("oss-"))?.trim_end_matches("-internal");
    (!region.starts_with("accelerate")).then(|| region.to_owned())
}

/// Signs requests with version 4 of the signature of OSS.
#[derive(Debug)]
struct Signer {
    bucket: Bucket,
    key_id: String,
    secret: Secret,
    token: Option<Secret>,
}

impl Signer {
    fn sign(&self, request: &mut HttpRequest, now: DateTime<Utc>) -> Result<(), BoxedError> {
        // The S3 client writes a space in the query as `+`. The query is sent as it is signed, which is unambiguous.
        let query = canonical_query(request.uri().query().unwrap_or_default());
        let uri = request.uri().to_string();
        if let Some((before_query, _)) = uri.split_once('?') {
            *request.uri_mut() = format!("{before_query}?{query}").trim_end_matches('?').parse()?;
        }
        let (time, date) = (now.format("%Y%m%dT%H%M%SZ").to_string(), now.format("%Y%m%d").to_string());
        let headers = request.headers_mut();
        headers.insert("x-oss-date", time.parse()?);
        headers.insert("x-oss-content-sha256", HeaderValue::from_static(UNSIGNED_PAYLOAD));
        if let Some(token) = &self.token {
            headers.insert("x-oss-security-token", token.0.parse()?);
        }

        let scope = [date.as_str(), self.bucket.region.as_str(), "oss", "aliyun_v4_request"];
        let mut key = format!("aliyun_v4{}", self.secret.0).into_bytes();
        for part in scope {
            key = hmac(&key, part)?;
        }
        let (scope, hash) = (scope.join("/"), digest(&self.canonical_request(request, &query)?, 32));
        let mut authorization = format!("{ALGORITHM} Credential={}/{scope},Signature=", self.key_id);
        for byte in hmac(&key, &format!("{ALGORITHM}\n{time}\n{scope}\n{hash}"))? {
            write!(authorization, "{byte:02x}")?;
        }
        request.headers_mut().insert("authorization", authorization.parse()?);
        Ok(())
    }

    fn canonical_request(&self, request: &HttpRequest, query: &str) -> Result<String, BoxedError> {
        let key = request.uri().path().strip_prefix(self.bucket.url.path()).unwrap_or_default();
        let key = Vec::from_iter(percent_decode_str(key));
        let mut headers = Vec::new();
        for (name, value) in request.headers() {
            if name.as_str().starts_with("x-oss-") || ["content-type", "content-md5"].contains(&name.as_str()) {
                headers.push((name.as_str(), value.to_str()?.trim()));
            }
        }
        headers.sort_unstable();
        let headers = String::from_iter(headers.iter().map(|(name, value)| format!("{name}:{value}\n")));
        let (method, bucket, key) = (request.method(), &self.bucket.name, percent_encode(&key, ESCAPED_IN_PATH));
        Ok(format!("{method}\n/{bucket}/{key}\n{query}\n{headers}\n\n{UNSIGNED_PAYLOAD}"))
    }
}

fn canonical_query(query: &str) -> String {
    let escape = |text: &str| percent_encode(text.as_bytes(), ESCAPED_IN_QUERY).to_string();
    let mut pairs =
        Vec::from_iter(form_urlencoded::parse(query.as_bytes()).map(|(name, value)| (escape(&name), escape(&value))));
    pairs.sort_unstable();
    let pairs = pairs.into_iter().map(|(name, value)| if value.is_empty() { name } else { format!("{name}={value}") });
    Vec::from_iter(pairs).join("&")
}

fn hmac(key: &[u8], text: &str) -> Result<Vec<u8>, BoxedError> {
    let mac = Hmac::<Sha256>::new_from_slice(key).map_err(|error| error.to_string())?;
    Ok(mac.chain_update(text).finalize().into_bytes().to_vec())
}

#[derive(Debug)]
struct OssConnector(Arc<Signer>);

impl HttpConnector for OssConnector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(OssService {
            client: ReqwestConnector::default().connect(options)?,
            signer: self.0.clone(),
        }))
    }
}

#[derive(Debug)]
struct OssService {
    client: HttpClient,
    signer: Arc<Signer>,
}

#[async_trait]
impl HttpService for OssService {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        // OSS then answers 409, which the S3 client takes to mean that the file exists.
        if request.method() == "PUT" && request.headers_mut().remove("if-none-match").is_some() {
            request.headers_mut().insert("x-oss-forbid-overwrite", HeaderValue::from_static("true"));
        }
        // By default, OSS answers with the whole file if a range goes past its end.
        if request.headers().contains_key("range") {
            request.headers_mut().insert("x-oss-range-behavior", HeaderValue::from_static("standard"));
        }
        let signed = self.signer.sign(&mut request, SystemTime::now().into());
        signed.map_err(|error| HttpError::new_boxed(HttpErrorKind::Unknown, error))?;
        let response = self.client.execute(request).await?;
        if !response.status().is_client_error() {
            return Ok(response);
        }
        let (parts, body) = response.into_parts();
        let summary = summarize_refusal(&String::from_utf8_lossy(&body.bytes().await?));
        Ok(HttpResponse::from_parts(parts, summary.into()))
    }
}

/// Keeps what explains a refusal. The rest of the response can repeat the request, with its session token.
fn summarize_refusal(xml: &str) -> String {
    let element = |name: &str| Some(xml.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    Vec::from_iter(["Code", "Message", "RequestId"].into_iter().filter_map(element)).join(": ")
}

#[cfg(test)]
mod tests {
    use object_store::client::HttpRequestBody;

    use super::*;

    fn locate(host: &str, endpoint: Option<&str>, region: Option<&str>) -> Option<String> {
        let bucket = Bucket::locate(host, endpoint.map(String::from), region.map(String::from)).ok()?;
        Some(format!("{} in {}", bucket.url, bucket.region))
    }

    #[test]
    fn a_bucket_is_found_from_an_endpoint_a_region_or_its_url() {
        let public = Some("https://b.oss-cn-hangzhou.aliyuncs.com/ in cn-hangzhou");
        for (host, endpoint, region, expected) in [
            ("b", Some("oss-cn-hangzhou.aliyuncs.com"), None, public),
            ("b", None, Some("oss-cn-hangzhou"), public),
            ("b.oss-cn-hangzhou.aliyuncs.com", Some("oss-us-west-1.aliyuncs.com"), None, public),
            (
                "b",
                Some("http://oss-us-west-1-internal.aliyuncs.com"),
                None,
                Some("http://b.oss-us-west-1-internal.aliyuncs.com/ in us-west-1"),
            ),
            ("b", Some("http://127.0.0.1:9"), Some("r"), Some("http://127.0.0.1:9/b/ in r")),
            ("b", Some("oss-accelerate.aliyuncs.com"), None, None),
            ("b", None, None, None),
            ("", None, Some("r"), None),
        ] {
            assert_eq!(locate(host, endpoint, region).as_deref(), expected, "{host} {endpoint:?}");
        }
    }

    /// The expected signature was made by Alibaba's client for Python, `alibabacloud-oss-v2` 1.4.2.
    #[test]
    fn a_signature_is_that_of_alibabas_client() {
        let bucket = Bucket::locate("b", None, Some("cn-hangzhou".into())).unwrap();
        let mut request = HttpRequest::new(HttpRequestBody::empty());
        *request.uri_mut() = format!("{}d%3D1/a%20b%2B%C3%A9*?uploads=&prefix=x+y%2F", bucket.url).parse().unwrap();
        request.headers_mut().insert("content-type", HeaderValue::from_static("text/plain"));
        let signer =
            Signer { bucket, key_id: "id".into(), secret: Secret("key".into()), token: Some(Secret("t".into())) };
        signer.sign(&mut request, DateTime::from_timestamp(1_700_000_000, 0).unwrap()).unwrap();
        assert_eq!(request.uri().query(), Some("prefix=x%20y%2F&uploads"));
        assert_eq!(
            request.headers()["authorization"],
            "OSS4-HMAC-SHA256 Credential=id/20231114/cn-hangzhou/oss/aliyun_v4_request,\
             Signature=29ff0e0314a737496c762f0a7c612701c882dd7a0e86fa3af17cb67450fbb8d6"
        );
    }
}
