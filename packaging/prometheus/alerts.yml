# Alerts for the metrics of `sdp stats --openmetrics --all-namespaces`.
groups:
  - name: sdp
    rules:
      - alert: SdpDeviceFailing
        expr: increase(sdp_device_faults_total[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Connections keep failing on {{ $labels.device }}. `sdp status` has the last cause and peer.

      - alert: SdpStreamsReset
        expr: >-
          increase(sdp_resets_by_device_error_total[5m]) + increase(sdp_resets_by_device_removal_total[5m])
          + increase(sdp_timeouts_total[5m]) > 0
        labels:
          severity: critical
        annotations:
          summary: RDMA has failed under streams in {{ $labels.namespace }} that cannot go back to TCP.

      - alert: SdpUpgradesFailing
        expr: >-
          increase(sdp_stayed_tcp_total{reason=~"device_failed|no_resources|port_taken|probe_failed"}[15m]) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Busy streams in {{ $labels.namespace }} stay on TCP, for {{ $labels.reason }}. Run `sdp check`.

      - alert: SdpDeviceLeftDrained
        expr: sdp_device_drained == 1
        for: 4h
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.device }} is still drained. Run `sdp resume`."
