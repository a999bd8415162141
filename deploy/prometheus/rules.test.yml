# promtool test rules rules.test.yml
rule_files: [rules.yml]
tests:
  - interval: 1m
    input_series:
      - series: up{job="emberd",instance="a"}
        values: 1x9 0x20
    alert_rule_test:
      - {alertname: EmberdDown, eval_time: 11m, exp_alerts: []}
      - alertname: EmberdDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, job: emberd}
            exp_annotations:
              summary: emberd does not answer Prometheus.

  - interval: 1m
    input_series:
      - series: emberd_engine_up{instance="a"}
        values: 1x9 0x20
    alert_rule_test:
      - {alertname: EmberdEngineDown, eval_time: 11m, exp_alerts: []}
      - alertname: EmberdEngineDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: The container engine does not answer.

  - interval: 1m
    input_series:
      - series: emberd_failures_total{instance="a",kind="internal"}
        values: 0+1x10 30+20x20
      - series: emberd_failures_total{instance="a",kind="busy"}
        values: 0+50x30
      - series: emberd_requests_total{instance="a"}
        values: 0+200x30
    alert_rule_test:
      - {alertname: EmberdFailing, eval_time: 14m, exp_alerts: []}
      - alertname: EmberdFailing
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: Over 1% of requests fail by emberd's own fault.

  - interval: 1m
    input_series:
      - series: emberd_pool_failed_starts_total{instance="a",profile="data"}
        values: 0 1x9 7+6x20
    alert_rule_test:
      - {alertname: EmberdContainersDoNotStart, eval_time: 10m, exp_alerts: []}
      - alertname: EmberdContainersDoNotStart
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, profile: data}
            exp_annotations:
              summary: A profile's containers keep failing to start.

  - interval: 1m
    input_series:
      - series: emberd_pool_destroyed_total{instance="a",reason="lost"}
        values: 0x9 1+1x20
      - series: emberd_pool_destroyed_total{instance="a",reason="spent"}
        values: 0+9x30
    alert_rule_test:
      - {alertname: EmberdContainersLost, eval_time: 12m, exp_alerts: []}
      - alertname: EmberdContainersLost
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Containers die, or fail their checks.

  - interval: 1m
    input_series:
      - series: emberd_failures_total{instance="a",kind="busy"}
        values: 0x9 5+5x20
    alert_rule_test:
      - {alertname: EmberdRefusing, eval_time: 15m, exp_alerts: []}
      - alertname: EmberdRefusing
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: busy}
            exp_annotations:
              summary: Requests are refused at a queue, rate or sandbox limit.

  - interval: 1m
    input_series:
      - series: emberd_run_queue_seconds_bucket{instance="a",le="5"}
        values: 0+10x10 101+1x20
      - series: emberd_run_queue_seconds_bucket{instance="a",le="30"}
        values: 0+10x30
      - series: emberd_run_queue_seconds_bucket{instance="a",le="+Inf"}
        values: 0+10x30
    alert_rule_test:
      - {alertname: EmberdQueueSlow, eval_time: 15m, exp_alerts: []}
      - alertname: EmberdQueueSlow
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: One request in ten waits over 5 s for its sandbox.

  - interval: 1m
    input_series:
      - series: emberd_alerts_total{instance="a",kind="denied_host"}
        values: 0x9 1x20
    alert_rule_test:
      - {alertname: EmberdSuspiciousActivity, eval_time: 9m, exp_alerts: []}
      - alertname: EmberdSuspiciousActivity
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: denied_host}
            exp_annotations:
              summary: emberd raised an alert. Its audit log names the caller.

  - interval: 1m
    input_series:
      - series: emberd_sink_failing{instance="a",sink="audit"}
        values: 0x9 1x20
    alert_rule_test:
      - {alertname: EmberdSinkFailing, eval_time: 13m, exp_alerts: []}
      - alertname: EmberdSinkFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, sink: audit}
            exp_annotations:
              summary: The audit log, the collector or the webhook takes nothing.

  - interval: 1m
    input_series:
      - series: emberd_sink_lost_total{instance="a",sink="audit"}
        values: 0x9 3x20
      - series: emberd_sink_lost_total{instance="a",sink="traces"}
        values: 0+1x30
    alert_rule_test:
      - {alertname: EmberdAuditRecordsLost, eval_time: 9m, exp_alerts: []}
      - alertname: EmberdAuditRecordsLost
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, sink: audit}
            exp_annotations:
              summary: Audit records were lost.

  - interval: 1m
    input_series:
      - series: emberd_reload_failed{instance="a"}
        values: 0x9 1x20
    alert_rule_test:
      - {alertname: EmberdReloadFailed, eval_time: 13m, exp_alerts: []}
      - alertname: EmberdReloadFailed
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The last reload was refused, so the old settings are in force.

  - interval: 1m
    input_series:
      - series: process_open_fds{job="emberd",instance="a"}
        values: 10x9 90x20
      - series: process_max_fds{job="emberd",instance="a"}
        values: 100x30
    alert_rule_test:
      - {alertname: EmberdDescriptorsLow, eval_time: 13m, exp_alerts: []}
      - alertname: EmberdDescriptorsLow
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, job: emberd}
            exp_annotations:
              summary: The daemon has used 80% of its descriptors.
