//! What a daemon tells its operator: its audit log and its metrics.

use std::fs;

use serde_json::Value;

use crate::{Home, eventually};

impl Home {
    /// The whole lines of the audit log, so far.
    pub fn audit(&self) -> Vec<Value> {
        let text = fs::read(self.state_dir().join("audit.jsonl")).unwrap_or_default();
        let lines = text.split_inclusive(|&byte| byte == b'\n').filter(|it| it.ends_with(b"\n"));
        lines.map(|line| serde_json::from_slice(line).expect("each line is JSON")).collect()
    }

    /// Waits for the one record whose `field` has this value.
    #[track_caller]
    pub fn record(&self, field: &str, value: &str) -> Value {
        let matching = || self.audit().into_iter().filter(|record| record[field] == value);
        eventually(&format!("a record has {field} = {value}"), || matching().next().is_some());
        let mut found: Vec<Value> = matching().collect();
        assert_eq!(found.len(), 1, "{found:#?}");
        found.remove(0)
    }

    /// The sum of a metric's series that have all these labels, each written as `name=value`.
    #[track_caller]
    pub fn metric(&self, name: &str, labels: &[&str]) -> u64 {
        let text = self.http_on_socket().get("/metrics").text().replace('"', "");
        let samples =
            text.lines().filter_map(|line| line.rsplit_once(' ')).filter(|(series, _)| {
                let parts: Vec<&str> = series.split(['{', ',', '}']).collect();
                parts[0] == name && labels.iter().all(|label| parts.contains(label))
            });
        samples.map(|(_, value)| value.parse::<u64>().expect("a whole number")).sum()
    }
}
