//! `storage_options`, and fsspec's spellings of them.

use std::fmt;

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

/// Names and values, in the order given. A nested option's name is its path, as in `client_kwargs.region_name`.
#[derive(Clone, Default)]
pub struct StorageOptions(Vec<(String, String)>);

impl StorageOptions {
    pub fn set(&mut self, name: impl Into<String>, value: impl Into<String>) {
        self.0.push((name.into(), value.into()));
    }

    /// The options by `object_store`'s names, or by ours where it has none.
    pub(super) fn respelled(&self, provider: Provider) -> Result<Vec<(String, String)>> {
        let mut options = Vec::new();
        for (name, value) in &self.0 {
            let name = ["client_kwargs.", "config_kwargs."].iter().find_map(|n| name.strip_prefix(n)).unwrap_or(name);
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
        (_, name) if NEEDLESS.contains(&name) => {}
        (Http, "anon" | "anonymous") => {}
        (_, "anon" | "anonymous") => set("skip_signature", &truth(name, value)?.to_string()),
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
        (S3, "s3.addressing_style") => set("virtual_hosted_style_request", &(value == "virtual").to_string()),
        (Google, "endpoint_url" | "endpoint") => set("base_url", value.trim_end_matches('/')),
        (Google, "token") => match value {
            "anon" => set("skip_signature", "true"),
            "google_default" | "cloud" | "cache" => {}
            _ if value.starts_with('{') => set("service_account_key", value),
            _ if value.ends_with(".json") => set("application_credentials", value),
            _ => set("bearer_token", value),
        },
        (Azure, "endpoint_url") => set("endpoint", value),
        (Azure, "account_host") => set("endpoint", &format!("https://{value}")),
        (Azure, "connection_string") => {
            for (name, value) in value.split(';').filter_map(|part| part.trim().split_once('=')) {
                match name {
                    "AccountName" => set("account_name", value),
                    "AccountKey" => set("account_key", value),
                    "SharedAccessSignature" => set("sas_token", value),
                    "BlobEndpoint" => set("endpoint", value),
                    "UseDevelopmentStorage" => set("use_emulator", value),
                    _ => {}
                }
            }
        }
        _ => set(name, value),
    }
    Ok(())
}
