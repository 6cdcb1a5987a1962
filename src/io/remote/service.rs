//! One server or bucket: single attempts at a request, and listings.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{StreamExt, future::select};
use http::{
    HeaderName, HeaderValue,
    header::{ACCEPT_ENCODING, CONTENT_ENCODING, RANGE, RETRY_AFTER},
};
use object_store::{
    GetRange,
    client::{HttpError, HttpRequest, HttpRequestBody, HttpResponse},
};
use tokio::sync::{Mutex, Semaphore};

use super::{
    address::Provider,
    answer::{Answer, header},
    config::Config,
    failure::{Attempts, Failure, causes},
    network::{Network, Pulse, Queue, early_places},
    signer::{Signer, Unlisted},
};
use crate::{
    error::{Result, error},
    runtime::{PerProcess, blocking},
};

/// How much of an error's body is searched for its code, and how long it is waited for.
const ERROR_BODY: (usize, Duration) = (4096, Duration::from_secs(1));

const BUCKET_REGION: HeaderName = HeaderName::from_static("x-amz-bucket-region");

pub struct Service {
    pub config: Arc<Config>,
    state: PerProcess<Mutex<State>>,
    /// The handle's working memory, and the early answers that it has room for.
    memory: u64,
    early: PerProcess<Arc<Semaphore>>,
    /// Why the first search for credentials failed. It is slow, and so is not made by every request.
    search: PerProcess<Mutex<Option<Failure>>>,
    /// Set once a request for a range was answered with the whole object.
    pub ignores_ranges: AtomicBool,
    /// Set once credentials were found. A failure to renew them is then a passing one.
    has_signed: AtomicBool,
}

#[derive(Default)]
struct State {
    signer: Option<Arc<Signer>>,
    /// Where S3 has said that the bucket is.
    region: Option<String>,
}

/// The names directly under a prefix.
#[derive(Default)]
pub struct Listing {
    pub folders: Vec<String>,
    pub objects: Vec<String>,
}

impl Service {
    pub fn new(config: Config, memory: u64) -> Self {
        let (state, early, search, ignores_ranges, has_signed) = Default::default();
        Self { config: Arc::new(config), state, memory, early, search, ignores_ranges, has_signed }
    }

    pub fn early_queue(&self) -> Queue<'_> {
        Queue::Early(self.early.get_or(|| Arc::new(Semaphore::new(early_places(self.memory)))))
    }

    async fn signer(&self) -> Result<Arc<Signer>> {
        let mut state = self.state.get().lock().await;
        if let Some(signer) = &state.signer {
            return Ok(signer.clone());
        }
        let (network, config, region) = (Network::get()?, self.config.clone(), state.region.clone());
        let made = blocking(move || Signer::new(network, &config, region.as_deref())).await?;
        let signer =
            made.map_err(|cause| error!(InvalidArgument, "its settings are not usable: {}", self.words(&cause)))?;
        Ok(state.signer.insert(Arc::new(signer)).clone())
    }

    /// One attempt at an object or a range of it. If no answer comes, a second request races the first.
    pub async fn get(&self, path: &str, range: Option<GetRange>) -> Result<Answer, Failure> {
        let mut first = pin!(self.request(path, range.clone()));
        match tokio::time::timeout(self.config.policy.patience(), &mut first).await {
            Ok(answer) => answer,
            Err(_) if self.config.policy.attempts == 1 => first.await,
            Err(_) => select(first, pin!(self.request(path, range))).await.factor_first().0,
        }
    }

    async fn request(&self, path: &str, range: Option<GetRange>) -> Result<Answer, Failure> {
        let signer = self.signer().await?;
        let mut request = match self.sign(&signer, path, range.clone()).await? {
            Some(request) => request,
            None => self.plain_request(path, range.as_ref())?,
        };
        request.headers_mut().extend(self.config.headers.clone());
        let response = signer.http.execute(request).await.map_err(|cause| self.broken(&cause))?;
        if !matches!(response.status().as_u16(), 200 | 203 | 206) {
            return Err(self.refusal(&signer, response).await);
        }
        // In a bucket this header is only a label on the stored bytes.
        let encoding = header(response.headers(), CONTENT_ENCODING).filter(|name| !matches!(*name, "" | "identity"));
        if encoding.is_some() && self.config.origin.provider == Provider::Http {
            return Err(error!(Unsupported, "the server applies a Content-Encoding, though asked for none").into());
        }
        let answer = Answer::new(response)?;
        if let (Some(GetRange::Bounded(range)), false) = (range, answer.partial)
            && (range.start > 0 || answer.identity.len.is_some_and(|len| range.end < len))
        {
            self.ignores_ranges.store(true, Relaxed);
        }
        Ok(answer)
    }

    async fn sign(&self, signer: &Signer, path: &str, range: Option<GetRange>) -> Result<Option<HttpRequest>, Failure> {
        let sign = async || signer.sign(path, range).await.map_err(|cause| self.unsigned(&cause));
        if self.has_signed.load(Relaxed) {
            return sign().await;
        }
        let mut search = self.search.get().lock().await;
        if let Some(failure) = &*search {
            return Err(failure.clone());
        }
        let signed = sign().await;
        *search = signed.as_ref().err().cloned();
        self.has_signed.store(signed.is_ok(), Relaxed);
        signed
    }

    fn plain_request(&self, path: &str, range: Option<&GetRange>) -> Result<HttpRequest> {
        let request = http::Request::get(self.config.origin.url("", path));
        let request = request.header(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let request = range.into_iter().fold(request, |request, range| request.header(RANGE, range.to_string()));
        request.body(HttpRequestBody::empty()).map_err(|cause| error!(InvalidArgument, "the URL is malformed: {cause}"))
    }

    /// What is directly under `prefix`, which is empty or ends in `/`; or `None` for a plain server.
    pub async fn list(self: &Arc<Self>, prefix: String) -> Result<Option<Listing>> {
        let service = self.clone();
        Network::run(|pulse| async move { service.list_pages(&prefix, &pulse).await }).await
    }

    async fn list_pages(&self, prefix: &str, pulse: &Pulse) -> Result<Option<Listing>> {
        let policy = &self.config.policy;
        let _permit = pulse.permit(Queue::Reads, policy.patience()).await;
        let (mut listing, mut token, mut attempts) = (Listing::default(), None, Attempts::new(policy));
        loop {
            let signer = self.signer().await?;
            let failure = match signer.list(prefix, token.clone()).await {
                None => return Ok(None),
                Some(Ok(page)) => {
                    let name = |path: &object_store::path::Path| Some(path.as_ref().strip_prefix(prefix)?.to_owned());
                    listing.folders.extend(page.result.common_prefixes.iter().filter_map(name));
                    listing.objects.extend(page.result.objects.iter().filter_map(|object| name(&object.location)));
                    match page.page_token.filter(|next| !next.is_empty()) {
                        None => return Ok(Some(listing)),
                        next if next == token => {
                            error!(Io, "the server gives the same page of a listing for ever").into()
                        }
                        next => {
                            (token, attempts) = (next, Attempts::new(policy));
                            pulse.beat();
                            continue;
                        }
                    }
                }
                Some(Err(Unlisted::Refused(response))) => self.refusal(&signer, response).await,
                Some(Err(Unlisted::Unsent(cause))) => self.broken(&cause),
                Some(Err(Unlisted::Other(cause))) => self.unsigned(&cause),
            };
            attempts.after(failure).await.map_err(|error| error.within("listing it"))?;
        }
    }

    /// The failure that a response stands for. Only the code is taken from its body, which may repeat credentials.
    async fn refusal(&self, signer: &Arc<Signer>, response: HttpResponse) -> Failure {
        let (status, headers) = (response.status(), response.headers());
        if let (301 | 400, Some(region)) = (status.as_u16(), header(headers, BUCKET_REGION))
            && self.move_to(signer, region).await
        {
            return Failure::Passing(format!("the bucket is in the region {region}"));
        }
        let retry_after = header(headers, RETRY_AFTER).and_then(|text| text.parse().ok()).map(Duration::from_secs);
        let (mut body, mut text) = (response.into_body().bytes_stream(), Vec::new());
        let read = async {
            while text.len() < ERROR_BODY.0
                && let Some(Ok(bytes)) = body.next().await
            {
                text.extend_from_slice(&bytes);
            }
        };
        let _ = tokio::time::timeout(ERROR_BODY.1, read).await;
        let text = String::from_utf8_lossy(&text);
        let code = text.split_once("<Code>").and_then(|(_, rest)| Some(rest.split_once("</Code>")?.0));
        let code = code.filter(|code| code.len() <= 64 && code.chars().all(|c| c.is_ascii_alphabetic()));
        Failure::Status { status, code: code.map(|code| self.config.secrets.scrub(code)), retry_after }
    }

    /// Signs for `region` from now on, and says whether that differs from what `signer` did.
    async fn move_to(&self, signer: &Arc<Signer>, region: &str) -> bool {
        if self.config.origin.provider != Provider::S3 || !region.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        {
            return false;
        }
        let mut state = self.state.get().lock().await;
        if state.region.as_deref() != Some(region) {
            *state = State { signer: None, region: Some(region.to_owned()) };
        }
        state.signer.as_ref().is_none_or(|current| !Arc::ptr_eq(current, signer))
    }

    /// The failure of a connection.
    pub fn broken(&self, error: &HttpError) -> Failure {
        let cause = self.config.secrets.scrub(&causes(error).last().unwrap_or(error).to_string());
        let is_lasting = |cause: &(dyn std::error::Error + 'static)| {
            cause.is::<rustls::Error>()
                || cause.downcast_ref::<reqwest::Error>().is_some_and(|error| error.is_builder() || error.is_redirect())
        };
        let cause = format!("the connection failed: {cause}");
        if causes(error).any(is_lasting) { error!(Io, "{cause}").into() } else { Failure::Passing(cause) }
    }

    /// The failure of `object_store` itself, which is mostly one to find credentials.
    fn unsigned(&self, error: &object_store::Error) -> Failure {
        let cause = self.words(error);
        match error {
            object_store::Error::InvalidPath { .. } => error!(InvalidArgument, "{cause}").into(),
            _ if self.has_signed.load(Relaxed) || self.config.is_anonymous() => Failure::Passing(cause),
            _ => error!(
                PermissionDenied,
                "cannot get credentials; give some that work, or for a public bucket the storage option anon=true ({cause})"
            )
            .into(),
        }
    }

    /// An error of `object_store` in words, up to where it begins to quote a server.
    fn words(&self, error: &object_store::Error) -> String {
        let text = error.to_string();
        let end = text.find(['<', '{', '\n']).unwrap_or(text.len());
        self.config.secrets.scrub(text[..end].trim_end_matches([' ', ':']))
    }
}
