"""What surrounds the sessions in a server: starting, admitting clients, reporting, stopping."""
