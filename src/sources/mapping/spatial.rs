//! Spatial values as Flink CDC's JSON: GeoJSON with an `srid`.

const TYPES: [&str; 7] =
    ["Point", "LineString", "Polygon", "MultiPoint", "MultiLineString", "MultiPolygon", "GeometryCollection"];

/// Converts the text that the MySQL source decodes, such as `SRID=4326;POINT(1 2)`.
pub fn wkt_to_geojson(text: &str) -> Option<String> {
    if text.is_empty() {
        return Some(String::new());
    }
    let (srid, mut text) = text.strip_prefix("SRID=").and_then(|rest| rest.split_once(';')).unwrap_or(("0", text));
    let (name, member) = parse_geometry(&mut text)?;
    text.is_empty().then(|| format!(r#"{{{member},"type":"{name}","srid":{srid}}}"#))
}

/// Converts Postgres's `(1,2)`. Flink CDC puts these coordinates in a string.
pub fn point_to_geojson(text: &str) -> Option<String> {
    let (x, y) = text.strip_prefix('(')?.strip_suffix(')')?.split_once(',')?;
    let (x, y) = (x.parse::<f64>().ok()?, y.parse::<f64>().ok()?);
    Some(format!(r#"{{"coordinates":"[[{x:?},{y:?}]]","type":"Point","srid":0}}"#))
}

/// Parses one geometry. Returns its GeoJSON type, and its JSON member `coordinates` or `geometries`.
fn parse_geometry(text: &mut &str) -> Option<(&'static str, String)> {
    let (word, rest) = text.split_at(text.find(['(', ' '])?);
    let name = TYPES.into_iter().find(|name| name.eq_ignore_ascii_case(word))?;
    *text = rest;
    let member = match name {
        "GeometryCollection" => {
            let part =
                |text: &mut &str| parse_geometry(text).map(|(name, member)| format!(r#"{{"type":"{name}",{member}}}"#));
            format!(r#""geometries":{}"#, json_array(parse_list(text, part)?))
        }
        _ => {
            let coordinates = match name {
                "Point" => parse_point(text)?,
                "LineString" => parse_line(text)?,
                "Polygon" => parse_polygon(text)?,
                "MultiPoint" => json_array(parse_list(text, parse_point)?),
                "MultiLineString" => json_array(parse_list(text, parse_line)?),
                _ => json_array(parse_list(text, parse_polygon)?),
            };
            format!(r#""coordinates":{coordinates}"#)
        }
    };
    Some((name, member))
}

fn parse_point(text: &mut &str) -> Option<String> {
    parse_list(text, parse_vertex)?.pop().map(|vertex| vertex.json)
}

fn parse_line(text: &mut &str) -> Option<String> {
    Some(json_array(parse_list(text, parse_vertex)?.into_iter().map(|vertex| vertex.json)))
}

/// GeoJSON has the outer ring run counter-clockwise, and the holes clockwise.
fn parse_polygon(text: &mut &str) -> Option<String> {
    let oriented = |(nth, mut ring): (usize, Vec<Vertex>)| {
        let area: f64 = ring.windows(2).map(|edge| (edge[0].x - edge[1].x) * (edge[0].y + edge[1].y)).sum();
        if if nth == 0 { area < 0.0 } else { area > 0.0 } {
            ring.reverse();
        }
        json_array(ring.into_iter().map(|vertex| vertex.json))
    };
    Some(json_array(parse_list(text, |text| parse_list(text, parse_vertex))?.into_iter().enumerate().map(oriented)))
}

struct Vertex {
    x: f64,
    y: f64,
    json: String,
}

fn parse_vertex(text: &mut &str) -> Option<Vertex> {
    let (pair, rest) = text.split_at(text.find([',', ')'])?);
    let (x, y) = pair.split_once(' ')?;
    *text = rest;
    Some(Vertex { x: x.parse().ok()?, y: y.parse().ok()?, json: format!("[{x},{y}]") })
}

fn json_array(items: impl IntoIterator<Item = String>) -> String {
    format!("[{}]", Vec::from_iter(items).join(","))
}

fn parse_list<T>(text: &mut &str, item: fn(&mut &str) -> Option<T>) -> Option<Vec<T>> {
    let mut items = Vec::new();
    if let Some(rest) = text.strip_prefix(" EMPTY") {
        *text = rest;
        return Some(items);
    }
    while let Some(rest) = text.strip_prefix(if items.is_empty() { '(' } else { ',' }) {
        *text = rest;
        items.push(item(text)?);
    }
    *text = text.strip_prefix(')')?;
    Some(items)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_depth_becomes_arrays() {
        assert_eq!(
            wkt_to_geojson("SRID=3857;MULTIPOINT((1 -2.5),(3 4))").unwrap(),
            r#"{"coordinates":[[1,-2.5],[3,4]],"type":"MultiPoint","srid":3857}"#
        );
        assert_eq!(
            wkt_to_geojson("GEOMETRYCOLLECTION(POLYGON((0 0,1 1,1 0,0 0)),GEOMETRYCOLLECTION EMPTY)").unwrap(),
            r#"{"geometries":[{"type":"Polygon","coordinates":[[[0,0],[1,0],[1,1],[0,0]]]},"#.to_owned()
                + r#"{"type":"GeometryCollection","geometries":[]}],"type":"GeometryCollection","srid":0}"#
        );
    }
}
