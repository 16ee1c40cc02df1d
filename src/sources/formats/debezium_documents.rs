//! Reads the change events of Debezium's MongoDB connector. Documents and ids are in Extended JSON.

use super::event::{Action, Image, RowChange};
use super::object::{self, Object};
use crate::changelog::{write_json_string, write_separated};
use crate::error::{Error, Result};
use crate::sources::documents::{ID, parse_document};

const REMEDY: &str = "run the connector with capture.mode=change_streams_update_full";

pub fn whole<'a>(document: Option<&str>, is_update: bool) -> Result<Action<'a>> {
    let document = document.ok_or_else(|| Error::data("the event has no document").help(REMEDY))?;
    let after = Some(Image::Document(parse_document(document)?));
    Ok(Action::Rows(vec![RowChange { is_update, before: None, after }]))
}

pub fn delete<'a>(document: Option<&str>, id: Option<&str>) -> Result<Action<'a>> {
    let before = match (document, id) {
        (Some(document), _) => parse_document(document)?,
        (None, Some(id)) => parse_document(&format!("{{\"{ID}\":{id}}}"))?,
        (None, None) => return Err(Error::data("the delete has neither `before` nor a message key")),
    };
    Ok(Action::Rows(vec![RowChange { is_update: false, before: Some(Image::Document(before)), after: None }]))
}

/// Reads an update that lacks the full document. Either the connector is not configured to look documents up, or the
/// document had already been deleted.
pub fn patch<'a>(description: Option<&str>, id: Option<&str>) -> Action<'a> {
    let Some(description) = description else {
        return Action::Warn("an update has no document, and does not say what has changed".into());
    };
    let fields = changed_fields(description, id).and_then(|fields| parse_document(&fields));
    Action::Patch(fields.map(|document| RowChange {
        is_update: true,
        before: None,
        after: Some(Image::Document(document)),
    }))
}

/// Builds a document from the id and the fields that changed. A removed field is null.
fn changed_fields(description: &str, id: Option<&str>) -> Result<String> {
    let id = id.ok_or_else(|| Error::data("the update has neither its document nor a message key").help(REMEDY))?;
    let description = Object::parse(description)?;
    let updated = description.string("updatedFields").unwrap_or("{}".into());
    let removed: Vec<String> = object::parse(description.get("removedFields").unwrap_or("[]"), "list of fields")?;
    let mut fields = Object::parse(&updated)?.0;
    fields.extend(removed.into_iter().map(|name| (name.into(), "null")));
    let truncates_array = description.get("truncatedArrays").is_some_and(|arrays| arrays.contains('{'));
    if truncates_array || fields.iter().any(|(path, _)| path.contains('.')) {
        return Err(Error::data("the update changes a part of a field, and does not hold the document").help(REMEDY));
    }
    fields.insert(0, (ID.into(), id));
    let mut json = String::new();
    let member = |json: &mut String, (name, value): &(std::borrow::Cow<str>, &str)| {
        write_json_string(json, name);
        json.extend([":", value]);
    };
    write_separated(&mut json, '{', &fields, member, '}');
    Ok(json)
}
