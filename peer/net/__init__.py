"""Discovery, connections, access control, file transfer and the status server."""
