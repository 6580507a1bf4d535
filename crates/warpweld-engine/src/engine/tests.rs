use std::collections::{BTreeMap, HashMap};

use proptest::prelude::*;
use warpweld_core::Batch;
use warpweld_core::sampling::Draw;
use warpweld_core::synthetic::Random;

use super::*;
use crate::Sampling;

const VOCABULARY: usize = 50;
/// A token that makes [`Hasher`] give NaN.
const POISON: u32 = VOCABULARY as u32 - 1;

/// A program whose logits are a hash of all that it reads back from its cache, so a page that is
/// lost, shared or out of order changes the answer.
struct Hasher {
    capacity: Capacity,
    cache: HashMap<(usize, usize), u32>,
    logits: Vec<f32>,
}

impl Program for Hasher {
    fn forward(&mut self, batch: &Batch) -> warpweld_core::Result<&[f32]> {
        self.capacity.check(batch, VOCABULARY)?;
        self.logits.clear();
        for sequence in batch {
            for (position, &token) in (sequence.position..).zip(sequence.tokens) {
                self.cache.insert(sequence.slot(position), token);
            }
        }
        for sequence in batch.iter().filter(|sequence| sequence.logit_rows == 1) {
            let read = (0..sequence.end()).map(|position| self.cache[&sequence.slot(position)]);
            let hash = read.fold(1u64, |hash, token| hash.wrapping_mul(53) ^ u64::from(token));
            self.logits.extend(Random::new(hash).values(VOCABULARY - 1, 1.0));
            let poisoned = sequence.tokens.contains(&POISON);
            self.logits.push(if poisoned { f32::NAN } else { f32::NEG_INFINITY });
        }
        Ok(&self.logits)
    }

    /// Runs ahead as a GPU does, by as many steps as it can have sequences.
    fn sample(
        &mut self,
        batch: &Batch,
        draws: &[Draw],
        most_steps: usize,
    ) -> warpweld_core::Result<Vec<Option<u32>>> {
        let mut histories: Vec<_> = draws.iter().map(|draw| draw.history.to_vec()).collect();
        let mut chosen = Vec::new();
        for step in 0..most_steps.min(self.capacity.sequences) {
            let mut batch = batch.to_vec();
            for (sequence, history) in batch.iter_mut().zip(&histories).filter(|_| step > 0) {
                sequence.position += step;
                sequence.tokens = &history[sequence.position..];
            }
            let rows = self.forward(&batch)?.chunks(VOCABULARY);
            for ((draw, history), row) in draws.iter().zip(&mut histories).zip(rows) {
                let token = Draw { history, ..*draw }.choose(row);
                history.push(token.unwrap_or(0));
                chosen.push(token);
            }
        }
        Ok(chosen)
    }
}

fn engine(context_tokens: usize, sequences: usize, batch_tokens: usize, pages: usize) -> Engine {
    let capacity =
        Capacity { batch_tokens, sequences, logit_rows: sequences, context_tokens, pages };
    let program = Hasher { capacity, cache: HashMap::new(), logits: Vec::new() };
    Engine::with_program(Box::new(program), capacity, VOCABULARY)
}

fn request(prompt_tokens: usize, max_tokens: usize, seed: u64) -> Request {
    let prompt = Random::new(seed).tokens(prompt_tokens, POISON as usize);
    let sampling = Sampling { seed: Some(seed), ..Sampling::DEFAULT };
    Request { max_tokens, sampling, ..Request::new(prompt) }
}

type Answer = (Vec<u32>, Option<Finish>);

fn step(engine: &mut Engine, answers: &mut BTreeMap<RequestId, Answer>) {
    for &event in engine.step().unwrap() {
        match event {
            Event::Token { id, token } => answers.entry(id).or_default().0.push(token),
            Event::Finished { id, reason } => answers.entry(id).or_default().1 = Some(reason),
        }
    }
}

fn alone(mut engine: Engine, request: Request) -> Answer {
    let (id, mut answers) = (engine.submit(request).unwrap(), BTreeMap::new());
    while !engine.is_idle() {
        step(&mut engine, &mut answers);
    }
    answers.remove(&id).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn company_changes_no_answer_and_loses_no_page(
        arrivals in prop::collection::vec((1..140usize, 0..70usize, 0..4usize, 0..5u8), 1..12),
        sequences in 1..6usize,
        batch_tokens in 5..100usize,
        pages in 3..12usize,
    ) {
        let mut shared = engine(192, sequences, batch_tokens, pages);
        let (mut answers, mut kept) = (BTreeMap::new(), Vec::new());
        for (seed, (prompt_tokens, max_tokens, steps, fate)) in (0..).zip(arrivals) {
            let request = Request { end_tokens: vec![3], ..request(prompt_tokens, max_tokens, seed) };
            let id = shared.submit(request.clone()).unwrap();
            (0..steps).for_each(|_| step(&mut shared, &mut answers));
            if fate == 0 { shared.cancel(id) } else { kept.push((id, request)) }
        }
        while !shared.is_idle() {
            step(&mut shared, &mut answers);
        }
        prop_assert_eq!(shared.free_pages(), pages);
        for (id, request) in kept {
            prop_assert_eq!(&answers[&id], &alone(engine(192, 1, 192, 3), request));
        }
    }
}

#[test]
fn answers_end_at_their_length_the_context_or_an_end_token() {
    let answer = |request| alone(engine(64, 1, 16, 1), request);
    for (max_tokens, length) in [(0, 0), (3, 3), (1000, 4)] {
        let (tokens, reason) = answer(request(60, max_tokens, 1));
        assert_eq!((tokens.len(), reason), (length, Some(Finish::Length)));
    }
    let first = answer(request(60, 1, 1)).0;
    let ending = Request { end_tokens: first.clone(), ..request(60, 9, 1) };
    assert_eq!(answer(ending), (first, Some(Finish::Stop)));
}

#[test]
fn requests_without_a_seed_differ() {
    let answer = || alone(engine(64, 1, 16, 1), Request::new(vec![1]));
    assert_ne!(answer(), answer());
}

#[test]
fn steps_run_ahead_once_answers_have_begun_and_while_none_waits() {
    let mut engine = engine(64, 4, 16, 1);
    engine.submit(request(1, 20, 1)).unwrap();
    assert_eq!([(); 2].map(|()| engine.step().unwrap().len()), [1, 4]);
    assert_eq!(engine.step_at_most(2).unwrap().len(), 2);
    engine.submit(request(1, 20, 2)).unwrap();
    assert_eq!(engine.step().unwrap().len(), 1);
}

#[test]
fn a_long_prompt_does_not_stall_an_answer() {
    let (mut engine, mut answers) = (engine(192, 2, 8, 6), BTreeMap::new());
    let short = engine.submit(request(2, 99, 1)).unwrap();
    engine.submit(request(150, 1, 2)).unwrap();
    (0..10).for_each(|_| step(&mut engine, &mut answers));
    assert_eq!((answers.len(), answers[&short].0.len()), (1, 10));
}

#[test]
fn requests_that_cannot_run_are_refused() {
    let error = |request| engine(64, 1, 16, 1).submit(request).unwrap_err().to_string();
    assert!(error(request(65, 1, 1)).contains("65 tokens, and the context holds 64"));
    assert!(error(request(64, 1, 1)).contains("64 tokens, and the context holds 64"));
    assert!(error(request(0, 1, 1)).contains("empty"));
    assert!(error(Request::new(vec![1, 50])).contains("token 50"));
    assert!(
        error(Request { logit_bias: vec![(51, 1.0)], ..request(1, 1, 1) }).contains("token 51")
    );
}

#[test]
fn a_failed_step_frees_its_pages_and_the_queue_goes_on() {
    let (mut engine, mut answers) = (engine(64, 1, 16, 1), BTreeMap::new());
    engine.submit(Request::new(vec![POISON])).unwrap();
    let next = engine.submit(request(3, 1, 1)).unwrap();
    assert!(matches!(engine.step(), Err(Error::NotFinite)));
    step(&mut engine, &mut answers);
    assert_eq!(answers[&next].1, Some(Finish::Length));
}
