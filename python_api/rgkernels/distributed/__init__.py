"""Steps over one process or several. `strategies` chooses among `replicated` for DDP, `sharded`
for DTensors, and `one_bit` for local gradients. Every rank calls each function, with one shape."""
