"""What every part needs: errors, settings, addresses, credentials, threads and child processes."""
