"""gRPC over HTTP/2, a thread for each connection. It knows nothing of sessions."""
