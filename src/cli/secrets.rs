//! Keeps the credentials on a command line out of the command's errors and warnings.
//!
//! The library hides the credentials that reach it as such. A mistyped command puts them elsewhere: a URL is taken for
//! a selection or a local path, and a storage option without its flag for a store. So the arguments are searched
//! before they are parsed, wherever they stand.

use std::{cmp::Reverse, ffi::OsString};

use clap::{
    builder::StyledStr,
    error::{ContextKind, ContextValue, ErrorKind},
};

use crate::error::Printable;

const STORAGE_OPTION: &str = "--storage-option";
const HIDDEN: &str = "***";

/// Parts of the names of settings and flags that hold credentials.
const CREDENTIAL_WORDS: [&str; 11] =
    ["auth", "bearer", "connection", "credential", "header", "key", "pass", "sas", "secret", "sig", "token"];

/// A shorter secret is hidden only together with the text around it, since alone it would match ordinary words.
const SHORTEST_ALONE: usize = 8;

/// The parts of a command line that no message may repeat.
pub struct Secrets {
    arguments: Vec<TypedArgument>,
    /// Each secret text with what is shown in its place, longest first.
    replacements: Vec<(String, String)>,
}

struct TypedArgument {
    text: String,
    /// Whether a storage option, or another flag for a credential, is the last flag before it.
    follows_credential_flag: bool,
}

impl Secrets {
    pub fn find(command_line: &[OsString]) -> Self {
        let mut secrets = Self { arguments: Vec::new(), replacements: Vec::new() };
        let mut follows_credential_flag = false;
        let mut previous = String::new();
        for text in command_line.iter().skip(1).map(|argument| argument.to_string_lossy().into_owned()) {
            let (name, value) = text.split_once('=').unwrap_or((&text, ""));
            if let Some(setting) = text.strip_prefix(STORAGE_OPTION) {
                secrets.add_setting(setting.trim_start_matches(['=', ' ']), true);
            } else if previous == STORAGE_OPTION {
                secrets.add_setting(&text, true);
            } else if name.starts_with('-') && !is_credential(name) {
                secrets.add_setting(value, false);
            } else if follows_credential_flag && lacks_its_value(&previous) && !text.starts_with('-') {
                secrets.add(&text, HIDDEN);
            } else {
                secrets.add_setting(&text, false);
            }
            let is_flag = text.starts_with('-');
            let is_credential_flag = name.starts_with("--storage") || is_credential(name);
            secrets.arguments.push(TypedArgument { text: text.clone(), follows_credential_flag });
            follows_credential_flag = if is_flag { is_credential_flag } else { follows_credential_flag };
            previous = text;
        }
        secrets.replacements.sort_by_key(|(secret, _)| Reverse(secret.len()));
        secrets
    }

    /// Notes the secrets of an argument that may be `NAME=VALUE` or a URL.
    fn add_setting(&mut self, text: &str, is_storage_option: bool) {
        match text.split_once('=') {
            Some((name, value)) if is_name(name) && is_credential(name) => {
                self.add(text, &format!("{name}={HIDDEN}"));
                self.add_alone(value);
            }
            // A key in Base64 that was given without a name looks like a name without a value.
            Some((name, value)) if is_storage_option && value.trim_matches('=').is_empty() => self.add_alone(name),
            Some((name, _)) if is_storage_option && !is_name(name) => self.add_alone(name),
            _ => {}
        }
        self.add_url(text);
    }

    /// Notes the user and the query of a URL, however mistyped the rest of it is.
    fn add_url(&mut self, text: &str) {
        let (scheme, rest) = text.split_once("//").or_else(|| text.split_once(":/")).unwrap_or(("", text));
        // A password may hold any character, so the last `@` before a query ends it.
        let query = rest.find('?').map(|start| &rest[start..]).filter(|query| query.contains('='));
        let before_query = &rest[..rest.len() - query.map_or(0, str::len)];
        if let Some((user, _)) = before_query.rsplit_once('@').or_else(|| rest.rsplit_once('@')) {
            let password = user.split_once(':').map(|(_, password)| password);
            if password.is_some() || (scheme.to_ascii_lowercase().contains("http") && !user.contains('/')) {
                self.add(&format!("{user}@"), &format!("{HIDDEN}@"));
                self.add_alone(password.unwrap_or(user));
            }
        }
        if let Some(query) = query {
            // A password with a `?` in it leaves a query that starts within the user.
            let start = rest.rfind('?').filter(|&start| rest[start..].contains('=')).unwrap_or(before_query.len());
            for query in [query, &rest[start..]] {
                self.add(query, &format!("?{HIDDEN}"));
                query.split('&').filter_map(|pair| pair.split_once('=')).for_each(|(_, value)| self.add_alone(value));
            }
        }
    }

    fn add_alone(&mut self, secret: &str) {
        if secret.len() >= SHORTEST_ALONE {
            self.add(secret, HIDDEN);
        }
    }

    /// Notes a secret in each way that a message may spell it.
    fn add(&mut self, secret: &str, shown: &str) {
        let quoted = format!("{secret:?}");
        let spellings = [secret, &quoted[1..quoted.len() - 1], &Printable(secret).to_string()].map(str::to_owned);
        self.replacements.extend(spellings.into_iter().filter(|it| !it.is_empty()).map(|it| (it, shown.to_owned())));
    }

    /// Returns a message with the secrets hidden.
    pub fn hide(&self, message: &str) -> String {
        self.replacements.iter().fold(message.to_owned(), |message, (secret, shown)| message.replace(secret, shown))
    }

    /// Hides the secrets in a usage error. Such an error repeats an argument or a part of one, and its cause and tips
    /// may repeat smaller parts. So if the argument could hold a secret, the error is rebuilt without them.
    pub fn hide_in_usage(&self, error: clap::Error, command: &clap::Command) -> clap::Error {
        let repeated = match error.kind() {
            ErrorKind::UnknownArgument => ContextKind::InvalidArg,
            ErrorKind::InvalidSubcommand => ContextKind::InvalidSubcommand,
            _ => ContextKind::InvalidValue,
        };
        let Some(ContextValue::String(part)) = error.get(repeated).filter(|part| !part.to_string().is_empty()) else {
            return error;
        };
        let is_whole =
            |argument: &&TypedArgument| argument.text == *part || argument.text.ends_with(&format!("={part}"));
        let holder = self.arguments.iter().find(|argument| argument.text.contains(part));
        let Some(argument) = self.arguments.iter().find(is_whole).or(holder) else { return error };
        let Some(shown) = self.shown_in_usage(argument) else { return error };
        let mut hidden = clap::Error::new(error.kind()).with_cmd(command);
        for (kind, value) in error.context().filter(|(kind, _)| *kind != ContextKind::Suggested) {
            hidden.insert(kind, value.clone());
        }
        hidden.insert(repeated, ContextValue::String(shown));
        if argument.follows_credential_flag {
            let tip = StyledStr::from(format!("write each setting of a store as {STORAGE_OPTION} NAME=VALUE"));
            hidden.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip]));
        }
        hidden
    }

    /// Returns what to show in place of a rejected argument, if it could hold a secret. This hides more than
    /// [`Self::hide`] does, since a stray word or setting may be the rest of a credential.
    fn shown_in_usage(&self, argument: &TypedArgument) -> Option<String> {
        let TypedArgument { text, follows_credential_flag } = argument;
        let is_flag = text.starts_with("--");
        let shown = match text.split_once('=') {
            Some((name, value)) if !is_flag && is_name(name) && !value.trim_matches('=').is_empty() => {
                format!("{name}={HIDDEN}")
            }
            _ if !is_flag && *follows_credential_flag && !text.contains("://") => HIDDEN.to_owned(),
            _ => self.hide(text),
        };
        (shown != *text).then(|| Printable(&shown).to_string())
    }
}

/// Returns whether text could be the name of a setting or a flag.
fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

fn is_credential(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    is_name(&name) && CREDENTIAL_WORDS.iter().any(|word| name.contains(word))
}

/// Returns whether the shell has cut a setting's value off at a space, as in `headers.Authorization=Bearer TOKEN`.
fn lacks_its_value(setting: &str) -> bool {
    let setting = setting.to_ascii_lowercase();
    ["=", "=bearer", "=basic", "=token"].iter().any(|end| setting.ends_with(end)) && !setting.ends_with("==")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hidden(arguments: &[&str], message: &str) -> String {
        let command_line: Vec<OsString> = ["zarrdirect"].iter().chain(arguments).map(OsString::from).collect();
        Secrets::find(&command_line).hide(message)
    }

    #[test]
    fn a_url_loses_its_user_and_query_however_it_is_mistyped() {
        for (url, shown) in [
            ("https://me:pw@host/a?sig=1", "https://***@host/a?***"),
            ("https://t0ken@host/a", "https://***@host/a"),
            ("https:/me:pw@host/a", "https:/***@host/a"),
            ("https//me:p/w@d@host/a", "https//***@host/a"),
            ("https://me:p?w@host/a", "https://***@host/a"),
            ("me:pw@host/a?sig=a/b&c=d", "***@host/a?***"),
        ] {
            assert_eq!(hidden(&[url], url), shown);
            assert_eq!(hidden(&[&format!("--array={url}")], url), shown);
        }
        assert_eq!(hidden(&["http://me:a\"b@host"], r#""http://me:a\"b@host""#), r#""http://***@host""#);
    }

    #[test]
    fn paths_and_harmless_settings_stay_as_they_are() {
        for text in ["a@b/c.zarr", "year=2020/t.zarr", "part-?.zarr", "abfs://data@account.net/a", "region=eu-west-1"] {
            assert_eq!(hidden(&[STORAGE_OPTION, "anon=true", text], text), text);
        }
    }
}
