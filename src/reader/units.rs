//! Tells whether two `units` attributes name the same unit.

use std::collections::BTreeMap;

use crate::zarr::metadata::ArrayMetadata;

/// Each symbol comes with other spellings that are common in data. Spellings match in any case, and in the plural too.
const SPELLINGS: [(&str, &[&str]); 14] = [
    ("K", &["kelvin", "degk", "deg_k", "degree_k", "degrees_k"]),
    ("degC", &["degc", "celsius", "°c", "deg_c", "degree_c", "degrees_c", "degree_celsius", "degrees_celsius"]),
    ("degrees_north", &["degree_north", "degree_n", "degrees_n"]),
    ("degrees_east", &["degree_east", "degree_e", "degrees_e"]),
    ("m", &["meter", "metre"]),
    ("km", &["kilometer", "kilometre"]),
    ("mm", &["millimeter", "millimetre"]),
    ("um", &["µm", "μm", "micrometer", "micrometre", "micron"]),
    ("s", &["sec", "second"]),
    ("h", &["hr", "hour"]),
    ("kg", &["kilogram"]),
    ("Pa", &["pascal"]),
    ("hPa", &["mb", "mbar", "millibar", "hectopascal"]),
    ("%", &["percent"]),
];

/// Returns the `units` attribute of an array, unless it is absent or blank.
pub fn stated(array: &ArrayMetadata) -> Option<&str> {
    let units = ["units", "unit"].iter().find_map(|name| array.attributes.get(*name)?.as_str());
    units.map(str::trim).filter(|units| !units.is_empty())
}

/// Returns whether the units are those of encoded times or durations, which decoding brings to one unit.
pub fn are_of_time(array: &ArrayMetadata) -> bool {
    let dtype = array.attributes.get("dtype").and_then(|dtype| dtype.as_str());
    stated(array).is_some_and(|units| units.contains(" since "))
        || dtype.is_some_and(|it| it.starts_with("timedelta64"))
}

/// Returns whether two texts are spellings of one unit, as `m/s` and `m s**-1` are. No unit is converted to another.
pub fn are_same(a: &str, b: &str) -> bool {
    a == b || factors(a).is_some_and(|a| Some(a) == factors(b))
}

/// Parses a product of units into the power of each symbol. Anything more intricate gives `None`.
fn factors(units: &str) -> Option<BTreeMap<String, i32>> {
    if units.contains(['(', ')']) {
        return None;
    }
    let units = units.replace("**", "").replace('^', "");
    let mut powers = BTreeMap::new();
    for (number, product) in units.split('/').enumerate() {
        let factors: Vec<&str> = product.split([' ', '*']).filter(|factor| !factor.is_empty()).collect();
        if number > 0 && factors.len() != 1 {
            return None;
        }
        for factor in factors.into_iter().filter(|factor| *factor != "1") {
            let (symbol, power) =
                factor.split_at(factor.trim_end_matches(|c: char| c.is_ascii_digit() || c == '-').len());
            let power: i32 =
                if power.is_empty() { 1 } else { power.parse::<i8>().ok().filter(|_| !symbol.is_empty())?.into() };
            *powers.entry(usual_spelling(symbol).to_owned()).or_default() += if number == 0 { power } else { -power };
        }
    }
    Some(powers)
}

fn usual_spelling(symbol: &str) -> &str {
    let lower = symbol.to_lowercase();
    let spells = |name: &&str| *name == lower || lower.strip_suffix('s') == Some(name);
    SPELLINGS.iter().find(|(_, names)| names.iter().any(spells)).map_or(symbol, |(usual, _)| usual)
}

#[cfg(test)]
mod tests {
    use super::are_same;

    #[test]
    fn spellings_of_one_unit_agree_and_other_units_do_not() {
        for (a, b) in [("m/s", "m s**-1"), ("kg/m^2/s", "kg m-2 s-1"), ("Kelvin", "K"), ("1/s", "s-1"), ("hours", "h")]
        {
            assert!(are_same(a, b), "{a} and {b}");
        }
        let others = [("K", "degC"), ("Pa", "hPa"), ("m", "mm"), ("mm", "Mm"), ("m s-1", "m s"), ("1", "%")];
        for (a, b) in
            others.into_iter().chain([("1e-3", "1e-6"), ("10", "100"), ("kg/(m s)", "kg m-1 s"), ("g/kg", "1")])
        {
            assert!(!are_same(a, b), "{a} and {b}");
        }
    }
}
