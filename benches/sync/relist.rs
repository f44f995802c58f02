//! Lag while the cluster that is written to is listed again, and during the whole refresh that follows.

use std::{
    net::{Shutdown, TcpStream},
    time::{Duration, Instant},
};

use tokio::time::sleep;

use crate::{
    PATIENCE,
    changes::{Bench, Direction, SAMPLES, Sample},
    figures::{Figure, percentile},
    support::{SECOND, daemon::Daemon, lab::Lab, within},
};

/// More than any change brings, and less than a page.
const LIST_BYTES: u64 = 1 << 20;

/// Shuts the process's connections to a port down, as a load balancer's restart would.
#[cfg(target_os = "linux")]
fn cut(pid: u32, port: u16) {
    use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
    let process = pidfd_open(Pid::from_raw(pid as i32).unwrap(), PidfdFlags::empty()).unwrap();
    let numbers = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let numbers = numbers.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let files = numbers.filter_map(|number| pidfd_getfd(&process, number, PidfdGetfdFlags::empty()).ok());
    let sockets =
        files.map(TcpStream::from).filter(|file| file.peer_addr().is_ok_and(|to| to.port() == port));
    let count = sockets.filter(|socket| socket.shutdown(Shutdown::Both).is_ok()).count();
    assert!(count > 0, "the benchmark needs the right to trace its children");
}

#[cfg(not(target_os = "linux"))]
fn cut(_: u32, _: u16) {
    panic!("the benchmark needs Linux");
}

/// By the kernel's own count for the process's open connections to a port.
fn bytes_received(pid: u32, port: u16) -> u64 {
    let mut sockets = std::process::Command::new("ss");
    sockets.args(["-HOntip", "state", "established", &format!("dport = :{port}")]);
    let output = String::from_utf8(sockets.output().expect("iproute2's ss").stdout).unwrap();
    let words =
        output.lines().filter(|line| line.contains(&format!("pid={pid},"))).flat_map(str::split_whitespace);
    words.filter_map(|word| word.strip_prefix("bytes_received:")?.parse::<u64>().ok()).sum()
}

fn logged(daemon: &Daemon, message: &str) -> usize {
    daemon.process.log().matches(&format!(r#""message":"{message}"#)).count()
}

async fn logs_more(daemon: &Daemon, message: &str, than: usize) -> Instant {
    within(PATIENCE, message, async || (logged(daemon, message) > than).then(Instant::now)).await
}

/// `at_rest` is the median lag down and up.
pub async fn measure(bench: &Bench<'_>, daemon: &Daemon, lab: &Lab, at_rest: [Duration; 2]) {
    let record = |when: &str, samples: &[Sample], at_rest| {
        println!("  {} samples {when}", samples.len());
        let lag = percentile(99, samples.iter().map(|sample| sample.lag));
        let floor = percentile(99, samples.iter().map(|sample| sample.floor));
        let name = format!("99th percentile of lag {when}");
        bench.figures.record(&format!("{name} ÷ the median at rest"), Figure::Ratio(lag, at_rest));
        bench.figures.record(&format!("{name} ÷ that of two direct writes"), Figure::Ratio(lag, floor));
    };
    let mut in_refresh = Vec::new();
    for ((direction, target), at_rest) in Direction::BOTH.into_iter().zip([&lab.host, &lab.virt]).zip(at_rest)
    {
        let (mut changes, mut in_list) = (bench.changes(direction).await, Vec::new());
        while in_list.len() < SAMPLES {
            let (connections, pid, port) = (logged(daemon, "connected"), daemon.process.id(), target.port);
            cut(pid, port);
            within(60 * SECOND, "a list", async || (bytes_received(pid, port) > LIST_BYTES).then_some(()))
                .await;
            let (samples, (listed, refresh)) = changes
                .sample_during(async {
                    let listed = logs_more(daemon, "connected", connections).await;
                    // The daemon's own pause before it refreshes.
                    sleep(SECOND * 9 / 10).await;
                    (listed, listed + SECOND..logs_more(daemon, "summary", logged(daemon, "summary")).await)
                })
                .await;
            in_list.extend(samples.iter().filter(|sample| sample.began < listed));
            in_refresh.extend(samples.iter().filter(|sample| refresh.contains(&sample.began)));
        }
        record(&format!("{direction}, while its target is relisted"), &in_list, at_rest);
    }
    if !in_refresh.is_empty() {
        record("during a refresh of every pair", &in_refresh, (at_rest[0] + at_rest[1]) / 2);
    }
}
