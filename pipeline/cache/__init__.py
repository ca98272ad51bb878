"""The outputs of steps by their keys: in a local folder, and in a remote cache that machines share."""
