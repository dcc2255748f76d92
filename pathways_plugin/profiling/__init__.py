"""Traces of the user's process and of the workers, written as one XProf run."""
