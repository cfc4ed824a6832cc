//! The test stream: its bytes, and how far an end got in it.

use crate::fixture::pattern;
use std::sync::LazyLock;

/// The stream repeats after this many bytes. It is prime, so no buffer's size lines up with it.
const PERIOD: usize = 524_309;
/// The largest piece that [`bytes`] gives.
pub const LARGEST: usize = PERIOD;

/// `length` bytes of the test stream, starting at `position`.
pub fn bytes(position: usize, length: usize) -> &'static [u8] {
    static TWICE: LazyLock<Vec<u8>> = LazyLock::new(|| pattern::bytes(1, PERIOD).repeat(2));
    &TWICE[position % PERIOD..][..length]
}

#[track_caller]
pub fn verify(position: usize, data: &[u8]) {
    let expected = bytes(position, data.len());
    if data != expected {
        let index = data.iter().zip(expected).position(|(a, b)| a != b).unwrap();
        panic!("the stream is corrupt at byte {}", position + index);
    }
}

/// How far one end got, and the errno that stopped it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct End {
    pub bytes: usize,
    pub error: Option<i32>,
}
