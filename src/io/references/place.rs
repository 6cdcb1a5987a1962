//! What the URL of a reference names, and whether that lies under a prefix.
//!
//! The comparison looks at names alone. It cannot see where a symbolic link or a redirect leads, so whoever may write
//! under an allowed prefix is trusted as much as the prefix is.

use std::{
    ffi::OsString,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Component, Path, PathBuf},
};

use percent_encoding::{percent_decode, percent_decode_str};

use crate::{
    error::Result,
    io::remote::{Address, Provider, is_url},
};

/// A local path, which may be relative, or a place in a bucket or on a server.
#[derive(Clone)]
pub enum Place {
    Local(PathBuf),
    Remote(Address),
}

impl Place {
    /// Parses a URL or a path as fsspec does: the names of files and the keys of buckets are literal.
    pub fn parse(url: &str) -> Result<Self> {
        if is_url(url) {
            return Ok(Self::Remote(Address::parse(url)?));
        }
        let on_localhost = url.strip_prefix("file://localhost").filter(|path| path.starts_with('/'));
        let path = on_localhost.or(url.strip_prefix("file://")).or(url.strip_prefix("file:")).unwrap_or(url);
        Ok(Self::Local(path.into()))
    }

    /// Parses a URL as Icechunk does: every path is percent-encoded, and only a web server is sent the query.
    pub fn parse_encoded(url: &str) -> Result<Self> {
        if url.starts_with("http") {
            return Self::parse(url);
        }
        Ok(match Self::parse(url.split(['?', '#']).next().unwrap_or(url))? {
            Self::Local(path) => {
                Self::Local(OsString::from_vec(percent_decode(path.as_os_str().as_bytes()).collect()).into())
            }
            Self::Remote(address) => Self::Remote(address.at(&percent_decode_str(&address.path).decode_utf8_lossy())),
        })
    }

    /// The cloud that this place is in, unless it is local or on a plain web server.
    pub fn cloud(&self) -> Option<Provider> {
        match self {
            Self::Remote(address) => Some(address.origin.provider).filter(|&provider| provider != Provider::Http),
            Self::Local(_) => None,
        }
    }

    /// Everything at this place's origin: its whole bucket or server, or all local files.
    pub fn origin(&self) -> Self {
        match self {
            Self::Local(_) => Self::Local("/".into()),
            Self::Remote(address) => Self::Remote(address.at("")),
        }
    }

    /// The folder that holds this place.
    pub fn parent(&self) -> Self {
        match self {
            Self::Local(path) => Self::Local(path.parent().unwrap_or(path).into()),
            Self::Remote(address) => Self::Remote(parent_address(address)),
        }
    }

    /// Whether `other` is this place or lies below it. Only whole names match, so `/data` does not cover `/data2`. A
    /// path that could climb out again is covered only by a whole origin.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Local(prefix), Self::Local(path)) => {
                path.strip_prefix(prefix).is_ok_and(|rest| prefix.parent().is_none() || !climbs_locally(rest))
            }
            (Self::Remote(prefix), Self::Remote(address)) => {
                let folder = prefix.path.trim_end_matches('/');
                let is_below = |rest: &str| (rest.is_empty() || rest.starts_with('/')) && !may_climb_remotely(rest);
                has_same_origin(prefix, address)
                    && (folder.is_empty() || address.path.strip_prefix(folder).is_some_and(is_below))
            }
            _ => false,
        }
    }

    /// The URL without its credentials.
    pub fn shown(&self) -> String {
        match self {
            Self::Local(path) => path.display().to_string(),
            Self::Remote(address) => address.name(),
        }
    }

    /// An entry of `allow` that would cover this place: its bucket or server, or its local folder.
    pub fn needed_prefix(&self) -> String {
        let prefix = match self {
            Self::Local(path) if climbs_locally(path) => "file://".to_owned(),
            Self::Local(path) => {
                format!("file://{}", path.parent().unwrap_or(path).display().to_string().trim_end_matches('/'))
            }
            Self::Remote(_) => self.origin().shown(),
        };
        prefix + "/"
    }
}

/// The folder that holds an address.
pub fn parent_address(address: &Address) -> Address {
    address.at(address.path.rsplit_once('/').map_or("", |(folder, _)| folder))
}

/// Whether two addresses are in one bucket, under any of its cloud's schemes, or have one scheme, host and port.
fn has_same_origin(a: &Address, b: &Address) -> bool {
    a.origin.provider == b.origin.provider
        && a.origin.authority == b.origin.authority
        && (a.origin.provider != Provider::Http || a.origin.scheme == b.origin.scheme)
}

fn climbs_locally(path: &Path) -> bool {
    path.components().any(|component| component == Component::ParentDir)
}

/// Whether some server or proxy could find `..` in a path. They differ in how often they decode it, in whether a
/// backslash separates names, and in what they drop from the end of a name.
fn may_climb_remotely(path: &str) -> bool {
    /// A path that is encoded more often than this is refused unread.
    const MOST_DECODINGS: usize = 4;
    let mut path = path.as_bytes().to_vec();
    for _ in 0..MOST_DECODINGS {
        let decoded: Vec<u8> = percent_decode(&path).collect();
        if decoded == path {
            return path.split(|byte| b"/\\".contains(byte)).any(|name| name.starts_with(b".."));
        }
        path = decoded;
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    fn covers(prefix: &str, url: &str) -> bool {
        Place::parse(prefix).unwrap().covers(&Place::parse(url).unwrap())
    }

    #[test]
    fn a_prefix_covers_whole_names_at_its_own_origin() {
        for (prefix, url) in [
            ("file:///data/", "/data/a/b.nc"),
            ("/data", "file://localhost/data/./b.nc"),
            ("file:///", "/data/../etc/b.nc"),
            ("s3://bucket", "s3a://bucket/b.nc"),
            ("s3://bucket/a/b.nc", "s3://bucket/a/b.nc"),
            ("https://host/a/", "https://HOST:443/a/x/../b%20c.nc?sig=1"),
        ] {
            assert!(covers(prefix, url), "{prefix} and {url}");
        }
    }

    #[test]
    fn no_spelling_leads_out_of_a_prefix_and_the_prefix_that_an_error_shows_is_enough() {
        for (prefix, url) in [
            ("/data", "/data2/b.nc"),
            ("/data", "/data/../b.nc"),
            ("s3://bucket/", "s3://bucket2/b.nc"),
            ("s3://bucket/", "gs://bucket/b.nc"),
            ("s3://bucket/a", "s3://bucket/ab.nc"),
            ("s3://bucket/a/", "s3://bucket/a/../b.nc"),
            ("https://host/", "http://host/b.nc"),
            ("https://host/", "https://host:8443/b.nc"),
            ("https://host", "https://host.example/b.nc"),
            ("https://host", "https://host@example/b.nc"),
            ("https://host/a/", "https://host/a/%2e%2E/b.nc"),
            ("https://host/a/", "https://host/a/..%2fb.nc"),
            ("https://host/a/", "https://host/a/x%5c..%5c..%5cb.nc"),
            ("https://host/a/", "https://host/a/%252e%252e/b.nc"),
            ("https://host/a/", "https://host/a/..;/b.nc"),
        ] {
            assert!(!covers(prefix, url), "{prefix} and {url}");
            assert!(covers(&Place::parse(url).unwrap().needed_prefix(), url), "{url}");
        }
    }

    #[test]
    fn an_encoded_url_is_decoded_before_it_is_compared() {
        let place = Place::parse_encoded("file:///data/%2e%2e/a%20b.nc#x").unwrap();
        assert_eq!(place.shown(), "/data/../a b.nc");
        assert!(!Place::parse("/data").unwrap().covers(&place));
        assert_eq!(Place::parse_encoded("s3://bucket/a%3Fb?v=1").unwrap().shown(), "s3://bucket/a?b");
    }
}
