//! Reports a document that is not valid BSON. The server stores a string without checking that it is UTF-8.

use bson::{Bson, RawDocument};

use super::collection::id_of;
use crate::changelog::{Datum, TableId};
use crate::connector::masks::Masks;
use crate::error::{Error, Result};
use crate::sources::dead_letters::DeadLetter;
use crate::sources::documents::ID_FIELD;

const BAD_DOCUMENT_HELP: &str = "correct or delete the document, and the collection is copied again; or keep such \
                                     documents in a table and go on, with --dead-letters";

/// Returns the document's dead letter. Without `uses_dead_letters`, returns an error that names the document.
pub fn to_dead_letter(
    table: &TableId,
    document: &RawDocument,
    cause: Error,
    masks: &Masks,
    uses_dead_letters: bool,
) -> Result<DeadLetter> {
    let id =
        id_of(document).ok().and_then(|id| Bson::try_from(id).ok()).map(|id| id.into_relaxed_extjson().to_string());
    let error = cause.with_context(match &id {
        _ if masks.hides(Some(table), ID_FIELD) => "a document whose _id is hidden".into(),
        Some(id) => format!("the document with the _id {id:.200}"),
        None => "a document without a valid _id".into(),
    });
    if !uses_dead_letters {
        return Err(error.help(BAD_DOCUMENT_HELP));
    }
    Ok(DeadLetter {
        topic: table.to_string(),
        partition: None,
        offset: Datum::Null,
        time: None,
        key: id.map(String::into_bytes),
        value: Some(document.as_bytes().to_vec()),
        error: error.to_string(),
    })
}
