"""What the tests share. Nothing is imported here, as some child processes must not load PyTorch."""
