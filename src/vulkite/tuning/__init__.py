"""Choosing each step's configuration by timing it on the device."""
