"""Recording an episode, and the file from which it can be run again."""
