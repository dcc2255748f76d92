"""The front door: transport, sessions and their handle tables."""
