"""The worker's side: building, stepping and resetting envs. `workers=0` runs it in the trainer."""
