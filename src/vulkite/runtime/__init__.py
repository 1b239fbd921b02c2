"""Runs a Program on a Vulkan device. It knows nothing of what the steps compute."""
