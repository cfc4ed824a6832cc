# For `promtool test rules`. Each alert fires for its cause, and not for what is ordinary.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'sdp_device_faults_total{device="bad"}', values: 0+1x60 }
      - { series: 'sdp_device_faults_total{device="once"}', values: 0x5 9x55 }
      - { series: 'sdp_resets_by_device_error_total{namespace="host"}', values: 0x9 1x50 }
      - { series: 'sdp_resets_by_device_removal_total{namespace="host"}', values: 0x60 }
      - { series: 'sdp_timeouts_total{namespace="host"}', values: 0x60 }
      - { series: 'sdp_resets_by_disconnect_total{namespace="host"}', values: 0+5x60 }
      - { series: 'sdp_stayed_tcp_total{namespace="host",reason="probe_failed"}', values: 0+1x60 }
      - { series: 'sdp_stayed_tcp_total{namespace="host",reason="young"}', values: 0+900x60 }
      - { series: 'sdp_device_drained{device="forgotten"}', values: 1x300 }
      - { series: 'sdp_device_drained{device="mended"}', values: 1x60 0x240 }
    alert_rule_test:
      - eval_time: 18m
        alertname: SdpDeviceFailing
        exp_alerts:
          - exp_labels: { device: bad, severity: warning }
            exp_annotations:
              summary: Connections keep failing on bad. `sdp status` has the last cause and peer.
      - { eval_time: 8m, alertname: SdpStreamsReset }
      - eval_time: 11m
        alertname: SdpStreamsReset
        exp_alerts:
          - exp_labels: { namespace: host, severity: critical }
            exp_annotations:
              summary: RDMA has failed under streams in host that cannot go back to TCP.
      - eval_time: 40m
        alertname: SdpUpgradesFailing
        exp_alerts:
          - exp_labels: { namespace: host, reason: probe_failed, severity: warning }
            exp_annotations:
              summary: Busy streams in host stay on TCP, for probe_failed. Run `sdp check`.
      - eval_time: 250m
        alertname: SdpDeviceLeftDrained
        exp_alerts:
          - exp_labels: { device: forgotten, severity: info }
            exp_annotations:
              summary: forgotten is still drained. Run `sdp resume`.
