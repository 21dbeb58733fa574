"""What an optimizer remembers: how it is shown, saved and loaded."""
