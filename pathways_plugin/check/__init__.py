"""`pathways check`: tries a machine or a running server with real programs, and reports."""
