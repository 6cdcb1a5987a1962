//! The profiles in AWS's shared files, which `object_store` does not read.
//!
//! The files are parsed here because their nested and indented entries, and their comments, are not plain INI.

use std::{collections::BTreeMap, env, fs, path::PathBuf};

use crate::error::{Result, bail};

const KEY_ID: &str = "aws_access_key_id";

/// The entries that are taken from a profile, each with the option that it sets. A later one outranks an earlier one.
const ENTRIES: [(&str, &str); 8] = [
    (KEY_ID, KEY_ID),
    ("aws_secret_access_key", "aws_secret_access_key"),
    ("aws_session_token", "aws_session_token"),
    ("region", "region"),
    ("ca_bundle", "ca_bundle"),
    ("endpoint_url", "endpoint_url"),
    ("s3.endpoint_url", "endpoint_url"),
    ("s3.addressing_style", "addressing_style"),
];

/// Reads the settings of the profile `named`, or else of the default one. If the keys are not found elsewhere
/// (`needs_keys`), a named profile must hold them, since the machine's role would be another identity.
pub fn settings(named: Option<&str>, needs_keys: bool) -> Result<BTreeMap<String, String>> {
    let name = named.unwrap_or("default");
    let read = |variable, usual| {
        let path = env::var_os(variable).map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(usual)));
        String::from_utf8_lossy(&path.and_then(|path| fs::read(path).ok()).unwrap_or_default()).into_owned()
    };
    let config = read("AWS_CONFIG_FILE", ".aws/config");
    let found = parse(&config, &read("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials"), name);
    if named.is_some() && needs_keys && !found.contains_key(KEY_ID) {
        bail!(
            InvalidArgument,
            "the AWS profile {name:?} does not exist or holds no keys; if it signs in by SSO, a role or a process, \
             put its keys in the environment with `aws configure export-credentials --format env`"
        );
    }
    Ok(found)
}

fn parse(config: &str, credentials: &str, name: &str) -> BTreeMap<String, String> {
    let mut entries = BTreeMap::new();
    for text in [config, credentials] {
        entries.extend(section(text, &[name]));
        entries.extend(section(text, &["profile", name]));
    }
    if let Some(services) = entries.get("services").cloned() {
        entries.extend(section(config, &["services", &services]));
    }
    ENTRIES.iter().filter_map(|(entry, option)| Some((option.to_string(), entries.get(*entry)?.clone()))).collect()
}

/// Returns the entries of the section whose heading has these words. An entry that is indented below `s3 =` is named
/// `s3.entry`.
fn section(text: &str, heading: &[&str]) -> Vec<(String, String)> {
    let mut entries = Vec::new();
    let mut is_inside = false;
    let mut parent: Option<(usize, String)> = None;
    for line in text.trim_start_matches('\u{feff}').lines() {
        let content = line.trim_start();
        let indent = line.len() - content.len();
        if let Some((title, _)) = content.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            let words = title.split_whitespace().map(|word| word.trim_matches(['"', '\'']));
            is_inside = words.eq(heading.iter().flat_map(|part| part.split_whitespace()));
            parent = None;
        } else if let Some((name, value)) =
            content.split_once('=').filter(|_| is_inside && !content.starts_with(['#', ';']))
        {
            let name = name.trim().to_ascii_lowercase();
            let value = value.trim().to_owned();
            parent.take_if(|(parent_indent, _)| indent <= *parent_indent);
            match &parent {
                Some((_, parent)) => entries.push((format!("{parent}.{name}"), value)),
                None if value.is_empty() => parent = Some((indent, name)),
                None => entries.push((name, value)),
            }
        }
    }
    entries
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profile_has_the_endpoint_of_s3_and_of_no_other_service() {
        let config = "\u{feff}[default] # mine\r\nendpoint_url = all\r\ns3 =\r\n  endpoint_url = s3\r\nregion = here\r\n\
                      [profile \"my lab\"]\nservices = local\n# region = there\n\
                      [services local]\ns3 =\n  endpoint_url = minio\ndynamodb =\n  endpoint_url = tables\n";
        let shown = |name| format!("{:?}", parse(config, "[my lab]\nAWS_ACCESS_KEY_ID=id", name));
        assert_eq!(shown("default"), r#"{"endpoint_url": "s3", "region": "here"}"#);
        assert_eq!(shown("my lab"), r#"{"aws_access_key_id": "id", "endpoint_url": "minio"}"#);
        assert_eq!(shown("local"), "{}");
    }
}
