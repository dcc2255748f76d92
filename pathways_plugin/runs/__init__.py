"""`pathways run`: a project and its packages go to the server, and its command runs there."""
