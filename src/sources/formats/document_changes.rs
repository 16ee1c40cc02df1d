//! Reads the changes of MongoDB documents, as Debezium's connector and MongoDB's own connector send them. Documents and
//! ids are in Extended JSON.

use std::borrow::Cow;

use bson::RawDocumentBuf;

use super::event::{Action, RowChange, RowImage};
use super::non_finite;
use super::object::{self, JsonObject};
use crate::changelog::{write_json_string, write_separated};
use crate::error::{Error, Result};
use crate::sources::documents::{self, ID_FIELD};

/// Returns the document in a member, which holds either the document itself or a string with its JSON.
pub fn document_in<'a>(object: &JsonObject<'a>, member: &str) -> Option<Cow<'a, str>> {
    object.string(member).or_else(|| object.get(member).map(Cow::Borrowed))
}

fn parse_document(json: &str) -> Result<RawDocumentBuf> {
    documents::parse_document(json).or_else(|error| match non_finite::to_extended_json(json) {
        Some(extended) => documents::parse_document(&extended),
        None => Err(error),
    })
}

/// `remedy` says how to make the connector send whole documents.
pub fn read_full_document<'a>(document: Option<&str>, is_update: bool, remedy: &str) -> Result<Action<'a>> {
    let document = document.ok_or_else(|| Error::data("the event has no document").help(remedy))?;
    let after = Some(RowImage::Document(parse_document(document)?));
    Ok(Action::Rows(vec![RowChange { is_update, before: None, after }]))
}

pub fn read_delete<'a>(document: Option<&str>, id: Option<&str>) -> Result<Action<'a>> {
    let before = match (document, id) {
        (Some(document), _) => parse_document(document)?,
        (None, Some(id)) => parse_document(&format!("{{\"{ID_FIELD}\":{id}}}"))?,
        (None, None) => return Err(Error::data("the delete has neither its document nor a key")),
    };
    Ok(Action::Rows(vec![RowChange { is_update: false, before: Some(RowImage::Document(before)), after: None }]))
}

/// Reads an update that lacks the full document. Either the connector is not configured to look documents up, or the
/// document had already been deleted.
pub fn read_partial_update<'a>(description: Option<&str>, id: Option<&str>, remedy: &str) -> Action<'a> {
    let Some(description) = description else {
        return Action::Warn("an update has no document, and does not say what has changed".into());
    };
    let fields = changed_fields(description, id, remedy).and_then(|fields| parse_document(&fields));
    Action::PartialUpdate(fields.map(|document| RowChange {
        is_update: true,
        before: None,
        after: Some(RowImage::Document(document)),
    }))
}

/// Builds a document from the id and the fields that changed. A removed field is null.
fn changed_fields(description: &str, id: Option<&str>, remedy: &str) -> Result<String> {
    let id = id.ok_or_else(|| Error::data("the update has neither its document nor a key").help(remedy))?;
    let description = JsonObject::parse(description)?;
    let updated = document_in(&description, "updatedFields").unwrap_or("{}".into());
    let removed: Vec<String> = object::parse(description.get("removedFields").unwrap_or("[]"), "list of fields")?;
    let mut fields = JsonObject::parse(&updated)?.0;
    fields.extend(removed.into_iter().map(|name| (name.into(), "null")));
    let truncates_array = description.get("truncatedArrays").is_some_and(|arrays| arrays.contains('{'));
    if truncates_array || fields.iter().any(|(path, _)| path.contains('.')) {
        return Err(Error::data("the update changes a part of a field, and does not hold the document").help(remedy));
    }
    fields.insert(0, (ID_FIELD.into(), id));
    let mut json = String::new();
    let member = |json: &mut String, (name, value): &(Cow<str>, &str)| {
        write_json_string(json, name);
        json.extend([":", value]);
    };
    write_separated(&mut json, '{', &fields, member, '}');
    Ok(json)
}
