"""The entry points inside each of the user's processes."""
