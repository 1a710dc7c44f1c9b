"""The formula compiler: the notation of .op files, derived gradients, and its messages."""
