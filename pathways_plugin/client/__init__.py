"""What runs in the user's process, around jaxlib's own proxy client."""
