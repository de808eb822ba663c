"""What both sides share: memory layouts, signals, and the messages between them."""
