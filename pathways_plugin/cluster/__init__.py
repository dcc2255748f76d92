"""Many machines' devices as one. Start with messages.py, which both sides share."""
