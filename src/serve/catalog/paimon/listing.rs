//! The pages and the name patterns of listings.

use std::collections::{BTreeMap, HashMap};

use futures::future::{self, BoxFuture};
use serde_json::{Value, json};
use url::form_urlencoded;

use crate::error::Result;
use crate::serve::catalog::{RestError, RestResult};
use crate::storage::MAX_CONCURRENT_CALLS;

const MAX_PAGE_SIZE: usize = 1000;

/// The parameters in a request's URL.
pub(super) struct Query(HashMap<String, String>);

impl Query {
    pub fn parse(query: &str) -> Self {
        Self(form_urlencoded::parse(query.as_bytes()).into_owned().collect())
    }

    /// An empty parameter counts as missing.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn pattern(&self, name: &str) -> RestResult<NamePattern> {
        NamePattern::parse(self.get(name).unwrap_or("%"))
            .ok_or_else(|| RestError::bad_request(format!("`{name}` may have a % only at its end")))
    }

    fn page_size(&self) -> RestResult<usize> {
        match self.get("maxResults").map(str::parse::<usize>) {
            None | Some(Ok(0)) => Ok(MAX_PAGE_SIZE),
            Some(Ok(size)) => Ok(size.min(MAX_PAGE_SIZE)),
            Some(Err(_)) => Err(RestError::bad_request("`maxResults` is not a count")),
        }
    }
}

/// A name, or the start of one followed by `%`. A backslash makes the next character an ordinary one.
pub(super) struct NamePattern {
    text: String,
    is_prefix: bool,
}

impl NamePattern {
    fn parse(pattern: &str) -> Option<Self> {
        let (mut parsed, mut characters) = (Self { text: String::new(), is_prefix: false }, pattern.chars());
        while let Some(character) = characters.next() {
            match character {
                '%' => parsed.is_prefix = true,
                _ if parsed.is_prefix => return None,
                '\\' => parsed.text.push(characters.next().unwrap_or('\\')),
                _ => parsed.text.push(character),
            }
        }
        Some(parsed)
    }

    pub fn matches(&self, name: &str) -> bool {
        if self.is_prefix { name.starts_with(&self.text) } else { name == self.text }
    }
}

/// The entries of a listing, in the order of their keys. Only those of the requested page are read from the lake, and
/// an entry that then turns out to be `None` is left out.
#[derive(Default)]
pub(super) struct Listing(BTreeMap<String, BoxFuture<'static, Result<Option<Value>>>>);

impl Listing {
    pub fn add(&mut self, key: String, read: impl Future<Output = Result<Option<Value>>> + Send + 'static) {
        self.0.insert(key, Box::pin(read));
    }

    pub fn add_value(&mut self, key: String, value: Value) {
        self.add(key, future::ready(Ok(Some(value))));
    }

    /// Returns the requested page, with its entries in `member`. A page's token is the last key of the page before it,
    /// so no entry is repeated or skipped if others come and go between the requests.
    pub async fn page(mut self, member: &str, query: &Query) -> RestResult<Value> {
        let (size, mut entries, mut last_key) = (query.page_size()?, Vec::new(), None);
        if let Some(token) = query.get("pageToken") {
            self.0.retain(|key, _| key.as_str() > token);
        }
        while entries.len() < size && !self.0.is_empty() {
            let mut reads = Vec::new();
            while reads.len() < MAX_CONCURRENT_CALLS.min(size - entries.len())
                && let Some((key, read)) = self.0.pop_first()
            {
                last_key = Some(key);
                reads.push(read);
            }
            let values = future::try_join_all(reads).await?;
            entries.extend(values.into_iter().flatten());
        }
        let next_token = if self.0.is_empty() { None } else { last_key };
        Ok(json!({member: entries, "nextPageToken": next_token}))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_is_a_name_or_a_prefix() {
        let matching = |pattern: &str| {
            let pattern = NamePattern::parse(pattern)?;
            Some(Vec::from_iter(["a", "a_b", "axb", "a%"].into_iter().filter(|name| pattern.matches(name))).join(" "))
        };
        for (pattern, expected) in [("%", "a a_b axb a%"), ("a", "a"), ("a_%", "a_b"), ("a\\%", "a%"), ("b%%", "")] {
            assert_eq!(matching(pattern).as_deref(), Some(expected), "{pattern}");
        }
        assert_eq!(matching("%b"), None);
    }

    #[tokio::test]
    async fn a_page_is_full_although_entries_are_left_out() {
        let page = async |query: &str| {
            let mut listing = Listing::default();
            for number in 0..9 {
                listing.add(number.to_string(), future::ready(Ok((number % 2 == 0).then(|| json!(number)))));
            }
            listing.page("even", &Query::parse(query)).await.ok()
        };
        assert_eq!(page("maxResults=3").await, Some(json!({"even": [0, 2, 4], "nextPageToken": "4"})));
        assert_eq!(page("maxResults=3&pageToken=4").await, Some(json!({"even": [6, 8], "nextPageToken": null})));
        assert_eq!(page("maxResults=-1").await, None);
    }
}
