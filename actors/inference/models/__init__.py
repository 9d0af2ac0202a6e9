"""From a model's name to a checked conversion in the cache.

`names`, `target` and `cache` are light enough for a node's control process. The rest import torch.
"""
