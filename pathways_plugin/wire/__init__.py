"""The protocol's messages and their conversions. No I/O happens here."""
