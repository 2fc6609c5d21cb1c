//! Converts between the codes of link rates (`ibv_rate`), multiples of 2.5 Gb/s, and Mb/s.

use std::ffi::c_int;

const FIRST_CODE: c_int = 2;
/// For each code, its multiple of 2.5 Gb/s or else -1, and its rate in Mb/s.
const RATES: [[c_int; 2]; 23] = [
    [1, 2_500],
    [4, 10_000],
    [12, 30_000],
    [2, 5_000],
    [8, 20_000],
    [16, 40_000],
    [24, 60_000],
    [32, 80_000],
    [48, 120_000],
    [-1, 14_062],
    [-1, 56_250],
    [-1, 112_500],
    [-1, 168_750],
    [-1, 25_781],
    [-1, 103_125],
    [-1, 206_250],
    [-1, 309_375],
    [11, 28_125],
    [20, 53_125],
    [160, 425_000],
    [240, 637_500],
    [320, 850_000],
    [480, 1_275_000],
];
const MULTIPLE: usize = 0;
const MBPS: usize = 1;

fn value(code: c_int, column: usize) -> c_int {
    RATES.get(code.wrapping_sub(FIRST_CODE) as usize).map_or(-1, |rate| rate[column])
}

/// The code for a value. An unknown value gives 0 (`IBV_RATE_MAX`), which stands for the port's own
/// rate.
fn code(value: c_int, column: usize) -> c_int {
    let found = RATES.iter().position(|rate| rate[column] == value && value > 0);
    found.map_or(0, |index| index as c_int + FIRST_CODE)
}

export! { "1.0"
    fn ibv_rate_to_mult(rate: c_int) -> c_int { value(rate, MULTIPLE) }
    fn mult_to_ibv_rate(multiple: c_int) -> c_int { code(multiple, MULTIPLE) }
}

export! { "1.1"
    fn ibv_rate_to_mbps(rate: c_int) -> c_int { value(rate, MBPS) }
    fn mbps_to_ibv_rate(mbps: c_int) -> c_int { code(mbps, MBPS) }
}
