//! All that is needed to reach one origin, from its URL, the options and the environment, in that order of rank.

use std::{collections::BTreeMap, env, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, HeaderName, HeaderValue, header::AUTHORIZATION};
use object_store::{ClientConfigKey, aws::AmazonS3ConfigKey, azure::AzureConfigKey, gcp::GoogleConfigKey};
use percent_encoding::percent_decode_str;

use super::{
    address::{Origin, Provider},
    failure::Policy,
    options::{StorageOptions, respell, truth},
    profile,
    secrets::Secrets,
};
use crate::error::{Result, bail, error};

/// An option with one of these in its name is a credential, or says where one is.
const CREDENTIALS: [&str; 6] = ["key", "secret", "token", "credentials", "service_account", "client_id"];

/// Variables that providers' own tools read and `object_store` does not, with the option that each stands for.
const VARIABLES: [(Provider, &str, &str); 5] = [
    (Provider::S3, "AWS_NO_SIGN_REQUEST", "anon"),
    (Provider::Google, "STORAGE_EMULATOR_HOST", "endpoint_url"),
    (Provider::Azure, "AZURE_STORAGE_CONNECTION_STRING", "connection_string"),
    (Provider::Azure, "AZURE_STORAGE_ACCOUNT", "account_name"),
    (Provider::Azure, "AZURE_STORAGE_KEY", "account_key"),
];

/// Values by the one name that `object_store` has for each.
type Settings = BTreeMap<String, String>;

pub struct Config {
    pub origin: Origin,
    pub settings: Settings,
    pub headers: HeaderMap,
    pub policy: Policy,
    pub secrets: Secrets,
}

impl Config {
    /// It may read files.
    pub fn new(origin: Origin, options: &StorageOptions, timeout: Duration) -> Result<Self> {
        let (provider, mut profile) = (origin.provider, None);
        let (settings, headers, secrets) = Default::default();
        let mut config = Self { origin, settings, headers, policy: Policy::new(timeout), secrets };
        for (name, value) in options.respelled(provider)? {
            let malformed = |what| error!(InvalidArgument, "the storage option {name:?} must be {what}");
            match &*name {
                "max_attempts" => {
                    let count = value.parse().ok().filter(|&count| count > 0);
                    config.policy.attempts = count.ok_or_else(|| malformed("a count of at least 1"))?;
                }
                "retry_statuses" => {
                    let words = value.split([',', ' ', '[', ']', '(', ')']).filter(|word| !word.is_empty());
                    let statuses = words.map(str::parse).collect::<Result<_, _>>();
                    config.policy.statuses = Some(statuses.map_err(|_| malformed("a list of HTTP statuses"))?);
                }
                "profile" if provider == Provider::S3 => profile = Some(value),
                _ if let Some(header) = name.strip_prefix("headers.") => config.add_header(header, &value)?,
                _ => {
                    let unknown =
                        || error!(InvalidArgument, "there is no storage option {name:?} for this kind of URL");
                    config.settings.insert(canonical(provider, &name).ok_or_else(unknown)?, value);
                }
            }
        }
        config.add_url_credentials()?;
        config.add_defaults(profile)?;
        for (_, value) in config.settings.iter().filter(|(name, _)| is_credential(name)) {
            config.secrets.add(value);
        }
        Ok(config)
    }

    /// Whether requests go unsigned.
    pub fn is_anonymous(&self) -> bool {
        self.setting("skip_signature").is_some_and(|value| truth("", value).unwrap_or(false))
    }

    /// The value of an option, by any of its names.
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
            self.fall_back_on(profile::settings(profile.as_deref())?);
        }
        self.fall_back_on(environment(provider)?);
        if provider == Provider::S3 && !self.has_credentials() {
            self.fall_back_on(profile::settings(env::var("AWS_PROFILE").ok().as_deref())?);
        }
        let endpoint = self.setting("aws_endpoint_url_s3").or(self.setting("endpoint")).or(self.setting("base_url"));
        if endpoint.is_some_and(|url| !(url.starts_with("http://") || url.starts_with("https://"))) {
            bail!(InvalidArgument, "the endpoint must begin with http:// or https://");
        }
        if self.origin.scheme == "http" || endpoint.is_some_and(|url| url.starts_with("http://")) {
            self.fall_back_on([("allow_http".to_owned(), "true".to_owned())]);
        }
        Ok(())
    }

    fn has_credentials(&self) -> bool {
        self.is_anonymous() || self.settings.keys().any(|name| is_credential(name))
    }

    /// Takes those of `others` that are still open. Credentials come from one place, never from a mix of two.
    fn fall_back_on(&mut self, others: impl IntoIterator<Item = (String, String)>) {
        let (has_credentials, has_endpoint) = (self.has_credentials(), self.setting("endpoint").is_some());
        for (name, value) in others {
            let Some(name) = canonical(self.origin.provider, &name) else { continue };
            let outranked = (has_credentials && (is_credential(&name) || name.ends_with("skip_signature")))
                || (has_endpoint && name == "aws_endpoint_url_s3");
            if !outranked {
                self.settings.entry(name).or_insert(value);
            }
        }
    }
}

fn is_credential(name: &str) -> bool {
    CREDENTIALS.iter().any(|word| name.contains(word)) && !name.contains("sse_") && !name.contains("encryption")
}

fn canonical(provider: Provider, name: &str) -> Option<String> {
    fn by<Key: std::str::FromStr + AsRef<str>>(name: &str) -> Option<String> {
        name.parse::<Key>().ok().map(|key| key.as_ref().to_owned())
    }
    match provider {
        Provider::S3 => by::<AmazonS3ConfigKey>(name),
        Provider::Google => by::<GoogleConfigKey>(name),
        Provider::Azure => by::<AzureConfigKey>(name),
        Provider::Http => by::<ClientConfigKey>(name),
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
