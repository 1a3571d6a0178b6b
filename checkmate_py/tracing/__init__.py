"""What every way of watching the user's code needs: its arguments, tensors and source lines."""
