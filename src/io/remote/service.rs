//! The client of one server or bucket, which makes single attempts at requests, and listings.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::StreamExt;
use http::{
    HeaderName, HeaderValue, Method,
    header::{ACCEPT_ENCODING, CONTENT_ENCODING, IF_NONE_MATCH, RANGE},
};
use object_store::{
    GetOptions, GetRange,
    client::{HttpError, HttpErrorKind, HttpRequest, HttpRequestBody, HttpResponse},
    list::PaginatedListResult,
};
use quick_xml::events::Event;
use tokio::sync::{Mutex, Semaphore};

use super::{
    address::Provider,
    answer::Answer,
    attempts::Attempts,
    config::Config,
    failure::{Failure, causes},
    headers::{header, retry_after},
    network::{Heartbeat, Network, RequestQueue, early_places},
    redirect::{BadRedirect, RedirectedTo},
    signer::{Signer, Unlisted},
    throttle::Throttle,
};
use crate::{
    error::{Result, bail, error},
    runtime::{PerProcess, blocking},
};

/// How much of an error's body is searched for its code, and how long it is waited for.
const ERROR_BODY: (usize, Duration) = (4096, Duration::from_secs(1));

const BUCKET_REGION: HeaderName = HeaderName::from_static("x-amz-bucket-region");

pub struct Service {
    pub config: Arc<Config>,
    state: PerProcess<Mutex<SignerState>>,
    /// The handle's working memory, and the early answers that it has room for.
    memory: u64,
    early: PerProcess<Arc<Semaphore>>,
    /// Why the first search for credentials failed. It is slow, and so is not made by every request.
    search: PerProcess<Mutex<Option<Failure>>>,
    /// This is set once a request for a range was answered with the whole object.
    pub ignores_ranges: AtomicBool,
    /// Whether a range that counts from the end is of no use, as on Azure. Other ranges may still work.
    pub ignores_suffixes: AtomicBool,
    /// This is set once GET has served an object for which HEAD was of no use, as with a URL that is signed for GET.
    pub refuses_head: AtomicBool,
    throttle: Throttle,
    /// This is set once another origin, to which a redirect led, has sent an object without being given credentials.
    redirects_are_served: AtomicBool,
    /// This is set once credentials were found. A failure to renew them is then retried.
    has_signed: AtomicBool,
}

#[derive(Default)]
struct SignerState {
    signer: Option<Arc<Signer>>,
    /// The region that S3 has said the bucket is in.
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
        Self {
            state: PerProcess::new(),
            memory,
            early: PerProcess::new(),
            search: PerProcess::new(),
            ignores_ranges: AtomicBool::new(false),
            ignores_suffixes: AtomicBool::new(config.origin.provider == Provider::Azure),
            refuses_head: AtomicBool::new(false),
            throttle: Throttle::default(),
            redirects_are_served: AtomicBool::new(false),
            has_signed: AtomicBool::new(false),
            config: Arc::new(config),
        }
    }

    pub fn attempts<'a>(&'a self, heartbeat: &'a Heartbeat) -> Attempts<'a> {
        Attempts::new(&self.config.policy, &self.throttle, heartbeat)
    }

    pub fn early_queue(&self) -> RequestQueue<'_> {
        RequestQueue::Early(self.early.get_or(|| Arc::new(Semaphore::new(early_places(self.memory)))))
    }

    async fn signer(&self) -> Result<Arc<Signer>> {
        let mut state = self.state.get().lock().await;
        if let Some(signer) = &state.signer {
            return Ok(signer.clone());
        }
        let network = Network::get()?;
        let config = self.config.clone();
        let region = state.region.clone();
        let made = blocking(move || Signer::new(network, &config, region.as_deref())).await?;
        let signer =
            made.map_err(|cause| error!(InvalidArgument, "its settings are not usable: {}", self.error_text(&cause)))?;
        Ok(state.signer.insert(Arc::new(signer)).clone())
    }

    /// Makes one request for an object or a range of it. A web server is told to send no body if the object has
    /// `known_tag`.
    pub async fn get(&self, path: &str, range: Option<GetRange>, known_tag: Option<&str>) -> Result<Answer, Failure> {
        self.request(path, GetOptions { range, ..GetOptions::default() }, known_tag).await
    }

    /// Makes one HEAD request. The answer has no bytes to come.
    pub async fn head(&self, path: &str) -> Result<Answer, Failure> {
        let mut answer = self.request(path, GetOptions { head: true, ..GetOptions::default() }, None).await?;
        answer.rest = 0..0;
        Ok(answer)
    }

    async fn request(&self, path: &str, options: GetOptions, known_tag: Option<&str>) -> Result<Answer, Failure> {
        let signer = self.signer().await?;
        let mut request = match self.sign(&signer, path, options.clone()).await? {
            Some(request) => request,
            None => self.plain_request(path, &options, known_tag)?,
        };
        request.headers_mut().extend(self.config.headers.clone());
        let response = signer.http.execute(request).await.map_err(|cause| self.unsent(&cause))?;
        if !matches!(response.status().as_u16(), 200 | 203 | 206) {
            return Err(self.doubt_absence(self.refusal(&signer, response).await));
        }
        if response.extensions().get::<RedirectedTo>().is_some() {
            self.redirects_are_served.store(true, Relaxed);
        }
        // In a bucket this header is only a label on the stored bytes.
        let encoding = header(response.headers(), CONTENT_ENCODING).filter(|name| !matches!(*name, "" | "identity"));
        if encoding.is_some() && self.config.origin.provider == Provider::Http {
            return Err(error!(Unsupported, "the server applies a Content-Encoding, though asked for none").into());
        }
        let answer = Answer::new(response)?;
        if let (Some(GetRange::Bounded(range)), false) = (options.range, answer.partial)
            && (range.start > 0 || answer.identity.len.is_some_and(|len| range.end < len))
        {
            self.ignores_ranges.store(true, Relaxed);
        }
        Ok(answer)
    }

    /// Makes a doubtful 404 a failure to retry. Some servers answer 404 for what they forbid, and another origin lacks
    /// the caller's credentials. So its 404 means absence only if it has a bucket's error code, or once that origin has
    /// served something, as it may have by the next attempt.
    fn doubt_absence(&self, failure: Failure) -> Failure {
        let has_credentials = !self.config.headers.is_empty() || self.config.origin.query.is_some();
        match &failure {
            Failure::Status { redirected_to: Some(_), code: None, .. }
                if failure.is_absence() && has_credentials && !self.redirects_are_served.load(Relaxed) =>
            {
                Failure::Passing(failure.to_string())
            }
            _ => failure,
        }
    }

    async fn sign(&self, signer: &Signer, path: &str, options: GetOptions) -> Result<Option<HttpRequest>, Failure> {
        let sign = async || signer.sign(path, options).await.map_err(|cause| self.unsigned(&cause));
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

    fn plain_request(&self, path: &str, options: &GetOptions, known_tag: Option<&str>) -> Result<HttpRequest> {
        let method = if options.head { Method::HEAD } else { Method::GET };
        let request = http::Request::builder().method(method).uri(self.config.origin.url("", path));
        let request = request.header(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let request = options.range.iter().fold(request, |request, range| request.header(RANGE, range.to_string()));
        let request = known_tag.into_iter().fold(request, |request, tag| request.header(IF_NONE_MATCH, tag));
        request.body(HttpRequestBody::empty()).map_err(|cause| error!(InvalidArgument, "the URL is malformed: {cause}"))
    }

    /// Lists what is directly under `prefix`, which is empty or ends in `/`. A plain server gives `None`.
    pub async fn list(self: &Arc<Self>, prefix: String) -> Result<Option<Listing>> {
        let service = self.clone();
        Network::run(|heartbeat| async move { service.list_pages(&prefix, &heartbeat).await }).await
    }

    async fn list_pages(&self, prefix: &str, heartbeat: &Heartbeat) -> Result<Option<Listing>> {
        let _permit = heartbeat.permit(RequestQueue::Reads, self.config.policy.silence_limit()).await;
        let mut listing = Listing::default();
        let mut token = None;
        let mut attempts = self.attempts(heartbeat);
        loop {
            let page = match attempts.make(|| self.list_page(prefix, token.clone())).await {
                Ok(Some(page)) => page,
                Ok(None) => return Ok(None),
                Err(failure) => {
                    attempts.after(failure).await.map_err(|error| error.within("listing it"))?;
                    continue;
                }
            };
            let name = |path: &object_store::path::Path| Some(path.as_ref().strip_prefix(prefix)?.to_owned());
            listing.folders.extend(page.result.common_prefixes.iter().filter_map(name));
            listing.objects.extend(page.result.objects.iter().filter_map(|object| name(&object.location)));
            match page.page_token.filter(|next| !next.is_empty()) {
                None => return Ok(Some(listing)),
                next if next == token => bail!(Io, "the server gives the same page of a listing for ever"),
                next => token = next,
            }
            attempts = self.attempts(heartbeat);
            heartbeat.beat();
        }
    }

    async fn list_page(&self, prefix: &str, token: Option<String>) -> Result<Option<PaginatedListResult>, Failure> {
        let signer = self.signer().await?;
        match signer.list(prefix, token).await.transpose() {
            Ok(page) => Ok(page),
            Err(Unlisted::Refused(response)) => Err(self.refusal(&signer, response).await),
            Err(Unlisted::Unsent(cause)) => Err(self.unsent(&cause)),
            Err(Unlisted::Other(cause)) => Err(self.unsigned(&cause)),
        }
    }

    /// Turns an error response into a failure. Only the code is taken from its body, which may repeat credentials.
    async fn refusal(&self, signer: &Arc<Signer>, response: HttpResponse) -> Failure {
        let status = response.status();
        let headers = response.headers();
        if let (301 | 400, Some(region)) = (status.as_u16(), header(headers, BUCKET_REGION))
            && self.move_to(signer, region).await
        {
            return Failure::Passing(format!("the bucket is in the region {region}"));
        }
        let retry_after = retry_after(headers);
        let redirected_to = response.extensions().get().map(|RedirectedTo(origin)| origin.clone());
        let mut body = response.into_body().bytes_stream();
        let mut text = Vec::new();
        let read = async {
            while text.len() < ERROR_BODY.0
                && let Some(Ok(bytes)) = body.next().await
            {
                text.extend_from_slice(&bytes);
            }
        };
        let _ = tokio::time::timeout(ERROR_BODY.1, read).await;
        let code = error_code(&text);
        Failure::Status { status, code: code.map(|code| self.config.secrets.scrub(&code)), retry_after, redirected_to }
    }

    /// Signs for `region` from now on, and returns whether that differs from what `signer` did.
    async fn move_to(&self, signer: &Arc<Signer>, region: &str) -> bool {
        if self.config.origin.provider != Provider::S3 || !region.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        {
            return false;
        }
        let mut state = self.state.get().lock().await;
        if state.region.as_deref() != Some(region) {
            *state = SignerState { signer: None, region: Some(region.to_owned()) };
        }
        state.signer.as_ref().is_none_or(|current| !Arc::ptr_eq(current, signer))
    }

    /// Classifies the failure of a connection before its answer. One that timed out counts as silence and not as an
    /// outage.
    fn unsent(&self, error: &HttpError) -> Failure {
        match self.broken(error) {
            Failure::Passing(cause) if error.kind() != HttpErrorKind::Timeout => Failure::Unreachable(cause),
            failure => failure,
        }
    }

    /// Classifies the failure of a connection.
    pub fn broken(&self, error: &HttpError) -> Failure {
        let cause = self.config.secrets.scrub(&causes(error).last().unwrap_or(error).to_string());
        let is_lasting = |cause: &(dyn std::error::Error + 'static)| {
            cause.is::<rustls::Error>()
                || cause.is::<BadRedirect>()
                || cause.downcast_ref::<reqwest::Error>().is_some_and(reqwest::Error::is_builder)
        };
        let cause = format!("the connection failed: {cause}");
        if causes(error).any(is_lasting) { error!(Io, "{cause}").into() } else { Failure::Passing(cause) }
    }

    /// Classifies a failure of `object_store` itself, which is mostly a failure to find credentials.
    fn unsigned(&self, error: &object_store::Error) -> Failure {
        let cause = self.error_text(error);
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

    /// Returns the text of an error of `object_store`, up to where it begins to quote a server or a key file.
    fn error_text(&self, error: &object_store::Error) -> String {
        let text = self.config.secrets.scrub(&error.to_string());
        let quotes = ["<", "{", "\n", "string \""].into_iter().filter_map(|start| text.find(start));
        text[..quotes.min().unwrap_or(text.len())].trim_end_matches([' ', ':']).to_owned()
    }
}

/// Returns the word in the first `Code` element of an error's XML, which may be cut off after it.
fn error_code(body: &[u8]) -> Option<String> {
    let mut reader = quick_xml::Reader::from_reader(body);
    loop {
        match reader.read_event().ok()? {
            Event::Start(tag) if tag.local_name().as_ref() == b"Code" => break,
            Event::Eof => return None,
            _ => {}
        }
    }
    let Event::Text(code) = reader.read_event().ok()? else { return None };
    (code.len() <= 64 && code.iter().all(u8::is_ascii_alphabetic)).then(|| String::from_utf8_lossy(&code).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_word_is_taken_from_the_body_of_an_error() {
        let code = |body: &str| error_code(body.as_bytes());
        assert_eq!(code("\u{feff}<?xml version='1.0'?><Error><Code>SlowDown</Code><Mess").as_deref(), Some("SlowDown"));
        assert_eq!(
            ["<Error><Code>key=123</Code></Error>", "<html><p>Gone</html>", "{}", ""].map(code),
            [const { None }; 4]
        );
    }
}
