groups:
  - name: streamcl
    rules:
      - alert: StreamclStopped
        expr: streamcl_running == 0
        labels: {severity: critical}
        annotations: {summary: Learning has stopped. The log has the cause.}
      # A dead process exports nothing, so this looks for what is missing.
      - alert: StreamclDown
        expr: >-
          (up == 0 and on (job, instance) last_over_time(streamcl_samples_total[7d]))
          or (last_over_time(streamcl_running[1h]) unless on (job, learner) streamcl_running)
          or absent(streamcl_samples_total)
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "A runner, server or replica no longer answers its scrapes."}
      - alert: StreamclBrokerLost
        expr: streamcl_source_connected == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The broker does not answer, so nothing is being learned."}
      - alert: StreamclReplicaStale
        expr: streamcl_staleness_seconds > 600
        labels: {severity: warning}
        annotations: {summary: A replica has had no news for ten minutes. Check it and its server.}
      - alert: StreamclCannotWrite
        expr: >-
          increase(streamcl_checkpoint_failures_total[10m]) > 0
          or increase(streamcl_rejected_total{reason="storage"}[10m]) > 0
        labels: {severity: critical}
        annotations: {summary: The state folder cannot be written. Check its disk.}
      - alert: StreamclCheckpointStale
        expr: streamcl_checkpoint_age_seconds > 600
        labels: {severity: warning}
        annotations: {summary: No checkpoint for ten minutes.}
      - alert: StreamclColumnsChanged
        expr: >-
          streamcl_missing_columns > 0
          or increase(streamcl_unknown_questions_total[10m]) > 10
        labels: {severity: warning}
        annotations: {summary: "A column was renamed or dropped. The status names it."}
      - alert: StreamclFallingBehind
        expr: avg_over_time(streamcl_queue_depth[5m]) / streamcl_queue_capacity > 0.5
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The queue stays full. Lower the FLOP budget, or set seconds_per_sample."}
      - alert: StreamclBadRecords
        expr: >-
          sum without (reason) (rate(streamcl_rejected_total{reason=~"invalid|unmatched"}[5m]))
          > 0.05 * rate(streamcl_samples_total[5m])
        for: 5m
        labels: {severity: warning}
        annotations: {summary: More than one record is refused for every twenty learned.}
      - alert: StreamclDrift
        expr: increase(streamcl_drift_alarms_total[15m]) > 0
        labels: {severity: info}
        annotations: {summary: The error rate has risen.}
      - alert: StreamclSlowPredictions
        expr: histogram_quantile(0.99, rate(streamcl_predict_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations: {summary: One prediction in a hundred takes over 250 ms.}
      - alert: StreamclLabelsMissing
        expr: streamcl_warnings > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Only some samples get a label. The status says more."}
      - alert: StreamclNamedLearnerFailed
        expr: streamcl_named_failed > 0
        labels: {severity: critical}
        annotations: {summary: "A named learner has stopped learning. /learners names it."}
