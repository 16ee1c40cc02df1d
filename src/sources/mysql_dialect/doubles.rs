//! Floating-point numbers, spelled as the MySQL server prints them.

/// The shortest digits that give the number back, without an exponent if it is of everyday size.
pub fn double_text(number: f64) -> Option<String> {
    let shortest = format!("{number:e}");
    let (mantissa, exponent) = shortest.split_once('e')?;
    let (exponent, digits) =
        (exponent.parse::<i32>().ok()?, mantissa.bytes().filter(u8::is_ascii_digit).count() as i32);
    // Between two equally short spellings the server takes the even one, as Rust does only for a given precision.
    let even = |rounded: String, shortest: String| if rounded.parse() == Ok(number) { rounded } else { shortest };
    Some(match digits - 1 - exponent {
        decimals if exponent < -15 || (exponent >= 15 && decimals <= 0) => {
            even(format!("{number:.*e}", digits as usize - 1), shortest)
        }
        ..=0 => format!("{number}.0"),
        decimals => even(format!("{number:.*}", decimals as usize), number.to_string()),
    })
}
