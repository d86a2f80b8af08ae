# Prometheus alert rules. They assume that the scrape job is named streamrec.
groups:
  - name: streamrec
    rules:
      - alert: StreamrecDown
        expr: up{job="streamrec"} == 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "streamrec on {{ $labels.instance }} does not answer."
      - alert: StreamrecPipelineFailed
        expr: streamrec_pipeline_up == 0 or increase(streamrec_pipeline_failures_total[1h]) > 5
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.pipeline }} keeps failing. /readyz and the log give the cause."
      - alert: StreamrecNotReady
        expr: streamrec_pipeline_ready == 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.pipeline }} is not ready. Is its source mistyped or not mounted? /readyz says."
      - alert: StreamrecConfigRefused
        expr: streamrec_config_ok == 0
        labels: {severity: ticket}
        annotations:
          summary: "streamrec on {{ $labels.instance }} refused its new config, and would not start with it."
      - alert: StreamrecStorageFailing
        expr: streamrec_storage_errors > 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.pipeline }} cannot read or clean up its source, or write its destination."
      - alert: StreamrecStalled
        expr: time() - streamrec_last_poll_timestamp_seconds > 300
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.pipeline }} has stopped polling its source."
      - alert: StreamrecLagging
        expr: streamrec_lag_seconds > 600
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.pipeline }} is {{ $value | humanizeDuration }} behind."
      - alert: StreamrecFileQuarantined
        expr: streamrec_quarantined_files > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.pipeline }} gave up a damaged file. `streamrec status --pending DEST` names it."
      - alert: StreamrecFileUnfinished
        expr: streamrec_unfinished_files > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "A file of {{ $labels.pipeline }} ends inside a record. Its writer may have died."
      - alert: StreamrecFileLost
        expr: increase(streamrec_files_lost_total[1h]) > 0
        labels: {severity: page}
        annotations:
          summary: "A file of {{ $labels.pipeline }} was removed before all of it was read. The log names it."
      - alert: StreamrecImmutableFileChanged
        expr: increase(streamrec_files_changed_total[1h]) > 0
        labels: {severity: ticket}
        annotations:
          summary: "A file of {{ $labels.pipeline }} changed after it was read, and its new content is not read."
      - alert: StreamrecFileCopied
        expr: increase(streamrec_file_events_total{event="copy"}[1h]) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.pipeline }} read a copy of a file that it had read, so it has those records twice."
      - alert: StreamrecRejecting
        expr: increase(streamrec_skips_total[1h]) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.pipeline }} met bad records. `streamrec status DEST` counts its dead letters by reason."
      - alert: StreamrecErrorRateHigh
        expr: streamrec_error_rate > 0.05
        for: 15m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.pipeline }} rejects {{ $value | humanizePercentage }} of its records."
