//! The `ssl.*` keys, with the modes that Postgres and MySQL have in common.

mod certificates;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, InconsistentKeys, RootCertStore, SupportedProtocolVersion};

use self::certificates::Verifier;
pub use self::certificates::{channel_binding_hash, handshake_help};
use crate::error::{Error, Result};
use crate::settings::{Block, KeySet};

pub const TLS_KEYS: KeySet = KeySet(include_str!("keys.txt"));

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
    /// `implied` is the mode for a block without `ssl.mode`. If it is `None`, the default in `keys` applies.
    pub fn parse(block: &mut Block, keys: KeySet, implied: Option<TlsMode>) -> Result<Self> {
        let mode = block.optional("ssl.mode", parse_mode)?;
        let default = implied.map_or_else(|| parse_mode(keys.default_of("ssl.mode")), Ok).map_err(Error::internal)?;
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
            Some(CaSource::File(path)) => read_pem(path)?,
            _ if self.mode >= TlsMode::VerifyCa => rustls_native_certs::load_native_certs().certs,
            _ => Vec::new(),
        };
        found.retain(|certificate| RootCertStore::empty().add(certificate.clone()).is_ok());
        Ok(found)
    }

    pub fn client_config(&self) -> Result<ClientConfig> {
        self.client_config_with(rustls::DEFAULT_VERSIONS, &[])
    }

    /// `revocation_lists` are the paths of PEM files, or of folders of them.
    pub fn client_config_with(
        &self,
        versions: &[&'static SupportedProtocolVersion],
        revocation_lists: &[&str],
    ) -> Result<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.load_ca_certificates()?);
        let mut revoked = Vec::new();
        for path in revocation_lists.iter().filter(|_| self.mode >= TlsMode::VerifyCa) {
            revoked.extend(read_pem::<CertificateRevocationListDer<'static>>(Path::new(path))?);
        }
        let provider = Arc::new(aws_lc_rs::default_provider());
        let verifier = Arc::new(Verifier::new(self.mode, roots, revoked, &provider)?);
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(versions)
            .map_err(|_| Error::usage("no version of TLS is allowed").help("correct the oldest or the newest one"))?
            .dangerous()
            .with_custom_certificate_verifier(verifier);
        let Some((certificate, key)) = &self.client_identity else { return Ok(builder.with_no_client_auth()) };
        let unusable_key = |cause: &dyn std::fmt::Display| {
            unreadable_pem_error(key, cause)
                .help("name a readable file in PEM format; `openssl pkey` removes a key's encryption")
        };
        let private_key = PrivateKeyDer::from_pem_file(key).map_err(|error| unusable_key(&error))?;
        let signer = provider.key_provider.load_private_key(private_key).map_err(|error| unusable_key(&error))?;
        let identity = CertifiedKey::new(read_pem(certificate)?, signer);
        // Other errors only mean that rustls cannot parse the certificate, such as one of version 1. The server may.
        if let Err(error @ rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch)) = identity.keys_match() {
            return Err(unreadable_pem_error(key, error).help("name the key that belongs to the client certificate"));
        }
        Ok(builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))))
    }
}

pub fn parse_mode(text: &str) -> Result<TlsMode, String> {
    match text.to_ascii_lowercase().replace('_', "-").as_str() {
        "disable" | "disabled" => Ok(TlsMode::Disable),
        "allow" | "prefer" | "preferred" => Ok(TlsMode::Prefer),
        "require" | "required" => Ok(TlsMode::Require),
        "verify-ca" => Ok(TlsMode::VerifyCa),
        "verify-full" | "verify-identity" => Ok(TlsMode::VerifyFull),
        _ => Err(format!("`{text}` is not one of disable, prefer, require, verify-ca and verify-full")),
    }
}

/// Reads the objects of one kind from a PEM file, or from all files in a folder. Fails if there is none.
fn read_pem<T: PemObject>(path: &Path) -> Result<Vec<T>> {
    let read = |file: &Path| T::pem_file_iter(file).and_then(|objects| objects.collect::<Result<Vec<T>, _>>());
    let found = match std::fs::read_dir(path) {
        Ok(entries) => entries.flatten().flat_map(|entry| read(&entry.path()).unwrap_or_default()).collect(),
        Err(_) => read(path).map_err(|error| unreadable_pem_error(path, error))?,
    };
    if found.is_empty() { Err(unreadable_pem_error(path, "it holds nothing of the right kind")) } else { Ok(found) }
}

fn unreadable_pem_error(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::setup(format!("cannot use {}: {cause}", path.display())).help("name a readable file in PEM format")
}
