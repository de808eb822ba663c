"""Where envs are built, stepped and reset: in a worker, or in the trainer with `workers=0`."""
