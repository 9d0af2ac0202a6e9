"""Commands, functions and graphs of them: what a node does to run one, and the simulator."""
