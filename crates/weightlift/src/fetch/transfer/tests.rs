//! Retries, hedges and stalls, against a scripted store on a paused clock.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{Instant, sleep};

use super::*;
use crate::base::error::Fault;
use crate::request::report::Report;

const READ: u64 = 256 << 10;
const STEPS: u64 = 8;
const USUAL: Duration = Duration::from_millis(80);

/// How one request goes.
#[derive(Clone, Copy)]
enum Reply {
    /// The whole of a usual read takes this long.
    Takes(Duration),
    /// Waits for the first time, and then `Takes` the second.
    Late(Duration, Duration),
    Fails(Fault),
    Denied,
    CutHalfWay,
    StallsHalfWay,
    Silent,
}

/// Which read a request is for, and how many requests for it came before.
type Script = Box<dyn Fn(u64, usize) -> Reply + Send + Sync>;

struct Scripted {
    script: Script,
    /// When each request began, what it asked for, and how many were then under way.
    log: Mutex<Vec<(Duration, Range<u64>, usize)>>,
    under_way: Arc<()>,
    began: Instant,
    lookups: AtomicUsize,
}

fn content(range: Range<u64>) -> Vec<u8> {
    static PATTERN: std::sync::LazyLock<Vec<u8>> =
        std::sync::LazyLock::new(|| (0..2 * READ).map(|at| (at % 251) as u8).collect());
    PATTERN[(range.start % 251) as usize..][..(range.end - range.start) as usize].to_vec()
}

#[async_trait]
impl Store for Scripted {
    fn url(&self, path: &str) -> String {
        format!("test://{path}")
    }

    async fn list(&self, _: &str, _: Option<&str>) -> Result<Option<Listing>> {
        self.lookups.fetch_add(1, SeqCst);
        Err(Error::from_fault(Fault::Unreachable, "connection refused"))
    }

    async fn stat(&self, _: &str) -> Result<Option<Object>> {
        Ok(None)
    }

    async fn read(&self, _: &Arc<Object>, feed: Arc<Feed>) -> Result<()> {
        let (range, _counted) = (feed.range.clone(), Arc::clone(&self.under_way));
        let reply = {
            let mut log = lock(&self.log);
            let earlier = log.iter().filter(|(_, asked, _)| asked.start / READ == range.start / READ).count();
            log.push((self.began.elapsed(), range.clone(), Arc::strong_count(&self.under_way) - 1));
            (self.script)(range.start / READ, earlier)
        };
        if let Reply::Late(delay, _) = reply {
            sleep(delay).await;
        }
        let (time, end) = match reply {
            Reply::Takes(time) | Reply::Late(_, time) => (time, range.end),
            Reply::CutHalfWay | Reply::StallsHalfWay => (USUAL, range.start.midpoint(range.end)),
            Reply::Fails(_) | Reply::Denied | Reply::Silent => (USUAL, range.start),
        };
        sleep(USUAL / STEPS as u32).await;
        for start in (range.start..end).step_by((READ / STEPS) as usize) {
            let bytes = content(start..end.min(start + READ / STEPS));
            sleep(time.mul_f64(bytes.len() as f64 / READ as f64)).await;
            feed.write(start, &bytes);
        }
        match reply {
            Reply::Takes(_) | Reply::Late(..) => Ok(()),
            Reply::Fails(fault) => Err(Error::from_fault(fault, "the server failed")),
            Reply::CutHalfWay => Err(Error::from_fault(Fault::Transient, "the connection broke")),
            Reply::Denied => Err(Error::new(ErrorCode::AccessDenied, "denied", "log in")),
            Reply::StallsHalfWay | Reply::Silent => std::future::pending().await,
        }
    }

    async fn medium(&self, _: &Arc<Object>, _: Range<u64>) -> Medium {
        Medium::Network
    }
}

struct Run {
    outcome: Result<()>,
    took: Duration,
    report: Report,
    faults: u64,
    log: Vec<(Duration, Range<u64>, usize)>,
}

fn connect(script: Script, concurrency: usize, reached: bool) -> (Arc<Scripted>, Arc<Transfer>) {
    let (log, under_way, lookups) = Default::default();
    let store = Arc::new(Scripted { script, log, under_way, began: Instant::now(), lookups });
    let tuning = TransferSettings {
        timeout: Duration::from_secs(30),
        waits_out_rate_limits: true,
        concurrency: Some(concurrency),
        cores: 2,
    };
    (Arc::clone(&store), Transfer::new(store, tuning, Arc::default(), None, reached))
}

/// Makes `count` reads, and checks every byte if they succeed.
async fn run(count: u64, concurrency: usize, script: impl Fn(u64, usize) -> Reply + Send + Sync + 'static) -> Run {
    let (store, transfer) = connect(Box::new(script), concurrency, true);
    let object =
        Arc::new(Object { path: "file".into(), size: count * READ, version: Version::Http(Default::default()) });
    let (mut loans, mut reads) = (Vec::new(), Vec::new());
    for offset in (0..object.size).step_by(READ as usize) {
        let (loan, window) = Loan::new(vec![0; READ as usize]);
        reads.extend(transfer.start(&object, vec![Part { offset, window }], Medium::Network, READ).await);
        loans.push((offset, loan));
    }
    let outcome = finish(reads).await;
    for (offset, loan) in loans.into_iter().filter(|_| outcome.is_ok()) {
        assert!(loan.reclaim().unwrap() == content(offset..offset + READ), "wrong bytes at {offset}");
    }
    let mut report = Report::default();
    transfer.counters.add_to(&mut report);
    let faults = transfer.counters.faults();
    Run { outcome, took: store.began.elapsed(), report, faults, log: std::mem::take(&mut lock(&store.log)) }
}

/// Only the first request for read number `odd` goes as `reply` says.
fn once(odd: u64, reply: Reply) -> impl Fn(u64, usize) -> Reply {
    move |read, earlier| if (read, earlier) == (odd, 0) { reply } else { Reply::Takes(USUAL) }
}

#[tokio::test(start_paused = true)]
async fn a_cut_reply_resumes_from_the_last_good_byte() {
    let run = run(1, 4, once(0, Reply::CutHalfWay)).await;
    run.outcome.unwrap();
    assert_eq!(run.log[1].1, READ / 2..READ);
    assert_eq!((run.report.retries, run.report.bytes_read), (1, READ));
}

#[tokio::test(start_paused = true)]
async fn a_crawling_reply_is_raced_for_the_rest_of_its_range() {
    let run = run(32, 16, once(20, Reply::Takes(Duration::from_secs(60)))).await;
    run.outcome.unwrap();
    assert_eq!((run.report.hedges, run.faults), (1, 0));
    assert!(run.took < 6 * USUAL, "{:?}", run.took);
}

#[tokio::test(start_paused = true)]
async fn a_hedge_is_called_off_when_a_late_reply_keeps_ahead_of_it() {
    let (late, usual) = (Reply::Late(Duration::from_millis(1150), 10 * USUAL), Reply::Takes(10 * USUAL));
    let run = run(16, 16, move |read, earlier| if (read, earlier) == (5, 0) { late } else { usual }).await;
    run.outcome.unwrap();
    assert_eq!(run.report.hedges, 1);
    assert!(run.report.bytes_read <= 16 * READ + READ / 4, "{:?}", run.report);
}

#[tokio::test(start_paused = true)]
async fn replies_that_a_busy_machine_holds_up_waste_little() {
    for reads in [8, 32, 200] {
        let random = Mutex::new(fastrand::Rng::with_seed(reads));
        let held_up = move |_, _| Reply::Late(USUAL * lock(&random).choice([0, 0, 0, 1, 2, 3]).unwrap(), USUAL / 4);
        let run = run(reads, 16, held_up).await;
        run.outcome.unwrap();
        assert!(run.report.hedges > 0 && run.report.bytes_read <= reads * READ * 103 / 100, "{:?}", run.report);
    }
}

#[tokio::test(start_paused = true)]
async fn replies_are_not_replaced_while_their_probes_are_as_slow() {
    let slowed = |read, earlier| match (read, earlier) {
        (..8, _) => Reply::Takes(USUAL),
        (_, 0) => Reply::Takes(20 * USUAL),
        _ => Reply::Late(4 * USUAL, 20 * USUAL),
    };
    let run = run(12, 12, slowed).await;
    run.outcome.unwrap();
    assert!(run.report.hedges > 0);
    assert_eq!(run.report.requests, 12 + run.report.hedges, "{:?}", run.log);
}

#[tokio::test(start_paused = true)]
async fn a_stalled_reply_is_replaced_from_where_it_stopped() {
    let run = run(32, 16, once(20, Reply::StallsHalfWay)).await;
    run.outcome.unwrap();
    let [.., (_, probe, _), (_, rest, _)] = &run.log[..] else { panic!("too few requests") };
    assert_eq!((probe.start, probe.end, rest.end), (20 * READ + READ / 2, rest.start, 21 * READ));
    assert!(run.took < 6 * USUAL, "{:?}", run.took);
}

#[tokio::test(start_paused = true)]
async fn a_stall_with_no_peer_to_judge_by_is_noticed_well_before_the_timeout() {
    let run = run(1, 4, once(0, Reply::Silent)).await;
    run.outcome.unwrap();
    assert_eq!(run.took.as_secs(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_link_that_is_slow_all_over_is_not_hedged() {
    let uneven = |read: u64, _| Reply::Takes(Duration::from_millis(15_000 + 400 * (read * 7 % 20)));
    let run = run(48, 16, uneven).await;
    run.outcome.unwrap();
    assert_eq!((run.report.hedges, run.report.requests), (0, 48));
}

#[tokio::test(start_paused = true)]
async fn a_link_that_turns_slow_for_all_costs_only_a_few_hedges() {
    let run = run(96, 16, |read, _| Reply::Takes(if read < 32 { USUAL } else { 100 * USUAL })).await;
    run.outcome.unwrap();
    assert!(run.report.bytes_read < 96 * READ * 115 / 100, "{:?}", run.report);
}

#[tokio::test(start_paused = true)]
async fn hedges_stop_at_their_budget() {
    let run = run(100, 50, |read, _| Reply::Takes(if read % 5 < 2 { 40 * USUAL } else { USUAL })).await;
    run.outcome.unwrap();
    assert!((4..=16).contains(&run.report.hedges), "{:?}", run.report);
    assert_eq!(run.faults, run.report.hedges);
}

#[tokio::test(start_paused = true)]
async fn a_retry_waits_as_long_as_the_server_asks() {
    let run = run(1, 4, once(0, Reply::Fails(Fault::Throttled(Some(Duration::from_secs(7)))))).await;
    run.outcome.unwrap();
    assert_eq!((run.log.len(), run.log[1].0.as_secs()), (2, 7));
}

#[tokio::test(start_paused = true)]
async fn a_wait_past_the_timeout_fails_at_once() {
    let run = run(1, 4, once(0, Reply::Fails(Fault::Throttled(Some(Duration::from_secs(600)))))).await;
    assert_eq!(run.outcome.unwrap_err().code(), ErrorCode::Unavailable);
    assert!(run.took < USUAL);
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_is_waited_out_five_times_whatever_the_timeout() {
    let limited = |times| {
        let window = Fault::RateLimited(Duration::from_secs(300));
        move |_, earlier| if earlier < times { Reply::Fails(window) } else { Reply::Takes(USUAL) }
    };
    let five = run(1, 4, limited(5)).await;
    five.outcome.unwrap();
    assert_eq!(five.log[5].0.as_secs(), 5 * 301);
    assert_eq!(run(1, 4, limited(6)).await.outcome.unwrap_err().code(), ErrorCode::Unavailable);
}

#[tokio::test(start_paused = true)]
async fn throttling_lowers_the_concurrency_and_success_raises_it_again() {
    let throttled = |read, earlier| {
        if read < 32 && earlier == 0 { Reply::Fails(Fault::Throttled(None)) } else { Reply::Takes(USUAL) }
    };
    let run = run(400, 32, throttled).await;
    run.outcome.unwrap();
    let most = |requests: Range<usize>| run.log[requests].iter().map(|(.., under_way)| *under_way).max().unwrap();
    assert_eq!(most(0..32), 32);
    assert!(most(32..64) <= 8, "{}", most(32..64));
    assert!(most(400..432) >= 24, "{}", most(400..432));
}

#[tokio::test(start_paused = true)]
async fn a_source_that_stays_down_is_unavailable_within_the_timeout() {
    for reply in [Reply::Fails(Fault::Transient), Reply::Fails(Fault::Unreachable), Reply::Silent] {
        let run = run(8, 8, move |_, _| reply).await;
        let error = run.outcome.unwrap_err();
        assert!(error.code() == ErrorCode::Unavailable && error.retryable());
        assert!((24..=30).contains(&run.took.as_secs()), "{:?}", run.took);
        assert!(run.log.len() < 8 * 20, "{} requests", run.log.len());
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_shorter_than_the_timeout_is_ridden_out() {
    let began = Instant::now();
    let down =
        move |_, _| if began.elapsed().as_secs() < 20 { Reply::Fails(Fault::Unreachable) } else { Reply::Takes(USUAL) };
    run(8, 4, down).await.outcome.unwrap();
}

#[tokio::test(start_paused = true)]
async fn progress_keeps_a_read_alive_past_the_timeout() {
    let run = run(1, 1, |_, _| Reply::Takes(Duration::from_secs(36))).await;
    run.outcome.unwrap();
    assert_eq!(run.report.requests, 1);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_not_retried() {
    let run = run(1, 4, |_, _| Reply::Denied).await;
    assert_eq!((run.outcome.unwrap_err().code(), run.log.len()), (ErrorCode::AccessDenied, 1));
}

#[tokio::test(start_paused = true)]
async fn an_address_that_never_answered_fails_within_a_second() {
    let (store, transfer) = connect(Box::new(|_, _| Reply::Denied), 4, false);
    assert_eq!(transfer.list("").await.unwrap_err().code(), ErrorCode::Unavailable);
    assert_eq!((store.lookups.load(SeqCst), store.began.elapsed().as_secs()), (4, 0));
}

#[tokio::test(start_paused = true)]
async fn any_mix_of_faults_gives_the_right_bytes() {
    for seed in 0..8 {
        let random = Mutex::new(fastrand::Rng::with_seed(seed));
        let faults = [
            Reply::CutHalfWay,
            Reply::StallsHalfWay,
            Reply::Silent,
            Reply::Takes(30 * USUAL),
            Reply::Fails(Fault::Transient),
            Reply::Fails(Fault::Throttled(None)),
        ];
        let script = move |_, _| faults.get(lock(&random).usize(..20)).copied().unwrap_or(Reply::Takes(USUAL));
        run(64, 16, script).await.outcome.unwrap();
    }
}
