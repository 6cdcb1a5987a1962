//! Spells a `zarrdirect repack` command that a user can paste into a shell.

use crate::{Dim, error::is_control, io::remote};

/// Returns the command that repacks `sources` for `sample`. `options` are further flags with their values.
///
/// Every word is quoted for a POSIX shell, and URLs lose their credentials.
pub fn command(sources: &[String], options: &[(&str, String)], sample: &[(Dim, u64)]) -> String {
    let source = |source: &String| if source.starts_with('-') { format!("./{source}") } else { remote::shown(source) };
    let sample = ("--sample", sample_text(sample));
    let flag = |(name, value): &(&str, String)| match value.starts_with('-') {
        true => vec![format!("{name}={value}")],
        false => vec![(*name).to_owned(), value.clone()],
    };
    let flags = options.iter().chain([&sample]).flat_map(flag);
    let words = sources.iter().map(source).chain(["repacked.zarr".into()]).chain(flags);
    words.fold("zarrdirect repack".into(), |line, word| format!("{line} {}", quoted(&word)))
}

/// Spells a sample as the command takes it, such as `time=1,y=256`.
pub fn sample_text(sample: &[(Dim, u64)]) -> String {
    let entry = |(dim, length): &(Dim, u64)| match dim {
        Dim::Name(name) => format!("{name}={length}"),
        Dim::Axis(axis) => format!("{axis}={length}"),
    };
    sample.iter().map(entry).collect::<Vec<_>>().join(",")
}

fn quoted(word: &str) -> String {
    let is_plain = |character: char| character.is_ascii_alphanumeric() || "_-+=:,./@".contains(character);
    if word.chars().any(is_control) {
        // A control character would act on the terminal even within quotes.
        format!("$'{}'", word.as_bytes().escape_ascii())
    } else if !word.is_empty() && !word.starts_with('=') && word.chars().all(is_plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_can_add_a_word_or_drive_the_terminal() {
        let sources = ["-a*.zarr", "it's $(x)", "a\n\x1b'b"].map(String::from);
        assert_eq!(
            command(&sources, &[("--dim", "-1".into())], &[("t; rm".into(), 1), (Dim::Axis(2), 64)]),
            r"zarrdirect repack './-a*.zarr' 'it'\''s $(x)' $'a\n\x1b\'b' repacked.zarr --dim=-1 --sample 't; rm=1,2=64'"
        );
    }
}
