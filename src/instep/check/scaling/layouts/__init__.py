"""Is a model that is split over ranks, by tensor, sequence, pipeline or expert parallelism, still the same model?"""
