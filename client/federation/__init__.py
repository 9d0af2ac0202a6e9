"""`Cluster.fed`: federated training."""
