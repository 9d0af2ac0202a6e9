"""The actors that make up a node, one folder each. Internal to Shoal."""
