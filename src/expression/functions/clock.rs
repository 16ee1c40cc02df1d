//! The functions that return the current date or time, which is the time at which a batch is computed.

use super::time_conversion::{MICROS_PER_DAY, or_out_of_range, to_date, to_wall_clock};
use super::{Function, function};
use crate::changelog::{DataType, Datum, DeclaredSize, constant_array};
use crate::error::Result;
use crate::expression::call::Call;
use crate::expression::term::{Term, Values};

pub const FUNCTIONS: &[Function] = &[
    function("NOW", 0..=0, now),
    function("CURRENT_TIMESTAMP", 0..=0, now),
    function("LOCALTIMESTAMP", 0..=0, |call| Ok(to_wall_clock(now(call)?, call))),
    function("CURRENT_DATE", 0..=0, |call| Ok(to_date(now(call)?, call))),
    function("LOCALTIME", 0..=0, time_of_day),
    function("CURRENT_TIME", 0..=0, time_of_day),
];

pub fn now(call: &mut Call) -> Result<Term> {
    call.dependencies.clock_or_random = true;
    Ok(Term::volatile(DataType::TimestampTz, |now_millis, _| {
        let micros = or_out_of_range(now_millis.checked_mul(1000))?;
        constant_array(&Datum::Integer(micros), &DataType::TimestampTz, 1).map(Values::scalar)
    }))
}

fn time_of_day(call: &mut Call) -> Result<Term> {
    let wall = to_wall_clock(now(call)?, call);
    let time = Term::by_row(vec![wall], DataType::Time, |row| {
        Ok(Datum::Integer(row.integer(0).rem_euclid(MICROS_PER_DAY) / 1000))
    });
    Ok(time.with_size(Some(DeclaredSize::Digits(0))))
}
