"""A worker: a supervisor that stays in the cluster, and the device processes that it starts."""
