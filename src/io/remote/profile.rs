//! The keys in AWS's shared files, which `object_store` does not read.

use std::{collections::BTreeMap, env, fs, path::PathBuf};

use crate::error::{Result, bail};

/// What is taken from a profile.
const SETTINGS: [&str; 5] =
    ["aws_access_key_id", "aws_secret_access_key", "aws_session_token", "region", "endpoint_url"];

/// The settings of the profile `named`, which must hold keys, or else of the default one, which need not exist.
pub fn settings(named: Option<&str>) -> Result<BTreeMap<String, String>> {
    let (name, mut found) = (named.unwrap_or("default"), BTreeMap::new());
    for (variable, file) in [("AWS_CONFIG_FILE", ".aws/config"), ("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials")] {
        let path = env::var_os(variable).map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(file)));
        found.extend(section(&path.and_then(|path| fs::read_to_string(path).ok()).unwrap_or_default(), name));
    }
    if named.is_some() && !found.contains_key(SETTINGS[0]) {
        bail!(
            InvalidArgument,
            "the AWS profile {name:?} does not exist or holds no keys; if it signs in by SSO, a role or a process, \
             put its keys in the environment with `aws configure export-credentials --format env`"
        );
    }
    Ok(found)
}

fn section(text: &str, name: &str) -> Vec<(String, String)> {
    let is_heading = |line: &str| {
        let heading = line.strip_prefix('[').and_then(|line| line.strip_suffix(']'));
        heading.is_some_and(|heading| heading.trim_start_matches("profile ").trim() == name)
    };
    let lines = text.lines().map(str::trim).skip_while(|line| !is_heading(line)).skip(1);
    let pairs = lines.take_while(|line| !line.starts_with('[')).filter_map(|line| line.split_once('='));
    let pairs = pairs.map(|(name, value)| (name.trim().to_ascii_lowercase(), value.trim().to_owned()));
    pairs.filter(|(name, _)| SETTINGS.contains(&&**name)).collect()
}
