# Rule tests for `promtool test rules`. Each alert must fire for its fault, and for no other.
rule_files:
  - ../../deploy/colibri-alerts.yml
evaluation_interval: 1m

tests:
  - name: a healthy server
    interval: 1m
    input_series:
      - {series: 'up{job="colibri"}', values: 1x100 0 1x100}
      - {series: colibri_integrity_failed, values: 0x200}
      - {series: colibri_degraded, values: 0x197 1x2}
      - {series: colibri_verification_timestamp_seconds, values: 0x4 300x59 3900x59 7500x75}
      - {series: colibri_verification_interval_seconds, values: 3600x200}
      - {series: colibri_verification_duration_seconds, values: 0x4 300x195}
      - {series: colibri_certificate_expiry_timestamp_seconds, values: 9000000x200}
      - {series: 'colibri_cosignature_age_seconds{witness="idle"}', values: 0+60x200}
      - {series: 'colibri_witness_failing{witness="idle"}', values: 0x100 1x3 0x95}
      - {series: colibri_queue_depth, values: 3x200}
      - {series: 'colibri_commit_seconds_bucket{le="0.01"}', values: 0+100x200}
      - {series: 'colibri_commit_seconds_bucket{le="+Inf"}', values: 0+100x200}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[200m])
        eval_time: 200m
        exp_samples: []

  - name: a failed check fires at once, and only one alert
    interval: 1m
    input_series:
      - {series: 'up{job="colibri"}', values: 1x10}
      - {series: colibri_integrity_failed, values: 0 1x9}
      - {series: colibri_degraded, values: 0 1x9}
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples: &integrity [{labels: '{alertname="ColibriIntegrityFailed"}', value: 1}]
      - {expr: *firing, eval_time: 10m, exp_samples: *integrity}

  - name: a failed scrape, then a job that was removed
    interval: 1m
    input_series:
      - {series: 'up{job="colibri"}', values: 0x5 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples: &down [{labels: '{alertname="ColibriDown"}', value: 1}]
      - {expr: *firing, eval_time: 15m, exp_samples: *down}

  - name: the other faults
    interval: 1m
    input_series:
      - {series: 'up{job="colibri"}', values: 1x200}
      - {series: colibri_integrity_failed, values: 0x200}
      - {series: colibri_degraded, values: 1x200}
      - {series: colibri_verification_timestamp_seconds, values: 60x100 0x99}
      - {series: colibri_verification_interval_seconds, values: 3600x200}
      - {series: colibri_verification_duration_seconds, values: 0x200}
      - {series: colibri_certificate_expiry_timestamp_seconds, values: 86400x200}
      - {series: 'colibri_cosignature_age_seconds{witness="w1"}', values: 0+60x200}
      - {series: 'colibri_witness_failing{witness="w1"}', values: 1x200}
      - {series: 'colibri_queue_depth{instance="a"}', values: 1024x200}
      - {series: 'colibri_commit_seconds_bucket{instance="b",le="1.0"}', values: 0x200}
      - {series: 'colibri_commit_seconds_bucket{instance="b",le="2.5"}', values: 0+9x200}
      - {series: 'colibri_commit_seconds_bucket{instance="b",le="+Inf"}', values: 0+9x200}
    promql_expr_test:
      - expr: *firing
        eval_time: 200m
        exp_samples:
          - {labels: '{alertname="ColibriDegraded"}', value: 1}
          - {labels: '{alertname="ColibriVerificationOverdue"}', value: 1}
          - {labels: '{alertname="ColibriNotWitnessed"}', value: 1}
          - {labels: '{alertname="ColibriCertificateExpiring"}', value: 1}
          - {labels: '{alertname="ColibriWritesSlow"}', value: 2}
