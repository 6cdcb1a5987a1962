//! The HTTP client, made from `object_store`'s settings. That crate's own client would pass every header on in a
//! redirect.

use std::{
    error::Error,
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use object_store::{ClientConfigKey as Key, ClientOptions, client::HttpClient};
use reqwest::{
    Certificate, ClientBuilder, NoProxy, Proxy,
    dns::{Addrs, Name, Resolve, Resolving},
    redirect,
};

use super::{options::truth, redirect::Redirecting};

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

/// Makes a client with these settings, which also trusts the certificates in the PEM text `authorities`.
pub fn connect(options: &ClientOptions, authorities: &[u8]) -> object_store::Result<HttpClient> {
    let build = |options: &ClientOptions| -> Outcome<_> { Ok(builder(options, authorities)?.build()?) };
    // A machine without certificates can still speak plain HTTP.
    let client = build(options).or_else(|_| build(&options.clone().with_no_system_certificates(true)));
    let client = client.map_err(|source| object_store::Error::Generic { store: "HTTP client", source })?;
    Ok(HttpClient::new(Redirecting(HttpClient::new(client))))
}

fn builder(options: &ClientOptions, authorities: &[u8]) -> Outcome<ClientBuilder> {
    let text = |key: Key| options.get_config_value(&key);
    let is_set = |key: Key| text(key).map_or(Ok(false), |value| truth(key.as_ref(), &value));
    let malformed = |key: Key, what: &str| format!("the storage option {:?} must be {what}", key.as_ref());
    let duration = |key: Key| {
        text(key).map(|value| humantime::parse_duration(&value)).transpose().map_err(|_| malformed(key, "a duration"))
    };
    let count =
        |key: Key| text(key).map(|value| value.parse::<u32>()).transpose().map_err(|_| malformed(key, "a count"));

    let mut builder = ClientBuilder::new().redirect(redirect::Policy::none());
    // Another crate of the program may have turned decompression on, which would change lengths and ranges.
    builder = builder.no_gzip().no_brotli().no_zstd().no_deflate();
    builder = builder
        .https_only(!is_set(Key::AllowHttp)?)
        .tls_danger_accept_invalid_certs(is_set(Key::AllowInvalidCertificates)?)
        .pool_idle_timeout(duration(Key::PoolIdleTimeout)?)
        .pool_max_idle_per_host(count(Key::PoolMaxIdlePerHost)?.unwrap_or(u32::MAX) as usize)
        .http2_keep_alive_interval(duration(Key::Http2KeepAliveInterval)?)
        .http2_keep_alive_while_idle(is_set(Key::Http2KeepAliveWhileIdle)?)
        .http2_max_frame_size(count(Key::Http2MaxFrameSize)?);
    builder = text(Key::UserAgent).into_iter().fold(builder, ClientBuilder::user_agent);
    builder = duration(Key::Timeout)?.into_iter().fold(builder, ClientBuilder::timeout);
    builder = duration(Key::ConnectTimeout)?.into_iter().fold(builder, ClientBuilder::connect_timeout);
    builder = duration(Key::ReadTimeout)?.into_iter().fold(builder, ClientBuilder::read_timeout);
    builder = duration(Key::Http2KeepAliveTimeout)?.into_iter().fold(builder, ClientBuilder::http2_keep_alive_timeout);
    if is_set(Key::Http2Only)? {
        builder = builder.http2_prior_knowledge();
    } else if is_set(Key::Http1Only)? {
        builder = builder.http1_only();
    }
    if is_set(Key::RandomizeAddresses)? {
        builder = builder.dns_resolver(Arc::new(SpreadingResolver));
    }
    let mut trusted = Certificate::from_pem_bundle(authorities)?;
    if let Some(url) = text(Key::ProxyUrl) {
        let proxy = Proxy::all(url).map_err(|_| malformed(Key::ProxyUrl, "a URL"))?;
        builder = builder.proxy(proxy.no_proxy(text(Key::ProxyExcludes).and_then(|list| NoProxy::from_string(&list))));
        trusted.extend(Certificate::from_pem_bundle(text(Key::ProxyCaCertificate).unwrap_or_default().as_bytes())?);
    }
    Ok(if is_set(Key::NoSystemCertificates)? {
        builder.tls_certs_only(trusted)
    } else {
        builder.tls_certs_merge(trusted)
    })
}

/// A resolver that shuffles a host's addresses, so that the connections spread over all of a cloud's servers.
struct SpreadingResolver;

impl Resolve for SpreadingResolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let mut addresses: Vec<_> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            let order = RandomState::new();
            addresses.sort_by_key(|address| order.hash_one(address));
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}
