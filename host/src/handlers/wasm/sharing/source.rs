//! Where a plugin comes from, and fetching it from there.

use std::path::PathBuf;

use bytes::Bytes;
use url::Url;

use super::lock::Version;
use super::registry::{Registry, RegistryAddress, TIMEOUT};
use crate::config::{Environment, HandlersSettings};
use crate::error::{Error, Result};
use crate::handlers::client;
use crate::handlers::failure;
use crate::handlers::wasm::loader::{self, MAX_FILE_BYTES};
use crate::model::sha256;

pub enum Source {
    File(PathBuf),
    Url(Url),
    Registry(RegistryAddress),
}

#[derive(Clone, Copy)]
pub struct Fetcher<'a> {
    pub settings: &'a HandlersSettings,
    pub environment: &'a Environment,
}

impl Source {
    pub fn parse(text: &str) -> Result<Self> {
        if text.starts_with("oci://") {
            return RegistryAddress::parse(text).map(Self::Registry);
        }
        Ok(client::http_url(text).map_or_else(|| Self::File(text.into()), Self::Url))
    }

    /// The plugin's default name.
    pub fn last_name(&self) -> &str {
        match self {
            Self::File(path) => path.file_name().and_then(|name| name.to_str()).unwrap_or_default(),
            Self::Url(url) => url.path().rsplit('/').next().unwrap_or_default(),
            Self::Registry(address) => address.last_name(),
        }
    }

    /// For the lock file and for messages. The login and the query of a URL may be secret, and are left out.
    pub fn recorded(&self) -> String {
        match self {
            Self::File(path) => std::path::absolute(path).as_ref().unwrap_or(path).display().to_string(),
            Self::Url(url) => format!("{}{}", url.origin().ascii_serialization(), url.path()),
            Self::Registry(address) => address.to_string(),
        }
    }
}

impl Fetcher<'_> {
    pub fn registry(&self, address: &RegistryAddress, plain_http: bool) -> Result<Registry> {
        Registry::new(address, plain_http, self.settings.ca_file.as_deref(), self.environment)
    }

    pub async fn fetch(&self, source: &Source, plain_http: bool) -> Result<(Bytes, Version)> {
        let fetching = async {
            Ok(match source {
                Source::File(path) => (loader::read(path)?.into(), None),
                Source::Url(url) => (self.download(url).await?, None),
                Source::Registry(address) => {
                    let (bytes, manifest) = self.registry(address, plain_http)?.pull().await?;
                    (bytes, Some(manifest))
                }
            })
        };
        let (bytes, manifest): (Bytes, _) =
            fetching.await.map_err(|error: Error| error.during(source.recorded()))?;
        let plain_http = plain_http && manifest.is_some();
        let version = Version {
            source: Some(source.recorded()),
            version: None,
            sha256: sha256(&bytes),
            manifest,
            plain_http,
        };
        Ok((bytes, version))
    }

    /// Fetches exactly the content that the lock file names.
    pub async fn fetch_locked(&self, locked: &Version, plain_http: bool) -> Result<Bytes> {
        let unknown =
            || failure("it was copied into the folder by hand, so plugins.lock has no source for it");
        let recorded = locked.source.as_deref().ok_or_else(unknown)?;
        let source = match (Source::parse(recorded)?, &locked.manifest) {
            (Source::Registry(address), Some(digest)) => Source::Registry(address.with_digest(digest)),
            (source, _) => source,
        };
        let (bytes, found) = self.fetch(&source, plain_http || locked.plain_http).await?;
        if found.sha256 != locked.sha256 {
            return Err(failure(format!(
                "{recorded} has the SHA-256 {}, and plugins.lock has {}. If you trust the new file, install it again",
                found.sha256, locked.sha256
            )));
        }
        Ok(bytes)
    }

    async fn download(&self, url: &Url) -> Result<Bytes> {
        let failed = |error| failure(client::explain(&client::host_and_port(url), error).1);
        let builder = reqwest::Client::builder().connect_timeout(TIMEOUT).read_timeout(TIMEOUT);
        let reply = client::build(builder, self.settings.ca_file.as_deref())?.get(url.clone()).send().await;
        let mut reply = reply.and_then(reqwest::Response::error_for_status).map_err(failed)?;
        let bytes = client::read_body(&mut reply, MAX_FILE_BYTES as usize).await.map_err(failed)?;
        let too_large = || failure(format!("the download is larger than {} MiB", MAX_FILE_BYTES >> 20));
        bytes.map(Bytes::from).ok_or_else(too_large)
    }
}
