groups:
  - name: colibri
    rules:
      - alert: ColibriIntegrityFailed
        expr: colibri_integrity_failed == 1
        labels:
          severity: critical
        annotations:
          summary: The log failed an integrity check. Keep a copy, and run `colibri verify`.

      - alert: ColibriDown
        expr: up{job="colibri"} == 0 or absent(up{job="colibri"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Prometheus cannot read the server's metrics. Check the server and the token.

      - alert: ColibriDegraded
        expr: colibri_degraded == 1 unless colibri_integrity_failed == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Health lists a problem, such as events that cannot be signed. Run `colibri status`.

      # Every start verifies, so a server that keeps restarting must not postpone this alert.
      - alert: ColibriVerificationOverdue
        expr: >
          time() - max_over_time(colibri_verification_timestamp_seconds[7d])
          > 2 * colibri_verification_interval_seconds + colibri_verification_duration_seconds
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: No verification has completed for two intervals. Read the server's log.

      # An idle log is submitted less often, so the age alone would be a false alarm.
      - alert: ColibriNotWitnessed
        expr: colibri_cosignature_age_seconds > 1800 and colibri_witness_failing == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A witness has not cosigned for 30 minutes, and submissions fail. Run `colibri witness list`.

      - alert: ColibriCertificateExpiring
        expr: colibri_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        labels:
          severity: warning
        annotations:
          summary: The certificate in use expires within 7 days. Replace it, and send SIGHUP.

      - alert: ColibriWritesSlow
        expr: >
          histogram_quantile(0.99, rate(colibri_commit_seconds_bucket[5m])) > 1
          or colibri_queue_depth > 512
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Commits take over a second, or their queue is half full. Check the disk.
