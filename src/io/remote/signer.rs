//! Signing requests and listing buckets with `object_store`'s clients.
//!
//! That crate has no public way to sign a request. So a request is marked, handed to it, and intercepted on its way
//! out.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use http::HeaderMap;
use object_store::{
    ClientOptions, GetOptions, ObjectStore, RetryConfig,
    aws::AmazonS3Builder,
    azure::MicrosoftAzureBuilder,
    client::{HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService},
    gcp::GoogleCloudStorageBuilder,
    list::{PaginatedListOptions, PaginatedListResult, PaginatedListStore},
    path::Path,
};

use super::{address::Provider, config::Config, network::Network};
use crate::runtime::lock;

/// How often `object_store` asks again for a token. Few, since away from a cloud nothing answers.
const TOKEN_RETRIES: usize = 3;

trait Bucket: ObjectStore + PaginatedListStore {}

impl<T: ObjectStore + PaginatedListStore> Bucket for T {}

/// The client of one origin.
pub struct Signer {
    pub http: HttpClient,
    /// The bucket's client, or `None` for a plain server.
    bucket: Option<Box<dyn Bucket>>,
}

/// Why a page of a listing did not come.
pub enum Unlisted {
    Refused(HttpResponse),
    Unsent(HttpError),
    Other(object_store::Error),
}

/// An extension that marks a request which is not to be sent, but left in this slot once it is signed.
#[derive(Clone, Default)]
struct Signed(Arc<Mutex<Option<HttpRequest>>>);

/// An extension that marks a request whose failure is to be left in this slot, so that `object_store` neither retries
/// it nor puts it into words.
#[derive(Clone, Default)]
struct Failed(Arc<Mutex<Option<Unlisted>>>);

impl Signer {
    /// Makes the client, which may block, since it reads files. `region` is where the bucket has said that it is.
    pub fn new(network: &'static Network, config: &Arc<Config>, region: Option<&str>) -> object_store::Result<Self> {
        let own = config.settings.iter().filter_map(|(name, value)| Some((name.parse().ok()?, value)));
        let options = own.fold(Network::client_options(), |options, (key, value)| options.with_config(key, value));
        let http = network.client(&options, &config.authorities)?;
        let name = &config.origin.authority;
        macro_rules! configured {
            ($builder:ty) => {{
                let retry = RetryConfig { max_retries: TOKEN_RETRIES, ..RetryConfig::default() };
                let builder = <$builder>::new().with_client_options(options).with_retry(retry);
                let mut builder = builder.with_http_connector(Connector { network, config: config.clone() });
                for (name, value) in &config.settings {
                    builder = builder.with_config(name.parse()?, value);
                }
                builder
            }};
        }
        let bucket: Box<dyn Bucket> = match config.origin.provider {
            Provider::Http => return Ok(Self { http, bucket: None }),
            Provider::S3 => {
                let builder = configured!(AmazonS3Builder).with_bucket_name(name);
                Box::new(region.into_iter().fold(builder, AmazonS3Builder::with_region).build()?)
            }
            Provider::Google => {
                let builder = configured!(GoogleCloudStorageBuilder).with_bucket_name(name);
                // A token that is never sent keeps the builder from looking for credentials.
                Box::new(if config.is_anonymous() { builder.with_bearer_token("") } else { builder }.build()?)
            }
            Provider::Azure => Box::new(configured!(MicrosoftAzureBuilder).with_url(format!("az://{name}")).build()?),
        };
        Ok(Self { http, bucket: Some(bucket) })
    }

    /// Returns a bucket's signed request for an object, or `None` for a plain server. It may first fetch credentials.
    pub async fn sign(&self, path: &str, mut options: GetOptions) -> object_store::Result<Option<HttpRequest>> {
        let Some(bucket) = &self.bucket else { return Ok(None) };
        let signed = Signed::default();
        options.extensions.insert(signed.clone());
        let outcome = bucket.get_opts(&Path::parse(path)?, options).await;
        match lock(&signed.0).take() {
            Some(request) => Ok(Some(request)),
            None => outcome.map(|_| None),
        }
    }

    /// Requests one page of what is directly under `prefix`, or returns `None` for a plain server.
    pub async fn list(
        &self,
        prefix: &str,
        page_token: Option<String>,
    ) -> Option<Result<PaginatedListResult, Unlisted>> {
        let mut options = PaginatedListOptions { delimiter: Some("/".into()), page_token, ..Default::default() };
        let failed = Failed::default();
        options.extensions.insert(failed.clone());
        let page =
            self.bucket.as_ref()?.list_paginated(Some(prefix).filter(|prefix| !prefix.is_empty()), options).await;
        Some(page.map_err(|error| lock(&failed.0).take().unwrap_or(Unlisted::Other(error))))
    }
}

struct Connector {
    network: &'static Network,
    config: Arc<Config>,
}

impl std::fmt::Debug for Connector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Connector")
    }
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let http = self.network.client(options, &self.config.authorities)?;
        Ok(HttpClient::new(Interceptor { http, headers: self.config.headers.clone() }))
    }
}

/// The client that acts on [`Signed`] and [`Failed`]. Requests for tokens have neither mark, and pass through.
#[derive(Debug)]
struct Interceptor {
    http: HttpClient,
    /// The headers of `storage_options`, which are for the store and not for a server of tokens.
    headers: HeaderMap,
}

#[async_trait]
impl HttpService for Interceptor {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if let Some(signed) = request.extensions_mut().remove::<Signed>() {
            *lock(&signed.0) = Some(request);
        } else if let Some(failed) = request.extensions_mut().remove::<Failed>() {
            request.headers_mut().extend(self.headers.clone());
            let failure = match self.http.execute(request).await {
                Ok(response) if response.status().is_success() => return Ok(response),
                Ok(response) => Unlisted::Refused(response),
                Err(error) => Unlisted::Unsent(error),
            };
            *lock(&failed.0) = Some(failure);
        } else {
            return self.http.execute(request).await;
        }
        Err(intercepted())
    }
}

/// Makes the error that ends an intercepted request. It is of the one kind that `object_store` never retries.
fn intercepted() -> HttpError {
    HttpError::new(HttpErrorKind::Unknown, std::io::Error::other("intercepted"))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::*;

    /// A client that sends nothing. It counts its requests, and fails each with what the function makes.
    #[derive(Debug, Clone)]
    struct Failing(Arc<AtomicUsize>, fn() -> HttpError);

    impl HttpConnector for Failing {
        fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
            Ok(HttpClient::new(self.clone()))
        }
    }

    #[async_trait]
    impl HttpService for Failing {
        async fn call(&self, _: HttpRequest) -> Result<HttpResponse, HttpError> {
            self.0.fetch_add(1, Relaxed);
            Err(self.1())
        }
    }

    /// Returns how many requests `object_store` makes for a read and a listing that fail with `error`.
    fn requests(error: fn() -> HttpError) -> usize {
        let client = Failing(Arc::default(), error);
        let bucket = AmazonS3Builder::new()
            .with_endpoint("http://127.0.0.1:1")
            .with_bucket_name("bucket")
            .with_access_key_id("dummy")
            .with_secret_access_key("dummy")
            .with_retry(RetryConfig { max_retries: 1, ..RetryConfig::default() })
            .with_http_connector(client.clone())
            .build()
            .unwrap();
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
            assert!(bucket.get_opts(&Path::from("key"), GetOptions::default()).await.is_err());
            assert!(bucket.list_paginated(None, PaginatedListOptions::default()).await.is_err());
        });
        client.0.load(Relaxed)
    }

    #[test]
    fn object_store_does_not_retry_an_intercepted_request() {
        assert_eq!(requests(intercepted), 2);
        assert_eq!(requests(|| HttpError::new(HttpErrorKind::Connect, std::io::Error::other("refused"))), 4);
    }
}
