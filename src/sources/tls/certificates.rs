//! Checks a server's certificate, and derives from it the value that binds a login to a TLS connection.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
    verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};
use sha2::{Digest, Sha256, Sha384, Sha512};
use x509_cert::Certificate;
use x509_cert::der::oid::db::rfc5912;
use x509_cert::der::{Decode, Encode};
use x509_cert::spki::SubjectPublicKeyInfoOwned;

use super::TlsMode;
use crate::error::{Error, Result};

/// Checks as much of the server's certificate as the mode asks for.
#[derive(Debug)]
pub struct Verifier {
    mode: TlsMode,
    roots: RootCertStore,
    /// Set if there are lists of revoked certificates.
    revocation_check: Option<Arc<WebPkiServerVerifier>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub fn new(
        mode: TlsMode,
        roots: RootCertStore,
        revoked: Vec<CertificateRevocationListDer<'static>>,
        provider: &Arc<CryptoProvider>,
    ) -> Result<Self> {
        let revocation_check = (!revoked.is_empty()).then(|| {
            let builder = WebPkiServerVerifier::builder_with_provider(Arc::new(roots.clone()), provider.clone());
            builder.with_crls(revoked).enforce_revocation_expiration().build().map_err(|error| {
                Error::setup(format!("cannot use the list of revoked certificates: {error}"))
                    .help("check sslcrl and sslrootcert; the list must be of version 2")
            })
        });
        let algorithms = provider.signature_verification_algorithms;
        Ok(Self { mode, roots, revocation_check: revocation_check.transpose()?, algorithms })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.mode < TlsMode::VerifyCa {
            return Ok(ServerCertVerified::assertion());
        }
        let parsed = ParsedCertificate::try_from(certificate)?;
        verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, intermediates, now, self.algorithms.all)?;
        if self.mode == TlsMode::VerifyFull {
            verify_server_name(&parsed, name)?;
        }
        let Some(check) = &self.revocation_check else { return Ok(ServerCertVerified::assertion()) };
        match check.verify_server_cert(certificate, intermediates, name, ocsp_response, now) {
            // The revocation check also verifies the host name, but only after it has found that no certificate is
            // revoked. A wrong name can be ignored here, because the name was checked above if the mode requires it.
            Err(rustls::Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) => Ok(ServerCertVerified::assertion()),
            outcome => outcome,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let Some(key) = key_if_unsupported(certificate) else {
            return verify_tls12_signature(message, certificate, signature, &self.algorithms);
        };
        let of_scheme = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signature.scheme);
        let is_valid = of_scheme.flat_map(|(_, algorithms)| algorithms.iter()).any(|algorithm| {
            algorithm.verify_signature(key.subject_public_key.raw_bytes(), message, signature.signature()).is_ok()
        });
        if is_valid { Ok(HandshakeSignatureValid::assertion()) } else { Err(CertificateError::BadSignature.into()) }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        match key_if_unsupported(certificate).and_then(|key| key.to_der().ok()) {
            Some(key) => {
                let key = SubjectPublicKeyInfoDer::from(key);
                verify_tls13_signature_with_raw_key(message, &key, signature, &self.algorithms)
            }
            None => verify_tls13_signature(message, certificate, signature, &self.algorithms),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Returns the public key of a certificate that rustls cannot parse, such as one of version 1. A mode that accepts any
/// certificate still checks the handshake's signature with this key.
fn key_if_unsupported(certificate: &CertificateDer<'_>) -> Option<SubjectPublicKeyInfoOwned> {
    ParsedCertificate::try_from(certificate).err()?;
    Some(Certificate::from_der(certificate).ok()?.tbs_certificate.subject_public_key_info)
}

/// Returns the value `tls-server-end-point` of RFC 5929, if the certificate's signature algorithm names a hash.
pub fn channel_binding_hash(certificate: &CertificateDer<'_>) -> Option<Vec<u8>> {
    let bytes: &[u8] = certificate;
    let algorithm = Certificate::from_der(bytes).ok()?.signature_algorithm.oid;
    let with_sha256 = [
        rfc5912::MD_5_WITH_RSA_ENCRYPTION,
        rfc5912::SHA_1_WITH_RSA_ENCRYPTION,
        rfc5912::SHA_256_WITH_RSA_ENCRYPTION,
        rfc5912::ECDSA_WITH_SHA_256,
    ];
    if with_sha256.contains(&algorithm) {
        Some(Sha256::digest(bytes).to_vec())
    } else if [rfc5912::SHA_384_WITH_RSA_ENCRYPTION, rfc5912::ECDSA_WITH_SHA_384].contains(&algorithm) {
        Some(Sha384::digest(bytes).to_vec())
    } else if [rfc5912::SHA_512_WITH_RSA_ENCRYPTION, rfc5912::ECDSA_WITH_SHA_512].contains(&algorithm) {
        Some(Sha512::digest(bytes).to_vec())
    } else {
        None
    }
}

/// The remedy for a failed handshake. It is `usual`, unless `cause` shows that the certificate itself must be replaced.
pub fn handshake_help(cause: &str, usual: &'static str) -> &'static str {
    match cause.contains("UnsupportedCertVersion") {
        true => "the server's certificate is of version 1; sign it again with the extension subjectAltName=DNS:<host>",
        false => usual,
    }
}
