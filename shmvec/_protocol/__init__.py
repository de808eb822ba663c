"""What the trainer and a worker say to each other: jobs, their outcomes, and the messages."""
