"""What passes between the trainer and a worker: the ring, the channels, messages and pickles."""
