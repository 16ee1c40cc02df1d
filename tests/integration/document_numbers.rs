//! Numbers in MongoDB documents stay numeric as long as a numeric type can hold them. If their column becomes text,
//! they keep their original digits.

use bson::{Decimal128, doc};

use crate::support::{Lake, MongoDatabase};

#[test]
fn decimals_widen_as_numbers_and_keep_their_spelling_as_text() {
    let (database, lake) = (MongoDatabase::shared(), Lake::new());
    let (table, exact) = (database.table("t"), |text: &str| text.parse::<Decimal128>().unwrap());
    database.insert("t", [doc! {"_id": 1, "price": exact("999.90"), "n": 5}, doc! {"_id": 2, "price": 7, "n": 0.5}]);
    lake.sync(&database.url(), &[]);
    database.insert("t", [doc! {"_id": 3, "price": exact("1199.995")}]);
    lake.sync(&database.url(), &[]);
    assert_eq!(lake.sql(&format!("SELECT max(price), sum(price) FROM {table}")), "1199.995,2206.895");
    lake.verify(&database.url(), &[]).assert_success();

    database.insert("t", [doc! {"_id": 4, "price": exact("NaN"), "n": i64::MAX}]);
    lake.sync(&database.url(), &[]);
    assert_eq!(
        lake.sql(&format!("SELECT price, n FROM {table} ORDER BY _id")),
        "999.90,5 7,0.5 1199.995, NaN,9223372036854775807"
    );
    lake.verify(&database.url(), &[]).assert_success();
}
