//! Following redirects without letting a credential leave the origin that it was meant for.

use std::fmt;

use async_trait::async_trait;
use http::{
    HeaderMap, HeaderName, Method, Uri,
    header::{ACCEPT, ACCEPT_ENCODING, IF_NONE_MATCH, LOCATION, RANGE},
};
use object_store::client::{
    HttpClient, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody, HttpResponse, HttpService,
};
use reqwest::Url;

const MOST_REDIRECTS: usize = 10;

/// The headers that another origin is sent. Any other may be a session token, an encryption key or a caller's secret.
const PUBLIC_HEADERS: [HeaderName; 4] = [RANGE, ACCEPT, ACCEPT_ENCODING, IF_NONE_MATCH];

/// A client that follows redirects, around one that follows none. Only GET and HEAD are redirected, since any other
/// request asks for a token.
#[derive(Debug)]
pub struct Redirecting(pub HttpClient);

/// An extension of a response, which names the other origin that a redirect took its request to.
#[derive(Clone)]
pub struct RedirectedTo(pub String);

/// Why a redirect cannot be followed. It holds no part of the URL.
#[derive(Debug)]
pub struct BadRedirect(&'static str);

#[async_trait]
impl HttpService for Redirecting {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            return self.0.execute(request).await;
        }
        let (parts, _) = request.into_parts();
        let mut uri = parts.uri;
        let mut headers = parts.headers;
        let mut other_origin = None;
        for _ in 0..=MOST_REDIRECTS {
            let mut request = HttpRequest::new(HttpRequestBody::empty());
            *request.method_mut() = parts.method.clone();
            *request.uri_mut() = uri.clone();
            *request.headers_mut() = headers.clone();
            let mut response = self.0.execute(request).await?;
            let is_redirect = matches!(response.status().as_u16(), 301..=303 | 307 | 308);
            let Some(location) = response.headers().get(LOCATION).filter(|_| is_redirect) else {
                if let Some(origin) = other_origin {
                    response.extensions_mut().insert(RedirectedTo(origin));
                }
                return Ok(response);
            };
            let hop = Hop::new(&uri, &String::from_utf8_lossy(location.as_bytes()));
            let hop = hop.ok_or(BadRedirect("the server redirects to something that is no HTTP URL"))?;
            if hop.other_origin.is_some() {
                headers = public_part(&headers);
                other_origin = hop.other_origin;
            }
            uri = hop.uri;
        }
        Err(BadRedirect("the server redirects too many times").into())
    }
}

/// Where one redirect leads.
struct Hop {
    uri: Uri,
    /// The origin of `uri`, unless that is the one that redirected, or the same host's upgrade to HTTPS.
    other_origin: Option<String>,
}

impl Hop {
    fn new(from: &Uri, location: &str) -> Option<Self> {
        let from = Url::parse(&from.to_string()).ok()?;
        let mut to = from.join(location).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
        to.set_fragment(None);
        to.set_username("").ok()?;
        to.set_password(None).ok()?;
        let has_usual_ports = from.port().is_none() && to.port().is_none();
        let is_upgrade = to.scheme() == "https" && to.host() == from.host() && has_usual_ports;
        let is_trusted = to.origin() == from.origin() || is_upgrade;
        let other_origin = (!is_trusted).then(|| to.origin().ascii_serialization());
        Some(Self { uri: to.as_str().parse().ok()?, other_origin })
    }
}

fn public_part(headers: &HeaderMap) -> HeaderMap {
    PUBLIC_HEADERS.into_iter().filter_map(|name| Some((name.clone(), headers.get(name)?.clone()))).collect()
}

impl fmt::Display for BadRedirect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for BadRedirect {}

impl From<BadRedirect> for HttpError {
    fn from(cause: BadRedirect) -> Self {
        Self::new(HttpErrorKind::Unknown, cause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_scheme_host_or_port_is_another_origin_but_for_an_upgrade() {
        for (from, location, other_origin) in [
            ("https://host/a?sig=1", "/b", None),
            ("https://host/a", "https://HOST:443/b", None),
            ("http://host/a", "https://host/a", None),
            ("https://host/a", "http://host/a", Some("http://host")),
            ("http://host:8080/a", "https://host/a", Some("https://host")),
            ("https://host/a", "https://host:8443/a", Some("https://host:8443")),
            ("https://host/a", "//me:pw@cdn.host/a?sig=2", Some("https://cdn.host")),
        ] {
            let hop = Hop::new(&from.parse().unwrap(), location).unwrap();
            assert_eq!(hop.other_origin.as_deref(), other_origin, "{from} to {location}");
        }
        assert!(Hop::new(&"https://host/a".parse().unwrap(), "file:///a").is_none());
    }
}
