//! The `ssl.*` keys, with the modes that Postgres and MySQL have in common.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use crate::error::{Error, Result};
use crate::settings::{Block, KeySet};

pub const TLS_KEYS: KeySet = KeySet(include_str!("tls_keys.txt"));

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TlsMode {
    Disable,
    /// Encrypts if the server supports TLS, and trusts any certificate.
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// Who must have signed the server's certificate.
#[derive(Clone, PartialEq)]
pub enum CaSource {
    System,
    File(PathBuf),
}

#[derive(Clone)]
pub struct Tls {
    pub mode: TlsMode,
    pub ca: Option<CaSource>,
    /// The paths of the client certificate and of its private key.
    pub client_identity: Option<(PathBuf, PathBuf)>,
}

impl Tls {
    pub fn parse(block: &mut Block, default: TlsMode) -> Result<Self> {
        let mode = block.optional("ssl.mode", |text| match text.to_ascii_lowercase().replace('_', "-").as_str() {
            "disable" | "disabled" => Ok(TlsMode::Disable),
            "allow" | "prefer" | "preferred" => Ok(TlsMode::Prefer),
            "require" | "required" => Ok(TlsMode::Require),
            "verify-ca" => Ok(TlsMode::VerifyCa),
            "verify-full" | "verify-identity" => Ok(TlsMode::VerifyFull),
            _ => Err(format!("`{text}` is not one of disable, prefer, require, verify-ca and verify-full")),
        })?;
        let ca =
            block.text("ssl.ca").map(|ca| if ca == "system" { CaSource::System } else { CaSource::File(ca.into()) });
        let client_identity = match block.text("ssl.cert") {
            Some(certificate) => Some((certificate.into(), block.required_text("ssl.key")?.into())),
            None => block.reject_key("ssl.key", "it needs `ssl.cert`").map(|()| None)?,
        };
        // The system's authorities sign certificates for anyone's host, so their signature proves nothing unless the
        // host name is checked too.
        let mode = match (&ca, mode) {
            (Some(CaSource::System), None | Some(TlsMode::VerifyFull)) => TlsMode::VerifyFull,
            (Some(CaSource::System), Some(_)) => {
                let cause =
                    "with the system's authorities, a mode below verify-full would accept any host's certificate";
                return Err(block.locate_error(Error::usage(cause).help(
                    "set sslmode=verify-full (`ssl.mode` in a pipeline file or for Pulsar), \
                     or name the file of the server's own authority in place of `system`",
                )));
            }
            (_, mode) => match mode.unwrap_or(default) {
                // A user who names an authority expects the certificate to be checked against it.
                TlsMode::Prefer | TlsMode::Require if ca.is_some() => TlsMode::VerifyCa,
                // Without a named authority the system's are used, so the host name must be checked too.
                TlsMode::VerifyCa if ca.is_none() => TlsMode::VerifyFull,
                mode => mode,
            },
        };
        Ok(Self { mode, ca, client_identity })
    }

    /// Loads the authorities' certificates, and skips any that cannot be used as a trust anchor.
    pub fn load_ca_certificates(&self) -> Result<Vec<CertificateDer<'static>>> {
        let mut found = match &self.ca {
            Some(CaSource::File(path)) => read_certificates(path)?,
            _ if self.mode >= TlsMode::VerifyCa => rustls_native_certs::load_native_certs().certs,
            _ => Vec::new(),
        };
        found.retain(|certificate| RootCertStore::empty().add(certificate.clone()).is_ok());
        Ok(found)
    }

    pub fn client_config(&self) -> Result<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.load_ca_certificates()?);
        let provider = Arc::new(aws_lc_rs::default_provider());
        let verifier = Verifier { mode: self.mode, roots, algorithms: provider.signature_verification_algorithms };
        let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let builder =
            builder.map_err(Error::internal)?.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        let Some((certificate, key)) = &self.client_identity else { return Ok(builder.with_no_client_auth()) };
        let private_key = PrivateKeyDer::from_pem_file(key).map_err(|error| unreadable_pem_error(key, error))?;
        builder
            .with_client_auth_cert(read_certificates(certificate)?, private_key)
            .map_err(|error| unreadable_pem_error(key, error))
    }
}

/// Whether traffic to this host is certain to stay on this machine. Any name other than `localhost` may resolve to a
/// remote address.
pub fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|address| address.to_canonical().is_loopback())
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_file_iter(path).and_then(Iterator::collect).map_err(|error| unreadable_pem_error(path, error))
}

fn unreadable_pem_error(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::setup(format!("cannot use {}: {cause}", path.display())).help("name a readable file in PEM format")
}

/// Checks as much of the server's certificate as the mode asks for.
#[derive(Debug)]
struct Verifier {
    mode: TlsMode,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.mode >= TlsMode::VerifyCa {
            let parsed = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, intermediates, now, self.algorithms.all)?;
            if self.mode == TlsMode::VerifyFull {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
