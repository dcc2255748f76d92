"""Running a cluster under a scheduler or on one machine. Ray's part is the public ray.py."""
