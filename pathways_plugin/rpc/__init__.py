"""gRPC, for both clients and servers. It knows nothing of sessions."""
