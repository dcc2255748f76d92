"""Moving an array's bytes between the user's process and the devices. Start with wire_format.py."""
