//! Hashes that are stored or shown.

use sha2::{Digest, Sha256};

/// In hex digits.
pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}
