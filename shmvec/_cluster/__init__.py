"""Workers on the nodes of a cluster: the trainer's side, a node's side, and the rows between."""
