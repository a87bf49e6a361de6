//! Where along a prompt to take snapshots of the recurrent state, which cannot be rewound later.

use super::Kind;

/// A snapshot that would save fewer tokens is not worth its memory, except at the end of a prompt.
const LEAST_SAVING: usize = 48;
/// No template takes more tokens to open an answer.
const LONGEST_OPENING: usize = 32;
/// An edit anywhere in a prompt costs at most an eighth of it, or this many tokens, on top of what follows the edit.
const LEAST_INTERVAL: usize = 512;
const INTERVALS: usize = 8;

/// A snapshot to take.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mark {
    /// Tokens that it includes.
    pub at: usize,
    pub kind: Kind,
    /// See [`Kind::worth`].
    pub worth: f32,
}

/// What is known of a prompt as it starts.
pub struct Outline<'a> {
    pub len: usize,
    /// Where messages end, in rising order.
    pub boundaries: &'a [usize],
    /// Where a later prompt is known to part from it.
    pub departure: Option<usize>,
    /// Where its last picture ends, which is often asked about again in other words.
    pub after_pictures: Option<usize>,
    /// Where it resumes.
    pub cached: usize,
    /// Where it parts from the earlier prompt that is most like it.
    pub common: usize,
}

impl Outline<'_> {
    /// The snapshots to take, in rising order.
    pub fn marks(&self) -> Vec<Mark> {
        // A regenerated answer needs the last token run again, for its logits.
        let turn = self.boundary_before(self.len - 1, LONGEST_OPENING);
        let mut wanted = Vec::from_iter(self.departure.map(|at| (at, Kind::Shared)));
        wanted.push((self.boundary_before(self.common.min(turn), LEAST_SAVING), Kind::Shared));
        wanted.extend(self.after_pictures.map(|at| (at, Kind::Shared)));
        wanted.extend(self.boundaries.first().map(|&system| (system, Kind::Shared)));
        wanted.extend(
            self.boundaries.iter().rfind(|&&end| end < turn).map(|&last_message| (last_message, Kind::Interval)),
        );
        let interval = LEAST_INTERVAL.max(self.len / INTERVALS);
        let regular = (self.cached + interval..turn.saturating_sub(interval / 4)).step_by(interval);
        wanted.extend(regular.map(|at| (self.boundary_before(at, interval / 4), Kind::Interval)));

        let mut chosen: Vec<(usize, Kind)> = Vec::new();
        for (at, kind) in wanted {
            let apart = chosen.iter().all(|&(other, _)| other.abs_diff(at) >= LEAST_SAVING);
            if apart && (self.cached + LEAST_SAVING..turn).contains(&at) {
                chosen.push((at, kind));
            }
        }
        chosen.extend((turn > self.cached).then_some((turn, Kind::Turn)));
        chosen.sort_unstable();
        let mut base = self.cached;
        let mark =
            |(at, kind): (usize, Kind)| Mark { at, kind, worth: kind.worth(at, std::mem::replace(&mut base, at)) };
        chosen.into_iter().map(mark).collect()
    }

    /// The last boundary at or up to `reach` before `at`; failing that, `at`.
    fn boundary_before(&self, at: usize, reach: usize) -> usize {
        self.boundaries.iter().copied().rfind(|&end| end <= at && at - end <= reach).unwrap_or(at)
    }
}
