//! Splits the text form of a Postgres array, such as `{1,NULL,"a \"b\""}`, into its items.

use std::borrow::Cow;

/// The text of one item, or `None` for NULL.
pub type Item<'a> = Option<Cow<'a, [u8]>>;

/// Takes one item and the comma after it from a list without braces. `None` if the text is malformed.
pub fn next_item<'a>(rest: &mut &'a [u8]) -> Option<Item<'a>> {
    let item = take_item(rest, |text| memchr::memchr(b',', text))?;
    matches!(rest.split_off_first(), None | Some(b',')).then_some(item)
}

/// The items that are not NULL, from all dimensions of an array. `None` if the text is not that of an array.
pub fn all_items(text: &[u8]) -> Option<Vec<Cow<'_, [u8]>>> {
    // Bounds such as `[0:1]=` can come before the first brace.
    let start = memchr::memchr(b'{', text).filter(|_| text.ends_with(b"}"))?;
    let (mut rest, mut items) = (&text[start..], Vec::new());
    while let Some((first, after)) = rest.split_first() {
        match first {
            b'{' | b',' | b'}' => rest = after,
            _ => items.extend(take_item(&mut rest, |text| memchr::memchr3(b'{', b',', b'}', text))?),
        }
    }
    Some(items)
}

/// Returns the only item of a one-item array of any type. The inner `None` is NULL.
pub fn only_item(array: &str) -> Option<Option<String>> {
    let item = array.strip_prefix('{')?.strip_suffix('}')?;
    match item {
        "NULL" => Some(None),
        _ if item.starts_with('"') => String::from_utf8(next_item(&mut item.as_bytes())??.into_owned()).ok().map(Some),
        _ => Some(Some(item.to_owned())),
    }
}

/// `find_end` finds where an item without quotes ends.
#[inline]
fn take_item<'a>(rest: &mut &'a [u8], find_end: impl Fn(&[u8]) -> Option<usize>) -> Option<Item<'a>> {
    if !rest.starts_with(b"\"") {
        let plain = rest.split_off(..find_end(rest).unwrap_or(rest.len()))?;
        return Some((plain != b"NULL").then_some(Cow::Borrowed(plain)));
    }
    rest.split_off_first();
    let mut unescaped = Vec::new();
    loop {
        match *rest.split_off_first()? {
            b'"' => return Some(Some(Cow::Owned(unescaped))),
            b'\\' => unescaped.push(*rest.split_off_first()?),
            byte => unescaped.push(byte),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_items_of_all_dimensions_are_found() {
        let items = all_items(br#"[0:1][1:2]={{a,NULL},{"NULL","b,\"}"}}"#).unwrap();
        assert_eq!(items, [&b"a"[..], b"NULL", b"b,\"}"]);
        assert_eq!(all_items(b"a label"), None);
    }
}
