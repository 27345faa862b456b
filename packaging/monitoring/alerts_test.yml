# Tests of alerts.yml. Each alert fires for the mount /bad, and stays silent for /good.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a restart is no disappearance
    interval: 1m
    input_series:
      - {series: 'gpufs_failed{instance="a", mountpoint="/bad"}', values: '0x5 stale'}
      - {series: 'gpufs_failed{instance="a", mountpoint="/good"}', values: '0x10 stale 0x70'}
    alert_rule_test:
      - {alertname: GpufsGone, eval_time: 9m, exp_alerts: []}
      - alertname: GpufsGone
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, mountpoint: /bad}
            exp_annotations:
              summary: '/bad on a no longer serves metrics. Unless it was unmounted, run gpufs doctor.'
      - {alertname: GpufsGone, eval_time: 70m, exp_alerts: []}

  - name: a mount that has failed
    interval: 1m
    input_series:
      - {series: 'gpufs_failed{instance="a", mountpoint="/bad"}', values: '0 0 1'}
      - {series: 'gpufs_failed{instance="a", mountpoint="/good"}', values: '0x2'}
    alert_rule_test:
      - {alertname: GpufsFailed, eval_time: 1m, exp_alerts: []}
      - alertname: GpufsFailed
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, mountpoint: /bad}
            exp_annotations:
              summary: '/bad on a has turned read-only or stopped following. gpufs stats says why.'

  - name: lost writes
    interval: 1m
    input_series:
      - {series: 'gpufs_lost_bytes_total{instance="a", mountpoint="/bad"}', values: '0 0 4096x70'}
      - {series: 'gpufs_lost_bytes_total{instance="a", mountpoint="/good"}', values: '0x70'}
    alert_rule_test:
      - {alertname: GpufsDataLost, eval_time: 1m, exp_alerts: []}
      - alertname: GpufsDataLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, mountpoint: /bad}
            exp_annotations:
              summary: '/bad on a could not store mapped writes. gpufs stats names the files.'
      - {alertname: GpufsDataLost, eval_time: 65m, exp_alerts: []}

  - name: only EIO is an I/O error
    interval: 1m
    input_series:
      - {series: 'gpufs_errors_total{instance="a", mountpoint="/bad", errno="EIO"}', values: '0 0 1x20'}
      - {series: 'gpufs_errors_total{instance="a", mountpoint="/good", errno="EROFS"}', values: '0+9x20'}
      - {series: 'gpufs_ordinary_errors_total{instance="a", mountpoint="/good", errno="ENOENT"}', values: '0+999x20'}
    alert_rule_test:
      - {alertname: GpufsIOErrors, eval_time: 1m, exp_alerts: []}
      - alertname: GpufsIOErrors
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, mountpoint: /bad, errno: EIO}
            exp_annotations:
              summary: 'Programs get EIO from /bad on a. Read the daemon log, and run gpufs fsck.'
      - {alertname: GpufsIOErrors, eval_time: 20m, exp_alerts: []}

  - name: a full store
    interval: 1m
    input_series:
      - {series: 'gpufs_full{instance="a", mountpoint="/bad"}', values: '0 1 0'}
      - {series: 'gpufs_full{instance="a", mountpoint="/good"}', values: '0x2'}
    alert_rule_test:
      - {alertname: GpufsFull, eval_time: 0m, exp_alerts: []}
      - alertname: GpufsFull
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, mountpoint: /bad}
            exp_annotations:
              summary: '/bad on a refuses changes. Delete files or snapshots, or raise max_size.'
      - {alertname: GpufsFull, eval_time: 2m, exp_alerts: []}

  - name: little free space
    interval: 1m
    input_series:
      - {series: 'gpufs_free_bytes{instance="a", mountpoint="/bad"}', values: '4x15'}
      - {series: 'gpufs_disk_bytes{instance="a", mountpoint="/bad"}', values: '96x15'}
      - {series: 'gpufs_full{instance="a", mountpoint="/bad"}', values: '0x12 1'}
      - {series: 'gpufs_free_bytes{instance="a", mountpoint="/good"}', values: '6x15'}
      - {series: 'gpufs_disk_bytes{instance="a", mountpoint="/good"}', values: '94x15'}
    alert_rule_test:
      - {alertname: GpufsAlmostFull, eval_time: 9m, exp_alerts: []}
      - alertname: GpufsAlmostFull
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, mountpoint: /bad}
            exp_annotations:
              summary: '/bad on a has less than 5% free. Delete files or snapshots, or raise max_size.'
      - {alertname: GpufsAlmostFull, eval_time: 14m, exp_alerts: []}

  - name: an outage that lasts
    interval: 1m
    input_series:
      - {series: 'gpufs_s3_outage{instance="a", mountpoint="/bad"}', values: '0 1 1 0'}
      - {series: 'gpufs_s3_outage{instance="a", mountpoint="/good"}', values: '0 0 1 0'}
    alert_rule_test:
      - {alertname: GpufsBucketOutage, eval_time: 1m, exp_alerts: []}
      - alertname: GpufsBucketOutage
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, mountpoint: /bad}
            exp_annotations:
              summary: 'The bucket of /bad on a fails or hangs. gpufs stats says how.'
      - {alertname: GpufsBucketOutage, eval_time: 3m, exp_alerts: []}

  - name: a share of failed requests
    interval: 1m
    input_series:
      - {series: 'gpufs_s3_failures_total{instance="a", mountpoint="/bad", operation="put"}', values: '0+10x20'}
      - {series: 'gpufs_s3_requests_total{instance="a", mountpoint="/bad", operation="put"}', values: '0+100x20'}
      - {series: 'gpufs_s3_failures_total{instance="a", mountpoint="/good", operation="put"}', values: '0+1x20'}
      - {series: 'gpufs_s3_requests_total{instance="a", mountpoint="/good", operation="put"}', values: '0+2x20'}
      - {series: 'gpufs_s3_requests_total{instance="a", mountpoint="/good", operation="get"}', values: '0+98x20'}
    alert_rule_test:
      - {alertname: GpufsBucketUnreliable, eval_time: 10m, exp_alerts: []}
      - alertname: GpufsBucketUnreliable
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, mountpoint: /bad}
            exp_annotations:
              summary: 'Over 5% of the S3 requests of /bad on a fail. The daemon log says how.'

  - name: an idle mount is not stuck, and a failure or an outage has its own alert
    interval: 1m
    input_series:
      - {series: 'gpufs_uncommitted_age_seconds{instance="a", mountpoint="/bad"}', values: '0+60x5'}
      - {series: 'gpufs_uncommitted_age_seconds{instance="a", mountpoint="/good"}', values: '0x5'}
      - {series: 'gpufs_last_commit_age_seconds{instance="a", mountpoint="/good"}', values: '0+60x5'}
      - {series: 'gpufs_uncommitted_age_seconds{instance="a", mountpoint="/failed"}', values: '0+60x5'}
      - {series: 'gpufs_failed{instance="a", mountpoint="/failed"}', values: '1x5'}
      - {series: 'gpufs_uncommitted_age_seconds{instance="a", mountpoint="/cut-off"}', values: '0+60x5'}
      - {series: 'gpufs_s3_outage{instance="a", mountpoint="/cut-off"}', values: '1x5'}
    alert_rule_test:
      - {alertname: GpufsCommitStuck, eval_time: 2m, exp_alerts: []}
      - alertname: GpufsCommitStuck
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, mountpoint: /bad}
            exp_annotations:
              summary: 'Changes to /bad on a are not being stored. Check its disk and its GPU.'

  - name: slow fsync calls
    interval: 1m
    input_series:
      - {series: 'gpufs_request_duration_seconds_bucket{instance="a", mountpoint="/bad", operation="fsync", le="10"}', values: '0+90x20'}
      - {series: 'gpufs_request_duration_seconds_bucket{instance="a", mountpoint="/bad", operation="fsync", le="30"}', values: '0+100x20'}
      - {series: 'gpufs_request_duration_seconds_bucket{instance="a", mountpoint="/bad", operation="fsync", le="+Inf"}', values: '0+100x20'}
      - {series: 'gpufs_request_duration_seconds_bucket{instance="a", mountpoint="/good", operation="fsync", le="10"}', values: '0+999x20'}
      - {series: 'gpufs_request_duration_seconds_bucket{instance="a", mountpoint="/good", operation="fsync", le="30"}', values: '0+1000x20'}
      - {series: 'gpufs_request_duration_seconds_bucket{instance="a", mountpoint="/good", operation="fsync", le="+Inf"}', values: '0+1000x20'}
    alert_rule_test:
      - {alertname: GpufsSlowFsync, eval_time: 10m, exp_alerts: []}
      - alertname: GpufsSlowFsync
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, mountpoint: /bad, operation: fsync}
            exp_annotations:
              summary: 'Over 1% of the fsync calls in /bad on a take more than 10 s. Check its disk or bucket.'

  - name: a schedule that fails once is not failing
    interval: 1m
    input_series:
      - {series: 'gpufs_schedule_failing{instance="a", mountpoint="/bad"}', values: '1x15'}
      - {series: 'gpufs_schedule_failing{instance="a", mountpoint="/good"}', values: '1 0x15'}
    alert_rule_test:
      - alertname: GpufsScheduleFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, mountpoint: /bad}
            exp_annotations:
              summary: 'The snapshot schedule of /bad on a is failing. gpufs stats says why.'

  - name: a rotation that is held up briefly is not failing
    interval: 1m
    input_series:
      - {series: 'gpufs_key_rotation_failing{instance="a", mountpoint="/bad"}', values: '1x15'}
      - {series: 'gpufs_key_rotation_failing{instance="a", mountpoint="/good"}', values: '1 0x15'}
    alert_rule_test:
      - alertname: GpufsKeyRotationFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, mountpoint: /bad}
            exp_annotations:
              summary: 'The old master key of /bad on a cannot be retired. gpufs stats says why.'

  - name: either limit of a quota counts, and usage without a limit does not
    interval: 1m
    input_series:
      - {series: 'gpufs_quota_used_bytes{instance="a", mountpoint="/bad", kind="user", id="0", name="root"}', values: '95x20'}
      - {series: 'gpufs_quota_limit_bytes{instance="a", mountpoint="/bad", kind="user", id="0", name="root"}', values: '100x20'}
      - {series: 'gpufs_quota_used_files{instance="a", mountpoint="/many", kind="user", id="0", name="root"}', values: '10x20'}
      - {series: 'gpufs_quota_limit_files{instance="a", mountpoint="/many", kind="user", id="0", name="root"}', values: '10x20'}
      - {series: 'gpufs_quota_used_bytes{instance="a", mountpoint="/good", kind="user", id="0", name="root"}', values: '80x20'}
      - {series: 'gpufs_quota_limit_bytes{instance="a", mountpoint="/good", kind="user", id="0", name="root"}', values: '100x20'}
      - {series: 'gpufs_quota_used_files{instance="a", mountpoint="/good", kind="user", id="0", name="root"}', values: '999x20'}
    alert_rule_test:
      - {alertname: GpufsQuotaAlmostUsedUp, eval_time: 14m, exp_alerts: []}
      - alertname: GpufsQuotaAlmostUsedUp
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, mountpoint: /bad, kind: user, id: '0', name: root}
            exp_annotations:
              summary: 'The user root has used over 90% of its quota in /bad on a. Run gpufs quota list.'
          - exp_labels: {severity: warning, instance: a, mountpoint: /many, kind: user, id: '0', name: root}
            exp_annotations:
              summary: 'The user root has used over 90% of its quota in /many on a. Run gpufs quota list.'

  - name: an upgrade is no crash
    interval: 1m
    input_series:
      - {series: 'gpufs_restarts_total{instance="a", mountpoint="/bad", cause="crash"}', values: '0 0 1 1'}
      - {series: 'gpufs_restarts_total{instance="a", mountpoint="/good", cause="requested"}', values: '0 1 2 3'}
    alert_rule_test:
      - {alertname: GpufsRestarted, eval_time: 1m, exp_alerts: []}
      - alertname: GpufsRestarted
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, mountpoint: /bad, cause: crash}
            exp_annotations:
              summary: 'The daemon of /bad on a was replaced (crash). Read the daemon log.'

  - name: a mount that never had a GPU has not lost one
    interval: 1m
    input_series:
      - {series: 'gpufs_gpu_in_use{instance="a", mountpoint="/bad"}', values: '1 0x15'}
      - {series: 'gpufs_gpu_in_use{instance="a", mountpoint="/good"}', values: '0x15'}
    alert_rule_test:
      - {alertname: GpufsGPULost, eval_time: 9m, exp_alerts: []}
      - alertname: GpufsGPULost
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, mountpoint: /bad}
            exp_annotations:
              summary: '/bad on a has lost its GPU, and compresses on the CPU. Run gpufs doctor.'

  - name: a mount that was never backed up is not late
    interval: 1h
    input_series:
      - {series: 'gpufs_last_backup_timestamp_seconds{instance="a", mountpoint="/bad"}', values: '3600x60'}
      - {series: 'gpufs_last_backup_timestamp_seconds{instance="a", mountpoint="/good"}', values: '3600x24 90000x35'}
      - {series: 'gpufs_last_backup_timestamp_seconds{instance="a", mountpoint="/never"}', values: '0x60'}
    alert_rule_test:
      - {alertname: GpufsBackupLate, eval_time: 50h, exp_alerts: []}
      - alertname: GpufsBackupLate
        eval_time: 52h
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, mountpoint: /bad}
            exp_annotations:
              summary: '/bad on a has had no good backup for two days. Read the output of gpufs copy.'

  - name: a scrub that finds damage, fails or is late
    interval: 5m
    input_series:
      - {series: 'gpufs_scrub_damaged_blocks{instance="a", mountpoint="/bad"}', values: '0 3x10'}
      - {series: 'gpufs_scrub_damaged_blocks{instance="a", mountpoint="/good"}', values: '0x10'}
      - {series: 'gpufs_scrub_healed_blocks_total{instance="a", mountpoint="/bad"}', values: '0 2x10'}
      - {series: 'gpufs_scrub_healed_blocks_total{instance="a", mountpoint="/good"}', values: '0x10'}
      - {series: 'gpufs_scrub_failing{instance="a", mountpoint="/bad"}', values: '1x80'}
      - {series: 'gpufs_scrub_failing{instance="a", mountpoint="/manual"}', values: '1x80'}
      - {series: 'gpufs_scrub_interval_seconds{instance="a", mountpoint="/bad"}', values: '3600x400'}
      - {series: 'gpufs_scrub_interval_seconds{instance="a", mountpoint="/manual"}', values: '0x400'}
      - {series: 'gpufs_scrub_interval_seconds{instance="a", mountpoint="/good"}', values: '86400x400'}
      - {series: 'gpufs_last_scrub_timestamp_seconds{instance="a", mountpoint="/bad"}', values: '60x400'}
      - {series: 'gpufs_last_scrub_timestamp_seconds{instance="a", mountpoint="/good"}', values: '60x400'}
      - {series: 'gpufs_last_scrub_timestamp_seconds{instance="a", mountpoint="/manual"}', values: '60x400'}
    alert_rule_test:
      - alertname: GpufsDamagedBlocks
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, mountpoint: /bad}
            exp_annotations:
              summary: 'A scrub of /bad on a has found damage that it could not heal. gpufs stats names files.'
      - alertname: GpufsBlocksHealed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, mountpoint: /bad}
            exp_annotations:
              summary: '/bad on a has healed damaged blocks. Check the disk or the bucket.'
      - {alertname: GpufsScrubFailing, eval_time: 5h, exp_alerts: []}
      - alertname: GpufsScrubFailing
        eval_time: 6h10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, mountpoint: /bad}
            exp_annotations:
              summary: '/bad on a cannot be scrubbed. gpufs stats says why.'
      - {alertname: GpufsScrubLate, eval_time: 25h, exp_alerts: []}
      - alertname: GpufsScrubLate
        eval_time: 27h
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, mountpoint: /bad}
            exp_annotations:
              summary: 'No scrub of /bad on a has ended for twice its interval. gpufs stats shows the progress.'
