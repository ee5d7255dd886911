//! Plugins in OCI registries, in the CNCF layout for WebAssembly.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use chrono::{SecondsFormat, Utc};
use futures_util::StreamExt;
use oci_client::client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError as OciError, OciErrorCode};
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
};
use oci_client::{Client, Reference, RegistryOperation};
use serde_json::{Value as Json, json};

use super::lock::is_digest;
use super::login::Login;
use crate::config::Environment;
use crate::error::{Error, Result, with_causes};
use crate::handlers::client::{self, Cause};
use crate::handlers::failure;
use crate::handlers::wasm::loader::{CompiledPlugin, MAX_FILE_BYTES};
use crate::model::sha256;

const CONFIG_TYPE: &str = "application/vnd.wasm.config.v0+json";
const LAYER_TYPE: &str = "application/wasm";
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// `oci://HOST/NAME:TAG`, or `oci://HOST/NAME@sha256:…`.
#[derive(Debug, Clone)]
pub struct RegistryAddress(Reference);

pub struct Registry {
    client: Client,
    address: Reference,
    login: Login,
    plain_http: bool,
}

impl RegistryAddress {
    pub fn parse(text: &str) -> Result<Self> {
        let form = "write the address as oci://HOST/NAME:TAG, with no login. NAME has only lower-case Latin letters, \
                    digits and . _ - /, and TAG has no +";
        let (host, path) =
            text.strip_prefix("oci://").and_then(|rest| rest.split_once('/')).unwrap_or_default();
        let is_host = !host.is_empty()
            && host.chars().all(|letter| letter.is_ascii_alphanumeric() || ".-:[]".contains(letter));
        // With the real host, a name without a dot would be taken for a user of Docker Hub.
        let named = format!("localhost/{path}").parse::<Reference>().ok().filter(|_| is_host);
        let named = named.ok_or_else(|| Error::settings(form))?;
        let (host, name) = (host.to_owned(), named.repository().to_owned());
        Ok(Self(match (named.tag().map(str::to_owned), named.digest().map(str::to_owned)) {
            (Some(tag), Some(digest)) => Reference::with_tag_and_digest(host, name, tag, digest),
            (None, Some(digest)) => Reference::with_digest(host, name, digest),
            (tag, None) => Reference::with_tag(host, name, tag.unwrap_or_else(|| "latest".to_owned())),
        }))
    }

    pub fn last_name(&self) -> &str {
        self.0.repository().rsplit('/').next().unwrap_or_default()
    }

    pub fn with_tag(&self, tag: &str) -> Result<Self> {
        Self::parse(&format!("oci://{}/{}:{tag}", self.0.registry(), self.0.repository()))
    }

    pub fn with_digest(&self, digest: &str) -> Self {
        Self(self.0.clone_with_digest(digest.to_owned()))
    }
}

impl fmt::Display for RegistryAddress {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "oci://{}", self.0.whole())
    }
}

fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", sha256(bytes))
}

impl Registry {
    pub fn new(
        RegistryAddress(address): &RegistryAddress,
        plain_http: bool,
        ca_file: Option<&Path>,
        environment: &Environment,
    ) -> Result<Self> {
        let certificate = |data| Certificate { encoding: CertificateEncoding::Der, data };
        let config = ClientConfig {
            protocol: if plain_http { ClientProtocol::Http } else { ClientProtocol::Https },
            extra_root_certificates: client::authorities(ca_file).into_iter().map(certificate).collect(),
            connect_timeout: Some(TIMEOUT),
            read_timeout: Some(TIMEOUT),
            ..ClientConfig::default()
        };
        let client = Client::try_from(config).map_err(|error| failure(with_causes(&error)))?;
        let login = Login::find(address.registry(), address.resolve_registry(), environment)?;
        Ok(Self { client, address: address.clone(), login, plain_http })
    }

    /// Returns the digest of the manifest.
    pub async fn push(
        &self,
        file: &str,
        bytes: Bytes,
        code: &CompiledPlugin,
        version: Option<&str>,
    ) -> Result<String> {
        if self.address.digest().is_some() {
            return Err(Error::settings("push to a tag, as in oci://HOST/NAME:TAG, and not to a digest"));
        }
        let layer = digest(&bytes);
        let config = json!({
            "created": Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true),
            "architecture": "wasm",
            "os": "wasip2",
            "layerDigests": [layer],
            "component": { "imports": code.imports, "exports": code.exports },
        });
        let config = Bytes::from(config.to_string());
        let mut manifest = json!({
            "schemaVersion": 2,
            "mediaType": OCI_IMAGE_MEDIA_TYPE,
            "config": { "mediaType": CONFIG_TYPE, "digest": digest(&config), "size": config.len() },
            // `oras pull` saves only a layer that has a title.
            "layers": [{ "mediaType": LAYER_TYPE, "digest": layer, "size": bytes.len(),
                         "annotations": { "org.opencontainers.image.title": file } }],
        });
        if let Some(version) = version {
            manifest["annotations"] = json!({ "org.opencontainers.image.version": version });
        }
        let (manifest, Self { client, address, login, .. }) = (Bytes::from(manifest.to_string()), self);
        let pushing = async {
            client.auth(address, &login.auth, RegistryOperation::Push).await?;
            for blob in [bytes, config] {
                client.push_blob(address, blob.clone(), &digest(&blob)).await?;
            }
            let media_type = http::HeaderValue::from_static(OCI_IMAGE_MEDIA_TYPE);
            client.push_manifest_raw(address, manifest.clone(), media_type).await
        };
        pushing.await.map_err(|error| self.explain(error))?;
        Ok(digest(&manifest))
    }

    /// Returns the plugin, and the digest of its manifest.
    pub async fn pull(&self) -> Result<(Bytes, String)> {
        let Self { client, address, login, .. } = self;
        // The other types are accepted only to say what they are.
        let types = [
            OCI_IMAGE_MEDIA_TYPE,
            IMAGE_MANIFEST_MEDIA_TYPE,
            OCI_IMAGE_INDEX_MEDIA_TYPE,
            IMAGE_MANIFEST_LIST_MEDIA_TYPE,
        ];
        let pulling = async {
            client.auth(address, &login.auth, RegistryOperation::Pull).await?;
            client.pull_manifest_raw(address, &login.auth, &types).await
        };
        let (manifest, _) = pulling.await.map_err(|error| self.explain(error))?;
        let (layer, size) = plugin_layer(&manifest).map_err(failure)?;
        let mut stream =
            client.pull_blob_stream(address, &*layer).await.map_err(|error| self.explain(error))?.stream;
        let mut bytes = Vec::new();
        // After an error the size and the digest tell what went wrong.
        while let Some(Ok(chunk)) = stream.next().await {
            bytes.extend_from_slice(&chunk);
            if bytes.len() > size {
                return Err(failure(format!(
                    "the registry sends more than the {size} bytes that its manifest names"
                )));
            }
        }
        if bytes.len() < size {
            return Err(failure(format!(
                "the download was cut off after {} of {size} bytes: try again",
                bytes.len()
            )));
        }
        if digest(&bytes) != layer {
            return Err(failure(format!(
                "the download does not have the digest {layer} of its manifest: push it again"
            )));
        }
        Ok((bytes.into(), digest(&manifest)))
    }

    fn explain(&self, error: OciError) -> Error {
        use OciErrorCode::{Denied, ManifestUnknown, NameUnknown, Unauthorized};
        let host = self.address.registry();
        let has_code = |codes: &[OciErrorCode]| {
            matches!(&error, OciError::RegistryError { envelope, .. }
                     if envelope.errors.iter().any(|error| codes.contains(&error.code)))
        };
        let (is_denied, is_unknown) =
            (has_code(&[Denied, Unauthorized]), has_code(&[ManifestUnknown, NameUnknown]));
        failure(match error {
            OciError::UnauthorizedError { .. }
            | OciError::AuthenticationFailure(_)
            | OciError::ServerError { code: 401 | 403, .. } => self.login.refusal(host),
            _ if is_denied => self.login.refusal(host),
            _ if is_unknown => format!("{host} has no such plugin: check the name and the tag"),
            OciError::DigestError(error) => {
                format!("what {host} sent does not have the right digest: {error}")
            }
            OciError::ServerError { code, message, .. } => {
                format!("{host} answered {code}: {}", &message[..message.floor_char_boundary(300)].trim())
            }
            OciError::RequestError(error) => match (error.is_connect(), client::explain(host, error)) {
                (true, (Cause::Other, text)) if !self.plain_http => {
                    format!("{text}. If the registry has no TLS, add --plain-http")
                }
                (_, (_, text)) => text,
            },
            other => format!("{host}: {}", with_causes(&other)),
        })
    }
}

/// The digest and size of the layer that holds the plugin.
fn plugin_layer(manifest: &[u8]) -> Result<(String, usize), String> {
    let manifest: Json =
        serde_json::from_slice(manifest).map_err(|error| format!("its manifest is not JSON: {error}"))?;
    let check_type = |what: &str, found: &Json, expected: &str| match found.as_str() {
        Some(found) if found == expected => Ok(()),
        _ => Err(format!(
            "it is not a plugin: its {what} has the media type {found}, and must have {expected}"
        )),
    };
    if let Some(media_type) = manifest.get("mediaType") {
        check_type("manifest", media_type, OCI_IMAGE_MEDIA_TYPE)?;
    }
    check_type("config", &manifest["config"]["mediaType"], CONFIG_TYPE)?;
    let Some([layer]) = manifest["layers"].as_array().map(Vec::as_slice) else {
        return Err("it is not a plugin: it must have exactly one layer".to_owned());
    };
    check_type("layer", &layer["mediaType"], LAYER_TYPE)?;
    match (layer["digest"].as_str().filter(|digest| is_digest(digest)), layer["size"].as_u64()) {
        (_, Some(size)) if size > MAX_FILE_BYTES => Err(format!(
            "its layer has {} MiB, and a plugin may have at most {} MiB",
            size.div_ceil(1 << 20),
            MAX_FILE_BYTES >> 20
        )),
        (Some(digest), Some(size)) => Ok((digest.to_owned(), size as usize)),
        _ => Err("its layer has no valid size or SHA-256 digest".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_part_of_an_address_is_always_the_host() {
        for (text, host, whole) in [
            ("oci://harbor/team/mart:1.0", "harbor", "oci://harbor/team/mart:1.0"),
            ("oci://[::1]:5000/mart", "[::1]:5000", "oci://[::1]:5000/mart:latest"),
        ] {
            let address = RegistryAddress::parse(text).unwrap();
            assert_eq!((address.0.resolve_registry(), &*address.to_string()), (host, whole));
        }
        for text in
            ["oci://mart:1", "oci://a.test/Mart:1", "oci://a.test/mart:1+2", "oci://me:hunter2@a.test/mart:1"]
        {
            assert!(!RegistryAddress::parse(text).unwrap_err().to_string().contains("hunter2"));
        }
    }
}
