use warpweld_core::synthetic::Random;

use super::*;

/// Each token's probability, by sorting the whole row and filtering it step by step.
fn distribution(logits: &[f32], settings: Sampling) -> Vec<f64> {
    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    if settings.top_k > 0 {
        order.truncate(settings.top_k);
    }
    let odds = |token: usize| f64::from(logits[token]).exp();
    let (total, best) = (order.iter().map(|&token| odds(token)).sum::<f64>(), odds(order[0]));
    let mut weights = vec![0.0; logits.len()];
    let mut held = 0.0;
    for token in order {
        if odds(token) >= best * f64::from(settings.min_p) {
            weights[token] = odds(token).powf(f64::from(settings.temperature).recip());
        }
        held += odds(token) / total;
        if settings.top_p < 1.0 && held >= settings.top_p.into() {
            break;
        }
    }
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / total).collect()
}

fn draw(settings: Sampling, logits: &[f32], count: usize) -> Result<Vec<u32>> {
    let mut sampler = Sampler::new(settings)?;
    (0..count).map(|_| sampler.sample(logits)).collect()
}

#[test]
fn every_mix_of_filters_draws_from_the_sorted_distribution() {
    const DRAWS: usize = 4000;
    let mut logits = Random::new(1).values(333, 3.0);
    logits[7] = f32::NEG_INFINITY;
    for top_k in [0, 1, 40, 1000] {
        for (temperature, top_p, min_p) in
            [(0.8, 0.95, 0.05), (1.0, 1.0, 0.0), (2.0, 0.3, 0.0), (0.5, 1.0, 0.6), (1.0, 0.0, 1.0)]
        {
            let settings = Sampling { temperature, top_k, top_p, min_p, seed: Some(2) };
            let mut counts = vec![0.0; logits.len()];
            for token in draw(settings, &logits, DRAWS).unwrap() {
                counts[token as usize] += 1.0;
            }
            for (count, share) in counts.iter().zip(distribution(&logits, settings)) {
                let expected = share * DRAWS as f64;
                let allowed = if share == 0.0 { 0.0 } else { 5.0 * expected.sqrt() + 2.0 };
                assert!((count - expected).abs() <= allowed, "{settings:?}: {count} of {expected}");
            }
        }
    }
}

#[test]
fn greedy_takes_the_first_of_equals_wherever_they_lie() {
    for place in [0, 63, 64, 127, 128, 148] {
        let mut logits: Vec<f32> = (0..150).map(|token| token as f32).collect();
        (logits[place], logits[149]) = (200.0, 200.0);
        assert_eq!(draw(Sampling::GREEDY, &logits, 1).unwrap(), [place as u32]);
    }
}

#[test]
fn a_seed_fixes_the_stream() {
    let logits = Random::new(3).values(500, 1.0);
    let stream = |seed| draw(Sampling { seed, ..Sampling::DEFAULT }, &logits, 64).unwrap();
    assert_eq!(stream(Some(1)), stream(Some(1)));
    assert_ne!(stream(Some(1)), stream(Some(2)));
    assert_ne!(stream(None), stream(None));
}

#[test]
fn logits_that_are_not_numbers_are_an_error() {
    for settings in
        [Sampling::GREEDY, Sampling::DEFAULT, Sampling { top_k: 0, ..Sampling::DEFAULT }]
    {
        for (place, bad) in [(0, f32::NAN), (700, -f32::NAN), (999, f32::NAN), (70, f32::INFINITY)]
        {
            let mut logits = Random::new(4).values(1000, 1.0);
            logits[place] = bad;
            assert!(matches!(draw(settings, &logits, 1), Err(Error::NotFinite)));
        }
        assert!(matches!(draw(settings, &[f32::NEG_INFINITY; 9], 1), Err(Error::NotFinite)));
    }
}

#[test]
fn settings_out_of_range_are_named() {
    let error = |settings| Sampler::new(settings).unwrap_err().to_string();
    assert!(error(Sampling { temperature: f32::NAN, ..Sampling::DEFAULT }).contains("temperature"));
    assert!(error(Sampling { top_p: 1.5, ..Sampling::DEFAULT }).contains("top-p"));
    assert!(error(Sampling { min_p: -0.1, ..Sampling::DEFAULT }).contains("min-p"));
}
