"""What users call: `compile`, `load`, a `Model`, and `run_tiled`."""
