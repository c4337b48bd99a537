"""Every module here declares jobs with `benchmarks.harness.job`."""
