//! Removes or replaces members of JSON text, and leaves the rest of the text unchanged.
//!
//! The text is scanned once, without building a tree or validating it. So any depth of nesting works, and members are
//! also found in truncated JSON.

use std::borrow::Cow;

use crate::changelog::write_json_string;

/// The deepest nesting of JSON within JSON strings that is still searched.
const MAX_ENCODING_DEPTH: usize = 8;

pub enum Edit {
    Remove,
    /// Replaces the member's value with this JSON.
    Replace(String),
}

pub trait Editor {
    /// What the editor has decided about a member.
    type Choice;

    /// `path` has the names that lead to a member. Arrays add nothing to it. `None` leaves the member as it is.
    fn choose(&mut self, path: &[String]) -> Option<Self::Choice>;

    fn edit(&mut self, choice: Self::Choice, json: &str) -> Edit;
}

/// Returns the edited text, or `None` if the text is not an object or an array, or needs no edit. Each member's path
/// starts with `root`.
pub fn edit_members(text: &str, root: &[String], editor: &mut impl Editor) -> Option<String> {
    is_container(text).then(|| edit(text, &mut root.to_vec(), 0, editor))?
}

fn is_container(text: &str) -> bool {
    text.trim_ascii_start().starts_with(['{', '['])
}

fn edit(text: &str, path: &mut Vec<String>, encodings: usize, editor: &mut impl Editor) -> Option<String> {
    let (bytes, root) = (text.as_bytes(), path.len());
    // `edited` is the output for the text before the offset `copied`. `open` has the path's length at each open
    // bracket.
    let (mut edited, mut copied, mut open, mut at) = (String::new(), 0, Vec::new(), 0);
    while let Some(byte) = bytes.get(at) {
        let start = at;
        at = if *byte == b'"' { string_end(bytes, at) } else { at + 1 };
        match byte {
            b'{' | b'[' => open.push(path.len()),
            b'}' | b']' => path.truncate(open.pop().unwrap_or(root)),
            b'"' if let Some(value_start) = offset_after(b':', text, at) => {
                path.truncate(open.last().copied().unwrap_or(root));
                path.push(unquoted(&text[start..at]).into_owned());
                let Some(choice) = editor.choose(path) else { continue };
                let value = text[value_start..value_end(bytes, value_start)].trim_ascii_end();
                at = value_start + value.len();
                match editor.edit(choice, value) {
                    Edit::Replace(json) => edited.extend([&text[copied..value_start], &json]),
                    Edit::Remove => {
                        edited.push_str(&text[copied..start]);
                        // Remove one adjacent comma together with the member.
                        match edited.trim_ascii_end().strip_suffix(',') {
                            Some(before) => edited.truncate(before.len()),
                            None => at = offset_after(b',', text, at).unwrap_or(at),
                        }
                    }
                }
                copied = at;
            }
            b'"' if encodings < MAX_ENCODING_DEPTH => {
                let (string, length) = (unquoted(&text[start..at]), path.len());
                if is_container(&string)
                    && let Some(inner) = edit(&string, path, encodings + 1, editor)
                {
                    edited.push_str(&text[copied..start]);
                    write_json_string(&mut edited, &inner);
                    copied = at;
                }
                path.truncate(length);
            }
            _ => {}
        }
    }
    (copied > 0).then(|| edited + &text[copied..])
}

/// Returns the contents of a JSON string. Any other JSON is returned unchanged.
pub fn unquoted(json: &str) -> Cow<'_, str> {
    match json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(inside) if inside.contains('\\') => serde_json::from_str(json).map_or(inside.into(), Cow::Owned),
        Some(inside) => inside.into(),
        None => json.into(),
    }
}

/// If `separator` is the next character apart from whitespace, returns the offset of the token after it.
fn offset_after(separator: u8, text: &str, at: usize) -> Option<usize> {
    let rest = text[at..].trim_ascii_start().strip_prefix(char::from(separator))?;
    Some(text.len() - rest.trim_ascii_start().len())
}

/// The offset just after the string that starts at `start`.
fn string_end(bytes: &[u8], start: usize) -> usize {
    let mut at = start + 1;
    while let Some(distance) = bytes.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        if bytes[at + distance] == b'"' {
            return at + distance + 1;
        }
        at += distance + 2;
    }
    bytes.len()
}

/// The offset of the comma or bracket that ends the value at `at`.
fn value_end(bytes: &[u8], mut at: usize) -> usize {
    let mut depth = 0usize;
    while let Some(byte) = bytes.get(at) {
        match byte {
            b',' | b'}' | b']' if depth == 0 => break,
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth -= 1,
            _ => {}
        }
        at = if *byte == b'"' { string_end(bytes, at) } else { at + 1 };
    }
    at
}
