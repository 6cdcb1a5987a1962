//! `storage_options`, and fsspec's spellings of them.

use std::{fmt, path::Path};

use object_store::ClientConfigKey;

use super::address::Provider;
use crate::error::{Result, bail};

/// Options of fsspec's file systems that tune caches which do not exist here, or that reading does not need.
const NEEDLESS: &[&str] = &[
    "access",
    "asynchronous",
    "block_size",
    "cache_regions",
    "cache_timeout",
    "cache_type",
    "consistency",
    "default_block_size",
    "default_cache_type",
    "default_fill_cache",
    "listings_expiry_time",
    "max_concurrency",
    "max_paths",
    "max_pool_connections",
    "project",
    "retries.mode",
    "skip_instance_cache",
    "trust_env",
    "use_listings_cache",
    "use_ssl",
];

/// The settings of a connection that `object_store`'s client has no name for.
const OF_THE_CONNECTION: &[&str] =
    &["anon", "anonymous", "ca_bundle", "max_attempts", "retries.max_attempts", "retry_statuses", "ssl", "verify"];

/// The caller's `storage_options`, in the order given. A nested option's name is its path, as in
/// `client_kwargs.region_name`.
#[derive(Clone, Default, PartialEq)]
pub struct StorageOptions(Vec<(String, String)>);

impl StorageOptions {
    pub fn set(&mut self, name: impl Into<String>, value: impl Into<String>) {
        self.0.push((name.into(), value.into()));
    }

    /// The settings of the connection, which hold no credential for a server. With them come the headers, and a cloud's
    /// endpoint and credentials, only if they are asked for.
    pub fn narrowed(&self, with_headers: bool, with_cloud: bool) -> Self {
        let is_kept = |name: &str| match unnested(name).to_ascii_lowercase() {
            name if name.starts_with("headers.") => with_headers,
            name => with_cloud || OF_THE_CONNECTION.contains(&&*name) || name.parse::<ClientConfigKey>().is_ok(),
        };
        Self(self.0.iter().filter(|(name, _)| is_kept(name)).cloned().collect())
    }

    /// The cloud that these options are for, if one of them has a name that only that cloud uses.
    pub fn named_cloud(&self) -> Option<Provider> {
        const BEGINNINGS: [(Provider, &[&str]); 3] = [
            (Provider::S3, &["aws_", "key", "secret", "username", "access_key_id", "region", "profile"]),
            (Provider::Google, &["google_", "project", "service_account", "application_credentials"]),
            (Provider::Azure, &["azure_", "account_", "connection_string", "sas_", "tenant_id"]),
        ];
        self.0.iter().find_map(|(name, _)| {
            let name = unnested(name).to_ascii_lowercase();
            BEGINNINGS.iter().find(|(_, own)| own.iter().any(|it| name.starts_with(it))).map(|&(cloud, _)| cloud)
        })
    }

    /// Returns the options by `object_store`'s names, or by ours where it has none. This may block, since it looks for
    /// files.
    pub(super) fn respelled(&self, provider: Provider) -> Result<Vec<(String, String)>> {
        let mut options = Vec::new();
        for (name, value) in &self.0 {
            let name = unnested(name);
            if name.starts_with("headers.") {
                options.push((name.to_owned(), value.clone()));
            } else {
                respell(provider, &name.to_ascii_lowercase(), value, &mut |name, value| {
                    options.push((name.to_owned(), value.to_owned()))
                })?;
            }
        }
        Ok(options)
    }
}

/// Returns an option's name without the dict of s3fs that it was given in.
fn unnested(name: &str) -> &str {
    ["client_kwargs.", "config_kwargs."].iter().find_map(|outer| name.strip_prefix(outer)).unwrap_or(name)
}

impl fmt::Debug for StorageOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.0.iter().map(|(name, _)| (name, format_args!("***")))).finish()
    }
}

pub fn truth(name: &str, value: &str) -> Result<bool> {
    match &*value.to_ascii_lowercase() {
        "true" | "1" | "yes" | "on" | "y" => Ok(true),
        "false" | "0" | "no" | "off" | "n" => Ok(false),
        _ => bail!(InvalidArgument, "the storage option {name:?} must be true or false"),
    }
}

/// Calls `set` with each option that this one stands for.
pub fn respell(provider: Provider, name: &str, value: &str, set: &mut dyn FnMut(&str, &str)) -> Result<()> {
    use Provider::{Azure, Google, Http, S3};
    match (provider, name) {
        (Google, "project") => set(name, value),
        (_, name) if NEEDLESS.contains(&name) => {}
        (Http, "anon" | "anonymous") => {}
        (_, "anon" | "anonymous") => set("skip_signature", &truth(name, value)?.to_string()),
        (_, "verify") if truth(name, value).is_err() => {
            set("ca_bundle", value);
            set("disable_system_certificates", "true");
        }
        (_, "verify" | "ssl") => set("allow_invalid_certificates", &(!truth(name, value)?).to_string()),
        (_, "retries.max_attempts") => set("max_attempts", value),
        (_, "timeout" | "connect_timeout" | "read_timeout") if let Ok(seconds) = value.parse::<f64>() => {
            set(name, &format!("{}ms", (seconds * 1e3).ceil()))
        }
        (S3, "key" | "username") => set("access_key_id", value),
        (S3, "secret" | "password") => set("secret_access_key", value),
        (S3, "region_name") => set("region", value),
        (S3, "profile_name") => set("profile", value),
        (S3, "requester_pays") => set("request_payer", &truth(name, value)?.to_string()),
        (S3, "signature_version") => set("skip_signature", &value.eq_ignore_ascii_case("unsigned").to_string()),
        (S3, "s3.addressing_style") => set("addressing_style", value),
        (Google, "endpoint_url" | "endpoint") => set("base_url", value.trim_end_matches('/')),
        (Google, "emulator_host") if value.contains("://") => set("base_url", value.trim_end_matches('/')),
        (Google, "emulator_host") => set("base_url", &format!("http://{}", value.trim_end_matches('/'))),
        (Google, "token") => respell_google_token(value.trim(), set)?,
        (Azure, "endpoint_url") => set("endpoint", value),
        (Azure, "account_host") => set("endpoint", &format!("https://{value}")),
        (Azure, "credential") => set(if value.contains("sig=") { "sas_token" } else { "account_key" }, value),
        (Azure, "connection_string") => respell_connection_string(value, set),
        _ => set(name, value),
    }
    Ok(())
}

/// Respells gcsfs's `token`. Only text in the form of an access token is sent as one, since anything else may be a key
/// or the name of its file.
fn respell_google_token(value: &str, set: &mut dyn FnMut(&str, &str)) -> Result<()> {
    let path = expand_home(value);
    let is_token = !value.starts_with(['/', '.', '~'])
        && !value.ends_with(".json")
        && value.chars().all(|c| c.is_ascii_alphanumeric() || "-._~+/=".contains(c));
    match value {
        "anon" => set("skip_signature", "true"),
        "google_default" | "cloud" | "cache" => {}
        _ if value.starts_with('{') => set("service_account_key", value),
        _ if Path::new(&path).is_file() => set("application_credentials", &path),
        _ if is_token && value != "browser" => set("bearer_token", value),
        _ => bail!(InvalidArgument, "the storage option \"token\" is no key, key file that exists, or access token"),
    }
    Ok(())
}

fn respell_connection_string(text: &str, set: &mut dyn FnMut(&str, &str)) {
    let parts = || text.split(';').filter_map(|part| part.trim().split_once('='));
    let part = |wanted: &str| parts().find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value);
    // The account of that name in another of Azure's clouds is someone else's.
    if let Some((account, suffix)) = part("AccountName").zip(part("EndpointSuffix"))
        && suffix != "core.windows.net"
        && part("BlobEndpoint").is_none()
    {
        set("endpoint", &format!("https://{account}.blob.{suffix}"));
    }
    for (name, option) in [
        ("AccountName", "account_name"),
        ("AccountKey", "account_key"),
        ("SharedAccessSignature", "sas_token"),
        ("BlobEndpoint", "endpoint"),
        ("UseDevelopmentStorage", "use_emulator"),
    ] {
        part(name).into_iter().for_each(|value| set(option, value));
    }
}

/// Returns `path` with the home folder in place of a leading `~`.
pub fn expand_home(path: &str) -> String {
    match path.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest).to_string_lossy().into_owned(),
        None => path.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_string_names_the_cloud_that_its_key_is_for() {
        let endpoints = |text| {
            let mut found = Vec::new();
            respell_connection_string(text, &mut |name, value| {
                found.extend((name == "endpoint").then(|| value.to_owned()))
            });
            found
        };
        assert_eq!(endpoints("accountname=me;EndpointSuffix=cloud.example"), ["https://me.blob.cloud.example"]);
        assert_eq!(endpoints("BlobEndpoint=https://own;AccountName=me;EndpointSuffix=cloud.example"), ["https://own"]);
        assert!(endpoints("AccountName=me;EndpointSuffix=core.windows.net").is_empty());
    }
}
