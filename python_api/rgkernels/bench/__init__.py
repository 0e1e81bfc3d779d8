"""The measurements behind `rgkernels bench` and the suites in benchmarks/."""
