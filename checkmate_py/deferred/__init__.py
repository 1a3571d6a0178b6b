"""Tensors that are not made until something needs their values, and the calls behind them."""
