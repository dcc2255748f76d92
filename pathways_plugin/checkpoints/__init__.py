"""Saving and restoring Orbax checkpoints where the devices are."""
