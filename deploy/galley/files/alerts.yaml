# A Prometheus rule file for a scrape job named galley. The chart narrows it to one release.
groups:
  - name: galley
    rules:
      - alert: GalleyDown
        expr: absent(vllm:num_requests_running{job="galley"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica has a running engine.
          description: All are loading, failing or out of reach. A failed start logs its cause last.

      - alert: GalleyModelDown
        expr: max by (namespace, job, model_name) (galley_model_up{job="galley"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: One of several models serves on no replica.
          description: It is loading, or fails to restart. Its lines in the log say which.

      - alert: GalleyReplicaUnreachable
        expr: up{job="galley"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica does not answer scrapes.
          description: Galley answers them even while it loads, so it is stopped or cut off.

      # The count of scrapes starts again with the server, however many frontends it has.
      - alert: GalleyRestarting
        expr: resets(galley_requests_total{job="galley",route="/metrics",status="200"}[1h]) >= 3
        labels: {severity: warning}
        annotations:
          summary: A replica has restarted three times in an hour.
          description: Galley exits when its engine dies or stalls. The previous log says which.

      - alert: GalleyErrors
        expr: |
          sum by (namespace, job) (rate(galley_requests_total{job="galley",route=~"/v1/.*",status=~"5.."}[5m]))
          / sum by (namespace, job) (rate(galley_requests_total{job="galley",route=~"/v1/.*"}[5m]))
          > 0.02
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 2% of requests fail on the server's side.
          description: The log has each failure, with its request id.

      - alert: GalleyOverloaded
        expr: |
          sum by (namespace, job) (rate(galley_refusals_total{job="galley",cause=~"limit_queue.*|overloaded"}[5m]))
          / sum by (namespace, job) (rate(galley_requests_total{job="galley",route=~"/v1/.*"}[5m]))
          > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of requests are refused because the queue is full.
          description: Add replicas. A longer queue would only make clients wait.

      - alert: GalleyQueueSlow
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, job, le) (rate(vllm:request_queue_time_seconds_bucket{job="galley"}[5m]))
          ) > 30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over 30 s before the engine starts it.
          description: Add replicas, or raise --max-num-seqs if the KV cache has room.

      - alert: GalleyCacheTooSmall
        expr: |
          sum by (namespace, job) (rate(vllm:num_preemptions_total{job="galley"}[10m]))
          / sum by (namespace, job) (rate(vllm:request_success_total{job="galley"}[10m]))
          > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The engine keeps dropping running requests and computing them again.
          description: The KV cache is full. Lower --max-num-seqs, or give each replica more GPUs.

      - alert: GalleyMtpNotPaying
        expr: |
          (
            sum by (namespace, job) (increase(galley_mtp_accepted_tokens_total{job="galley",position="0"}[15m]))
            / sum by (namespace, job) (increase(galley_mtp_drafted_tokens_total{job="galley",position="0"}[15m]))
            < 0.5
            or
            sum by (namespace, job) (increase(galley_mtp_accepted_tokens_total{job="galley",position="1"}[15m])) == 0
            and
            sum by (namespace, job) (increase(galley_mtp_drafted_tokens_total{job="galley",position="1"}[15m])) >= 100
          )
          and
          sum by (namespace, job) (increase(galley_mtp_drafted_tokens_total{job="galley",position="0"}[15m])) >= 1000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Too few of MTP's draft tokens are accepted for drafting to save time.
          description: See docs/guides/mtp.md for the causes; --mtp off stops the drafting.

      - alert: GalleyOcrLoops
        expr: |
          sum by (namespace, job) (increase(galley_ocr_loops_total{job="galley"}[30m]))
          / (sum by (namespace, job) (increase(galley_ocr_pages_total{job="galley"}[30m])) >= 100)
          > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of pages make the OCR model repeat itself.
          description: Each reply marks the pages that were cut short. Try another mode on them.
