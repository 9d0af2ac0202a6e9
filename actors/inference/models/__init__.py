"""From a model's name to a checked conversion in the cache.

`target` and `cache` are light enough for a node's control process. The rest import torch
or OpenVINO.
"""
