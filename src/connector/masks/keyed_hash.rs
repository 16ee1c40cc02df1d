//! The hash that hides a value.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::changelog::hex;
use crate::error::{Error, Result};
use crate::settings::Secret;

/// What the function `HASH` computes: HMAC-SHA256, in hexadecimal digits.
pub struct KeyedHash(Hmac<Sha256>);

impl KeyedHash {
    pub fn new(key: &Secret) -> Result<Self> {
        Hmac::new_from_slice(key.0.as_bytes()).map(Self).map_err(Error::internal)
    }

    pub fn hex_digest(&self, bytes: &[u8]) -> String {
        hex(&self.0.clone().chain_update(bytes).finalize().into_bytes())
    }
}
