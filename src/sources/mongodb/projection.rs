//! Has the server leave out the excluded top-level fields, so that their values never reach inlet.
//!
//! The names are globs that ignore case, which a plain projection cannot express. So the server filters each
//! document's fields by a regular expression.

use std::collections::BTreeMap;

use bson::{Bson, Document, RawDocument, doc};
use globset::Glob;
use mongodb::raw_batch_cursor::RawBatch;
use percent_encoding::percent_decode_str;

use super::connection::documents;
use crate::changelog::TableId;
use crate::connector::masks::Masks;
use crate::error::Result;
use crate::sources::documents::{ID, malformed};

/// A query cannot replace its documents, so it returns each filtered one in this field.
const FILTERED: &str = "filtered";

/// What is asked of one collection.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Projection {
    /// A regular expression for the names of the excluded fields, if there are any.
    excluded: Option<String>,
}

impl Projection {
    pub fn of(id: &TableId, masks: &Masks) -> Self {
        let mut names = Vec::from_iter(masks.excluded_patterns(id).iter().map(regular_expression));
        names.sort();
        Self { excluded: (!names.is_empty()).then(|| names.join("|")) }
    }

    pub fn apply_to(&self, find: &mut Document) {
        if self.excluded.is_some() {
            find.insert("projection", doc! {FILTERED: self.expression("$$ROOT")});
        }
    }

    /// The documents in the answer to a query that this was applied to.
    pub fn documents<'a>(
        &self,
        batch: &'a RawBatch,
    ) -> Result<impl Iterator<Item = Result<&'a RawDocument>> + use<'a>> {
        let is_filtered = self.excluded.is_some();
        Ok(documents(batch)?.map(move |document| {
            if is_filtered { document?.get_document(FILTERED).map_err(malformed) } else { document }
        }))
    }

    fn expression(&self, document: &str) -> Bson {
        let Some(excluded) = &self.excluded else { return document.into() };
        let is_excluded = doc! {"$regexMatch": {"input": "$$this.k", "regex": {"$literal": excluded}, "options": "is"}};
        let is_wanted = doc! {"$or": [{"$eq": ["$$this.k", ID]}, {"$not": [is_excluded]}]};
        doc! {"$arrayToObject": {"$filter": {"input": {"$objectToArray": document}, "cond": is_wanted}}}.into()
    }
}

/// What the change stream is to send as an event's `fullDocument`.
///
/// The mask of a collection is known only once it is followed. So while anything is hidden, the events of other
/// collections have no document.
pub fn of_events(followed: &[TableId], masks: &Masks) -> Bson {
    if !masks.is_active() {
        return 1.into();
    }
    let mut names = BTreeMap::<_, Vec<_>>::new();
    for id in followed {
        names.entry(Projection::of(id, masks)).or_default().push(format!("{}.{}", id.database, id.table));
    }
    let branches = Vec::from_iter(names.into_iter().map(|(projection, names)| {
        let is_among_them = doc! {"$in": [{"$concat": ["$ns.db", ".", "$ns.coll"]}, {"$literal": names}]};
        doc! {"case": is_among_them, "then": projection.expression("$fullDocument")}
    }));
    if branches.is_empty() {
        no_document()
    } else {
        doc! {"$switch": {"branches": branches, "default": no_document()}}.into()
    }
}

pub fn no_document() -> Bson {
    "$$REMOVE".into()
}

/// The library writes its expressions for bytes, with `\xNN` for each that is not ASCII. The server's are for text.
fn regular_expression(glob: &Glob) -> String {
    let for_bytes = glob.regex().trim_start_matches("(?-u)").trim_start_matches("(?i)").replace('%', "%25");
    let decode = |part: &str| percent_decode_str(&part.replace("\\x", "%")).decode_utf8_lossy().into_owned();
    Vec::from_iter(for_bytes.split("\\\\").map(decode)).join("\\\\")
}
