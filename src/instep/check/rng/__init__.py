"""Is a random stream repeated across ranks, workers, steps or epochs?"""
