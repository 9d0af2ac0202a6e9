"""Gossip: who is alive. SWIM, with Lifeguard's guards against false alarms."""
