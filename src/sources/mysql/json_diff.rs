//! Applies the diffs that the binlog records for a JSON value under `binlog_row_value_options = PARTIAL_JSON`.

use super::json::{self, Member, Value};
use super::row_events::packed_integer;

const REPLACE: u8 = 0;
const INSERT: u8 = 1;
const REMOVE: u8 = 2;

/// A node of a document. Only the nodes on a changed path are parsed, and the others stay in binary form.
enum Node<'a> {
    Binary(Value<'a>),
    Parsed { is_object: bool, members: Vec<(Vec<u8>, Node<'a>)> },
}

/// Returns the text of `document` with the diffs applied, or `None` if they do not apply to it.
pub fn apply(document: &[u8], mut differences: &[u8]) -> Option<String> {
    let mut root = Node::Binary(Value::root(document));
    while let Some(&operation) = differences.split_off_first() {
        let mut length_prefixed =
            || packed_integer(&mut differences).and_then(|length| differences.split_off(..length));
        let path = str::from_utf8(length_prefixed()?).ok()?.strip_prefix('$')?;
        let value = if operation == REMOVE { None } else { Some(Node::Binary(Value::root(length_prefixed()?))) };
        root.apply_diff(path, operation, value, 0)?;
    }
    let mut text = String::with_capacity(document.len());
    root.write(&mut text)?;
    Some(text)
}

impl<'a> Node<'a> {
    fn apply_diff(&mut self, mut path: &str, operation: u8, value: Option<Node<'a>>, depth: usize) -> Option<()> {
        if path.is_empty() {
            *self = value.filter(|_| operation == REPLACE)?;
            return Some(());
        }
        if let Self::Binary(stored) = *self {
            let member = |member: Option<Member<'a>>| {
                member.map(|(key, value)| (key.unwrap_or_default().to_vec(), Node::Binary(value)))
            };
            *self = Self::Parsed {
                is_object: stored.is_object(),
                members: stored.members()?.map(member).collect::<Option<_>>()?,
            };
        }
        let Self::Parsed { is_object, members } = self else { return None };
        // The server orders keys by their length first.
        let (key, found) = match *is_object {
            true => take_key(&mut path).map(|key| {
                let found = members.binary_search_by(|(other, _)| (other.len(), other).cmp(&(key.len(), &key)));
                (key, found)
            })?,
            false => {
                let index = take_index(&mut path, members.len())?;
                (Vec::new(), if index < members.len() { Ok(index) } else { Err(members.len()) })
            }
        };
        match (operation, found) {
            (REMOVE, Ok(index)) if path.is_empty() => drop(members.remove(index)),
            (INSERT, Err(index)) if path.is_empty() => members.insert(index, (key, value?)),
            (INSERT, Ok(index)) if path.is_empty() && !*is_object => members.insert(index, (key, value?)),
            (_, Ok(index)) if depth < json::MAX_DEPTH => {
                members[index].1.apply_diff(path, operation, value, depth + 1)?
            }
            _ => return None,
        }
        Some(())
    }

    fn write(&self, text: &mut String) -> Option<()> {
        match self {
            Self::Binary(value) => value.write(text, 0),
            Self::Parsed { is_object, members } => {
                let members = members.iter().map(|(key, node)| Some((is_object.then_some(&key[..]), node)));
                json::write_members(text, *is_object, members, |text, node| node.write(text))
            }
        }
    }
}

/// Consumes `.name` or `."any text"` from the start of the path, and returns the key.
fn take_key(path: &mut &str) -> Option<Vec<u8>> {
    let rest = path.strip_prefix('.')?;
    let mut quoted = serde_json::Deserializer::from_str(rest).into_iter::<String>();
    let (key, length) = match rest.starts_with('"') {
        true => (quoted.next()?.ok()?, quoted.byte_offset()),
        false => rest.split(['.', '[']).next().map(|key| (key.to_owned(), key.len()))?,
    };
    *path = &rest[length..];
    Some(key.into_bytes())
}

/// Consumes `[3]`, `[last]` or `[last-3]` from the start of the path, and returns the index.
fn take_index(path: &mut &str, length: usize) -> Option<usize> {
    let index;
    (index, *path) = path.strip_prefix('[')?.split_once(']')?;
    match index.strip_prefix("last") {
        Some("") => length.checked_sub(1),
        Some(back) => length.checked_sub(back.strip_prefix('-')?.parse::<usize>().ok()?.checked_add(1)?),
        None => index.parse().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn diffs_insert_and_remove() {
        // {"a": [1, "x"]}
        let document = b"\0\x01\0\x18\0\x0b\0\x01\0\x02\x0c\0a\x02\0\x0c\0\x05\x01\0\x0c\x0a\0\x01x";
        let differences = b"\x01\x03$.b\x07\x0f\xf6\x04\x04\x02\x81\x32\x02\x0b$.a[last-1]";
        assert_eq!(apply(document, differences).unwrap(), r#"{"a": ["x"], "b": 1.50}"#);
    }

    #[test]
    fn members_that_share_their_contents_are_refused() {
        // Each array has the next one as both of its members.
        let document = [&[2][..], &[2, 0, 0, 0, 2, 10, 0, 2, 10, 0].repeat(90), &[0; 4]].concat();
        assert_eq!(json::to_text(&document), None);
    }
}
