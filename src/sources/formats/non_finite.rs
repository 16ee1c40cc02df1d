//! The words `NaN`, `Infinity` and `-Infinity`, which Python and MongoDB's Java driver write as numbers although JSON
//! does not allow them.

use serde::de::IgnoredAny;

const WORDS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

/// Returns the word that `json` starts with, if there is one.
fn leading_word(json: &[u8]) -> Option<&'static str> {
    WORDS.into_iter().find(|word| json.starts_with(word.as_bytes()))
}

/// Returns the length of the value that `json` starts with, if that value is valid JSON apart from these words.
#[cold]
pub fn value_length(json: &[u8]) -> Option<usize> {
    if let Some(word) = leading_word(json) {
        return Some(word.len());
    }
    let strict = with_placeholders(json);
    let mut values = serde_json::Deserializer::from_slice(&strict).into_iter::<IgnoredAny>();
    values.next()?.ok().map(|_| values.byte_offset())
}

/// Whether more text could make `json` a valid value.
pub fn is_cut_short(json: &[u8]) -> bool {
    let ends_early = |json: &[u8]| serde_json::from_slice::<IgnoredAny>(json).is_err_and(|error| error.is_eof());
    let strict = with_placeholders(json);
    // The parser takes a number that ends after its sign, its point or its `e` for an invalid one.
    ends_early(&strict) || ends_early(&[&strict[..], b"0"].concat())
}

/// Writes each word as Extended JSON does.
pub fn to_extended_json(json: &str) -> Option<String> {
    let json = json.trim_ascii().as_bytes();
    let replaced = replace_words(json, |word| format!(r#"{{"$numberDouble":"{word}"}}"#));
    String::from_utf8(replaced).ok().filter(|_| value_length(json) == Some(json.len()))
}

/// Replaces each word with an empty array of the same length. Unlike a number, an array cannot merge with the
/// characters around it into another valid value.
fn with_placeholders(json: &[u8]) -> Vec<u8> {
    replace_words(json, |word| format!("[{}]", " ".repeat(word.len() - 2)))
}

/// Copies the value that `json` starts with, and replaces each word outside strings. A word that the end of `json` has
/// cut short becomes an opening bracket, so that the copy is cut short too.
fn replace_words(mut json: &[u8], replacement: impl Fn(&str) -> String) -> Vec<u8> {
    let (mut copy, mut depth, mut is_in_string) = (Vec::new(), 0usize, false);
    while let Some(&byte) = json.first() {
        let mut length = 1;
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' if is_in_string => length = json.len().min(2),
            _ if is_in_string => {}
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth = depth.saturating_sub(1),
            b'N' | b'I' | b'-' if let Some(word) = leading_word(json) => {
                copy.extend(replacement(word).bytes());
                json = &json[word.len()..];
                continue;
            }
            b'N' | b'I' if WORDS.iter().any(|word| word.as_bytes().starts_with(json)) => {
                copy.pop_if(|last| *last == b'-');
                copy.push(b'[');
                break;
            }
            _ => {}
        }
        copy.extend(&json[..length]);
        json = &json[length..];
        if depth == 0 && !is_in_string && matches!(byte, b'}' | b']') {
            break;
        }
    }
    copy
}

#[cfg(test)]
mod tests {
    use super::super::object::JsonObject;
    use super::*;

    const SAMPLE: &str = r#"{"a": NaN, "b": [-Infinity, {"c": Infinity}, -1.5e+3], "d": "\" NaN ]", "e": -Infinity}"#;

    #[test]
    fn the_words_are_values_at_any_depth() {
        let values = Vec::from_iter(JsonObject::parse(SAMPLE).unwrap().0.into_iter().map(|(_, json)| json));
        assert_eq!(values, ["NaN", r#"[-Infinity, {"c": Infinity}, -1.5e+3]"#, r#""\" NaN ]""#, "-Infinity"]);
        for value in ["-NaN", "nan", "NaNa", "Inf", "1NaN", "NaN1", "+Infinity", "NaN NaN", "{NaN: 1}"] {
            for json in [format!(r#"{{"a": {value}}}"#), format!(r#"{{"a": [{value}]}}"#)] {
                assert!(JsonObject::parse(&json).is_err(), "{json}");
            }
        }
    }

    #[test]
    fn every_start_of_a_message_is_cut_short() {
        for length in 1..=SAMPLE.len() {
            assert_eq!(is_cut_short(&SAMPLE.as_bytes()[..length]), length < SAMPLE.len(), "{length}");
        }
    }

    #[test]
    fn extended_json_changes_only_the_words_outside_strings() {
        let extended = to_extended_json(r#"{"a": [NaN], "b": "NaN"}"#);
        assert_eq!(extended.unwrap(), r#"{"a": [{"$numberDouble":"NaN"}], "b": "NaN"}"#);
        assert_eq!(to_extended_json(r#"{"a": NaN} 1"#), None);
    }
}
