"""Federated training: the cloud, edges and clients, and the children that compute for them."""
