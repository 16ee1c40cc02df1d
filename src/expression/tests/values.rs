//! The results of operators and functions. The local zone is Berlin's.

use super::check;

#[test]
fn comparisons_with_null_are_null() {
    check(
        "
        n = 7 => BOOLEAN: true|false|null
        n <> 7 => BOOLEAN: false|true|null
        NOT (n = 7) => BOOLEAN: false|true|null
        n != NULL => BOOLEAN: null
        0 < n => BOOLEAN: true|false|null
        big = 9007199254740992 => BOOLEAN: false|false|null
        tiny = 100.0 => BOOLEAN: true|false|null
        huge > 0.5 => BOOLEAN: true|true|null
        price >= 12.35 AND d = 1.005 AND f = 2.5 => BOOLEAN: true|false|null
        CAST('NaN' AS DOUBLE) * d > 1E300 => BOOLEAN: true|true|null
        d * 0 = 0 => BOOLEAN: true|true|null
        n IN (1, zero, 7, NULL) => BOOLEAN: true|null|null
        7 NOT IN (1, n) => BOOLEAN: false|true|null
        n NOT BETWEEN -7 AND 0 => BOOLEAN: true|false|null
        n IS DISTINCT FROM NULL => BOOLEAN: true|true|false
        list IS NOT NULL => BOOLEAN: true|true|false
        tiny AND tiny <> TRUE => BOOLEAN: true|true|null
        NULLIF(5, n) => INT: 5
        day < '2024-01-31 00:00:01' => BOOLEAN: true|true|null
        wall > DATE '2000-01-01' => BOOLEAN: true|false|null
        at = '2024-07-01 00:30:00' AND at = '2024-06-30T22:30:00Z' => BOOLEAN: true|false|null
        at > wall => BOOLEAN: true|true|null
    ",
    );
}

#[test]
fn a_branch_that_is_not_taken_causes_no_error() {
    check(
        "
        yes AND NULL => BOOLEAN: null|false|null
        yes OR FALSE => BOOLEAN: true|false|null
        NOT yes => BOOLEAN: false|true|null
        yes IS NOT FALSE => BOOLEAN: true|false|true
        zero <> 0 AND n / zero > 1 => BOOLEAN: true|false|null
        zero = 0 OR n / zero > 1 => BOOLEAN: true|true|null
        IF(zero = 0, -1, n / zero) => INT: 3|-1|null
        IF(n > 100, 1 / 0, 1) => INT: 1
        IF(n IS NULL, 0, IF(n > 0, n / zero, n / (zero + 1))) => INT: 3|-7|0
        COALESCE(n, 1 / zero, 4) => INT: 7|-7|4
        COALESCE(NULL, price, 1) => DECIMAL(12, 2): 12.35|-0.50|1.00
        COALESCE(list, list) => ARRAY<INT>: [5,6]|[]|null
        CASE n WHEN 1, 7 THEN 'a' WHEN -7 THEN 'b' END => STRING: a|b|null
        CASE WHEN yes THEN tiny WHEN n < 0 THEN big ELSE NULL END => BIGINT: 100|-1|null
        n / NULLIF(zero, 0) => INT: 3|null|null
        IFNULL(day, '2000-01-01') => DATE: 2024-01-31|1969-12-31|2000-01-01
    ",
    );
}

#[test]
fn arithmetic_has_the_types_of_calcite() {
    check(
        "
        tiny + tiny => INT: 200|-256|null
        n / 2 => INT: 3|-3|null
        n % 2 => INT: 1|-1|null
        -n * 3000000000 => BIGINT: -21000000000|21000000000|null
        f * 2 => FLOAT: 5.0|-0.2|null
        IF(zero = 0, 0, d / zero) => DOUBLE: 0.5025|0.0|null
        n + NULL => INT: null
        price + 1 => DECIMAL(13, 2): 13.35|0.50|null
        price * 1.5 => DECIMAL(10, 3): 18.525|-0.750|null
        price / 3 => DECIMAL(19, 13): 4.1166666666666|-0.1666666666666|null
        price % 0.3 => DECIMAL(2, 2): 0.05|-0.20|null
        0.0000000005 * 0.0000000001 => DECIMAL(19, 19): 0.0000000000000000001
        CAST('5e-20' AS DECIMAL(30, 25)) => DECIMAL(19, 19): 0.0000000000000000001
        price * 1E0 => DOUBLE: 12.35|-0.5|null
        huge - 1 => DECIMAL(38, 0): 99999999999999999999999999999999999998|0|null
        big * 100000.0 > 0 => BOOLEAN: true|false|null
        ABS(price) => DECIMAL(8, 2): 12.35|0.50|null
        CEIL(price) => DECIMAL(8, 0): 13|0|null
        FLOOR(f) => FLOAT: 2.0|-1.0|null
        ROUND(price, 1) => DECIMAL(8, 1): 12.4|-0.5|null
        ROUND(price) => DECIMAL(7, 0): 12|-1|null
        ROUND(d, 2) => DOUBLE: 1.01|-20000000000.0|null
        ROUND(n, -1) => INT: 10|-10|null
        ROUND(big, -9999999999) => BIGINT: 0|0|null
        TRUNCATE(n, 5) => INT: 5|-10|null
        TRUNCATE(price, 20) => DECIMAL(8, 2): 12.20|-0.60|null
    ",
    );
}

#[test]
fn casts_keep_the_value_or_give_null_if_asked() {
    check(
        "
        TRY_CAST('300' AS TINYINT) => TINYINT: null
        CAST('9007199254740993.5' AS BIGINT) => BIGINT: 9007199254740993
        CAST(0.449 AS DECIMAL(2, 1)) => DECIMAL(2, 1): 0.4
        TRY_CAST(s AS DATE) => DATE: null
        TRY_CAST(s AS VARCHAR(5)) => STRING:  Ab1 |null|null
        CAST(' 1.9e1 ' AS INT) => INT: 19
        TRY_CAST('inf' AS DOUBLE) => DOUBLE: null
        TRY_CAST(big AS INT) => INT: null|-1|null
        CAST(price AS INT) => INT: 12|0|null
        CAST(yes AS DECIMAL) => DECIMAL(10, 0): 1|0|null
        TRY_CAST(price AS DECIMAL(2, 1)) => DECIMAL(2, 1): null|-0.5|null
        CAST(d AS DECIMAL(30, 2)) => DECIMAL(19, 2): 1.01|-20000000000.00|null
        TRY_CAST('1e999999999' AS DECIMAL(9, 2)) => DECIMAL(9, 2): null
        CAST('1e-999999999' AS DECIMAL(9, 2)) => DECIMAL(9, 2): 0.00
        CAST('tRue' AS BOOLEAN) AND CAST(price AS BOOLEAN) AND CAST('1' AS BOOLEAN) => BOOLEAN: true|true|null
        CAST(d AS VARCHAR(9)) => STRING: 1.005|-2.0E10|null
        CAST(wall AS STRING) => STRING: 2024-03-30T23:30:00.123456|1969-12-31T00:00|null
        CAST(wall AS TIMESTAMP) => TIMESTAMP(3): 2024-03-30T23:30:00.123|1969-12-31T00:00:00|null
        CAST(at AS TIMESTAMP) => TIMESTAMP(3): 2024-07-01T00:30:00|2000-01-01T00:59:59.999|null
        CAST('2020-01-01T00:00:00Z' AS TIMESTAMP) => TIMESTAMP(3): 2020-01-01T01:00:00
        CAST(at AS DATE) => DATE: 2024-07-01|2000-01-01|null
    ",
    );
}

#[test]
fn text_is_counted_in_characters_and_searched() {
    check(
        r"
        '<' || s || n || yes || '>' => STRING: < Ab1 7true>|<straße😀-7false>|null
        UPPER(TRIM(s)) => STRING: AB1|STRASSE😀|null
        LOWER(CONCAT('N', n)) => STRING: n7|n-7|null
        CHAR_LENGTH(s) => INT: 5|7|null
        SUBSTR(s, 2, 2) => STRING: Ab|tr|null
        SUBSTRING(s FROM -3) => STRING: b1 |ße😀|null
        SUBSTR(s, 0, 7) => STRING:  Ab1 |straße😀|null
        SUBSTR('abc', -4) || SUBSTR('abc', 4) || '.' => STRING: .
        s LIKE 'b\d' => BOOLEAN: true|false|null
        s NOT LIKE '^(?! )' => BOOLEAN: true|false|null
        'a.b' LIKE '\Qa.\E\p{Lower}$' AND 'x Ab1 ' LIKE s => BOOLEAN: true|false|null
        REGEXP_REPLACE(s, '[\W\d]', '$0') => STRING: $0Ab$0$0|stra$0e$0|null
        REGEXP_REPLACE('ab', '(a)(b)', '$2\1$3') => STRING: ba$3
        s NOT LIKE '%e_' => BOOLEAN: true|false|null
        'ann@corp.com' LIKE '%@corp.com' AND 'ann@corp-com' NOT LIKE '%@corp.com' => BOOLEAN: true
        'ann@corp.com.au' LIKE '%@corp.com' OR 'xab' LIKE 'a%' OR 'axb' LIKE 'a\_%' => BOOLEAN: false
        'a_b' LIKE 'a\_%' AND '5%' LIKE '_!%' ESCAPE '!' AND 'a\b' LIKE '_\_' ESCAPE '' => BOOLEAN: true
        'a <b> #&-~ (c)' LIKE '% <b> #&-~ (_)' AND 'a_1' LIKE '^a_\d' => BOOLEAN: true
        REPLACE('ab', '', 'x') => STRING: ab
        REGEXP_EXTRACT(s, '(.)(\d)', 1) => STRING: b|null|null
        TRIM(LEADING 'x' FROM 'xxax') || RTRIM('a  ') || BTRIM('-b-', '-') => STRING: axab
        LPAD(n, 4, 'ab') || RPAD('abc', 2, '-') => STRING: aba7ab|ab-7ab|null
        LEFT('abc', 2) || RIGHT('abc', 5) || REPLACE('aba', 'a', 'c') || TRUNCATE('xyz', 1) => STRING: ababccbcx
        CONCAT_WS('-', n, NULL, 'z') => STRING: 7-z|-7-z|z
        POSITION('e' IN s) + INSTR('ab', 'b') => INT: 2|8|null
        STARTSWITH(s, 'st') AND ENDSWITH(s, '😀') => BOOLEAN: false|true|null
        TO_BASE64('abc') => STRING: YWJj
        MD5(raw) => STRING: 900150983cd24fb0d6963f7d28e17f72|d41d8cd98f00b204e9800998ecf8427e|null
        SHA256('abc') => STRING: ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad
        HASH('The quick brown fox jumps over the lazy dog') LIKE '^f7bc83f430538424b13298e6aa6fb143' => BOOLEAN: true
        UUID('abc') => STRING: 90015098-3cd2-3fb0-9696-3f7d28e17f72
        UUID() = UUID() => BOOLEAN: false
    ",
    );
}

#[test]
fn times_follow_patterns_and_zones() {
    check("
        NOW() => TIMESTAMP(3) WITH LOCAL TIME ZONE: 2024-03-10T01:02:03.456Z
        LOCALTIMESTAMP => TIMESTAMP(3): 2024-03-10T02:02:03.456
        CURRENT_DATE || ' ' || CURRENT_TIME || ' ' || UNIX_TIMESTAMP() => STRING: 2024-03-10 02:02:03.456 1710032523
        DATE_FORMAT(wall, 'yyMMdd''T''h a SSSSSS') => STRING: 240330T11 PM 123456|691231T12 AM 000000|null
        DATE_FORMAT(at, 'EEE d MMMM HH:mm XXX z') => STRING: Mon 1 July 00:30 +02:00 CEST|Sat 1 January 00:59 +01:00 CET|null
        DATE_FORMAT(day, 'YYYY-ww D') => STRING: 2024-05 31|1970-01 365|null
        DATE_FORMAT(1700000000123, 'HH:mm:ss.SSS', 3) => STRING: 22:13:20.123
        DATE_FORMAT_TZ(at, 'HH:mm SS Z', 'GMT+05:30') => STRING: 04:00 00 +0530|05:29 99 +0530|null
        FROM_UNIXTIME(n) => STRING: 1970-01-01 01:00:07|1970-01-01 00:59:53|null
        TRY_TO_DATE('20230231', 'yyyyMMdd') => DATE: null
        COALESCE(TRY_TO_DATE('2023-1-2'), TRY_TO_DATE('2023-13-01'), TRY_TO_DATE('2023-01-02 x')) => DATE: null
        TO_DATE('2 Mar 2021', 'd MMM yyyy[ HH]') => DATE: 2021-03-02
        TRY_TO_TIMESTAMP('2023-2-30 1:00:00') => TIMESTAMP(3): null
        TO_TIMESTAMP('2023-2-3 1:00:00.5', 'yyyy-MM-dd HH:mm:ss.SSS') => TIMESTAMP(3): 2023-02-03T01:00:00.500
        TO_TIMESTAMP_LTZ('2020-01-01 08+02:00', 'yyyy-MM-dd HHXXX') || '' => STRING: 2020-01-01T06:00
        TO_TIMESTAMP('2023-01-01 1 pm -0100', 'yyyy-MM-dd h a Z') => TIMESTAMP(3): 2023-01-01T15:00:00
        TO_TIMESTAMP_LTZ(n, 0) || '' => STRING: 1970-01-01T00:00:07|1969-12-31T23:59:53|null
        TO_TIMESTAMP_LTZ('2020-01-01 08', 'yyyy-MM-dd HH', 'UTC+8') || '' => STRING: 2020-01-01T00:00
        UNIX_TIMESTAMP('1970-01-01 01:00:09') => BIGINT: 9
        DATE_ADD(day, 30) => STRING: 2024-03-01|1970-01-30|null
        TIMESTAMPADD(HOUR, 3, wall) => TIMESTAMP(6): 2024-03-31T02:30:00.123456|1969-12-31T03:00:00|null
        TIMESTAMPADD(month, -1, wall) => TIMESTAMP(6): 2024-02-29T23:30:00.123456|1969-11-30T00:00:00|null
        TIMESTAMPDIFF(MONTH, day, wall) => INT: 1|0|null
        TIMESTAMPDIFF(YEAR, day, DATE '2023-02-01') => INT: 0|53|null
        TIMESTAMPDIFF(DAY, DATE '2024-03-31', DATE '2024-04-01') => INT: 1
        TIMESTAMPDIFF(HOUR, TO_TIMESTAMP_LTZ(1729989000, 0), IF(yes, '2024-10-27T00:30Z', '2024-10-27T01:30Z')) => INT: 0|1|1
        TIMESTAMP_DIFF('HOUR', wall, '2024-03-31 04:00:00') => INT: 4|475540|null
        YEAR(at) * 100 + MONTH(at) => INT: 202407|200001|null
        EXTRACT(DAY FROM day) + HOUR(wall) => INT: 54|31|null
        MINUTE(61000000000, 9) + SECOND(-1) => INT: 60
    ");
}

#[test]
fn indexes_of_arrays_rows_and_json_start_at_one() {
    check(
        r#"
        list[zero] => INT: 6|null|null
        tags['a'][1] + CARDINALITY(list) => INT: 3|null|null
        pair[1] || pair['v'] => STRING: x1|null|null
        PARSE_JSON('{"b": [1.50, "\u0041"], "a": null}') => STRING: {"a":null,"b":[1.50,"A"]}
        PARSE_JSON('{"a":1,"a":[2,"x"]}', TRUE)['a'][2] => STRING: "x"
        TRY_PARSE_JSON('[{"a":1,"a":2}]') => STRING: null
        s['a'] => STRING: null
    "#,
    );
}

#[test]
fn similar_to_follows_calcite() {
    check(
        r"
        s SIMILAR TO ' (Ab|x)[0-9]_' => BOOLEAN: true|false|null
        s NOT SIMILAR TO 'Ab%' AND s SIMILAR TO '%(1|ß)%' => BOOLEAN: true|true|null
        'a_1' SIMILAR TO '[[:ALPHA:]!_]{2}[^[:lower:]]' ESCAPE '!' => BOOLEAN: true
        'ab' SIMILAR TO 'a.' AND 'a$\' SIMILAR TO 'a$\' AND 'a%' SIMILAR TO 'a$%' ESCAPE '$' => BOOLEAN: true
        'ab' SIMILAR TO 'a|b' OR 'é' SIMILAR TO '[[:alpha:]]' => BOOLEAN: false
        FROM_BASE64('Cg==') SIMILAR TO '%' AND FROM_BASE64('DQ==') NOT SIMILAR TO '_' => BOOLEAN: true
        ' Ab1 ' SIMILAR TO s => BOOLEAN: true|false|null
        'a' SIMILAR TO 'a' ESCAPE NULL => BOOLEAN: null
        '%' LIKE '!%' ESCAPE CASE WHEN yes THEN '!' WHEN NOT yes THEN '?' END => BOOLEAN: true|false|null
    ",
    );
}

#[test]
fn regular_expressions_find_what_java_finds() {
    check(
        r#"
        REGEXP_EXTRACT_ALL('1-2, 3-4', '(\d)-(\d)') => ARRAY<STRING>: ["1","3"]
        REGEXP_EXTRACT_ALL('ab', '(a)|b', 1) => ARRAY<STRING>: ["a",null]
        REGEXP_EXTRACT_ALL('abé', 'b*', 0) => ARRAY<STRING>: ["","b","",""]
        REGEXP_EXTRACT_ALL('ab', '(x)') => ARRAY<STRING>: []
        REGEXP_EXTRACT_ALL('ab', 'a') => ARRAY<STRING>: null
        REGEXP_EXTRACT('ab', '(a)', -1) => STRING: null
        REGEXP_COUNT(s, '[a-z]') => INT: 1|5|null
        REGEXP_COUNT('aaa', '^a') * 100 + REGEXP_COUNT('aaa', 'a*') * 10 + REGEXP_COUNT('', '') => INT: 121
        REGEXP_INSTR(s, 'e|x') => INT: 0|6|null
        REGEXP_SUBSTR(s, '[A-Z]\w+') => STRING: Ab1|null|null
    "#,
    );
}

#[test]
fn newer_string_functions_have_flinks_edges() {
    check(
        r"
        OVERLAY(s PLACING 'xy' FROM 5) => STRING:  Ab1xy|straxy😀|null
        OVERLAY('abcd' PLACING 'x' FROM 2 FOR 2) || OVERLAY('abcd' PLACING 'x' FROM 2 FOR 0) => STRING: axdax
        OVERLAY('ab' PLACING 'x' FROM 0) || OVERLAY('ab' PLACING 'x' FROM 3) => STRING: abab
        OVERLAY(raw PLACING FROM_BASE64_BINARY('eA') FROM 2) => BYTES: YXhj||null
        POSITION('a' IN 'äaba' FROM 3) * 10 + LOCATE('a', 'aba', -5) => INT: 41
        LOCATE('', 'ab', 9) * 10 + LOCATE('a', 'ab', 9) => INT: 10
        POSITION(FROM_BASE64_BINARY('Yw==') IN raw) => INT: 3|0|null
        STARTSWITH(raw, FROM_BASE64_BINARY('YQ')) => BOOLEAN: true|false|null
        REPEAT('ab', n / 3) => STRING: abab||null
        FROM_BASE64('w6k=') || FROM_BASE64('w6l') || FROM_BASE64('/w==') => STRING: éé�
        TRY_CAST(' +7 ' AS INT) + TRY_CAST('1.5' AS INT) => INT: 8
    ",
    );
}

#[test]
fn intervals_keep_the_type_of_the_time() {
    check(
        "
        day + INTERVAL '1' MONTH => DATE: 2024-02-29|1970-01-31|null
        day - INTERVAL '47' HOUR => DATE: 2024-01-30|1969-12-30|null
        INTERVAL '1-2' YEAR TO MONTH + day => DATE: 2025-03-31|1971-02-28|null
        wall + INTERVAL '1 02:03:04.5' DAY TO SECOND => TIMESTAMP(6): 2024-04-01T01:33:04.623456|1970-01-01T02:03:04.500|null
        wall - INTERVAL -'1' DAY + INTERVAL '-0:30' HOUR TO MINUTE => TIMESTAMP(6): 2024-03-31T23:00:00.123456|1969-12-31T23:30:00|null
        at + INTERVAL '1' MONTH => TIMESTAMP(3) WITH LOCAL TIME ZONE: 2024-07-30T22:30:00Z|2000-01-31T23:59:59.999Z|null
        HOUR(LOCALTIME - INTERVAL '3' HOUR + INTERVAL '1' YEAR) => INT: 23
        EXTRACT(DOY FROM day) * 10 + EXTRACT(DOW FROM day) => INT: 314|3654|null
        TO_DATE(at) => DATE: 2024-06-30|1999-12-31|null
        TO_DATE(wall) => DATE: 2024-03-30|1969-12-31|null
    ",
    );
}

#[test]
fn arrays_maps_and_rows_are_built_and_searched() {
    check(
        r#"
        ARRAY[n, big, NULL] => ARRAY<BIGINT>: [7,9007199254740993,null]|[-7,-1,null]|[null,null,null]
        ARRAY[list, ARRAY[big]][1] => ARRAY<BIGINT>: [5,6]|[]|null
        MAP['a', 1, 'b', 2, 'a', n] => MAP<STRING, INT>: {"a":7,"b":2}|{"a":-7,"b":2}|{"a":null,"b":2}
        MAP['k', MAP[1, s]]['k'][1] => STRING:  Ab1 |straße😀|null
        ROW(n, yes)['f1'] => BOOLEAN: true|false|null
        ARRAY_CONTAINS(list, 6.0) => BOOLEAN: true|false|null
        ARRAY_CONTAINS(ARRAY[n], NULL) => BOOLEAN: false|false|true
        ARRAY_POSITION(list, CAST(6 AS BIGINT)) => INT: 2|0|null
        ARRAY_POSITION(ARRAY[n], NULL) => INT: null
        ARRAY_POSITION(ARRAY[DATE '2000-01-01', day], '2024-01-31') => INT: 2|0|0
        ELEMENT(IF(yes, ARRAY[n], list)) => INT: 7|null|null
    "#,
    );
}
