"""What users store: replay files and checkpoints, and how those of earlier versions are read."""
