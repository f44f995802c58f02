//! Prints each figure as it is measured, and at the end the median of its runs.

use std::{cell::RefCell, fmt, time::Duration};

#[derive(Clone, Copy)]
pub enum Figure {
    /// Ours, and its floor or stock.
    Ratio(Duration, Duration),
    Time(Duration),
    Number(f64),
}

impl Figure {
    fn value(self) -> f64 {
        match self {
            Self::Ratio(ours, floor) => ours.div_duration_f64(floor),
            Self::Time(time) => time.as_secs_f64(),
            Self::Number(number) => number,
        }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Ratio(ours, floor) => write!(f, "{:.2} ({ours:.2?} ÷ {floor:.2?})", self.value()),
            Self::Time(time) => write!(f, "{time:.2?}"),
            Self::Number(number) => write!(f, "{number:.2}"),
        }
    }
}

struct Row {
    section: String,
    name: String,
    runs: Vec<Figure>,
}

#[derive(Default)]
pub struct Figures {
    section: RefCell<String>,
    rows: RefCell<Vec<Row>>,
}

impl Figures {
    pub fn begin(&self, section: &str) {
        println!("\n{section}");
        self.section.replace(section.to_owned());
    }

    pub fn record(&self, name: &str, figure: Figure) {
        println!("  {name}: {figure}");
        let (section, mut rows) = (self.section.borrow().clone(), self.rows.borrow_mut());
        match rows.iter_mut().find(|row| row.section == section && row.name == name) {
            Some(row) => row.runs.push(figure),
            None => rows.push(Row { section, name: name.to_owned(), runs: vec![figure] }),
        }
    }

    pub fn peak_memory(&self, name: &str, pid: u32) {
        let kib = crate::support::process::memory_kib(pid, "VmHWM");
        self.record(&format!("peak memory of {name}, MiB"), Figure::Number(kib as f64 / 1024.0));
    }

    pub fn print_medians(self) {
        println!("\nThe median of each figure, and in brackets the lowest and the highest");
        for section in self.rows.into_inner().chunk_by_mut(|a, b| a.section == b.section) {
            println!("\n{}", section[0].section);
            for Row { name, runs, .. } in section {
                runs.sort_by(|a, b| a.value().total_cmp(&b.value()));
                let short = |figure: Figure| match figure {
                    Figure::Ratio(..) => Figure::Number(figure.value()),
                    figure => figure,
                };
                let (lowest, highest) = (short(runs[0]), short(runs[runs.len() - 1]));
                println!("  {name}: {} [{lowest}, {highest}]", runs[runs.len() / 2]);
            }
        }
    }
}

/// By nearest rank.
pub fn percentile(percent: usize, times: impl IntoIterator<Item = Duration>) -> Duration {
    let mut times: Vec<_> = times.into_iter().collect();
    times.sort();
    times[(times.len() * percent).div_ceil(100) - 1]
}
