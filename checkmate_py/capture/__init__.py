"""From a module and a call to a `Step`, on fake tensors."""
