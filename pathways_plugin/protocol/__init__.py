"""The messages of jaxlib's IFRT proxy client, and their conversions. No I/O happens here."""
