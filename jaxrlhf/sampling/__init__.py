"""Drawing responses: prefill, then the decode loop."""
