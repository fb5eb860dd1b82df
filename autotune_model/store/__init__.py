"""What is kept on disk between runs: winners, and tactics that crashed."""
