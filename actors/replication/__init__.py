"""The store: versioned files, made of blobs that are addressed by their SHA-256.

The catalog, in the log, says which files there are and who holds each blob. The registrar answers
for it on the leader, where the warden also repairs, balances and collects. Each node's keeper holds
the bytes, which travel straight between it and the client.
"""
