"""Is each sample seen once an epoch, in a fresh order, and is evaluation kept apart?"""
