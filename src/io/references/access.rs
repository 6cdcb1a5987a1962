//! The caller's side of the rule for references: the prefixes that it allows, and which of its options go where.
//!
//! `storage_options` hold three kinds of setting. Headers go only to the origin of the set itself. A cloud's endpoint
//! and credentials go only to buckets of that cloud, which is the set's own, or else the one that the options or `allow`
//! point to. Settings of the connection, such as certificates and retries, go everywhere.

use std::sync::Arc;

use super::place::Place;
use crate::{
    Io,
    error::{Result, bail},
    io::remote::{Provider, Remote, StorageOptions, shown},
    runtime::PerProcess,
};

/// A URL, with the storage options that another library has for it and for all below it.
#[derive(Clone)]
pub struct Endpoint {
    /// The URL.
    pub url: String,
    /// The options, by `object_store`'s names or fsspec's.
    pub options: Vec<(String, String)>,
}

/// How the stores of one `open` are reached.
pub struct Access {
    pub io: Io,
    /// The prefixes of the caller's `allow`.
    pub(super) allowed: Vec<Place>,
    template: Arc<Remote>,
    /// One client for each choice of [`Self::remote`].
    remotes: PerProcess<[Remote; 4]>,
}

impl Access {
    /// Fails if an entry of `allow` is no URL or absolute path.
    pub fn new(io: Io, remote: Arc<Remote>, allow: &[String]) -> Result<Self> {
        let parse = |prefix: &String| match Place::parse(prefix) {
            Ok(Place::Local(path)) if path.is_relative() => {
                bail!(
                    InvalidArgument,
                    "allow takes prefixes such as \"s3://bucket/\" or \"file:///data/\", not {prefix:?}"
                )
            }
            place => place.map_err(|error| error.within(format_args!("allow {:?}", shown(prefix)))),
        };
        let allowed = allow.iter().map(parse).collect::<Result<_>>()?;
        Ok(Self { io, allowed, template: remote, remotes: PerProcess::new() })
    }

    /// The client for a source that the caller named. A web server would refuse the options of a cloud in `allow`.
    pub fn remote_for_source(&self, source: &str) -> &Remote {
        let is_on_a_server =
            Place::parse(source).is_ok_and(|it| matches!(it, Place::Remote(_)) && it.cloud().is_none());
        self.remote(true, !is_on_a_server || self.first_allowed_cloud().is_none())
    }

    /// The client for an endpoint, which has its own options in place of the caller's headers and credentials.
    pub fn remote_for_endpoint(&self, endpoint: &Endpoint) -> Remote {
        let mut options = self.options(false, false);
        endpoint.options.iter().for_each(|(name, value)| options.set(name, value));
        self.template.with_options(options)
    }

    /// The cloud that the caller's endpoint and credentials are for, where the set itself is in none.
    pub(super) fn cloud_of_options(&self) -> Result<Option<Provider>> {
        if let Some(cloud) = self.template.options().named_cloud() {
            return Ok(Some(cloud));
        }
        let first = self.first_allowed_cloud();
        let allows_several = self.allowed.iter().filter_map(Place::cloud).any(|cloud| Some(cloud) != first);
        if allows_several && self.options(false, true) != self.options(false, false) {
            bail!(
                InvalidArgument,
                "allow names several clouds, and storage_options could be for any of them; \
                 add an option that only one has, such as \"region\", \"project\" or \"account_name\""
            );
        }
        Ok(first)
    }

    fn first_allowed_cloud(&self) -> Option<Provider> {
        self.allowed.iter().find_map(Place::cloud)
    }

    /// The client that has the caller's settings of the connection, and these kinds of its other options.
    pub(super) fn remote(&self, with_headers: bool, with_cloud: bool) -> &Remote {
        let make = |choice: usize| self.template.with_options(self.options(choice & 2 != 0, choice & 1 != 0));
        &self.remotes.get_or(|| std::array::from_fn(make))[2 * usize::from(with_headers) + usize::from(with_cloud)]
    }

    fn options(&self, with_headers: bool, with_cloud: bool) -> StorageOptions {
        self.template.options().narrowed(with_headers, with_cloud)
    }
}
