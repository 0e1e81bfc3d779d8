"""`TraceLogRG`, and the parts of its step."""
