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
      - alert: StreamrecStorageFailing
        expr: streamrec_storage_errors > 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.pipeline }} cannot read its source or write its destination."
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
      - alert: StreamrecSourceEmptied
        expr: streamrec_files == 0 and max_over_time(streamrec_files[1d]) > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "The source of {{ $labels.pipeline }} lists no files. Is its mount there?"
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
      - alert: StreamrecSkipping
        expr: increase(streamrec_skips_total[1h]) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.pipeline }} skipped data. The log has each range."
