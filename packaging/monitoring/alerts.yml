# Prometheus alert rules for gpufs. List this file under rule_files in prometheus.yml.
# After a change, run: promtool test rules alerts_test.yml
groups:
  - name: gpufs
    rules:
      - alert: GpufsGone
        expr: max_over_time(gpufs_failed[1h]) unless gpufs_failed
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.mountpoint }} on {{ $labels.instance }} no longer serves metrics. Unless it was unmounted, run gpufs doctor.'

      - alert: GpufsFailed
        expr: gpufs_failed == 1
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.mountpoint }} on {{ $labels.instance }} has turned read-only or stopped following. gpufs stats says why.'

      - alert: GpufsDataLost
        expr: increase(gpufs_lost_bytes_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.mountpoint }} on {{ $labels.instance }} could not store mapped writes. gpufs stats names the files.'

      - alert: GpufsIOErrors
        expr: increase(gpufs_errors_total{errno="EIO"}[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: 'Programs get EIO from {{ $labels.mountpoint }} on {{ $labels.instance }}. Read the daemon log, and run gpufs fsck.'

      - alert: GpufsFull
        expr: gpufs_full == 1
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.mountpoint }} on {{ $labels.instance }} refuses changes. Delete files or snapshots, or raise max_size.'

      - alert: GpufsAlmostFull
        expr: gpufs_free_bytes / (gpufs_free_bytes + gpufs_disk_bytes) < 0.05 unless gpufs_full == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.mountpoint }} on {{ $labels.instance }} has less than 5% free. Delete files or snapshots, or raise max_size.'

      - alert: GpufsBucketOutage
        expr: gpufs_s3_outage == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: 'The bucket of {{ $labels.mountpoint }} on {{ $labels.instance }} fails or hangs. gpufs stats says how.'

      - alert: GpufsBucketUnreliable
        expr: >
          sum without (operation) (rate(gpufs_s3_failures_total[5m]))
          / sum without (operation) (rate(gpufs_s3_requests_total[5m])) > 0.05
          unless gpufs_s3_outage == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'Over 5% of the S3 requests of {{ $labels.mountpoint }} on {{ $labels.instance }} fail. The daemon log says how.'

      # The age of the last commit would not do, because an idle mount makes no commits.
      - alert: GpufsCommitStuck
        expr: gpufs_uncommitted_age_seconds > 60 unless gpufs_failed == 1 unless gpufs_s3_outage == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: 'Changes to {{ $labels.mountpoint }} on {{ $labels.instance }} are not being stored. Check its disk and its GPU.'

      - alert: GpufsSlowFsync
        expr: histogram_quantile(0.99, rate(gpufs_request_duration_seconds_bucket{operation="fsync"}[5m])) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'Over 1% of the fsync calls in {{ $labels.mountpoint }} on {{ $labels.instance }} take more than 10 s. Check its disk or bucket.'

      # The age of the last scheduled snapshot would not do, because none is taken while no file changes.
      - alert: GpufsScheduleFailing
        expr: gpufs_schedule_failing == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'The snapshot schedule of {{ $labels.mountpoint }} on {{ $labels.instance }} is failing. gpufs stats says why.'

      - alert: GpufsKeyRotationFailing
        expr: gpufs_key_rotation_failing == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'The old master key of {{ $labels.mountpoint }} on {{ $labels.instance }} cannot be retired. gpufs stats says why.'

      - alert: GpufsQuotaAlmostUsedUp
        expr: gpufs_quota_used_bytes > 0.9 * gpufs_quota_limit_bytes or gpufs_quota_used_files > 0.9 * gpufs_quota_limit_files
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'The {{ $labels.kind }} {{ $labels.name }} has used over 90% of its quota in {{ $labels.mountpoint }} on {{ $labels.instance }}. Run gpufs quota list.'

      - alert: GpufsRestarted
        expr: increase(gpufs_restarts_total{cause!="requested"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: 'The daemon of {{ $labels.mountpoint }} on {{ $labels.instance }} was replaced ({{ $labels.cause }}). Read the daemon log.'

      - alert: GpufsGPULost
        expr: gpufs_gpu_in_use == 0 and max_over_time(gpufs_gpu_in_use[1d]) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.mountpoint }} on {{ $labels.instance }} has lost its GPU, and compresses on the CPU. Run gpufs doctor.'

      # The time is 0 for a mount that has never been backed up.
      - alert: GpufsBackupLate
        expr: time() - (gpufs_last_backup_timestamp_seconds > 0) > 50 * 3600
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.mountpoint }} on {{ $labels.instance }} has had no good backup for two days. Read the output of gpufs copy.'

      - alert: GpufsDamagedBlocks
        expr: gpufs_scrub_damaged_blocks > 0
        labels: {severity: critical}
        annotations:
          summary: 'A scrub of {{ $labels.mountpoint }} on {{ $labels.instance }} has found damage that it could not heal. gpufs stats names files.'

      - alert: GpufsBlocksHealed
        expr: increase(gpufs_scrub_healed_blocks_total[1d]) > 0 or increase(gpufs_heal_fetched_blocks_total[1d]) > 0
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.mountpoint }} on {{ $labels.instance }} has healed damaged blocks. Check the disk or the bucket.'

      - alert: GpufsScrubFailing
        expr: gpufs_scrub_failing == 1 and gpufs_scrub_interval_seconds > 0
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.mountpoint }} on {{ $labels.instance }} cannot be scrubbed. gpufs stats says why.'

      - alert: GpufsScrubLate
        expr: time() - (gpufs_last_scrub_timestamp_seconds > 0) > 2 * (gpufs_scrub_interval_seconds > 0) + 86400
        labels: {severity: warning}
        annotations:
          summary: 'No scrub of {{ $labels.mountpoint }} on {{ $labels.instance }} has ended for twice its interval. gpufs stats shows the progress.'
