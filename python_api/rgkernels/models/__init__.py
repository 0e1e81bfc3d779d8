"""Reading a model, from its modules or from a checkpoint."""
