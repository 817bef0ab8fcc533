//! A stored meter with a wrong byte is refused or usable, and never a panic.

use std::time::Duration;

use paceline::clock::Time;
use paceline::limit::{Event, Kind, Limit, Meter, Outcome, Reading, Settlement};

const START: Time = Time(1_800_000_000_000_000_000);

/// Calls a second apart from `first` on, with readings, and a refusal now and then.
fn use_up(meter: &mut Meter, limit: &Limit, first: u64) {
    for ticket in first..first + 8 {
        let now = START + Duration::from_secs(ticket);
        let (weight, due) = (1, now + Duration::from_secs(1));
        meter.advance(limit, now);
        meter.background_wait(limit, now, 100, 1);
        meter.idle_by(limit, now);
        meter.apply(
            limit,
            now,
            &Event::Charge {
                ticket,
                weight,
                due,
            },
        );
        let end = Settlement {
            ticket,
            charged: weight,
            weight,
            sent: now,
            counted: now,
            outcome: match ticket % 3 {
                1 => Outcome::Refused { until: due },
                _ => Outcome::Answered { success: true },
            },
            reading: Some(Reading {
                remaining: Some(3),
                ..Reading::default()
            }),
        };
        meter.apply(limit, now, &Event::Settle(end));
    }
}

#[test]
fn any_figure_may_be_zero_or_huge() {
    let largest = postcard::to_vec(&u64::MAX).unwrap();
    let mut refused = 0;
    for kind in [
        Kind::Auto,
        Kind::Sliding,
        Kind::Window,
        Kind::Bucket { burst: None },
    ] {
        let max = (kind != Kind::Auto).then_some(10);
        let limit = Limit::new("minute", kind, max, Duration::from_secs(60));
        let mut meter = Meter::new(&limit);
        use_up(&mut meter, &limit, 0);
        let stored = postcard::to_vec(&meter).unwrap();
        assert_eq!(postcard::from_bytes_exact::<Meter>(&stored).unwrap(), meter);
        for at in 0..stored.len() {
            for wrong in [&[0][..], &[0x7f], &[0xff], &largest] {
                match postcard::take_from_bytes(&[&stored[..at], wrong, &stored[at + 1..]].concat())
                {
                    Ok((mut meter, _)) => use_up(&mut meter, &limit, 8),
                    Err(_) => refused += 1,
                }
            }
        }
    }
    assert!(refused > 0);
}
