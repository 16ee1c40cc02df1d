//! Tests which expressions and values are refused, and the error messages.

use super::*;
use crate::error::Kind;

fn check_errors(kind: Kind, lines: &str) {
    let mismatch = |(text, expected)| match evaluate_to_text(text) {
        Ok(values) => Some(format!("{text} => {values}")),
        Err(error) => {
            let message = format!("{error}; {}", error.remedy().unwrap());
            (error.kind() != kind || !message.contains(expected)).then(|| format!("{text} => {message}"))
        }
    };
    let mismatches = Vec::from_iter(cases(lines).filter_map(mismatch));
    assert!(mismatches.is_empty(), "\n{}", mismatches.join("\n"));
}

#[test]
fn a_wrong_expression_is_refused_before_any_row() {
    check_errors(
        Kind::Usage,
        r#"
        prize + 1 => `prize + 1`: there is no column `prize`; did you mean `price`?
        PRICE => did you mean `price`?
        UPER(s) => `UPER(s)`: there is no function `UPER`; did you mean `UPPER`?
        UPPER(s, s) => UPPER takes 1 argument, not 2
        n + => `n +`: expected an expression, found the end
        n n => `n` is not expected here
        s = "a" => "a" is in double quotes
        s = 'a => Unterminated string
        n & 1 => there is no operator `&`
        (SELECT 1) => not supported
        n > 0 AND s = 1 => `s = 1`: STRING and INT have no common type
        s + 1 => argument 1 is STRING, not a number
        n AND yes => argument 1 is INT, not a condition
        day > 'soon' => 'soon' is not a valid time
        list = list => cannot be compared
        CAST(wall AS INT) => cannot be cast to INT
        CAST(n AS DECIMAL(39, 0)) => there is no DECIMAL(39,0)
        1234567890123456789012345678901234567890 => does not fit any numeric type
        s LIKE 'a_c' => may be a pattern of SQL or a regular expression; add ESCAPE
        s LIKE 'a%!' ESCAPE '!' => ends in its escape character
        REGEXP_REPLACE(s, '(', '') => `(` is not a valid regular expression
        s LIKE '(' => `(` is not a valid regular expression
        DATE_FORMAT(wall, 'yyyy-MM-ddTHH') => has the letter `T`
        DATE_FORMAT_TZ(at, 'Europe/Berln') => did you mean `Europe/Berlin`?
        TIMESTAMPADD(FORTNIGHT, 1, wall) => argument 1 is not a time unit
        YEAR(n, 2) => there is no precision 2
        s SIMILAR TO '[a_]' => `_` is in brackets
        s SIMILAR TO 'a)(b' => is not a valid regular expression
        s SIMILAR TO '!a' ESCAPE '!' => its escape character precedes no symbol
        s LIKE 'a' ESCAPE '!!' => ESCAPE takes one character
        day + INTERVAL '1-12' YEAR TO MONTH => does not fit its units
        day + INTERVAL '1.5' DAY => does not fit its units
        day + INTERVAL n DAY => use TIMESTAMPADD
        n + INTERVAL '1' DAY => argument 1 is INT, not a date
        MAP['a', 1, 'b'] => the last key has no value
        ARRAY[n, s] => have no common type
        pair[3] => names no member
    "#,
    );
}

#[test]
fn a_failing_row_is_named() {
    check_errors(
        Kind::Data,
        r#"
        REGEXP_COUNT('a', IF(yes, '(', 'a')) => `(` is not a valid regular expression
        ELEMENT(list) => the array has 2 elements
        MAP[n, 1] => a key of the map is NULL
        FROM_BASE64('YQ=') => the text is not Base64
        n / zero => cannot compute `n / zero` where n is `-7` and zero is `0`: division by zero
        price % zero => zero is `0` and price is `-0.50`: division by zero
        big * 2000 => where big is `9007199254740993`: BIGINT cannot hold the result
        ABS(tiny) => where tiny is `-128`: TINYINT cannot hold the result
        huge + 1 => DECIMAL(38, 0) cannot hold the result
        big * 1000.0 => DECIMAL(19, 1) cannot hold the result
        d / zero => division by zero
        d * 1E300 => DOUBLE cannot hold the result
        big / 100.0 => DECIMAL(20, 0) has no room for the fraction of the quotient
        CAST(300 AS TINYINT) => TINYINT cannot hold `300`; cast to a type that holds it, or use TRY_CAST
        CAST(big AS INT) => INT cannot hold `9007199254740993`
        CAST(d AS INT) => INT cannot hold
        CAST(huge AS BIGINT) => BIGINT cannot hold
        CAST(1E300 AS FLOAT) => FLOAT cannot hold
        CAST(price AS DECIMAL(2, 1)) => DECIMAL(2, 1) cannot hold `12.35`
        CAST(s AS INT) => INT cannot hold ` Ab1 `
        CAST(s AS BOOLEAN) => BOOLEAN cannot hold
        CAST(s AS VARCHAR(5)) => longer than 5 characters
        TO_DATE('2023-02-31') => does not fit the pattern
        TO_TIMESTAMP('2023-02-03 10:00:00+05:00') => does not fit the pattern
        UNIX_TIMESTAMP('soon') => does not fit the pattern
        TIMESTAMPDIFF(SECOND, day, DATE '2100-01-01') => INT cannot hold the result
        SUBSTR(s, 1, n) => the length -7 is negative
        CAST(s AS TIMESTAMP) => ` Ab1 ` is not a valid time
        TO_TIMESTAMP(s) => does not fit the pattern
        TIMESTAMPADD(YEAR, big, wall) => outside the supported range
        LPAD(s, big, 'x') => over 1 GiB
        PARSE_JSON('{"a":1,"a":2}') => the key `a` repeats
    "#,
    );
}

#[test]
fn depth_and_length_have_limits() {
    for (before, inside, after) in [
        ("(", "n", ")"),
        ("", "n", " + 1"),
        ("NOT ", "yes", ""),
        ("", "n", " IS NULL"),
        ("", "s", "[1]"),
        ("CAST(", "n", " AS INT)"),
        ("CAST(", "n n", " AS INT)"),
        ("CEIL(", "", ")"),
        ("CASE WHEN yes THEN ", "", ""),
        ("CASE n WHEN 1, 2, 3, 4, 5 THEN ", "n", " END"),
        ("(", "yes", " BETWEEN yes AND yes)"),
    ] {
        for depth in [20, 45, 99, 1600, 4900, 20_000] {
            let result = evaluate_to_text(&[&before.repeat(depth), inside, &after.repeat(depth)].concat());
            assert!(depth < 100 || result.is_err(), "{before}{inside}{after}");
        }
    }
    assert_eq!(
        evaluate_to_text(&["n = 0 OR ".repeat(2000), "yes".into()].concat()).unwrap(),
        "BOOLEAN: true|false|null"
    );
    assert!(evaluate_to_text(&format!("PARSE_JSON('{}{}')", "[".repeat(9000), "]".repeat(9000))).is_err());
}

#[test]
fn no_function_panics_or_changes_its_type_on_odd_arguments() {
    let odd = "NULL yes tiny big d price huge s raw day wall at list 9223372036854775807 -9223372036854775808 '' 'DAY'";
    let (columns, arrays, context) = (columns(), arrays(), context());
    let odd = Vec::from_iter(odd.split(' ').map(|text| parse_expression(text).unwrap().0));
    for function in functions::Function::all() {
        for count in (0..=3).filter(|count| functions::Function::find(function.name, *count as usize).is_ok()) {
            // Only a sample of the three-argument combinations is tried, for speed.
            for choice in (0..odd.len().pow(count)).step_by(if count == 3 { 23 } else { 1 }) {
                let arguments = (0..count).map(|nth| odd[choice / odd.len().pow(nth) % odd.len()].clone()).collect();
                let syntax = Syntax(syntax::Node::Call(function, arguments));
                let Ok(expression) = syntax.bind(&columns, &context) else { continue };
                match expression.evaluate(&arrays, 3, NOW) {
                    Ok(array) => assert_eq!(*array.data_type(), expression.data_type().to_arrow(), "{syntax}"),
                    Err(error) => assert_eq!(error.kind(), Kind::Data, "{error}"),
                }
            }
        }
    }
}
