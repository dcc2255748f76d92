"""Files on the server: `pathways://` paths, for programs and for `pathways cp`."""
