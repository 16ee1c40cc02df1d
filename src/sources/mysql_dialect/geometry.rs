//! Spatial values as well-known text, with the coordinates in their stored order and `SRID=n;` in front unless n is 0.

use bytes::Buf;

use super::double_text;

const NAMES: [&str; 7] =
    ["POINT", "LINESTRING", "POLYGON", "MULTIPOINT", "MULTILINESTRING", "MULTIPOLYGON", "GEOMETRYCOLLECTION"];
const DEEPEST: usize = 100;

/// The server stores the SRID, and then the well-known binary form in little-endian.
pub fn spatial_text(mut stored: &[u8]) -> Option<String> {
    // Old rows hold an empty value when a NOT NULL column is added.
    if stored.is_empty() {
        return Some(String::new());
    }
    let mut text = match stored.try_get_u32_le().ok()? {
        0 => String::new(),
        srid => format!("SRID={srid};"),
    };
    geometry(&mut stored, &mut text, true, 0)?;
    stored.is_empty().then_some(text)
}

fn geometry(input: &mut &[u8], text: &mut String, named: bool, depth: usize) -> Option<()> {
    input.try_get_u8().ok().filter(|order| *order == 1 && depth < DEEPEST)?;
    let kind = input.try_get_u32_le().ok()? as usize;
    let name = NAMES.get(kind.checked_sub(1)?)?;
    text.push_str(if named { name } else { "" });
    match kind {
        1 => items(1, input, text, point),
        2 => list(input, text, point),
        3 => list(input, text, |input, text| list(input, text, point)),
        _ => list(input, text, |input, text| geometry(input, text, kind == 7, depth + 1)),
    }
}

fn list(input: &mut &[u8], text: &mut String, item: impl Fn(&mut &[u8], &mut String) -> Option<()>) -> Option<()> {
    items(input.try_get_u32_le().ok()?, input, text, item)
}

fn items(
    count: u32,
    input: &mut &[u8],
    text: &mut String,
    item: impl Fn(&mut &[u8], &mut String) -> Option<()>,
) -> Option<()> {
    for index in 0..count {
        text.push(if index == 0 { '(' } else { ',' });
        item(input, text)?;
    }
    text.push_str(if count == 0 { " EMPTY" } else { ")" });
    Some(())
}

fn point(input: &mut &[u8], text: &mut String) -> Option<()> {
    for separator in ["", " "] {
        let number = input.try_get_f64_le().ok()?;
        let spelled = double_text(number).unwrap_or_else(|| number.to_string());
        text.push_str(separator);
        text.push_str(spelled.strip_suffix(".0").unwrap_or(&spelled));
    }
    Some(())
}
