//! Values of every mapped type read the same from the copy, from the log and from the server itself.

use crate::support::{Database, Event, Lake, Reader, assert_mirrors, causes_recopy, seed};

/// A source type, its lake type, and SQL for a value in which each `?` is a fresh random number from 0 to 1.
pub type Sample<'a> = (&'a str, &'a str, &'a str);

pub const POSTGRES: &[Sample] = &[
    ("bool", "BOOLEAN", "? < 0.5"),
    ("int2", "SMALLINT", "? * 65535 - 32768"),
    ("int8", "BIGINT", "(? - 0.5) * 1.8e19"),
    ("positive", "INT", "? * 1e9 + 1"),
    ("float4", "FLOAT", "(? - 0.5) * 10 ^ (? * 60 - 30)"),
    ("float8", "DOUBLE", "(? - 0.5) * 10 ^ (? * 600 - 300)"),
    ("numeric(1,0)", "DECIMAL(1, 0)", "? * 18 - 9"),
    ("numeric(9,3)", "DECIMAL(9, 3)", "(? - 0.5) * 10 ^ (? * 9 - 3)"),
    ("numeric(38,19)", "DECIMAL(38, 19)", "((? - 0.5) * 1e19)::numeric + ?::numeric / 1e4"),
    ("numeric(5,-2)", "DECIMAL(7, 0)", "(? - 0.5) * 1e7"),
    ("numeric(3,5)", "DECIMAL(5, 5)", "? * 0.009"),
    ("numeric", "STRING", "(? + 1)::numeric * 1e40 / 7"),
    ("numeric", "DECIMAL(38, 7)", "round((? - 0.5)::numeric * 1e20 / 7e10, 7)"),
    ("numeric[]", "ARRAY DECIMAL(38, 3)", "ARRAY[round(?::numeric, 3), NULL]"),
    ("text", "STRING", r#"repeat(chr((? * 55000)::int + 1) || '"\,', (? * 30)::int)"#),
    ("char(6)", "STRING", "left(?::text, 3)"),
    ("bytea", "BYTES", "substr(decode(md5(?::text), 'hex'), 1, (? * 16)::int)"),
    ("date", "DATE", "'2000-01-01'::date + (? * 3e6 - 7e5)::int"),
    ("timestamp", "TIMESTAMP(6)", "'2000-01-01'::timestamp + (? * 3e6 - 7e5) * '1 day'::interval"),
    ("timestamptz(3)", "TIMESTAMP(6) WITH LOCAL TIME ZONE", "to_timestamp((? - 0.5) * 1e10)"),
    ("time", "STRING", "'00:00'::time + ? * '1 day'::interval"),
    ("interval", "STRING", "(? - 0.5) * '5 years 3 days'::interval"),
    ("uuid", "STRING", "md5(?::text)::uuid"),
    ("jsonb", "STRING", "jsonb_build_object('a', ?, 'é', ARRAY[?])"),
    ("inet", "STRING", "'10.0.0.0'::inet + (? * 1e6)::int"),
    ("int4range", "STRING", "int4range(0, (? * 3)::int)"),
    ("pair", "STRING", "ROW(nullif((? * 2)::int, 1), NULL)::pair"),
    ("int[]", "ARRAY INT", "(ARRAY[-1, NULL, (? * 9)::int])[1:(? * 3)::int]"),
    ("text[]", "ARRAY STRING", r#"ARRAY[chr((? * 126)::int + 1), 'NULL', NULL, '', '{\"}']"#),
    ("numeric(6,2)[]", "ARRAY DECIMAL(6, 2)", "ARRAY[? * 99, NULL]"),
    ("timestamp[]", "ARRAY TIMESTAMP(6)", "ARRAY[to_timestamp(? * 1e9)::timestamp, 'infinity']"),
    ("uuid[]", "ARRAY STRING", "ARRAY[md5(?::text)::uuid, NULL]"),
    ("bytea[]", "ARRAY BYTES", "ARRAY[decode(md5(?::text), 'hex'), '']"),
    ("bool[]", "ARRAY BOOLEAN", "ARRAY[? < 0.5, NULL]"),
    ("float8[]", "ARRAY DOUBLE", "ARRAY[? / 3, 'NaN', '-Infinity']"),
    ("positive[]", "ARRAY INT", "ARRAY[(? * 9 + 1)::int]"),
    ("pair[]", "ARRAY STRING", r#"ARRAY[ROW((? * 9)::int, 'a "b", (c)')::pair]"#),
    ("mood[]", "ARRAY STRING", "(enum_range(NULL::mood))[1:(? * 2)::int]"),
    ("box[]", "STRING", "ARRAY[box(point(?, ?)), box(point(0, 0))]"),
    ("mood", "STRING", "(enum_range(NULL::mood))[1 + ?::int]"),
    ("json", "STRING", r#"format('{"a":  %s, "a": 1}', ?)::json"#),
    ("jsonpath", "STRING", "format('$.a[%s]', (? * 9)::int)::jsonpath"),
    ("timetz", "STRING", "'00:00+05:30'::timetz + ? * '1 day'::interval"),
    ("tstzrange", "STRING", "tstzrange(to_timestamp(? * 1e9), 'infinity')"),
    ("nummultirange", "STRING", "nummultirange(numrange(0, ?::numeric), numrange(2, NULL))"),
    ("money", "STRING", "(? * 1e6 - 5e5)::numeric"),
    ("oid", "STRING", "(? * 4e9)::int8"),
    ("\"char\"", "STRING", "chr(65 + (? * 20)::int)::\"char\""),
    ("name", "STRING", "md5(?::text)"),
    ("bit(12)", "STRING", "(? * 4000)::int::bit(12)"),
    ("varbit", "STRING", "(? * 4000)::int::bit(9)"),
    ("cidr", "STRING", "set_masklen('10.1.2.3'::cidr, (? * 32)::int)"),
    ("macaddr8", "STRING", "left(md5(?::text), 16)::macaddr8"),
    ("polygon", "STRING", "polygon(3, circle(point(?, ?), 1 + ?))"),
    ("tsvector", "STRING", "to_tsvector('simple', 'a b ' || ?)"),
    ("pg_lsn", "STRING", "'0/0'::pg_lsn + (? * 1e12)::int8"),
    ("citext", "STRING", "'Ab' || ?"),
    ("hstore", "STRING", r#"hstore(ARRAY['a', ?::text, 'b"', NULL])"#),
    ("ltree", "STRING", "('a.b' || (? * 99)::int)::ltree"),
    ("int[][]", "STRING", "ARRAY[[1, (? * 9)::int], [3, 4]]"),
];

const MYSQL: &[Sample] = &[
    ("TINYINT(1)", "TINYINT", "? * 255 - 128"),
    ("TINYINT UNSIGNED", "SMALLINT", "? * 255"),
    ("MEDIUMINT", "INT", "? * 16777215 - 8388608"),
    ("INT UNSIGNED", "BIGINT", "? * 4294967295"),
    ("BIGINT", "BIGINT", "(? - 0.5) * 1.8e19"),
    ("BIGINT UNSIGNED", "DECIMAL(20, 0)", "? * 1.8e19"),
    ("FLOAT", "FLOAT", "(? - 0.5) * POW(10, ? * 60 - 30)"),
    ("DOUBLE", "DOUBLE", "(? - 0.5) * POW(10, ? * 600 - 300)"),
    ("DECIMAL(4,4)", "DECIMAL(4, 4)", "? - 0.5"),
    ("DECIMAL(18,9)", "DECIMAL(18, 9)", "(? - 0.5) * POW(10, ? * 18 - 9)"),
    ("DECIMAL(38,11)", "DECIMAL(38, 11)", "(? - 0.5) * POW(10, ? * 27)"),
    (
        "DECIMAL(65,30)",
        "STRING",
        "CAST((? - 0.5) * POW(10, ? * 24 + 11) AS DECIMAL(65,30)) + CAST(? * 1e-20 AS DECIMAL(31,30))",
    ),
    ("DECIMAL(65,30)", "DECIMAL(38, 4)", "ROUND(CAST((? - 0.5) * 1e9 AS DECIMAL(20,8)), 4)"),
    ("BIT(1)", "BOOLEAN", "? < 0.5"),
    ("BIT(11)", "BYTES", "CAST(? * 2047 AS UNSIGNED)"),
    ("CHAR(100)", "STRING", "REPEAT('📦 ', ? * 50)"),
    ("VARCHAR(20) CHARSET latin1", "STRING", "CONVERT(CHAR(? * 255, 33) USING latin1)"),
    ("TINYTEXT CHARSET sjis", "STRING", "CONCAT('ｱ~', CONVERT(CHAR(0x829F + ? * 80) USING sjis))"),
    ("CHAR(9) CHARSET utf16", "STRING", "CONCAT('📦', ROUND(? * 99))"),
    ("BINARY(5)", "BYTES", "CHAR(? * 2, ? * 2, ? * 2)"),
    ("MEDIUMBLOB", "BYTES", "REPEAT(CHAR(? * 255), ? * 300)"),
    (r"ENUM('a''b', 'c\\d', 'é,(')", "STRING", "1 + FLOOR(? * 3)"),
    ("SET('a','b','c','d','e','f','g','h','i')", "STRING", "FLOOR(? * 512)"),
    ("YEAR", "INT", "IF(? < 0.2, 0, 1901 + ? * 254)"),
    ("DATE", "DATE", "IF(? < 0.1, '0000-00-00', FROM_DAYS(400 + ? * 3650000))"),
    ("DATETIME", "TIMESTAMP(6)", "'1000-01-01' + INTERVAL ? * 2e11 SECOND"),
    ("DATETIME(3)", "TIMESTAMP(6)", "'1960-01-01' + INTERVAL ? * 1e15 MICROSECOND"),
    ("TIMESTAMP(1) NULL", "TIMESTAMP(6) WITH LOCAL TIME ZONE", "FROM_UNIXTIME(? * 2e9)"),
    ("TIME", "STRING", "SEC_TO_TIME((? - 0.5) * 6e6)"),
    ("TIME(2)", "STRING", "SEC_TO_TIME((? - 0.5) * 4)"),
    ("TIME(4)", "STRING", "SEC_TO_TIME((? - 0.5) * 6e6)"),
    ("TIME(6)", "STRING", "SEC_TO_TIME((? - 0.5) * 4)"),
    ("SMALLINT(5) ZEROFILL", "INT", "? * 65535"),
    ("BIT(64)", "BYTES", "CAST(? * 9e18 AS UNSIGNED) * 2"),
    ("ENUM('📦', 'why?', 'é')", "STRING", "1 + FLOOR(? * 3)"),
    ("SET('a', '📦 b', '?c')", "STRING", "FLOOR(? * 8)"),
    ("POINT", "STRING", "POINT((-1 - ?) * POW(10, ROUND(? * 20 - 3)), ROUND(? * 9))"),
    ("GEOMETRY", "STRING", "ST_GeomFromText(CONCAT('LINESTRING(1 2,', ?, ' 4)'), 4326)"),
    (
        "MULTIPOLYGON",
        "STRING",
        "ST_GeomFromText('MULTIPOLYGON(((0 0,9 0,9 9,0 0),(5 1,8 1,8 4,5 1)),((0 1,1 2,0 2,0 1)))')",
    ),
    (
        "GEOMETRYCOLLECTION",
        "STRING",
        "ST_GeomFromText(IF(? < 0.5, 'GEOMETRYCOLLECTION EMPTY', 'GEOMETRYCOLLECTION(POINT(1 2),MULTILINESTRING((0 0,1 1)))'))",
    ),
];

const MARIADB_ONLY: &[Sample] = &[
    ("JSON", "STRING", "JSON_ARRAY(?, 'é')"),
    ("UUID", "STRING", "CONCAT(LEFT(MD5(?), 12), ELT(1 + ? * 2, '1', '4', '7'), '000a', LEFT(MD5(?), 13), '00')"),
    ("INET4", "STRING", "INET_NTOA(FLOOR(? * 1.6e7) * 256)"),
    (
        "INET6",
        "STRING",
        "UNHEX(REPLACE(REPLACE(REPLACE(LPAD(CONV(FLOOR(POW(?, 3) * 256), 10, 2), 8, '0'), '0', 'z'), '1', IF(? < 0.5, 'ffff', '0a02')), 'z', '0000'))",
    ),
    ("TEXT COMPRESSED", "STRING", "REPEAT('é', ? * 300)"),
    ("VARBINARY(300) COMPRESSED", "BYTES", "REPEAT('x', ? * 300)"),
];

const MYSQL_ONLY: &[Sample] = &[
    ("MULTIPOINT", "STRING", "MULTIPOINT(POINT(?, 1), POINT(2, 3))"),
    (
        "JSON",
        "STRING",
        "JSON_ARRAY((? - 0.5) * POW(10, ROUND(? * 44 - 22)), POW(10, ROUND(? * 40 - 20)), ROUND(? * 99), 0e0, 1e300)",
    ),
    (
        "JSON",
        "STRING",
        "JSON_OBJECT('é', CONVERT(CHAR(? * 127) USING utf8mb4), 'long', REPEAT('x', IF(? < 0.03, 70000, 200)), 'n', \
         JSON_ARRAY(TRUE, NULL, -5, 70000, -70000, 18446744073709551615, CAST(? - 0.5 AS DECIMAL(9,4)), JSON_OBJECT()), \
         't', JSON_ARRAY(DATE '2024-02-29', TIME '-01:02:03.4', TIMESTAMP '2024-02-29 01:02:03', CAST('raw' AS BINARY)))",
    ),
];

/// Creates the table. Returns a function that inserts 300 rows, starting at a given id.
pub fn sample_table(database: &Database, table: &str, samples: &[Sample]) -> impl Fn(u64) {
    let seed = seed() % 1_000_000;
    let columns = samples.iter().enumerate().map(|(index, (kind, ..))| format!(", c{index} {kind}"));
    database.execute(&format!("CREATE TABLE {table} (id INT PRIMARY KEY{});", String::from_iter(columns)));
    move |first: u64| {
        let values =
            String::from_iter(samples.iter().map(|(.., value)| format!(", CASE WHEN ? > 0.05 THEN {value} END")));
        let numbers =
            format!("WITH RECURSIVE s (i) AS (SELECT {first} UNION ALL SELECT i + 1 FROM s WHERE i < {first} + 299)");
        let (start, random) = match database.is_postgres() {
            true => (format!("SELECT setseed({seed} / 1e6 - {first} / 1e6)"), "random()"),
            false => (format!("SET sql_mode = '', rand_seed1 = {seed}, rand_seed2 = {first}000"), "RAND()"),
        };
        database.execute(&format!(
            "{start}; INSERT INTO {table} {numbers} SELECT i{} FROM s;",
            values.replace('?', random)
        ));
    }
}

fn same_from_copy_and_log(database: Database, samples: &[Sample]) {
    let (lake, insert) = (Lake::new(), sample_table(&database, "t", samples));
    insert(1);
    lake.sync(&database.url(), &[]);
    insert(1001);
    assert!(!lake.sync(&database.url(), &[]).copied_any());

    let lake_types = lake.columns(&format!("{}.t", database.lake_name())).into_iter().skip(1).map(|(_, kind)| kind);
    assert_eq!(Vec::from_iter(lake_types), Vec::from_iter(samples.iter().map(|(_, kind, _)| *kind)));
    assert_mirrors(&lake, &database, &Reader::ALL);
}

pub fn postgres_with_own_types() -> Database {
    let database = Database::postgres();
    database.execute("CREATE DOMAIN positive AS INT CHECK (VALUE > 0); CREATE TYPE pair AS (a INT, b TEXT);
         CREATE TYPE mood AS ENUM ('so, so', 'NULL'); CREATE EXTENSION citext; CREATE EXTENSION hstore; CREATE EXTENSION ltree;");
    database
}

#[test]
fn postgres_values() {
    same_from_copy_and_log(postgres_with_own_types(), POSTGRES);
}

/// pypaimon is left out: Python has no dates outside the years 1 to 9999.
#[test]
fn postgres_times_far_from_today() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute(
        "CREATE TABLE t (id INT PRIMARY KEY, day DATE, at TIMESTAMPTZ);
         INSERT INTO t VALUES (1, '0044-03-15 BC', '4713-01-01 12:00:00.5 BC'), (2, '5874897-12-31', '20000-01-01');",
    );
    lake.sync(&database.url(), &[]);
    database.execute("INSERT INTO t SELECT id + 2, day, at FROM t;");
    lake.sync(&database.url(), &[]);
    assert_mirrors(&lake, &database, &[Reader::Inlet, Reader::Rust, Reader::Java]);
}

#[test]
fn mysql_values() {
    same_from_copy_and_log(Database::mysql_with_gtids(), &[MYSQL, MYSQL_ONLY].concat());
}

#[test]
fn mariadb_values() {
    same_from_copy_and_log(Database::mariadb(), &[MYSQL, MARIADB_ONLY].concat());
}

/// There is a column for each character set. It gets a sample of Unicode characters, with `?` in place of each
/// character that its set lacks.
#[test]
fn every_character_set() {
    for database in [Database::mysql_with_gtids(), Database::mariadb()] {
        let (lake, step) = (Lake::new(), 3 + seed() % 5);
        let sets = database.execute(
            "SELECT character_set_name FROM information_schema.character_sets WHERE character_set_name <> 'binary'",
        );
        let each = |item: &str| String::from_iter(sets.lines().map(|set| item.replace('#', set)));
        let characters =
            (1..0x500).chain((0x500..0x1_0400).step_by(step as usize)).chain([0x2_0087]).filter_map(char::from_u32);
        let hex = String::from_iter(String::from_iter(characters).bytes().map(|byte| format!("{byte:02x}")));
        let insert = |id| {
            format!(
                "SET sql_mode = '', @t = _utf8mb4 X'{hex}'; INSERT INTO t VALUES ({id}{});",
                each(", CONVERT(@t USING #)")
            )
        };
        database.execute(&format!(
            "CREATE TABLE t (id INT PRIMARY KEY{}) ROW_FORMAT = DYNAMIC;",
            each(", in_# MEDIUMTEXT CHARSET #")
        ));
        causes_recopy(&lake, &database, &insert(1));
        assert!(!causes_recopy(&lake, &database, &insert(2)));
    }
}

/// A table for each type of key, copied in chunks of seven rows into several buckets, and then changed.
fn any_key_is_copied_whole(database: Database, keys: &[(&str, &str)]) {
    let mut lake = Lake::new();
    for (index, (kind, value)) in keys.iter().enumerate() {
        database.execute(&format!(
            "CREATE TABLE k{index:02} (n INT, k {kind}, part INT, PRIMARY KEY (k, part));
             INSERT INTO k{index:02} WITH RECURSIVE s (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM s WHERE i < 60) SELECT i, {value}, i FROM s;"
        ));
    }
    let run = [
        "run",
        lake.pipeline_file(&database, &["scan.incremental.snapshot.chunk.size: 7"]),
        "--once",
        "--set",
        "bucket=3",
    ];
    let log = lake.run_for_log(&run);
    assert_eq!(log.events().filter(|event| matches!(event, Event::CopyFinished { rows: 60, .. })).count(), keys.len());
    (0..keys.len()).for_each(|index| {
        drop(database.execute(&format!(
            "UPDATE k{index:02} SET n = -n WHERE n % 3 = 0; DELETE FROM k{index:02} WHERE n % 5 = 0;"
        )))
    });
    lake.run(&run).assert_success();
    assert_mirrors(&lake, &database, &Reader::ALL);
}

#[test]
fn postgres_keys() {
    any_key_is_copied_whole(
        Database::postgres(),
        &[
            ("TEXT COLLATE \"und-x-icu\"", r"(ARRAY['a', 'B', 'é', 'it''s', 'back\', ''])[i % 6 + 1]"),
            ("UUID", "md5((i % 9)::text)::uuid"),
            ("NUMERIC(30,2)", "(i % 9 - 4) * 1e20"),
            ("NUMERIC", "(i % 9) * 4.5"),
            ("TIMESTAMPTZ", "to_timestamp((i % 9 - 4) * 0.0007)"),
            ("DATE", "'1970-01-03'::date - i % 9"),
            ("BYTEA", "int4send(i % 9 - 4)"),
            ("FLOAT4", "(i % 9 - 4) / 10.0"),
            ("BOOL", "i % 2 = 0"),
            ("SMALLINT", "i % 9 - 4"),
        ],
    );
}

#[test]
fn mysql_keys() {
    any_key_is_copied_whole(
        Database::mysql_with_gtids(),
        &[
            ("VARCHAR(9)", r"ELT(i % 6 + 1, 'a', 'B', 'é', 'it''s', 'back\\', '')"),
            ("CHAR(9) CHARSET latin1", "ELT(i % 4 + 1, 'a', 'B', 'é', 'Z')"),
            ("BINARY(3)", "CHAR(i % 9 * 30)"),
            ("BIGINT UNSIGNED", "18446744073709551615 - i % 9"),
            ("DECIMAL(30,2)", "(i % 9 - 4) * 100000000000000000000.01"),
            ("DATETIME(6)", "'1970-01-01' + INTERVAL (i % 9 - 4) * 700 MICROSECOND"),
            ("TIMESTAMP(3)", "FROM_UNIXTIME(1000 + i % 9 / 7)"),
            ("TIME", "SEC_TO_TIME((i % 9 - 4) * 100000)"),
            ("ENUM('z', 'b', 'm')", "i % 3 + 1"),
            ("FLOAT", "(i % 9 - 4) / 10"),
            ("TINYINT", "i % 9 - 4"),
            ("BIT(9)", "i % 9 * 50"),
        ],
    );
}
