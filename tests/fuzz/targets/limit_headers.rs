//! Any run of replies gives readings that can be true, and that a meter can take in.
#![no_main]

use std::time::Duration;

use paceline::limit::{MAX_LIMIT, Meter, Outcome};
use paceline::verdict::reading;
use paceline_fuzz::{NOW, UPSTREAMS, call, headers, known_headers, pick};

libfuzzer_sys::fuzz_target!(|input: (u8, u8, &[u8])| {
    let upstream = pick(&UPSTREAMS, input.0);
    let (plan, names) = (pick(&upstream.limits, input.1), known_headers(upstream));
    let Some(source) = plan.reading else { return };
    let (mut meter, mut now) = (Meter::new(&plan.limit), NOW);
    for reply in input.2.split(|&byte| byte == 0) {
        let [pause, lines @ ..] = reply else { continue };
        now = now + Duration::from_millis(20 << (pause % 24));
        let reading = reading(&upstream.readings[source], &headers(lines, &names), now);
        let limit = reading.and_then(|reading| reading.limit);
        assert!(limit.is_none_or(|limit| (1..=MAX_LIMIT).contains(&limit)));
        let outcome = match pause {
            ..200 => Outcome::Answered { success: true },
            _ => Outcome::Refused { until: now },
        };
        call(&mut meter, &plan.limit, now, outcome, reading);
    }
    let stored = postcard::to_vec(&meter).unwrap();
    assert_eq!(postcard::from_bytes_exact::<Meter>(&stored).unwrap(), meter);
});
