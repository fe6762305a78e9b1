# Prometheus rules, and the spec of the chart's PrometheusRule. Without the chart, put your URL of the page into each runbook_url.
groups:
  - name: sluice
    rules:
      - alert: SluiceCannotWrite
        expr: increase(sluice_sync_failures_total[2m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The kernel on {{ $labels.instance }} refuses the writes of {{ $labels.dataplane }}, so its Services are out of date.
          runbook_url: docs/troubleshooting.md#a-node-is-behind
      - alert: SluiceDown
        # An agent that never started has exported nothing, so it is recognised by its job.
        expr: up == 0 and on (job) (last_over_time(sluice_build_info[1d]) or up{job=~".*sluice.*"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.instance }} does not answer, so its Services are not kept up to date.
          runbook_url: docs/troubleshooting.md#a-node-is-behind
      - alert: SluiceNeverSynced
        expr: sluice_synced == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.instance }} has written no rules since it started. `sluice status` says why.
          runbook_url: docs/troubleshooting.md#a-node-is-behind
      - alert: SluiceCannotReachAPIServer
        expr: sluice_data_age_seconds > 120
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The source of {{ $labels.instance }} is unreachable or rejects its requests. Its last good state keeps serving.
          runbook_url: docs/troubleshooting.md#a-node-is-behind
      - alert: SluiceTableFull
        expr: increase(sluice_table_full_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.table }} table on {{ $labels.instance }} is full. `sluice status` says what follows from that.
          runbook_url: docs/troubleshooting.md#a-table-is-full
      - alert: SluiceRulesDamaged
        expr: increase(sluice_repairs_total[1h]) > 3
        labels: {severity: warning}
        annotations:
          summary: Another program on {{ $labels.instance }} keeps changing the state of {{ $labels.dataplane }}.
          runbook_url: docs/troubleshooting.md#another-program-flushes-the-rules
      - alert: SluiceFlowTableFilling
        expr: sluice_flows / sluice_flows_limit > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The flow table on {{ $labels.instance }} is nearly full, and will refuse new connections.
          runbook_url: docs/troubleshooting.md#a-table-is-full
      - alert: SluiceBackendsEjected
        expr: max_over_time(sluice_failover_ejected_backends[1m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Backends that Kubernetes holds ready do not answer {{ $labels.instance }}. `sluice status` names them.
          runbook_url: docs/troubleshooting.md#connections-time-out
      - alert: ServiceRejectsConnections
        expr: sum by (service_namespace, service_name) (rate(sluice_service_rejections_total{service_name!=""}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Service {{ $labels.service_namespace }}/{{ $labels.service_name }} has clients and no backend.
          runbook_url: docs/troubleshooting.md#connections-are-refused
      - alert: ServicesConflict
        expr: max(sluice_conflicts) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Two Services claim one address and port. `sluice status` names them.
          runbook_url: docs/troubleshooting.md#the-wrong-service-answers
