//! How a step is laid out, and what it refuses.

use redlite_backend::{
    Capacity, Error, Grid, Input, MemoryPlan, PageId, Placed, Plan, Result, Snapshot, Span, StateId, Step,
};
use redlite_model::{Preceding, Scales, Shape};

const HIDDEN: usize = 32;
const PAGES: [PageId; 4] = [PageId(0), PageId(1), PageId(2), PageId(3)];
/// It crosses from its first page into its second.
const FIRST: Span = Span {
    input: Input::Ids(&[7, 8, 9]),
    position: 62,
    before: Preceding::NONE,
    pictures: &[],
    state: StateId(0),
    pages: &PAGES,
    snapshots: &[],
    outputs: 2,
};
const SECOND: Span = Span {
    input: Input::Embeddings(&[0.5; 2 * HIDDEN]),
    before: Preceding::NONE,
    pictures: &[],
    position: 0,
    state: StateId(1),
    pages: &[PageId(9)],
    snapshots: &[],
    outputs: 1,
};

fn plan() -> Plan {
    let scales = Scales { embedding: 1.0, logits: 1.0 };
    Plan {
        backend: "cpu",
        device: String::new(),
        host: MemoryPlan::default(),
        vram: None,
        shape: Shape { hidden: HIDDEN, residual_streams: 1, vocab: 10, context: 1000, epsilon: 1e-6, scales },
        capacity: Capacity {
            step_tokens: 8,
            output_rows: 3,
            context: 200,
            state_budget: 0,
            spare_state_budget: 0,
            state_bytes: 0,
            page_bytes: 0,
            picture_tokens: 0,
        },
    }
}

fn snapshots<const N: usize>(list: [(usize, u32); N]) -> [Snapshot; N] {
    list.map(|(after, into)| Snapshot { after, into: StateId(into) })
}

#[track_caller]
fn is_refused(step: Result<Step>, cause: &str) {
    assert!(matches!(step, Err(Error::Step(fault)) if fault.contains(cause)), "{cause}: {step:?}");
}

#[test]
fn spans_take_rows_in_turn() {
    let step = Step::new(&plan(), &[FIRST, SECOND]).unwrap();
    let layout = step.layout();
    assert_eq!((layout.tokens(), &layout.outputs[..]), (5, &[1, 2, 4][..]));
    assert_eq!(Vec::from_iter(layout.places()), [62, 63, 64, 0, 1].map(|position| [position; 3]));
    assert_eq!((layout.spans[0].end(), &layout.spans[0].pages[..]), (65, &PAGES[..2]));
    let inputs = step.inputs().map(|(rows, input)| (rows, matches!(input, Input::Ids(_))));
    assert_eq!(Vec::from_iter(inputs), [(0..3, true), (3..5, false)]);
    assert!(!layout.is_mtp && !layout.keeps_hidden && step.previous().is_none());
}

#[test]
fn a_step_may_reach_every_limit() {
    let ends = snapshots([(1, 5), (8, 6)]);
    let full = Span { input: Input::Ids(&[9; 8]), position: 192, snapshots: &ends, outputs: 3, ..FIRST };
    assert_eq!(Step::new(&plan(), &[full]).unwrap().layout().spans[0].snapshots, ends);
    // Pages that are only read may be shared.
    let fork = |state, pages| Span { position: 64, state: StateId(state), pages, outputs: 1, ..FIRST };
    Step::new(&plan(), &[fork(0, &PAGES), fork(1, &[PAGES[0], PageId(9)])]).unwrap();
}

#[test]
fn a_faulty_span_is_refused() {
    for (span, cause) in [
        (Span { input: Input::Ids(&[]), outputs: 0, ..FIRST }, "empty"),
        (Span { input: Input::Embeddings(&[]), outputs: 0, ..FIRST }, "empty"),
        (Span { outputs: 3, ..SECOND }, "more logits than"),
        (Span { input: Input::Ids(&[9, 10]), ..FIRST }, "outside the vocabulary"),
        (Span { input: Input::Embeddings(&[0.0; HIDDEN + 1]), ..SECOND }, "inside a token"),
        (Span { position: 198, ..FIRST }, "beyond the context"),
        (Span { position: usize::MAX, ..FIRST }, "beyond the context"),
        (Span { pages: &PAGES[..1], ..FIRST }, "lacks pages"),
        (Span { pages: &[PAGES[0]; 2], ..FIRST }, "written twice"),
        (Span { snapshots: &snapshots([(0, 5)]), ..FIRST }, "out of place"),
        (Span { snapshots: &snapshots([(4, 5)]), ..FIRST }, "out of place"),
        (Span { snapshots: &snapshots([(2, 5), (2, 6)]), ..FIRST }, "out of place"),
        (Span { snapshots: &snapshots([(2, 5), (1, 6)]), ..FIRST }, "out of place"),
        (Span { snapshots: &snapshots([(1, 5), (2, 5)]), ..FIRST }, "written twice"),
        (Span { snapshots: &snapshots([(1, 0)]), ..FIRST }, "written twice"),
    ] {
        is_refused(Step::new(&plan(), &[span]), cause);
    }
}

#[test]
fn spans_that_clash_or_do_not_fit_together_are_refused() {
    let silent = |id: usize| Span { state: StateId(id as u32), pages: &PAGES[id..], outputs: 0, ..SECOND };
    for (spans, cause) in [
        (&[][..], "no tokens"),
        (&[FIRST, Span { input: Input::Ids(&[0; 6]), ..SECOND }], "no tokens, or too many"),
        (&[FIRST, Span { outputs: 2, ..SECOND }], "too many spans or logits"),
        (&[0, 1, 2, 3].map(silent), "too many spans or logits"),
        (&[FIRST, Span { state: FIRST.state, ..SECOND }], "written twice"),
        (&[FIRST, Span { snapshots: &snapshots([(1, 0)]), ..SECOND }], "written twice"),
        (&[FIRST, Span { pages: &PAGES[1..], ..SECOND }], "written twice"),
    ] {
        is_refused(Step::new(&plan(), spans), cause);
    }
}

#[test]
fn a_step_of_the_mtp_head_has_a_hidden_state_for_each_token_and_no_snapshots() {
    let previous = [1.0; 3 * HIDDEN];
    let step = Step::of_mtp(&plan(), &[FIRST], &previous).unwrap();
    assert!(step.layout().is_mtp && step.layout().keeps_hidden && step.previous() == Some(&previous[..]));
    is_refused(Step::of_mtp(&plan(), &[FIRST], &previous[HIDDEN..]), "lacks hidden states");
    is_refused(Step::of_mtp(&plan(), &[Span { snapshots: &snapshots([(1, 5)]), ..FIRST }], &previous), "no state");
}

/// Two rows of three tokens, from position 1, and then one token at position 8.
const PICTURES: [Placed; 2] = [
    Placed { start: 1, grid: Grid { rows: 2, columns: 3 }, embeddings: &[0.25; 6 * HIDDEN] },
    Placed { start: 8, grid: Grid { rows: 1, columns: 1 }, embeddings: &[0.75; HIDDEN] },
];
const SEEING: Span = Span { input: Input::Ids(&[1, 2, 3, 4, 5, 6, 7]), position: 3, pictures: &PICTURES, ..FIRST };

#[test]
fn pictures_give_their_rows_and_move_what_follows() {
    let step = Step::new(&plan(), &[SEEING]).unwrap();
    let places = [[1, 1, 3], [1, 2, 1], [1, 2, 2], [1, 2, 3], [4; 3], [5; 3], [6; 3]];
    assert_eq!(Vec::from_iter(step.layout().places()), places);
    assert_eq!(step.words(), [(4..5, &[5][..]), (6..7, &[7])]);
    let mut given = Vec::new();
    let note = |row, numbers: &[f32]| {
        given.push((row, numbers.len() / HIDDEN, numbers[0]));
        Ok(())
    };
    step.write_given(note).unwrap();
    assert_eq!(given, [(0, 4, 0.25), (5, 1, 0.75)]);
}

#[test]
fn only_an_mtp_head_may_lack_a_picture_s_embeddings() {
    let bare = PICTURES.map(|picture| Placed { embeddings: &[], ..picture });
    let span = Span { pictures: &bare, ..SEEING };
    is_refused(Step::new(&plan(), &[span]), "lacks its embeddings");
    assert_eq!(Step::of_mtp(&plan(), &[span], &[0.0; 7 * HIDDEN]).unwrap().words().len(), 1);
    assert!(Step::new(&plan(), &[Span { position: 9, ..span }]).is_ok());
    let overlapping = [PICTURES[0], Placed { start: 6, ..PICTURES[1] }];
    is_refused(Step::new(&plan(), &[Span { pictures: &overlapping, ..SEEING }]), "out of place");
}
