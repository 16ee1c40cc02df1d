//! Builds projections that make the server omit excluded top-level fields, so that their values never reach inlet.
//!
//! Excluded fields are named by case-insensitive globs, which a plain MongoDB projection cannot express. So the server
//! filters each document's fields with a regular expression.

use std::collections::BTreeMap;

use bson::{Bson, Document, RawDocument, doc};
use globset::Glob;
use mongodb::raw_batch_cursor::RawBatch;
use percent_encoding::percent_decode_str;

use super::connection::documents;
use crate::changelog::TableId;
use crate::connector::masks::Masks;
use crate::error::Result;
use crate::sources::documents::{ID_FIELD, invalid_bson_error};

/// A `find` projection cannot replace the root document, so the server returns each filtered document in this field.
const FILTERED_FIELD: &str = "filtered";

/// The field filter that the server applies to the documents of one collection.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Projection {
    /// A regular expression for the names of the excluded fields, if there are any.
    excluded_regex: Option<String>,
}

impl Projection {
    pub fn for_collection(id: &TableId, masks: &Masks) -> Self {
        let mut names = Vec::from_iter(masks.excluded_patterns(id).iter().map(regular_expression));
        names.sort();
        Self { excluded_regex: (!names.is_empty()).then(|| names.join("|")) }
    }

    pub fn apply_to(&self, find: &mut Document) {
        if self.excluded_regex.is_some() {
            find.insert("projection", doc! {FILTERED_FIELD: self.expression("$$ROOT")});
        }
    }

    /// Returns the documents in a batch of query results. The query must have been prepared with [`Self::apply_to`].
    pub fn documents<'a>(
        &self,
        batch: &'a RawBatch,
    ) -> Result<impl Iterator<Item = Result<&'a RawDocument>> + use<'a>> {
        let is_filtered = self.excluded_regex.is_some();
        Ok(documents(batch)?.map(move |document| {
            if is_filtered { document?.get_document(FILTERED_FIELD).map_err(invalid_bson_error) } else { document }
        }))
    }

    fn expression(&self, document: &str) -> Bson {
        let Some(excluded) = &self.excluded_regex else { return document.into() };
        let is_excluded = doc! {"$regexMatch": {"input": "$$this.k", "regex": {"$literal": excluded}, "options": "is"}};
        let is_wanted = doc! {"$or": [{"$eq": ["$$this.k", ID_FIELD]}, {"$not": [is_excluded]}]};
        doc! {"$arrayToObject": {"$filter": {"input": {"$objectToArray": document}, "cond": is_wanted}}}.into()
    }
}

/// Returns the projection expression for the `fullDocument` field of change stream events.
///
/// inlet knows which fields of a collection are hidden only once it follows that collection. So while any masking is
/// active, the server omits the document from the events of collections that are not in `followed`.
pub fn for_change_events(followed: &[TableId], masks: &Masks) -> Bson {
    if !masks.is_active() {
        return 1.into();
    }
    let mut names = BTreeMap::<_, Vec<_>>::new();
    for id in followed {
        names.entry(Projection::for_collection(id, masks)).or_default().push(format!("{}.{}", id.database, id.table));
    }
    let branches = Vec::from_iter(names.into_iter().map(|(projection, names)| {
        let is_in_group = doc! {"$in": [{"$concat": ["$ns.db", ".", "$ns.coll"]}, {"$literal": names}]};
        doc! {"case": is_in_group, "then": projection.expression("$fullDocument")}
    }));
    if branches.is_empty() {
        omit_document()
    } else {
        doc! {"$switch": {"branches": branches, "default": omit_document()}}.into()
    }
}

pub fn omit_document() -> Bson {
    "$$REMOVE".into()
}

/// Converts a glob to a regular expression for the server. `globset` writes expressions that match bytes, with `\xNN`
/// for each non-ASCII byte. The server matches text, so these escapes are decoded to characters.
fn regular_expression(glob: &Glob) -> String {
    let for_bytes = glob.regex().trim_start_matches("(?-u)").trim_start_matches("(?i)").replace('%', "%25");
    let decode = |part: &str| percent_decode_str(&part.replace("\\x", "%")).decode_utf8_lossy().into_owned();
    Vec::from_iter(for_bytes.split("\\\\").map(decode)).join("\\\\")
}
