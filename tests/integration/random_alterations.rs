//! Adds columns with random defaults, and changes their types at random. The values that inlet derives from each
//! statement must equal the server's.

use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use crate::support::{Database, Lake, causes_recopy, seed};

const TABLES: usize = 20;

/// Types that a column plausibly moves between, and values for them.
type Family<'a> = (&'a [&'a str], &'a [&'a str]);

const NUMBERS: &[&str] =
    &["0", "1", "-1", "'7'", "127", "1.5", "-0.25", "'1.50'", "40000", "007", "1e2", "TRUE", "NULL"];
const TEXTS: &[&str] = &["''", "'a'", "'a '", "' '", "'é'", "'ab  '", "'it''s'", "'📦'", "'b'", "'a,b'", "2", "NULL"];
const TIMES: &[&str] =
    &["'2020-02-29'", "'2020-02-29 01:02:03'", "'2020-02-29 01:02:03.678'", "'2020-02-20 00:00:00.000'", "NULL"];
const MYSQL: &[Family] = &[
    (
        &[
            "TINYINT",
            "BOOL",
            "SMALLINT UNSIGNED",
            "MEDIUMINT",
            "INT",
            "INT(4) ZEROFILL",
            "BIGINT",
            "BIGINT UNSIGNED",
            "YEAR",
        ],
        NUMBERS,
    ),
    (
        &["DECIMAL", "DECIMAL(7,2)", "DECIMAL(8,1)", "DECIMAL(20,2) UNSIGNED", "DECIMAL(20,4)", "DECIMAL(50,2)", "INT"],
        NUMBERS,
    ),
    (&["FLOAT", "FLOAT(7,1)", "FLOAT(30)", "DOUBLE", "DOUBLE PRECISION UNSIGNED", "DOUBLE(9,1)"], NUMBERS),
    (
        &["BIT", "BIT(9)", "BINARY(3)", "BINARY(5)", "VARBINARY(3)", "VARBINARY(9)", "BLOB"],
        &["1", "b'101'", "x'0A00'", "0x1", "'a'", "''"],
    ),
    (
        &[
            "CHAR",
            "CHAR(4)",
            "VARCHAR(2)",
            "VARCHAR(5)",
            "VARCHAR(5) CHARSET latin1",
            "VARCHAR(9) CHARSET utf8mb3",
            "TINYTEXT",
            "TEXT",
        ],
        TEXTS,
    ),
    (
        &[
            "ENUM('a','b')",
            "ENUM('a','b','é')",
            "ENUM('b','a')",
            "ENUM('A','b ')",
            "SET('a','b')",
            "SET('a','b','')",
            "SET('b','a')",
        ],
        TEXTS,
    ),
    (&["DATE", "DATETIME", "DATETIME(2)", "DATETIME(6)", "TIMESTAMP", "TIMESTAMP(3)", "TIME"], TIMES),
];
const POSTGRES: &[Family] = &[
    (&["INT", "BIGINT", "NUMERIC(7,2)", "NUMERIC(9,2)", "NUMERIC(9,3)", "NUMERIC", "FLOAT4", "FLOAT8", "OID"], NUMBERS),
    (&["CHAR(4)", "BPCHAR", "VARCHAR(5)", "VARCHAR(9)", "VARCHAR", "TEXT", "BYTEA", "NAME"], TEXTS),
    (&["DATE", "TIMESTAMP(0)", "TIMESTAMP(2)", "TIMESTAMP", "TIMESTAMPTZ"], TIMES),
    (&["CIDR", "INET", "TEXT"], &["'10.1.2.3'", "'10.0.0.0/8'"]),
    (&["TEXT[]", "VARCHAR(5)[]", "INT[]", "JSON", "JSONB"], &["'{}'", "'{1,NULL}'", r#"'{"a b"}'"#, r#"'{"a":  1}'"#]),
];

fn end_equal(database: Database) {
    let (lake, mut random) = (Lake::new(), StdRng::seed_from_u64(seed()));
    let (families, modes, retype) = match database.is_postgres() {
        true => (POSTGRES, ["SET timezone = 'UTC';", "SET timezone = 'Asia/Tokyo';"], "ALTER c TYPE"),
        false => (MYSQL, ["SET sql_mode = '';", "SET sql_mode = DEFAULT;"], "MODIFY c"),
    };
    let (mut create, mut add, mut modify) = (String::new(), String::new(), String::new());
    for n in 0..TABLES {
        let (types, values) = families.choose(&mut random).unwrap();
        let mut pick = |list: &[&'static str]| *list.choose(&mut random).unwrap();
        create += &format!("CREATE TABLE t{n} (id INT PRIMARY KEY); INSERT INTO t{n} VALUES (0);");
        // Try several definitions of the column. The first one that the server accepts takes effect.
        for _ in 0..4 {
            let default = pick(&["", "DEFAULT #", "DEFAULT #"]).replace('#', pick(values));
            add += &format!(
                "{}\nALTER TABLE t{n} ADD c {} {} {default};\n",
                pick(&modes),
                pick(types),
                pick(&["", "NULL", "NOT NULL"])
            );
        }
        for (id, value) in (1..).zip(*values) {
            add += &format!("INSERT INTO t{n} VALUES ({id}, {value});\n");
        }
        let nulls = if database.is_postgres() { "" } else { pick(&["", "NULL", "NOT NULL"]) };
        modify += &format!("{}\nALTER TABLE t{n} {retype} {} {nulls};\n", pick(&modes), pick(types));
    }
    database.execute(&create);
    lake.sync(&database.url(), &[]);
    for sql in [add, modify] {
        println!("{sql}");
        database.execute_ignoring_errors(&sql);
        causes_recopy(&lake, &database, "");
    }
}

#[test]
fn mysql() {
    end_equal(Database::mysql());
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn postgres() {
    end_equal(Database::postgres());
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn more_seeds_on_mysql() {
    (0..10).for_each(|_| end_equal(Database::mysql()));
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn more_seeds_on_mariadb_and_postgres() {
    (0..5)
        .for_each(|_| [Database::mariadb(), Database::mariadb(), Database::postgres()].into_iter().for_each(end_equal));
}
