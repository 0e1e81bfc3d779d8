"""Tensor ops: each checks its input, brings it into a dense form, and calls a back end."""
