//! A column whose type is inferred from its values. It records enough about those values to widen the type without
//! changing any of them.

use std::ops::Not;

use serde::{Deserialize, Serialize};

use super::cell::Cell;
use super::nested::{storable_type, type_for_misfits};
use crate::changelog::{
    DataType, Datum, DigitCounts, MAX_EXACT_DOUBLE_INTEGER, MergeRules, NumberSpelling, Numeral, common_type,
    convert_value,
};

/// The digits that an integer up to 2⁵³ needs.
const SAFE_INTEGER_DIGITS: DigitCounts = DigitCounts { whole: 16, places: 0 };

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct InferredColumn {
    /// `None` as long as all values have been null. In the lake, such a column is text.
    pub data_type: Option<DataType>,
    /// Whether the column has had a BIGINT value that a DOUBLE cannot hold exactly.
    has_huge_integers: bool,
    /// For a DOUBLE column, the digits that a DECIMAL would need to hold its values. `None` unless all of the values
    /// arrived as decimal digits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    digits: Option<DigitCounts>,
    /// How the source wrote the values of a DOUBLE or a DECIMAL, such as `10` or `10.0`.
    #[serde(default, skip_serializing_if = "NumberSpelling::is_unknown")]
    spelling: NumberSpelling,
    /// Whether the column was numeric before it became text.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub had_numbers: bool,
}

impl InferredColumn {
    /// Converts the cell to this column's type. Returns the cell as the error if `widen_for_cell` has to be called
    /// first.
    #[inline(always)]
    pub fn try_convert<'a>(&self, cell: Cell<'a>) -> Result<Datum<'a>, Cell<'a>> {
        match &self.data_type {
            _ if cell.is_huge_integer() && !self.has_huge_integers => Err(cell),
            Some(current) if current == cell.data_type && cell.source_text.is_none() && self.digits.is_none() => {
                Ok(cell.value)
            }
            Some(DataType::String) => Ok(cell.into_text()),
            Some(DataType::Double) => self.convert_to_double(&cell).map(Datum::float).ok_or(cell),
            Some(DataType::Decimal { .. }) => {
                cell.numeral().and_then(|numeral| self.convert_to_decimal(&numeral)).ok_or(cell)
            }
            Some(current) if cell.data_type.widens_to(current) => Ok(cell.value),
            Some(current) if current.is_nested() => self.convert_nested(&cell, current).ok_or(cell),
            _ => Err(cell),
        }
    }

    /// Whether a binary value of the `declared` type needs no conversion, provided that it [fits](Self::fits).
    pub fn stores_unconverted(&self, declared: &DataType) -> bool {
        self.data_type.as_ref().is_some_and(|current| {
            (current == declared && self.digits.is_none()) || (current.is_integer() && declared.widens_to(current))
        })
    }

    /// Whether the column can take a value of its own type without any change.
    #[inline(always)]
    pub fn fits(&self, value: &Datum) -> bool {
        match (value, &self.data_type) {
            (Datum::Integer(integer), Some(DataType::BigInt)) => self.try_convert_integer(*integer).is_some(),
            (Datum::Text(_), data_type) => matches!(data_type, Some(DataType::String)),
            (Datum::List(_), Some(data_type)) => type_for_misfits(value, data_type).is_none(),
            _ => true,
        }
    }

    fn convert_nested<'a>(&self, cell: &Cell<'a>, current: &DataType) -> Option<Datum<'a>> {
        self.can_hold_type(cell.data_type).then(|| convert_value(&cell.value, cell.data_type, current))?
    }

    /// Converts an integer for a BIGINT column. Returns `None` for the first integer that a DOUBLE cannot hold, because
    /// the column has to record that fact first.
    #[inline(always)]
    pub fn try_convert_integer(&self, value: i64) -> Option<Datum<'static>> {
        (self.has_huge_integers || value.unsigned_abs() <= MAX_EXACT_DOUBLE_INTEGER).then_some(Datum::Integer(value))
    }

    /// Converts a JSON number for a DOUBLE or DECIMAL column. Returns `None` if the column would have to change first.
    #[inline(always)]
    pub fn try_convert_number(&self, json: &str) -> Option<Datum<'static>> {
        let numeral = Numeral::parse(json)?;
        match self.data_type {
            // An integer this long may exceed 2⁵³, so the caller has to decode it as a `Cell`, which checks for that.
            Some(DataType::Double) if json.len() > 15 && numeral.written_places == Some(0) => None,
            Some(DataType::Double) if self.covers_digits_and_spelling(&numeral) => {
                numeral.as_exact_double(json).map(Datum::float)
            }
            _ => self.convert_to_decimal(&numeral),
        }
    }

    fn convert_to_double(&self, cell: &Cell) -> Option<f64> {
        let value = match cell.value {
            Datum::Float(value) => value.0,
            Datum::Integer(value) if cell.data_type.is_integer() && !cell.is_huge_integer() => value as f64,
            _ => return None,
        };
        cell.numeral()
            .map_or(self.digits.is_none(), |numeral| self.covers_digits_and_spelling(&numeral))
            .then_some(value)
    }

    #[inline]
    fn convert_to_decimal(&self, numeral: &Numeral) -> Option<Datum<'static>> {
        self.unscaled(numeral).filter(|_| self.covers_digits_and_spelling(numeral)).map(Datum::Decimal)
    }

    /// Returns `None` unless the column is a DECIMAL with enough digits for the number.
    #[inline]
    fn unscaled(&self, numeral: &Numeral) -> Option<i128> {
        let Some(DataType::Decimal { precision, scale }) = self.data_type else { return None };
        numeral.unscaled(scale).filter(|_| numeral.whole_digits() <= (precision - scale).into())
    }

    /// Whether the number would add nothing to what is known of the column's digits and spelling.
    #[inline(always)]
    fn covers_digits_and_spelling(&self, numeral: &Numeral) -> bool {
        let has_digits = match self.digits {
            Some(known) => known.union(DigitCounts::from_numeral(numeral)) == known,
            None => true,
        };
        has_digits && self.spelling.updated_for(numeral) == self.spelling
    }

    /// Whether the column can hold every value of the type `other`.
    pub fn can_hold_type(&self, other: &DataType) -> bool {
        self.data_type.as_ref().is_some_and(|current| self.common_type_or_text(current, other) == *current)
    }

    fn common_type_or_text(&self, current: &DataType, other: &DataType) -> DataType {
        let rules = MergeRules::InferredColumn { has_huge_integers: self.has_huge_integers };
        common_type(current, &storable_type(other), rules).map_or(DataType::String, |common| storable_type(&common))
    }

    /// Widens the column until it holds the cell.
    pub fn widen_for_cell(&mut self, cell: &Cell) {
        // The column holds the cell's type, so the value itself cannot be converted.
        if cell.data_type.is_nested() && self.can_hold_type(cell.data_type) {
            return self.widen_for_type(&DataType::String);
        }
        let numeral = cell.numeral();
        self.has_huge_integers |= cell.is_huge_integer();
        if numeral.is_none_or(|numeral| self.unscaled(&numeral).is_none()) {
            self.widen(cell.data_type, numeral.as_ref().map(DigitCounts::from_numeral), DigitCounts::with_room_to_grow);
        }
        if let Some(numeral) = numeral.filter(|_| self.is_double_or_decimal()) {
            self.spelling = self.spelling.updated_for(&numeral);
        }
    }

    /// Widens the column until it holds a type that a message declares.
    pub fn widen_for_type(&mut self, new: &DataType) {
        self.widen(new, DigitCounts::from_type(new), |digits| digits);
    }

    /// Widens the column for values that have the type `new` and need `new_digits`. If the result is a DECIMAL,
    /// `round_up` gets the digits that are needed and returns the digits to use.
    fn widen(&mut self, new: &DataType, new_digits: Option<DigitCounts>, round_up: fn(DigitCounts) -> DigitCounts) {
        let (old, digits) = match &self.data_type {
            Some(old) => (Some(old), self.digits_of_values().zip(new_digits).map(|(old, new)| old.union(new))),
            None => (None, new_digits),
        };
        let wider = match (self.common_type_or_text(old.unwrap_or(&storable_type(new)), new), digits) {
            (DataType::Decimal { .. } | DataType::String, Some(digits)) => {
                round_up(digits).decimal_type().cloned().unwrap_or(DataType::String)
            }
            (common, _) => common,
        };
        let (was_integer, was_number) = (old.is_some_and(DataType::is_integer), old.is_some_and(DataType::is_number));
        self.had_numbers |= was_number && wider == DataType::String;
        self.digits = digits.filter(|_| wider == DataType::Double);
        self.data_type = Some(wider);
        if !self.is_double_or_decimal() {
            self.spelling = NumberSpelling::default();
        } else if was_integer {
            self.spelling = NumberSpelling::INTEGERS;
        }
    }

    fn digits_of_values(&self) -> Option<DigitCounts> {
        match self.data_type.as_ref()? {
            DataType::Double => self.digits,
            DataType::BigInt if !self.has_huge_integers => Some(SAFE_INTEGER_DIGITS),
            current => DigitCounts::from_type(current),
        }
    }

    fn is_double_or_decimal(&self) -> bool {
        matches!(self.data_type, Some(DataType::Double | DataType::Decimal { .. }))
    }

    /// Returns how the column's numbers were spelled. Returns `None` if values of its type have only one spelling, or
    /// if the spelling is not known.
    pub(super) fn spelling(&self) -> Option<NumberSpelling> {
        let mut spelling = Some(self.spelling).filter(|spelling| !spelling.is_unknown())?;
        // Without `digits`, some values may have arrived as binary floats. Their usual text can have an exponent.
        spelling.has_exponents |= self.data_type == Some(DataType::Double) && self.digits.is_none();
        Some(spelling)
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;

    use super::*;
    use crate::changelog::{constant_array, convert, value_to_text};

    /// Stores the cells one after the other, and converts the earlier ones as a rewrite does.
    fn store_cells(cells: &[Cell]) -> (DataType, Vec<String>) {
        let (mut column, mut arrays) = (InferredColumn::default(), Vec::new());
        for cell in cells {
            let before = column.clone();
            if column.try_convert(cell.clone()).is_err() {
                column.widen_for_cell(cell);
            }
            let to = column.data_type.clone().unwrap();
            for array in &mut arrays {
                let from = before.data_type.as_ref().unwrap();
                *array = match before.spelling().filter(|_| to == DataType::String) {
                    Some(spelling) => spelling.format_array(array, from),
                    None => convert(array, from, &to).unwrap(),
                };
            }
            arrays.push(constant_array(&column.try_convert(cell.clone()).ok().unwrap(), &to, 1).unwrap());
        }
        let data_type = column.data_type.unwrap();
        let texts = arrays.iter().map(|array| value_to_text(&Datum::at(array, 0), &data_type)).collect();
        (data_type, texts)
    }

    fn type_and_values(cells: &[Cell]) -> String {
        let (data_type, texts) = store_cells(cells);
        format!("{data_type} {}", texts.join(" "))
    }

    fn numbers(texts: &str) -> Vec<Cell<'_>> {
        texts.split(' ').map(Cell::from_json_number).collect()
    }

    #[test]
    fn a_column_grows_just_enough_to_keep_every_value() {
        for (texts, expected) in [
            ("7 0.5", "DOUBLE 7.0 0.5"),
            ("0.5 1152921504606846976", "DECIMAL(20, 1) 0.5 1152921504606846976.0"),
            ("7 18446744073709551616", "DECIMAL(20, 0) 7 18446744073709551616"),
            ("0.1 1.000000000000000001", "DECIMAL(28, 18) 0.100000000000000000 1.000000000000000001"),
            ("7 NaN 0.5 -Infinity", "DOUBLE 7.0 NaN 0.5 -inf"),
            ("18446744073709551616 Infinity", "STRING 18446744073709551616 Infinity"),
            ("1e300 12345678901234567.89", "STRING 1e300 12345678901234567.89"),
        ] {
            assert_eq!(type_and_values(&numbers(texts)), expected);
        }
        let integer = |value, data_type| Cell::new(Datum::Integer(value), data_type);
        let binary = Cell::new(Datum::float(0.5), &DataType::Double);
        let bytes = Cell::new(Datum::bytes(vec![255]), &DataType::Bytes);
        for (cells, expected) in [
            (vec![integer(7, &DataType::Int), integer(1 << 60, &DataType::BigInt)], "BIGINT 7 1152921504606846976"),
            (
                vec![integer(7, &DataType::BigInt), binary, integer(1 << 60, &DataType::BigInt)],
                "STRING 7 0.5 1152921504606846976",
            ),
            (vec![Cell::from_unscaled(-5, 2).unwrap(), integer(7, &DataType::Int)], "DECIMAL(12, 2) -0.05 7.00"),
            (vec![integer(-1, &DataType::Date), bytes], "STRING 1969-12-31 /w=="),
        ] {
            assert_eq!(type_and_values(&cells), expected);
        }
    }

    #[test]
    fn numbers_that_become_text_are_spelled_as_they_came() {
        for texts in [
            "10 2.5 -0.125 0",
            "10.0 2.25 -0.0",
            "10.00 2.50 0.125",
            "7 1.50 0.000001",
            "1 1e300 2.5e-9",
            "10 2.5 123456789012.345678",
        ] {
            let cells = [numbers(texts), vec![Cell::text("n/a")]].concat();
            assert_eq!(type_and_values(&cells), format!("STRING {texts} n/a"));
        }
    }

    #[test]
    fn no_number_changes_in_any_order() {
        let all = "0 -7 10.0 0.1 1.50 1e3 1e-7 1e22 1e300 0.30000000000000004 9007199254740993 9007199254740993.0 \
                   12345678901234567.89 1.000000000000000001 18446744073709551616 0.123456789012345678901234567891 \
                   99999999999999999999999999999999999999 1e400";
        let (all, mut random) = (Vec::from_iter(all.split(' ')), StdRng::seed_from_u64(1));
        for _ in 0..3000 {
            let texts = [(); 4].map(|()| *all.choose(&mut random).unwrap());
            let (_, stored) = store_cells(&texts.map(Cell::from_json_number));
            let is_same = |(text, stored): (&&str, &String)| Numeral::parse(text).unwrap().equals_text(stored);
            assert!(texts.iter().zip(&stored).all(is_same), "{texts:?} became {stored:?}");
        }
    }
}
