//! What a piece of code logs about a pod.

use std::{cell::RefCell, sync::Once};

use tracing::{Event, Subscriber, field::Field};
use tracing_subscriber::{Layer, filter::dynamic_filter_fn, layer::Context, prelude::*};

thread_local! {
    /// `None` unless this thread is inside [`fields_logged_by`].
    static LINES: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

struct Capture;

impl<S: Subscriber> Layer<S> for Capture {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let mut fields = Vec::new();
        event.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            if !["message", "pod", "uid", "host_pod"].contains(&field.name()) {
                fields.push(format!("{field}={value:?}").replace('"', ""));
            }
        });
        LINES.with_borrow_mut(|lines| lines.get_or_insert_default().push(fields.join(" ")));
    }
}

/// Each line, less its message and the pod's names.
pub fn fields_logged_by(code: impl FnOnce()) -> Vec<String> {
    // A subscriber for this thread alone would miss a line that another thread has just reached without one.
    static SUBSCRIBE: Once = Once::new();
    SUBSCRIBE.call_once(|| {
        let is_capturing = dynamic_filter_fn(|_, _| LINES.with_borrow(Option::is_some));
        tracing_subscriber::registry().with(Capture.with_filter(is_capturing)).init();
    });
    LINES.set(Some(Vec::new()));
    code();
    LINES.take().unwrap_or_default()
}
