"""The commands other than `serve`: the demo, the probe, `explain`, `check --live`, `usage`, `token` and `import`."""
