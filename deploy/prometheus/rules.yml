# Alert rules for emberd. Two of them expect the scrape job to be named `emberd`.
groups:
  - name: emberd
    rules:
      - alert: EmberdDown
        expr: up{job="emberd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: emberd does not answer Prometheus.

      - alert: EmberdEngineDown
        expr: emberd_engine_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The container engine does not answer.

      - alert: EmberdFailing
        expr: |
          sum by (instance) (rate(emberd_failures_total{kind=~"internal|unavailable"}[5m]))
          / sum by (instance) (rate(emberd_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests fail by emberd's own fault.

      - alert: EmberdContainersDoNotStart
        expr: sum by (instance, profile) (increase(emberd_pool_failed_starts_total[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A profile's containers keep failing to start.

      - alert: EmberdContainersLost
        expr: sum by (instance) (increase(emberd_pool_destroyed_total{reason="lost"}[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: Containers die, or fail their checks.

      - alert: EmberdRefusing
        expr: increase(emberd_failures_total{kind="busy"}[2m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests are refused at a queue, rate or sandbox limit.

      - alert: EmberdQueueSlow
        expr: |
          histogram_quantile(0.9,
            sum by (instance, le) (rate(emberd_run_queue_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in ten waits over 5 s for its sandbox.

      - alert: EmberdSuspiciousActivity
        expr: increase(emberd_alerts_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: emberd raised an alert. Its audit log names the caller.

      - alert: EmberdSinkFailing
        expr: emberd_sink_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The audit log, the collector or the webhook takes nothing.

      - alert: EmberdAuditRecordsLost
        expr: increase(emberd_sink_lost_total{sink="audit"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Audit records were lost.

      - alert: EmberdReloadFailed
        expr: emberd_reload_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The last reload was refused, so the old settings are in force.

      - alert: EmberdDescriptorsLow
        expr: process_open_fds{job="emberd"} / process_max_fds > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The daemon has used 80% of its descriptors.
