"""What benchmarks/gpu.sh runs: `parts` lists the stages, and `runner` keeps them apart."""
