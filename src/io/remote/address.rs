//! The URLs of remote stores, taken apart into what may be shown and what may not.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use url::Url;

use crate::error::{Result, bail, error};

/// The characters of a key that are percent-encoded in a URL's path.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_').remove(b'~');

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Provider {
    S3,
    Google,
    Azure,
    Http,
}

/// A server or a bucket, and the credentials that its URL carries.
#[derive(Clone, PartialEq, Eq)]
pub struct Origin {
    pub provider: Provider,
    pub scheme: String,
    /// A host with its port, a bucket, or Azure's `container@host`.
    pub authority: String,
    /// The URL's `user:password`, still percent-encoded.
    pub user: Option<String>,
    pub query: Option<String>,
}

/// A path at an origin. It has no `Debug` or `Display`, so that its credentials cannot be printed by accident.
#[derive(Clone)]
pub struct Address {
    pub origin: Origin,
    /// The path without its leading `/`. A bucket's keys are literal, and a server's path is percent-encoded.
    pub path: String,
}

fn provider(scheme: &str) -> Option<Provider> {
    match &*scheme.to_ascii_lowercase() {
        "http" | "https" => Some(Provider::Http),
        "s3" | "s3a" => Some(Provider::S3),
        "gs" | "gcs" => Some(Provider::Google),
        "az" | "azure" | "abfs" | "abfss" => Some(Provider::Azure),
        _ => None,
    }
}

/// Returns whether a source is the URL of anything but a local file. That includes a URL whose two slashes `pathlib`
/// has merged, since it holds the same credentials.
pub fn is_url(source: &str) -> bool {
    source.split_once("://").is_some_and(|(scheme, _)| scheme != "file" && !scheme.contains('/'))
        || source.split_once(":/").is_some_and(|(scheme, _)| provider(scheme).is_some())
}

/// Returns a source as a message may show it, without credentials.
pub fn shown(source: &str) -> String {
    match source.split_once(":/") {
        Some((scheme, _)) if is_url(source) => {
            Address::parse(source).map_or_else(|_| format!("{scheme}://..."), |address| address.name())
        }
        _ => source.to_owned(),
    }
}

impl Address {
    /// Parses a URL. No error shows any part of it but its scheme, since in a malformed URL a password could be
    /// anywhere.
    pub fn parse(url: &str) -> Result<Self> {
        let (scheme, rest) = url.split_once(":/").ok_or_else(|| error!(InvalidArgument, "it is not a URL"))?;
        let Some(rest) = rest.strip_prefix('/') else {
            bail!(InvalidArgument, "the URL has one slash after its scheme, as pathlib leaves it; give it as a string");
        };
        let scheme = scheme.to_ascii_lowercase();
        let provider = match provider(&scheme) {
            Some(Provider::Http) => return Self::of_server(url),
            Some(provider) => provider,
            None => {
                bail!(Unsupported, "URLs of the scheme {scheme:?} cannot be read; use s3, gs, az, http, https or file")
            }
        };
        // Without a `=` after it, a `?` is a wildcard.
        let (rest, query) = match rest.split_once('?') {
            Some((rest, query)) if query.contains('=') => (rest, Some(query.to_owned())),
            _ => (rest, None),
        };
        let (bucket, path) = rest.split_once('/').unwrap_or((rest, ""));
        if bucket.contains(':') || (provider != Provider::Azure && (bucket.contains('@') || query.is_some())) {
            bail!(InvalidArgument, "a bucket's URL takes no user, port or query; give them in storage_options");
        }
        if bucket.is_empty() || !bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._@$".contains(c)) {
            bail!(InvalidArgument, "the URL must begin with the name of one bucket");
        }
        let origin = Origin { provider, scheme, authority: bucket.to_owned(), user: None, query };
        Ok(Self { origin, path: path.to_owned() })
    }

    fn of_server(url: &str) -> Result<Self> {
        let url = Url::parse(url)
            .map_err(|cause| error!(InvalidArgument, "the URL is malformed: {cause}").caused_by(cause))?;
        let host = url.host_str().unwrap_or_default();
        let has_user = !url.username().is_empty() || url.password().is_some();
        let origin = Origin {
            provider: Provider::Http,
            scheme: url.scheme().to_owned(),
            authority: url.port().map_or_else(|| host.to_owned(), |port| format!("{host}:{port}")),
            user: has_user.then(|| format!("{}:{}", url.username(), url.password().unwrap_or_default())),
            query: url.query().map(str::to_owned),
        };
        Ok(Self { origin, path: url.path().strip_prefix('/').unwrap_or_default().to_owned() })
    }

    /// Returns the address of `path` at the same origin.
    pub fn at(&self, path: &str) -> Self {
        Self { origin: self.origin.clone(), path: path.to_owned() }
    }

    /// Returns the URL without its credentials.
    pub fn name(&self) -> String {
        format!("{}://{}/{}", self.origin.scheme, self.origin.authority, self.path).trim_end_matches('/').to_owned()
    }

    /// Returns the URL with its credentials, which opens this address again.
    pub fn source(&self) -> String {
        let user = self.origin.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
        self.origin.url(&user, &self.path)
    }

    /// Returns the path of `key` below this address. The empty key is the address itself.
    pub fn below(&self, key: &str) -> String {
        let key = match self.origin.provider {
            Provider::Http => utf8_percent_encode(key, ESCAPED).into(),
            _ => std::borrow::Cow::from(key),
        };
        let separator = if key.is_empty() || self.path.is_empty() { "" } else { "/" };
        [&self.path, separator, &key].concat()
    }

    /// Decodes a part of this address's path into a key.
    pub fn key(&self, part: &str) -> String {
        match self.origin.provider {
            Provider::Http => percent_decode_str(part).decode_utf8_lossy().into_owned(),
            _ => part.to_owned(),
        }
    }
}

impl Origin {
    /// Returns the parameters of the query that may choose a content: all but those of the usual URL signatures.
    pub fn lasting_query(&self) -> impl Iterator<Item = &str> {
        const SIGNING: [&str; 7] =
            ["x-amz-", "x-goog-", "signature=", "expires=", "policy=", "awsaccesskeyid=", "key-pair-id="];
        const AZURE_SIGNING: [&str; 7] = ["sig=", "se=", "st=", "skt=", "ske=", "skoid=", "sp="];
        let parameters = self.query.iter().flat_map(|query| query.split('&'));
        let is_azure_signature = parameters.clone().any(|parameter| parameter.starts_with("sig="));
        let signing = if is_azure_signature { AZURE_SIGNING } else { SIGNING };
        parameters.filter(move |parameter| !signing.iter().any(|name| parameter.to_ascii_lowercase().starts_with(name)))
    }

    /// Returns the URL of `path`, with the origin's query. `user` is empty, or ends in `@`.
    pub fn url(&self, user: &str, path: &str) -> String {
        let query = self.query.as_ref().map(|query| format!("?{query}")).unwrap_or_default();
        format!("{}://{user}{}/{path}{query}", self.scheme, self.authority)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_a_credential_is_shown() {
        for (url, expected) in [
            ("https://me:SECRET@host:8443/a/b.zarr/?token=SECRET#SECRET", "https://host:8443/a/b.zarr"),
            ("http://SECRET@host/a", "http://host/a"),
            ("https://me:SEC/RET@host/a", "https://..."),
            ("s3://KEY:SEC/RET@bucket/a", "s3://..."),
            ("s3://bucket/a?X-Amz-Signature=SECRET", "s3://..."),
            ("az://container/a?sv=1&sig=SECRET", "az://container/a"),
            ("ftp://me:SECRET@host/a", "ftp://..."),
            ("https:/me:SECRET@host/a?sig=SECRET", "https://..."),
            ("gs://bucket/20??.zarr", "gs://bucket/20??.zarr"),
            ("data/a?b=c.zarr", "data/a?b=c.zarr"),
        ] {
            assert_eq!(shown(url), expected);
        }
    }

    #[test]
    fn keys_are_escaped_for_a_server_and_literal_in_a_bucket() {
        assert_eq!(Address::parse("http://host/a%20b").unwrap().below("t 2%/c/0"), "a%20b/t%202%25/c/0");
        assert_eq!(Address::parse("s3://bucket/a%20b").unwrap().below("t 2%/c/0"), "a%20b/t 2%/c/0");
    }
}
