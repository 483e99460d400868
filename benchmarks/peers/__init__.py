"""What people would run instead of Scops. Nothing here imports it."""
