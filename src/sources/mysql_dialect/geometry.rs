//! Formats spatial values as well-known text (WKT). Coordinates keep their stored order. The text starts with `SRID=n;`
//! unless n is 0.

use bytes::Buf;

use super::double_text;

const WKT_TYPE_NAMES: [&str; 7] =
    ["POINT", "LINESTRING", "POLYGON", "MULTIPOINT", "MULTILINESTRING", "MULTIPOLYGON", "GEOMETRYCOLLECTION"];
const MAX_DEPTH: usize = 100;

/// Formats a stored spatial value, which consists of the SRID followed by little-endian well-known binary (WKB).
pub fn spatial_text(mut stored: &[u8]) -> Option<String> {
    // When a NOT NULL column is added, existing rows get an empty value.
    if stored.is_empty() {
        return Some(String::new());
    }
    let mut text = match stored.try_get_u32_le().ok()? {
        0 => String::new(),
        srid => format!("SRID={srid};"),
    };
    write_geometry(&mut stored, &mut text, true, 0)?;
    stored.is_empty().then_some(text)
}

fn write_geometry(input: &mut &[u8], text: &mut String, named: bool, depth: usize) -> Option<()> {
    input.try_get_u8().ok().filter(|order| *order == 1 && depth < MAX_DEPTH)?;
    let kind = input.try_get_u32_le().ok()? as usize;
    let name = WKT_TYPE_NAMES.get(kind.checked_sub(1)?)?;
    text.push_str(if named { name } else { "" });
    match kind {
        1 => write_items(1, input, text, write_point),
        2 => write_counted_list(input, text, write_point),
        3 => write_counted_list(input, text, |input, text| write_counted_list(input, text, write_point)),
        _ => write_counted_list(input, text, |input, text| write_geometry(input, text, kind == 7, depth + 1)),
    }
}

fn write_counted_list(
    input: &mut &[u8],
    text: &mut String,
    item: impl Fn(&mut &[u8], &mut String) -> Option<()>,
) -> Option<()> {
    write_items(input.try_get_u32_le().ok()?, input, text, item)
}

fn write_items(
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

fn write_point(input: &mut &[u8], text: &mut String) -> Option<()> {
    for separator in ["", " "] {
        let number = input.try_get_f64_le().ok()?;
        let spelled = double_text(number).unwrap_or_else(|| number.to_string());
        text.push_str(separator);
        text.push_str(spelled.strip_suffix(".0").unwrap_or(&spelled));
    }
    Some(())
}
