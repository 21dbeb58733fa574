"""What a model holds, and which of it a selector means."""
