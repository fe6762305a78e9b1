# promtool test rules alerts_test.yaml
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="proxy", instance="healthy"}', values: 1x30}
      - {series: 'sluice_build_info{job="proxy", instance="healthy"}', values: 1x30}
      - {series: 'sluice_synced{job="proxy", instance="healthy"}', values: 0 1x29}
      - {series: 'sluice_data_age_seconds{job="proxy", instance="healthy"}', values: 30x30}
      # An API server that does not let a proxy read ServiceCIDRs refuses a request every five minutes.
      - {series: 'rest_client_requests_total{job="proxy", instance="healthy", code="403"}', values: 0+0.2x30}
      - {series: 'sluice_table_full_total{job="proxy", instance="healthy", table="affinity"}', values: 3x30}

      - {series: 'sluice_data_age_seconds{job="proxy", instance="forbidden"}', values: 0+60x30}
      - {series: 'sluice_synced{job="proxy", instance="unsynced"}', values: 0x30}
      - {series: 'sluice_table_full_total{job="proxy", instance="full", table="affinity"}', values: 0+2x30}

      - {series: 'up{job="proxy", instance="crashed"}', values: 1 0x29}
      - {series: 'up{job="sluice", instance="never-started"}', values: 0x30}
      - {series: 'up{job="other", instance="unrelated"}', values: 0x30}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="SluiceCannotReachAPIServer", instance="forbidden"}', value: 1}
          - {labels: '{alertname="SluiceNeverSynced", instance="unsynced"}', value: 1}
          - {labels: '{alertname="SluiceTableFull", instance="full"}', value: 1}
          - {labels: '{alertname="SluiceDown", instance="crashed"}', value: 1}
          - {labels: '{alertname="SluiceDown", instance="never-started"}', value: 1}
