//! Decides for one key whether the lake and the source agree.
//!
//! An *observation* is one occurrence of a row, with a digest of its values. Its side says where it was seen: in the
//! `Source`, in the `Lake` at the compared snapshot, or as `Written` or `Deleted` by a later commit.

use super::spill::{Observation, Side};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MismatchKind {
    Different,
    /// The source has the row, and the lake does not.
    Missing,
    /// The lake has the row, and the source does not.
    Extra,
}

pub struct Mismatch {
    /// The encoded key. In a table without a primary key, the row's digest takes its place.
    pub key: Box<[u8]>,
    pub kind: MismatchKind,
    /// How many rows differ. This is 1 unless the table has no primary key.
    pub rows: u64,
    /// The index of the key range in which the source had the row, and the row's digest in the source.
    pub source: Option<(u32, u64)>,
    /// Whether the log changed the key during the read. If so, the key must be read again to confirm the mismatch.
    pub is_undecided: bool,
}

/// The differences that a table is configured to have: extra rows if it keeps deleted ones, and missing rows if its
/// rows expire.
#[derive(Clone, Copy, Default)]
pub struct AllowedMismatches {
    pub extra: bool,
    pub missing: bool,
}

impl AllowedMismatches {
    pub fn allows(self, fault: MismatchKind) -> bool {
        (fault == MismatchKind::Extra && self.extra) || (fault == MismatchKind::Missing && self.missing)
    }
}

/// Returns the mismatch for one key, if there is one. `seen` has all observations of that key. If several source rows
/// have the key, the lake may have any of them.
pub fn find_mismatch(seen: &[Observation], has_key: bool) -> Option<Mismatch> {
    let on_side = |side| seen.iter().filter(move |observation| observation.side == side);
    let [source, lake, written, deleted] =
        [Side::Source, Side::Lake, Side::Written, Side::Deleted].map(|side| on_side(side).count() as u64);
    let was_in_lake = |row: &Observation| {
        on_side(Side::Lake).chain(on_side(Side::Written)).any(|observation| observation.digest == row.digest)
    };
    let (kind, rows) = match has_key {
        // The source was read at one moment, which may be before or after any of the commits since the lake's snapshot.
        false if source > lake + written => (MismatchKind::Missing, source - lake - written),
        false if source + deleted < lake => (MismatchKind::Extra, lake - source - deleted),
        false => return None,
        true if source == 0 && lake > 0 && deleted == 0 => (MismatchKind::Extra, 1),
        true if source == 0 || (lake <= 1 && on_side(Side::Source).any(was_in_lake)) => return None,
        true if lake == 0 => (MismatchKind::Missing, 1),
        true => (MismatchKind::Different, 1),
    };
    let (source, is_undecided) = (
        on_side(Side::Source).next().map(|observation| (observation.range, observation.digest)),
        has_key && written + deleted > 0,
    );
    seen.first().map(|observation| Mismatch { key: observation.key.into(), kind, rows, source, is_undecided })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is one observation: the initial of its side, followed by its digest.
    fn verdict(words: &str, has_key: bool) -> Option<(MismatchKind, u64, bool)> {
        let observation = |word: &str| {
            let side = [Side::Source, Side::Lake, Side::Written, Side::Deleted]["SLWD".find(&word[..1]).unwrap()];
            Observation { key: b"k", side, digest: word[1..].parse().unwrap_or(0), range: 0 }
        };
        find_mismatch(&Vec::from_iter(words.split(' ').map(observation)), has_key)
            .map(|mismatch| (mismatch.kind, mismatch.rows, mismatch.is_undecided))
    }

    #[test]
    fn a_mismatch_is_confirmed_only_if_the_log_has_not_changed_its_key() {
        for matching in ["S1 L1", "S1 L1 W2", "S2 L1 W2 W3", "S1 W1 D", "L1 D", "L1 D W2", "W1", "S1 S2 L2"] {
            assert_eq!(verdict(matching, true), None, "{matching}");
        }
        assert_eq!(verdict("S1 L2", true), Some((MismatchKind::Different, 1, false)));
        assert_eq!(verdict("S1 L1 L1", true), Some((MismatchKind::Different, 1, false)));
        assert_eq!(verdict("S1", true), Some((MismatchKind::Missing, 1, false)));
        assert_eq!(verdict("L1", true), Some((MismatchKind::Extra, 1, false)));
        assert_eq!(verdict("S2 L1 W3", true), Some((MismatchKind::Different, 1, true)));
        assert_eq!(verdict("S1 D", true), Some((MismatchKind::Missing, 1, true)));
    }

    #[test]
    fn rows_without_a_key_are_counted() {
        for matching in ["S S L L", "S W D", "L D W", "S S L W"] {
            assert_eq!(verdict(matching, false), None, "{matching}");
        }
        assert_eq!(verdict("S S S S L W", false), Some((MismatchKind::Missing, 2, false)));
        assert_eq!(verdict("L L D", false), Some((MismatchKind::Extra, 1, false)));
    }
}
