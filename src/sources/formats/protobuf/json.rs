//! Writes a decoded message as JSON, where no lake type can describe it: a recursive type, or a `Struct`.

use super::layout::{Element, FieldLayout, Layouts, Meaning, MessageLayout, Shape};
use crate::changelog::{Datum, value_to_text, write_json, write_json_string, write_separated};

/// The field of a `google.protobuf.Value` that stands for JSON's `null`.
const NULL_FIELD: &str = "null_value";

/// `values` has one value for each field. Those of the messages inside are JSON already.
pub fn to_json(layouts: &Layouts, layout: &MessageLayout, values: &[Datum]) -> String {
    let mut json = String::new();
    let mut present = layout.fields.iter().zip(values).filter(|(_, value)| !value.is_null());
    if matches!(layout.meaning, Meaning::Json) {
        match present.find(|(field, _)| field.name != NULL_FIELD) {
            Some((field, value)) => write_field(&mut json, layouts, field, value),
            None => json.push_str("null"),
        }
        return json;
    }
    let member = |json: &mut String, (field, value): (&FieldLayout, &Datum)| {
        write_json_string(json, &field.name);
        json.push(':');
        write_field(json, layouts, field, value);
    };
    write_separated(&mut json, '{', present, member, '}');
    json
}

fn write_field(json: &mut String, layouts: &Layouts, field: &FieldLayout, value: &Datum) {
    match (layouts.map_parts(field), &field.shape) {
        (Some((key_type, element)), _) => {
            let entry = |json: &mut String, entry: &Datum| {
                if let [key, value] = entry.items() {
                    write_json_string(json, &value_to_text(key, &key_type));
                    json.push(':');
                    write_element(json, layouts, element, value);
                }
            };
            write_separated(json, '{', value.items(), entry, '}')
        }
        (None, Shape::Single(_)) => write_element(json, layouts, &field.element, value),
        (None, _) => write_separated(
            json,
            '[',
            value.items(),
            |json, item| write_element(json, layouts, &field.element, item),
            ']',
        ),
    }
}

fn write_element(json: &mut String, layouts: &Layouts, element: &Element, value: &Datum) {
    match (layouts.scalar_type(element), value) {
        (Some(data_type), _) => write_json(json, value, &data_type),
        (None, Datum::Text(inner_json)) => json.push_str(inner_json),
        (None, _) => json.push_str("null"),
    }
}
