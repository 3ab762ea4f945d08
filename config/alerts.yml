# Prometheus alert rules for edged. They expect a scrape job named edged.
groups:
  - name: edged
    rules:
      - alert: EdgedDown
        expr: up{job="edged"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "edged on {{ $labels.instance }} does not answer. Run `edgectl doctor` there."

      - alert: EdgedModelNotServing
        expr: edged_model_state{state=~"not_ready|set_aside|failed"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} is {{ $labels.state }}. `edgectl status` says why."

      - alert: EdgedRequestsFailing
        expr: >-
          sum by (instance, model) (rate(edged_request_errors_total[5m]))
          / sum by (instance, model) (rate(edged_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the requests to {{ $labels.model }} fail."

      # Drop this one for machines with no GPU.
      - alert: EdgedModelOnCpu
        expr: edged_model_backend{backend="cpu"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} is served by the CPU. `edgectl status` says why."

      # The reasons left out are expected ones, or have an alert of their own.
      - alert: EdgedRequestsFallingBack
        expr: >-
          sum by (instance, model) (rate(edged_fallbacks_total{reason!~"building|slower|unsupported|no_gpu"}[10m]))
          / sum by (instance, model) (rate(edged_requests_total[10m])) > 0.2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Over 20% of the requests to {{ $labels.model }} miss its engines."

      # The share moves only with requests, so it stays low after a build until more come. The last line leaves that out.
      - alert: EdgedTensorRTShareLow
        expr: >-
          edged_model_tensorrt_request_ratio < 0.5
          and on (instance, model) edged_model_backend{backend="tensorrt"} == 1
          and on (instance, model) rate(edged_requests_total{backend!="tensorrt"}[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Under half of the recent requests to {{ $labels.model }} ran on TensorRT. `edgectl status` says why."

      - alert: EdgedBuildFailed
        expr: increase(edged_builds_total{outcome="failed"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A build failed on {{ $labels.instance }}. `edgectl ps` shows which."

      - alert: EdgedRunnerRestarting
        expr: sum by (instance) (increase(edged_runner_restarts_total[15m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "The runner on {{ $labels.instance }} keeps being replaced. See `journalctl -u edged`."

      - alert: EdgedCacheDamaged
        expr: increase(edged_cache_misses_total{reason="damaged"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "An engine on {{ $labels.instance }} failed its checksum. The storage may be wearing out."

      # A board looks only once for each plan, and then builds, so one failure can be all that there is to see.
      - alert: EdgedSharedCacheLookupsFailing
        expr: >-
          sum by (instance) (increase(edged_remote_cache_lookups_total{outcome="failed"}[1h]))
          / sum by (instance) (increase(edged_remote_cache_lookups_total[1h])) > 0.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use the shared cache, so it builds. See `journalctl -u edged`."

      # A failed upload is tried again after 1, 10 and 60 minutes. The wait leaves time for the first two of those.
      - alert: EdgedSharedCacheUploadsFailing
        expr: >-
          sum by (instance) (increase(edged_remote_cache_uploads_total{outcome="failed"}[2h])) > 0
          unless sum by (instance) (increase(edged_remote_cache_uploads_total{outcome="done"}[2h])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot upload engines, so other boards build. See `journalctl -u edged`."

      - alert: EdgedMemoryLow
        expr: edged_memory_available_bytes / edged_memory_capacity_bytes < 0.08
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has under 8% of its memory free, so builds wait."

      - alert: EdgedModelsTakingTurns
        expr: sum by (instance) (rate(edged_evictions_total[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Models on {{ $labels.instance }} keep evicting each other. `edgectl ps` shows what each holds."

      - alert: EdgedBoardHot
        expr: max by (instance) (edged_temperature_celsius) > 90
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is above 90 °C. Check its cooling."
