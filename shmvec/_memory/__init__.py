"""What the trainer and its workers share: memory layouts, and the messages between them."""
