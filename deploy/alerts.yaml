# Prometheus rules for vLLM servers that run kvferry. docs/fleet.md says how to load them.
groups:
  - name: kvferry
    rules:
      # A counter appears with its first event, which `increase` does not see. So each of these
      # takes the whole value of a series that is new, and the increase of any other.
      - record: kvferry:failed_loads:increase5m
        expr: |
          vllm:kvferry_connector_failed_loads_total
            unless last_over_time(vllm:kvferry_connector_failed_loads_total[5m] offset 5m)
            or increase(vllm:kvferry_connector_failed_loads_total[5m])
      - record: kvferry:unusable_tickets:increase5m
        expr: |
          vllm:kvferry_connector_unusable_tickets_total
            unless last_over_time(vllm:kvferry_connector_unusable_tickets_total[5m] offset 5m)
            or increase(vllm:kvferry_connector_unusable_tickets_total[5m])
      - record: kvferry:refused_offers:increase5m
        expr: |
          vllm:kvferry_connector_refused_offers_total
            unless last_over_time(vllm:kvferry_connector_refused_offers_total[5m] offset 5m)
            or increase(vllm:kvferry_connector_refused_offers_total[5m])
      - record: kvferry:refused_links:increase5m
        expr: |
          vllm:kvferry_refused_links_total
            unless last_over_time(vllm:kvferry_refused_links_total[5m] offset 5m)
            or increase(vllm:kvferry_refused_links_total[5m])
      - record: kvferry:releases:increase5m
        expr: |
          vllm:kvferry_releases_total
            unless last_over_time(vllm:kvferry_releases_total[5m] offset 5m)
            or increase(vllm:kvferry_releases_total[5m])
      - record: kvferry:fallbacks:increase5m
        expr: |
          vllm:kvferry_fallbacks_total
            unless last_over_time(vllm:kvferry_fallbacks_total[5m] offset 5m)
            or increase(vllm:kvferry_fallbacks_total[5m])
      - record: kvferry:slow_pulls:increase5m
        expr: |
          vllm:kvferry_slow_pulls_total
            unless last_over_time(vllm:kvferry_slow_pulls_total[5m] offset 5m)
            or increase(vllm:kvferry_slow_pulls_total[5m])
      - record: kvferry:disk_errors:increase5m
        expr: |
          vllm:kvferry_connector_disk_errors_total
            unless last_over_time(vllm:kvferry_connector_disk_errors_total[5m] offset 5m)
            or increase(vllm:kvferry_connector_disk_errors_total[5m])
      - record: kvferry:disk_lost_blocks:increase5m
        expr: |
          vllm:kvferry_connector_disk_lost_blocks_total
            unless last_over_time(vllm:kvferry_connector_disk_lost_blocks_total[5m] offset 5m)
            or increase(vllm:kvferry_connector_disk_lost_blocks_total[5m])

      - alert: KvferryLoadsFail
        expr: sum by (instance, reason) (kvferry:failed_loads:increase5m{reason!="cancelled"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "Loads of KV fail on {{ $labels.instance }}: {{ $labels.reason }}"
          description: >-
            These requests fail, unless kv_load_failure_policy is recompute. The server's log has
            "a load failed" with each cause.

      - alert: KvferryIncompatible
        expr: sum by (instance) (kvferry:unusable_tickets:increase5m{reason="incompatible"}) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} gets tickets for another model's KV"
          description: >-
            A prefill's fingerprint or cache layout is not this decode's, so decode computes those
            prompts. Its log says what differs. This is expected only while weights are rolled out.

      - alert: KvferryPrefillUnreachable
        expr: sum by (instance) (kvferry:unusable_tickets:increase5m{reason="peer_lost"}) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach a prefill"
          description: >-
            The prefill is down or hung, or one of its ports is blocked, so decode computes its
            prompts. Decode's log names the address.

      # A spent ticket is ordinary: a retry, or a late sample of a request with n > 1. So is a turn
      # that comes back to prefill with a rewritten history, or after its decode has let the KV go.
      - alert: KvferryTicketsUnusable
        expr: |
          sum by (instance, reason) (
            kvferry:unusable_tickets:increase5m{reason!~"incompatible|peer_lost|spent_ticket"}
              unless (
                kvferry:unusable_tickets:increase5m{reason=~"expired|withdrawn|digest_mismatch"}
                  and on (instance) vllm:kvferry_returning_requests_total
              )
          ) >= 3
            > on (instance) group_left
              0.05 * sum by (instance) (increase(vllm:request_success_total[5m]))
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use many of its tickets: {{ $labels.reason }}"
          description: >-
            It computes over 5% of its prompts a second time. docs/troubleshooting.md has the cure
            for each reason.

      - alert: KvferryOffersRefused
        expr: |
          sum by (instance) (kvferry:refused_offers:increase5m) >= 3
            > 0.05 * sum by (instance) (increase(vllm:request_success_total[5m]))
            unless on (instance) max_over_time(vllm:kvferry_draining[6m]) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} returns no ticket for many prefills"
          description: >-
            Decode computes those prompts again. The server's log has "no ticket" with each cause.

      - alert: KvferryLinksRefused
        expr: sum by (instance, reason) (kvferry:refused_links:increase5m{reason!="peer_lost"}) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} turns peers away: {{ $labels.reason }}"
          description: >-
            "untrusted" is a peer with another secret. The server's log names its address.

      # A decode that keeps KV for the next turn does so for minutes, and often in vain.
      - alert: KvferryHoldsExpire
        expr: |
          sum by (instance) (kvferry:releases:increase5m{cause="expired"}) >= 3
            > 0.05 * sum by (instance) (kvferry:releases:increase5m)
            unless on (instance) vllm:kvferry_kept_sequences_total
        labels: {severity: warning}
        annotations:
          summary: "Nobody comes for many of the holds on {{ $labels.instance }}"
          description: >-
            Each keeps its blocks for a whole lease. Tickets do not reach decode, or decode cannot
            reach this prefill.

      - alert: KvferryHoldIsOld
        expr: |
          max by (instance) (vllm:kvferry_oldest_hold_seconds) > 60
            unless on (instance) vllm:kvferry_kept_sequences_total
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has held a request's blocks for over a minute"
          description: >-
            A decode keeps renewing it, and is overloaded, paused or stuck. `kvferry status` lists
            the hold, and `kvferry release` ends it.

      - alert: KvferryDrainForgotten
        expr: max by (instance) (vllm:kvferry_draining) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has been draining for 15 minutes"
          description: It returns no tickets. Stop it, or run `kvferry drain --cancel`.

      - alert: KvferryFallback
        expr: sum by (instance, transport) (kvferry:fallbacks:increase5m) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has passed over {{ $labels.transport }}"
          description: >-
            It uses a slower path or has lost a rail, and may stay so after this alert has ended.
            Its log has "falling back" with the cause.

      - alert: KvferryPullsSlow
        expr: |
          sum by (instance, stage) (kvferry:slow_pulls:increase5m) >= 3
            > on (instance) group_left
              0.05 * sum by (instance) (increase(vllm:kvferry_pulls_total[5m]))
        labels: {severity: warning}
        annotations:
          summary: "Many pulls of {{ $labels.instance }} are slow at {{ $labels.stage }}"
          description: >-
            "reading" points to the link, and the other stages to a prefill that is slow to answer.
            The server's log has "far slower" with the producer's address.

      - alert: KvferryOffloadChurns
        expr: |
          sum by (instance, connector) (
            increase(vllm:kvferry_connector_evicted_blocks_total[30m])
          ) >= 100
            unless
              sum by (instance, connector) (increase(vllm:kvferry_connector_loaded_bytes_total[30m]))
                > 0.05 * sum by (instance, connector) (
                  increase(vllm:kvferry_connector_saved_bytes_total[30m])
                )
        labels: {severity: info}
        annotations:
          summary: "The offload store of {{ $labels.instance }} evicts blocks that it never loaded"
          description: >-
            It is full, and under 5% of what it saves is loaded again. Raise its size, or remove it
            if prompts do not repeat.

      - alert: KvferryDiskFails
        expr: sum by (instance, reason) (kvferry:disk_errors:increase5m) > 0
        labels: {severity: warning}
        annotations:
          summary: "The offload disk of {{ $labels.instance }} fails: {{ $labels.reason }}"
          description: >-
            Requests are still answered, but compute what the disk would have supplied. The
            server's log has the first error of each kind.

      # A missing file is ordinary where servers share a folder, since each evicts from it.
      - alert: KvferryDiskDamaged
        expr: sum by (instance) (kvferry:disk_lost_blocks:increase5m{reason="damaged"}) > 0
        labels: {severity: warning}
        annotations:
          summary: "The offload disk of {{ $labels.instance }} has damaged records"
          description: >-
            None was used. A few may follow a loss of power; otherwise suspect the drive, and verify
            the folder with `kvferry store`.

      # The gauge of an idle server stands still.
      - alert: KvferryNoPeers
        expr: |
          min by (instance) (vllm:kvferry_connector_usable_peers) == 0
            and sum by (instance) (increase(vllm:request_success_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} can use none of its peers"
          description: >-
            They are down or blocked, or have other weights or block hashes, or their name has no
            other address. The server's log has "without a peer" with each cause.
