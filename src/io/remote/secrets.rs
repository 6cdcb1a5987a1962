//! Removing credentials from text that other code wrote.

/// A shorter value is no credential, and hiding it would garble the message.
const SHORTEST: usize = 4;

/// Values that no message may hold.
#[derive(Clone, Default)]
pub struct Secrets(Vec<String>);

impl Secrets {
    pub fn add(&mut self, value: &str) {
        if value.len() >= SHORTEST {
            self.0.push(value.to_owned());
            self.0.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        }
    }

    /// Returns `text` without these values, and without the user and the query of any URL in it.
    pub fn scrub(&self, text: &str) -> String {
        let text = self.0.iter().fold(text.to_owned(), |text, secret| text.replace(secret, "***"));
        let words = text.split(' ').map(|word| match word.split_once("://") {
            Some((scheme, rest)) => {
                let (place, query) = rest.split_at(rest.find(['?', '#']).unwrap_or(rest.len()));
                // The `?` may be part of a password, or the `@` part of a query.
                let place = if query.contains('@') { "..." } else { place.rsplit('@').next().unwrap_or(place) };
                format!("{scheme}://{place}")
            }
            None => word.to_owned(),
        });
        words.collect::<Vec<_>>().join(" ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_values_users_and_queries_are_taken_out() {
        let mut secrets = Secrets::default();
        ["hunter2", "hunter2-and-more", "a"].into_iter().for_each(|value| secrets.add(value));
        let scrubbed = secrets.scrub("GET https://me:pw@host/a?sig=1 gave hunter2-and-more and hunter2");
        assert_eq!(scrubbed, "GET https://host/a gave *** and ***");
        assert_eq!(secrets.scrub("http://me:p#w@host and http://host?user=me@pw"), "http://... and http://...");
    }
}
