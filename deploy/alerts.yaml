# Prometheus alert rules for rawproxy. List this file under `rule_files`. The thresholds are a start: tune them.
groups:
  - name: rawproxy
    rules:
      # What clients get after failover, less what they caused themselves.
      - alert: RawproxyErrors
        expr: |
          sum by (route) (rate(rawproxy_exchanges_total{
            code=~"RATE_LIMIT|QUOTA_EXCEEDED|AUTH_FAILED|OVERLOADED|UPSTREAM_ERROR|TRUNCATED|TIMEOUT|INTERNAL"}[5m]))
          / sum by (route) (rate(rawproxy_exchanges_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.route }} fail"
          description: The admin page's recent failures give each one's target and reason.

      - alert: RawproxyTokensRefused
        expr: |
          sum(rate(rawproxy_exchanges_total{code="UNAUTHORIZED"}[5m])) / sum(rate(rawproxy_exchanges_total[5m])) > 0.25
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests have no valid token"
          description: A token may have expired or been changed. The admin page's recent failures name the callers' addresses.

      # These two fire even while failover or hedges hide the trouble from clients.
      - alert: RawproxyTargetFailing
        expr: max by (target) (avg_over_time(rawproxy_target_failing[5m])) > 0.5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.target }} fails a tenth of its attempts or more"
          description: The admin page gives the code, and the access log's attempts give each reason.

      - alert: RawproxyTargetSilent
        expr: max by (target) (avg_over_time(rawproxy_target_silent[5m])) > 0.5
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.target }} takes requests, but gives no output"
          description: Clients give up before our timeouts run out. Lower `timeouts.first_token`, or route around it.

      - alert: RawproxySlowFirstToken
        expr: |
          histogram_quantile(0.9, sum by (gen_ai_provider_name, gen_ai_request_model, le)
            (rate(gen_ai_server_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of streams from {{ $labels.gen_ai_provider_name }}/{{ $labels.gen_ai_request_model }} take over 10 s to start"
          description: Add replicas, or set `hedge` on the route. A model that thinks in silence needs a higher threshold.

      - alert: RawproxyStutter
        expr: histogram_quantile(0.9, sum by (target, le) (rate(rawproxy_longest_gap_seconds_bucket[5m]))) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of streams from {{ $labels.target }} stall for over 2.5 s"
          description: "`rawproxy probe` says whether the vendor or something in between is the cause."

      # The alert above counts a stream when it ends. This one also sees long streams while they run.
      - alert: RawproxyTargetStuttering
        expr: max by (target) (avg_over_time(rawproxy_target_stuttering[10m])) > 0.9
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "Streams from {{ $labels.target }} keep pausing for over half a second"
          description: "`flush: {mode: smooth}` evens out a vendor's lumps."

      - alert: RawproxyDeadKey
        expr: max by (provider, position) (rawproxy_key_dead) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Key {{ $labels.position }} of {{ $labels.provider }} is refused or out of credit"
          description: Replace it or add credit. The alert ends when the key works again, or leaves the config.

      # A cooldown lasts 15 s and is followed by a trial, so a broken target's gauge flickers.
      - alert: RawproxyTargetCooling
        expr: max by (target) (avg_over_time(rawproxy_target_resting[5m])) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.target }} is avoided most of the time"
          description: It keeps failing, or all its keys are rate-limited. The admin page says which.

      - alert: RawproxyBudgetNearlySpent
        expr: max by (client, quota) (rawproxy_quota_used_ratio{quota=~".+_per_(day|month)"}) >= 0.9
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.client }} has used {{ $value | humanizePercentage }} of its {{ $labels.quota }}"
          description: Its requests are refused at 100%, until the quota resets or is raised.

      - alert: RawproxyLoopLag
        expr: histogram_quantile(0.99, rate(rawproxy_loop_lag_seconds_bucket[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is short of CPU, and delays its streams"
          description: Add a worker, or lift the CPU limit.

      - alert: RawproxyWorkersFailing
        expr: increase(rawproxy_worker_exits_total[15m]) > 0 or rawproxy_workers_stuck > 0
        labels: {severity: warning}
        annotations:
          summary: "A worker of {{ $labels.instance }} has died or is stuck"
          description: It is replaced, and its streams are lost. Standard error says how it ended.

      - alert: RawproxyStoreDown
        expr: rawproxy_store_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach its store"
          description: Traffic goes on, but processes do not see each other's counts, and tickets fail.

      - alert: RawproxyReloadRefused
        expr: rawproxy_config_ok == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused its new config"
          description: It runs on the old one, and may not survive a restart. /status has the error.
