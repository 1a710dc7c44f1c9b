"""The frameworks that call ops. Paddle's tests need their own process, and are in tests/paddle."""
