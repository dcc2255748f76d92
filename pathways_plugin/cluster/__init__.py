"""The head's side of a cluster: many workers behind the interface of one machine."""
