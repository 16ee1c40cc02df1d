//! Finds a common type that holds the values of two types.

use super::{Column, DataType, DeclaredSize, DigitCounts, MAX_PRECISION};

/// The purpose for which two types are merged. Each purpose allows different conversions of values.
#[derive(Clone, Copy, PartialEq)]
pub enum MergeRules {
    /// A column whose type is inferred from messages or documents. Every value must stay exactly as it is.
    InferredColumn {
        /// Whether the column has had an integer that no DOUBLE holds. If not, a BIGINT can become a DOUBLE.
        has_huge_integers: bool,
    },
    /// A column of a target table, which receives the values of several source columns, or of a source column whose
    /// type has changed. A boolean may become an integer, and a date may become a timestamp without a zone.
    TargetColumn,
    /// The operands of an expression, by the rules of Flink SQL. A number may be rounded, and a local time may be
    /// treated as an instant.
    Expression,
}

/// Returns the narrowest type that holds the values of both types. Returns `None` if, under these rules, only text
/// holds both.
pub fn common_type(one: &DataType, other: &DataType, rules: MergeRules) -> Option<DataType> {
    match (one, other) {
        (narrow, wide) | (wide, narrow) if narrow.widens_to(wide) => Some(wide.clone()),
        _ if one.is_nested() || other.is_nested() => common_nested(one, other, rules),
        (DataType::Boolean, number) | (number, DataType::Boolean) => {
            holds_booleans(number, rules).then(|| number.clone())
        }
        (float @ (DataType::Float | DataType::Double), number)
        | (number, float @ (DataType::Float | DataType::Double)) => common_float(float, number, rules),
        _ if one.has_date() && other.has_date() => common_timestamp(one, other, rules),
        _ => common_decimal(one, other, rules),
    }
}

/// Merges two arrays, maps or rows part by part, so that only the parts without a common type become text. A row gets the
/// members of both.
fn common_nested(one: &DataType, other: &DataType, rules: MergeRules) -> Option<DataType> {
    let inner_rules = match rules {
        // Nothing records which integers a nested part has had.
        MergeRules::InferredColumn { .. } => MergeRules::InferredColumn { has_huge_integers: true },
        MergeRules::TargetColumn => rules,
        MergeRules::Expression => return None,
    };
    let part = |one: &DataType, other: &DataType| common_type(one, other, inner_rules).unwrap_or(DataType::String);
    match (one, other) {
        // A target column that merges a database's arrays of different types is text.
        (DataType::Array(one), DataType::Array(other)) if rules != MergeRules::TargetColumn || one.is_nested() => {
            Some(DataType::Array(Box::new(part(one, other))))
        }
        (DataType::Map(one), DataType::Map(other)) => {
            Some(DataType::Map(Box::new([part(&one[0], &other[0]), part(&one[1], &other[1])])))
        }
        (DataType::Row(one), DataType::Row(other)) => {
            let mut members = one.clone();
            for new in other {
                match members.iter().position(|member| member.name == new.name) {
                    Some(index) => members[index].data_type = part(&members[index].data_type, &new.data_type),
                    None => members.push(new.clone()),
                }
            }
            Some(DataType::Row(members))
        }
        _ => None,
    }
}

/// Whether booleans may be converted to the type `number`. MySQL's BOOLEAN is really a TINYINT, so its lake column
/// becomes a TINYINT when the first value above 1 arrives.
fn holds_booleans(number: &DataType, rules: MergeRules) -> bool {
    match rules {
        MergeRules::InferredColumn { .. } => false,
        MergeRules::TargetColumn => number.is_integer(),
        MergeRules::Expression => *number == DataType::TinyInt,
    }
}

fn common_float(float: &DataType, other: &DataType, rules: MergeRules) -> Option<DataType> {
    match (rules, other) {
        (MergeRules::Expression, _) if other.is_integer() => Some(float.clone()),
        (MergeRules::Expression, DataType::Decimal { .. })
        | (MergeRules::InferredColumn { has_huge_integers: false }, DataType::BigInt)
        | (_, DataType::TinyInt | DataType::SmallInt | DataType::Int) => Some(DataType::Double),
        _ => None,
    }
}

/// The two types must differ, and each must be a date or a timestamp.
fn common_timestamp(one: &DataType, other: &DataType, rules: MergeRules) -> Option<DataType> {
    let finest = if one.is_instant() || other.is_instant() { DataType::TimestampTz } else { DataType::Timestamp };
    match (rules, one, other) {
        (MergeRules::InferredColumn { .. }, ..) => None,
        (MergeRules::Expression, ..) => Some(finest),
        (MergeRules::TargetColumn, ..) if one.is_instant() != other.is_instant() => None,
        (MergeRules::TargetColumn, DataType::Date, timestamp)
        | (MergeRules::TargetColumn, timestamp, DataType::Date) => Some(timestamp.clone()),
        (MergeRules::TargetColumn, ..) => Some(finest),
    }
}

fn common_decimal(one: &DataType, other: &DataType, rules: MergeRules) -> Option<DataType> {
    let mut digits = DigitCounts::from_type(one)?.union(DigitCounts::from_type(other)?);
    let may_give_up_whole_digits = match (rules, one, other) {
        (MergeRules::Expression, ..) => true,
        // A `numeric` without a precision is mapped to 38 digits, with the scale of its values. It stays a decimal,
        // because sums over a text column would be wrong.
        (
            MergeRules::TargetColumn,
            DataType::Decimal { precision: one, .. },
            DataType::Decimal { precision: other, .. },
        ) => u32::from(*one.max(other)) == MAX_PRECISION,
        _ => false,
    };
    if may_give_up_whole_digits {
        digits.whole = digits.whole.min(MAX_PRECISION.saturating_sub(digits.places));
    }
    digits.decimal_type().cloned()
}

/// Returns a target column that holds the values of both columns. It takes the name of `first`.
pub fn merged_column(first: &Column, other: &Column) -> Column {
    let data_type =
        common_type(&first.data_type, &other.data_type, MergeRules::TargetColumn).unwrap_or(DataType::String);
    let sizes = [first, other].into_iter().filter(|column| column.data_type == data_type).map(|column| column.size);
    let size = match Vec::from_iter(sizes)[..] {
        [Some(DeclaredSize::Digits(one)), Some(DeclaredSize::Digits(other))] => {
            Some(DeclaredSize::Digits(one.max(other)))
        }
        [one, other] if one == other => one,
        [only] if data_type.is_timestamp() => only,
        _ => None,
    };
    Column { name: first.name.clone(), data_type, size }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_merged_type_holds_both_exactly() {
        for (one, other, both) in [
            ("INT", "BIGINT", "BIGINT"),
            ("INT", "DECIMAL(5, 2)", "DECIMAL(12, 2)"),
            ("DECIMAL(38, 2)", "DECIMAL(38, 4)", "DECIMAL(38, 4)"),
            ("BOOLEAN", "TINYINT", "TINYINT"),
            ("INT", "FLOAT", "DOUBLE"),
            ("BIGINT", "DOUBLE", "STRING"),
            ("VARCHAR(5)", "VARCHAR(5)", "VARCHAR(5)"),
            ("VARCHAR(5)", "INT", "STRING"),
            ("ROW<a INT, b DATE>", "ROW<a BIGINT>", "ROW<a BIGINT, b DATE>"),
            ("MAP<STRING, DATE>", "MAP<STRING, INT>", "MAP<STRING, STRING>"),
            ("ROW<a INT>", "ARRAY<INT>", "STRING"),
            ("DATE", "TIMESTAMP(0)", "TIMESTAMP(0)"),
            ("TIMESTAMP(0)", "TIMESTAMP(2)", "TIMESTAMP(2)"),
            ("TIMESTAMP(3)", "TIMESTAMP(5)", "TIMESTAMP(5)"),
            ("TIMESTAMP(6)", "TIMESTAMP(6) WITH LOCAL TIME ZONE", "STRING"),
        ] {
            let [one, other] = [one, other].map(|declared| Column {
                size: DeclaredSize::from_declared_type(declared),
                ..Column::new("", declared.parse().unwrap())
            });
            assert_eq!(
                [merged_column(&one, &other).declared_type(), merged_column(&other, &one).declared_type()],
                [both; 2]
            );
        }
    }

    #[test]
    fn the_rules_differ_in_what_they_accept() {
        let all_rules =
            [MergeRules::InferredColumn { has_huge_integers: false }, MergeRules::TargetColumn, MergeRules::Expression];
        let instant = "TIMESTAMP(6) WITH LOCAL TIME ZONE";
        for (one, other, expected) in [
            ("BIGINT", "FLOAT", ["DOUBLE", "none", "FLOAT"]),
            ("DECIMAL(5, 2)", "FLOAT", ["none", "none", "DOUBLE"]),
            ("BOOLEAN", "INT", ["none", "INT", "none"]),
            ("DATE", "TIMESTAMP(3)", ["none", "TIMESTAMP(3)", "TIMESTAMP(6)"]),
            ("DATE", instant, ["none", "none", instant]),
            ("DECIMAL(38, 0)", "DECIMAL(5, 2)", ["none", "DECIMAL(38, 2)", "DECIMAL(38, 2)"]),
            ("BIGINT", "DECIMAL(38, 30)", ["none", "none", "DECIMAL(38, 30)"]),
        ] {
            let types: [DataType; 2] = [one, other].map(|name| name.parse().unwrap());
            for (first, second) in [(&types[0], &types[1]), (&types[1], &types[0])] {
                let merged = all_rules.map(|rules| common_type(first, second, rules));
                let names = merged.map(|common| common.map_or("none".into(), |common| common.to_string()));
                assert_eq!(names, expected, "{first} and {second}");
            }
        }
    }
}
