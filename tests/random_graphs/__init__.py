"""Random small graphs. Each comes from a `random.Random`, so its seed is enough to replay it."""
