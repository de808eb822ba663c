"""Running workers on a cluster. remote.py is the trainer's side, and node.py a node's side."""
