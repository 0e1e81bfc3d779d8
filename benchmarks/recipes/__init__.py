"""Training recipes on which optimizers are compared: `python -m benchmarks.recipes --help`."""
