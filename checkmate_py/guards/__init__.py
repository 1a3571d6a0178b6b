"""What a capture assumed, and the checks that it still holds for a call."""
