//! The configuration of one origin. It comes from the URL, the options and the environment, in that order of
//! precedence.

use std::{collections::BTreeMap, env, fs, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, HeaderName, HeaderValue, header::AUTHORIZATION};
use object_store::{ClientConfigKey, aws::AmazonS3ConfigKey, azure::AzureConfigKey, gcp::GoogleConfigKey};
use percent_encoding::percent_decode_str;
use reqwest::{Certificate, Url};

use super::{
    address::{Origin, Provider},
    options::{StorageOptions, expand_home, respell, truth},
    policy::Policy,
    profile,
    secrets::Secrets,
};
use crate::error::{Result, bail, error};

/// An option with one of these in its name is a credential, or says where one is.
const CREDENTIALS: [&str; 6] = ["key", "secret", "token", "credentials", "service_account", "client_id"];

/// Variables that providers' own tools read and `object_store` does not, with the option that each stands for.
const VARIABLES: [(Provider, &str, &str); 6] = [
    (Provider::S3, "AWS_NO_SIGN_REQUEST", "anon"),
    (Provider::Google, "STORAGE_EMULATOR_HOST", "emulator_host"),
    (Provider::Google, "GOOGLE_CLOUD_PROJECT", "project"),
    (Provider::Azure, "AZURE_STORAGE_CONNECTION_STRING", "connection_string"),
    (Provider::Azure, "AZURE_STORAGE_ACCOUNT", "account_name"),
    (Provider::Azure, "AZURE_STORAGE_KEY", "account_key"),
];

/// No option has a longer name than this. A longer one may be a key that was typed in place of a name, and is not
/// shown.
const LONGEST_NAME: usize = 39;

/// The settings, by the canonical name that `object_store` has for each. Those that it lacks are removed once applied.
type ClientSettings = BTreeMap<String, String>;

pub struct Config {
    pub origin: Origin,
    pub settings: ClientSettings,
    pub headers: HeaderMap,
    /// The certificates to trust, as PEM text.
    pub authorities: Vec<u8>,
    pub policy: Policy,
    pub secrets: Secrets,
}

impl Config {
    /// Gathers the configuration. This may block, since it reads files.
    pub fn new(origin: Origin, options: &StorageOptions, timeout: Duration) -> Result<Self> {
        let provider = origin.provider;
        let mut profile = None;
        let mut config = Self {
            origin,
            settings: ClientSettings::new(),
            headers: HeaderMap::new(),
            authorities: Vec::new(),
            policy: Policy::new(timeout),
            secrets: Secrets::default(),
        };
        for (name, value) in options.respelled(provider)? {
            let malformed = |what| error!(InvalidArgument, "the storage option {name:?} must be {what}");
            match &*name {
                "max_attempts" => {
                    let count = value.parse().ok().filter(|&count| count > 0);
                    config.policy.attempts = Some(count.ok_or_else(|| malformed("a count of at least 1"))?);
                }
                "retry_statuses" => {
                    let words = value.split([',', ' ', '[', ']', '(', ')']).filter(|word| !word.is_empty());
                    let statuses = words.map(str::parse).collect::<Result<_, _>>();
                    config.policy.statuses = Some(statuses.map_err(|_| malformed("a list of HTTP statuses"))?);
                }
                "profile" if provider == Provider::S3 => profile = Some(value),
                _ if let Some(header) = name.strip_prefix("headers.") => config.add_header(header, &value)?,
                _ => {
                    let shown = if name.len() <= LONGEST_NAME { &name } else { "..." };
                    let unknown =
                        || error!(InvalidArgument, "there is no storage option {shown:?} for this kind of URL");
                    config.settings.insert(canonical(provider, &name).ok_or_else(unknown)?, value);
                }
            }
        }
        config.add_url_credentials()?;
        config.add_defaults(profile)?;
        config.apply_ca_bundle()?;
        config.apply_addressing_style();
        config.apply_requester_pays()?;
        for (_, value) in config.settings.iter_mut().filter(|(name, _)| is_secret(name)) {
            // A secret that was read from a file tends to end in a line break.
            *value = value.trim().to_owned();
            config.secrets.add(value);
        }
        Ok(config)
    }

    /// Returns whether requests are sent unsigned.
    pub fn is_anonymous(&self) -> bool {
        self.setting("skip_signature").is_some_and(|value| truth("", value).unwrap_or(false))
    }

    /// Returns the value of an option, given any of its names.
    pub fn setting(&self, name: &str) -> Option<&str> {
        self.settings.get(&canonical(self.origin.provider, name)?).map(String::as_str)
    }

    fn add_header(&mut self, name: &str, value: &str) -> Result<()> {
        let (Ok(header), Ok(mut content)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) else {
            bail!(InvalidArgument, "a header in storage_options has a character that HTTP does not allow");
        };
        content.set_sensitive(true);
        self.headers.insert(header, content);
        self.secrets.add(value.rsplit(' ').next().unwrap_or(value));
        Ok(())
    }

    fn add_url_credentials(&mut self) -> Result<()> {
        if let Some(user) = self.origin.user.clone() {
            let basic = BASE64_STANDARD.encode(percent_decode_str(&user).collect::<Vec<u8>>());
            self.add_header(AUTHORIZATION.as_str(), &format!("Basic {basic}"))?;
        }
        if let Some(query) = &self.origin.query {
            query.split('&').for_each(|pair| self.secrets.add(pair.split_once('=').map_or(pair, |(_, value)| value)));
            self.settings.extend(canonical(self.origin.provider, "sas_token").map(|name| (name, query.clone())));
        }
        Ok(())
    }

    fn add_defaults(&mut self, profile: Option<String>) -> Result<()> {
        let provider = self.origin.provider;
        if profile.is_some() {
            self.fall_back_on(profile::settings(profile.as_deref(), !self.has_credentials())?);
        }
        self.fall_back_on(self.without_other_accounts(environment(provider)?));
        if provider == Provider::S3 && profile.is_none() {
            let named = env::var("AWS_PROFILE").ok().filter(|name| !name.is_empty());
            self.fall_back_on(profile::settings(named.as_deref(), !self.has_credentials())?);
        }
        let endpoint = self.setting("aws_endpoint_url_s3").or(self.setting("endpoint")).or(self.setting("base_url"));
        if endpoint.is_some_and(|url| !(url.starts_with("http://") || url.starts_with("https://"))) {
            bail!(InvalidArgument, "the endpoint must begin with http:// or https://");
        }
        if let Some(Err(cause)) = endpoint.map(Url::parse) {
            bail!(InvalidArgument, "the endpoint is malformed: {cause}");
        }
        if self.origin.scheme == "http" || endpoint.is_some_and(|url| url.starts_with("http://")) {
            self.fall_back_on([("allow_http".to_owned(), "true".to_owned())]);
        }
        Ok(())
    }

    /// Removes from the environment's `settings` the key, signature and endpoint of an Azure account other than the one
    /// that was asked for.
    fn without_other_accounts(&self, mut settings: Vec<(String, String)>) -> Vec<(String, String)> {
        let provider = self.origin.provider;
        let in_url = self.origin.authority.split_once('@').and_then(|(_, host)| host.split('.').next());
        let Some(account) = in_url.or(self.setting("account_name")) else { return settings };
        let is = |name: &str, option: &str| canonical(provider, name) == canonical(provider, option);
        if settings.iter().any(|(name, value)| is(name, "account_name") && value != account) {
            settings
                .retain(|(name, _)| !["account_key", "sas_token", "endpoint"].iter().any(|option| is(name, option)));
        }
        settings
    }

    fn apply_ca_bundle(&mut self) -> Result<()> {
        let Some(path) = self.settings.remove("ca_bundle") else { return Ok(()) };
        let unusable = |cause: &dyn std::fmt::Display| {
            error!(InvalidArgument, "the file of certificates {path:?} (verify, AWS_CA_BUNDLE) is not usable: {cause}")
        };
        self.authorities = fs::read(expand_home(&path)).map_err(|cause| unusable(&cause))?;
        match Certificate::from_pem_bundle(&self.authorities) {
            Ok(certificates) if !certificates.is_empty() => Ok(()),
            _ => Err(unusable(&"it holds none in the PEM format")),
        }
    }

    /// Puts the bucket before the endpoint's host, as botocore does, where the two make a host name.
    fn apply_addressing_style(&mut self) {
        const VIRTUAL: &str = "aws_virtual_hosted_style_request";
        let bucket = &self.origin.authority;
        let fits_a_host = bucket.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
        let is_virtual = self.settings.remove("addressing_style").is_some_and(|style| style == "virtual");
        if !is_virtual || !fits_a_host || self.settings.contains_key(VIRTUAL) {
            return;
        }
        if let Some(endpoint) = self.setting("aws_endpoint_url_s3").or(self.setting("endpoint")) {
            let Some(endpoint) = with_subdomain(endpoint, bucket) else { return };
            self.settings.insert("aws_endpoint_url_s3".to_owned(), endpoint);
        }
        self.settings.insert(VIRTUAL.to_owned(), "true".to_owned());
    }

    /// Google's `requester_pays` is the project that pays, or true for that of the option `project`.
    fn apply_requester_pays(&mut self) -> Result<()> {
        let project = self.settings.remove("project");
        let Some(value) = self.settings.remove("requester_pays") else { return Ok(()) };
        let payer = match (truth("", &value), project) {
            (Ok(false), _) => return Ok(()),
            (Ok(true), None) => {
                bail!(InvalidArgument, "requester_pays needs the storage option \"project\", which pays")
            }
            (Ok(true), Some(project)) => project,
            (Err(_), _) => value,
        };
        self.add_header("x-goog-user-project", &payer)
    }

    fn has_credentials(&self) -> bool {
        self.is_anonymous() || self.settings.keys().any(|name| is_credential(name))
    }

    /// Adopts those of `others` that are not set yet. Credentials come from one place, never from a mix of two.
    fn fall_back_on(&mut self, others: impl IntoIterator<Item = (String, String)>) {
        let has_credentials = self.has_credentials();
        let has_endpoint = self.setting("endpoint").is_some();
        let has_region = self.setting("default_region").is_some();
        for (name, value) in others {
            let Some(name) = canonical(self.origin.provider, &name) else { continue };
            let outranked = (has_credentials && (is_credential(&name) || name.ends_with("skip_signature")))
                || (has_endpoint && name == "aws_endpoint_url_s3")
                || (has_region && name == "aws_region");
            if !outranked {
                self.settings.entry(name).or_insert(value);
            }
        }
    }
}

fn is_secret(name: &str) -> bool {
    CREDENTIALS.iter().any(|word| name.contains(word)) && !name.ends_with("_enabled")
}

/// Returns whether an option says who the caller is. A key for encryption does not.
fn is_credential(name: &str) -> bool {
    is_secret(name) && !name.contains("sse_") && !name.contains("encryption")
}

/// Returns `endpoint` with `label` before its host, or `None` if the host is an IP address.
fn with_subdomain(endpoint: &str, label: &str) -> Option<String> {
    let mut url = Url::parse(endpoint).ok()?;
    url.set_host(Some(&format!("{label}.{}", url.domain()?))).ok()?;
    Some(url.as_str().trim_end_matches('/').to_owned())
}

fn canonical(provider: Provider, name: &str) -> Option<String> {
    fn by<Key: std::str::FromStr + AsRef<str>>(name: &str) -> Option<String> {
        name.parse::<Key>().ok().map(|key| key.as_ref().to_owned())
    }
    match (provider, name) {
        (_, "ca_bundle") | (Provider::S3, "aws_ca_bundle") => Some("ca_bundle".to_owned()),
        (Provider::S3, "addressing_style") | (Provider::Google, "requester_pays" | "project") => Some(name.to_owned()),
        (Provider::S3, _) => by::<AmazonS3ConfigKey>(name),
        (Provider::Google, _) => by::<GoogleConfigKey>(name),
        (Provider::Azure, _) => by::<AzureConfigKey>(name),
        (Provider::Http, _) => by::<ClientConfigKey>(name),
    }
}

fn environment(provider: Provider) -> Result<Vec<(String, String)>> {
    let prefix = match provider {
        Provider::S3 => "AWS_",
        Provider::Google => "GOOGLE_",
        Provider::Azure => "AZURE_",
        Provider::Http => return Ok(Vec::new()),
    };
    let mut found = Vec::new();
    for (variable, value) in env::vars_os() {
        let (Some(variable), Some(value)) = (variable.to_str(), value.to_str().filter(|value| !value.is_empty()))
        else {
            continue;
        };
        if let Some((.., name)) = VARIABLES.iter().find(|known| (known.0, known.1) == (provider, variable)) {
            respell(provider, name, value, &mut |name, value| found.push((name.to_owned(), value.to_owned())))?;
        } else if variable.starts_with(prefix) || (provider, variable) == (Provider::Azure, "IDENTITY_ENDPOINT") {
            found.push((variable.to_ascii_lowercase(), value.to_owned()));
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::{super::address::Address, *};

    fn config(url: &str, given: &[(&str, &str)]) -> Config {
        let mut options = StorageOptions::default();
        given.iter().for_each(|(name, value)| options.set(*name, *value));
        options.set("anon", "true");
        Config::new(Address::parse(url).unwrap().origin, &options, Duration::MAX).unwrap()
    }

    #[test]
    fn virtual_addressing_puts_the_bucket_before_a_host_name_only() {
        for (url, endpoint, expected) in [
            ("s3://data", "http://localhost:9000/", Some("http://data.localhost:9000")),
            ("s3://data", "http://127.0.0.1:9000", None),
            ("s3://data", "http://[::1]:9000", None),
            ("s3://My_Data", "http://localhost:9000", None),
        ] {
            let config = config(url, &[("endpoint_url", endpoint), ("config_kwargs.s3.addressing_style", "virtual")]);
            assert_eq!(config.setting("aws_endpoint_url_s3"), expected);
            assert_eq!(config.setting("virtual_hosted_style_request").is_some(), expected.is_some());
        }
    }

    #[test]
    fn the_environments_azure_account_lends_nothing_to_another() {
        let environment = ["azure_storage_account_name", "azure_storage_sas_token", "endpoint", "azure_client_id"];
        let kept = |url, given: &[_]| {
            let settings = environment.map(|name| (name.to_owned(), "mine".to_owned())).to_vec();
            config(url, &[given, &[("endpoint", "http://127.0.0.1:1")]].concat()).without_other_accounts(settings).len()
        };
        assert_eq!(kept("az://data", &[("account_name", "mine")]), 4);
        assert_eq!(kept("az://data", &[("account_name", "theirs")]), 2);
        assert_eq!(kept("abfss://data@theirs.dfs.core.windows.net", &[]), 2);
    }
}
