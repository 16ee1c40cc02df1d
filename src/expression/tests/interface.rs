//! Tests the interface that routing uses: parsing projections, and querying the properties of bound expressions.

use super::*;

#[test]
fn a_projection_lists_wildcards_columns_and_named_expressions() {
    let item_text = |item| match item {
        ProjectionItem::Wildcard => "*".to_owned(),
        ProjectionItem::Named(name, syntax) => format!("{name}={syntax}"),
    };
    let text = r"\*, *, user, `a b`, end, id as `key`, if(a,1,2)*-3 AS b, case a when 1,2 then 'it''s' end AS c";
    assert_eq!(
        Vec::from_iter(parse_projection(text).unwrap().into_iter().map(item_text)).join("; "),
        "*; *; user=user; a b=`a b`; end=end; key=id; b=IF(a, 1, 2) * -3; c=CASE a WHEN 1 THEN 'it''s' WHEN 2 THEN 'it''s' END"
    );
    assert_eq!(parse_projection("a, b + 1").unwrap_err().to_string(), "`b + 1`: a computed column needs a name");
    assert!(parse_projection("a,, b").is_err() && parse_projection("").is_err());
}

#[test]
fn common_names_need_no_backticks() {
    for name in
        "name value type date time timestamp year position status key order user text data level größe".split(' ')
    {
        for text in [name.to_owned(), format!("{name} > 1 AND UPPER({name}) = {name}")] {
            assert_eq!(
                parse_expression(&text).map(|syntax| syntax.columns()).ok(),
                Some(vec![name.to_owned()]),
                "{text}"
            );
        }
    }
}

#[test]
fn an_expression_says_what_it_depends_on() {
    // An input is *passed through* if the expression is just that column, and *one to one* if it is that column or its
    // `HASH`. The column `wall` is a timestamp without a zone, and `at` is an instant.
    let facts = |text| {
        let expression = parse_and_bind(text).unwrap();
        (
            expression.passthrough_input(),
            expression.one_to_one_input(),
            [expression.is_volatile(), expression.depends_on_zone(), expression.uses_hash_key()],
        )
    };
    assert_eq!(facts("(n)"), (Some(2), Some(2), [false; 3]));
    assert_eq!(facts("hash(n)"), (None, Some(2), [false, false, true]));
    assert_eq!(facts("MD5(n)"), (None, None, [false; 3]));
    assert_eq!(facts("DATE_FORMAT(wall, 'yyyy') || (wall > '2020-01-01')"), (None, None, [false; 3]));
    assert_eq!(facts("DATE_FORMAT(at, 'yyyy')"), (None, None, [false, true, false]));
    assert_eq!(facts("NOW()"), (None, None, [true, false, false]));
    assert_eq!(facts("UUID()"), (None, None, [true, false, false]));
    let keyless = ExpressionContext { hash_key: None, ..context() };
    assert!(parse_expression("HASH(n)").unwrap().bind(&columns(), &keyless).is_err());
}

#[test]
fn only_input_columns_are_read_and_a_duplicate_name_means_the_first_column() {
    let sized = Column { size: Some(DeclaredSize::Varying(9)), ..Column::new("s", DataType::String) };
    let columns = [Column::new("other", DataType::Int), sized.clone(), Column::new("s", DataType::Int)];
    let bind = |text| parse_expression(text).unwrap().bind(&columns, &context()).unwrap();
    assert_eq!(parse_expression("s").unwrap().bind(&columns, &context()).unwrap().column("s"), sized);
    assert_eq!(bind("CAST(s AS VARCHAR)").column("s").size, None);
    assert_eq!(bind("CAST(s AS TIMESTAMP)").column("t").size, Some(DeclaredSize::Digits(0)));
    assert_eq!(bind("CAST(s AS TIMESTAMP(6))").column("t").declared_type(), "TIMESTAMP(6)");
    assert_eq!(bind("LOCALTIME").column("t").size, Some(DeclaredSize::Digits(0)));
    let (expression, placeholder) = (bind("IF(s = '', s, TRIM(s))"), arrays()[0].slice(0, 0));
    assert_eq!(expression.inputs(), [1]);
    for rows in [0, 3] {
        let given = [placeholder.clone(), arrays()[9].slice(0, rows), placeholder.clone()];
        assert_eq!(expression.evaluate(&given, rows, NOW).unwrap().len(), rows);
    }
}

#[test]
fn decimals_may_have_38_digits() {
    let wide = ExpressionContext { max_decimal_precision: 38, ..context() };
    let product = parse_expression("big * price").unwrap().bind(&columns(), &wide).unwrap();
    assert_eq!(product.data_type().to_string(), "DECIMAL(27, 2)");
}

#[test]
fn equivalent_zone_names_are_normalized() {
    for (given, name) in [
        ("GMT+08:00", "+08:00"),
        ("UTC+8", "+08:00"),
        ("-0330", "-03:30"),
        ("Etc/UTC", "UTC"),
        ("+00:00", "UTC"),
        ("Asia/Tokyo", "Asia/Tokyo"),
    ] {
        assert_eq!(parse_zone(given).unwrap().to_string(), name);
    }
    assert!(["", "+19", "+1:5", "Mars"].iter().all(|name| parse_zone(name).is_err()));
}

#[test]
fn the_manual_names_every_function() {
    let manual = include_str!("../../../docs/expressions.md");
    for function in functions::Function::all().filter(|function| !function.is_operator()) {
        assert!(manual.contains(&format!("`{}", function.name)), "{}", function.name);
    }
}
