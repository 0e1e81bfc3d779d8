"""Steps over several processes, on tensors: `replicas` for DDP, `shards` for DTensors, and
`exchange` for local gradients. Every rank calls each function, with the same shapes."""
