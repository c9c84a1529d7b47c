# promtool test rules monitoring/alerts-test.yml
rule_files: [alerts.yml]
tests:
  - name: a healthy learner beside one in every kind of trouble
    interval: 1m
    input_series:
      - {series: 'streamcl_running{learner="well"}', values: 1x20}
      - {series: 'streamcl_running{learner="ill"}', values: 0x20}
      - {series: 'streamcl_checkpoint_failures_total{learner="well"}', values: 0x20}
      - {series: 'streamcl_checkpoint_failures_total{learner="ill"}', values: 0+2x20}
      - {series: 'streamcl_checkpoint_age_seconds{learner="well"}', values: 12x20}
      - {series: 'streamcl_checkpoint_age_seconds{learner="ill"}', values: 0+60x20}
      - {series: 'streamcl_queue_capacity{learner="well"}', values: 1024x20}
      - {series: 'streamcl_queue_capacity{learner="ill"}', values: 1024x20}
      - {series: 'streamcl_queue_depth{learner="well"}', values: 30x20}
      - {series: 'streamcl_queue_depth{learner="ill"}', values: 770x20}
      - {series: 'streamcl_samples_total{learner="well"}', values: 0+100x20}
      - {series: 'streamcl_samples_total{learner="ill"}', values: 0+100x20}
      - {series: 'streamcl_rejected_total{learner="well",reason="invalid"}', values: 0+1x20}
      - {series: 'streamcl_rejected_total{learner="ill",reason="invalid"}', values: 0+9x20}
      - {series: 'streamcl_drift_alarms_total{learner="well"}', values: 3x20}
      - {series: 'streamcl_drift_alarms_total{learner="ill"}', values: 0x10 1x10}
      - {series: 'streamcl_predict_seconds_bucket{learner="well",le="0.1"}', values: 0+100x20}
      - {series: 'streamcl_predict_seconds_bucket{learner="well",le="+Inf"}', values: 0+100x20}
      - {series: 'streamcl_predict_seconds_bucket{learner="ill",le="0.5"}', values: 0+50x20}
      - {series: 'streamcl_predict_seconds_bucket{learner="ill",le="+Inf"}', values: 0+100x20}
    promql_expr_test:
      - expr: count by (learner) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{learner="ill"}', value: 7}
