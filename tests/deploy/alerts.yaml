# For `promtool test rules`: what takes too long on real servers, and what must not fire.
rule_files: [../../deploy/alerts.yaml]
tests:
  - name: a first event fires, ends after five minutes, and a later one fires again
    interval: 1m
    input_series:
      - series: vllm:kvferry_connector_failed_loads_total{instance="d",reason="transport"}
        values: _x20 1x19 2x10
    promql_expr_test:
      - {expr: &firing 'count by (alertname, instance) (ALERTS{alertstate="firing"})', eval_time: 19m}
      - expr: *firing
        eval_time: 20m
        exp_samples: &loads_fail
          - {labels: '{alertname="KvferryLoadsFail",instance="d"}', value: 1}
      - {expr: *firing, eval_time: 25m}
      - {expr: *firing, eval_time: 40m, exp_samples: *loads_fail}

  - name: missed scrapes do not make old events new, and a restart hides no new one
    interval: 1m
    input_series:
      - series: vllm:kvferry_connector_failed_loads_total{instance="d",reason="transport"}
        values: 7x19 stale _x2 7x16 stale _x12 1x9
    promql_expr_test:
      - {expr: *firing, eval_time: 23m}
      - {expr: *firing, eval_time: 26m}
      - {expr: *firing, eval_time: 53m, exp_samples: *loads_fail}

  - name: a busy fleet's ordinary mishaps fire nothing
    interval: 1m
    input_series:
      - {series: 'vllm:request_success_total{instance="s"}', values: 0+1000x60}
      - {series: 'vllm:kvferry_pulls_total{instance="s"}', values: 0+1000x60}
      - {series: 'vllm:kvferry_slow_pulls_total{instance="s",stage="reading"}', values: 0+10x60}
      - {series: 'vllm:kvferry_releases_total{instance="s",cause="read"}', values: 0+1000x60}
      - {series: 'vllm:kvferry_releases_total{instance="s",cause="expired"}', values: 0+10x60}
      - {series: 'vllm:kvferry_refused_links_total{instance="s",reason="peer_lost"}', values: 0+6x60}
      - {series: 'vllm:kvferry_connector_refused_offers_total{instance="s"}', values: 0+10x60}
      - {series: 'vllm:kvferry_oldest_hold_seconds{instance="s"}', values: 30x60}
      - series: vllm:kvferry_connector_failed_loads_total{instance="s",reason="cancelled"}
        values: 0+100x60
      - series: vllm:kvferry_connector_unusable_tickets_total{instance="s",reason="spent_ticket"}
        values: 0+500x60
      - series: vllm:kvferry_connector_unusable_tickets_total{instance="s",reason="expired"}
        values: 0+10x60
      - series: vllm:kvferry_connector_evicted_blocks_total{instance="s",connector="offload"}
        values: 0+900x60
      - series: vllm:kvferry_connector_saved_bytes_total{instance="s",connector="offload"}
        values: 0+1000x60
      - series: vllm:kvferry_connector_loaded_bytes_total{instance="s",connector="offload"}
        values: 0+100x60
      - series: vllm:kvferry_connector_disk_lost_blocks_total{instance="s",reason="evicted"}
        values: 0+900x60
      - series: vllm:kvferry_connector_disk_lost_blocks_total{instance="s",reason="missing"}
        values: 0+900x60
      - {series: 'vllm:kvferry_connector_usable_peers{instance="s"}', values: 1x34 0x5 1x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m}
      - {expr: *firing, eval_time: 45m}

  - name: a drain's refusals are expected, and it is forgotten only after a quarter of an hour
    interval: 1m
    input_series:
      - {series: 'vllm:kvferry_draining{instance="p"}', values: 0x9 1x19 0x19}
      - {series: 'vllm:request_success_total{instance="p"}', values: 0+100x50}
      - series: vllm:kvferry_connector_refused_offers_total{instance="p"}
        values: _x10 100+100x19 2000x19
    promql_expr_test:
      - {expr: *firing, eval_time: 24m}
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="KvferryDrainForgotten",instance="p"}', value: 1}
      - {expr: *firing, eval_time: 32m}

  - name: a server lacks peers only after ten minutes of requests without one
    interval: 1m
    input_series:
      - {series: 'vllm:kvferry_connector_usable_peers{instance="busy"}', values: 2x9 0x19 1x9}
      - {series: 'vllm:request_success_total{instance="busy"}', values: 0+100x40}
      - {series: 'vllm:kvferry_connector_usable_peers{instance="idle"}', values: 0x40}
      - {series: 'vllm:request_success_total{instance="idle"}', values: 1x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 19m}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KvferryNoPeers",instance="busy"}', value: 1}
      - {expr: *firing, eval_time: 30m}

  - name: KV that waits for the next turn excuses decode's holds and some of prefill's tickets
    interval: 1m
    input_series:
      - {series: 'vllm:kvferry_kept_sequences_total{instance="d"}', values: 0+100x20}
      - {series: 'vllm:request_success_total{instance="d"}', values: 0+100x20}
      - {series: 'vllm:kvferry_oldest_hold_seconds{instance="d"}', values: 470x20}
      - {series: 'vllm:kvferry_releases_total{instance="d",cause="expired"}', values: 0+50x20}
      - series: vllm:kvferry_connector_unusable_tickets_total{instance="d",reason="expired"}
        values: 0x10 50+50x9
      - {series: 'vllm:kvferry_returning_requests_total{instance="p"}', values: 0+50x20}
      - {series: 'vllm:request_success_total{instance="p"}', values: 0+100x20}
      - {series: 'vllm:kvferry_oldest_hold_seconds{instance="p"}', values: 1x10 70x9}
      - series: vllm:kvferry_connector_unusable_tickets_total{instance="p",reason="expired"}
        values: 0+10x20
      - series: vllm:kvferry_connector_unusable_tickets_total{instance="p",reason="withdrawn"}
        values: 0+10x20
      - series: vllm:kvferry_connector_unusable_tickets_total{instance="p",reason="digest_mismatch"}
        values: 0+10x20
      - series: vllm:kvferry_connector_unusable_tickets_total{instance="p",reason="foreign_ticket"}
        values: 0x10 20+20x9
    promql_expr_test:
      - {expr: *firing, eval_time: 10m}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KvferryTicketsUnusable",instance="d"}', value: 1}
          - {labels: '{alertname="KvferryTicketsUnusable",instance="p"}', value: 1}
          - {labels: '{alertname="KvferryHoldIsOld",instance="p"}', value: 1}
