# promtool test rules monitoring/alerts-test.yml
rule_files: [alerts.yml]
tests:
  - name: a healthy learner beside one in every kind of trouble
    interval: 1m
    input_series:
      - {series: 'streamcl_running{learner="well"}', values: 1x20}
      - {series: 'streamcl_running{learner="ill"}', values: 0x20}
      - {series: 'streamcl_source_connected{learner="well"}', values: 1x20}
      - {series: 'streamcl_source_connected{learner="ill"}', values: 0x20}
      - {series: 'streamcl_checkpoint_failures_total{learner="well"}', values: 0x20}
      - {series: 'streamcl_checkpoint_failures_total{learner="ill"}', values: 0+2x20}
      - {series: 'streamcl_checkpoint_age_seconds{learner="well"}', values: 12x20}
      - {series: 'streamcl_checkpoint_age_seconds{learner="ill"}', values: 0+60x20}
      - {series: 'streamcl_staleness_seconds{learner="well"}', values: 12x20}
      - {series: 'streamcl_staleness_seconds{learner="ill"}', values: 0+60x20}
      - {series: 'streamcl_queue_capacity{learner="well"}', values: 1024x20}
      - {series: 'streamcl_queue_capacity{learner="ill"}', values: 1024x20}
      - {series: 'streamcl_queue_depth{learner="well"}', values: 30x20}
      - {series: 'streamcl_queue_depth{learner="ill"}', values: 770x20}
      - {series: 'streamcl_samples_total{learner="well"}', values: 0+100x20}
      - {series: 'streamcl_samples_total{learner="ill"}', values: 0+100x20}
      - {series: 'streamcl_rejected_total{learner="well",reason="invalid"}', values: 0+1x20}
      - {series: 'streamcl_rejected_total{learner="ill",reason="invalid"}', values: 0+9x20}
      - {series: 'streamcl_missing_columns{learner="well"}', values: 0x20}
      - {series: 'streamcl_missing_columns{learner="ill"}', values: 1x20}
      - {series: 'streamcl_named_failed{learner="well"}', values: 0x20}
      - {series: 'streamcl_named_failed{learner="ill"}', values: 1x20}
      - {series: 'streamcl_warnings{learner="well"}', values: 0x20}
      - {series: 'streamcl_warnings{learner="ill"}', values: 1x20}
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
          - {labels: '{learner="ill"}', value: 12}
  - name: a server that dies beside one that lives, for longer than an hour
    interval: 1m
    input_series:
      - {series: 'up{job="j",instance="lives"}', values: 1x120}
      - {series: 'up{job="j",instance="dies"}', values: 1x4 0x115}
      - {series: 'up{job="other",instance="unrelated"}', values: 0x120}
      - {series: 'streamcl_running{job="j",instance="lives",learner="a"}', values: 1x120}
      - {series: 'streamcl_samples_total{job="j",instance="lives",learner="a"}', values: 1x120}
      - {series: 'streamcl_running{job="j",instance="dies",learner="b"}', values: 1x4 stale}
      - {series: 'streamcl_samples_total{job="j",instance="dies",learner="b"}', values: 1x4 stale}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 4m, exp_samples: []}
      - expr: group by (instance) (ALERTS{alertname="StreamclDown",alertstate="firing"})
        eval_time: 7m
        exp_samples: [{labels: '{instance="dies"}', value: 1}]
      - expr: group by (instance) (ALERTS{alertname="StreamclDown",alertstate="firing"})
        eval_time: 110m
        exp_samples: [{labels: '{instance="dies"}', value: 1}]
